"""The format of robomimic, LIBERO and Isaac Lab: one HDF5 file, with a group "data/demo_7" for each episode."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DatasetError
from .reading import hdf5
from .reading.arrays import count_rows, read_run, with_raw_flag
from .reading.files import files_at, origin_of, within
from .reading.options import Options
from .reading.source import Source, SourceArray, SourceBlock

_PREFIX = "demo_"
_LIBERO_TASK = "problem_info"


def detect(path: Path) -> bool:
    """Whether `path` is such a file, or a folder of LIBERO's. A folder of robomimic's repeats the same episodes."""

    def has_demos(file: Any) -> bool:
        return hdf5.has_numbered(file.get("data"), _PREFIX) and (path.is_file() or _is_libero(file))

    return hdf5.is_file_with(path, has_demos)


def _is_libero(file: Any) -> bool:
    """Whether LIBERO's own script wrote the file. Its raw recordings, and others' replays, lack these attributes."""
    attrs = file["data"].attrs
    return _LIBERO_TASK in attrs and "bddl_file_name" in attrs and "num_demos" in attrs


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. "dones" may be set at every successful step, so it ends no episode."""
    files = files_at(path, hdf5.SUFFIXES)
    with within(origin_of(files[0], path)), hdf5.open_file(files[0]) as first:
        if not hdf5.has_numbered(first.get("data"), _PREFIX):
            raise DatasetError("it has no groups such as data/demo_0")
        notes, is_libero = hdf5.attributes(first["data"]), _is_libero(first)

    def blocks() -> Iterator[SourceBlock]:
        for file in files:
            origin = origin_of(file, path)
            with within(origin), hdf5.open_file(file) as opened:
                for block in _demos(opened, options, {"file": file.stem} if len(files) > 1 else {}):
                    yield block._replace(origin=f"{block.origin} of {origin}" if origin else block.origin)

    source = Source(blocks(), episodes="at the end of each demonstration", finished=True)
    if len(files) == 1:
        source.attrs = notes
        source.total = notes.get("total") if options.episodes is None else None
    if is_libero:  # it records the observation after the action, but the simulator's state before it
        source.alignment, source.with_action = "action-before", ["states", "raw_dones"]
    return source


def _demos(file: Any, options: Options, common: dict[str, Any]) -> Iterator[SourceBlock]:
    data = file["data"]
    keys = hdf5.numbered(data, _PREFIX)
    masks = {name: set(names.asstr()[()]) for name, names in file.get("mask", {}).items()}
    if _LIBERO_TASK in data.attrs:
        task = json.loads(data.attrs[_LIBERO_TASK]).get("language_instruction", "")
        common = {**common, "task": "".join(task).strip('"')}
    for key in map(keys.__getitem__, options.pick(keys)):
        with within(key):
            arrays, facts = hdf5.contents_of(data[key], options)
            count = count_rows(arrays, options)
            for name, array in arrays.items():
                if array.shape[0] == 1 and options.meaning(name) is None:  # such as Isaac Lab's initial state
                    arrays[name] = SourceArray.of(np.broadcast_to(array.whole(), (count, *array.shape[1:])))
        facts.pop("num_samples", None)
        facts |= common | {name: key in members for name, members in masks.items()}
        yield from read_run(with_raw_flag(arrays, "dones", options), options, facts, key)
