"""Appending under a rate limit."""

from collections.abc import Callable
from typing import Any

from .._util.arrays import Array
from .._util.waiting import attempts
from .append import Appender, RetiredError
from .lead import Lead
from .locks import AppendLock
from .meta import Meta
from .page import SharedPage
from .stream_states import StreamStates
from .system.folder import Folder


class LimitedAppender(Appender):
    """Counts its steps towards the lead, and waits, with no lock held, while that is too large."""

    def __init__(
        self, root: Folder, meta: Meta, page: SharedPage, lock: AppendLock, pace: Callable[[int], None], lead: Lead
    ) -> None:
        super().__init__(root, meta, page, lock, pace)
        self._lead, self._added, self._is_limited = lead, lead.added_cell, True
        self._first_counted = meta.start + lead.limit.min_steps  # the steps before this id are free
        self._added_before = 0  # the count, as it was when the append under way was admitted

    def append(self, states: StreamStates, owners: Array | None, rows: list[Any], ended: bytes) -> int:
        if self._encoder is None:  # being refused then changes nothing, so there is no need to look first
            first = Appender.append(self, states, owners, rows, ended)
        else:
            first = self._append_if_free(states, owners, rows, ended)
        if first >= 0:
            return first
        for _ in attempts(self._lead.limit.timeout, lambda: not self._lead.holds_writers()):
            if self._lock.closed or self.is_retired:  # the streams go on in the next session, or find the buffer closed
                self.is_retired = True
                raise RetiredError()
            if (first := self._append_if_free(states, owners, rows, ended)) >= 0:
                return first
            self._lead.note_waiting(to_write=True)
        raise self._lead.timeout_error("write to", "Nothing was stored; see whether a learner is running")

    def _append_if_free(self, states: StreamStates, owners: Array | None, rows: list[Any], ended: bytes) -> int:
        if self._cursor[0] >= self._first_counted and self._lead.holds_writers():
            return -1
        first = Appender.append(self, states, owners, rows.copy(), ended)  # which encodes its list in place
        if first < 0:  # another writer came first
            states.recent_frames.clear()  # they are of steps that were not stored
        return first

    def _admit(self, first: int, count: int) -> bool:
        if first < self._first_counted:
            count = max(0, first + count - self._first_counted)
        elif self._lead.holds_writers():
            return False
        self._added_before = added = self._added[0]
        self._added[0] = added + count
        return True

    def _abandon(self, first: int, states: StreamStates, owners: Array | None, before: bytes) -> None:
        if first >= 0:  # count only the steps that were stored
            self._added[0] = self._added_before + max(0, self._cursor[0] - max(first, self._first_counted))
        super()._abandon(first, states, owners, before)
