"""How many steps each remote writer has stored in a shard, in a file that outlives a kill of the shard's process."""

import contextlib
import os
import struct

from ..._util.waiting import attempts
from ...errors import BusyError
from ...store.system.files import File
from ...store.system.flocks import LockFile
from ...store.system.machine import host

# The file is a row of slots. Slot 0 names the boot of the host that wrote it. Each other slot has a writer's id, or 0
# if it is free; that writer's count of steps; and, during an append, the store's stop before it and its length.
_SLOT = struct.Struct("<4q")
_WAIT_SECONDS = 10  # for the lock, which a killed process holds until it has exited


class Journal:
    """The counts by which a shard recognizes the steps that a writer sends twice.

    Each append is noted here before it begins. After a kill, the store's stop then shows how much of it was stored.
    That is true only if no other process appends to the store, so the file is locked.

    The file is never synced, so its contents are discarded after a reboot.

    Attributes
    ----------
    counts : dict of int
        For the id of each writer that has joined, how many of its steps are stored.
    """

    def __init__(self, path: str) -> None:
        self._file = LockFile(File, path, os.O_RDWR | os.O_CREAT)
        self._slots: dict[int, int] = {}  # by writer id
        self._free_slots: list[int] = []
        self.counts: dict[int, int] = {}
        for _ in attempts(_WAIT_SECONDS, lambda: True):
            with contextlib.suppress(BlockingIOError):
                self._file.lock(wait=False)
                return
        raise BusyError(f"{path} is locked: another Ray cluster is serving this shard")

    def recover(self, stop: int) -> None:
        """Load the counts, and add what was stored of an interrupted append. `stop` is the store's current one."""
        data = bytearray(self._file.size())
        header = host().encode().ljust(_SLOT.size)
        self._file.read_into(data, 0)
        if not data.startswith(header) or len(data) % _SLOT.size:  # the file is new, damaged or from another boot
            self._file.resize(0)
            self._file.write(header, 0)
            return
        for slot, (writer, count, stop_before, length) in enumerate(_SLOT.iter_unpack(data[_SLOT.size :]), 1):
            if writer:
                self._slots[writer] = slot
                appended = min(max(stop - stop_before, 0), length)
                self.set_count(writer, count + appended)
            else:
                self._free_slots.append(slot)

    def join(self, writer: int) -> None:
        """Give a writer a slot and a count of 0, unless it has a slot already."""
        if writer in self._slots:
            return
        slot = self._free_slots[-1] if self._free_slots else len(self._slots) + 1
        self._file.write(_SLOT.pack(writer, 0, 0, 0), slot * _SLOT.size)
        if self._free_slots:  # only now, so that a failed write leaves the slot free
            self._free_slots.pop()
        self._slots[writer] = slot
        self.counts[writer] = 0

    def begin_append(self, writer: int, stop: int, length: int) -> None:
        """Note that `length` steps of a writer are about to be appended, from the id `stop` on."""
        self._write_slot(writer, stop, length)

    def set_count(self, writer: int, count: int) -> None:
        """Note how many of a writer's steps are stored, and that no append is under way."""
        self.counts[writer] = count
        self._write_slot(writer, stop=0, length=0)

    def _write_slot(self, writer: int, stop: int, length: int) -> None:
        self._file.write(_SLOT.pack(writer, self.counts[writer], stop, length), self._slots[writer] * _SLOT.size)

    def leave(self, writer: int) -> None:
        """Forget a writer, and free its slot."""
        slot = self._slots.pop(writer, None)
        if slot is not None:
            del self.counts[writer]
            self._file.write(bytes(_SLOT.size), slot * _SLOT.size)
            self._free_slots.append(slot)

    def close(self) -> None:
        self._file.close()
