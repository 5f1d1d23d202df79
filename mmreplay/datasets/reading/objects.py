"""Python objects as arrays: nested dicts, lists of steps, and tensors."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import DatasetError, SchemaError
from ...schema.names import MAX_DEPTH, MAX_FIELDS
from ...schema.ragged import as_objects
from ...schema.values import as_array
from .layout import Contents
from .names import OLD_GYM_FLAG
from .options import Options
from .source import SourceArray

_STATES = {"state": "obs", "next_state": "next_obs"}


def as_dict(value: Any) -> Mapping[Any, Any] | None:
    """The parts of anything that has named parts, such as a dataclass. None for other values."""
    if isinstance(value, Mapping):
        return value if isinstance(value, dict) else dict(value.items())  # a TensorDict iterates over its rows
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def as_list(value: Any) -> Sequence[Any] | None:
    """The items of a list, or of an array of objects. None for other values."""
    if isinstance(value, np.ndarray):
        return list(value) if value.dtype == object and value.ndim else None
    return list(value) if isinstance(value, list | tuple | deque) and as_dict(value) is None else None


def is_list_of_dicts(value: Any) -> bool:
    items = as_list(value)
    return items is not None and len(items) > 0 and as_dict(items[0]) is not None


def unwrapped(value: Any) -> Any:
    """The object inside an array with no axes, which is how `np.save` stores a dict."""
    return value.item() if isinstance(value, np.ndarray) and value.dtype == object and not value.ndim else value


def contents_of(value: Any, options: Options) -> Contents:
    """The arrays and single values of a dict, or of a list of steps. The parts of a tuple are named by their places."""
    items = as_list(value)
    if items and as_dict(items[0]) is None:
        # A tuple of lists or arrays has a part for each field. Any other nesting has an item for each step.
        is_tuple_of_fields = type(value) is tuple and type(items[0]) is not tuple
        if as_list(items[0]) is None or is_tuple_of_fields:
            value = dict(enumerate(items))
        else:
            value = items = [dict(enumerate(item)) for item in items]
    if items and as_list(value) is not None:
        value = _with_terminations(_by_key("", items, options), options)
    contents = Contents({}, {})
    add_value(contents, "", value, options)
    return contents


def _with_terminations(columns: dict[Any, list[Any]], options: Options) -> dict[Any, list[Any]]:
    """A next observation of None marks a termination. Replace it by the step's own, and add a flag if there is none."""
    keys = {options.meaning(str(key)) or _STATES.get(str(key)): key for key in columns}
    if "obs" not in keys or "next_obs" not in keys or not any(value is None for value in columns[keys["next_obs"]]):
        return columns
    pairs = list(zip(columns[keys["obs"]], columns[keys["next_obs"]], strict=True))
    filled = {keys["next_obs"]: [own if after is None else after for own, after in pairs]}
    flags = {} if keys.keys() & {"terminated", "done"} else {"terminated": [after is None for _, after in pairs]}
    return columns | filled | flags


def add_value(contents: Contents, name: str, value: Any, options: Options) -> None:
    """Add a value under `name`. A dict becomes a group, and so does a list of dicts."""
    if name and not options.wants(name):
        return
    if name.count("/") > MAX_DEPTH or len(contents.arrays) + len(contents.values) > MAX_FIELDS:
        raise DatasetError(f"at {name!r:.200}, it has more than {MAX_FIELDS} arrays, or {MAX_DEPTH} levels of dicts")
    value = unwrapped(value)
    parts, items = as_dict(value), as_list(value)
    if parts is None and items and as_dict(items[0]) is not None:
        parts = _by_key(name, items, options)
    if parts is not None:
        for key, part in parts.items():
            add_value(contents, f"{name}/{key}" if name else str(key), part, options)
    elif items is not None:
        contents.arrays[name] = SourceArray.of(_stacked(name, items))
    elif getattr(value, "ndim", 0):
        contents.arrays[name] = SourceArray.of(value if isinstance(value, np.ndarray) else as_array(name, value))
    else:
        contents.values[name] = value.item() if hasattr(value, "item") else value


def _by_key(name: str, steps: Sequence[Any], options: Options) -> dict[Any, list[Any]]:
    """Turn a list of dicts into a dict of lists. A key that only some steps have is refused, or in infos left out."""
    columns: dict[Any, list[Any]] = {}
    for step in steps:
        parts = as_dict(step)
        if parts is None:
            raise DatasetError(f"{name or 'the list'!r} has both dicts and a {type(step).__name__}; see exclude=")
        for key, value in parts.items():
            columns.setdefault(key, []).append(value)
    if OLD_GYM_FLAG in columns:  # it is there only at a time limit
        columns[OLD_GYM_FLAG] = [bool((as_dict(step) or {}).get(OLD_GYM_FLAG)) for step in steps]
    for key in [key for key, values in columns.items() if len(values) < len(steps)]:
        path = f"{name}/{key}" if name else str(key)
        count = len(columns.pop(key))
        if not options.wants(path):
            continue
        if "info" not in name.lower():
            raise DatasetError(f"only {count} of {len(steps)} steps have {path!r}; exclude=[{path!r}] imports the rest")
        options.leave_out(path, "only some steps have it")
    return columns


def _stacked(name: str, items: Sequence[Any]) -> Any:
    """One array of the items. Arrays that differ in their first axis become ragged rows."""
    if items and all(isinstance(item, bytes) for item in items):
        return as_objects(items)
    if any(item is None for item in items):
        raise DatasetError(f"{name!r} is None at some steps, expected a value at each; exclude=[{name!r}] skips it")
    try:
        return as_array(name, list(items))
    except SchemaError:
        rows = [as_array(name, item) for item in items]
    if len({(row.ndim, row.shape[1:]) for row in rows}) > 1:
        shapes = sorted({row.shape for row in rows})[:5]
        raise DatasetError(f"{name!r} has values of the shapes {shapes}, expected one; exclude=[{name!r}] skips it")
    return as_objects(rows)
