"""Two encodings that the package does not have, written as a contributor would write them."""

import functools
import os
import struct
import zlib

import numcodecs
import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.store.encodings.column import ChunkWriter, Column, RowReader, runs
from mmreplay.store.encodings.compressed import Compressed


class Gzip(Compressed):
    """One more compressor."""

    zarr_compressor = {"name": "gzip", "configuration": {"level": 1}}  # noqa: RUF012
    best_ratio = 1032
    decode_errors = (OSError, EOFError, zlib.error)

    @staticmethod
    @functools.cache
    def compressor():
        return numcodecs.GZip(level=1)

    @staticmethod
    def claimed_size(data):
        return struct.unpack("<I", data[-4:])[0]


class BigEndian(Column):
    """The whole protocol, with no help from the other encodings: numbers with their bytes in the opposite order."""

    @classmethod
    def require_storable(cls, name, dtype, shape):
        if dtype.itemsize < 2:
            raise SchemaError(f"field {name!r} is {dtype}, expected numbers of two bytes or more")

    @property
    def empty_size(self):
        return self.split * self.row_bytes

    def initialize(self, file):
        file.resize(self.empty_size)

    def row_encoder(self):
        return lambda plain: np.frombuffer(plain, self.dtype).byteswap().tobytes()

    def writer(self, chunk, **_):
        return Writer(self, chunk)

    def _stored(self, lo, hi):
        parts = []
        for chunk, first, stop in runs(lo, hi, self.split):
            with self.open(chunk) as file:
                parts.append(os.pread(file.fd, (stop - first) * self.row_bytes, first % self.split * self.row_bytes))
        return b"".join(parts)

    def read_range(self, lo, hi, out=None):
        return np.frombuffer(self._stored(lo, hi), self.dtype).byteswap().reshape(hi - lo, *self.shape)

    def reader(self, ring, **_):
        return Reader(self, ring)

    def stored_bytes(self, bounds):
        return self._stored(int(bounds[0]), int(bounds[-1])), (bounds - bounds[0]) * self.row_bytes

    def is_blank(self, chunk, row):
        return not any(self._stored(chunk * self.split + row, chunk * self.split + row + 1))

    def used_size(self, chunk, file, count):
        return count * self.row_bytes

    def trim(self, chunk, file, count):
        file.resize(self.empty_size)

    def zarr_codecs(self):
        return [{"name": "bytes", "configuration": {"endian": "big"}}]


class Writer(ChunkWriter):
    def write(self, row, rows):
        file = self.open()
        file.write(b"".join(rows), row * self.column.row_bytes)


class Reader(RowReader):
    def take(self, rows, index, out=None):
        out = np.empty(rows.shape + self.column.shape, self.column.dtype) if out is None else out
        for at, row in np.ndenumerate(rows):
            out[at] = self.column.read_range(int(row), int(row) + 1)[0]
        return out
