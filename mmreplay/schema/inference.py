"""The shapes and dtypes that a store's first step gives to the fields which were declared without them."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from . import jpeg
from .field import BYTES, TEXT, Field
from .jpeg_rows import as_pixels, jpeg_file
from .plain import with_nones
from .values import as_rows, is_list_of_rows, require_no_none, require_one_shape

_MOST_CHANNELS = 4


def infer_schema(leaves: Mapping[str, Any], leading_axes: int, declared: Mapping[str, Field]) -> dict[str, Field]:
    """A complete field for each value, and for each declared default. It does not check that the values fit."""
    defaults = [name for name, field in declared.items() if field.default is not None]
    schema = {}
    for name, value in {**leaves, **{name: leaves.get(name) for name in defaults}}.items():
        if value is None and any(member.startswith(f"{name}/") for member in defaults):
            continue  # a None for a whole group
        field, axes = declared.get(name, Field()), leading_axes
        if field.default is not None:
            value = with_nones(value) if axes else value
            if axes and is_list_of_rows(value):
                value = [row for row in value if row is not None] or None
            if value is None:
                value, axes = field.default, 0
        shape, dtype = _form(name, value, field, axes)
        quality = field.quality or (jpeg.DEFAULT_QUALITY if field.codec == jpeg.JPEG else None)
        try:
            schema[name] = replace(
                field, shape=shape if field.shape is None else field.shape, dtype=dtype, quality=quality
            )
        except SchemaError as error:
            raise SchemaError(f"field {name!r}: {error}") from None
    return schema


def _form(name: str, value: Any, declared: Field, leading_axes: int) -> tuple[Any, np.dtype[Any]]:
    """The shape of a row and the dtype."""
    if declared.shape is not None and declared.dtype is not None:
        return declared.shape, declared.dtype
    if declared.codec == jpeg.JPEG:
        return _jpeg_shape(name, _first_row(value, leading_axes), declared), np.dtype(np.uint8)
    if declared.ragged:
        require_no_none(name, [value], declared)
        return declared.shape, _ragged_dtype(name, list(value) if leading_axes else [value], declared)
    if declared.opaque or (declared.dtype is None and isinstance(_first_value(value), bytes)):
        return _bytes_shape(_first_row(value, leading_axes)), BYTES
    array = as_rows(name, declared, value, leading_axes)
    dtype = array.dtype if declared.dtype is None else declared.dtype
    if dtype.kind in "OS":
        require_no_none(name, array, declared)
        if not isinstance(first := next(array.flat, None), str):
            require_one_shape(name, declared, array, leading_axes)
            raise SchemaError(
                f"field {name!r} got {first!r:.60} as an object, expected numbers that numpy can hold, text or bytes"
            )
        dtype = TEXT
    elif declared.dtype is None and name == "reward" and _is_python_number(value, leading_axes):
        dtype = np.dtype(np.float32)
    return array.shape[leading_axes:], _suiting_default(dtype, declared)


def _suiting_default(dtype: np.dtype[Any], declared: Field) -> np.dtype[Any]:
    """With a default of 0.0, a first value of 1 is an integer only by accident."""
    is_accident = declared.dtype is None and isinstance(declared.default, float) and dtype.kind in "biu"
    return np.dtype(float) if is_accident else dtype


def _is_python_number(value: Any, leading_axes: int) -> bool:
    if leading_axes and isinstance(value, list | tuple):
        return all(type(item) in (int, float) for item in value)
    return type(value) in (int, float)


def _first_row(value: Any, leading_axes: int) -> Any:
    return next(iter(value)) if leading_axes and value is not None else value


def _first_value(value: Any) -> Any:
    """The first thing within nested lists or object arrays. numpy's own byte strings do not count: they lose NULs."""
    for _ in range(64):
        if isinstance(value, np.ndarray) and value.dtype == object and value.size:
            value = value.flat[0]
        elif isinstance(value, list | tuple) and value:
            value = value[0]
    return value


def _bytes_shape(row: Any) -> tuple[int, ...]:
    if isinstance(row, list | tuple) and row:
        return (len(row), *_bytes_shape(row[0]))
    return row.shape if isinstance(row, np.ndarray) and row.dtype.kind in "OS" else ()


def _ragged_dtype(name: str, rows: list[Any], declared: Field) -> np.dtype[Any]:
    """An empty list has no dtype of its own, though numpy and torch make an array of floats or objects of it."""
    require_no_none(name, rows, declared)
    arrays = (as_rows(name, declared, row, 0) for row in rows)
    dtypes = {array.dtype for array in arrays if array.shape != (0,) or array.dtype.kind not in "fO"}
    if not dtypes or any(dtype.kind not in "biufc" for dtype in dtypes):
        raise SchemaError(
            f"field {name!r} got {rows[0]!r:.60} as its first row, expected numbers that show its dtype; declare that, "
            f'as in Field(shape={declared.shape}, dtype="int32")'
        )
    return np.result_type(*dtypes)


def _jpeg_shape(name: str, row: Any, declared: Field) -> tuple[int, ...]:
    axis = declared.stack_axis
    is_stack = axis is not None and is_list_of_rows(row) and len(row) > 0
    file = jpeg_file(row[0] if is_stack else row)
    if file is None:
        require_no_none(name, [row])
        return _shape_of_pixels(name, as_pixels(name, row), axis)
    try:
        shape = list(jpeg.shape_of(file))
    except ValueError as error:
        raise SchemaError(
            f"field {name!r} got {len(file):,} bytes that are no sound JPEG: {error}. Pass a JPEG, or decode the image "
            "and pass its pixels"
        ) from None
    if axis is not None:
        shape.insert(axis if axis >= 0 else len(shape) + 1 + axis, len(row) if is_stack else 1)
    return tuple(shape)


def _shape_of_pixels(name: str, pixels: Array, stack_axis: int | None) -> tuple[int, ...]:
    """Any matrix of bytes could be a grey picture. Refuse those that are far more likely to be something else."""
    problem = None
    if pixels.ndim == 2 and stack_axis is None and pixels.shape[1] <= _MOST_CHANNELS:
        problem = "look like one line of a colour picture; `extend` takes a sequence of frames, and `add` one frame"
    if pixels.ndim > 1 and pixels.dtype == np.uint8:
        with contextlib.suppress(ValueError):
            jpeg.shape_of(pixels.tobytes())
            problem = "are the bytes of JPEG files; pass one file for each step, or for a stack a list of them"
    if problem:
        raise SchemaError(
            f"field {name!r} got first pixels of shape {pixels.shape} that {problem}. If they are right, declare "
            "the shape"
        )
    return pixels.shape
