"""Quantiles in one pass and bounded memory. They are exact if a field fits, and otherwise come from a random part."""

import math

import numpy as np
import numpy.typing as npt

from .._util.arrays import Array
from ..schema.field import is_bfloat16

_FIELD_BYTES = 128 << 20
_TOTAL_BYTES = 512 << 20  # of all fields together
_LEAST_ROWS = 64  # about this many rows are kept, however large they are
_SORTED_VALUES = 1 << 22  # about this many values are sorted at a time
_RISK = 0.001  # the chance that the error is larger than stated


def as_shares(quantiles: npt.ArrayLike) -> Array:
    """Check the argument `quantiles`, and return it as floats."""
    shares = np.asarray(quantiles)
    if shares.ndim > 1 or shares.dtype.kind not in "iuf" or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"got quantiles={quantiles!r:.60}, expected numbers from 0 to 1, such as [0.01, 0.99]")
    return shares.astype(float)


def as_matrix(rows: Array) -> Array:
    """The rows flattened. Floats of 16 bits become float32, with which numpy is much faster."""
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return rows.astype(np.float32) if rows.dtype == np.float16 or is_bfloat16(rows.dtype) else rows


class RowSample:
    """A random part of one field's rows.

    Each row is kept with the same chance, which starts at 1 and is halved whenever the kept rows no longer fit.
    """

    def __init__(self, shares: Array, shape: tuple[int, ...], num_fields: int) -> None:
        self._shares = shares
        self._shape = shape
        self._width = math.prod(shape)
        self._most_bytes = min(_FIELD_BYTES, _TOTAL_BYTES // num_fields)
        self._rng = np.random.default_rng(0)
        self._chance = 1.0
        self._blocks: list[Array] = []

    def add(self, rows: Array) -> None:
        """Offer more rows. Those that are kept are copied."""
        kept = as_matrix(rows.copy() if self._chance == 1 else self._pick(rows, self._chance))
        if len(kept):
            self._blocks.append(kept)
        most_rows = max(2 * _LEAST_ROWS, self._most_bytes // (self._width * kept.itemsize))
        while sum(map(len, self._blocks)) > most_rows:
            self._chance /= 2
            for at, block in enumerate(self._blocks):  # one at a time, so that each old block is freed at once
                self._blocks[at] = self._pick(block, 0.5)
            self._blocks = [block for block in self._blocks if len(block)]

    def _pick(self, rows: Array, chance: float) -> Array:
        return rows[self._rng.random(len(rows)) < chance]

    def quantiles(self) -> tuple[Array, Array, float]:
        """The quantiles of each element, those of all elements together, and the error in rank. Call this only once."""
        rows = np.concatenate(self._blocks) if self._blocks else np.full((1, self._width), np.nan)
        self._blocks = []
        if rows.dtype.kind == "f":
            rows[np.isinf(rows)] = np.nan
        shares = self._shares
        each = np.empty((shares.size, self._width))
        fewest_values = len(rows)  # of any element that has finite values
        group = _SORTED_VALUES // len(rows) + 1
        for first in range(0, self._width, group):
            elements = slice(first, first + group)
            each[:, elements], counts = _nan_quantiles(rows[:, elements].T.copy(), shares)
            fewest_values = int(counts[counts > 0].min(initial=fewest_values))
        overall = each if self._width == 1 else _nan_quantiles(rows.reshape(1, -1), shares)[0]
        error = 0.0 if self._chance == 1 else _rank_error(fewest_values)
        return each.reshape(shares.shape + self._shape), overall.reshape(shares.shape).copy(), error


def _rank_error(count: int) -> float:
    """The bound of Dvoretzky, Kiefer and Wolfowitz for `count` random values, and one more rank for interpolation."""
    return min(1.0, math.sqrt(math.log(2 / _RISK) / (2 * count)) + 1 / count)


def _nan_quantiles(series: Array, shares: Array) -> tuple[Array, Array]:
    """`np.nanquantile(series, shares, axis=1)`, and how many values of each series are not NaN. It sorts in place.

    numpy's own function loops over the series in Python, and fails on bools.
    """
    series.sort(kind="stable" if series.itemsize == 1 else None)  # for single bytes, "stable" is a radix sort
    counts = np.count_nonzero(series == series, axis=1)  # NaN is unequal to itself, and has been sorted last
    positions = shares.reshape(-1, 1) * np.maximum(counts - 1, 0)
    indices = np.arange(len(series))
    below = series[indices, np.floor(positions).astype(int)]
    above = series[indices, np.ceil(positions).astype(int)]
    weight = positions % 1
    return np.where(below == above, below, below * (1 - weight) + above * weight), counts
