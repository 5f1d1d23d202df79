"""From a caller's values for any kind of field to the *plain* rows that an encoding takes.

A plain row is the bytes of its numbers in C order, or for text, bytes and ragged rows what `text.py` lays out. If a
JPEG field was given files, its plain row is a `JpegBytes`, or a tuple of them if it is a stack of frames.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from . import jpeg
from .defaults import default_row
from .field import Field
from .jpeg_rows import are_pixels, checked_pixels, jpeg_row
from .ragged import as_objects
from .text import encode_bytes, encode_text
from .values import (
    BYTES_TYPES,
    as_rows,
    cast,
    check_names,
    conform,
    is_list_of_rows,
    require_no_none,
    require_within_limit,
)


def checked_rows(name: str, field: Field, value: Any, leading: tuple[int, ...]) -> Array:
    """Check the value of one step, or with `leading=(count,)` of several, and return it with one leading axis.

    For a ragged field, or a JPEG field that was given any file, that is an object array with an element for each row.
    """
    if field.ragged:
        return _row_by_row(name, field, value, leading, _ragged_row)
    if field.codec == jpeg.JPEG and not are_pixels(field, value, leading):
        return _row_by_row(name, field, value, leading, jpeg_row)
    if field.opaque:
        rows = _row_by_row(name, field, value, leading, _bytes_row)
        return as_objects([item for row in rows for item in row]).reshape(len(rows), *(field.shape or ()))
    rows = (checked_pixels if field.codec == jpeg.JPEG else conform)(name, field, value, leading)
    return rows if leading else rows[None]


def plain_rows(name: str, field: Field, rows: Array) -> list[Any]:
    """The plain form of each row that `checked_rows` gave."""
    if field.text:
        try:
            return [encode_text(row) for row in rows.reshape(len(rows), -1).tolist()]
        except UnicodeEncodeError as error:
            raise SchemaError(f"field {name!r} got text that is not valid Unicode: {error}") from None
    if field.opaque:
        return [encode_bytes(row) for row in rows.reshape(len(rows), math.prod(rows.shape[1:])).tolist()]
    if field.ragged:
        return [encode_bytes([row.tobytes()]) for row in rows]
    return [row if isinstance(row, jpeg.JpegBytes | tuple) else row.tobytes() for row in rows]


def conform_steps(leaves: Mapping[str, Any], schema: Mapping[str, Field], count: int) -> dict[str, Any]:
    """`count` steps: a contiguous array for each field of fixed size, and a list of plain rows for any other."""
    leaves = with_defaults(leaves, schema, (count,))
    check_names(leaves, schema)
    block: dict[str, Any] = {}
    for name, field in schema.items():
        rows = checked_rows(name, field, leaves[name], (count,))
        block[name] = plain_rows(name, field, rows) if rows.dtype == object else np.ascontiguousarray(rows)
    return block


def with_defaults(leaves: Mapping[str, Any], schema: Mapping[str, Field], leading: tuple[int, ...]) -> dict[str, Any]:
    """Put each field's default where its value is missing or None. A None may also stand for a whole group."""
    filled = dict(leaves)
    for name, field in schema.items():
        if field.default is None:
            continue
        value = with_nones(filled.get(name)) if leading else filled.get(name)
        if value is None:
            row = _default_of(field)
            filled[name] = np.broadcast_to(row, leading + row.shape)
            for group in (name[:at] for at, letter in enumerate(name) if letter == "/"):
                if group in filled and filled[group] is None:
                    del filled[group]
        elif leading and is_list_of_rows(value) and any(item is None for item in value):
            row = _default_of(field)[()]
            filled[name] = [row if item is None else item for item in value]
    return filled


def with_nones(rows: Any) -> Any:
    """A column of Arrow or pandas as a list with None for each null, if it has any. numpy would make those NaN."""
    if hasattr(rows, "to_pylist") and hasattr(rows, "null_count") and rows.null_count:
        return rows.to_pylist()
    if getattr(rows, "hasnans", False) and not (isinstance(rows.dtype, np.dtype) and rows.dtype.kind in "fc"):
        return rows.to_numpy(object, na_value=None).tolist()
    return rows


def _default_of(field: Field) -> Array:
    assert field.shape is not None and field.dtype is not None
    return default_row(field.default, field.shape, field.dtype)


def _row_by_row(
    name: str, field: Field, value: Any, leading: tuple[int, ...], check: Callable[[str, Field, Any], Any]
) -> Array:
    if leading and (isinstance(value, (str, *BYTES_TYPES)) or _length(value) != leading[0]):
        require_no_none(name, [value], field)
        raise SchemaError(
            f"field {name!r} got {value!r:.60}, expected a list with a row for each of {leading[0]} steps"
        )
    rows = list(value) if leading else [value]
    require_no_none(name, rows, field)
    return as_objects([check(name, field, row) for row in rows])


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return None


def _ragged_row(name: str, field: Field, value: Any) -> Array:
    assert field.shape is not None and field.dtype is not None
    item_shape = field.shape[1:]
    require_within_limit(name, (_length(value) or 0) * math.prod(item_shape) * field.dtype.itemsize)
    array = as_rows(name, field, value, 0)
    if array.shape == (0,):  # an empty list says nothing of the other axes, or of the dtype
        return np.empty((0, *item_shape), field.dtype)
    if not array.ndim or array.shape[1:] != item_shape:
        raise SchemaError(
            f"field {name!r} got a row of shape {array.shape}, expected {field.shape}, where None is any length. "
            "`add` takes one row, with no axis for a batch, and `extend` and a vector's `add` take a list of rows"
        )
    return array if array.dtype == field.dtype else cast(name, array, field.dtype)


def _bytes_row(name: str, field: Field, value: Any) -> list[bytes]:
    """The values of one row, in C order."""
    row = np.empty((), object)
    if isinstance(value, BYTES_TYPES):
        row[()] = value
    else:
        try:
            row = np.array(_as_bytes(value), object)
        except (ValueError, TypeError, RuntimeError):  # from uneven arrays, or a tensor that numpy cannot take
            raise SchemaError(f"field {name!r} got a {type(value).__name__} of other values, expected bytes") from None
    if row.shape != field.shape and not {row.shape, field.shape} <= {(), (1,)}:
        raise SchemaError(f"field {name!r} got the shape {row.shape}, expected bytes in the shape {field.shape}")
    items = row.ravel().tolist()
    for item in items:
        if not isinstance(item, BYTES_TYPES):
            raise SchemaError(f"field {name!r} got {item!r:.60} of type {type(item).__name__}, expected bytes")
    require_within_limit(name, sum(memoryview(item).nbytes for item in items))
    return list(map(bytes, items))


def _as_bytes(value: Any) -> Any:
    """numpy would take a bytearray or a memoryview in a list for an array of numbers."""
    if isinstance(value, list | tuple):
        return list(map(_as_bytes, value))
    return bytes(value) if isinstance(value, BYTES_TYPES) else value
