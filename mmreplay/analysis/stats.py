"""Statistics of each field, in one pass."""

from dataclasses import dataclass

import numpy as np

from ..buffer import Names, ReplayBuffer
from ..errors import SchemaError
from ..ordered import in_order
from ..progress import bar
from ..schema import Array, Field, select

_FIRST_IDS = 10
_BLOCK_BYTES = 1 << 20
_SLICE_VALUES = 1 << 15  # as float64, they stay in the processor's cache
_EXACT_ROWS = 256  # so many squares of bytes sum exactly in float32


@dataclass(frozen=True)
class FieldStats:
    """The four arrays have the shape of a row, and are over the finite values; where there are none, they are NaN."""

    steps: int
    mean: Array
    std: Array
    min: Array
    max: Array
    nan_count: int
    inf_count: int
    nan_ids: list[int]
    """The first ten steps with a NaN."""
    inf_ids: list[int]

    def overall(self) -> tuple[float, float, float, float]:
        """The mean, standard deviation, minimum and maximum over all places in a row, each counting alike."""
        if not (known := ~np.isnan(self.mean)).any():
            return (np.nan,) * 4
        with np.errstate(all="ignore"):
            spread = np.sqrt((self.std[known] ** 2).mean() + self.mean[known].var())
            return (
                float(self.mean[known].mean()),
                float(spread),
                float(self.min[known].min()),
                float(self.max[known].max()),
            )


class _Tally:
    """Sums of the values less an early one, so that a large mean does not swallow a small spread."""

    def __init__(self, field: Field) -> None:
        self._shape, self._bytes = field.shape or (), np.dtype(field.dtype).itemsize == 1
        width = int(np.prod(self._shape))
        self._steps, self._lacking = 0, np.zeros(width, np.int64)
        self._shift, self._sum, self._squares = (
            np.full(width, 0.0 if self._bytes else np.nan),
            np.zeros(width),
            np.zeros(width),
        )
        self._least: Array | None = None
        self._most: Array | None = None
        self._counts, self._ids = [0, 0], (list[int](), list[int]())

    def add(self, first: int, rows: Array) -> None:
        rows = rows.reshape(len(rows), -1)
        rows = rows.astype(np.float32) if rows.dtype == np.float16 else rows
        least, most, bad = _reduce(np.minimum, rows), _reduce(np.maximum, rows), None
        if rows.dtype.kind == "f" and not (np.isfinite(least).all() and np.isfinite(most).all()):
            for kind, found in enumerate((np.isnan(rows), np.isinf(rows))):
                self._counts[kind] += int(found.sum())
                self._ids[kind].extend(
                    (first + np.flatnonzero(found.any(axis=1))[: _FIRST_IDS - len(self._ids[kind])]).tolist()
                )
            bad = ~np.isfinite(rows)
            rows = np.where(bad, np.nan, rows)
            least, most = _reduce(np.fmin, rows), _reduce(np.fmax, rows)
            self._lacking += bad.sum(axis=0)
        self._least = least if self._least is None else np.fmin(self._least, least)
        self._most = most if self._most is None else np.fmax(self._most, most)
        self._steps += len(rows)
        if not self._bytes and (unset := np.isnan(self._shift)).any():
            self._shift[unset] = (least / 2 + most / 2)[unset]
        size = _EXACT_ROWS if self._bytes else max(8, _SLICE_VALUES // rows.shape[1])
        for lo in range(0, len(rows), size):
            values = rows[lo : lo + size].astype(np.float32 if self._bytes else float)
            if not self._bytes:
                values -= self._shift
            if bad is not None:
                values[bad[lo : lo + size]] = 0
            ones = np.ones(len(values), values.dtype)
            self._sum += ones @ values
            values *= values
            self._squares += ones @ values

    def result(self) -> FieldStats:
        count = self._steps - self._lacking
        offset = self._sum / count
        mean, std = self._shift + offset, np.sqrt(np.maximum(self._squares / count - offset**2, 0))
        arrays = (mean if array is None else array for array in (mean, std, self._least, self._most))
        mean, std, least, most = (array.reshape(self._shape) for array in arrays)
        return FieldStats(self._steps, mean, std, least, most, self._counts[0], self._counts[1], *self._ids)


def _reduce(function: np.ufunc, rows: Array) -> Array:
    """numpy is slow down the columns of narrow rows, so lay many side by side first."""
    fold = 1024 // rows.shape[1]
    if 1 < fold < len(rows) and rows.shape[1] > 1:
        whole = len(rows) // fold * fold
        rows = np.concatenate(
            [function.reduce(rows[:whole].reshape(-1, fold * rows.shape[1])).reshape(fold, -1), rows[whole:]]
        )
    reduced: Array = function.reduce(rows)
    return reduced


def stats(buf: ReplayBuffer, fields: Names, progress: bool | None) -> dict[str, FieldStats]:
    schema = buf.schema if buf.stop else {}
    real = [name for name, field in schema.items() if np.dtype(field.dtype).kind in "biuf"]
    names = real if fields is None else select(schema, fields)
    if fields is not None and not (names := [name for name in names if name in real]):
        raise SchemaError(f"got fields={fields!r}, expected some of those with real numbers, {real}")
    tallies = {name: _Tally(schema[name]) for name in names}
    with np.errstate(all="ignore"), bar("Reading", len(buf), progress) as advance:
        for ids, block in in_order(buf, names, _BLOCK_BYTES):
            for name, tally in tallies.items():
                tally.add(ids.start, block[name])
            advance(len(ids))
        return {name: tally.result() for name, tally in tallies.items()}
