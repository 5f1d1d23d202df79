"""One handle on a store: its reader, its session as a writer, and the thread that looks after both."""

import contextlib
import os
import shutil
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from ..errors import (
    BusyError,
    ClosedError,
    ReadOnlyError,
    ReplayError,
    StoreExistsError,
    StoreNotFoundError,
)
from . import files, opening, snapshot
from . import meta as metafile
from .commit import commit
from .live import EPOCH, Live, random_word
from .locks import CommitLock, writers
from .meta import Meta, control
from .reader import Reader
from .recover import recover
from .session import COMMIT_SECONDS, Session

MODES = ("a", "r", "r+", "x")


class Store:
    _all: ClassVar["weakref.WeakSet[Store]"] = weakref.WeakSet()

    def __init__(self, root: str, mode: str, wanted: Meta) -> None:
        self.root, self.writable, self.closed = root, mode != "r", False
        self._reset()
        self._all.add(self)
        if not (exists := opening.is_store(root)) and mode in ("r", "r+"):
            raise StoreNotFoundError(f"there is no store at {root}, and mode={mode!r} does not create one")
        if self.writable:
            if exists:
                metafile.load(snapshot.current(root))  # leave a damaged or newer store untouched
            files.make_folder(control(root))
            (lock := CommitLock(root)).run(lambda: self._open(lock, mode, wanted))
        else:
            self.reader.reload()
            opening.agree(root, self.reader.meta, wanted)
        self.keep()

    def _reset(self) -> None:
        """Also in a forked child, where the parent's threads and locks are gone. It joins when it first writes."""
        self.reader = Reader(self.root)
        self.session: Session | None = None
        self.tended = False
        self._mutex, self._alarm = threading.RLock(), threading.Event()
        if self.closed:
            self.reader.close()

    def _open(self, lock: CommitLock, mode: str, wanted: Meta) -> None:
        if not opening.is_store(self.root):
            opening.create(self.root, wanted)
        elif mode == "x":
            raise StoreExistsError(f'there is a store at {self.root} already, and mode="x" must create one')
        stored = metafile.load(snapshot.current(self.root))
        changed = opening.agree(self.root, stored, wanted) != stored
        self.session = Session(self.root, lock, self._alarm.set)
        if changed:
            commit(self.root, self.session.live, change=lambda meta: opening.agree(self.root, meta, wanted))

    def writing(self) -> Session:
        if session := self.session:
            return session
        with self._mutex:
            self.require_open()
            if not self.writable:
                raise ReadOnlyError(f'the buffer at {self.root} was opened with mode="r", so it takes no writes')
            if self.session is None:
                lock = CommitLock(self.root)
                self.session = lock.run(lambda: Session(self.root, lock, self._alarm.set))
                self.keep()
            return self.session

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the buffer at {self.root} is closed")

    def keep(self) -> None:
        """Start the background thread."""
        if not self.tended:
            self.tended = True
            with contextlib.suppress(RuntimeError):  # none can start while the interpreter exits
                threading.Thread(target=self._tend, name="mmreplay", daemon=True).start()

    def _tend(self) -> None:
        while True:
            self._alarm.wait(COMMIT_SECONDS / 4)
            self._alarm.clear()
            if self.closed:
                return
            # What goes wrong here goes wrong again in the caller's next flush or read, or is kept for it.
            with contextlib.suppress(OSError, ReplayError):
                self.reader.idle()
            with contextlib.suppress(OSError, ReplayError):
                if self.session:
                    self.session.idle()

    def close(self) -> None:
        with self._mutex:
            if self.closed:
                return
            session, self.session, self.closed = self.session, None, True
        self._alarm.set()
        self.reader.close()
        if session:
            with session.lock.mutex:
                try:
                    if not session.live.replaced() and not session.commit_lock.held:
                        session.commit(mutable=True)
                finally:
                    session.leave()

    def clear(self) -> None:
        def expire(session: Session) -> None:
            try:
                commit(self.root, session.live, change=lambda meta: replace(meta, start=meta.stop))
            finally:
                self._leave(session)

        self._alone("clear()", expire)

    def restore(self, path: str) -> None:
        def replace_store(session: Session) -> None:
            with snapshot.replacing(self.root) as staging:
                _stage_as_read(path, staging, self.root, lineage=metafile.load(self.root).lineage, is_snapshot=False)
                self._leave(session)

        self.writing()
        _require_apart(self.root, path)
        if not opening.is_store(path):
            raise StoreNotFoundError(f"there is no store at {path} to restore")
        self._alone("restore()", replace_store)

    def _alone(self, name: str, action: Callable[[Session], None]) -> None:
        """Run an action that ends the session, as the only writer. The next one recovers the store."""

        def checked() -> None:
            session.live.require_in_place()
            if others := len(writers(self.root)) - 1:
                raise BusyError(f"{name} is for the only writer, but {others} more have {self.root} open to write")
            action(session)

        session = self.writing()
        with self._mutex, session.lock.mutex:
            session.commit_lock.run(checked)
        self.writing()

    def _leave(self, session: Session) -> None:
        """The next session has a new token and new streams, so no episode goes on."""
        self.session = None
        session.leave()

    def snapshot(self, path: str, *, overwrite: bool) -> None:
        self.require_open()
        _require_apart(self.root, path)
        if not os.path.lexists(path):
            with snapshot.scratch_beside(path) as staging:
                self._stage(staging, None)
                os.rename(staging, path)
                files.sync(os.path.dirname(path))
            return

        def replace_store() -> None:
            self._require_replaceable(path, overwrite)
            if snapshot.current(path) != path:
                recover(path, Live(path, writable=True))
            with snapshot.replacing(path) as staging:
                self._stage(staging, path)
            recover(path, live := Live(path, writable=True))
            live.words[EPOCH] = random_word()

        self._require_replaceable(path, overwrite)
        files.make_folder(control(path))
        CommitLock(path).run(replace_store)

    def _require_replaceable(self, path: str, overwrite: bool) -> None:
        if opening.is_store(path):
            if writers(path):
                raise BusyError(f'{path} cannot be replaced while it is open for writing; open snapshots with mode="r"')
            if not overwrite:
                old = metafile.load(snapshot.current(path))
                if not old.snapshot or set(old.lineage).isdisjoint(metafile.load(snapshot.current(self.root)).lineage):
                    raise StoreExistsError(
                        f"{path} is no snapshot of {self.root}, or has steps of its own; overwrite=True replaces it"
                    )

    def _stage(self, staging: str, earlier: str | None) -> None:
        if not self.writable:
            return _stage_as_read(self.root, staging, earlier, lineage=(), is_snapshot=True)
        session = self.writing()

        def stage() -> None:
            meta = commit(self.root, session.live, mutable=True)
            snapshot.stage(self.root, replace(meta, snapshot=True), meta.stop, staging, earlier)

        session.commit_lock.run(stage)  # which holds off deletion


def _stage_as_read(
    path: str, staging: str, earlier: str | None, *, lineage: tuple[str, ...], is_snapshot: bool
) -> None:
    """Stage what a reader sees at `path`. Nothing holds off deletion there, so start again if the ring outruns us."""
    reader = Reader(path)

    def stage() -> None:
        shutil.rmtree(staging, ignore_errors=True)
        names = tuple(dict.fromkeys(reader.meta.lineage + lineage))
        meta = replace(reader.meta, start=reader.start, stop=reader.stop, lineage=names, snapshot=is_snapshot)
        snapshot.stage(reader.root, meta, reader.meta.stop, staging, earlier)

    reader.read(stage, attempts=20)


def _require_apart(root: str, path: str) -> None:
    if os.path.commonpath(both := [os.path.realpath(root), os.path.realpath(path)]) in both:
        raise ValueError(f"got the path {path}, expected one that neither holds nor lies in the store at {root}")


def _after_fork() -> None:
    for store in list(Store._all):
        store._reset()


os.register_at_fork(after_in_child=_after_fork)
