"""Frames as JPEG files, by the package `simplejpeg`. A frame is uint8, of shape (H, W, 3), (H, W, 1) or (H, W)."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .._util.optional import require
from .._util.threads import for_each
from ..errors import SchemaError

JPEG = "jpeg"
DEFAULT_QUALITY = 90
MAGIC = b"\xff\xd8\xff"
"""How every JPEG file starts."""

_MAX_SIDE = 65_500  # libjpeg's limit
_THREADED_BYTES = 1 << 20  # for fewer pixels than this, starting threads costs more than it saves

_Pixels = npt.NDArray[np.uint8]


class JpegBytes(bytes):
    """A JPEG file that is known to decode. Its type also tells it from the bytes of a frame's pixels."""

    __slots__ = ()


@functools.cache
def library() -> Any:
    return require("simplejpeg", "jpeg")


def require_frame_shape(shape: tuple[Any, ...]) -> None:
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or None in shape or max(shape) > _MAX_SIDE:
        advice = (
            "Move the channels to the last axis, drop any alpha, or for a stack of frames pass pool= and stack_axis="
        )
        raise SchemaError(
            f"got frames of shape {shape} for JPEG, expected (H, W, 3), (H, W, 1) or (H, W), with sides of at most "
            f"{_MAX_SIDE}. {advice if len(shape) > 2 else 'Declare the shape of a frame'}"
        )


def _colours(shape: tuple[int, ...]) -> str:
    return "RGB" if shape[2:] == (3,) else "GRAY"


def encode(pixels: Any, shape: tuple[int, ...], quality: int) -> JpegBytes:
    """Encode a frame, given the bytes of its pixels in C order."""
    frame = np.frombuffer(pixels, np.uint8).reshape(*shape[:2], -1)
    colours = _colours(shape)
    return JpegBytes(library().encode_jpeg(frame, quality, colours, "420" if colours == "RGB" else "Gray", False))


def shape_of(data: bytes | memoryview) -> tuple[int, ...]:
    """The shape that a file's header gives: (H, W, 3), or (H, W) if it is grey. Raises `ValueError` if it has none."""
    if data[:3] != MAGIC:
        raise ValueError(f"it starts with {bytes(data[:8])!r}")
    try:
        height, width, colours, _ = library().decode_jpeg_header(data)
    except KeyError:  # simplejpeg has no name for some rare ways to subsample the colours
        raise ValueError("its colours are subsampled in an unusual way") from None
    if colours not in ("Gray", "YCbCr", "RGB"):
        raise ValueError(f"its colours are {colours}")
    return (height, width) if colours == "Gray" else (height, width, 3)


def require_shape(data: bytes | memoryview, shape: tuple[int, ...]) -> None:
    """Raise `ValueError` unless the header gives this shape. A grey file may stand for a colour frame."""
    found = shape_of(data)
    if found[:2] != shape[:2] or found[2:] not in ((), shape[2:]):
        raise ValueError(f"it has the shape {found}")


def checked(data: bytes | memoryview, shape: tuple[int, ...]) -> JpegBytes:
    """Raise `ValueError` unless the file decodes to a frame of this shape."""
    require_shape(data, shape)
    if type(data) is JpegBytes:
        return data
    # At an eighth of the size, all of the file is still read, in about a third of the time.
    library().decode_jpeg(data, _colours(shape), min_height=1, min_width=1)
    return JpegBytes(data)


def decode(files: Sequence[bytes | memoryview], shape: tuple[int, ...]) -> _Pixels:
    """Decode one or more files into a new array. Raises `ValueError` if any is garbled or has another shape."""
    require_shape(files[0], shape)  # before much memory is taken
    frames = np.empty((len(files), *shape), np.uint8)
    decode_into(list(frames), files)
    return frames


def decode_into(frames: Sequence[_Pixels], files: Sequence[bytes | memoryview]) -> None:
    """`decode`, into a contiguous array for each file. A file that claims to be larger takes no memory."""
    decode_jpeg, shape = library().decode_jpeg, frames[0].shape
    colours = _colours(shape)

    def decode_one(at: int) -> None:
        found = decode_jpeg(files[at], colours, buffer=frames[at])
        if found.shape[:2] != shape[:2]:
            raise ValueError(f"it has the shape {found.shape}")

    for_each(decode_one, len(files), threaded=len(files) * frames[0].nbytes >= _THREADED_BYTES)
