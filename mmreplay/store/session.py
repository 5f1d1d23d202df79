"""One handle's life as a writer."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping

from ..errors import BusyError, NotLiveError, StoreNotFoundError
from ..schema.field import Array, Field
from . import limits, tail
from . import meta as metafile
from .append import Appender
from .commit import commit, raise_if_failed
from .layout import PRIORITY, Layout, fix
from .locks import APPEND_LOCK, AppendLock, CommitLock
from .meta import META, Meta
from .page import BUSY, COMMITTED, COMMITTED_AT, EPOCH, FAILED, LIVE, OPENS, SOLE, STOP, SWEPT, TRACKED, Live
from .presence import Peer, Presence, locks_deleted
from .recover import recover
from .reserve import using_reserve
from .rows import Table
from .system.folder import Folder

COMMIT_SECONDS = 2.0
CHECK_SECONDS = 0.25
_FILES_A_CHECK = 32  # a commit looks at all

# How far appends may run ahead of the commit before they wait for it.
_EXPIRED_CHUNKS = 2
_UNSYNCED_CHUNKS = 256
_UNSYNCED_BYTES = 2 << 30


class Session:
    """Joins the store's writers, and recovers the store if it is the first. Create it under `commit_lock`.

    `wake` rouses the background thread. `prepare` is called first, once no other host can be writing.
    """

    def __init__(
        self, root: Folder, commit_lock: CommitLock, wake: Callable[[], None], prepare: Callable[[], None] | None = None
    ) -> None:
        self.root, self.commit_lock, self._wake = root, commit_lock, wake
        self.threadless = False
        """No background thread could be started, so the calls that write must commit too."""
        self._appender: Appender | None = None
        self._mutable: Table | None = None
        self._background_failed = self._short_of_space = False
        self._checked_at = -math.inf
        self._presence = using_reserve(root, lambda: Presence(root))
        try:
            alive, dead = self._presence.survey()
            if prepare:
                prepare()
            self.live, self.meta = self._join(dead) if alive else recover(root, dead)
            self.words = words = self.live.words
            using_reserve(root, self._presence.announce)
            if not alive:  # readers that see the new epoch must find this writer
                words[SOLE], words[EPOCH] = self._presence.token, words[EPOCH] % (1 << 62) + 1
            self.number = words[OPENS] + 1
            if words[TRACKED] == words[OPENS]:
                words[TRACKED] = self.number
            words[OPENS] = self.number
            self.lock = using_reserve(root, lambda: AppendLock(root, self.live, self._presence.token, self._check))
        except BaseException:
            self._presence.leave()
            raise

    def _join(self, dead: list[Peer]) -> tuple[Live, Meta]:
        if not (self.root.stat(APPEND_LOCK) and self.root.stat(LIVE)):  # new ones would not be those of the others
            raise locks_deleted(self.root)
        live = using_reserve(self.root, lambda: Live(self.root, writable=True))
        for peer in dead:
            if live.words[BUSY] == peer.token:
                live.words[BUSY] = 0
            self.root.remove(peer.name)
        return live, metafile.load(self.root)

    @property
    def stop(self) -> int:
        return self.words[STOP]

    def appender(self, infer: Callable[[Mapping[str, Field]], dict[str, Field]]) -> Appender:
        """If no writer has fixed the schema, `infer(declared)` gives it."""

        def fixed(meta: Meta) -> Meta:
            if not meta.fixed:
                meta = fix(meta, infer(meta.fields))
                limits.require_storable(Layout(self.root, meta))
            return meta

        with self.lock.mutex:
            if self._appender is None:
                self.meta = self.commit(change=fixed)
                appender = Appender(self.root, self.meta, self.live, self.lock, self._pace)
                appender.use_maps(not self._short_of_space)
                self._appender = appender
            return self._appender

    # Whether it is still safe to write

    def _check(self) -> None:
        """The append lock calls this before a write, four times a second at most unless the disk is nearly full."""
        if (now := time.monotonic()) > self._checked_at + CHECK_SECONDS or self._background_failed:
            self.require_ours()
            if self._appender:
                self._appender.require_files_in_place(_FILES_A_CHECK)
            self._watch_space()
            if (self._background_failed or (self.threadless and self._due())) and not self.commit_lock.held:
                self._commit_in_place_of_the_background()
            self._checked_at = now
        if self._short_of_space:
            self.live.make_writable()
        self.lock.check_at = 0 if self._short_of_space else self._checked_at + CHECK_SECONDS

    def require_ours(self) -> None:
        """Raise unless the store is still at its path, and this writer's locks still hold off others."""
        self.root.require_in_place()
        self._require_locks()

    def _require_locks(self) -> None:
        if self.lock.closed:  # by another thread or a signal handler; a commit that was under way may still end
            return
        present = self._presence.beat()
        if present and not self.lock.was_deleted() and not self.live.replaced():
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
        """For a caller that holds the commit lock."""
        return commit(self.root, self.live, mutable=mutable, change=change, require_safe=self._require_safe_to_commit)

    def _require_safe_to_commit(self) -> None:
        self._require_locks()
        if (appender := self._appender) and self.words[STOP] != self.words[COMMITTED]:
            appender.require_files_in_place()

    def _lag(self, stop: int) -> float:
        """How far the commit is behind, where more than 1 is too far."""
        if (appender := self._appender) is None:
            return 0
        layout, unsynced = appender.layout, stop - self.words[COMMITTED]
        return max(
            (self.meta.start_at(stop) // layout.split - self.words[SWEPT]) / _EXPIRED_CHUNKS,
            unsynced / layout.split / _UNSYNCED_CHUNKS,
            unsynced * layout.step_bytes / _UNSYNCED_BYTES,
        )

    def _pace(self, stop: int) -> None:
        if (lag := self._lag(stop)) > 1:
            self.commit_lock.run(lambda: self._lag(stop) > 1 and self.commit_locked())
        elif lag > 0.25:
            self._wake()

    def idle(self) -> None:
        """The background thread's work: commit unless another writer just did, and let go of old chunks."""
        try:
            if self._due():
                self.commit_lock.run(lambda: self._due() and self.commit_locked())
                self._background_failed = False
        except Exception:  # the next write tries for itself, and so raises what is still wrong
            self._background_failed, self.lock.check_at = True, 0
        if self.lock.mutex.acquire(blocking=False):
            try:
                if self._appender:
                    self._appender.idle()
                if self._mutable:
                    self._follow(self._mutable)
            finally:
                self.lock.mutex.release()

    def _due(self) -> bool:
        words = self.words
        if words[FAILED] or self.lock.closed:
            return False
        if words[STOP] == words[COMMITTED]:
            return False
        late = not 0 <= time.monotonic_ns() - words[COMMITTED_AT] < COMMIT_SECONDS * 0.9e9
        return late or self._lag(words[STOP]) > 0.25

    # Changing steps

    def _follow(self, table: Table) -> None:
        self._mutable = None  # and so it stays, if the move is cut short
        table.move(self.meta.start_at(stop := self.stop), stop)
        self._mutable = table

    def update(self, ids: Array, values: dict[str, Array]) -> None:
        """Change mutable columns. Ids that have expired are dropped."""
        if not ids.size:
            return
        oldest, newest = ids.item(ids.argmin()), ids.item(ids.argmax())

        def change(ids: Array = ids, values: dict[str, Array] = values) -> None:
            self.root.require_in_place()
            raise_if_failed(self.root, self.live)
            if oldest < 0 or newest >= (stop := self.stop):
                astray = oldest if oldest < 0 else newest
                path = self.root.path
                raise NotLiveError(f"id {astray} has not been given out: the ids of {path} end before {self.stop}")
            if oldest < (start := self.meta.start_at(stop)):
                live = ids >= start
                ids, values = ids[live], {name: rows[live] for name, rows in values.items()}
            if not ids.size:
                return
            if PRIORITY in values and newest >= (committed := self.words[COMMITTED]):
                values = {**values, PRIORITY: tail.mark_zeros(ids, values[PRIORITY], committed)}
            self._put(ids, values)

        self.lock.run(change)

    def _put(self, ids: Array, values: dict[str, Array]) -> None:
        mapped = not self._short_of_space
        table = self._mutable or Table(self.root, metafile.load(self.root), writable=True, mapped=mapped)
        self._follow(table)
        self.live.begin_update()
        try:
            for name, rows in values.items():
                table.raw[name].put(ids, rows)
        finally:
            self.live.mark_changed(ids // table.layout.split)
            if PRIORITY in values:
                self.live.record(ids)
            self.live.end_update()
        if PRIORITY in values:
            self.live.raise_priority(values[PRIORITY].item(values[PRIORITY].argmax()))

    def raise_priority(self, priority: float) -> None:
        self.lock.run(lambda: self.live.raise_priority(priority))

    # Leaving

    def finish(self) -> None:
        """Commit and leave. A store that was moved is committed where it is now."""
        with self.lock.mutex:
            try:
                if not self.commit_lock.held:
                    with contextlib.suppress(StoreNotFoundError):
                        self.commit_lock.run(lambda: self.commit_locked(mutable=True))
            finally:
                self.leave()

    def leave(self) -> None:
        """Stop being a writer, without a commit."""
        with self.lock.mutex:
            if self.lock.close():  # a signal handler is closing, and the append that it interrupted goes on
                return
            if self._appender:
                self._appender.leave_chunk()
            self._appender = self._mutable = None
            try:
                if not self.root.filesystem.local:  # a page written back later could land on another host's cursor
                    with contextlib.suppress(OSError):
                        self.root.sync(LIVE)
            finally:
                self._presence.leave()
