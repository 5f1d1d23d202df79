"""The default encoding of text, bytes and ragged rows: each row as `schema/text.py` lays it out, behind an index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import kernel
from ..._util.arrays import Array, distinct
from ...schema import kinds
from ...schema.ragged import Padded, decode_padded
from .column import Bytes, RowReader
from .indexed import Indexed, IndexedReader
from .ring import Ring


class Varying(Indexed):
    kind: kinds.Varying

    def decode_rows(self, stored: Sequence[Bytes]) -> Array:
        return self.kind.decode(stored)

    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        return [zarr_varying(self.dtype)]

    def reader(self, ring: Ring, *, writable: bool, mapped: bool) -> RowReader:
        return _Reader(self, ring, mapped=mapped)


class _Reader(IndexedReader):
    def take_padded(self, rows: Array) -> Padded | None:
        column = self.column
        if None not in column.shape or not rows.size:
            return None
        item_shape = column.shape[1:]
        item_size = math.prod(item_shape) * column.dtype.itemsize
        found = self._by_kernel(rows.ravel(), item_size) if kernel.native else None
        if found is None:
            wanted: list[int] = rows.ravel().tolist()
            found = column.naming_damage(lambda some: decode_padded(some, item_size), wanted, self.stored(wanted))
        data, lengths = found
        padded = np.frombuffer(data, column.dtype).reshape(*rows.shape, lengths.max(), *item_shape)
        return padded, lengths.reshape(rows.shape)

    def _by_kernel(self, rows: Array, item_size: int) -> tuple[bytearray, Array] | None:
        """`decode_padded`, straight from the maps. It is None if a file is not mapped, has grown or is damaged."""
        split, lengths = self.column.split, np.empty(len(rows), np.int64)
        chunks, places = np.divmod(rows, split)
        needed = distinct(chunks)
        files = self.mapped(needed.tolist())
        if files is None:
            return None
        data = kernel.native.gather_ragged(files, needed.searchsorted(chunks), places, split, item_size, lengths)
        return None if data is None else (data, lengths)


def zarr_varying(dtype: np.dtype[Any]) -> dict[str, Any]:
    """zarr's codec for values of any length."""
    return {"name": "vlen-utf8" if dtype.kind == "U" else "vlen-bytes", "configuration": {}}
