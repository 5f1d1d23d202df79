"""Whole reads, whole writes and syncs."""

import contextlib
import errno
import os
from typing import Any, Self

from ..errors import SyncError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class File:
    """A descriptor that closes when it is dropped."""

    fd = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags, 0o666)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read_into(self, buffer: Any, offset: int) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            if not (count := os.preadv(self.fd, [rest], offset)):
                raise OSError(errno.EIO, f"the file ends at byte {offset}", self.path)
            rest, offset = rest[count:], offset + count

    def write(self, data: bytes | memoryview, offset: int) -> None:
        try:
            while (count := os.pwrite(self.fd, data, offset)) < len(data):
                data, offset = memoryview(data)[count:], offset + count
        except OSError as error:
            error.filename = self.path
            raise

    def allocate(self, offset: int, size: int) -> None:
        """Take disk space now, where the system can, so that a full disk is an error here."""
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self.fd, offset, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    error.filename = self.path
                    raise

    def copy_to(self, other: "File", size: int) -> None:
        """By plain writes: a reflink would let a later write through a map meet a full disk."""
        block = memoryview(bytearray(min(size, 1 << 20)))
        for offset in range(0, size, 1 << 20):
            self.read_into(part := block[: size - offset], offset)
            other.write(part, offset)

    def sync(self) -> None:
        try:
            os.fsync(self.fd)
        except OSError as error:
            raise SyncError(error.errno, f"the disk failed to sync ({error.strerror})", self.path) from error

    def close(self, close: Any = os.close) -> None:  # globals may be gone at exit
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close(fd)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def sync(path: str) -> None:
    """Sync a file, or the entries of a folder."""
    with File(path) as file:
        file.sync()


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def replace(path: str, data: bytes, scratch: str) -> None:
    """Put `data` at `path` whole or not at all, by way of the path `scratch`. The folder is not synced."""
    try:
        with File(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
            file.write(data, 0)
            file.sync()
        os.replace(scratch, path)
    except BaseException:
        remove(scratch)
        raise


def make_folder(path: str) -> None:
    """Create a folder and those above it, so that they survive a power cut."""
    if not os.path.isdir(path):
        make_folder(parent := os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync(parent)
