"""Conversions between TorchRL's keys and TensorDicts and a store's field names and arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from ...errors import SchemaError
from ...schema.field import is_bfloat16
from ...schema.values import as_array
from ..torch.tensors import as_tensor

Key = str | tuple[str, ...]


def is_key(item: object) -> bool:
    """Whether `item` is a key of a TensorDict: a string, or a tuple of one or more keys."""
    if isinstance(item, str):
        return True
    return isinstance(item, tuple) and bool(item) and all(map(is_key, item))


def name_of(key: Any) -> str:
    """The store's name for a key: "next/done" for ("next", "done")."""
    if not is_key(key):
        raise TypeError(f"got the key {key!r}, expected a string or a tuple of strings")
    return key if isinstance(key, str) else "/".join(map(name_of, key))


def as_steps(data: Any, axes: int) -> Any:
    """Return a TensorDict or a dict of tensors as a TensorDict. Raises unless it has `axes` batch axes."""
    if isinstance(data, dict):
        data = TensorDict(data)
        data.auto_batch_size_(axes)
    if not isinstance(data, Mapping) or not is_tensor_collection(data):
        raise TypeError(f"got a {type(data).__name__}, expected a TensorDict or a dict of tensors")
    steps: Any = data
    if steps.batch_dims != axes:
        raise SchemaError(
            f"got the batch size {list(steps.batch_size)}, expected [] for add and [steps] for extend, in every field; "
            "for [environments, time], extend with data.reshape(-1)"
        )
    return steps


def as_tree(data: Any) -> dict[str, Any]:
    """Turn a TensorDict or a dict into nested dicts of values that a store takes. Empty groups are left out."""
    if not isinstance(data, Mapping):
        raise TypeError(f"got a {type(data).__name__}, expected a TensorDict or a dict of tensors")
    tree: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu()
        elif is_non_tensor(value):
            value = np.array(value.tolist(), object)
        elif isinstance(value, Mapping):
            value = as_tree(value)
            if not value:
                continue
        *groups, last = key if isinstance(key, tuple) else [key]
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = value
    return tree


def as_entry(rows: Any) -> Any:
    """Turn an array into an entry of a TensorDict: a tensor for numbers, and non-tensor data for text."""
    rows = np.asarray(rows)
    if rows.dtype.kind in "biufc":
        return torch.from_numpy(rows)
    if is_bfloat16(rows.dtype):
        return as_tensor(rows)
    return NonTensorStack.from_list(rows.tolist()) if rows.ndim else rows.item()


def same_values(stored: Any, given: Any) -> bool:
    """Whether two arrays have the same shape and values. NaN counts as equal to NaN."""
    stored = np.asarray(stored)
    if is_bfloat16(stored.dtype):  # numpy cannot read torch's bfloat16, so both are compared as float32
        stored, given = stored.astype(np.float32), as_array("", given)
    can_have_nan = stored.dtype.kind in "fc"  # `equal_nan` raises on text
    return np.array_equal(stored, given, equal_nan=can_have_nan)
