"""The files that the original classes wrote, checked, and with the oldest step first."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DatasetError
from ..schema.field import Array, whole_number
from ..schema.values import as_array
from ._pickles import load_joblib, load_npy, load_pickle, reading

TENSOR_FILES = {name: f"{name}_imitations.dat" for name in ("state", "action", "reward", "next_state", "mask")}
OFFLINE_KEYS = ("state", "action", "reward", "nstate", "done")


class Ring(NamedTuple):
    steps: list[Any]
    capacity: int | None
    pushes: int
    """How many steps were ever added, or a number that gives the same ring slots."""
    split: int | None = None


def _dict(found: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise DatasetError(f"it holds a {type(found).__name__}, expected a dict of {list(keys)}")
    if missing := [key for key in keys if key not in found]:
        raise DatasetError(f"it lacks {missing}: got the keys {list(found)!r:.200}, expected {list(keys)}")
    return found


def _tuples(steps: Any, width: int) -> list[Any]:
    for step in steps:
        if not isinstance(step, tuple | list) or len(step) != width:
            raise DatasetError(f"it has the step {step!r:.60}, expected a tuple of {width}")
    return list(steps)


def split_files(body: str, ext: str) -> dict[int, Path]:
    """The files `{body}_{i}.{ext}`, by `i`."""
    first = Path(f"{body}_")
    pattern = re.compile(rf"{re.escape(first.name)}(0|[1-9]\d*)\.{re.escape(ext)}")
    entries = first.parent.iterdir() if first.parent.is_dir() else ()
    return dict(sorted((int(match[1]), path) for path in entries if (match := pattern.fullmatch(path.name))))


def read_split(body: str, ext: str, trust: bool) -> Ring:
    if not (files := split_files(body, ext)):
        raise FileNotFoundError(f"there is no checkpoint {body}.{ext}, and no old file {body}_0.{ext}")
    parts = {}
    for number, path in files.items():
        found = load_joblib(path, trust)
        with reading(path):
            part = parts[number] = _dict(found, ("buffer", "start_buffer", "num", "capacity", "split"))
            part["buffer"] = _tuples(part["buffer"], 5)
            for key, least in (("num", 0), ("capacity", 1), ("split", 1)):
                part[key] = whole_number(part[key], key, least)
    newest = max(parts.values(), key=lambda part: part["num"])
    num, capacity, split = newest["num"], newest["capacity"], newest["split"]
    live, ring = min(num, capacity), []
    for number, lo in enumerate(range(0, live, split)):
        if number not in parts:
            raise DatasetError(f"{body}_{number}.{ext} is missing, expected a file for each {split} of {live} steps")
        part, hi = parts[number], min(live, lo + split)
        got = (part["capacity"], part["split"], part["start_buffer"], len(part["buffer"]))
        if got != (expected := (capacity, split, lo, hi - lo)):
            raise DatasetError(
                f"{files[number]} is of another save: its capacity, split, first slot and number of steps are {got}, "
                f"expected {expected}"
            )
        changed = num if lo <= (num - 1) % capacity < hi else num - (num - hi) % capacity
        if part["num"] < changed:
            raise DatasetError(f"{files[number]} is out of date: it has num={part['num']}, expected {changed} or more")
        ring += part["buffer"]
    oldest = num % capacity if num > capacity else 0
    return Ring(ring[oldest:] + ring[:oldest], capacity, num, split)


def read_keyed(path: Path, trust: bool) -> Ring:
    found = load_pickle(path, trust)
    with reading(path):
        found = _dict(found, ("capacity", "position", "buffer"))
        ring, capacity = _tuples(found["buffer"], 4), found["capacity"]
        for step in ring:
            if not isinstance(step[0], dict) or not isinstance(step[2], dict):
                raise DatasetError(f"it has the step {step!r:.60}, expected dicts as its states")
        if capacity is None or len(ring) < (capacity := whole_number(capacity, "capacity")):
            return Ring(ring, capacity, len(ring))
        oldest = whole_number(found["position"], "position", 0)
        if len(ring) > capacity or oldest > capacity:
            raise DatasetError(f"it has {len(ring)} steps and position {oldest}, expected at most {capacity} for both")
        return Ring(ring[oldest:] + ring[:oldest], capacity, capacity + oldest)


def _same_lengths(where: Path, columns: dict[str, Array]) -> None:
    for name, rows in columns.items():
        if rows.dtype.kind not in "biuf" or not rows.ndim:
            raise DatasetError(f"{name!r} in {where} is {rows.dtype} {rows.shape}, expected a row of numbers a step")
    if len(set((lengths := {name: len(rows) for name, rows in columns.items()}).values())) > 1:
        raise DatasetError(f"the arrays in {where} have the lengths {lengths}, expected one length")


def read_tensor(folder: Path, trust: bool) -> dict[str, Array]:
    """In slot order, less the unused rows at the end."""
    if missing := [file for file in TENSOR_FILES.values() if not (folder / file).exists()]:
        raise DatasetError(f"{missing} are missing from {folder}, expected all of {list(TENSOR_FILES.values())}")
    columns = {}
    for name, file in TENSOR_FILES.items():
        found = load_pickle(folder / file, trust)
        with reading(folder / file):
            columns[name] = as_array(name, found)
    _same_lengths(folder, columns)
    used = np.flatnonzero(np.any([rows.any(axis=tuple(range(1, rows.ndim))) for rows in columns.values()], axis=0))
    return {name: rows[: used[-1] + 1 if len(used) else 0] for name, rows in columns.items()}


def read_offline(path: Path, trust: bool, keys: tuple[str, ...] = OFFLINE_KEYS) -> dict[str, Any]:
    """The file's dict, in which each of `keys` is an array with a row a step."""
    found = load_npy(path, trust)
    with reading(path):
        columns = {name: as_array(name, _dict(found, keys)[name]) for name in keys}
    _same_lengths(path, columns)
    return {**found, **columns}
