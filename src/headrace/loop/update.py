"""The driver's side of a step's update."""

from headrace.core.types import Group, Metrics
from headrace.loop.buffer import RolloutBuffer
from headrace.loop.context import RunContext
from headrace.loop.hosts import TimedLearner
from headrace.loop.keeping import StepKeeper
from headrace.loop.workers import LearnerGroup
from headrace.telemetry.events import Phase


class Update:
    """Has the learners train on a batch, while the rollout workers keep generating."""

    def __init__(self, context: RunContext, learners: LearnerGroup, buffer: RolloutBuffer) -> None:
        self._context, self._learners, self._buffer = context, learners, buffer
        self._keeper = StepKeeper(context, learners)

    def run(self, batch: list[Group], step: int) -> Metrics:
        context, learners, buffer = self._context, self._learners, self._buffer
        lr = context.config.learner.lr_at(step, context.config.steps)
        with context.phase(Phase.CONVERT_TO_TRAINING_INPUT, step):
            buffer.generate_until(learners.call(TimedLearner.prepare, batch))
        with context.phase(Phase.RUN_TRAINING, step) as about:
            keep = self._keeper.request(step)
            ranks = buffer.generate_until(learners.call(TimedLearner.train, lr, keep))
            about["cpu"] = sum(rank.cpu_seconds for rank in ranks)
            result, recordings = ranks[0].result, [r.recording for r in ranks if r.recording]
            for name, message in result.incidents.items():
                context.events.incident(name, f"step {step}: {message}", learners.workers[0].name)
            self._keeper.end_step(step, batch, result.metrics, recordings)
            if recordings:
                learners.call(TimedLearner.end_recording).result()
        return {**result.metrics, "policy/lr": lr, "restarts": context.restart_count}

    def may_have_changed_weights(self) -> bool:
        """After `run` has failed, False if it did so before it changed any weight."""
        learners = self._learners
        return not learners.healthy or any(learners.call(TimedLearner.update_began).result())
