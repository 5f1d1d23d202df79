"""The handle."""

import collections
import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt
import ray

from ..._util.paths import local_text
from ..._util.prefetch import Prefetcher
from ...batch import Batch
from ...buffer import wait_for
from ...errors import ClosedError, NotLiveError, ReplayError
from ...prioritized import Prioritized, priorities_of
from ...sampling.draw import View
from ...sampling.sampler import require_protocols
from ...schema.field import Array, Field, Names, as_names, declare, end_names, flatten, nest, whole_number
from ...schema.values import as_ids, conform_update, without_padding
from ...writer import merged
from .calls import Cluster, on_node, this_node
from .disks import Family
from .keeper import START_SECONDS, Keeper
from .sampler import SHIFT, Sampler, assemble
from .shard import Query
from .writer import ShardedVectorWriter, ShardedWriter

_PROCESS = secrets.token_hex(8)
_keepers: list[Any] = []  # those that this process made, once for each open handle: Ray ends one that is dropped


class ShardedReplayBuffer:
    """A replay buffer in `shards` ordinary stores, each in the folder `root` on a node of the Ray cluster.

    It is created, or found again on the nodes' disks. `~` and `$NAME` in `root` are expanded on each node. New shards
    go round the nodes that have `resource`, by default one on each. `capacity` is the total. `split`, `schema`, `ends`
    and `mode` are those of `ReplayBuffer`. `timeout` is how many seconds a call waits for a shard.

    Pass the handle to tasks and actors as you like. The shards belong to the first process that opens them. They are
    served until it ends, or closes the handles that it constructed.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        shards: int | None = None,
        capacity: int | None = None,
        split: int | None = None,
        schema: Mapping[str, Any] | None = None,
        ends: Names = None,
        mode: Literal["a", "r+", "x"] = "a",
        resource: str = "CPU",
        timeout: float = 30.0,
        seed: int | None = None,
    ) -> None:
        root = local_text(root, "a folder on the nodes' disks")
        if mode not in ("a", "r+", "x"):
            raise ValueError(f"got mode={mode!r}, expected 'a', 'r+' or 'x'")
        if shards is not None and (shards := whole_number(shards, "shards")) >= 1 << 63 - SHIFT:
            raise ValueError(f"got shards={shards}, expected fewer than {1 << 63 - SHIFT}")
        if not 0 < timeout < 1e9:
            raise ValueError(f"got timeout={timeout}, expected a number of seconds above 0")
        capacity = None if capacity is None else whole_number(capacity, "capacity")
        entropy = None if seed is None else whole_number(seed, "seed", 0)
        options = {"split": split, "schema": declare(schema or {}), "ends": end_names(ends)}
        if not ray.is_initialized():
            raise RuntimeError("Ray is not running here: call ray.init() first, to say which cluster has the shards")
        root = os.path.normpath(root) if root[0] in "~$" else os.path.abspath(root)
        named = {"name": root, "namespace": "mmreplay", "get_if_exists": True, "max_restarts": -1}
        keeper = on_node(Keeper, this_node(), **named).remote(root, _PROCESS)
        starting = Cluster(root, keeper, [], 4 * START_SECONDS)
        if starting.ask_keeper("owner") == _PROCESS:
            _keepers.append(keeper)
        try:
            family, actors, taken = starting.ask_keeper("open", shards, capacity, mode, resource, options)
        except BaseException:
            _release(starting)
            raise
        self._attach(Cluster(root, keeper, actors, timeout), family)
        self._rng, self._opened = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(taken,))), True

    def _attach(self, cluster: Cluster, family: Family) -> None:
        self._handle, self._family, self._sampler = cluster, family, Sampler(cluster)
        self._rng, self._opened, self._closed, self._largest = np.random.default_rng(), False, False, 1.0
        self._local, self._writers = threading.local(), weakref.WeakSet[ShardedWriter | ShardedVectorWriter]()

    def __getstate__(self) -> tuple[Cluster, Family]:
        return self._cluster, self._family

    def __setstate__(self, state: tuple[Cluster, Family]) -> None:
        self._attach(*state)

    @property
    def _cluster(self) -> Cluster:
        if self._closed:
            raise ClosedError(f"the buffer at {self._handle.root} is closed")
        return self._handle

    # Writing

    def writer(self, *, batch_steps: int = 256, max_in_flight: int = 4) -> ShardedWriter:
        """A new stream of episodes. It sends up to `batch_steps` at a time, and `max_in_flight` batches ahead."""
        self._writers.add(writer := ShardedWriter(self._cluster, 1, batch_steps, max_in_flight))
        return writer

    def vector_writer(self, num_envs: int, *, batch_steps: int = 256, max_in_flight: int = 4) -> ShardedVectorWriter:
        """A new stream of episodes for each of `num_envs` environments."""
        writer = ShardedVectorWriter(self._cluster, whole_number(num_envs, "num_envs"), batch_steps, max_in_flight)
        self._writers.add(writer)
        return writer

    def _own_writer(self) -> ShardedWriter:
        writer: ShardedWriter = getattr(self._local, "writer", None) or self.writer()
        self._local.writer = writer
        return writer

    def _catch_up(self) -> None:
        """What this thread has added counts in what it reads next."""
        if writer := getattr(self._local, "writer", None):
            writer.flush()

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Through this thread's own writer, as are `extend` and `end_episode`."""
        self._own_writer().add(step, **fields)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        self._own_writer().extend(steps, **fields)

    def end_episode(self) -> None:
        self._own_writer().end_episode()

    def update(self, ids: npt.ArrayLike, values: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Change mutable fields."""
        rows = conform_update(flatten(merged(values, fields), paths=True), self.schema, (where := as_ids(ids)).shape)
        where, rows = without_padding(where.ravel(), rows)
        local, places = self._route(where)
        self._cluster.ask_each(
            list(places),
            lambda k, actor: actor.update.remote(local[places[k]], {name: v[places[k]] for name, v in rows.items()}),
        )

    # Reading

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        fields: Names = None,
        selector: Prioritized | None = None,
        view: View | None = None,
        rng: np.random.Generator | None = None,
        copy: bool = True,
    ) -> Batch:
        """As `ReplayBuffer.sample`, from the shards that answer. With `copy=False` the arrays may be read-only."""
        self._catch_up()
        return self._request(batch_size, replace, fields, selector, view, rng, copy)()

    def _request(
        self,
        batch_size: int,
        replace: bool = True,
        fields: Names = None,
        selector: Prioritized | None = None,
        view: View | None = None,
        rng: np.random.Generator | None = None,
        copy: bool = True,
    ) -> Callable[[], Batch]:
        """Ask for a batch. Returns a function that waits for it."""
        root, size, stream = self._cluster.root, whole_number(batch_size, "batch_size"), rng or self._rng
        require_protocols(None, view)
        if selector is not None:
            owner = selector.buffer if isinstance(selector, Prioritized) else None
            if not isinstance(owner, ShardedReplayBuffer) or owner._family != self._family:
                raise TypeError(f"got selector={selector!r}, expected None or a Prioritized of the buffer at {root}")
        query = Query(replace, as_names(fields), view, (selector.alpha, selector.eps) if selector else None)
        request = self._sampler.ask(query, size, stream)
        return lambda: self._sampler.finish(request, query, size, stream, selector.beta if selector else 0, copy)

    def batches(
        self, batch_size: int, *, count: int | None = None, prefetch: int = 2, **options: Any
    ) -> Prefetcher[Batch]:
        """As `ReplayBuffer.batches`. Another `prefetch` batches are under way at the shards."""
        if unknown := options.keys() - {"replace", "fields", "selector", "view", "rng", "copy"}:
            raise TypeError(f"got {sorted(unknown)}, expected options of sample()")
        self._catch_up()
        requests: collections.deque[Callable[[], Batch]] = collections.deque()

        def make() -> Batch:
            while len(requests) <= prefetch:
                requests.append(self._request(batch_size, **options))
            return requests.popleft()()

        return Prefetcher(make, count=count, prefetch=prefetch)

    def get(self, ids: npt.ArrayLike | range, *, fields: Names = None, view: View | None = None) -> Batch:
        """As `ReplayBuffer.get`."""
        where, names = as_ids(ids), as_names(fields)
        local, places = self._route(where)
        places = places or {0: local}
        parts = self._cluster.ask_each(list(places), lambda k, actor: actor.get.remote(local[places[k]], names, view))
        batch = assemble(parts, places)
        fields_, extras = (
            {name: rows.reshape(where.shape + rows.shape[1:]) for name, rows in arrays.items()}
            for arrays in (flatten(batch), batch.extras())
        )
        batch.update(nest(fields_))
        vars(batch).update(extras)
        return batch

    def locate(self, ids: npt.ArrayLike | range) -> tuple[Array, Array]:
        """For each id its shard, and its id in that shard's store."""
        where = as_ids(ids)
        return where >> SHIFT, where & (1 << SHIFT) - 1

    def _route(self, ids: Array) -> tuple[Array, dict[int, Array]]:
        """The ids within their shards, flat, and which of them each shard has."""
        shards, local = self.locate(flat := ids.ravel())
        if (astray := flat[(shards < 0) | (shards >= self.shards)]).size:
            raise NotLiveError(f"id {astray[0]} belongs to none of the {self.shards} shards of {self._handle.root}")
        return local, {shard: np.flatnonzero(shards == shard) for shard in np.unique(shards).tolist()}

    def wait(self, min_steps: int = 1, timeout: float | None = None) -> int:
        """As `ReplayBuffer.wait`."""
        return wait_for(self, self._handle.root, min_steps, timeout, 0.05)

    # What is there

    def __len__(self) -> int:
        self._catch_up()
        return sum(map(len, self._cluster.ask_present(lambda _, actor: actor.ids.remote()).values()))

    @property
    def shards(self) -> int:
        return self._family.shards

    @property
    def capacity(self) -> int | None:
        return self._family.capacity

    @property
    def schema(self) -> dict[str, Field]:
        return dict(self._cluster.ask_keeper("layout", None).fields)

    @property
    def closed(self) -> bool:
        return self._closed

    def status(self) -> list[dict[str, Any]]:
        """For each shard its Ray "node", and unless it is away its "path", "pid" and live "ids"."""
        found = self._cluster.ask_present(lambda _, actor: actor.status.remote())
        homes = self._cluster.ask_keeper("homes")
        return [{"shard": k, "node": node, "away": k not in found, **found.get(k, {})} for k, node in enumerate(homes)]

    def __repr__(self) -> str:
        return f"<ShardedReplayBuffer {self._handle.root!r}: {self.shards} shards, capacity {self.capacity}>"

    # The buffer as a whole

    def flush(self) -> None:
        """Flush this handle's writers, and make all acknowledged steps survive a power cut. It needs every shard."""
        for writer in list(self._writers):
            writer.flush()
        self._cluster.ask_each(list(range(self.shards)), lambda _, actor: actor.flush.remote())

    def close(self) -> None:
        """Close this handle's writers, and flush the shards that answer. A copy of a handle stops nothing else."""
        if self._closed:
            return
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_closed", True)
            if not ray.is_initialized():
                return
            if self._opened:
                stack.callback(_release, self._handle)
                stack.callback(self._handle.ask_present, lambda _, actor: actor.flush.remote())
            for writer in list(self._writers):
                stack.callback(writer.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _ShardedPriorities:
    path: str | None = None

    def __init__(self, buffer: ShardedReplayBuffer) -> None:
        self._buffer = buffer

    def get(self, ids: Array) -> Array:
        local, places = self._buffer._route(ids)
        parts = self._buffer._cluster.ask_each(list(places), lambda k, actor: actor.priorities.remote(local[places[k]]))
        found = np.empty(ids.size, np.float32)
        for shard, some in parts.items():
            found[places[shard]] = some
        return found.reshape(ids.shape)

    def set(self, ids: Array, priorities: Array) -> None:
        """Those for a shard that is away are dropped. Every shard is told of a new largest one, for its new steps."""
        buffer, cluster = self._buffer, self._buffer._cluster
        local, places = buffer._route(ids)
        largest = max(buffer._largest, float(priorities.max(initial=0)))
        calls = {}
        for shard in cluster.present():
            at = places.get(shard, local[:0])
            if len(at) or largest > buffer._largest:
                calls[shard] = cluster.actors[shard].set_priorities.remote(local[at], priorities[at], largest)
        cluster.collect(calls, cluster.deadline())
        buffer._largest = largest
        cluster.warn()

    def total_mass(self, selector: Prioritized, view: View | None) -> float:
        query = Query(True, None, view, (selector.alpha, selector.eps))
        answers = self._buffer._cluster.ask_present(lambda _, actor: actor.sample.remote(tuple(query), 0, 0))
        return float(sum(answer.mass for answer in answers.values()))


priorities_of.register(ShardedReplayBuffer, _ShardedPriorities)


def _release(cluster: Cluster) -> None:
    if cluster.keeper in _keepers:
        _keepers.remove(cluster.keeper)
        if cluster.keeper not in _keepers:
            with contextlib.suppress(ReplayError):
                cluster.ask_keeper("close")
            ray.kill(cluster.keeper)
