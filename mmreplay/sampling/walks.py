"""Following streams too far to do so in one read."""

from collections.abc import Iterator

import numpy as np

from .._util.arrays import Array
from .links import FEW_HOPS
from .steps import Steps

FEW_LINKS = 1 << 18
"""The most links to follow in one read. Longer walks go a stretch at a time, and drop the streams that have ended."""
_FIRST_STRETCH = 32
_LEAST_LINKS = 1 << 14  # a shorter read costs little less


def stretches(
    steps: Steps, ids: Array, limits: Array, *, across_episodes: bool = False, backward: bool = False
) -> Iterator[tuple[Array, int, Array]]:
    """Follow each id to the end of its stream, or for at least as many steps as `limits` says.

    The caller may lower `limits` meanwhile. For each stretch, this yields the indices of the ids that are still being
    followed, the number of steps that they had gone before, and their next ids as `Steps.follow` gives them.
    """
    rows, gone = np.flatnonzero(limits > 0), 0
    ids = ids[rows]
    while rows.size:
        needed = int(limits[rows].max()) - gone
        doubled = max(_FIRST_STRETCH, 2 * gone, _LEAST_LINKS // rows.size)
        width = min(needed, doubled, max(FEW_HOPS, FEW_LINKS // rows.size))
        chains = steps.follow(ids, width + 1, across_episodes=across_episodes, backward=backward)[:, 1:]
        yield rows, gone, chains
        gone += width
        going = (chains[:, -1] >= 0) & (limits[rows] > gone)
        rows, ids = rows[going], chains[going, -1]


def reach(steps: Steps, ids: Array, limit: int, across_episodes: bool) -> tuple[Array, Array]:
    """For each id, count the steps that follow it, up to `limit`, and find the last of them."""
    counts, lasts = np.zeros(len(ids), np.int64), ids.copy()
    limits = np.full(len(ids), min(limit, len(steps)))
    for rows, _, chains in stretches(steps, ids, limits, across_episodes=across_episodes):
        counts[rows] += np.count_nonzero(chains >= 0, axis=1)
        lasts[rows] = np.maximum(lasts[rows], chains.max(axis=1))
    return counts, lasts
