"""Batches as tensors, and datasets for PyTorch's DataLoader."""

import itertools
import multiprocessing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._util.optional import require
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..errors import NotEnoughStepsError
from ..sampling.epochs import Epochs
from ..schema.field import nest, select, whole_number
from ..schema.kinds import kind_of

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["EpochDataset", "ReplayDataset", "sample", "to_tensors"]

# The layout of the array of int64 that the workers of a dataset share.
_PASS_KEY = slice(0, 2)  # two numbers that tell the current pass from any other
_NEXT_EPOCH = 2  # the number that the next pass will get
_CURRENT_PASS = slice(3, 6)  # the number of the current pass, and the start and stop of the ids live when it began
_SHARED_LENGTH = 6


def to_tensors(batch: Batch, device: "torch.device | str" = "cpu") -> Batch:
    """Convert the fields and the attributes of a batch to tensors. Text stays as it is.

    Parameters
    ----------
    batch : Batch
        The batch to convert.
    device : torch.device or str
        Where to put the tensors. To a CUDA device they are copied through pinned memory, without blocking.

    Returns
    -------
    Batch
        A new batch. On the CPU its tensors share memory with the arrays of `batch`.
    """
    target = torch.device(device)

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert(part) for key, part in value.items()}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return value
        tensor = torch.as_tensor(value)
        if _wants_pinned(target):
            return _pinned(tensor).to(target, non_blocking=True)
        return tensor.to(target)

    tensors = Batch(convert(batch))
    vars(tensors).update(convert(batch.extras()))
    return tensors


def sample(buffer: ReplayBuffer, batch_size: int, device: "torch.device | str" = "cpu", **options: Any) -> Batch:
    """Draw a batch as tensors.

    The result is that of `to_tensors(buffer.sample(...), device)`. For a CUDA device it saves a copy by reading the
    rows straight into pinned memory, unless the options have a `view`, an `out` or `replace=False`.

    Parameters
    ----------
    buffer : ReplayBuffer
        The buffer to draw from.
    batch_size : int
        The number of rows.
    device : torch.device or str
        Where to put the tensors.
    **options
        The other arguments of `ReplayBuffer.sample`.

    Returns
    -------
    Batch
        Its fields and attributes are tensors, except for text.

    Raises
    ------
    NotEnoughStepsError
        If the live steps cannot fill the request.
    SchemaError
        If a field is unknown, or `out` has another form.
    """
    can_preallocate = options.get("view") is None and options.get("out") is None and options.get("replace", True)
    if can_preallocate and _wants_pinned(torch.device(device)) and len(buffer):
        batch = _sample_into_pinned(buffer, batch_size, options)
    else:
        batch = buffer.sample(batch_size, **options)
    return to_tensors(batch, device)


def _sample_into_pinned(buffer: ReplayBuffer, batch_size: int, options: dict[str, Any]) -> Batch:
    """Draw a batch whose fields are tensors in pinned memory. Text fields are arrays."""
    schema = buffer.schema
    names = schema if options.get("fields") is None else select(schema, options["fields"])
    fields: dict[str, Any] = {}
    arrays = {}  # numpy's views of the same memory
    for name in names:
        kind = kind_of(schema[name])
        if kind.has_fixed_size:
            # Torch reuses a pinned block only once the copy from it has finished, so each batch asks for new ones.
            fields[name] = _empty_pinned((batch_size, *kind.shape), getattr(torch, kind.dtype.name))
            arrays[name] = fields[name].numpy()
        else:
            fields[name] = arrays[name] = kind.empty(batch_size)
    batch = buffer.sample(batch_size, **{**options, "out": Batch(nest(arrays))})
    batch.update(nest(fields))
    return batch


# The next three functions hold all that needs CUDA, so that tests can replace them on a machine without it.


def _wants_pinned(device: "torch.device") -> bool:
    return device.type == "cuda"


def _pinned(tensor: "torch.Tensor") -> "torch.Tensor":
    return tensor.pin_memory()


def _empty_pinned(shape: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
    return torch.empty(shape, dtype=dtype, pin_memory=True)


class _Pass(NamedTuple):
    """One iteration over a dataset, as one of the DataLoader's workers sees it."""

    epoch: int
    live_ids: range
    """The ids that were live when the first worker began the pass."""
    worker: int
    num_workers: int


class _Dataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """What both datasets share. They get pickled with their attributes, so the names of those must stay as they are."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
        options: dict[str, Any],
    ) -> None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if rank is None:
            rank = torch.distributed.get_rank() if is_distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if is_distributed else 1
        if whole_number(rank, "rank", 0) >= whole_number(world_size, "world_size"):
            raise ValueError(f"got rank={rank}, expected less than world_size={world_size}")
        self.rank = rank
        self.world_size = world_size
        self._prefix = options.pop("prefix", "")
        if refused := sorted(options.keys() & {"out", "rng"}):
            raise ValueError(f"got the options {refused}, which a dataset's workers cannot share; leave them out")
        self.buffer = buffer
        self.batch_size = whole_number(batch_size, "batch_size")
        self.seed = seed
        self._options = options
        self._passes = 0  # how many passes this copy of the dataset has begun
        # Each worker has its own copy of the dataset, which may or may not outlive a pass. So the workers agree on the
        # number of a pass through shared memory.
        self._shared: Any = multiprocessing.get_context("spawn").Array("q", _SHARED_LENGTH)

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
        self._shared[_NEXT_EPOCH] = whole_number(epoch, "epoch", 0)

    def _begin_pass(self) -> _Pass:
        worker = torch.utils.data.get_worker_info()
        self._passes += 1
        # A DataLoader draws a new base seed whenever it starts workers, and adds each worker's id to it. Persistent
        # workers keep their seeds, but their count of passes goes up. The modulus makes the seed fit an int64.
        base_seed = (worker.seed - worker.id) % (1 << 62) if worker else -1
        key = [base_seed, self._passes]
        with self._shared.get_lock():
            if self._shared[_PASS_KEY] != key:  # this worker is the first to begin the pass
                ids = self.buffer.ids
                epoch = self._shared[_NEXT_EPOCH]
                self._shared[:] = [*key, epoch + 1, epoch, ids.start, ids.stop]
            epoch, start, stop = self._shared[_CURRENT_PASS]
        if worker:
            return _Pass(epoch, range(start, stop), worker.id, worker.num_workers)
        return _Pass(epoch, range(start, stop), worker=0, num_workers=1)

    def _sample(self, **options: Any) -> Batch:
        return self.buffer.sample(self.batch_size, **self._options, **options)

    def _as_item(self, batch: Batch) -> dict[str, Any]:
        return to_tensors(batch).to_dict(self._prefix)


class ReplayDataset(_Dataset):
    """An iterable dataset of batches that are drawn at random. Use it with `DataLoader(batch_size=None)`.

    Each item is a plain dict of tensors, with the fields and the attributes of a batch, as `Batch.to_dict` makes it.
    Each rank, worker and pass draws its own random numbers.

    Parameters
    ----------
    buffer : ReplayBuffer
        The buffer to draw from.
    batch_size : int
        The number of rows in each batch.
    count : int, optional
        How many batches each rank gets in a pass, from all of its workers together. By default there is no end.
    seed : int, optional
        Seeds the draws. By default it is `torch.initial_seed()`.
    rank, world_size : int, optional
        The number of this process, and how many there are. By default they come from `torch.distributed`, or are 0
        and 1 if that is not initialized.
    **options
        The other arguments of `ReplayBuffer.sample`, except `out` and `rng`; and `prefix`, for `Batch.to_dict`.

    Raises
    ------
    ValueError
        If `rank` is not less than `world_size`, or the options have `out`, `rng` or an `Epochs` selector.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int,
        *,
        count: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(options.get("selector"), Epochs):
            raise ValueError("got an Epochs selector, with which every worker would read every step: use EpochDataset")
        super().__init__(buffer, batch_size, torch.initial_seed() if seed is None else seed, rank, world_size, options)
        self._count = None if count is None else whole_number(count, "count", 0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begin a pass, and return this worker's batches. The iterator raises what `ReplayBuffer.sample` raises."""
        epoch, live_ids, worker, num_workers = self._begin_pass()
        rng = np.random.default_rng([self.seed, epoch, self.rank, worker, live_ids.stop])
        batch_numbers = itertools.count() if self._count is None else range(worker, self._count, num_workers)
        return (self._as_item(self._sample(rng=rng)) for _ in batch_numbers)


class EpochDataset(_Dataset):
    """An iterable dataset that gives each step once in a pass, over all workers and ranks together.

    Each pass has a new order, and skips the steps that expire before their turn. The items are those of
    `ReplayDataset`. Use it with `DataLoader(batch_size=None)`.

    Parameters
    ----------
    buffer : ReplayBuffer
        The buffer to read.
    batch_size : int
        The number of rows in each batch. The last batch of each worker may have fewer.
    drop_last : bool
        Whether to drop those short batches. Every rank then gets the same number of batches, provided that no step is
        skipped.
    seed : int
        Fixes the order. All ranks need the same one.
    ids : range, optional
        The ids to go through. With one rank, the default is the ids that are live when each pass begins. With several,
        it is those that are live when the dataset is made: on rank 0, or on each rank if `world_size` is given.
    rank, world_size : int, optional
        The number of this process, and how many there are. By default they come from `torch.distributed`, or are 0
        and 1 if that is not initialized.
    **options
        `fields` and `view`, for `ReplayBuffer.sample`; and `prefix`, for `Batch.to_dict`.

    Raises
    ------
    ValueError
        If `rank` is not less than `world_size`, or the options have `selector`, `replace`, `out` or `rng`.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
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
        super().__init__(buffer, batch_size, seed, rank, world_size, options)
        if ids is None and self.world_size > 1:  # all ranks must shuffle the same ids, even if the store is growing
            message = [buffer.ids]
            if world_size is None:
                torch.distributed.broadcast_object_list(message)
            ids = message[0]
        self._drop_last = drop_last
        self._ids = ids

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begin a pass, and return this worker's batches. There are none if its shard has no usable step."""
        epoch, live_ids, worker, num_workers = self._begin_pass()
        ids = live_ids if self._ids is None else self._ids
        shard = worker * self.world_size + self.rank
        num_shards = num_workers * self.world_size
        order_seed = int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])
        selector = Epochs(order_seed, shard=(shard, num_shards), ids=ids)
        batches = self._batches(selector, np.random.default_rng([self.seed, epoch, shard]))
        # With `drop_last`, every worker stops after as many full batches as the smallest shard has.
        limit = len(ids) // num_shards // self.batch_size if self._drop_last else None
        return itertools.islice(batches, limit)

    def _batches(self, selector: Epochs, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
        """Yield the batches of the selector's first epoch."""
        while not selector.epoch:
            try:
                batch = self._sample(selector=selector, replace=False, rng=rng)
            except NotEnoughStepsError:  # this worker's shard has no usable step
                return
            # If the rest of the first epoch had expired, the selector has taken this batch from the second.
            is_repeat = selector.epoch > 1 or (selector.epoch > 0 and selector.state_dict()["position"] > 0)
            is_dropped = self._drop_last and len(batch.ids) < self.batch_size
            if not is_repeat and not is_dropped:
                yield self._as_item(batch)
