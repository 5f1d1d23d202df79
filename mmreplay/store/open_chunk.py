"""The chunk that is being filled, in every column."""

import functools
import random
import struct
from itertools import accumulate
from typing import Any

import numpy as np
from xxhash import xxh3_64

from .. import kernel
from .._util.arrays import INT64, Array, as_bytes
from ..kernel.append import PREV, link, native_putter, step_putter
from . import tail
from .checksums import PIECE_BYTES, PIECE_ROWS, Part, checksums
from .encodings.column import Bytes, ChunkWriter, Column, StoredRows
from .encodings.encoder import FrameWriter, StepFrames
from .encodings.raw import FOLIO, LARGE_WRITE, RawWriter, first_reserve
from .layout import CHECK, NEXT, PRIORITY, Layout
from .meta import Meta

_pack_priority = struct.Struct("<f").pack
_random = random.Random()  # the module's own generator belongs to the user


class OpenChunk:
    """Opens the chunk that holds `step`, or creates it if that is its first step. Use it under the append lock.

    Attributes
    ----------
    base : int
        The id of the chunk's first step. The rows below are numbered from there.
    check, next
        The bookkeeping columns of those names. They take `column[row] = number`.
    put : callable
        The fast way to write a few steps whose space is reserved; see `kernel.append.Put`. `write` takes any.
    frames : FrameWriter
        Writes the frames of pooled fields.
    """

    def __init__(self, layout: Layout, meta: Meta, step: int, mark: int, *, mapped: bool) -> None:
        self._layout, self._meta, self._mark, self.base = layout, meta, mark, step - step % layout.split
        reserve = FOLIO if self.base else first_reserve(layout.columns)
        open_writer = functools.partial(_open_writer, mapped=mapped, reserve=reserve)
        self._writers = {name: open_writer(column, step) for name, column in layout.stepped.items()}
        self.frames = FrameWriter(layout, self.base, self._writers, open_writer)
        self.check, self.next, priority = map(self._numbers, (CHECK, NEXT, PRIORITY), "Qqf")
        self._piece_steps = max(1, min(PIECE_ROWS, PIECE_BYTES // layout.step_bytes))
        self._checked_count = sum(column.name in layout.stepped for column in layout.checked)

        links, *fields, _, _, _ = self._writers.values()
        maps = [one.memory for one in (links, *fields) if isinstance(one, RawWriter) and one.memory]
        numbers = [self.check, self.next, priority]
        is_all_mapped = len(maps) > len(fields) and all(isinstance(one, memoryview) for one in numbers)
        put = None
        if kernel.native and is_all_mapped and not layout.pools:
            most_steps = min(self._piece_steps, LARGE_WRITE * layout.split // max(map(len, maps)))
            columns = [maps[0], *numbers, *maps[1:]]
            put = native_putter(columns, self.base, mark, layout.split, self._checked_count - 1, most_steps)
        if put is None:
            setters = [links.row_setter(), self.next, priority, *(one.row_setter() for one in fields)]
            link_earlier = functools.partial(_link_earlier, layout, meta)
            put = step_putter(setters, self.base, mark, self._checked_count - 1, link_earlier)
        self.put = put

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

    def put_with_frames(
        self,
        streams: memoryview,
        owners: Array | None,
        rows: list[bytes],
        ended: bytes,
        first: int,
        priority: float,
        frames: list[StepFrames],
    ) -> bytes | None:
        """`put`, for a store that has pools."""
        if owners is not None or len(ended) > 1:
            return None
        new_frames = self.frames.write_step(first, rows, frames[0])
        checked = self.put(streams, None, rows, ended, first, priority)
        assert checked is not None
        return b"".join([checked, *new_frames])

    def write(
        self,
        streams: memoryview,
        owners: Array | None,
        rows: list[StoredRows],
        ended: bytes,
        first: int,
        priority: float,
        frames: list[StepFrames] | None,
    ) -> None:
        """Write consecutive steps, with their links and checksums. `rows` has the stored rows of each field."""
        count, row = len(ended), first - self.base
        links, new_next, left = link(self.next, self.base, self._mark, streams, owners, ended, first)
        new_frames: list[list[bytes]] = []
        if frames:
            rows, new_frames = self.frames.write_block(first, rows, frames)
        stored = [links, *rows]
        sums = self._checksums(first, count, [*stored[: self._checked_count], *new_frames])
        stored += sums, new_next, _pack_priority(priority) * count
        for writer, some in zip(self._writers.values(), stored, strict=True):
            writer.write(row, some)
        if left:
            previous = np.frombuffer(links, INT64)[PREV::3]
            steps = np.flatnonzero((previous >= self._meta.start_at(first)) & (previous < self.base))
            tail.set_links(self._layout, previous[steps], steps + first)

    def _checksums(self, first: int, count: int, checked: list[StoredRows]) -> Bytes:
        """The rows of CHECK for `count` steps, given their rows in each of `Layout.checked`."""
        piece_steps = self._piece_steps
        if count > 1 and self._layout.varying:
            size = sum(sum(map(len, rows)) if isinstance(rows, list) else len(rows) for rows in checked)
            piece_steps = max(1, min(piece_steps, PIECE_BYTES * count // size))
        if count <= piece_steps:
            state = xxh3_64(seed=first)
            for rows in checked:
                state.update(b"".join(rows) if isinstance(rows, list) else rows)
            return bytes(8 * (count - 1)) + (state.intdigest() or 1).to_bytes(8, "little")
        by_name = {column.name: rows for column, rows in zip(self._layout.checked, checked, strict=True)}
        bounds = [*range(0, count, piece_steps), count]
        parts = [_part(column, by_name, bounds) for column in self._layout.checked]
        sums = np.zeros(count, np.uint64)
        sums[[stop - 1 for stop in bounds[1:]]] = checksums(parts, [first + at for at in bounds[:-1]])
        return as_bytes(sums)


def _link_earlier(layout: Layout, meta: Meta, previous: int, step: int) -> None:
    if previous >= meta.start_at(step):
        tail.set_link(layout, previous, step)


def _open_writer(column: Column, row: int, *, mapped: bool, reserve: int) -> ChunkWriter:
    """Open the file that holds `row`, after creating it if that is its first."""
    number, place = divmod(row, column.split)
    if not place:
        column.create(number)
    return column.writer(number, mapped=mapped, first_reserve=reserve)


def _part(column: Column, rows: dict[str, Any], bounds: list[int]) -> Part:
    """What one column adds to the checksums of the pieces that `bounds` cut the steps into."""
    stored = rows[column.name]
    if column.row_stops is not None:
        stops = np.frombuffer(rows[column.row_stops.name], INT64)
        rows_before = [0, *(stops - stops[-1] + len(stored)).tolist()]
        bounds = [rows_before[at] for at in bounds]
    if isinstance(stored, list):
        offsets = [0, *accumulate(map(len, stored))]
        return b"".join(stored), [offsets[at] for at in bounds]
    return stored, [at * column.row_bytes for at in bounds]
