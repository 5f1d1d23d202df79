"""The streams of one writer, and the way from a caller's steps to the appender."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..schema.field import Array
from ..schema.flags import Flags
from ..schema.leaves import leaves_of, parts_of
from ..schema.packing import packer
from ..schema.values import conform_steps, count_steps
from .append import Appender
from .store import Store
from .stream import Stream


class Streams:
    """`count` streams, numbered from 0. They start at the first step, and again after a fork, `clear` or `restore`."""

    _appender: Appender

    def __init__(self, store: Store, count: int) -> None:
        self._store, self._count = store, count
        self._session: object = object()  # the session in which the streams were started; at first, none
        self._streams: list[Stream] = []
        self.lost_steps: dict[int, int] = {}
        """For `copy`: the streams whose first episode lacks its first steps, and how many it lacks."""

    def add(self, step: Mapping[str, Any]) -> int:
        """The fast path for a single step of stream 0. It writes the same bytes as `extend`."""
        if self._session is not self._store.session:
            self._start(step, None)
        rows, ended = self._pack(step)
        return self._appender.add(self._streams[0], rows, ended)

    def extend(self, steps: Mapping[str, Any]) -> range:
        """Store consecutive steps of stream 0."""
        session, leaves = self._store.writing(), self.leaves_of(steps)
        count = count_steps(leaves)
        return self.append(leaves, count, [0]) if count else range(session.stop, session.stop)

    def leaves_of(self, steps: Any) -> dict[str, Any]:
        """Flatten several steps, for `append`."""
        return leaves_of(steps, many=True, first=not self._store.writing().stop)

    def append(self, leaves: Mapping[str, Any], count: int, numbers: Sequence[int], cut: Array | None = None) -> range:
        """Store `count` steps. `numbers` has the stream of each step, or one stream for all.

        The mask `cut` marks steps that end their episodes even though no flag says so.
        """
        if self._session is not self._store.session:
            self._start(leaves, count)
        appender, streams = self._appender, [self._streams[number] for number in numbers]
        block = conform_steps(leaves, appender.layout.fields, count)
        self._flags.warn_of_nan(block)
        flagged = self._flags.ended(block, count)
        if cut is None:
            return appender.extend(streams, block, flagged)
        ids = appender.extend(streams, block, flagged | cut)
        for stream in dict.fromkeys(streams):
            if not stream.position and not flagged[stream.last - ids.start]:
                appender.end_episode(stream)
        return ids

    def end_episodes(self, numbers: Iterable[int]) -> None:
        """End the open episodes of these streams."""
        self._store.require_open()
        if self._session is not self._store.session:
            return
        for number in numbers:
            if self._streams[number].position:
                self._appender.end_episode(self._streams[number])

    def _start(self, given: Any, count: int | None) -> None:
        """Start the streams. `given` is `count` flat steps, or for None one step, which fix a new store's schema."""
        session = self._store.writing()
        leaves = leaves_of(given, first=not session.stop) if count is None else given
        self._appender = session.appender(leaves, () if count is None else (count,))
        fields = self._appender.layout.fields
        self._flags = Flags(fields, self._appender.meta.ends or ())
        self._pack = packer(fields, self._flags, skips_empty_dicts=count is None and len(parts_of(given)) > len(leaves))
        self._streams, self._session = [Stream() for _ in range(self._count)], session
        while self.lost_steps:
            number, lost = self.lost_steps.popitem()
            self._streams[number].resume(lost)
