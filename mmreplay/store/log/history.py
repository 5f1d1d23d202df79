"""The history: a row for each episode that has ended. docs/format.md describes the rows.

Appends know nothing of it. A commit reads the steps that it commits, before it deletes any, and adds them to the open
episodes in the metadata file. A reader does the same in memory, for the steps after the last commit.
"""

import base64
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._util.arrays import Array, distinct
from ..._util.warn import warn
from ...errors import DamageError
from ...kernel.append import EPISODE, POSITION, PREV
from ...schema.flags import Flags
from ...schema.kinds import kind_of
from ...schema.meanings import find_reward
from ...schema.rewards import return_width, rewards_to_sum, side_by_side
from ..layout import LINKS, NEXT
from ..meta import META, Meta
from ..rows import Columns
from ..system.folder import Folder, control
from .file import LogFile, damaged_log
from .parts import CUT_SHORT, OPEN, TERMINATED, Parts, flag_codes, merged, parts_in_block
from .state import HistoryState

HISTORY_FILE = control("history")
PARTIAL, WHOLE, WHOLE_BEFORE_COPY = range(3)
"""The values of "whole". The last is for an episode that is whole here, though a copy got only a part of it."""

# Each call of numpy may have to wait for the interpreter's lock while steps are being added, so blocks are large.
_BLOCK_VALUES = 1 << 18


def row_dtype(state: HistoryState) -> np.dtype[Any]:
    """In the row of an open episode, "check" has the column NEXT of its newest step, which may outlast that step."""
    width = return_width(state.shapes or {})
    ids = [(name, "<i8") for name in ("first_id", "last_id", "length")]
    rest = [("time", "<f8"), ("stream", "<i4"), ("end", "<i2"), ("whole", "<i2"), ("check", "<i8")]
    return np.dtype([*ids, ("return", "<f8", (width,) if width > 1 else ()), *rest])


def history_file(root: Folder, state: HistoryState) -> LogFile:
    return LogFile(root, HISTORY_FILE, "history", row_dtype(state), lambda rows: rows["check"] != 0)


def warn_if_short(root: Folder, state: HistoryState) -> None:
    """For a writer that opens the store, since its appends and commits will not tell of it."""
    try:
        history_file(root, state).require_length(state.rows)
    except DamageError as error:
        warn(f"{error}. Steps can still be added, but once an episode ends, even the whole file will be too short")


def open_rows(root: Folder, state: HistoryState) -> Array:
    """The rows of the episodes that may go on. Every commit needs them."""
    try:
        return np.frombuffer(base64.b64decode(state.open), row_dtype(state)).copy()
    except ValueError:
        raise damaged_log("history", f"{root.locate(META)} has open episodes that are no whole rows") from None


def record(
    source: Folder, target: Folder, meta: Meta, state: HistoryState, stop: int, tokens: list[int], when: float
) -> HistoryState:
    """Bring the history in `target` up to `stop`, from the steps in `source`, and sync it. `meta` is the last commit.

    `tokens` are those of the running writers, and `when` is the time of the newest steps.
    """
    recorder = _Recorder(source, target, meta, state)
    for ended in recorder.advance(stop, tokens, when):
        recorder.write(ended)
    if recorder.rows > state.rows:
        recorder.file.sync()
    return recorder.state()


def read(
    root: Folder, meta: Meta, stop: int, tokens: list[int], when: float
) -> tuple[HistoryState, int, Iterator[Array]]:
    """What `record` would make of the history: its state, how many rows it has, open ones included, and those."""
    assert meta.history is not None
    state, newer = meta.history, []
    if meta.fixed:
        recorder = _Recorder(root, root, meta, state)
        for ended in recorder.advance(max(stop, meta.stop), tokens, when):
            recorder.unwritten.append(ended)
        state, newer = recorder.state(), [*recorder.unwritten, recorder.open]
    file = history_file(root, state)
    file.require_length(state.rows)

    def blocks() -> Iterator[Array]:
        for _, rows in file.blocks(0, state.rows):
            yield _checked(file, rows)
        yield from newer

    return state, state.rows + sum(map(len, newer)), blocks()


def rewrite(root: Folder, state: HistoryState, rows: Array) -> HistoryState:
    """Replace all rows. A crash may leave the file damaged, so it is only for a store that is still being built."""
    file, size = history_file(root, state), _BLOCK_VALUES // 16
    root.remove(file.name)
    rows["check"] = 0
    for first in range(0, len(rows), size):
        file.append(first, rows[first : first + size])
    file.sync()
    return replace(state, rows=len(rows), open="")


def _checked(file: LogFile, rows: Array) -> Array:
    if len(rows) and (rows["length"].min() < 1 or rows["end"].view(np.uint16).max() > TERMINATED):
        raise file.damaged("has a row that is no episode")
    return rows


class _Recorder:
    """Adds steps to the open episodes, and finds those that end."""

    def __init__(self, source: Folder, target: Folder, meta: Meta, state: HistoryState) -> None:
        if state.shapes is None:
            state = replace(state, reward=find_reward(meta.fields), shapes=rewards_to_sum(meta.fields, None))
        self._meta, self._state, self._streams = meta, state, state.streams
        self._columns, self._flags = Columns(source, meta, mapped=False), Flags(meta.fields, meta.ends or ())
        self.file, self.rows = history_file(target, state), state.rows
        self.unwritten: list[Array] = []
        self.open = open_rows(source, state)
        shapes = state.shapes or {}
        kinds = {name: kind_of(meta.fields[name]) for name in shapes if name in meta.fields}
        has_rewards = {name: kind.shape for name, kind in kinds.items() if kind.is_real} == shapes
        self._rewards = tuple(shapes) if has_rewards else ()  # a mutable one may have been dropped

    def state(self) -> HistoryState:
        encoded = base64.b64encode(self.open.tobytes()).decode()
        return replace(self._state, rows=self.rows, streams=self._streams, open=encoded)

    def write(self, ended: Array) -> None:
        if len(ended):
            ended["check"] = 0
            # A short file must not keep steps from being committed. The rows still count, so reads report their loss.
            with contextlib.suppress(DamageError):
                self.file.append(self.rows, ended)
            self.rows += len(ended)

    def advance(self, stop: int, tokens: list[int], when: float) -> Iterator[Array]:
        """Yield the rows of the episodes that end. Pass each to `write`, or put it in `unwritten`, before the next."""
        meta, size = self._meta, _BLOCK_VALUES // return_width(self._state.shapes or {})
        # A history that begins just now starts with the live steps, and does not know when they were added.
        untimed = range(meta.stop if meta.history else meta.start_at(meta.stop), meta.stop)
        for ids, time in ((untimed, np.nan), (range(meta.stop, stop), when)):
            for first in range(0, len(ids), size):
                yield self._take_block(ids[first : first + size], time)
        yield self._close(~self._may_go_on(stop, tokens))

    def _close(self, has_ended: Array) -> Array:
        ended, self.open = self.open[has_ended], self.open[~has_ended]
        ended["end"][ended["end"] == OPEN] = CUT_SHORT
        return ended

    def _take_block(self, ids: range, time: float) -> Array:
        self._columns.move(ids.start, ids.stop)
        found = self._columns.read(tuple(dict.fromkeys((LINKS, *self._rewards, *self._flags.fields))), ids)
        links, old = found[LINKS], self.open
        rewards = side_by_side(found[name] for name in self._rewards) if self._rewards else None
        parts = parts_in_block(ids, links[:, EPISODE], links[:, POSITION], rewards)
        flags = {name: found[name][parts.last_ids - ids.start] for name in self._flags.fields}
        codes = np.maximum(flag_codes(self._flags, flags, len(parts.last_ids)), OPEN)
        returns = parts.returns if self._rewards else np.full((len(codes), *old["return"].shape[1:]), np.nan)
        earlier = Parts(
            old["first_id"], old["length"], old["return"], old["last_id"], old["end"], old["whole"] == PARTIAL
        )
        parts = merged([earlier, parts._replace(end_codes=codes, returns=returns)])

        rows = self.open = np.zeros(len(parts.first_ids), old.dtype)
        rows["stream"] = -1
        rows[parts.first_ids.searchsorted(old["first_id"])] = old
        rows["first_id"], rows["last_id"], rows["length"] = parts.first_ids, parts.last_ids, parts.lengths
        rows["return"], rows["end"], rows["whole"] = parts.returns, parts.end_codes, ~parts.expired
        rows["time"][parts.last_ids >= ids.start] = time
        starts_here = parts.first_ids >= ids.start
        previous = np.where(starts_here, links[:, PREV].take(parts.first_ids - ids.start, mode="clip"), -1)
        if (is_resumed := ~starts_here & (rows["stream"] < 0)).any():  # an update of a mutable flag had ended it
            episodes, first_rows = np.unique(links[:, EPISODE], return_index=True)
            previous[is_resumed] = links[first_rows[episodes.searchsorted(parts.first_ids[is_resumed])], PREV]
        is_followed = self._number_streams(previous)
        return self._close(is_followed | (rows["end"] != OPEN))

    def _number_streams(self, previous: Array) -> Array:
        """Give the new ones of the open rows their streams, given the id before each one's first step.

        Returns a mask of the rows whose stream has gone on to another episode.
        """
        rows, own = self.open, np.arange(len(self.open))
        before = _rows_ending_at(rows, previous)
        is_followed = np.zeros(len(rows), bool)
        is_followed[before[before >= 0]] = True
        streams = rows["stream"]
        resumed = np.flatnonzero((before < 0) & (previous >= 0))
        streams[resumed] = self._earlier_streams(previous[resumed])
        new = np.flatnonzero((before < 0) & (streams < 0))
        streams[new] = self._streams + np.arange(len(new))
        self._streams += len(new)
        oldest = np.where(before < 0, own, np.minimum(before, own))
        while ((further := oldest[oldest]) != oldest).any():  # each round goes twice as far back
            oldest = further
        rows["stream"] = streams[oldest]
        return is_followed

    def _earlier_streams(self, last_ids: Array) -> Array:
        """The streams of the episodes that ended at these ids, or -1. Most are among the newest rows."""
        streams = np.full(len(last_ids), -1)
        blocks = self._newest_first()
        with contextlib.suppress(DamageError):  # a damaged history must not keep steps from being committed
            while (streams < 0).any() and (rows := next(blocks, None)) is not None:
                found = _rows_ending_at(rows, last_ids)
                streams[found >= 0] = rows["stream"][found[found >= 0]]
        return streams

    def _newest_first(self) -> Iterator[Array]:
        yield from reversed(self.unwritten)
        yield from (rows for _, rows in self.file.blocks(0, self.rows, newest_first=True))

    def _may_go_on(self, stop: int, tokens: list[int]) -> Array:
        """A mask of the open rows whose writers are running, and have not ended them. See `Steps.is_open`."""
        last_ids, hints, layout = self.open["last_id"], self.open["check"], self._columns.layout
        chunks = last_ids // layout.split
        for chunk in distinct(chunks).tolist():
            some = last_ids[chunks == chunk]
            with contextlib.suppress(DamageError):  # the chunk has expired, so the hint stays as it was
                hints[chunks == chunk] = layout.stepped[NEXT].read_range(some.min(), some.max() + 1)[some - some.min()]
        may_go_on: Array = (-hints[:, None] == np.array(tokens, np.int64)).any(axis=1) | (hints >= stop) & bool(tokens)
        return may_go_on


def _rows_ending_at(rows: Array, last_ids: Array) -> Array:
    """For each id, the index of the row that has it as its last id, or -1."""
    if not len(rows):
        return np.full(len(last_ids), -1)
    known = np.ascontiguousarray(rows["last_id"])
    order = np.argsort(known)
    found = order.take(known.searchsorted(last_ids, sorter=order), mode="clip")
    return np.where((known[found] == last_ids) & (last_ids >= 0), found, -1)
