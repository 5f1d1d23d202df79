"""Telling the writers of live episodes apart, in a store that has no history."""

import functools

import numpy as np

from ..._util.arrays import Array
from ...buffer import ReplayBuffer
from ...internals import Internals
from ...sampling.steps import Steps

_BLOCK_EPISODES = 1 << 16


def _previous_steps(first_ids: Array, steps: Steps) -> tuple[Array, int]:
    """The id that each episode's writer wrote before it, or -1 if that is not known, and the oldest live id."""
    previous = np.full(len(first_ids), -1)
    is_live = first_ids >= steps.start
    if is_live.any():
        previous[is_live] = steps.links(first_ids[is_live])["prev"]
    return previous, steps.start


def streams_from_links(buf: ReplayBuffer, table: dict[str, Array]) -> Array:
    """Number the stream of each episode in a table of all live episodes, hidden ones included.

    Streams are numbered from 0 in the order of their oldest episodes. An episode that has expired in full since the
    table was made gets -1, since its link to the next one may be gone.
    """
    first_ids, last_ids = table["first_id"], table["last_id"]
    count = len(first_ids)
    previous, start = np.empty(count, np.int64), 0
    for first in range(0, count, _BLOCK_EPISODES):
        block = slice(first, first + _BLOCK_EPISODES)
        previous[block], start = Internals(buf).read(functools.partial(_previous_steps, first_ids[block]))

    by_last_id = np.argsort(last_ids)
    before = by_last_id[last_ids[by_last_id].searchsorted(previous).clip(max=count - 1)]
    has_before = (last_ids[before] == previous) & (previous >= start) & (previous < first_ids)
    oldest = np.where(has_before, before, np.arange(count))
    while not np.array_equal(oldest[oldest], oldest):  # each round doubles how far back the episodes point
        oldest = oldest[oldest]

    is_known = last_ids >= start
    streams = np.full(count, -1)
    streams[is_known] = np.unique(oldest[is_known], return_inverse=True)[1]
    return streams
