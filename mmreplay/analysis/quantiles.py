"""Quantiles in one pass and bounded memory. They are exact if a field fits, and otherwise come from a random part."""

import math

import numpy as np
import numpy.typing as npt

from ..schema.field import Array, is_bfloat16

_FIELD_BYTES = 128 << 20
_TOTAL_BYTES = 512 << 20  # of all fields together
_LEAST_ROWS = 64  # are kept even of a field with very large rows
_SORTED_VALUES = 1 << 22  # so many are sorted at a time
_RISK = 0.001  # that the error is larger than stated


def as_shares(quantiles: npt.ArrayLike) -> Array:
    shares = np.asarray(quantiles)
    if shares.ndim > 1 or shares.dtype.kind not in "iuf" or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"got quantiles={quantiles!r:.60}, expected numbers from 0 to 1, such as [0.01, 0.99]")
    return shares.astype(float)


class RowSample:
    """Keeps each row with the same chance. That begins at 1, and is halved whenever the rows no longer fit."""

    def __init__(self, shares: Array, shape: tuple[int, ...], num_fields: int) -> None:
        self._shares, self._shape, self._width = shares, shape, math.prod(shape)
        self._most_bytes = min(_FIELD_BYTES, _TOTAL_BYTES // num_fields)
        self._rng, self._chance = np.random.default_rng(0), 1.0
        self._blocks: list[Array] = []

    def add(self, rows: Array) -> None:
        rows = rows.reshape(len(rows), self._width)
        rows = rows.copy() if self._chance == 1 else rows[self._rng.random(len(rows)) < self._chance]
        if rows.dtype == np.float16 or is_bfloat16(rows.dtype):
            rows = rows.astype(np.float32)
        self._blocks += [rows] if len(rows) else []
        while self._count() > max(2 * _LEAST_ROWS, self._most_bytes // (self._width * rows.itemsize)):
            self._chance /= 2
            for at, block in enumerate(self._blocks):
                self._blocks[at] = block[self._rng.random(len(block)) < 0.5]
            self._blocks = [block for block in self._blocks if len(block)]

    def _count(self) -> int:
        return sum(map(len, self._blocks))

    def quantiles(self) -> tuple[Array, Array, float]:
        """Those of each element, those of all elements together, and the error in rank. It uses up the rows."""
        rows = np.concatenate(self._blocks) if self._blocks else np.full((1, self._width), np.nan)
        self._blocks, shares = [], self._shares
        if rows.dtype.kind == "f":
            rows[np.isinf(rows)] = np.nan  # which sorts last
        each, least_finite, size = np.empty((shares.size, self._width)), len(rows), _SORTED_VALUES // len(rows) + 1
        for first in range(0, self._width, size):
            each[:, first : first + size], counts = _of_each_line(rows[:, first : first + size].T.copy(), shares)
            least_finite = min(least_finite, counts[counts > 0].min(initial=least_finite))
        overall = each if self._width == 1 else _of_each_line(rows.reshape(1, -1), shares)[0]
        # The inequality of Dvoretzky, Kiefer and Wolfowitz, and one more rank for the interpolation.
        error = min(1.0, math.sqrt(math.log(2 / _RISK) / (2 * least_finite)) + 1 / least_finite)
        shaped = each.reshape(shares.shape + self._shape)
        return shaped, overall.reshape(shares.shape).copy(), float(error) if self._chance < 1 else 0.0


def _of_each_line(lines: Array, shares: Array) -> tuple[Array, Array]:
    """`np.nanquantile` along the last axis, and how many values each line has. It sorts the lines in place.

    That function takes a Python loop over the lines, and fails on bools.
    """
    lines.sort(kind="stable" if lines.itemsize == 1 else None)  # for single bytes, "stable" is a radix sort
    counts = np.count_nonzero(lines == lines, axis=1)
    positions = shares.reshape(-1, 1) * np.maximum(counts - 1, 0)
    below, above = (lines[np.arange(len(lines)), rounded(positions).astype(int)] for rounded in (np.floor, np.ceil))
    weight = positions % 1
    return np.where(below == above, below, below * (1 - weight) + above * weight), counts
