"""A file of rows of one size, to which rows are only appended.

A *piece* is the rows of one append. Its last 8 bytes are the XXH3 of its other bytes, seeded with the number of its
first row. As with steps, recovery and `verify` check the checksums, and reads do not.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64

from ..._util.arrays import Array, as_bytes
from ...errors import Damage, DamageError
from ..system.files import File
from ..system.folder import Folder

LOG_REMEDY = "Restore a snapshot, or `copy` the store with salvage=True"
_BLOCK_BYTES = 1 << 20


def _digest(state: xxh3_64) -> bytes:
    return (state.intdigest() or 1).to_bytes(8, "little")


def damaged_log(contents: str, reason: str) -> DamageError:
    damage = Damage(range(0), contents, reason)
    return DamageError(f"{damage}. {LOG_REMEDY}", [damage])


@dataclass(frozen=True)
class LogFile:
    root: Folder
    name: str
    contents: str
    """What it holds, for messages: "labels" or "history"."""
    dtype: np.dtype[Any]
    ends_piece: Callable[[Array], Array]
    """Takes rows, and gives a mask of those that are the last of a piece."""

    def damaged(self, reason: str) -> DamageError:
        return damaged_log(self.contents, f"{self.root.locate(self.name)} {reason}")

    def length(self) -> int:
        """How many whole rows the file has, committed or not."""
        status = self.root.stat(self.name)
        return status.st_size // self.dtype.itemsize if status else 0

    def _open(self, rows: int) -> File:
        if (file := self.root.find(self.name)) is None:
            raise self.damaged("is missing")
        if (size := file.size()) < rows * self.dtype.itemsize:
            raise self.damaged(f"is short: it has {size} bytes, expected {rows * self.dtype.itemsize}")
        return file

    def read(self, lo: int, hi: int) -> Array:
        if lo >= hi:
            return np.empty(0, self.dtype)
        with self._open(hi) as file:
            rows = np.empty(hi - lo, self.dtype)
            file.read_into(as_bytes(rows), lo * self.dtype.itemsize)
        return rows

    def blocks(self, lo: int, hi: int, *, newest_first: bool = False) -> Iterator[tuple[int, Array]]:
        """Yield some rows at a time, with the number of the first."""
        size = max(1, _BLOCK_BYTES // self.dtype.itemsize)
        firsts = range(lo, hi, size)
        for first in reversed(firsts) if newest_first else firsts:
            yield first, self.read(first, min(first + size, hi))

    def append(self, at: int, rows: Array) -> int:
        """Put the checksum into `rows`, and write them as a piece from the row `at` on. Returns the row after it."""
        self.require_length(at)  # or zeros would stand in for the rows that are lost
        data = as_bytes(rows)
        data[-8:] = _digest(xxh3_64(data[:-8], at))
        with self.root.open_or_create(self.name) as file:
            file.write(data, at * self.dtype.itemsize)
        return at + len(rows)

    def sync(self) -> None:
        """Sync the file and its name."""
        with self.root.open_or_create(self.name) as file:
            file.advance_mtime()
            file.sync()
        self.root.sync(os.path.dirname(self.name))

    def sound_until(self, lo: int, hi: int) -> int:
        """The row after the unbroken run of pieces, from `lo` up to at most `hi`, whose checksums hold."""
        state, size = xxh3_64(seed=lo), self.dtype.itemsize
        for first, rows in self.blocks(lo, min(hi, self.length())):
            data, hashed = as_bytes(rows), 0
            for stop in (np.flatnonzero(self.ends_piece(rows)) + 1).tolist():
                state.update(data[hashed : stop * size - 8])
                hashed = stop * size
                if _digest(state) != data[hashed - 8 : hashed]:
                    return lo
                lo = first + stop
                state = xxh3_64(seed=lo)
            state.update(data[hashed:])
        return lo

    def require_length(self, rows: int) -> None:
        if rows:
            self._open(rows).close()

    def require_sound(self, rows: int) -> None:
        self.require_length(rows)
        if (sound := self.sound_until(0, rows)) < rows:
            raise self.damaged(f"does not match its checksum, from byte {sound * self.dtype.itemsize} on")

    def trim(self, rows: int, *, rewrite_from: int | None = None) -> None:
        """Remove for good what follows the first `rows`. See `tail.rewrite` for the reason to write rows again."""
        if (file := self.root.find(self.name)) is None:
            return
        with file:
            has_more = file.size() > rows * self.dtype.itemsize
        if has_more or rewrite_from is not None:
            with self.root.open(self.name, os.O_RDWR) as file:
                if has_more:
                    file.resize(rows * self.dtype.itemsize)
                if rewrite_from is not None:
                    file.write(as_bytes(self.read(rewrite_from, rows)), rewrite_from * self.dtype.itemsize)
                file.sync()

    def copy(self, rows: int, target: Folder) -> None:
        """Copy the first `rows` to the same place in another store, and sync them."""
        if rows:
            with self._open(rows) as file, target.create(self.name) as copy:
                file.copy_to(copy, rows * self.dtype.itemsize)
                copy.sync()
            target.sync(os.path.dirname(self.name))
