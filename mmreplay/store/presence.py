"""Who is writing to a store. Each writer keeps a presence file of its own locked, and touches it twice a second.

Within one host, the lock tells whether a writer is alive. Many cluster filesystems keep their locks to each host, so
from another host only the touches tell. Two mounts of a network filesystem count as two hosts, since they share
neither locks nor cached pages.
"""

import contextlib
import fcntl
import functools
import os
import socket
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from ..errors import BusyError
from ..schema.field import BOOKKEEPING
from .meta import META
from .page import random_word
from .system.files import GONE, NO_ROOM
from .system.flocks import LockFile
from .system.folder import CONTROL, Folder, control

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 5.0
"""A writer on another host counts as dead when it has not touched its file for so long."""

_LOCAL = "local"
_LEAVING_SECONDS = 1.0  # a writer that is closing or dying lets go of its two locks one after the other


@functools.cache
def host() -> str:
    """Names the running kernel: containers with different host names still share its page cache."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return xxh3_64_hexdigest(boot_id.read_bytes() if boot_id.exists() else socket.gethostname().encode())


def _place(root: Folder) -> list[str]:
    """The mount through which this process sees the store, and the store's folder. A presence file holds both."""
    device, inode = root.identity
    return [_LOCAL if root.filesystem.local else str(device), str(inode)]


def home(root: Folder) -> int:
    """A number that differs for every host, boot, mount and copy of a store."""
    return xxh3_64_intdigest(" ".join([host(), *_place(root)]).encode()) >> 1


class Peer(NamedTuple):
    """What a presence file says of its writer."""

    name: str
    token: int
    locked: bool
    touched: float
    same_host: bool
    same_folder: bool | None
    """False if the file was copied here with the rest of a store. None if it does not say, as in release 0.1."""
    hard_linked: bool
    lock_may_be_hidden: bool
    """Whether the writer could be alive with a lock that does not show here."""

    @property
    def of_the_original(self) -> bool:
        """Whether this store is a copy made of hard links, and the writer has the original open."""
        return self.hard_linked and self.same_host and self.same_folder is False

    @property
    def seems_alive(self) -> bool:
        """For another host this goes by the clock, which is good enough for a reader."""
        if self.locked:
            return not self.of_the_original
        recent = abs(time.time() - self.touched) < SILENCE_SECONDS
        return recent and self.lock_may_be_hidden and self.same_folder is not False


def peers(root: Folder, stage: str = "writer") -> list[Peer]:
    """The writers, dead or alive. With the stage "opening", those that have not yet been let in."""
    found = []
    for entry in root.names(CONTROL):
        match entry.split("."):
            case [kind, where, token] if kind == stage and token.isdecimal():
                try:
                    with contextlib.suppress(FileNotFoundError), LockFile(root.open, control(entry)) as file:
                        found.append(_examine(root, file, control(entry), where, int(token)))
                except OSError as error:
                    # Another host has just removed it, or another user was killed just after creating it.
                    if error.errno not in GONE and not (isinstance(error, PermissionError) and stage == "opening"):
                        raise
    return found


def _examine(root: Folder, file: LockFile, name: str, where: str, token: int) -> Peer:
    locked, status, (mount, folder) = file.is_locked(), os.fstat(file.fd), _place(root)
    place = os.pread(file.fd, 100, 0).decode("latin-1").split()
    if len(place) < 2:
        same_host, same_folder = where == host(), None
    else:
        same_host, same_folder = where == host() and place[0] == mount, place[1] == folder
    # A store on a local filesystem can be served to other hosts. But a file that does not say so came with a copy.
    shared = not root.filesystem.local or bool(same_folder) or place[:1] not in ([], [_LOCAL])
    hard_linked, hidden = status.st_nlink > 1, shared and not same_host
    return Peer(name, token, locked, status.st_mtime, same_host, same_folder, hard_linked, hidden)


def writers(root: Folder) -> list[Peer]:
    """The living writers."""
    return [peer for peer in peers(root) if peer.seems_alive]


class Presence:
    """This handle's presence file. Create it under the commit lock, then call `survey` and `announce`.

    It is named "opening" until the store is recovered, because readers trust the live file once they see a writer.
    It is made before the survey, so that of two hosts that open a store at once, at least one sees the other.
    """

    def __init__(self, root: Folder) -> None:
        self.token = random_word()
        self._root, self._name = root, control(f"opening.{host()}.{self.token}")
        self._left = threading.Event()
        self._member: LockFile | None = None
        self._file = LockFile(root.create, self._name)
        fcntl.flock(self._file.fd, fcntl.LOCK_EX)
        try:
            self._file.write(" ".join(_place(root)).encode(), 0)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        if not root.filesystem.local:
            self._file.sync()
        with contextlib.suppress(RuntimeError):  # with no thread, each write's check does the touching
            arguments = weakref.ref(self), self._left
            threading.Thread(target=_keep_beating, args=arguments, name="mmreplay-heartbeat", daemon=True).start()

    def survey(self) -> tuple[list[Peer], list[Peer]]:
        """The other writers: the living and the dead. Raises `BusyError` unless this one may join the living."""
        root = self._root
        silent = self._require_no_other_host()
        deadline = time.monotonic() + _LEAVING_SECONDS
        while True:
            found = peers(root)
            alive = [peer for peer in found if peer.locked and not peer.of_the_original]
            if alive or not self._has_members():
                break
            if time.monotonic() > deadline:
                raise locks_deleted(root)
            time.sleep(0.01)
        if any(peer.hard_linked and peer.same_folder is None for peer in alive):
            raise BusyError(
                f"{root.path} shares its files with a copy made of hard links, and mmreplay 0.1 is writing to one of "
                "the two: close that writer first"
            )
        found += [peer for peer in peers(root, "opening") if peer.token != self.token]
        return alive, [peer for peer in found if peer not in alive and (peer.same_host or peer.name in silent)]

    def _require_no_other_host(self) -> set[str]:
        """Returns the names of the files that dead writers of other hosts have left."""
        silent: set[str] = set()
        while True:  # a file that goes meanwhile may have been renamed, from "opening" to "writer"
            found = [*peers(self._root, "opening"), *peers(self._root)]
            if not (others := [peer for peer in found if not peer.same_host and peer.name not in silent]):
                return silent
            _require_dead(self._root, others)
            silent.update(peer.name for peer in others)

    def _has_members(self) -> bool:
        with LockFile(self._root.open, BOOKKEEPING) as folder:
            locked = folder.is_locked(fcntl.LOCK_EX)
            folder.release()
        return locked

    def announce(self) -> None:
        """Become a writer. It also shares a lock on a folder, which shows it to be alive if its file is deleted."""
        self._member = LockFile(self._root.open, BOOKKEEPING)
        fcntl.flock(self._member.fd, fcntl.LOCK_SH)
        name = control(f"writer.{host()}.{self.token}")
        self._root.rename(self._name, name)
        self._name = name

    def beat(self) -> bool:
        """Touch the file. False if it was deleted, by a user or by a host that took this writer for dead."""
        try:
            self._root.touch(self._name)
        except OSError as error:
            return not isinstance(error, FileNotFoundError) and error.errno not in GONE
        return True

    def leave(self) -> None:
        self._left.set()
        try:
            if self._member:
                self._member.release()
        finally:
            self._file.release()
            with contextlib.suppress(OSError):
                self._root.remove(self._name)


def locks_deleted(root: Folder) -> BusyError:
    return BusyError(
        f"lock files in {root.locate(CONTROL)} were deleted while writers were using them. They never go stale, so "
        "leave them there. Close all writers, and open the store again"
    )


def _keep_beating(reference: "weakref.ref[Presence]", left: threading.Event) -> None:
    """On a thread of its own, since a commit can take longer than other hosts wait."""
    while not left.wait(BEAT_SECONDS):
        if (presence := reference()) is None:
            return
        with contextlib.suppress(ValueError):  # the buffer was closed just now
            presence.beat()
        del presence


def _require_dead(root: Folder, others: list[Peer]) -> None:
    """Watch the writers of other hosts until they have been silent for long enough. Clocks need not agree."""
    busy = BusyError(f'another host is writing to {root.path}: until it stops, this one can only use mode="r"')
    if any(peer.locked for peer in others):
        raise busy
    if not (others := [peer for peer in others if peer.lock_may_be_hidden]):
        return
    # Only a local filesystem is known to stamp its files by this host's clock. It spares the wait after a reboot.
    silent_for = max(0, time.time() - max(peer.touched for peer in others)) if root.filesystem.local else 0
    deadline = time.monotonic() + SILENCE_SECONDS - silent_for
    names = [META, *(peer.name for peer in others)]  # a writer of release 0.1 shows itself only by its commits
    seen = [list(map(root.stamp, names))]
    while time.monotonic() < deadline and any(seen[-1][1:]):
        time.sleep(0.05)
        if (stamps := list(map(root.stamp, names))) != seen[-1]:
            seen.append(stamps)
            deadline = time.monotonic() + SILENCE_SECONDS
        if len(seen) > 3:  # the first changes may come of caches that were out of date
            raise busy
