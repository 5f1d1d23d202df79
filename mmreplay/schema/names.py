"""The names of fields: which are allowed, and how nested dicts and flat names such as "obs/image" correspond."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ..errors import SchemaError

Names: TypeAlias = str | Iterable[str] | None
"""One name of a field or of a group of fields, several such names, or None for all fields."""
MAX_FIELDS = 1000
MAX_DEPTH = 16
MAX_NAME_BYTES = 255
BOOKKEEPING = "_mmreplay"
_RESERVED = {BOOKKEEPING, "zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata"}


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


def unused_name(name: str, taken: Collection[str]) -> str:
    """`name`, with as many underscores after it as make it differ from all that are `taken`."""
    while name in taken:
        name += "_"
    return name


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


def require_no_field_is_a_group(names: Collection[str]) -> None:
    for name in names:
        for group in (name[:at] for at, letter in enumerate(name) if letter == "/"):
            if group in names:
                raise SchemaError(f"got {group!r} as a field, and as a group of {name!r}; rename one of them")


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


def is_within(name: str, group: str) -> bool:
    """Whether a flat name is `group` itself, or lies in that group."""
    return name == group or name.startswith(f"{group}/")
