"""`Field(codec="zstd")`: each row is a Zstandard frame, with its size and a checksum."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from ..._util.arrays import Array, as_bytes
from .column import Bytes
from .compressed import Compressed

_MAGIC = b"\x28\xb5\x2f\xfd"
_SINGLE_SEGMENT = 0x20  # the flag of a frame that has no window descriptor before its size


class Zstd(Compressed):
    zarr_compressor: ClassVar = {"name": "zstd", "configuration": {"level": 3, "checksum": True}}
    best_ratio = 1 << 15  # a block of 128 KiB can be stored in 4 bytes

    @staticmethod
    @functools.cache
    def compressor() -> Any:
        import numcodecs

        return numcodecs.Zstd(**Zstd.zarr_compressor["configuration"])

    @staticmethod
    def claimed_size(data: Bytes) -> int:
        if data[:4] != _MAGIC:
            raise ValueError("it is not a zstd frame")
        place = _place_of_size(data[4])
        size = int.from_bytes(data[place], "little")
        return size + 256 if place.stop - place.start == 2 else size

    def claimed_sizes(self, stored: Sequence[Bytes]) -> set[int]:
        """Rows of one size have the same header, and comparing is several times as fast as reading each."""
        length = _place_of_size(stored[0][4]).stop
        headers = b"".join([data[:length] for data in stored])
        if headers == headers[:length] * len(stored):
            return {self.claimed_size(stored[0])}
        return super().claimed_sizes(stored)

    def decompress_into(self, rows: Array, stored: Sequence[Bytes]) -> None:
        """Decode all rows in one call, because each call gives up the GIL and may wait 5 ms for it."""
        self.compressor().decode(b"".join(stored), as_bytes(rows))


def _place_of_size(flags: int) -> slice:
    start = 5 if flags & _SINGLE_SEGMENT else 6
    return slice(start, start + (1 << (flags >> 6)))
