"""The rollout worker for language models, which turns prompts into scored groups.

Every method runs on the role's own thread. `advance` steps the engine once, and then lets the
episodes run until each is waiting again.
"""

import asyncio
import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any

from headrace.analysis.profile import Cost
from headrace.config.llm import LLMConfig
from headrace.config.rollout import RolloutConfig
from headrace.core import clock
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task
from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.llm import algorithms
from headrace.llm.data.chat import Chat
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.protocol import Engine, StopConditions
from headrace.llm.engines.vllm.engine import VllmEngine
from headrace.llm.limits import cause_of
from headrace.llm.model.loading import ModelSource, compute_dtype
from headrace.llm.model.lora import add_adapter
from headrace.llm.model.parts import Model
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rollout.episode import EpisodeRunner
from headrace.llm.rollout.event_loop import SteppedLoop, outside_any_loop
from headrace.llm.rollout.group import OpenGroup
from headrace.llm.rollout.sampler import Sampler
from headrace.llm.types import PromptTask, Trajectory
from headrace.runtime.devices import pick_device
from headrace.runtime.weights import Weights
from headrace.telemetry.events import Span
from headrace.watchdog import heartbeat

_WAIT_S = 0.01  # short, because calls from the driver wait behind it
_OPEN_EPISODES_PER_SEQUENCE = 2


class LLMRolloutWorker:
    """A `RolloutWorker` that owns an engine, and runs episodes against it."""

    max_threads: int | None = None

    def __init__(
        self,
        llm: LLMConfig,
        rollout: RolloutConfig,
        sources: Mapping[str, tuple[LLMConfig, ScoringSpec]],
        *,
        stop_tokens: frozenset[int],
        legacy_calls: bool,
        warn_s: float,
        vllm_arguments: dict[str, Any],
        shares_device: bool,
    ) -> None:
        self._llm, self._algorithm = llm, algorithms.load_algorithm(llm)
        source, gpus = ModelSource(llm.model, llm.revision), rollout.gpus_per_worker
        tokenizer = source.tokenizer()
        stopping = StopConditions(stop_tokens, llm.stop, tokenizer)
        if llm.engine == "vllm":
            self.engine: Engine = VllmEngine(llm, vllm_arguments, gpus, stopping)
        else:
            load = functools.partial(_load_model, source, llm, gpus)
            self.engine = NativeEngine(load, stopping, llm.engine_args, shares_device=shares_device)
        self.dtype, self.notes = self.engine.dtype, self.engine.notes
        self._loop = SteppedLoop()
        shared: dict[int, EpisodeRunner] = {}
        for own, spec in sources.values():
            if id(spec) not in shared:
                chat = Chat(tokenizer, own, spec.tools, legacy_calls=legacy_calls)
                arguments = own, rollout, spec, chat, warn_s, stop_tokens, self._loop
                shared[id(spec)] = EpisodeRunner(*arguments)
        self._runners = list(shared.values())
        self._runner_of = {name: shared[id(spec)] for name, (_, spec) in sources.items()}
        self._version = 0
        self._queued: dict[int, PromptTask] = {}
        self._open: dict[int, OpenGroup] = {}
        self._finished: dict[int, Group] = {}
        self._sampler = Sampler(self.engine, stopping)
        self._wait_times: defaultdict[str, float] = defaultdict(float)

    @property
    def busy(self) -> bool:
        return bool(self._open or self._finished)

    def submit(self, tasks: dict[int, Task]) -> None:
        if not (self._open or self.engine.busy):
            # Or a step's rounding would depend on whether an evaluation had come before it.
            self.engine.clear_cache()
        self._queued |= {group_id: task.payload for group_id, task in tasks.items()}
        self._open_queued()
        self._loop.poll()  # vLLM generates between calls to `advance`, so it gets the prompts now

    def cancel(self, ids: Sequence[int]) -> None:
        for group_id in ids:
            self._queued.pop(group_id, None)
            self._finished.pop(group_id, None)
            if group := self._open.pop(group_id, None):
                group.future.cancel()
        self._loop.step()  # the cancelled episodes drop their requests and environments
        self._open_queued()
        self._loop.poll()

    def load_weights(self, weights: Weights) -> None:
        self.engine.load_weights(weights)
        self._version = weights.version

    def advance(self) -> list[Group]:
        if self.engine.busy:
            self._sampler.step()
        elif not self._finished:
            began = clock.now()
            self._loop.wait(_WAIT_S)
            heartbeat.beat()  # each call to the sandbox has its own deadline
            seconds = clock.now() - began
            waits = (runner.waiting_for for runner in self._runners)
            self._wait_times[next((w for w in waits if w != "reward"), "reward")] += seconds
            self._wait_times["idle"] += seconds
        self._loop.step()
        finished, self._finished = self._finished, {}
        return list(finished.values())

    def pop_wait_times(self) -> dict[str, float]:
        waits, self._wait_times = self._wait_times, defaultdict(float)
        for runner in self._runners:
            for pool in runner.pools:
                state = "reward" if pool is runner.scorer.pool else "environment"
                waits[state] += pool.seconds_in_place
                pool.seconds_in_place = 0
        return dict(waits)

    def set_threads(self, count: int) -> None:
        self.engine.set_threads(count)

    def sleep(self) -> None:
        self.engine.sleep()

    def close(self) -> None:
        with outside_any_loop(), closing(self._loop), ExitStack() as stack:
            for runner in self._runners:
                stack.callback(runner.close)
        self._open.clear()
        self.engine.close()

    def _open_queued(self) -> None:
        """Start queued groups, in order."""
        limit = self._max_episodes()
        while self._queued and not (limit and self._open_episodes() >= limit):
            group_id = next(iter(self._queued))
            group = OpenGroup(group_id, self._queued.pop(group_id), self._version)
            self._open[group_id], group.future = group, self._loop.start(self._run_group(group))

    def _max_episodes(self) -> int:
        """How many episodes may be open at once, or 0 for any number.

        A multi-turn episode's timeout runs from its start, so only a few more of those are open
        than the engine can decode at once.
        """
        limit = _OPEN_EPISODES_PER_SEQUENCE * self.engine.max_sequences
        for agents in filter(None, (runner.agents for runner in self._runners)):
            limit = min(limit, agents.max_episodes)
        return limit if any(runner.spec.has_turns for runner in self._runners) else 0

    def _open_episodes(self) -> int:
        return sum(group.task.request.samples for group in self._open.values())

    async def _run_group(self, group: OpenGroup) -> None:
        generate = self._sampler.generate
        if group.task.is_scored:
            count, runner = group.task.request.samples, self._runner_of[group.task.source]
            episodes = [runner.run(group, index, generate) for index in range(count)]
            trajectories = await asyncio.gather(*episodes)
            await runner.scorer.score_together(group, trajectories, self._version)
            result = await self._score(runner, group, trajectories)
        else:
            turn = await generate(group, group.task.request, 0)
            result = Group(group.id, Outcome.ZERO_VARIANCE, group.version, [], turn.text)
        self._finished[group.id] = result
        del self._open[group.id]
        self._open_queued()

    async def _score(
        self, runner: EpisodeRunner, group: OpenGroup, trajectories: list[Trajectory]
    ) -> Group:
        """Total the rewards, have the algorithm score the group, and build the result."""
        llm, task = self._llm, group.task
        needs_none = llm.algorithm == "distill"
        totals = [
            None if needs_none and not t.scores else runner.spec.rewards.total(t.scores)
            for t in trajectories
        ]
        for trajectory, total in zip(trajectories, totals, strict=True):
            trajectory.reward = None if isinstance(total, Cause) else total
        causes = [total if isinstance(total, Cause) else None for total in totals]
        errors = list(filter(None, causes))
        outcome = Outcome.FAILED if errors else Outcome.ZERO_VARIANCE
        if len(trajectories) - len(errors) >= self._algorithm.min_rewards:
            try:
                await self._algorithm.score_group(trajectories)
            except InputError as error:
                outcome, errors = Outcome.FAILED, [cause_of(error), *errors]
            else:
                has_signal = self._algorithm.has_signal(trajectories)
                outcome = Outcome.GRADIENT if has_signal else Outcome.ZERO_VARIANCE
        versions = [t.turns[0].completion.versions[0] for t in trajectories if t.turns]
        pools, agent = runner.pools[:2], runner.spec.agent
        # An evaluation at another temperature would not measure the policy's KL.
        is_on_policy = task.request.temperature == llm.temperature
        return Group(
            id=group.id,
            outcome=outcome,
            oldest_version=min(versions, default=group.version),
            rewards=[trajectory.reward for trajectory in trajectories],
            payload=trajectories,
            record=runner.recorder.record(task, trajectories, causes),
            spans=[
                Span("generate", group.began, group.last_completion_at - group.began),
                Span("reward", group.last_completion_at, time.time() - group.last_completion_at),
            ],
            error=errors[0] if errors else None,
            incidents=group.incidents,
            needs_logprobs=bool(llm.teacher) and is_on_policy and outcome is not Outcome.FAILED,
            cost=Cost(
                source=task.source,
                own=group.engine_share,
                latency=group.latency,
                tokens=max(trajectory.length for trajectory in trajectories),
                rewards=tuple(round(seconds, 4) for seconds, _ in group.call_times),
                reward_cpu=sum(cpu for _, cpu in group.call_times),
                process_start=sum(pool.seconds_to_start for pool in pools),
                agent_seconds=fmean([own for own, _ in group.agent_times] or [0]),
                model_seconds=fmean([waited for _, waited in group.agent_times] or [0]),
                env_seconds=group.awaited_seconds / len(trajectories) if runner.envs else 0,
                max_open=math.ceil(self._max_episodes() / len(trajectories)),
                needs_processes=bool(agent and (agent.command or not agent.shares_process)),
            ),
        )


def _load_model(source: ModelSource, llm: LLMConfig, gpus: float) -> Model:
    device = pick_device(gpus, "rollout")
    model = source.model(compute_dtype(llm.dtype, device), device)
    return add_adapter(model, llm) if llm.lora_rank else model
