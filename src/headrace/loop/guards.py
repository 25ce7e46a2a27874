"""Stopping a run whose groups can teach it nothing."""

from collections import deque

from headrace.diagnose.failure import RunError
from headrace.loop.protocol import Group, Workload
from headrace.schedule import Outcome

# Two steps' worth, and never so few that a couple of unlucky calls end a run.
_SMALLEST_FAILURE_WINDOW = 8


class Guards:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._patience = workload.no_gradient_steps * workload.groups_per_step
        self._without_gradient: list[Group] = []
        self._window = max(2 * workload.groups_per_step, _SMALLEST_FAILURE_WINDOW)
        self._recent: deque[Group] = deque(maxlen=self._window)

    def check(self, group: Group) -> None:
        self._recent.append(group)
        if 2 * sum(recent.outcome is Outcome.FAILED for recent in self._recent) > self._window:
            raise RunError(self._workload.explain_failures(list(self._recent)))
        if group.outcome is Outcome.GRADIENT:
            self._without_gradient.clear()
        elif self._patience:
            self._without_gradient.append(group)
            if len(self._without_gradient) >= self._patience:
                raise RunError(self._workload.explain_no_gradient(self._without_gradient))
