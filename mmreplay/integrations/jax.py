"""Batches for JAX. Importing this module makes `Batch` a pytree, whose leaves are its fields and its attributes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util import prefetch as prefetching
from .._util.optional import require
from .._util.prefetch import Prefetcher
from .._util.warn import warn
from ..batch import Batch
from ..errors import SchemaError
from ..mix import next_batch_of
from ..schema.names import flatten

if TYPE_CHECKING:
    import jax
else:
    jax = require("jax", "jax")

__all__ = ["batches", "to_device"]

_Names = tuple[tuple[str, ...], tuple[str, ...]]  # those of the fields, and those of the attributes
_ENABLE_X64 = 'jax.config.update("jax_enable_x64", True)'


def to_device(batch: Batch, device: Any = None) -> Batch:
    """Put the fields and the attributes of a batch on a device. Unlike `jax.device_put`, it changes no integer.

    Parameters
    ----------
    batch : Batch
        A batch of numpy arrays. JAX may go on using their memory, so do not pass it as `out=` afterwards.
    device : jax.Device or jax.sharding.Sharding, optional
        Where to put the arrays. By default, on JAX's default device.

    Returns
    -------
    Batch
        A new batch of JAX arrays. Unless JAX's 64-bit mode is on, 64-bit values have become 32-bit ones.

    Raises
    ------
    SchemaError
        If a field holds text or bytes, or a field or the ids hold an integer that JAX's type would change.
    """
    for name, values in [*flatten(batch).items(), *batch.extras().items()]:
        if values.dtype == object:
            raise SchemaError(
                f"field {name!r} holds text or bytes, which JAX cannot hold; sample with fields= to leave it out"
            )
        if (value := _overflowing_value(values)) is not None:
            raise SchemaError(f"{name!r} has the value {value}, which JAX would cut to 32 bits; call {_ENABLE_X64}")
    on_device: Batch = jax.device_put(batch, device)
    return on_device


def batches(
    buffer: Any, batch_size: int, device: Any = None, *, count: int | None = None, prefetch: int = 2, **options: Any
) -> Prefetcher[Batch]:
    """Sample batches and put them on a device ahead of time, on a thread.

    Parameters
    ----------
    buffer : ReplayBuffer, Mix or ShardedReplayBuffer
        Where to draw from.
    batch_size : int
        The number of rows in each batch.
    device : jax.Device or jax.sharding.Sharding, optional
        Where to put the arrays. By default, on JAX's default device.
    count : int, optional
        How many batches to give. By default there is no end.
    prefetch : int
        How many batches to keep ready.
    **options
        The other arguments of `sample`, except `out`.

    Returns
    -------
    Prefetcher
        An iterator of batches. It raises what `sample` or `to_device` raises, and waits for the ids of a `Queue`.
    """

    def sample(size: int, **options: Any) -> Batch:
        return to_device(next_batch_of(buffer, size, **options), device)

    return prefetching.batches(sample, batch_size, count, prefetch, options)


def _overflowing_value(values: object) -> int | None:
    """A value of a numpy array that JAX would change when it narrows the dtype, or None."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return None
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
    for extreme in (int(values.min()), int(values.max())):
        if not limits.min <= extreme <= limits.max:
            return extreme
    return None


def _flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], _Names]:
    # The names are sorted, as JAX sorts those of a dict, so that their order is no part of the tree's structure.
    # An attribute that `tree.map` has set to None stays a part of it.
    fields, attributes = tuple(sorted(batch)), tuple(sorted(vars(batch)))
    if _overflowing_value(vars(batch).get("ids")) is not None:
        warn(f"this batch has ids of 2**31 or more, which JAX cuts to 32 bits; call {_ENABLE_X64}")
    children: list[tuple[Any, Any]] = [(jax.tree_util.DictKey(name), batch[name]) for name in fields]
    children += [(jax.tree_util.GetAttrKey(name), getattr(batch, name)) for name in attributes]
    return children, (fields, attributes)


def _unflatten(names: _Names, children: Iterable[Any]) -> Batch:
    fields, attributes = names
    values = list(children)
    batch = Batch(zip(fields, values[: len(fields)], strict=True))
    vars(batch).update(zip(attributes, values[len(fields) :], strict=True))
    return batch


jax.tree_util.register_pytree_with_keys(Batch, _flatten, _unflatten)
