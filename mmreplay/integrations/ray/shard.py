"""The actor that serves one shard, and the messages that it takes and returns."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Array
from ...batch import Batch, Rows
from ...buffer import ReplayBuffer
from ...errors import NotEnoughStepsError, StoreNotFoundError
from ...internals import Internals
from ...prioritized import Prioritized
from ...sampling.draw import View
from ...schema.names import flatten, nest
from ...store.meta import Meta
from ...writer import VectorWriter
from . import disks
from .calls import ShardUnavailableError
from .journal import Journal
from .masses import Masses, masses_of


class Parcel(NamedTuple):
    """Steps that one writer sends to one shard in one call."""

    offset: int
    """How many steps the writer sent to this shard before these."""
    steps: dict[str, Array]
    envs: Array
    """The number of each step's environment."""
    ends_episode: Array
    """For each step, whether `end_episode` ended its episode after it."""
    ended_before: list[int]
    """The environments whose episodes end before these steps."""


class Query(NamedTuple):
    """The options of a `sample` that are the same for every shard."""

    replace: bool
    fields: tuple[str, ...] | None
    view: View | None
    priority: tuple[float, float] | None
    """The `alpha` and `eps` of a `Prioritized`, or None to draw uniformly."""


class Answer(NamedTuple):
    """What a shard returns from `sample`."""

    mass: float
    """The shard's share of a batch is in proportion to this.

    It is the number of steps, or their total mass if they are drawn by priority. If there are several shards, only the
    steps at which the view fits count.
    """
    num_steps: int
    """The number of live steps that are not hidden."""
    rows: Rows | None = None
    """None if no rows were asked for, or if they could not be drawn."""
    row_masses: Array | None = None
    """The mass of each row, if they were drawn by priority."""
    error: str = ""
    """The message of the `NotEnoughStepsError`, if the shard met one."""


class Shard:
    """The actor that has one shard's store open. Ray runs one of its methods at a time.

    All ids here are the store's own, without the number of the shard. A `writer` is the id of one `Channel`.
    """

    def __init__(self, root: str, family: disks.Family, shard: int) -> None:
        self._path = disks.shard_path(root, shard)
        self._is_only_shard = family.shards == 1
        self._journal = Journal(f"{os.path.dirname(self._path)}/.shard-{shard:03}.journal")
        self._buf = ReplayBuffer(self._path, mode="r+")
        if self._buf.attrs.get(disks.NOTE) != family.note_of(shard):
            raise StoreNotFoundError(f"{self._path} is no longer shard {shard} of this buffer")
        self._journal.recover(self._buf.stop)
        self._local_writers: dict[int, VectorWriter] = {}  # one for each remote writer
        self._masses = Masses(self._buf)
        self._last_batch: Batch | None = None
        self._last_request: tuple[int, tuple[str, ...] | None] | None = None  # the count and fields that it can serve

    def ids(self) -> range:
        """The live ids. The keeper also calls this as its ping."""
        return self._buf.ids

    def status(self) -> dict[str, Any]:
        return {"path": self._path, "pid": os.getpid(), "ids": self._buf.ids}

    # Writing

    def join(self, writer: int, layout: Meta) -> None:
        """Register a writer. If the store has had no step, give it the `layout` that the keeper fixed for all."""
        if not self._buf.stop:  # only opening a store can declare these
            ReplayBuffer(self._path, split=layout.split, schema=layout.fields, ends=layout.ends, mode="r+").close()
        self._journal.join(writer)

    def append(self, writer: int, num_envs: int, parcel: Parcel) -> int:
        """Store those steps of `parcel` that are not stored yet, and return how many of the writer's steps are stored.

        If an earlier parcel is missing, nothing is stored, and the count tells the writer to send both again.
        """
        count = self._journal.counts.get(writer)
        if count is None:
            raise ShardUnavailableError(f"the host of {self._path} has restarted, and may have lost unflushed steps")
        if writer not in self._local_writers:
            self._local_writers[writer] = self._buf.vector_writer(num_envs)
        local_writer = self._local_writers[writer]
        skip = count - parcel.offset  # how many of the parcel's steps are stored already; negative after a gap
        if skip == 0 and parcel.ended_before:
            local_writer.end_episode(np.isin(np.arange(num_envs), parcel.ended_before))
        if 0 <= skip < len(parcel.envs):
            steps = nest({name: rows[skip:] for name, rows in parcel.steps.items()})
            length = len(parcel.envs) - skip
            stop_before = self._buf.stop
            self._journal.begin_append(writer, stop_before, length)
            try:
                local_writer.extend(steps, parcel.envs[skip:], ended=parcel.ends_episode[skip:])
            finally:  # an append that fails may have stored some of its steps
                self._journal.set_count(writer, count + min(self._buf.stop - stop_before, length))
        return self._journal.counts[writer]

    def leave(self, writer: int) -> None:
        """End a writer's open episodes, and forget the writer."""
        local_writer = self._local_writers.pop(writer, None)
        if local_writer is not None:
            local_writer.end_episode()
        self._journal.leave(writer)

    # Sampling

    def sample(self, query_fields: tuple[Any, ...], count: int, seed: int) -> Answer:
        """Draw `count` rows, and report the shard's mass. With a `count` of 0, it only reports the mass.

        The `Query` comes as a plain tuple, which Ray serializes faster.
        """
        query = Query(*query_fields)
        selector = None
        if query.priority:
            alpha, eps = query.priority
            selector = Prioritized(self._buf, alpha, beta=0, eps=eps)  # the handle computes the weights over all shards
        num_steps = self._masses.count_steps()
        mass = selector.total_mass() if selector else num_steps
        if mass and hasattr(query.view, "fits") and not self._is_only_shard:
            try:
                mass = self._masses.where_view_fits(query.view, selector, mass)
            except NotEnoughStepsError as error:
                return Answer(0, num_steps, error=str(error))
        if not count:
            return Answer(mass, num_steps)
        try:
            batch = self._draw(query, selector, count, np.random.default_rng(seed))
        except NotEnoughStepsError as error:
            return Answer(mass, num_steps, error=str(error))
        row_masses = masses_of(selector, batch.ids) if selector else None
        return Answer(mass, num_steps, _rows_of(batch), row_masses)

    def _draw(self, query: Query, selector: Prioritized | None, count: int, rng: np.random.Generator) -> Batch:
        # Ray has copied the last batch by now, and filling its arrays again is faster than filling fresh memory.
        request = (count, query.fields)
        out = self._last_batch if query.view is None and request == self._last_request else None
        batch = self._buf.sample(
            count, replace=query.replace, fields=query.fields, selector=selector, view=query.view, out=out, rng=rng
        )
        is_reusable = query.view is None and not batch.lengths  # views and ragged rows give batches of other shapes
        self._last_batch = batch
        self._last_request = request if is_reusable else None
        return batch

    # These pass a call on to the store

    def get(self, ids: Array, fields: tuple[str, ...] | None, view: View | None) -> Rows:
        return _rows_of(self._buf.get(ids, fields=fields, view=view))

    def update(self, ids: Array, values: Mapping[str, Array]) -> None:
        self._buf.update(ids, values)

    def set_priorities(self, ids: Array, priorities: Array, largest: float) -> None:
        """Set priorities, and give new steps at least `largest`, the largest that the caller has set on any shard."""
        Prioritized(self._buf).update(ids, priorities)
        Internals(self._buf).raise_initial_priority(largest)

    def priorities(self, ids: Array) -> Array:
        return Prioritized(self._buf).priorities(ids)

    def flush(self) -> None:
        self._buf.flush()

    def close(self) -> None:
        self._buf.close()
        self._journal.close()


def _rows_of(batch: Batch) -> Rows:
    return flatten(batch), batch.extras()
