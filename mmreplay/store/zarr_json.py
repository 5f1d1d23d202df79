"""The zarr metadata, which follows from the metadata file and is rewritten at each commit.

It is spelled out here, and not asked of zarr-python, so that the format does not move with that library's defaults.
"""

import json
from typing import Any

from ..schema.field import BOOKKEEPING, INT64
from .layout import Column, Layout
from .meta import SCRATCH, Meta
from .system.folder import CONTROL, Folder

RESERVED_ATTRS = ("start", "stop")

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CODECS: dict[str | None, list[dict[str, Any]]] = {
    None: [],
    "zstd": [{"name": "zstd", "configuration": {"level": 3, "checksum": True}}],
    "lz4": [
        {
            "name": "blosc",
            "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle", "typesize": 1, "blocksize": 0},
        }
    ],
}
_FILL = {"b": False, "i": 0, "u": 0, "f": "NaN", "c": ["NaN", "NaN"], "U": ""}


def _array(column: Column, length: int, axis: str, taken: set[str]) -> dict[str, Any]:
    codecs: list[dict[str, Any]] = [_BYTES]
    if column.sharded:
        inner = [{"name": "vlen-utf8", "configuration": {}} if column.text else _BYTES, *_CODECS[column.codec]]
        shard = {
            "chunk_shape": [1, *column.shape],
            "codecs": inner,
            "index_codecs": [_BYTES],
            "index_location": "start",
        }
        codecs = [{"name": "sharding_indexed", "configuration": shard}]
    label = column.name.replace("/", ".")
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [length, *column.shape],
        "data_type": "string" if column.text else column.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [column.split, *column.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _FILL[column.dtype.kind],
        "codecs": codecs,
        "dimension_names": [axis, *(_unused(f"{label}_dim{i}", taken) for i in range(len(column.shape)))],
        "attributes": {},
    }


def _unused(name: str, taken: set[str]) -> str:
    """xarray takes an array that shares a dimension's name for its coordinate."""
    while name in taken:
        name += "_"
    return name


def documents(root: Folder, meta: Meta) -> dict[str, dict[str, Any]]:
    """What each node's zarr.json holds, by the node's path. The root, "", comes last."""
    taken = {part for name in meta.fields for part in name.split("/")}
    step = _unused("step", taken)
    placeholder = Column(root, CONTROL, 1, INT64)
    nodes = {CONTROL: _array(placeholder, 0, "nothing", taken)}
    if meta.fixed:
        layout = Layout(root, meta)
        for column in layout.stepped.values():
            nodes[column.name] = _array(column, meta.stop, step, taken)
        for pool in layout.pools:
            frames = pool.frames
            nodes[frames.name] = _array(frames, meta.stop * frames.width, _unused("frame", taken), taken)
            for name, field in pool.members.items():
                nodes[name]["attributes"] = {"frames": frames.name, "stack_axis": field.stack_axis}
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


def publish(root: Folder, meta: Meta) -> None:
    """Create the nodes' folders, and rewrite each zarr.json that is out of date."""
    for node, document in documents(root, meta).items():
        name, text = f"{node}/zarr.json".lstrip("/"), json.dumps(document).encode()
        if (old := root.read(name)) != text:
            if old is None and node:
                root.make_folder(node)
            # A field's folder may be a link to another disk, from which the control folder is out of reach.
            with root.creating(name, None if node else SCRATCH) as file:
                file.write(text, 0)
                file.sync()
            if old is None or not node:
                root.sync(node)
