"""The live steps of an adapter's store as blocks of arrays, from which another store can be built.

`mmreplay.copy` will not do, since a pickle has no store to copy from, and hidden steps must keep their slots.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import NO_IDS, Array
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..bulk.blocks import block_rows, read_block
from ..bulk.copying import read_priorities
from ..bulk.streams import assign_streams
from ..internals import Internals
from ..prioritized import Prioritized
from ..sampling.steps import Steps
from ..schema.field import Field
from ..schema.kinds import step_bytes
from ..schema.names import nest
from ..store.log.labels import Entries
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


class StepBlock(NamedTuple):
    """Consecutive steps. Pickles name this class."""

    rows: dict[str, Array]
    """By flat field name."""
    streams: Array
    """The number of each step's stream."""
    last: Array
    """A mask of the steps that end their episodes, even if no flag says so."""
    priorities: Array | None = None
    """None gives the steps the priority of new ones."""

    @classmethod
    def of_one_stream(cls, rows: dict[str, Array], stream: int = 0) -> "StepBlock":
        """Steps whose episodes end only where their flags say."""
        count = len(next(iter(rows.values())))
        return cls(rows, np.full(count, stream), np.zeros(count, bool))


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
    blocks: Iterable[StepBlock]
    stream_count: int = 1
    lost_steps: tuple[tuple[int, int], ...] = ()
    """The streams whose first episode has expired in part, and how many steps it lacks."""
    labels: dict[str, Array] = field(default_factory=dict)
    """The values of each label, as `Internals.labels` gives them, for the episodes of `labelled_ids`."""
    labelled_ids: Array = field(default_factory=NO_IDS.copy)
    """The id that the newest step of each labelled episode gets in the new store."""

    def write(self, path: Path) -> None:
        """Create the store at `path`."""
        with ReplayBuffer(path, self.capacity, self.split, schema=self.schema, ends=self.ends) as new:
            writer = new.vector_writer(self.stream_count)
            streams_of(writer).lost_steps = dict(self.lost_steps)
            for block in self.blocks:
                ids = writer.extend(nest(block.rows), block.streams, ended=block.last)
                if block.priorities is not None:
                    Prioritized(new).update(ids, block.priorities)
            if self.labels:
                is_live = self.labelled_ids >= new.start
                first_ids = new.links(self.labelled_ids[is_live])["episode"]
                Internals(new).label({name: Entries(first_ids, some[is_live]) for name, some in self.labels.items()})
            new.attrs.update({**self.attrs, NOTES: {**self.attrs[NOTES], "offset": self.pushes - new.stop}})


def read_contents(buffer: ReplayBuffer, next_step: dict[str, Array] | None = None) -> Contents:
    """The contents of a store that nobody is adding to. The steps are read as `blocks` is iterated.

    `next_step` has the rows of one more step. It becomes the last block, and continues the newest episode if that is
    open.
    """
    if buffer.history:
        warn(f"the steps of {buffer.path} go into a new store without its history, which cannot be carried over")
    ids, meta, table = buffer.ids, Internals(buffer).meta(), buffer.episodes(hidden=True)
    streams, lost_steps = assign_streams(buffer, table, table) if ids else (np.zeros(1, int), {})
    newest_episode = int(table["last_id"].argmax()) if ids else 0
    ending_ids = table["last_id"].copy()
    if next_step is not None and ids and table["end"][newest_episode] == "open":
        ending_ids[newest_episode] = -1

    def blocks() -> Iterator[StepBlock]:
        size = block_rows(step_bytes(meta.fields)) if ids else 1
        for first in range(0, len(ids), size):
            some = ids[first : first + size]
            episodes = table["first_id"].searchsorted(buffer.links(some)["episode"])
            last = ending_ids[episodes] == np.arange(some.start, some.stop)
            rows = read_block(buffer, some, meta.fields)
            yield StepBlock(rows, streams[episodes], last, read_priorities(buffer, some))
        if next_step is not None:
            yield StepBlock.of_one_stream(next_step, int(streams[newest_episode]))

    contents = Contents(
        meta.capacity,
        meta.split,
        dict(meta.fields),
        meta.ends,
        dict(buffer.attrs),
        push_count(buffer) + (next_step is not None),
        blocks(),
        int(streams.max()) + 1,
        tuple(lost_steps.items()),
    )
    if buffer.labels:
        contents.labels = Internals(buffer).labels(table["first_id"])
        contents.labelled_ids = table["last_id"] - ids.start
    return contents
