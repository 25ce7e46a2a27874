"""The parent's end of one reward process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.llm.rewards.loading import RewardSpec, Sample
from headrace.posix import kill_session

_SHORTEST_LOAD_TIMEOUT_S = 120
_GRACE_S = 2  # for the child to stop itself, which also records its stack


class RewardProcess:
    def __init__(self, spec: RewardSpec, timeout_s: float) -> None:
        self._spec = spec
        self._timeout_s = timeout_s
        descriptor, name = tempfile.mkstemp(prefix="headrace-reward-")
        os.close(descriptor)
        self._stacks = Path(name)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "headrace.llm.rewards.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            # Several run beside the engine, so each keeps to one thread unless told otherwise.
            env={"OMP_NUM_THREADS": "1", **os.environ},
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self) -> None:
        hello = (sys.path, self._spec, self._timeout_s, str(self._stacks))
        answer = self._ask(hello, max(self._timeout_s, _SHORTEST_LOAD_TIMEOUT_S))
        if isinstance(answer, Cause):
            raise InputError(f"llm.reward failed to load: {answer}")
        if answer:
            raise answer

    def score(self, sample: Sample) -> float | Cause:
        answer: float | Cause = self._ask(sample, self._timeout_s)
        return answer

    def kill(self) -> None:
        if self._process.returncode is None:
            kill_session(self._process)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            self._stacks.unlink(missing_ok=True)

    def _ask(self, question: object, timeout_s: float) -> Any:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        backstop = threading.Timer(timeout_s + _GRACE_S, self.kill)
        backstop.daemon = True
        backstop.start()
        try:
            pickle.dump(question, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return self._why_it_ended(timeout_s, killed=backstop.finished.is_set())
        finally:
            backstop.cancel()

    def _why_it_ended(self, timeout_s: float, *, killed: bool) -> Cause:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        kill_session(self._process)
        status = self._process.wait()
        stack = self._stacks.read_text(errors="replace") or None
        if killed or (stack and stack.startswith("Timeout")):
            return Cause("TimeoutError", f"the reward did not return in {timeout_s:g} s", stack)
        if status < 0:
            return Cause(signal.Signals(-status).name, "the reward's process was killed", stack)
        return Cause("SystemExit", f"the reward's process exited with status {status}", stack)
