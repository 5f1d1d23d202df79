"""Checking pushed values, whose shapes may have extra axes of length 1 as in the original classes."""

from typing import Any

from .._util.arrays import Array
from ..errors import SchemaError
from ..schema.values import as_array


def as_numbers(name: str, value: Any) -> Array:
    """The value of the field `name` as an array. Raises `SchemaError` unless it is one or more numbers."""
    array = as_array(name, value)
    if array.dtype.kind not in "biufc" or not array.size:
        raise SchemaError(f"field {name!r} got {value!r:.60}, expected a number or an array of them")
    return array


def with_shape(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """The value as an array of `shape`. Raises `SchemaError` if its own differs by more than axes of length 1."""
    array = as_numbers(name, value)
    if array.shape != shape and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise SchemaError(f"field {name!r} got the shape {array.shape}, expected {shape}")
    return array.reshape(shape)
