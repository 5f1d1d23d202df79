"""Reading a whole store in bounded blocks, with each episode's steps together."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..batch import Batch
from ..buffer import ReplayBuffer
from ..errors import NotLiveError
from ..sampling.episodes import ids_before
from ..schema.field import Array, Field, flatten

BLOCK_BYTES = 8 << 20
_IDS_AT_ONCE = 1 << 18


class Block(NamedTuple):
    """Consecutive steps, by flat field name, and a mask of those that are the last of their episodes."""

    fields: dict[str, Array]
    last: Array

    def cut(self, part: slice | Array) -> "Block":
        return Block({name: rows[part] for name, rows in self.fields.items()}, self.last[part])


def row_bytes(field: Field) -> int:
    """Decoded. Text is guessed."""
    return math.prod(field.shape or ()) * (np.dtype(field.dtype).itemsize or 256)


def block_rows(step_bytes: int) -> int:
    return max(1, BLOCK_BYTES // (step_bytes + 64))


def by_episode(buf: ReplayBuffer, table: dict[str, Array], fields: Iterable[str] | None = None) -> Iterator[Block]:
    """The steps of the episodes in `table`. Raises `NotLiveError` if any has expired since the table was made."""
    schema = buf.schema
    names = list(schema if fields is None else fields)
    size, stops, done = block_rows(sum(row_bytes(schema[name]) for name in names)), table["length"].cumsum(), 0
    for ids in _regroup(_ids(buf, table, size), size):
        last = np.zeros(len(ids), bool)
        last[stops[stops.searchsorted(done, "right") : stops.searchsorted(done + len(ids), "right")] - done - 1] = True
        done += len(ids)
        where = range(ids[0], ids[-1] + 1) if (np.diff(ids) == 1).all() else ids
        yield Block(flatten(buf.get(where, fields=names)), last)


def _ids(buf: ReplayBuffer, table: dict[str, Array], size: int) -> Iterator[Array]:
    """Many episodes at a time, since following one takes about as long as following a thousand."""
    lasts, lengths = table["last_id"], table["length"]
    stops, lo = lengths.cumsum(), 0
    while lo < len(lengths):
        hi = max(lo + 1, int(stops.searchsorted(stops[lo] - lengths[lo] + _IDS_AT_ONCE, "right")))
        firsts, counts = table["first_id"][lo:hi], lengths[lo:hi]
        if (lasts[lo:hi] - firsts + 1 != counts).any():
            yield buf._read(functools.partial(ids_before, lasts=lasts[lo:hi], lengths=counts))
        elif hi == lo + 1:
            yield from (np.arange(at, min(at + size, lasts[lo] + 1)) for at in range(firsts[0], lasts[lo] + 1, size))
        else:
            yield np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        lo = hi


def _regroup(parts: Iterator[Array], size: int) -> Iterator[Array]:
    held, count = [], 0
    for part in parts:
        held.append(part)
        if (count := count + len(part)) >= size:
            ids, count = np.concatenate(held), count % size
            yield from ids[: len(ids) - count].reshape(-1, size)
            held = [ids[len(ids) - count :]]
    if count:
        yield np.concatenate(held)


def in_order(
    buf: ReplayBuffer, fields: Iterable[str], block_bytes: int, kept: int = 1
) -> Iterator[tuple[range, dict[str, Array]]]:
    """The steps that are live now, oldest first, less those that expire before their turn.

    Only the last `kept` blocks are good: fresh memory costs more than the read, so their arrays are filled again.
    """
    schema, ids, names = buf.schema, buf.ids, list(fields)
    size, lo = max(1, block_bytes // (8 + sum(row_bytes(schema[name]) for name in names))), ids.start
    size = 1 << size.bit_length() - 1
    spare: collections.deque[Batch] = collections.deque(maxlen=kept)
    while lo < ids.stop:
        part = range(lo, min(lo + size, ids.stop))
        try:
            batch = buf.get(part, fields=names, out=spare[0] if len(spare) == kept and len(part) == size else None)
        except NotLiveError:
            if (live := buf.ids).start <= lo:
                raise
            lo = max(live.start, min(2 * live.start - lo, ids.stop - 1))  # get ahead of the ring
        else:
            spare.append(batch)
            yield part, flatten(batch)
            lo = part.stop
