"""What the reader of a format is given, and what it gives back."""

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
from ..schema.field import Array, flatten

MARKER = "mmreplay"


@dataclass(frozen=True)
class Options:
    """As `import_dataset` documents them."""

    rename: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    trust: bool = False
    episode_length: int | None = None
    checkpoints: Sequence[int] | None = None
    fill_missing: bool = False

    def excludes(self, name: str) -> bool:
        return any(name == other or name.startswith(f"{other}/") for other in self.exclude)


@dataclass
class Source:
    blocks: Iterator[Block]
    """Under their final names. An end flag may be set only on a step that is `last`."""
    total: int | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    ends: Sequence[str] | None = None
    """By default, whichever of `terminated` and `truncated` the blocks have."""
    derive_next: bool = False
    """Whether `next_obs` is to be made from `obs`, where the blocks have none."""


class Column(NamedTuple):
    """An array in a file. `read(lo, hi)` is called on consecutive runs of rows."""

    shape: tuple[int, ...]
    itemsize: int
    read: Callable[[int, int], Array]


class Marker(NamedTuple):
    """What our own exports carry, so that importing them guesses nothing."""

    names: dict[str, str]
    """The field of each of the file's arrays, in the store's order."""
    ends: list[str]
    attrs: dict[str, Any]

    def dumps(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    def loads(text: Any) -> "Marker | None":
        if text is None:
            return None
        names, ends, attrs = marker = Marker(**json.loads(text))
        if not (isinstance(names, dict) and isinstance(ends, list) and isinstance(attrs, dict)):
            raise DatasetError(f"its {MARKER!r} entry is {text!r:.200}, expected names, ends and attrs")
        flatten(dict.fromkeys([*names.values(), *ends]), paths=True)  # refuses a name that no field can have
        return marker


def check_text(name: str, rows: Array) -> None:
    """numpy takes any 32 bits for a letter, and then makes a str that Python cannot handle."""
    if rows.dtype.kind == "U":
        letters = np.frombuffer(rows.tobytes(), f"{rows.dtype.byteorder}u4")
        if letters.max(initial=0) > sys.maxunicode:
            raise DatasetError(f"{name!r} is damaged: its text is not Unicode")


def natural(path: Path | str) -> list[Any]:
    """A sort key that puts 9 before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]


def starts_with(path: Path, magic: bytes) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic
