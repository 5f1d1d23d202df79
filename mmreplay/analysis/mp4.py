"""Writing frames as an MP4 file that browsers play."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from .._util.optional import require
from ..schema.field import Array

_MIN_FPS, _MAX_FPS = 0.001, 1000
_MAX_DENOMINATOR = 10_000
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "18"}

# PyAV converts RGB by BT.601 in limited range. Unless the file says so, players assume BT.709 for large frames.
# The numbers are FFmpeg's.
_BT601_MATRIX = 6
_LIMITED_RANGE = 1
_SRGB_PRIMARIES = 1
_SRGB_TRANSFER = 13


def write_mp4(frames: Iterator[Array], path: Path, fps: float) -> None:
    """Encode one or more grey or RGB frames of one size as H.264, holding only a few at a time.

    A frame with an odd height or width has its last row or column repeated, because yuv420p needs even sizes.
    """
    if not _MIN_FPS <= fps <= _MAX_FPS:
        raise ValueError(f"got {fps:g} frames a second, expected from {_MIN_FPS} to {_MAX_FPS} for an MP4")
    av = require("av", "video")
    first = next(frames)
    height, width = first.shape[:2]
    padding = [(0, height % 2), (0, width % 2), (0, 0)][: first.ndim]
    pixel_format = "rgb24" if first.ndim == 3 else "gray"
    rate = Fraction(fps).limit_denominator(_MAX_DENOMINATOR)
    # "faststart" puts the index first, so that a browser can play the file before it has all of it.
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate=rate, options=_ENCODER_OPTIONS)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        codec.colorspace, codec.color_range = _BT601_MATRIX, _LIMITED_RANGE
        codec.color_primaries, codec.color_trc = _SRGB_PRIMARIES, _SRGB_TRANSFER
        for frame in itertools.chain([first], frames):
            even = np.pad(frame, padding, mode="edge") if height % 2 or width % 2 else frame
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format=pixel_format)))
        container.mux(stream.encode(None))
