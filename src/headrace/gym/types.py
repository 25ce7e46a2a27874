"""The payloads of a Gymnasium run: the task that a rollout worker gets, and the data it returns."""

from dataclasses import dataclass

from headrace.gym.envs.codec import Observations
from headrace.gym.envs.spaces import Array


@dataclass(frozen=True)
class FragmentTask:
    """A request to collect one fragment for training, or to play episodes for an evaluation."""

    seed: tuple[int, ...]
    episodes: int = 0
    """The number of episodes to evaluate. With 0, the worker collects a fragment."""
    is_video: bool = False


@dataclass(frozen=True)
class Fragment:
    """Consecutive steps of one worker's environments. It is the payload of a training group.

    `valid`, `terminated` and `bootstrap` have the shape (time, environments). The fields from
    `observations` to `discounted_returns` have one row for each valid transition, ordered by time
    and then by environment.
    """

    valid: Array
    """False where there was no transition, because an environment was idle or was only reset."""
    terminated: Array
    bootstrap: Array
    """True where an episode was cut short, by a time limit or by the end of the fragment."""

    observations: Observations
    masks: Array | None
    actions: Array
    logprobs: Array
    """The log-probability of each action under the behaviour policy, which sampled it."""
    rewards: Array
    discounted_returns: Array
    """The discounted sum of the episode's rewards so far, which is used to normalise rewards."""

    final_obs: Observations
    """The observation that followed each `bootstrap` transition, in the same order."""
    states: Array | None = None
    """A recurrent network's state in each environment, before the fragment's first step."""
