"""One writer's steps on their way to one shard."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.seeds import random_int64
from ...schema.field import Field
from ...schema.jpeg import JPEG
from ...schema.kinds import kind_of, step_bytes
from .calls import Away, Cluster, result_of
from .shard import Parcel

_MAX_PARCEL_BYTES = 4 << 20
_LEAST_STEP_BYTES = 8  # what a step is taken to need if its fields of fixed size need less


def is_plain(field: Field) -> bool:
    """Whether the field's rows are sent as one array of numbers. Other rows are objects, whose sizes vary."""
    return kind_of(field).has_fixed_size and field.codec != JPEG


class Channel:
    """Gathers steps into parcels, sends them to a shard, and keeps each parcel until the shard has acknowledged it.

    The *open parcel* is the one that is being filled. The mutex of the `Outbox` guards every call.

    Attributes
    ----------
    stored : int
        How many steps the shard has acknowledged.
    in_flight : deque
        The parcels that were sent and are not yet acknowledged, oldest first, each with its remote call.
    """

    def __init__(self, cluster: Cluster, shard: int, num_envs: int, max_steps: int) -> None:
        layout = cluster.layout()
        self._cluster = cluster
        self._shard = shard
        self._schema = layout.fields
        self._num_envs = num_envs
        self._varying = [name for name, field in self._schema.items() if not is_plain(field)]
        self._plain_bytes = step_bytes(self._schema, self._schema.keys() - self._varying)
        self._parcel_steps = max(1, min(max_steps, _MAX_PARCEL_BYTES // max(_LEAST_STEP_BYTES, self._plain_bytes)))
        self._writer_id = random_int64()  # the shard's journal counts this channel's steps under this id
        self._accepted = 0  # how many steps have been put into the channel
        self.stored = 0
        self.in_flight: collections.deque[tuple[Parcel, Any]] = collections.deque()
        self._ended_before: set[int] = set()  # the environments whose episodes end before the open parcel
        self._has_unsent_ends = False
        self._open_parcel()
        cluster.ask_each([shard], lambda _, actor: actor.join.remote(self._writer_id, layout))

    def _open_parcel(self) -> None:
        """Begin an empty parcel. It needs new arrays, because the last one may have to be sent again."""
        size = self._parcel_steps
        self._filled = 0
        self._varying_bytes = 0
        self._limit = size  # it is lowered if rows of varying size fill the parcel sooner
        self._envs = np.empty(size, np.int32)
        self._ends_episode = np.zeros(size, bool)
        self._steps = {
            name: np.empty(size, object) if field.codec == JPEG else kind_of(field).empty(size)
            for name, field in self._schema.items()
        }
        self._byte_views: list[Array] = []  # made by the first `put_packed`

    @property
    def room(self) -> int:
        """How many more steps fit into the open parcel."""
        return self._limit - self._filled

    @property
    def pending(self) -> int:
        """How many steps the shard has not acknowledged yet."""
        return self._accepted - self.stored

    def put(self, steps: Mapping[str, Array], rows: range | Array, envs: Array) -> int:
        """Copy as many of some `rows` of `steps` as fit into the open parcel, and return how many that was.

        The parcel must have room. `envs` has the environment of every row of `steps`.
        """
        rows = rows[: self.room]
        if self._varying:
            rows = rows[: self._count_fitting(steps, rows)]
        source = slice(rows.start, rows.stop) if isinstance(rows, range) else rows  # a slice saves a copy
        into = slice(self._filled, self._filled + len(rows))
        for name, target in self._steps.items():
            target[into] = steps[name][source]
        for name in self._varying:
            _copy_arrays_within(self._steps[name][into])
        self._envs[into] = envs[source]
        self._filled = into.stop
        self._accepted += len(rows)
        return len(rows)

    def _count_fitting(self, steps: Mapping[str, Array], rows: range | Array) -> int:
        """Count rows of varying size until they fill the parcel's bytes. If they do, the parcel takes no more."""
        for count, row in enumerate(rows, 1):
            self._varying_bytes += sum(_size(steps[name][row]) for name in self._varying)
            if self._varying_bytes + (self._filled + count) * self._plain_bytes >= _MAX_PARCEL_BYTES:
                self._limit = self._filled + count
                return count
        return len(rows)

    def put_packed(self, rows: list[bytes]) -> None:
        """The fast path of `put` for one step of environment 0, given as the bytes of each field."""
        if not self._byte_views:
            self._envs[self._filled :] = 0
            self._byte_views = [_rows_as_bytes(array) for array in self._steps.values()]
        for target, data in zip(self._byte_views, rows, strict=True):
            target[self._filled] = data
        self._filled += 1
        self._accepted += 1

    def end_episode(self, env: int) -> None:
        """End an environment's episode after its newest step, whether or not that step has been sent."""
        rows = np.flatnonzero(self._envs[: self._filled] == env)
        if rows.size:
            self._ends_episode[rows[-1]] = True
        else:
            self._ended_before.add(env)
            self._has_unsent_ends = True

    @property
    def has_unsent(self) -> bool:
        """Whether there are steps or ends of episodes that `send` has not sent yet."""
        return bool(self._filled) or self._has_unsent_ends

    def send(self) -> None:
        """Send the open parcel, without waiting for an answer."""
        count = self._filled
        parcel = Parcel(
            offset=self._accepted - count,
            steps={name: rows[:count] for name, rows in self._steps.items()},
            envs=self._envs[:count],
            ends_episode=self._ends_episode[:count],
            ended_before=sorted(self._ended_before),
        )
        self.in_flight.append(self._call_append(parcel))
        self._has_unsent_ends = False
        # The shard finds lost parcels by counting steps, so it would not notice the loss of an empty one. The ends
        # that an empty parcel carries are therefore kept, and sent again with the next.
        if count:
            self._ended_before = set()
            self._open_parcel()

    def _call_append(self, parcel: Parcel) -> tuple[Parcel, Any]:
        actor = self._cluster.actors[self._shard]
        return parcel, actor.append.remote(self._writer_id, self._num_envs, parcel)

    def await_oldest(self, deadline: float) -> None:
        """Wait until the oldest parcel in flight is acknowledged.

        If it was lost, every parcel in flight is sent again. The shard skips the steps that it already has.
        """
        while True:
            parcel, call = self.in_flight[0]
            count = result_of(call, deadline)
            if isinstance(count, Away):
                self._cluster.wait_to_retry({self._shard: count}, deadline)
            elif count >= parcel.offset + len(parcel.envs):
                self.stored = max(self.stored, count)
                self.in_flight.popleft()
                return
            self.in_flight = collections.deque(self._call_append(parcel) for parcel, _ in self.in_flight)

    def leave(self, deadline: float | None) -> None:
        """Tell the shard to end this channel's episodes and to forget it. With a `deadline`, wait for the answer."""
        call = self._cluster.actors[self._shard].leave.remote(self._writer_id)
        if deadline is not None:
            with contextlib.suppress(ValueError):  # a shard that is closed has ended the episodes already
                result_of(call, deadline)


def _copy_arrays_within(rows: Array) -> None:
    """Replace the ragged rows and the frames in an object array by copies, since the caller may change them."""
    for at, row in enumerate(rows):
        if isinstance(row, np.ndarray):
            rows[at] = row.copy()


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, tuple) or value.dtype == object:
        return sum(map(_size, value))
    return int(value.nbytes)


def _rows_as_bytes(array: Array) -> Array:
    """A view of `array` with one opaque element for each row, so that a row can be assigned from `bytes`."""
    return array.reshape(len(array), -1).view(f"V{array[0].nbytes}")[:, 0]
