"""Three locks, all of which the kernel releases when their holder dies.

Where both are needed, the append lock is taken before the commit lock.

They have `run` and are no context managers because of Ctrl-C. Python raises it on entry to any function, `__exit__`
included, so only a release that is called again from the same frame is sure to happen.
"""

import contextlib
import fcntl
import functools
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import ClassVar, TypeVar

from xxhash import xxh3_64_hexdigest

from ..errors import BusyError, ClosedError
from . import files
from .files import File
from .live import BUSY, ORDERED, SOLE, Live, random_word
from .meta import control

T = TypeVar("T")


class LockFile(File):
    """A descriptor for `flock`. A forked child closes its copy, or it would hold the lock after its parent died."""

    _all: ClassVar["weakref.WeakSet[LockFile]"] = weakref.WeakSet()
    _opening = threading.RLock()

    def __init__(self, path: str, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        with self._opening:
            super().__init__(path, flags)
            self._all.add(self)

    @classmethod
    def _after_fork(cls) -> None:
        cls._opening = threading.RLock()
        for file in list(cls._all):
            file.close()


os.register_at_fork(
    before=lambda: LockFile._opening.acquire(),
    after_in_parent=lambda: LockFile._opening.release(),
    after_in_child=LockFile._after_fork,
)


@functools.cache
def host() -> str:
    """Names the running kernel: containers with different host names still share its page cache."""
    return xxh3_64_hexdigest(files.read("/proc/sys/kernel/random/boot_id") or socket.gethostname().encode())


class Presence:
    """A file that a writer keeps locked for life. Others test it with a shared lock, so tests never collide."""

    def __init__(self, root: str) -> None:
        self.token = random_word()
        self._file = LockFile(control(root, f"writer.{host()}.{self.token}"))
        fcntl.flock(self._file.fd, fcntl.LOCK_EX)

    def leave(self) -> None:
        try:
            files.remove(self._file.path)
        finally:
            self._file.close()


def writers(root: str, *, tidy: bool = False) -> dict[int, str]:
    """The host of each living writer, by its token. `tidy`, under the commit lock, removes the files of the dead."""
    alive = {}
    for name in os.listdir(control(root)):
        match name.split("."):
            case ["writer", where, token] if token.isdecimal():
                with contextlib.suppress(FileNotFoundError), LockFile(control(root, name), os.O_RDONLY) as file:
                    try:
                        fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        alive[int(token)] = where
                    else:
                        if tidy:
                            files.remove(file.path)
    return alive


class CommitLock:
    """Guards creating, joining, committing and snapshots."""

    _threads = threading.local()  # each has, as attributes, the stores whose lock it holds through any handle

    def __init__(self, root: str) -> None:
        from filelock import FileLock  # slow to import, and readers never need it

        self._root = root
        self._lock = FileLock(control(root, "commit.lock"))

    @property
    def held(self) -> bool:
        """By this thread, which a signal handler or the garbage collector has interrupted."""
        return self._root in vars(self._threads)

    def run(self, action: Callable[[], T]) -> T:
        if self.held:
            raise BusyError(f"this call interrupted a commit to {self._root} on its own thread")
        try:
            vars(self._threads)[self._root] = True
            self._lock.acquire(poll_interval=0.002)
            return action()
        finally:
            try:
                self._release()
            except BaseException:
                self._release()
                raise

    def _release(self) -> None:
        self._lock.release(force=True)
        vars(self._threads).pop(self._root, None)


class AppendLock:
    """One append at a time, among threads and processes. Hold `mutex`, then `acquire`.

    A cycle of `flock` costs about as much as the rest of an `add`. So a writer that opens a store alone is made SOLE,
    and only raises a flag while it appends. The first other writer to append revokes that for good, and waits for the
    flag to fall. Each side writes its word, fences, and reads the other's (Dekker's algorithm), so they cannot both
    go ahead. The fence is a thread lock's atomic instruction, which is enough on x86 alone.
    """

    def __init__(self, root: str, live: Live, token: int) -> None:
        self.mutex, self.token = threading.RLock(), token
        self.closed = self.refusal = False
        """`refusal`: the lock is closed, or this thread holds it already, as it may under a signal handler."""
        self._root, self._words = root, live.words
        self._file = LockFile(control(root, "append.lock"))
        self._fence = threading.Lock()
        self._sole = ORDERED and live.words[SOLE] == token
        self._flocked = False

    def acquire(self) -> None:
        self.refusal = True
        words = self._words
        if self._sole:
            words[BUSY] = self.token
            fence = self._fence  # taking it and releasing it are both atomic, and either is quicker than `with`
            fence.release() if fence.locked() else fence.acquire()
            if words[SOLE]:
                return
            words[BUSY] = 0
            self._sole = False
        fcntl.flock(self._file.fd, fcntl.LOCK_EX)
        if not self._flocked:
            words[SOLE] = 0
            with threading.Lock():
                while (token := words[BUSY]) and token in writers(self._root):
                    time.sleep(0.001)
            self._flocked = True

    def release(self) -> None:
        """Safe to call after an `acquire` that was interrupted."""
        self.refusal = self.closed
        if self._sole:
            self._words[BUSY] = 0
        else:
            fcntl.flock(self._file.fd, fcntl.LOCK_UN)

    def refuse(self) -> Exception:
        if self.closed:
            return ClosedError(f"the buffer at {self._root} was closed, cleared or restored during this call")
        return BusyError(f"this call interrupted a write to {self._root} on its own thread, as a signal handler can")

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

    def close(self) -> bool:
        """Under `mutex`. Returns whether this thread is in the middle of an append."""
        interrupted = self.refusal and not self.closed
        self.closed = self.refusal = True
        if not interrupted:
            self._file.close()
        return interrupted


def order_after_appends(root: str) -> None:
    """Make sure that this core sees the rows of the cursor that it has just read. ORDERED machines do anyway."""
    with contextlib.suppress(FileNotFoundError), LockFile(control(root, "append.lock"), os.O_RDONLY) as file:
        fcntl.flock(file.fd, fcntl.LOCK_SH)
