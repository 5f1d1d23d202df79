"""Checksums. One covers a piece: an append, or a bounded part of one within a chunk.

It is the XXH3 of the piece's stored bytes, column after column, seeded with its first id. It stands in the piece's last
row of the CHECK column; the other rows hold 0.
"""

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from .._util.threads import threaded_map
from ..errors import Damage, DamageError
from ..schema.field import Array
from .encodings.indexed import read_stored
from .encodings.pool import end_after, end_before
from .encodings.raw import as_bytes, open_chunk, read_range
from .layout import CHECK, LINKS, NEXT, PREV, PRIORITY, Column, Layout, runs

PIECE_ROWS = 1024
PIECE_BYTES = 256 << 10
_BLOCK_BYTES = 6 << 20
_LINK_ROWS = 1 << 17

Part = tuple[bytes | memoryview, Sequence[int]]
"""The stored bytes of one column, and the offsets at which the pieces start and end."""


def checksums(parts: Sequence[Part], firsts: Sequence[int]) -> list[int]:
    views = [(memoryview(data), offsets) for data, offsets in parts]
    sums = []
    for at, first in enumerate(firsts):
        state = xxh3_64(seed=first)
        for data, offsets in views:
            state.update(data[offsets[at] : offsets[at + 1]])
        sums.append(state.intdigest() or 1)
    return sums


def extents(layout: Layout, stop: int) -> Iterator[tuple[Column, int, int]]:
    """The files of the chunk that holds the id `stop - 1`: column, number, and how many rows lie before `stop`."""
    chunk = (stop - 1) // layout.split
    for column in layout.stepped.values():
        yield column, chunk, stop - chunk * layout.split
    for pool in layout.pools:
        for number, lo, hi in runs(end_before(pool, chunk * layout.split), end_after(pool, stop - 1), layout.split):
            yield pool.frames, number, hi - lo


def scan(layout: Layout, lo: int, hi: int, *, spreading: bool = True) -> Iterator[Damage]:
    """What is wrong with the ids `[lo, hi)`, chunk by chunk. A piece must start at `lo`.

    With `spreading`, that includes the steps which may share a frame with a damaged one. A search for the first
    damage must do without: a step refers only to frames stored before it, but the guess can name earlier steps too.
    """
    for chunk, first, stop in runs(lo, hi, layout.split):
        damage = []
        for column in layout.stepped.values():
            try:
                open_chunk(column, chunk).close()
            except DamageError as error:
                damage.append(error.damage[0]._replace(ids=range(first, stop)))
        if all(found.field in (NEXT, PRIORITY) for found in damage):  # the steps can be had without those
            failed = _scan_chunk(layout, first, stop)
            damage += failed + (_referring_to(layout, failed, first, stop) if spreading else [])
        yield from sorted(damage, key=lambda found: found.ids.start)


def lost_links(layout: Layout, start: int, lo: int, hi: int) -> Iterator[tuple[Array, Array]]:
    """The ids from `start` on whose NEXT should lead to a step in `[lo, hi)` and does not, and what each should be.

    NEXT has no checksum, but it is the inverse of PREV, which has. Each pair of arrays lies within one chunk.
    """
    for first in range(max(start, lo), hi, _LINK_ROWS):
        ids = np.arange(first, min(first + _LINK_ROWS, hi))
        before = np.ascontiguousarray(read_range(layout.stepped[LINKS], first, first + len(ids))[:, PREV])
        if not (linked := (before >= start) & (before < ids)).all():
            ids, before = ids[linked], before[linked]
        while ids.size:  # the nearest links first; the rest are from writers that paused for long
            newest = int(before.max())
            near = before > newest - 2 * _LINK_ROWS
            some, following = (before, ids) if near.all() else (before[near], ids[near])
            oldest = int(some.min())
            hints = read_range(layout.stepped[NEXT], oldest, newest + 1).take(some - oldest)
            wrong = np.flatnonzero(hints != following)
            chunks = some[wrong] // layout.split
            for chunk in np.unique(chunks).tolist():
                yield some[wrong[chunks == chunk]], following[wrong[chunks == chunk]]
            if some is before:
                break
            ids, before = ids[~near], before[~near]


def _link_damage(layout: Layout, start: int, lo: int, hi: int) -> list[Damage]:
    reason = "the link to the writer's next step is lost; `restore` and `copy` rebuild it"
    found = []
    with contextlib.suppress(DamageError):  # a file that is missing is named when its own chunk is scanned
        for ids, _ in lost_links(layout, start, lo, hi):
            ids = np.unique(ids)
            for run in np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1):
                found.append(Damage(range(int(run[0]), int(run[-1]) + 1), NEXT, reason))
    return found


def scan_all(
    layout: Layout,
    spans: Iterable[range],
    start: int,
    linked_until: int = 0,
    progress: Callable[[int], object] | None = None,
) -> list[Damage]:
    """`scan` the chunks that hold the ids in `spans`, several at a time, and report on the ids from `start` on.

    The links to the steps before `linked_until` are checked too.
    """

    def one(run: tuple[int, int, int]) -> tuple[int, list[Damage]]:
        _, first, after = run
        try:
            damage = list(scan(layout, first, after))
        except DamageError as error:
            damage = error.damage
        damage = damage or _link_damage(layout, start, first, min(after, linked_until))
        return after - max(first, start), clip(damage, start, after)

    found = []
    chunks = (run for ids in spans for run in runs(ids.start - ids.start % layout.split, ids.stop, layout.split))
    for count, damage in threaded_map(one, chunks):
        found += damage
        if progress:
            progress(count)
    return found


def _scan_chunk(layout: Layout, first: int, stop: int) -> list[Damage]:
    stored = read_range(layout.stepped[CHECK], first, stop)
    lasts = np.flatnonzero(stored)
    bounds, sums = np.append(first, lasts + first + 1), stored[lasts]
    blocks = np.flatnonzero(np.diff(bounds[:-1] // max(1, _BLOCK_BYTES // layout.step_bytes), prepend=-1)).tolist()
    damage = []
    for a, b in pairwise([*blocks, len(sums)]):
        damage += _scan_block(layout, bounds[a : b + 1], sums[a:b])
    if bounds[-1] < stop:
        damage.append(Damage(range(int(bounds[-1]), stop), None, "no checksum covers them"))
    return damage


def _scan_block(layout: Layout, bounds: Array, sums: Array) -> list[Damage]:
    edges: list[int] = bounds.tolist()
    try:
        found = _recompute(layout, bounds)
    except OSError as error:
        if not isinstance(error, DamageError) and error.errno not in (errno.EIO, errno.ESTALE):
            raise
        if (half := len(sums) // 2) > 0:
            return _scan_block(layout, bounds[: half + 1], sums[:half]) + _scan_block(
                layout, bounds[half:], sums[half:]
            )
        cause = error.damage[0] if isinstance(error, DamageError) else Damage(range(0), None, str(error))
        return [cause._replace(ids=range(*edges))]
    wrong = np.flatnonzero(np.maximum(np.array(found, np.uint64), 1) != sums).tolist()
    return [Damage(range(edges[at], edges[at + 1]), None, "the checksum does not match") for at in wrong]


def _recompute(layout: Layout, bounds: Array) -> list[int]:
    lo, hi = int(bounds[0]), int(bounds[-1])
    if len(bounds) - 1 == hi - lo and not layout.pools and not any(column.sharded for column in layout.checked):
        # A piece a step, as `add` makes them: lay the rows side by side, and hash each in one call.
        rows = np.concatenate([read_range(c, lo, hi).reshape(hi - lo, -1).view(np.uint8) for c in layout.checked], 1)
        return list(map(xxh3_64_intdigest, rows.view(f"V{rows.shape[1]}").ravel().tolist(), range(lo, hi)))
    parts = [_part(column, bounds) for column in layout.checked]
    for pool in layout.pools:
        ends = np.append(end_before(pool, lo), read_range(pool.end, lo, hi)[bounds[1:] - lo - 1])
        if (ends[1:] < ends[:-1]).any() or ends[-1] > hi * pool.frames.width:
            raise pool.end.damaged(lo // layout.split, "points outside its chunk")
        parts.append(_part(pool.frames, ends))
    return checksums(parts, bounds[:-1].tolist())


def _part(column: Column, bounds: Array) -> Part:
    lo, hi = int(bounds[0]), int(bounds[-1])
    if not column.sharded:
        return as_bytes(read_range(column, lo, hi)), ((bounds - lo) * column.row_bytes).tolist()
    stored = [read_stored(column, *run) for run in runs(lo, hi, column.split)]
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(offsets) for _, offsets in stored)]))
    return b"".join(data for data, _ in stored), offsets[bounds - lo].tolist()


def _referring_to(layout: Layout, damage: list[Damage], first: int, stop: int) -> list[Damage]:
    """The sound steps that share a frame with a damaged piece."""
    if not (damage and layout.pools):
        return []
    named = np.zeros(stop - first, bool)
    for found in damage:
        named[found.ids.start - first : found.ids.stop - first] = True
    more = []
    for pool in layout.pools:
        # Step `k` stored the frames from `ends[k - 1]` up to `ends[k]`.
        # A damaged end is cut down to the next one, so that it hides no other step's frames.
        ends = np.minimum.accumulate(np.maximum(read_range(pool.end, first, stop), 0)[::-1])[::-1]
        for name in pool.members:
            refs = read_range(layout.stepped[name], first, stop).reshape(stop - first, -1)
            suspect = named.take(ends.searchsorted(refs, "right"), mode="clip").any(axis=1) & ~named
            reason = "shares a frame with a damaged step"
            more += [Damage(range(first + at, first + at + 1), name, reason) for at in np.flatnonzero(suspect).tolist()]
    return more


def clip(damage: Iterable[Damage], start: int, stop: int) -> list[Damage]:
    """The part of `damage` that lies in the ids `[start, stop)`."""
    clipped = (found._replace(ids=range(max(found.ids.start, start), min(found.ids.stop, stop))) for found in damage)
    return [found for found in clipped if found.ids]


def describe(damage: Sequence[Damage]) -> str:
    more = f"; and {len(damage) - 10} more" if len(damage) > 10 else ""
    return "; ".join(map(str, damage[:10])) + more


def merge(damage: Sequence[Damage]) -> list[Damage]:
    """Join neighbouring runs that have one cause."""
    merged: dict[tuple[str | None, str], list[range]] = {}
    for ids, field, reason in sorted(damage, key=lambda found: found.ids.start):
        spans = merged.setdefault((field, reason), [])
        if spans and ids.start <= spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(ids.stop, spans[-1].stop))
        else:
            spans.append(ids)
    found = [Damage(ids, *cause) for cause, spans in merged.items() for ids in spans]
    return sorted(found, key=lambda one: one.ids.start)
