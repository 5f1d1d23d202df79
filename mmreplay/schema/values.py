"""From what a caller passes to exact arrays and bytes. A value that its field cannot hold is refused here."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._util.arrays import INT64, Array
from .._util.warn import warn
from ..errors import SchemaError
from ..kernel.arrays import bounds
from .field import MAX_ROW_BYTES, Field, is_float
from .jpeg import JPEG

BYTES_TYPES = (bytes, bytearray, memoryview)


def as_array(name: str, value: Any) -> Array:
    """`value` as numpy sees it, but with text as an object array: numpy's own strings drop trailing NULs."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1:
        return value
    if _is_masked_array(value) and np.any(value.mask):
        warn(f"field {name!r} got masked elements, and takes the values under the mask. Pass `.filled(value)` instead")
    try:
        if hasattr(value, "detach"):
            return _from_tensor(value)
        if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
            value = [as_array(name, item) for item in value]
        array = np.asarray(value, object) if _starts_with_text(value) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        require_no_none(name, value)
        raise SchemaError(f"field {name!r} got a {type(value).__name__} that makes no array: {error}") from None
    if array.ndim == 1 and _are_arrays_of_one_shape(array):  # as in a column of pandas or Arrow
        return as_array(name, [as_array(name, item) for item in array])
    if _is_small_float(array.dtype):
        return array.astype(np.float32)
    if array.dtype.kind in "UT":
        return np.asarray(value, object)
    if array.dtype.kind == "f" and isinstance(value, list | tuple) and array.size and np.abs(array).max() >= 2.0**53:
        for item in np.asarray(value, object).flat:  # numpy turns integers into floats if the list has a float
            if isinstance(item, int | np.integer) and int(float(item)) != int(item):
                raise SchemaError(f"field {name!r} got {item} in a list that numpy rounds to floats; pass an array")
    return array


def as_rows(name: str, field: Field, value: Any, leading_axes: int) -> Array:
    """`as_array` for the value of a field, which lets an error say more."""
    try:
        return as_array(name, value)
    except SchemaError:
        require_one_shape(name, field, value, leading_axes)
        raise


def _are_arrays_of_one_shape(items: Array) -> bool:
    if items.dtype != object or not items.size or type(items[0]) is not np.ndarray:
        return False
    return all(type(item) is np.ndarray and item.shape == items[0].shape for item in items)


def _is_masked_array(value: Any) -> bool:
    """This does not name the class, which is slow to import."""
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def _from_tensor(tensor: Any) -> Array:
    """A torch tensor as an array. The first way is several times as fast, but only for plain ones on the CPU."""
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError, AttributeError):
        tensor = tensor.detach().cpu()
        array = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    return np.asarray(array)


def _is_small_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the types that JAX adds to numpy, such as bfloat16. Those fit in a float32."""
    return dtype.isbuiltin == 2 and np.can_cast(dtype, np.float32)


def as_ids(ids: Any) -> Array:
    if type(ids) is np.ndarray and ids.dtype is INT64:
        return ids
    array = np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else as_array("ids", ids)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"got the ids {ids!r:.60} of dtype {array.dtype}, expected integers")
    return array.astype(np.int64, copy=not isinstance(ids, range))


def without_padding(ids: Array, rows: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """Drop the id -1, with which windows and vectors are padded, from flat ids and from their rows."""
    if ids.size and bounds(ids)[0] == -1:
        real = ids != -1
        return ids[real], {name: values[real] for name, values in rows.items()}
    return ids, rows


def _starts_with_text(value: Any) -> bool:
    for _ in range(64):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    return isinstance(value, str)


def check_names(leaves: Mapping[str, Any], schema: Mapping[str, Any]) -> None:
    if leaves.keys() != schema.keys():
        problems = [f"field {name!r} is missing" for name in schema if name not in leaves]
        problems += [f"field {name!r} is unknown" for name in leaves if name not in schema]
        raise SchemaError(f"{', and '.join(problems)}: got {list(leaves)}, expected {list(schema)}")


def conform(name: str, field: Field, value: Any, leading: tuple[int, ...] = ()) -> Array:
    """`value` with the field's dtype, and the shape `leading + field.shape`. It is for text and fixed-size numbers."""
    assert field.shape is not None and field.dtype is not None
    is_plain = type(value) is np.ndarray and not (field.text or value.dtype == object)
    array: Array = value if is_plain else as_rows(name, field, value, len(leading))
    if array.shape != (shape := leading + field.shape):
        if array.shape not in (leading, (*leading, 1)) or field.shape not in ((), (1,)):
            require_one_shape(name, field, array, len(leading))
            require_no_none(name, array, field)
            later = len(leading) + 1
            could_be_ragged = array.ndim == len(shape) >= later and array.shape[later:] == shape[later:]
            hint = _ragged_hint(field, shape[later:]) if could_be_ragged else ""
            raise SchemaError(f"field {name!r} got the shape {array.shape}, expected {shape}{hint}")
        array = array.reshape(shape)
    if field.text:
        for item in array.flat:
            if not isinstance(item, str):
                raise SchemaError(f"field {name!r} got {item!r:.60} of type {type(item).__name__}, expected a str")
        return array
    if array.dtype == field.dtype:
        return array
    try:
        return cast(name, array, field.dtype)
    except SchemaError:
        require_one_shape(name, field, array, len(leading))
        raise


def _ragged_hint(field: Field, item_shape: tuple[int, ...]) -> str:
    """The advice to make the field ragged, or nothing if it cannot be."""
    if field.text or field.mutable or field.codec == JPEG:
        return ""
    shape = (None, *item_shape)
    return f". If the first axis is to vary, declare it as None in a new store, as in Field(shape={shape})"


def require_one_shape(name: str, field: Field, rows: Any, leading_axes: int) -> None:
    """Call this where rows are about to be refused, so that the error names the real cause."""
    if isinstance(rows, np.ndarray):
        rows = list(rows.flat) if rows.dtype == object else []
    elif getattr(rows, "is_nested", False):  # torch's tensor of tensors
        rows = rows.unbind()
    if not isinstance(rows, list | tuple):
        return
    rows = [row for row in rows if isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0]
    arrays = [as_rows(name, field, row, 0) if leading_axes else as_array(name, row) for row in rows]
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    if len(shapes) < 2:
        return
    if not leading_axes:
        raise SchemaError(
            f"field {name!r} got a row whose parts have the shapes {shapes[:3]}, expected one shape. Pad them, or if "
            "each is a new step, pass them to `extend`"
        ) from None
    item_shapes = {shape[1:] for shape in [*shapes, field.shape] if shape is not None and shape != (0,)}
    could_be_ragged = len(item_shapes) == 1 and all(array.dtype.kind in "biufc" for array in arrays)
    hint = _ragged_hint(field, item_shapes.pop()) if could_be_ragged else ""
    expected = "one shape" if field.shape is None else field.shape
    raise SchemaError(
        f"field {name!r} got rows of the shapes {shapes[:3]}, expected {expected}{hint or '. Pad them to one shape'}"
    ) from None


def require_no_none(name: str, values: Any, field: Field | None = None) -> None:
    """Call this where values are about to be refused, so that the error names the real cause."""
    if isinstance(values, np.ndarray):
        values = list(values.flat) if values.dtype == object else []
    if isinstance(values, list | tuple) and any(item is None for item in values):
        default = _blank_for(field or Field(), values)
        row = default if default == "[]" else f"a row that is filled with {default}"
        raise SchemaError(
            f"field {name!r} got None, expected a value at every step. Where there is none, as for the next "
            f"observation after a termination, pass {row}, or declare the field with default={default} in a new "
            "store. A default stands for a whole row, and never for a None within one"
        ) from None


def _blank_for(field: Field, values: Sequence[Any]) -> str:
    """What stands for no value in this field, as Python."""
    if field.ragged:
        return "[]"
    if field.opaque:
        return 'b""'
    return '""' if field.text or any(isinstance(item, str) for item in values) else "0"


def require_within_limit(name: str, size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise SchemaError(
            f"field {name!r} got a row of {size:,} bytes, expected at most {MAX_ROW_BYTES:,}; divide it among several "
            "steps or fields"
        )


def cast(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Numbers in another dtype. Floats may be rounded, and any other change is refused."""
    if _is_small_float(array.dtype):
        array = array.astype(np.float32)
    elif array.dtype == object and is_float(dtype) and _are_huge_integers(array):
        with contextlib.suppress(OverflowError):
            array = array.astype(np.float64)
    kind = array.dtype.kind
    if kind not in "biufc" or (kind == "c" and dtype.kind != "c"):
        require_no_none(name, array)
        item = _least_like_a_real(array)
        are_boxed_numbers = kind == "O" and isinstance(item, int | float) and abs(item) < 2**63
        hint = "; convert it with `astype`" if are_boxed_numbers else ""
        raise SchemaError(f"field {name!r} got {item!r:.60} (dtype {array.dtype}), expected {dtype}{hint}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype.kind not in "biu":
            changed = np.isinf(converted)
            if changed.any():
                changed = changed & ~np.isinf(array)
        else:
            changed = converted != array
            if kind == "f" and dtype.kind != "b":  # the comparison above rounds the largest integers up
                changed |= array >= np.float64(np.iinfo(dtype).max + 1)
    if changed.any():
        wider = np.promote_types(np.float32 if _is_small_float(dtype) else dtype, array.dtype)
        raise SchemaError(
            f"field {name!r} got {array[changed][0]} (dtype {array.dtype}), which {dtype} cannot hold. If the value is "
            f'right, declare schema={{{name!r}: Field(dtype="{wider}")}} in a new store, along with any other '
            "options of the field, or pass that to `copy` to convert this one"
        )
    return converted


def _least_like_a_real(array: Array) -> Any:
    """The element to blame for an array's dtype, since one odd item in a list decides that of all."""
    items = array.ravel()[:10_000].tolist()
    odd = (item for item in items if not isinstance(item, int | float | complex) or item.imag or abs(item) >= 2**63)
    return next(odd, items[0] if items else None)


def _are_huge_integers(array: Array) -> bool:
    """Whether numpy has made objects of these only because some are too large for its integers."""
    return all(type(item) is int for item in array.flat) and any(abs(item) >> 63 for item in array.flat)


def is_list_of_rows(value: Any) -> bool:
    """Whether each item of `value` is a value of its own, of any type."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1
    return isinstance(value, list | tuple)


def picked_rows(name: str, value: Any, picked: Array) -> Any:
    """Some rows of a value. A list is not made an array first, because the rows that are left out need not be valid."""
    if value is None:  # the field's default, if it has one
        return None
    if hasattr(value, "to_pylist") or hasattr(value, "hasnans"):  # a column of Arrow or pandas keeps its nulls
        return value.take(picked)
    if not is_list_of_rows(value) and not _is_masked_array(value):
        value = as_array(name, value)
    if is_list_of_rows(value):
        return [value[at] for at in picked.tolist()]
    if not value.ndim:
        raise SchemaError(f"field {name!r} got {value.item()!r:.60}, expected a row for each environment")
    return value[picked]


def conform_update(leaves: Mapping[str, Any], schema: Mapping[str, Field], shape: tuple[int, ...]) -> dict[str, Array]:
    """New values of mutable fields for ids of that shape, with one leading axis."""
    rows = {}
    for name, value in leaves.items():
        if name not in schema or not (field := schema[name]).mutable:
            mutable = [key for key, field in schema.items() if field.mutable]
            raise SchemaError(f"field {name!r} cannot be updated: expected one declared mutable=True, of {mutable}")
        if field.shape is not None and field.dtype is not None:  # otherwise the store has no step yet
            if shape == (0,) and is_list_of_rows(value) and not len(value):  # an empty list shows no other axes
                value = np.empty((0, *field.shape), field.dtype)
            rows[name] = conform(name, field, value, shape).reshape(-1, *field.shape)
    return rows


def count_steps(leaves: Mapping[str, Any]) -> int:
    """The length of the leading axis, which all fields must share. A None stands for any number of defaults."""
    lengths = {}
    given = {name: value for name, value in leaves.items() if value is not None} or leaves
    for name, value in given.items():
        try:
            has_rows = hasattr(value, "__len__") and not isinstance(value, str | bytes)
            lengths[name] = len(value if has_rows else as_array(name, value))
        except TypeError:
            raise SchemaError(
                f"field {name!r} got the single value {value!r:.60}, expected one row for each step"
            ) from None
    if len(set(lengths.values())) != 1:
        raise SchemaError(f"got leading axes of {lengths}, expected one length for all fields")
    return next(iter(lengths.values()))
