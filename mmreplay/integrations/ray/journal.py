"""How many steps each remote writer has stored in a shard, in a file that outlives a kill of the shard's process."""

import fcntl
import os
import struct
import time

from ...errors import BusyError
from ...store.presence import host
from ...store.system.files import File

_SLOT = struct.Struct("<4q")  # a writer or 0; its count; and, of an append under way, the store's stop and the length
_WAIT_SECONDS = 10


class Journal:
    """An append is announced here first. After a kill, the store's stop then tells how much of it went in.

    That holds while nobody else appends, so the file is locked. It is never synced, so a reboot empties it.
    """

    def __init__(self, path: str) -> None:
        self._file = File(path, os.O_RDWR | os.O_CREAT)
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self.counts: dict[int, int] = {}
        deadline = time.monotonic() + _WAIT_SECONDS  # for an earlier process to finish dying
        while not self._try_lock():
            if time.monotonic() > deadline:
                raise BusyError(f"{path} is locked: another Ray cluster is serving this shard")
            time.sleep(0.02)

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def recover(self, stop: int) -> None:
        data, header = bytearray(self._file.size()), host().encode().ljust(_SLOT.size)
        self._file.read_into(data, 0)
        if not data.startswith(header) or len(data) % _SLOT.size:
            os.ftruncate(self._file.fd, 0)
            self._file.write(header, 0)
            return
        for slot, (writer, count, before, length) in enumerate(_SLOT.iter_unpack(data[_SLOT.size :]), 1):
            if writer:
                self._slots[writer] = slot
                self.record(writer, count + min(max(stop - before, 0), length))
            else:
                self._free.append(slot)

    def join(self, writer: int) -> None:
        if writer not in self._slots:
            slot = self._free[-1] if self._free else len(self._slots) + 1
            self._file.write(_SLOT.pack(writer, 0, 0, 0), slot * _SLOT.size)
            del self._free[-1:]
            self._slots[writer], self.counts[writer] = slot, 0

    def announce(self, writer: int, stop: int, length: int) -> None:
        self._file.write(_SLOT.pack(writer, self.counts[writer], stop, length), self._slots[writer] * _SLOT.size)

    def record(self, writer: int, count: int) -> None:
        self.counts[writer] = count
        self.announce(writer, 0, 0)

    def leave(self, writer: int) -> None:
        if slot := self._slots.pop(writer, None):
            del self.counts[writer]
            self._file.write(bytes(_SLOT.size), slot * _SLOT.size)
            self._free.append(slot)

    def close(self) -> None:
        self._file.close()
