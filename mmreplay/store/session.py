"""One handle's time as a writer, from joining the store's writers to leaving them."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from .._util.arrays import Array
from ..errors import BusyError, NotLiveError, StoreNotFoundError
from ..kernel.arrays import bounds
from ..schema.first_step import settle
from . import meta as metafile
from . import storable, tail
from .append import Appender
from .commit import commit, raise_if_failed
from .layout import PRIORITY, Layout, fix_schema
from .lead import Membership
from .limited_append import LimitedAppender
from .locks import APPEND_LOCK, AppendLock, CommitLock
from .meta import META, Meta
from .page import PAGE_FILE, SharedPage
from .presence import Peer, Presence, locks_deleted
from .recover import recover
from .reserve import using_reserve
from .rows import Columns
from .system.folder import Folder

COMMIT_SECONDS = 2.0
CHECK_SECONDS = 0.25
_FILES_PER_CHECK = 32  # a commit checks all of the open files

# How far appends may run ahead of the commit before they wait for it.
_EXPIRED_CHUNKS = 2
_UNSYNCED_CHUNKS = 256
_UNSYNCED_BYTES = 2 << 30
_LAG_THAT_WAKES = 0.25  # at this share of any of those limits, the background thread commits early


class Session:
    """Joins the store's writers, and recovers the store if it is the first. Create it under `commit_lock`.

    `wake` wakes the background thread. `prepare` is called before anything else, once no other host can be writing.
    With a `membership`, appends keep to that rate limit.
    """

    def __init__(
        self,
        root: Folder,
        commit_lock: CommitLock,
        wake: Callable[[], None],
        membership: Membership | None,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self.root, self.commit_lock, self._wake, self._membership = root, commit_lock, wake, membership
        self.threadless = False
        """Set if no background thread could be started, so that the calls that write must also commit."""
        self._appender: Appender | None = None
        self._mutable: Columns | None = None
        self._background_failed = self._short_of_space = False
        self._checked_at = -math.inf
        self._committed_labels = 0  # the label cursor, as of this session's last commit
        self._presence = using_reserve(root, lambda: Presence(root))
        try:
            alive, dead = self._presence.survey()
            if prepare:
                prepare()
            self.page, self.meta = self._join(alive, dead) if alive else recover(root, dead)
            using_reserve(root, self._presence.become_writer)
            if not alive:  # only now, because readers that see the new epoch must find this writer
                self.page.admit_first_writer(self._presence.token)
            self._known_epoch = self.page.writer_epoch
            self.number = self.page.count_opening()
            self.lock = using_reserve(root, lambda: AppendLock(root, self.page, self._presence.token, self._check))
        except BaseException:
            self._presence.leave()
            raise

    def _join(self, alive: list[Peer], dead: list[Peer]) -> tuple[SharedPage, Meta]:
        if not (self.root.stat(APPEND_LOCK) and self.root.stat(PAGE_FILE)):  # the others still use the deleted files
            raise locks_deleted(self.root)
        page = using_reserve(self.root, lambda: SharedPage(self.root, writable=True))
        if any(peer.token == page.changer for peer in alive):
            raise BusyError(
                f"another writer is changing {self.root.path} in place, which it must do alone. Open the store when "
                'that is done, or with mode="r"'
            )
        for peer in dead:
            page.forget_dead_writer(peer.token)
            self.root.remove(peer.name)
        meta = metafile.load(self.root)
        page.reload_all_if_due(len(meta.requires))
        return page, meta

    @property
    def stop(self) -> int:
        return self.page.cursor_cell[0]

    def appender(self, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> Appender:
        """The appender of this session. If no writer has fixed the schema yet, these steps do so; see `settle`."""

        def fixed(meta: Meta) -> Meta:
            if not meta.fixed:
                meta = fix_schema(meta, *settle(leaves, leading, meta.fields, meta.ends))
                storable.require_storable(Layout(self.root, meta))
            return meta

        with self.lock.mutex:
            if self._appender is None:
                lead = self._membership and self._membership.lead(self.root)
                self.meta = self.commit(change=fixed)
                parts = self.root, self.meta, self.page, self.lock, self._pace
                appender = LimitedAppender(*parts, lead) if lead else Appender(*parts)
                appender.use_maps(self.may_map)
                self._appender = appender
            return self._appender

    # Whether it is still safe to write

    def _check(self) -> None:
        """The append lock calls this before a write: every `CHECK_SECONDS`, or each time if the disk is nearly full."""
        if (now := time.monotonic()) > self._checked_at + CHECK_SECONDS or self._background_failed:
            self.require_ours()
            if self._appender:
                self._appender.require_files_in_place(_FILES_PER_CHECK)
            self._watch_space()
            must_commit = self._background_failed or (self.threadless and self._commit_is_due())
            if must_commit and not self.commit_lock.held:
                self._commit_in_place_of_the_background()
            self._checked_at = now
        if self._short_of_space:
            self.page.make_writable()
            if self._membership:
                self._membership.lead(self.root).make_writable()
        self.lock.check_at = 0 if self._short_of_space else self._checked_at + CHECK_SECONDS

    def require_ours(self) -> None:
        """Raise unless the store is still at its path, and this writer's locks still exclude others."""
        self.root.require_in_place()
        self._require_locks()

    def _require_locks(self) -> None:
        if self.lock.closed:  # by another thread or a signal handler; a commit that was under way may still finish
            return
        present = self._presence.beat()
        if present and not self.lock.was_deleted() and not self.page.was_replaced():
            return
        if not self.root.stat(META):  # NFS cannot remove the folder while its files are open
            raise self.root.gone()
        if present or self.root.filesystem.local:
            raise locks_deleted(self.root)
        raise BusyError(
            f"this writer's presence file in {self.root.path} is gone. Either it was deleted, or this process stood "
            "still for so long that another host took the store over. Close the buffer, and open it again"
        )

    def _watch_space(self) -> None:
        """Where a write through a map may need new space, stop making such writes well before the disk is full."""
        short = not self.root.filesystem.overwrites and self.root.is_low_on_space()
        if short != self._short_of_space:
            self._mutable = None
            if self._appender:
                self._appender.use_maps(not short)
            self._short_of_space = short

    def _commit_in_place_of_the_background(self) -> None:
        try:
            self.commit()
        except Exception as error:
            error.add_note(f"Steps cannot be committed to {self.root.path}, so this call stored nothing.")
            raise
        self._background_failed = False

    # Committing

    def commit(self, *, mutable: bool = False, change: Callable[[Meta], Meta] | None = None) -> Meta:
        self.root.require_in_place()
        return self.commit_lock.run(lambda: self.commit_locked(mutable=mutable, change=change))

    def commit_locked(self, *, mutable: bool = False, change: Callable[[Meta], Meta] | None = None) -> Meta:
        """`commit`, for a caller that holds the commit lock. If `change` adds a format feature, this is the upgrade."""

        def checked_change(old: Meta) -> Meta:
            new = change(old) if change else old
            if added := [name for name in new.requires if name not in old.requires]:
                self._presence.require_no_old_writers(added)
            return new

        require_safe = self._require_safe_to_commit
        meta = commit(
            self.root, self.page, mutable=mutable, change=change and checked_change, require_safe=require_safe
        )
        self._committed_labels = meta.labels.cursor if meta.labels else 0
        return meta

    def _require_safe_to_commit(self) -> None:
        self._require_locks()
        if (appender := self._appender) and self.page.cursor != self.page.committed:
            appender.require_files_in_place()

    def _lag(self, stop: int) -> float:
        """How far the last commit is behind `stop`, as a share of the nearest limit."""
        if (appender := self._appender) is None:
            return 0
        layout, unsynced = appender.layout, stop - self.page.committed
        return max(
            (self.meta.start_at(stop) // layout.split - self.page.first_chunk) / _EXPIRED_CHUNKS,
            unsynced / layout.split / _UNSYNCED_CHUNKS,
            unsynced * appender.step_bytes / _UNSYNCED_BYTES,
        )

    def _pace(self, stop: int) -> None:
        if (lag := self._lag(stop)) > 1:
            self.commit_lock.run(lambda: self._lag(stop) > 1 and self.commit_locked())
        elif lag > _LAG_THAT_WAKES:
            self._wake()

    def background_work(self) -> None:
        """Commit, unless another writer has just done so, and let go of old chunks."""
        try:
            if self._commit_is_due():
                self.commit_lock.run(lambda: self._commit_is_due() and self.commit_locked())
                self._background_failed = False
        except Exception:  # the next write tries the commit itself, and so raises whatever is still wrong
            self._background_failed, self.lock.check_at = True, 0
        if self.lock.mutex.acquire(blocking=False):
            try:
                if self._appender:
                    self._appender.close_chunk_if_full()
                if self._mutable:
                    self._follow(self._mutable)
            finally:
                self.lock.mutex.release()

    def _commit_is_due(self) -> bool:
        page = self.page
        has_new_labels = self.meta.labels is not None and page.label_cursor > self._committed_labels
        if page.sync_error or self.lock.closed or (page.cursor == page.committed and not has_new_labels):
            return False
        return not page.committed_within(0.9 * COMMIT_SECONDS) or self._lag(page.cursor) > _LAG_THAT_WAKES

    # Changing what is stored

    def retire_appender(self) -> None:
        """Call this under the lock's mutex, before the fields or the capacity change."""
        appender, self._appender, self._mutable = self._appender, None, None
        if appender:
            appender.is_retired = True
            appender.close_chunk()
        self.page.reload_writers()

    @property
    def may_map(self) -> bool:
        """Whether it is safe to write through a map."""
        return not self._short_of_space

    def reload_if_told(self) -> None:
        if (epoch := self.page.writer_epoch_cell[0]) != self._known_epoch:
            self.meta = metafile.load(self.root)  # which raises if the store has gained an unknown feature
            self._known_epoch = epoch

    def _follow(self, columns: Columns) -> None:
        self._mutable = None  # if the move is interrupted, these columns must not be used again
        stop = self.stop
        columns.move(self.meta.start_at(stop), stop)
        self._mutable = columns

    def update(self, ids: Array, values: dict[str, Array]) -> None:
        """Change mutable columns. Ids that have expired are skipped."""
        if not ids.size:
            return
        oldest, newest = bounds(ids)

        def change(ids: Array = ids, values: dict[str, Array] = values) -> None:
            self.root.require_in_place()
            raise_if_failed(self.root, self.page)
            self.reload_if_told()
            stop = self.stop
            if oldest < 0 or newest >= stop:
                wrong = oldest if oldest < 0 else newest
                raise NotLiveError(f"id {wrong} has not been given out: the ids of {self.root.path} end before {stop}")
            if oldest < (start := self.meta.start_at(stop)):
                live = ids >= start
                ids, values = ids[live], {name: rows[live] for name, rows in values.items()}
            if not ids.size:
                return
            if PRIORITY in values and newest >= (committed := self.page.committed):
                values = {**values, PRIORITY: tail.mark_zeros(ids, values[PRIORITY], committed)}
            self._put(ids, values)

        self.lock.run(change)

    def _put(self, ids: Array, values: dict[str, Array]) -> None:
        columns = self._mutable or Columns(self.root, metafile.load(self.root), writable=True, mapped=self.may_map)
        self._follow(columns)
        self.page.updates.begin()
        try:
            columns.put(ids, values)
        finally:
            self.page.updates.end(ids // columns.layout.split, ids if PRIORITY in values else None)
        if PRIORITY in values:
            self.page.raise_priority(values[PRIORITY].item(values[PRIORITY].argmax()))

    def raise_priority(self, priority: float) -> None:
        def change() -> None:
            self.reload_if_told()
            self.page.raise_priority(priority)

        self.lock.run(change)

    # Leaving

    def finish(self) -> None:
        """Commit and leave. A store that was moved is committed where it is now."""
        with self.lock.mutex:
            try:
                if not self.commit_lock.held:
                    with contextlib.suppress(StoreNotFoundError):
                        self.commit_lock.run(lambda: self.commit_locked(mutable=True))
                        self.leave()
                        self.page.note_cut()  # only now, since the commit has shown that the page can be written
            finally:
                self.leave()

    def leave(self) -> None:
        """Stop being a writer, without a commit."""
        with self.lock.mutex:
            if self.lock.close():  # a signal handler is closing the buffer, and the append that it interrupted goes on
                return
            if self._appender:
                self._appender.close_chunk()
            self._appender = self._mutable = None
            try:
                if not self.root.filesystem.local:  # if written back later, it could overwrite another host's cursor
                    with contextlib.suppress(OSError):
                        self.root.sync(PAGE_FILE)
            finally:
                self._presence.leave()
