"""From the plain bytes of rows to what is stored.

`Encoder` does the slow part, before the append lock is taken: it encodes rows, and cuts pooled ones into frames.
`FrameWriter` does the rest under the lock, since only then is it known which frames the chunk already has.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ..._util.arrays import Array
from ...schema.field import Field
from ..layout import Layout
from .column import Bytes, ChunkWriter, Column, StoredRows, runs
from .pool import Pool
from .raw import RawWriter

_pack_end = struct.Struct("<q").pack


class Frame:
    """A private copy of one frame, and its number in the pool once it is stored."""

    __slots__ = ("number", "plain", "stored")

    def __init__(self, plain: bytes, stored: bytes) -> None:
        self.plain, self.stored, self.number = plain, stored, -1


StepFrames = list[list[Frame]]
"""The frames of one step, for each pool."""
RecentFrames = dict[str, dict[int, Frame]]
"""The frames of a stream's previous step, by pool and by hash."""


def _pools_with_places(layout: Layout) -> list[tuple[Pool, list[int]]]:
    """Each pool, and where its members stand among the fields."""
    place_of = {name: at for at, name in enumerate(layout.fields)}
    return [(pool, [place_of[name] for name in pool.members]) for pool in layout.pools]


class Encoder:
    def __init__(self, layout: Layout) -> None:
        columns = [layout.stepped[name] for name in layout.fields]
        self._encoded = [(at, encode) for at, one in enumerate(columns) if (encode := one.row_encoder())]
        self._pools = [(pool, places, pool.frames.row_encoder()) for pool, places in _pools_with_places(layout)]
        self._varying = [at for at, column in enumerate(columns) if column.varies]
        self.is_needed = bool(self._encoded or self._pools or self._varying)

    def encode(
        self, rows: list[Any], count: int, owners: Array | None, recent: Mapping[int, RecentFrames]
    ) -> list[StepFrames]:
        """Encode the arguments of `Appender.append`, in place. Returns the frames of each step, if there are pools."""
        if owners is None and count == 1:  # a single step has no lists of rows
            for at, encode in self._encoded:
                rows[at] = encode(rows[at])
            return [self._cut_step(rows, recent[0])] if self._pools else []
        for at, encode in self._encoded:
            rows[at] = list(map(encode, _each_row(rows[at], count)))
        if not self._pools:
            return []
        pooled = {at: _each_row(rows[at], count) for _, places, _ in self._pools for at in places}
        numbers = range(count) if owners is None else owners.tolist()
        return [
            self._cut_step({at: _own(some[step]) for at, some in pooled.items()}, recent[number])
            for step, number in enumerate(numbers)
        ]

    def varying_bytes(self, rows: list[Any], frames: list[StepFrames]) -> int:
        """After `encode`: how many bytes the steps will add to the columns whose rows vary in size."""
        size = sum(sum(map(len, rows[at])) if isinstance(rows[at], list) else len(rows[at]) for at in self._varying)
        for number, (pool, _, _) in enumerate(self._pools):
            if pool.frames.varies:
                new_frames = {frame for step in frames for frame in step[number] if frame.number < 0}
                size += sum(len(frame.stored) for frame in new_frames)
        return size

    def _cut_step(self, rows: Sequence[bytes] | Mapping[int, bytes], recent: RecentFrames) -> StepFrames:
        return [_cut(pool, [rows[at] for at in places], encode, recent) for pool, places, encode in self._pools]


def _own(row: Any) -> Any:
    """A row that does not share the caller's memory."""
    return bytes(row) if isinstance(row, memoryview) else row


def _each_row(rows: StoredRows, count: int) -> Sequence[Bytes]:
    if isinstance(rows, list):
        return rows
    memory, size = memoryview(rows), len(rows) // count
    return [memory[start : start + size] for start in range(0, len(memory), size)]


def _cut(pool: Pool, rows: Sequence[bytes], encode: Callable[[Any], bytes] | None, recent: RecentFrames) -> list[Frame]:
    """Cut a row of each member into frames, reuse those that are in `recent`, and put the new ones in their place.

    A hash only finds the candidate. The bytes decide, so NaN and -0.0 need no special care.
    """
    size, frames = pool.frames.row_bytes, []
    previous = recent.get(pool.name, {})
    current: dict[int, Frame] = {}
    for field, row in zip(pool.members.values(), rows, strict=True):
        for plain in _frames_of(field, row, size):
            key = xxh3_64_intdigest(plain)
            frame = current.get(key) or previous.get(key)
            if frame is None or frame.plain != plain or type(frame.plain) is not type(plain):
                frame = Frame(plain, encode(plain) if encode else plain)
            current[key] = frame
            frames.append(frame)
    recent[pool.name] = current
    return frames


def _frames_of(field: Field, row: Any, size: int) -> Sequence[bytes]:
    if field.stack_axis is None:
        return (row,)
    if isinstance(row, tuple):  # a JPEG file for each frame
        return row
    if field.stack_axis:
        row = np.moveaxis(np.ndarray(field.shape or (), field.dtype, row), field.stack_axis, 0).tobytes()
    return [row[at : at + size] for at in range(0, len(row), size)]


class FrameWriter:
    """Writes the frames of the chunk whose first id is `base`.

    `writers` are those of the chunk's other columns. `open_writer(column, row)` opens the file that holds a row.
    """

    def __init__(
        self,
        layout: Layout,
        base: int,
        writers: Mapping[str, ChunkWriter],
        open_writer: Callable[[Column, int], ChunkWriter],
    ) -> None:
        self._pools = _pools_with_places(layout)
        self._base, self._open_writer = base, open_writer
        self._ends = {}
        for pool in layout.pools:
            ends = writers[pool.ends.name]
            assert isinstance(ends, RawWriter)
            self._ends[pool.name] = ends.numbers("q")
        self.writers: dict[str, ChunkWriter] = {}
        """Those of the files that frames were last written to, by pool."""

    def write_step(self, step: int, rows: list[bytes], frames: StepFrames) -> list[bytes]:
        """Write the new frames of one step, and return their stored bytes.

        In `rows`, it replaces the pooled fields by their references, and prepends each pool's end.
        """
        written, ends = [], []
        for (pool, places), some in zip(self._pools, frames, strict=True):
            references, (end,), stored = self._write(pool, step, [some])
            for at, part in zip(places, pool.slices, strict=True):
                rows[at] = references[part.start * 8 : part.stop * 8]
            written += stored
            ends.append(_pack_end(end))
        rows[:0] = ends
        return written

    def write_block(
        self, first: int, rows: list[StoredRows], frames: Sequence[StepFrames]
    ) -> tuple[list[StoredRows], list[list[bytes]]]:
        """`write_step`, for consecutive steps. Returns a changed copy of `rows`, and the new frames of each pool."""
        rows, written = list(rows), []
        ends: list[StoredRows] = []
        for number, (pool, places) in enumerate(self._pools):
            packed, own_ends, stored = self._write(pool, first, [step[number] for step in frames])
            references = np.frombuffer(packed, np.int64).reshape(len(frames), -1)
            for at, part in zip(places, pool.slices, strict=True):
                rows[at] = references[:, part].tobytes()
            written.append(stored)
            ends.append(np.array(own_ends).tobytes())
        return ends + rows, written

    def _write(self, pool: Pool, first: int, steps: Sequence[list[Frame]]) -> tuple[bytes, list[int], list[bytes]]:
        """Number and write those frames of the steps from `first` on that this chunk does not have yet.

        Returns the steps' references, the pool's end after each step, and the stored bytes of the new frames.
        """
        column, references, ends, stored = pool.frames, [], [], []
        chunk_start = self._base * column.rows_per_step
        start = end = self._end_before(pool, first)
        for frames in steps:
            for frame in frames:
                if frame.number < chunk_start:
                    frame.number, end = end, end + 1
                    stored.append(frame.stored)
                references.append(frame.number)
            ends.append(end)
        for chunk, lo, hi in runs(start, end, column.split):
            writer = self.writers.get(pool.name)
            if writer is None or writer.chunk != chunk:
                writer = self.writers[pool.name] = self._open_writer(column, lo)
            writer.write(lo % column.split, stored[lo - start : hi - start])
        return struct.pack(f"<{len(references)}q", *references), ends, stored

    def _end_before(self, pool: Pool, step: int) -> int:
        """`Column.first_row`, without opening a file if the answer is plausible."""
        if step > self._base:
            end: int = self._ends[pool.name][step - self._base - 1]
            if self._base * pool.frames.rows_per_step < end <= step * pool.frames.rows_per_step:
                return end
        return pool.frames.first_row(step)
