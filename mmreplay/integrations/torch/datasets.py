"""Datasets for PyTorch's DataLoader."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..._util.arguments import require_keys, step_count, whole_number
from ..._util.waiting import give_up_when
from ...batch import Batch
from ...buffer import ReplayBuffer
from ...internals import buffer_of
from ...mix import Mix, next_batch_of
from ...sampling.epochs import Epochs
from ...subset import StepSource
from .passes import GroupInfo, Pass, Passes, Plan, agree, current_group, current_worker, is_starting_a_process
from .progress import Progress, saved_pass
from .shards import ShardReader, ShardSelector, overlap, smallest_shard
from .tensors import to_tensors


class _Dataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """What both datasets share. They get pickled with their attributes, so the names of those must stay as they are."""

    _progress: Progress | None = None  # of the pass that this process is making
    _to_resume: Mapping[str, Any] | None = None  # the loaded state of a pass that the next iteration goes on with
    _was_just_loaded = False

    def __init__(
        self,
        buffer: StepSource | Mix,
        batch_size: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
        options: dict[str, Any],
    ) -> None:
        self._rank = None if rank is None else whole_number(rank, "rank", 0)
        self._world_size = None if world_size is None else whole_number(world_size, "world_size")
        # A process that has no group of its own uses this one. It has no address, since its key-value store may have
        # been closed by then.
        group = current_group()
        self._known_group = None if group is None else replace(group, address=None)
        if group or world_size is not None:
            self._require_valid_rank()
        self._prefix = options.pop("prefix", "")
        if refused := sorted(options.keys() & {"out", "rng"}):
            raise ValueError(f"got the options {refused}, which a dataset's workers cannot share; leave them out")
        self.buffer = buffer
        self.batch_size = whole_number(batch_size, "batch_size")
        self.seed = seed
        self._options = options
        self._passes = Passes()

    @property
    def rank(self) -> int:
        """The number of this process: as it was given or set, or else as `torch.distributed` has it now."""
        group = self._group()
        if self._rank is not None:
            return self._rank
        return group.rank if group else 0

    @rank.setter
    def rank(self, rank: int) -> None:
        self._rank = whole_number(rank, "rank", 0)

    @property
    def world_size(self) -> int:
        """The number of ranks: as it was given or set, or else as `torch.distributed` has it now."""
        group = self._group()
        if self._world_size is not None:
            return self._world_size
        return group.size if group else 1

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self._world_size = whole_number(world_size, "world_size")

    def _group(self) -> GroupInfo | None:
        return current_group() or self._known_group

    def _require_valid_rank(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"got rank={self.rank}, expected less than world_size={self.world_size}")

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next pass, as when resuming. Without this call, passes are numbered from 0.

        Parameters
        ----------
        epoch : int
            The number, which goes into the seed of that pass. Later passes count on from it.

        Raises
        ------
        ValueError
            If it is negative.
        """
        epoch = whole_number(epoch, "epoch", 0)
        if self._to_resume and self._to_resume["epoch"] == epoch:
            return  # a loop that sets every epoch must still resume the pass that was loaded
        self._passes.set_epoch(self._group(), epoch)
        self._to_resume = None

    def state_dict(self) -> dict[str, Any]:
        """Save the seed and the number of the next pass, and how far a pass has come that this process is making.

        The workers of a plain `DataLoader` are other processes, so with those a loaded dataset goes on with the next
        pass. torchdata's `StatefulDataLoader` calls this in each worker, and so resumes within a pass.

        Returns
        -------
        dict
            A few plain values.
        """
        under_way = self._to_resume
        if under_way is None and self._progress is not None:
            under_way = self._progress.state_dict()
        return {"seed": int(self.seed), "next_epoch": self._passes.next_epoch(self._group()), "pass": under_way}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, at the next iteration.

        Parameters
        ----------
        state : dict
            What `state_dict` returned on the same rank. A pass that was under way needs the same number of workers.

        Raises
        ------
        ValueError
            If it lacks a key.
        """
        require_keys(state, ("seed", "next_epoch", "pass"), type(self).__name__)
        self._passes.set_epoch(self._group(), whole_number(state["next_epoch"], "next_epoch", 0))
        self.seed = state["seed"]
        self._to_resume = state["pass"]
        self._progress = None
        self._was_just_loaded = True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begin or resume a pass, and return this worker's batches. The iterator raises what `sample` raises."""
        self._require_valid_rank()
        if self._was_just_loaded and not self._to_resume:
            return self._begin_when_asked()
        return self._begin()

    def _begin_when_asked(self) -> Iterator[dict[str, Any]]:
        """After a load, a `StatefulDataLoader` may make an iterator only to drop it. That must not count as a pass."""
        yield from self._begin()

    def _begin(self) -> Iterator[dict[str, Any]]:
        is_worker = torch.utils.data.get_worker_info() is not None
        if is_worker:  # torch looks for the death of a worker's parent only between batches
            parent = os.getppid()
            give_up_when(lambda: os.getppid() != parent)
        saved = self._to_resume
        self._to_resume = None
        self._was_just_loaded = False
        current = saved_pass(saved) if saved else self._passes.begin(self._group(), self._plan)
        worker, num_workers = current_worker()
        if (current.worker, current.num_workers) != (worker, num_workers):
            raise ValueError(
                f"got the state of worker {current.worker} of {current.num_workers} in the middle of a pass, expected "
                f"that of worker {worker} of {num_workers}; resume with the same num_workers"
            )
        progress, batches = self._start(current)
        if saved:
            progress.load_state_dict(saved)
        self._progress = progress
        return self._items(progress, batches(progress.given), is_worker)

    def _start(self, current: Pass) -> tuple[Progress, Callable[[int], Iterator[Batch]]]:
        """Return this worker's state at the start of the pass, and a function that makes an iterator of its batches.

        That function takes the number of batches that have been given already, which is not 0 in a resumed pass.
        """
        raise NotImplementedError

    def _items(self, progress: Progress, batches: Iterator[Batch], is_worker: bool) -> Iterator[dict[str, Any]]:
        try:
            for batch in batches:
                progress.given += 1
                yield to_tensors(batch).to_dict(self._prefix)
        finally:
            # A worker that has finished is still part of the pass, which the others may be in the middle of.
            if self._progress is progress and not is_worker:
                self._progress = None

    def _plan(self, epoch: int, num_workers: int) -> Plan:
        """Decide what a pass goes through. On each rank, the first worker to begin the pass calls this."""
        return Plan([buffer.ids for buffer in self._buffers()])

    def _buffers(self) -> list[ReplayBuffer]:
        return list(map(buffer_of, self._sources()))

    def _sources(self) -> list[StepSource]:
        return self.buffer.buffers if isinstance(self.buffer, Mix) else [self.buffer]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it is told of its parent's. Any other copy finds its own.
        return {**vars(self), "_known_group": self._group() if is_starting_a_process() else None, "_progress": None}


class ReplayDataset(_Dataset):
    """An iterable dataset of batches that are drawn at random. Use it with `DataLoader(batch_size=None)`.

    Each item is a plain dict of tensors, with the fields and the attributes of a batch, as `Batch.to_dict` makes it.
    Each rank, worker and pass draws its own random numbers. With a `Queue` as the selector, each waits for its ids.

    Parameters
    ----------
    buffer : ReplayBuffer, Subset or Mix
        What to draw from.
    batch_size : int
        The number of rows in each batch.
    count : int, optional
        How many batches each rank gets in a pass, from all of its workers together. By default there is no end.
    seed : int, optional
        Seeds the draws. By default it is `torch.initial_seed()`.
    rank, world_size : int, optional
        The number of this process, and how many there are. By default they come from `torch.distributed` when a pass
        begins, or are 0 and 1 if that is not initialized.
    **options
        The other arguments of the buffer's `sample`, except `out` and `rng`; and `prefix`, for `Batch.to_dict`.

    Raises
    ------
    ValueError
        If `rank` is not less than `world_size`, the options have `out` or `rng`, or a selector is an `Epochs`.
    """

    def __init__(
        self,
        buffer: StepSource | Mix,
        batch_size: int,
        *,
        count: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        selectors = [options.get("selector")]
        if isinstance(buffer, Mix):
            if "selector" in options:
                raise ValueError("got selector= with a Mix, which has one for each buffer: pass Mix(selectors=)")
            selectors = list(buffer.selectors)
        if any(isinstance(selector, Epochs) for selector in selectors):
            raise ValueError("got an Epochs selector, with which every worker would read every step: use EpochDataset")
        super().__init__(buffer, batch_size, torch.initial_seed() if seed is None else seed, rank, world_size, options)
        self._count = None if count is None else step_count(count, "count", 0)

    def _start(self, current: Pass) -> tuple[Progress, Callable[[int], Iterator[Batch]]]:
        epoch, plan, worker, num_workers = current
        rng = np.random.default_rng([self.seed, epoch, self.rank, worker, *(ids.stop for ids in plan.ids)])

        def batches(given: int) -> Iterator[Batch]:
            numbers = itertools.count() if self._count is None else range(worker, self._count, num_workers)[given:]
            return (next_batch_of(self.buffer, self.batch_size, rng=rng, **self._options) for _ in numbers)

        selection = self.buffer if isinstance(self.buffer, Mix) else self._options.get("selector")
        return Progress(current, rng, selection), batches


class EpochDataset(_Dataset):
    """An iterable dataset that gives each step once in a pass, over all workers and ranks together.

    Each pass has a new order, and skips the steps that expire before their turn. The items are those of
    `ReplayDataset`. Use it with `DataLoader(batch_size=None)`. All ranks must begin the same passes, with the same
    number of workers.

    Parameters
    ----------
    buffer : ReplayBuffer, Subset or Mix
        What to read. The batches of a `Mix` keep its shares, so a pass ends when one buffer cannot fill its share.
    batch_size : int
        The number of rows in each batch. The last batch of each worker may have fewer.
    drop_last : bool
        Whether to give only full batches, and the same number of them on every rank. With several ranks, steps that
        were added during the pass then make up for those that expired. If there are too few, it warns and repeats some.
    seed : int
        Fixes the order. All ranks need the same one.
    ids : range, optional
        The ids to go through. The default is the ids that are live when each pass begins. Ranks that have no process
        group in which to agree on those keep to the ids that were live when the dataset was made, until one expires.
    rank, world_size : int, optional
        The number of this process, and how many there are. By default they come from `torch.distributed` when a pass
        begins, or are 0 and 1 if that is not initialized.
    **options
        `fields` and `view`, for `ReplayBuffer.sample`; and `prefix`, for `Batch.to_dict`.

    Raises
    ------
    ValueError
        If `rank` is not less than `world_size`, the options have `selector`, `replace`, `out` or `rng`, or a `Mix` has
        selectors or comes with `ids`.
    """

    def __init__(
        self,
        buffer: StepSource | Mix,
        batch_size: int,
        *,
        drop_last: bool = False,
        seed: int = 0,
        ids: range | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if refused := sorted(options.keys() & {"selector", "replace"}):
            raise ValueError(f"got the options {refused}, but EpochDataset picks the steps itself; leave them out")
        if ids is not None and (not isinstance(ids, range) or ids.step != 1):
            raise ValueError(f"got ids={ids!r}, expected a range with a step of 1")
        if isinstance(buffer, Mix):
            if any(selector is not None for selector in buffer.selectors):
                raise ValueError("got a Mix with selectors, but EpochDataset picks the steps itself; leave them out")
            if ids is not None:
                raise ValueError(f"got ids={ids} with a Mix, whose buffers each have their own ids; leave it out")
        super().__init__(buffer, batch_size, seed, rank, world_size, options)
        self._drop_last = drop_last
        self._ids = ids
        self._first_ids = [one.ids for one in self._buffers()]

    def _plan(self, epoch: int, num_workers: int) -> Plan:
        def plan_over(wanted: list[range]) -> Plan:
            ids = wanted if self._ids is None else [overlap(self._ids, wanted[0])]
            needs_count = self._drop_last and self.world_size > 1
            return Plan(ids, self._count_batches(ids, epoch, num_workers * self.world_size) if needs_count else None)

        live = [buffer.ids for buffer in self._buffers()]
        if self.world_size == 1:
            return plan_over(live)
        group = self._group()
        if group and group.address:
            paths = [str(buffer.path) for buffer in self._buffers()]
            view = type(self._options.get("view")).__name__
            topic = [paths, view, self._ids, self._drop_last, self.batch_size, self.seed, self.world_size, epoch]
            return agree(group, self.rank, repr(topic), lambda: plan_over(live))
        if self._ids is not None:
            return plan_over(live)
        # These ranks cannot communicate. While a store grows, the only ids that they are sure to agree on are those
        # that were live when the dataset was made. Once one of those expires, the store is full, and so they all see
        # the same number of live ids.
        agreed = []
        for first, now in zip(self._first_ids, live, strict=True):
            all_are_live = first and overlap(first, now) == first
            agreed.append(first if all_are_live else now)
        return plan_over(agreed)

    def _count_batches(self, ids: list[range], epoch: int, num_shards: int) -> int:
        """How many full batches each of the shards can give."""
        shares = self.buffer.shares if isinstance(self.buffer, Mix) else (1.0,)
        rows_per_batch = [round(share * self.batch_size, 9) for share in shares]
        spare = 0 if all(rows.is_integer() for rows in rows_per_batch) else 1  # a Mix may round a share up
        counts = []
        for place, (buffer, its_ids, rows) in enumerate(zip(self._sources(), ids, rows_per_batch, strict=True)):
            if rows:
                seed = (self.seed, epoch, place)
                usable = smallest_shard(buffer, its_ids, self._options.get("view"), seed, num_shards)
                counts.append(int(max(usable - spare, 0) // rows))
        return min(counts)

    def _start(self, current: Pass) -> tuple[Progress, Callable[[int], Iterator[Batch]]]:
        epoch, plan, worker, num_workers = current
        index = worker * self.world_size + self.rank
        shards = [
            ShardSelector(
                ids,
                (self.seed, epoch, place),
                (index, num_workers * self.world_size),
                only_full=self._drop_last or isinstance(self.buffer, Mix),
                takes_newer=plan.batches is not None and self._ids is None,
            )
            for place, ids in enumerate(plan.ids)
        ]
        rng = np.random.default_rng([self.seed, epoch, index])
        reader = ShardReader(self.buffer, shards, self.batch_size, self._options, rng)

        def batches(given: int) -> Iterator[Batch]:
            return reader.until_used_up() if plan.batches is None else reader.exactly(plan.batches - given)

        return Progress(current, rng, reader.selection), batches
