"""Reading a whole store in the order of its ids, a block at a time, so that memory stays bounded."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..batch import Batch
from ..errors import NotLiveError
from ..schema.field import Array, flatten
from ..schema.kinds import step_bytes
from .readable import Readable

BLOCK_BYTES = 8 << 20
_ID_BYTES = 8
_BOOKKEEPING_BYTES = 64


class Block(NamedTuple):
    """Consecutive steps, by flat field name, and a mask of those that are the last of their episodes."""

    fields: dict[str, Array]
    last: Array

    def cut(self, part: slice | Array) -> "Block":
        """The block of the steps that `part` picks."""
        return Block({name: rows[part] for name, rows in self.fields.items()}, self.last[part])


def block_rows(bytes_of_a_step: int) -> int:
    """How many steps of that size make a block."""
    return max(1, BLOCK_BYTES // (bytes_of_a_step + _BOOKKEEPING_BYTES))


def in_order(
    buf: Readable, fields: Iterable[str], block_bytes: int, kept: int = 1
) -> Iterator[tuple[range, dict[str, Array]]]:
    """Yield the ids and rows of the steps that are live now, oldest first. Steps that expire meanwhile are skipped.

    Only the last `kept` blocks stay valid. Their arrays are reused, because fresh memory costs more than the read.
    """
    ids, names = buf.ids, list(fields)
    most = max(1, block_bytes // (_ID_BYTES + step_bytes(buf.schema, names)))
    size = 1 << (most.bit_length() - 1)
    used: collections.deque[Batch] = collections.deque(maxlen=kept)
    first = ids.start
    while first < ids.stop:
        part = range(first, min(first + size, ids.stop))
        spare = used[0] if len(used) == kept and len(part) == size else None
        try:
            batch = buf.get(part, fields=names, out=spare)
        except NotLiveError:
            oldest = buf.start
            if oldest <= first:
                raise
            # Skip twice as far as the writers have come, or they would overtake the next block too.
            first = max(oldest, min(2 * oldest - first, ids.stop - 1))
        else:
            used.append(batch)
            yield part, flatten(batch)
            first = part.stop
