"""The workload that trains an agent on a Gymnasium environment with PPO."""

import functools
import itertools
import math
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from headrace.analysis.intervals import mean_interval, with_interval
from headrace.checks.host import Footprint
from headrace.config import Config
from headrace.config.gym import GymConfig
from headrace.config.objects import recorded
from headrace.core.protocols import RolloutWorker, TokenScorer
from headrace.core.types import PROCESS_BYTES, Group, Metrics, ResourceEstimate, Shortfall, Task
from headrace.errors import InputError
from headrace.gym.envs.factory import CheckedEnv
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.policy import NETWORK_SETTINGS, load_weights
from headrace.gym.ppo.learner import PPOLearner
from headrace.gym.rollout.worker import GymRollout
from headrace.gym.types import FragmentTask
from headrace.runtime.roles import RoleSpec, with_factories
from headrace.telemetry.trackers import Example

_RECENT_EPISODES = 100
_TRAIN, _EVAL = range(2)  # training and evaluation draw separate random streams from one seed
_MASK_SOURCES = {
    "observation": "the observation's action_mask",
    "info": 'info["action_mask"]',
    "method": "action_masks()",
}


class GymWorkload:
    """PPO's implementation of the `Workload` protocol.

    A group is one fragment, and a step trains on one fragment for each rollout worker.
    """

    replace_zero_variance = sends_directly = saves_hf_model = False
    trains_on_samples = True

    def __init__(self, config: Config, gym: GymConfig, env: CheckedEnv) -> None:
        self.groups_per_step = max(config.rollout.workers, 1)
        self.blank_record: dict[str, Any] = {"env_steps": 0, "lengths": []}
        self.env_vars: dict[str, str] = {}
        source = env.codec.mask_source
        self.notes = [f"actions are masked by {_MASK_SOURCES[source]}"] if source else []
        # Workers get the user's environment and network only through `env` and the model spec.
        self._gym = gym.model_copy(update={"env": "", "env_config": {}, "model": None})
        self._config = config.model_copy(update={"gym": self._gym})
        self._env = env
        settings = {key: getattr(gym, key) for key in NETWORK_SETTINGS}
        self._spec = ModelSpec(env.codec, model=gym.model, **settings)
        # An EnvSpec's id includes the version, which `gym.env` may leave out.
        env_spec, codec = env.factory.source, env.codec
        self._identity = {
            "gym.env": env_spec.id if isinstance(env_spec, EnvSpec) else _short_name(gym.env),
            "gym.model": _short_name(gym.model or "unset"),
            "gym.env's spaces": f"{codec.observation_space.shape}, {codec.outputs} outputs",
            **{f"gym.{key}": str(value) for key, value in settings.items()},
        }
        self.restore({})

    def roles(self) -> list[RoleSpec]:
        rollout, learner = self.rollout_factory(), self.learner_factory()
        return with_factories(self._config, rollout=rollout, learner=learner)

    def sizes(self) -> ResourceEstimate:
        """Estimate the memory, most of which holds observations and not networks."""
        config, gym, leaves = self._config, self._gym, self._env.codec.leaves
        obs_bytes = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        # Every environment takes at least one step for a batch.
        batch = max(gym.batch_size, gym.envs_per_worker * self.groups_per_step)
        batch_bytes, inputs = batch * obs_bytes, sum(leaf.width for leaf in leaves)
        parameters = 2 * sum(a * b for a, b in itertools.pairwise([inputs, *gym.hidden]))
        buffered = batch_bytes * (config.rollout.max_staleness + 2)
        training = 4 * batch * inputs + 16 * parameters
        on_cpu, on_gpu = (0, training) if config.learner.gpus_per_worker else (training, 0)
        for_batch = "gym.batch_size" if batch == gym.batch_size else "gym.envs_per_worker"
        is_network = 16 * parameters > buffered + 4 * batch * inputs
        fix = f"lower {'gym.hidden' if is_network else for_batch}"
        return ResourceEstimate(
            rollout=Footprint(PROCESS_BYTES + 2 * batch_bytes // self.groups_per_step, fix=fix),
            learner=Footprint(PROCESS_BYTES + buffered + on_cpu, on_gpu, fix=fix),
            weights=0,
            checkpoint=12 * parameters,
        )

    def fit_memory(self, shortfall: Shortfall) -> ResourceEstimate:
        return self.sizes()

    def reduce_memory(self) -> str | None:
        return None

    def rollout_factory(self) -> Callable[[], GymRollout]:
        return functools.partial(GymRollout, self._env, self._spec, self._config)

    def learner_factory(self) -> Callable[..., PPOLearner]:
        config = self._config
        return functools.partial(PPOLearner, self._spec, self._gym, config.learner, config.seed)

    def identity(self) -> dict[str, str]:
        return dict(self._identity)

    def state(self) -> dict[str, Any]:
        return {"env_steps": self._env_steps, "episodes": self._episodes, "recent": [*self._recent]}

    def restore(self, state: dict[str, Any]) -> None:
        self._recent: deque[tuple[float, int]] = deque(state.get("recent", []), _RECENT_EPISODES)
        self._env_steps, self._episodes = state.get("env_steps", 0), state.get("episodes", 0)

    def saved_rollout(self, checkpoint: Path | None) -> RolloutWorker:
        rollout = self.rollout_factory()()
        if checkpoint:
            load_weights(rollout.agent, checkpoint)
        else:
            first = ActorCritic(self._spec, rollout.agent.device, self._config.seed)
            rollout.agent.load_state_dict(first.state_dict())
        return rollout

    def saved_scorer(self) -> TokenScorer:
        raise TypeError("a fragment has no tokens to score")

    def task(self, index: int) -> Task:
        return Task({"fragment": index}, FragmentTask((self._config.seed, _TRAIN, index)))

    def eval_tasks(self, workers: int) -> list[Task]:
        episodes = self._config.eval.episodes
        shares = [len(range(index, episodes, workers)) for index in range(min(workers, episodes))]
        # Every evaluation starts from the same states, so only the policy changes the score.
        return [
            Task({"evaluation": index}, FragmentTask((self._config.seed, _EVAL, index), share))
            for index, share in enumerate(shares)
        ]

    def generation_tasks(self, prompts: Iterable[Any]) -> list[Task]:
        raise InputError(
            "generate() is for language models; to act with this policy, use "
            "headrace.load_policy(trainer.save())"
        )

    def check(self, group: Group) -> None:
        """Accept the group, because every fragment gives a gradient."""

    def summarise(self, groups: Sequence[Group]) -> Metrics:
        """Count a step's episodes. The means also cover earlier ones, to make up 100."""
        episodes = _episodes(groups)
        steps = sum(group.record["env_steps"] for group in groups)
        self._recent.extend(episodes)
        self._env_steps += steps
        self._episodes += len(episodes)
        mean, std, length = _stats(episodes if len(episodes) > _RECENT_EPISODES else self._recent)
        return {
            "reward/mean": mean,
            "reward/std": std,
            "episode/length_mean": length,
            "episode/count": self._episodes,
            "env_steps": self._env_steps,
        }

    def speed(self, groups: Sequence[Group], seconds: float) -> Metrics:
        return {"speed/env_steps_per_s": sum(g.record["env_steps"] for g in groups) / seconds}

    def summarise_eval(self, groups: Sequence[Group]) -> Metrics:
        episodes = _episodes(groups)
        mean, std, length = _stats(episodes)
        metrics = {"eval/reward_mean": mean}
        if len(episodes) > 1:
            metrics = with_interval(
                "eval/reward_mean", mean, mean_interval(mean, std, len(episodes))
            )
        return metrics | {
            "eval/reward_std": std,
            "eval/length_mean": length,
            "eval/episodes": len(episodes),
        }

    def answers(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        return []

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return []


def _short_name(code: Any) -> str:
    """Return a name that is the same for an object and for its path, even if the file moves."""
    return re.split(r"[:.]", recorded(code))[-1]


def _episodes(groups: Sequence[Group]) -> list[tuple[Any, int]]:
    return [pair for g in groups for pair in zip(g.rewards, g.record["lengths"], strict=True)]


def _stats(episodes: Sequence[tuple[float, int]]) -> tuple[float, float, float]:
    """Return the mean and standard deviation of the returns, and the mean length, or NaNs."""
    if not episodes:
        return math.nan, math.nan, math.nan
    returns, lengths = zip(*episodes, strict=True)
    mean = statistics.fmean(returns)
    std = math.sqrt(statistics.fmean((value - mean) ** 2 for value in returns))
    return mean, std, statistics.fmean(lengths)
