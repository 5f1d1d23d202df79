"""The streams of one writer, and the way from a caller's steps to the appender."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._util.arrays import Array, as_bytes
from ..errors import NotEnoughStepsError, SchemaError
from ..schema.flags import Flags
from ..schema.kinds import kind_of, step_bytes
from ..schema.leaves import leaves_of, parts_of
from ..schema.packing import Packer
from ..schema.plain import conform_steps
from ..schema.values import count_steps
from . import labelling
from .append import Appender, RetiredError
from .encodings.column import StoredRows
from .log.labels import FINISHED_LABEL, Entries
from .store import Store
from .stream_states import StreamStates

_MOST_PACKED_BYTES = 256 << 10  # packing copies the values, which for more than this costs more than it saves


class Streams:
    """`count` streams, numbered from 0. They start at the first step, and again after a fork, `clear` or `restore`."""

    _appender: Appender

    def __init__(self, store: Store, count: int) -> None:
        self._store, self._count = store, count
        self._session: object = object()  # the session in which the streams were started; at first, none
        self.lost_steps: dict[int, int] = {}
        """For `copy`: the streams whose first episode lacks its first steps, and how many it lacks."""
        self._unstored_after: dict[int, int] = {}  # by stream: an id after which an episode began, but got no step

    def add(self, step: Mapping[str, Any]) -> int:
        """Store a step of the only stream."""
        if self._session is not self._store.session:
            self._start(step, None)
        appender = self._appender
        try:
            rows, ended = self._pack(step) or self._packer.any_step(step)
            return appender.append(self._states, None, rows, ended)
        except SchemaError:
            if not appender.is_retired:
                raise
        self._follow_change()
        return self.add(step)

    def try_to_add_each(self, steps: Any, picked: Array | None) -> int:
        """Store a step of each stream, or of those `picked`, and return the first id.

        If the steps are not of the usual kinds, it stores nothing and returns -1. `append` takes any.
        """
        if self._session is not self._store.session or self._count > self._most_packed:
            return -1
        appender = self._appender
        packed = self._packer.steps(steps, self._count, picked)
        if not packed and (filled := self._packer.with_defaults(steps, (self._count,))):
            packed = self._packer.steps(filled, self._count, picked)
        try:
            return appender.append(self._states, picked, *packed) if packed else -1
        except RetiredError:
            return -1

    def extend(self, steps: Mapping[str, Any]) -> range:
        """Store consecutive steps of the only stream."""
        session, leaves = self._store.writing(), self.leaves_of(steps)
        count = count_steps(leaves)
        return self.append(leaves, np.zeros(count, np.int64)) if count else range(session.stop, session.stop)

    def leaves_of(self, steps: Any) -> dict[str, Any]:
        """Flatten several steps, for `append`."""
        return leaves_of(steps, many=True, first=not self._store.writing().stop)

    def append(self, leaves: Mapping[str, Any], owners: Array, cut: Array | None = None) -> range:
        """Store steps, given the number of each one's stream.

        The mask `cut` marks steps that end their episodes even though no flag says so.
        """
        count = len(owners)
        if self._session is not self._store.session:
            self._start(leaves, count)
        appender, states = self._appender, self._states
        try:
            packed = self._packer.steps(leaves, count, None) if count <= self._most_packed else None
            rows, flagged = packed or self._conform(leaves, count)
            ended = flagged if cut is None else (np.frombuffer(flagged, bool) | cut).tobytes()
            first = appender.append(states, owners, rows, ended)
        except SchemaError:
            if not appender.is_retired:
                raise
            self._follow_change()
            return self.append(leaves, owners, cut)
        if cut is not None:
            for number in set(owners[cut].tolist()):
                if not states.is_in_episode(number) and not flagged[states.last(number) - first]:
                    appender.end_episode(states, number)
        return range(first, first + count)

    def _conform(self, leaves: Mapping[str, Any], count: int) -> tuple[list[StoredRows], bytes]:
        block = conform_steps(leaves, self._appender.layout.fields, count)
        self._flags.warn_of_nan(block)
        rows: list[StoredRows] = [some if isinstance(some, list) else as_bytes(some) for some in block.values()]
        return rows, self._flags.ended(block, count).tobytes()

    def end_episodes(self, numbers: Iterable[int]) -> None:
        """End the open episodes of these streams."""
        self._store.require_open()
        if self._session is not self._store.session:
            return
        if self._appender.is_retired:
            self._follow_change()
        for number in numbers:
            if self._states.is_in_episode(number):
                self._appender.end_episode(self._states, number)

    def cut_after_lost_step(self) -> None:
        """End all episodes, since each stream has had a step that could not be stored."""
        if self._session is self._store.session:
            between = [number for number in range(self._count) if not self._states.is_in_episode(number)]
            self._unstored_after = {number: self._states.last(number) for number in between}
        self.end_episodes(range(self._count))

    def finish_episodes(self, numbers: list[int], labels: Mapping[str, Array]) -> None:
        """Give labels, with a value for each stream, to the latest episodes of these streams, and end them."""
        session = self._store.writing()
        episodes = [self._states.latest_episode(number) if self._session is session else -1 for number in numbers]
        if -1 in episodes:
            vector = self._count > 1
            who = f"environment {numbers[episodes.index(-1)]}" if vector else "this writer"
            mend = "pick the others with where=" if vector else "use `label` for an earlier episode"
            raise NotEnoughStepsError(
                f"got the labels {list(labels)}, but {who} has no episode yet in {self._store.path}; add a step "
                f"first, or {mend}. For the steps of another writer or a recorder, call its own `end_episode`"
            )
        if any(self._unstored_after.get(number) == self._states.last(number) for number in numbers):
            raise NotEnoughStepsError(
                f"got the labels {list(labels)} for an episode whose step could not be stored in {self._store.path}, "
                "so there is nothing to label. Use `label` for the episode before it"
            )
        first_ids = np.array(episodes, np.int64)
        entries = {name: Entries(first_ids, values) for name, values in labels.items()}
        labelling.label(session, {**entries, FINISHED_LABEL: Entries(first_ids, np.ones(len(first_ids), bool))})
        self.end_episodes(numbers)

    def _start(self, given: Any, count: int | None) -> None:
        """Start the streams. `given` is `count` flat steps, or for None one step, which fix a new store's schema."""
        session = self._store.writing()
        leaves = leaves_of(given, first=not session.stop) if count is None else given
        self._has_empty_dicts = count is None and len(parts_of(given)) > len(leaves)
        self._bind(session.appender(leaves, () if count is None else (count,)))
        self._states, self._session, self._unstored_after = StreamStates(self._count), session, {}
        while self.lost_steps:
            self._states.set_position(*self.lost_steps.popitem())

    def _follow_change(self) -> None:
        """Go on with the same episodes after a change in place."""
        session = self._store.writing()
        if self._session is session:  # otherwise they start again anyway
            self._states.recent_frames.clear()  # they may be of a step that was not stored
            self._bind(session.appender({}, ()))

    def _bind(self, appender: Appender) -> None:
        """The appender is set last, and callers read it first, so that it never gets rows of an older schema."""
        fields = appender.layout.fields
        self._flags = Flags(fields, appender.meta.ends or ())
        self._packer = Packer(fields, self._flags, has_empty_dicts=self._has_empty_dicts)
        self._pack = self._packer.step
        can_pack = all(kind_of(field).has_fixed_size for field in fields.values())
        self._most_packed = _MOST_PACKED_BYTES // step_bytes(fields) if can_pack else 0
        self._appender = appender
