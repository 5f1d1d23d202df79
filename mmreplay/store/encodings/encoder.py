"""The part of an append that needs no lock: compressing rows, and cutting pooled ones into frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..layout import Layout
from ..stream import Stream
from .indexed import codec
from .pool import Frame, cut

Cuts = list[list[Frame]]
"""One step's frames, for each pool."""


class Encoder:
    def __init__(self, layout: Layout) -> None:
        names = list(layout.fields)
        self._compressed = [(names.index(c.name), c, codec(c.codec).encode) for c in layout.stepped.values() if c.codec]
        self.pools = [(pool, [names.index(name) for name in pool.members]) for pool in layout.pools]
        """Each pool, and the places of its members among the fields."""
        self.needed = bool(self._compressed or self.pools)

    def step(self, stream: Stream, rows: list[bytes]) -> Cuts:
        """Compresses in `rows`."""
        for at, _, encode in self._compressed:
            rows[at] = encode(rows[at])
        return [cut(pool, [rows[at] for at in places], stream.frames) for pool, places in self.pools]

    def block(self, streams: Sequence[Stream], block: dict[str, Any], count: int) -> list[Cuts]:
        """Compresses in `block`."""
        for _, column, encode in self._compressed:
            rows = block[column.name]
            block[column.name] = list(map(encode, rows if column.text else rows.reshape(count, -1).view(np.uint8)))
        return [
            [
                cut(
                    pool,
                    [block[name][at : at + 1].tobytes() for name in pool.members],
                    streams[at % len(streams)].frames,
                )
                for pool, _ in self.pools
            ]
            for at in range(count if self.pools else 0)
        ]
