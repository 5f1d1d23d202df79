"""Rows of any kind, each compressed on its own by one of numcodecs' compressors."""

import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, as_bytes
from ...schema.kinds import Varying
from .column import ZARR_BYTES, Bytes
from .indexed import Indexed
from .varying import zarr_varying

_MAX_VARYING_BYTES = 1 << 31


class Compressed(Indexed):
    """The compressors trust the size that a row's header claims, and do not say if they fell short of it.

    So that size is checked first: a garbled one could take all memory, or leave part of a row uninitialized. For a
    format that does not record the size, subclass `Indexed` instead, and limit the output while decompressing.
    """

    zarr_compressor: ClassVar[dict[str, Any]]
    """The compressor as zarr.json describes it."""
    best_ratio: ClassVar[int]
    """The most plain bytes that one stored byte can stand for."""
    decode_errors: ClassVar[tuple[type[Exception], ...]] = (RuntimeError,)
    """What the compressor raises for garbled bytes."""

    @staticmethod
    @abstractmethod
    def compressor() -> Any:
        """The codec from numcodecs. Import that package in here: it loads slowly, and raw stores do not need it."""

    @staticmethod
    @abstractmethod
    def claimed_size(data: Bytes) -> int:
        """The plain size of a row, according to its header. Raises `ValueError` if the header is garbled."""

    def claimed_sizes(self, stored: Sequence[Bytes]) -> set[int]:
        return set(map(self.claimed_size, stored))

    def decompress_into(self, rows: Array, stored: Sequence[Bytes]) -> None:
        decode = self.compressor().decode
        for at, data in enumerate(stored):
            decode(data, as_bytes(rows[at : at + 1]))

    def row_encoder(self) -> Callable[[Any], bytes]:
        encode: Callable[[Any], bytes] = self.compressor().encode
        return encode

    def decode_rows(self, stored: Sequence[Bytes]) -> Array:
        garbled: tuple[type[Exception], ...] = (IndexError, struct.error, *self.decode_errors)
        try:
            if isinstance(self.kind, Varying):
                return self.kind.decode([self._decompress_varying(data) for data in stored])
            if self.claimed_sizes(stored) != {self.row_bytes}:
                raise ValueError("its header gives the wrong size")
            rows = np.empty((len(stored), *self.shape), self.dtype)
            self.decompress_into(rows, stored)
            return rows
        except garbled as error:
            raise ValueError(error) from None

    def plain_sizes(self, rows: Array) -> Array:
        def size(stored: Sequence[Bytes]) -> int:
            return self._possible_size(stored[0])

        pairs = zip(rows.tolist(), self.each_stored(rows), strict=True)
        return np.array([self.naming_damage(size, [row], [data]) for row, data in pairs], np.int64)

    def _possible_size(self, data: Bytes) -> int:
        try:
            size = self.claimed_size(data)
        except (IndexError, struct.error):
            raise ValueError("its header is cut short") from None
        if size > min(_MAX_VARYING_BYTES, len(data) * self.best_ratio):
            raise ValueError("its header claims an impossible size")
        return size

    def _decompress_varying(self, data: Bytes) -> bytes:
        self._possible_size(data)
        plain: bytes = self.compressor().decode(data)
        return plain

    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        return [zarr_varying(self.dtype) if self.varies else ZARR_BYTES, self.zarr_compressor]
