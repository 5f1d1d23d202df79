"""The extremes and the sums of each column of a matrix, for statistics. The C code is in `moments.c`."""

import numpy as np

from .. import kernel
from .arrays import Array

# Rows are summed in slices of this many. A slice stays in the processor's cache, and is short enough to be summed in
# float32. Rows that are wider than `_WIDTH` make shorter slices.
_SLICE_ROWS = 96
_WIDTH = 2048
_MIN_SLICE_ROWS = 8


def column_moments(rows: Array, shifts: Array) -> tuple[Array, Array, Array, Array]:
    """The least and the greatest value of each column, and the sums of its distances from its shift and their squares.

    The distances have the dtype of `shifts`. The C code and the twin add them in different orders. If a column has a
    NaN, its sums are NaN, and its extremes mean nothing.
    """
    least, most = rows[0].copy(), rows[0].copy()
    sums, squares = np.zeros(len(shifts)), np.zeros(len(shifts))
    if kernel.native and kernel.native.moments(rows, shifts, least, most, sums, squares):
        return least, most, sums, squares
    slice_rows = max(_MIN_SLICE_ROWS, _SLICE_ROWS * _WIDTH // max(_WIDTH, len(shifts)))
    ones = np.ones(slice_rows, shifts.dtype)  # a product with ones sums the columns faster than `sum` does
    scratch = np.empty((min(slice_rows, len(rows)), len(shifts)), shifts.dtype)
    for start in range(0, len(rows), slice_rows):
        part = rows[start : start + slice_rows]
        np.minimum(least, np.minimum.reduce(part), out=least)
        np.maximum(most, np.maximum.reduce(part), out=most)
        distances = np.subtract(part, shifts, out=scratch[: len(part)])
        sums += ones[: len(part)] @ distances
        squares += ones[: len(part)] @ np.square(distances, out=distances)
    return least, most, sums, squares
