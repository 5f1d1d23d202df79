"""Writers that check steps where they are made, and send each episode to one shard."""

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
from ...schema.field import Array, Field, flatten, whole_number
from ...schema.kinds import Text, kind_of
from ...schema.packing import Packer, packer
from ...schema.values import check_names, conform, count_steps, encode_text, ended_by, infer
from ...store.meta import Meta
from ...writer import merged, pick_envs, pick_steps
from .calls import Away, Cluster, ShardWarning, this_node
from .channel import Channel

_SEND_SECONDS = 0.5
_SHUN_SECONDS = 5


def _conformed(leaves: Mapping[str, Any], schema: Mapping[str, Field], leading: tuple[int, ...]) -> dict[str, Array]:
    """Arrays with one leading axis. Whatever a shard would refuse is refused here."""
    check_names(leaves, schema)
    steps = {}
    for name, field in schema.items():
        rows = conform(name, field, leaves[name], leading)
        steps[name] = rows if leading else rows[None]
        if isinstance(kind_of(field), Text):
            encode_text(name, rows)
    return steps


class _Streams:
    _all: ClassVar["weakref.WeakSet[_Streams]"] = weakref.WeakSet()
    closed = True

    def __init__(self, cluster: Cluster, count: int, batch_steps: int, max_in_flight: int) -> None:
        self._size, self._most = whole_number(batch_steps, "batch_steps"), whole_number(max_in_flight, "max_in_flight")
        self._cluster, self._count, self._mutex = cluster, count, threading.RLock()
        self._layout = Meta()
        self._error: BaseException | None = None  # met while the caller was away, and kept for its next call
        self._channels: dict[int, Channel] = {}
        self._homes = [-1] * count  # the shard of each environment's open episode
        self._shard, self._spent = -1, collections.Counter[int]()  # where episodes begin; steps beyond the leases
        self._shunned: dict[int, float] = {}
        self._stored = self._in_doubt = 0
        self._due, self.closed = time.monotonic() + _SEND_SECONDS, False
        self._taken = 0
        self._all.add(self)
        threading.Thread(target=_tend_idle, args=[weakref.ref(self)], name="mmreplay-writer", daemon=True).start()

    @property
    def stored(self) -> int:
        """How many steps the shards have acknowledged."""
        return self._stored + sum(channel.stored for channel in list(self._channels.values()))

    @property
    def in_doubt(self) -> int:
        """How many steps were given up after an error. Each of them is stored once or not at all."""
        return self._in_doubt

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"this writer to {self._cluster.root} is closed")

    def _raise_kept(self) -> None:
        if error := self._error:
            self._error = None
            raise error

    def _conform(self, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> tuple[dict[str, Array], Array]:
        self._require_open()
        if not self._layout.fixed:
            if not (layout := self._cluster.ask_keeper("layout", None)).fixed:
                _conformed(leaves, proposal := infer(leaves, layout.fields, len(leading)), leading)
                layout = self._cluster.ask_keeper("layout", proposal)
            self._layout = layout
        steps = _conformed(leaves, self._layout.fields, leading)
        return steps, ended_by(steps, self._layout.ends or (), leading[0] if leading else 1)

    def _abandon(self, envs: list[int], lost: int, error: BaseException) -> None:
        """A call failed with steps still to take, so its episodes would go on after a gap."""
        self._cut(envs)
        self._in_doubt += lost
        error.add_note(f"{lost} steps of this call were not taken, and their episodes have ended.")

    def _home(self, env: int) -> int:
        if self._homes[env] < 0:
            if self._shard < 0 or self._spent[self._shard] >= 0:
                self._renew()
            self._homes[env] = self._shard
        return self._homes[env]

    def _renew(self) -> None:
        cluster, deadline = self._cluster, self._cluster.deadline()
        while True:
            spent, self._spent, self._shard = dict(self._spent), collections.Counter(), -1
            shunned = [shard for shard, until in self._shunned.items() if time.monotonic() < until]
            if lease := cluster.ask_keeper("lease", this_node(), spent, shunned, deadline=deadline):
                break
            if not shunned:
                cluster.pause(dict.fromkeys(range(len(cluster.actors)), Away("it is away")), deadline)
            self._shunned.clear()
        shard, cluster.actors[lease[0]], steps = lease
        self._spent[shard] = -steps
        if shard not in self._channels:
            with self._guard(shard):
                self._channels[shard] = Channel(cluster, shard, self._layout, self._count, self._size)
        self._shard = shard

    @contextlib.contextmanager
    def _guard(self, shard: int) -> Iterator[None]:
        """After a failure there, give up what is on its way to a shard. Its episodes start anew elsewhere."""
        try:
            yield
        except (ReplayError, OSError) as error:
            self._homes = [-1 if home == shard else home for home in self._homes]
            self._shard, self._shunned[shard] = -1, time.monotonic() + _SHUN_SECONDS
            if channel := self._channels.pop(shard, None):
                self._stored += channel.stored
                self._in_doubt += (lost := channel.taken - channel.stored)
                error.add_note(f"The last {lost} steps for shard {shard} may not be stored. The writer can go on.")
                channel.leave(None)
            raise

    def _put(self, shard: int, steps: dict[str, Array], rows: range | Array, envs: Array) -> None:
        channel, at = self._channels[shard], 0
        while at < len(rows):
            if not channel.room:
                self._send(channel)
            some = rows[at : at + channel.room]
            channel.put(steps, slice(some.start, some.stop) if isinstance(some, range) else some, envs[some])
            at += len(some)
            self._spent[shard] += len(some)
            self._taken += len(some)

    def _send(self, channel: Channel) -> None:
        deadline = self._cluster.deadline()
        while sum(len(one.in_flight) for one in self._channels.values()) >= self._most:
            self._await(max(self._channels, key=lambda shard: len(self._channels[shard].in_flight)), deadline)
        channel.send()

    def _await(self, shard: int, deadline: float) -> None:
        with self._guard(shard):
            self._channels[shard].await_oldest(deadline)

    def _tend(self) -> None:
        """Send full parcels. Now and then, see the earlier ones acknowledged, and send those that are not full."""
        self._raise_kept()
        if late := time.monotonic() > self._due:
            self._await_all()
            self._due = time.monotonic() + _SEND_SECONDS
        for channel in list(self._channels.values()):
            if channel.unsent if late else not channel.room:
                self._send(channel)

    def _await_all(self) -> None:
        deadline = self._cluster.deadline()
        for shard, channel in list(self._channels.items()):
            while channel.in_flight:
                self._await(shard, deadline)

    def _cut(self, envs: list[int]) -> None:
        with self._mutex:
            for env in envs:
                if self._homes[env] >= 0:
                    self._channels[self._homes[env]].end_episode(env)
                    self._homes[env] = -1

    def flush(self) -> None:
        """Wait until every step is acknowledged: it can be sampled, and it survives a kill of its shard."""
        with self._mutex:
            if not self.closed:
                self._raise_kept()
                self._drain()

    def _drain(self) -> None:
        for channel in list(self._channels.values()):
            if channel.unsent:
                self._send(channel)
        self._await_all()

    def close(self) -> None:
        """Flush, and end the open episodes. It also happens when the writer is dropped, and at exit."""
        with self._mutex:
            if self.closed:
                return
            self.closed, errors = True, [self._error] if self._error else []
            for _ in range(len(self._channels)):  # a shard that fails must not cost the others their steps
                try:
                    self._drain()
                    break
                except (ReplayError, OSError) as error:
                    errors.append(error)
            deadline, self._stored = self._cluster.deadline(), self.stored
            while self._channels:
                self._channels.popitem()[1].leave(deadline)
            self._cluster.keeper.settle.remote(dict(self._spent))
            if errors:
                raise errors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self.closed:
            return
        with contextlib.suppress(ReplayError, OSError):
            if ray.is_initialized():  # or else a call would start a new Ray
                self.close()
        if lost := self._in_doubt + sum(channel.taken - channel.stored for channel in self._channels.values()):
            message = f"a writer to {self._cluster.root} was not closed, and {lost} of its steps may not be stored"
            warnings.warn(message, ShardWarning, stacklevel=1)
        self.closed = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._cluster, self._count, self._size, self._most)


def _tend_idle(reference: "weakref.ref[_Streams]") -> None:
    """A writer that is not being called must not sit on its steps."""
    while True:
        time.sleep(_SEND_SECONDS / 2)
        if (writer := reference()) is None or writer.closed or not ray.is_initialized():
            return
        with writer._mutex:
            try:
                if not writer.closed:
                    writer._tend()
            except Exception as error:
                writer._error = error.with_traceback(None)
        del writer


@atexit.register
def _close_all() -> None:
    for writer in list(_Streams._all):
        writer.__del__()


class ShardedWriter(_Streams):
    """A `Writer` for a `ShardedReplayBuffer`. Its calls return no ids: a step gets one when it reaches its shard."""

    _pack: Packer | None = None

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        if self._pack is None or self.closed:
            self._write(*self._conform(flatten(merged(step, fields)), ()))
            if self._pack is None and all(kind_of(field).has_fixed_size for field in self._layout.fields.values()):
                self._pack = packer(self._layout.fields, self._layout.ends or ())
            return
        rows, ended = self._pack(merged(step, fields))
        with self._mutex:
            try:
                shard = self._home(0)
                if not (channel := self._channels[shard]).room:
                    self._send(channel)
                channel.put_packed(rows)
            except BaseException as error:
                self._abandon([0], 1, error)
                raise
            self._spent[shard] += 1
            self._homes[0] = -1 if ended else shard
            if not channel.room or self._error or time.monotonic() > self._due:
                self._tend()

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        if count := count_steps(leaves := flatten(merged(steps, fields))):
            self._write(*self._conform(leaves, (count,)))

    def _write(self, steps: dict[str, Array], ended: Array) -> None:
        with self._mutex:
            lo, count, stops, envs = 0, len(ended), ended.nonzero()[0] + 1, np.zeros(len(ended), np.int32)
            goal = self._taken + count
            try:
                while lo < count:  # as far as the first end of an episode after the lease has run out
                    shard = self._home(0)
                    at = stops.searchsorted(lo + max(1, -self._spent[shard]))
                    hi = int(stops[at]) if at < len(stops) else count
                    self._put(shard, steps, range(lo, hi), envs)
                    self._homes[0], lo = -1 if ended[hi - 1] else shard, hi
            except BaseException as error:
                self._abandon([0], goal - self._taken, error)
                raise
            self._tend()

    def end_episode(self) -> None:
        self._require_open()
        self._cut([0])


class ShardedVectorWriter(_Streams):
    """A `VectorWriter` for a `ShardedReplayBuffer`. Its `add` returns no ids."""

    def add(
        self, steps: Mapping[str, Any] | None = None, /, *, where: npt.ArrayLike | None = None, **fields: Any
    ) -> None:
        leaves, picked = pick_steps(flatten(merged(steps, fields)), where, self._count)
        if not picked:
            return
        block, ended = self._conform(leaves, (len(picked),))
        with self._mutex:
            goal = self._taken + len(picked)
            try:
                homes, envs = np.array([self._home(env) for env in picked]), np.array(picked)
                for shard in set(homes.tolist()):
                    self._put(shard, block, np.flatnonzero(homes == shard), envs)
            except BaseException as error:
                self._abandon(picked, goal - self._taken, error)
                raise
            for env in envs[ended].tolist():
                self._homes[env] = -1
            self._tend()

    def end_episode(self, where: npt.ArrayLike | None = None) -> None:
        self._require_open()
        self._cut(pick_envs(where, self._count))
