"""Statistics of each field, in one pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._util.progress import bar
from .._util.threads import THREADS, threaded_map
from ..bulk.blocks import in_order
from ..bulk.readable import Readable
from ..errors import SchemaError
from ..schema.field import Array, Names, select
from ..schema.kinds import kind_of

_FIRST_IDS = 10
_BLOCK_BYTES = 24 << 20
_WIDTH = 2048  # numpy is slow down the columns of narrow rows, so they are laid side by side up to this
_SLICE_ROWS = 96  # summed in the values' own precision, while they are in the processor's cache


@dataclass(frozen=True)
class FieldStats:
    """Statistics of one field, from `ReplayBuffer.stats`.

    Attributes
    ----------
    steps : int
        How many steps were read.
    mean, std, min, max : ndarray
        Each has the shape of a row. They are over the finite values, and NaN for an element that has none. For float32
        and narrower fields, the error of `mean` and `std` is about a millionth of `std`.
    nan_count, inf_count : int
        How many values are NaN, and how many are infinite.
    nan_ids, inf_ids : list of int
        The first ten steps that have such a value.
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

    def overall(self) -> tuple[float, float, float, float]:
        """Combine the statistics of all the elements of a row, with the same weight for each.

        Returns
        -------
        tuple of float
            The mean, the standard deviation, the minimum and the maximum.
        """
        if not (known := ~np.isnan(self.mean)).any():
            return (np.nan,) * 4
        with np.errstate(all="ignore"):
            spread = np.sqrt((self.std[known] ** 2).mean() + self.mean[known].var())
            mean, least, most = self.mean[known].mean(), self.min[known].min(), self.max[known].max()
        return float(mean), float(spread), float(least), float(most)


class _Tally(NamedTuple):
    """Of the finite values in each column. Where there are none, `mean` is 0, and `least` and `most` are NaN."""

    steps: int
    finite: Array
    mean: Array
    squares: Array  # of the distances from the mean
    least: Array
    most: Array
    odd_counts: tuple[int, ...] = (0, 0)  # NaN, and infinite
    odd_ids: tuple[list[int], ...] = ([], [])

    def join(self, later: "_Tally") -> "_Tally":
        """By the formula of Chan, Golub and LeVeque, in which a large mean does not swallow a small spread."""
        finite, gap = self.finite + later.finite, later.mean - self.mean
        share = later.finite / np.maximum(finite, 1)
        return _Tally(
            self.steps + later.steps,
            finite,
            self.mean + gap * share,
            self.squares + later.squares + gap * share * self.finite * gap,
            np.fmin(self.least, later.least),
            np.fmax(self.most, later.most),
            tuple(a + b for a, b in zip(self.odd_counts, later.odd_counts, strict=True)),
            tuple((a + b)[:_FIRST_IDS] for a, b in zip(self.odd_ids, later.odd_ids, strict=True)),
        )

    def result(self, shape: tuple[int, ...]) -> FieldStats:
        arrays = np.where(self.finite, self.mean, np.nan), np.sqrt(self.squares / self.finite), self.least, self.most
        mean, std, least, most = (array.reshape(shape) for array in arrays)
        (nans, infinities), (nan_ids, inf_ids) = self.odd_counts, map(list, self.odd_ids)
        return FieldStats(self.steps, mean, std, least, most, nans, infinities, nan_ids, inf_ids)


def _tally(first: int, rows: Array) -> _Tally:
    rows = rows.reshape(len(rows), -1)
    rows = rows.astype(np.float32) if rows.dtype == np.float16 else rows
    fold = 1 << max(1, min(len(rows) // 16, _WIDTH // rows.shape[1])).bit_length() - 1
    whole = len(rows) // fold * fold
    tally = _quick_tally(rows[:whole], fold) or _careful_tally(first, rows[:whole])
    return tally.join(_tally(first + whole, rows[whole:])) if whole < len(rows) else tally


def _quick_tally(rows: Array, fold: int) -> _Tally | None:
    """None if a value is not finite, or is so large or so small that its square would be lost."""
    dtype = np.float32 if rows.dtype == np.float32 or rows.itemsize == 1 else np.float64
    wide, step = rows.reshape(-1, fold * rows.shape[1]), max(8, _SLICE_ROWS * _WIDTH // max(_WIDTH, rows.shape[1]))
    shifts = np.tile(rows[:: max(1, len(rows) // 16)].mean(axis=0, dtype=dtype), fold)
    ones, scratch = np.ones(step, dtype), np.empty((min(step, len(wide)), len(shifts)), dtype)
    sums, squares, least, most = np.zeros(len(shifts)), np.zeros(len(shifts)), wide[0].copy(), wide[0].copy()
    for lo in range(0, len(wide), step):
        part = wide[lo : lo + step]
        np.minimum(least, np.minimum.reduce(part), out=least)
        np.maximum(most, np.maximum.reduce(part), out=most)
        values = np.subtract(part, shifts, out=scratch[: len(part)])
        sums += ones[: len(part)] @ values
        squares += ones[: len(part)] @ np.square(values, out=values)
    least, most = least.reshape(fold, -1).min(axis=0), most.reshape(fold, -1).max(axis=0)
    sums, squares = sums.reshape(fold, -1).sum(axis=0), squares.reshape(fold, -1).sum(axis=0)
    if not np.isfinite(squares).all() or ((squares < 1e-25) & (least < most)).any():
        return None
    offset = sums / len(rows)
    mean, squares = shifts[: len(offset)] + offset, np.maximum(squares - sums * offset, 0) * (least < most)
    return _Tally(len(rows), np.full(len(mean), len(rows)), np.where(least < most, mean, least), squares, least, most)


def _careful_tally(first: int, rows: Array) -> _Tally:
    odd = np.isnan(rows), np.isinf(rows)
    good = np.isfinite(rows)
    finite, rows = good.sum(axis=0), np.where(good, rows, np.nan) if rows.dtype.kind == "f" else rows
    least, most = np.fmin.reduce(rows), np.fmax.reduce(rows)
    mean = np.where(least == most, least, np.sum(rows / np.maximum(finite, 1), axis=0, where=good))
    squares = np.sum((rows - mean) ** 2, axis=0, where=good)
    counts = tuple(int(found.sum()) for found in odd)
    ids = tuple((first + np.flatnonzero(found.any(axis=1))[:_FIRST_IDS]).tolist() for found in odd)
    return _Tally(len(rows), finite, mean, squares, least, most, counts, ids)


def stats(buf: Readable, fields: Names, progress: bool | None) -> dict[str, FieldStats]:
    schema = buf.schema if buf.stop else {}
    real = [name for name, field in schema.items() if kind_of(field).is_real]
    names = real if fields is None else select(schema, fields)
    if fields is not None and not (names := [name for name in names if name in real]):
        raise SchemaError(f"got fields={fields!r}, expected some of those with real numbers, {real}")

    def tally_block(block: tuple[range, dict[str, Array]]) -> tuple[int, dict[str, _Tally]]:
        with np.errstate(all="ignore"):
            return len(block[0]), {name: _tally(block[0].start, block[1][name]) for name in names}

    totals = {name: _nothing(kind_of(schema[name]).shape) for name in names}
    with np.errstate(all="ignore"), bar("Reading", len(buf), progress) as advance:
        for count, tallies in threaded_map(tally_block, in_order(buf, names, _BLOCK_BYTES, THREADS + 1)):
            totals = {name: totals[name].join(one) if totals[name].steps else one for name, one in tallies.items()}
            advance(count)
        return {name: total.result(kind_of(schema[name]).shape) for name, total in totals.items()}


def _nothing(shape: tuple[int, ...]) -> _Tally:
    zeros = np.zeros(shape).ravel()
    return _Tally(0, zeros, zeros, zeros, zeros + np.nan, zeros + np.nan)
