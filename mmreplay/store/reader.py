"""Reading without a file lock: which ids are live, and repeating a read if the store changed under it."""

import contextlib
import errno
import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import TypeVar

import numpy as np

from .._util.arrays import Array
from ..errors import BusyError, ClosedError, Damage, DamageError, StoreNotFoundError
from ..schema.field import Field
from . import meta as metafile
from . import tail, torn
from .checksums import lost_links, scan_all
from .damage import clip, describe, merge
from .incoming import current
from .layout import Layout
from .locks import order_after_appends
from .log.files import log_damage
from .log.labels import sound_cursor
from .log.state import file_and_rows
from .meta import META, Meta
from .opening import is_store
from .page import PAGE_FILE, SharedPage, only_reopened
from .presence import home, peers, writers
from .rows import Columns
from .system.folder import Folder
from .system.machine import ORDERED_MEMORY

T = TypeVar("T")

_POLL_SECONDS = 0.1
_OVERLAY_POLL_SECONDS = 0.002  # less than it takes a writer to open a store, and so to replace the shared page

# What the thread that holds the lock is doing. Views and signal handlers can call back in at any of these times.
_IDLE, _READING, _MOVING = range(3)


class Reader:
    """What one handle knows of a store. Hold `lock` to use it, so that nothing is unmapped during a read.

    While a writer on this host is running, the reader *follows* the cursor in the shared page. At other times that
    cursor cannot be trusted, and the reader polls the disk.
    """

    source: Folder
    """Where the steps are: in `root`, or in the store that is about to replace it."""
    meta: Meta

    def __init__(self, root: Folder, *, salvage: bool = False, by_path: bool = False) -> None:
        """With `by_path`, it switches to another store that appears at its path with the same fields, or none yet."""
        self.path, self.lock, self._salvage, self._by_path = root.path, threading.RLock(), salvage, by_path
        self._fields: dict[str, Field] = {}
        self._take_root(root)
        self.start = self.stop = 0
        self.label_cursor = 0
        """Where the labels end. It is read before `stop`, so no label is about a later step."""
        self._label_word = 0  # what the shared page had for it
        self.columns: Columns | None = None
        self.generation = object()
        """A new object whenever ids may stand for other steps than before, so that caches must be dropped."""
        self.lost_links: tuple[Array, Array] | None = None
        """Sorted ids whose NEXT a crash has lost and no writer has mended yet, and what their NEXT should be."""
        self.undo: list[Callable[[], None]] = []
        """Functions that take back the effects of the current read, if it fails or has to be repeated."""
        self.busy = _IDLE
        self.page = SharedPage(root, mapped=False)
        self._epoch: int | None = None  # the reader epoch at the last load; None forces a reload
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
        """Bring `start`, `stop`, `meta` and `columns` up to date."""
        if self.busy:  # a view or a signal handler is asking during a read, whose maps must stay
            if not self._stamp:
                raise BusyError(f"this call interrupted the first read of {self.path} on its own thread")
            return
        page = self.page
        if self._following:
            is_current = page.cursor_cell[0] == self.stop and page.label_cursor_cell[0] == self._label_word
        else:
            is_current = monotonic() < self._poll_at
        if is_current and page.reader_epoch_cell[0] == self._epoch:
            return
        try:
            self.busy = _MOVING
            self._catch_up()
            self.busy = _IDLE  # here too, since an exception may be raised on the way into `finally`
        except BaseException:  # it may have left the maps half arranged
            self._epoch = None
            raise
        finally:
            self.busy = _IDLE
            if self._closed:
                self.close()

    def state(self) -> tuple[Meta, int, int]:
        """`meta`, `start` and `stop`, brought up to date."""
        with self.lock:
            if self.busy and not self._stamp:  # a signal handler is asking before the first load has any answer
                if self._closed:
                    raise ClosedError(f"the buffer at {self.path} is closed")
                with contextlib.closing(Reader(self.root, salvage=self._salvage)) as other:
                    return other.state()
            self.refresh()
            return self.meta, self.start, self.stop

    def _catch_up(self) -> None:
        page = self.page
        label_word, stop, epoch = page.label_cursor_cell[0], page.cursor_cell[0], page.reader_epoch_cell[0]
        if epoch != self._epoch:
            if not self._maps_are_valid(epoch):
                self._reload()
                return
            self._epoch, self._following, label_word, stop = epoch, True, page.label_cursor, page.cursor
        if not self._following:
            if self._disk_has_changed():
                self._reload()
            return
        if label_word != self._label_word:
            self._label_word, self.label_cursor = label_word, max(label_word, self.label_cursor)
        if stop != self.stop:
            if self.columns is None:
                self._reload()
            else:
                self._move(stop)

    def _maps_are_valid(self, epoch: int) -> bool:
        """Whether the maps are valid in that epoch: writers on this host only reopened the store."""
        if self._epoch is None or not only_reopened(self._epoch, epoch):
            return False
        return self.page.home == self._home and self.source is self.root and not self._written_elsewhere

    def load_again(self) -> None:
        """Have the next call load the store from scratch."""
        self._epoch = None

    def current_meta(self) -> Meta:
        """`meta`, with the labels as far as they go now. Its history is still that of the commit."""
        if not self.meta.labels:
            return self.meta
        file, rows = file_and_rows(self.label_cursor)
        kept = self.meta.labels.kept if file == self.meta.labels.file else 0
        return replace(self.meta, labels=replace(self.meta.labels, file=file, rows=rows, kept=kept))

    @property
    def cuts(self) -> int:
        """A value that changes when a writer ends an episode without a flag, or leaves."""
        return self.page.cuts_cell[0]

    def frontier(self, *, has_writers: bool) -> int:
        """The id after the newest that a writer has stored, or is storing just now. It may be past `stop`."""
        if not self._following:
            return self.stop
        return max(self.page.intent, self.page.cursor) if has_writers else self.page.cursor

    def has_all_labels(self) -> bool:
        """Whether no label has been set since the last `refresh`."""
        return not self._following or self.page.label_cursor == self._label_word

    def was_replaced(self) -> bool:
        """Whether ids may have come to stand for other steps during this read, which will then be run again."""
        return (epoch := self.page.reader_epoch) != self._epoch and not self._maps_are_valid(epoch)

    def tokens(self) -> list[int]:
        """The tokens of the running writers."""
        return [peer.token for peer in writers(self.root)]

    def held_by_this_thread(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False
        busy = self.busy
        self.lock.release()
        return bool(busy)

    def _move(self, stop: int) -> None:
        if not ORDERED_MEMORY and self._following:
            order_after_appends(self.root)
        start = self.meta.start_at(stop)
        if self.columns is not None:
            self.columns.move(start, stop)
        self.start, self.stop = start, stop

    def _disk_has_changed(self) -> bool:
        """On an overlay, the mapped page may be the lower layer's, so the page's file is looked at more often."""
        now = monotonic()
        self._poll_at = now + (_OVERLAY_POLL_SECONDS if self.root.filesystem.overlay else _POLL_SECONDS)
        if now < self._full_poll_at:
            with contextlib.suppress(StoreNotFoundError):  # the full poll finds out what has become of the store
                return self._page_stamp() != self._stamp[1]
        self._full_poll_at = now + _POLL_SECONDS
        return self._disk_stamp() != self._stamp

    def _disk_stamp(self) -> tuple[object, ...]:
        """A value that changes when a writer arrives whom the mapped page does not show."""
        root = self.root_at_path()
        watch_hosts = self._written_elsewhere or not root.filesystem.local
        return root.stamp(META), self._page_stamp(), watch_hosts and self._other_host_writes()

    def _page_stamp(self) -> object:
        status = self.root.stat(PAGE_FILE)
        return status and (status.st_ino, self.root.filesystem.overlay and status.st_ctime_ns)

    def _other_host_writes(self) -> bool:
        return any(not peer.same_host for peer in writers(self.root))

    def _reload(self) -> None:
        """Load the store from scratch, and do so again until it has not changed in the meantime."""
        self._epoch = None
        while True:
            if self._closed:
                raise ClosedError(f"the buffer at {self.path} is closed")
            stamp, page = self._disk_stamp(), SharedPage(self.root)
            epoch, source = page.reader_epoch, current(self.root)
            # Another host's writer can come and go between two polls, and leave no sign but its commit.
            meta_changed = bool(self._stamp) and self._stamp[0] != stamp[0]
            committed_elsewhere = meta_changed and not self.root.filesystem.local and page.home != self._home
            try:
                self._load(source, page, committed_elsewhere)
            except (DamageError, FileNotFoundError):
                moved = page.reader_epoch != epoch or current(self.root).path != source.path
                if not moved and self._disk_stamp() == stamp:
                    raise
            else:
                steady = page.reader_epoch == epoch or only_reopened(epoch, page.reader_epoch)
                if steady and (self.meta.fixed or not self.stop) and not self._closed:
                    break
        self._stamp, self._epoch = stamp, epoch

    def _load(self, source: Folder, page: SharedPage, committed_elsewhere: bool) -> None:
        self.source, self.page, self.meta = source, page, metafile.load(source)
        meta, found = self.meta, peers(self.root)
        running = [peer for peer in found if peer.seems_alive]
        self._written_elsewhere = any(not peer.same_host for peer in running) if running else committed_elsewhere
        self._fields, self.generation, self.lost_links = meta.fields if meta.fixed else {}, object(), None
        self.columns = Columns(source, meta, mapped=not self._written_elsewhere) if meta.fixed else None
        self._following = source is self.root and page.is_mapped and any(peer.same_host for peer in running)
        self._label_word = page.label_cursor if self._following else 0
        self.label_cursor = max(self._label_word, meta.labels.cursor) if meta.labels else 0
        stop = max(page.cursor, meta.stop) if self._following else meta.stop
        if self.columns is not None and source is self.root and not running:
            stop = self._recover(self.columns.layout, page)
            if meta.labels:
                self.label_cursor = sound_cursor(source, meta.labels, page, stop)
            if not (self._salvage or self._written_elsewhere):
                torn.require_whole(self.columns.layout, meta, stop, found, page.home == self._home)
        self._move(stop)

    def _recover(self, layout: Layout, page: SharedPage) -> int:
        """Work out what a writer's recovery would do, without changing any file. Returns the stop."""
        stop = tail.sound_stop(layout, self.meta.stop, page.last_cursor())
        if lost := list(lost_links(layout, self.meta.start_at(stop), self.meta.stop, stop)):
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
            while attempts := attempts - 1:  # quicker to enter than a loop over a range
                try:
                    self.refresh()
                    try:
                        self.busy = _READING
                        if self._epoch is None:  # a signal handler has just closed the buffer
                            continue
                        result = action()
                        self.busy = _IDLE  # as in `refresh`
                    finally:
                        self.busy = _IDLE
                    if (epoch := self.page.reader_epoch_cell[0]) == self._epoch or self._maps_are_valid(epoch):
                        if self.undo:
                            self.undo = []
                        return result
                except KeyboardInterrupt:  # it may have left the sampler's caches half changed
                    self._epoch = None
                    raise
                except OSError as error:
                    self._raise_unless_retryable(error)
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

    def _raise_unless_retryable(self, error: OSError) -> None:
        """Return if the error came only of a store that changed during the read, so that the read can be repeated."""
        if error.errno == errno.ESTALE:  # another host deleted the file in mid-read
            self._epoch = None
        elif isinstance(error, StoreNotFoundError) and self._epoch is not None:
            self.root_at_path()
            if self._epoch is not None:  # this store is still in place, so the error is about another one
                raise error
        elif not isinstance(error, DamageError) or self._epoch is None:
            raise error
        elif not self._moved_past(error.damage, self.columns):
            damage = clip(error.damage, self.start, self.stop)
            raise DamageError(describe(damage), damage) if damage else error from None

    def _moved_past(self, damage: list[Damage], columns: Columns | None) -> bool:
        """Refresh, and say whether the store was reloaded, its labels were rewritten or damaged steps have expired."""
        label_file = file_and_rows(self.label_cursor)[0]
        self._poll_at = self._full_poll_at = 0.0
        if self._epoch is not None and (self.source.path != current(self.root).path or self._cannot_follow()):
            self._epoch = None
        self.refresh()
        if self.columns is not columns or file_and_rows(self.label_cursor)[0] != label_file:
            return True
        return any(found.ids and found.ids.stop <= self.start for found in damage)

    def _cannot_follow(self) -> bool:
        """Whether the mapped page has stopped showing what the writers do."""
        if self.page.was_replaced():
            return True
        if not self._following or self.root.filesystem.local:
            return False
        return self._other_host_writes() or metafile.load(self.root).stop > self.page.cursor

    def verify(self, progress: Callable[[int], object] | None = None) -> tuple[int, list[Damage]]:
        """Check every live step, and the episode log. Returns how many steps there are, and the damage."""
        count, damage = self._verify_steps(progress)
        return count, damage + self.verify_log()

    def verify_log(self) -> list[Damage]:
        """Check the labels and the history."""
        while True:
            with self.lock:
                self.refresh()
                source, meta, columns = self.source, self.current_meta(), self.columns
            if meta.history:
                meta = replace(meta, history=metafile.load(source).history)
            damage = log_damage(source, meta)
            with self.lock:
                self._moved_past([], columns)
                now = self.current_meta().labels
                is_same_log = self.columns is columns and (now and now.file) == (meta.labels and meta.labels.file)
                if is_same_log or not damage:
                    return damage

    def _verify_steps(self, progress: Callable[[int], object] | None) -> tuple[int, list[Damage]]:
        """The lock is not held meanwhile, and steps that expire are left out."""
        while True:
            with self.lock:
                self.refresh()
                columns, start, stop = self.columns, self.start, self.stop
                linked_until = self.meta.stop if self.lost_links else stop  # `lost_links` stands in for the rest
            if columns is None:
                return 0, []
            damage = scan_all(columns.layout, [range(start, stop)], start, linked_until, progress)
            with self.lock:
                self._moved_past([], columns)
                if self.columns is columns or not damage:
                    return stop - start, merge(clip(damage, self.start, self.stop))

    def background_work(self) -> None:
        """Let go of expired chunks, unless a read is doing so anyway, and notice what the shared page cannot show."""
        if self._epoch is not None and self.lock.acquire(blocking=False):
            try:
                self.root.require_in_place()
                if self._cannot_follow():
                    self._forget()
                elif self.columns is not None:
                    self.refresh()
            except StoreNotFoundError:
                self._forget()
            finally:
                self.lock.release()

    def _forget(self) -> None:
        self.columns, self.generation, self._epoch = None, object(), None

    def close(self) -> None:
        """If a signal handler calls this during a read, the maps stay until that read ends with `ClosedError`."""
        with self.lock:
            self._closed, self._epoch = True, None
            if not self.busy:
                self._forget()
                self.page = SharedPage(self.root, mapped=False)
