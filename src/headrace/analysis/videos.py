"""The video of each evaluation, in `videos/step-N.webp`."""

import re
from collections.abc import Sequence
from pathlib import Path

from headrace.core.types import Group

VIDEOS = "videos"


def video_file(run: Path, step: int) -> Path:
    return run / VIDEOS / f"step-{step}.webp"


def filmed_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9][0-9]*)\.webp", p.name) for p in (run / VIDEOS).glob("*"))
    return sorted(int(match[1]) for match in names if match)


def video_in(groups: Sequence[Group]) -> bytes | None:
    return next((group.video for group in groups if group.video), None)


def write_video(path: Path, video: bytes) -> None:
    """Write a video whole or not at all."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}")
    try:
        draft.write_bytes(video)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
