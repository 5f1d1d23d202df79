"""The commit lock and the append lock. The kernel releases both when their holder dies.

Where both are needed, the append lock is taken first.

They have a method `run`, and are not context managers, because of Ctrl-C. Python can raise `KeyboardInterrupt` on
entry to any function, `__exit__` included. So a release is certain to happen only if the same frame tries it twice.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import ClassVar, TypeVar

from ..errors import BusyError, ClosedError
from .page import SharedPage
from .presence import peers
from .reserve import using_reserve
from .system.flocks import LockFile, needing_flock
from .system.folder import CONTROL, Folder, control
from .system.machine import ORDERED_MEMORY

T = TypeVar("T")

APPEND_LOCK = control("append.lock")
_COMMIT_LOCK = control("commit.lock")
_ORPHAN_SECONDS = 2  # how long to wait for the append of a writer whose presence file was deleted


class CommitLock:
    """Guards creating a store, joining its writers, committing and taking snapshots.

    It consists of two locks. The processes of this host first queue in the kernel for a lock on the control folder,
    which nobody can delete as stale. The first in line then locks a file, which also excludes other hosts and
    release 0.1.
    """

    _threads = threading.local()  # has an attribute for each store whose lock the thread holds, through any handle

    def __init__(self, root: Folder) -> None:
        # This is slow to import, and readers never need it. `FileLock` will not do: it opens the file by path, and
        # where there is no `flock` it falls back to a lock that outlives a killed process.
        from .system.fork_turns import lock_descriptor

        self._root, self._key, self._lock_descriptor = root, str(root.identity), lock_descriptor

    @property
    def held(self) -> bool:
        """Whether this thread holds the lock, as it may when a signal handler or the garbage collector runs."""
        return self._key in vars(self._threads)

    def run(self, action: Callable[[], T]) -> T:
        if self.held:
            raise BusyError(f"this call interrupted a commit to {self._root.path} on its own thread")
        files: list[LockFile] = []
        try:
            vars(self._threads)[self._key] = True
            self._acquire(files)
            return action()
        finally:
            try:
                self._release(files)
            except BaseException:
                self._release(files)
                raise

    def _acquire(self, files: list[LockFile]) -> None:
        """Each file is added to `files` before it is locked, so that an interruption cannot leave it locked."""
        root = self._root
        with needing_flock(root):
            files.append(LockFile(root.open, CONTROL))
            files[0].lock()
            while True:
                files.append(file := using_reserve(root, lambda: LockFile(root.open_or_create, _COMMIT_LOCK)))
                self._lock_descriptor(file.fd, poll_interval=0.002)
                if file.is_at(root, _COMMIT_LOCK):
                    if os.fstat(file.fd).st_nlink <= 1:
                        return
                    root.remove(_COMMIT_LOCK)  # a copy of the store that was made of hard links shares this file
                file.close()

    def _release(self, files: list[LockFile]) -> None:
        for file in reversed(files):
            file.release()
        vars(self._threads).pop(self._key, None)


class AppendLock:
    """Allows one append at a time, among threads and processes. Hold `mutex`, and then call `acquire`.

    Taking and releasing an `flock` costs about as much as the rest of an `add`. So a writer that opens a store alone
    becomes its *sole writer*, which only sets a flag in the shared page while it appends. The first other writer to
    append revokes that right for good, and waits until the flag is clear. Each side writes its own word, makes a
    memory fence, and reads the other's word (Dekker's algorithm), so the two cannot both go ahead. The fence is the
    atomic instruction in a thread lock. That is enough only on x86, so other processors always use `flock`.

    Every write takes this lock, so it also calls `check`, whenever the time `check_at` has passed.
    """

    # A `WeakSet` would not do, because it cannot be listed while another thread adds to it.
    _all: ClassVar["weakref.WeakValueDictionary[int, AppendLock]"] = weakref.WeakValueDictionary()

    def __init__(self, root: Folder, page: SharedPage, token: int, check: Callable[[], None]) -> None:
        self.mutex, self.token = threading.RLock(), token
        self.closed = False
        self.held_or_closed = False
        """Look at this under `mutex`, before `acquire`. The lock can then be held only by the caller's own thread, in
        a call that a signal handler has interrupted. One flag covers both cases, so that an append tests only one."""
        self.check_at = 0.0
        self._root, self._sole_writer, self._appending = root, page.sole_writer_cell, page.appending_cell
        self._check = weakref.WeakMethod(check)  # weak, so that a session which is dropped releases its locks at once
        self._file = LockFile(root.open_or_create, APPEND_LOCK)
        self._fence = threading.Lock()
        self._is_sole = ORDERED_MEMORY and self._sole_writer[0] == token
        self._has_revoked = self._check_failed = False
        self._all[token] = self

    def acquire(self) -> None:
        self.held_or_closed = True
        if monotonic() > self.check_at:
            self._check_failed = True
            if check := self._check():
                check()
            self._check_failed = False
        if self._is_sole:
            self._appending[0] = self.token
            fence = self._fence
            if fence.locked():  # either call is an atomic instruction, and one is quicker than both
                fence.release()
            else:
                fence.acquire()
            if self._sole_writer[0]:
                return
            self._appending[0] = 0
            self._is_sole = False
        try:
            self._file.lock_at_once()
        except BlockingIOError:
            self._require_not_waiting_for_self()
            self._file.lock()
        if not self._has_revoked:
            self._revoke_sole_writer()
            self._has_revoked = True

    def _revoke_sole_writer(self) -> None:
        began = monotonic()
        self._sole_writer[0] = 0
        with threading.Lock():  # the fence
            while token := self._appending[0]:
                self._require_not_waiting_for_self()
                peer = next((peer for peer in peers(self._root) if peer.token == token), None)
                may_be_running = peer.locked if peer else monotonic() - began < _ORPHAN_SECONDS
                if not may_be_running:
                    self._appending[0] = 0
                time.sleep(0.001)

    def _require_not_waiting_for_self(self) -> None:
        if self.held_by_this_thread(self._root, apart_from=self):
            raise self.unavailable_error()

    @classmethod
    def held_by_this_thread(cls, root: Folder | None = None, apart_from: "AppendLock | None" = None) -> bool:
        """Whether the caller, a signal handler, has interrupted a write to that store, or to any store."""
        locks = filter(None, [reference() for reference in cls._all.valuerefs()])
        others = (lock for lock in locks if lock is not apart_from)
        return any(lock._is_held_here() for lock in others if root is None or lock._root.identity == root.identity)

    def _is_held_here(self) -> bool:
        if self.closed or not self.held_or_closed or not self.mutex.acquire(blocking=False):
            return False
        held = self.held_or_closed
        self.mutex.release()
        return held

    @classmethod
    def forget_other_threads(cls) -> None:
        """For a forked child. A new thread there can get the id of one that held a mutex, and so seem to hold it."""
        for token, lock in list(cls._all.items()):
            if not lock._is_held_here():
                del cls._all[token]

    def release(self) -> None:
        """It is safe to call this after an `acquire` that was interrupted, or whose check raised.

        After a failed check it does not write to the shared page, since on a full disk that could end in SIGBUS.
        """
        if not self._is_sole:
            self._file.unlock()
        elif not self._check_failed:
            self._appending[0] = 0
        self.held_or_closed = self.closed

    def unavailable_error(self) -> Exception:
        """What to raise if `held_or_closed` is set."""
        path = self._root.path
        if self.closed:
            return ClosedError(f"the buffer at {path} was closed, cleared or restored during this call")
        return BusyError(f"this call interrupted a write to {path} on its own thread, as a signal handler can")

    def run(self, action: Callable[[], T]) -> T:
        with self.mutex:
            if self.held_or_closed:
                raise self.unavailable_error()
            try:
                self.acquire()
                return action()
            finally:
                try:
                    self.release()
                except BaseException:
                    self.release()
                    raise

    def was_deleted(self) -> bool:
        """Whether the lock file is gone. A writer that came later would then lock a different file."""
        return not self._file.is_at(self._root, APPEND_LOCK)

    def close(self) -> bool:
        """Call this under `mutex`. Returns whether this thread is in the middle of an append."""
        interrupted = self.held_or_closed and not self.closed
        self.closed = self.held_or_closed = True
        if not interrupted:
            self._file.close()
        return interrupted


def order_after_appends(root: Folder) -> None:
    """Make sure that this core sees the rows below the cursor that it has just read. With ordered memory, it does."""
    wait = not AppendLock.held_by_this_thread(root)
    with contextlib.suppress(FileNotFoundError, BlockingIOError), LockFile(root.open, APPEND_LOCK) as file:
        file.lock(shared=True, wait=wait)
