"""Writers that check steps in the caller's process, and send each episode to one shard."""

import atexit
import collections
import contextlib
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import ray

from ...errors import ClosedError, ReplayError
from ...schema.field import Array, Field, whole_number
from ...schema.first_step import settle
from ...schema.flags import Flags
from ...schema.jpeg import JPEG, JpegBytes, encode
from ...schema.leaves import leaves_of
from ...schema.packing import Packer
from ...schema.plain import checked_rows, plain_rows, with_defaults
from ...schema.ragged import as_objects
from ...schema.values import check_names, count_steps
from ...store.meta import Meta
from ...writer import merged, pick_envs, pick_steps
from .calls import Away, Cluster, ShardWarning, this_node
from .channel import Channel, is_plain

_SEND_SECONDS = 0.5  # how often the parcels that are not full are sent
_AVOID_SECONDS = 5  # after a failure on a shard, for how long the writer asks for leases on others


def _checked_steps(
    leaves: Mapping[str, Any], schema: Mapping[str, Field], leading: tuple[int, ...]
) -> dict[str, Array]:
    """Cast steps to the schema, as arrays with one leading axis. `leading` is `(count,)`, or `()` for a single step.

    Any value that a shard would refuse raises here, where the error reaches the call that caused it.
    """
    leaves = with_defaults(leaves, schema, leading)
    check_names(leaves, schema)
    steps = {}
    for name, field in schema.items():
        rows = steps[name] = checked_rows(name, field, leaves[name], leading)
        if field.text:
            plain_rows(name, field, rows)  # raises if the text is not valid Unicode
        elif field.codec == JPEG:
            steps[name] = as_objects([_jpeg_row(field, row) for row in rows])
    return steps


def _jpeg_row(field: Field, row: Any) -> Any:
    """Encoding here spares the network and the shard. Only the shard knows which frames of a pool are new, though."""
    assert field.shape is not None and field.quality is not None
    return row if field.pool or isinstance(row, JpegBytes) else encode(row.tobytes(), field.shape, field.quality)


class _Streams:
    """What both writers share: a stream of episodes for each environment, and a channel to each shard in use.

    New episodes begin on the shard of the current lease. An episode stays on its shard even after the lease has run
    out, and the keeper is told of that overrun when the writer asks for the next lease.

    A background thread sends the steps of a writer that is not being called. `_mutex` keeps the two threads apart.
    """

    _instances: ClassVar["weakref.WeakSet[_Streams]"] = weakref.WeakSet()
    closed = True  # so that `__del__` does nothing if the constructor has raised
    """Whether the writer has been closed."""

    def __init__(self, cluster: Cluster, count: int, batch_steps: int, max_in_flight: int) -> None:
        self._batch_steps = whole_number(batch_steps, "batch_steps")
        self._max_in_flight = whole_number(max_in_flight, "max_in_flight")
        self._cluster = cluster
        self._num_envs = count
        self._mutex = threading.RLock()
        self._layout = Meta()  # comes from the keeper at the first step
        self._channels: dict[int, Channel] = {}  # by shard
        self._episode_shards: list[int | None] = [None] * count  # the shard of each environment's open episode
        self._leased_shard: int | None = None
        # For each shard, the steps written beyond the lease. It is negative while the lease has steps left.
        self._overruns = collections.Counter[int]()
        self._avoid_until: dict[int, float] = {}  # by shard
        self._accepted = 0  # the steps that `_put` has put into channels
        self._stored_by_old_channels = 0
        self._in_doubt = 0
        self._background_error: BaseException | None = None  # is raised by the caller's next write, flush or close
        self._next_send = time.monotonic() + _SEND_SECONDS
        self.closed = False
        self._instances.add(self)
        reference = weakref.ref(self)
        threading.Thread(target=_send_in_background, args=[reference], name="mmreplay-writer", daemon=True).start()

    @property
    def stored(self) -> int:
        """How many steps the shards have acknowledged."""
        channels = list(self._channels.values())  # a copy, since the background thread may drop one
        return self._stored_by_old_channels + sum(channel.stored for channel in channels)

    @property
    def in_doubt(self) -> int:
        """How many steps were given up after an error. Each of them is stored once or not at all."""
        return self._in_doubt

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"this writer to {self._cluster.root} is closed")

    # Checking steps

    def _check(self, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> tuple[dict[str, Array], Array]:
        """Return the result of `_checked_steps`, and a mask of the steps at which a flag ends the episode."""
        self._require_open()
        if not self._layout.fixed:
            layout = self._fetch_layout(leaves, leading)
            self._flags, self._layout = Flags(layout.fields, layout.ends or ()), layout
        steps = _checked_steps(leaves, self._layout.fields, leading)
        count = leading[0] if leading else 1
        self._flags.warn_of_nan(steps)
        return steps, self._flags.ended(steps, count)

    def _fetch_layout(self, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> Meta:
        """Get the buffer's layout from the keeper. If no step has fixed it yet, propose the schema of these steps."""
        layout: Meta = self._cluster.ask_keeper("layout", None)
        if not layout.fixed:
            proposal = settle(leaves, leading, layout.fields, layout.ends)
            layout = self._cluster.ask_keeper("layout", proposal)
        return layout

    # Choosing shards

    def _shard_for(self, env: int) -> int:
        """The shard of an environment's open episode. If it has none, one begins on the leased shard."""
        shard = self._episode_shards[env]
        if shard is None:
            shard = self._leased_shard
            if shard is None or self._overruns[shard] >= 0:
                shard = self._renew_lease()
            self._episode_shards[env] = shard
        return shard

    def _renew_lease(self) -> int:
        """Get a new lease, open a channel to its shard unless there is one, and return the shard."""
        shard, actor, steps = self._ask_for_lease()
        self._cluster.actors[shard] = actor
        self._overruns[shard] = -steps
        if shard not in self._channels:
            with self._drop_channel_on_error(shard):
                self._channels[shard] = Channel(self._cluster, shard, self._layout, self._num_envs, self._batch_steps)
        self._leased_shard = shard
        return shard

    def _ask_for_lease(self) -> tuple[int, Any, int]:
        """Give up the current lease, and call `Keeper.lease` until it grants one or the time is up."""
        cluster = self._cluster
        deadline = cluster.deadline()
        while True:
            overruns = dict(self._overruns)
            self._overruns = collections.Counter()
            self._leased_shard = None
            avoided = [shard for shard, until in self._avoid_until.items() if time.monotonic() < until]
            lease: tuple[int, Any, int] | None = cluster.ask_keeper(
                "lease", this_node(), overruns, avoided, deadline=deadline
            )
            if lease:
                return lease
            if not avoided:
                every_shard = dict.fromkeys(range(len(cluster.actors)), Away("it is away"))
                cluster.wait_to_retry(every_shard, deadline)
            self._avoid_until.clear()  # a shard that has failed lately is better than none

    def _end_episodes(self, envs: list[int]) -> None:
        with self._mutex:
            for env in envs:
                shard = self._episode_shards[env]
                if shard is not None:
                    self._channels[shard].end_episode(env)
                    self._episode_shards[env] = None

    # Sending

    def _put(self, shard: int, steps: dict[str, Array], rows: range | Array, envs: Array) -> None:
        """Put some `rows` of `steps` into a shard's channel. `envs` has the environment of every row of `steps`."""
        channel = self._channels[shard]
        done = 0
        while done < len(rows):
            if not channel.room:
                self._send(channel)
            part = rows[done : done + channel.room]
            part = part[: channel.make_room(steps, part)]
            index = slice(part.start, part.stop) if isinstance(part, range) else part  # a slice saves a copy
            channel.put(steps, index, envs[part])
            done += len(part)
            self._overruns[shard] += len(part)
            self._accepted += len(part)

    def _send(self, channel: Channel) -> None:
        """Send a channel's open parcel, once fewer than `max_in_flight` parcels are in flight to all shards."""
        deadline = self._cluster.deadline()
        while sum(len(other.in_flight) for other in self._channels.values()) >= self._max_in_flight:
            busiest = max(self._channels, key=lambda shard: len(self._channels[shard].in_flight))
            self._await_oldest(busiest, deadline)
        channel.send()

    def _send_what_is_due(self) -> None:
        """Send the full parcels. Every `_SEND_SECONDS`, wait for those in flight, and send partial ones too."""
        self._raise_background_error()
        is_time = time.monotonic() > self._next_send
        if is_time:
            self._await_all()
            self._next_send = time.monotonic() + _SEND_SECONDS
        for channel in list(self._channels.values()):
            is_due = channel.has_unsent if is_time else not channel.room
            if is_due:
                self._send(channel)

    def _send_and_await_all(self) -> None:
        for channel in list(self._channels.values()):
            if channel.has_unsent:
                self._send(channel)
        self._await_all()

    def _await_all(self) -> None:
        deadline = self._cluster.deadline()
        for shard, channel in list(self._channels.items()):
            while channel.in_flight:
                self._await_oldest(shard, deadline)

    def _await_oldest(self, shard: int, deadline: float) -> None:
        with self._drop_channel_on_error(shard):
            self._channels[shard].await_oldest(deadline)

    # Failures

    @contextlib.contextmanager
    def _drop_channel_on_error(self, shard: int) -> Iterator[None]:
        """If the block fails, give up the steps that the shard has not acknowledged, and avoid the shard for a while.

        The environments whose episodes were on it begin new episodes at their next steps. The error is raised again.
        """
        try:
            yield
        except (ReplayError, OSError) as error:
            self._episode_shards = [None if other == shard else other for other in self._episode_shards]
            self._leased_shard = None
            self._avoid_until[shard] = time.monotonic() + _AVOID_SECONDS
            channel = self._channels.pop(shard, None)
            if channel is not None:
                lost = channel.accepted - channel.stored
                self._stored_by_old_channels += channel.stored
                self._in_doubt += lost
                error.add_note(f"The last {lost} steps for shard {shard} may not be stored. The writer can go on.")
                channel.leave(deadline=None)
            raise

    def _abandon_call(self, envs: list[int], lost: int, error: BaseException) -> None:
        """Give up the `lost` steps that a failed call had not yet put into channels.

        The episodes of `envs` are ended, because they would otherwise go on after a gap.
        """
        self._end_episodes(envs)
        self._in_doubt += lost
        error.add_note(f"{lost} steps of this call were not sent, and their episodes have ended.")

    def _raise_background_error(self) -> None:
        if error := self._background_error:
            self._background_error = None
            raise error

    # Flushing and closing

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
        with self._mutex:
            if not self.closed:
                self._raise_background_error()
                self._send_and_await_all()

    def close(self) -> None:
        """Flush, and end the open episodes.

        This also happens at the end of a `with` block, when the writer is dropped, and at exit.

        Raises
        ------
        ShardUnavailableError, OSError
            As for `flush`. The other shards still get their steps, and the writer is closed.
        """
        with self._mutex:
            if self.closed:
                return
            self.closed = True
            errors = [self._background_error] if self._background_error else []
            for _ in range(len(self._channels)):  # each failure drops one channel, and the next try serves the others
                try:
                    self._send_and_await_all()
                    break
                except (ReplayError, OSError) as error:
                    errors.append(error)
            deadline = self._cluster.deadline()
            self._stored_by_old_channels = self.stored
            while self._channels:
                _, channel = self._channels.popitem()
                channel.leave(deadline)
            self._cluster.keeper.settle.remote(dict(self._overruns))
            if errors:
                raise errors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Close the writer if that is still possible. There is no caller to raise to, so lost steps give a warning."""
        if self.closed:
            return
        with contextlib.suppress(ReplayError, OSError):
            if ray.is_initialized():  # after `ray.shutdown`, a remote call would start a new Ray
                self.close()
        lost = self._in_doubt + sum(channel.accepted - channel.stored for channel in self._channels.values())
        if lost:
            message = f"a writer to {self._cluster.root} was not closed, and {lost} of its steps may not be stored"
            warnings.warn(message, ShardWarning, stacklevel=1)
        self.closed = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._cluster, self._num_envs, self._batch_steps, self._max_in_flight)


def _send_in_background(reference: "weakref.ref[_Streams]") -> None:
    """Send the steps of a writer that is not being called, until it is closed or dropped."""
    while True:
        time.sleep(_SEND_SECONDS / 2)
        writer = reference()
        if writer is None or writer.closed or not ray.is_initialized():
            return
        with writer._mutex:
            try:
                if not writer.closed:
                    writer._send_what_is_due()
            except Exception as error:
                writer._background_error = error.with_traceback(None)  # its frames would keep the writer alive
        del writer  # so that it can be dropped while this thread sleeps


@atexit.register
def _close_all() -> None:
    for writer in list(_Streams._instances):
        writer.__del__()


class ShardedWriter(_Streams):
    """One stream of episodes into a sharded buffer. Get one from `ShardedReplayBuffer.writer`.

    Unlike a `Writer`, it sends its steps in batches, and its calls return no ids: a step gets its id when it reaches
    its shard. `flush` waits for that. A pickled copy is a new writer with the same options.

    `add` and `extend` raise `ShardUnavailableError` if a shard does not answer in time. The error may concern the steps
    of earlier calls. Its notes and `in_doubt` say how many steps were given up, and the writer can still be used.

    `add`, `extend` and `end_episode` raise `ClosedError` after `close`.
    """

    _packer: Packer | None = None  # made after the first `add`, if all fields are `is_plain`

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
        if self._packer is None or self.closed:
            self._add_unpacked(merged(step, fields))
            return
        # This is the fast path of `_write` for a single step. It makes no arrays, and as few calls as it can.
        given = merged(step, fields)
        rows, ended = self._packer.step(given) or self._packer.any_step(given)
        with self._mutex:
            try:
                shard = self._shard_for(0)
                channel = self._channels[shard]
                if not channel.room:
                    self._send(channel)
                channel.put_packed(rows)
            except BaseException as error:
                self._abandon_call([0], 1, error)
                raise
            self._overruns[shard] += 1
            self._episode_shards[0] = None if ended[0] else shard
            if not channel.room or self._background_error or time.monotonic() > self._next_send:
                self._send_what_is_due()

    def _add_unpacked(self, step: Mapping[str, Any]) -> None:
        """Add a step as `extend` would. That fixes the schema, from which the fast path is then set up."""
        steps, ended = self._check(leaves_of(step), ())
        self._write(steps, ended)
        if self._packer is None and all(map(is_plain, self._layout.fields.values())):
            self._packer = Packer(self._layout.fields, self._flags)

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
        leaves = leaves_of(merged(steps, fields), many=True)
        count = count_steps(leaves)
        if count:
            checked, ended = self._check(leaves, (count,))
            self._write(checked, ended)

    def _write(self, steps: dict[str, Array], ended: Array) -> None:
        """Put consecutive steps into channels. The shard can change only after a step that `ended` marks."""
        with self._mutex:
            count = len(ended)
            episode_stops = ended.nonzero()[0] + 1
            envs = np.zeros(count, np.int32)
            accepted_when_done = self._accepted + count
            start = 0
            try:
                while start < count:
                    shard = self._shard_for(0)
                    # This shard takes the steps up to the first end of an episode at which the lease has run out.
                    left_in_lease = max(1, -self._overruns[shard])
                    episode = episode_stops.searchsorted(start + left_in_lease)
                    stop = int(episode_stops[episode]) if episode < len(episode_stops) else count
                    self._put(shard, steps, range(start, stop), envs)
                    self._episode_shards[0] = None if ended[stop - 1] else shard
                    start = stop
            except BaseException as error:
                self._abandon_call([0], accepted_when_done - self._accepted, error)
                raise
            self._send_what_is_due()

    def end_episode(self, /, **labels: Any) -> None:
        """As `Writer.end_episode`. The shard learns of it with the next batch that is sent.

        Parameters
        ----------
        **labels
            Are refused with `NotImplementedError`.
        """
        self._require_open()
        _refuse_labels(labels)
        self._end_episodes([0])


class ShardedVectorWriter(_Streams):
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
        leaves, picked = pick_steps(leaves_of(merged(steps, fields), many=True), envs, self._num_envs), envs.tolist()
        if not picked:
            return
        checked, ended = self._check(leaves, (len(picked),))
        with self._mutex:
            accepted_when_done = self._accepted + len(picked)
            try:
                shards = np.array([self._shard_for(env) for env in picked])
                for shard in set(shards.tolist()):
                    self._put(shard, checked, np.flatnonzero(shards == shard), envs)
            except BaseException as error:
                self._abandon_call(picked, accepted_when_done - self._accepted, error)
                raise
            for env in envs[ended].tolist():
                self._episode_shards[env] = None
            self._send_what_is_due()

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
        self._require_open()
        _refuse_labels(labels)
        self._end_episodes(pick_envs(where, self._num_envs).tolist())


def _refuse_labels(labels: Mapping[str, Any]) -> None:
    if labels:
        raise NotImplementedError(
            f"got the labels {list(labels)}, but a sharded buffer takes none. Store them as fields of the steps, or "
            "open a shard's folder as a ReplayBuffer, and label its episodes there"
        )
