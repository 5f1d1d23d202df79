"""Which columns a schema makes, and how many steps go in a chunk."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from .._util.arrays import INT64
from ..schema.field import Field, frame_shape
from ..schema.kinds import kind_of
from ..schema.names import BOOKKEEPING
from . import features
from .encodings.codecs import encoding_of
from .encodings.column import Column, runs
from .encodings.pool import Pool, group_by_pool
from .encodings.raw import Raw
from .meta import Meta
from .system.folder import Folder

LINKS = f"{BOOKKEEPING}/links"
CHECK = f"{BOOKKEEPING}/check"
NEXT = f"{BOOKKEEPING}/next"
PRIORITY = f"{BOOKKEEPING}/priority"

DEFAULT_SPLIT = 100_000
CHUNK_BYTES = 256 << 20
_INDEX_BYTES = 32 << 20  # of all columns together; they are written whenever a chunk is begun
_LARGEST_DEFAULT_SPLIT = 5_000_000  # some work reads a whole chunk of a bookkeeping column at once


class Layout:
    """The columns of a store whose schema is fixed."""

    def __init__(self, root: Folder, meta: Meta) -> None:
        assert meta.split is not None
        self.root, self.split = root, meta.split
        self.fields = dict(sorted(meta.fields.items(), key=lambda item: item[1].mutable))
        """The schema, with the mutable fields last."""
        self.pools = [Pool(root, self.split, name, members) for name, members in group_by_pool(meta.fields).items()]
        references = {name: column for pool in self.pools for name, column in pool.references.items()}
        stepped = [
            Raw(root, LINKS, self.split, INT64, (3,)),
            *(pool.ends for pool in self.pools),
            *(references.get(name) or self._column(name, field) for name, field in self.fields.items()),
            Raw(root, CHECK, self.split, np.dtype(np.uint64)),
            Raw(root, NEXT, self.split, INT64, mutable=True),
            Raw(root, PRIORITY, self.split, np.dtype(np.float32), mutable=True),
        ]
        self.stepped = {column.name: column for column in stepped}
        """The columns that have one row for each step, by name."""
        self.columns = [*stepped, *(pool.frames for pool in self.pools)]
        self.checked = [column for column in self.columns if not column.mutable and column.name != CHECK]
        """The columns that checksums cover, in the order in which they are hashed."""
        self.varying = [column for column in self.columns if column.varies]
        self.step_bytes = sum(column.row_bytes * column.rows_per_step for column in self.columns if not column.varies)
        """The size of a step in the columns that are not `varying`."""

    def _column(self, name: str, field: Field) -> Column:
        assert field.shape is not None and field.dtype is not None
        encoding = encoding_of(field)
        return encoding(self.root, name, self.split, field.dtype, field.shape, field.mutable, quality=field.quality)

    def files(self, stop: int) -> Iterator[tuple[Column, int, int]]:
        """The files of the chunk that has the id `stop - 1`: the column, the number, and the rows before `stop`."""
        base = (stop - 1) // self.split * self.split
        for column in self.columns:
            for number, lo, hi in runs(column.first_row(base), column.row_after(stop - 1), self.split):
                yield column, number, hi - lo


def default_split(capacity: int | None, row_bytes: int = 1) -> int:
    split = DEFAULT_SPLIT
    if capacity is not None:
        # With a quarter of the capacity, chunks that have expired in part waste little space. But very small chunks
        # would force frequent commits, and very many would use up the process's maps.
        smallest = min(1000, (4 << 20) // row_bytes)
        split = min(split, max(capacity // 4, smallest))
        split = max(split, min(capacity // 2000, _LARGEST_DEFAULT_SPLIT))
    return max(1, min(split, CHUNK_BYTES // row_bytes))


def fix_schema(meta: Meta, fields: dict[str, Field], ends: tuple[str, ...], row_sizes: Mapping[str, int]) -> Meta:
    """`meta` with what the first step has settled, as `first_step.Settled` has it, and all that depends on that."""
    for name, field in fields.items():
        encoding_of(field).require_storable(name, np.dtype(field.dtype), frame_shape(field))
    widest = max(row_sizes.get(name) or kind_of(field).row_bytes for name, field in fields.items())
    split = default_split(meta.capacity, widest)
    one_of_each_pool = [next(iter(members.values())) for members in group_by_pool(fields).values()]
    unpooled = [field for field in fields.values() if not field.pool]
    if index_bytes := sum(encoding_of(field).index_bytes for field in unpooled + one_of_each_pool):
        split = min(split, _INDEX_BYTES // index_bytes)
    requires = (*meta.requires, *features.of_new_store(fields, ends))
    return replace(meta, fields=fields, ends=ends, split=meta.split or split, fixed=True, requires=requires)
