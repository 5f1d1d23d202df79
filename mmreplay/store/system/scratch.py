"""A folder to build a result in, beside the path that it is meant for."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator

from ..page import random_word
from . import files
from .files import File
from .flocks import NO_FLOCK, LockFile


@contextlib.contextmanager
def scratch_beside(path: str) -> Iterator[str]:
    """An empty folder. It is removed afterwards; or, after a kill, by the next call for the same path."""
    parent, name = os.path.split(path)
    files.make_folder(parent)
    prefix = f".{name[:100]}.partial-"
    for old in os.listdir(parent):
        if old.startswith(prefix) and old[len(prefix) :].isdecimal():
            _remove_if_abandoned(f"{parent}/{old}")
    folder = f"{parent}/{prefix}{random_word()}"
    try:
        os.mkdir(folder)
        with LockFile(File, f"{folder}/lock", os.O_RDWR | os.O_CREAT) as lock:
            try:
                fcntl.flock(lock.fd, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in NO_FLOCK:
                    raise
            os.mkdir(f"{folder}/new")
            yield f"{folder}/new"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: str) -> None:
    """It is renamed first. If its maker is alive after all, on a host whose locks do not show here, that one fails."""
    with contextlib.suppress(OSError):
        with LockFile(File, f"{folder}/lock") as lock:
            fcntl.flock(lock.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.rename(folder, doomed := f"{folder.rpartition('-')[0]}-{random_word()}")
        shutil.rmtree(doomed)
