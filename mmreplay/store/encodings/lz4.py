"""`Field(codec="lz4")`: each row is a Blosc buffer with LZ4 inside, since zarr's specification has no plain LZ4."""

import functools
import multiprocessing
import struct
from typing import Any, ClassVar

from .column import Bytes
from .compressed import Compressed


class Lz4(Compressed):
    zarr_compressor: ClassVar = {
        "name": "blosc",
        "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle", "typesize": 1, "blocksize": 0},
    }
    best_ratio = 1 << 8  # one byte can lengthen a match by 255

    @staticmethod
    @functools.cache
    def compressor() -> Any:
        import numcodecs

        blosc = numcodecs.Blosc("lz4", clevel=5, shuffle=numcodecs.Blosc.NOSHUFFLE)
        # Its first use may make a `multiprocessing.Lock`, which would fix the whole program's start method.
        was_unset = multiprocessing.get_start_method(allow_none=True) is None
        blosc.encode(b"first use")
        if was_unset:
            multiprocessing.set_start_method(None, force=True)
        return blosc

    @staticmethod
    def claimed_size(data: Bytes) -> int:
        plain_size, _, stored_size = struct.unpack_from("<III", data, 4)
        if stored_size != len(data):
            raise ValueError("its header gives the wrong length")
        return int(plain_size)
