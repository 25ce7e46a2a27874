"""Runs a policy in a set of environments, one step at a time."""

import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from gymnasium.vector import VectorEnv

from headrace.config.evaluation import EvalConfig
from headrace.core import clock
from headrace.diagnose.failure import Failure, RunError
from headrace.gym.envs.base import Envs, VectorStep
from headrace.gym.envs.codec import Observations, concatenate
from headrace.gym.envs.factory import CheckedEnv
from headrace.gym.envs.infos import Numbers
from headrace.gym.envs.seeding import seed_generators
from headrace.gym.envs.self_play import OUTCOMES, ActionSampler, GameEnvs
from headrace.gym.envs.spaces import Array
from headrace.gym.envs.vector import SerialEnvs, VectorEnvs
from headrace.gym.episodes import GymEpisode
from headrace.gym.rollout.returns import EpisodeTracker, reward_grid
from headrace.gym.types import Fragment

_MAX_COMPLETE_EPISODE_STEPS = 100_000
_KEEP_FINITE = (
    "look for a division by zero or an overflow in the environment; "
    "a reward must be between -1e15 and 1e15, and an observation must fit in float32"
)


def make_envs(env: CheckedEnv, count: int, opponents: Sequence[ActionSampler] = ()) -> Envs:
    made = env.factory.make(count)
    if isinstance(made, VectorEnv):
        return VectorEnvs(env.codec, made)
    return GameEnvs(env.codec, made, opponents) if env.is_game else SerialEnvs(env.codec, made)


class EnvRunner:
    """Collects fragments or plays evaluation episodes, and checks what the environments return.

    Both are generators that yield after every step, so that new weights can arrive between steps.
    """

    def __init__(self, envs: Envs, sampler: ActionSampler) -> None:
        self.envs = envs
        self._sampler = sampler
        self._episodes = EpisodeTracker(envs.count)
        self.env_seconds = 0.0
        self._states = np.zeros((envs.count, sampler.state_size), np.float32)
        self._discounted = np.zeros(envs.count, np.float32)

    def reset(self, seed: int | None = None) -> None:
        began = clock.now()
        if seed is not None:
            seed_generators(self.envs.generators, seed)
        self.envs.reset(seed)
        self.env_seconds += clock.now() - began
        self._episodes.cut_off([], {})
        self._discounted[:] = self._states[:] = 0

    def pop_episodes(self) -> list[GymEpisode]:
        """Return the episodes that have ended since the last call."""
        return self._episodes.pop_finished()

    def collect(self, steps: int, gamma: float, complete: bool) -> Generator[None, None, Fragment]:
        """Collect at least `steps` transitions.

        With `complete`, each environment then plays on to the end of its episode.
        """
        envs, taken, first_states = self.envs, 0, self._states.copy()
        active, rows = np.ones(envs.count, bool), []
        while active.any() if complete else taken < steps:
            rows.append((envs.observations, envs.masks, *self._step(active, deterministic=False)))
            taken += int(np.count_nonzero((step := rows[-1][-1]).valid))
            if complete and taken >= steps:
                active = _without(active, step.ended)
                if len(rows) > _MAX_COMPLETE_EPISODE_STEPS:
                    self._require_short_episodes()
            yield

        observations, masks, actions, logprobs, results = zip(*rows, strict=True)
        valid = np.array([step.valid for step in results])
        terminated, bootstrap = np.zeros((2, *valid.shape), bool)
        final_obs: dict[tuple[int, int], Observations] = {}  # by (time, environment)
        for time, step in enumerate(results):
            if step.ended:
                terminated[time], bootstrap[time] = step.terminated, step.truncated
                final_obs |= {(time, index): obs for index, obs in step.final_obs.items()}
        rewards = reward_grid(results)
        discounted = self._discount(rewards, gamma, valid & ~terminated & ~bootstrap)
        # The end of the fragment cuts short every episode that is still running.
        for index in (valid[-1] & ~terminated[-1] & ~bootstrap[-1]).nonzero()[0].tolist():
            bootstrap[-1, index] = True
            final_obs[len(rows) - 1, index] = [leaf[index, None] for leaf in envs.observations]
        empty = [leaf[:0] for leaf in envs.observations]
        fragment = Fragment(
            valid=valid,
            terminated=terminated,
            bootstrap=bootstrap,
            observations=[np.array(leaf)[valid] for leaf in zip(*observations, strict=True)],
            masks=None if envs.masks is None else np.array(masks)[valid],
            actions=np.array(actions)[valid],
            logprobs=np.array(logprobs)[valid],
            rewards=rewards[valid],
            discounted_returns=discounted[valid],
            final_obs=concatenate([empty, *(final_obs[key] for key in sorted(final_obs))]),
            states=first_states if self._sampler.state_size else None,
        )
        self._check_finite(fragment)
        return fragment

    def evaluate(self, episodes: int, seed: int, settings: EvalConfig) -> Iterator[None]:
        """Play episodes in rounds of one for each environment, so as not to favour short ones."""
        numbers = {}
        if isinstance(self.envs, GameEnvs):  # a game that is cut off is a draw
            numbers = {name: float(outcome == 0) for name, outcome in OUTCOMES.items()}
            self.envs.plays_to_the_end = True
        for done in range(0, episodes, self.envs.count):
            self.reset(seed + done)
            active = np.arange(self.envs.count) < episodes - done
            for _ in range(settings.max_episode_steps):
                step = self._step(active, deterministic=settings.deterministic)[2]
                if not (active := _without(active, step.ended)).any():
                    break
                yield
            self._episodes.cut_off(active.nonzero()[0].tolist(), numbers)

    def _step(self, active: Array, *, deterministic: bool) -> tuple[Array, Array, VectorStep]:
        """Step the environments once. Return the sampled actions, their logprobs and the result."""
        envs = self.envs
        if envs.masks is not None:
            self._check_masks(envs.masks, active & envs.live)
        actions, logprobs = self._sampler.act(
            envs.observations, envs.masks, self._states, deterministic=deterministic
        )
        # An action from a NaN may be illegal, so it is never sent. `argmax` finds one quickest.
        if math.isnan(logprobs[logprobs.argmax()]):
            self._raise_for_nan(logprobs)
        began = clock.now()
        step = envs.step(actions, active)
        self.env_seconds += clock.now() - began
        self._episodes.add(step)
        if self._sampler.state_size:  # a step that only resets must leave no trace either
            self._states[step.terminated | step.truncated | ~step.valid] = 0
        return actions, logprobs, step

    def _discount(self, rewards: Array, gamma: float, continues: Array) -> Array:
        discounted = rewards.copy()
        for now, factor in zip(discounted, np.float32(gamma) * continues, strict=True):
            now += self._discounted
            self._discounted = now * factor
        return discounted

    def _require_short_episodes(self) -> None:
        if (lengths := self._episodes.lengths()).max() > _MAX_COMPLETE_EPISODE_STEPS:
            fix = "give it a time limit, or set gym.batch_mode=truncate_episodes"
            raise self._env_error(int(lengths.argmax()), "does not end its episode", fix)

    def _check_masks(self, masks: Array, acting: Array) -> None:
        if (stuck := acting & ~self.envs.codec.actions.has_legal_action(masks)).any():
            raise self._env_error(
                int(stuck.argmax()),
                "has no legal action, though its episode has not ended",
                "end the episode there, or keep an action such as a pass legal",
            )

    def _raise_for_nan(self, logprobs: Array) -> None:
        index = int(np.isnan(logprobs).argmax())
        if not all(np.isfinite(leaf[index]).all() for leaf in self.envs.observations):
            raise self._env_error(index, "gave an observation that is not finite", _KEEP_FINITE)
        summary = "the policy's output is not finite, so it cannot act"
        raise RunError(Failure("nonfinite", summary, fix="lower learner.lr"))

    def _check_finite(self, fragment: Fragment) -> None:
        for what, where, arrays in [
            ("a reward", fragment.valid, [fragment.rewards]),
            ("an observation", fragment.valid, fragment.observations),
            ("an observation", fragment.bootstrap, fragment.final_obs),
        ]:
            for array in arrays:
                if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
                    row = finite.reshape(len(array), -1).all(1).argmin()
                    name = self.envs.name(int(where.nonzero()[1][row]))
                    summary = f"{name} gave {what} that is not finite"
                    raise RunError(Failure("environment", summary, fix=_KEEP_FINITE))

    def _env_error(self, index: int, what: str, fix: str) -> RunError:
        summary = f"{self.envs.name(index)} {what}"
        evidence = f"after {self._episodes.lengths()[index]} steps of an episode"
        return RunError(Failure("environment", summary, evidence=evidence, fix=fix))


def _without(active: Array, ended: dict[int, Numbers]) -> Array:
    active = active.copy()
    active[list(ended)] = False
    return active
