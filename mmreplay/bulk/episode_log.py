"""Carrying labels and history into a copy, in which every episode has new ids."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .._util.arrays import NO_IDS, Array, is_among
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..internals import Internals
from ..sampling.table import Table
from ..schema.labels import HIDDEN, UNSET, type_of
from ..store.log import history
from ..store.log.labels import FINISHED_LABEL, Entries, latest
from ..store.log.parts import CUT_SHORT, OPEN
from ..store.log.state import HistoryState


def require_same_label_types(buffers: list[ReplayBuffer]) -> None:
    first_with: dict[str, ReplayBuffer] = {}
    for buf in buffers:
        for name, kind in buf.labels.items():
            if (expected := first_with.setdefault(name, buf).labels[name]) != kind:
                raise SchemaError(
                    f"label {name!r} has the type {kind} in {buf.path}, but {expected} in {first_with[name].path}; "
                    "a merge needs one type for each name"
                )


@dataclass
class _Past:
    """The history of one source."""

    state: HistoryState | None
    rows: Array
    copied: Entries
    """The first id of each of its episodes in the copy, with that in the source as the value."""
    is_whole_here: Array
    """For each of `rows`: whether the copy has all that was live of it, as one episode."""
    gone: Array
    """A mask of the `rows` that have no live step, and that the copy is to keep."""
    labels: dict[str, Array]
    """Of those that are gone."""
    new_names: Mapping[str, str]


class LogCopy:
    """Call `begin`, `note` and `end` for each source, and then `finish`."""

    def __init__(self, target: ReplayBuffer) -> None:
        self._target, self._pasts = target, list[_Past]()

    def begin(self, source: ReplayBuffer, damaged: Collection[str | None]) -> None:
        """`damaged` names the parts of the source that are to be left out: "labels" or "history"."""
        self._source, self._copied, self._first_copied = source, [Entries(NO_IDS, NO_IDS)], [Entries(NO_IDS, NO_IDS)]
        self._has_labels = bool(source.labels) and "labels" not in damaged
        self.is_needed = self._has_labels or self._target.history
        no_history = None, np.empty(0, history.row_dtype(HistoryState()))
        self._history = Internals(source).history() if source.history and "history" not in damaged else no_history
        self._start = source.start

    def labels(self, first_ids: Array) -> dict[str, Array]:
        """The source's labels of these episodes."""
        return Internals(self._source).labels(first_ids) if self._has_labels else {}

    def note(self, new_ids: range, first_ids: Array) -> None:
        """Steps have been copied, and are live in the copy. `first_ids` has the episode of each in the source."""
        if self.is_needed:
            episodes = self._target.links(new_ids)["episode"]
            lasts = np.flatnonzero((np.diff(episodes, append=-1) != 0) | (np.diff(first_ids, append=-1) != 0))
            pairs = Entries(episodes[lasts], first_ids[lasts])
            self._copied.append(latest([pairs]))
            self._first_copied.append(latest([Entries(pairs.episodes[::-1], pairs.values[::-1])]))

    def end(self, table: Table, new_names: Mapping[str, str], *, with_expired: bool) -> None:
        """`table` has the episodes that were copied."""
        if not self.is_needed:
            return
        copied = latest(self._copied)
        self._put_labels(copied.episodes, self.labels(copied.values))
        if self._target.history:
            state, rows = self._history
            gone = (rows["last_id"] < self._start) & ~is_among(rows["first_id"], table["first_id"]) & with_expired
            labels = self.labels(rows["first_id"][gone])
            if HIDDEN in labels:
                labels, gone[gone] = {name: some[~labels[HIDDEN]] for name, some in labels.items()}, ~labels[HIDDEN]
            is_whole_here = is_among(rows["first_id"], self._unchanged(copied))
            is_whole_here &= is_among(rows["last_id"], np.sort(table["last_id"]))  # or it has grown in the meantime
            self._pasts.append(_Past(state, rows, copied, is_whole_here, gone, labels, new_names))

    def _unchanged(self, copied: Entries) -> Array:
        """The sorted episodes of the source that new ends have neither split nor joined to another."""
        firsts = latest(self._first_copied[::-1]).values
        is_joined = firsts != copied.values
        episodes, pieces = np.unique(copied.values, return_counts=True)
        return np.setdiff1d(episodes[pieces == 1], np.concatenate([firsts[is_joined], copied.values[is_joined]]))

    def _put_labels(self, first_ids: Array, labels: Mapping[str, Array]) -> None:
        entries = {}
        for name, values in labels.items():
            if name != HIDDEN:
                is_set = (values != UNSET[type_of(values)]) & (values == values)
                entries[name] = Entries(first_ids, values).pick(is_set)
        if any(name != FINISHED_LABEL or len(some.episodes) for name, some in entries.items()):
            Internals(self._target).label(entries)

    def finish(self) -> None:
        """Give the copy's own history the streams and times of its sources, and put the expired episodes before it.

        Those get negative ids, in their old order and spacing.
        """
        if not self._pasts:
            return
        self._target.flush()
        state, own = Internals(self._target).history()
        if state.shapes is None:  # no step was copied
            past = next((past for past in self._pasts if past.state and past.state.shapes is not None), None)
            state = _renamed(past.state, past.new_names) if past and past.state else state
            own = np.empty(0, history.row_dtype(state))
        own["time"], streams, earlier = np.nan, 0, []
        for past in self._pasts:
            shapes = _renamed(past.state, past.new_names).shapes if past.state else None
            has_same_reward = bool(shapes) and shapes == state.shapes
            places = own["first_id"].searchsorted(past.copied.episodes)
            if past.state:
                _take_over(own, places, past, has_same_reward)
            else:
                own["stream"][places] = np.unique(own["stream"][places], return_inverse=True)[1]
            earlier.append(_converted(past.rows[past.gone], own.dtype, has_same_reward))
            count = past.state.streams if past.state else int(own["stream"][places].max(initial=-1)) + 1
            own["stream"][places] += streams
            earlier[-1]["stream"] += streams
            streams += count
        oldest = 0
        for past, rows in zip(self._pasts[::-1], earlier[::-1], strict=True):
            if len(rows):
                shift = oldest - 1 - rows["last_id"].max()
                rows["first_id"] += shift
                rows["last_id"] += shift
                oldest = rows["first_id"].min()
                self._put_labels(rows["first_id"], past.labels)
        Internals(self._target).replace_history(replace(state, streams=streams), np.concatenate([*earlier, own]))


def _renamed(state: HistoryState, new_names: Mapping[str, str]) -> HistoryState:
    """The state with the new names of its reward's fields. It has no reward if one of them is not copied."""
    old = state.shapes or {}
    if not old or not state.reward or not old.keys() <= new_names.keys():
        return replace(state, reward=None, shapes={})
    first = next(iter(old))
    reward = new_names[first].removesuffix(first.removeprefix(state.reward))
    return replace(state, reward=reward, shapes={new_names[name]: shape for name, shape in old.items()})


def _take_over(own: Array, places: Array, past: _Past, has_same_reward: bool) -> None:
    """Change the rows `places` of the copy's history by those of the same episodes in the source's."""
    sources = past.rows["first_id"].searchsorted(past.copied.values)
    old = past.rows[sources]
    own["stream"][places], own["time"][places] = old["stream"], old["time"]
    has_lost_steps = (own["whole"][places] == history.PARTIAL) & (old["whole"] != history.PARTIAL)
    mended = has_lost_steps & past.is_whole_here[sources]
    own["length"][places[mended]], own["whole"][places[mended]] = old["length"][mended], history.WHOLE_BEFORE_COPY
    own["return"][places[mended]] = old["return"][mended] if has_same_reward else np.nan


def _converted(rows: Array, dtype: np.dtype[np.void], has_same_reward: bool) -> Array:
    """Rows of another history, with none open. Returns are NaN if the copy has another reward."""
    new = np.zeros(len(rows), dtype)
    for name in dtype.names or ():
        new[name] = rows[name] if name != "return" or has_same_reward else np.nan
    new["end"][new["end"] == OPEN] = CUT_SHORT
    return new
