"""A column of a store, and the protocol that each encoding implements.

Rows are numbered from 0 over the whole column, and each file holds `split` of them. In a column with one row for each
step, a row's number is the id of its step.
"""

import dataclasses
import errno
import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, distinct
from ...errors import Damage, DamageError
from ...schema.field import BFLOAT16, is_bfloat16
from ...schema.ragged import Padded
from ..system.files import File
from ..system.folder import Folder
from ..system.machine import descriptor_limit
from .ring import Ring

Bytes = bytes | memoryview
StoredRows = list[bytes] | Bytes
"""Rows as they go to disk: the bytes of each, or of all together if they are numbers and have no row encoder."""

ZARR_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
NO_SPANS = np.empty((2, 0), np.int64)


class Encoding(ABC):
    """Everything that depends on how rows lie in a file. An encoding is a subclass of `Column`.

    A method that finds a file short or garbled raises the error that `Column.damaged` makes.
    """

    index_bytes: ClassVar[int] = 0
    """How many bytes for each row are written when a file is created. The default `split` limits their total."""
    needs_trim: ClassVar[bool] = False
    """Whether the rows of a failed append must be removed with `trim`. Otherwise the next append overwrites them."""

    @classmethod  # noqa: B027 (most encodings take any rows)
    def require_storable(cls, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        """Raise `SchemaError`, naming the field, if such rows cannot be stored. It runs before the schema is fixed."""

    # Writing

    @property
    @abstractmethod
    def empty_size(self) -> int:
        """The size of a file that has no rows yet. No sound file is shorter."""

    @abstractmethod
    def initialize(self, file: File) -> None:
        """Turn an empty file into one with no rows."""

    def row_encoder(self) -> Callable[[Any], bytes] | None:
        """A function from the plain bytes of a row to its stored bytes, or None if they are the same.

        `schema/plain.py` says what a plain row is. It is called before the append lock is taken.
        """
        return None

    @abstractmethod
    def writer(self, chunk: int, *, mapped: bool, first_reserve: int) -> "ChunkWriter":
        """Open a file to add rows. The keywords concern only encodings that write through maps; see `RawWriter`."""

    # Reading

    @abstractmethod
    def read_range(self, lo: int, hi: int, out: Array | None = None) -> Array:
        """The decoded rows `[lo, hi)`. It may read them into `out`, which is contiguous, and return that."""

    @abstractmethod
    def reader(self, ring: Ring, *, writable: bool, mapped: bool) -> "RowReader":
        """An object that reads rows in any order. Without `mapped`, it must not map any file."""

    @abstractmethod
    def stored_bytes(self, bounds: Array) -> tuple[Bytes, Array]:
        """What checksums cover: the rows from `bounds[0]` up to `bounds[-1]` as stored, and each bound's offset."""

    def stored_size(self, lo: int, hi: int) -> int:
        """How many bytes the rows `[lo, hi)` take in their files. Only an encoding whose rows vary is asked."""
        raise NotImplementedError

    def plain_sizes(self, rows: Array) -> Array:
        """The size of each row before it was encoded. `rows` is sorted. It is asked only if they differ in that."""
        raise NotImplementedError

    def read_files(self, rows: Array) -> Array:
        """For a lossy encoding: an object array of the files that the rows are stored as. `rows` is sorted."""
        raise NotImplementedError

    @abstractmethod
    def is_blank(self, chunk: int, row: int) -> bool:
        """Whether this row of a file looks as if it had never been written. Say False if that cannot be told."""

    # Trimming and copying

    @abstractmethod
    def used_size(self, chunk: int, file: File, count: int) -> int:
        """How many bytes from the start of the file its first `count` rows need."""

    @abstractmethod
    def trim(self, chunk: int, file: File, count: int) -> None:
        """Make a sound file of `count` rows out of one that has at least their `used_size`."""

    @abstractmethod
    def zarr_codecs(self) -> list[dict[str, Any]]:
        """The list `codecs` of the array's zarr.json. If zarr does not know one of them, it cannot open the store."""


@dataclasses.dataclass(frozen=True, eq=False)
class Column(Encoding):
    """One zarr array of a store: where its files are, and what its rows look like."""

    root: Folder
    name: str
    split: int
    dtype: np.dtype[Any]
    shape: tuple[Any, ...] = ()
    """The shape of a row. Its first axis is None if the rows are ragged."""
    mutable: bool = False
    rows_per_step: int = 1
    """The most rows that a step can have. Chunk `k` owns that many files, from the number `k * rows_per_step` on."""
    row_stops: "Column | None" = None
    """If the number of rows varies from step to step: a column with the number of the row after each step's last."""
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What zarr shows as the array's attributes."""
    quality: int | None = None
    """For a lossy encoding: `Field.quality`."""

    @cached_property
    def row_bytes(self) -> int:
        """The size of a row before it is encoded. It is 0 if that varies."""
        return 0 if None in self.shape else math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def varies(self) -> bool:
        """Whether `row_bytes` says little of the stored size of a row."""
        return not self.row_bytes

    @cached_property
    def zarr_shape(self) -> tuple[int, ...]:
        """The shape that zarr sees of a row. A ragged row is a single value of bytes to it."""
        return () if None in self.shape else self.shape

    def zarr_type(self) -> tuple[str, dict[str, Any]]:
        """zarr's name for the data type, and the attributes that say what the values are, if that name does not."""
        if None in self.shape:
            return "bytes", {"dtype": self.dtype.name, "shape": self.shape}
        if is_bfloat16(self.dtype):
            return "uint16", {"dtype": BFLOAT16}
        return "string" if self.dtype.kind == "U" else self.dtype.name, {}

    # Files

    def file(self, chunk: int) -> str:
        return f"{self.name}/c.{chunk}{'.0' * len(self.zarr_shape)}"

    def listing(self) -> Iterator[tuple[int, str]]:
        """The number and the name of each file on disk, including those that are only half made."""
        for name in self.root.names(self.name):
            if name.startswith("c.") and (number := name.split(".")[1]).isdecimal():
                yield int(number), f"{self.name}/{name}"

    def open(self, chunk: int, flags: int = os.O_RDONLY) -> File:
        """Open a file that must exist, and be long enough to map."""
        if (file := self.root.find(self.file(chunk), flags)) is None:
            raise self.damaged(chunk, "is missing")
        try:
            size = file.size()
        except OSError as error:
            raise self.damaged(chunk, "is missing") if error.errno == errno.ESTALE else error from None
        if size < self.empty_size:
            file.close()
            raise self.damaged(chunk, f"is short: it has {size} bytes, expected {self.empty_size}")
        return file

    def create(self, chunk: int) -> None:
        """Atomically create a file with no rows."""
        with self.root.creating(self.file(chunk)) as file:
            self.initialize(file)

    def copy(self, chunk: int, file: File, count: int, target: Folder) -> None:
        """Copy the first `count` rows of an open file to the same place in another store, and sync them."""
        with target.create(self.file(chunk)) as copy:
            file.copy_to(copy, self.used_size(chunk, file, count))
            dataclasses.replace(self, root=target).trim(chunk, copy, count)
            copy.sync()

    def damaged(self, chunk: int, reason: str, rows: range | None = None) -> DamageError:
        """The error for one of the files. It names the ids of `rows` if those are steps, or else the whole chunk."""
        first = chunk // self.rows_per_step * self.split
        ids = rows if rows is not None and self.rows_per_step == 1 else range(first, first + self.split)
        damage = Damage(ids, self.name, f"{self.root.locate(self.file(chunk))} {reason}")
        return DamageError(str(damage), [damage])

    # Which rows belong to which steps

    def first_row(self, step: int) -> int:
        """The number of the first row that `step` stores, or would store."""
        return step * self.rows_per_step if step % self.split == 0 else self.row_after(step - 1)

    def row_after(self, step: int) -> int:
        """The number after the last row that `step` has stored, or an earlier step of its chunk."""
        if self.row_stops is None:
            return step + 1
        end, chunk = int(self.row_stops.read_range(step, step + 1)[0]), step // self.split
        if not chunk * self.split * self.rows_per_step < end <= (step + 1) * self.rows_per_step:
            raise self.row_stops.damaged(chunk, "points outside its chunk", range(step, step + 1))
        return end

    def row_bounds(self, bounds: Array) -> Array:
        """Convert boundaries between the steps of one chunk into boundaries between this column's rows."""
        if self.row_stops is None:
            return bounds
        lo, hi = int(bounds[0]), int(bounds[-1])
        rows = np.append(self.first_row(lo), self.row_stops.read_range(lo, hi)[bounds[1:] - lo - 1])
        if (rows[1:] < rows[:-1]).any() or rows[-1] > hi * self.rows_per_step:
            raise self.row_stops.damaged(lo // self.split, "points outside its chunk")
        return rows


class ChunkWriter(ABC):
    """Adds rows to one file of a column, under the append lock. Here, rows are numbered from the start of the file.

    Other processes add rows to the same file in between, so a writer must not remember where the file ends.
    """

    _open_files: ClassVar["weakref.WeakSet[File]"] = weakref.WeakSet()

    def __init__(self, column: Column, chunk: int) -> None:
        self.column, self.chunk = column, chunk
        self._file: File | None = None
        self._status: os.stat_result | None = None

    @abstractmethod
    def write(self, row: int, rows: StoredRows) -> None:
        """Write consecutive rows, from `row` on."""

    def __setitem__(self, row: int, data: bytes) -> None:
        self.write(row, [data])

    def row_setter(self) -> Any:
        """The quickest object for which `setter[row] = data` writes one row that has been reserved."""
        return self

    def reserve(self, lo: int, hi: int) -> int:
        """Allocate disk space for the rows `[lo, hi)`, if a write to them could otherwise end in SIGBUS.

        Returns the number after the last row that may now be written.
        """
        return self.column.split

    def open(self) -> File:
        """The file, open to write."""
        if self._file:
            return self._file
        file = self.column.open(self.chunk, os.O_RDWR)
        self._status = self._status or os.fstat(file.fd)
        return file

    def keep_open(self, file: File) -> None:
        """Have `open` return this file from now on, if the process has descriptors to spare."""
        if 4 * (len(self._open_files) + 1) <= descriptor_limit():
            self._open_files.add(file)
            self._file = file

    def was_replaced(self) -> bool:
        """Whether the file that this writes to, by a map or a descriptor, no longer has its name in the store."""
        if self._status is None:
            return False
        now = self.column.root.stat(self.column.file(self.chunk))
        return now is None or not os.path.samestat(now, self._status)

    @classmethod
    def close_all(cls) -> None:
        """For a forked child, which would otherwise keep these files on the disk after they have expired."""
        for file in list(cls._open_files):
            file.close()
        cls._open_files.clear()


class RowReader(ABC):
    """Reads rows of live steps, in any order. `index` is `ring.index(rows)`, worked out once for all columns."""

    def __init__(self, column: Column, ring: Ring) -> None:
        self.column, self.ring = column, ring

    @abstractmethod
    def take(self, rows: Array, index: Array, out: Array | None = None) -> Array:
        """The decoded rows, with the leading axes of `rows`. If `out` is given, it is filled and returned."""

    def take_padded(self, rows: Array) -> Padded | None:
        """For ragged rows: `take` and then pad them, if this reader has a quicker way to do that. Otherwise None."""
        return None

    def spans(self, rows: Array, index: Array) -> Array:
        """Two rows of addresses, the starts and the stops of the mapped memory that `take` is about to read."""
        return NO_SPANS

    def take_shared(self, references: dict[str, Array], wanted: Array) -> tuple[Array, dict[str, Array]]:
        """Read each of the rows `wanted` only once. Returns an array that has them, and `references` into it."""
        wanted = distinct(wanted)
        rows = self.take(wanted, self.ring.index(wanted))
        return rows, {name: wanted.searchsorted(some) for name, some in references.items()}

    def expire(self) -> None:  # noqa: B027 (a reader that keeps nothing open has nothing to do)
        """Let go of the files before `ring.chunks`, so that their space can be freed."""


def runs(lo: int, hi: int, split: int) -> Iterator[tuple[int, int, int]]:
    """Cut the numbers `[lo, hi)` at the borders of chunks. Yields each chunk, with the start and stop of its part."""
    while lo < hi:
        chunk = lo // split
        yield chunk, lo, min(hi, (chunk + 1) * split)
        lo = (chunk + 1) * split
