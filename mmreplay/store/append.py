"""The append: lock, write the rows and their checksum, move the cursor, unlock."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ..errors import DamageError
from ..schema.field import Array
from . import tail
from .commit import raise_if_failed
from .encodings.encoder import Cuts, Encoder
from .layout import LINKS, NEXT, PREV, PRIORITY, Column, Layout, runs
from .locks import AppendLock
from .meta import Meta
from .open_chunk import Head
from .page import COMMITTED, INTENT, NOTICE, STOP, Live, random_word
from .stream import Stream
from .system.folder import Folder

_pack_links = struct.Struct("<3q").pack
_pack_word = struct.Struct("<q").pack


class Appender:
    """Appends to a store whose schema is fixed. It calls `pace(stop)` now and then, which may wait for a commit."""

    def __init__(self, root: Folder, meta: Meta, live: Live, lock: AppendLock, pace: Callable[[int], None]) -> None:
        self.layout, self.meta = Layout(root, meta), meta
        self._live, self._words, self._lock, self._pace = live, live.words, lock, pace
        self._mapped = True
        self._lost: Column | None = None
        self._encoder = encoder if (encoder := Encoder(self.layout)).needed else None
        self._priority = live.max_priority
        self._unchecked = sum(field.mutable for field in meta.fields.values())
        # A stream's newest step has minus its writer's token in NEXT. Its episode is open while that writer lives.
        self._open = -lock.token
        self._notice: int | None = None
        self._head: Any = None
        self._room = 0  # the ids below it lie in the head, and have disk space

    def add(self, stream: Stream, rows: list[bytes], ended: bool) -> int:
        """Append one step, from a row for each field. It is `extend` with nothing that one step can do without."""
        lock, words = self._lock, self._words
        with lock.mutex:
            if lock.refusal:
                raise lock.refuse()
            step, last, position = -1, stream.last, stream.position
            try:
                cuts = self._encoder and self._encoder.step(stream, rows)
                lock.acquire()
                step = words[STOP]
                if step >= self._room or words[INTENT] != step or words[NOTICE] != self._notice:
                    self._prepare(step)
                words[INTENT] = step + 1
                if not position:
                    stream.episode = step
                stream.position, stream.last = 0 if ended else position + 1, step
                if cuts or self._unchecked:
                    frames = self._pool(step, rows, cuts) if cuts else []
                    rows.insert(0, _pack_links(stream.episode, position, last))
                    checked = b"".join(rows[: len(rows) - self._unchecked] + frames)
                else:
                    rows.insert(0, _pack_links(stream.episode, position, last))
                    checked = b"".join(rows)
                head = self._head
                row = step - head.base
                head.put(row, rows)
                head.check[row] = xxh3_64_intdigest(checked, step) or 1
                head.next[row] = self._open
                head.priority[row] = self._priority[0]
                if last >= head.base:
                    head.next[last - head.base] = step
                else:
                    self._set_link(last, step)
                words[STOP] = step + 1
                return step
            except BaseException:
                self._abandon(step, [stream], [last])
                raise
            finally:
                try:  # as in `AppendLock.run`
                    lock.release()
                except BaseException:
                    lock.release()
                    raise

    def _pool(self, step: int, rows: list[bytes], cuts: Cuts) -> list[bytes]:
        """Store a step's new frames, and return them. In `rows`, the pools' ends go first, and references replace."""
        assert self._encoder is not None
        stored, ends = [], []
        for (pool, places), frames in zip(self._encoder.pools, cuts, strict=True):
            refs, (_, end), fresh = self._head.store_frames(pool, step, [frames])
            for at, span in zip(places, pool.spans, strict=True):
                rows[at] = refs[span.start * 8 : span.stop * 8]
            stored += fresh
            ends.append(_pack_word(end))
        rows[:0] = ends
        return stored

    def extend(self, streams: Sequence[Stream], block: dict[str, Any], ended: Array) -> range:
        """Append steps, given the one stream that they are all of, or a stream for each.

        They appear at once, unless they are more than a chunk and overflow the capacity. Then they appear a chunk's
        worth at a time, so that what they push out can be deleted.
        """
        count, words, meta, split = len(ended), self._words, self.meta, self.layout.split
        cuts = self._encoder.block(streams, block, count) if self._encoder else []

        def append() -> range:
            lasts = [stream.last for stream in streams]
            first = lo = words[STOP]
            try:
                while lo < first + count:
                    self._prepare(lo)
                    spare = count if meta.capacity is None else meta.capacity - (lo - meta.start_at(lo))
                    hi = words[INTENT] = min(first + count, lo + max(spare, split))
                    for _, a, b in runs(lo, hi, split):
                        part = slice(a - first, b - first)
                        rows = {name: values[part] for name, values in block.items()}
                        self._write(a, streams[part] if len(streams) > 1 else streams, rows, ended[part], cuts[part])
                    lo = words[STOP] = hi
            except BaseException as error:
                self._abandon(first, streams, lasts)
                if words[STOP] > first:
                    error.add_note(f"The first {words[STOP] - first} of the {count} steps were stored.")
                raise
            return range(first, first + count)

        with self._lock.mutex:
            if self._lock.refusal:
                raise self._lock.refuse()
            try:
                return self._lock.run(append)
            except BaseException:  # perhaps from taking the lock
                self._abandon(-1, streams, ())
                raise

    def _write(
        self, first: int, streams: Sequence[Stream], rows: dict[str, Any], ended: Array, cuts: list[Cuts]
    ) -> None:
        count, lasts = len(ended), [stream.last for stream in streams]
        if len(streams) < count:
            rows[LINKS], rows[NEXT] = streams[0].link_run(first, ended), np.arange(first + 1, first + count + 1)
            rows[NEXT][-1] = self._open
        else:
            rows[LINKS] = np.array(list(map(Stream.link, streams, range(first, first + count), ended.tolist())))
            rows[NEXT], lasts = np.array([self._open] * count), rows[LINKS][:, PREV].tolist()
        rows[PRIORITY] = np.frombuffer(bytes(self._priority[:1]) * count, np.float32)
        self._enter(first).write(first, count, rows, cuts)
        for step, last in enumerate(lasts, first):
            self._set_link(last, step)

    def end_episode(self, stream: Stream) -> None:
        stream.position = 0
        self._lock.run(lambda: self._set_link(stream.last, 0))

    def idle(self) -> None:
        """Let go of a chunk that other writers have filled. Call it under the lock's mutex."""
        if self._head and self._words[STOP] >= self._head.base + self.layout.split:
            self.leave_chunk()

    def require_files_in_place(self, most: int | None = None) -> None:
        """Raise, from now on, if rows have gone to a file that is no longer part of the store. Any thread may ask."""
        head, notice, words = self._head, self._notice, self._words
        if head and not self._lost and (column := head.replaced_column(most)):
            # The words are read afterwards: a trim changes NOTICE before it removes a chunk, and a commit COMMITTED.
            is_current = words[NOTICE] == notice and words[COMMITTED] < head.base + self.layout.split
            self._lost = column if is_current else None
        if self._lost:
            raise DamageError(
                f"the files of field {self._lost.name!r} in {self.layout.root.path} were deleted or replaced while "
                "this writer had them open, so its newest steps are lost. Close all writers before moving a field"
            )

    def use_maps(self, mapped: bool) -> None:
        """Say whether rows may be written through maps. Call it under the lock's mutex."""
        if mapped != self._mapped:
            self.leave_chunk()
            self._mapped = mapped

    def leave_chunk(self) -> None:
        self._room, self._head = 0, None

    def _prepare(self, step: int) -> None:
        """Clear what a failed append left, keep pace with the commit, and make room for `step`."""
        words = self._words
        raise_if_failed(self.layout.root, self._live)
        self._trim()
        if (notice := words[NOTICE]) != self._notice:
            self.leave_chunk()
            self._notice = notice
        if step >= self._room:
            self._pace(step)
            words[INTENT] = step + 1
            self._room = self._enter(step).reserve(step)

    def _enter(self, step: int) -> Head:
        if not self._head or self._head.base != step - step % self.layout.split:
            self.leave_chunk()
            self._head = Head(self.layout, step, mapped=self._mapped)
        head: Head = self._head
        return head

    def _trim(self) -> None:
        if self._words[INTENT] != (stop := self._words[STOP]):
            self._words[NOTICE] = random_word()
            self.leave_chunk()
            tail.trim(self.layout, stop)
            self._words[INTENT] = stop

    def _set_link(self, step: int, value: int) -> None:
        if self._head and 0 <= (row := step - self._head.base) < self.layout.split:
            self._head.next[row] = value
        elif step >= self.meta.start_at(self._words[STOP]):
            tail.set_link(self.layout, step, value)

    def _abandon(self, first: int, streams: Sequence[Stream], lasts: Sequence[int]) -> None:
        """After an exception: end the episodes, and give back the space. If that fails too, the next append does."""
        for stream in streams:
            stream.reset()
        if first >= 0:  # the lock is held
            with contextlib.suppress(OSError):
                self._trim()
                for last in lasts if self._words[STOP] == first else ():
                    self._set_link(last, 0)
