"""Telling a copy that was taken while steps were being added.

`tar`, `cp` and `rsync` read one file after another. If they read the metadata file last, it counts steps that the
chunks did not have yet, whose rows would read as zeros. Those lie in the newest chunk that was copied, so no more is
checked. Mutable fields and priorities have no checksum, and cannot be checked at all.
"""

import os
from collections.abc import Iterator

import numpy as np

from ..errors import Damage, DamageError
from . import checksums as check
from .encodings.pool import end_after
from .encodings.raw import open_chunk, read_range
from .layout import CHECK, Column, Layout
from .meta import Meta
from .presence import Peer


def require_whole(layout: Layout, meta: Meta, stop: int, dead: list[Peer], at_home: bool) -> None:
    """For a store with no living writer. `at_home` says that this very folder was recovered since the host started."""
    start = meta.start_at(stop)
    if start >= meta.stop or meta.snapshot or (at_home and not dead):
        return
    # A writer of another folder had it open when it was copied. One of release 0.1 does not say which folder it had.
    if any(peer.same_folder is False or (peer.same_folder is None and not at_home) for peer in dead):
        newest = range(max(start, (meta.stop - 1) // layout.split * layout.split), meta.stop)
        linked_until = meta.stop if any(peer.same_folder is False for peer in dead) else 0  # 0.1 could lose links
        damage = check.scan_all(layout, [newest], start, linked_until) or _missing(layout, start // layout.split)
    else:
        damage = _blank_end(layout, start, meta.stop)
    if damage := check.merge(check.clip(damage, start, stop)):
        raise DamageError(
            f"{layout.root.path} is damaged, or was copied while it was being written: "
            f"{check.describe(damage)}. Copy a running store with `snapshot`. "
            "`mmreplay copy --salvage` saves the sound episodes of this one",
            damage,
        )


def _missing(layout: Layout, chunk: int) -> list[Damage]:
    absent = [column for column in layout.stepped.values() if not layout.root.stat(column.file(chunk))]
    return [damage for column in absent for damage in column.damaged(chunk, "is missing").damage]


def _blank_end(layout: Layout, start: int, stop: int) -> list[Damage]:
    """The writer may have closed before the copy was done. Then the last piece fails, and has rows never written.

    Any other damage is left for reads and `verify` to name.
    """
    while stop > start and _missing(layout, (stop - 1) // layout.split):
        stop = (stop - 1) // layout.split * layout.split
    if stop <= start:
        return []
    base = (stop - 1) // layout.split * layout.split
    lo = max(base, stop - 1 - check.PIECE_ROWS)
    try:
        ends = np.flatnonzero(read_range(layout.stepped[CHECK], lo, stop - 1))
        damage = list(check.scan(layout, lo + int(ends[-1]) + 1 if ends.size else lo, stop))
        return damage if damage and any(_is_blank(*file) for file in _last_files(layout, stop)) else []
    except DamageError:
        return []


def _last_files(layout: Layout, stop: int) -> Iterator[tuple[Column, int, int]]:
    """Each column's last file before `stop`, as `extents` gives them. The frames' come last, as they can raise."""
    chunk, row = divmod(stop - 1, layout.split)
    yield from ((column, chunk, row + 1) for column in layout.stepped.values())
    for pool in layout.pools:
        number, row = divmod(end_after(pool, stop - 1) - 1, layout.split)
        yield pool.frames, number, row + 1


def _is_blank(column: Column, chunk: int, rows: int) -> bool:
    """Whether the last of these rows is as it was created. A flag is so too often to tell."""
    if column.mutable or (column.dtype == bool and not column.sharded):
        return False
    size, blank = (16, b"\xff") if column.sharded else (column.row_bytes, b"\0")
    with open_chunk(column, chunk) as file:
        return not os.pread(file.fd, size, (rows - 1) * size).strip(blank)
