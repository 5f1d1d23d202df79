"""Reading a whole store a block at a time, with the steps of each episode together."""

import functools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from .._util.arrays import Array, as_range_if_consecutive
from ..buffer import ReplayBuffer
from ..internals import Internals
from ..sampling.episodes import ids_before
from ..schema.kinds import step_bytes
from .blocks import Block, block_rows, cut_by_size, read_block

_IDS_AT_ONCE = 1 << 18


def by_episode(
    buf: ReplayBuffer, table: dict[str, Array], fields: Iterable[str] | None = None, files: Collection[str] = ()
) -> Iterator[Block]:
    """Yield the steps of the episodes in `table`, as `read_block` gives them.

    Raises `NotLiveError` if any has expired since the table was made.
    """
    schema = buf.schema
    names = list(schema if fields is None else fields)
    size = block_rows(step_bytes(schema, names))
    last_positions = table["length"].cumsum() - 1  # of each episode's last step, among all the steps yielded
    done = 0
    for ids in _regroup(_ids(buf, table, size), size):
        lo, hi = last_positions.searchsorted([done, done + len(ids)])
        last = np.zeros(len(ids), bool)
        last[last_positions[lo:hi] - done] = True
        done += len(ids)
        where = as_range_if_consecutive(ids)
        for part in cut_by_size(buf, where, names):
            yield Block(read_block(buf, where[part], names, files), last[part])


def _ids(buf: ReplayBuffer, table: dict[str, Array], size: int) -> Iterator[Array]:
    """Yield the ids of many episodes at a time, since following one takes about as long as following a thousand."""
    stops = table["length"].cumsum()
    starts = stops - table["length"]
    lo = 0
    while lo < len(stops):
        hi = max(lo + 1, int(stops.searchsorted(starts[lo] + _IDS_AT_ONCE, "right")))
        firsts, lasts, lengths = (table[column][lo:hi] for column in ("first_id", "last_id", "length"))
        if (lasts - firsts + 1 != lengths).any():  # interleaved with other episodes, or partly expired
            yield Internals(buf).read(functools.partial(ids_before, lasts=lasts, lengths=lengths))
        elif len(lengths) == 1:  # it may be too long to list at once
            for first in range(firsts[0], lasts[0] + 1, size):
                yield np.arange(first, min(first + size, lasts[0] + 1))
        else:
            yield np.repeat(firsts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        lo = hi


def _regroup(parts: Iterator[Array], size: int) -> Iterator[Array]:
    """Yield the same ids in arrays of `size`. The last may be shorter."""
    held, count = [], 0
    for part in parts:
        held.append(part)
        count += len(part)
        if count >= size:
            ids = np.concatenate(held)
            count %= size
            yield from ids[: len(ids) - count].reshape(-1, size)
            held = [ids[len(ids) - count :]]
    if count:
        yield np.concatenate(held)
