"""Writing frames as an MP4 file that browsers play."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Self

import numpy as np

from .._util.arrays import Array
from .._util.optional import require

_MIN_FPS, _MAX_FPS = 0.001, 1000
_MAX_DENOMINATOR = 10_000
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "18"}

# PyAV converts RGB by BT.601 in limited range. Unless the file says so, players assume BT.709 for large frames.
# The numbers are FFmpeg's.
_BT601_MATRIX = 6
_LIMITED_RANGE = 1
_SRGB_PRIMARIES = 1
_SRGB_TRANSFER = 13


class Mp4Writer:
    """Encodes grey or RGB frames of one shape as H.264, holding only a few at a time. Use it in a `with` block.

    The usual pixel format needs an even height and width, so an odd one has its last row or column repeated. With
    `exact`, such frames keep their size, in a format that fewer players know. `options` go to the encoder.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], fps: float, *, exact: bool = False, **options: str) -> None:
        if not _MIN_FPS <= fps <= _MAX_FPS:
            raise ValueError(f"got {fps:g} frames a second, expected from {_MIN_FPS} to {_MAX_FPS} for an MP4")
        self._av = require("av", "video")
        height, width = shape[:2]
        is_odd = bool(height % 2 or width % 2)
        self._padding = None
        if is_odd and not exact:
            self._padding = [(0, height % 2), (0, width % 2), (0, 0)][: len(shape)]
            height, width = height + height % 2, width + width % 2
        self.pixel_format = "yuv444p" if is_odd and exact else "yuv420p"
        rate = Fraction(fps).limit_denominator(_MAX_DENOMINATOR)
        # "faststart" puts the index first, so that a browser can play the file before it has all of it.
        self._container = self._av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        self._stream = self._container.add_stream("libx264", rate=rate, options=_ENCODER_OPTIONS | options)
        codec = self._stream.codec_context
        codec.height, codec.width = height, width
        codec.pix_fmt, codec.colorspace, codec.color_range = self.pixel_format, _BT601_MATRIX, _LIMITED_RANGE
        codec.color_primaries, codec.color_trc = _SRGB_PRIMARIES, _SRGB_TRANSFER

    def add(self, frame: Array) -> None:
        if self._padding:
            frame = np.pad(frame, self._padding, mode="edge")
        converted = self._av.VideoFrame.from_ndarray(frame, format="rgb24" if frame.ndim == 3 else "gray")
        self._container.mux(self._stream.encode(converted))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            with self._container:
                if error is None:
                    self._container.mux(self._stream.encode(None))  # this flushes the frames that the encoder holds
        finally:
            # The encoder's threads last until it is freed. If that were left to the garbage collector, it could happen
            # in a forked child, which lacks those threads and would wait for them for ever.
            del self._stream, self._container


def write_mp4(frames: Iterator[Array], path: Path, fps: float) -> None:
    """Encode one or more frames."""
    first = next(frames)
    with Mp4Writer(path, first.shape, fps) as writer:
        for frame in itertools.chain([first], frames):
            writer.add(frame)
