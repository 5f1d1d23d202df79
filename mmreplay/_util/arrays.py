"""Small operations on arrays of ids, which numpy lacks or does slowly."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
INT64 = np.dtype(np.int64)
NO_IDS: Array = np.empty(0, np.int64)


def as_bytes(rows: Array) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data


def distinct(rows: Array) -> Array:
    """`np.unique`, which takes several times as long."""
    rows = np.sort(rows, axis=None)
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])


def first_of_each(ids: Array) -> Array:
    """The indices at which an id comes up for the first time, in order."""
    return np.sort(np.unique(ids, return_index=True)[1])


def ends_of_runs(values: Array) -> Array:
    """The last index of each run of equal values. There must be a value."""
    return np.append(np.flatnonzero(values[1:] != values[:-1]), len(values) - 1)


def starts_of_runs(ends: Array) -> Array:
    """The first indices that go with the result of `ends_of_runs`."""
    return np.append(0, ends[:-1] + 1)


def is_among(values: Array, known: Array) -> Array:
    """`np.isin`, for a sorted `known`."""
    if not known.size:
        return np.zeros(len(values), bool)
    found: Array = known.take(known.searchsorted(values), mode="clip") == values
    return found


def as_range_if_consecutive(ids: Array) -> Array | range:
    """One or more ids, as a range if they are one, since that is read faster."""
    return range(ids[0], ids[-1] + 1) if (np.diff(ids) == 1).all() else ids
