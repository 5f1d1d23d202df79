"""The steps after the commit: which of them to believe, and how to clear away the rest."""

import os

import numpy as np

from ..errors import DamageError
from ..schema.field import Array
from .checksums import extents, lost_links, scan
from .encodings.indexed import trim_shard
from .encodings.pool import end_before
from .encodings.raw import as_bytes, open_chunk, read_range
from .layout import CHECK, NEXT, PRIORITY, Layout, runs

_CHOSEN_ZERO = np.float32(-0.0).view(np.uint32)


def sound_stop(layout: Layout, committed: int, cursor: int) -> int:
    """Where the unbroken run of steps ends, when no writer is alive.

    After a kill the cursor is exact, and keeps out an append that never returned. After a power cut it may be
    anything, so it is only an upper bound, and only if it is a possible one.
    """
    limit = cursor if cursor >= committed else 1 << 62
    return next((damage.ids.start for damage in scan(layout, committed, limit, spreading=False)), limit)


def require_within_reach(layout: Layout, committed: int) -> None:
    """Before steps are dropped. No crash takes what a commit has synced, but a disk that is not mounted hides it."""
    chunk, rows = divmod(committed, layout.split)
    for column in layout.columns:
        synced = column.file(chunk) if rows and column.name in layout.stepped else f"{column.name}/zarr.json"
        if committed and not layout.root.stat(synced):
            raise DamageError(
                f"{layout.root.locate(synced)} is missing, so the steps from id {committed} on cannot be checked, and "
                "writing would drop them. If that folder is on another disk, mount it. If it is lost for good, open "
                'the store with mode="r" and copy it with salvage=True, or snapshot a checkpoint onto it'
            )


def set_link(layout: Layout, step: int, value: int) -> None:
    with open_chunk(layout.stepped[NEXT], step // layout.split, os.O_RDWR) as file:
        file.write(value.to_bytes(8, "little", signed=True), step % layout.split * 8)


def mend_links(layout: Layout, start: int, lo: int, hi: int) -> bool:
    """Rebuild and sync the links that lead to the steps `[lo, hi)`. Returns whether any was lost."""
    mended = False
    for ids, following in lost_links(layout, start, lo, hi):
        with open_chunk(layout.stepped[NEXT], int(ids[0]) // layout.split, os.O_RDWR) as file:
            for at, row in enumerate((ids % layout.split).tolist()):
                file.write(following[at].tobytes(), row * 8)
            file.sync()
        mended = True
    return mended


def mend(layout: Layout, start: int, committed: int, stop: int, max_priority: float) -> bool:
    """Rebuild what no checksum covers: the links to the tail's steps, and their priorities. True if any was lost."""
    mended, column = mend_links(layout, start, committed, stop), layout.stepped[PRIORITY]
    for chunk, first, after in runs(max(start, committed), stop, layout.split):
        priorities = read_range(column, first, after)
        is_set = (np.isfinite(priorities) & (priorities > 0)) | (priorities.view(np.uint32) == _CHOSEN_ZERO)
        if not is_set.all():
            priorities[~is_set] = max_priority
            with open_chunk(column, chunk, os.O_RDWR) as file:
                file.write(as_bytes(priorities), first % layout.split * 4)
                file.sync()
            mended = True
    return mended


def mark_zeros(ids: Array, priorities: Array, committed: int) -> Array:
    """A page that a power cut lost reads as 0. So in the tail, a priority that is meant to be 0 is stored as -0.0."""
    if priorities.item(priorities.argmin()):
        return priorities
    return np.where((priorities == 0) & (ids >= committed), np.float32(-0.0), priorities)


def rewrite(layout: Layout, committed: int, stop: int) -> None:
    """After a failed sync the kernel counts the pages as written. Writing them again makes the next sync mean it."""
    for _, _, after in runs(committed, stop, layout.split):
        for column, number, rows in extents(layout, after):
            with open_chunk(column, number, os.O_RDWR) as file:
                file.copy_to(file, file.size() if column.sharded else rows * column.row_bytes)


def trim(layout: Layout, stop: int) -> None:
    """Remove for good what lies at or after `stop`, so that no old checksum can pass for a later step's."""
    ends = {pool.frames: end_before(pool, stop) for pool in layout.pools}
    for column in layout.columns:
        chunk, rows = divmod(ends.get(column, stop), layout.split)
        kept = chunk + bool(rows)
        if extra := [name for number, name in column.listing() if number >= kept or name.endswith(".new")]:
            for name in extra:
                layout.root.remove(name)
            layout.root.sync(column.name)
        if rows and column.sharded:
            with open_chunk(column, chunk, os.O_RDWR) as file:
                trim_shard(column, chunk, file, rows)
                file.sync()
        elif rows and column.name == CHECK:
            stale = np.flatnonzero(read_range(column, stop, (chunk + 1) * layout.split))
            with open_chunk(column, chunk, os.O_RDWR) as file:
                if stale.size:
                    file.write(bytes(8 * (int(stale[-1]) + 1)), rows * 8)
                file.sync()
