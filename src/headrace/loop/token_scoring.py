"""Having groups' tokens scored, by the teacher's workers or else by the learner.

A teacher's workers get each group as it finishes, from the buffer's thread, so that they work while
the others do. The learner is called only by the main thread, while it is idle.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from headrace.core.types import Group
from headrace.loop.hosts import ScorerHost
from headrace.loop.workers import Workers
from headrace.runtime.roles import TEACHER

Wait = Callable[[Future[Any]], Any]


class TokenScoring:
    """The driver's side of `TokenScorer`."""

    def __init__(self, workers: Workers) -> None:
        self._learners, self._teachers = workers.learners, workers.with_role(TEACHER)
        self._turns = itertools.count()
        self._pending: dict[int, tuple[Future[list[Group]], int]] = {}
        """By a group's id, the call that scores it, and its place in that call."""

    def begin(self, groups: Sequence[Group]) -> None:
        """Divide the groups that need scoring among the teacher's workers, if it has any."""
        new = [group for group in groups if group.needs_logprobs and group.id not in self._pending]
        count = len(self._teachers)
        for share in filter(None, (new[first::count] for first in range(count))):
            call = self._teachers[next(self._turns) % count].call(ScorerHost.score, share)
            self._pending.update({group.id: (call, place) for place, group in enumerate(share)})

    def finish(self, groups: Sequence[Group], wait: Wait = Future.result) -> list[Group]:
        """Return the groups, of which those that needed it have been scored."""
        wanted = [group for group in groups if group.needs_logprobs]
        if wanted and not self._teachers:
            scored = wait(self._learners.call(ScorerHost.score, wanted))[0]
        else:
            self.begin(wanted)
            calls = [self._pending.pop(group.id) for group in wanted]
            scored = [wait(call)[place] for call, place in calls]
        by_id = {group.id: group for group in scored}
        return [by_id.get(group.id, group) for group in groups]

    def forget(self, group: int) -> None:
        self._pending.pop(group, None)
