"""Batches as tensors, and datasets for PyTorch's DataLoader."""

import itertools
import multiprocessing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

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


def to_tensors(batch: Batch, device: "torch.device | str" = "cpu") -> Batch:
    """The batch and its attributes as tensors; text stays as it is. On the CPU they share the batch's memory.

    To a CUDA device they go through pinned memory, without blocking.
    """
    target = torch.device(device)

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(part) for key, part in value.items()}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return value
        tensor = torch.as_tensor(value)
        return _pinned(tensor).to(target, non_blocking=True) if _wants_pinned(target) else tensor.to(target)

    tensors = Batch(move(batch))
    vars(tensors).update(move(batch.extras()))
    return tensors


def sample(buffer: ReplayBuffer, batch_size: int, device: "torch.device | str" = "cpu", **options: Any) -> Batch:
    """`to_tensors(buffer.sample(...))`, but for a CUDA device plain rows are read straight into pinned memory."""
    direct = options.get("view") is None and options.get("out") is None and options.get("replace", True)
    if not (direct and _wants_pinned(torch.device(device)) and len(buffer)):
        return to_tensors(buffer.sample(batch_size, **options), device)
    schema, staged, arrays = buffer.schema, {}, {}
    for name in schema if options.get("fields") is None else select(schema, options["fields"]):
        kind = kind_of(schema[name])
        if not kind.has_fixed_size:
            staged[name] = arrays[name] = kind.empty(batch_size)
        else:  # torch hands such a block out again only once the copy from it has finished
            tensor: Any = _empty_pinned((batch_size, *kind.shape), getattr(torch, kind.dtype.name))
            staged[name], arrays[name] = tensor, tensor.numpy()
    batch = buffer.sample(batch_size, **{**options, "out": Batch(nest(arrays))})
    batch.update(nest(staged))
    return to_tensors(batch, device)


def _wants_pinned(device: "torch.device") -> bool:
    return device.type == "cuda"


def _pinned(tensor: "torch.Tensor") -> "torch.Tensor":
    return tensor.pin_memory()


def _empty_pinned(shape: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
    return torch.empty(shape, dtype=dtype, pin_memory=True)


class _Dataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
        options: dict[str, Any],
    ) -> None:
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = (torch.distributed.get_rank() if grouped else 0) if rank is None else rank
        self.world_size = (torch.distributed.get_world_size() if grouped else 1) if world_size is None else world_size
        if whole_number(self.rank, "rank", 0) >= whole_number(self.world_size, "world_size"):
            raise ValueError(f"got rank={self.rank}, expected less than world_size={self.world_size}")
        self._prefix = options.pop("prefix", "")
        if refused := sorted(options.keys() & {"out", "rng"}):
            raise ValueError(f"got {refused}, which a dataset's workers cannot share")
        self.buffer, self.batch_size, self.seed, self._options = (
            buffer,
            whole_number(batch_size, "batch_size"),
            seed,
            options,
        )
        self._passes = 0
        # Workers are copies, which may or may not outlive a pass. Here they agree on which pass this is.
        self._shared: Any = multiprocessing.get_context("spawn").Array("q", 6)

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, as when resuming. Otherwise passes count from 0 by themselves."""
        self._shared[2] = whole_number(epoch, "epoch", 0)

    def _begin(self) -> tuple[int, range, int, int]:
        """The pass's number, the ids live at its start, this worker's number, and how many there are."""
        worker, self._passes = torch.utils.data.get_worker_info(), self._passes + 1
        key = [(worker.seed - worker.id) % (1 << 62), self._passes] if worker else [-1, self._passes]
        with self._shared.get_lock():
            if self._shared[:2] != key:  # the first to arrive
                ids, epoch = self.buffer.ids, self._shared[2]
                self._shared[:] = [*key, epoch + 1, epoch, ids.start, ids.stop]
            epoch, start, stop = self._shared[3:]
        return epoch, range(start, stop), *((worker.id, worker.num_workers) if worker else (0, 1))

    def _sample(self, **options: Any) -> Batch:
        return self.buffer.sample(self.batch_size, **self._options, **options)

    def _item(self, batch: Batch) -> dict[str, Any]:
        return to_tensors(batch).to_dict(self._prefix)


class ReplayDataset(_Dataset):
    """Batches drawn at random: `count` in each pass and rank, or no end of them. Use `DataLoader(batch_size=None)`.

    Each is a plain dict of tensors, as `Batch.to_dict(prefix)` makes it. `options` are those of `ReplayBuffer.sample`.
    Each rank, worker and pass has its own random stream, from `seed`, which is by default torch's.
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
            raise ValueError("got an Epochs selector, which each worker would go through whole: use EpochDataset")
        super().__init__(buffer, batch_size, torch.initial_seed() if seed is None else seed, rank, world_size, options)
        self._count = None if count is None else whole_number(count, "count", 0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epoch, ids, worker, workers = self._begin()
        rng = np.random.default_rng([self.seed, epoch, self.rank, worker, ids.stop])
        turns = itertools.count() if self._count is None else range(worker, self._count, workers)
        return (self._item(self._sample(rng=rng)) for _ in turns)


class EpochDataset(_Dataset):
    """Each live step once in a pass, over all workers and ranks, in a new order each pass. See `ReplayDataset`.

    A worker's last batch may be short; `drop_last` drops it, and gives every rank as many batches. All ranks need the
    same `seed`. They go through `ids`, by default those that rank 0 finds live when the dataset is made.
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
            raise ValueError(f"got {refused}, but EpochDataset picks the steps itself")
        super().__init__(buffer, batch_size, seed, rank, world_size, options)
        if ids is None and self.world_size > 1:
            agreed = [buffer.ids]
            if world_size is None:
                torch.distributed.broadcast_object_list(agreed)
            ids = agreed[0]
        self._drop_last, self._ids = drop_last, ids

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epoch, live, worker, workers = self._begin()
        ids, shard = (
            live if self._ids is None else self._ids,
            (worker * self.world_size + self.rank, workers * self.world_size),
        )
        entropy = np.random.SeedSequence([self.seed, epoch])
        order = Epochs(int(entropy.generate_state(1)[0]), shard=shard, ids=ids)
        batches = self._batches(order, np.random.default_rng([self.seed, epoch, shard[0]]))
        return itertools.islice(batches, len(ids) // shard[1] // self.batch_size if self._drop_last else None)

    def _batches(self, order: Epochs, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
        while not order.epoch:
            try:
                batch = self._sample(selector=order, replace=False, rng=rng)
            except NotEnoughStepsError:  # this worker's share has no usable step
                return
            overran = order.epoch > 1 or (order.epoch and order.state_dict()["position"])  # the rest had expired
            if not overran and not (self._drop_last and len(batch.ids) < self.batch_size):
                yield self._item(batch)
