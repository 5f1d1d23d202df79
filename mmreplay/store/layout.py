"""Which arrays a schema makes, and where their chunks lie."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..errors import Damage, DamageError, SchemaError
from ..schema import BOOKKEEPING, DEFAULT_ENDS, Field
from .meta import Meta, check_ends

LINKS = f"{BOOKKEEPING}/links"
CHECK = f"{BOOKKEEPING}/check"
NEXT = f"{BOOKKEEPING}/next"
PRIORITY = f"{BOOKKEEPING}/priority"
EPISODE, POSITION, PREV = range(3)  # the columns of LINKS

INT64 = np.dtype(np.int64)
DEFAULT_SPLIT = 100_000
CHUNK_BYTES = 256 << 20
MAX_FRAMES = 4096  # of one step in one pool: a chunk may have a file, and a map, for each


@dataclass(frozen=True, eq=False)
class Column:
    """One zarr array. It has `width` rows for each step: more than one only for a pool's frames."""

    root: str
    name: str
    split: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    codec: str | None = None
    mutable: bool = False
    width: int = 1

    @cached_property
    def folder(self) -> str:
        return f"{self.root}/{self.name}"

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def text(self) -> bool:
        return self.dtype.kind == "U"

    @cached_property
    def sharded(self) -> bool:
        return self.text or self.codec is not None

    def file(self, chunk: int) -> str:
        return f"{self.folder}/c.{chunk}{'.0' * len(self.shape)}"

    def listing(self) -> Iterator[tuple[int, str]]:
        """The number and the path of each chunk on disk, those half made included."""
        for name in os.listdir(self.folder):
            if name.startswith("c.") and (number := name.split(".")[1]).isdecimal():
                yield int(number), f"{self.folder}/{name}"

    def damaged(self, chunk: int, reason: str, rows: range | None = None) -> DamageError:
        """The error for one of this column's files. Frames do not say whose they are, so their whole chunk is named."""
        first = chunk // self.width * self.split
        ids = rows if rows is not None and self.width == 1 else range(first, first + self.split)
        damage = Damage(ids, self.name, f"{self.file(chunk)} {reason}")
        return DamageError(str(damage), [damage])


@dataclass(frozen=True, eq=False)
class Pool:
    """Frames that several fields refer to. `end` has, for each step, the id after the last frame stored so far."""

    name: str
    frames: Column
    end: Column
    members: dict[str, Field]

    @cached_property
    def spans(self) -> list[slice]:
        """Which of a step's frames belong to each member."""
        counts = [math.prod(stack_shape(field)) for field in self.members.values()]
        return [slice(*edges) for edges in pairwise([0, *accumulate(counts)])]


class Layout:
    """The columns of a store whose schema is fixed."""

    def __init__(self, root: str, meta: Meta) -> None:
        assert meta.split is not None
        self.root, self.split = root, meta.split
        # Write-once fields first: their rows, in this order, are what a checksum covers.
        self.fields = dict(sorted(meta.fields.items(), key=lambda item: item[1].mutable))
        self.pools = [self._pool(name) for name in dict.fromkeys(f.pool for f in meta.fields.values() if f.pool)]
        columns = [
            Column(root, LINKS, self.split, INT64, (3,)),
            *(pool.end for pool in self.pools),
            *(self._column(name, field) for name, field in self.fields.items()),
            Column(root, CHECK, self.split, np.dtype(np.uint64)),
            Column(root, NEXT, self.split, INT64, mutable=True),
            Column(root, PRIORITY, self.split, np.dtype(np.float32), mutable=True),
        ]
        self.stepped = {column.name: column for column in columns}
        """The columns with a row a step."""
        self.checked = [column for column in columns if not column.mutable and column.name != CHECK]
        self.columns = [*columns, *(pool.frames for pool in self.pools)]
        self.step_bytes = sum(column.row_bytes * column.width for column in self.columns)

    def _column(self, name: str, field: Field) -> Column:
        assert field.shape is not None and field.dtype is not None
        if field.pool:
            return Column(self.root, name, self.split, INT64, stack_shape(field))
        return Column(self.root, name, self.split, field.dtype, field.shape, field.codec, field.mutable)

    def _pool(self, name: str) -> Pool:
        members = {key: field for key, field in self.fields.items() if field.pool == name}
        kinds = {key: (frame_shape(field), str(field.dtype), field.codec) for key, field in members.items()}
        if len(set(kinds.values())) > 1:
            raise SchemaError(
                f"the fields of pool {name!r} have the frames {kinds}, expected one shape, dtype and codec"
            )
        shape, dtype, codec = next(iter(kinds.values()))
        width = sum(math.prod(stack_shape(field)) for field in members.values())
        if width > MAX_FRAMES:
            raise SchemaError(
                f"the fields {list(members)} put {width} frames a step in pool {name!r}, expected at most "
                f"{MAX_FRAMES}; is stack_axis the axis of the stack?"
            )
        group = f"{BOOKKEEPING}/pools/{name}"
        frames = Column(self.root, f"{group}/frames", self.split, np.dtype(dtype), shape, codec, width=width)
        return Pool(name, frames, Column(self.root, f"{group}/end", self.split, INT64), members)


def stack_shape(field: Field) -> tuple[int, ...]:
    """The shape of a pooled field's references."""
    assert field.shape is not None
    return () if field.stack_axis is None else (field.shape[field.stack_axis],)


def frame_shape(field: Field) -> tuple[int, ...]:
    assert field.shape is not None
    axes = list(field.shape)
    if field.stack_axis is not None:
        del axes[field.stack_axis]
    return tuple(axes)


def runs(lo: int, hi: int, split: int) -> Iterator[tuple[int, int, int]]:
    """The ids `[lo, hi)` cut at chunk borders: the chunk, its first id in the range, and the id after its last."""
    while lo < hi:
        chunk = lo // split
        yield chunk, lo, min(hi, (chunk + 1) * split)
        lo = (chunk + 1) * split


def default_split(capacity: int | None, row_bytes: int = 1) -> int:
    split = DEFAULT_SPLIT
    if capacity is not None:
        # A quarter of the capacity keeps spare chunks cheap, but tiny chunks would force commits, and too many
        # would use up the maps.
        split = min(split, max(capacity // 4, min(1000, (4 << 20) // row_bytes)))
        split = max(split, capacity // 2000)
    return max(1, min(split, CHUNK_BYTES // row_bytes))


def fix(meta: Meta, fields: dict[str, Field]) -> Meta:
    """`meta` with the schema that the first step gave, and with the defaults that depend on it."""
    ends = tuple(name for name in DEFAULT_ENDS if name in fields) if meta.ends is None else meta.ends
    check_ends(ends, fields)
    widest = max(math.prod(f.shape or ()) * np.dtype(f.dtype).itemsize for f in fields.values())
    split = meta.split or default_split(meta.capacity, max(widest, 1))
    fixed = replace(meta, fields=fields, ends=ends, split=split, fixed=True)
    Layout("", fixed)  # refuses a pool whose fields disagree
    return fixed
