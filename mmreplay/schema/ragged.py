"""Rows whose first axis varies. Within the package they are object arrays of arrays, and a batch has them padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .field import Array
from .text import only_values

LENGTHS = "lengths/"
"""Before a ragged field's name, it names the attribute of a batch that has the lengths of its rows."""


def as_objects(items: Sequence[Any]) -> Array:
    """An array with one axis, whose elements are `items`. `np.array` would look into them."""
    return np.fromiter(items, object, len(items))


def decode_ragged(rows: Sequence[bytes | memoryview], dtype: np.dtype[Any], item_shape: tuple[int, ...]) -> Array:
    """Decode rows that `text.encode_bytes` has laid out. Raises `ValueError` if any is garbled."""
    item = np.dtype((dtype, item_shape))
    return as_objects([np.frombuffer(data, item).copy() for data in only_values(rows)])


def pad(rows: Array, dtype: np.dtype[Any], item_shape: tuple[int, ...]) -> tuple[Array, Array]:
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
