"""How far each queue has come, in a file of its own that its consumers lock while they take ids.

The file has a header, and a list of ids elsewhere. A new list is written beside the old one, and the header then
switches to it in one small write, so a kill leaves the old place or the new one.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_digest

from .._util.arrays import NO_IDS, Array
from .._util.warn import warn
from .presence import require_same_host
from .reserve import using_reserve
from .system.flocks import LockFile, needing_flock, needing_permission
from .system.folder import CONTROL, Folder, control
from .unshare import replace_by_copy

T = TypeVar("T")

MOST_NAME_BYTES = 100

_PREFIX = "queue."  # the name follows in hexadecimal, which any filesystem keeps as it is
_NUMBERS = struct.Struct("5q")  # `cursor`, `given`, `missed`, and the list's offset and length
_HEADER_BYTES = _NUMBERS.size + 8  # with a checksum of those and of the list


class Place(NamedTuple):
    """Where a queue stands."""

    cursor: int
    """The ids from here on have not been looked at."""
    given: int = 0
    missed: int = 0
    held_back: Array = NO_IDS
    """The sorted ids before the cursor that are still to be given: their views were incomplete, or a read failed."""

    def after_expiry(self, start: int) -> "Place":
        """The place once the ids before `start` have expired."""
        held_back = self.held_back
        if start <= (held_back[0] if len(held_back) else self.cursor):
            return self
        expired = int(held_back.searchsorted(start))
        missed = self.missed + expired + max(0, start - self.cursor)
        return Place(max(self.cursor, start), self.given, missed, held_back[expired:])


def _header(place: Place, offset: int) -> bytes:
    cursor, given, missed, held_back = place
    numbers = _NUMBERS.pack(cursor, given, missed, offset, len(held_back))
    return numbers + xxh3_64_digest(numbers + held_back.tobytes())


def _load(fd: int) -> tuple[bytes, Place] | None:
    """The header and the place. None if the file is empty or garbled."""
    header = os.pread(fd, _HEADER_BYTES, 0)
    if len(header) < _HEADER_BYTES:
        return None
    cursor, given, missed, offset, length = _NUMBERS.unpack_from(header)
    held_back = NO_IDS
    if length:
        if not 0 < offset < offset + 8 * length <= os.fstat(fd).st_size:
            return None
        held_back = np.frombuffer(os.pread(fd, 8 * length, offset), np.int64)
    place = Place(cursor, given, missed, held_back)
    return (header, place) if _header(place, offset) == header else None


class _ReplacedError(Exception):
    pass


class QueueFile:
    """The file of one queue, which is created if it is missing. One thread at a time may use this object."""

    def __init__(self, root: Folder, name: str) -> None:
        self._root, self._name, self._file_name = root, name, control(_PREFIX + name.encode().hex())
        self._known = _header(Place(0), 0), Place(0)  # what the file had last
        require_same_host(root, "a queue")
        self._open()
        self.openings = 0
        """Goes up when the file turns out to have been replaced, as it is by a reset."""

    def _open(self) -> None:
        root = self._root
        root.require_in_place()
        with needing_permission(root, "a queue"):
            self._file = using_reserve(root, lambda: LockFile(root.open_or_create, self._file_name))
        self._status = self._file.status()

    def _count_links(self) -> int:
        """How many names the open file has, or 0 if the queue's name is not one of them."""
        try:
            status = os.stat(self._file.path)  # by path, which takes half as long as through the folder
        except FileNotFoundError:
            return 0
        return status.st_nlink if os.path.samestat(status, self._status) else 0

    def locked(self, action: Callable[[], T], *, wait: bool = True) -> T:
        """Run `action`, which may `load` and `save`. Without `wait`, a lock in the way raises `BlockingIOError`."""
        while True:
            try:
                result: T = self._file.run(self._if_in_place, action, wait=wait)
                return result
            except _ReplacedError:
                self.openings += 1
                self._open()

    def _if_in_place(self, action: Callable[[], T]) -> T:
        if (links := self._count_links()) == 1:
            return action()
        if links:  # a copy of the store that was made of hard links has its own queue
            replace_by_copy(self._root, self._file_name)
        raise _ReplacedError

    def peek(self, start: int) -> Place:
        """`load`, for a caller without the lock. It never waits, and may raise `BlockingIOError` instead."""
        if self._count_links() and (found := _load(self._file.fd)):
            return found[1].after_expiry(start)
        return self.locked(lambda: self.load(start), wait=False)

    def load(self, start: int) -> Place:
        """The place, given the oldest live id. A new queue begins there."""
        header, place = self._known
        if os.pread(self._file.fd, _HEADER_BYTES, 0) == header:
            return place.after_expiry(start)
        if found := _load(self._file.fd):
            self._known = found
            return found[1].after_expiry(start)
        is_garbled = self._file.size() > 0
        self.save(Place(start))
        if is_garbled:
            warn(
                f"the file of the queue {self._name!r} in {self._root.path} is garbled, as a power cut can leave it, "
                "so the queue starts again at the oldest live step"
            )
        return Place(start)

    def save(self, place: Place) -> None:
        """Call this after `load`, under the same lock."""
        using_reserve(self._root, functools.partial(self._write, place))

    def _write(self, place: Place) -> None:
        offset = _HEADER_BYTES
        if size := place.held_back.nbytes:
            *_, old_offset, old_length = _NUMBERS.unpack_from(self._known[0])
            if old_length and offset + size > old_offset:
                offset = old_offset + 8 * old_length
            self._file.write(place.held_back.tobytes(), offset)
        header = _header(place, offset)
        self._file.write(header, 0)
        self._known = header, place


def place_of(root: Folder, name: str, start: int) -> Place:
    """Where a queue stands, given the oldest live id. This creates it if it is new."""
    file = QueueFile(root, name)
    with needing_flock(root):
        return file.locked(lambda: file.load(start))


def set_place(root: Folder, name: str, place: Place) -> None:
    def save() -> None:
        file.load(place.cursor)
        file.save(place)

    file = QueueFile(root, name)
    file.locked(save)


def _files(root: Folder) -> Iterator[tuple[str, str]]:
    """The name of each queue, and of its file."""
    for entry in sorted(root.names(CONTROL)):
        if entry.startswith(_PREFIX):
            with contextlib.suppress(ValueError):  # a file that is being written, or somebody else's
                yield bytes.fromhex(entry.removeprefix(_PREFIX)).decode(), control(entry)


def _peek(root: Folder, file_name: str) -> Place | None:
    """Read without the lock. A read that overlaps two writes fails its checksum, and is tried again."""
    if (file := root.find(file_name)) is None:
        return None
    with file:
        found = _load(file.fd) or _load(file.fd) or _load(file.fd)
    return found[1] if found else None


def places(root: Folder) -> dict[str, Place]:
    """Where each queue stands, by name."""
    return {name: place for name, file_name in _files(root) if (place := _peek(root, file_name))}


def reset_queues(root: Folder, start: int, *, only_past: int | None = None) -> None:
    """Start the queues again at the id `start`. Call this under the commit lock, after telling readers to reload.

    Each file is replaced, so that this need not wait for a consumer. With `only_past`, only the queues are reset whose
    cursors lie past that id.
    """

    def replace(file_name: str) -> None:
        with root.creating(file_name, control("queue-reset")) as file:
            file.write(_header(Place(start), _HEADER_BYTES), 0)
            file.sync()
        root.sync(CONTROL)

    for _, file_name in list(_files(root)):
        if only_past is None or ((place := _peek(root, file_name)) and place.cursor > only_past):
            using_reserve(root, functools.partial(replace, file_name))
