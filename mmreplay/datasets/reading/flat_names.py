"""The flat names of arrays, such as "obs/image"."""

from collections.abc import Iterable, Mapping


def top_level(name: str) -> str:
    """The first part of a flat name: "obs" for "obs/image", and for "obs" itself."""
    return name.partition("/")[0]


def in_group(names: Iterable[str], top: str) -> list[str]:
    """Those of `names` that are `top` itself, or in the group of that name."""
    return [name for name in names if top_level(name) == top]


def with_top_renamed(name: str, new_names: Mapping[str, str]) -> str:
    """`name`, with its top level replaced if `new_names` has that."""
    top, slash, rest = name.partition("/")
    return new_names.get(top, top) + slash + rest
