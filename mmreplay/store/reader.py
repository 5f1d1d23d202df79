"""Reading without a file lock: which ids are live, and reads that are done again if the store moved under them."""

import contextlib
import errno
import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

import numpy as np

from ..errors import BusyError, ClosedError, Damage, DamageError, StoreNotFoundError
from ..schema.field import Array, Field
from . import checksums as check
from . import meta as metafile
from . import tail, torn
from .incoming import current
from .layout import Layout
from .locks import order_after_appends
from .meta import META, Meta
from .opening import is_store
from .page import EPOCH, HOME, INTENT, LIVE, ORDERED, STOP, Live, only_reopened
from .presence import home, peers, writers
from .rows import Table
from .system.folder import Folder

T = TypeVar("T")

_POLL_SECONDS = 0.1
_OVERLAY_POLL_SECONDS = 0.002  # less than it takes a writer to open a store, and so to replace the live file

# What the thread that holds the lock is doing, for the views and the signal handlers that call back in.
_IDLE, _READING, _MOVING = range(3)


class Reader:
    """One handle's view of a store. Hold `lock` to use it: nothing is unmapped under a read.

    It *follows* the cursor in the live file if a writer on this host vouches for it. If not, it polls the disk.
    """

    source: Folder
    """Where the steps are: in `root`, or in the store that is about to replace it."""
    meta: Meta
    live: Live

    def __init__(self, root: Folder, *, salvage: bool = False, by_path: bool = False) -> None:
        """With `by_path` it goes on to a store that has taken the path, if that has the same fields or none yet."""
        self.path, self.lock, self._salvage, self._by_path = root.path, threading.RLock(), salvage, by_path
        self._fields: dict[str, Field] = {}
        self._take_root(root)
        self.start = self.stop = 0
        self.table: Table | None = None
        self.generation = object()
        """Is replaced whenever ids may stand for other steps than they did, and anything cached about them is void."""
        self.lost_links: tuple[Array, Array] | None = None
        self.undo: list[Callable[[], None]] = []
        """What takes back the effects of the read that is under way, if it fails or has to be done again."""
        self.busy = _IDLE
        self._words = memoryview(bytes(64)).cast("q")
        self._epoch: int | None = None
        self._following = self._closed = False
        self._written_elsewhere = False  # another host may delete a chunk, and a map of it would then give SIGBUS

    def _take_root(self, root: Folder) -> None:
        self._poll_at = self._full_poll_at = 0.0
        self._stamp: tuple[object, ...] = ()
        self.root, self._home = root, home(root)

    def root_at_path(self) -> Folder:
        """The store's folder. Raises `StoreNotFoundError` if the path no longer leads to one that may be read."""
        with self.lock:
            try:
                self.root.require_in_place()
            except StoreNotFoundError:
                if not (self._by_path and self.busy != _READING and is_store(self.path)):
                    raise
                successor = Folder(self.path)
                meta = metafile.load(current(successor))
                if meta.fixed and self._fields not in ({}, meta.fields):
                    raise
                self._epoch = None
                self._take_root(successor)
            return self.root

    def refresh(self) -> None:
        if self.busy:  # asked by a view or a signal handler, under a read whose maps must stay
            return
        stop = self._words[STOP]
        if self._words[EPOCH] == self._epoch and (
            stop == self.stop if self._following else monotonic() < self._poll_at
        ):
            return
        try:
            self.busy = _MOVING
            self._catch_up()
        except BaseException:  # it may have left the maps half arranged
            self._epoch = None
            raise
        finally:
            self.busy = _IDLE
            if self._closed:
                self.close()

    def _catch_up(self) -> None:
        stop, epoch = self._words[STOP], self._words[EPOCH]
        if epoch != self._epoch:
            if not self._still_good(epoch):
                return self._reload()
            self._epoch, self._following, stop = epoch, True, self._words[STOP]
        if not self._following:
            if self._disk_has_changed():
                self._reload()
        elif stop != self.stop:
            if self.table is None:
                self._reload()
            else:
                self._move(stop)

    def _still_good(self, epoch: int) -> bool:
        """Whether the table holds for that epoch: only writers on this host came since, and changed no step."""
        if self._epoch is None or not only_reopened(self._epoch, epoch):
            return False
        return self._words[HOME] == self._home and self.source is self.root and not self._written_elsewhere

    def frontier(self) -> int:
        """The id after the newest that a writer has stored, or is storing just now. It may be past `stop`."""
        return max(self._words[INTENT], self._words[STOP]) if self._following else self.stop

    def tokens(self) -> list[int]:
        """Those of the living writers."""
        return [peer.token for peer in writers(self.root)]

    def held_by_this_thread(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False
        busy = self.busy
        self.lock.release()
        return bool(busy)

    def _move(self, stop: int) -> None:
        if not ORDERED and self._following:
            order_after_appends(self.root)
        start = self.meta.start_at(stop)
        if self.table is not None:
            self.table.move(start, stop)
        self.start, self.stop = start, stop

    def _disk_has_changed(self) -> bool:
        """On an overlay the live words may be those of the lower layer, so the live file is looked at more often."""
        now = monotonic()
        self._poll_at = now + (_OVERLAY_POLL_SECONDS if self.root.filesystem.overlay else _POLL_SECONDS)
        if now < self._full_poll_at:
            with contextlib.suppress(StoreNotFoundError):  # the full poll finds out what has become of the store
                return self._live_stamp() != self._stamp[1]
        self._full_poll_at = now + _POLL_SECONDS
        return self._disk_stamp() != self._stamp

    def _disk_stamp(self) -> tuple[object, ...]:
        """What changes when a writer comes that this reader's live words do not show."""
        root = self.root_at_path()
        watch_hosts = self._written_elsewhere or not root.filesystem.local
        return root.stamp(META), self._live_stamp(), watch_hosts and self._other_host_writes()

    def _live_stamp(self) -> object:
        live = self.root.stat(LIVE)
        return live and (live.st_ino, self.root.filesystem.overlay and live.st_ctime_ns)

    def _other_host_writes(self) -> bool:
        return any(not peer.same_host for peer in writers(self.root))

    def _reload(self) -> None:
        self._epoch = None
        while True:
            if self._closed:
                raise ClosedError(f"the buffer at {self.path} is closed")
            stamp, live = self._disk_stamp(), Live(self.root)
            epoch, source = live.words[EPOCH], current(self.root)
            # Another host's writer can come and go between two polls, and leave no sign but its commit.
            committed_elsewhere = self._stamp[:1] not in ((), stamp[:1]) and not self.root.filesystem.local
            try:
                self._load(source, live, committed_elsewhere and live.words[HOME] != self._home)
            except (DamageError, FileNotFoundError):
                moved = live.words[EPOCH] != epoch or current(self.root).path != source.path
                if not moved and self._disk_stamp() == stamp:
                    raise
            else:
                steady = live.words[EPOCH] == epoch or only_reopened(epoch, live.words[EPOCH])
                if steady and (self.meta.fixed or not self.stop) and not self._closed:
                    break
        self._words, self._stamp, self._epoch = live.words, stamp, epoch

    def _load(self, source: Folder, live: Live, committed_elsewhere: bool) -> None:
        self.source, self.live, self.meta = source, live, metafile.load(source)
        meta, found = self.meta, peers(self.root)
        hosts = {peer.same_host for peer in found if peer.seems_alive}
        self._written_elsewhere = False in hosts or (committed_elsewhere and not hosts)
        self._fields, self.generation, self.lost_links = meta.fields if meta.fixed else {}, object(), None
        self.table = Table(source, meta, mapped=not self._written_elsewhere) if meta.fixed else None
        self._following = source is self.root and True in hosts and live.inode is not None
        stop = max(live.words[STOP], meta.stop) if self._following else meta.stop
        if self.table is not None and source is self.root and not hosts:
            stop = self._recover(self.table.layout, live)
            if not (self._salvage or self._written_elsewhere):
                torn.require_whole(self.table.layout, meta, stop, found, live.words[HOME] == self._home)
        self._move(stop)

    def _recover(self, layout: Layout, live: Live) -> int:
        """Work out what a writer's recovery would, and change nothing. Returns the stop."""
        stop = tail.sound_stop(layout, self.meta.stop, live.last_cursor())
        if lost := list(check.lost_links(layout, self.meta.start_at(stop), self.meta.stop, stop)):
            ids, following = np.concatenate(lost, axis=1)
            order = np.argsort(ids)
            self.lost_links = ids[order], following[order]
        return stop

    def read(self, action: Callable[[], T], attempts: int = 10_000) -> T:
        """Run `action` on the live steps. It runs again if a chunk expired or the store was replaced meanwhile."""
        with self.lock:
            if self.busy:
                if self.busy == _MOVING:
                    raise BusyError(f"this call interrupted a read of {self.path} on its own thread")
                return self._read_within_a_read(action)
            while attempts := attempts - 1:
                try:
                    self.refresh()
                    try:
                        self.busy = _READING
                        if self._epoch is None:  # a signal handler has just closed the buffer
                            continue
                        result = action()
                    finally:
                        self.busy = _IDLE
                    if (epoch := self._words[EPOCH]) == self._epoch or self._still_good(epoch):
                        if self.undo:
                            self.undo = []
                        return result
                except KeyboardInterrupt:  # it may have left what the layer above keeps half changed
                    self._epoch = None
                    raise
                except OSError as error:
                    self._raise_unless_it_has_passed(error)
                finally:
                    while self.undo:
                        self.undo.pop()()
                    if self._closed:
                        self.close()
        raise BusyError(f"the steps at {self.path} keep expiring faster than they can be read")

    def _read_within_a_read(self, action: Callable[[], T]) -> T:
        kept = len(self.undo)
        try:
            return action()
        except BaseException:
            while len(self.undo) > kept:
                self.undo.pop()()
            raise

    def _raise_unless_it_has_passed(self, error: OSError) -> None:
        if error.errno == errno.ESTALE:  # another host deleted the file in mid-read
            self._epoch = None
        elif isinstance(error, StoreNotFoundError) and self._epoch is not None:
            self.root_at_path()
            if self._epoch is not None:  # it is about some other store
                raise error
        elif not isinstance(error, DamageError) or self._epoch is None:
            raise error
        elif not self._moved_past(error.damage, self.table):
            live = check.clip(error.damage, self.start, self.stop)
            raise DamageError(check.describe(live), live) if live else error from None

    def _moved_past(self, damage: list[Damage], table: Table | None) -> bool:
        self._poll_at = self._full_poll_at = 0.0
        if self._epoch is not None and (self.source.path != current(self.root).path or self._cannot_follow()):
            self._epoch = None
        self.refresh()
        return self.table is not table or any(found.ids.stop <= self.start for found in damage)

    def _cannot_follow(self) -> bool:
        """Whether the live words have stopped showing what the writers do."""
        if self.live.replaced():
            return True
        if not self._following or self.root.filesystem.local:
            return False
        return self._other_host_writes() or metafile.load(self.root).stop > self._words[STOP]

    def verify(self, progress: Callable[[int], object] | None = None) -> tuple[int, list[Damage]]:
        """Check every live step. The lock is not held meanwhile, and steps that expire are left out."""
        while True:
            with self.lock:
                self.refresh()
                table, start, stop = self.table, self.start, self.stop
                linked_until = self.meta.stop if self.lost_links else stop  # those after it are made up for
            if table is None:
                return 0, []
            damage = check.scan_all(table.layout, [range(start, stop)], start, linked_until, progress)
            with self.lock:
                self._moved_past([], table)
                if self.table is table or not damage:
                    return stop - start, check.merge(check.clip(damage, self.start, self.stop))

    def idle(self) -> None:
        """Let go of expired chunks, unless a read is doing so anyway, and notice what the live words cannot tell."""
        if self._epoch is not None and self.lock.acquire(blocking=False):
            try:
                self.root.require_in_place()
                if self._cannot_follow():
                    self._forget()
                elif self.table is not None:
                    self.refresh()
            except StoreNotFoundError:
                self._forget()
            finally:
                self.lock.release()

    def _forget(self) -> None:
        self.table, self.generation, self._epoch = None, object(), None

    def close(self) -> None:
        """Under a read, as in a signal handler, the maps stay until that read ends, and it raises `ClosedError`."""
        with self.lock:
            self._closed, self._epoch = True, None
            if not self.busy:
                self._forget()
                self._words = memoryview(bytes(64)).cast("q")
                vars(self).pop("live", None)
