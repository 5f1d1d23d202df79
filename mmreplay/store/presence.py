"""Who is writing to a store. Each writer keeps a presence file of its own locked, and touches it twice a second.

Within one host, the lock shows whether a writer is alive. On many cluster filesystems a lock is not seen by other
hosts, so those can go only by the touches. Two mounts of a network filesystem count as two hosts, since they share
neither locks nor cached pages.

The file holds the writer's *location*: the mount and the folder through which it sees the store. Release 0.1 leaves the
file empty.
"""

import contextlib
import os
import threading
import time
import weakref
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from .._util.seeds import random_int64
from .._util.wakeup import Wakeup
from ..errors import BusyError
from ..schema.names import BOOKKEEPING
from .meta import META
from .system.files import GONE, NO_ROOM
from .system.flocks import LockFile
from .system.folder import CONTROL, Folder, control
from .system.machine import host

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 5.0
"""A writer on another host counts as dead when it has not touched its file for so long."""

_LOCAL = "local"
_LEAVING_SECONDS = 1.0  # a writer that is closing or dying releases its two locks one after the other


def _location(root: Folder) -> list[str]:
    """The mount through which this process sees the store, and the store's folder."""
    device, inode = root.identity
    return [_LOCAL if root.filesystem.local else str(device), str(inode)]


def home(root: Folder) -> int:
    """A number that differs for every host, boot, mount and copy of a store."""
    return xxh3_64_intdigest(" ".join([host(), *_location(root)]).encode()) >> 1


class Peer(NamedTuple):
    """What a presence file says about its writer."""

    name: str
    token: int
    locked: bool
    touched: float
    same_host: bool
    same_folder: bool | None
    """False if the file was copied here with the rest of a store. None if the file is empty."""
    hard_linked: bool
    lock_may_be_hidden: bool
    """Whether the writer could be alive with a lock that does not show here."""

    @property
    def has_location(self) -> bool:
        return self.same_folder is not None

    @property
    def writes_to_original(self) -> bool:
        """Whether this store is a copy made of hard links, and the writer has the original open."""
        return self.hard_linked and self.same_host and self.same_folder is False

    @property
    def seems_alive(self) -> bool:
        """For a writer on another host, this trusts that the clocks agree. That is good enough for a reader."""
        if self.locked:
            return not self.writes_to_original
        recent = abs(time.time() - self.touched) < SILENCE_SECONDS
        return recent and self.lock_may_be_hidden and self.same_folder is not False


def peers(root: Folder, stage: str = "writer") -> list[Peer]:
    """The writers, dead or alive. With the stage "opening", those that have not yet been admitted."""
    found = []
    for entry in root.names(CONTROL):
        match entry.split("."):
            case [kind, where, token] if kind == stage and token.isdecimal():
                try:
                    with contextlib.suppress(FileNotFoundError), LockFile(root.open, control(entry)) as file:
                        found.append(_examine(root, file, control(entry), where, int(token)))
                except OSError as error:
                    # Another host has just removed the file, or another user's process was killed while creating it.
                    if error.errno not in GONE and not (isinstance(error, PermissionError) and stage == "opening"):
                        raise
    return found


def _examine(root: Folder, file: LockFile, name: str, where: str, token: int) -> Peer:
    locked, status, (mount, folder) = file.is_locked(), os.fstat(file.fd), _location(root)
    place = os.pread(file.fd, 100, 0).decode("latin-1").split()
    if len(place) < 2:
        same_host, same_folder = where == host(), None
    else:
        same_host, same_folder = where == host() and place[0] == mount, place[1] == folder
    # A store on a local filesystem can be served to other hosts. But if the file of another host's writer shows no
    # sign of that, it just came along with a copy of the store.
    shared = not root.filesystem.local or bool(same_folder) or place[:1] not in ([], [_LOCAL])
    hard_linked, hidden = status.st_nlink > 1, shared and not same_host
    return Peer(name, token, locked, status.st_mtime, same_host, same_folder, hard_linked, hidden)


def writers(root: Folder) -> list[Peer]:
    """The writers that are alive."""
    return [peer for peer in peers(root) if peer.seems_alive]


def require_same_host(root: Folder, what: str) -> None:
    """Raise `BusyError` if another host is writing, whose locks and maps this one does not share."""
    if any(not peer.same_host for peer in writers(root)):
        raise BusyError(f"{what} works within one host, but another host is writing to {root.path}; run this there")


def last_seen(found: list[Peer]) -> float:
    """The time of the newest heartbeat of these writers, dead or alive. If there are none, the time now."""
    return max((peer.touched for peer in found), default=time.time())


class Presence:
    """This handle's presence file. Create it under the commit lock, then call `survey` and `become_writer`.

    It is named "opening" until the store is recovered, because readers trust the shared page once they see a writer.
    It is created before the survey, so that if two hosts open a store at once, at least one of them sees the other.
    """

    def __init__(self, root: Folder) -> None:
        self.token = random_int64()
        self._root, self._name = root, control(f"opening.{host()}.{self.token}")
        self._left = Wakeup()
        self._member: LockFile | None = None
        self._file = LockFile(root.create, self._name)
        self._file.lock()
        try:
            self._file.write(" ".join(_location(root)).encode(), 0)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        if not root.filesystem.local:
            self._file.sync()
        with contextlib.suppress(RuntimeError):  # if no thread can start, the check before each write touches it
            arguments = weakref.ref(self), self._left
            threading.Thread(target=_keep_beating, args=arguments, name="mmreplay-heartbeat", daemon=True).start()

    def survey(self) -> tuple[list[Peer], list[Peer]]:
        """The other writers: the living and the dead. Raises `BusyError` unless this one may join the living."""
        root = self._root
        silent = self._require_no_other_host()
        deadline = time.monotonic() + _LEAVING_SECONDS
        while True:
            found = peers(root)
            alive = [peer for peer in found if peer.locked and not peer.writes_to_original]
            if alive or not self._has_members():
                break
            if time.monotonic() > deadline:
                raise locks_deleted(root)
            time.sleep(0.01)
        if any(peer.hard_linked and not peer.has_location for peer in alive):
            raise BusyError(
                f"{root.path} shares its files with a copy made of hard links, and mmreplay 0.1 is writing to one of "
                "the two: close that writer first"
            )
        found += [peer for peer in peers(root, "opening") if peer.token != self.token]
        return alive, [peer for peer in found if peer not in alive and (peer.same_host or peer.name in silent)]

    def _require_no_other_host(self) -> set[str]:
        """Raise if another host is writing. Returns the names of the files that its dead writers have left."""
        silent: set[str] = set()
        while True:  # a file that vanishes meanwhile may just have been renamed from "opening" to "writer"
            found = [*peers(self._root, "opening"), *peers(self._root)]
            if not (others := [peer for peer in found if not peer.same_host and peer.name not in silent]):
                return silent
            _require_dead(self._root, others)
            silent.update(peer.name for peer in others)

    def _has_members(self) -> bool:
        """Whether any writer holds its shared lock on the folder; see `become_writer`."""
        with LockFile(self._root.open, BOOKKEEPING) as folder:
            locked = folder.is_locked(shared=False)
            folder.release()
        return locked

    def become_writer(self) -> None:
        """A writer also takes a shared lock on a folder, which shows it to be alive even if its file is deleted."""
        self._member = LockFile(self._root.open, BOOKKEEPING)
        self._member.lock(shared=True)
        name = control(f"writer.{host()}.{self.token}")
        self._root.rename(self._name, name)
        self._name = name

    def require_no_old_writers(self, features: list[str]) -> None:
        """Call this before the store gains format features. Raises `BusyError` if a writer would not notice them.

        A writer of release 0.1 would go on acknowledging steps, and fail to commit any of them. A later writer that
        had to leave its file empty, because the disk was full, looks the same.
        """
        if any(not peer.has_location and peer.token != self.token for peer in writers(self._root)):
            raise BusyError(
                f"the features {features} need format 2, but a process that seems to run mmreplay 0.1 is writing to "
                f"{self._root.path}, and that release cannot commit to such a store: close that writer first"
            )

    def beat(self) -> bool:
        """Touch the file. Returns False if it was deleted, by a user or by a host that took this writer for dead."""
        try:
            self._root.touch(self._name)
        except OSError as error:
            return not isinstance(error, FileNotFoundError) and error.errno not in GONE
        return True

    def leave(self) -> None:
        self._left.wake()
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


def _keep_beating(reference: "weakref.ref[Presence]", left: Wakeup) -> None:
    """This has a thread of its own, since a commit can take longer than other hosts are prepared to wait."""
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
    # Only a local filesystem is sure to stamp its files by this host's clock. That spares the wait after a reboot.
    silent_for = max(0, time.time() - max(peer.touched for peer in others)) if root.filesystem.local else 0
    deadline = time.monotonic() + SILENCE_SECONDS - silent_for
    names = [META, *(peer.name for peer in others)]  # a writer of release 0.1 shows itself only by its commits
    seen = [list(map(root.stamp, names))]
    while time.monotonic() < deadline and any(seen[-1][1:]):
        time.sleep(0.05)
        if (stamps := list(map(root.stamp, names))) != seen[-1]:
            seen.append(stamps)
            deadline = time.monotonic() + SILENCE_SECONDS
        if len(seen) > 3:  # the first changes may only be caches catching up
            raise busy
