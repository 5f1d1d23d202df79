"""Reading a whole store in the order of its ids, a block at a time, so that memory stays bounded."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from ..batch import Batch, Rows
from ..errors import NotLiveError
from ..sampling.steps import Steps
from ..schema.kinds import kind_of, step_bytes
from ..schema.names import flatten
from ..schema.ragged import as_objects, unpad
from .readable import Readable

BLOCK_BYTES = 8 << 20
_ID_BYTES = 8
_BOOKKEEPING_BYTES = 64

Keep = Callable[[range], Array | None]
"""Takes live ids, and gives a mask of those that count: in the subset, and not hidden. None stands for all."""


class Block(NamedTuple):
    """Consecutive steps, by flat field name, and a mask of those that are the last of their episodes."""

    fields: dict[str, Array]
    last: Array

    def cut(self, part: slice | Array) -> "Block":
        """The block of the steps that `part` picks."""
        return Block({name: rows[part] for name, rows in self.fields.items()}, self.last[part])

    def by_episode(self) -> Iterator["Block"]:
        """The block in parts, each of which has steps of only one episode."""
        edges = [0, *(np.flatnonzero(self.last[:-1]) + 1).tolist(), len(self.last)]
        return (self.cut(slice(lo, hi)) for lo, hi in itertools.pairwise(edges))


def block_rows(bytes_of_a_step: int) -> int:
    """How many steps of that size make a block."""
    return max(1, BLOCK_BYTES // (bytes_of_a_step + _BOOKKEEPING_BYTES))


class _Sizes:
    """A view that gives the size of each row in place of the row."""

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        return steps.sizes(ids, fields), {}


class _Files(NamedTuple):
    """A view that gives some JPEG fields as their files."""

    names: Collection[str]

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        rows = steps.read(ids, [name for name in fields if name not in self.names])
        rows |= steps.read(ids, [name for name in fields if name in self.names], decode=False)
        return {name: rows[name] for name in fields}, {}


def true_sizes(buf: Readable, ids: Array | range, fields: Iterable[str]) -> dict[str, Array]:
    """The bytes of each row, for those of the fields whose rows vary in size."""
    schema = buf.schema
    varying = [name for name in fields if not kind_of(schema[name]).has_fixed_size]
    return flatten(buf.get(ids, fields=varying, view=_Sizes())) if varying else {}


def cut_by_size(
    buf: Readable, ids: Array | range, fields: Iterable[str], block_bytes: int = BLOCK_BYTES
) -> list[slice]:
    """Cut a block further if its rows of varying size would take more than `block_bytes`, even once they are padded."""
    sizes = list(true_sizes(buf, ids, fields).values())
    if not sizes or not len(ids):
        return [slice(0, len(ids))]
    parts, first = [], 0
    while first < len(ids):
        at_most = block_bytes // max(1, sum(int(some[first]) for some in sizes)) + 1
        longest = np.sum([np.maximum.accumulate(some[first : first + at_most]) for some in sizes], axis=0)
        count = max(1, int(np.count_nonzero(longest * np.arange(1, len(longest) + 1) <= block_bytes)))
        parts.append(slice(first, first + count))
        first += count
    return parts


def read_block(
    buf: Readable, ids: Array | range, fields: Iterable[str], files: Collection[str] = ()
) -> dict[str, Array]:
    """Read rows as `Steps.read` gives them. The JPEG fields in `files` are not decoded."""
    return unpadded_rows(buf.get(ids, fields=fields, view=_Files(files) if files else None))


def unpadded_rows(batch: Batch) -> dict[str, Array]:
    """The flat fields of a batch with one leading axis. A ragged one becomes an object array of its rows."""
    rows = flatten(batch)
    return rows | {name: as_objects(unpad(rows[name], lengths)) for name, lengths in batch.lengths.items()}


def in_order(
    buf: Readable,
    fields: Iterable[str],
    block_bytes: int,
    kept: int = 1,
    keep: Keep | None = None,
    *,
    ids: range | None = None,
    most_rows: int = 1 << 62,
    read: Callable[[Array | range], dict[str, Array]] | None = None,
) -> Iterator[tuple[Array | range, dict[str, Array]]]:
    """Yield the ids and rows of the live steps, or of `ids`, oldest first. Steps that expire meanwhile are skipped.

    Only the last `kept` blocks stay valid. Their arrays are reused, because fresh memory costs more than the read.
    That does not hold with `read`, which is then what reads the rows.
    """
    ids, names, schema = buf.ids if ids is None else ids, list(fields), buf.schema
    most = min(most_rows, max(1, block_bytes // (_ID_BYTES + step_bytes(schema, names))))
    size = 1 << (most.bit_length() - 1)
    used: collections.deque[Batch] = collections.deque(maxlen=kept)
    can_reuse = not any(schema[name].ragged for name in names)

    def read_into_spare(chosen: Array | range) -> dict[str, Array]:
        spare = used[0] if can_reuse and len(used) == kept and len(chosen) == len(used[0].ids) else None
        used.append(buf.get(chosen, fields=names, out=spare))
        return unpadded_rows(used[-1])

    first, parts = ids.start, collections.deque[range]()
    while first < ids.stop:
        try:
            if not parts:
                whole = range(first, min(first + size, ids.stop))
                parts.extend(whole[cut] for cut in cut_by_size(buf, whole, names, block_bytes))
            part = parts.popleft()
            mask = keep(part) if keep else None
            chosen = part if mask is None or mask.all() else np.flatnonzero(mask) + part.start
            rows = (read or read_into_spare)(chosen) if len(chosen) else None
        except NotLiveError:
            oldest = buf.start
            if oldest <= first:
                raise
            # Skip twice as far as the writers have come, or they would overtake the next block too.
            first = max(oldest, min(2 * oldest - first, ids.stop - 1))
            parts.clear()
        else:
            if rows is not None:
                yield chosen, rows
            first = part.stop
