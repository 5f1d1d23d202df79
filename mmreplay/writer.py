"""Writers: each is one stream of episodes, or one stream for each environment of a vector."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np
import numpy.typing as npt

from ._util.arrays import Array
from .errors import SchemaError
from .schema.labels import as_labels
from .schema.leaves import parts_of
from .schema.values import as_array, as_ids, count_steps, picked_rows
from .store.store import Store
from .store.streams import Streams


class _Owner(Protocol):
    def writer(self) -> "Writer": ...
    def vector_writer(self, num_envs: int) -> "VectorWriter": ...


class _BaseWriter:
    def __init__(self, store: Store, count: int, owner: _Owner) -> None:
        self._store, self._count = store, count
        self._streams = Streams(store, count)
        self._owner = owner  # a buffer closes when it is dropped, so its writers keep it alive

    def close(self) -> None:
        """End the open episodes, as the end of a `with` block does. The buffer stays open."""
        if not self._store.closed:
            self._streams.end_episodes(range(self._count))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Writer(_BaseWriter):
    """One stream of episodes. Get one from `ReplayBuffer.writer`."""

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> int:
        """Store one step.

        Parameters
        ----------
        step : dict, optional
            A value for each field. Nested dicts make groups of fields.
        **fields
            More fields, as keywords.

        Returns
        -------
        int
            The id of the step.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its value does not fit. Nothing is stored.
        """
        return self._streams.add(fields if step is None else with_keywords(step, fields) if fields else step)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> range:
        """Store consecutive steps.

        Parameters
        ----------
        steps : dict, optional
            An array for each field, whose leading axis is time.
        **fields
            More fields, as keywords.

        Returns
        -------
        range
            The ids of the steps.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its values do not fit. Nothing is stored.
        """
        return self._streams.extend(with_keywords(steps, fields))

    def end_episode(self, /, **labels: Any) -> None:
        """Make the next step the first of a new episode.

        An episode that no flag has ended counts as "finished" if it is given labels, and as "cut short" if not.

        Parameters
        ----------
        **labels
            Bools, numbers or text, as for `ReplayBuffer.label`. They go to the latest episode, even if a flag has just
            ended it.

        Raises
        ------
        SchemaError
            If a label has a reserved name or the wrong type. Nothing is changed, and the episode stays open.
        NotEnoughStepsError
            If there are labels, and this writer has had no step yet.
        """
        end_episodes(self._streams, np.zeros(1, np.int64), (), labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._owner.writer, ()


class VectorWriter(_BaseWriter):
    """A stream of episodes for each environment of a vector. Get one from `ReplayBuffer.vector_writer`."""

    def add(
        self, steps: Mapping[str, Any] | None = None, /, *, where: npt.ArrayLike | None = None, **fields: Any
    ) -> Array:
        """Store one step for each environment.

        Parameters
        ----------
        steps : dict, optional
            An array for each field, whose leading axis runs over all environments.
        where : array of bool, optional
            The environments whose steps to store. The other rows are ignored, and need not be valid.
        **fields
            More fields, as keywords.

        Returns
        -------
        ndarray
            An id for each environment, or -1 where it was left out.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its values do not fit. Nothing is stored.
        """
        given, count = with_keywords(steps, fields) if fields or steps is None else steps, self._count
        picked = None if where is None else pick_envs(where, count)
        if picked is None or len(picked) == count:
            first = self._streams.try_to_add_each(given, None)
            if first < 0:
                first = self._add_slowly(given, np.arange(count))
            return np.arange(first, first + count)
        first = self._streams.try_to_add_each(given, picked) if len(picked) else -1
        if first < 0:
            first = self._add_slowly(given, picked)
        ids = np.empty(count, np.int64)  # `np.full` takes twice as long
        ids.fill(-1)
        ids[picked] = np.arange(first, first + len(picked))
        return ids

    def _add_slowly(self, given: Any, picked: Array) -> int:
        """Store steps of any kind, or say what is wrong with them. Returns the first id, if there is one."""
        leaves = pick_steps(self._streams.leaves_of(given), picked, self._count)
        try:
            return self._streams.append(leaves, picked).start if len(picked) else -1
        except SchemaError as error:
            if len(picked) < self._count:
                error.add_note(f"This counts only the {len(picked)} of the {self._count} rows that where= picks.")
            raise

    def extend(self, steps: Mapping[str, Any], envs: npt.ArrayLike, *, ended: npt.ArrayLike | None = None) -> range:
        """Store the steps of several environments, interleaved in any way.

        Parameters
        ----------
        steps : dict
            An array for each field, with a row for each step.
        envs : array of int
            The number of each step's environment.
        ended : array of bool, optional
            Steps that end their episodes even though no flag says so.

        Returns
        -------
        range
            The ids of the steps.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its values do not fit. Nothing is stored.
        ValueError
            If `envs` or `ended` has another length than the steps, or names no environment.
        """
        session, leaves, owners = self._store.writing(), self._streams.leaves_of(steps), as_ids(envs)
        count = count_steps(leaves)
        if owners.shape != (count,) or (count and not 0 <= owners.min() <= owners.max() < self._count):
            raise ValueError(
                f"got envs={owners!r:.60} of shape {owners.shape}, expected {count} numbers below {self._count}: one "
                "for each step. Steps with the axes (time, envs) must first be reshaped to (time * envs)"
            )
        if ended is not None and np.shape(ended) != (count,):
            raise ValueError(f"got ended= of shape {np.shape(ended)}, expected {count} bools")
        if not count:
            return range(session.stop, session.stop)
        return self._streams.append(
            leaves, np.ascontiguousarray(owners), None if ended is None else np.asarray(ended, bool)
        )

    def end_episode(self, /, where: npt.ArrayLike | None = None, **labels: Any) -> None:
        """End the open episodes, as `Writer.end_episode` does.

        Parameters
        ----------
        where : array of bool, optional
            The environments whose episodes to end. By default, all.
        **labels
            One value for all, or one for each environment. Those of the others are ignored, and need not be valid.
        """
        end_episodes(self._streams, pick_envs(where, self._count), (self._count,), labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._owner.vector_writer, (self._count,)


def end_episodes(streams: Streams, picked: Array, shape: tuple[int, ...], labels: Mapping[str, Any]) -> None:
    """End the episodes of the streams `picked`. Each label is a single value, or has `shape`."""
    if labels and len(picked):
        streams.finish_episodes(picked.tolist(), as_labels(labels, shape, picked))
    else:
        streams.end_episodes(picked.tolist())


def streams_of(writer: _BaseWriter) -> Streams:
    """The internal side of a writer, for other parts of this package."""
    return writer._streams


def with_keywords(step: Mapping[str, Any] | None, fields: dict[str, Any]) -> Mapping[str, Any]:
    """Join the fields that a caller gave as a dict with those given as keywords."""
    if step is None:
        return fields
    if not fields:
        return step
    step = parts_of(step)
    if twice := fields.keys() & step:
        raise SchemaError(f"got the fields {sorted(twice)} twice, in the dict and as keywords")
    return {**step, **fields}


def pick_envs(where: npt.ArrayLike | None, count: int) -> Array:
    """The numbers of the environments that the mask `where` picks, out of `count`."""
    if where is None:
        return np.arange(count)
    mask = where if type(where) is np.ndarray else as_array("where", where)
    if mask.dtype.kind != "b" or mask.shape != (count,):
        raise ValueError(f"got where= of dtype {mask.dtype} and shape {mask.shape}, expected {count} bools")
    return mask.nonzero()[0]


def pick_steps(leaves: dict[str, Any], picked: Array, count: int) -> dict[str, Any]:
    """Given a row for each of `count` environments, return the rows of those `picked`."""
    if (rows := count_steps(leaves)) != count:
        raise SchemaError(f"field {next(iter(leaves))!r} got {rows} rows, expected {count}: one an environment")
    if len(picked) == count:
        return leaves
    return {name: picked_rows(name, value, picked) for name, value in leaves.items()}
