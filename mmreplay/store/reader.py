"""Reading without a file lock: which ids are live, and reads that are done again if the store moved under them."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import BusyError, ClosedError, Damage, DamageError
from ..schema import Array
from . import check, tail
from . import meta as metafile
from .live import EPOCH, ORDERED, STOP, Live
from .locks import host, order_after_appends, writers
from .maps import budget
from .meta import Meta, control
from .snapshot import current
from .table import Table

T = TypeVar("T")

_POLL_SECONDS = 0.1


class Reader:
    """One handle's view of a store. Hold `lock` to use it: nothing is unmapped under a read."""

    root: str
    meta: Meta
    live: Live

    def __init__(self, path: str) -> None:
        self.path, self.lock = path, threading.RLock()
        self.start = self.stop = 0
        self.table: Table | None = None
        """A new table means that ids may stand for other steps than they did."""
        self.companion: Any = None
        """What the layer above has worked out about this table. It goes when the table does."""
        self.lost_links: tuple[Array, Array] | None = None
        self._words = memoryview(bytes(64)).cast("q")
        self._epoch: int | None = None
        self._following = self._closed = self._reading = False
        self._poll_at = 0.0
        self._stamp: tuple[int, int] | None = None

    def refresh(self) -> None:
        if self._reading:  # asked by a view or a signal handler, under a read whose maps must stay
            return
        stop = self._words[STOP]
        if self._words[EPOCH] != self._epoch:
            self.reload()
        elif not self._following:
            if time.monotonic() > self._poll_at:  # another host's writes do not show in the live words
                self._poll_at = time.monotonic() + _POLL_SECONDS
                if self._stamp != self._meta_stamp():
                    self.reload()
        elif stop != self.stop:
            if self.table is None:
                self.reload()
            else:
                self._move(stop)

    def cursor(self) -> int:
        """Where the writers are by now, which may be past `stop`."""
        return self._words[STOP] if self._following else self.stop

    def tokens(self) -> list[int]:
        """Those of the living writers."""
        return list(writers(self.path))

    def _move(self, stop: int) -> None:
        if not ORDERED and self._following:
            order_after_appends(self.path)
        start = self.meta.start_at(stop)
        if self.table is not None:
            self.table.move(start, stop)
        self.start, self.stop = start, stop

    def _meta_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(control(self.path, "meta.json"))
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def reload(self) -> None:
        if self._closed:
            raise ClosedError(f"the buffer at {self.path} is closed")
        self._epoch = None
        while True:
            live = Live(self.path)
            epoch, self._stamp, root = live.words[EPOCH], self._meta_stamp(), current(self.path)
            try:
                self._load(root, live)
            except (DamageError, FileNotFoundError):
                if live.words[EPOCH] == epoch and current(self.path) == root:
                    raise
            else:
                if live.words[EPOCH] == epoch and (self.meta.fixed or not self.stop):
                    break
        self._words, self._epoch = live.words, epoch

    def _load(self, root: str, live: Live) -> None:
        self.root, self.live, self.meta = root, live, metafile.load(root)
        meta, hosts = self.meta, set(writers(self.path).values())
        self.companion = None
        self.table = Table(root, meta) if meta.fixed else None
        self._following, self.lost_links = root == self.path and host() in hosts and live.inode is not None, None
        stop = max(live.words[STOP], meta.stop) if self._following else meta.stop
        if self.table is not None and root == self.path and not hosts:
            stop = tail.sound_stop(self.table.layout, meta.stop, live.words[STOP])
            lost = tail.lost_links(self.table.layout, meta.start_at(stop), meta.stop, stop)
            self.lost_links = lost if lost[0].size else None
        self._move(stop)

    def read(self, action: Callable[[], T], attempts: int = 10_000) -> T:
        """Run `action` on the live steps. It runs again if a chunk expired or the store was replaced meanwhile."""
        with self.lock:
            if self._reading:
                return action()
            while attempts := attempts - 1:
                try:
                    self.refresh()
                    table, placed = self.table, budget.placed
                    try:
                        self._reading = True
                        result = action()
                    finally:
                        self._reading = False
                except KeyboardInterrupt:  # it may have left the maps half arranged
                    self._epoch = None
                    raise
                except DamageError as error:
                    if self._epoch is None:  # from the reload
                        raise
                    if not self._moved_past(error.damage, table):
                        live = [found for damage in error.damage if (found := self._clip(damage))]
                        raise DamageError("; ".join(map(str, live)), live) if live else error from None
                else:
                    if budget.placed != placed and self.live.replaced():  # new maps may be another store's files
                        self._epoch = None
                    if self._words[EPOCH] == self._epoch:
                        return result
        raise BusyError(f"the steps at {self.path} keep expiring faster than they can be read")

    def _moved_past(self, damage: list[Damage], table: Table | None) -> bool:
        self._poll_at = 0.0
        self.refresh()
        if self.root != current(self.path) or self.live.replaced():
            self.reload()
        return self.table is not table or any(found.ids.stop <= self.start for found in damage)

    def _clip(self, damage: Damage) -> Damage | None:
        ids = range(max(damage.ids.start, self.start), min(damage.ids.stop, self.stop))
        return damage._replace(ids=ids) if ids else None

    def verify(self, progress: Callable[[int], object] | None = None) -> tuple[int, list[Damage]]:
        """Check every live step. The lock is not held meanwhile, and steps that expire are left out."""
        while True:
            with self.lock:
                self.refresh()
                table, start, stop = self.table, self.start, self.stop
            if table is None:
                return 0, []
            damage = check.scan_all(table.layout, start, stop, progress)
            with self.lock:
                self._moved_past([], table)
                if self.table is table or not damage:
                    return stop - start, check.merge([found for one in damage if (found := self._clip(one))])

    def idle(self) -> None:
        """Let go of expired chunks, unless a read is doing so anyway."""
        if self.table is not None and self.lock.acquire(blocking=False):
            try:
                if self.live.replaced():
                    self.table = self.companion = self._epoch = None
                elif not self._closed:
                    self.refresh()
            finally:
                self.lock.release()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.table = self.companion = self._epoch = None
            self._words = memoryview(bytes(64)).cast("q")
            vars(self).pop("live", None)
