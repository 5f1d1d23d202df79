"""Rows of text as bytes, in the layout of zarr's codec `vlen-utf8`: a count, and then each string behind its length."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

from .field import Array

_LAST_STRING = "end"


@functools.cache
def _codec() -> Any:
    import numcodecs  # slow to import, and stores of numbers may never need it

    return numcodecs.VLenUTF8()


def encode_text(strings: Array | str) -> bytes:
    """Encode one row: a string, or a flat object array of them. Raises `UnicodeEncodeError` for a lone surrogate."""
    return bytes(_codec().encode(strings))


def decode_text(rows: Sequence[bytes | memoryview], shape: tuple[int, ...]) -> Array:
    """Decode rows of this shape into an object array. Raises `ValueError` if any is garbled."""
    count = math.prod(shape)
    if any(len(row) < 4 + 4 * count or struct.unpack_from("<I", row) != (count,) for row in rows):
        raise ValueError("it has the wrong number of strings")
    # All rows are decoded in one call. The codec ignores bytes that are left over, so a known string goes last.
    parts = [struct.pack("<I", count * len(rows) + 1), *(row[4:] for row in rows), encode_text(_LAST_STRING)[4:]]
    strings: Array = _codec().decode(b"".join(parts))
    if strings[-1] != _LAST_STRING:
        raise ValueError("the lengths of its strings do not add up")
    return strings[:-1].reshape(len(rows), *shape)
