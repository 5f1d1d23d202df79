"""The chunk that is being filled, in every column."""

import functools
import random
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from .checksums import PIECE_BYTES, PIECE_ROWS, Part, checksums
from .encodings.column import ChunkWriter, Column, as_bytes
from .encodings.encoder import FrameWriter, StepFrames
from .encodings.raw import FOLIO, RawWriter, first_reserve
from .layout import CHECK, NEXT, PRIORITY, Layout

_random = random.Random()  # the module's own generator belongs to the user


class OpenChunk:
    """Opens the chunk that holds `step`, or creates it if that is its first step. Use it under the append lock.

    Attributes
    ----------
    base : int
        The id of the chunk's first step. The rows below are numbered from there.
    check, next, priority
        The bookkeeping columns of those names. They take `column[row] = number`.
    put : callable
        `put(row, rows)` writes one row to each of the other columns in `Layout.stepped`, given its stored bytes.
    frames : FrameWriter
        Writes the frames of pooled fields.
    """

    def __init__(self, layout: Layout, step: int, *, mapped: bool) -> None:
        self._layout, self.base = layout, step - step % layout.split
        reserve = FOLIO if self.base else first_reserve(layout.columns)
        open_writer = functools.partial(_open_writer, mapped=mapped, reserve=reserve)
        self._writers = {name: open_writer(column, step) for name, column in layout.stepped.items()}
        self.frames = FrameWriter(layout, self.base, self._writers, open_writer)
        self.check, self.next, self.priority = map(self._numbers, (CHECK, NEXT, PRIORITY), "Qqf")
        setters = [one.row_setter() for name, one in self._writers.items() if name not in (CHECK, NEXT, PRIORITY)]
        self.put: Callable[[int, list[bytes]], None] = _putter(len(setters))(*setters)

    def _numbers(self, name: str, code: str) -> Any:
        writer = self._writers[name]
        assert isinstance(writer, RawWriter)
        return writer.numbers(code)

    def replaced_column(self, most: int | None = None) -> Column | None:
        """A column whose file was deleted or replaced, if any. With `most`, only so many are tried, at random."""
        writers = [*self._writers.values(), *self.frames.writers.values()]
        if most and len(writers) > most:
            writers = _random.sample(writers, most)
        return next((writer.column for writer in writers if writer.was_replaced()), None)

    def reserve(self, step: int) -> int:
        """Reserve disk space for `step`. Returns the id at which the reserved space ends."""
        row = step - self.base
        return self.base + min(writer.reserve(row, row + 1) for writer in self._writers.values())

    def write(self, first: int, count: int, rows: dict[str, Any], frames: list[StepFrames]) -> None:
        """Write consecutive steps. `rows` has every column's rows, except for the checksums and the pools' columns."""
        layout = self._layout
        self.frames.write_block(first, rows, frames)
        piece_steps = max(1, min(PIECE_ROWS, PIECE_BYTES // layout.step_bytes))
        bounds = [*range(0, count, piece_steps), count]
        parts = [_part(column, rows, bounds) for column in layout.checked]
        rows[CHECK] = np.zeros(count, np.uint64)
        for stop, checksum in zip(bounds[1:], checksums(parts, [first + at for at in bounds[:-1]]), strict=True):
            rows[CHECK][stop - 1] = checksum
        for name, writer in self._writers.items():
            writer.write(first - self.base, rows[name])


def _open_writer(column: Column, row: int, *, mapped: bool, reserve: int) -> ChunkWriter:
    """Open the file that holds `row`, after creating it if that is its first."""
    number, place = divmod(row, column.split)
    if not place:
        column.create(number)
    return column.writer(number, mapped=mapped, first_reserve=reserve)


@functools.cache
def _putter(count: int) -> Any:
    """The source is generated, because one assignment to `count` targets takes half the time of a loop over them."""
    names = [f"t{at}" for at in range(count)]
    source = f"def bind({', '.join(names)}):\n def put(row, rows): {'[row], '.join(names)}[row], = rows\n return put"
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["bind"]


def _part(column: Column, rows: dict[str, Any], bounds: list[int]) -> Part:
    """What one column adds to the checksums of the pieces that `bounds` cut the steps into."""
    stored = rows[column.name]
    if column.row_stops is not None:
        stops = rows[column.row_stops.name]
        rows_before = [0, *(stops - stops[-1] + len(stored)).tolist()]
        bounds = [rows_before[at] for at in bounds]
    if isinstance(stored, list):
        offsets = [0, *accumulate(map(len, stored))]
        return b"".join(stored), [offsets[at] for at in bounds]
    return as_bytes(stored), [at * column.row_bytes for at in bounds]
