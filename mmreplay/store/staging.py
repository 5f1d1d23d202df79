"""Building a copy of a store's steps, which shares the chunks that will never change again."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..errors import DamageError
from . import checksums as check
from . import limits, tail, zarr_json
from . import meta as metafile
from .encodings.indexed import end_of_rows, trim_shard
from .encodings.raw import open_chunk, read_range
from .layout import CHECK, Column, Layout, runs
from .meta import Meta
from .page import HOME, STOP, Live
from .presence import home
from .system.files import File
from .system.folder import Folder


def stage(source: Folder, meta: Meta, committed: int, target: Folder, earlier: Folder | None) -> list[range]:
    """Make `target` a synced store of the steps that `meta` names. `earlier` is the store that it will replace.

    Full chunks are linked from `source`, or, on another filesystem, from `earlier` if it has the same. Returns the ids
    through which damage could spread: those that were copied, and those that `earlier` does not share already.
    """
    if meta.fixed:
        limits.require_names(Layout(target, meta))
    zarr_json.publish(target, meta)
    suspect = []
    if meta.fixed:
        layout, spare = Layout(source, meta), _comparable(earlier, meta)
        restoring = not meta.snapshot
        for _, first, after in runs(meta.start // layout.split * layout.split, meta.stop, layout.split):
            sealed = after - first == layout.split and after <= committed
            # Damage is a usual reason for a restore, so then `earlier` must prove its chunks.
            same = functools.cache(functools.partial(_same_chunk, layout, spare, first, prove=restoring))
            if not _stage_chunk(layout, after, sealed, target, earlier, same, restoring):
                suspect.append(range(first, after))
        staged = Layout(target, meta)
        tail.mend(staged, meta.start, committed, meta.stop, meta.max_priority)
        for column in staged.columns:
            target.sync(column.name)
    words = Live(target, writable=True).words
    words[STOP], words[HOME] = meta.stop, home(target)
    metafile.save(target, meta)
    return suspect


def require_sound(target: Folder, spans: list[range] | None, source: str, destination: str) -> None:
    """Check those ids of a staged store, or all, against their checksums, and rebuild the links that lead to them."""
    if not (meta := metafile.load(target)).fixed:
        return
    layout, spans = Layout(target, meta), [range(meta.start, meta.stop)] if spans is None else spans
    if damage := check.merge(check.scan_all(layout, spans, meta.start)):
        raise DamageError(
            f"{source} is damaged, so {destination} was left as it was: {check.describe(damage)}. "
            "`copy` with salvage=True saves the sound episodes, and verify=False takes the store as it is",
            damage,
        )
    for ids in spans:
        tail.mend_links(layout, meta.start, ids.start, ids.stop)


def _stage_chunk(
    layout: Layout,
    stop: int,
    sealed: bool,
    target: Folder,
    earlier: Folder | None,
    same: Callable[[], bool],
    restoring: bool,
) -> bool:
    """Stage the chunk that ends at `stop`. Returns whether its write-once files need no check."""
    harmless = True
    for column, number, rows in check.extents(layout, stop):
        name = column.file(number)
        with open_chunk(column, number) as file:
            if sealed and not column.mutable:
                status, old = os.fstat(file.fd), earlier.stat(name) if earlier else None
                if (not restoring or target.locks_nobody_out(status)) and target.link(name, layout.root):
                    harmless &= earlier is None or (old is not None and os.path.samestat(old, status))
                    continue
                if earlier and old and old.st_size == status.st_size and same() and target.link(name, earlier):
                    continue
            _copy(file, column, number, rows, target)
            harmless &= column.mutable
    return harmless


def _comparable(root: Folder | None, meta: Meta) -> tuple[Layout, int] | None:
    """The layout and the stop of the store at `root`, if its chunks have the same form."""
    with contextlib.suppress(DamageError):
        old = metafile.load(root) if root else Meta()
        if root and old.fixed and old.split == meta.split and list(old.fields.items()) == list(meta.fields.items()):
            return Layout(root, old), old.stop
    return None


def _same_chunk(layout: Layout, spare: tuple[Layout, int] | None, first: int, *, prove: bool) -> bool:
    """Equal checksums mean equal steps, whatever has become of either store."""
    if spare is None or spare[1] < first + layout.split:
        return False
    try:
        ours, theirs = (read_range(one.stepped[CHECK], first, first + layout.split) for one in (layout, spare[0]))
        return np.array_equal(ours, theirs) and not (prove and any(check.scan(spare[0], first, first + layout.split)))
    except DamageError:
        return False


def _copy(file: File, column: Column, number: int, rows: int, target: Folder) -> None:
    with target.create(column.file(number)) as copy:
        if column.sharded:
            file.copy_to(copy, end_of_rows(column, number, file, rows))
            trim_shard(replace(column, root=target), number, copy, rows)
        else:
            file.copy_to(copy, rows * column.row_bytes)
            copy.resize(column.least_size)
        copy.sync()
