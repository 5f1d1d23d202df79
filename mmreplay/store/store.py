"""One handle on a store: its reader, its session as a writer, and the background thread that serves both."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from .._util.wakeup import Wakeup
from ..errors import BusyError, ClosedError, ReadOnlyError, StoreExistsError, StoreNotFoundError
from ..rate_limit import RateLimit, require_room
from . import meta as metafile
from . import opening, snapshot
from .bucket.client import Bucket
from .bucket.download import stage_download
from .bucket.upload import upload
from .encodings.column import ChunkWriter
from .incoming import current, replacing
from .labelling import Tidier
from .lead import Lead, Membership
from .locks import AppendLock, CommitLock
from .log.history import warn_if_short
from .meta import Meta
from .presence import writers
from .reader import Reader
from .session import COMMIT_SECONDS, Session
from .system.folder import Folder
from .system.maps import Region

MODES = ("a", "r", "r+", "x")


class Store:
    """Opens or creates the store at `path`. `wanted` has the capacity, split, schema and ends that were asked for.

    With `salvage`, a read-only handle also opens a torn copy.
    """

    _all: ClassVar["weakref.WeakSet[Store]"] = weakref.WeakSet()

    def __init__(
        self, path: str, mode: str, wanted: Meta, *, limit: RateLimit | None = None, salvage: bool = False
    ) -> None:
        self.path, self.writable, self.closed, self._salvage = path, mode != "r", False, salvage
        self.limit = limit
        self.resumed_from: str | None = None
        """The name of the checkpoint that this handle has loaded, until it takes the next."""
        require_room(limit, wanted.capacity)
        if not (exists := opening.is_store(path)) and mode in ("r", "r+"):
            raise StoreNotFoundError(f"there is no store at {path}, and mode={mode!r} does not create one")
        self._reset(Folder(path) if exists else opening.make_root(path))
        self._all.add(self)
        try:
            if not self.writable:
                self.reader.refresh()
                opening.agree(path, self.reader.meta, wanted)
            else:
                if exists:  # check before taking any lock, so that a damaged or newer store is left untouched
                    self._adds_declarations(mode, wanted)
                lock = CommitLock(self.root)
                lock.run(lambda: self._open(lock, mode, wanted))
                if state := self.writing().meta.history:
                    warn_if_short(self.root, state)
            if limit:
                require_room(limit, (self.session or self.reader).meta.capacity)
                self.lead()
        except BaseException:
            if self.session:
                self.session.leave()
            self.reader.close()
            self.root.close()
            raise
        self.start_background()

    def _reset(self, root: Folder) -> None:
        """This also runs in a forked child, which lacks the parent's threads and locks, and joins when it writes."""
        self.reader = Reader(root, salvage=self._salvage, by_path=not self.writable)
        self.session: Session | None = None
        self._membership = Membership(self.limit) if self.limit else None
        self.background_started = self._threadless = False
        self._mutex, self._wakeup, self._label_tidier = threading.RLock(), Wakeup(), Tidier()
        if self.closed:
            self.reader.close()

    @property
    def root(self) -> Folder:
        return self.reader.root

    def lead(self) -> Lead:
        """Only for a handle that has a limit."""
        assert self._membership is not None
        return self._membership.lead(self.reader.root)

    def _adds_declarations(self, mode: str, wanted: Meta) -> bool:
        """Whether `wanted` declares more than the store has. Raises if it contradicts the store."""
        stored = metafile.load(current(self.root))
        if mode == "x":
            raise StoreExistsError(f'there is a store at {self.path} already, and mode="x" must create one')
        return opening.agree(self.path, stored, wanted) != stored

    def _open(self, lock: CommitLock, mode: str, wanted: Meta) -> None:
        declares_more = False

        def create_or_compare() -> None:
            nonlocal declares_more
            self.root.require_in_place()
            if opening.is_store(self.path):
                declares_more = self._adds_declarations(mode, wanted)
            else:
                opening.create(self.root, wanted)

        self.session = Session(self.root, lock, self._wakeup.wake, self._membership, create_or_compare)
        if declares_more:
            self.session.commit_locked(change=lambda meta: opening.agree(self.path, meta, wanted))

    def writing(self) -> Session:
        """This handle's session as a writer. If it has none, it joins the store's writers now."""
        if session := self.session:
            return session
        with self._mutex:
            self.require_open()
            if not self.writable:
                raise ReadOnlyError(f'the buffer at {self.path} was opened with mode="r", so it takes no writes')
            if self.session is None:
                self.root.require_in_place()
                lock = CommitLock(self.root)
                lock.run(lambda: self._join(lock))
                self.start_background()
            assert self.session is not None
            return self.session

    def _join(self, lock: CommitLock) -> None:
        self.session = Session(self.root, lock, self._wakeup.wake, self._membership)

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the buffer at {self.path} is closed")

    def load_meta(self) -> Meta:
        """The metadata file as it is now."""
        self.require_open()
        return metafile.load(current(self._root_at_path()))

    def count_writers(self) -> int:
        return len(writers(Folder(self.path) if self.closed else self._root_at_path()))

    def _root_at_path(self) -> Folder:
        try:
            self.root.require_in_place()  # which does not wait for a read to end
        except StoreNotFoundError:
            return self.reader.root_at_path()
        return self.root

    def start_background(self) -> None:
        """Start the background thread. That fails past a limit on threads, and while the interpreter is exiting."""
        if not self.background_started:
            self.background_started = True
            try:
                threading.Thread(target=self._run_background, name="mmreplay", daemon=True).start()
            except RuntimeError:
                self._threadless = True
        if self.session:
            self.session.threadless = self._threadless

    def _run_background(self) -> None:
        while True:
            self._wakeup.wait(COMMIT_SECONDS / 4)
            if self.closed:
                return
            with contextlib.suppress(Exception):  # the caller's next read meets the same error
                self.reader.background_work()
            with contextlib.suppress(Exception):  # the caller's next write meets the same error
                if self.session:
                    self.session.background_work()
                if self.session:
                    self._label_tidier.tidy(self.session)

    def close(self) -> None:
        with self._mutex:
            if self.closed:
                return
            session, self.session, self.closed = self.session, None, True
        self._wakeup.wake()
        self.reader.close()
        interrupted = AppendLock.held_by_this_thread(self.root) or (session is not None and session.commit_lock.held)
        try:
            if session:
                session.finish()
        finally:
            if self._membership:
                self._membership.leave()
            if not interrupted:  # otherwise a signal handler is closing, and the interrupted call needs the folder
                self.root.close()

    def flush(self) -> None:
        self.require_open()
        if self.writable:
            self.writing().commit(mutable=True)
            self._label_tidier.tidy(self.writing())

    def clear(self) -> None:
        """The recovery that follows resets the lead and the queues, so that no kill can skip that."""

        def expire(session: Session) -> None:
            try:
                session.commit_locked(change=lambda meta: replace(meta, start=meta.stop))
            finally:
                self._leave(session)

        self._alone("clear()", expire)

    def restore(
        self, source: str | Bucket, *, verify: bool = True, progress: bool | None = False, aside: str | None = None
    ) -> tuple[str, range] | None:
        """With `aside`, what would be discarded is first saved in that folder; see `snapshot.set_aside`."""
        saved: tuple[str, range] | None = None

        def replace_store(session: Session) -> None:
            nonlocal saved
            with replacing(self.root) as folder:
                stage(folder)
                if aside:
                    saved = snapshot.set_aside(session, folder, aside, source)
                session.require_ours()
                self._leave(session)

        self.writing()
        if isinstance(source, Bucket):
            stage = functools.partial(stage_download, self.root, source, verify=verify, progress=progress)
        else:
            other = snapshot.source_of_restore(self.root, source)
            stage = functools.partial(snapshot.stage_restore, self.root, other, verify=verify)
        self._alone("load_state_dict()" if aside else "restore()", replace_store)
        return saved

    def _alone(self, name: str, action: Callable[[Session], None]) -> None:
        """As the only writer, run an action that ends the session. Then start a new one, which recovers the store."""

        def checked() -> None:
            self.require_alone(session, name)
            action(session)

        session = self.writing()
        with self._mutex, session.lock.mutex:
            session.commit_lock.run(checked)
        self.writing()

    def require_alone(self, session: Session, name: str) -> None:
        """Call this under the commit lock. `name` is the call that needs it, for the message."""
        session.require_ours()
        if others := len(writers(self.root)) - 1:
            raise BusyError(
                f"{name} is for the only writer, but {others} more have {self.path} open for writing"
                + self._other_writers_here()
            )

    def _other_writers_here(self) -> str:
        """The end of an error message, which says how many of the other writers are in this process."""
        others = [store for store in list(self._all) if store is not self and store.session]
        if count := sum(store.root.identity == self.root.identity for store in others):
            return (
                f", {count} of them in this process. An earlier buffer stays open for as long as a selector, a writer "
                "or a wrapper refers to it: close it, or delete those"
            )
        return ", in other processes"

    def _leave(self, session: Session) -> None:
        """The next session has a new token and new streams, so every open episode ends here."""
        self.session = None
        session.leave()

    def snapshot(
        self,
        place: str | Bucket,
        *,
        overwrite: bool = False,
        verify: bool = True,
        progress: bool | None = False,
        earlier: str | Bucket | None = None,
    ) -> Meta:
        """`earlier` is a snapshot on the same disk or in the same bucket, from which a new one takes what it can."""
        self.require_open()
        session, root = self.writing() if self.writable else None, self._root_at_path()
        if isinstance(place, str):
            assert not isinstance(earlier, Bucket)
            return snapshot.take(root, session, place, overwrite=overwrite, verify=verify, earlier=earlier)
        assert not isinstance(earlier, str)
        stage = functools.partial(snapshot.stage_snapshot, root, session, salvage=not verify)
        return upload(root, stage, place, overwrite=overwrite, verify=verify, progress=progress, earlier=earlier)

    def state(self) -> tuple[Meta, int, int]:
        """The metadata, the oldest live id and the id after the newest, all of one moment."""
        return self.reader.state()


def _after_fork() -> None:
    stores = list(Store._all)
    AppendLock.forget_other_threads()
    # If a view or a signal handler forked, the call that it came from may go on in the child, and needs its maps.
    if not (AppendLock.held_by_this_thread() or any(store.reader.held_by_this_thread() for store in stores)):
        for store in stores:
            store.reader.columns = None
        Region.vacate_all_chunks()
        ChunkWriter.close_all()
    for store in stores:
        store._reset(store.root)


os.register_at_fork(after_in_child=_after_fork)
