"""The public writers. They check steps in the caller's process, and hand them to an `Outbox`."""

import atexit
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy.typing as npt

from ..._util.arguments import whole_number
from ..._util.arrays import Array
from ...errors import ClosedError
from ...schema.leaves import leaves_of
from ...schema.packing import Packer
from ...schema.values import count_steps
from ...writer import pick_envs, pick_steps, with_keywords
from .calls import Cluster
from .checks import StepChecker
from .outbox import Outbox


class _BaseWriter:
    """What both writers share."""

    _instances: ClassVar["weakref.WeakSet[_BaseWriter]"] = weakref.WeakSet()

    def __init__(self, cluster: Cluster, num_envs: int, batch_steps: int, max_in_flight: int) -> None:
        self._cluster = cluster
        self._num_envs = num_envs
        self._limits = whole_number(batch_steps, "batch_steps"), whole_number(max_in_flight, "max_in_flight")
        self._outbox = Outbox(cluster, num_envs, *self._limits)
        self._checker: StepChecker | None = None  # made at the first step
        self._packer: Packer | None = None  # that of the checker
        self._instances.add(self)

    @property
    def closed(self) -> bool:
        """Whether the writer has been closed."""
        return self._outbox.closed

    @property
    def stored(self) -> int:
        """How many steps the shards have acknowledged."""
        return self._outbox.stored

    @property
    def in_doubt(self) -> int:
        """How many steps were given up after an error. Each of them is stored once or not at all."""
        return self._outbox.in_doubt

    def _require_open(self) -> None:
        if self._outbox.closed:
            raise ClosedError(f"this writer to {self._cluster.root} is closed")

    def _check(self, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> tuple[dict[str, Array], Array]:
        """As `StepChecker.check`."""
        self._require_open()
        if self._checker is None:
            self._checker = StepChecker(self._cluster, leaves, leading)
            self._packer = self._checker.packer
        return self._checker.check(leaves, leading)

    def _end_episodes(self, where: npt.ArrayLike | None, labels: Mapping[str, Any]) -> None:
        self._require_open()
        if labels:
            raise NotImplementedError(
                f"got the labels {list(labels)}, but a sharded buffer takes none. Store them as fields of the steps, "
                "or open a shard's folder as a ReplayBuffer, and label its episodes there"
            )
        self._outbox.end_episodes(pick_envs(where, self._num_envs).tolist())

    def flush(self) -> None:
        """Wait until the shards have acknowledged every step. On a closed writer it does nothing.

        An acknowledged step can be sampled, and survives a kill of any process. To make it survive a power cut too,
        call `ShardedReplayBuffer.flush`.

        Raises
        ------
        ShardUnavailableError
            If a shard did not answer in time, now or in the background. `in_doubt` counts the steps that were given up.
        OSError
            If a shard's disk is full or fails. Steps are given up in the same way.
        """
        self._outbox.flush()

    def close(self) -> None:
        """Flush, and end the open episodes.

        This also happens at the end of a `with` block, when the writer is dropped, and at exit.

        Raises
        ------
        ShardUnavailableError, OSError
            As for `flush`. The other shards still get their steps, and the writer is closed.
        """
        self._outbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_outbox"):  # it is missing if the constructor has raised
            self._outbox.close_without_caller()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._cluster, self._num_envs, *self._limits)


@atexit.register
def _close_all() -> None:
    for writer in list(_BaseWriter._instances):
        writer._outbox.close_without_caller()


class ShardedWriter(_BaseWriter):
    """One stream of episodes into a sharded buffer. Get one from `ShardedReplayBuffer.writer`.

    Unlike a `Writer`, it sends its steps in batches, and its calls return no ids: a step gets its id when it reaches
    its shard. `flush` waits for that. A pickled copy is a new writer with the same options.

    `add` and `extend` raise `ShardUnavailableError` if a shard does not answer in time. The error may concern the steps
    of earlier calls. Its notes and `in_doubt` say how many steps were given up, and the writer can still be used.

    `add`, `extend` and `end_episode` raise `ClosedError` after `close`.
    """

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Store one step. It is checked and copied now, and sent later, so no id is returned.

        Parameters
        ----------
        step : dict, optional
            A value for each field. Nested dicts make groups of fields.
        **fields
            More fields, as keywords.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its value does not fit. Nothing is stored.
        ShardUnavailableError, OSError
            If this or an earlier call's steps cannot be delivered, as for `flush`.
        """
        given = with_keywords(step, fields)
        packer, outbox = self._packer, self._outbox
        if packer is None or outbox.closed:
            checked, ended = self._check(leaves_of(given), ())
            outbox.extend(checked, ended)
        else:
            rows, ended_bytes = packer.step(given) or packer.any_step(given)
            outbox.add_packed(rows, ended_bytes[0])

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Store consecutive steps. They are checked and copied now, and may be sent later, so no ids are returned.

        Parameters
        ----------
        steps : dict, optional
            An array for each field, whose leading axis is time.
        **fields
            More fields, as keywords.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its values do not fit. Nothing is stored.
        ShardUnavailableError, OSError
            If this or an earlier call's steps cannot be delivered, as for `flush`.
        """
        leaves = leaves_of(with_keywords(steps, fields), many=True)
        count = count_steps(leaves)
        if count:
            checked, ended = self._check(leaves, (count,))
            self._outbox.extend(checked, ended)

    def end_episode(self, /, **labels: Any) -> None:
        """As `Writer.end_episode`. The shard learns of it with the next batch that is sent.

        Parameters
        ----------
        **labels
            Are refused with `NotImplementedError`.
        """
        self._end_episodes(None, labels)


class ShardedVectorWriter(_BaseWriter):
    """A stream of episodes for each environment of a vector. Get one from `ShardedReplayBuffer.vector_writer`.

    It sends steps and reports failures as a `ShardedWriter` does. Unlike a `VectorWriter`, it has no `extend`.
    """

    def add(
        self, steps: Mapping[str, Any] | None = None, /, *, where: npt.ArrayLike | None = None, **fields: Any
    ) -> None:
        """Store one step for each environment. They are checked and copied now, and sent later, so no ids are returned.

        Parameters
        ----------
        steps : dict, optional
            An array for each field, whose leading axis runs over all environments.
        where : array of bool, optional
            The environments whose steps to store. The other rows are ignored, and need not be valid.
        **fields
            More fields, as keywords.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its values do not fit. Nothing is stored.
        ValueError
            If `where` does not have one bool for each environment.
        ShardUnavailableError, OSError
            If this or an earlier call's steps cannot be delivered, as for `flush`.
        """
        envs = pick_envs(where, self._num_envs)
        leaves = pick_steps(leaves_of(with_keywords(steps, fields), many=True), envs, self._num_envs)
        if len(envs):
            checked, ended = self._check(leaves, (len(envs),))
            self._outbox.add_each(checked, ended, envs)

    def end_episode(self, /, where: npt.ArrayLike | None = None, **labels: Any) -> None:
        """End the open episodes. Each shard learns of it with the next batch that is sent.

        Parameters
        ----------
        where : array of bool, optional
            The environments whose episodes to end. By default, all.
        **labels
            Are refused with `NotImplementedError`.

        Raises
        ------
        ValueError
            If `where` does not have one bool for each environment.
        """
        self._end_episodes(where, labels)
