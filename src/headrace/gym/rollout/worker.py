"""The Gymnasium rollout worker."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, Literal

import cloudpickle
import numpy as np
import torch

from headrace.analysis.profile import Cost
from headrace.config import Config
from headrace.core import clock
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task
from headrace.errors import InputError
from headrace.gym.env_calls import EnvCall
from headrace.gym.envs.factory import CheckedEnv
from headrace.gym.envs.self_play import ActionSampler
from headrace.gym.episodes import as_record
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec, checksums
from headrace.gym.models.numpy_mlp import one_blas_thread
from headrace.gym.ppo.past_versions import OPPONENT
from headrace.gym.rollout.randomness import GlobalGenerators, seed_globals
from headrace.gym.rollout.runner import EnvRunner, make_envs
from headrace.gym.rollout.sampler import RandomSampler, make_sampler
from headrace.gym.rollout.video import VideoRecorder
from headrace.gym.saved import SavedPolicy
from headrace.gym.types import FragmentTask
from headrace.runtime.devices import pick_device
from headrace.runtime.weights import Weights, not_taken
from headrace.sandbox.user_code import as_input_error
from headrace.telemetry.events import Span
from headrace.watchdog import heartbeat
from headrace.watchdog.state import Deadline

_SLICE_S = 0.005  # the length of one `advance`, for which calls from the driver have to wait
_SLICE_WITHOUT_ACTORS_S = 0.05
_Purpose = Literal["training", "evaluation", "video"]


class GymRollout:
    """Collects fragments for training and plays episodes for evaluation, one task at a time.

    It implements the `RolloutWorker` protocol. Each task is a generator that `advance` resumes.
    `opponent` is the checkpoint in `eval.opponent`, and `calls` are those of `call_envs` so far.
    """

    dtype = torch.float32

    def __init__(
        self,
        env: CheckedEnv,
        spec: ModelSpec,
        config: Config,
        opponent: SavedPolicy | None = None,
        calls: Sequence[EnvCall] = (),
    ) -> None:
        assert config.gym
        rollout = config.rollout
        self.notes: list[str] = []
        self.agent = ActorCritic(spec, device := pick_device(rollout.gpus_per_worker, "rollout"))
        self.max_threads = self.agent.max_threads
        self._env, self._gym, self._evaluation = env, config.gym, config.eval
        self._fragment_steps = math.ceil(config.gym.batch_size / max(rollout.workers, 1))
        limits = rollout.call_timeout_s, config.deadlines.warn_s
        self._deadline = Deadline.under("in an environment", "rollout.call_timeout_s", *limits)
        self._slice_s = _SLICE_S if config.has_actors else _SLICE_WITHOUT_ACTORS_S
        self._version, self._has_trained = 0, False
        self._task_seconds = 0.0
        self._sampler = make_sampler(self.agent)
        self._synced = self.agent.synced_tensors()
        self._training_opponents = [self._sampler]
        if env.is_game and config.gym.past_versions:
            past = ActorCritic(spec, device)
            self._training_opponents.append(make_sampler(past))
            self._synced |= {OPPONENT + name: x for name, x in past.synced_tensors().items()}
        self._eval_opponent: ActionSampler = RandomSampler(env.codec)
        if config.eval.opponent != "random":
            self._eval_opponent = make_sampler(opponent.agent(device) if opponent else self.agent)
        self._earlier_calls = list(calls)
        # Evaluation has its own environments, so that it cuts no training episode short.
        self._runners: dict[_Purpose, EnvRunner] = {}
        self._generators = GlobalGenerators(shares_process=not rollout.workers)
        self._jobs: dict[int, tuple[Generator[None, None, Group], _Purpose]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, tasks: dict[int, Task]) -> None:
        for group_id, task in tasks.items():
            purpose: _Purpose = "evaluation" if task.payload.episodes else "training"
            self._jobs[group_id] = self._run_task(group_id, task.payload), purpose

    def cancel(self, ids: Sequence[int]) -> None:
        for group_id in ids:
            self._jobs.pop(group_id, None)

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        for name, tensor in weights.tensors or ():
            self._synced[name].copy_(tensor)
        for name, checksum in checksums(self._synced).items():
            if checksum != weights.fingerprint.get(name):
                raise not_taken(weights, f"its {name} differ from the learner's")
        self._version = weights.version

    def advance(self) -> list[Group]:
        if not self._jobs:
            return []
        group_id, (job, purpose) = next(iter(self._jobs.items()))
        began = clock.now()
        with (
            heartbeat.deadline(self._deadline),
            self._generators.for_purpose(purpose),
            one_blas_thread(),
        ):
            try:
                while clock.now() < began + self._slice_s:
                    next(job)
            except StopIteration as finished:
                del self._jobs[group_id]
                seconds, self._task_seconds = self._task_seconds + clock.now() - began, 0.0
                return [replace(finished.value, cost=Cost(own=seconds, latency=seconds))]
        self._task_seconds += clock.now() - began
        return []

    def call_envs(
        self, call: EnvCall, seed: int, is_remote: bool
    ) -> list[Any] | bytes | InputError:
        """Call the training environments, which are created from `seed` if there are none yet.

        The user's error is returned, since raising it would end the worker. So would a result
        that Ray could not pickle, which is therefore pickled here.
        """
        with heartbeat.deadline(self._deadline), self._generators.for_purpose("training"):
            is_new, runner = "training" not in self._runners, self._runner("training", seed)
            if is_new and not self._earlier_calls:
                runner.reset(seed)
            try:
                with as_input_error(f"call_envs({call.name!r}) failed"):
                    results = runner.envs.call(*call)
                    return bytes(cloudpickle.dumps(results)) if is_remote else results
            except InputError as error:
                return error

    def pop_wait_times(self) -> dict[str, float]:
        seconds = 0.0
        for runner in self._runners.values():
            seconds, runner.env_seconds = seconds + runner.env_seconds, 0.0
        return {"environment": seconds}

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def sleep(self) -> None:
        """Do nothing, because the network is too small to be worth moving off its device."""

    def close(self) -> None:
        self._jobs.clear()
        for runner in self._runners.values():
            runner.envs.close()

    def _run_task(self, group_id: int, task: FragmentTask) -> Generator[None, None, Group]:
        began, oldest_version, gym = time.time(), self._version, self._gym
        # The seeds are small enough for environments that pass them to a 32-bit generator.
        env_seed, *seeds = np.random.default_rng(task.seed).integers(1 << 30, size=4).tolist()
        samplers = [*self._training_opponents, self._eval_opponent]
        for sampler, seed in zip(samplers, seeds, strict=False):
            sampler.seed(seed)
        fragment = recorder = None
        if task.episodes:
            runner = self._runner(
                "video" if task.is_video else "evaluation", env_seed, task.episodes
            )
            recorder = VideoRecorder() if task.is_video else None
            runner.envs.on_frame = recorder.add if recorder else None
            seed_globals(env_seed)
            yield from runner.evaluate(task.episodes, env_seed, self._evaluation)
        else:
            runner = self._runner("training", env_seed)
            complete = gym.batch_mode == "complete_episodes"
            if complete or not self._has_trained:
                runner.reset(None if self._has_trained else env_seed)
            self._has_trained = True
            fragment = yield from runner.collect(self._fragment_steps, gym.gamma, complete)
        episodes = runner.pop_episodes()
        return Group(
            id=group_id,
            outcome=Outcome.GRADIENT,
            oldest_version=oldest_version,
            rewards=[episode.total for episode in episodes],
            payload=fragment,
            record={"env_steps": len(fragment.rewards) if fragment else 0, **as_record(episodes)},
            spans=[Span("generate", began, time.time() - began)],
            video=recorder.encoded() if recorder else None,
        )

    def _runner(self, purpose: _Purpose, seed: int, most: float = math.inf) -> EnvRunner:
        """Return the runner for this purpose, which is created on first use."""
        if purpose in self._runners:
            return self._runners[purpose]
        env, is_training = self._env, purpose == "training"
        factory = {"evaluation": env.for_evaluation, "video": env.for_video}.get(purpose)
        opponents = self._training_opponents if is_training else [self._eval_opponent]
        seed_globals(seed)
        envs = make_envs(env.made_by(factory), int(min(self._gym.envs_per_worker, most)), opponents)
        self._generators.adopt(envs.generators)
        runner = self._runners[purpose] = EnvRunner(envs, self._sampler)
        if is_training and self._earlier_calls:
            runner.reset(seed)  # the methods may use what `reset` creates
            for call in self._earlier_calls:
                try:
                    with as_input_error(f"call_envs({call.name!r}) failed on new environments"):
                        envs.call(*call)
                except InputError as error:
                    heartbeat.notify(str(error))
        return runner
