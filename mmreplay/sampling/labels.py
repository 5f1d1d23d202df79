"""The labels of episodes, as a reader keeps them in memory."""

from collections.abc import Sequence

import numpy as np

from .._util.arrays import NO_IDS, Array
from ..schema.labels import DTYPES, UNSET
from ..store.log import labels
from ..store.log.labels import FINISHED_LABEL, Entries, latest
from ..store.log.state import file_and_rows
from ..store.reader import Reader

_MOST_RECENT = 2048


class ByEpisode:
    """A value of one type for any episode. Recent changes are kept apart, so that one does not move all the others."""

    def __init__(self, kind: str) -> None:
        self._unset, self._dtype = UNSET[kind], DTYPES[kind]
        self._older = self._recent = self._none = Entries(NO_IDS, np.empty(0, self._dtype))

    def set(self, entries: Entries) -> None:
        self._recent = latest([self._recent, entries])
        if len(self._recent.episodes) > _MOST_RECENT:
            self._older, self._recent = latest([self._older, self._recent]), self._none

    def get(self, first_ids: Array) -> Array:
        found = np.full(len(first_ids), self._unset, self._dtype)
        for episodes, values in (self._older, self._recent):
            if len(episodes):
                places = episodes.searchsorted(first_ids)
                is_set = episodes.take(places, mode="clip") == first_ids
                np.copyto(found, values.take(places, mode="clip"), where=is_set)
        return found


class Labels:
    """Some labels of a store, or all. It is for one `generation` of the reader, in which their names do not change."""

    def __init__(self, reader: Reader, names: Sequence[str] | None = None) -> None:
        self._reader = reader
        self.types = reader.meta.labels.types if reader.meta.labels else {}
        self.exist = reader.meta.labels is not None
        kinds = {**self.types, FINISHED_LABEL: "bool"}
        self._columns = {name: ByEpisode(kind) for name, kind in kinds.items() if names is None or name in names}
        self._file, self._cursor = file_and_rows(reader.label_cursor)[0], -1

    def is_outdated(self) -> bool:
        """Whether the file has been rewritten, so that these labels can no longer catch up."""
        return self.exist and file_and_rows(self._reader.label_cursor)[0] != self._file

    def catch_up(self) -> Array:
        """Read the new entries. Returns their episodes, of which some may repeat."""
        cursor = self._reader.label_cursor
        if cursor == self._cursor or not self.exist or not self._columns:
            return NO_IDS
        lo, hi = 0 if self._cursor < 0 else file_and_rows(self._cursor)[1], file_and_rows(cursor)[1]
        new = labels.read(labels.label_file(self._reader.source, self._file), self.types, lo, hi, self._columns)
        for name, entries in new.items():
            self._columns[name].set(entries)
        self._cursor = cursor
        return np.concatenate([NO_IDS, *(entries.episodes for entries in new.values())])

    def get(self, name: str, first_ids: Array) -> Array:
        return self._columns[name].get(first_ids)


def all_labels(reader: Reader) -> Labels:
    found = Labels(reader)
    found.catch_up()
    return found
