"""D4RL and d3rlpy 1: one HDF5 file of arrays with a row a step."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..errors import DatasetError
from . import hdf5
from .arrays import field_names, read_table
from .export import Export
from .source import MARKER, Marker, Options, Source, starts_with

_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def detect(path: Path) -> bool:
    return starts_with(path, hdf5.MAGIC)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    file = stack.enter_context(hdf5.open_file(path))
    if "episode_0" in file:
        raise DatasetError("it is Minari's main_data.hdf5, but the metadata.json that belongs beside it is missing")
    marker, columns, attrs = Marker.loads(file.attrs.get(MARKER)), {}, {}
    for name, dataset in hdf5.datasets(file).items():
        if marker or (dataset.shape and not name.startswith("metadata/")):
            columns[name] = hdf5.column(dataset)
        elif dataset.shape == ():  # larger metadata is a policy's weights
            attrs[name] = np.asarray(hdf5.readable(dataset)[()]).tolist()
    if not marker and not {"obs", "action"} & {
        name.split("/")[0] for name in field_names(columns, options, None).values()
    }:
        raise DatasetError(f"it has the arrays {list(columns)[:10]}, expected {list(_NAMES.values())}; see rename=")
    source = read_table(columns, options, marker)
    source.attrs.update(attrs)
    return source


def write(export: Export, path: Path) -> None:
    export.require("D4RL", "obs", "action", "reward")

    def name_of(field: str) -> str:
        group, slash, rest = field.partition("/")
        return _NAMES.get(group, group) + slash + rest

    marker, at = export.marker(name_of, flagged=True), 0
    with hdf5.open_file(path, "w") as file:
        file.attrs[MARKER] = marker.dumps()
        for rows, last in export.flagged_blocks():
            for name, field in marker.names.items():
                hdf5.store(file, name, export.count, at, rows[field])
            at += len(last)
