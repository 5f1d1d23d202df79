"""`Field(codec="jpeg")`: each row is a JPEG file. zarr has no such codec, so it sees one value of bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...schema import jpeg
from ...schema.ragged import as_objects
from ...schema.text import encode_bytes, only_values
from .column import Bytes, RowReader
from .indexed import Indexed, IndexedReader
from .ring import Ring
from .varying import zarr_varying


class Jpeg(Indexed):
    varies = True
    zarr_shape = ()

    def zarr_type(self) -> tuple[str, dict[str, Any]]:
        return "bytes", {"codec": jpeg.JPEG, "dtype": self.dtype.name, "shape": self.shape}

    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        return [zarr_varying(self.dtype)]

    def row_encoder(self) -> Callable[[Any], bytes]:
        shape, quality = self.shape, self.quality
        assert quality is not None
        return lambda row: encode_bytes([row if type(row) is jpeg.JpegBytes else jpeg.encode(row, shape, quality)])

    def decode_rows(self, stored: Sequence[Bytes]) -> Array:
        return jpeg.decode(only_values(stored), self.shape)

    def require_shape(self, stored: Sequence[Bytes]) -> None:
        """A damaged schema may claim any shape, so a file must confirm it before much memory is taken."""
        jpeg.require_shape(only_values(stored)[0], self.shape)

    def read_files(self, rows: Array) -> Array:
        def files(stored: Sequence[Bytes]) -> Array:
            return as_objects([jpeg.checked(data, self.shape) for data in only_values(stored)])

        return self.naming_damage(files, rows.tolist(), list(self.each_stored(rows)))

    def reader(self, ring: Ring, *, writable: bool, mapped: bool) -> RowReader:
        return _Reader(self, ring, mapped=mapped)


class _Reader(IndexedReader):
    """Decoding takes far longer than copying, so a row that is asked for twice, as padding is, is decoded once."""

    column: Jpeg

    def take(self, rows: Array, index: Array, out: Array | None = None) -> Array:
        column = self.column
        wanted: list[int] = rows.ravel().tolist()
        places = {row: at for at, row in enumerate(wanted)}  # where each row is decoded to
        if not places:
            return super().take(rows, index, out)
        stored = self.stored(list(places))
        column.naming_damage(column.require_shape, wanted[:1], stored[:1])
        is_direct = out is not None and out.flags.c_contiguous
        found = out if out is not None and is_direct else np.empty(rows.shape + column.shape, np.uint8)
        frames = found.reshape(-1, *column.shape)
        targets = [frames[at] for at in places.values()]
        column.naming_damage(lambda some: jpeg.decode_into(targets, only_values(some)), list(places), stored)
        for at, row in enumerate(wanted):
            if at != places[row]:
                frames[at] = frames[places[row]]
        if out is None or is_direct:
            return found
        out[...] = found
        return out
