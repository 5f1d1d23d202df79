"""One handle's life as a writer."""

import contextlib
import time
from collections.abc import Callable, Mapping

from ..errors import BusyError, NotLiveError
from ..schema import Array, Field
from . import meta as metafile
from .append import Appender
from .commit import commit, raise_if_failed
from .layout import PRIORITY, fix
from .live import COMMITTED, COMMITTED_AT, EPOCH, FAILED, OPENS, SOLE, STOP, SWEPT, Live, random_word
from .locks import AppendLock, CommitLock, Presence, host, writers
from .maps import writes_in_place
from .meta import Meta
from .recover import recover
from .table import Table

COMMIT_SECONDS = 2.0

# How far appends may run ahead of the commit before they wait for it.
_EXPIRED_CHUNKS = 2
_UNSYNCED_CHUNKS = 256
_UNSYNCED_BYTES = 2 << 30


class Session:
    """Joins the store's writers, and recovers the store if it is the first. Create it under `commit_lock`."""

    def __init__(self, root: str, commit_lock: CommitLock, wake: Callable[[], None]) -> None:
        self.root, self.commit_lock, self._wake = root, commit_lock, wake
        others = writers(root, tidy=True)
        if set(others.values()) - {host()}:
            raise BusyError(f'another host is writing to {root}: until it stops, this one can only use mode="r"')
        self.live = Live(root, writable=True)
        self.words = words = self.live.words
        self.meta = metafile.load(root) if others else recover(root, self.live)
        self._presence = Presence(root)
        if not others:  # readers that see the new epoch must find this writer
            words[SOLE], words[EPOCH] = self._presence.token, random_word()
        words[OPENS] = self.number = words[OPENS] + 1
        self.lock = AppendLock(root, self.live, self._presence.token)
        self._appender: Appender | None = None
        self._mutable: Table | None = None

    @property
    def stop(self) -> int:
        return self.words[STOP]

    def appender(self, infer: Callable[[Mapping[str, Field]], dict[str, Field]]) -> Appender:
        """If no writer has fixed the schema, `infer(declared)` gives it."""
        with self.lock.mutex:
            if self._appender is None:
                self.meta = self.commit(change=lambda meta: meta if meta.fixed else fix(meta, infer(meta.fields)))
                self._appender = Appender(self.root, self.meta, self.live, self.lock, self._pace)
            return self._appender

    def commit(self, *, mutable: bool = False, change: Callable[[Meta], Meta] | None = None) -> Meta:
        return self.commit_lock.run(lambda: commit(self.root, self.live, mutable=mutable, change=change))

    def _lag(self, stop: int) -> float:
        """How far the commit is behind, where more than 1 is too far."""
        assert self._appender is not None
        layout, unsynced = self._appender.layout, stop - self.words[COMMITTED]
        return max(
            (self.meta.start_at(stop) // layout.split - self.words[SWEPT]) / _EXPIRED_CHUNKS,
            unsynced / layout.split / _UNSYNCED_CHUNKS,
            unsynced * layout.step_bytes / _UNSYNCED_BYTES,
        )

    def _pace(self, stop: int) -> None:
        if (lag := self._lag(stop)) > 1:
            self.commit_lock.run(lambda: self._lag(stop) > 1 and commit(self.root, self.live))
        elif lag > 0.25:
            self._wake()

    def idle(self) -> None:
        """The background thread's work: commit unless another writer just did, and let go of old chunks."""
        if self._due():
            self.commit_lock.run(lambda: self._due() and commit(self.root, self.live))
        if self.lock.mutex.acquire(blocking=False):
            try:
                if self._appender:
                    self._appender.idle()
                if self._mutable:
                    self._mutable.move(self.meta.start_at(stop := self.stop), stop)
            finally:
                self.lock.mutex.release()

    def _due(self) -> bool:
        words = self.words
        if words[FAILED] or self.lock.closed:
            return False
        if words[STOP] == words[COMMITTED]:
            return False
        late = not 0 <= time.monotonic_ns() - words[COMMITTED_AT] < COMMIT_SECONDS * 0.9e9
        return late or (self._appender is not None and self._lag(words[STOP]) > 0.25)

    def update(self, ids: Array, values: dict[str, Array]) -> None:
        """Change mutable columns. Ids that have expired are dropped."""
        if not ids.size:
            return
        oldest, newest = ids.min(), ids.max()

        def change(ids: Array = ids, values: dict[str, Array] = values) -> None:
            self.live.require_in_place()
            raise_if_failed(self.root, self.live)
            if oldest < 0 or newest >= (stop := self.stop):
                astray = oldest if oldest < 0 else newest
                raise NotLiveError(f"id {astray} has not been given out: the ids of {self.root} end before {self.stop}")
            if self._mutable is None:
                self._mutable = Table(
                    self.root, metafile.load(self.root), writable=True, mapped=writes_in_place(self.root)
                )
            start = self.meta.start_at(stop)
            if oldest < start:
                live = ids >= start
                ids, values = ids[live], {name: rows[live] for name, rows in values.items()}
            if not ids.size:
                return
            self._mutable.move(start, stop)
            try:
                for name, rows in values.items():
                    self._mutable.raw[name].put(ids, rows)
            finally:
                if PRIORITY in values:
                    self.live.record(ids)
            if PRIORITY in values:
                self.live.raise_priority(float(values[PRIORITY].max()))

        self.lock.run(change)

    def raise_priority(self, priority: float) -> None:
        self.lock.run(lambda: self.live.raise_priority(priority))

    def leave(self) -> None:
        """Stop being a writer, without a commit."""
        with self.lock.mutex:
            interrupted = self.lock.close()
            if not interrupted:  # or else a signal handler is closing, and the append that it interrupted goes on
                if self._appender:
                    self._appender.leave_chunk()
                self._appender = self._mutable = None
                with contextlib.suppress(OSError):
                    self._presence.leave()
