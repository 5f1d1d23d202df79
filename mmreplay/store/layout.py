"""Which arrays a schema makes, and where their chunks lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..errors import Damage, DamageError, SchemaError
from ..schema.field import BOOKKEEPING, DEFAULT_ENDS, INT64, Field
from .meta import Meta, check_ends
from .system.folder import Folder

LINKS = f"{BOOKKEEPING}/links"
CHECK = f"{BOOKKEEPING}/check"
NEXT = f"{BOOKKEEPING}/next"
PRIORITY = f"{BOOKKEEPING}/priority"
EPISODE, POSITION, PREV = range(3)  # the columns of LINKS

DEFAULT_SPLIT = 100_000
CHUNK_BYTES = 256 << 20
INDEX_ENTRY = 16  # bytes for each row of a shard, which are written when the shard is created
_INDEX_BYTES = 32 << 20  # of all the shards of one chunk
_LARGEST_DEFAULT_SPLIT = 5_000_000  # some work takes a whole chunk of a bookkeeping column at once
MAX_FRAMES = 4096  # of one step in one pool: a chunk may have a file, and a map, for each


@dataclass(frozen=True, eq=False)
class Column:
    """One zarr array. It has `width` rows for each step: more than one only for a pool's frames."""

    root: Folder
    name: str
    split: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    codec: str | None = None
    mutable: bool = False
    width: int = 1

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def text(self) -> bool:
        return self.dtype.kind == "U"

    @cached_property
    def sharded(self) -> bool:
        return self.text or self.codec is not None

    @cached_property
    def least_size(self) -> int:
        """The size of a chunk with no rows in it."""
        return self.split * (INDEX_ENTRY if self.sharded else self.row_bytes)

    def file(self, chunk: int) -> str:
        return f"{self.name}/c.{chunk}{'.0' * len(self.shape)}"

    def listing(self) -> Iterator[tuple[int, str]]:
        """The number and the name of each chunk on disk, those half made included."""
        for name in self.root.names(self.name):
            if name.startswith("c.") and (number := name.split(".")[1]).isdecimal():
                yield int(number), f"{self.name}/{name}"

    def damaged(self, chunk: int, reason: str, rows: range | None = None) -> DamageError:
        """The error for one of this column's files. Frames do not say whose they are, so their whole chunk is named."""
        first = chunk // self.width * self.split
        ids = rows if rows is not None and self.width == 1 else range(first, first + self.split)
        damage = Damage(ids, self.name, f"{self.root.locate(self.file(chunk))} {reason}")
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

    def __init__(self, root: Folder, meta: Meta) -> None:
        assert meta.split is not None
        self.root, self.split = root, meta.split
        # Write-once fields first: their rows, in this order, are what a checksum covers.
        self.fields = dict(sorted(meta.fields.items(), key=lambda item: item[1].mutable))
        self.pools = [self._pool(name) for name in _pool_names(meta.fields)]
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
        shape, dtype, codec, width = _frames_of(name, members)
        group = f"{BOOKKEEPING}/pools/{name}"
        frames = Column(self.root, f"{group}/frames", self.split, np.dtype(dtype), shape, codec, width=width)
        return Pool(name, frames, Column(self.root, f"{group}/end", self.split, INT64), members)


def _pool_names(fields: dict[str, Field]) -> list[str]:
    return list(dict.fromkeys(field.pool for field in fields.values() if field.pool))


def _frames_of(pool: str, fields: dict[str, Field]) -> tuple[tuple[int, ...], str, str | None, int]:
    """The shape, dtype and codec of a pool's frames, and how many a step has."""
    members = {key: field for key, field in fields.items() if field.pool == pool}
    kinds = {key: (frame_shape(field), str(field.dtype), field.codec) for key, field in members.items()}
    if len(set(kinds.values())) > 1:
        raise SchemaError(f"the fields of pool {pool!r} have the frames {kinds}, expected one shape, dtype and codec")
    width = sum(math.prod(stack_shape(field)) for field in members.values())
    if width > MAX_FRAMES:
        raise SchemaError(
            f"the fields {list(members)} put {width} frames a step in pool {pool!r}, expected at most "
            f"{MAX_FRAMES}; is stack_axis the axis of the stack?"
        )
    return *next(iter(kinds.values())), width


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
        split = max(split, min(capacity // 2000, _LARGEST_DEFAULT_SPLIT))
    return max(1, min(split, CHUNK_BYTES // row_bytes))


def fix(meta: Meta, fields: dict[str, Field]) -> Meta:
    """`meta` with the schema that the first step gave, and with the defaults that depend on it."""
    ends = tuple(name for name in DEFAULT_ENDS if name in fields) if meta.ends is None else meta.ends
    check_ends(ends, fields)
    widest = max(math.prod(f.shape or ()) * np.dtype(f.dtype).itemsize for f in fields.values())
    for pool in _pool_names(fields):
        _frames_of(pool, fields)  # refuses a pool whose fields disagree
    shards = len({(f.pool, None if f.pool else name) for name, f in fields.items() if f.text or f.codec})
    split = default_split(meta.capacity, max(widest, 1))
    if shards:
        split = min(split, _INDEX_BYTES // INDEX_ENTRY // shards)
    return replace(meta, fields=fields, ends=ends, split=meta.split or split, fixed=True)
