"""The workload that trains an agent on a Gymnasium environment with PPO."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.envs.registration import EnvSpec

from headrace.checkpoint.manifest import Checkpoint
from headrace.checks.host import Footprint
from headrace.config import Config
from headrace.config.gym import GymConfig
from headrace.config.objects import recorded
from headrace.config.section import BUILT_IN_OPPONENTS
from headrace.core.protocols import OnWorkers, RolloutWorker, TokenScorer
from headrace.core.types import PROCESS_BYTES, Group, Metrics, ResourceEstimate, Shortfall, Task
from headrace.errors import InputError
from headrace.gym.env_calls import EnvCall, EnvCalls
from headrace.gym.envs.codec import REVISION, SpaceCodec
from headrace.gym.envs.factory import CheckedEnv
from headrace.gym.episodes import EpisodeMetrics
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.ppo.learner import PPOLearner
from headrace.gym.rollout.worker import GymRollout
from headrace.gym.saved import (
    NETWORK_SETTINGS,
    SavedPolicy,
    load_weights,
    read_opponent,
    revision_of,
)
from headrace.gym.types import FragmentTask
from headrace.runtime.roles import ROLLOUT, RoleSpec, with_factories
from headrace.sandbox.user_code import as_input_error, deserialize
from headrace.telemetry.trackers import Example

_TRAIN, _EVAL, _VIDEO, _CALL = range(4)  # each draws a separate random stream from one seed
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

    def __init__(
        self, config: Config, gym: GymConfig, env: CheckedEnv, start: Checkpoint | None = None
    ) -> None:
        if start:
            env = replace(env, codec=env.codec.at_revision(revision_of(start)))
        stored = start.manifest.get("workload", {}) if start and start.resumes else None
        # A run from before the cap existed goes on without it.
        self._caps_traces = stored is None or stored.get("caps_traces", False)
        self._calls = EnvCalls((stored or {}).get("env_calls", []))
        self._opponent = _opponent(config, gym, env)
        self.groups_per_step = max(config.rollout.workers, 1)
        self.blank_record: dict[str, Any] = {"env_steps": 0, "lengths": []}
        self.env_vars: dict[str, str] = {}
        self.notes = list(_notes(gym, env.codec, self._calls))
        # Workers get the user's environment and network only through `env` and the model spec.
        self._gym = gym.model_copy(
            update={"env": "", "env_config": {}, "wrappers": [], "model": None}
        )
        self._config = config.model_copy(update={"gym": self._gym})
        self._env = env
        settings = {key: getattr(gym, key) for key in NETWORK_SETTINGS}
        self._spec = ModelSpec(env.codec, model=gym.model, **settings)
        # An EnvSpec's id includes the version, which `gym.env` may leave out.
        env_spec, codec = env.factory.source, env.codec
        self._identity = {
            "gym.env": env_spec.id if isinstance(env_spec, EnvSpec) else _short_name(gym.env),
            "gym.model": _short_name(gym.model or "unset"),
            "gym.env's spaces": f"{codec.observation_space.shape}, {codec.actions.outputs} outputs",
            **{f"gym.{key}": str(value) for key, value in settings.items()},
        }
        self.restore({})

    def roles(self) -> list[RoleSpec]:
        rollout, learner = self.rollout_factory(), self.learner_factory()
        roles = with_factories(self._config, rollout=rollout, learner=learner)
        return [replace(role, has_short_steps=role.name == ROLLOUT) for role in roles]

    def sizes(self) -> ResourceEstimate:
        """Estimate the memory, most of which holds observations and not networks."""
        config, gym, leaves = self._config, self._gym, self._env.codec.leaves
        obs_bytes = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        # Every environment takes at least one step for a batch.
        batch = max(gym.batch_size, gym.envs_per_worker * self.groups_per_step)
        batch_bytes, inputs = batch * obs_bytes, sum(leaf.width for leaf in leaves)
        parameters = 2 * sum(a * b for a, b in itertools.pairwise([inputs, *gym.hidden]))
        if gym.recurrent and gym.hidden:  # an LSTM's four gates, and its part of the first layer
            parameters += 2 * gym.hidden[0] * (4 * inputs + 5 * gym.hidden[0])
        pool = 4 * parameters * gym.past_versions * self._env.is_game
        buffered = pool + batch_bytes * (config.rollout.max_staleness + 2)
        training = 4 * batch * inputs + 16 * parameters
        on_cpu, on_gpu = (0, training) if config.learner.gpus_per_worker else (training, 0)
        for_batch = "gym.batch_size" if batch == gym.batch_size else "gym.envs_per_worker"
        is_network = 16 * parameters > buffered + 4 * batch * inputs
        fix = f"lower {'gym.hidden' if is_network else for_batch}"
        return ResourceEstimate(
            rollout=Footprint(PROCESS_BYTES + 2 * batch_bytes // self.groups_per_step, fix=fix),
            learner=Footprint(PROCESS_BYTES + buffered + on_cpu, on_gpu, fix=fix),
            weights=0,
            checkpoint=12 * parameters + pool,
        )

    def fit_memory(self, shortfall: Shortfall) -> ResourceEstimate:
        return self.sizes()

    def reduce_memory(self) -> str | None:
        return None

    def rollout_factory(self) -> Callable[[], GymRollout]:
        return functools.partial(
            GymRollout, self._env, self._spec, self._config, self._opponent, self._calls.made
        )

    def learner_factory(self) -> Callable[..., PPOLearner]:
        config = self._config
        return functools.partial(
            PPOLearner,
            self._spec,
            self._gym,
            config.learner,
            config.seed,
            is_game=self._env.is_game,
            caps_traces=self._caps_traces,
        )

    def identity(self) -> dict[str, str]:
        return dict(self._identity)

    def state(self) -> dict[str, Any]:
        own = {"caps_traces": self._caps_traces, "env_calls": self._calls.state()}
        return self._episodes.state() | own

    def restore(self, state: dict[str, Any]) -> None:
        """The calls are kept, since the program that made them has not been rolled back."""
        self._episodes = EpisodeMetrics(state)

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
        tasks = [
            Task({"evaluation": index}, FragmentTask((self._config.seed, _EVAL, index), share))
            for index, share in enumerate(shares)
        ]
        video = Task({"video": 0}, FragmentTask((self._config.seed, _VIDEO), 1, is_video=True))
        return [*tasks, video] if self._env.for_video else tasks

    def call_envs(
        self, on_workers: OnWorkers, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        if not isinstance(name, str):
            raise InputError(f"call_envs takes the name of a method, not a {type(name).__name__}")
        call, seed = EnvCall(name, args, kwargs), self._config.seed
        if is_remote := self._config.rollout.workers > 0:
            with as_input_error(f"call_envs({name!r}) cannot send its arguments to the workers"):
                call = cloudpickle.loads(cloudpickle.dumps(call))  # a copy, for later workers

        def on_worker(rollout: GymRollout, index: int) -> Any:
            own_seed = int(np.random.default_rng([seed, _CALL, index]).integers(1 << 30))
            return rollout.call_envs(call, own_seed, is_remote)

        answers = on_workers(on_worker)
        if error := next((each for each in answers if isinstance(each, InputError)), None):
            raise error
        self._calls.add(call)
        return [result for answer in answers for result in deserialize(answer)]

    def generation_tasks(self, prompts: Iterable[Any]) -> list[Task]:
        raise InputError(
            "generate() is for language models; to act with this policy, use "
            "headrace.load_policy(trainer.save())"
        )

    def check(self, group: Group) -> None:
        """Accept the group, because every fragment gives a gradient."""

    def summarise(self, groups: Sequence[Group]) -> Metrics:
        return self._episodes.of_step(groups)

    def speed(self, groups: Sequence[Group], seconds: float) -> Metrics:
        return {"speed/env_steps_per_s": sum(g.record["env_steps"] for g in groups) / seconds}

    def summarise_eval(self, groups: Sequence[Group]) -> Metrics:
        """The video's episode is left out, so that recording one changes no score."""
        return self._episodes.of_evaluation([group for group in groups if not group.video])

    def answers(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        return []

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        return []


def _notes(gym: GymConfig, codec: SpaceCodec, calls: EnvCalls) -> Iterator[str]:
    if codec.mask_source:
        yield f"actions are masked by {_MASK_SOURCES[codec.mask_source]}"
    if gym.model and codec.actions.is_rescaled:
        yield (
            "gym.model's means are rescaled, so that -1 and 1 are the action's bounds; if it gives "
            "them in the environment's units, add gymnasium.wrappers:ClipAction to gym.wrappers"
        )
    if codec.revision == 1 and codec.at_revision(REVISION).differs_from_revision_1:
        yield "actions and images are scaled as they were when these weights were first trained"
    for name in calls.lost:
        yield (
            f"call_envs({name!r}) is not repeated, as a checkpoint cannot hold its arguments; call "
            "it again"
        )


def _short_name(code: Any) -> str:
    """Return a name that is the same for an object and for its path, even if the file moves."""
    return re.split(r"[:.]", recorded(code))[-1]


def _opponent(config: Config, gym: GymConfig, env: CheckedEnv) -> SavedPolicy | None:
    if config.eval.opponent in BUILT_IN_OPPONENTS:
        return None
    saved = read_opponent(config.eval.opponent, gym.model)
    if not (theirs := saved.spec.codec).is_like(env.codec):
        raise InputError(
            f"eval.opponent: {saved.where} plays another game; it observes "
            f"{theirs.observation_space!s:.200} and takes {theirs.action_space!s:.70}"
        )
    return saved
