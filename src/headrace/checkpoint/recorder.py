"""The learner's side of keeping a step: writing an update's inputs before they are overwritten.

A learner asks its recorder between each backward pass and the optimizer's step. Every rank sees the
same norms and the same request, so all decide alike and make the same collective calls.
"""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from headrace.checkpoint.storage import Listing, StoragePath
from headrace.core.protocols import WriteFiles
from headrace.core.spikes import SpikeDetector
from headrace.diagnose.failure import Cause
from headrace.diagnose.probes import size
from headrace.errors import InputError
from headrace.log import logger
from headrace.runtime.distributed import ProcessGroup

_CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class KeepRequest:
    """When the driver wants the next step kept, and how much disk it may take."""

    is_named: bool
    spikes: SpikeDetector
    room_if_finite: float
    room_if_nonfinite: float
    folder: Path | None
    """Where to write. None for an actor, whose node may not share the run directory."""

    def room(self, norm: float) -> float:
        return self.room_if_finite if math.isfinite(norm) else self.room_if_nonfinite


@dataclass
class Recording:
    """What one rank has recorded of a step."""

    norms: list[float]
    """The norm of each of the step's updates."""
    update: int
    """The index of the recorded update: the first that was not finite, or else the largest."""
    size: int
    """An estimate of the bytes that all the ranks' files take together."""
    files: Listing = field(default_factory=dict)
    problem: str | None = None
    """Why the files could not be written, and what to do about that."""


class UpdateRecorder:
    """Writes the files of at most one update of each step. Without a request, it writes none."""

    def __init__(self, ranks: ProcessGroup) -> None:
        self.recording: Recording | None = None
        self._ranks = ranks
        self._request: KeepRequest | None = None
        self._norms: list[float] = []
        self._folder: Path | None = None

    @property
    def is_on(self) -> bool:
        return self._request is not None

    def begin_step(self, request: KeepRequest | None) -> None:
        self._request, self._norms = request, []

    def wants(self, norm: float) -> bool:
        """Count an update, and say whether to `record` it.

        A step's norm is the mean of its updates', so if it is a spike then so is one of theirs.
        """
        if not (request := self._request):
            return False
        self._norms.append(norm)
        if self.recording:
            recorded = self._norms[self.recording.update]
            return math.isfinite(recorded) and (norm > recorded or not math.isfinite(norm))
        return request.is_named or request.spikes.is_spike(norm)

    def record(self, estimated_bytes: int, parts: Iterable[WriteFiles]) -> None:
        """Write the last update's files, unless they do not fit. A failed write is only noted."""
        assert self._request is not None
        self.discard()
        self.recording = recording = Recording(self._norms, len(self._norms) - 1, estimated_bytes)
        if estimated_bytes > self._request.room(self._norms[-1]):
            return
        with _noting_failure(recording):
            self._folder = self._request.folder or Path(tempfile.mkdtemp(prefix="headrace-replay-"))
            self._folder.parent.mkdir(exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            require_space(self._folder, estimated_bytes)
        if not any(self._ranks.gather(recording.problem)):
            for write in parts:  # to the end even after a failure, as the other ranks do
                if not recording.problem:
                    with _noting_failure(recording):
                        recording.files |= StoragePath(str(self._folder)).upload(write)
        if recording.problem:
            self._remove_files()

    def read(self, name: str, offset: int) -> bytes:
        """Return a piece of a recorded file."""
        assert self._folder is not None
        with (self._folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    def discard(self) -> None:
        self.recording = None
        self._remove_files()

    def _remove_files(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None


@runtime_checkable
class Replayable(Protocol):
    """A `Learner` whose steps can be kept for `headrace replay`."""

    recorder: UpdateRecorder


def require_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"it needs {size(needed)}, and the disk of {folder.parent} has {size(free)} free; "
            "free space there"
        )


def write_problem(error: Exception) -> str:
    return f"its files could not be written ({Cause.of(error)}); check the disk's free space"


@contextmanager
def _noting_failure(recording: Recording) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # training must go on
        logger.debug("a step could not be kept", exc_info=True)
        recording.problem = str(error) if isinstance(error, InputError) else write_problem(error)
