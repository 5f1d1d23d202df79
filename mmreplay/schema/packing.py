"""From one step to the bytes of its rows, as fast as Python allows. It must agree with `values.conform`."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .field import Field
from .flags import Flags
from .leaves import leaves_of
from .text import encode_text
from .values import check_names, conform, text_bytes

Packer = Callable[[Mapping[str, Any]], tuple[list[bytes], bool]]
"""Takes a step. Returns a row for each field, and whether the step ends its episode."""

_ARRAY = (
    "v.tobytes() if type(v := step[name{0}]) is ndarray and v.dtype is dtype{0} and v.shape == shape{0} else row{0}(v)"
)
_SCALAR = "by_type{0}[kind](v) if (kind := type(v := step[name{0}])) in by_type{0} else row{0}(v)"
_PACK = """
def pack(given):
    try:
        step = {leaves}
        if len(step) != {count}:
            raise KeyError
        rows = [{rows}]
    except caught:
        rows = None
    rows = rows or pack_leaves(schema, leaves_of(given))  # the slow path takes the rest, or says what is wrong
    return rows, {ended}
"""
_CAUGHT = (LookupError, TypeError, AttributeError, OverflowError, RecursionError, ValueError, struct.error)


def packer(schema: Mapping[str, Field], flags: Flags, *, skips_empty_dicts: bool = False) -> Packer:
    """Generate a function for this schema, as `dataclasses` does. A loop over the fields would take 50% longer.

    Only numbers go into the generated source. The names of fields reach it as variables. For a schema without
    groups, a step that has an empty dict takes the slow path, unless `skips_empty_dicts` is set.
    """
    namespace: dict[str, Any] = {"schema": schema, "ndarray": np.ndarray, "caught": _CAUGHT}
    namespace.update(pack_leaves=pack_leaves, leaves_of=leaves_of, leaves=_leaves)
    rows = []
    for at, (name, field) in enumerate(schema.items()):
        parts: dict[str, Any] = {"name": name, "dtype": None if field.text else field.dtype, "shape": field.shape}
        parts.update(by_type=_scalar_packers(field), row=functools.partial(_row, name, field))
        namespace.update({f"{part}{at}": value for part, value in parts.items()})
        rows.append((_SCALAR if parts["by_type"] else _ARRAY).format(at))
    ended = _ended_source(schema, flags, namespace)
    # A dict's subclass may make up a value for a key that it lacks, as `defaultdict` does.
    nested = skips_empty_dicts or any("/" in name for name in schema)
    leaves = "leaves(given, '', {})" if nested else "given if type(given) is dict else dict(given.items())"
    exec(_PACK.format(leaves=leaves, count=len(rows), rows=", ".join(rows), ended=ended), namespace)
    pack: Packer = namespace.pop("pack")
    return pack


def _ended_source(schema: Mapping[str, Field], flags: Flags, namespace: dict[str, Any]) -> str:
    """An expression that says whether `rows` end their episode. For the usual values, it only compares their bytes."""
    places = {name: at for at, name in enumerate(schema) if name in flags.end_fields}

    def ask_flags(rows: list[bytes]) -> bool:
        values = {name: np.frombuffer(rows[at], schema[name].dtype) for name, at in places.items()}
        flags.warn_of_nan(values)
        return bool(flags.ended(values, 1)[0])

    namespace["ask_flags"] = ask_flags
    for name, at in places.items():
        zeros = np.zeros(schema[name].shape or (), schema[name].dtype)
        namespace[f"zero{at}"], namespace[f"one{at}"] = zeros.tobytes(), np.ones_like(zeros).tobytes()
    any_is_not_zero = " or ".join(f"rows[{at}] != zero{at}" for at in places.values()) or "False"
    # A field that is all ones settles it, unless it is only one agent's part of a flag.
    any_is_one = "".join(f"rows[{at}] == one{at} or " for name, at in places.items() if name in flags.ends)
    return f"({any_is_not_zero}) and ({any_is_one}ask_flags(rows))"


def pack_leaves(schema: Mapping[str, Field], leaves: Mapping[str, Any]) -> list[bytes]:
    check_names(leaves, schema)
    return [_row(name, field, leaves[name]) for name, field in schema.items()]


def _row(name: str, field: Field, value: Any) -> bytes:
    row = conform(name, field, value)
    return text_bytes(name, row) if field.text else row.tobytes()


def _leaves(step: Mapping[str, Any], prefix: str, leaves: dict[str, Any]) -> dict[str, Any]:
    """A faster `leaves_of`, for plain dicts. It does not check the names, which are compared with the schema's."""
    for key, value in step.items():
        if isinstance(value, dict):
            _leaves(value, f"{prefix}{key}/", leaves)
        elif prefix + key in leaves:
            raise KeyError(key)
        else:
            leaves[prefix + key] = value
    return leaves


def _scalar_packers(field: Field) -> dict[type, Callable[[Any], bytes]]:
    """For each scalar type, a function that packs it as `conform` would, or raises."""
    assert field.dtype is not None
    if field.shape not in ((), (1,)) or field.dtype.kind == "c":
        return {}
    if field.text:
        return {str: lambda value: encode_text((value,))}
    dtype = field.dtype
    if dtype.kind == "b":
        flags = {False: b"\0", True: b"\1"}
        return dict.fromkeys((bool, np.bool_, int, float), flags.__getitem__)
    # "<" makes struct raise on overflow, where the native mode would store infinity.
    code = {"l": "q", "L": "Q"}.get(dtype.char, dtype.char) if dtype.itemsize == 8 else dtype.char
    types = (float, np.float64, int, bool) if dtype.kind == "f" else (int, bool, np.int64, np.int32)
    return {dtype.type: lambda value: bytes(value.data), **dict.fromkeys(types, struct.Struct(f"<{code}").pack)}
