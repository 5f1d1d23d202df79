"""One writer's steps on their way to one shard."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...schema.field import Array
from ...schema.kinds import kind_of, step_bytes
from ...store.meta import Meta
from ...store.page import random_word
from .calls import Away, Cluster, answer
from .shard import Parcel

_PARCEL_BYTES = 4 << 20


class Channel:
    """Gathers steps into parcels, and keeps each until the shard has acknowledged it."""

    def __init__(self, cluster: Cluster, shard: int, layout: Meta, streams: int, size: int) -> None:
        self._cluster, self._shard, self._schema, self._streams = cluster, shard, layout.fields, streams
        self._size = max(1, min(size, _PARCEL_BYTES // step_bytes(self._schema)))
        self._name = random_word()
        self.taken = self.stored = 0
        self.in_flight: collections.deque[tuple[Parcel, Any]] = collections.deque()
        self._cut: set[int] = set()
        self._cut_sent = True
        self._begin()
        cluster.ask_each([shard], lambda _, actor: actor.join.remote(self._name, layout))

    def _begin(self) -> None:
        size, self._held = self._size, 0
        self._envs, self._last = np.empty(size, np.int32), np.zeros(size, bool)
        self._steps = {name: kind_of(field).empty(size) for name, field in self._schema.items()}
        self._targets: list[Array] = []

    @property
    def room(self) -> int:
        return self._size - self._held

    def put(self, steps: Mapping[str, Array], part: slice | Array, envs: Array | list[int]) -> None:
        """Copy in `part` of `steps`, for which there must be room."""
        into = slice(self._held, self._held + len(envs))
        for name, rows in self._steps.items():
            rows[into] = steps[name][part]
        self._envs[into], self._held, self.taken = envs, into.stop, self.taken + len(envs)

    def put_packed(self, rows: list[bytes]) -> None:
        """One step of a lone stream, with no text in it."""
        if not self._targets:
            self._envs[self._held :] = 0
            self._targets = [a.reshape(len(a), -1).view(f"V{a[0].nbytes}")[:, 0] for a in self._steps.values()]
        for target, data in zip(self._targets, rows, strict=True):
            target[self._held] = data
        self._held, self.taken = self._held + 1, self.taken + 1

    def end_episode(self, env: int) -> None:
        if (held := np.flatnonzero(self._envs[: self._held] == env)).size:
            self._last[held[-1]] = True
        else:
            self._cut.add(env)
            self._cut_sent = False

    @property
    def unsent(self) -> bool:
        return bool(self._held) or not self._cut_sent

    def send(self) -> None:
        held = self._held
        steps = {name: rows[:held] for name, rows in self._steps.items()}
        parcel = Parcel(self.taken - held, steps, self._envs[:held], self._last[:held], sorted(self._cut))
        self.in_flight.append(self._post(parcel))
        self._cut_sent = True
        if held:  # an empty parcel is not missed if it is lost, so the next one repeats its cuts
            self._cut = set()
            self._begin()

    def _post(self, parcel: Parcel) -> tuple[Parcel, Any]:
        return parcel, self._cluster.actors[self._shard].append.remote(self._name, self._streams, parcel)

    def await_oldest(self, deadline: float) -> None:
        """Wait for the oldest parcel in flight. If it was lost, all are sent again: the shard skips what it has."""
        while True:
            parcel, call = self.in_flight[0]
            if isinstance(count := answer(call, deadline), Away):
                self._cluster.pause({self._shard: count}, deadline)
            elif count >= parcel.offset + len(parcel.envs):
                self.stored = max(self.stored, count)
                self.in_flight.popleft()
                return
            self.in_flight = collections.deque(self._post(parcel) for parcel, _ in self.in_flight)

    def leave(self, deadline: float | None) -> None:
        """End the episodes. With a `deadline`, wait for that."""
        call = self._cluster.actors[self._shard].leave.remote(self._name)
        if deadline is not None:
            with contextlib.suppress(ValueError):  # a shard that is closed has ended them
                answer(call, deadline)
