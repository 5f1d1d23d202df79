"""Diffusion Policy: a zarr v2 group, often zipped, of data/<key> and meta/episode_ends."""

import math
import re
import shutil
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..bulk.blocks import block_rows
from ..errors import DatasetError
from ..schema.field import Array
from ..schema.kinds import Text, kind_of
from .arrays import read_table
from .export import Export
from .source import MARKER, Column, Marker, Options, Source, starts_with

_ENDS = "meta/episode_ends/"
_CHUNK = re.compile(r"(c[./])?\d+([./]\d+)*")


def _prefix(path: Path) -> str | None:
    """Where in a zip file the group lies."""
    with zipfile.ZipFile(path) as archive:
        found = {name[: name.index(_ENDS)] for name in archive.namelist() if _ENDS in name and "__MACOSX" not in name}
    if len(found) > 1:
        raise DatasetError(f"it holds several datasets, {sorted(found)}: unzip it, and pass one's path")
    return next(iter(found), None)


def detect(path: Path) -> bool:
    return (path / _ENDS).is_dir() or (starts_with(path, b"PK\x03\x04") and _prefix(path) is not None)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    import zarr

    if path.is_dir():
        group = zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r", use_consolidated=False)
    else:
        store = stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
        group = zarr.open_group(store, path=_prefix(path), mode="r", use_consolidated=False)
    nodes: Any = group
    arrays = {name: node for name, node in nodes["data"].members(max_depth=None) if isinstance(node, zarr.Array)}
    columns = {name: _column(name, arrays[name], path, options) for name in sorted(arrays)}
    ends = _column(_ENDS, nodes[_ENDS], path, options)
    # Its `state` is one of several observations, so it keeps that name.
    source = read_table(
        columns, options, Marker.loads(group.attrs.get(MARKER)), ends.read(0, ends.shape[0]), states=False
    )
    source.derive_next = False
    return source


def _absent(array: Any, path: Path) -> int:
    """How many chunks are not stored. zarr would try each that the shape claims, which may be billions."""
    if path.is_dir():
        folder = path / array.path
        keys = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    else:
        with zipfile.ZipFile(path) as archive:
            prefix = f"{array.path}/"
            keys = [name.removeprefix(prefix) for name in set(archive.namelist()) if name.startswith(prefix)]
    return max(0, int(array.nchunks) - sum(bool(_CHUNK.fullmatch(key)) for key in keys))


def _column(name: str, array: Any, path: Path, options: Options) -> Column:
    """It keeps what it has decoded of a chunk, which may be many blocks long."""
    if not options.excludes(name):
        metadata = array.metadata.to_dict()
        if (
            "pickle" in str([metadata.get(key) for key in ("filters", "compressor", "codecs")]).lower()
            and not options.trust
        ):
            raise DatasetError(f"{name!r} is pickled, which could run code: pass trust=True, or exclude=[{name!r}]")
        # zarr leaves out a chunk that is all fill value. That is likely of flags and rewards, and not of wider rows.
        dense = math.prod(array.shape[1:]) > 1 or (name == _ENDS and array.nchunks > 1)
        if dense and not options.fill_missing and not array.shards and (absent := _absent(array, path)):
            raise DatasetError(
                f"{name!r} lacks {absent} of its {array.nchunks} chunks; fill_missing=True fills them in"
            )
    held, start = array[:0] if not options.excludes(name) else np.empty(0), 0

    def read(lo: int, hi: int) -> Array:
        nonlocal held, start
        if hi > (have := start + len(held)):
            more = array[max(have, lo) : -(-hi // array.chunks[0]) * array.chunks[0]]
            held, start = np.concatenate([held[lo - start :], more]) if lo < have else more, lo
        return np.asarray(held[lo - start : hi - start])

    return Column(array.shape, array.dtype.itemsize, read)


def write(export: Export, path: Path) -> None:
    import zarr

    zipped = path.suffix.lower() == ".zip"
    folder, marker = path.with_name("unzipped") if zipped else path, export.marker(lambda name: name.replace("/", "."))
    root = zarr.open_group(
        zarr.storage.LocalStore(folder), mode="w-", zarr_format=2, attributes={MARKER: marker.dumps()}
    )
    config: Any = {"write_empty_chunks": True}
    ends = root.create_group("meta").create_array(
        "episode_ends", shape=export.stops.shape, dtype="int64", config=config
    )
    ends[:], data = export.stops, root.create_group("data")
    for name, field in marker.names.items():
        kind, at = kind_of(export.schema[field]), 0
        shape, rows = kind.shape, min(block_rows(kind.row_bytes), max(export.count, 1))
        dtype: Any = str if isinstance(kind, Text) else kind.dtype
        array = data.create_array(name, shape=(export.count, *shape), chunks=(rows, *shape), dtype=dtype, config=config)
        for block, last in export.blocks([field], 1 / len(marker.names)):
            array[at : (at := at + len(last))] = block[field]
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            for file in sorted(folder.rglob("*")):
                if file.is_file():
                    archive.write(file, file.relative_to(folder))
        shutil.rmtree(folder)
