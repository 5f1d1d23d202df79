"""Reading and checking *old files*: the files that the original hand-written classes saved."""

import collections
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._util.arguments import whole_number
from .._util.arrays import Array
from ..errors import DatasetError, SchemaError
from ..schema.values import as_array
from ._pickles import load_joblib, load_npy, load_pickle, reading

TENSOR_FILES = {name: f"{name}_imitations.dat" for name in ("state", "action", "reward", "next_state", "mask")}
OFFLINE_KEYS = ("state", "action", "reward", "nstate", "done")

_TUPLE_STEP_LENGTH = 5  # state, action, reward, next state, done
_KEYED_STEP_LENGTH = 4  # state, action, next state, done


class Ring(NamedTuple):
    """The contents of a saved ring buffer."""

    steps: list[Any]
    """The steps as tuples, oldest first."""
    capacity: int | None
    pushes: int
    """How many steps were ever added. If the file does not say, a number that puts the steps in the same slots."""
    split: int | None = None


@contextlib.contextmanager
def storing_steps_of(source: object) -> Iterator[None]:
    """If the steps that were read from the old files `source` cannot be stored, raise a `DatasetError` naming those."""
    try:
        yield
    except SchemaError as error:
        raise DatasetError(f"cannot load {source}: {error}") from None


def _require_dict(loaded: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(loaded, dict):
        raise DatasetError(f"it holds a {type(loaded).__name__}, expected a dict of {list(keys)}")
    if missing := [key for key in keys if key not in loaded]:
        raise DatasetError(f"it lacks {missing}: got the keys {list(loaded)!r:.200}, expected {list(keys)}")
    return loaded


def _require_tuples(steps: Any, length: int) -> list[Any]:
    for step in steps:
        if not isinstance(step, tuple | list) or len(step) != length:
            raise DatasetError(f"it has the step {step!r:.60}, expected a tuple of {length} values")
    return list(steps)


def _split_files(body: str, ext: str) -> dict[int, Path]:
    """Find the files `{body}_{i}.{ext}`. Returns their paths by `i`, in ascending order."""
    prefix = Path(f"{body}_")
    if not prefix.parent.is_dir():
        return {}
    pattern = re.compile(rf"{re.escape(prefix.name)}(0|[1-9]\d*)\.{re.escape(ext)}")
    matches = {path: pattern.fullmatch(path.name) for path in prefix.parent.iterdir()}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))


def _read_split_file(path: Path, trust: bool) -> dict[str, Any]:
    """One file's dict. "buffer" has the slots from "start_buffer" on, and "num" counts the pushes when it was saved."""
    loaded = load_joblib(path, trust)
    with reading(path):
        part = _require_dict(loaded, ("buffer", "start_buffer", "num", "capacity", "split"))
        part["buffer"] = _require_tuples(part["buffer"], _TUPLE_STEP_LENGTH)
        for key, least in (("num", 0), ("capacity", 1), ("split", 1)):
            part[key] = whole_number(part[key], key, least)
    return part


def _pushes_at_last_change(start: int, stop: int, pushes: int, capacity: int) -> int:
    """How many pushes there had been when a slot in `range(start, stop)` was last written, out of `pushes` in all."""
    newest_slot = (pushes - 1) % capacity
    if start <= newest_slot < stop:
        return pushes
    return pushes - (pushes - stop) % capacity


def read_split(body: str, ext: str, trust: bool) -> Ring:
    """Read the files `{body}_{i}.{ext}` of the split interface, and check that they make up one complete save."""
    files = _split_files(body, ext)
    if not files:
        raise FileNotFoundError(f"there is no checkpoint {body}.{ext}, and no old file {body}_0.{ext}")
    parts = {number: _read_split_file(path, trust) for number, path in files.items()}
    # A save may skip the files whose slots have not changed, which then keep a lower "num".
    newest = max(parts.values(), key=lambda part: part["num"])
    pushes, capacity, split = newest["num"], newest["capacity"], newest["split"]
    count = min(pushes, capacity)
    slots = []
    for number, start in enumerate(range(0, count, split)):
        if number not in parts:
            raise DatasetError(f"{body}_{number}.{ext} is missing, expected a file for each {split} of {count} steps")
        part = parts[number]
        stop = min(count, start + split)
        got = (part["capacity"], part["split"], part["start_buffer"], len(part["buffer"]))
        expected = (capacity, split, start, stop - start)
        if got != expected:
            raise DatasetError(
                f"{files[number]} belongs to another save: its capacity, split, first slot and number of steps are "
                f"{got}, expected {expected}"
            )
        changed = _pushes_at_last_change(start, stop, pushes, capacity)
        if part["num"] < changed:
            raise DatasetError(f"{files[number]} is out of date: it has num={part['num']}, expected {changed} or more")
        slots += part["buffer"]
    oldest = pushes % capacity if pushes > capacity else 0
    return Ring(slots[oldest:] + slots[:oldest], capacity, pushes, split)


def read_seeded(path: Path, trust: bool) -> list[Any]:
    """Read a file of the seeded interface. The steps are in the order of their slots, as it has no position."""
    loaded = load_pickle(path, trust)
    with reading(path):
        if not isinstance(loaded, list | collections.deque):
            raise DatasetError(f"it holds a {type(loaded).__name__}, expected a list of steps")
        return _require_tuples(loaded, _TUPLE_STEP_LENGTH)


def read_keyed(path: Path, trust: bool) -> Ring:
    """Read a file of the keyed interface."""
    loaded = load_pickle(path, trust)
    with reading(path):
        saved = _require_dict(loaded, ("capacity", "position", "buffer"))
        slots = _require_tuples(saved["buffer"], _KEYED_STEP_LENGTH)
        for step in slots:
            if not isinstance(step[0], dict) or not isinstance(step[2], dict):
                raise DatasetError(f"it has the step {step!r:.60}, expected dicts as its states")
        capacity = None if saved["capacity"] is None else whole_number(saved["capacity"], "capacity")
        if capacity is None or len(slots) < capacity:
            return Ring(slots, capacity, len(slots))
        oldest = whole_number(saved["position"], "position", 0)
        if len(slots) > capacity or oldest > capacity:
            raise DatasetError(f"it has {len(slots)} steps and position {oldest}, expected at most {capacity} for both")
        return Ring(slots[oldest:] + slots[:oldest], capacity, capacity + oldest)


def _require_row_per_step(path: Path, columns: dict[str, Array]) -> None:
    """Raise `DatasetError` unless all the arrays hold real numbers, and have the same length."""
    for name, rows in columns.items():
        if rows.dtype.kind not in "biuf" or not rows.ndim:
            raise DatasetError(
                f"{name!r} in {path} is {rows.dtype} {rows.shape}, expected a row of numbers for each step"
            )
    lengths = {name: len(rows) for name, rows in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DatasetError(f"the arrays in {path} have the lengths {lengths}, expected the same length for all")


def read_tensor(folder: Path, trust: bool) -> dict[str, Array]:
    """Read the files of the tensor interface.

    The rows are in the order of their slots. Rows at the end that are zero in every file count as unused, and are
    left out.
    """
    if missing := [file for file in TENSOR_FILES.values() if not (folder / file).exists()]:
        raise DatasetError(f"{missing} are missing from {folder}, expected all of {list(TENSOR_FILES.values())}")
    columns = {}
    for name, file in TENSOR_FILES.items():
        loaded = load_pickle(folder / file, trust)
        with reading(folder / file):
            columns[name] = as_array(name, loaded)
    _require_row_per_step(folder, columns)
    is_nonzero = [rows.any(axis=tuple(range(1, rows.ndim))) for rows in columns.values()]
    used = np.flatnonzero(np.any(is_nonzero, axis=0))
    count = used[-1] + 1 if len(used) else 0
    return {name: rows[:count] for name, rows in columns.items()}


def read_offline(path: Path, trust: bool, keys: tuple[str, ...] = OFFLINE_KEYS) -> dict[str, Any]:
    """Read the dict in a file of the offline interface. Each of `keys` is made an array with a row for each step."""
    loaded = load_npy(path, trust)
    with reading(path):
        saved = _require_dict(loaded, keys)
        columns = {name: as_array(name, saved[name]) for name in keys}
    _require_row_per_step(path, columns)
    return {**saved, **columns}
