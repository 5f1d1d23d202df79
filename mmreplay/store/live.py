"""The live file: a page of words that the processes on one host share, and a ring of ids whose priority changed.

It is never synced. With no writer alive, nothing in it is believed unchecked.
"""

import contextlib
import fcntl
import os
import platform
import struct

import numpy as np

from ..errors import StoreNotFoundError
from ..schema import Array
from .files import File
from .maps import LINUX, map_file, writes_in_place
from .meta import control

STOP = 0  # the cursor: the id after the newest step
EPOCH = 1  # changes when readers must drop what they know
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

HEADER = 4096
RING = 1 << 15
SIZE = HEADER + RING * 8

ORDERED = platform.machine().lower() in ("x86_64", "amd64")
"""Whether other cores see this one's stores in the order that it made them."""


def random_word() -> int:
    return int.from_bytes(os.urandom(7)) + 2


def _keep_in_place(file: File) -> None:
    """Ask btrfs not to copy this empty file on write, which could make a full disk a SIGBUS. Others refuse."""
    set_flags, no_copy_on_write = 0x40086602, 0x00800000
    if LINUX and not writes_in_place(os.path.dirname(file.path)):
        with contextlib.suppress(OSError):
            fcntl.ioctl(file.fd, set_flags, struct.pack("l", no_copy_on_write))


class Live:
    def __init__(self, root: str, *, writable: bool = False) -> None:
        self.path = control(root, "live")
        self.inode: int | None = None
        memory = memoryview(bytearray(HEADER))  # what a reader makes do with if the file is lost
        if writable or os.path.exists(self.path):
            with File(self.path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY) as file:
                if writable:
                    if file.size() != SIZE:
                        _keep_in_place(file)
                        os.ftruncate(file.fd, SIZE)
                    file.allocate(0, SIZE)
                if file.size() == SIZE:
                    memory, self.inode = map_file(file.fd, SIZE, writable=writable), os.fstat(file.fd).st_ino
        self.words = memory[:HEADER].cast("q")
        self.max_priority = memory[_MAX_PRIORITY * 8 : _MAX_PRIORITY * 8 + 8].cast("f")
        """The largest priority so far; then its negative, by which recovery knows that it is not garbled."""
        self._ring = np.frombuffer(memory[HEADER:], np.int64)

    def replaced(self) -> bool:
        """Whether the path now leads to another store, or none."""
        try:
            return self.inode not in (None, os.stat(self.path).st_ino)
        except FileNotFoundError:
            return self.inode is not None

    def require_in_place(self) -> None:
        """Before writing by path, where another store may be by now."""
        if self.replaced():
            raise StoreNotFoundError(f"{self.path} is gone: the store was deleted or moved while it was open")

    def raise_priority(self, priority: float) -> None:
        if priority > self.max_priority[0]:
            self.max_priority[0], self.max_priority[1] = priority, -priority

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
