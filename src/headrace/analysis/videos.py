"""The video of each evaluation, in `videos/step-N.webp`."""

from collections.abc import Sequence
from pathlib import Path

from headrace.analysis.answers import steps_of_files
from headrace.core.types import Group
from headrace.posix import replacing

VIDEOS = "videos"


def video_file(run: Path, step: int) -> Path:
    return run / VIDEOS / f"step-{step}.webp"


def filmed_steps(run: Path) -> list[int]:
    return steps_of_files(run / VIDEOS, ".webp")


def video_in(groups: Sequence[Group]) -> bytes | None:
    return next((group.video for group in groups if group.video), None)


def write_video(path: Path, video: bytes) -> None:
    """Write a video whole or not at all."""
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(video)
