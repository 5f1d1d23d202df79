"""Rows of values of any length, as zarr's `vlen-utf8` and `vlen-bytes` lay them out.

A row is the number of its values, and then each value behind its length. Those numbers are uint32.
"""

import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from .._util.arrays import Array

_pack_length = struct.Struct("<I").pack
ONE_VALUE_HEADER = 8
"""The bytes that come before the value in a row that has just one."""


def encode_bytes(values: Sequence[bytes]) -> bytes:
    """Encode one row. numcodecs gives the same bytes, but with a call to it for each row, `extend` takes 50% longer."""
    return b"".join([_pack_length(len(values)), *[_pack_length(len(data)) + data for data in values]])


def encode_text(strings: Iterable[str]) -> bytes:
    """`encode_bytes`, for text. Raises `UnicodeEncodeError` for a lone surrogate."""
    return encode_bytes([string.encode() for string in strings])


def decode_values(rows: Sequence[bytes | memoryview], shape: tuple[int, ...], *, text: bool) -> Array:
    """Decode rows of this shape into an object array of str or bytes. Raises `ValueError` if any is garbled."""
    import numcodecs  # slow to import, and stores of raw numbers never need it

    count = math.prod(shape)
    if any(len(row) < 4 + 4 * count or row[:4] != _pack_length(count) for row in rows):
        raise ValueError("it has the wrong number of values")
    joined = b"".join([_pack_length(count * len(rows)), *(row[4:] for row in rows)])
    values: Array = (numcodecs.VLenUTF8() if text else numcodecs.VLenBytes()).decode(joined)
    # That decoded all rows in one call, so a garbled length in one row could have shifted the values of the others.
    sizes = np.fromiter(map(len, map(str.encode, values) if text else values), np.int64).reshape(len(rows), count)
    if (4 + 4 * count + sizes.sum(axis=1)).tolist() != list(map(len, rows)):
        raise ValueError("the lengths of its values do not add up")
    return values.reshape(len(rows), *shape)


def only_values(rows: Sequence[bytes | memoryview]) -> list[memoryview]:
    """The value of each row that has just one, without copying it. Raises `ValueError` if any row is garbled."""
    value_sizes(rows)
    return [memoryview(row)[ONE_VALUE_HEADER:] for row in rows]


def value_sizes(rows: Sequence[bytes | memoryview]) -> Array:
    """The size of the value of each row that has just one. Raises `ValueError` if any row is garbled."""
    sizes = np.fromiter(map(len, rows), np.int64, len(rows)) - ONE_VALUE_HEADER
    headers = b"".join([row[:ONE_VALUE_HEADER] for row in rows])
    if headers != (sizes << 32 | 1).tobytes():
        raise ValueError("its header gives the wrong length")
    return sizes
