"""Finding the writers whose returns have fallen behind those of the others, and when they did."""

from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array
from ...sampling.table import Table
from .means import finite_mean, means_by

STOPPED_SHARE = 0.05
"""A writer has stopped if it wrote none of this share of the newest steps."""

_MAX_PERIODS = 60
_EPISODES_IN_A_PERIOD = 3  # of each writer, on average

# The score, in standard errors, at which a writer is behind. It is high because each writer is tested at each episode,
# and it grows with their number: it is about 4.5 for three writers, and 6 for a thousand.
_MIN_SCORE_OF_ONE = 4.25
_MIN_RECOVERED = 5  # episodes
_MAX_SHORTFALL = 3  # standard deviations. No episode counts for more, so that one disaster is not enough.


class Returns(NamedTuple):
    """The finite returns of the episodes, sorted by writer and then by step, and their means in periods of the run."""

    writers: Array
    steps: Array
    values: Array
    times: Array
    periods: Array
    starts: Array
    """Writer `w` has the entries from `starts[w]` up to `starts[w + 1]`."""
    edges: Array
    """The steps that bound the periods."""
    means: Array
    """A row for each writer and a column for each period, with NaN where the writer ended no episode."""
    latest_means: Array
    """The same with the gaps filled in, for as long as each writer was writing."""
    typical: Array
    """For each period, the median of those. A mean over episodes would follow a broken writer that ends many."""

    def without(self, writers: list[int]) -> "Returns":
        """The same, with `typical` computed without these writers, in each period in which any other was writing."""
        others = _medians(np.delete(self.latest_means, writers, axis=0))
        return self._replace(typical=np.where(np.isnan(others), self.typical, others))

    def entries_of(self, writer: int) -> slice:
        return slice(self.starts[writer], self.starts[writer + 1])

    def typical_line(self) -> tuple[Array, Array]:
        """The middle of each period in which a writer was active, and the typical return there."""
        known = ~np.isnan(self.typical)
        return ((self.edges[:-1] + self.edges[1:]) / 2)[known], self.typical[known]

    def expected(self, entries: slice = slice(None)) -> Array:
        """The typical return at the time of each of these entries."""
        return np.interp(self.steps[entries], *self.typical_line())


def _without_gaps(means: Array) -> Array:
    """Replace each NaN by the last number before it in its row, if there is one."""
    known_columns = np.where(np.isnan(means), 0, np.arange(means.shape[1]))
    return np.take_along_axis(means, np.maximum.accumulate(known_columns, axis=1), axis=1)


def _medians(means: Array) -> Array:
    return np.array([np.nan if np.isnan(column).all() else np.nanmedian(column) for column in means.T])


def collect_returns(shown: Table, last_steps: Array) -> Returns:
    """Sort the returns of the episodes in `shown` by writer, and divide the run into periods.

    `last_steps` has the newest id of each writer, and the column "stream" of `shown` is an index into it.
    """
    count = len(last_steps)
    rows = np.flatnonzero(np.isfinite(shown["return"]))
    rows = rows[np.argsort(shown["stream"][rows], kind="stable")]
    writers, steps, values = (shown[name][rows] for name in ("stream", "last_id", "return"))
    times = shown["time"][rows] if "time" in shown else np.full(len(rows), np.nan)
    period_count = int(np.clip(len(rows) // (count * _EPISODES_IN_A_PERIOD), 1, _MAX_PERIODS))
    edges = np.linspace(steps.min(), steps.max() + 1, period_count + 1)
    periods = edges[1:-1].searchsorted(steps, "right")
    means = means_by(writers * period_count + periods, values, count * period_count).reshape(count, period_count)
    is_writing = edges[:-1] <= last_steps[:, None] + STOPPED_SHARE * (edges[-1] - edges[0])
    latest_means = np.where(is_writing, _without_gaps(means), np.nan)
    starts = writers.searchsorted(np.arange(count + 1))
    return Returns(writers, steps, values, times, periods, starts, edges, means, latest_means, _medians(latest_means))


def _rank_surprises(returns: Returns) -> Array:
    """For each episode, minus the logarithm of the share of its period's episodes whose return is no higher."""
    surprises = np.empty(len(returns.values))
    for period in range(len(returns.typical)):
        rows = np.flatnonzero(returns.periods == period)
        _, inverse, counts = np.unique(returns.values[rows], return_inverse=True, return_counts=True)
        surprises[rows] = -np.log(counts.cumsum() / len(rows))[inverse]
    return surprises


def _own_period(returns: Returns) -> tuple[Array, Array]:
    """For each episode, the mean return and the number of the episodes that its writer ended in its period."""
    cells = np.ravel_multi_index((returns.writers, returns.periods), returns.means.shape)
    return returns.means.take(cells), np.bincount(cells)[cells]


def _spreads(returns: Returns) -> Array:
    """For each episode, the standard deviation of one writer's returns at that time.

    Returns often vary more as they grow. So it is that of the episode's period, but at least that of the whole
    run, because a period may have so few episodes that they vary little by chance.
    """
    means, sizes = _own_period(returns)
    squares = np.where(sizes > 1, (returns.values - means) ** 2 * sizes / np.maximum(sizes - 1, 1), np.nan)
    in_period = means_by(returns.periods, squares, len(returns.typical))[returns.periods]
    least = 1e-9 * np.abs(returns.values).max() or 1  # so that rounding errors are no difference
    spreads: Array = np.fmax(np.sqrt(np.fmax(in_period, finite_mean(squares))), least)
    return spreads


def _falls_alone(returns: Returns, shortfalls: Array, firsts: Array, stops: Array) -> Array:
    """For each range of one writer's entries: whether its shortfall is over twice the others' during the same steps.

    Without this check, a writer could be blamed for a fall of all returns that is too sudden for `typical` to follow.
    """
    weights = 1 / _own_period(returns)[1]  # a writer that ends many episodes counts for no more than any other
    by_step = np.argsort(returns.steps)
    all_firsts = returns.steps[by_step].searchsorted(returns.steps[firsts])
    all_stops = returns.steps[by_step].searchsorted(returns.steps[stops - 1], "right")

    def own_and_others(values: Array) -> tuple[Array, Array]:
        own_sums, all_sums = np.append(0, values.cumsum()), np.append(0, values[by_step].cumsum())
        own = own_sums[stops] - own_sums[firsts]
        return own, all_sums[all_stops] - all_sums[all_firsts] - own

    own_weight, other_weight = own_and_others(weights)
    own_sum, other_sum = own_and_others(weights * shortfalls)
    has_others = all_stops - all_firsts > stops - firsts
    alone: Array = has_others & (own_sum > 0) & (own_sum * other_weight > 2 * other_sum * own_weight)
    return alone


def find_behind(returns: Returns) -> dict[int, slice]:
    """The writers whose latest returns are clearly too low, the clearest first, each with those entries of `returns`.

    Each episode gets two scores for the run of episodes from there to its writer's last. One is their total shortfall.
    The other is from their ranks, which show a broken writer among many even if healthy returns vary widely.
    """
    # Just before all returns jump, the interpolated value is above every writer's, so the period's own value caps it.
    shortfalls = np.fmin(returns.expected(), returns.typical[returns.periods]) - returns.values
    indices = np.arange(len(shortfalls))
    stops = returns.starts[returns.writers + 1]
    counts = stops - indices

    def means_to_last(values: Array) -> Array:
        sums = np.append(0, values.cumsum())
        means: Array = (sums[stops] - sums[indices]) / counts
        return means

    standardized = (shortfalls / _spreads(returns)).clip(-_MAX_SHORTFALL, _MAX_SHORTFALL)
    by_shortfall = means_to_last(standardized) * np.sqrt(counts)

    # A healthy writer's surprises are exponential with a mean of 1. The score is the square root of the statistic of
    # the likelihood ratio test for that mean.
    surprises = np.maximum(means_to_last(_rank_surprises(returns)), 1)
    by_rank = np.sqrt(2 * counts * np.maximum(surprises - 1 - np.log(surprises), 0))

    scores = np.maximum(by_shortfall, by_rank)
    min_score = _MIN_SCORE_OF_ONE + np.log(len(returns.means)) / 4
    candidates = np.flatnonzero(scores >= min_score)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    _, best_of_each = np.unique(returns.writers[candidates], return_index=True)
    firsts = candidates[np.sort(best_of_each)]
    firsts = firsts[_falls_alone(returns, shortfalls, firsts, stops[firsts])]
    return {
        int(returns.writers[first]): slice(first, first + _length_of_lag(shortfalls[first : stops[first]]))
        for first in firsts
    }


def _length_of_lag(shortfalls: Array) -> int:
    """How many of these episodes came before the writer recovered. If it has not, all of them."""
    counts = np.arange(1, len(shortfalls) + 1)
    length = int((shortfalls.cumsum() / np.sqrt(counts)).argmax()) + 1
    rest = shortfalls[length:]
    has_recovered = len(rest) >= _MIN_RECOVERED and rest.mean() < shortfalls[:length].mean() / 4
    return length if has_recovered else len(shortfalls)
