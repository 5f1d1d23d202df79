"""The commit, which makes the steps up to the cursor survive a power cut."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..errors import SyncError
from . import files, zarr_json
from . import meta as metafile
from .check import extents
from .layout import LINKS, NEXT, PREV, Layout, runs
from .live import COMMITTED, COMMITTED_AT, EPOCH, FAILED, NOTICE, STOP, SWEPT, Live, random_word
from .meta import Meta, control
from .raw import open_chunk, read_range


def commit(root: str, live: Live, *, mutable: bool = False, change: Callable[[Meta], Meta] | None = None) -> Meta:
    """Call it under the commit lock. `mutable` also syncs changes to older steps, and `change` edits the metadata."""
    live.require_in_place()
    raise_if_failed(root, live)
    words, old = live.words, metafile.load(root)
    stop = words[STOP]
    new = replace(old, start=old.start_at(stop), stop=stop, max_priority=live.max_priority[0])
    new = replace(new, snapshot=old.snapshot and stop == old.stop)  # steps of its own are not to be overwritten
    new = change(new) if change else new
    try:
        if old.fixed:
            _sync_steps(Layout(root, old), new.start, old.stop, stop, mutable)
        try:
            _record(root, old, new)
        except OSError as error:
            if error.errno not in files.NO_ROOM or isinstance(error, SyncError):
                raise
            files.remove(control(root, "reserve"))
            _record(root, old, new)
    except SyncError as error:  # a second sync would succeed, and prove nothing
        words[FAILED], words[NOTICE] = error.errno or errno.EIO, random_word()
        raise
    finally:
        if new.start > old.start_at(stop) or (new != old and not old.fixed):  # the cursor does not tell readers this
            words[EPOCH] = random_word()
    words[COMMITTED], words[COMMITTED_AT] = stop, time.monotonic_ns()
    if new.fixed:
        _delete_expired(Layout(root, new), new.start, live)
    _keep_room(root, new)
    return new


def raise_if_failed(root: str, live: Live) -> None:
    if code := live.words[FAILED]:
        message = f"the disk failed to sync ({os.strerror(code)}); close all writers and open the store again"
        raise SyncError(code, message, root)


def _sync_steps(layout: Layout, start: int, committed: int, stop: int, mutable: bool) -> None:
    split, first_live = layout.split, start // layout.split * layout.split
    dirty, grown = set(), set()
    for _, first, after in runs(max(committed, first_live), stop, split):
        for column, number, _ in extents(layout, after):
            dirty.add((column, number))
            grown.add(column.folder)
        before = read_range(layout.stepped[LINKS], first, after)[:, PREV]
        linked = np.unique(before[(before >= start) & (before < first)] // split)
        dirty.update((layout.stepped[NEXT], number) for number in linked.tolist())
    if mutable:
        changeable = [column for column in layout.columns if column.mutable]
        older = [(column, number) for column in changeable for number, _, _ in runs(start, stop, split)]
        dirty.update((column, number) for column, number in older if os.path.exists(column.file(number)))
    for column, number in dirty:
        with open_chunk(column, number) as file:
            file.sync()
    for folder in grown:
        files.sync(folder)


def _record(root: str, old: Meta, new: Meta) -> None:
    if new != old:
        metafile.save(root, new)
    else:
        files.sync(control(root))  # whoever saved it may have died before this
    zarr_json.publish(root, new)


def _delete_expired(layout: Layout, start: int, live: Live) -> None:
    if (first := start // layout.split) > live.words[SWEPT]:
        for column in layout.columns:
            for number, path in column.listing():
                if number < first * column.width:
                    files.remove(path)
        live.words[SWEPT] = first


def _keep_room(root: str, meta: Meta) -> None:
    """Set aside the space that a commit needs on a full disk."""
    size = (32 << 10) + 2048 * len(meta.fields) + 2 * len(json.dumps(meta.attrs))
    with contextlib.suppress(OSError), files.File(control(root, "reserve"), os.O_WRONLY | os.O_CREAT) as file:
        if file.size() < size:
            file.write(os.urandom(size), 0)  # random, so that no filesystem compresses it away
