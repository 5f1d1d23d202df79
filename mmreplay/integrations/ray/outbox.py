"""One writer's checked steps on their way to the shards, and what becomes of them when a shard fails."""

import contextlib
import threading
import time
import warnings
from collections.abc import Iterator

import numpy as np
import ray

from ..._util.arrays import Array
from .calls import Cluster, ShardWarning
from .channel import Channel
from .leases import Leases

_SEND_SECONDS = 0.5  # how often the parcels that are not full are sent


class Outbox:
    """Sends each episode of each environment to one shard, through a `Channel` for each shard in use.

    A background thread sends the steps of a writer that is not being called, and `_mutex` keeps the two threads apart.
    That thread has no reference to the writer, so a writer that is dropped is closed at once.

    Attributes
    ----------
    closed : bool
        Whether `close` has been called.
    in_doubt : int
        How many steps were given up after an error.
    """

    def __init__(self, cluster: Cluster, num_envs: int, batch_steps: int, max_in_flight: int) -> None:
        self._cluster = cluster
        self._batch_steps = batch_steps
        self._max_in_flight = max_in_flight
        self._mutex = threading.RLock()
        self._leases = Leases(cluster)
        self._channels: dict[int, Channel] = {}  # by shard
        self._episode_shards: list[int | None] = [None] * num_envs  # the shard of each environment's open episode
        self._accepted = 0  # the steps that `_put` has put into channels
        self._stored_by_old_channels = 0
        self._kept_error: Exception | None = None  # for the caller's next write, flush or close to raise
        self._next_send = time.monotonic() + _SEND_SECONDS
        self.closed = False
        self.in_doubt = 0
        self._is_left_to_thread = False  # whether the background thread is to close the outbox
        self._thread = threading.Thread(target=self._send_in_background, name="mmreplay-writer", daemon=True)
        self._thread.start()

    @property
    def stored(self) -> int:
        """How many steps the shards have acknowledged."""
        channels = list(self._channels.values())  # a copy, since the background thread may drop one
        return self._stored_by_old_channels + sum(channel.stored for channel in channels)

    # Taking steps

    def add_packed(self, rows: list[bytes], ended: int) -> None:
        """The fast path of `extend` for one step, given as the bytes of each field. It makes as few calls as it can."""
        with self._mutex:
            try:
                shard = self._episode_shards[0]
                if shard is None:
                    shard = self._shard_for(0)
                channel = self._channels[shard]
                if not channel.room:
                    self._send(channel)
                channel.put_packed(rows)
            except BaseException as error:
                self._abandon_call([0], 1, error)
                raise
            self._leases.overruns[shard] += 1
            if ended:
                self._episode_shards[0] = None
            if not channel.room or self._kept_error or time.monotonic() > self._next_send:
                self._finish_write()

    def extend(self, steps: dict[str, Array], ended: Array) -> None:
        """Take consecutive steps of environment 0. The shard can change only after a step that `ended` marks."""
        count = len(ended)
        episode_stops = ended.nonzero()[0] + 1
        envs = np.zeros(count, np.int32)
        with self._mutex:
            accepted_when_done = self._accepted + count
            start = 0
            try:
                while start < count:
                    shard = self._shard_for(0)
                    # This shard takes the steps up to the first end of an episode at which the lease has run out.
                    left_in_lease = max(1, -self._leases.overruns[shard])
                    episode = episode_stops.searchsorted(start + left_in_lease)
                    stop = int(episode_stops[episode]) if episode < len(episode_stops) else count
                    self._put(shard, steps, range(start, stop), envs)
                    if ended[stop - 1]:
                        self._episode_shards[0] = None
                    start = stop
            except BaseException as error:
                self._abandon_call([0], accepted_when_done - self._accepted, error)
                raise
            self._finish_write()

    def add_each(self, steps: dict[str, Array], ended: Array, envs: Array) -> None:
        """Take one step for each of the environments `envs`."""
        with self._mutex:
            accepted_when_done = self._accepted + len(envs)
            try:
                shards = np.array([self._shard_for(env) for env in envs.tolist()])
                for shard in set(shards.tolist()):
                    self._put(shard, steps, np.flatnonzero(shards == shard), envs)
            except BaseException as error:
                self._abandon_call(envs.tolist(), accepted_when_done - self._accepted, error)
                raise
            for env in envs[ended].tolist():
                self._episode_shards[env] = None
            self._finish_write()

    def end_episodes(self, envs: list[int]) -> None:
        """End the open episodes of these environments."""
        with self._mutex:
            for env in envs:
                shard = self._episode_shards[env]
                if shard is not None:
                    self._channels[shard].end_episode(env)
                    self._episode_shards[env] = None

    def _shard_for(self, env: int) -> int:
        """The shard of an environment's open episode. If it has none, one begins on the leased shard."""
        shard = self._episode_shards[env]
        if shard is None:
            shard = self._leases.next_shard()
            if shard not in self._channels:
                with self._drop_channel_on_error(shard):
                    self._channels[shard] = Channel(self._cluster, shard, len(self._episode_shards), self._batch_steps)
            self._episode_shards[env] = shard
        return shard

    def _put(self, shard: int, steps: dict[str, Array], rows: range | Array, envs: Array) -> None:
        """Put some `rows` of `steps` into a shard's channel. `envs` has the environment of every row of `steps`."""
        channel = self._channels[shard]
        done = 0
        while done < len(rows):
            if not channel.room:
                self._send(channel)
            count = channel.put(steps, rows[done:], envs)
            done += count
            self._leases.overruns[shard] += count
            self._accepted += count

    def _finish_write(self) -> None:
        self._raise_kept_error()
        self._send_what_is_due()

    # Sending

    def _send(self, channel: Channel) -> None:
        """Send a channel's open parcel, once fewer than `max_in_flight` parcels are in flight to all shards."""
        deadline = self._cluster.deadline()
        while sum(len(other.in_flight) for other in self._channels.values()) >= self._max_in_flight:
            busiest = max(self._channels, key=lambda shard: len(self._channels[shard].in_flight))
            self._await_oldest(busiest, deadline)
        channel.send()

    def _send_what_is_due(self) -> None:
        """Send the full parcels. Every `_SEND_SECONDS`, wait for those in flight, and send partial ones too."""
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

    def _send_in_background(self) -> None:
        """Send what is due until the outbox is closed. An error is kept for the caller, and the sending goes on."""
        while not self._is_left_to_thread:
            time.sleep(_SEND_SECONDS / 2)
            with self._mutex:
                if self.closed or not ray.is_initialized():
                    return
                try:
                    self._send_what_is_due()
                except Exception as error:
                    self._keep_for_caller(error)
        self._close_or_warn()

    # Flushing and closing

    def flush(self) -> None:
        """Wait until the shards have acknowledged every step."""
        with self._mutex:
            if not self.closed:
                self._raise_kept_error()
                self._send_and_await_all()

    def close(self) -> None:
        """Flush to every shard that answers, and end the open episodes. Then raise the first error, if any."""
        with self._mutex:
            if self.closed:
                return
            self.closed = True
            for _ in range(len(self._channels)):  # each failure drops one channel, and the next try serves the others
                try:
                    self._send_and_await_all()
                    break
                except Exception as error:
                    self._keep_for_caller(error)
            deadline = self._cluster.deadline()
            while self._channels:
                self._remove_channel(next(iter(self._channels))).leave(deadline)
            self._leases.close()
            self._raise_kept_error()

    def close_without_caller(self) -> None:
        """Close the outbox of a writer that was dropped, or is open at exit. Lost steps give a warning."""
        if threading.current_thread() is self._thread:  # the garbage collector may have interrupted a send
            self._is_left_to_thread = True
        else:
            self._close_or_warn()

    def _close_or_warn(self) -> None:
        if self.closed:
            return
        with contextlib.suppress(Exception):  # Ray raises a plain one if this process has joined another cluster since
            if ray.is_initialized():  # after `ray.shutdown`, a remote call would start a new Ray
                self.close()
        self.closed = True
        lost = self.in_doubt + sum(channel.pending for channel in list(self._channels.values()))
        if lost:
            message = f"a writer to {self._cluster.root} was not closed, and {lost} of its steps may not be stored"
            warnings.warn(message, ShardWarning, stacklevel=1)

    # Failures

    @contextlib.contextmanager
    def _drop_channel_on_error(self, shard: int) -> Iterator[None]:
        """If the block fails, give up the steps that the shard has not acknowledged, and avoid the shard for a while.

        The environments whose episodes were on it begin new episodes at their next steps. The error is raised again.
        """
        try:
            yield
        except Exception as error:  # of any type, or every later call would wait for the same parcel, and fail again
            self._episode_shards = [None if other == shard else other for other in self._episode_shards]
            self._leases.avoid(shard)
            if shard in self._channels:
                channel = self._remove_channel(shard)
                error.add_note(
                    f"The last {channel.pending} steps for shard {shard} may not be stored. The writer can go on."
                )
                channel.leave(deadline=None)
            raise

    def _remove_channel(self, shard: int) -> Channel:
        """Stop using a shard's channel. Its steps count as stored if they were acknowledged, and else as in doubt."""
        channel = self._channels.pop(shard)
        self._stored_by_old_channels += channel.stored
        self.in_doubt += channel.pending
        return channel

    def _abandon_call(self, envs: list[int], lost: int, error: BaseException) -> None:
        """Give up the `lost` steps that a failed call had not yet put into channels.

        The episodes of `envs` are ended, because they would otherwise go on after a gap.
        """
        self.end_episodes(envs)
        self.in_doubt += lost
        error.add_note(f"{lost} steps of this call were not sent, and their episodes have ended.")

    def _keep_for_caller(self, error: Exception) -> None:
        """Keep the first error, together with the notes in which later ones say what was given up."""
        if self._kept_error is None:
            self._kept_error = error
            return
        for note in getattr(error, "__notes__", ()):
            self._kept_error.add_note(note)

    def _raise_kept_error(self) -> None:
        if error := self._kept_error:
            self._kept_error = None
            raise error
