"""The file of labels. docs/format.md describes its rows.

A piece records the steps' cursor at the time, and survives a crash only if all of those steps do. So a label cannot
land on a later episode that gets the same id.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, ends_of_runs
from ...schema.labels import MAX_TEXT_BYTES
from ..page import SharedPage
from ..system.folder import CONTROL, Folder, control
from .file import LogFile
from .state import LabelState, file_and_rows, label_cursor

FINISHED_LABEL = "end"
"""The key, beside the names of the labels, of a bool that says that an episode was ended with labels."""

_ROW = np.dtype([("kind", "<i8"), ("episode", "<i8"), ("value", "<i8")])
_TEXT, _LAST, _FINISHED = -1, -2, -3  # the kinds of rows. The labels have the kinds from 1 on, in their order
_TEXT_BYTES = 16  # in one row
_SIZE_BITS = 20  # the value of a text label has the size of the text, and above that its first row within the file
_PREFIX = "labels."


class Entries(NamedTuple):
    """Values of one label, and the first id of the episode of each."""

    episodes: Array
    values: Array

    def pick(self, index: Array) -> "Entries":
        return Entries(self.episodes[index], self.values[index])


def latest(parts: Iterable[Entries]) -> Entries:
    """The last value that each episode was given, sorted by episode."""
    entries = Entries(*map(np.concatenate, zip(*parts, strict=True)))
    if (entries.episodes[1:] > entries.episodes[:-1]).all():
        return entries
    order = np.argsort(entries.episodes, kind="stable")
    return entries.pick(order[ends_of_runs(entries.episodes[order])])


def label_file(root: Folder, number: int) -> LogFile:
    return LogFile(root, control(f"{_PREFIX}{number}"), "labels", _ROW, lambda rows: rows["kind"] == _LAST)


def remove_files(root: Folder, *, but: int | None) -> None:
    for name in root.names(CONTROL):
        if name.startswith(_PREFIX) and name != f"{_PREFIX}{but}":
            root.remove(control(name))


def _kinds(types: Mapping[str, str]) -> dict[str, int]:
    return {FINISHED_LABEL: _FINISHED, **{name: at for at, name in enumerate(types, 1)}}


def append(root: Folder, types: Mapping[str, str], cursor: int, labels: Mapping[str, Entries], step_stop: int) -> int:
    """Write one piece at the label cursor, and return the new one. `step_stop` is the cursor of the steps."""
    number, at = file_and_rows(cursor)
    kinds, parts = _kinds(types), list[Array]()
    for name, (episodes, values) in labels.items():
        if values.dtype == object:
            text_rows, values = _encode_text(values, at + sum(map(len, parts)))
            parts.append(text_rows)
        rows = np.empty((len(episodes), 3), np.int64)
        rows[:, 0], rows[:, 1] = kinds[name], episodes
        rows[:, 2] = values.view(np.int64 if values.itemsize > 1 else bool)
        parts.append(rows)
    parts.append(np.array([[_LAST, step_stop, 0]]))
    return label_cursor(number, label_file(root, number).append(at, np.concatenate(parts).view(_ROW).ravel()))


def _encode_text(values: Array, first_row: int) -> tuple[Array, Array]:
    """Rows that have each distinct text once, and for each value the number that refers to its text."""
    data, references = bytearray(), {}
    for text in dict.fromkeys(values.tolist()):
        encoded = text.encode()
        references[text] = (first_row + len(data) // _TEXT_BYTES) << _SIZE_BITS | len(encoded)
        data += encoded + bytes(-len(encoded) % _TEXT_BYTES)
    rows = np.full((len(data) // _TEXT_BYTES, 3), _TEXT)
    rows[:, 1:] = np.frombuffer(data, np.int64).reshape(-1, 2)
    return rows, np.fromiter(map(references.get, values.tolist()), np.int64, len(values))


def read(
    file: LogFile, types: Mapping[str, str], lo: int, hi: int, names: Iterable[str] | None = None
) -> dict[str, Entries]:
    """The entries in the rows `[lo, hi)`, which are whole pieces, oldest first. By default, those of all labels."""
    rows = file.read(lo, hi)
    row_kinds, kinds = np.ascontiguousarray(rows["kind"]), _kinds(types)
    if len(rows) and not (row_kinds.min() >= _FINISHED and row_kinds.max() <= len(types) and row_kinds.all()):
        raise file.damaged("has a row of an unknown kind")
    found = {}
    for name in kinds if names is None else names:
        at = np.flatnonzero(row_kinds == kinds[name])
        if len(at):
            kind, values = types.get(name, "bool"), rows["value"][at]
            if kind == "text":
                values = _decode_text(file, rows, lo, values)
            else:
                values = values != 0 if kind == "bool" else values.view(float)
            found[name] = Entries(rows["episode"][at], values)
    return found


def _decode_text(file: LogFile, rows: Array, first_row: int, references: Array) -> Array:
    distinct, places = np.unique(references, return_inverse=True)
    starts, sizes = (distinct >> _SIZE_BITS) - first_row, distinct % (1 << _SIZE_BITS)
    if starts.min() < 0 or sizes.max() > MAX_TEXT_BYTES or (starts + sizes / _TEXT_BYTES).max() > len(rows):
        raise file.damaged("refers to a text that it does not have")
    data = rows.view(np.int64).reshape(-1, 3)[:, 1:].tobytes()
    decode = functools.cache(bytes.decode)  # so that equal texts share their memory
    try:
        spans = zip((starts * _TEXT_BYTES).tolist(), sizes.tolist(), strict=True)
        texts = [decode(data[start : start + size]) for start, size in spans]
    except UnicodeDecodeError:
        raise file.damaged("has a text that is not UTF-8") from None
    values: Array = np.array(texts, object)[places]
    return values


def sound_cursor(root: Folder, state: LabelState, page: SharedPage, step_stop: int) -> int:
    """Where the labels end that survive, if the steps up to `step_stop` do. Use it only if no writer is running.

    As in `tail.sound_stop`, the cursor in the shared page serves only as an upper bound.
    """
    file = label_file(root, state.file)
    limit = page.label_cursor if page.last_cursor() >= 0 and page.label_cursor >= state.cursor else 1 << 62
    rows = file.read(state.rows, file.sound_until(state.rows, state.rows + limit - state.cursor))
    lasts = np.flatnonzero((rows["kind"] == _LAST) & (rows["episode"] <= step_stop))  # those cursors never fall
    return state.cursor + (int(lasts[-1]) + 1 if len(lasts) else 0)
