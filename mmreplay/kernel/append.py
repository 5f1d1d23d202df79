"""Linking new steps to their streams, and writing a few of them to a chunk. The C code is in `append.c`.

These functions share some arguments:

- `streams` has three int64 for each stream: the row of the column "links" that its next step will get. They are the id
  of the episode's first step, the position in the episode, and the id of the stream's previous step or -1. If the
  position is 0, or there is no previous step, the next step gives the episode its own id.
- `owners` has the number of each step's stream. None stands for one step of each stream, in order.
- `ended` has a byte for each step, which is 1 if the step ends its episode.
- `first` is the id of the first new step, and `base` that of the first step of their chunk.
- `mark` is what the column "next" has for the newest step of a stream.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import kernel
from .arrays import Array

EPISODE, POSITION, PREV = range(3)  # the elements of a row of "links"
_SHORT_RUN = 24  # up to this many steps, a loop is faster than numpy

Put = Callable[[memoryview, Array | None, list[Any], bytes, int, float], bytes | None]
"""`put(streams, owners, rows, ended, first, priority)` writes steps to a chunk, given the bytes of each field's rows.

It returns the bytes that their checksum covers, and leaves the writing of that to the caller. If it returns None, it
has not changed the streams.
"""


def link(
    next_ids: Any, base: int, mark: int, streams: memoryview, owners: Array | None, ended: bytes, first: int
) -> tuple[Any, Any, int]:
    """Advance the streams, and link the previous steps to the new ones in `next_ids`, the chunk's column "next".

    Returns the bytes of the new rows of "links" and "next", and how many previous steps were left because they lie in
    other chunks.
    """
    if kernel.native and (linked := kernel.native.link(next_ids, base, mark, streams, owners, ended, first)):
        return linked
    if owners is not None and len(owners) > _SHORT_RUN and (len(streams) == 3 or (owners == owners[0]).all()):
        number = int(owners[0])
        return _link_run(next_ids, base, mark, streams[3 * number : 3 * number + 3], np.frombuffer(ended, bool), first)
    if len(ended) > _SHORT_RUN and (owners is None or (owners[1:] > owners[:-1]).all()):
        linked = _link_each(next_ids, base, mark, streams, owners, np.frombuffer(ended, bool), first)
        if linked:
            return linked
    links: list[int] = []
    new_next, left = array("q", [mark]) * len(ended), 0
    places = range(0, len(streams), 3) if owners is None else (3 * owners).tolist()
    for step, at, ends_episode in zip(range(first, first + len(ended)), places, ended, strict=True):
        position, prev = streams[at + POSITION], streams[at + PREV]
        if not position or prev < 0:
            streams[at] = step
        links += streams[at], position, prev
        streams[at + POSITION], streams[at + PREV] = 0 if ends_episode else position + 1, step
        if prev >= first:
            new_next[prev - first] = step
        elif prev >= base:
            next_ids[prev - base] = step
        elif prev >= 0:
            left += 1
    return array("q", links).tobytes(), new_next.tobytes(), left


def _link_run(
    next_ids: Any, base: int, mark: int, stream: memoryview, ended: Array, first: int
) -> tuple[Any, Any, int]:
    """`link`, for many steps of one stream."""
    count, (episode, position, prev) = len(ended), stream
    ids, links = np.arange(first, first + count), np.empty((count, 3), np.int64)
    # The steps are cut into episodes at `edges`. The first of those may continue the stream's open episode.
    edges = np.concatenate([[0], np.flatnonzero(ended[:-1]) + 1, [count]])
    links[:, EPISODE] = episodes = np.repeat(edges[:-1] + first, edges[1:] - edges[:-1])
    np.subtract(ids, episodes, out=links[:, POSITION])
    np.subtract(ids, 1, out=links[:, PREV])
    links[0, PREV] = prev
    if position:
        links[: edges[1], EPISODE] = first if prev < 0 else episode
        links[: edges[1], POSITION] += position
    stream[EPISODE], stream[PREV] = int(links[-1, EPISODE]), first + count - 1
    stream[POSITION] = 0 if ended[-1] else int(links[-1, POSITION]) + 1
    if prev >= base:
        next_ids[prev - base] = first
    ids += 1
    ids[-1] = mark
    return links.data.cast("B"), ids.data.cast("B"), int(0 <= prev < base)


def _link_each(
    next_ids: Any, base: int, mark: int, streams: memoryview, owners: Array | None, ended: Array, first: int
) -> tuple[Any, Any, int] | None:
    """`link`, for one step each of many streams. It declines unless all of their previous steps lie in this map."""
    table, picked = np.frombuffer(streams, np.int64).reshape(-1, 3), slice(None) if owners is None else owners
    links, ids = table[picked].copy(), np.arange(first, first + len(ended))
    position, prev = links[:, POSITION], links[:, PREV]
    if not isinstance(next_ids, memoryview) or prev.item(prev.argmin()) < base:
        return None
    np.frombuffer(next_ids, np.int64)[prev - base] = ids
    np.copyto(links[:, EPISODE], ids, where=position == 0)
    table[picked, EPISODE], table[picked, PREV] = links[:, EPISODE], ids
    table[picked, POSITION] = (position + 1) * ~ended
    return links.tobytes(), mark.to_bytes(8, "little", signed=True) * len(ended), 0


def native_putter(
    columns: Sequence[memoryview], base: int, mark: int, split: int, checked_fields: int, most_steps: int
) -> Put | None:
    """`columns` are the maps of "links", "check", "next", "priority" and the fields. The first few fields are checked.

    The function declines more than `most_steps`, and a stream whose previous step lies in another chunk.
    """
    return kernel.native.putter(tuple(columns), base, mark, split, checked_fields, most_steps)


_PUT = """
def bind(links, next_ids, priorities, {targets}, base, mark, link_earlier):
    def put(streams, owners, rows, ended, first, priority):
        if owners is not None or len(streams) > 3:
            return None
        row, position, prev, ({rows},) = first - base, streams[1], streams[2], rows
        if not position or prev < 0:
            streams[0] = first
        own_links = streams.tobytes()
        streams[1], streams[2] = 0 if ended[0] else position + 1, first
        links[row], {places}, next_ids[row], priorities[row] = own_links, {rows}, mark, priority
        if prev >= base:
            next_ids[prev - base] = first
        elif prev >= 0:
            link_earlier(prev, first)
        return join((own_links, {checked}))
    return put
"""


def step_putter(
    columns: Sequence[Any], base: int, mark: int, checked_fields: int, link_earlier: Callable[[int, int], None]
) -> Put:
    """The twin of `native_putter`, which declines all but a single step of a single stream.

    Its `columns` are "links", "next", "priority" and the fields, as objects that take `column[row] = value`. They need
    not be maps. It calls `link_earlier(previous id, new id)` if the previous step lies in another chunk.
    """
    put: Put = _generated_putter(len(columns) - 3, checked_fields)(*columns, base, mark, link_earlier)
    return put


@functools.cache
def _generated_putter(fields: int, checked_fields: int) -> Any:
    """The source is generated, because one assignment to all columns takes half the time of a loop over them."""

    def numbered(pattern: str, count: int = fields) -> str:
        return ", ".join(map(pattern.format, range(count)))

    names = {"targets": numbered("column{}"), "places": numbered("column{}[row]"), "rows": numbered("row{}")}
    namespace: dict[str, Any] = {"join": b"".join}
    exec(_PUT.format(**names, checked=numbered("row{}", checked_fields)), namespace)
    return namespace["bind"]
