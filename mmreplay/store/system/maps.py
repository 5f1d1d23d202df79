"""Memory maps through libc. Python's `mmap` cannot place a map, and keeps a descriptor open for each."""

import ctypes
import errno
import mmap
import os
import weakref
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..._util.arrays import Array
from .files import File, sync_failed
from .machine import LINUX

PAGE = mmap.PAGESIZE

_PROT_NONE = 0
_MAP_FIXED = 0x10
_MS_SYNC = 4
_MADV_POPULATE_WRITE = 23
_SYS_PROCESS_MADVISE = 440
_IOV_MAX = 1024
_READ_AHEAD = 128 << 10  # one `madvise` reads at most the device's read-ahead size, which is seldom less

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = _libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Budget:
    """How many more files this process may map. The gap between two maps counts as one, and other code needs some."""

    def __init__(self) -> None:
        try:
            limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        except (OSError, ValueError):
            limit = 65530
        self.left = limit * 2 // 5
        self.placed = 0


budget = _Budget()


def _mmap(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    placed: int = _libc.mmap(address, size, protection, flags, fd, 0) if size < 1 << 62 else -1
    if placed == -1:
        code = ctypes.get_errno() or errno.ENOMEM
        raise OSError(code, f"cannot map {size} bytes: {os.strerror(code)}")
    return placed


class Region:
    """A run of address space, with files mapped into it. It is unmapped when the last array over it goes."""

    size = files = 0
    _of_chunks: ClassVar["weakref.WeakSet[Region]"] = weakref.WeakSet()

    def __init__(self, size: int, *, writable: bool = False, of_chunks: bool = True) -> None:
        self.address = _mmap(None, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
        self.size = size
        self._protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (self.address, not writable),
        }
        if of_chunks:
            self._of_chunks.add(self)

    def place(self, offset: int, size: int, fd: int, *, random: bool = True) -> None:
        """Map a file. `size` may go past its end, if nothing touches that part. `random` turns read-ahead off."""
        if random and budget.left <= 0:
            raise OSError(errno.ENOMEM, "too many maps")
        _mmap(self.address + offset, size, self._protection, mmap.MAP_SHARED | _MAP_FIXED, fd)
        self.files += 1
        budget.left -= 1
        budget.placed += 1
        if random:
            _libc.madvise(self.address + offset, size, mmap.MADV_RANDOM)

    def vacate(self, offset: int, size: int) -> None:
        """Unmap one file, but keep its addresses."""
        _mmap(self.address + offset, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1)
        self.files -= 1
        budget.left += 1

    @classmethod
    def vacate_all_chunks(cls) -> None:
        """For a forked child. The stack frames of its parent's threads are never freed there, nor their maps."""
        for region in list(cls._of_chunks):
            if region.files:
                budget.left, region.files = budget.left + region.files - 1, 1
                region.vacate(0, region.size)

    def __del__(self, libc: ctypes.CDLL = _libc, budget: _Budget = budget) -> None:  # globals may be gone at exit
        if self.size:
            libc.munmap(self.address, self.size)
            budget.left += self.files


def map_file(fd: int, size: int, *, writable: bool = False, is_chunk: bool = True, random: bool = False) -> memoryview:
    """Map a whole file. Such maps are few and hard to do without, so the budget refuses only `random` ones."""
    region = Region(size, writable=writable, of_chunks=is_chunk)
    region.place(0, size, fd, random=random)
    return np.asarray(region).data


def address_of(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def prefault(address: int, size: int, path: str) -> None:
    """Do the page faults of a write to this range now, where a full disk is an error. Before Linux 5.14, do nothing."""
    if LINUX and _libc.madvise(address, size, _MADV_POPULATE_WRITE) and ctypes.get_errno() == errno.EFAULT:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def sync_range(file: File, start: int, stop: int) -> None:
    """Sync these bytes of a file that is open to write, and leave its other dirty pages. Only `msync` can do that."""
    if not LINUX:
        return file.sync()
    try:
        view = map_file(file.fd, stop, writable=True)
    except OSError:
        return file.sync()
    start -= start % PAGE
    if _libc.msync(address_of(view) + start, stop - start, _MS_SYNC):
        raise sync_failed(ctypes.get_errno(), file.path)


def prefetch_pages(starts: Array, stops: Array) -> None:
    """Ask for these runs of addresses all at once, so that the disk serves them in parallel."""
    if not starts.size:
        return
    starts, stops = np.sort(starts, None) & -PAGE, (np.sort(stops, None) + PAGE - 1) & -PAGE
    # Join the runs that overlap, and then cut them into pieces of at most `_READ_AHEAD`.
    apart = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    pieces = -((starts - stops) // _READ_AHEAD)
    within = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
    starts = np.repeat(starts, pieces) + within * _READ_AHEAD
    vectors = np.stack([starts, np.minimum(np.repeat(stops, pieces) - starts, _READ_AHEAD)], axis=1)
    if not (LINUX and _advise_many(vectors)):
        for address, size in vectors.tolist():
            _libc.madvise(address, size, mmap.MADV_WILLNEED)


def _advise_many(vectors: Array) -> bool:
    """Returns False if the kernel refuses `process_madvise`, which needs a privilege before Linux 6.13."""
    try:
        pidfd = os.pidfd_open(os.getpid())
    except (OSError, AttributeError):
        return False
    try:
        for at in range(0, len(vectors), _IOV_MAX):
            some = vectors[at : at + _IOV_MAX]
            call = (_SYS_PROCESS_MADVISE, pidfd, some.ctypes.data, len(some), mmap.MADV_WILLNEED, 0)
            if _libc.syscall(*map(ctypes.c_long, call)) < 0:
                return False
        return True
    finally:
        os.close(pidfd)
