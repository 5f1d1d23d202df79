"""Files for rows that vary in size: an index of (offset, length) for each row, and then the rows in order.

That is what zarr's sharding codec writes, when each inner chunk is one row and the index comes first.
"""

import errno
import os
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from ..._util.arrays import Array
from ...schema.field import Field
from ...schema.kinds import Kind, kind_of
from ..system.files import File
from ..system.maps import Region, prefetch_pages
from .column import NO_SPANS, ZARR_BYTES, Bytes, ChunkWriter, Column, RowReader, StoredRows, runs
from .ring import Ring

T = TypeVar("T")

_ENTRY = struct.Struct("<QQ")
_ENTRY_BYTES = _ENTRY.size
_ABSENT = b"\xff" * _ENTRY_BYTES  # zarr's entry for a row that has not been written
_BAD_INDEX = "is short, or its index is wrong"


class Indexed(Column):
    """A subclass says what the bytes of one row are, with `row_encoder`, `decode_rows` and `zarr_row_codecs`."""

    index_bytes = _ENTRY_BYTES
    needs_trim = True

    @abstractmethod
    def decode_rows(self, stored: Sequence[Bytes]) -> Array:
        """Decode one or more rows, and raise `ValueError` if any is garbled.

        A damaged schema may claim any shape, so check the stored sizes against `shape` before allocating the result.
        """

    @abstractmethod
    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        """The codecs with which zarr decodes one row."""

    @cached_property
    def kind(self) -> Kind:
        """What the decoded rows look like."""
        return kind_of(Field(self.shape, self.dtype))

    @cached_property
    def empty_size(self) -> int:
        return self.split * _ENTRY_BYTES

    def initialize(self, file: File) -> None:
        file.write(_ABSENT * self.split, 0)

    def writer(self, chunk: int, *, mapped: bool, first_reserve: int) -> ChunkWriter:
        return _Writer(self, chunk)

    def read_range(self, lo: int, hi: int, out: Array | None = None) -> Array:
        stored: list[Bytes] = []
        for run in runs(lo, hi, self.split):
            data, offsets = self.read_stored(*run)
            stored += [data[start:stop] for start, stop in pairwise(offsets.tolist())]
        return self.decode(range(lo, hi), stored)

    def reader(self, ring: Ring, *, writable: bool, mapped: bool) -> RowReader:
        return IndexedReader(self, ring, mapped=mapped)

    def stored_bytes(self, bounds: Array) -> tuple[Bytes, Array]:
        lo, hi = int(bounds[0]), int(bounds[-1])
        stored = [self.read_stored(*run) for run in runs(lo, hi, self.split)]
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(offsets) for _, offsets in stored)]))
        return b"".join(data for data, _ in stored), offsets[bounds - lo]

    def stored_size(self, lo: int, hi: int) -> int:
        size = 0
        for chunk, first, stop in runs(lo, hi, self.split):
            with self.open(chunk) as file:
                start, end = (self.used_size(chunk, file, row - chunk * self.split) for row in (first, stop))
            size += end - start
        return size

    def plain_sizes(self, rows: Array) -> Array:
        return np.concatenate([np.empty(0, np.int64), *(entries[:, 1] for _, entries in self._entries(rows))])

    def each_stored(self, rows: Array) -> Iterator[bytes]:
        """The stored bytes of each of the sorted `rows`. It reads them, so that nothing stays mapped."""
        for file, entries in self._entries(rows):
            for offset, length in entries.tolist():
                yield os.pread(file.fd, length, offset)

    def _entries(self, rows: Array) -> Iterator[tuple[File, Array]]:
        """For each file that has some of the sorted `rows`: that file, and the offset and length of each of those."""
        for some in np.split(rows, np.flatnonzero(np.diff(rows // self.split)) + 1) if rows.size else ():
            chunk, first = divmod(int(some[0]), self.split)
            index = np.empty((some[-1] - some[0] + 1, 2), np.int64)
            with self.open(chunk) as file:
                file.read_into(index, first * _ENTRY_BYTES)
                entries = index[some - some[0]]
                offsets, lengths = entries.T
                wrong = some[(offsets < self.empty_size) | (lengths < 0) | (lengths > file.size() - offsets)]
                if wrong.size:
                    raise self.damaged(chunk, _BAD_INDEX, range(wrong[0], wrong[0] + 1))
                yield file, entries

    def is_blank(self, chunk: int, row: int) -> bool:
        with self.open(chunk) as file:
            return os.pread(file.fd, _ENTRY_BYTES, row * _ENTRY_BYTES) == _ABSENT

    def used_size(self, chunk: int, file: File, count: int) -> int:
        """It goes by the index, because a writer that died may have left the file longer."""
        if not count:
            return self.empty_size
        offset, length = _ENTRY.unpack(os.pread(file.fd, _ENTRY_BYTES, (count - 1) * _ENTRY_BYTES))
        if offset < self.empty_size or offset + length > os.lseek(file.fd, 0, os.SEEK_END):
            raise self.damaged(chunk, _BAD_INDEX)
        return int(offset + length)

    def trim(self, chunk: int, file: File, count: int) -> None:
        file.resize(self.used_size(chunk, file, count))
        absent = _ABSENT * (self.split - count)
        if os.pread(file.fd, len(absent), count * _ENTRY_BYTES) != absent:
            file.write(absent, count * _ENTRY_BYTES)

    def zarr_codecs(self) -> list[dict[str, Any]]:
        configuration = {
            "chunk_shape": [1, *self.zarr_shape],
            "codecs": self.zarr_row_codecs(),
            "index_codecs": [ZARR_BYTES],
            "index_location": "start",
        }
        return [{"name": "sharding_indexed", "configuration": configuration}]

    def read_stored(self, chunk: int, lo: int, hi: int) -> tuple[memoryview, Array]:
        """The stored bytes of the rows `[lo, hi)` of one file, and the offsets at which the rows start and end."""
        entries = np.empty((hi - lo, 2), np.int64)
        with self.open(chunk) as file:
            file.read_into(entries, lo % self.split * _ENTRY_BYTES)
            offsets, size = np.append(entries[:, 0], entries[-1:].sum()), file.size()
            has_no_gaps = entries.min() > 0 and entries.max() <= size and (np.diff(offsets) == entries[:, 1]).all()
            if not (has_no_gaps and self.empty_size <= offsets[0] and offsets[-1] <= size):
                raise self.damaged(chunk, _BAD_INDEX, range(lo, hi))
            data = np.empty(offsets[-1] - offsets[0], np.uint8)
            file.read_into(data, int(offsets[0]))
        return data.data, offsets - offsets[0]

    def decode(self, rows: Sequence[int], stored: Sequence[Bytes]) -> Array:
        """`decode_rows`, with an error that names the first of `rows` that is garbled."""
        return self.naming_damage(self.decode_rows, rows, stored) if rows else self.kind.empty(0)

    def naming_damage(self, work: Callable[[Sequence[Bytes]], T], rows: Sequence[int], stored: Sequence[Bytes]) -> T:
        """`work(stored)`. If that raises `ValueError`, raise a `DamageError` for the first row at which it does so."""
        try:
            return work(stored)
        except ValueError as error:
            reason = f"has a row that does not decode: {error}"
        if len(rows) > 1:
            for at in range(len(rows)):
                self.naming_damage(work, rows[at : at + 1], stored[at : at + 1])
        raise self.damaged(rows[0] // self.split, reason, range(rows[0], rows[0] + 1))


class _Writer(ChunkWriter):
    def __init__(self, column: Column, chunk: int) -> None:
        super().__init__(column, chunk)
        self.keep_open(self.open())

    def write(self, row: int, rows: StoredRows) -> None:
        assert isinstance(rows, list)
        file = self._file or self.open()
        start = offset = self.column.used_size(self.chunk, file, row)
        entries = []
        for data in rows:
            entries.append(_ENTRY.pack(offset, len(data)))
            offset += len(data)
        file.write(b"".join(rows), start)
        file.write(b"".join(entries), row * _ENTRY_BYTES)


class _MappedFile:
    """The map reaches past the end of the file, so that the file can grow into it."""

    def __init__(self, file: File) -> None:
        self.size = file.size()
        self.region = Region(2 * self.size)
        self.region.place(0, self.region.size, file.fd)
        self.data = np.asarray(self.region).data


class IndexedReader(RowReader):
    """Maps each file when it is first needed. If maps run out, it goes on with system calls for each row."""

    column: Indexed

    def __init__(self, column: Indexed, ring: Ring, *, mapped: bool) -> None:
        super().__init__(column, ring)
        self._files: dict[int, _MappedFile] = {}
        self._mapped = mapped

    def take(self, rows: Array, index: Array, out: Array | None = None) -> Array:
        column = self.column
        wanted: list[int] = rows.ravel().tolist()
        found = column.decode(wanted, self.stored(wanted)).reshape(rows.shape + column.kind.shape)
        if out is None:
            return found
        out[...] = found
        return out

    def stored(self, rows: list[int]) -> list[memoryview]:
        """The stored bytes of each row. They are valid only during the current read."""
        stored = self._from_maps(rows)
        if stored is None:
            return [self.column.read_stored(row // self.column.split, row, row + 1)[0] for row in rows]
        return stored

    def mapped(self, chunks: list[int]) -> tuple[memoryview, ...] | None:
        """The memory of these files, as far as they were last seen to reach. None unless all are mapped."""
        files = self._files
        if not files.keys() >= set(chunks):
            return None
        return tuple(files[chunk].data[: files[chunk].size] for chunk in chunks)

    def spans(self, rows: Array, index: Array) -> Array:
        """The index says where the rows are, so this prefetches its entries first."""
        places = [divmod(row, self.column.split) for row in np.unique(rows).tolist()]
        if not places or not self._map({chunk for chunk, _ in places} - self._files.keys()):
            return NO_SPANS
        entries = [(self._files[chunk], place * _ENTRY_BYTES) for chunk, place in places]
        starts = np.array([file.region.address + at for file, at in entries])
        prefetch_pages(starts, starts + _ENTRY_BYTES)
        spans = []
        for file, at in entries:
            offset, length = _ENTRY.unpack_from(file.data, at)
            if offset + length <= file.region.size:  # if not, `take` maps the file again or reports the damage
                spans.append((file.region.address + offset, file.region.address + offset + length))
        return np.array(spans, np.int64).reshape(-1, 2).T

    def expire(self) -> None:
        self._files = {chunk: file for chunk, file in self._files.items() if chunk >= self.ring.chunks.start}

    def _map(self, chunks: set[int]) -> bool:
        """Map these files. Returns False from the moment that maps or address space have run out."""
        try:
            for chunk in chunks if self._mapped else ():
                with self.column.open(chunk) as file:
                    self._files[chunk] = _MappedFile(file)
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENODEV):
                raise
            self._mapped, self._files = False, {}
        return self._mapped

    def _from_maps(self, rows: list[int]) -> list[memoryview] | None:
        """The stored bytes of each row, or None if the files cannot be mapped."""
        split, files, index_size = self.column.split, self._files, self.column.empty_size
        if not self._mapped:
            return None
        stored, unpack, first, stop = [], _ENTRY.unpack_from, 0, 0
        for row in rows:
            if not first <= row < stop:  # the frames of a pool come sorted, so this is seldom true for them
                chunk = row // split
                if chunk not in files and not self._map({chunk}):
                    return None
                first, stop, data, size = chunk * split, (chunk + 1) * split, files[chunk].data, files[chunk].size
            offset, length = unpack(data, (row - first) * _ENTRY_BYTES)
            if offset + length > size or offset < index_size:
                if not self._follow_growth(row, offset, length):
                    return None
                data, size = files[chunk].data, files[chunk].size
            stored.append(data[offset : offset + length])
        return stored

    def _follow_growth(self, row: int, offset: int, length: int) -> bool:
        """An entry points outside its file as that was last seen. Either the file has grown, or it is damaged."""
        chunk = row // self.column.split
        with self.column.open(chunk) as file:
            size = file.size()
        if size <= self._files[chunk].region.size:
            self._files[chunk].size = size
        elif not self._map({chunk}):
            return False
        if offset + length > self._files[chunk].size or offset < self.column.empty_size:
            raise self.column.damaged(chunk, _BAD_INDEX, range(row, row + 1))
        return True
