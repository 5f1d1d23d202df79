"""The actor that serves one shard, and the messages that it takes and returns."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from ...batch import Batch, Rows
from ...buffer import Internals, ReplayBuffer
from ...errors import NotEnoughStepsError, StoreNotFoundError
from ...kernel.tree import mass_of
from ...prioritized import Prioritized
from ...sampling.draw import View, stride_of
from ...sampling.steps import Steps
from ...sampling.window import Window
from ...schema.field import Array, flatten, nest
from ...store.meta import Meta
from ...writer import VectorWriter
from . import disks
from .calls import ShardUnavailableError
from .journal import Journal

_PROBES = 8192  # steps tried for an estimate of where a view fits: enough for about 1% if it fits at half of them
_MAX_DRIFT = 0.01  # an estimate is made again once the steps or the mass have changed by this fraction
_CACHED_ESTIMATES = 16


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

    It is the number of live steps, or their total mass if they are drawn by priority. If there are several shards, only
    the steps at which the view fits count.
    """
    live_steps: int
    rows: Rows | None = None
    """None if no rows were asked for, or if they could not be drawn."""
    row_masses: Array | None = None
    """The mass of each row, if they were drawn by priority."""
    error: str = ""
    """The message of the `NotEnoughStepsError`, if the shard met one."""


class _Estimate(NamedTuple):
    """The fraction of a shard's mass at which a view fits, and the shard's stop and mass when it was estimated."""

    fraction: float = 0.0
    stop: int = 0
    mass: float = 0.0


class _Fits(NamedTuple):
    """A view that reads no field. It sets the batch's `valid` to whether another view fits at each id."""

    view: Any

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        return {}, {"valid": np.asarray(self.view.fits(steps, ids), bool)}


def _starts(view: View | None) -> Window | None:
    """If the view has a stride: one that fits at all the steps that this stride does not skip."""
    stride = stride_of(view)
    return Window(1, stride=stride) if stride > 1 else None


def _masses(selector: Prioritized, ids: Array | range) -> Array:
    return mass_of(selector.priorities(ids), selector.alpha, selector.eps)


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
        self._estimates: dict[bytes, _Estimate] = {}  # by pickled view and priority, least recently used first
        self._last_batch: Batch | None = None
        self._last_batch_form: object = None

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
        buf = self._buf
        query = Query(*query_fields)
        rng = np.random.default_rng(seed)
        selector = None
        if query.priority:
            alpha, eps = query.priority
            selector = Prioritized(buf, alpha, beta=0, eps=eps)  # the handle computes the weights, over all shards
        mass: float = selector.total_mass() if selector else len(buf)
        if mass and hasattr(query.view, "fits") and not self._is_only_shard:
            if starts := _starts(query.view):  # few probes would find those steps, so their mass is summed exactly
                mass = (selector or Prioritized(buf, alpha=0)).total_mass(starts)
            try:
                mass *= self._fitting_fraction(query, selector, mass)
            except NotEnoughStepsError as error:
                return Answer(0, len(buf), error=str(error))
        if not count:
            return Answer(mass, len(buf))
        try:
            batch = self._draw(query, selector, count, rng)
        except NotEnoughStepsError as error:
            return Answer(mass, len(buf), error=str(error))
        row_masses = _masses(selector, batch.ids) if selector else None
        return Answer(mass, len(buf), (flatten(batch), batch.extras()), row_masses)

    def _draw(self, query: Query, selector: Prioritized | None, count: int, rng: np.random.Generator) -> Batch:
        # Ray has copied the last batch by now, and filling its arrays again is faster than filling fresh memory.
        form = None if query.view else (count, query.fields)
        out = self._last_batch if form and form == self._last_batch_form else None
        batch = self._buf.sample(
            count, replace=query.replace, fields=query.fields, selector=selector, view=query.view, out=out, rng=rng
        )
        self._last_batch = batch
        self._last_batch_form = form if form and not batch.lengths else None
        return batch

    def _fitting_fraction(self, query: Query, selector: Prioritized | None, mass: float) -> float:
        """The fraction of `mass` at which the view fits, from a recent estimate or else from a new one.

        Raises `NotEnoughStepsError` if the view fits nowhere.
        """
        buf = self._buf
        key = cloudpickle.dumps((query.view, query.priority))  # type: ignore[no-untyped-call]
        estimate = self._estimates.pop(key, _Estimate())
        if abs(buf.stop - estimate.stop) > _MAX_DRIFT * len(buf) or abs(mass - estimate.mass) > _MAX_DRIFT * mass:
            estimate = _Estimate(self._probe(query.view, selector), buf.stop, mass)
        self._estimates[key] = estimate
        if len(self._estimates) > _CACHED_ESTIMATES:
            del self._estimates[next(iter(self._estimates))]
        return estimate.fraction

    def _probe(self, view: View | None, selector: Prioritized | None) -> float:
        """Estimate the fraction of the mass at which `view` fits. In a small store every step is tried."""
        buf = self._buf
        ids: Array | range = buf.ids
        if starts := _starts(view):
            drawing = selector or Prioritized(buf, alpha=0)
            ids = buf.sample(_PROBES, selector=drawing, fields=(), view=starts).ids
        elif len(ids) > _PROBES:
            ids = buf.sample(_PROBES, selector=selector, fields=()).ids
        fits = buf.get(ids, fields=(), view=_Fits(view)).valid
        assert fits is not None
        # Ids that were drawn are in proportion to their masses already, but the whole range is not.
        weights = _masses(selector, ids) if selector and isinstance(ids, range) else None
        fraction = float(np.average(fits, weights=weights))
        if fraction:
            return fraction
        buf.sample(1, selector=selector, fields=(), view=view)  # raises if the view fits nowhere
        return 0.5 / _PROBES  # it fits somewhere, but too rarely for the probes to find

    # These pass a call on to the store

    def get(self, ids: Array, fields: tuple[str, ...] | None, view: View | None) -> Rows:
        batch = self._buf.get(ids, fields=fields, view=view)
        return flatten(batch), batch.extras()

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
