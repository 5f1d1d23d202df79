"""The tail, which is the steps after the last commit: which of them to keep, and how to remove the rest."""

import os
from itertools import pairwise

import numpy as np

from .._util.arrays import Array, as_bytes
from ..errors import DamageError
from .checksums import lost_links, scan
from .encodings.column import runs
from .layout import CHECK, NEXT, PRIORITY, Layout

_CHOSEN_ZERO = np.float32(-0.0).view(np.uint32)  # see `mark_zeros`


def sound_stop(layout: Layout, committed: int, cursor: int) -> int:
    """Where the unbroken run of sound steps ends. Use it only if no writer is running.

    After a kill the cursor is exact, and excludes an append that never returned. After a power cut it may be anything.
    So it serves only as an upper bound, and only if it is not below the commit.
    """
    limit = cursor if cursor >= committed else 1 << 62
    return next((damage.ids.start for damage in scan(layout, committed, limit, through_frames=False)), limit)


def require_committed_files(layout: Layout, committed: int) -> None:
    """Call this before dropping steps. No crash loses what a commit has synced, but an unmounted disk hides it."""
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
    """Set NEXT of a step whose chunk is not open."""
    with layout.stepped[NEXT].open(step // layout.split, os.O_RDWR) as file:
        file.write(value.to_bytes(8, "little", signed=True), step % layout.split * 8)


def set_links(layout: Layout, steps: Array, values: Array) -> None:
    """`set_link`, for many steps. Those of a vector lie side by side, and take one write."""
    order = np.argsort(steps)
    steps, values = steps[order], values[order]
    chunks = steps // layout.split
    for chunk in set(chunks.tolist()):
        rows, own_values = steps[chunks == chunk] % layout.split, values[chunks == chunk]
        edges = [0, *(np.flatnonzero(np.diff(rows) > 1) + 1).tolist(), len(rows)]
        with layout.stepped[NEXT].open(chunk, os.O_RDWR) as file:
            for start, stop in pairwise(edges):
                file.write(as_bytes(own_values[start:stop]), int(rows[start]) * 8)


def mend_links(layout: Layout, start: int, lo: int, hi: int) -> bool:
    """Rebuild and sync the links that lead to the steps `[lo, hi)`. Returns whether any was lost."""
    mended = False
    for ids, following in lost_links(layout, start, lo, hi):
        with layout.stepped[NEXT].open(int(ids[0]) // layout.split, os.O_RDWR) as file:
            for at, row in enumerate((ids % layout.split).tolist()):
                file.write(following[at].tobytes(), row * 8)
            file.sync()
        mended = True
    return mended


def mend(layout: Layout, start: int, committed: int, stop: int, max_priority: float) -> bool:
    """Rebuild the tail's links and priorities, which no checksum covers. Returns whether any was lost."""
    mended, column = mend_links(layout, start, committed, stop), layout.stepped[PRIORITY]
    for chunk, first, after in runs(max(start, committed), stop, layout.split):
        priorities = column.read_range(first, after)
        is_set = (np.isfinite(priorities) & (priorities > 0)) | (priorities.view(np.uint32) == _CHOSEN_ZERO)
        if not is_set.all():
            priorities[~is_set] = max_priority
            with column.open(chunk, os.O_RDWR) as file:
                file.write(as_bytes(priorities), first % layout.split * 4)
                file.sync()
            mended = True
    return mended


def mark_zeros(ids: Array, priorities: Array, committed: int) -> Array:
    """A page that a power cut has lost reads as 0. So in the tail, a priority that really is 0 is stored as -0.0."""
    if priorities.item(priorities.argmin()):
        return priorities
    return np.where((priorities == 0) & (ids >= committed), np.float32(-0.0), priorities)


def rewrite(layout: Layout, committed: int, stop: int) -> None:
    """Write the tail again. After a failed sync the kernel counts its pages as written, and would not retry them."""
    for _, _, after in runs(committed, stop, layout.split):
        for column, number, count in layout.files(after):
            with column.open(number, os.O_RDWR) as file:
                file.copy_to(file, column.used_size(number, file, count))


def trim(layout: Layout, stop: int) -> None:
    """Remove for good what lies at or after `stop`, so that no old checksum can pass for that of a later step."""
    first_unused_rows = [column.first_row(stop) for column in layout.columns]  # this reads files that are trimmed below
    for column, first_unused in zip(layout.columns, first_unused_rows, strict=True):
        number, count = divmod(first_unused, layout.split)
        kept_files = number + bool(count)
        if extra := [name for other, name in column.listing() if other >= kept_files or name.endswith(".new")]:
            for name in extra:
                layout.root.remove(name)
            layout.root.sync(column.name)
        if count and column.needs_trim:
            with column.open(number, os.O_RDWR) as file:
                column.trim(number, file, count)
                file.sync()
        elif count and column.name == CHECK:
            stale = np.flatnonzero(column.read_range(stop, (number + 1) * layout.split))
            with column.open(number, os.O_RDWR) as file:
                if stale.size:
                    file.write(bytes(8 * (int(stale[-1]) + 1)), count * 8)
                file.sync()
