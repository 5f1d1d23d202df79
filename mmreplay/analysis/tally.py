"""The running statistics of one field: those of a block of rows, and the joining of blocks."""

from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from ..kernel.moments import column_moments
from .quantiles import as_matrix

_MAX_LISTED_IDS = 10
# The columns of a narrow array are slow to reduce, so several rows are laid side by side, up to this many columns.
_WIDTH = 2048
_MIN_FOLDED_ROWS = 16  # laying rows side by side leaves at least this many
_SHIFT_SAMPLES = 16  # about this many rows give the first estimate of the mean
_MIN_SQUARES = 1e-25  # a smaller sum of squares may have lost terms to underflow


class Tally(NamedTuple):
    """Running statistics of some steps. Each array has an entry for each element of a flattened row.

    The arrays cover only the finite values. For an element that has none, `mean` is 0, and `least` and `most` are NaN.
    """

    steps: int
    finite: Array  # how many values are finite
    mean: Array
    squares: Array  # the sum of the squared distances from the mean
    least: Array
    most: Array
    nonfinite_counts: tuple[int, ...] = (0, 0)  # of NaNs, and of infinities
    nonfinite_ids: tuple[list[int], ...] = ([], [])  # the first steps that have a NaN, and an infinity

    def join(self, later: "Tally") -> "Tally":
        """Add the tally of later steps.

        It uses the formula of Chan, Golub and LeVeque, which stays accurate if the mean is far larger than the spread.
        """
        finite = self.finite + later.finite
        gap = later.mean - self.mean
        share = later.finite / np.maximum(finite, 1)
        return Tally(
            self.steps + later.steps,
            finite,
            self.mean + gap * share,
            self.squares + later.squares + gap * share * self.finite * gap,
            np.fmin(self.least, later.least),
            np.fmax(self.most, later.most),
            tuple(a + b for a, b in zip(self.nonfinite_counts, later.nonfinite_counts, strict=True)),
            tuple((a + b)[:_MAX_LISTED_IDS] for a, b in zip(self.nonfinite_ids, later.nonfinite_ids, strict=True)),
        )

    def summary(self, shape: tuple[int, ...]) -> dict[str, Array]:
        """The "min", "max", "mean" and "std" of each element of rows that have this shape."""
        mean, std = np.where(self.finite, self.mean, np.nan), np.sqrt(self.squares / self.finite)
        flat = {"min": self.least, "max": self.most, "mean": mean, "std": std}
        return {name: values.reshape(shape) for name, values in flat.items()}


def empty_tally(shape: tuple[int, ...]) -> Tally:
    zeros = np.zeros(shape).ravel()
    return Tally(0, zeros, zeros, zeros, zeros + np.nan, zeros + np.nan)


def tally_of(rows: Array, first_index: int = 0) -> Tally:
    """Tally one or more rows. In the place of ids, the result has indices, which start at `first_index`."""
    rows = as_matrix(rows)
    max_fold = max(1, min(len(rows) // _MIN_FOLDED_ROWS, _WIDTH // rows.shape[1]))
    fold = 1 << (max_fold.bit_length() - 1)  # a full block's length is a power of two, so this leaves no remainder
    count = len(rows) // fold * fold
    tally = _quick_tally(rows[:count], fold) or _careful_tally(rows[:count], first_index)
    if count < len(rows):
        return tally.join(tally_of(rows[count:], first_index + count))
    return tally


def tally_of_ragged(rows: Array) -> Tally:
    """`tally_of`, for an object array of rows. Each of their items counts as a row would."""
    items = np.concatenate(rows.tolist())
    tally = tally_of(items) if len(items) else empty_tally(items.shape[1:])
    ids = tally.nonfinite_ids
    if any(tally.nonfinite_counts):
        step_of_item = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        masks = (test(items).reshape(len(items), -1).any(axis=1) for test in (np.isnan, np.isinf))
        ids = tuple(np.unique(step_of_item[mask])[:_MAX_LISTED_IDS].tolist() for mask in masks)
    return tally._replace(steps=len(rows), nonfinite_ids=ids)


def _quick_tally(rows: Array, fold: int) -> Tally | None:
    """The fast path, which lays `fold` rows side by side. The number of rows must be a multiple of `fold`.

    Returns None if a value is not finite, or if the squares overflow or underflow.
    """
    count, width = rows.shape
    dtype = np.float32 if rows.dtype == np.float32 or rows.itemsize == 1 else np.float64
    # The sums are of distances from an estimate of the mean. Squares of the values themselves would lose the variance.
    estimate = rows[:: max(1, count // _SHIFT_SAMPLES)].mean(axis=0, dtype=dtype)
    least, most, sums, squares = column_moments(rows.reshape(-1, fold * width), np.tile(estimate, fold))
    least, most = least.reshape(fold, -1).min(axis=0), most.reshape(fold, -1).max(axis=0)
    sums, squares = sums.reshape(fold, -1).sum(axis=0), squares.reshape(fold, -1).sum(axis=0)
    varies = least < most
    if not np.isfinite(squares).all() or ((squares < _MIN_SQUARES) & varies).any():
        return None
    correction = sums / count
    # An element that never varies gets its exact value as the mean and a spread of 0, free of rounding errors.
    mean = np.where(varies, estimate + correction, least)
    squares = np.maximum(squares - sums * correction, 0) * varies
    return Tally(count, np.full(width, count), mean, squares, least, most)


def _careful_tally(rows: Array, first_index: int) -> Tally:
    """The slow path, which handles any values."""
    nonfinite_masks = np.isnan(rows), np.isinf(rows)
    is_finite = np.isfinite(rows)
    finite = is_finite.sum(axis=0)
    if rows.dtype.kind == "f":
        rows = np.where(is_finite, rows, np.nan)  # `fmin` and `fmax` skip NaN, but not infinity
    least, most = np.fmin.reduce(rows), np.fmax.reduce(rows)
    # Dividing before the sum keeps very large values from overflowing.
    mean = np.where(least == most, least, np.sum(rows / np.maximum(finite, 1), axis=0, where=is_finite))
    squares = np.sum((rows - mean) ** 2, axis=0, where=is_finite)
    counts = tuple(int(mask.sum()) for mask in nonfinite_masks)
    indices = (first_index + np.flatnonzero(mask.any(axis=1)) for mask in nonfinite_masks)
    ids = tuple(some[:_MAX_LISTED_IDS].tolist() for some in indices)
    return Tally(len(rows), finite, mean, squares, least, most, counts, ids)
