"""Checksums, and the search for damage.

A checksum covers one *piece*: an append, or a part of one that is bounded in size and lies within a chunk. It is the
XXH3 of the piece's stored bytes, column after column, seeded with the piece's first id. It stands in the piece's last
row of the column CHECK, and the other rows hold 0.
"""

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from .._util.arrays import Array
from .._util.threads import threaded_map
from ..errors import Damage, DamageError
from ..kernel.append import PREV
from .damage import clip
from .encodings.column import Bytes, runs
from .encodings.raw import Raw
from .layout import CHECK, LINKS, NEXT, PRIORITY, Layout

PIECE_ROWS = 1024
PIECE_BYTES = 256 << 10
_BLOCK_BYTES = 6 << 20  # how much is read and hashed at a time
_LINK_ROWS = 1 << 17  # how many links are compared at a time

Part = tuple[Bytes, Sequence[int]]
"""The stored bytes of one column, and the offsets at which the pieces start and end."""


def checksums(parts: Sequence[Part], firsts: Sequence[int]) -> list[int]:
    """The checksum of each piece, given a part for each checked column, and the first id of each piece."""
    views = [(memoryview(data), offsets) for data, offsets in parts]
    sums = []
    for at, first in enumerate(firsts):
        state = xxh3_64(seed=first)
        for data, offsets in views:
            state.update(data[offsets[at] : offsets[at + 1]])
        sums.append(state.intdigest() or 1)
    return sums


def scan(layout: Layout, lo: int, hi: int, *, through_frames: bool = True) -> Iterator[Damage]:
    """Find what is wrong with the ids `[lo, hi)`, chunk by chunk. A piece must start at `lo`.

    With `through_frames`, that includes the steps which may share a frame with a damaged step. A search for the first
    damage must do without: a step uses only frames that were stored before it, but the guess can name earlier steps.
    """
    for chunk, first, stop in runs(lo, hi, layout.split):
        damage = []
        for column in layout.stepped.values():
            try:
                column.open(chunk).close()
            except DamageError as error:
                damage.append(error.damage[0]._replace(ids=range(first, stop)))
        if all(found.field in (NEXT, PRIORITY) for found in damage):  # the steps can be read without those two
            failed = _scan_chunk(layout, first, stop)
            damage += failed
            if failed and through_frames:
                damage += _damage_through_frames(layout, failed, first, stop)
        yield from sorted(damage, key=lambda found: found.ids.start)


def scan_all(
    layout: Layout,
    spans: Iterable[range],
    start: int,
    linked_until: int = 0,
    progress: Callable[[int], object] | None = None,
) -> list[Damage]:
    """`scan` the chunks that hold the ids in `spans`, several at a time, and report on the ids from `start` on.

    It also checks the links that lead to the steps before `linked_until`.
    """

    def scan_run(run: tuple[int, int, int]) -> tuple[int, list[Damage]]:
        _, first, stop = run
        try:
            damage = list(scan(layout, first, stop))
        except DamageError as error:
            damage = error.damage
        damage = damage or _link_damage(layout, start, first, min(stop, linked_until))
        return stop - max(first, start), clip(damage, start, stop)

    found = []
    chunks = (run for ids in spans for run in runs(ids.start - ids.start % layout.split, ids.stop, layout.split))
    for count, damage in threaded_map(scan_run, chunks):
        found += damage
        if progress:
            progress(count)
    return found


def _scan_chunk(layout: Layout, first: int, stop: int) -> list[Damage]:
    stored = layout.stepped[CHECK].read_range(first, stop)
    lasts = np.flatnonzero(stored)
    bounds, sums = np.append(first, lasts + first + 1), stored[lasts]
    block_of_piece = bounds[:-1] // max(1, _BLOCK_BYTES // layout.step_bytes)
    first_pieces = np.flatnonzero(np.diff(block_of_piece, prepend=-1)).tolist()
    damage = []
    for lo, hi in pairwise([*first_pieces, len(sums)]):
        damage += _scan_block(layout, bounds[lo : hi + 1], sums[lo:hi])
    if bounds[-1] < stop:
        damage.append(Damage(range(int(bounds[-1]), stop), None, "no checksum covers them"))
    return damage


def _scan_block(layout: Layout, bounds: Array, sums: Array) -> list[Damage]:
    """Check the pieces between `bounds`. If they cannot be read, halve the block until the culprits are found."""
    edges: list[int] = bounds.tolist()
    half = len(sums) // 2
    try:
        found = None if half and _is_too_large(layout, bounds) else _recompute(layout, bounds)
    except OSError as error:
        if not isinstance(error, DamageError) and error.errno not in (errno.EIO, errno.ESTALE):
            raise
        if not half:
            cause = error.damage[0] if isinstance(error, DamageError) else Damage(range(0), None, str(error))
            return [cause._replace(ids=range(*edges))]
        found = None
    if found is None:
        earlier = _scan_block(layout, bounds[: half + 1], sums[:half])
        return earlier + _scan_block(layout, bounds[half:], sums[half:])
    wrong = np.flatnonzero(np.maximum(np.array(found, np.uint64), 1) != sums).tolist()
    return [Damage(range(edges[at], edges[at + 1]), None, "the checksum does not match") for at in wrong]


def _is_too_large(layout: Layout, bounds: Array) -> bool:
    """Whether the rows that vary in size, which `Layout.step_bytes` leaves out, are too much to read at once."""
    sizes = (column.stored_size(*column.row_bounds(bounds[[0, -1]]).tolist()) for column in layout.varying)
    return sum(sizes) > _BLOCK_BYTES


def _recompute(layout: Layout, bounds: Array) -> list[int]:
    """The checksums of the pieces between `bounds`, except that a 0 may not have been turned into 1."""
    lo, hi = int(bounds[0]), int(bounds[-1])
    stored = [column.stored_bytes(column.row_bounds(bounds)) for column in layout.checked]
    are_all_raw = all(isinstance(column, Raw) and not column.row_stops for column in layout.checked)
    if are_all_raw and len(bounds) - 1 == hi - lo:
        # Each step is a piece, as `add` makes them, and all have one size. So each can be hashed in a single call.
        rows = np.concatenate([np.frombuffer(data, np.uint8).reshape(hi - lo, -1) for data, _ in stored], axis=1)
        return list(map(xxh3_64_intdigest, rows.view(f"V{rows.shape[1]}").ravel().tolist(), range(lo, hi)))
    return checksums([(data, offsets.tolist()) for data, offsets in stored], bounds[:-1].tolist())


def _damage_through_frames(layout: Layout, damage: list[Damage], first: int, stop: int) -> list[Damage]:
    damaged = np.zeros(stop - first, bool)
    for found in damage:
        damaged[found.ids.start - first : found.ids.stop - first] = True
    return [found for pool in layout.pools for found in pool.damage_through_frames(first, damaged)]


def lost_links(layout: Layout, start: int, lo: int, hi: int) -> Iterator[tuple[Array, Array]]:
    """Find the ids from `start` on whose NEXT should lead to a step in `[lo, hi)`, and does not.

    Yields such ids, and what their NEXT should be. Each pair of arrays lies within one chunk. NEXT has no checksum, but
    it is the inverse of PREV, which has one.
    """
    for first in range(max(start, lo), hi, _LINK_ROWS):
        ids = np.arange(first, min(first + _LINK_ROWS, hi))
        previous = np.ascontiguousarray(layout.stepped[LINKS].read_range(first, first + len(ids))[:, PREV])
        linked = (previous >= start) & (previous < ids)
        if not linked.all():
            ids, previous = ids[linked], previous[linked]
        while ids.size:  # the nearest links first; any others are those of streams that paused for a long time
            newest = int(previous.max())
            near = previous > newest - 2 * _LINK_ROWS
            sources, targets = (previous, ids) if near.all() else (previous[near], ids[near])
            oldest = int(sources.min())
            stored = layout.stepped[NEXT].read_range(oldest, newest + 1).take(sources - oldest)
            wrong = np.flatnonzero(stored != targets)
            chunks = sources[wrong] // layout.split
            for chunk in np.unique(chunks).tolist():
                yield sources[wrong[chunks == chunk]], targets[wrong[chunks == chunk]]
            if sources is previous:
                break
            ids, previous = ids[~near], previous[~near]


def _link_damage(layout: Layout, start: int, lo: int, hi: int) -> list[Damage]:
    reason = "the link to the writer's next step is lost; `restore` and `copy` rebuild it"
    found = []
    with contextlib.suppress(DamageError):  # a missing file is reported when its own chunk is scanned
        for ids, _ in lost_links(layout, start, lo, hi):
            ids = np.unique(ids)
            for run in np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1):
                found.append(Damage(range(int(run[0]), int(run[-1]) + 1), NEXT, reason))
    return found
