"""From a caller's dict of values to the bytes of each field's rows. The C code is in `pack.c`.

This covers the usual values, and must agree with `schema.values.conform`, to which `Plan.convert` leaves the others.
"""

import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import kernel
from .arrays import Array

Packed = tuple[list[bytes], bytes]
"""The rows of each field, and a byte for each step that is 1 if the step ends its episode."""


class Flag(NamedTuple):
    """A field that ends episodes."""

    place: int
    """Where it stands among the fields."""
    clear: bytes
    """The row that ends nothing."""
    set: bytes
    """A row that ends the episode whatever the other flags say. It is empty if there is none."""


class Plan(NamedTuple):
    fields: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]
    """The dtype and the shape of each field, by flat name."""
    flags: tuple[Flag, ...]
    convert: Callable[[int, Any, int, Array | None], bytes | None]
    """Gives the bytes of an unusual value, or None to refuse it. It takes the field's place, the value, and the
    arguments `count` and `picked` of `steps_packer`'s function. For a single step, those are -1 and None."""
    ask_flags: Callable[[list[bytes], int], bytes]
    """Finds the ends of so many steps, if a flag is neither `clear` nor `set`."""


def step_packer(plan: Plan, *, nested: bool) -> Callable[[Any], Packed | None]:
    """A function that packs one step, or returns None. Unless `nested`, it may do so for any dict within the step."""
    return _native_packer(plan) or _generated_packer(plan, nested)


def steps_packer(plan: Plan) -> Callable[[Any, int, Array | None], Packed | None]:
    """A function `(steps, count, picked)`, for values that have `count` rows. It packs those `picked`, or all."""
    return _native_packer(plan) or functools.partial(_pack_steps, plan)


def _native_packer(plan: Plan) -> Callable[..., Packed | None] | None:
    if not kernel.native:
        return None
    places: dict[str, Any] = {}
    forms, flags = [], {flag.place: (flag.clear, flag.set) for flag in plan.flags}
    for place, (name, (dtype, shape)) in enumerate(plan.fields.items()):
        _enter(places, name, place)
        # This is C's `Form`. Text has the itemsize 0, for which all values go to `convert`.
        clear, set_ = flags.get(place, (None, None))
        forms.append((dtype.kind.encode(), dtype.itemsize, math.prod(shape), shape, clear, set_))
    return kernel.native.packer(places, tuple(forms), plan.convert, plan.ask_flags)


def _enter(places: dict[str, Any], name: str, place: int) -> None:
    """Let nested dicts lead to a field's place, and also let the rest of its name be a key at each level."""
    places[name] = place
    group, _, rest = name.partition("/")
    if rest:
        _enter(places.setdefault(group, {}), rest, place)


# The twins

_CAUGHT = (LookupError, TypeError, AttributeError, OverflowError, RecursionError, ValueError, struct.error)
_CONVERT = "convert({0}, v, -1, None) or refuse()"
_ARRAY = "v.tobytes() if type(v := step[name{0}]) is ndarray and v.dtype is dtype{0} and v.shape == shape{0} else "
_SCALAR = "by_type{0}[kind](v) if (kind := type(v := step[name{0}])) in by_type{0} else "
_PACK = """
def pack(given):
    try:
        step = {leaves}
        if len(step) != {count}:
            return None
        rows = [{rows}]
    except caught:
        return None
    return rows, b"\\0" if {all_are_clear} else b"\\1" if {any_is_set} else ask_flags(rows, 1)
"""


def _generated_packer(plan: Plan, nested: bool) -> Callable[[Any], Packed | None]:
    """Generate a function for these fields, as `dataclasses` does. A loop over them would take 50% longer.

    Only numbers go into the generated source. The names of fields reach it as variables.
    """
    namespace: dict[str, Any] = {"ndarray": np.ndarray, "caught": _CAUGHT, "leaves": _leaves, "refuse": _refuse}
    namespace.update(convert=plan.convert, ask_flags=plan.ask_flags)
    rows = []
    for at, (name, (dtype, shape)) in enumerate(plan.fields.items()):
        by_type = _scalar_packers(dtype) if shape in ((), (1,)) else {}
        parts = {"name": name, "dtype": dtype if dtype.itemsize else None, "shape": shape, "by_type": by_type}
        namespace.update({f"{part}{at}": value for part, value in parts.items()})
        rows.append(((_SCALAR if by_type else _ARRAY) + _CONVERT).format(at))
    for flag in plan.flags:
        namespace[f"clear{flag.place}"], namespace[f"set{flag.place}"] = flag.clear, flag.set
    source = _PACK.format(
        # A dict's subclass may make up a value for a key that it lacks, as `defaultdict` does.
        leaves="leaves(given, '', {})" if nested else "given if type(given) is dict else dict(given.items())",
        count=len(rows),
        rows=", ".join(rows),
        all_are_clear=" and ".join(f"rows[{flag.place}] == clear{flag.place}" for flag in plan.flags) or "True",
        any_is_set=" or ".join(f"rows[{flag.place}] == set{flag.place}" for flag in plan.flags) or "False",
    )
    exec(source, namespace)
    pack: Callable[[Any], Packed | None] = namespace.pop("pack")
    return pack


def _refuse() -> NoReturn:
    raise ValueError


def _leaves(step: Mapping[str, Any], prefix: str, leaves: dict[str, Any]) -> dict[str, Any]:
    """The values of nested dicts by flat name. It does not check the names, which are compared with the fields'."""
    for key, value in step.items():
        if isinstance(value, dict):
            _leaves(value, f"{prefix}{key}/", leaves)
        elif prefix + key in leaves:
            raise KeyError(key)
        else:
            leaves[prefix + key] = value
    return leaves


def _scalar_packers(dtype: np.dtype[Any]) -> dict[type, Callable[[Any], bytes]]:
    """For each scalar type, a function that packs it, or raises."""
    if dtype.kind == "b":
        return dict.fromkeys((bool, np.bool_, int, float), {False: b"\0", True: b"\1"}.__getitem__)
    if dtype.kind not in "iuf":
        return {}
    # "<" makes struct raise on overflow, where the native mode would store infinity.
    code = {"l": "q", "L": "Q"}.get(dtype.char, dtype.char) if dtype.itemsize == 8 else dtype.char
    types = (float, np.float64, int, bool) if dtype.kind == "f" else (int, bool, np.int64, np.int32)
    pack = struct.Struct(f"<{code}").pack
    packers: dict[type, Callable[[Any], bytes]] = {dtype.type: lambda value: bytes(value.data)}
    packers.update(dict.fromkeys(types, pack))
    if dtype == np.float32:  # struct goes by way of a float64, and would round a larger integer twice
        packers[int] = lambda value: pack(value) if abs(value) <= 1 << 53 else _refuse()
    return packers


def _pack_steps(plan: Plan, steps: Any, count: int, picked: Array | None) -> Packed | None:
    leaves = steps
    if type(steps) is not dict or steps.keys() != plan.fields.keys():
        try:
            leaves = _leaves(steps, "", {})
        except _CAUGHT:
            return None
        if leaves.keys() != plan.fields.keys():
            return None
    rows = []
    for place, (name, (dtype, shape)) in enumerate(plan.fields.items()):
        value = leaves[name]
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == (count, *shape):
            rows.append((value if picked is None else value.take(picked, 0)).tobytes())
        elif data := plan.convert(place, value, count, picked):
            rows.append(data)
        else:
            return None
    count = count if picked is None else len(picked)
    for flag in plan.flags:
        if rows[flag.place] != flag.clear * count:
            return rows, plan.ask_flags(rows, count)
    return rows, bytes(count)
