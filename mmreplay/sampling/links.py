"""Following the links from a step to its writer's next or previous one. Ids are taken to be live."""

import functools

import numpy as np

from .. import kernel
from .._util.arrays import NO_IDS, Array
from ..kernel.append import POSITION, PREV
from ..store.layout import LINKS, NEXT
from ..store.reader import Reader
from ..store.rows import Columns

FEW_HOPS = 4
"""Following this many links one by one costs about as much as finding out first which streams go on."""


class Links:
    """The links of the live steps, for as long as `reader` has the same `generation`.

    A *chain* is a row of ids that follow each other in one writer's stream. It has -1 from where the stream breaks off.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._stride = 1  # the usual distance between the steps of a stream

    def hints(self, columns: Columns, ids: Array) -> Array:
        """The column NEXT, with what a crash has lost put back. It has no checksum, so it may say anything."""
        hints = columns.take_one(NEXT, ids)
        if self._reader.lost_links:
            lost, following = self._reader.lost_links
            at = np.minimum(lost.searchsorted(ids), len(lost) - 1)
            hints = np.where(lost[at] == ids, following[at], hints)
        return hints

    def follow(self, columns: Columns, ids: Array, length: int, across_episodes: bool, backward: bool) -> Array:
        """A chain of `length` from each id.

        The kernel goes link by link. With numpy that is slow, but a lone writer, or a vector of environments, spaces
        its steps evenly. So the twin guesses that, checks the guess in one read, and hops only where it has failed.
        """
        if kernel.native and not (reader := self._reader).lost_links:
            found = columns.follow(ids, length, reader.start, reader.stop, across_episodes, backward)
            if found is not None:
                return found
        stride = -self._stride if backward else self._stride
        if length <= FEW_HOPS:  # numpy is slow along a short last axis, so these are laid out column by column
            chains = (_offsets(stride, length) + ids).T
        else:
            chains = ids[:, None] + np.arange(0, stride * length, stride)
        if backward:
            np.maximum(chains, self._reader.start, out=chains)
        else:
            np.minimum(chains, self._reader.stop - 1, out=chains)
        unsure = _cut(columns, chains, across_episodes, backward)
        if unsure.size and length > FEW_HOPS:  # most of these have simply come to the end of their stream
            lasts = chains[unsure, np.count_nonzero(chains[unsure] >= 0, axis=1) - 1]
            unsure = unsure[self._hop(columns, lasts, 2, across_episodes, backward)[:, 1] >= 0]
        if unsure.size:
            found = chains[unsure] = self._hop(columns, ids[unsure], length, across_episodes, backward)
            if 2 * unsure.size > len(ids):
                self._learn_stride(found)
        return np.ascontiguousarray(chains)

    def _learn_stride(self, chains: Array) -> None:
        linked = chains[chains[:, 1] >= 0]
        if linked.size:
            self._stride = abs(int(linked[0, 1] - linked[0, 0])) or 1  # a damaged link may lead to its own step

    def _hop(self, columns: Columns, ids: Array, length: int, across_episodes: bool, backward: bool) -> Array:
        """`follow`, one link at a time."""
        chains = np.empty((len(ids), length), np.int64)
        chains[:, 0] = ids
        for at in range(1, length):
            ids = columns.take_one(LINKS, ids)[:, PREV] if backward else self.hints(columns, ids)
            # Any live id will do for one that is not, since `_cut` finds out that it is wrong.
            np.maximum(ids, self._reader.start, out=ids)
            chains[:, at] = np.minimum(ids, self._reader.stop - 1, out=ids)
        _cut(columns, chains, across_episodes, backward)
        return chains


@functools.lru_cache
def _offsets(stride: int, length: int) -> Array:
    return np.arange(0, stride * length, stride)[:, None]


def _cut(columns: Columns, chains: Array, across_episodes: bool, backward: bool) -> Array:
    """Put -1 in each chain from the first pair of ids that the column PREV, which has a checksum, does not confirm.

    Without `across_episodes`, chains are also cut where an episode ends. Returns the numbers of the chains that were
    cut for the first reason.
    """
    later, earlier = (chains[:, :-1], chains[:, 1:]) if backward else (chains[:, 1:], chains[:, :-1])
    if later.flags.f_contiguous:
        links = columns.take_one(LINKS, later.T).swapaxes(0, 1)
    else:
        links = columns.take_one(LINKS, np.ascontiguousarray(later))
    unlinked = links[..., PREV] != earlier
    broken = unlinked if across_episodes else unlinked | (links[..., POSITION] == 0)
    if not np.count_nonzero(broken):
        return NO_IDS
    chains[:, 1:][np.logical_or.accumulate(broken, axis=1)] = -1
    if not np.count_nonzero(unlinked):
        return NO_IDS
    numbers: Array = np.flatnonzero(unlinked[np.arange(len(chains)), broken.argmax(axis=1)])
    return numbers
