"""JSON text for values that do not fit in an array.

A type that JSON lacks is written as a dict whose only key is a tag, such as {"$tuple": [1, 2]}.
"""

import base64
import datetime as dt
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..schema.values import as_array


def dumps(name: str, value: Any) -> str:
    """Encode the value of the field `name`. Raises `SchemaError` if it holds a type that is not supported."""
    return json.dumps(_to_json(name, value))


def loads(text: str) -> Any:
    """The inverse of `dumps`."""
    return json.loads(text, object_hook=_from_json)


def _to_json(name: str, value: Any) -> Any:
    is_tensor = hasattr(value, "detach")
    if is_tensor or isinstance(value, np.ndarray | np.generic):
        array = as_array(name, value) if is_tensor else np.asarray(value)
        if array.dtype.hasobject:
            return {"$objects": [array.shape, [_to_json(name, item) for item in array.flat]]}
        if array.dtype.kind != "V":  # `dtype.str` does not describe the members of a structured dtype
            data = base64.b64encode(array.tobytes()).decode()
            tag = "$scalar" if isinstance(value, np.generic) else "$array"
            return {tag: [array.dtype.str, array.shape, data]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_to_json(name, item) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _to_json(f"{name}/{key}", item) for key, item in value.items()}
        return {"$dict": [[_to_json(name, key), _to_json(f"{name}/{key}", item)] for key, item in value.items()]}
    for container in (tuple, set, frozenset):
        if isinstance(value, container):
            return {f"${container.__name__}": [_to_json(name, item) for item in value]}
    for time_type in (dt.datetime, dt.date, dt.time):  # a datetime is also a date, so it comes first
        if isinstance(value, time_type):
            return {f"${time_type.__name__}": value.isoformat()}
    if isinstance(value, dt.timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, complex):
        return {"$complex": [value.real, value.imag]}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    raise SchemaError(
        f"field {name!r} got {value!r:.60} of type {type(value).__name__}, "
        "expected numbers, arrays, strings, datetimes, or dicts and lists of those"
    )


def _decode_array(parts: list[Any]) -> Any:
    dtype, shape, data = parts
    return np.ndarray(shape, dtype, base64.b64decode(data)).copy()


def _decode_objects(parts: list[Any]) -> Any:
    shape, items = parts
    return np.fromiter(items, object).reshape(shape)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$array": _decode_array,
    "$scalar": lambda parts: _decode_array(parts)[()],
    "$objects": _decode_objects,
    "$dict": dict,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$datetime": dt.datetime.fromisoformat,
    "$date": dt.date.fromisoformat,
    "$time": dt.time.fromisoformat,
    "$timedelta": lambda parts: dt.timedelta(*parts),
    "$complex": lambda parts: complex(*parts),
    "$bytes": bytes.fromhex,
}


def _from_json(parsed: dict[str, Any]) -> Any:
    tag = next(iter(parsed), "")
    return _DECODERS[tag](parsed[tag]) if tag in _DECODERS else parsed
