"""A folder to build a result in, beside the path that it is meant for."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator

from ..._util.seeds import random_int64
from . import files
from .files import File
from .flocks import LockFile

_MOST_SECONDS_EMPTY = 60


@contextlib.contextmanager
def scratch_beside(path: str) -> Iterator[str]:
    """An empty folder, which is removed afterwards. After a kill, the next call for the same path removes it."""
    files.make_folder(os.path.dirname(path))
    remove_abandoned(path)
    folder = f"{_prefix(path)}{random_int64()}"
    try:
        os.mkdir(folder)
        with LockFile(File, f"{folder}/lock", os.O_RDWR | os.O_CREAT) as lock:
            lock.lock_if_possible()
            os.mkdir(f"{folder}/new")
            yield f"{folder}/new"
    finally:
        _remove(folder)


def _remove(folder: str) -> None:
    """The lock file goes last, since it shows that what a kill leaves here is abandoned."""
    shutil.rmtree(f"{folder}/new", ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _prefix(path: str) -> str:
    parent, name = os.path.split(path)
    return f"{parent}/.{name[:100]}.partial-"


def remove_abandoned(path: str) -> None:
    """Remove the scratch folders for `path` whose makers were killed."""
    parent, prefix = os.path.split(_prefix(path))
    for old in os.listdir(parent):
        if old.startswith(prefix) and old[len(prefix) :].isdecimal():
            _remove_if_abandoned(f"{parent}/{old}")


def _remove_if_abandoned(folder: str) -> None:
    """Its maker may be running on a host whose locks do not show here. The rename makes that process fail cleanly."""
    with contextlib.suppress(OSError):
        with LockFile(File, f"{folder}/lock") as lock:
            lock.lock(shared=True, wait=False)
        doomed = f"{folder.rpartition('-')[0]}-{random_int64()}"
        os.rename(folder, doomed)
        _remove(doomed)
    with contextlib.suppress(OSError):  # a kill can also leave it empty, with no lock file
        if time.time() - os.path.getmtime(folder) > _MOST_SECONDS_EMPTY:
            os.rmdir(folder)
