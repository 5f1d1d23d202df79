"""The actor that serves one store."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from ...batch import Batch
from ...buffer import Internals, ReplayBuffer
from ...errors import NotEnoughStepsError, StoreNotFoundError
from ...prioritized import Prioritized
from ...sampling.draw import View
from ...sampling.steps import Steps
from ...sampling.tree import mass_of
from ...schema.field import Array, flatten, nest
from ...store.meta import Meta
from ...writer import VectorWriter
from . import disks
from .calls import ShardUnavailableError
from .journal import Journal

_PROBES = 8192
_DRIFT = 0.01

Rows = tuple[dict[str, Array], dict[str, Array]]
"""A batch in transit: its flat fields, and its attributes."""


class Parcel(NamedTuple):
    """A writer's steps for one shard. `offset` counts those that it sent there before."""

    offset: int
    steps: dict[str, Array]
    envs: Array
    last: Array
    cut: list[int]
    """The environments whose episodes end before these steps."""


class Query(NamedTuple):
    """`priority` is the alpha and the eps of a `Prioritized`."""

    replace: bool
    fields: tuple[str, ...] | None
    view: View | None
    priority: tuple[float, float] | None


class Answer(NamedTuple):
    """`mass` is what the shard's share of a batch goes by. `masses` are those of the rows, if drawn by priority."""

    mass: float
    steps: int
    rows: Rows | None = None
    masses: Array | None = None
    refusal: str = ""


class _Fits(NamedTuple):
    """A view that only says where another one fits."""

    view: Any

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        return {}, {"valid": np.asarray(self.view.fits(steps, ids), bool)}


def _masses(per: Prioritized, ids: Array | range) -> Array:
    return mass_of(per.priorities(ids), per.alpha, per.eps)


class Shard:
    def __init__(self, root: str, family: disks.Family, shard: int) -> None:
        self._path, self._alone = disks.shard_path(root, shard), family.shards == 1
        self._journal = Journal(f"{os.path.dirname(self._path)}/.shard-{shard:03}.journal")
        self._buf = ReplayBuffer(self._path, mode="r+")
        if self._buf.attrs.get(disks.NOTE) != {**family._asdict(), "index": shard}:
            raise StoreNotFoundError(f"{self._path} is no longer shard {shard} of this buffer")
        self._journal.recover(self._buf.stop)
        self._writers: dict[int, VectorWriter] = {}
        self._fractions: dict[bytes, tuple[int, float, float]] = {}
        self._spare: tuple[object, Batch | None] = None, None

    def ids(self) -> range:
        return self._buf.ids

    def status(self) -> dict[str, Any]:
        return {"path": self._path, "pid": os.getpid(), "ids": self._buf.ids}

    def join(self, writer: int, layout: Meta) -> None:
        if not self._buf.stop:  # declare what the keeper has fixed for all shards
            ReplayBuffer(self._path, split=layout.split, schema=layout.fields, ends=layout.ends, mode="r+").close()
        self._journal.join(writer)

    def append(self, writer: int, streams: int, parcel: Parcel) -> int:
        """Store what is new in `parcel`, unless an earlier one is lacking. Returns the writer's count of steps."""
        if (count := self._journal.counts.get(writer)) is None:
            raise ShardUnavailableError(f"the host of {self._path} has restarted, and may have lost unflushed steps")
        if (target := self._writers.get(writer)) is None:
            target = self._writers[writer] = self._buf.vector_writer(streams)
        if parcel.offset == count and parcel.cut:
            target.end_episode(np.isin(np.arange(streams), parcel.cut))
        if 0 <= (done := count - parcel.offset) < len(parcel.envs):
            steps, stop = nest({name: rows[done:] for name, rows in parcel.steps.items()}), self._buf.stop
            self._journal.announce(writer, stop, len(parcel.envs) - done)
            try:
                target.extend(steps, parcel.envs[done:], ended=parcel.last[done:])
            finally:
                self._journal.record(writer, count + min(self._buf.stop - stop, len(parcel.envs) - done))
        return self._journal.counts[writer]

    def leave(self, writer: int) -> None:
        if target := self._writers.pop(writer, None):
            target.end_episode()
        self._journal.leave(writer)

    def sample(self, parts: tuple[Any, ...], count: int, seed: int) -> Answer:
        """The `parts` of a `Query` travel as a plain tuple, which Ray packs sooner."""
        buf, query, rng = self._buf, Query(*parts), np.random.default_rng(seed)
        per = Prioritized(buf, query.priority[0], 0, query.priority[1]) if query.priority else None
        mass: float = per.total_mass() if per else len(buf)
        try:
            if mass and hasattr(query.view, "fits") and not self._alone:
                whole, mass = mass, 0  # and so it stays, if the view fits nowhere
                mass = whole * self._fraction(query, per, whole)
            if not count:
                return Answer(mass, len(buf))
            # Ray has copied the last batch away by now, and filling it again is quicker than fresh memory.
            key = None if query.view else (count, query.fields)
            out = self._spare[1] if key and key == self._spare[0] else None
            options: dict[str, Any] = {"replace": query.replace, "fields": query.fields, "view": query.view}
            batch = buf.sample(count, selector=per, out=out, rng=rng, **options)
        except NotEnoughStepsError as error:
            return Answer(mass, len(buf), refusal=str(error))
        self._spare = key, batch
        masses = _masses(per, batch.ids) if per else None
        return Answer(mass, len(buf), (flatten(batch), batch.extras()), masses)

    def _fraction(self, query: Query, per: Prioritized | None, mass: float) -> float:
        """How much of the mass lies where the view fits. It is estimated anew once the store has moved on a little."""
        buf, key = self._buf, cloudpickle.dumps((query.view, query.priority))  # type: ignore[no-untyped-call]
        stop, then, fraction = self._fractions.pop(key, (0, 0.0, 0.0))
        if abs(buf.stop - stop) > _DRIFT * len(buf) or abs(mass - then) > _DRIFT * mass:
            ids = buf.ids if len(buf) <= _PROBES else buf.sample(_PROBES, selector=per, fields=()).ids
            valid = buf.get(ids, fields=(), view=_Fits(query.view)).valid
            assert valid is not None
            weights = _masses(per, ids) if per and isinstance(ids, range) else None
            if not (fraction := float(np.average(valid, weights=weights))):
                buf.sample(1, selector=per, fields=(), view=query.view)  # raises, unless the probes all missed
            stop, then, fraction = buf.stop, mass, fraction or 0.5 / _PROBES
        self._fractions = {**dict(list(self._fractions.items())[-15:]), key: (stop, then, fraction)}
        return fraction

    def get(self, ids: Array, fields: tuple[str, ...] | None, view: View | None) -> Rows:
        batch = self._buf.get(ids, fields=fields, view=view)
        return flatten(batch), batch.extras()

    def update(self, ids: Array, values: Mapping[str, Array]) -> None:
        self._buf.update(ids, values)

    def set_priorities(self, ids: Array, priorities: Array, largest: float) -> None:
        Prioritized(self._buf).update(ids, priorities)
        Internals(self._buf).raise_initial_priority(largest)

    def priorities(self, ids: Array) -> Array:
        return Prioritized(self._buf).priorities(ids)

    def flush(self) -> None:
        self._buf.flush()

    def close(self) -> None:
        self._buf.close()
        self._journal.close()
