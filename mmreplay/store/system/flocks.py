"""Files that are locked with `flock`."""

import contextlib
import errno
import fcntl
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

from .files import NOT_WRITABLE, File
from .folder import CONTROL, Folder

T = TypeVar("T")

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockFile(File):
    """A forked child closes its copy of the descriptor, or it would hold the lock after its parent died."""

    _all: ClassVar["weakref.WeakSet[LockFile]"] = weakref.WeakSet()
    _forking: ClassVar[set[int]] = set()  # the threads that are in the middle of a fork
    _last_fork = object()

    def __init__(self, open_file: Callable[..., File], *arguments: object) -> None:
        """Take over the file that `open_file(*arguments)` opens.

        A child that is forked before the file is registered would keep its copy, so the file is then opened again. A
        mutex would not do: a signal handler could wait for a lock whose holder waits for the mutex.
        """
        for _ in range(1000):
            last_fork, file = LockFile._last_fork, open_file(*arguments)
            self.close()
            self.path, self.fd, file.fd = file.path, file.fd, -1
            self._bind(self.fd)
            self._all.add(self)
            if not self._forking and LockFile._last_fork is last_fork:
                return
            time.sleep(0.001)

    def _bind(self, fd: int) -> None:
        """Each append of one of several writers calls these two, so they are not methods, which would cost 2% more."""
        self.lock_at_once = functools.partial(fcntl.flock, fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        """The same as `lock(wait=False)`."""
        self.unlock = functools.partial(fcntl.flock, fd, fcntl.LOCK_UN)

    def lock(self, *, shared: bool = False, wait: bool = True) -> None:
        """Without `wait`, it raises `BlockingIOError` if another descriptor has a lock that is in the way."""
        fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))

    def lock_if_possible(self) -> None:
        """`lock`, for work that can do without it on a filesystem that has no `flock`."""
        try:
            self.lock()
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise

    def run(self, action: Callable[..., T], *arguments: object, wait: bool = True) -> T:
        """Call `action` under the lock. `store/locks.py` says why this is no context manager."""
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            return action(*arguments)
        finally:
            try:
                self.unlock()
            except BaseException:
                self.unlock()
                raise

    def is_locked(self, *, shared: bool = True) -> bool:
        """Whether another descriptor has a lock that rules out such a lock. If not, this one now has it."""
        try:
            self.lock(shared=shared, wait=False)
        except BlockingIOError:
            return True
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
        return False

    def is_at(self, root: Folder, name: str) -> bool:
        """Whether that name still leads to this file."""
        status = root.stat(name)
        return status is not None and os.path.samestat(status, os.fstat(self.fd))

    def release(self) -> None:
        """Unlock and close. Closing alone would leave the lock with a child that is being forked just now."""
        if self.fd >= 0:
            with contextlib.suppress(OSError):
                fcntl.flock(self.fd, fcntl.LOCK_UN)  # not `unlock`, which an interrupted `close` may have disabled
            self.close()

    def close(self, close: Any = os.close) -> None:
        self._bind(-1)  # first, since another file may get the descriptor's number
        super().close(close)

    @classmethod
    def _after_fork_in_parent(cls) -> None:
        cls._last_fork = object()
        cls._forking.discard(threading.get_ident())

    @classmethod
    def _after_fork_in_child(cls) -> None:
        cls._forking.clear()
        for file in list(cls._all):
            file.close()


os.register_at_fork(
    before=lambda: LockFile._forking.add(threading.get_ident()),
    after_in_parent=LockFile._after_fork_in_parent,
    after_in_child=LockFile._after_fork_in_child,
)


@contextlib.contextmanager
def needing_flock(root: Folder) -> Iterator[None]:
    """Explain the error of a filesystem that has no locks."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        message = (
            f"cannot write to a store on a filesystem without flock ({error.strerror}). Mount Lustre with the option "
            'flock or localflock, and NFS with a lock manager or the option nolock; mode="r" works as it is'
        )
        raise OSError(error.errno, message, root.path) from None


@contextlib.contextmanager
def needing_permission(root: Folder, what: str) -> Iterator[None]:
    """Explain why even a read-only handle has to write to the store's folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_WRITABLE:
            raise
        message = (
            f'{what} keeps a file in this folder, so it needs write permission there even with mode="r" '
            f"({error.strerror}). Grant that, or read without it"
        )
        raise PermissionError(error.errno, message, root.locate(CONTROL)) from None
