"""Values that fit no array, as JSON. What JSON lacks is written as a dict of one key, such as {"$tuple": [1, 2]}."""

import base64
import datetime as dt
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..schema.values import as_array


def dumps(name: str, value: Any) -> str:
    return json.dumps(_plain(name, value))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_revive)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "detach"):
        array = as_array(name, value) if hasattr(value, "detach") else np.asarray(value)
        if array.dtype.hasobject:
            return {"$objects": [array.shape, [_plain(name, item) for item in array.flat]]}
        if array.dtype.kind != "V":
            data = base64.b64encode(array.tobytes()).decode()
            return {"$scalar" if isinstance(value, np.generic) else "$array": [array.dtype.str, array.shape, data]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_plain(name, item) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _plain(f"{name}/{key}", item) for key, item in value.items()}
        return {"$dict": [[_plain(name, key), _plain(f"{name}/{key}", item)] for key, item in value.items()]}
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {f"${kind.__name__}": [_plain(name, item) for item in value]}
    for moment in (dt.datetime, dt.date, dt.time):
        if isinstance(value, moment):
            return {f"${moment.__name__}": value.isoformat()}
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


def _array(parts: list[Any]) -> Any:
    return np.ndarray(parts[1], parts[0], base64.b64decode(parts[2])).copy()


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$array": _array,
    "$scalar": lambda parts: _array(parts)[()],
    "$objects": lambda parts: np.fromiter(parts[1], object).reshape(parts[0]),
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


def _revive(found: dict[str, Any]) -> Any:
    tag = next(iter(found), "")
    return _TAGS[tag](found[tag]) if tag in _TAGS else found
