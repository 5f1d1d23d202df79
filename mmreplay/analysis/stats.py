"""Statistics of each field, computed in one pass over the store."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._util.progress import bar
from .._util.threads import THREADS, threaded_map
from ..bulk.blocks import Keep, in_order
from ..bulk.readable import Readable
from ..errors import SchemaError
from ..schema.field import Array, Names, select
from ..schema.kinds import numbers_of
from .quantiles import RowSample, as_matrix, as_shares

_MAX_LISTED_IDS = 10
_BLOCK_BYTES = 24 << 20
# numpy reduces the columns of a narrow array slowly, so several rows are laid side by side, up to this many columns.
_WIDTH = 2048
# Rows of that width are summed in slices of this many. A slice stays in the processor's cache, and is short enough to
# be summed in float32. Wider rows make shorter slices.
_SLICE_ROWS = 96
_MIN_SLICE_ROWS = 8
_MIN_FOLDED_ROWS = 16  # laying rows side by side leaves at least this many
_SHIFT_SAMPLES = 16  # about this many rows give the first estimate of the mean
_MIN_SQUARES = 1e-25  # a smaller sum of squares may have lost terms to underflow


@dataclass(frozen=True)
class FieldStats:
    """Statistics of one field, from `ReplayBuffer.stats`.

    Attributes
    ----------
    steps : int
        How many steps were read.
    mean, std, min, max : ndarray
        Each has the shape of a row. They are over the finite values, and NaN for an element that has none. For float32
        and narrower fields, the error of `mean` and `std` is about a millionth of `std`. For a ragged field they
        lack the first axis, and are over all items of all rows.
    nan_count, inf_count : int
        How many values are NaN, and how many are infinite.
    nan_ids, inf_ids : list of int
        The first ten steps that have such a value.
    quantiles : ndarray or None
        If any were asked for: a row for each, with the shape of `mean`.
    overall_quantiles : ndarray or None
        The same, over all the elements together.
    quantile_error : float
        0 if the quantiles are exact. If the field is too large for that, they come from a random part of its rows.
        The result for `q` then lies between the true ones for `q - quantile_error` and `q + quantile_error`, with a
        chance of 99.9% for each element.
    """

    steps: int
    mean: Array
    std: Array
    min: Array
    max: Array
    nan_count: int
    inf_count: int
    nan_ids: list[int]
    inf_ids: list[int]
    quantiles: Array | None = None
    overall_quantiles: Array | None = None
    quantile_error: float = 0.0

    def overall(self) -> tuple[float, float, float, float]:
        """Combine the statistics of all the elements of a row, with the same weight for each.

        Returns
        -------
        tuple of float
            The mean, the standard deviation, the minimum and the maximum. All are NaN if no value is finite.
        """
        known = ~np.isnan(self.mean)
        if not known.any():
            return (np.nan,) * 4
        with np.errstate(all="ignore"):
            std = np.sqrt((self.std[known] ** 2).mean() + self.mean[known].var())
            mean, least, most = self.mean[known].mean(), self.min[known].min(), self.max[known].max()
        return float(mean), float(std), float(least), float(most)


class _Tally(NamedTuple):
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

    def join(self, later: "_Tally") -> "_Tally":
        """Add the tally of later steps.

        It uses the formula of Chan, Golub and LeVeque, which stays accurate if the mean is far larger than the spread.
        """
        finite = self.finite + later.finite
        gap = later.mean - self.mean
        share = later.finite / np.maximum(finite, 1)
        return _Tally(
            self.steps + later.steps,
            finite,
            self.mean + gap * share,
            self.squares + later.squares + gap * share * self.finite * gap,
            np.fmin(self.least, later.least),
            np.fmax(self.most, later.most),
            tuple(a + b for a, b in zip(self.nonfinite_counts, later.nonfinite_counts, strict=True)),
            tuple((a + b)[:_MAX_LISTED_IDS] for a, b in zip(self.nonfinite_ids, later.nonfinite_ids, strict=True)),
        )

    def result(self, shape: tuple[int, ...]) -> FieldStats:
        """The statistics of a field whose rows have this shape."""
        nan_count, inf_count = self.nonfinite_counts
        nan_ids, inf_ids = self.nonfinite_ids
        return FieldStats(
            steps=self.steps,
            mean=np.where(self.finite, self.mean, np.nan).reshape(shape),
            std=np.sqrt(self.squares / self.finite).reshape(shape),
            min=self.least.reshape(shape),
            max=self.most.reshape(shape),
            nan_count=nan_count,
            inf_count=inf_count,
            nan_ids=list(nan_ids),
            inf_ids=list(inf_ids),
        )


def _empty_tally(shape: tuple[int, ...]) -> _Tally:
    zeros = np.zeros(shape).ravel()
    return _Tally(0, zeros, zeros, zeros, zeros + np.nan, zeros + np.nan)


def _tally(rows: Array, first_index: int = 0) -> _Tally:
    """Tally one or more rows. In the place of ids, the result has indices, which start at `first_index`."""
    rows = as_matrix(rows)
    max_fold = max(1, min(len(rows) // _MIN_FOLDED_ROWS, _WIDTH // rows.shape[1]))
    fold = 1 << (max_fold.bit_length() - 1)  # a full block's length is a power of two, so this leaves no remainder
    count = len(rows) // fold * fold
    tally = _quick_tally(rows[:count], fold) or _careful_tally(rows[:count], first_index)
    if count < len(rows):
        return tally.join(_tally(rows[count:], first_index + count))
    return tally


def _tally_ragged(rows: Array) -> _Tally:
    """`_tally`, for an object array of rows. Each of their items counts as a row would."""
    items = np.concatenate(rows.tolist())
    tally = _tally(items) if len(items) else _empty_tally(items.shape[1:])
    ids = tally.nonfinite_ids
    if any(tally.nonfinite_counts):
        step_of_item = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        masks = (test(items).reshape(len(items), -1).any(axis=1) for test in (np.isnan, np.isinf))
        ids = tuple(np.unique(step_of_item[mask])[:_MAX_LISTED_IDS].tolist() for mask in masks)
    return tally._replace(steps=len(rows), nonfinite_ids=ids)


def _quick_tally(rows: Array, fold: int) -> _Tally | None:
    """The fast path, which lays `fold` rows side by side. The number of rows must be a multiple of `fold`.

    Returns None if a value is not finite, or if the squares overflow or underflow.
    """
    count, width = rows.shape
    dtype = np.float32 if rows.dtype == np.float32 or rows.itemsize == 1 else np.float64
    folded = rows.reshape(-1, fold * width)
    slice_rows = max(_MIN_SLICE_ROWS, _SLICE_ROWS * _WIDTH // max(_WIDTH, width))
    # The sums are of distances from an estimate of the mean. Squares of the values themselves would lose the variance.
    estimate = rows[:: max(1, count // _SHIFT_SAMPLES)].mean(axis=0, dtype=dtype)
    shifts = np.tile(estimate, fold)
    ones = np.ones(slice_rows, dtype)  # a product with ones sums the columns faster than `sum` does
    scratch = np.empty((min(slice_rows, len(folded)), len(shifts)), dtype)
    sums, squares = np.zeros(len(shifts)), np.zeros(len(shifts))
    least, most = folded[0].copy(), folded[0].copy()
    for start in range(0, len(folded), slice_rows):
        part = folded[start : start + slice_rows]
        np.minimum(least, np.minimum.reduce(part), out=least)
        np.maximum(most, np.maximum.reduce(part), out=most)
        distances = np.subtract(part, shifts, out=scratch[: len(part)])
        sums += ones[: len(part)] @ distances
        squares += ones[: len(part)] @ np.square(distances, out=distances)

    least, most = least.reshape(fold, -1).min(axis=0), most.reshape(fold, -1).max(axis=0)
    sums, squares = sums.reshape(fold, -1).sum(axis=0), squares.reshape(fold, -1).sum(axis=0)
    varies = least < most
    if not np.isfinite(squares).all() or ((squares < _MIN_SQUARES) & varies).any():
        return None
    correction = sums / count
    # An element that never varies gets its exact value as the mean and a spread of 0, free of rounding errors.
    mean = np.where(varies, estimate + correction, least)
    squares = np.maximum(squares - sums * correction, 0) * varies
    return _Tally(count, np.full(width, count), mean, squares, least, most)


def _careful_tally(rows: Array, first_index: int) -> _Tally:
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
    return _Tally(len(rows), finite, mean, squares, least, most, counts, ids)


def stats(
    buf: Readable, keep: Keep, fields: Names, quantiles: npt.ArrayLike | None, progress: bool | None
) -> dict[str, FieldStats]:
    """The implementation of `ReplayBuffer.stats`."""
    shares = None if quantiles is None else as_shares(quantiles)
    schema = buf.schema if buf.stop else {}  # before the first step, a field may have no shape or dtype yet
    real = [name for name, field in schema.items() if numbers_of(field).is_real]
    if fields is None:
        names = real
    else:
        names = [name for name in select(schema, fields) if name in real]
        if not names:
            raise SchemaError(f"got fields={fields!r}, expected at least one of the fields with real numbers, {real}")

    def tally_block(block: tuple[Array | range, dict[str, Array]]) -> tuple[int, dict[str, _Tally]]:
        ids, rows = block
        tallies = {}
        with np.errstate(all="ignore"):  # each thread has its own error state
            for name in names:
                tally = _tally_ragged(rows[name]) if schema[name].ragged else _tally(rows[name])
                found = tuple([int(ids[at]) for at in indices] for indices in tally.nonfinite_ids)
                tallies[name] = tally._replace(nonfinite_ids=found)
        return len(ids), tallies

    def blocks() -> Iterator[tuple[Array | range, dict[str, Array]]]:
        # One block for each thread, and the one being read.
        for ids, rows in in_order(buf, names, _BLOCK_BYTES, THREADS + 1, keep):
            for name, sample in samples.items():
                sample.add(np.concatenate(rows[name].tolist()) if schema[name].ragged else rows[name])
            yield ids, rows

    shapes = {name: numbers_of(schema[name]).shape for name in names}
    totals = {name: _empty_tally(shape) for name, shape in shapes.items()}
    samples = {} if shares is None else {name: RowSample(shares, shape, len(names)) for name, shape in shapes.items()}
    with np.errstate(all="ignore"), bar("Reading", len(buf), progress) as advance:
        for count, tallies in threaded_map(tally_block, blocks()):
            for name, tally in tallies.items():
                totals[name] = totals[name].join(tally) if totals[name].steps else tally
            advance(count)
        results = {name: total.result(shapes[name]) for name, total in totals.items()}
        for name, sample in samples.items():
            each, overall, error = sample.quantiles()
            results[name] = replace(results[name], quantiles=each, overall_quantiles=overall, quantile_error=error)
        return results
