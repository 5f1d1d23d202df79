"""Statistics of each field, computed in one pass over the store."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from .._util.arrays import Array
from .._util.progress import bar
from .._util.threads import THREADS, threaded_map
from ..bulk.blocks import Keep, in_order
from ..bulk.readable import Readable
from ..errors import SchemaError
from ..schema.kinds import numbers_of
from ..schema.names import Names, select
from .quantiles import RowSample, as_shares
from .tally import Tally, empty_tally, tally_of, tally_of_ragged

_BLOCK_BYTES = 24 << 20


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


def _as_stats(tally: Tally, shape: tuple[int, ...]) -> FieldStats:
    (nan_count, inf_count), (nan_ids, inf_ids) = tally.nonfinite_counts, tally.nonfinite_ids
    each = tally.summary(shape)
    moments = each["mean"], each["std"], each["min"], each["max"]
    return FieldStats(tally.steps, *moments, nan_count, inf_count, list(nan_ids), list(inf_ids))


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

    def tally_block(block: tuple[Array | range, dict[str, Array]]) -> tuple[int, dict[str, Tally]]:
        ids, rows = block
        tallies = {}
        with np.errstate(all="ignore"):  # each thread has its own error state
            for name in names:
                tally = tally_of_ragged(rows[name]) if schema[name].ragged else tally_of(rows[name])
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
    totals = {name: empty_tally(shape) for name, shape in shapes.items()}
    samples = {} if shares is None else {name: RowSample(shares, shape, len(names)) for name, shape in shapes.items()}
    with np.errstate(all="ignore"), bar("Reading", len(buf), progress) as advance:
        for count, tallies in threaded_map(tally_block, blocks()):
            for name, tally in tallies.items():
                totals[name] = totals[name].join(tally) if totals[name].steps else tally
            advance(count)
        results = {name: _as_stats(total, shapes[name]) for name, total in totals.items()}
        for name, sample in samples.items():
            each, overall, error = sample.quantiles()
            results[name] = replace(results[name], quantiles=each, overall_quantiles=overall, quantile_error=error)
        return results
