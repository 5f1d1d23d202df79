"""The steps after the commit: which of them to believe, and how to clear away the rest."""

import os

import numpy as np

from ..schema import Array
from . import files
from .check import extents, scan
from .layout import CHECK, LINKS, NEXT, PREV, PRIORITY, Layout, runs
from .pool import end_before
from .raw import as_bytes, open_chunk, read_range
from .shard import ShardSink


def sound_stop(layout: Layout, committed: int, cursor: int) -> int:
    """Where the unbroken run of steps ends, when no writer is alive.

    After a kill the cursor is exact, and keeps out an append that never returned. After a power cut it may be
    anything, so it is only an upper bound, and only if it is a possible one.
    """
    limit = cursor if cursor >= committed else 1 << 62
    return next((damage.ids.start for damage in scan(layout, committed, limit)), limit)


def lost_links(layout: Layout, start: int, committed: int, stop: int) -> tuple[Array, Array]:
    """The ids, sorted, whose link to a step of the tail did not reach the disk, and what each should be."""
    lost = [np.empty((2, 0), np.int64)]
    for _, first, after in runs(max(start, committed), stop, layout.split):
        pairs = np.stack([read_range(layout.stepped[LINKS], first, after)[:, PREV], np.arange(first, after)])
        pairs = pairs[:, pairs[0] >= start]
        for chunk in np.unique(pairs[0] // layout.split).tolist():
            some, base = pairs[:, pairs[0] // layout.split == chunk], chunk * layout.split
            hints = read_range(layout.stepped[NEXT], base, int(some[0].max()) + 1)
            lost.append(some[:, hints[some[0] - base] != some[1]])
    pairs = np.concatenate(lost, axis=1)
    ids, following = pairs[:, np.argsort(pairs[0])]
    return ids, following


def set_link(layout: Layout, step: int, value: int) -> None:
    with open_chunk(layout.stepped[NEXT], step // layout.split, os.O_RDWR) as file:
        file.write(value.to_bytes(8, "little", signed=True), step % layout.split * 8)


def mend(layout: Layout, start: int, committed: int, stop: int, max_priority: float) -> None:
    """Rebuild what no checksum covers: the links to the tail's steps, and their priorities."""
    ids, following = lost_links(layout, start, committed, stop)
    for step, value in zip(ids.tolist(), following.tolist(), strict=True):
        set_link(layout, step, value)
    column = layout.stepped[PRIORITY]
    for chunk, first, after in runs(committed, stop, layout.split):
        priorities = read_range(column, first, after)
        if (unset := ~(np.isfinite(priorities) & (priorities > 0))).any():
            priorities[unset] = max_priority
            with open_chunk(column, chunk, os.O_RDWR) as file:
                file.write(as_bytes(priorities), first % layout.split * 4)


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
        if extra := [
            path for number, path in column.listing() if number >= chunk + bool(rows) or path.endswith(".new")
        ]:
            for path in extra:
                files.remove(path)
            files.sync(column.folder)
        if rows and column.sharded:
            ShardSink(column, chunk).trim(rows)
        elif rows and column.name == CHECK:
            stale = np.flatnonzero(read_range(column, stop, (chunk + 1) * layout.split))
            with open_chunk(column, chunk, os.O_RDWR) as file:
                if stale.size:
                    file.write(bytes(8 * (int(stale[-1]) + 1)), rows * 8)
                file.sync()
