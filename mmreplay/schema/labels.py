"""Labels of episodes: their names, their types, and the way from a caller's values to arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from .names import check_name
from .values import as_array, cast

HIDDEN = "hidden"
UNSET: dict[str, Any] = {"bool": False, "number": np.nan, "text": ""}
"""The types of labels, and what each reads as for an episode that has no value."""
DTYPES = {"bool": np.dtype(bool), "number": np.dtype(float), "text": np.dtype(object)}
MAX_LABELS = 256
MAX_TEXT_BYTES = 1 << 16
HISTORY_COLUMNS = ("whole", "stream", "time")

_RESERVED = ("first_id", "last_id", "length", "return", "end", "expired", *HISTORY_COLUMNS, "where")
_TYPE_OF_KIND = {dtype.kind: name for name, dtype in DTYPES.items()}
LARGEST_EXACT = 1 << 53


def check_label_name(name: object) -> str:
    if name in _RESERVED:
        raise SchemaError(f"got a label named {name!r}, expected a name other than {', '.join(_RESERVED)}; rename it")
    if isinstance(name, str) and ("/" in name or name != name.strip()):
        raise SchemaError(f"got a label named {name!r:.80}, expected a name with no slash, and no space at either end")
    return check_name(name, "label")


def type_of(values: Array) -> str:
    """The type of an array that `as_labels` has made."""
    return _TYPE_OF_KIND[values.dtype.kind]


def as_labels(given: Mapping[str, Any], shape: tuple[int, ...], picked: Array | None = None) -> dict[str, Array]:
    """Check labels that have one value, or an array of `shape`. Returns a flat array for each, or its part `picked`.

    An array with no values has no type, so it is left out.
    """
    labels = {}
    for name, value in given.items():
        check_label_name(name)
        values = np.asarray(value, object) if isinstance(value, list | tuple) else as_array(name, value)
        if values.ndim and values.shape not in (shape, (*shape, 1)):
            raise SchemaError(f"label {name!r} got the shape {values.shape}, expected a single value or {shape}")
        if not values.ndim:
            count = int(np.prod(shape)) if picked is None else len(picked)
            labels[name] = _typed(name, values.reshape(1)).repeat(count)
        elif (some := values.ravel() if picked is None else values.ravel()[picked]).size:
            labels[name] = _typed(name, some)
    return labels


def _typed(name: str, values: Array) -> Array:
    """The values as bools, as float64 or as str objects."""
    if values.dtype == object:
        values = _unboxed(name, values)
    if values.dtype.kind in "bO":
        return values
    if values.dtype.kind not in "iuf":
        raise _wrong_value(name, values[0])
    if values.dtype.kind != "f" and max(-int(values.min()), int(values.max())) > LARGEST_EXACT:
        raise _too_large(name, max(values.tolist(), key=abs))
    return cast(name, values, DTYPES["number"])


def _unboxed(name: str, values: Array) -> Array:
    """Objects must all be of one type. numpy would turn a mix of them into text, or bools into numbers."""
    items = [item.item() if getattr(item, "ndim", None) == 0 else item for item in values.tolist()]
    first = items[0]
    expected = bool if isinstance(first, bool) else str if isinstance(first, str) else int | float
    for item in items:
        if not isinstance(item, bool | int | float | str):
            raise _wrong_value(name, item)
        if not isinstance(item, expected) or isinstance(item, bool) != (expected is bool):
            raise SchemaError(f"label {name!r} got both {first!r:.40} and {item!r:.40}, expected values of one type")
        if isinstance(item, int) and abs(item) > LARGEST_EXACT:
            raise _too_large(name, item)
    if expected is not str:
        return np.array(items, bool if expected is bool else float)
    for text in set(items):
        _require_storable(name, text)
    return np.array(items, object)


def _require_storable(name: str, text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise SchemaError(f"label {name!r} got {text!r:.60}, expected valid Unicode") from None
    if size > MAX_TEXT_BYTES:
        raise SchemaError(f"label {name!r} got {size:,} bytes of text, expected at most {MAX_TEXT_BYTES:,}")


def _wrong_value(name: str, value: object) -> SchemaError:
    return SchemaError(
        f"label {name!r} got {value!r:.60} of type {type(value).__name__}, expected a bool, a real number or a str. "
        'For no value, pass False, NaN or ""'
    )


def _too_large(name: str, value: int) -> SchemaError:
    return SchemaError(f"label {name!r} got {value}, expected at most 2**53, which a float holds; pass it as a str")


def _require_unlike(name: str, others: tuple[str, ...]) -> None:
    """Such a name is most likely a slip, which could not be undone. SQL could not tell the two apart, either."""
    for other in others:
        if other != name and other.lower() == name.lower():
            raise SchemaError(
                f"got the new label {name!r}, expected {other!r}, or a name that differs in more than case"
            )


def with_types_of(types: Mapping[str, str], labels: Mapping[str, Array]) -> dict[str, str]:
    """A store's `types`, followed by those of the labels that are new. Raises `SchemaError` if any does not agree."""
    types = dict(types)
    for name, values in labels.items():
        found = type_of(values)
        if name not in types:
            _require_unlike(name, (HIDDEN, *types))
        expected = types.setdefault(name, "bool" if name == HIDDEN else found)
        if found != expected:
            came = f"{values[:1].tolist()[0]!r:.60}" if len(values) else f"the type {found}"
            if name == HIDDEN:
                raise SchemaError(f"label {name!r} got {came}, expected the type bool; pass True or False")
            raise SchemaError(
                f"label {name!r} got {came}, expected the type {expected}, which its first value has fixed; convert "
                "the value, or use another name"
            )
    if len(types) > MAX_LABELS:
        raise SchemaError(f"got more than the limit of {MAX_LABELS} labels, with {list(labels)!r:.200}")
    return types
