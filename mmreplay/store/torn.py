"""Recognizing a *torn* copy of a store: one that was taken while steps were being added.

`tar`, `cp` and `rsync` read one file after another. If they read the metadata file last, it counts steps that the
chunks did not have yet, and whose rows would read as zeros. Such steps lie in the newest chunk that was copied, so only
that chunk is checked. Mutable fields and priorities have no checksum, so they cannot be checked at all.
"""

import numpy as np

from ..errors import Damage, DamageError
from .checksums import PIECE_ROWS, scan, scan_all
from .damage import clip, describe, merge
from .encodings.column import Column
from .layout import CHECK, Layout
from .meta import Meta
from .presence import Peer


def require_whole(layout: Layout, meta: Meta, stop: int, dead: list[Peer], at_home: bool) -> None:
    """Raise if this store, which has no running writer, is a torn copy.

    `at_home` says that this very folder has been recovered since the host started.
    """
    start = meta.start_at(stop)
    if start >= meta.stop or meta.snapshot or (at_home and not dead):
        return
    # A presence file that names another folder was copied here while its writer ran. Release 0.1 names no folder.
    surely_copied = any(peer.same_folder is False for peer in dead)
    perhaps_copied = not at_home and any(peer.same_folder is None for peer in dead)
    if surely_copied or perhaps_copied:
        newest = range(max(start, (meta.stop - 1) // layout.split * layout.split), meta.stop)
        linked_until = meta.stop if surely_copied else 0  # release 0.1 could lose links without any copy
        damage = scan_all(layout, [newest], start, linked_until) or _missing(layout, start // layout.split)
    else:
        damage = _blank_end(layout, start, meta.stop)
    if damage := merge(clip(damage, start, stop)):
        raise DamageError(
            f"{layout.root.path} is damaged, or was copied while it was being written: "
            f"{describe(damage)}. Copy a running store with `snapshot`. "
            "`mmreplay copy --salvage` saves the sound episodes of this one",
            damage,
        )


def _missing(layout: Layout, chunk: int) -> list[Damage]:
    absent = [column for column in layout.stepped.values() if not layout.root.stat(column.file(chunk))]
    return [damage for column in absent for damage in column.damaged(chunk, "is missing").damage]


def _blank_end(layout: Layout, start: int, stop: int) -> list[Damage]:
    """The damage to the last piece, if that has rows which were never written.

    It is the only sign of a torn copy whose writer closed the store before the copy was finished. Any other damage is
    left for reads and `verify` to report.
    """
    while stop > start and _missing(layout, (stop - 1) // layout.split):
        stop = (stop - 1) // layout.split * layout.split
    if stop <= start:
        return []
    base = (stop - 1) // layout.split * layout.split
    lo = max(base, stop - 1 - PIECE_ROWS)
    try:
        piece_ends = np.flatnonzero(layout.stepped[CHECK].read_range(lo, stop - 1))
        last_piece = lo + int(piece_ends[-1]) + 1 if piece_ends.size else lo
        damage = list(scan(layout, last_piece, stop))
        return damage if damage and any(_ends_blank(column, stop) for column in layout.columns) else []
    except DamageError:
        return []


def _ends_blank(column: Column, stop: int) -> bool:
    """Whether the last row that the steps before `stop` have in this column was never written."""
    return not column.mutable and column.is_blank(*divmod(column.row_after(stop - 1) - 1, column.split))
