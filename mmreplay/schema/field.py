"""Fields, their names, and the limits on both."""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ..errors import SchemaError

Array: TypeAlias = npt.NDArray[Any]
Names: TypeAlias = str | Iterable[str] | None
"""One name of a field or of a group of fields, several such names, or None for all fields."""

MAX_FIELDS = 1000
MAX_DEPTH = 16
MAX_AXES = 16
MAX_NAME_BYTES = 255
MAX_ROW_BYTES = 1 << 30

BOOKKEEPING = "_mmreplay"
CODECS: list[str] = []
"""The valid values of `Field(codec=)`. `store/encodings/codecs.py` fills this in when the package is imported."""
INT64 = np.dtype(np.int64)
TEXT = np.dtype(str)

_RESERVED = {BOOKKEEPING, "zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata"}


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Field:
    """How one field is stored.

    Parameters
    ----------
    shape : int or tuple of int, optional
        The shape of the value of one step. By default it is taken from the first step.
    dtype : dtype, optional
        A bool, integer, float or complex type, or `str` for text of any length. By default it is taken from the first
        step.
    codec : {"zstd", "lz4"}, optional
        Compresses each row on its own.
    pool : str, optional
        Fields that name the same pool store each frame once between them.
    stack_axis : int, optional
        The axis along which a row of a pooled field stacks its frames, if it does.
    mutable : bool
        Whether `ReplayBuffer.update` may change the field. It must then be numbers, with no codec or pool.

    Raises
    ------
    SchemaError
        If an argument is not valid, or two contradict each other.
    """

    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    codec: str | None
    pool: str | None
    stack_axis: int | None
    mutable: bool

    def __init__(
        self,
        shape: int | Iterable[int] | None = None,
        dtype: npt.DTypeLike | None = None,
        *,
        codec: str | None = None,
        pool: str | None = None,
        stack_axis: int | None = None,
        mutable: bool = False,
    ) -> None:
        axes = None if shape is None else _shape(shape)
        kind = None if dtype is None else _dtype(dtype)
        if codec is not None and codec not in CODECS:
            raise SchemaError(f"unknown codec {codec!r}: expected one of {tuple(CODECS)}, or None")
        if pool is not None:
            check_name(pool, "pool")
        if stack_axis is not None:
            stack_axis = operator.index(stack_axis)
            if pool is None:
                raise SchemaError(f"stack_axis={stack_axis} says how to cut a row into frames, so it needs pool= too")
            if axes is not None and not -len(axes) <= stack_axis < len(axes):
                raise SchemaError(f"stack_axis={stack_axis} is not an axis of the shape {axes}")
        vars(self).update(shape=axes, dtype=kind, codec=codec, pool=pool, stack_axis=stack_axis, mutable=bool(mutable))
        if mutable and (codec or pool or self.text):
            raise SchemaError(
                f"a mutable field is changed in place, so it must be numbers with no codec or pool, but got {self}"
            )
        if pool and self.text:
            raise SchemaError(f"a pool holds numbers, but got {self}")
        if axes is not None and kind is not None and math.prod(axes) * kind.itemsize > MAX_ROW_BYTES:
            raise SchemaError(f"a row of {self} is larger than the limit of {MAX_ROW_BYTES} bytes")

    @property
    def text(self) -> bool:
        """Whether the field holds text."""
        return self.dtype is not None and self.dtype.kind == "U"

    def to_json(self) -> dict[str, Any]:
        """Describe the field in plain values.

        Returns
        -------
        dict
            The arguments that make this field again, except those at their defaults.
        """
        given = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}
        if self.dtype is not None:
            given["dtype"] = self.dtype.name
        if not self.mutable:
            del given["mutable"]
        return given

    def __eq__(self, other: object) -> bool:
        """It does not compare the attributes, because numpy says that float64 equals None."""
        return self.to_json() == other.to_json() if isinstance(other, Field) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self.to_json().items()))

    def __repr__(self) -> str:
        return f"Field({', '.join(f'{key}={value!r}' for key, value in self.to_json().items())})"


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        axes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise SchemaError(f"got the shape {shape!r}, expected a tuple of integers") from None
    if len(axes) > MAX_AXES or any(length < 1 for length in axes):
        raise SchemaError(f"got the shape {axes}, expected at most {MAX_AXES} axes, each of length 1 or more")
    return axes


def _dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise SchemaError(f"got the dtype {dtype!r}, which numpy does not know") from None
    if found.kind in "UT":
        return TEXT
    if found.kind not in "biufc" or found.char in "gG":
        raise SchemaError(f"got the dtype {found}, expected bool, an integer, float16/32/64, complex64/128 or str")
    return np.dtype(found.name)  # in native byte order


def check_name(name: object, what: str = "field") -> str:
    """Refuse a name that zarr forbids, that its readers misread, or that would be a path out of the store."""
    if not isinstance(name, str):
        problem = f"is of type {type(name).__name__}, expected a str"
    elif not name.strip("."):
        problem = "is empty or all dots"
    elif any(mark in name for mark in "/\\\0"):
        problem = "has a slash, a backslash or a NUL in it; nest dicts to make a group"
    elif name.startswith("__") or name in _RESERVED:
        problem = "is reserved"
    elif any("\ud800" <= letter <= "\udfff" for letter in name):
        problem = "is not valid Unicode"
    elif len(name.encode()) > MAX_NAME_BYTES:
        problem = f"is longer than the limit of {MAX_NAME_BYTES} bytes"
    else:
        return name
    raise SchemaError(f"the {what} name {name!r:.80} {problem}")


_checked = functools.lru_cache(4096)(check_name)


def flatten(tree: Mapping[str, Any], *, paths: bool = False) -> dict[str, Any]:
    """The leaves of nested dicts, named as in "obs/image". With `paths`, a key may be such a name already."""
    if not isinstance(tree, Mapping):
        raise SchemaError(f"got a {type(tree).__name__}, expected a dict of fields")
    return _walk(tree, (), {}, paths)


def _walk(node: Mapping[str, Any], above: tuple[str, ...], leaves: dict[str, Any], paths: bool) -> dict[str, Any]:
    """This is not a closure: a recursive one is a cycle, which would keep the arrays until the collector runs."""
    for key, value in node.items():
        try:
            if paths and isinstance(key, str) and "/" in key:
                parts = (*above, *map(_checked, key.split("/")))
            else:
                parts = (*above, _checked(key))
        except SchemaError as error:
            group = f"in the group {'/'.join(above)!r}, " if above else ""
            raise SchemaError(f"{group}{error}; rename that key, or leave it out") from None
        name = "/".join(parts)
        if len(parts) > MAX_DEPTH:
            raise SchemaError(f"field {name!r} is nested deeper than the limit of {MAX_DEPTH}")
        if type(value) is np.ndarray or not isinstance(value, Mapping):
            if name in leaves:
                raise SchemaError(f"got the field {name!r} twice, with a slash in its key and in nested dicts")
            leaves[name] = value
        elif value:
            _walk(value, parts, leaves, paths)
        else:
            raise SchemaError(f"field {name!r} is an empty dict, expected at least one value in it")
        if len(leaves) > MAX_FIELDS:
            raise SchemaError(f"got more than the limit of {MAX_FIELDS} fields, at {name!r}")
    return leaves


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    if "/" not in "".join(leaves):
        return dict(leaves)
    tree: dict[str, Any] = {}
    for name, value in leaves.items():
        *groups, last = name.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = value
    return tree


def declare(schema: Mapping[str, Any]) -> dict[str, Field]:
    """A user's `schema=`, flat and checked."""
    declared = flatten(schema, paths=True)
    for name, field in declared.items():
        if not isinstance(field, Field):
            raise SchemaError(f"the schema has {field!r} for {name!r}, expected a mmreplay.Field")
    require_no_field_is_a_group(declared)
    return declared


def require_no_field_is_a_group(names: Collection[str]) -> None:
    for name in names:
        for group in (name[:at] for at, letter in enumerate(name) if letter == "/"):
            if group in names:
                raise SchemaError(f"got {group!r} as a field, and as a group of {name!r}; rename one of them")


def spread(declared: Mapping[str, Field], names: Collection[str]) -> dict[str, Field]:
    """Apply declarations to the fields `names`. One that names a group applies to each field in that group."""
    found = {}
    for name, field in declared.items():
        members = [] if name in names else [member for member in names if member.startswith(f"{name}/")]
        found.update(dict.fromkeys(members or [name], field))
    return found


def end_names(ends: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """A user's `ends=`, checked."""
    if ends is None:
        return None
    return tuple(flatten(dict.fromkeys([ends] if isinstance(ends, str) else ends), paths=True))


def as_names(fields: Names) -> tuple[str, ...] | None:
    """A caller's `fields=` as a tuple, which can be hashed and iterated more than once."""
    if fields is None:
        return None
    return (fields,) if isinstance(fields, str) else tuple(fields)


def select(schema: Iterable[str], wanted: str | Iterable[str]) -> tuple[str, ...]:
    """The fields that `wanted` names. A group's name stands for all of the fields in it."""
    known = dict.fromkeys(schema)
    chosen: list[str] = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        is_field = isinstance(name, str) and name in known
        found = [name] if is_field else [field for field in known if field.startswith(f"{name}/")]
        if not found:
            raise SchemaError(f"unknown field {name!r}: expected one of {list(known)}")
        chosen += found
    return tuple(dict.fromkeys(chosen))


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Check an argument that counts something, and return it as an int."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"got {name}={value!r}, expected an integer")
    if not least <= value < 1 << 62:
        raise ValueError(f"got {name}={value}, expected {least} or more, and less than 2**62")
    return int(value)


def step_count(value: Any, name: str) -> int:
    """`whole_number`, for a capacity or a split, which people often write as a float such as 1e6."""
    is_whole_float = isinstance(value, float | np.floating) and float(value).is_integer()
    return whole_number(int(value) if is_whole_float else value, name)
