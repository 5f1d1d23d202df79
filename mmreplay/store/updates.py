"""The part of the shared page that tells flushes and priority trees which rows have been updated."""

import numpy as np

from .._util.arrays import Array

MARKS = 384
_MARKS = np.array(MARKS)  # numpy would convert an int anew on each call
RING_LENGTH = 1 << 15
_READABLE = RING_LENGTH // 2  # the other half of the ring is left to an update that is under way


class UpdateLog:
    """Two records of what `update` has changed, shared by all processes. Write to them under the append lock.

    The *marks* say which chunks a flush must sync. Chunk `k` has the mark `k % MARKS` in each of two arrays, and needs
    a sync if the two differ. Updates write one array and flushes the other, so neither overwrites the other's mark.

    The *ring* holds the ids whose priority has changed most recently, from which priority trees are kept current.
    """

    def __init__(
        self, priority_count: memoryview, call_count: memoryview, under_way: memoryview, marks: Array, ring: Array
    ) -> None:
        self._priority_count = priority_count  # how many ids have gone into the ring
        self._call_count = call_count  # how many calls have updated a mutable column
        self._under_way = under_way  # 1 while a call may have written rows that are not yet in the ring
        self._changed, self._synced = marks.reshape(2, MARKS)
        self._ring = ring

    def begin(self) -> None:
        """Call this before any row is written."""
        self.settle()
        self._under_way[0] = 1

    def end(self, chunks: Array, reprioritized: Array | None) -> None:
        """Call this after the rows are written, with their chunks, and with their ids if priorities have changed."""
        count = self._call_count[0] = self._call_count[0] % 0xFFFFFFFF + 1
        self._changed.put(chunks % _MARKS, count)
        if reprioritized is not None:
            self._put_in_ring(reprioritized)
        self._under_way[0] = 0

    def settle(self) -> None:
        """If a writer died during an update, nobody knows which priorities it changed, so make all trees rebuild."""
        if self._under_way[0]:
            self._priority_count[0] = self._priority_count[0] % (1 << 62) + RING_LENGTH
            self._under_way[0] = 0

    # The marks

    def marks(self) -> Array:
        """A copy of the marks as they are now, for `needs_sync` and `mark_synced`."""
        return self._changed.copy()

    def needs_sync(self, marks: Array, chunk: int) -> bool:
        return bool(marks[chunk % MARKS] != self._synced[chunk % MARKS])

    def mark_synced(self, marks: Array) -> None:
        """Call this under the commit lock."""
        self._synced[:] = marks

    # The ring

    def _put_in_ring(self, ids: Array) -> None:
        count = self._priority_count[0]
        if len(ids) <= _READABLE:
            start = count % RING_LENGTH
            if start + len(ids) <= RING_LENGTH:
                self._ring[start : start + len(ids)] = ids
            else:
                self._ring[start:], self._ring[: start + len(ids) - RING_LENGTH] = np.split(ids, [RING_LENGTH - start])
        self._priority_count[0] = count + len(ids)

    def reprioritized_since(self, seen: int) -> tuple[int, Array | None]:
        """How many ids have gone into the ring, and those after the first `seen`; None if it no longer has them all."""
        count = self._priority_count[0]
        if not 0 <= count - seen <= _READABLE:
            return count, None
        start = seen % RING_LENGTH
        stop = start + count - seen
        ids = self._ring[start:stop].copy()
        if stop > RING_LENGTH:
            ids = np.concatenate([ids, self._ring[: stop - RING_LENGTH]])
        return count, ids if self._priority_count[0] - seen <= _READABLE else None
