"""A store's folder, held open. Every file of an open store is read and written through it, and not by path.

A path can come to mean another store at any moment, because users delete and rename the folders of running jobs. A
descriptor cannot. The folder can still be emptied and filled anew, so each operation also checks that the control
folder in it is the one that was there at first.
"""

import contextlib
import copy
import errno
import os
import stat
from collections.abc import Iterator
from typing import Self

from ...errors import ClosedError, StoreNotFoundError
from ...schema.names import BOOKKEEPING
from .files import GONE, File
from .filesystem import LOW_SPACE, filesystem_of, renew_attributes

CONTROL = f"{BOOKKEEPING}/control"


def control(name: str) -> str:
    """The name of a control file. They lie in an array's folder, where zarr readers do not look."""
    return f"{CONTROL}/{name}"


def _stat(name: str, folder: int | None = None, *, follow: bool = True) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=follow)
    except OSError as error:
        if error.errno not in GONE:
            raise
        return None


class Folder:
    """Names are relative to this folder. What it creates gets the owner, group and mode of the control folder."""

    def __init__(self, path: str) -> None:
        self.path = self._top = path
        self._prefix = ""
        # Shared with the folders inside. An operation keeps the descriptor alive, so `close` cannot cut one short.
        self._held = [held := File(path, os.O_RDONLY | os.O_DIRECTORY)]
        if (status := _stat(CONTROL, held.fd)) is None:
            raise self.gone()
        self.identity = status.st_dev, status.st_ino
        self.filesystem = filesystem_of(held.fd)

    def inside(self, name: str) -> Self:
        """A store that is being built in a folder of this one."""
        inner = copy.copy(self)
        inner.path, inner._prefix = self.locate(name), f"{self._prefix}{name}/"
        return inner

    def shown_as(self, path: str) -> Self:
        """The same folder, under another name in messages."""
        shown = copy.copy(self)
        shown.path = path
        return shown

    def locate(self, name: str) -> str:
        """The full path, for messages."""
        return f"{self.path}/{name}"

    def close(self) -> None:
        self._held.clear()

    # Whether it is still the same store

    def gone(self) -> StoreNotFoundError:
        return StoreNotFoundError(f"the store at {self._top} was deleted or moved while it was open; open it again")

    def _descriptor(self) -> File:
        try:
            return self._held[0]
        except IndexError:
            raise ClosedError(f"the buffer at {self._top} is closed") from None

    def _require_same(self, status: os.stat_result | None) -> os.stat_result:
        if status is None or (status.st_dev, status.st_ino) != self.identity:
            raise self.gone()
        return status

    def _control_status(self) -> os.stat_result:
        held = self._descriptor()
        return self._require_same(_stat(CONTROL, held.fd))

    def require_in_place(self) -> None:
        """Raise unless the store's path still leads to this folder."""
        self._require_same(_stat(f"{self._top}/{CONTROL}"))

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[tuple[int, str]]:
        """The descriptor and the name to pass to a system call that changes the disk.

        The descriptor is that of the file's own folder, opened before the store is checked. So if the store is emptied
        after the check, the call fails in a deleted folder, and cannot reach one that another store has made since.
        """
        held, own_folder = self._descriptor(), None
        fd, relative = held.fd, self._prefix + name
        parent, base = os.path.split(relative)
        try:
            if parent:
                own_folder = File(self.locate(name), os.O_RDONLY | os.O_DIRECTORY, (fd, parent))
                fd, relative = own_folder.fd, base
        except OSError as error:
            if error.errno in GONE:
                relative = ""  # which makes the call fail as it would for a missing file
            elif error.errno not in (errno.EMFILE, errno.ENFILE):  # cleaning up must work with no descriptor to spare
                raise
        with own_folder or contextlib.nullcontext():
            self._control_status()
            try:
                yield fd, relative
            except OSError as error:
                if error.errno in GONE:
                    self._control_status()
                if error.filename is not None:
                    error.filename = self.locate(name)
                raise

    # Reading

    def find(self, name: str, flags: int = os.O_RDONLY) -> File | None:
        """Open a file or a folder. None if it is missing."""
        held, file = self._descriptor(), None
        try:
            file = File(self.locate(name), flags, (held.fd, self._prefix + name or "."))
        except OSError as error:
            if error.errno not in GONE:
                raise
        if file and self.filesystem.fuse:
            renew_attributes(file.fd)
        self._control_status()
        return file

    def open(self, name: str, flags: int = os.O_RDONLY) -> File:
        if (file := self.find(name, flags)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.locate(name))
        return file

    def read(self, name: str, limit: int = 1 << 62) -> bytes | None:
        """A file's first `limit` bytes, or None if it is missing."""
        if (file := self.find(name)) is None:
            return None
        with file, open(file.fd, "rb", closefd=False) as stream:
            return stream.read(min(file.size(), limit))

    def stat(self, name: str, *, follow: bool = True) -> os.stat_result | None:
        held = self._descriptor()
        status = _stat(self._prefix + name or ".", held.fd, follow=follow)
        self._control_status()
        return status

    def stamp(self, name: str) -> tuple[int, int] | None:
        """A value that changes when a file is touched or replaced. Opening it makes NFS ask the server."""
        if (file := self.find(name)) is None:
            return None
        try:
            with file:
                status = file.status()
        except OSError as error:
            if error.errno not in GONE:
                raise
            return None
        return status.st_ino, status.st_mtime_ns

    def is_folder(self, name: str, *, follow: bool = True) -> bool:
        return (status := self.stat(name, follow=follow)) is not None and stat.S_ISDIR(status.st_mode)

    def names(self, name: str) -> list[str]:
        """The entries of a folder; none if it is missing."""
        if (folder := self.find(name, os.O_RDONLY | os.O_DIRECTORY)) is None:
            return []
        with folder:
            return os.listdir(folder.fd)

    def limit(self, name: str) -> int:
        """The limit that `os.pathconf` has under this name."""
        held = self._descriptor()
        return os.fpathconf(held.fd, name)

    def is_low_on_space(self) -> bool:
        held = self._descriptor()
        status = os.fstatvfs(held.fd)
        return status.f_bavail * status.f_frsize < LOW_SPACE

    # Changing

    def create(self, name: str) -> File:
        """A new, empty file. It takes the place of one that an earlier attempt left."""
        try:
            return self._create(name)
        except FileExistsError:
            self.remove(name)
            return self._create(name)

    def open_or_create(self, name: str) -> File:
        if file := self.find(name, os.O_RDWR):
            return file
        with contextlib.suppress(FileExistsError):
            return self._create(name)
        return self.open(name, os.O_RDWR)

    def _create(self, name: str) -> File:
        model = self._control_status()
        with self._at(name) as at:
            file = File(self.locate(name), os.O_RDWR | os.O_CREAT | os.O_EXCL, at)
        _hand_over(file, model, model.st_mode & 0o666 | 0o600)
        return file

    @contextlib.contextmanager
    def creating(self, name: str, scratch: str | None = None) -> Iterator[File]:
        """A file to fill, which takes the place of `name` unless the block raises. The folder is not synced."""
        scratch = scratch or f"{name}.new"
        try:
            with self.create(scratch) as file:
                yield file
            self.rename(scratch, name)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(scratch)
            raise

    def make_folder(self, name: str) -> None:
        """Create a folder and those above it, so that they survive a power cut."""
        parent = os.path.dirname(name)
        if not self.is_folder(parent):
            self.make_folder(parent)
        if not self.is_folder(name):
            with contextlib.suppress(FileExistsError), self._at(name) as (fd, relative):
                os.mkdir(relative, dir_fd=fd)
            with self.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as folder:
                model = self._control_status()
                _hand_over(folder, model, model.st_mode & 0o2777 | 0o700)
        self.sync(parent)  # also if the folder existed, since the process that made it may have died before its sync

    def rename(self, name: str, new_name: str) -> None:
        with self._at(name) as (old_fd, old), self._at(new_name) as (fd, new):
            os.replace(old, new, src_dir_fd=old_fd, dst_dir_fd=fd)

    def link(self, name: str, source: "Folder") -> bool:
        """Share the file of that name in `source`. False if the filesystem will not."""
        with source._at(name) as (source_fd, old), self._at(name) as (fd, new):
            try:
                os.link(old, new, src_dir_fd=source_fd, dst_dir_fd=fd)
            except OSError:  # another filesystem, or one without links; any other cause stops a copy too
                return False
        return True

    def locks_nobody_out(self, file: os.stat_result) -> bool:
        """Whether all who may read this store may read that file, which would keep its owner and mode if linked."""
        if file.st_mode & stat.S_IROTH:
            return True
        model = self._control_status()
        same_group = file.st_gid == model.st_gid and bool(file.st_mode & stat.S_IRGRP)
        group_may = same_group or not model.st_mode & stat.S_IRGRP
        return not model.st_mode & stat.S_IROTH and group_may and (file.st_uid == model.st_uid or same_group)

    def touch(self, name: str) -> None:
        with self._at(name) as (fd, relative):
            os.utime(relative, dir_fd=fd)

    def sync(self, name: str = "") -> None:
        """Sync a file, or the entries of a folder."""
        with self.open(name) as file:
            file.sync()

    def remove(self, name: str) -> None:
        with self._at(name) as (fd, relative), contextlib.suppress(FileNotFoundError):
            os.unlink(relative, dir_fd=fd)

    def remove_if_empty(self, name: str) -> None:
        with contextlib.suppress(OSError), self._at(name) as (fd, relative):
            os.rmdir(relative, dir_fd=fd)

    def discard(self, name: str) -> None:
        """Remove a folder and all in it, as far as possible. NFS keeps a deleted file for as long as it is open."""
        with contextlib.suppress(OSError):
            for entry in [f"{name}/{one}" for one in self.names(name)]:
                if self.is_folder(entry, follow=False):
                    self.discard(entry)
                else:
                    with contextlib.suppress(OSError):
                        self.remove(entry)
            self.remove_if_empty(name)


def _hand_over(file: File, model: os.stat_result, mode: int) -> None:
    """Give a file `mode`, and the owner and group of `model`, as far as this user and this filesystem allow."""
    status = os.fstat(file.fd)
    if status.st_gid != model.st_gid:
        with contextlib.suppress(OSError):
            os.fchown(file.fd, -1, model.st_gid)
    if stat.S_IMODE(status.st_mode) != mode:
        with contextlib.suppress(OSError):
            os.fchmod(file.fd, mode)
    if status.st_uid != model.st_uid:
        with contextlib.suppress(OSError):
            os.fchown(file.fd, model.st_uid, -1)
