"""The commit lock and the append lock, which the kernel releases when their holder dies.

Where both are needed, the append lock is taken before the commit lock.

They have `run` and are no context managers because of Ctrl-C. Python raises it on entry to any function, `__exit__`
included, so only a release that is called again from the same frame is sure to happen.
"""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import ClassVar, TypeVar

from ..errors import BusyError, ClosedError
from .page import BUSY, ORDERED, SOLE, Live
from .presence import peers
from .reserve import using_reserve
from .system.flocks import LockFile, needing_flock
from .system.folder import CONTROL, Folder, control

T = TypeVar("T")

APPEND_LOCK = control("append.lock")
_COMMIT_LOCK = control("commit.lock")
_TRY_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
_ORPHAN_SECONDS = 2  # how long to wait for the append of a writer whose presence file was deleted


class CommitLock:
    """Guards creating, joining, committing and snapshots.

    It is two locks. The processes of this host queue in the kernel for one on the control folder, which nobody can
    delete as stale. The first in line then takes the lock file, which also holds off other hosts and release 0.1.
    """

    _threads = threading.local()  # each has, as attributes, the stores whose lock it holds through any handle

    def __init__(self, root: Folder) -> None:
        # Slow to import, and readers never need it. `FileLock` will not do: it goes by path, and where there is no
        # `flock` it turns into a lock that outlives a kill.
        from .system.fork_turns import lock_descriptor

        self._root, self._key, self._lock_descriptor = root, str(root.identity), lock_descriptor

    @property
    def held(self) -> bool:
        """By this thread, which a signal handler or the garbage collector has interrupted."""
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
        root = self._root
        with needing_flock(root):
            files.append(LockFile(root.open, CONTROL))
            fcntl.flock(files[0].fd, fcntl.LOCK_EX)
            while True:
                files.append(file := using_reserve(root, lambda: LockFile(root.open_or_create, _COMMIT_LOCK)))
                self._lock_descriptor(file.fd, poll_interval=0.002)
                if file.is_at(root, _COMMIT_LOCK):
                    if os.fstat(file.fd).st_nlink <= 1:
                        return
                    root.remove(_COMMIT_LOCK)  # a copy made of hard links shares it
                file.close()

    def _release(self, files: list[LockFile]) -> None:
        for file in reversed(files):
            file.release()
        vars(self._threads).pop(self._key, None)


class AppendLock:
    """One append at a time, among threads and processes. Hold `mutex`, then `acquire`.

    A cycle of `flock` costs about as much as the rest of an `add`. So a writer that opens a store alone is made SOLE,
    and only raises a flag while it appends. The first other writer to append revokes that for good, and waits for the
    flag to fall. Each side writes its word, fences, and reads the other's (Dekker's algorithm), so they cannot both
    go ahead. The fence is a thread lock's atomic instruction, which is enough on x86 alone.

    Every write passes through here, so this is also where `check` is called, once `check_at` has come.
    """

    # Not a `WeakSet`, which cannot be listed while another thread adds to it.
    _all: ClassVar["weakref.WeakValueDictionary[int, AppendLock]"] = weakref.WeakValueDictionary()

    def __init__(self, root: Folder, live: Live, token: int, check: Callable[[], None]) -> None:
        self.mutex, self.token = threading.RLock(), token
        self.closed = self.refusal = False
        """`refusal`: the lock is closed, or this thread holds it already, as it may under a signal handler."""
        self.check_at = 0.0
        self._root, self._words = root, live.words
        self._check = weakref.WeakMethod(check)  # so that a session which is dropped lets go of its locks at once
        self._file = LockFile(root.open_or_create, APPEND_LOCK)
        self._fence = threading.Lock()
        self._sole = ORDERED and live.words[SOLE] == token
        self._flocked = self._check_failed = False
        self._all[token] = self

    def acquire(self) -> None:
        self.refusal = True
        if monotonic() > self.check_at:
            self._check_failed = True
            if check := self._check():
                check()
            self._check_failed = False
        words = self._words
        if self._sole:
            words[BUSY] = self.token
            fence = self._fence  # taking it and releasing it are both atomic, and either is quicker than `with`
            fence.release() if fence.locked() else fence.acquire()
            if words[SOLE]:
                return
            words[BUSY] = 0
            self._sole = False
        try:
            fcntl.flock(self._file.fd, _TRY_EXCLUSIVE)
        except BlockingIOError:
            self._require_not_waiting_for_self()
            fcntl.flock(self._file.fd, fcntl.LOCK_EX)
        if not self._flocked:
            self._revoke_sole()
            self._flocked = True

    def _revoke_sole(self) -> None:
        words, began = self._words, monotonic()
        words[SOLE] = 0
        with threading.Lock():
            while token := words[BUSY]:
                self._require_not_waiting_for_self()
                alive = [peer.locked for peer in peers(self._root) if peer.token == token]
                if not (alive[0] if alive else monotonic() - began < _ORPHAN_SECONDS):
                    words[BUSY] = 0
                time.sleep(0.001)

    def _require_not_waiting_for_self(self) -> None:
        if self.held_by_this_thread(self._root, apart_from=self):
            raise self.refuse()

    @classmethod
    def held_by_this_thread(cls, root: Folder | None = None, apart_from: "AppendLock | None" = None) -> bool:
        """Whether the caller, a signal handler, has interrupted a write to that store, or to any."""
        locks = filter(None, [reference() for reference in cls._all.valuerefs()])
        others = (lock for lock in locks if lock is not apart_from)
        return any(lock._is_held_here() for lock in others if root is None or lock._root.identity == root.identity)

    def _is_held_here(self) -> bool:
        if self.closed or not self.refusal or not self.mutex.acquire(blocking=False):
            return False
        held = self.refusal
        self.mutex.release()
        return held

    @classmethod
    def forget_other_threads(cls) -> None:
        """For a forked child, where a new thread can get the id of one that held a mutex, and so seem to hold it."""
        for token, lock in list(cls._all.items()):
            if not lock._is_held_here():
                del cls._all[token]

    def release(self) -> None:
        """Safe to call after an `acquire` that was interrupted, or whose check raised.

        After the latter it leaves the live file alone, since a write to that might end in SIGBUS.
        """
        if not self._sole:
            fcntl.flock(self._file.fd, fcntl.LOCK_UN)
        elif not self._check_failed:
            self._words[BUSY] = 0
        self.refusal = self.closed

    def refuse(self) -> Exception:
        path = self._root.path
        if self.closed:
            return ClosedError(f"the buffer at {path} was closed, cleared or restored during this call")
        return BusyError(f"this call interrupted a write to {path} on its own thread, as a signal handler can")

    def run(self, action: Callable[[], T]) -> T:
        with self.mutex:
            if self.refusal:
                raise self.refuse()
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
        """If so, a writer that comes later would lock another file."""
        return not self._file.is_at(self._root, APPEND_LOCK)

    def close(self) -> bool:
        """Under `mutex`. Returns whether this thread is in the middle of an append."""
        interrupted = self.refusal and not self.closed
        self.closed = self.refusal = True
        if not interrupted:
            self._file.close()
        return interrupted


def order_after_appends(root: Folder) -> None:
    """Make sure that this core sees the rows of the cursor that it has just read. ORDERED machines do anyway."""
    flags = fcntl.LOCK_SH | (fcntl.LOCK_NB if AppendLock.held_by_this_thread(root) else 0)
    with contextlib.suppress(FileNotFoundError, BlockingIOError), LockFile(root.open, APPEND_LOCK) as file:
        fcntl.flock(file.fd, flags)
