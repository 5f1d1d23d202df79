"""Compressed and text chunks: a zarr shard, with an index of (offset, length) first and then the rows in order."""

import errno
import functools
import math
import multiprocessing
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...schema.field import Array
from ..layout import Column, runs
from ..system.files import File
from ..system.maps import Region, announce
from .raw import Ring, Sink, as_bytes, open_chunk

_ENTRY = struct.Struct("<QQ")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BEST_RATIO = {"zstd": 1 << 15, "lz4": 1 << 8}  # what the formats allow: 128 KiB from 4 bytes, and 255 bytes from 1


@functools.cache
def codec(name: str) -> Any:
    import numcodecs  # slow to import, and raw stores never need it

    if name == "zstd":
        return numcodecs.Zstd(level=3, checksum=True)
    # Blosc makes a `multiprocessing.Lock` when first used, which would fix the start method for the whole program.
    unset = multiprocessing.get_start_method(allow_none=True) is None
    numcodecs.blosc.get_mutex()
    if unset:
        multiprocessing.set_start_method(None, force=True)
    return numcodecs.Blosc("lz4", clevel=5, shuffle=numcodecs.Blosc.NOSHUFFLE)


def _claimed_size(name: str, data: bytes | memoryview) -> int:
    """What the header says that `data` decodes to. The decoders trust it, and do not say if they fell short."""
    if name == "lz4":
        size, _, stored = struct.unpack_from("<III", data, 4)
        if stored != len(data):
            raise ValueError("its header gives another length")
        return int(size)
    if data[:4] != _ZSTD_MAGIC:
        raise ValueError("it is no zstd frame")
    flags = data[4]
    at, length = 5 if flags & 0x20 else 6, 1 << (flags >> 6)
    return int.from_bytes(data[at : at + length], "little") + (256 if length == 2 else 0)


def _decode_text(column: Column, data: bytes | memoryview) -> list[str]:
    if column.codec:
        if _claimed_size(column.codec, data) > min(1 << 31, len(data) * _BEST_RATIO[column.codec]):
            raise ValueError("its header claims too much")
        data = codec(column.codec).decode(data)
    items, at = [], 4
    for _ in range(math.prod(column.shape)):
        (length,) = struct.unpack_from("<I", data, at)
        at += 4 + length
        items.append(str(data[at - length : at], "utf-8"))
    if at != len(data):
        raise ValueError("its strings do not fill it")
    return items


def decode(column: Column, ids: Sequence[int], stored: Sequence[bytes | memoryview]) -> Array:
    """It takes memory for the rows only once the stored bytes bear out the column's shape."""
    shape = (len(ids), *column.shape)
    if not ids:
        return np.empty(shape, object if column.text else column.dtype)
    try:
        if column.text:
            return np.array([item for data in stored for item in _decode_text(column, data)], object).reshape(shape)
        assert column.codec is not None
        if any(_claimed_size(column.codec, data) != column.row_bytes for data in stored):
            raise ValueError("its header gives another size")
        rows = np.empty(shape, column.dtype)
        if column.codec == "zstd":  # in one call: each gives up the GIL, and may wait 5 ms to get it back
            codec("zstd").decode(b"".join(stored), as_bytes(rows))
        else:
            for at, data in enumerate(stored):
                codec("lz4").decode(data, as_bytes(rows[at : at + 1]))
        return rows
    except (ValueError, RuntimeError, IndexError, struct.error) as error:
        if len(ids) > 1:
            for at in range(len(ids)):
                decode(column, ids[at : at + 1], stored[at : at + 1])
        rows_named = range(ids[0], ids[0] + 1)
        raise column.damaged(ids[0] // column.split, f"has a row that does not decode: {error}", rows_named) from None


def read_stored(column: Column, chunk: int, lo: int, hi: int) -> tuple[memoryview, Array]:
    """The bytes of the rows with the ids `[lo, hi)`, all in one chunk, and the offsets that part them."""
    index = np.empty((hi - lo, 2), np.int64)
    with open_chunk(column, chunk) as file:
        file.read_into(index, lo % column.split * 16)
        offsets = np.append(index[:, 0], index[-1:].sum())
        sound = index.min() > 0 and index.max() <= file.size() and (np.diff(offsets) == index[:, 1]).all()
        if not (sound and column.split * 16 <= offsets[0] and offsets[-1] <= file.size()):
            raise column.damaged(chunk, "is short, or its index is wrong", range(lo, hi))
        data = np.empty(offsets[-1] - offsets[0], np.uint8)
        file.read_into(data, int(offsets[0]))
    return data.data, offsets - offsets[0]


def read_range(column: Column, lo: int, hi: int) -> Array:
    stored: list[memoryview] = []
    for chunk, first, stop in runs(lo, hi, column.split):
        data, offsets = read_stored(column, chunk, first, stop)
        stored += [data[a:b] for a, b in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)]
    return decode(column, range(lo, hi), stored)


class _Shard:
    """One mapped shard. The map runs past the file's end, so that the file can grow into it."""

    def __init__(self, file: File) -> None:
        self.size = file.size()
        self.region = Region(2 * self.size)
        self.region.place(0, self.region.size, file.fd)
        self.data = np.asarray(self.region).data


class ShardRows:
    """Decoded rows at any live ids."""

    def __init__(self, column: Column, ring: Ring, *, mapped: bool) -> None:
        self.column, self.ring = column, ring
        self._shards: dict[int, _Shard] = {}
        self._mapped = mapped

    def take(self, ids: Array, *, cold: bool = False) -> Array:
        wanted: list[int] = ids.ravel().tolist()
        stored = None
        if self._mapped:
            try:
                stored = self._through_maps(wanted, cold)
            except OSError as error:
                if error.errno not in (errno.ENOMEM, errno.ENODEV):
                    raise
                self._mapped, self._shards = False, {}
        if stored is None:
            stored = [read_stored(self.column, i // self.column.split, i, i + 1)[0] for i in wanted]
        return decode(self.column, wanted, stored).reshape(ids.shape + self.column.shape)

    def expire(self) -> None:
        self._shards = {chunk: shard for chunk, shard in self._shards.items() if chunk >= self.ring.live.start}

    def _through_maps(self, ids: list[int], cold: bool) -> list[memoryview]:
        split, shards = self.column.split, self._shards
        places = [divmod(i, split) for i in ids]
        for chunk in {chunk for chunk, _ in places} - shards.keys():
            with open_chunk(self.column, chunk) as file:
                shards[chunk] = _Shard(file)
        if cold:
            entries = np.array([shards[chunk].region.address + row * 16 for chunk, row in places], np.int64)
            announce(entries, entries + 16)
        stored, starts = [], []
        for chunk, row in places:
            shard = shards[chunk]
            offset, length = _ENTRY.unpack_from(shard.data, row * 16)
            if offset + length > shard.size or offset < split * 16:
                shard = self._grown(chunk, row, offset, length)
            stored.append(shard.data[offset : offset + length])
            starts.append(shard.region.address + offset)
        if cold:
            announce(np.array(starts, np.int64), np.array([len(data) for data in stored], np.int64) + starts)
        return stored

    def _grown(self, chunk: int, row: int, offset: int, length: int) -> _Shard:
        shard, split = self._shards[chunk], self.column.split
        with open_chunk(self.column, chunk) as file:
            if offset + length > (size := file.size()) or offset < split * 16:
                i = chunk * split + row
                raise self.column.damaged(chunk, "is short, or its index is wrong", range(i, i + 1))
            if size > shard.region.size:
                shard = self._shards[chunk] = _Shard(file)
        shard.size = size
        return shard


class ShardSink(Sink):
    """The shard that is being filled. `sink[row] = data` appends one encoded row."""

    view = None

    def __init__(self, column: Column, chunk: int) -> None:
        super().__init__(column, chunk)
        self._keep_open(self._open())

    def reserve(self, lo: int, hi: int) -> int:
        return self.column.split

    def __setitem__(self, row: int, data: bytes) -> None:
        self.write(row, [data])

    def write(self, row: int, rows: Sequence[bytes]) -> None:
        file = self._file or self._open()
        start = offset = end_of_rows(self.column, self.chunk, file, row)
        index = []
        for data in rows:
            index.append(_ENTRY.pack(offset, len(data)))
            offset += len(data)
        file.write(b"".join(rows), start)
        file.write(b"".join(index), row * 16)


def end_of_rows(column: Column, chunk: int, file: File, rows: int) -> int:
    """Where the first `rows` end: from the index, and not the file's size, which a dead writer may have left larger."""
    if not rows:
        return column.least_size
    offset, length = _ENTRY.unpack(os.pread(file.fd, 16, (rows - 1) * 16))
    if offset < column.least_size or offset + length > os.lseek(file.fd, 0, os.SEEK_END):
        raise column.damaged(chunk, "is short, or its index is wrong")
    return int(offset + length)


def trim_shard(column: Column, chunk: int, file: File, rows: int) -> None:
    """Drop all but the first `rows`."""
    file.resize(end_of_rows(column, chunk, file, rows))
    absent = b"\xff" * ((column.split - rows) * 16)
    if os.pread(file.fd, len(absent), rows * 16) != absent:
        file.write(absent, rows * 16)
