"""Files that are opened for the sake of `flock`."""

import contextlib
import errno
import fcntl
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import ClassVar

from .files import File
from .folder import Folder

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockFile(File):
    """A forked child closes its copy of the descriptor, or it would hold the lock after its parent died."""

    _all: ClassVar["weakref.WeakSet[LockFile]"] = weakref.WeakSet()
    _opening = threading.RLock()

    def __init__(self, open_file: Callable[..., File], *arguments: object) -> None:
        """Take over the file that `open_file(*arguments)` opens. No thread can fork in between."""
        with self._opening:
            file = open_file(*arguments)
            self.path, self.fd, file.fd = file.path, file.fd, -1
            self._all.add(self)

    def is_locked(self, probe: int = fcntl.LOCK_SH) -> bool:
        """Whether another descriptor has a lock that rules out `probe`. If not, this one now has that lock."""
        try:
            fcntl.flock(self.fd, probe | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            if error.errno not in NO_FLOCK:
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
                fcntl.flock(self.fd, fcntl.LOCK_UN)
            self.close()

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


@contextlib.contextmanager
def needing_flock(root: Folder) -> Iterator[None]:
    """Explain the error of a filesystem that has no locks."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        message = (
            f"cannot write to a store on a filesystem without flock ({error.strerror}). Mount Lustre with the option "
            'flock or localflock, and NFS with a lock manager or the option nolock; mode="r" works as it is'
        )
        raise OSError(error.errno, message, root.path) from None
