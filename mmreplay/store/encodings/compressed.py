"""Rows of numbers or of text, each compressed on its own by one of numcodecs' compressors."""

import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ...schema.field import Array
from ...schema.text import decode_text
from .column import ZARR_BYTES, Bytes, as_bytes
from .indexed import Indexed
from .text import ZARR_TEXT

_MAX_TEXT_BYTES = 1 << 31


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
            if self.is_text:
                return decode_text([self._decompress_text(data) for data in stored], self.shape)
            if self.claimed_sizes(stored) != {self.row_bytes}:
                raise ValueError("its header gives the wrong size")
            rows = np.empty((len(stored), *self.shape), self.dtype)
            self.decompress_into(rows, stored)
            return rows
        except garbled as error:
            raise ValueError(error) from None

    def _decompress_text(self, data: Bytes) -> bytes:
        if self.claimed_size(data) > min(_MAX_TEXT_BYTES, len(data) * self.best_ratio):
            raise ValueError("its header claims an impossible size")
        plain: bytes = self.compressor().decode(data)
        return plain

    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        return [ZARR_TEXT if self.is_text else ZARR_BYTES, self.zarr_compressor]
