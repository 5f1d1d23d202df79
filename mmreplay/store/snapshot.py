"""Copies of a store, and putting one in the place of another.

To replace a store, the new one is staged whole inside it, and renamed to `incoming`. From that moment it is the store:
readers read it there, and whoever next holds the commit lock finishes moving it in. The lock files stay where they
are, and nothing needs an exchange of two folders, which few systems have.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..errors import DamageError
from ..schema import BOOKKEEPING
from . import files, zarr_json
from . import meta as metafile
from .check import extents
from .files import File
from .layout import CHECK, Column, Layout, runs
from .live import STOP, Live, random_word
from .locks import LockFile
from .meta import Meta, control
from .raw import open_chunk, read_range
from .shard import ShardSink

INCOMING = "incoming"
STAGING = "staging"


def current(root: str) -> str:
    """The folder that holds the store at `root` just now."""
    return incoming if os.path.isdir(incoming := control(root, INCOMING)) else root


@contextlib.contextmanager
def scratch_beside(path: str) -> Iterator[str]:
    """An empty folder to build `path` in. It is removed afterwards; or, after a kill, by the next call."""
    parent, name = os.path.split(path)
    files.make_folder(parent)
    prefix = f".{name[:100]}.partial-"
    for old in os.listdir(parent):
        if old.startswith(prefix) and old[len(prefix) :].isdecimal():
            with contextlib.suppress(OSError), LockFile(f"{parent}/{old}/lock", os.O_RDONLY) as lock:
                fcntl.flock(lock.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                shutil.rmtree(f"{parent}/{old}")
    folder = f"{parent}/{prefix}{random_word()}"
    try:
        os.mkdir(folder)
        with LockFile(f"{folder}/lock") as lock:
            fcntl.flock(lock.fd, fcntl.LOCK_EX)
            os.mkdir(f"{folder}/new")
            yield f"{folder}/new"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def stage(source: str, meta: Meta, committed: int, target: str, earlier: str | None = None) -> None:
    """Make `target` a synced store of the steps that `meta` names. Chunks that will never change again are shared.

    They are linked from `source`, or, on another filesystem, from the store at `earlier` if it has the same.
    """
    files.make_folder(control(target))
    zarr_json.publish(target, meta)
    if meta.fixed:
        layout, spare = Layout(source, meta), _comparable(earlier, meta)
        for _, first, after in runs(meta.start // layout.split * layout.split, meta.stop, layout.split):
            sealed, same = after - first == layout.split and after <= committed, None
            for column, number, rows in extents(layout, after):
                with open_chunk(column, number) as file:
                    into = replace(column, root=target)
                    if sealed and not column.mutable:
                        if _link(file.path, into.file(number)):
                            continue
                        same = _same_chunk(layout, spare, first) if same is None else same
                        old = replace(column, root=earlier or "").file(number)
                        if same and _size(old) == file.size() and _link(old, into.file(number)):
                            continue
                    _copy(file, into, number, rows)
        for column in Layout(target, meta).columns:
            files.sync(column.folder)
    Live(target, writable=True).words[STOP] = meta.stop
    metafile.save(target, meta)


def _comparable(root: str | None, meta: Meta) -> tuple[Layout, int] | None:
    """The layout and the stop of the store at `root`, if its chunks have the same form."""
    with contextlib.suppress(DamageError):
        old = metafile.load(root) if root else Meta()
        if root and old.fixed and old.split == meta.split and list(old.fields.items()) == list(meta.fields.items()):
            return Layout(root, old), old.stop
    return None


def _same_chunk(layout: Layout, spare: tuple[Layout, int] | None, first: int) -> bool:
    """Equal checksums mean equal steps, whatever has become of either store."""
    if spare is None or spare[1] < first + layout.split:
        return False
    try:
        ours, theirs = (read_range(one.stepped[CHECK], first, first + layout.split) for one in (layout, spare[0]))
    except DamageError:
        return False
    return np.array_equal(ours, theirs)


def _size(path: str) -> int | None:
    return os.path.getsize(path) if os.path.exists(path) else None


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:  # another filesystem, or one without links; any other cause stops the copy too
        return False
    return True


def _copy(file: File, into: Column, number: int, rows: int) -> None:
    with File(into.file(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as copy:
        if into.sharded:
            file.copy_to(copy, sum(np.frombuffer(os.pread(file.fd, 16, (rows - 1) * 16), np.uint64).tolist()))
            ShardSink(into, number).trim(rows)
        else:
            file.copy_to(copy, rows * into.row_bytes)
            os.ftruncate(copy.fd, into.split * into.row_bytes)
            copy.sync()


@contextlib.contextmanager
def replacing(root: str) -> Iterator[str]:
    """Under the commit lock: the folder to stage in. It becomes the store if the block ends well."""
    staging = control(root, STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        os.rename(staging, control(root, INCOMING))
        files.sync(control(root))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def install(root: str) -> None:
    """Move `incoming` in. It stays whole until the last step, so this can be cut off anywhere and run again."""
    incoming = control(root, INCOMING)
    meta = metafile.load(incoming)
    names = set(meta.fields)
    with contextlib.suppress(DamageError):
        names.update(metafile.load(root).fields)
    books = [f"{BOOKKEEPING}/{name}" for name in os.listdir(f"{root}/{BOOKKEEPING}") if name != "control"]
    for name in {name.split("/")[0] for name in names}.union(books):
        if os.path.isdir(f"{root}/{name}"):
            shutil.rmtree(f"{root}/{name}")
    for column in Layout(incoming, meta).columns if meta.fixed else ():
        into = replace(column, root=root)
        files.make_folder(into.folder)
        for number, path in column.listing():
            if not _link(path, into.file(number)):
                with File(path) as file, File(into.file(number), os.O_WRONLY | os.O_CREAT) as copy:
                    file.copy_to(copy, file.size())
                    copy.sync()
        files.sync(into.folder)
    zarr_json.publish(root, meta)
    metafile.save(root, meta)
    shutil.rmtree(control(root, STAGING), ignore_errors=True)
    os.rename(incoming, control(root, STAGING))
    files.sync(control(root))
