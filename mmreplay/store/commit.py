"""The commit, which makes the steps up to the cursor survive a power cut."""

import errno
import os
import time
from collections.abc import Callable
from dataclasses import replace

from .._util.arrays import Array
from ..errors import SyncError
from ..kernel.append import PREV
from . import meta as metafile
from . import reserve, zarr_json
from .encodings.column import Column, runs
from .layout import LINKS, NEXT, PRIORITY, Layout
from .log import history
from .log.labels import label_file
from .meta import Meta
from .page import PAGE_FILE, SharedPage
from .presence import writers
from .system.folder import CONTROL, Folder
from .system.maps import sync_range


def commit(
    root: Folder,
    page: SharedPage,
    *,
    mutable: bool = False,
    change: Callable[[Meta], Meta] | None = None,
    require_safe: Callable[[], None] = lambda: None,
    written_at: float | None = None,
) -> Meta:
    """Sync the steps up to the cursor, record them in the metadata file, and delete the chunks that have expired.

    Call it under the commit lock. With `mutable`, it also syncs updates of older steps. `change` edits the metadata.
    `require_safe` is called before the syncs, and again after them, since another host may take the store over
    meanwhile. `written_at` is the time of the newest steps, for the history, if that is not now.
    """
    require_safe()
    raise_if_failed(root, page)
    reserve.using_reserve(root, page.make_writable)
    old = metafile.load(root)
    # In this order, all the steps lie before `stop` that a writer who is gone has added, or that a label is about.
    tokens = [peer.token for peer in writers(root)] if old.history or change else []
    label_cursor, stop = page.label_cursor, page.cursor
    new = _caught_up(old, stop, label_cursor, page.max_priority)
    has_new_labels = new.labels != old.labels
    if change:
        new = change(new)
    changed = metafile.differ(new, old)
    if new.start > old.start_at(stop) or (changed and not old.fixed):  # the cursor shows neither
        page.reload_all_at_next_commit()
    try:
        if old.fixed:
            _sync_steps(Layout(root, old), page, new.start, old.stop, stop, mutable)
        if old.labels and has_new_labels:
            label_file(root, old.labels.file).sync()
        if old.fixed and (state := new.history):
            when = written_at or time.time()
            recorded = reserve.using_reserve(root, lambda: history.record(root, root, old, state, stop, tokens, when))
            new, changed = replace(new, history=recorded), changed or recorded != state
        require_safe()
        reserve.using_reserve(root, lambda: _record(root, new, changed))
    except SyncError as error:  # a second sync would succeed, and prove nothing
        page.record_sync_error(error.errno or errno.EIO)
        raise
    finally:
        page.reload_all_if_due(len(new.requires))
    reserve.using_reserve(root, page.make_writable)  # again, since the syncs may have taken a long time
    page.record_commit(stop)
    page.feature_count = len(new.requires)
    if changed:
        with root.open(PAGE_FILE) as file:
            file.advance_mtime()
    if new.fixed:
        _delete_expired(Layout(root, new), new.start, page)
    reserve.refill(root, new)
    return new


def _caught_up(old: Meta, stop: int, label_cursor: int, max_priority: float) -> Meta:
    labels = old.labels
    if labels and label_cursor > labels.cursor:
        labels = replace(labels, rows=labels.rows + label_cursor - labels.cursor)
    is_still_snapshot = old.snapshot and stop == old.stop and labels == old.labels  # or it must not be overwritten
    start = old.start_at(stop)
    return replace(old, start=start, stop=stop, max_priority=max_priority, snapshot=is_still_snapshot, labels=labels)


def raise_if_failed(root: Folder, page: SharedPage) -> None:
    if code := page.sync_error:
        message = f"the disk failed to sync ({os.strerror(code)}); close all writers and open the store again"
        raise SyncError(code, message, root.path)


def _sync_steps(layout: Layout, page: SharedPage, start: int, committed: int, stop: int, mutable: bool) -> None:
    split, marks = layout.split, page.updates.marks()
    dirty_files, dirty_folders = set(), set()
    for chunk, first, after in runs(max(committed, start // split * split), stop, split):
        skip_updated_rows = not mutable and page.updates.needs_sync(marks, chunk)
        for column, number, _ in layout.files(after):
            dirty_folders.add(column.name)
            if skip_updated_rows and column.mutable and column.name in layout.fields:
                # Only a flush promises to sync updated rows, and writing them at each commit would wear the disk.
                with column.open(number, os.O_RDWR) as file:
                    file.advance_mtime()
                    sync_range(file, first % split * column.row_bytes, (after - chunk * split) * column.row_bytes)
            else:
                dirty_files.add((column, number))
        previous = layout.stepped[LINKS].read_range(first, after)[:, PREV]
        # Not `np.unique`, which imports a module: a commit may run in a finalizer, in the middle of that very import.
        linked_from = previous[(previous >= start) & (previous < first)] // split
        dirty_files.update((layout.stepped[NEXT], number) for number in linked_from.tolist())
    trusted = page.all_updates_are_marked
    trusted_from_now_on = mutable and (trusted or all(peer.same_folder for peer in writers(layout.root)))
    if mutable:
        dirty_files |= _updated_files(layout, page, marks if trusted else None, start, stop)
    for column, number in dirty_files:
        with column.open(number) as file:
            file.advance_mtime()
            file.sync()
    for name in dirty_folders:
        layout.root.sync(name)
    if mutable:
        page.updates.mark_synced(marks)
    if trusted_from_now_on:
        page.trust_marks()


def _updated_files(
    layout: Layout, page: SharedPage, marks: Array | None, start: int, stop: int
) -> set[tuple[Column, int]]:
    """The files of live steps that may have unsynced updates. Without `marks`, that is all that can be updated."""
    columns = [layout.stepped[name] for name in (*layout.fields, PRIORITY) if layout.stepped[name].mutable]
    chunks = [chunk for chunk, _, _ in runs(start, stop, layout.split)]
    if marks is not None:
        chunks = [chunk for chunk in chunks if page.updates.needs_sync(marks, chunk)]
    return {(column, chunk) for column in columns for chunk in chunks if layout.root.stat(column.file(chunk))}


def _record(root: Folder, meta: Meta, changed: bool) -> None:
    if changed:
        metafile.save(root, meta)
    else:
        root.sync(CONTROL)  # the process that saved the file may have died before it synced the folder
    zarr_json.publish(root, meta)


def _delete_expired(layout: Layout, start: int, page: SharedPage) -> None:
    first_chunk = start // layout.split
    if first_chunk > page.first_chunk:
        for column in layout.columns:
            for number, name in column.listing():
                if number < first_chunk * column.rows_per_step:
                    layout.root.remove(name)
        page.first_chunk = first_chunk
