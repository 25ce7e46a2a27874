"""Picks, among the job's processes that ended badly, the one whose end made the job fail."""

import re
import signal
import sys
from dataclasses import dataclass, replace

assert sys.platform != "win32"

from headrace.diagnose.advice import DiagnosisOptions, advise
from headrace.diagnose.failure import Cause, Failure
from headrace.diagnose.probes import size
from headrace.diagnose.signals import signal_name
from headrace.watch import wording
from headrace.watch.member import SHELL_SIGNAL_BASE, Member
from headrace.watch.output import Excerpt, Output
from headrace.watch.tree import Tree

ON_THIS_NODE = DiagnosisOptions(on_node=True)
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_VITAL_DAEMONS = {"raylet", "gcs_server"}
_SAME_MOMENT_S = 0.5
"""A peer may notice a death, and report it, this long before the kernel reports it to us."""
_PROMPT_S, _LATE_S = 3, 10
"""How soon a job that says nothing of a death must end for that death to be the cause."""
_ERROR_TEXT_S = 1
"""Lines that come this soon after an error are taken to be part of it."""
_WORKER_EXIT_S = 0.03
_ORDINARY_LINES = 2
_TASK_ERROR_PID = re.compile(r"ray::\S+ \(pid=(\d+), ip=")


@dataclass(frozen=True)
class Suspect:
    """A process whose end is likely to have made the job fail."""

    member: Member
    certain: bool
    decisive: bool
    """Whether it outweighs an exception that the job printed."""


def describe(member: Member) -> Failure:
    """The record of a process that was killed, or that exited, with nothing in the logs."""
    code, held = member.code, f"it last held {size(member.memory)}" if member.memory else None
    if member.killed_for_memory:
        cause = Cause("SIGKILL", f"the kernel's count of oom-kills rose as {member} died")
        failure = Failure("host_memory", "", cause=cause, evidence=held)
    elif code is None:
        failure = Failure("unknown", "", evidence=f"{member} ended, and its status is not known")
    elif code < 0:
        cause = Cause(signal_name(-code), f"{member} was killed by this signal")
        failure = Failure(
            "signal", "", cause=cause, evidence=held if cause.type == "SIGKILL" else None
        )
    else:
        message = f"{member} called exit({code}) or _exit({code}), and printed no traceback"
        failure = Failure("exit", "", cause=Cause("SystemExit", message))
    failure = replace(failure, process=str(member))
    return advise(failure, ON_THIS_NODE) if failure.kind in ("signal", "host_memory") else failure


def how_it_ended(member: Member) -> str:
    if member.code is None:
        return "ended"
    if member.code < 0:
        return f"was killed by {signal_name(-member.code)}"
    return f"exited with status {member.code}"


def signal_in_status(code: int | None) -> int | None:
    """The signal that a shell means by an exit status such as 137."""
    number = (code or 0) - SHELL_SIGNAL_BASE
    return number if 0 < number < signal.SIGSYS else None


def is_involuntary(member: Member) -> bool:
    """Whether it ended in a way in which no launcher ends a process on purpose."""
    return member.killed_for_memory or -(member.code or 0) in _CRASHES


def is_crash(member: Member, output: Output) -> bool:
    """Whether it crashed or was killed outright, and the job printed no progress afterwards."""
    is_ours = not (member.is_service or member.is_ray_worker)  # Ray kills those as a routine.
    is_killed = is_involuntary(member) or (member.code == -signal.SIGKILL and is_ours)
    return is_killed and not went_on(member, output.excerpts())


def is_lost_worker(member: Member, output: Output) -> bool:
    """Whether it is a Python worker that exited with an error while its parent was not looking."""
    parent = member.parent
    if not parent or parent.ended or member.is_awaited or member.is_service:
        return False
    is_worker = member.command == parent.command or "--multiprocessing-fork" in member.command
    has_failed = (member.code or 0) > 0 and not went_on(member, output.excerpts())
    return is_worker and has_failed and parent.is_python


def lost_ray_daemon(tree: Tree) -> Member | None:
    """The last raylet or GCS of a cluster that is otherwise still up. Ray never restarts either."""
    running = {member.program for member in tree.live.values()} & _VITAL_DAEMONS
    missing = _VITAL_DAEMONS - running if running else set()
    return next((m for m in reversed(tree.deaths) if m.program in missing and m.code), None)


def went_on(member: Member, excerpts: list[Excerpt]) -> bool:
    """Whether the job printed ordinary output, at several moments, after the process ended."""
    quiet_until, count = (member.ended or 0) + _SAME_MOMENT_S, 0
    for excerpt in excerpts:
        if excerpt.time < (member.ended or 0) - _SAME_MOMENT_S:
            continue
        if wording.shows_error(excerpt.text):
            quiet_until = excerpt.time + _ERROR_TEXT_S
        elif excerpt.time > quiet_until and wording.is_ordinary(excerpt.text):
            quiet_until, count = excerpt.time + _SAME_MOMENT_S / 2, count + 1
            if count == _ORDINARY_LINES:
                return True
    return False


def _order(member: Member) -> tuple[bool, float, int]:
    """Sort deaths by time. Among those noticed together, a child precedes its parent."""
    # A launcher answers a death with SIGTERM so quickly that the two can be seen in either order.
    delay_s = _SAME_MOMENT_S if member.code == -signal.SIGTERM else 0
    return member.code is None, (member.ended or 0) + delay_s, -len(member.ancestors())


class Suspects:
    """Weighs the deaths in a job that has failed against what the job printed, and when."""

    def __init__(self, tree: Tree, output: Output, *, blames_another: bool) -> None:
        """`blames_another` says that the job's last error only reports a failure elsewhere."""
        self._root, self._deaths = tree.root, list(tree.deaths)
        self._end = tree.root.ended or 0
        self._excerpts = output.excerpts()
        last = self._final_errors()
        self._first_error = last[0].time if last else None
        """When the errors at the end of the output began."""
        self._said = "".join(excerpt.text for excerpt in last)
        self._reports_death = blames_another or wording.reports_death(self._said)
        self._numbers = set(re.findall(r"\d+", self._said))
        raised = set(map(int, _TASK_ERROR_PID.findall(self._said)))
        self._raised = [member for member in self._deaths if member.pid in raised]
        """The Ray workers that lived to report an exception, and ended only afterwards."""

    def likeliest(self) -> Suspect | None:
        """The first death that the job did not survive, and that was not part of its clean-up."""
        deaths = [m for m in self._deaths if self._is_abnormal(m) and self._is_in_time(m)]
        deaths = [m for m in deaths if not (went_on(m, self._excerpts) or self._is_clean_up(m))]
        # Deaths that the job reacted to at once, or that it names, come before older ones.
        deaths = [m for m in deaths if self._is_prompt(m) or self._is_named(m)] or deaths
        named = set(filter(self._is_named, deaths))
        deaths = [m for m in deaths if named & {m, *self._likely_ancestors(m)}] or deaths
        if not deaths:
            return None
        first = min(deaths, key=_order)
        # The order of deaths between two looks is not known. The job went on after it started the
        # older processes, so the newest is the best guess.
        tied = [m for m in deaths if m.was_found_dead and _order(m) == _order(first)]
        is_guess = first in tied and len(tied) > 1
        if is_guess:
            first = max(tied, key=lambda member: (self._is_named(member), member.found))
        is_certain = self._is_certain(first) and (self._is_named(first) or not is_guess)
        return Suspect(first, is_certain, self._is_decisive(first))

    def survived(self) -> list[Member]:
        """The processes that were killed outright before the job's last error, oldest first."""
        return [
            member
            for member in self._deaths
            if (is_involuntary(member) or member.code == -signal.SIGKILL)
            and not member.is_service
            and (member.ended or 0) < (self._first_error or self._end)
        ]

    def _is_named(self, member: Member) -> bool:
        return member.pid >= 100 and str(member.pid) in self._numbers  # Small numbers are common.

    def _likely_ancestors(self, member: Member) -> list[Member]:
        """A child can start and die, and its worker raise and be shut down, between two looks.

        The child is then first seen as an orphan, at the moment at which the worker ends.
        """
        if member.parent or not member.was_found_dead:
            return member.ancestors()
        return [m for m in self._raised if abs((m.ended or 0) - member.found) < _SAME_MOMENT_S]

    def _final_errors(self) -> list[Excerpt]:
        """The output from the first error after which the job did not go on."""
        start, ordinary, error_time = len(self._excerpts), 0, 0.0
        for index, excerpt in enumerate(self._excerpts):
            if wording.shows_error(excerpt.text):
                start, ordinary, error_time = min(start, index), 0, excerpt.time
            elif excerpt.time > error_time + _ERROR_TEXT_S and wording.is_ordinary(excerpt.text):
                ordinary += 1
                start = start if ordinary < _ORDINARY_LINES else len(self._excerpts)
        return self._excerpts[start:]

    def _reaction(self, member: Member) -> float | None:
        """When the job first printed an error, as or after the process ended."""
        since = (member.ended or 0) - _SAME_MOMENT_S
        later = (excerpt for excerpt in self._excerpts if excerpt.time > since)
        return next((excerpt.time for excerpt in later if wording.shows_error(excerpt.text)), None)

    def _delay(self, member: Member) -> float:
        return min(self._reaction(member) or self._end, self._end) - (member.ended or 0)

    def _is_prompt(self, member: Member) -> bool:
        return self._delay(member) < _PROMPT_S

    def _is_in_time(self, member: Member) -> bool:
        if self._reports_death:
            # A process that ended after the last report of an error was ended by the clean-up.
            return self._reaction(member) is not None or self._is_named(member)
        if self._first_error is not None and not (
            is_involuntary(member) or self._is_decisive(member)
        ):
            # The job gave a reason of its own, unless this process printed it as it exited.
            return self._root.repeats_status_of(member) and self._is_prompt(member)
        return (
            self._end - (member.ended or 0) + _SAME_MOMENT_S >= 0 and self._delay(member) < _LATE_S
        )

    def _is_abnormal(self, member: Member) -> bool:
        if is_involuntary(member) or self._is_named(member):
            return True
        if member.is_service or member.is_ray_worker:  # Ray ends them when it shuts down.
            is_first = (member.ended or 0) < (self._first_error or 0)
            return self._reports_death and is_first and member.code == -signal.SIGKILL
        if member.code == -signal.SIGPIPE:  # It only follows from the end of its reader.
            return False
        if member.code in (None, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP):
            is_from_outside = member.is_awaited and member.code is not None
            return is_from_outside or self._reports_death or self._root.repeats_status_of(member)
        return True

    def _is_clean_up(self, member: Member) -> bool:
        """Whether it was ended because its parent had ended, or along with its Ray worker."""
        parent = member.parent
        if not (parent and parent.ended) or is_involuntary(member) or self._is_named(member):
            return False
        if (member.is_awaited and (parent.code or 0) > 0) or parent.repeats_status_of(member):
            return False
        # A Ray worker kills its children just before it exits.
        lead_s = _WORKER_EXIT_S if parent.is_ray_worker else 0
        is_killed = (member.code or -1) < 0
        is_parent_first = (
            (parent.code or 0) <= 0 or parent.is_ray_worker or parent.ended < (member.ended or 0)
        )
        return (
            is_killed
            and is_parent_first
            and -lead_s <= (member.ended or 0) - parent.ended < _LATE_S
        )

    def _is_decisive(self, member: Member) -> bool:
        """Whether it was killed from outside the job, which then failed at once."""
        is_outside = member.killed_for_memory or member.is_awaited
        if not (member.code == -signal.SIGKILL and is_outside and self._is_prompt(member)):
            return False
        # Ordinary output that comes well before the error shows that the job dealt with the death.
        until = (self._first_error or 0) - _SAME_MOMENT_S
        between = (e for e in self._excerpts if (member.ended or 0) < e.time < until)
        return not any(wording.is_ordinary(excerpt.text) for excerpt in between)

    def _is_certain(self, member: Member) -> bool:
        if member.code is None:
            return False
        if self._is_named(member):
            return True
        # With none of these signs, its parent may have killed it on the way out.
        signs = is_involuntary(member), self._reports_death, self._root.repeats_status_of(member)
        return self._is_prompt(member) and (any(signs) or member.is_awaited)
