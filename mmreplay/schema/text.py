"""Rows of text as bytes, in the layout of zarr's codec `vlen-utf8`: a count, and then each string behind its length."""

import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from .field import Array

_pack_length = struct.Struct("<I").pack


def encode_text(strings: Iterable[str]) -> bytes:
    """Encode one row. Raises `UnicodeEncodeError` for a lone surrogate.

    `numcodecs.VLenUTF8` gives the same bytes, but with a call to it for each row, `extend` takes 50% longer.
    """
    encoded = [string.encode() for string in strings]
    return b"".join([_pack_length(len(encoded)), *[_pack_length(len(data)) + data for data in encoded]])


def decode_text(rows: Sequence[bytes | memoryview], shape: tuple[int, ...]) -> Array:
    """Decode rows of this shape into an object array. Raises `ValueError` if any is garbled."""
    import numcodecs  # slow to import, and stores of raw numbers never need it

    count = math.prod(shape)
    if any(len(row) < 4 + 4 * count or row[:4] != _pack_length(count) for row in rows):
        raise ValueError("it has the wrong number of strings")
    joined = b"".join([_pack_length(count * len(rows)), *(row[4:] for row in rows)])
    strings: Array = numcodecs.VLenUTF8().decode(joined)
    # That decoded all rows in one call, so a garbled length in one row could have shifted the strings of the others.
    sizes = np.fromiter(map(len, map(str.encode, strings)), np.int64).reshape(len(rows), count)
    if (4 + 4 * count + sizes.sum(axis=1)).tolist() != list(map(len, rows)):
        raise ValueError("the lengths of its strings do not add up")
    return strings.reshape(len(rows), *shape)
