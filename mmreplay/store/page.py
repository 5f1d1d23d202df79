"""The live file: a page of words that the processes on one host share, and a ring of ids whose priority changed.

It need not survive a power cut. With no writer alive, nothing in it is believed unchecked.
"""

import contextlib
import fcntl
import os
import platform
import struct

import numpy as np

from ..schema.field import Array
from .system.files import NO_ROOM, File
from .system.filesystem import LINUX
from .system.folder import Folder, control
from .system.maps import address_of, map_file, prefault

STOP = 0  # the cursor: the id after the newest step
EPOCH = 1  # goes up by one when a first writer opens; jumps at random when readers must drop what they know
INTENT = 2  # where the cursor is about to go; if the next append finds it elsewhere, there are remains to clear
NOTICE = 3  # changes when writers must drop their open chunks, and look at FAILED
FAILED = 4  # the errno of a failed sync
SOLE = 5  # the token of the writer that appends without the file lock, until a second one takes that lock
BUSY = 6  # that token, while that writer is appending
COMMITTED = 7  # the stop of the newest commit
COMMITTED_AT = 8  # its time on the monotonic clock, in nanoseconds
SWEPT = 9  # the chunks before this one are deleted
OPENS = 10  # how often a writer has opened the store
UPDATES = 11  # how many ids have gone into the ring
_MAX_PRIORITY = 12
# Release 0.1 leaves the following alone, so each must be safe to find out of date.
HOME = 13  # names the host, the mount and the folder in which the store was last recovered
RECOVERING = 14  # 1 from the start of a recovery until readers have been told its outcome
TRACKED = 15  # equals OPENS if every writer that may have unsynced updates has marked their chunks
_CHANGES = 16  # counts calls that update mutable columns
_UPDATING = 17  # 1 while such a call has written rows that it has not yet put in the ring

LIVE = control("live")
HEADER = 4096
RING = 1 << 15
SIZE = HEADER + RING * 8

_MARKS = 384  # chunk `k` has the mark `k % _MARKS`, in two arrays of uint32 at the end of the header
_QUIET_OPENS = 1 << 20

ORDERED = platform.machine().lower() in ("x86_64", "amd64")
"""Whether other cores see this one's stores in the order that it made them."""


def random_word() -> int:
    return int.from_bytes(os.urandom(7)) + 2


def only_reopened(old_epoch: int, new_epoch: int) -> bool:
    """Whether writers have opened the store between the two epochs, and found nothing to change."""
    return 0 < new_epoch - old_epoch < _QUIET_OPENS


def _make_room(file: File, root: Folder) -> None:
    if file.size() != SIZE:
        if LINUX and root.filesystem.local and not root.filesystem.takes_mapped_writes:
            set_flags, no_copy_on_write = 0x40086602, 0x00800000
            with contextlib.suppress(OSError):  # only btrfs agrees, and only for an empty file
                fcntl.ioctl(file.fd, set_flags, struct.pack("l", no_copy_on_write))
        file.resize(SIZE)
    try:
        file.allocate(0, SIZE)
    except OSError as error:  # a full XFS or btrfs refuses even if the file has all of its space
        if error.errno not in NO_ROOM or os.fstat(file.fd).st_blocks * 512 < SIZE:
            raise


class Live:
    def __init__(self, root: Folder, *, writable: bool = False) -> None:
        self._root, self._path = root, root.locate(LIVE)
        self.inode: int | None = None
        memory = memoryview(bytearray(HEADER))  # what a reader makes do with if the file is lost
        if writable or root.stat(LIVE):
            with root.open_or_create(LIVE) if writable else root.open(LIVE) as file:
                if writable:
                    _make_room(file, root)
                if file.size() == SIZE:
                    memory = map_file(file.fd, SIZE, writable=writable, chunk=False)
                    self.inode = os.fstat(file.fd).st_ino
        self.words = memory[:HEADER].cast("q")
        self.max_priority = memory[_MAX_PRIORITY * 8 : _MAX_PRIORITY * 8 + 8].cast("f")
        """The largest priority so far; then its negative, by which recovery knows that it is not garbled."""
        self._changed, self._synced = np.frombuffer(memory[HEADER - 8 * _MARKS : HEADER], np.uint32).reshape(2, -1)
        self._ring = np.frombuffer(memory[HEADER:], np.int64)
        self._address = address_of(memory)
        if writable:
            self.make_writable()

    def replaced(self) -> bool:
        """Whether the file was deleted, or another has its name."""
        status = self._root.stat(LIVE)
        return self.inode is not None and (status is None or status.st_ino != self.inode)

    def last_cursor(self) -> int:
        """Where the writers left the cursor, or -1 if this file was made anew and has had no writer."""
        return self.words[STOP] if self.words[OPENS] else -1

    def make_writable(self) -> None:
        """Raise `OSError` now if a write to the page would find the disk full, and so end in SIGBUS."""
        if not self._root.filesystem.overwrites:
            prefault(self._address, SIZE, self._path)

    def raise_priority(self, priority: float) -> None:
        if priority > self.max_priority[0]:
            self.max_priority[0], self.max_priority[1] = priority, -priority

    # Which chunks a flush must sync. Updates write one array and flushes the other, so neither loses the other's mark.

    def mark_changed(self, chunks: Array) -> None:
        """Call it under the append lock, after the rows are written."""
        count = self.words[_CHANGES] = self.words[_CHANGES] % 0xFFFFFFFF + 1
        self._changed.put(chunks % _MARKS, count)

    def changes(self) -> Array:
        """The marks as they are now, for `is_changed` and `mark_synced`."""
        return self._changed.copy()

    def is_changed(self, changes: Array, chunk: int) -> bool:
        return bool(changes[chunk % _MARKS] != self._synced[chunk % _MARKS])

    def mark_synced(self, changes: Array) -> None:
        """Call it under the commit lock."""
        self._synced[:] = changes

    def begin_update(self) -> None:
        self.settle_update()
        self.words[_UPDATING] = 1

    def end_update(self) -> None:
        self.words[_UPDATING] = 0

    def settle_update(self) -> None:
        """If a writer died in mid-update, nobody knows which priorities it changed, so have all trees built again."""
        if self.words[_UPDATING]:
            self.words[UPDATES], self.words[_UPDATING] = self.words[UPDATES] % (1 << 62) + RING, 0

    def record(self, ids: Array) -> None:
        """Tell the priority trees of all processes. Call it under the append lock."""
        count = self.words[UPDATES]
        if len(ids) <= RING // 2:
            at = count % RING
            head = min(len(ids), RING - at)
            self._ring[at : at + head] = ids[:head]
            self._ring[: len(ids) - head] = ids[head:]
        self.words[UPDATES] = count + len(ids)

    def updated_since(self, seen: int) -> tuple[int, Array | None]:
        """The count of updates, and the ids of those after `seen`; None if the ring no longer has them all."""
        count = self.words[UPDATES]
        if not 0 <= count - seen <= RING // 2:
            return count, None
        at = seen % RING
        ids = np.concatenate([self._ring[at : at + count - seen], self._ring[: max(0, at + count - seen - RING)]])
        # Half of the ring is left to an update that is under way.
        return count, ids if self.words[UPDATES] - seen <= RING // 2 else None
