"""The append: take the lock, write the rows and their checksum, move the cursor, and release the lock."""

import contextlib
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest

from .._util.arrays import Array
from ..errors import DamageError, FormatVersionError, SchemaError
from ..kernel.append import PREV
from . import meta as metafile
from . import tail
from .commit import raise_if_failed
from .encodings.column import Column, StoredRows, runs
from .encodings.encoder import Encoder, StepFrames
from .layout import Layout
from .locks import AppendLock
from .meta import Meta
from .open_chunk import OpenChunk
from .page import SharedPage
from .stream_states import StreamStates
from .system.folder import Folder

_PACED_BYTES = 64 << 20  # of rows that vary in size, between two calls of `pace`


class RetiredError(SchemaError):
    """The store was changed in place after the steps were packed. Nothing was stored, and the episodes go on."""


class Appender:
    """Appends to a store whose schema is fixed.

    Whenever it needs more room, it calls `pace` with the cursor. That may wait for a commit.

    Attributes
    ----------
    step_bytes : float
        The size of a step. If that varies, it is the mean of the steps that this appender was given lately.
    is_retired : bool
        Set under the lock's mutex when the store is changed in place. The streams then go on with a new appender.
    """

    def __init__(
        self, root: Folder, meta: Meta, page: SharedPage, lock: AppendLock, pace: Callable[[int], None]
    ) -> None:
        self.layout, self.meta = Layout(root, meta), meta
        self.is_retired = self._is_limited = False
        self._page, self._lock, self._pace = page, lock, pace
        self._cursor, self._intent = page.cursor_cell, page.intent_cell
        self._epoch, self._priority = page.writer_epoch_cell, page.max_priority_cell
        encoder = Encoder(self.layout)
        self._encoder = encoder if encoder.is_needed else None
        self.step_bytes: float = self.layout.step_bytes
        self._measured_steps = self._measured_bytes = 0
        # In NEXT, -T marks the newest step of a stream of the writer whose token is T. Unless a flag has ended that
        # step's episode, the episode is open for as long as the writer is running.
        self._newest_mark = -lock.token
        self._known_epoch: int | None = None
        self._mapped = True
        self._chunk: Any = None  # an `OpenChunk`, or None
        self._reserved = 0  # the ids below this one lie in the open chunk, and have their disk space
        self._lost_column: Column | None = None

    def append(self, states: StreamStates, owners: Array | None, rows: list[Any], ended: bytes) -> int:
        """Append steps, and return the id of the first. `kernel/append.py` describes `owners` and `ended`.

        `rows` has the plain bytes of each field's rows. They are a list if their sizes vary, unless `owners` is None.

        The steps become visible all at once, unless they are more than a chunk and also overflow the capacity. Then
        they become visible one chunk's worth at a time, so that the steps which they push out can be deleted.
        """
        # Calls are a large part of the time of a single step, so `AppendLock.run` is written out here.
        lock, cursor, streams = self._lock, self._cursor, states.words
        count, encoder, frames = len(ended), self._encoder, None
        if encoder and count > 1:  # this may take long, so other threads are not kept waiting for it
            frames, encoder = encoder.encode(rows, count, owners, states.recent_frames), None
        with lock.mutex:
            if lock.held_or_closed or self.is_retired:
                raise lock.unavailable_error() if lock.held_or_closed else RetiredError()
            first, before = -1, streams.tobytes()
            try:
                if encoder:
                    frames = encoder.encode(rows, 1, owners, states.recent_frames)
                if self.layout.varying:
                    self._measure(rows, count, frames or [])
                lock.acquire()
                if self._is_limited and not self._admit(cursor[0], count):
                    return -1
                first = cursor[0]
                if first >= self._reserved or self._intent[0] != first or self._epoch[0] != self._known_epoch:
                    self._prepare(first)
                chunk, stop = self._chunk, first + count
                if stop <= self._reserved:
                    self._intent[0] = stop
                    if frames:
                        checked = chunk.put_with_frames(streams, owners, rows, ended, first, self._priority[0], frames)
                    else:
                        checked = chunk.put(streams, owners, rows, ended, first, self._priority[0])
                    if checked:
                        chunk.check[stop - 1 - chunk.base] = xxh3_64_intdigest(checked, first) or 1
                    else:
                        chunk.write(streams, owners, rows, ended, first, self._priority[0], frames)
                    cursor[0] = stop
                else:
                    self._write_in_parts(streams, owners, rows, ended, first, frames or [])
                return first
            except BaseException as error:
                self._abandon(first, states, owners, before)
                if first >= 0 and count > 1 and (stored := cursor[0] - first):
                    error.add_note(f"The first {stored} of the {count} steps were stored.")
                raise
            finally:
                try:
                    lock.release()
                except BaseException:
                    lock.release()
                    raise

    def _admit(self, first: int, count: int) -> bool:
        """Asked under the lock if `_is_limited`. If it says no, `append` stores nothing, and returns -1."""
        return True

    def _measure(self, rows: list[Any], count: int, frames: list[StepFrames]) -> None:
        """Keep `step_bytes` true, and see to it that large rows do not go unpaced until the chunk is full."""
        assert self._encoder is not None
        self._measured_steps += count
        self._measured_bytes += self._encoder.varying_bytes(rows, frames)
        self.step_bytes = self.layout.step_bytes + self._measured_bytes / self._measured_steps
        if self._measured_bytes > _PACED_BYTES:
            self._reserved = self._measured_steps = self._measured_bytes = 0

    def _write_in_parts(
        self,
        streams: memoryview,
        owners: Array | None,
        rows: list[StoredRows],
        ended: bytes,
        first: int,
        frames: list[StepFrames],
    ) -> None:
        """Write any number of steps, a chunk's part at a time, and move the cursor. `first` has been prepared."""
        count, page, meta, split = len(ended), self._page, self.meta, self.layout.split
        lo = first
        while True:
            free = count if meta.capacity is None else meta.capacity - (lo - meta.start_at(lo))
            hi = page.intent = min(first + count, lo + max(free, split))
            for _, start, stop in runs(lo, hi, split):
                at, until = start - first, stop - first
                self._chunk_of(start).write(
                    streams[3 * at : 3 * until] if owners is None else streams,
                    None if owners is None else owners[at:until],
                    rows if until - at == count else [_part_of(some, at, until, count) for some in rows],
                    ended[at:until],
                    start,
                    self._priority[0],
                    frames[at:until],
                )
            lo = page.cursor = hi
            if lo == first + count:
                return
            self._prepare(lo)

    def end_episode(self, states: StreamStates, number: int) -> None:
        def unlink() -> None:
            self._reload_if_told()
            self._set_link(states.last(number), 0)
            self._page.note_cut()

        states.set_position(number, 0)
        self._lock.run(unlink)

    def close_chunk_if_full(self) -> None:
        """Let go of a chunk that other writers have filled. Call this under the lock's mutex."""
        if self._chunk and self._page.cursor >= self._chunk.base + self.layout.split:
            self.close_chunk()

    def close_chunk(self) -> None:
        self._reserved, self._chunk = 0, None

    def require_files_in_place(self, most: int | None = None) -> None:
        """Raise, now and on every later call, if rows have gone to a file that is no longer part of the store.

        Any thread may call this. With `most`, it looks at only so many files.
        """
        chunk, epoch, page = self._chunk, self._known_epoch, self._page
        if chunk and not self._lost_column and (column := chunk.replaced_column(most)):
            # A trim or a commit may rightly have deleted the file. Each changes the page first, so that is read last.
            is_still_in_use = page.writer_epoch == epoch and page.committed < chunk.base + self.layout.split
            self._lost_column = column if is_still_in_use else None
        if self._lost_column:
            raise DamageError(
                f"the files of field {self._lost_column.name!r} in {self.layout.root.path} were deleted or replaced "
                "while this writer had them open, so its newest steps are lost. Close all writers before moving a field"
            )

    def use_maps(self, mapped: bool) -> None:
        """Say whether rows may be written through maps. Call this under the lock's mutex."""
        if mapped != self._mapped:
            self.close_chunk()
            self._mapped = mapped

    def _prepare(self, step: int) -> None:
        """Reload if told to, remove what a failed append left, keep pace with the commits, and make room for `step`."""
        page = self._page
        raise_if_failed(self.layout.root, page)
        self._reload_if_told()
        self._trim()
        self._reload_if_told()  # a trim tells all writers to, this one included
        if step >= self._reserved:
            self._pace(step)
            page.intent = step + 1
            self._reserved = self._chunk_of(step).reserve(step)

    def _reload_if_told(self) -> None:
        if (epoch := self._epoch[0]) != self._known_epoch:
            self.close_chunk()
            self.meta = metafile.load(self.layout.root)  # which raises if the store has gained an unknown feature
            self._known_epoch = epoch

    def _chunk_of(self, step: int) -> OpenChunk:
        if not self._chunk or self._chunk.base != step - step % self.layout.split:
            self.close_chunk()
            self._chunk = OpenChunk(self.layout, self.meta, step, self._newest_mark, mapped=self._mapped)
        chunk: OpenChunk = self._chunk
        return chunk

    def _trim(self) -> None:
        page = self._page
        if page.intent != (stop := page.cursor):
            page.reload_writers()
            self.close_chunk()
            tail.trim(self.layout, stop)
            page.intent = stop

    def _set_link(self, step: int, value: int) -> None:
        """Set NEXT of an earlier step, unless that has expired."""
        if self._chunk and 0 <= (row := step - self._chunk.base) < self.layout.split:
            self._chunk.next[row] = value
        elif step >= self.meta.start_at(self._cursor[0]):
            tail.set_link(self.layout, step, value)

    def _abandon(self, first: int, states: StreamStates, owners: Array | None, before: bytes) -> None:
        """After an exception, end the streams' episodes and free the disk space. If that fails, the next append does.

        `first` is the id at which the append began, or -1 if it never got the lock. `before` is what the streams were.
        """
        lasts = memoryview(before).cast("q")[PREV::3]
        numbers = range(len(lasts)) if owners is None else set(owners.tolist())
        for number in numbers:
            states.reset(number)
        if first >= 0:
            with contextlib.suppress(OSError, FormatVersionError):
                self._reload_if_told()
                self._trim()
                if self._page.cursor == first:
                    for number in numbers:
                        self._set_link(lasts[number], 0)
                self._page.note_cut()


def _part_of(rows: StoredRows, start: int, stop: int, count: int) -> StoredRows:
    """Some of `count` rows."""
    if isinstance(rows, list):
        return rows[start:stop]
    row_bytes = len(rows) // count
    return memoryview(rows)[start * row_bytes : stop * row_bytes]
