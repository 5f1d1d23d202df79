"""The live steps of an adapter's store as blocks of arrays, from which another store can be built."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..buffer import Internals, ReplayBuffer
from ..bulk.blocks import block_rows
from ..sampling.steps import Steps
from ..schema.field import Array, Field, flatten, nest
from ..schema.kinds import step_bytes
from ..writer import streams_of

NOTES = "classic"
"""The key in a store's `attrs` under which an adapter keeps its notes."""


def id_offset(buffer: ReplayBuffer) -> int:
    """What to add to a step's id to get the number of pushes before it. The ids of a rebuilt store start at 0 again."""

    def offset(steps: Steps) -> int:
        return steps.cached(id_offset, lambda: int(buffer.attrs[NOTES].get("offset", 0)))

    return Internals(buffer).read(offset)


def push_count(buffer: ReplayBuffer) -> int:
    """How many steps were ever pushed."""
    return buffer.stop + id_offset(buffer)


class Piece(NamedTuple):
    """Consecutive steps. Pickles name this class."""

    rows: dict[str, Array]
    """By flat field name."""
    streams: Array
    """The number of each step's stream."""
    last: Array
    """A mask of the steps that end their episodes, even if no flag says so."""


@dataclass
class Contents:
    """All that it takes to build a store. Pickles name this class."""

    capacity: int | None
    split: int | None
    schema: dict[str, Field]
    ends: tuple[str, ...] | None
    attrs: dict[str, Any]
    pushes: int
    """The number of pushes, of which the steps are the newest."""
    pieces: Iterable[Piece]
    stream_count: int = 1
    lost_steps: tuple[tuple[int, int], ...] = ()
    """The streams whose first episode has expired in part, and how many steps it lacks."""

    def write(self, path: Path) -> None:
        """Create the store at `path`."""
        with ReplayBuffer(path, self.capacity, self.split, schema=self.schema, ends=self.ends) as new:
            writer = new.vector_writer(self.stream_count)
            streams_of(writer).lost_steps = dict(self.lost_steps)
            for piece in self.pieces:
                writer.extend(nest(piece.rows), piece.streams, ended=piece.last)
            new.attrs.update({**self.attrs, NOTES: {**self.attrs[NOTES], "offset": self.pushes - new.stop}})


def read_contents(buffer: ReplayBuffer, next_step: dict[str, Array] | None = None) -> Contents:
    """The contents of a store that nobody is adding to. The steps are read as `pieces` is iterated.

    `next_step` has the rows of one more step. It becomes the last piece, and continues the newest open episode.
    """
    ids, meta, table = buffer.ids, Internals(buffer).meta(), buffer.episodes(hidden=True)
    first_ids, last_ids = table["first_id"], table["last_id"]
    # The episodes take the streams in turn. With this many, an episode has ended before its stream's next one starts.
    stream_count = int((first_ids.searchsorted(last_ids, "right") - np.arange(len(first_ids))).max(initial=1))
    newest = int(last_ids.argmax()) if ids else 0
    if next_step is not None and ids and table["end"][newest] == "open":
        last_ids = np.where(last_ids == ids[-1], -1, last_ids)
    expired = np.flatnonzero(table["expired"][:stream_count])
    lost = buffer.links(table["last_id"][expired])["position"] + 1 - table["length"][expired] if len(expired) else []

    def pieces() -> Iterator[Piece]:
        size = block_rows(step_bytes(meta.fields)) if ids else 1
        for first in range(0, len(ids), size):
            block = ids[first : first + size]
            episodes = first_ids.searchsorted(buffer.links(block)["episode"])
            last = last_ids[episodes] == np.arange(block.start, block.stop)
            yield Piece(flatten(buffer.get(block)), episodes % stream_count, last)
        if next_step is not None:
            yield Piece(next_step, np.array([newest % stream_count]), np.zeros(1, bool))

    return Contents(
        meta.capacity,
        meta.split,
        dict(meta.fields),
        meta.ends,
        dict(buffer.attrs),
        push_count(buffer) + (next_step is not None),
        pieces(),
        stream_count,
        tuple((int(stream), int(count)) for stream, count in zip(expired, lost, strict=True)),
    )
