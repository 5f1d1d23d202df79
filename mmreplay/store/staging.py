"""Building a copy of a store's steps. It shares, by hard links, the files that will never change again."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..errors import DamageError, StoreNotFoundError
from ..schema.field import Field
from ..schema.names import BOOKKEEPING
from . import meta as metafile
from . import storable, tail, zarr_json
from .checksums import scan, scan_all
from .damage import describe, merge
from .encodings.column import runs
from .layout import CHECK, Layout
from .log import history
from .log.files import committed_files, log_damage, remove_log
from .meta import Meta
from .page import SharedPage
from .presence import home, last_seen, peers
from .system.folder import CONTROL, Folder


class NoSnapshotError(StoreNotFoundError):
    """There is nothing to restore at the place that was named."""


def stage(source: Folder, meta: Meta, committed: int, target: Folder, earlier: Folder | None) -> list[range]:
    """Make `target` a synced store of the steps that `meta` names. `earlier` is the store that it will replace.

    The history in `meta` is as it was at the commit of the steps up to `committed`.

    Full chunks are linked from `source`. If that is on another filesystem, they are linked from `earlier` where it has
    the same ones. Returns the ids that should be checked, lest damage spread: those that were copied, and those whose
    files `earlier` did not share already.
    """
    if meta.fixed:
        storable.require_names(Layout(target, meta))
    zarr_json.publish(target, meta)
    suspect = []
    if meta.fixed:
        layout, comparable = Layout(source, meta), _comparable(earlier, meta)
        restoring = not meta.snapshot
        for _, first, after in runs(meta.start // layout.split * layout.split, meta.stop, layout.split):
            sealed = after - first == layout.split and after <= committed
            # Damage is a usual reason for a restore, so then a chunk of `earlier` is verified before it is reused.
            same = functools.cache(functools.partial(_same_chunk, layout, comparable, first, verify=restoring))
            if not _stage_chunk(layout, after, sealed, target, earlier, same, restoring):
                suspect.append(range(first, after))
        staged = Layout(target, meta)
        tail.mend(staged, meta.start, committed, meta.stop, meta.max_priority)
        for column in staged.columns:
            target.sync(column.name)
    for file, rows in committed_files(source, meta):
        file.copy(rows, target)
    if meta.history and committed < meta.stop:
        at_commit, when = replace(meta, start=min(meta.start, committed), stop=committed), last_seen(peers(source))
        meta = replace(meta, history=history.record(source, target, at_commit, meta.history, meta.stop, [], when))
    finish(target, meta)
    return suspect


def finish(target: Folder, meta: Meta) -> None:
    """Make a store of a folder that has all of its chunks."""
    page = SharedPage(target, writable=True)
    page.cursor, page.home = meta.stop, home(target)
    metafile.save(target, meta)


def empty(target: Folder) -> None:
    """Remove what an earlier attempt staged."""
    for name in [*target.names(""), *(f"{BOOKKEEPING}/{name}" for name in target.names(BOOKKEEPING))]:
        if name not in (BOOKKEEPING, CONTROL) and target.is_folder(name):
            target.discard(name)
    remove_log(target)


def has_all_of(staged: Folder, root: Folder, meta: Meta) -> bool:
    """Whether a staged store has all the live steps, fields and labels of the one at `root`, which has that `meta`."""
    new = metafile.load(staged)
    if meta.start == meta.stop:
        return True
    if not (new.start <= meta.start and meta.stop <= new.stop and new.split == meta.split):
        return False
    if meta.labels != new.labels or meta.fields != new.fields:
        return False
    ours, theirs = (Layout(folder, meta).stepped[CHECK] for folder in (root, staged))
    with contextlib.suppress(DamageError):
        spans = ((first, after) for _, first, after in runs(meta.start, meta.stop, ours.split))
        return all(np.array_equal(ours.read_range(*span), theirs.read_range(*span)) for span in spans)
    return False


def require_sound(target: Folder, spans: list[range] | None, source: str, replaced: str | None) -> None:
    """Check those ids of a staged store, or all, against their checksums, and rebuild the links that lead to them.

    For the error, `source` is what was staged, and `replaced` is what it was to replace, if anything.
    """
    target = target.shown_as(source)
    meta = metafile.load(target)
    layout = Layout(target, meta) if meta.fixed else None
    spans = [range(meta.start, meta.stop)] if spans is None else spans
    damage = merge(scan_all(layout, spans, meta.start)) if layout else []
    if damage := damage + log_damage(target, meta):
        outcome = f"{replaced} was left as it was" if replaced else "nothing was saved"
        raise DamageError(
            f"{source} is damaged, so {outcome}: {describe(damage)}. `copy` with salvage=True saves the sound "
            "episodes, and `snapshot` or `restore` with verify=False takes the store as it is",
            damage,
        )
    if layout:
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
    """Stage the chunk that ends at `stop`. Returns whether it can do without a check.

    A `sealed` chunk is full and committed. `same` says whether `earlier` has the same steps in this chunk.
    """
    harmless = True
    for column, number, count in layout.files(stop):
        name = column.file(number)
        with column.open(number) as file:
            if sealed and not column.mutable:
                status, old = os.fstat(file.fd), earlier.stat(name) if earlier else None
                if (not restoring or target.locks_nobody_out(status)) and target.link(name, layout.root):
                    harmless &= earlier is None or (old is not None and os.path.samestat(old, status))
                    continue
                if earlier and old and old.st_size == status.st_size and same() and target.link(name, earlier):
                    continue
            column.copy(number, file, count, target)
            harmless &= column.mutable
    return harmless


def _comparable(root: Folder | None, meta: Meta) -> tuple[Layout, int] | None:
    """The layout and the stop of the store at `root`, if its chunks have the same form."""
    if root is None:
        return None
    with contextlib.suppress(DamageError):
        old = metafile.load(root)
        if old.fixed and old.split == meta.split and _write_once(old) == _write_once(meta):
            return Layout(root, old), old.stop
    return None


def _write_once(meta: Meta) -> list[tuple[str, Field]]:
    return [(name, field) for name, field in meta.fields.items() if not field.mutable]


def _same_chunk(layout: Layout, comparable: tuple[Layout, int] | None, first: int, *, verify: bool) -> bool:
    """Whether the other store has the same full chunk. Equal checksums mean equal steps, whatever the history."""
    if comparable is None:
        return False
    (other, other_stop), stop = comparable, first + layout.split
    if other_stop < stop:
        return False
    try:
        ours, theirs = (one.stepped[CHECK].read_range(first, stop) for one in (layout, other))
        return np.array_equal(ours, theirs) and not (verify and any(scan(other, first, stop)))
    except DamageError:
        return False
