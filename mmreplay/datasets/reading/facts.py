"""Turning what a dataset says about an episode, such as whether it succeeded, into labels."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...buffer import ReplayBuffer
from ...errors import DatasetError, SchemaError
from ...internals import Internals
from ...schema.labels import HIDDEN, LARGEST_EXACT, as_labels, check_label_name
from ...store.log.labels import FINISHED_LABEL, Entries
from .names import Naming
from .options import Options
from .source import Source, SourceBlock

_LONGEST_TEXT = 4096  # labels are kept in memory, and shown in tables


class Labeller:
    """Labels the episodes of a new store as they end. With `finishes`, those that no flag ends count as finished."""

    def __init__(self, source: Source, naming: Naming, options: Options, *, finishes: bool) -> None:
        self._options, self._finishes = options, finishes
        self._label_keys, self._is_export = naming.label_keys, source.marker is not None
        self._types: dict[str, type] = {}

    def note_names(self, block: SourceBlock) -> None:
        """Tell the options the names of a block's facts, so that `rename=` and `exclude=` can be checked."""
        if block.facts is not None:
            for facts in block.facts[np.append(True, block.last[:-1])]:
                for name, _ in _flat(facts or {}):
                    self._options.wants(name)
        for label in self._label_keys.values():
            self._options.wants(label)

    def labels_at(self, block: SourceBlock, row: int) -> dict[str, Any]:
        """The labels that a step gives to its episode."""
        facts = dict(block.facts[row] or {}) if block.facts is not None else {}
        for key, label in self._label_keys.items():
            if block.fields[key].ndim == 1:
                facts[label] = block.fields[key][row]
        labels: dict[str, Any] = {}
        fact_names: dict[str, str] = {}
        for name, fact in _flat(facts):
            value = self._plain(name, fact) if self._options.wants(name) else None
            if value is None or value == "" or value != value:  # the last is NaN
                continue
            label = self._label_for(name)
            if fact_names.setdefault(label, name) != name:
                raise DatasetError(
                    f"both {fact_names[label]!r} and {name!r} would become the label {label!r}; see rename=, exclude="
                )
            labels[label] = self._typed(name, label, value)
        return labels

    def _plain(self, name: str, value: Any) -> Any:
        """A bool, a number, text, or None. Lists become JSON, and times and integers too large for a float, text."""
        if isinstance(value, np.ndarray) and value.size > _LONGEST_TEXT:
            self._options.leave_out(name, f"it has {value.size:,} values, which is too many for a label")
            return None
        if isinstance(value, np.ndarray | np.generic):
            value = value.item() if value.size == 1 else value.tolist()
        if isinstance(value, bytes):
            value = value.decode(errors="backslashreplace")
        if isinstance(value, int) and abs(value) > LARGEST_EXACT:
            value = str(value)
        if isinstance(value, list | tuple):
            value = json.dumps(value, default=str)
        if value is not None and not isinstance(value, bool | int | float):
            value = str(value)
        if isinstance(value, str) and len(value) > _LONGEST_TEXT and not self._is_export:
            self._options.leave_out(name, f"it has over {_LONGEST_TEXT:,} characters, which is too many for a label")
            return None
        return value

    def _label_for(self, name: str) -> str:
        label = (self._options.renamed(name) or name).replace("/", ".").strip()
        try:
            return f"source_{label}" if label == HIDDEN else check_label_name(label)
        except SchemaError:
            return check_label_name(f"source_{label}")

    def _typed(self, name: str, label: str, value: Any) -> Any:
        """Convert the value to the type that the label's first value has fixed, if nothing is lost by that."""
        found = type(value) if isinstance(value, bool | str) else float
        expected = self._types.setdefault(label, found)
        fits = expected is str or (found is not str and (expected is float or value in (0, 1)))
        if not fits:
            raise DatasetError(
                f"an episode has {value!r:.60} for {name!r}, but an earlier one has a "
                f"{'bool' if expected is bool else 'number'}; exclude=[{name!r}] imports the rest"
            )
        return expected(value)

    def label(self, buf: ReplayBuffer, block: SourceBlock, ids: range, flags: list[str]) -> None:
        """Label the episodes that end in a block, which has just been stored at `ids`. `flags` are the store's ends."""
        has_facts = block.facts is not None or bool(self._label_keys)
        if not has_facts and not self._finishes:
            return
        last_rows = np.flatnonzero(block.last)
        last_rows = last_rows[ids.start + last_rows >= buf.start]  # the others have expired already
        if not len(last_rows):
            return
        episodes = buf.links(ids.start + last_rows)["episode"]
        entries = self._entries(block, last_rows, episodes) if has_facts else {}
        if self._finishes:
            is_flagged = np.zeros(len(last_rows), bool)
            for flag in flags:
                if flag in block.fields:
                    is_flagged |= block.fields[flag][last_rows].reshape(len(last_rows), -1).all(axis=1)
            finished = episodes[~is_flagged]
            if len(finished):
                entries[FINISHED_LABEL] = Entries(finished, np.ones(len(finished), bool))
        if entries:
            Internals(buf).label(entries)

    def _entries(self, block: SourceBlock, last_rows: Array, episodes: Array) -> dict[str, Entries]:
        by_label: dict[str, dict[int, Any]] = {}
        for episode, row in zip(episodes.tolist(), last_rows.tolist(), strict=True):
            for label, value in self.labels_at(block, row).items():
                by_label.setdefault(label, {})[episode] = value
        entries = {}
        for label, by_episode in by_label.items():
            values = as_labels({label: list(by_episode.values())}, (len(by_episode),))[label]
            entries[label] = Entries(np.array(list(by_episode)), values)
        return entries


def _flat(facts: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in facts.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{above}{name}/")
        else:
            yield f"{above}{name}", value
