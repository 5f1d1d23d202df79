"""Where the files of a column lie when they are mapped side by side."""

import numpy as np

from ..._util.arrays import Array
from ..system.maps import PAGE


class Ring:
    """File `k` lies in slot `k % slots` of one run of addresses, so that one array spans all of a column's rows.

    A slot's number of rows is a multiple of the page size. So slots start on a page for rows of any size, and the
    same index serves every column.
    """

    def __init__(self, split: int, slots: int) -> None:
        self.split, self.slots = split, slots
        self.slot_rows = -(-split // PAGE) * PAGE
        self.form = split, slots, self.slot_rows, 0
        """What the kernel needs to find a row. The last is the oldest file's number, rounded down to a whole lap."""
        self.chunks = range(0)
        """The numbers of the files that may have rows of live steps."""
        # As arrays, because numpy would convert an int anew on each call.
        self._split, self._gap = np.array(split), np.array(self.slot_rows - split)
        self._all_rows = np.array(self.slot_rows * slots)

    def move(self, chunks: range) -> None:
        self.chunks, self.form = chunks, (*self.form[:3], chunks.start - chunks.start % self.slots)

    def index(self, rows: Array) -> Array:
        """Where these rows lie in the array that spans the slots."""
        index: Array = rows // self._split
        index *= self._gap
        index += rows
        if self.chunks.stop > self.slots:
            index %= self._all_rows
        return index
