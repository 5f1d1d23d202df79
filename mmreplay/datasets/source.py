"""What the reader of a format is given and what it returns, and small functions that several formats use."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array, Field, flatten
from ..schema.flags import renamed_ends

MARKER = "mmreplay"
"""The key under which an exported dataset keeps its `Marker`."""
FLAGS = ("terminated", "truncated")
"""The usual fields that end an episode."""
ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class Options:
    """The arguments of `import_dataset` that affect how a dataset is read."""

    rename: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    trust: bool = False
    episode_length: int | None = None
    checkpoints: Sequence[int] | None = None
    fill_missing: bool = False

    def excludes(self, name: str) -> bool:
        """Whether `exclude` names this array, or a group that it is in."""
        return any(is_within(name, excluded) for excluded in self.exclude)


@dataclass
class Source:
    """A dataset that is open for reading."""

    blocks: Iterator[Block]
    """The steps, under their final field names. An end flag may be set only on the last step of an episode."""
    total: int | None = None
    """About how many steps there are, if that is known. Only the progress bar uses it."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """The notes for the new store."""
    ends: Sequence[str] | None = None
    """The fields that end an episode. By default, whichever of `FLAGS` the blocks have."""
    derive_next: bool = False
    """Whether the blocks lack `next_obs`, and the import should make it from `obs`."""
    schema: dict[str, Field] = field(default_factory=dict)
    """The fields that the blocks alone would not give rightly. The blocks have those that are JPEG as files."""


class SourceArray(NamedTuple):
    """An array in a file, which is read a part at a time."""

    shape: tuple[int, ...]
    itemsize: int
    read: Callable[[int, int], Array]
    """`read(lo, hi)` returns the rows from `lo` up to `hi`. It is called on consecutive ranges."""


class Marker(NamedTuple):
    """The description that an export puts into a dataset, so that importing it again needs no guessing."""

    names: dict[str, str]
    """The field name for each of the dataset's arrays, in the order of the store's fields."""
    ends: list[str]
    """The fields that end an episode."""
    attrs: dict[str, Any]
    """The store's notes."""

    def dumps(self) -> str:
        """The marker as JSON."""
        return json.dumps(self._asdict())

    def ends_after(self, fields: Mapping[str, str]) -> list[str]:
        """The ends of the new store, given the field that each of the arrays to import becomes."""
        new_names = {field: fields[name] for name, field in self.names.items() if name in fields}
        return renamed_ends(self.ends, self.names.values(), new_names)

    @staticmethod
    def loads(text: Any) -> "Marker | None":
        """Parse and check what `dumps` wrote. None, for a dataset that has no marker, gives None."""
        if text is None:
            return None
        marker = Marker(**json.loads(text))
        if not (isinstance(marker.names, dict) and isinstance(marker.ends, list) and isinstance(marker.attrs, dict)):
            raise DatasetError(f"its {MARKER!r} entry is {text!r:.200}, expected names, ends and attrs")
        flatten(dict.fromkeys([*marker.names.values(), *marker.ends]), paths=True)  # raises for an invalid field name
        return marker


def top_level(name: str) -> str:
    """The first part of a flat name: "obs" for "obs/image", and for "obs" itself."""
    return name.partition("/")[0]


def with_top_renamed(name: str, new_names: Mapping[str, str]) -> str:
    """`name`, with its top level replaced if `new_names` has that."""
    top, slash, rest = name.partition("/")
    return new_names.get(top, top) + slash + rest


def is_within(name: str, group: str) -> bool:
    """Whether the flat name `name` is `group` itself, or a member of it at any depth."""
    return name == group or name.startswith(f"{group}/")


def check_text(name: str, rows: Array) -> None:
    """Raise `DatasetError` if `rows` are numpy strings with a code point outside Unicode.

    numpy accepts any 32 bits as a character, and then makes a str that Python cannot handle.
    """
    if rows.dtype.kind == "U":
        code_points = np.frombuffer(rows.tobytes(), f"{rows.dtype.byteorder}u4")
        if code_points.max(initial=0) > sys.maxunicode:
            raise DatasetError(f"{name!r} is damaged: its text is not Unicode")


def natural_order(path: Path | str) -> list[Any]:
    """A sort key that compares runs of digits as numbers, so that 9 comes before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]


def starts_with(path: Path, magic: bytes) -> bool:
    """Whether `path` is a file whose first bytes are `magic`."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic
