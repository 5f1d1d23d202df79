"""Raw chunks: `split` rows of plain C-order bytes, always at full size."""

import errno
import os
import resource
import weakref
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from ...schema.field import Array
from ..layout import Column, runs
from ..system.files import File
from ..system.filesystem import filesystem_of
from ..system.maps import PAGE, Region, address_of, map_file, prefault

FOLIO = 2 << 20
_SMALL_ROW = 4 << 10
_BIG_WRITE = 32 << 10


def open_chunk(column: Column, chunk: int, flags: int = os.O_RDONLY) -> File:
    """Open a chunk, raw or not, that must be there and long enough to map."""
    if (file := column.root.find(column.file(chunk), flags)) is None:
        raise column.damaged(chunk, "is missing")
    try:
        size = file.size()
    except OSError as error:
        raise column.damaged(chunk, "is missing") if error.errno == errno.ESTALE else error from None
    if size < column.least_size:
        file.close()
        raise column.damaged(chunk, f"is short: it has {size} bytes, expected {column.least_size}")
    return file


def create_chunk(column: Column, chunk: int) -> None:
    """A chunk with no rows in it, which appears whole. A shard's index is all ones, as zarr marks what is absent."""
    with column.root.creating(column.file(chunk)) as file:
        if column.sharded:
            file.write(b"\xff" * column.least_size, 0)
        else:
            file.resize(column.least_size)


def as_bytes(rows: Array) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data


def _empty_rows(column: Column, count: int, first: int) -> Array:
    """A damaged schema may claim any shape, so a file must bear it out before much memory is taken."""
    if count * column.row_bytes > FOLIO:
        open_chunk(column, first // column.split).close()
    return np.empty((count, *column.shape), column.dtype)


def read_range(column: Column, lo: int, hi: int, out: Array | None = None) -> Array:
    """Consecutive rows, by plain reads: the kernel reads ahead, and nothing stays mapped."""
    rows = _empty_rows(column, hi - lo, lo) if out is None else out
    for chunk, first, stop in runs(lo, hi, column.split):
        with open_chunk(column, chunk) as file:
            file.read_into(as_bytes(rows[first - lo : stop - lo]), first % column.split * column.row_bytes)
    return rows


class Ring:
    """Where chunks lie in a region: chunk `k` is in slot `k % slots`.

    Slots are a whole number of pages apart for any row size, so one index array serves every column.
    """

    def __init__(self, split: int, slots: int) -> None:
        self.split, self.slots = split, slots
        self.stride = -(-split // PAGE) * PAGE
        self.live = range(0)
        self._split, self._gap, self._rows = (np.array(n) for n in (split, self.stride - split, self.stride * slots))

    def index(self, ids: Array) -> Array:
        index: Array = ids // self._split
        index *= self._gap
        index += ids
        if self.live.stop > self.slots:
            index %= self._rows
        return index


class RawRows:
    """Rows at any live ids, through one array over all of a column's chunks. They are mapped when first asked for."""

    def __init__(self, column: Column, ring: Ring, *, writable: bool = False, mapped: bool = True) -> None:
        self.column, self.ring = column, ring
        # Large rows are written by `pwrite`: a write through a map makes the kernel write out whole folios.
        self._writable, self._mapped = writable, mapped and not (writable and column.row_bytes >= _SMALL_ROW)
        self._flags = os.O_RDWR if writable else os.O_RDONLY
        self._slot_bytes = ring.stride * column.row_bytes
        self._held = np.full(ring.slots, -1)
        self._region: Region | None = None
        self._array: Array = np.empty(0)
        self._complete: range | None = None  # the live chunks, when last they were all mapped

    def take(self, ids: Array, index: Array, out: Array | None = None) -> Array:
        if self._complete is self.ring.live or self._map(ids):
            return self._array.take(index, 0, out, "clip")
        rows = _empty_rows(self.column, ids.size, int(ids.max(initial=0)))
        for file, at, offset in self._visit(ids.ravel()):
            file.read_into(as_bytes(rows[at : at + 1]), offset)
        rows = rows.reshape(ids.shape + self.column.shape)
        if out is not None:
            out[...] = rows
        return rows if out is None else out

    def take_groups(self, firsts: Array, size: int) -> Array:
        """For a column of single numbers: `size` from each of `firsts` on, which are multiples of it in live chunks."""
        if self.ring.split % size == 0 and (self._complete is self.ring.live or self._map(firsts)):
            return self._array.reshape(-1, size).take(self.ring.index(firsts) // size, 0, None, "clip")
        live, ids = self.ring.live, firsts[:, None] + np.arange(size)
        ids = ids.clip(live.start * self.ring.split, live.stop * self.ring.split - 1)
        return self.take(ids, self.ring.index(ids))

    def locate(self, refs: dict[str, Array], wanted: Array) -> tuple[Array, dict[str, Array]]:
        """An array that has the rows `wanted`, and where in it each array of `refs` points."""
        if self._map(wanted):
            return self._array, {name: self.ring.index(some) for name, some in refs.items()}
        wanted = np.unique(wanted)
        return self.take(wanted, wanted), {name: wanted.searchsorted(some) for name, some in refs.items()}

    def put(self, ids: Array, rows: Array) -> None:
        if self._complete is self.ring.live or self._map(ids):
            self._array[self.ring.index(ids)] = rows
        else:
            for file, at, offset in self._visit(ids):
                file.write(rows[at].tobytes(), offset)

    def spans(self, ids: Array, index: Array) -> Array:
        """The first address of each row and the one after its last, for `announce`."""
        if not self._map(ids):
            return np.empty((2, 0), np.int64)
        assert self._region is not None
        starts = self._region.address + index.ravel() * self.column.row_bytes
        return np.stack([starts, starts + self.column.row_bytes])

    def expire(self) -> None:
        """Unmap the chunks that are no longer live, so that their space can be freed."""
        try:
            for slot in np.flatnonzero((self._held >= 0) & (self._held < self.ring.live.start)).tolist():
                assert self._region is not None
                self._held[slot] = -1
                self._region.vacate(slot * self._slot_bytes, self._slot_bytes)
        except OSError:
            self._stop_mapping()

    def _map(self, ids: Array) -> bool:
        """Map the chunks of `ids`. False from the moment that maps or address space run out."""
        if not self._mapped:
            return False
        column, ring = self.column, self.ring
        chunks = ids // ring.split
        absent = chunks[self._held.take(chunks % ring.slots) != chunks]
        try:
            if self._region is None:
                region = Region(ring.slots * self._slot_bytes, writable=self._writable)
                self._array = np.asarray(region).view(column.dtype).reshape(-1, *column.shape)
                self._region = region
            for chunk in set(absent.tolist()):
                with open_chunk(column, chunk, self._flags) as file:
                    if self._writable:
                        if not filesystem_of(file.fd).takes_mapped_writes:
                            raise OSError(errno.ENODEV, "writes through a map are not safe here")
                        file.allocate(0, ring.split * column.row_bytes)
                    self._region.place(chunk % ring.slots * self._slot_bytes, self._slot_bytes, file.fd)
                self._held[chunk % ring.slots] = chunk
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENODEV):
                raise
            self._stop_mapping()
            return False
        if np.count_nonzero(self._held >= ring.live.start) == len(ring.live):
            self._complete = ring.live
        return True

    def _stop_mapping(self) -> None:
        self._mapped, self._complete = False, None
        self._region, self._array = None, np.empty(0)
        self._held[:] = -1

    def _visit(self, ids: Array) -> Iterator[tuple[File, int, int]]:
        """Without maps: each id's open chunk, its place in `ids`, and its offset in the file."""
        order = np.argsort(ids, kind="stable")
        chunks, rows = np.divmod(ids[order], self.column.split)
        file, opened = None, -1
        for at, chunk, row in zip(order.tolist(), chunks.tolist(), rows.tolist(), strict=True):
            if file is None or chunk != opened:
                file, opened = open_chunk(self.column, chunk, self._flags), chunk
            yield file, at, row * self.column.row_bytes


class Sink:
    """A chunk that is being filled. It stays open only while this process has descriptors to spare."""

    _open_files: ClassVar["weakref.WeakSet[File]"] = weakref.WeakSet()

    def __init__(self, column: Column, chunk: int) -> None:
        self.column, self.chunk = column, chunk
        self._file: File | None = None
        self._status: os.stat_result | None = None

    def was_replaced(self) -> bool:
        """Whether the file that this writes to, by a map or a descriptor, is no longer the one of that name."""
        if self._status is None:
            return False
        now = self.column.root.stat(self.column.file(self.chunk))
        return now is None or not os.path.samestat(now, self._status)

    def _keep_open(self, file: File) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY or len(self._open_files) < limit // 4:
            self._open_files.add(file)
            self._file = file

    def _open(self) -> File:
        if self._file:
            return self._file
        file = open_chunk(self.column, self.chunk, os.O_RDWR)
        self._status = self._status or os.fstat(file.fd)
        return file

    @classmethod
    def close_all(cls) -> None:
        """For a forked child, which would otherwise keep these chunks on the disk after they have expired."""
        for file in list(cls._open_files):
            file.close()
        cls._open_files.clear()


class RawSink(Sink):
    """Rows that have been reserved may be written through `view`, if there is one.

    Disk space is reserved a `FOLIO` at a time, because a write fault needs room for its whole folio, and the kernel
    may have made one as large as a huge page. With a smaller `first_reserve`, the reserves double from that size, and
    each is faulted in at once, so that the folios that it does have get their room.
    """

    def __init__(self, column: Column, chunk: int, *, mapped: bool, first_reserve: int = FOLIO) -> None:
        super().__init__(column, chunk)
        self.unit, self._size = column.row_bytes, column.least_size
        self._reserved, self._first_reserve = 0, first_reserve
        self.view: memoryview | None = None
        file = self._open()
        if mapped and self.unit < _SMALL_ROW and filesystem_of(file.fd).takes_mapped_writes:
            try:
                self.view = map_file(file.fd, self._size, writable=True, random=first_reserve < FOLIO)
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
        if self.view is None:
            self._keep_open(file)

    def reserve(self, lo: int, hi: int) -> int:
        """Make sure that a write to the rows `[lo, hi)` is an error at worst. Returns the row where that ends."""
        if self.view is None:
            return self.column.split
        if hi * self.unit > self._reserved:
            step = min(FOLIO, max(self._first_reserve, 1 << (hi * self.unit).bit_length()))
            start = max(self._reserved, lo * self.unit // step * step)
            stop = min(self._size, -(-hi * self.unit // step) * step)
            with open_chunk(self.column, self.chunk, os.O_RDWR) as file:
                file.allocate(start, stop - start)
                if step < FOLIO:
                    prefault(address_of(self.view) + start, stop - start, file.path)
            self._reserved = stop
        return self._reserved // self.unit

    def __setitem__(self, row: int, data: bytes | memoryview) -> None:
        file = self._file or self._open()
        file.write(data, row * self.unit)

    def write(self, row: int, data: bytes | memoryview) -> None:
        """Any number of whole rows. Many bytes go faster through `pwrite` than through page faults."""
        self.reserve(row, row + len(data) // self.unit)
        if self.view is None or len(data) >= _BIG_WRITE:
            self[row] = data
        else:
            self.view[row * self.unit : row * self.unit + len(data)] = data


def first_reserve(columns: list[Column]) -> int:
    """How much disk space each column of a store's first chunk starts with. Hundreds cannot have a folio each."""
    sizes = [
        min(FOLIO, column.least_size) for column in columns if not column.sharded and column.row_bytes < _SMALL_ROW
    ]
    return FOLIO if sum(sizes) <= 48 << 20 else max(PAGE, 1 << ((16 << 20) // len(sizes)).bit_length() - 1)
