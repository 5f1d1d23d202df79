"""The zarr metadata, which follows from the metadata file and is rewritten at each commit.

It is spelled out here, and not left to zarr-python, so that the format does not change with that library's defaults.
"""

import json
from typing import Any

from .._util.arrays import INT64
from ..schema.names import BOOKKEEPING, unused_name
from .encodings.column import Column
from .encodings.raw import Raw
from .layout import Layout
from .meta import SCRATCH, Meta
from .system.folder import CONTROL, Folder

RESERVED_ATTRS = ("start", "stop")

# By numpy's kind of dtype. The last is for bfloat16, and has the bits of its NaN.
_FILL_VALUES = {"b": False, "i": 0, "u": 0, "f": "NaN", "c": ["NaN", "NaN"], "V": 0x7FC0}


def _array(column: Column, length: int, first_axis: str, taken: set[str]) -> dict[str, Any]:
    label, shape = column.name.replace("/", "."), column.zarr_shape
    data_type, attributes = column.zarr_type()
    # No axis may have the name of a field, or xarray would take that field for its coordinate.
    axes = [first_axis, *(unused_name(f"{label}_dim{at}", taken) for at in range(len(shape)))]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [length, *shape],
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [column.split, *shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "" if data_type in ("string", "bytes") else _FILL_VALUES[column.dtype.kind],
        "codecs": column.zarr_codecs(),
        "dimension_names": axes,
        "attributes": column.attributes | attributes,
    }


def documents(root: Folder, meta: Meta) -> dict[str, dict[str, Any]]:
    """What each node's zarr.json holds, by the node's path. The root, "", comes last."""
    taken = {part for name in meta.fields for part in name.split("/")}
    nodes = {CONTROL: _array(Raw(root, CONTROL, 1, INT64), 0, "nothing", taken)}
    for column in Layout(root, meta).columns if meta.fixed else ():
        first_axis = unused_name("step" if column.row_stops is None else "frame", taken)
        nodes[column.name] = _array(column, meta.stop * column.rows_per_step, first_axis, taken)
    group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
    groups = sorted({name[:at] for name in nodes for at, letter in enumerate(name) if letter == "/"} | {BOOKKEEPING})
    inline = {"kind": "inline", "must_understand": False}
    members = {**{name: {**group, "consolidated_metadata": {**inline, "metadata": {}}} for name in groups}, **nodes}
    top = {
        **group,
        "attributes": {**meta.attrs, "start": meta.start, "stop": meta.stop},
        "consolidated_metadata": {**inline, "metadata": dict(sorted(members.items()))},
    }
    return {**dict.fromkeys(groups, group), **nodes, "": top}


def publish(root: Folder, meta: Meta, only: str | None = None) -> None:
    """Create the nodes' folders, and rewrite each zarr.json that is out of date: that of all nodes, or `only` one."""
    nodes = documents(root, meta)
    for node, document in nodes.items() if only is None else [(only, nodes[only])]:
        name, text = f"{node}/zarr.json".lstrip("/"), json.dumps(document).encode()
        if (old := root.read(name)) != text:
            if old is None and node:
                root.make_folder(node)
            # A field's folder may be a link to another disk, and a rename cannot cross disks.
            with root.creating(name, None if node else SCRATCH) as file:
                file.write(text, 0)
                file.sync()
            if old is None or not node:
                root.sync(node)
