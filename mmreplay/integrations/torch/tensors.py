"""Batches as tensors."""

from typing import Any

import numpy as np
import torch

from ...batch import Batch
from ...buffer import ReplayBuffer
from ...schema.field import is_bfloat16
from ...schema.kinds import kind_of
from ...schema.names import nest, select
from ...subset import Subset


def to_tensors(batch: Batch, device: torch.device | str = "cpu") -> Batch:
    """Convert the fields and the attributes of a batch to tensors. Text and bytes stay as they are.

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
        tensor = as_tensor(value)
        if _wants_pinned(target):
            return _pinned(tensor).to(target, non_blocking=True)
        return tensor.to(target)

    tensors = Batch(convert(batch))
    vars(tensors).update(convert(batch.extras()))
    return tensors


def as_tensor(value: Any) -> torch.Tensor:
    """As `torch.as_tensor`, but it also takes a numpy array of bfloat16."""
    if isinstance(value, np.ndarray) and is_bfloat16(value.dtype):
        return torch.as_tensor(value.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(value)


def sample(buffer: Any, batch_size: int, device: torch.device | str = "cpu", **options: Any) -> Batch:
    """Draw a batch as tensors.

    The result is that of `to_tensors(buffer.sample(...), device)`. For a CUDA device it saves a copy by reading the
    rows of a `ReplayBuffer` or a `Subset` straight into pinned memory, unless the options have a `view`, an `out` or
    `replace=False`, or a field is ragged.

    Parameters
    ----------
    buffer : ReplayBuffer, Subset, Mix or ShardedReplayBuffer
        What to draw from.
    batch_size : int
        The number of rows.
    device : torch.device or str
        Where to put the tensors.
    **options
        The other arguments of its `sample`.

    Returns
    -------
    Batch
        Its fields and attributes are tensors, except for text and bytes.

    Raises
    ------
    NotEnoughStepsError
        If the live steps cannot fill the request.
    SchemaError
        If a field is unknown, or `out` has another form.
    """
    can_pass_out = isinstance(buffer, ReplayBuffer | Subset) and options.get("out") is None
    has_known_shape = options.get("view") is None and options.get("replace", True)
    if can_pass_out and has_known_shape and _wants_pinned(torch.device(device)) and len(buffer):
        batch = _sample_into_pinned(buffer, batch_size, options)
    else:
        batch = buffer.sample(batch_size, **options)
    return to_tensors(batch, device)


def _sample_into_pinned(buffer: ReplayBuffer | Subset, batch_size: int, options: dict[str, Any]) -> Batch:
    """Draw a batch whose numbers are tensors in pinned memory. If a field is ragged, it draws an ordinary batch."""
    schema = buffer.schema
    names = schema if options.get("fields") is None else select(schema, options["fields"])
    if any(schema[name].ragged for name in names):
        return buffer.sample(batch_size, **options)
    fields: dict[str, Any] = {}
    arrays = {}  # numpy's views of the same memory
    for name in names:
        kind = kind_of(schema[name])
        if kind.has_fixed_size:
            # Torch reuses a pinned block only once the copy from it has finished, so each batch asks for new ones.
            fields[name] = _empty_pinned((batch_size, *kind.shape), getattr(torch, kind.dtype.name))
            arrays[name] = fields[name].view(torch.uint8).numpy().view(kind.dtype)  # `numpy()` refuses bfloat16
        else:
            fields[name] = arrays[name] = kind.empty(batch_size)
    batch = buffer.sample(batch_size, **{**options, "out": Batch(nest(arrays))})
    batch.update(nest(fields))
    return batch


# The next three functions hold all that needs CUDA, so that tests can replace them on a machine without it.


def _wants_pinned(device: torch.device) -> bool:
    return device.type == "cuda"


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory()


def _empty_pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, pin_memory=True)
