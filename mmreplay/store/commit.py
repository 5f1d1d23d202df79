"""The commit, which makes the steps up to the cursor survive a power cut."""

import errno
import os
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..errors import SyncError
from ..schema.field import Array
from . import meta as metafile
from . import reserve, zarr_json
from .checksums import extents
from .encodings.raw import open_chunk, read_range
from .layout import LINKS, NEXT, PREV, PRIORITY, Column, Layout, runs
from .meta import Meta
from .page import COMMITTED, COMMITTED_AT, EPOCH, FAILED, LIVE, NOTICE, OPENS, STOP, SWEPT, TRACKED, Live, random_word
from .presence import writers
from .system.folder import CONTROL, Folder
from .system.maps import sync_range


def commit(
    root: Folder,
    live: Live,
    *,
    mutable: bool = False,
    change: Callable[[Meta], Meta] | None = None,
    require_safe: Callable[[], None] = lambda: None,
) -> Meta:
    """Call it under the commit lock. `mutable` also syncs changes to older steps, and `change` edits the metadata.

    `require_safe` is called again after the syncs, during which another host may have taken the store over.
    """
    require_safe()
    raise_if_failed(root, live)
    reserve.using_reserve(root, live.make_writable)
    words, old = live.words, metafile.load(root)
    stop = words[STOP]
    new = replace(old, start=old.start_at(stop), stop=stop, max_priority=live.max_priority[0])
    new = replace(new, snapshot=old.snapshot and stop == old.stop)  # steps of its own are not to be overwritten
    new = change(new) if change else new
    changed = metafile.differ(new, old)
    try:
        if old.fixed:
            _sync_steps(Layout(root, old), live, new.start, old.stop, stop, mutable)
        require_safe()
        reserve.using_reserve(root, lambda: _record(root, new, changed))
    except SyncError as error:  # a second sync would succeed, and prove nothing
        words[FAILED], words[NOTICE] = error.errno or errno.EIO, random_word()
        raise
    finally:
        if new.start > old.start_at(stop) or (changed and not old.fixed):  # the cursor does not tell readers this
            words[EPOCH] = random_word()
    reserve.using_reserve(root, live.make_writable)  # again, since the syncs may have taken long
    words[COMMITTED], words[COMMITTED_AT] = stop, time.monotonic_ns()
    if changed:
        with root.open(LIVE) as file:
            file.advance_mtime()
    if new.fixed:
        _delete_expired(Layout(root, new), new.start, live)
    reserve.refill(root, new)
    return new


def raise_if_failed(root: Folder, live: Live) -> None:
    if code := live.words[FAILED]:
        message = f"the disk failed to sync ({os.strerror(code)}); close all writers and open the store again"
        raise SyncError(code, message, root.path)


def _sync_steps(layout: Layout, live: Live, start: int, committed: int, stop: int, mutable: bool) -> None:
    split, changes = layout.split, live.changes()
    dirty, grown = set(), set()
    for chunk, first, after in runs(max(committed, start // split * split), stop, split):
        for column, number, _ in extents(layout, after):
            grown.add(column.name)
            if column.mutable and column.name in layout.fields and live.is_changed(changes, chunk) and not mutable:
                # Updated rows are promised only by a flush, and writing them at each commit would wear the disk.
                with open_chunk(column, number, os.O_RDWR) as file:
                    file.advance_mtime()
                    sync_range(file, first % split * column.row_bytes, (after - chunk * split) * column.row_bytes)
            else:
                dirty.add((column, number))
        before = read_range(layout.stepped[LINKS], first, after)[:, PREV]
        linked = np.unique(before[(before >= start) & (before < first)] // split)
        dirty.update((layout.stepped[NEXT], number) for number in linked.tolist())
    # A writer of release 0.1 does not mark the chunks that it updates, and its presence file is empty.
    tracked = live.words[TRACKED] == live.words[OPENS]
    tracked_next = mutable and (tracked or all(peer.same_folder for peer in writers(layout.root)))
    if mutable:
        dirty |= _updated(layout, live, changes if tracked else None, start, stop)
    for column, number in dirty:
        with open_chunk(column, number) as file:
            file.advance_mtime()
            file.sync()
    for name in grown:
        layout.root.sync(name)
    if mutable:
        live.mark_synced(changes)
    if tracked_next:
        live.words[TRACKED] = live.words[OPENS]


def _updated(layout: Layout, live: Live, changes: Array | None, start: int, stop: int) -> set[tuple[Column, int]]:
    """The live chunks that may have unsynced updates. With no `changes` to go by, all that can be updated."""
    columns = [layout.stepped[name] for name in (*layout.fields, PRIORITY) if layout.stepped[name].mutable]
    chunks = [k for k, _, _ in runs(start, stop, layout.split) if changes is None or live.is_changed(changes, k)]
    return {(column, k) for column in columns for k in chunks if layout.root.stat(column.file(k))}


def _record(root: Folder, meta: Meta, changed: bool) -> None:
    if changed:
        metafile.save(root, meta)
    else:
        root.sync(CONTROL)  # whoever saved it may have died before this
    zarr_json.publish(root, meta)


def _delete_expired(layout: Layout, start: int, live: Live) -> None:
    if (first := start // layout.split) > live.words[SWEPT]:
        for column in layout.columns:
            for number, name in column.listing():
                if number < first * column.width:
                    layout.root.remove(name)
        live.words[SWEPT] = first
