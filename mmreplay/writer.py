"""Writers: each is a stream of episodes, or one for each environment of a vector."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from .errors import SchemaError
from .schema.field import Array, Field, flatten
from .schema.packing import pack_leaves, packer
from .schema.values import as_array, as_ids, conform_steps, count_steps, infer
from .store.append import Appender
from .store.session import Session
from .store.store import Store
from .store.stream import Stream


def merged(step: Mapping[str, Any] | None, fields: dict[str, Any]) -> Mapping[str, Any]:
    """A step given as a dict, as keywords, or as both."""
    if step is None or not fields:
        return fields if step is None else step
    if twice := fields.keys() & step:
        raise SchemaError(f"got the fields {sorted(twice)} twice, in the dict and as keywords")
    return {**step, **fields}


def ended_by(block: Mapping[str, Any], ends: Sequence[str], count: int) -> Array:
    ended = np.zeros(count, bool)
    for name in ends:
        np.logical_or(ended, block[name].reshape(count), out=ended)
    return ended


class _Streams:
    _appender: Appender

    def __init__(self, store: Store, count: int, owner: object) -> None:
        self._store, self._count = store, count
        self._owner = owner  # a buffer closes when it is dropped, so a writer that was handed out holds on to it
        self._session: Session | object = object()
        self._streams: list[Stream] = []
        self._lost_steps: dict[int, int] = {}
        """For `copy`: the streams whose first episode had lost steps from its start, and how many."""

    def _bind(self, leaves: Mapping[str, Any], count: int | None) -> None:
        """Start new streams: at the first step, and after a fork, a `clear` or a `restore`."""

        def first_schema(declared: Mapping[str, Field]) -> dict[str, Field]:
            schema = infer(leaves, declared, leading=count is not None)
            if count is None:  # a step that is refused must not fix the schema
                pack_leaves(schema, leaves)
            else:
                conform_steps(leaves, schema, count)
            return schema

        session = self._store.writing()
        self._appender = appender = session.appender(first_schema)
        self._pack = packer(appender.layout.fields, appender.meta.ends or ())
        self._streams, self._session = [Stream() for _ in range(self._count)], session
        while self._lost_steps:
            at, count = self._lost_steps.popitem()
            self._streams[at].resume(count)

    def _conform(self, leaves: Mapping[str, Any], count: int) -> tuple[dict[str, Any], Array]:
        if self._session is not self._store.session:
            self._bind(leaves, count)
        block = conform_steps(leaves, self._appender.layout.fields, count)
        return block, ended_by(block, self._appender.meta.ends or (), count)

    def _end(self, streams: Sequence[Stream]) -> None:
        self._store.require_open()
        if self._session is self._store.session:
            for stream in streams:
                if stream.position:
                    self._appender.end_episode(stream)

    def close(self) -> None:
        """End the open episodes, as the end of a `with` block does. The buffer stays open."""
        if not self._store.closed:
            self._end(self._streams)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Writer(_Streams):
    """One stream of episodes, from `ReplayBuffer.writer`."""

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> int:
        """Store one step, and return its id."""
        return self._add(fields if step is None else merged(step, fields) if fields else step)

    def _add(self, step: Mapping[str, Any]) -> int:
        if self._session is not self._store.session:
            self._store.writing()
            self._bind(flatten(step), None)
        rows, ended = self._pack(step)
        return self._appender.add(self._streams[0], rows, ended)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> range:
        """Store consecutive steps, whose leading axis is time, and return their ids."""
        session, leaves = self._store.writing(), flatten(merged(steps, fields))
        if not (count := count_steps(leaves)):
            return range(session.stop, session.stop)
        block, ended = self._conform(leaves, count)
        return self._appender.extend(self._streams, block, ended)

    def end_episode(self) -> None:
        """Make the next step the first of a new episode. One that no flag has ended counts as cut short."""
        self._end(self._streams)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._owner.writer, ()  # type: ignore[attr-defined]


class VectorWriter(_Streams):
    """A stream of episodes for each environment, from `ReplayBuffer.vector_writer`."""

    def add(
        self, steps: Mapping[str, Any] | None = None, /, *, where: npt.ArrayLike | None = None, **fields: Any
    ) -> Array:
        """Store a step for each environment, or for those that the mask `where` picks.

        The leading axis of each field runs over all environments. Returns an id for each, or -1 if it was left out.
        """
        self._store.writing()
        leaves, picked = pick_steps(flatten(merged(steps, fields)), where, self._count)
        ids = np.full(self._count, -1)
        if picked:
            block, ended = self._conform(leaves, len(picked))
            stored = self._appender.extend([self._streams[at] for at in picked], block, ended)
            ids[picked] = np.arange(stored.start, stored.stop)
        return ids

    def extend(self, steps: Mapping[str, Any], envs: npt.ArrayLike, *, ended: npt.ArrayLike | None = None) -> range:
        """Store steps in any interleaving, and return their ids. `envs` has the number of each step's environment.

        The mask `ended` ends episodes where no flag does.
        """
        session, leaves, owners = self._store.writing(), flatten(steps), as_ids(envs)
        count = count_steps(leaves)
        if owners.shape != (count,) or (count and not 0 <= owners.min() <= owners.max() < self._count):
            raise ValueError(f"got envs={owners!r:.60}, expected {count} numbers below {self._count}")
        if ended is not None and np.shape(ended) != (count,):
            raise ValueError(f"got ended= of shape {np.shape(ended)}, expected {count} bools")
        if not count:
            return range(session.stop, session.stop)
        block, flagged = self._conform(leaves, count)
        streams = [self._streams[at] for at in (owners[:1] if (owners == owners[0]).all() else owners).tolist()]
        ids = self._appender.extend(streams, block, flagged if ended is None else flagged | np.asarray(ended, bool))
        for stream in dict.fromkeys(streams) if ended is not None else ():
            if not stream.position and not flagged[stream.last - ids.start]:
                self._appender.end_episode(stream)
        return ids

    def end_episode(self, where: npt.ArrayLike | None = None) -> None:
        """End the episode of every environment, or of those that the mask `where` picks."""
        self._end([self._streams[at] for at in pick_envs(where, self._count) if self._streams])

    def __reduce__(self) -> tuple[Any, ...]:
        return self._owner.vector_writer, (self._count,)  # type: ignore[attr-defined]


def pick_envs(where: npt.ArrayLike | None, count: int) -> list[int]:
    if where is None:
        return list(range(count))
    mask = as_array("where", where)
    if mask.dtype != bool or mask.shape != (count,):
        raise ValueError(f"got where= of dtype {mask.dtype} and shape {mask.shape}, expected {count} bools")
    picked: list[int] = np.flatnonzero(mask).tolist()
    return picked


def pick_steps(leaves: dict[str, Any], where: npt.ArrayLike | None, count: int) -> tuple[dict[str, Any], list[int]]:
    """From a row for each of `count` environments, the rows and the numbers of those that the mask picks."""
    picked = pick_envs(where, count)
    if (rows := count_steps(leaves)) != count:
        raise SchemaError(f"field {next(iter(leaves))!r} got {rows} rows, expected {count}: one an environment")
    if len(picked) < count:  # what was left out need not be valid
        leaves = {name: _rows(name, value, picked) for name, value in leaves.items()}
    return leaves, picked


def _rows(name: str, value: Any, picked: list[int]) -> Any:
    return [value[at] for at in picked] if isinstance(value, list | tuple) else as_array(name, value)[picked]
