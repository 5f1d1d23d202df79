"""The chunk that is being filled, in every column."""

import functools
import random
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..schema.field import Array
from .checksums import PIECE_BYTES, PIECE_ROWS, Part, checksums
from .encodings.encoder import Cuts
from .encodings.indexed import ShardSink
from .encodings.pool import Frame, end_before, place
from .encodings.raw import FOLIO, RawSink, as_bytes, create_chunk, first_reserve
from .layout import CHECK, NEXT, PRIORITY, Column, Layout, Pool, runs

_random = random.Random()


class Head:
    """Opens the chunk of `step`, or creates it if that is its first. Use it under the append lock."""

    def __init__(self, layout: Layout, step: int, *, mapped: bool) -> None:
        self._layout, self._mapped = layout, mapped
        chunk, row = divmod(step, layout.split)
        self.base = step - row
        self._first_reserve = FOLIO if chunk else first_reserve(layout.columns)
        self._sinks = {name: self._sink(column, chunk, row) for name, column in layout.stepped.items()}
        self._frame_sinks: dict[str, RawSink | ShardSink] = {}
        targets = [_target(sink) for name, sink in self._sinks.items() if name not in (CHECK, NEXT, PRIORITY)]
        self.put: Callable[[int, list[bytes]], None] = _putter(len(targets))(*targets)
        """Takes a row's number, and its stored bytes for each column but the next three."""
        self.check, self.next, self.priority = (
            _words(self._sinks[name], code) for name, code in ((CHECK, "Q"), (NEXT, "q"), (PRIORITY, "f"))
        )
        """These take `column[row] = number`, which is quicker still."""

    def _sink(self, column: Column, chunk: int, row: int) -> RawSink | ShardSink:
        if not row:
            create_chunk(column, chunk)
        if column.sharded:
            return ShardSink(column, chunk)
        return RawSink(column, chunk, mapped=self._mapped, first_reserve=self._first_reserve)

    def replaced_column(self, most: int | None = None) -> Column | None:
        """One whose file has been deleted or replaced, among all or among `most` that are picked at random."""
        sinks = [*self._sinks.values(), *self._frame_sinks.values()]
        if most and len(sinks) > most:
            sinks = _random.sample(sinks, most)
        return next((sink.column for sink in sinks if sink.was_replaced()), None)

    def reserve(self, step: int) -> int:
        """Make room for `step`. Returns the id at which the room ends."""
        row = step - self.base
        return self.base + min(sink.reserve(row, row + 1) for sink in self._sinks.values())

    def write(self, first: int, count: int, rows: dict[str, Any], cuts: list[Cuts]) -> None:
        """Write consecutive steps. `rows` lacks only the checksums, and what pools make of their fields."""
        layout = self._layout
        bounds = [*range(0, count, max(1, min(PIECE_ROWS, PIECE_BYTES // layout.step_bytes))), count]
        frames = []
        for at, pool in enumerate(layout.pools):
            refs, ends, fresh = self.store_frames(pool, first, [cut[at] for cut in cuts])
            table = np.frombuffer(refs, np.int64).reshape(count, -1)
            rows.update({name: table[:, span].copy() for name, span in zip(pool.members, pool.spans, strict=True)})
            rows[pool.end.name] = np.array(ends[1:])
            frames.append(_part(fresh, [ends[edge] - ends[0] for edge in bounds]))
        parts = [_part(rows[column.name], bounds) for column in layout.checked]
        rows[CHECK] = np.zeros(count, np.uint64)
        for stop, check in zip(bounds[1:], checksums(parts + frames, [first + at for at in bounds[:-1]]), strict=True):
            rows[CHECK][stop - 1] = check
        for name, sink in self._sinks.items():
            if isinstance(sink, ShardSink):
                sink.write(first - self.base, rows[name])
            else:
                sink.write(first - self.base, as_bytes(rows[name]))

    def store_frames(
        self, pool: Pool, first: int, steps: Sequence[list[Frame]]
    ) -> tuple[bytes, list[int], list[bytes]]:
        """Write those frames of the steps from `first` on that this chunk lacks.

        Returns the steps' references, the pool's end before the first step and after each, and the frames as stored.
        """
        column, refs, ends = pool.frames, [], [self._pool_end(pool, first)]
        fresh: list[bytes] = []
        for frames in steps:
            packed, end = place(frames, self.base * column.width, ends[-1], fresh)
            refs.append(packed)
            ends.append(end)
        for chunk, lo, hi in runs(ends[0], ends[-1], column.split):
            sink, row, some = self._frame_sinks.get(pool.name), lo % column.split, fresh[lo - ends[0] : hi - ends[0]]
            if sink is None or sink.chunk != chunk:
                sink = self._frame_sinks[pool.name] = self._sink(column, chunk, row)
            if isinstance(sink, ShardSink):
                sink.write(row, some)
            else:
                sink.write(row, b"".join(some))
        return b"".join(refs), ends, fresh

    def _pool_end(self, pool: Pool, step: int) -> int:
        view, at = self._sinks[pool.end.name].view, (step - self.base - 1) * 8
        if view is not None and at >= 0:
            end = int.from_bytes(view[at : at + 8], "little")
            if self.base * pool.frames.width < end <= step * pool.frames.width:
                return end
        return end_before(pool, step)


@functools.cache
def _putter(count: int) -> Any:
    """Written out, as one assignment to `count` targets takes half the time of a loop over them."""
    names = [f"t{at}" for at in range(count)]
    source = f"def bind({', '.join(names)}):\n def put(row, rows): {'[row], '.join(names)}[row], = rows\n return put"
    exec(source, known := dict[str, Any]())
    return known["bind"]


def _target(sink: RawSink | ShardSink) -> Any:
    """An array of opaque rows takes bytes in two thirds of the time of a memoryview's slice."""
    return sink if sink.view is None else np.frombuffer(sink.view, f"V{sink.column.row_bytes}")


def _words(sink: RawSink | ShardSink, code: Any) -> Any:
    return _Packing(sink, code) if sink.view is None else sink.view.cast(code)


class _Packing:
    def __init__(self, sink: RawSink | ShardSink, code: str) -> None:
        self._sink, self._code = sink, code

    def __setitem__(self, row: int, number: float) -> None:
        self._sink[row] = struct.pack(self._code, number)


def _part(rows: Array | list[bytes], bounds: list[int]) -> Part:
    if isinstance(rows, list):
        offsets = [0, *accumulate(map(len, rows))]
        return b"".join(rows), [offsets[at] for at in bounds]
    unit = rows.nbytes // len(rows)
    return as_bytes(rows), [at * unit for at in bounds]
