"""Rows whose first axis varies. Within the package they are object arrays of arrays, and a batch has them padded."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._util.arrays import Array
from .text import ONE_VALUE_HEADER, value_sizes

LENGTHS = "lengths/"
"""Before a ragged field's name, it names the attribute of a batch that has the lengths of its rows."""
Padded = tuple[Array, Array]
"""Ragged rows as one array with zeros after each, and their lengths."""


def as_objects(items: Sequence[Any]) -> Array:
    """An array with one axis, whose elements are `items`. `np.array` would look into them."""
    return np.fromiter(items, object, len(items))


def decode_ragged(rows: Sequence[bytes | memoryview], dtype: np.dtype[Any], item_shape: tuple[int, ...]) -> Array:
    """Decode rows that `text.encode_bytes` has laid out. Raises `ValueError` if any is garbled."""
    stops = _lengths(value_sizes(rows), math.prod(item_shape) * dtype.itemsize).cumsum().tolist()
    items = np.frombuffer(bytearray().join([row[ONE_VALUE_HEADER:] for row in rows]), dtype).reshape(-1, *item_shape)
    return as_objects([items[start:stop] for start, stop in pairwise([0, *stops])])


def decode_padded(rows: Sequence[bytes | memoryview], item_size: int) -> tuple[bytearray, Array]:
    """`decode_ragged` and then `pad`, for at least one row, but as bytes. It copies each byte only once."""
    sizes = value_sizes(rows)
    lengths, surplus = _lengths(sizes, item_size), sizes - sizes.min()
    zeros = memoryview(bytes(int(surplus.max())))
    parts: list[bytes | memoryview] = [zeros] * (2 * len(rows))
    parts[::2] = [row[ONE_VALUE_HEADER:] for row in rows]
    parts[1::2] = [zeros[size:] for size in surplus.tolist()]
    return bytearray().join(parts), lengths


def _lengths(sizes: Array, item_size: int) -> Array:
    if (sizes % item_size).any():
        raise ValueError("it does not have a whole number of items")
    return sizes // item_size


def pad(rows: Array, dtype: np.dtype[Any], item_shape: tuple[int, ...]) -> Padded:
    """Turn an object array of rows into one array, with zeros after each row, and the lengths of the rows."""
    flat = rows.ravel().tolist()
    lengths = list(map(len, flat))
    longest = max(lengths, default=0)
    padded = np.zeros((len(flat), longest, *item_shape), dtype)
    for at, length in enumerate(lengths):
        padded[at, :length] = flat[at]
    return padded.reshape(*rows.shape, longest, *item_shape), np.array(lengths, np.int64).reshape(rows.shape)


def holds_arrays(rows: Array) -> bool:
    """Whether these are ragged rows, and there is at least one."""
    return rows.dtype == object and rows.size > 0 and isinstance(rows.flat[0], np.ndarray)


def unpad(padded: Any, lengths: Any) -> list[Any]:
    """The inverse of `pad`, for one leading axis. The rows share their memory with `padded`."""
    return [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]
