"""The format of D4RL and of d3rlpy 1: one HDF5 file, whose arrays have a row for each step."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..errors import DatasetError
from . import hdf5
from .arrays import field_names, read_arrays
from .export import Export
from .source import MARKER, Marker, Options, Source, starts_with, top_level, with_top_renamed

_ARRAY_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def detect(path: Path) -> bool:
    """Whether `path` is an HDF5 file."""
    return starts_with(path, hdf5.MAGIC)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file. Single values become notes. Arrays under "metadata/" are a policy's weights, and are left out."""
    file = stack.enter_context(hdf5.open_file(path))
    if "episode_0" in file:
        raise DatasetError("it is Minari's main_data.hdf5, but the metadata.json that belongs beside it is missing")
    marker = Marker.loads(file.attrs.get(MARKER))
    columns, attrs = {}, {}
    for name, array in hdf5.arrays_in(file).items():
        if marker or (array.shape and not name.startswith("metadata/")):
            columns[name] = hdf5.column(array)
        elif array.shape == ():
            attrs[name] = np.asarray(hdf5.decoded(array)[()]).tolist()
    if marker is None:
        tops = {top_level(field) for field in field_names(columns, options, None).values()}
        if "obs" not in tops and "action" not in tops:
            raise DatasetError(
                f"it has the arrays {list(columns)[:10]}, expected {list(_ARRAY_NAMES.values())}; see rename="
            )
    source = read_arrays(columns, options, marker)
    source.attrs.update(attrs)
    return source


def write(export: Export, path: Path) -> None:
    """Write an array for each field, under D4RL's name for it if there is one."""
    export.require("D4RL", "obs", "action", "reward")
    marker = export.marker(lambda field: with_top_renamed(field, _ARRAY_NAMES), flagged=True)
    with hdf5.open_file(path, "w") as file:
        file.attrs[MARKER] = marker.dumps()
        at = 0
        for rows, last in export.flagged_blocks():
            for name, field in marker.names.items():
                hdf5.write_rows(file, name, export.count, at, rows[field])
            at += len(last)
