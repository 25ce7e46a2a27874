"""The Gymnasium rollout worker."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np
import torch

from headrace.analysis.profile import Cost
from headrace.config import Config
from headrace.core import clock
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task
from headrace.gym.envs.factory import CheckedEnv
from headrace.gym.envs.vector import make_envs
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.rollout.runner import EnvRunner
from headrace.gym.rollout.sampler import make_sampler
from headrace.gym.types import FragmentTask
from headrace.runtime.devices import pick_device
from headrace.runtime.weights import Weights, fingerprint, not_taken
from headrace.telemetry.events import Span
from headrace.watchdog import heartbeat
from headrace.watchdog.state import Deadline

_SLICE_S = 0.005  # the length of one `advance`, for which calls from the driver have to wait


class GymRollout:
    """Collects fragments for training and plays episodes for evaluation, one task at a time.

    It implements the `RolloutWorker` protocol. Each task is a generator that `advance` resumes.
    """

    dtype = torch.float32

    def __init__(self, env: CheckedEnv, spec: ModelSpec, config: Config) -> None:
        assert config.gym
        rollout = config.rollout
        self.notes: list[str] = []
        self.agent = ActorCritic(spec, pick_device(rollout.gpus_per_worker, "rollout"))
        self.max_threads = self.agent.max_threads
        self._env, self._gym, self._evaluation = env, config.gym, config.eval
        self._fragment_steps = math.ceil(config.gym.batch_size / max(rollout.workers, 1))
        limits = rollout.call_timeout_s, config.deadlines.warn_s
        self._deadline = Deadline.under("in an environment", "rollout.call_timeout_s", *limits)
        self._version = 0
        self._task_seconds = 0.0
        self._sampler = make_sampler(self.agent)
        # Evaluation has its own environments, so that it cuts no training episode short.
        self._runners: dict[str, EnvRunner] = {}
        self._jobs: dict[int, Generator[None, None, Group]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, tasks: dict[int, Task]) -> None:
        for group_id, task in tasks.items():
            self._jobs[group_id] = self._run_task(group_id, task.payload)

    def cancel(self, ids: Sequence[int]) -> None:
        for group_id in ids:
            self._jobs.pop(group_id, None)

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        state = self.agent.synced_tensors()
        for name, tensor in weights.tensors or ():
            state[name].copy_(tensor)
        for name, tensor in state.items():
            if fingerprint(tensor, weights.dtype) != weights.fingerprint.get(name):
                raise not_taken(weights, f"its {name} differ from the learner's")
        self._version = weights.version

    def advance(self) -> list[Group]:
        if not self._jobs:
            return []
        group_id, job = next(iter(self._jobs.items()))
        began = clock.now()
        with heartbeat.deadline(self._deadline):
            try:
                while clock.now() < began + _SLICE_S:
                    next(job)
            except StopIteration as finished:
                del self._jobs[group_id]
                seconds, self._task_seconds = self._task_seconds + clock.now() - began, 0.0
                return [replace(finished.value, cost=Cost(own=seconds, latency=seconds))]
        self._task_seconds += clock.now() - began
        return []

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
        env_seed, action_seed = np.random.default_rng(task.seed).integers(1 << 30, size=2).tolist()
        self._sampler.seed(action_seed)
        fragment = None
        if task.episodes:
            runner = self._runner("evaluation", min(task.episodes, gym.envs_per_worker))
            yield from runner.evaluate(task.episodes, env_seed, self._evaluation)
        else:
            is_new = "training" not in self._runners
            runner = self._runner("training", gym.envs_per_worker)
            complete = gym.batch_mode == "complete_episodes"
            if is_new or complete:
                runner.reset(env_seed if is_new else None)
            fragment = yield from runner.collect(self._fragment_steps, gym.gamma, complete)
        episodes = runner.pop_episodes()
        lengths = [length for _, length in episodes]
        return Group(
            id=group_id,
            outcome=Outcome.GRADIENT,
            oldest_version=oldest_version,
            rewards=[total for total, _ in episodes],
            payload=fragment,
            record={"env_steps": len(fragment.rewards) if fragment else 0, "lengths": lengths},
            spans=[Span("generate", began, time.time() - began)],
        )

    def _runner(self, purpose: str, count: int) -> EnvRunner:
        """Return the runner for training or for evaluation, which is created on first use."""
        if purpose not in self._runners:
            env = (purpose == "evaluation" and self._env.for_evaluation) or self._env
            self._runners[purpose] = EnvRunner(make_envs(env, count), self._sampler)
        return self._runners[purpose]
