"""What the filesystem under a store can be trusted with."""

import contextlib
import ctypes
import fcntl
import os
import struct
from typing import NamedTuple

from .machine import LINUX

LOW_SPACE = 1 << 30
"""With fewer bytes free than this, a disk may be full before a writer next looks."""

_EXT, _TMPFS, _XFS, _OVERLAY, _BTRFS = 0xEF53, 0x01021994, 0x58465342, 0x794C7630, 0x9123683E
_F2FS, _ZFS, _BCACHEFS, _SQUASHFS, _EROFS = 0xF2F52010, 0x2FC12FC1, 0xCA451A4E, 0x73717368, 0xE0F5E1E2
_FUSE = 0x65735546
_LOCAL = {_EXT, _TMPFS, _XFS, _OVERLAY, _BTRFS, _F2FS, _ZFS, _BCACHEFS, _SQUASHFS, _EROFS}

_libc = ctypes.CDLL(None, use_errno=True)


class Filesystem(NamedTuple):
    """The traits of a filesystem.

    Most of them matter because a write through a map cannot return an error. If it needs space on a full disk, the
    process gets SIGBUS.
    """

    local: bool = False
    """This kernel keeps the files itself. False for network filesystems, FUSE, and any that is not known."""
    overlay: bool = False
    """Opening a file to write may replace it by a copy, which maps made earlier do not show."""
    overwrites: bool = False
    """A write to allocated space never needs more space."""
    reflinks: bool = False
    """The same, except where a copy made by `cp` shares that space."""
    fuse: bool = False
    """Unlike on NFS, opening a file does not renew what the kernel remembers of its size and times."""

    @property
    def takes_mapped_writes(self) -> bool:
        return self.overwrites or self.reflinks


def filesystem_of(fd: int) -> Filesystem:
    status = (ctypes.c_long * 32)()
    if not LINUX or _libc.fstatfs(fd, status):
        return Filesystem()
    kind = status[0] & 0xFFFFFFFF
    # An overlay hides the type of its upper layer, but passes on its statistics, in which btrfs has no inodes.
    maybe_xfs = kind == _XFS or (kind == _OVERLAY and os.fstatvfs(fd).f_files > 0)
    return Filesystem(
        local=kind in _LOCAL,
        overlay=kind == _OVERLAY,
        overwrites=kind in (_EXT, _TMPFS),
        reflinks=maybe_xfs,
        fuse=kind == _FUSE,
    )


def renew_attributes(fd: int) -> None:
    """Make the kernel ask the filesystem for this file's size and times."""
    empty_path, force_sync, basic_stats = 0x1000, 0x2000, 0x7FF
    if hasattr(_libc, "statx"):
        _libc.statx(fd, b"", empty_path | force_sync, basic_stats, ctypes.create_string_buffer(256))


def disable_copy_on_write(fd: int) -> None:
    """Ask that writes to this file reuse its disk space. Only btrfs agrees, and only for a file that is still empty."""
    set_flags, no_copy_on_write = 0x40086602, 0x00800000
    if LINUX:
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, set_flags, struct.pack("l", no_copy_on_write))


def unshare_space(fd: int, offset: int, size: int) -> int:
    """Give a range of a file space of its own, if reflinked copies share it. Returns an errno, or 0."""
    unshare_range = 0x40
    failed = _libc.fallocate(fd, unshare_range, ctypes.c_int64(offset), ctypes.c_int64(size))
    return ctypes.get_errno() if failed else 0
