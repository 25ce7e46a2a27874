"""Preflight's dry run of an agent, in a child process, against an endpoint with made-up replies."""

import asyncio
import functools
import math
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from headrace.checks.check import Check, plural
from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.llm.agents import global_keys
from headrace.llm.agents.command import PYTHONS
from headrace.llm.agents.global_keys import KeyInGlobal
from headrace.llm.agents.plan import AgentPlan
from headrace.llm.agents.results import without_key
from headrace.llm.agents.types import MODEL, Endpoint
from headrace.llm.dry_run import Schemas
from headrace.llm.endpoint.keys import INVALID_KEY
from headrace.llm.endpoint.server import EndpointServer
from headrace.llm.endpoint.types import ChatReply, ChatRequest, RequestError
from headrace.llm.types import Row
from headrace.sandbox.code_upload import current_bundle
from headrace.sandbox.dispatcher import PROCESS_LOST
from headrace.sandbox.shared_process import Call, SharedProcess
from headrace.sandbox.user_code import serialize, their_place
from headrace.watchdog.state import Deadline

_FIRST_CALL_S = 8  # a program has yet to import its SDK
_WAIT_S = 2
_POLL_S = 0.01
_MOST_CALLS = 4
_NO_PACKAGE = re.compile(r"ModuleNotFoundError|ImportError|No module named|Cannot find module")
_NO_FILE = re.compile(r"FileNotFoundError|No such file|SyntaxError|exited with status 12[67]\b")
_SKIP = "if only this episode is at fault, set checks.skip=agent"
_STALE_KEY = "goes on using its first episode's key or URL, so each episode needs a new process"


class _Episode:
    """One episode, and the `Session` that answers it. Its first reply waits for `release`."""

    def __init__(self, server: EndpointServer, row: Row) -> None:
        self.requests: list[ChatRequest] = []
        self.release = threading.Event()
        self._key = server.open(self)
        self.call = Call((row, Endpoint(server.base_url_for(self._key), self._key, MODEL)))

    async def reply(self, request: ChatRequest) -> ChatReply:
        self.requests.append(request)
        if len(self.requests) > _MOST_CALLS:
            raise RequestError("this is a check before the run, and it has no more replies")
        while request is self.requests[0] and not self.release.is_set():
            await asyncio.sleep(_POLL_S)
        return ChatReply({"role": "assistant", "content": "42"}, "stop", 1, 1)

    @property
    def answer(self) -> Any:
        return self.call.result.result() if self.call.result.done() else None

    @property
    def cause(self) -> Cause | None:
        result = self.answer.result if isinstance(self.answer, KeyInGlobal) else self.answer
        return without_key(result, self._key) if isinstance(result, Cause) else None


class _Mismatches:
    """A `Session` that counts and refuses the requests whose key and URL are not one episode's."""

    count = 0

    async def reply(self, request: ChatRequest) -> ChatReply:
        self.count += 1
        raise RequestError(INVALID_KEY, status=401, code="invalid_api_key")


def try_agent(
    plan: AgentPlan, row: Row | None, timeout_s: float
) -> tuple[Check, AgentPlan, Schemas]:
    """Return the check, the plan that suits the agent, and the tools that it offered the model.

    With no row, the agent is only loaded. Raises `InputError` if it does not load.
    """
    loads = Check("agent", "ok", "it loads"), plan, Schemas()
    with ExitStack() as stack:
        try:
            process, start = _load(plan, timeout_s, stack)
        except InputError:
            if not callable(plan.function):
                raise
            plan.load()  # it is for this process, and need not work in another
            return loads
        if row is None:
            return loads
        server = stack.enter_context(closing(EndpointServer(MODEL)))
        first, second = _Episode(server, row), _Episode(server, row)
        start(first.call)
        _wait_for(lambda: first.requests or first.call.result.done(), _FIRST_CALL_S)
        if first.requests and plan.function:
            plan, sharing = _try_sharing(plan, start, first, second, server)
        else:
            first.release.set()
            _wait_for(first.call.result.done, _WAIT_S if first.requests else 0)
            sharing = None
        cause = (process.crash or second.cause) if first.cause == PROCESS_LOST else first.cause
        check = _outcome(plan, first, cause)
        tools = next((request.tools for request in first.requests if request.tools), [])
    if sharing and check.status != "fail":
        check = Check("agent", "warn", f"the agent {sharing}", global_keys.FIX)
    return check, plan, tools


def _load(
    plan: AgentPlan, timeout_s: float, stack: ExitStack
) -> tuple[SharedProcess, Callable[[Call], None]]:
    """Load the agent in a child that ends with `stack`, and return it and its `submit`."""
    if callable(plan.function):
        plan = replace(plan, function=serialize(plan.function, "", for_other_processes=True))
    deadline = Deadline("in the agent", "deadlines.start_s", timeout_s, math.inf)
    lock = threading.RLock()
    settings = plan.service, current_bundle(), deadline, lock
    process = SharedProcess(*settings, lambda _: None, preflight=True)

    def locked(method: Callable[..., None], *args: Any) -> None:
        with lock:
            method(*args)

    stack.callback(process.join)
    stack.callback(locked, process.kill)
    _wait_for(lambda: process.has_loaded or process.load_error, math.inf)  # it has its own limit
    if process.load_error:
        raise process.load_error
    return process, functools.partial(locked, process.submit)


def _try_sharing(
    plan: AgentPlan,
    start: Callable[[Call], None],
    first: _Episode,
    second: _Episode,
    server: EndpointServer,
) -> tuple[AgentPlan, str | None]:
    """Run a second episode while the first waits for a reply, and see whose key each uses."""
    server.open_to_all(mismatches := _Mismatches())
    second.release.set()
    elsewhere = len(first.requests)
    start(second.call)
    # An agent that blocks its event loop lets the second begin only after the first has ended.
    if not _wait_for(lambda: second.call.began, _WAIT_S / 2):
        first.release.set()
        _wait_for(first.call.result.done, _WAIT_S)
    has_ended = _wait_for(second.call.result.done, _WAIT_S)
    if has_ended and not second.requests and len(first.requests) + mismatches.count > elsewhere:
        return replace(plan, shares_process=False, reuses_process=False), _STALE_KEY
    elsewhere = len(second.requests) + mismatches.count
    first.release.set()
    _wait_for(first.call.result.done, _WAIT_S)
    found = [one.answer.where for one in (first, second) if isinstance(one.answer, KeyInGlobal)]
    if has_ended and len(second.requests) + mismatches.count > elsewhere:
        found.append("a global")
    if found:
        return replace(plan, shares_process=False), global_keys.described(found[0])
    return plan, None


def _outcome(plan: AgentPlan, episode: _Episode, cause: Cause | None) -> Check:
    calls = len(episode.requests)
    if cause and calls <= _MOST_CALLS:
        when = "after a made-up reply" if calls else "before it called the model"
        found = f"the agent failed {when}: {cause}{their_place(cause)}"
        if _NO_PACKAGE.search(str(cause)):
            fix = "install what it imports"
            if plan.command and plan.command[0] in PYTHONS:
                fix += f" for the first {plan.command[0]} on PATH, or name {sys.executable} instead"
            return Check("agent", "fail", found, f"{fix}; {_SKIP}")
        if not calls and _NO_FILE.search(str(cause)):
            return Check("agent", "fail", found, f"correct the file or its path; {_SKIP}")
        fix = "fix it, unless it fails only on such replies" if calls else "fix it"
        return Check("agent", "warn", found, f"{fix}; an episode that fails is not scored")
    if calls:
        return Check("agent", "ok", f"it made {plural(calls, 'call')} in a made-up episode")
    if episode.call.result.done():
        fix = "give its client the endpoint's base_url and api_key"
        return Check("agent", "warn", "the agent returned without calling the model", fix)
    return Check("agent", "ok", f"it loads, and had not called the model after {_FIRST_CALL_S} s")


def _wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = clock.now() + seconds
    while not (is_true := bool(condition())) and clock.now() < deadline:
        time.sleep(_POLL_S)
    return is_true
