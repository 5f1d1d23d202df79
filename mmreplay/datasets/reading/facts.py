"""Turning what a dataset says about an episode, such as whether it succeeded, into labels."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...buffer import Internals, ReplayBuffer
from ...errors import DatasetError, SchemaError
from ...schema.field import Array
from ...schema.labels import HIDDEN, LARGEST_EXACT, as_labels, check_label_name
from ...store.log.labels import FINISHED, Entries
from .names import own_key
from .options import Options
from .source import Source, SourceBlock

_LONGEST_TEXT = 4096  # labels are kept in memory, and shown in tables
_TABLE_COLUMNS = {"success": "success", "is_success": "success", "task": "task"}


class Labeller:
    """Labels the episodes of a new store as they end."""

    def __init__(self, source: Source, options: Options, *, finishes: bool) -> None:
        self._source, self._options, self._finishes = source, options, finishes
        self._types: dict[str, type] = {}

    def note_names(self, block: SourceBlock) -> None:
        """Make the names of the facts in a block known to the options."""
        for facts in () if block.facts is None else filter(None, block.facts[np.append(True, block.last[:-1])]):
            for name, _ in _flat(facts):
                self._options.wants(name)
        for label in self._source.label_columns.values():
            self._options.wants(label)

    def labels_at(self, block: SourceBlock, row: int) -> dict[str, Any]:
        """The labels of the episode that a step belongs to."""
        facts = dict(block.facts[row] or {}) if block.facts is not None else {}
        for name, label in self._columns(block).items():
            facts[label] = block.fields[name][row]
        labels = {}
        for name, fact in _flat(facts):
            value = self._plain(name, fact) if self._options.wants(name) else None
            if value is not None and value == value and value != "":
                label = self._label_for(name)
                labels[label] = self._typed(name, label, value)
        return labels

    def _columns(self, block: SourceBlock) -> dict[str, str]:
        """The columns whose value at an episode's last step is a label. Only a table's own stay fields as well."""
        columns = {own_key(name): label for name, label in self._source.label_columns.items()}
        for name, label in _TABLE_COLUMNS.items() if self._source.is_table and not self._source.marker else ():
            name = f"next_{name}" if f"next_{name}" in block.fields else name
            if name in block.fields and block.fields[name].ndim == 1:
                columns[name] = label
        return columns

    def _plain(self, name: str, value: Any) -> Any:
        """A bool, a number or text. Lists become JSON, and integers that a float cannot hold become text."""
        if isinstance(value, np.ndarray) and value.size > _LONGEST_TEXT:
            return self._options.leave_out(name, f"it has {value.size:,} values, which is too many for a label")
        if isinstance(value, np.ndarray | np.generic):
            value = value.item() if value.size == 1 else value.tolist()
        if isinstance(value, bytes):
            value = value.decode(errors="backslashreplace")
        if isinstance(value, int) and abs(value) > LARGEST_EXACT:
            value = str(value)
        if value is not None and not isinstance(value, bool | int | float | str):
            value = json.dumps(value, default=str)
        if isinstance(value, str) and len(value) > _LONGEST_TEXT and not self._source.marker:
            return self._options.leave_out(name, f"it has over {_LONGEST_TEXT:,} letters, too many for a label")
        return value

    def _label_for(self, name: str) -> str:
        label = (self._options.renamed(name) or name).replace("/", ".").strip()
        try:
            return f"source_{label}" if label == HIDDEN else check_label_name(label)
        except SchemaError:
            return check_label_name(f"source_{label}")

    def _typed(self, name: str, label: str, value: Any) -> Any:
        """The value in the type that the label's first value has fixed."""
        found = type(value) if isinstance(value, bool | str) else float
        expected = self._types.setdefault(label, found)
        if expected is str or found is expected or (found is not str and (expected is float or value in (0, 1))):
            return expected(value)
        raise DatasetError(
            f"an episode has {value!r:.60} for {name!r}, but an earlier one has a "
            f"{'bool' if expected is bool else 'number'}; exclude=[{name!r}] imports the rest"
        )

    def fields(self, block: SourceBlock) -> dict[str, Array]:
        """The block's fields, without the columns that hold only labels."""
        unwanted = set(map(own_key, self._source.label_columns))
        return {name: rows for name, rows in block.fields.items() if name not in unwanted}

    def label(self, buf: ReplayBuffer, block: SourceBlock, ids: range, flags: list[str]) -> None:
        """Label the episodes that end in a block, which has just been stored at `ids`."""
        has_facts = block.facts is not None or self._columns(block)
        if not has_facts and not self._finishes:
            return
        rows = np.flatnonzero(block.last)
        rows = rows[ids.start + rows >= buf.start]
        episodes = buf.links(ids.start + rows)["episode"]
        found: dict[str, dict[int, Any]] = {}
        for episode, row in zip(episodes.tolist(), rows.tolist(), strict=True) if has_facts else ():
            for label, value in self.labels_at(block, row).items():
                found.setdefault(label, {})[episode] = value
        entries = {
            label: Entries(np.array(list(values)), as_labels({label: list(values.values())}, (len(values),))[label])
            for label, values in found.items()
        }
        unflagged = np.ones(len(rows), bool)
        for flag in [name for name in flags if name in block.fields and len(rows)]:
            unflagged &= ~block.fields[flag][rows].reshape(len(rows), -1).all(axis=1)
        if self._finishes and unflagged.any():
            entries[FINISHED] = Entries(episodes[unflagged], unflagged[unflagged])
        if entries:
            Internals(buf).label(entries)


def _flat(facts: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in facts.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{above}{name}/")
        else:
            yield f"{above}{name}", value
