"""Temporary folders that last for as long as any process uses them, and that a later process removes after a kill.

Each has an *owner file*, which says where and on which machine the folder was made. Every process that uses the folder
holds a shared lock on that file, so whoever gets the exclusive lock knows that nobody is left.
"""

import contextlib
import json
import multiprocessing.util
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from ..buffer import ReplayBuffer
from ..store.system.files import File
from ..store.system.filesystem import filesystem_of
from ..store.system.flocks import LockFile
from ..store.system.machine import host

_PREFIX = "mmreplay-"
_OWNER_FILE = "mmreplay-owner"
_AFTER_WORKERS = -50  # multiprocessing runs a finalizer of negative priority after it has joined its processes


def _is_in_memory(folder: str) -> bool:
    """Whether the folder's file system is held in RAM. False if that cannot be found out."""
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    except OSError:
        return False
    file_systems = {Path(mount[1].replace("\\040", " ")): mount[2] for mount in mounts}  # \040 is an escaped space
    resolved = Path(folder).resolve()
    for ancestor in (resolved, *resolved.parents):
        if ancestor in file_systems:
            return file_systems[ancestor] in ("tmpfs", "ramfs")
    return False


def _owner_of(folder: Path) -> dict[str, str] | None:
    """What the owner file says. None if there is none, or if somebody has moved or copied the folder to keep it."""
    if not folder.name.removeprefix(".").startswith(_PREFIX):
        return None
    try:
        owner = json.loads((folder / _OWNER_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return owner if isinstance(owner, dict) and owner.get("folder") == str(folder) else None


def _remove(folder: Path) -> None:
    """Remove a folder, its owner file last, so that a later sweep finishes the work if a kill interrupts it."""
    with contextlib.suppress(OSError):
        for name in set(os.listdir(folder)) - {_OWNER_FILE}:
            shutil.rmtree(folder / name)
        os.unlink(folder / _OWNER_FILE)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):
        owner = _owner_of(folder)
        if owner is None or folder.is_symlink() or folder.stat().st_uid != os.geteuid():
            return
        with LockFile(File, str(folder / _OWNER_FILE), os.O_RDWR) as lock:
            # The locks of another host may not show here, so only a folder that this machine made can be judged.
            # A reboot changes `host()`, so the hostname counts too if no other host can see the disk.
            is_on_own_disk = owner.get("hostname") == socket.gethostname() and filesystem_of(lock.fd).local
            if owner.get("kernel") == host() or is_on_own_disk:
                lock.lock(wait=False)
                _remove(folder)


def sweep(parent: Path) -> None:
    """Remove this user's temporary folders in `parent` that no running process uses."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith((_PREFIX, f".{_PREFIX}")):
                _remove_if_unused(parent / name)


class _Hold:
    """This process's use of a folder. A forked child inherits the lock, so it is a user from the moment of the fork."""

    def __init__(self, folder: Path, *, new: bool) -> None:
        self.folder = folder
        self.maker = os.getpid() if new else None
        self.buffers = weakref.WeakSet[ReplayBuffer]()
        with LockFile(File, str(folder / _OWNER_FILE), os.O_RDWR | (os.O_CREAT if new else 0)) as lock:
            lock.lock(shared=True)
            if new:  # a sweep leaves the folder alone until this is written
                owner = {"folder": str(folder), "kernel": host(), "hostname": socket.gethostname()}
                lock.write(json.dumps(owner).encode(), 0)
            else:
                os.stat(lock.path)  # raises if a sweep had the lock first
            self._fd = os.dup(lock.fd)  # a forked child would close the `LockFile`'s own descriptor

    def release(self) -> None:
        os.close(self._fd)


_holds: dict[Path, _Hold] = {}
_disposable: dict[Path, Callable[[], ReplayBuffer | None]] = {}
"""Stores that may be removed as soon as their buffer is dropped, each with a weak reference to that buffer."""
os.register_at_fork(before=_disposable.clear)  # the child may use any of them


def _hold_until_exit(folder: Path, *, new: bool) -> _Hold:
    hold = _holds[folder] = _Hold(folder, new=new)
    # Unlike `atexit`, this also runs when a forked worker ends, waits for workers, and is not inherited by a child.
    multiprocessing.util.Finalize(None, _leave, (hold,), exitpriority=_AFTER_WORKERS)
    return hold


def _leave(hold: _Hold) -> None:
    """Close this process's buffers in a folder, and remove the folder unless another process uses it."""
    for buffer in list(hold.buffers):
        with contextlib.suppress(OSError):
            buffer.close()
    _holds.pop(hold.folder, None)
    hold.release()
    _remove_if_unused(hold.folder)


def _own_folder() -> Path:
    """This process's folder on a disk. The usual place for temporary files is often in RAM, which a store may outgrow.

    It has all of the process's temporary stores, so that they need only one descriptor between them.
    """
    parents = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~"), "."]
    for parent in parents:
        with contextlib.suppress(OSError):
            if _is_in_memory(parent):
                continue
            resolved = Path(parent).resolve()
            sweep(resolved)
            for hold in list(_holds.values()):
                if hold.maker == os.getpid() and hold.folder.parent == resolved and _owner_of(hold.folder):
                    return hold.folder
            return _hold_until_exit(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=resolved)), new=True).folder
    raise OSError(f"none of {parents} is a writable folder on a disk: pass path=, or set TMPDIR")


def new_path() -> Path:
    """An empty folder for a temporary store. What dead processes and dropped copies have left is removed first."""
    for path, buffer in list(_disposable.items()):
        if buffer() is None:
            _disposable.pop(path, None)
            shutil.rmtree(path, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix="store-", dir=_own_folder()))


def is_temporary(path: Path) -> bool:
    """Whether the store at `path` is in a temporary folder."""
    return _owner_of(path.parent) is not None


def made_here(path: Path) -> bool:
    """Whether this process made the temporary store at `path`."""
    hold = _holds.get(path.parent)
    return hold is not None and hold.maker == os.getpid()


def keep_until_exit(path: Path) -> None:
    """If `path` is a temporary store that still exists, keep it until this process ends."""
    _disposable.pop(path, None)
    if path.parent not in _holds and is_temporary(path):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            _hold_until_exit(path.parent, new=False)


def track(buffer: ReplayBuffer, *, disposable: bool = False) -> ReplayBuffer:
    """If the buffer's store is temporary, close it before the folder is removed. Returns the buffer."""
    if hold := _holds.get(buffer.path.parent):
        hold.buffers.add(buffer)
        if disposable:
            _disposable[buffer.path] = weakref.ref(buffer)
    return buffer


@contextlib.contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A path for a store that lasts for the `with` block. If it can, it lies beside `path`, so files can be linked."""
    parent = path.parent if os.access(path.parent, os.W_OK) else _own_folder()
    sweep(parent)
    hold = _Hold(Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent)), new=True)
    try:
        yield hold.folder / "new"
    finally:
        hold.release()
        _remove(hold.folder)
