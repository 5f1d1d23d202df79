"""The public handle of a sharded buffer."""

import collections
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt
import ray

from ..._util.arguments import step_count, whole_number
from ..._util.arrays import Array
from ..._util.paths import local_text
from ..._util.prefetch import Prefetcher
from ..._util.waiting import attempts
from ...batch import Batch
from ...errors import ClosedError
from ...prioritized import Prioritized, priorities_of
from ...sampling.draw import View
from ...sampling.sampler import require_protocols
from ...sampling.waiting import require_capacity
from ...sampling.whole import WholeEpisodes
from ...schema.field import Field, declare
from ...schema.names import Names, as_names, end_names, flatten
from ...schema.values import as_ids, conform_update, without_padding
from ...writer import with_keywords
from . import sampler
from .calls import Cluster
from .disks import Family
from .ids import SHARD_LIMIT, group_by_shard, split_ids
from .ownership import acquire_keeper, release_keeper
from .priorities import ShardedPriorities
from .shard import Query
from .writer import ShardedVectorWriter, ShardedWriter

_TIMEOUT_LIMIT = 1e9  # in seconds; it rules out infinity
_POLL_SECONDS = 0.05  # how often `wait` asks the shards


class ShardedReplayBuffer:
    """A replay buffer that is split into *shards*, each an ordinary store on one node of a Ray cluster.

    The buffer is created, or found again on the nodes' disks. If it exists, an omitted `shards`, `capacity`, `split`,
    `schema` or `ends` is taken from it.

    The handle can be passed to tasks and actors. The shards belong to the first process that opens them, and are served
    until that process ends, or closes all the handles that it constructed.

    A shard that does not answer is *away*. `sample`, `batches`, `len`, `wait`, `status` and updates of priorities go on
    without it, and give a `ShardWarning`. A call that needs that shard, or finds every shard away, raises
    `ShardUnavailableError` after `timeout` seconds. After `close`, calls that read or write raise `ClosedError`.

    Parameters
    ----------
    root : str or path
        The folder that holds the shards on each node. `~` and `$NAME` in it are expanded on that node.
    shards : int, optional
        The number of shards. By default, one for each node that has `resource`.
    capacity : int, optional
        How many steps to keep in all. Each shard keeps its newest steps, up to an equal part of this. By default, all
        steps are kept.
    split : int, optional
        The number of steps in a chunk.
    schema : dict, optional
        A `Field` for some or all of the fields. The first step fixes whatever this leaves open, for all shards.
    ends : str or iterable of str, optional
        The flags that end an episode, as for `ReplayBuffer`.
    mode : {"a", "x", "r+"}
        "a" creates the buffer or resumes it, "x" only creates it, and "r+" only resumes it.
    resource : str
        New shards are placed in turn on the nodes that have this Ray resource. None of it is reserved.
    timeout : float
        How many seconds a call waits for a shard.
    seed : int, optional
        Seeds the draws of this handle, but not those of its copies.
    limit : None
        A `RateLimit` is refused with `NotImplementedError`.

    Raises
    ------
    RuntimeError
        If `ray.init` has not been called.
    ValueError
        If an argument is out of range, no node has `resource`, or a variable in `root` is not set on a shard's node.
    StoreNotFoundError
        If a shard is on no running node, or if there is no buffer and `mode` is "r+".
    StoreExistsError
        If there is a buffer, and `mode` is "x".
    NotAStoreError
        If `root` holds something else, or the nodes have different buffers or different copies of a shard there.
    SchemaError
        If `shards`, `capacity`, `split`, `schema` or `ends` differs from the buffer's.
    ShardUnavailableError
        If a node does not answer, or a shard does not start.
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
        limit: None = None,
    ) -> None:
        if limit is not None:
            raise NotImplementedError(
                f"got limit={limit!r}, but a rate limit is kept in the memory of one host, so a sharded buffer has "
                "none. Omit it, or use a ReplayBuffer"
            )
        root = local_text(root, "a folder on the nodes' disks")
        if mode not in ("a", "r+", "x"):
            raise ValueError(f"got mode={mode!r}, expected 'a', 'r+' or 'x'")
        shards = None if shards is None else whole_number(shards, "shards")
        if shards is not None and shards >= SHARD_LIMIT:
            raise ValueError(f"got shards={shards}, expected fewer than {SHARD_LIMIT}")
        if not 0 < timeout < _TIMEOUT_LIMIT:
            raise ValueError(f"got timeout={timeout}, expected seconds above 0 and below {_TIMEOUT_LIMIT:g}")
        capacity = None if capacity is None else step_count(capacity, "capacity")
        seed = None if seed is None else whole_number(seed, "seed", 0)
        options = {"split": split, "schema": declare(schema or {}), "ends": end_names(ends)}
        if not ray.is_initialized():
            raise RuntimeError("Ray is not running here: call ray.init() first, to say which cluster has the shards")
        # A root that begins with `~` or a variable can be made absolute only on each node.
        root = os.path.normpath(root) if root[0] in "~$" else os.path.abspath(root)

        opening = acquire_keeper(root)
        try:
            family, actors, steps_so_far = opening.ask_keeper("open", shards, capacity, mode, resource, options)
        except BaseException:
            release_keeper(opening)
            raise
        self._attach(Cluster(root, opening.keeper, actors, timeout), family)
        # The seed is mixed with how far the buffer has come, so that a resumed run does not repeat its draws.
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(steps_so_far,)))
        self._is_copy = False

    def _attach(self, cluster: Cluster, family: Family) -> None:
        """Set the attributes to those of an unpickled copy. The constructor then changes two of them."""
        self._unchecked_cluster = cluster
        self._root = cluster.root
        self._family = family
        self._sampler = sampler.Sampler(cluster)
        self._priorities = ShardedPriorities(cluster)
        self._rng = np.random.default_rng()
        self._is_copy = True
        self._closed = False
        self._local = threading.local()
        self._writers = weakref.WeakSet[ShardedWriter | ShardedVectorWriter]()

    def __getstate__(self) -> tuple[Cluster, Family]:
        return self._cluster, self._family

    def __setstate__(self, state: tuple[Cluster, Family]) -> None:
        self._attach(*state)

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the buffer at {self._root} is closed")

    @property
    def _cluster(self) -> Cluster:
        """The connection to the actors. Raises `ClosedError` after `close`."""
        self._require_open()
        return self._unchecked_cluster

    # Writing

    def writer(self, *, batch_steps: int = 256, max_in_flight: int = 4) -> ShardedWriter:
        """Start a new stream of episodes.

        Parameters
        ----------
        batch_steps : int
            The most steps to send to a shard in one batch. A batch is also limited to about 4 MB, and one that is not
            full is sent within about a second.
        max_in_flight : int
            How many batches may be sent and not yet acknowledged. Beyond that, a write waits.

        Returns
        -------
        ShardedWriter
            It is flushed and closed along with this handle.
        """
        writer = ShardedWriter(self._cluster, 1, batch_steps, max_in_flight)
        self._writers.add(writer)
        return writer

    def vector_writer(self, num_envs: int, *, batch_steps: int = 256, max_in_flight: int = 4) -> ShardedVectorWriter:
        """Start a new stream of episodes for each environment of a vector.

        Parameters
        ----------
        num_envs : int
            The number of environments.
        batch_steps, max_in_flight : int
            As for `writer`. They count the steps and batches of all environments together.

        Returns
        -------
        ShardedVectorWriter
            It is flushed and closed along with this handle.
        """
        writer = ShardedVectorWriter(self._cluster, whole_number(num_envs, "num_envs"), batch_steps, max_in_flight)
        self._writers.add(writer)
        return writer

    def _own_writer(self) -> ShardedWriter:
        """This thread's writer, which is made on first use."""
        writer: ShardedWriter = getattr(self._local, "writer", None) or self.writer()
        self._local.writer = writer
        return writer

    def _flush_own_writer(self) -> None:
        """Let this thread read its own writes."""
        if writer := getattr(self._local, "writer", None):
            writer.flush()

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Store one step, in this thread's stream of episodes. The step is sent later, so no id is returned.

        Each thread has its own `ShardedWriter` for `add`, `extend` and `end_episode`. That thread's `sample`, `batches`
        and `len` flush it first.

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
            If this or an earlier call's steps cannot be delivered, as for `ShardedWriter.flush`.
        """
        self._own_writer().add(step, **fields)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Store consecutive steps, in this thread's stream of episodes. As with `add`, no ids are returned.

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
            If this or an earlier call's steps cannot be delivered, as for `ShardedWriter.flush`.
        """
        self._own_writer().extend(steps, **fields)

    def end_episode(self, /, **labels: Any) -> None:
        """As `ReplayBuffer.end_episode`: end the episode of this thread's stream.

        Parameters
        ----------
        **labels
            Are refused with `NotImplementedError`.
        """
        self._own_writer().end_episode(**labels)

    def update(self, ids: npt.ArrayLike, values: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Change the mutable fields of stored steps. If it fails on one shard, the others may still have been changed.

        Parameters
        ----------
        ids : array of int
            The steps, in any shape. Ids that have expired are skipped, and so is the padding id -1.
        values : dict, optional
            An array for each field to change, whose leading axes are those of `ids`.
        **fields
            More fields, as keywords.

        Raises
        ------
        SchemaError
            If a field is not mutable, or its values do not fit. Nothing is changed.
        NotLiveError
            If an id has not been given out.
        ShardUnavailableError
            If a shard that has one of the ids does not answer in time.
        """
        leaves = flatten(with_keywords(values, fields), paths=True)
        schema = self.schema
        where = as_ids(ids)
        rows = conform_update(leaves, schema, where.shape)
        where, rows = without_padding(where.ravel(), rows)
        local_ids, positions = group_by_shard(self._cluster, where)

        def call(shard: int, actor: Any) -> Any:
            own = positions[shard]
            return actor.update.remote(local_ids[own], {name: column[own] for name, column in rows.items()})

        self._cluster.ask_each(list(positions), call)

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
        """Draw a batch of live steps from the shards that are not away.

        Parameters
        ----------
        batch_size : int
            The number of rows.
        replace : bool
            Whether an id may be repeated within the batch.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        selector : Prioritized, optional
            One that was made for this buffer. By default every step has the same chance.
        view : View, optional
            Says what to read around each id, as `Window` and `NStep` do. It is pickled, and runs on the shards.
        rng : numpy.random.Generator, optional
            Is used instead of the handle's own generator.
        copy : bool
            If false, a batch that comes from a single shard is not copied, and its arrays may be read-only.

        Returns
        -------
        Batch
            The rows of all shards, shuffled together.

        Raises
        ------
        NotEnoughStepsError
            If the live steps cannot fill the request.
        SchemaError
            If a field is unknown.
        TypeError
            If `selector` is of another kind, or belongs to another buffer.
        """
        self._flush_own_writer()
        await_batch = self._request_batch(batch_size, replace, fields, selector, view, rng, copy)
        return await_batch()

    def sample_episodes(
        self,
        count: int,
        *,
        replace: bool = True,
        fields: Names = None,
        selector: Prioritized | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draw whole episodes from the shards that are not away, as `ReplayBuffer.sample_episodes` does.

        Parameters
        ----------
        count : int
            The number of episodes.
        replace, fields, selector, rng
            As for `sample`. A selector picks among the episodes' first steps.

        Returns
        -------
        Batch
            Arrays of shape `(count, longest, ...)`, with zeros after the end of each episode.

        Raises
        ------
        NotEnoughStepsError
            If too few episodes have ended and lost no steps.
        """
        count = whole_number(count, "count")
        return self.sample(count, replace=replace, fields=fields, selector=selector, view=WholeEpisodes(), rng=rng)

    def _request_batch(
        self,
        batch_size: int,
        replace: bool = True,
        fields: Names = None,
        selector: Prioritized | None = None,
        view: View | None = None,
        rng: np.random.Generator | None = None,
        copy: bool = True,
    ) -> Callable[[], Batch]:
        """Ask the shards for a batch, and return a function that waits for it."""
        self._require_open()
        size = whole_number(batch_size, "batch_size")
        require_protocols(None, view)
        priority = None
        if selector is not None:
            owner = selector.buffer if isinstance(selector, Prioritized) else None
            if not isinstance(owner, ShardedReplayBuffer) or owner._family != self._family:
                raise TypeError(
                    f"got selector={selector!r}, expected None or a Prioritized of the buffer at {self._root}"
                )
            priority = selector.alpha, selector.eps
        query = Query(replace, as_names(fields), view, priority)
        request = self._sampler.request(query, size, rng or self._rng)

        def await_batch() -> Batch:
            beta = selector.beta if selector else 0  # it may have been set since the request
            return self._sampler.finish(request, beta, copy)

        return await_batch

    def batches(
        self, batch_size: int, *, count: int | None = None, prefetch: int = 2, **options: Any
    ) -> Prefetcher[Batch]:
        """Sample batches ahead of time, on a thread.

        Parameters
        ----------
        batch_size : int
            The number of rows in each batch.
        count : int, optional
            How many batches to give. By default there is no end.
        prefetch : int
            How many batches to keep ready. The shards are asked for as many again ahead of time.
        **options
            The other arguments of this class's `sample`.

        Returns
        -------
        Prefetcher
            An iterator of batches. It raises the errors that `sample` would.

        Raises
        ------
        TypeError
            If an option is not an argument of `sample`.
        """
        if unknown := options.keys() - {"replace", "fields", "selector", "view", "rng", "copy"}:
            raise TypeError(f"got the options {sorted(unknown)}, expected only those of sample()")
        self._flush_own_writer()
        numbers = itertools.count() if count is None else range(whole_number(count, "count", 0))
        requests: Iterator[Callable[[], Batch]] = (self._request_batch(batch_size, **options) for _ in numbers)
        in_flight: collections.deque[Callable[[], Batch]] = collections.deque()

        def next_batch() -> Batch:
            in_flight.extend(itertools.islice(requests, prefetch + 1 - len(in_flight)))
            await_batch = in_flight.popleft()
            return await_batch()

        return Prefetcher(next_batch, count=count, prefetch=prefetch)

    def get(self, ids: npt.ArrayLike | range, *, fields: Names = None, view: View | None = None) -> Batch:
        """Read the steps at chosen ids.

        Parameters
        ----------
        ids : int, range or array of int
            Live ids of this buffer, in any shape.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        view : View, optional
            Says what to read around each id. It is pickled, and runs on the shards. By default, the step itself.

        Returns
        -------
        Batch
            Arrays whose leading axes are those of `ids`.

        Raises
        ------
        NotLiveError
            If an id is not live.
        NotEnoughStepsError
            If the view does not fit at an id.
        SchemaError
            If a field is unknown.
        ShardUnavailableError
            If a shard that has one of the ids does not answer in time.
        """
        return sampler.get(self._cluster, as_ids(ids), as_names(fields), view)

    def locate(self, ids: npt.ArrayLike | range) -> tuple[Array, Array]:
        """Find where steps are stored. This is only arithmetic, and does not check that the ids are live.

        Parameters
        ----------
        ids : int, range or array of int
            Ids of this buffer, in any shape.

        Returns
        -------
        shards : ndarray
            The number of each step's shard.
        local_ids : ndarray
            The id that each step has in its shard's store.
        """
        return split_ids(as_ids(ids))

    def wait(
        self, min_steps: int = 1, timeout: float | None = None, *, view: None = None, selector: None = None
    ) -> int:
        """Block until enough steps are live on the shards that are not away.

        Parameters
        ----------
        min_steps : int
            How many to wait for.
        timeout : float, optional
            The most seconds to wait. By default there is no limit.
        view, selector : None
            Any other value is refused with `NotImplementedError`.

        Returns
        -------
        int
            How many steps are live on those shards.

        Raises
        ------
        TimeoutError
            If the time is up.
        ValueError
            If `min_steps` is more than the capacity.
        """
        if view is not None or selector is not None:
            raise NotImplementedError(
                f"got view={view!r} and selector={selector!r}, but a sharded buffer waits only for live steps. Omit "
                "both, and try `sample` again if it raises NotEnoughStepsError"
            )
        require_capacity(min_steps, self.capacity)
        for _ in attempts(timeout, lambda: True):
            if (live := len(self)) >= min_steps:
                return live
            time.sleep(_POLL_SECONDS)
        raise TimeoutError(f"after {timeout} s, {self._root} has {live} of the {min_steps} steps waited for")

    # What is there

    def __len__(self) -> int:
        """The number of live steps on the shards that are not away."""
        self._flush_own_writer()
        live_ids = self._cluster.ask_present(lambda _, actor: actor.ids.remote())
        return sum(map(len, live_ids.values()))

    @property
    def shards(self) -> int:
        """The number of shards."""
        return self._family.shards

    @property
    def capacity(self) -> int | None:
        """The most steps that can be live on all shards together, or None if all are kept."""
        return self._family.capacity

    @property
    def schema(self) -> dict[str, Field]:
        """The fields, by names such as "obs/image". Before the first step, only those declared."""
        return dict(self._cluster.layout().fields)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called on this handle."""
        return self._closed

    def status(self) -> list[dict[str, Any]]:
        """Report where each shard is, and whether it answers.

        Returns
        -------
        list of dict
            A dict for each shard. "shard" is its number, "node" is Ray's id for its node, and "away" is a bool. Unless
            it is away, "path" is its store's folder, "pid" is its actor's process, and "ids" is the range of live ids
            in that store.
        """
        answers = self._cluster.ask_present(lambda _, actor: actor.status.remote())
        nodes = self._cluster.ask_keeper("homes")
        return [
            {"shard": shard, "node": node, "away": shard not in answers, **answers.get(shard, {})}
            for shard, node in enumerate(nodes)
        ]

    def __repr__(self) -> str:
        return f"<ShardedReplayBuffer {self._root!r}: {self.shards} shards, capacity {self.capacity}>"

    # The buffer as a whole

    def state_dict(self, **options: Any) -> None:
        """Raise `NotImplementedError`, because the shards cannot all be restored in one atomic step.

        Parameters
        ----------
        **options
            Are ignored.
        """
        raise NotImplementedError(
            "a sharded buffer has no state_dict, since its shards cannot all be restored in one atomic step. Open "
            f"{self._root} again to resume it, or take a snapshot of each shard's folder on its node"
        )

    def flush(self) -> None:
        """Flush this handle's writers, and make all acknowledged steps survive a power cut.

        Raises
        ------
        ShardUnavailableError
            If any shard does not answer in time.
        SyncError
            If a shard's disk fails to sync.
        """
        for writer in list(self._writers):
            writer.flush()
        self._cluster.ask_each(list(range(self.shards)), lambda _, actor: actor.flush.remote())

    def close(self) -> None:
        """Close this handle and its writers, as the end of a `with` block does.

        A copy of a handle does no more than that. A handle that was constructed also flushes the shards that are not
        away. If it is the last such handle in the process that the shards belong to, it stops them.

        Raises
        ------
        ShardUnavailableError
            If a writer cannot deliver its steps, or no shard answers. The handle is closed all the same.
        """
        if self._closed:
            return
        # The stack runs its callbacks from last to first, and runs all of them even if one raises.
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_closed", True)
            if not ray.is_initialized():
                return
            if not self._is_copy:
                stack.callback(release_keeper, self._unchecked_cluster)
                stack.callback(self._unchecked_cluster.ask_present, lambda _, actor: actor.flush.remote())
            for writer in list(self._writers):
                stack.callback(writer.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@priorities_of.register
def _priorities_of(buffer: ShardedReplayBuffer) -> ShardedPriorities:
    buffer._require_open()
    return buffer._priorities
