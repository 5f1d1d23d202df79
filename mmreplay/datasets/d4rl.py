"""The format of D4RL and of d3rlpy 1: one HDF5 file, whose arrays have a row for each step."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..errors import DatasetError
from ..schema.field import Field
from ..schema.kinds import kind_of
from . import tianshou
from .export import Export
from .marker import FLAGS, MARKER, Marker
from .reading import hdf5
from .reading.files import starts_with
from .reading.flat_names import top_level, with_top_renamed
from .reading.layout import Contents, array_source
from .reading.names import field_names
from .reading.options import Options
from .reading.source import Source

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
    if "episode_0" in file and path.name == "main_data.hdf5":
        raise DatasetError("it is Minari's main_data.hdf5, but the metadata.json that belongs beside it is missing")
    if tianshou.is_buffer(file):  # its arrays would pass for D4RL's, with the empty slots as steps
        return tianshou.read(path, options, stack)
    values = hdf5.attributes(file)
    contents = Contents({}, values, Marker.loads(values.pop(MARKER, None)))
    for name, dataset in hdf5.datasets_in(file, options).items():
        if not dataset.shape:
            values[name] = hdf5.value_of(dataset)
        elif contents.marker or not name.startswith("metadata/"):
            contents.arrays[name] = hdf5.source_array(name, dataset)
        else:
            options.left_out[name] = "it is metadata, such as a policy's weights"
    source = array_source(path, [path], lambda *_: contents, options)
    source.is_quick_to_reread = True
    fields = [*field_names(list(contents.arrays), options, source).values(), *options.join]
    if not contents.marker and not {"obs", "action"} & set(map(top_level, fields)):
        raise DatasetError(
            f"it has the arrays {list(contents.arrays)[:10]}, expected {list(_ARRAY_NAMES.values())}; see rename="
        )
    return source


def write(export: Export, path: Path) -> None:
    """Write an array for each field, under D4RL's name for it if there is one."""
    export.require("D4RL", "obs", "action", "reward")
    export.warn_of_labels("D4RL")
    marker = export.marker(lambda field: with_top_renamed(field, _ARRAY_NAMES), flagged=True)
    with hdf5.open_file(path, "w") as file:
        file.attrs[MARKER] = marker.dumps()
        if not export.count:
            for name, field in marker.names.items():
                kind = kind_of(Field((), bool) if field in FLAGS else export.schema[field])
                hdf5.write_rows(file, name, 0, 0, np.empty((0, *kind.shape), kind.dtype))
        at = 0
        for rows, last in export.flagged_blocks():
            for name, field in marker.names.items():
                hdf5.write_rows(file, name, export.count, at, rows[field])
            at += len(last)
