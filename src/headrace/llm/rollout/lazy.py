"""A rollout worker for SFT, which samples nothing unless `Trainer.generate` is called."""

from collections.abc import Callable, Sequence

from headrace.config.llm import LLMConfig
from headrace.core.protocols import RolloutWorker
from headrace.core.types import Group, Task
from headrace.llm.model.loading import compute_dtype
from headrace.runtime.devices import pick_device
from headrace.runtime.weights import Weights


class LazyRolloutWorker:
    """A `RolloutWorker` that starts its engine only when it is first given weights."""

    max_threads: int | None = None

    def __init__(self, start: Callable[[], RolloutWorker], llm: LLMConfig, gpus: float) -> None:
        self.notes: list[str] = []
        self.dtype = compute_dtype(llm.dtype, pick_device(gpus, "rollout"))
        self._start = start
        self._worker: RolloutWorker | None = None

    @property
    def busy(self) -> bool:
        return bool(self._worker and self._worker.busy)

    def load_weights(self, weights: Weights) -> None:
        self._started().load_weights(weights)

    def submit(self, tasks: dict[int, Task]) -> None:
        self._started().submit(tasks)

    def cancel(self, ids: Sequence[int]) -> None:
        if self._worker:
            self._worker.cancel(ids)

    def advance(self) -> list[Group]:
        return self._worker.advance() if self._worker else []

    def pop_wait_times(self) -> dict[str, float]:
        return self._worker.pop_wait_times() if self._worker else {}

    def set_threads(self, count: int) -> None:
        if self._worker:
            self._worker.set_threads(count)

    def sleep(self) -> None:
        if self._worker:
            self._worker.sleep()

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _started(self) -> RolloutWorker:
        self._worker = self._worker or self._start()
        return self._worker
