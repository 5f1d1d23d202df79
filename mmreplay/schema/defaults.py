"""The value of `Field(default=)`: a single value or nested tuples of them, and its form in JSON."""

import json
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from ..errors import SchemaError

MAX_DEFAULT_LETTERS = 4096  # as JSON, since the metadata file is written at every commit

_TAGGED: dict[str, Any] = {"float": float, "complex": complex, "bytes": bytes.fromhex}
_MAX_NESTING = 16


def as_default(value: Any) -> Any:
    """Check a user's default, or what `default_to_json` gave, and return it as an immutable plain value."""
    try:
        is_small = np.size(value) <= MAX_DEFAULT_LETTERS
        plain = _plain(value, 0) if is_small else None
        if is_small and len(json.dumps(default_to_json(plain))) <= MAX_DEFAULT_LETTERS:
            return plain
    except (TypeError, ValueError):
        raise SchemaError(f"got default={value!r:.60}, expected a number, a str, bytes or an array of them") from None
    raise SchemaError(
        f"got a default that is longer than the limit of {MAX_DEFAULT_LETTERS} letters of JSON; pass a single value, "
        "which fills the whole row"
    )


def _plain(value: Any, depth: int) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple) and depth < _MAX_NESTING:
        return tuple(_plain(item, depth + 1) for item in value)
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= _TAGGED.keys():
        ((tag, text),) = value.items()
        return _TAGGED[tag](text)
    if not isinstance(value, int | float | complex | str | bytes):
        raise TypeError
    if isinstance(value, str):
        value.encode()  # raises for a lone surrogate
    return value


def default_to_json(default: Any) -> Any:
    """A value that JSON lacks becomes an object with one key: `{"float": "nan"}`, or "complex" or "bytes" likewise."""
    if isinstance(default, tuple):
        return list(map(default_to_json, default))
    if isinstance(default, bytes):
        return {"bytes": default.hex()}
    if isinstance(default, complex):
        return {"complex": repr(default)}
    if isinstance(default, float) and not math.isfinite(default):
        return {"float": repr(default)}
    return default


def default_row(default: Any, shape: tuple[Any, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """The default as a read-only row of a field. Raises `SchemaError` if such a field cannot hold it."""
    values = _exactly(default, dtype)
    if shape[:1] == (None,):
        if not values.ndim:
            raise SchemaError(f"got default={default!r} for a ragged field, expected a whole row, such as []")
        shape = (len(values), *shape[1:])
        values = values if len(values) else values.reshape(shape)
    if values.ndim and values.shape != shape:
        raise SchemaError(f"got a default of shape {values.shape}, expected a single value or the shape {shape}")
    return np.broadcast_to(values, shape)


def _exactly(default: Any, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """Floats may be rounded, as those of a step are. Any other change is refused."""
    items = np.array(default, object)
    if dtype.kind in "US":
        if all(isinstance(item, str if dtype.kind == "U" else bytes) for item in items.flat):
            return items
    elif (given := np.array(default)).dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        is_whole = dtype.kind in "biu"
        if cast.tolist() == items.tolist() if is_whole else (np.isinf(cast) == np.isinf(given)).all():
            return cast
    raise SchemaError(f"got default={default!r:.60}, which {dtype.name} cannot hold; change one of them")
