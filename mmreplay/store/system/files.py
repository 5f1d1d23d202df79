"""Open files: complete reads and writes, syncs, and errors that name the file."""

import contextlib
import errno
import os
import stat
import time
from typing import Any, Self

from ...errors import SyncError
from .filesystem import filesystem_of, unshare_space

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)  # NFS gives the last for a file that another host has deleted
NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)
UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)

_BLOCK = 1 << 20


class File:
    """A descriptor that closes when it is dropped."""

    fd = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY, at: tuple[int, str] | None = None) -> None:
        """`at` is an open folder and a name in it. If it is given, `path` serves only for messages."""
        self.path = path
        folder, name = at or (None, path)
        try:
            self.fd = os.open(name, flags, 0o666, dir_fd=folder)
        except OSError as error:
            error.filename = path
            raise

    def status(self) -> os.stat_result:
        """If another host has deleted the file, this raises ESTALE as NFS does, where FUSE would say ENOENT."""
        try:
            return os.fstat(self.fd)
        except FileNotFoundError:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), self.path) from None

    def size(self) -> int:
        return self.status().st_size

    def read_into(self, buffer: Any, offset: int) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            try:
                count = os.preadv(self.fd, [rest], offset)
            except OSError as error:
                error.filename = self.path
                raise
            if not count:
                raise OSError(errno.EIO, f"the file ends at byte {offset}", self.path)
            rest, offset = rest[count:], offset + count

    def resize(self, size: int) -> None:
        try:
            os.ftruncate(self.fd, size)
        except OSError as error:
            error.filename = self.path
            raise

    def write(self, data: bytes | memoryview, offset: int) -> None:
        try:
            while (count := os.pwrite(self.fd, data, offset)) < len(data):
                data, offset = memoryview(data)[count:], offset + count
        except OSError as error:
            error.filename = self.path
            raise

    def allocate(self, offset: int, size: int) -> None:
        """Take disk space now, where the system can, so that a full disk is an error here."""
        if filesystem_of(self.fd).reflinks and (code := unshare_space(self.fd, offset, size)) in NO_ROOM:
            raise OSError(code, os.strerror(code), self.path)
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self.fd, offset, size)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    error.filename = self.path
                    raise

    def copy_to(self, other: "File", size: int, *, sparse: bool = False) -> None:
        """Copy by plain writes, which share no space. `sparse` leaves out blocks of zeros, and sets the size."""
        block = bytearray(min(size, _BLOCK))
        for offset in range(0, size, _BLOCK):
            part = memoryview(block)[: size - offset]
            self.read_into(part, offset)
            if not sparse or block.count(0, 0, len(part)) < len(part):
                other.write(part, offset)
        if sparse:
            other.resize(size)

    def advance_mtime(self) -> None:
        """Move the modification time to another second. `rsync` relies on it, but mapped writes may not change it."""
        now, second = time.time_ns(), 10**9
        with contextlib.suppress(OSError):
            before = os.fstat(self.fd).st_mtime_ns // second
            if before < now // second:
                os.utime(self.fd)  # this goes by the kernel's coarse clock, which may still be in the second before
            if os.fstat(self.fd).st_mtime_ns // second == before:  # only the file's owner may set a time of its choice
                os.utime(self.fd, ns=(now, (now // second + 1) * second))

    def sync(self) -> None:
        try:
            os.fsync(self.fd)
        except OSError as error:
            # A filesystem that cannot sync a folder has no other way to do it, so that is no failure of the disk.
            if error.errno not in UNSUPPORTED or not stat.S_ISDIR(os.fstat(self.fd).st_mode):
                raise sync_failed(error.errno or errno.EIO, self.path) from error

    def close(self, close: Any = os.close) -> None:  # globals may be gone at exit
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close(fd)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def sync_failed(code: int, path: str) -> SyncError:
    return SyncError(code, f"the disk failed to sync ({os.strerror(code)})", path)


def sync(path: str) -> None:
    """Sync a file, or the entries of a folder."""
    with File(path) as file:
        file.sync()


def make_folder(path: str) -> None:
    """Create a folder and those above it, so that they survive a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_folder(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync(parent)
