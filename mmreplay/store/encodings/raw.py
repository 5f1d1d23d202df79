"""The default encoding of numbers. A file is `split` rows of plain bytes in C order, and always has its full size."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ... import kernel
from ..._util.arrays import Array, as_bytes
from ...errors import DamageError
from ..system.files import File
from ..system.filesystem import filesystem_of
from ..system.maps import PAGE, Region, address_of, map_file, prefault
from .column import NO_SPANS, ZARR_BYTES, Bytes, ChunkWriter, Column, RowReader, StoredRows, runs
from .ring import Ring

FOLIO = 2 << 20
"""The largest unit in which the kernel caches a file."""

# From these sizes on, `pwrite` is better than a map. A row that is written through a map makes the kernel write out
# its whole folio, and a large write through a map takes many page faults.
_LARGE_ROW = 4 << 10
LARGE_WRITE = 32 << 10


class Raw(Column):
    @cached_property
    def empty_size(self) -> int:
        return self.split * self.row_bytes

    def initialize(self, file: File) -> None:
        file.resize(self.empty_size)

    def writer(self, chunk: int, *, mapped: bool, first_reserve: int) -> "RawWriter":
        return RawWriter(self, chunk, mapped=mapped, first_reserve=first_reserve)

    def read_range(self, lo: int, hi: int, out: Array | None = None) -> Array:
        """By plain reads, for which the kernel reads ahead, and after which nothing stays mapped."""
        rows = _empty_rows(self, hi - lo, lo) if out is None else out
        for chunk, first, stop in runs(lo, hi, self.split):
            with self.open(chunk) as file:
                file.read_into(as_bytes(rows[first - lo : stop - lo]), first % self.split * self.row_bytes)
        return rows

    def reader(self, ring: Ring, *, writable: bool, mapped: bool) -> "RawReader":
        return RawReader(self, ring, writable=writable, mapped=mapped)

    def stored_bytes(self, bounds: Array) -> tuple[Bytes, Array]:
        lo, hi = int(bounds[0]), int(bounds[-1])
        return as_bytes(self.read_range(lo, hi)), (bounds - lo) * self.row_bytes

    def is_blank(self, chunk: int, row: int) -> bool:
        if self.dtype == bool:  # a flag that was written is usually zero too
            return False
        with self.open(chunk) as file:
            return not os.pread(file.fd, self.row_bytes, row * self.row_bytes).strip(b"\0")

    def used_size(self, chunk: int, file: File, count: int) -> int:
        return count * self.row_bytes

    def trim(self, chunk: int, file: File, count: int) -> None:
        file.resize(self.empty_size)

    def zarr_codecs(self) -> list[dict[str, Any]]:
        return [ZARR_BYTES]


def _empty_rows(column: Column, count: int, existing_row: int) -> Array:
    """A damaged schema may claim any shape, so the size of a file must confirm it before much memory is taken."""
    if count * column.row_bytes > FOLIO:
        column.open(existing_row // column.split).close()
    return np.empty((count, *column.shape), column.dtype)


class RawReader(RowReader):
    """Maps each file into its slot of the ring when it is first needed. A `writable` one can also change rows.

    If the process runs out of maps or of address space, it goes on with a system call for each row.
    """

    def __init__(self, column: Column, ring: Ring, *, writable: bool, mapped: bool) -> None:
        super().__init__(column, ring)
        self._writable, self._mapped = writable, mapped and not (writable and column.row_bytes >= _LARGE_ROW)
        self._flags = os.O_RDWR if writable else os.O_RDONLY
        self._slot_bytes = ring.slot_rows * column.row_bytes
        self._chunk_in_slot = np.full(ring.slots, -1)
        self._region: Region | None = None
        self._array: Array = np.empty(0)
        self._all_mapped: range | None = None  # the value of `ring.chunks`, if all of those are mapped
        self.maps: tuple[memoryview, memoryview] | None = None
        """For the kernel: the memory of all slots, and the number of the file in each, or -1."""

    def take(self, rows: Array, index: Array, out: Array | None = None) -> Array:
        if self._all_mapped is self.ring.chunks or self._map(rows):
            return self._array.take(index, 0, out, "clip")
        found = _empty_rows(self.column, rows.size, int(rows.max(initial=0)))
        for file, at, offset in self._visit(rows.ravel()):
            file.read_into(as_bytes(found[at : at + 1]), offset)
        found = found.reshape(rows.shape + self.column.shape)
        if out is None:
            return found
        out[...] = found
        return out

    def take_any(self, rows: Array) -> Array:
        """`take`, by the kernel if it can."""
        if kernel.native and self.maps:
            found = np.empty(rows.shape + self.column.shape, self.column.dtype)
            if kernel.native.gather(self.ring.form, rows, (self.maps,), (found,)):
                return found
        return self.take(rows, self.ring.index(rows))

    def take_groups(self, groups: Array, size: int) -> Array:
        """For a column of single numbers: the `size` rows from `group * size` on, for each of one or more groups.

        Each group has a live row. Where it reaches past the ring's chunks, its values mean nothing.
        """
        ring, (split, slots, slot_rows, lap) = self.ring, self.ring.form
        if kernel.native and split % size == 0:  # a group is then one row of a ring with wider rows
            found = np.empty((len(groups), size), self.column.dtype)
            if kernel.native.gather((split // size, slots, slot_rows // size, lap), groups, (self.maps,), (found,)):
                return found
        firsts = groups * size
        if split % size == 0 and (self._all_mapped is ring.chunks or self._map(firsts)):
            return self._array.reshape(-1, size).take(ring.index(firsts) // size, 0, None, "clip")
        rows = firsts[:, None] + np.arange(size)
        return self.take_any(rows.clip(ring.chunks.start * split, ring.chunks.stop * split - 1))

    def try_to_map(self, rows: Array) -> None:
        """Map the files that hold `rows`. A damaged one is left for a read of it to report."""
        with contextlib.suppress(DamageError):
            self._map(rows)

    def take_shared(self, references: dict[str, Array], wanted: Array) -> tuple[Array, dict[str, Array]]:
        """The map itself has the rows, so nothing has to be read yet."""
        if self._map(wanted):
            return self._array, {name: self.ring.index(some) for name, some in references.items()}
        return super().take_shared(references, wanted)

    def put(self, rows: Array, values: Array) -> None:
        if kernel.native and kernel.native.scatter(self.ring.form, rows, self.maps, values):
            return
        if self._all_mapped is self.ring.chunks or self._map(rows):
            self._array[self.ring.index(rows)] = values
        else:
            for file, at, offset in self._visit(rows):
                file.write(values[at].tobytes(), offset)

    def spans(self, rows: Array, index: Array) -> Array:
        if not self._map(rows):
            return NO_SPANS
        assert self._region is not None
        starts = self._region.address + index.ravel() * self.column.row_bytes
        return np.stack([starts, starts + self.column.row_bytes])

    def expire(self) -> None:
        expired = (self._chunk_in_slot >= 0) & (self._chunk_in_slot < self.ring.chunks.start)
        try:
            for slot in np.flatnonzero(expired).tolist():
                assert self._region is not None
                self._chunk_in_slot[slot] = -1
                self._region.vacate(slot * self._slot_bytes, self._slot_bytes)
        except OSError:
            self._stop_mapping()

    def _map(self, rows: Array) -> bool:
        """Map the files that hold `rows`. Returns False from the moment that maps or address space have run out."""
        if not self._mapped:
            return False
        column, ring = self.column, self.ring
        chunks = rows // ring.split
        unmapped = chunks[self._chunk_in_slot.take(chunks % ring.slots) != chunks]
        try:
            if self._region is None:
                region = Region(ring.slots * self._slot_bytes, writable=self._writable)
                self._array = np.asarray(region).view(column.dtype).reshape(-1, *column.shape)
                self._region, self.maps = region, (np.asarray(region).data, self._chunk_in_slot.data)
            for chunk in set(unmapped.tolist()):
                with column.open(chunk, self._flags) as file:
                    if self._writable:
                        if not filesystem_of(file.fd).takes_mapped_writes:
                            raise OSError(errno.ENODEV, "writes through a map are not safe here")
                        file.allocate(0, column.empty_size)
                    self._region.place(chunk % ring.slots * self._slot_bytes, self._slot_bytes, file.fd)
                self._chunk_in_slot[chunk % ring.slots] = chunk
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENODEV):
                raise
            self._stop_mapping()
            return False
        if np.count_nonzero(self._chunk_in_slot >= ring.chunks.start) == len(ring.chunks):
            self._all_mapped = ring.chunks
        return True

    def _stop_mapping(self) -> None:
        self._mapped, self._all_mapped = False, None
        self._region, self._array, self.maps = None, np.empty(0), None
        self._chunk_in_slot[:] = -1

    def _visit(self, rows: Array) -> Iterator[tuple[File, int, int]]:
        """For use without maps. Yields the open file of each row, its place in `rows`, and its offset in the file."""
        order = np.argsort(rows, kind="stable")
        chunks, places = np.divmod(rows[order], self.column.split)
        file, opened = None, -1
        for at, chunk, place in zip(order.tolist(), chunks.tolist(), places.tolist(), strict=True):
            if file is None or chunk != opened:
                file, opened = self.column.open(chunk, self._flags), chunk
            yield file, at, place * self.column.row_bytes


class RawWriter(ChunkWriter):
    """Writes small rows through a map, if `mapped` allows it and the filesystem can be trusted with that.

    A write through a map ends in SIGBUS if the disk is full, so space is reserved first. That is done one `FOLIO` at a
    time, because a page fault needs room for its whole folio. If `first_reserve` is smaller, the reserves start at
    that size and double, and each is faulted in at once, so that the folios that it really has get their room.
    """

    def __init__(self, column: Column, chunk: int, *, mapped: bool, first_reserve: int) -> None:
        super().__init__(column, chunk)
        self._row_bytes, self._reserved, self._first_reserve = column.row_bytes, 0, first_reserve
        self.memory: memoryview | None = None
        """The map of the whole file, if there is one."""
        file = self.open()
        if mapped and column.row_bytes < _LARGE_ROW and filesystem_of(file.fd).takes_mapped_writes:
            try:
                self.memory = map_file(file.fd, column.empty_size, writable=True, random=first_reserve < FOLIO)
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
        if self.memory is None:
            self.keep_open(file)

    def reserve(self, lo: int, hi: int) -> int:
        if self.memory is None:
            return self.column.split
        needed = hi * self._row_bytes
        if needed > self._reserved:
            unit = min(FOLIO, max(self._first_reserve, 1 << needed.bit_length()))
            start = max(self._reserved, lo * self._row_bytes // unit * unit)
            stop = min(self.column.empty_size, -(-needed // unit) * unit)
            with self.column.open(self.chunk, os.O_RDWR) as file:
                file.allocate(start, stop - start)
                if unit < FOLIO:
                    prefault(address_of(self.memory) + start, stop - start, file.path)
            self._reserved = stop
        return self._reserved // self._row_bytes

    def write(self, row: int, rows: StoredRows) -> None:
        data = b"".join(rows) if isinstance(rows, list) else rows
        start = row * self._row_bytes
        stop = start + len(data)
        if stop > self._reserved:
            self.reserve(row, stop // self._row_bytes)
        if self.memory is None or len(data) >= LARGE_WRITE:
            self[row] = data
        else:
            self.memory[start:stop] = data

    def __setitem__(self, row: int, data: Bytes) -> None:
        file = self._file or self.open()
        file.write(data, row * self._row_bytes)

    def row_setter(self) -> Any:
        """An array of opaque rows takes bytes in two thirds of the time that a slice of a memoryview needs."""
        return self if self.memory is None else np.frombuffer(self.memory, f"V{self._row_bytes}")

    def numbers(self, code: Any) -> Any:
        """For a column of single numbers with this `struct` code: an object that reads and writes them by index."""
        return _UnmappedNumbers(self, code) if self.memory is None else self.memory.cast(code)


class _UnmappedNumbers:
    def __init__(self, writer: RawWriter, code: str) -> None:
        self._writer, self._format = writer, struct.Struct(code)

    def __getitem__(self, row: int) -> Any:
        column = self._writer.column
        row += self._writer.chunk * column.split
        return column.read_range(row, row + 1).item()

    def __setitem__(self, row: int, number: float) -> None:
        self._writer[row] = self._format.pack(number)


def first_reserve(columns: Iterable[Column]) -> int:
    """How much disk space each column starts with in a store's first chunk. Hundreds cannot have a folio each."""
    mapped = [column for column in columns if isinstance(column, Raw) and column.row_bytes < _LARGE_ROW]
    if sum(min(FOLIO, column.empty_size) for column in mapped) <= 48 << 20:
        return FOLIO
    share = (16 << 20) // len(mapped)
    return max(PAGE, 1 << (share.bit_length() - 1))  # rounded down to a power of two
