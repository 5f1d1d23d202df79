"""Means that leave out NaN and infinite values."""

import numpy as np

from ..._util.arrays import Array


def finite_mean(values: Array) -> float:
    """The mean of the finite values, or NaN if there is none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else np.nan


def means_by(groups: Array, values: Array, count: int) -> Array:
    """`finite_mean` for each of `count` groups. `groups` has the group of each value."""
    finite = np.isfinite(values)
    sums = np.bincount(groups[finite], values[finite], minlength=count)
    sizes = np.bincount(groups[finite], minlength=count)
    return np.where(sizes, sums / np.maximum(sizes, 1), np.nan)
