"""The append: take the lock, write the rows and their checksum, move the cursor, and release the lock."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ..errors import DamageError, FormatVersionError
from ..schema.field import Array
from . import meta as metafile
from . import tail
from .commit import raise_if_failed
from .encodings.column import Column, runs
from .encodings.encoder import Encoder, StepFrames
from .layout import LINKS, NEXT, PREV, PRIORITY, Layout
from .locks import AppendLock
from .meta import Meta
from .open_chunk import OpenChunk
from .page import SharedPage
from .stream import Stream
from .system.folder import Folder

_pack_links = struct.Struct("<3q").pack


class Appender:
    """Appends to a store whose schema is fixed.

    Whenever it needs more room, it calls `pace` with the cursor. That may wait for a commit.
    """

    def __init__(
        self, root: Folder, meta: Meta, page: SharedPage, lock: AppendLock, pace: Callable[[int], None]
    ) -> None:
        self.layout, self.meta = Layout(root, meta), meta
        self._page, self._lock, self._pace = page, lock, pace
        self._cursor, self._intent = page.cursor_cell, page.intent_cell
        self._epoch, self._priority = page.writer_epoch_cell, page.max_priority_cell
        encoder = Encoder(self.layout)
        self._encoder = encoder if encoder.is_needed else None
        self._mutable_fields = sum(field.mutable for field in meta.fields.values())
        # In NEXT, -T marks the newest step of a stream of the writer whose token is T. Unless a flag has ended that
        # step's episode, the episode is open for as long as the writer is running.
        self._newest_mark = -lock.token
        self._known_epoch: int | None = None
        self._mapped = True
        self._chunk: Any = None  # an `OpenChunk`, or None
        self._reserved = 0  # the ids below this one lie in the open chunk, and have their disk space
        self._lost_column: Column | None = None

    def add(self, stream: Stream, rows: list[bytes], ended: bool) -> int:
        """The fast path for a single step, given a row for each field. It writes the same bytes as `extend`.

        Calls are a large part of its time, so `AppendLock.run` and `Stream.link` are written out here.
        """
        lock, cursor, intent = self._lock, self._cursor, self._intent
        with lock.mutex:
            if lock.held_or_closed:
                raise lock.unavailable_error()
            step, last, position = -1, stream.last, stream.position
            try:
                frames = self._encoder and self._encoder.encode_step(rows, stream.recent_frames)
                lock.acquire()
                step = cursor[0]
                if step >= self._reserved or intent[0] != step or self._epoch[0] != self._known_epoch:
                    self._prepare(step)
                intent[0] = step + 1
                if not position:
                    stream.episode = step
                stream.position, stream.last = 0 if ended else position + 1, step
                chunk = self._chunk
                if frames or self._mutable_fields:
                    new_frames = chunk.frames.write_step(step, rows, frames) if frames else []
                    rows.insert(0, _pack_links(stream.episode, position, last))
                    checked = b"".join(rows[: len(rows) - self._mutable_fields] + new_frames)
                else:
                    rows.insert(0, _pack_links(stream.episode, position, last))
                    checked = b"".join(rows)
                row = step - chunk.base
                chunk.put(row, rows)
                chunk.check[row] = xxh3_64_intdigest(checked, step) or 1
                chunk.next[row] = self._newest_mark
                chunk.priority[row] = self._priority[0]
                if last >= chunk.base:
                    chunk.next[last - chunk.base] = step
                else:
                    self._set_link(last, step)
                cursor[0] = step + 1
                return step
            except BaseException:
                self._abandon(step, [stream], [last])
                raise
            finally:
                try:
                    lock.release()
                except BaseException:
                    lock.release()
                    raise

    def extend(self, streams: Sequence[Stream], block: dict[str, Any], ended: Array) -> range:
        """Append steps. `streams` has the stream of each step, or a single stream for all of them.

        The steps become visible all at once, unless they are more than a chunk and also overflow the capacity. Then
        they become visible one chunk's worth at a time, so that the steps which they push out can be deleted.
        """
        count, page, meta, split = len(ended), self._page, self.meta, self.layout.split
        frames = []
        if self._encoder:
            frames = self._encoder.encode_block(block, count, [stream.recent_frames for stream in streams])

        def append() -> range:
            lasts = [stream.last for stream in streams]
            first = lo = page.cursor
            try:
                while lo < first + count:
                    self._prepare(lo)
                    free = count if meta.capacity is None else meta.capacity - (lo - meta.start_at(lo))
                    hi = page.intent = min(first + count, lo + max(free, split))
                    for _, start, stop in runs(lo, hi, split):
                        part = slice(start - first, stop - first)
                        rows = {name: values[part] for name, values in block.items()}
                        owners = streams[part] if len(streams) > 1 else streams
                        self._write(start, owners, rows, ended[part], frames[part])
                    lo = page.cursor = hi
            except BaseException as error:
                self._abandon(first, streams, lasts)
                if page.cursor > first:
                    error.add_note(f"The first {page.cursor - first} of the {count} steps were stored.")
                raise
            return range(first, first + count)

        with self._lock.mutex:
            if self._lock.held_or_closed:
                raise self._lock.unavailable_error()
            try:
                return self._lock.run(append)
            except BaseException:  # it may come from taking the lock, before `append` has begun
                self._abandon(-1, streams, ())
                raise

    def _write(
        self, first: int, streams: Sequence[Stream], rows: dict[str, Any], ended: Array, frames: list[StepFrames]
    ) -> None:
        """Write steps that lie in one chunk, and link them to their streams' previous steps."""
        count = len(ended)
        if len(streams) < count:
            lasts = [streams[0].last]
            rows[LINKS], rows[NEXT] = streams[0].link_run(first, ended), np.arange(first + 1, first + count + 1)
            rows[NEXT][-1] = self._newest_mark
        else:
            rows[LINKS] = np.array(list(map(Stream.link, streams, range(first, first + count), ended.tolist())))
            rows[NEXT] = np.array([self._newest_mark] * count)
            lasts = rows[LINKS][:, PREV].tolist()
        rows[PRIORITY] = np.frombuffer(bytes(self._priority[:1]) * count, np.float32)
        self._chunk_of(first).write(first, count, rows, frames)
        for step, last in enumerate(lasts, first):
            self._set_link(last, step)

    def end_episode(self, stream: Stream) -> None:
        def unlink() -> None:
            self._reload_if_told()
            self._set_link(stream.last, 0)

        stream.position = 0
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
            self._chunk = OpenChunk(self.layout, step, mapped=self._mapped)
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

    def _abandon(self, first: int, streams: Sequence[Stream], lasts: Sequence[int]) -> None:
        """After an exception, end the streams' episodes and free the disk space. If that fails, the next append does.

        `first` is the id at which the append began, or -1 if it never got the lock.
        """
        for stream in streams:
            stream.reset()
        if first >= 0:
            with contextlib.suppress(OSError, FormatVersionError):
                self._reload_if_told()
                self._trim()
                if self._page.cursor == first:
                    for last in lasts:
                        self._set_link(last, 0)
