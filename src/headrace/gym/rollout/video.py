"""Records an episode as an animated WebP image, which browsers play and which needs no ffmpeg."""

import io
from typing import Any

import numpy as np

from headrace.gym.envs.inspection import frame_of

_MOST_FRAMES = 300
_LONGEST_SIDE, _SHORTEST_SIDE = 480, 160  # in pixels, of a frame's longer side
_USUAL_FPS, _SHORTEST_MS, _LONGEST_MS, _LAST_FRAME_MS = 30, 20, 1000, 1500


class VideoRecorder:
    """Keeps the frames of one episode. Of a long one, it keeps and draws only every nth."""

    def __init__(self) -> None:
        self._frames: list[Any] = []
        self._seen, self._stride, self._fps = 0, 1, float(_USUAL_FPS)

    def add(self, env: Any) -> None:
        from PIL import Image

        if len(self._frames) == _MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride
        if self._seen % self._stride == 0:
            self._fps = getattr(env, "metadata", {}).get("render_fps") or _USUAL_FPS
            pixels = frame_of(env)[..., :3]
            if pixels.dtype.kind == "f" and pixels.max() <= 1:
                pixels = pixels * 255
            image = Image.fromarray(pixels.astype(np.uint8))
            if (zoom := _SHORTEST_SIDE // max(image.size)) > 1:  # such as a pixel for each cell
                size = image.width * zoom, image.height * zoom
                image = image.resize(size, Image.Resampling.NEAREST)
            image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.BILINEAR)
            self._frames.append(image.resize(self._frames[0].size) if self._frames else image)
        self._seen += 1

    def encoded(self) -> bytes:
        first, *rest = self._frames
        each = min(max(round(1000 * self._stride / self._fps), _SHORTEST_MS), _LONGEST_MS)
        file, durations = io.BytesIO(), [each] * len(rest) + [_LAST_FRAME_MS]
        first.save(file, "WEBP", save_all=True, append_images=rest, duration=durations, method=0)
        return file.getvalue()
