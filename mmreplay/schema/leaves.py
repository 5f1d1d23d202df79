"""From a step as the caller has structured it to its *leaves*: one value for each flat field name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.warn import warn
from ..errors import SchemaError
from .names import MAX_DEPTH, flatten, nest
from .ragged import LENGTHS, unpad
from .values import as_array


def leaves_of(step: Any, *, many: bool = False, first: bool = False) -> dict[str, Any]:
    """Flatten one step, or with `many` several steps whose values have a leading axis.

    A key may be a flat name such as "arm/joints", and an empty dict has no leaves. A dataclass stands for the dict of
    its parts. So does a named tuple, unless it is a value whose parts stack into one array. For the `first` step of a
    store, it warns if that stacking changes a dtype.
    """
    parts = parts_of(step)
    if set(map(type, parts.values())) != {np.ndarray}:  # a flat dict of arrays, the usual case, needs no converting
        parts = _as_dicts(parts, "", many, first)
    return flatten(parts, paths=True)


def parts_of(step: Any) -> Mapping[str, Any]:
    """A step as a dict. Raises `SchemaError` if it has no named parts."""
    if type(step) is dict:
        return step
    if isinstance(step, Mapping):
        return _without_padding(step)
    if _is_named_tuple(step):
        return dict(zip(step._fields, step, strict=True))
    if _is_dataclass(step):
        return {part.name: getattr(step, part.name) for part in dataclasses.fields(step)}
    raise SchemaError(f"got a {type(step).__name__}, expected a dict of fields, a named tuple or a dataclass")


def _without_padding(steps: Mapping[str, Any]) -> Mapping[str, Any]:
    """If the steps are a `Batch`, cut its ragged rows to their lengths again, so that the padding is not stored."""
    attributes = getattr(steps, "__dict__", {})
    names = [name for name, lengths in attributes.items() if name.startswith(LENGTHS) and np.ndim(lengths) == 1]
    if not names:
        return steps
    leaves = flatten(steps, paths=True)
    for name in names:
        if (field := name.removeprefix(LENGTHS)) in leaves and hasattr(leaves[field], "shape"):
            _require_padding(field, as_array(field, leaves[field]), as_array(name, attributes[name]))
            leaves[field] = unpad(leaves[field], attributes[name])
    return nest(leaves)


def _require_padding(name: str, rows: Array, lengths: Array) -> None:
    """A caller may have changed a batch's rows, and not their lengths."""
    fits = rows.ndim > 1 and len(rows) == len(lengths) and rows.shape[1] >= lengths.max(initial=0)
    if not fits or rows[np.arange(rows.shape[1]) >= lengths[:, None]].any():
        raise SchemaError(
            f"field {name!r} got a batch whose rows do not agree with its `lengths`, expected only zeros after each. "
            "Pass a list of the rows in its place, each cut to its length"
        )


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_dataclass(value: Any) -> bool:
    """One that numpy can convert, such as a quantity with a unit, counts as an array."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "__array__")


def _as_dicts(parts: Mapping[str, Any], prefix: str, many: bool, first: bool) -> dict[str, Any]:
    """Turn the groups among `parts` into plain dicts, and drop those that are empty."""
    if prefix.count("/") > MAX_DEPTH:  # too deep, which `flatten` will say
        return dict(parts)
    tree = {}
    for key, value in parts.items():
        if type(value) is not np.ndarray:
            name = f"{prefix}{key}"
            if _is_named_tuple(value) and (stacked := _stacked(name, value, many, first)) is not None:
                value = stacked
            elif isinstance(value, Mapping) or _is_named_tuple(value) or _is_dataclass(value):
                value = _as_dicts(parts_of(value), f"{name}/", many, first)
                if not value:
                    continue
            elif not isinstance(value, int | float | str | list):
                value = _rows_of_any_length(value)
        tree[key] = value
    return tree


def _rows_of_any_length(value: Any) -> Any:
    """Turn torch's nested tensors, and lists and bytes in Arrow or pandas, into a form whose items are plain rows."""
    if getattr(value, "is_nested", False) is True:
        return list(value.unbind())
    if hasattr(value, "as_py") and not hasattr(value, "__array__"):
        return value.as_py()
    if hasattr(value, "to_pylist") and (array := np.asarray(value)).dtype == object:
        return array
    if hasattr(value, "hasnans") and value.dtype == object:
        return value.to_numpy(object, na_value=None)
    return value


def _stacked(name: str, parts: Any, many: bool, first: bool) -> Any:
    """A named tuple as one array, or None if its parts do not stack."""
    if not parts or any(isinstance(part, Mapping) or _is_dataclass(part) or part is None for part in parts):
        return None
    arrays = [
        _stacked(name, part, many, first) if _is_named_tuple(part) else as_array(f"{name}/{key}", part)
        for key, part in zip(parts._fields, parts, strict=True)
    ]
    if any(array is None for array in arrays) or len({(one.shape, one.dtype == object) for one in arrays}) > 1:
        return None
    stacked = np.stack(arrays, axis=1 if many and arrays[0].ndim else 0)
    if stacked.dtype.kind == "f" and any(_is_rounded(one, stacked.dtype) for one in arrays):
        raise SchemaError(
            f"field {name!r} got a named tuple with integers that {stacked.dtype} cannot hold; pass a dict"
        )
    changed = {
        key: str(one.dtype) for key, one in zip(parts._fields, arrays, strict=True) if one.dtype != stacked.dtype
    }
    if first and changed:
        warn(
            f"field {name!r} got a named tuple whose parts are stored as one array of {stacked.dtype}, though "
            f"{changed} had other dtypes. To store each part as a field of its own, pass its `_asdict()`"
        )
    return stacked


def _is_rounded(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether these are integers that would change as floats of this dtype."""
    return array.dtype.kind in "iu" and list(map(int, array.astype(dtype).flat)) != array.ravel().tolist()
