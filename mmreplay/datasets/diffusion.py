"""The format of Diffusion Policy: a zarr v2 group, often zipped, with the arrays data/<key> and meta/episode_ends."""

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
from .arrays import read_arrays
from .export import Export
from .source import MARKER, ZIP_MAGIC, Marker, Options, Source, SourceArray, starts_with

_ENDS = "meta/episode_ends/"
_CHUNK_KEY = re.compile(r"(c[./])?\d+([./]\d+)*")


def detect(path: Path) -> bool:
    """Whether `path` is a folder or a zip file that has meta/episode_ends."""
    return (path / _ENDS).is_dir() or (starts_with(path, ZIP_MAGIC) and _group_in_zip(path) is not None)


def _group_in_zip(path: Path) -> str | None:
    """The path of the dataset's group inside a zip file, or None if it has no such group."""
    with zipfile.ZipFile(path) as archive:
        found = {name[: name.index(_ENDS)] for name in archive.namelist() if _ENDS in name and "__MACOSX" not in name}
    if len(found) > 1:
        raise DatasetError(f"it holds several datasets, {sorted(found)}: unzip it, and pass the path of one")
    return next(iter(found), None)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the group. No `next_obs` is derived, and "state" keeps its name, since it is one of several observations."""
    import zarr

    group: Any
    if path.is_dir():
        group = zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r", use_consolidated=False)
    else:
        archive = stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
        group = zarr.open_group(archive, path=_group_in_zip(path), mode="r", use_consolidated=False)
    arrays = {name: node for name, node in group["data"].members(max_depth=None) if isinstance(node, zarr.Array)}
    columns = {name: _column(name, arrays[name], path, options) for name in sorted(arrays)}
    ends = _column(_ENDS, group[_ENDS], path, options)
    marker = Marker.loads(group.attrs.get(MARKER))
    source = read_arrays(columns, options, marker, ends.read(0, ends.shape[0]), state_is_obs=False)
    source.derive_next = False
    return source


def _column(name: str, array: Any, path: Path, options: Options) -> SourceArray:
    """A `SourceArray` that decodes each chunk only once, since a chunk may be many blocks long."""
    if options.excludes(name):
        cached = np.empty(0)
    else:
        _refuse_pickles(name, array, options)
        _refuse_missing_chunks(name, array, path, options)
        cached = array[:0]
    cached_start = 0

    def read(lo: int, hi: int) -> Array:
        nonlocal cached, cached_start
        cached_stop = cached_start + len(cached)
        if hi > cached_stop:
            chunk_stop = hi + -hi % array.chunks[0]  # `hi`, rounded up to a whole chunk
            more = array[max(cached_stop, lo) : chunk_stop]
            cached = np.concatenate([cached[lo - cached_start :], more]) if lo < cached_stop else more
            cached_start = lo
        return np.asarray(cached[lo - cached_start : hi - cached_start])

    return SourceArray(array.shape, array.dtype.itemsize, read)


def _refuse_pickles(name: str, array: Any, options: Options) -> None:
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if "pickle" in str(codecs).lower() and not options.trust:
        raise DatasetError(f"{name!r} is pickled, which could run code: pass trust=True, or exclude=[{name!r}]")


def _refuse_missing_chunks(name: str, array: Any, path: Path, options: Options) -> None:
    # zarr does not write a chunk that has only the fill value. That is common for flags and rewards, but for wider rows
    # or for episode ends it probably means that files were lost.
    needs_every_chunk = math.prod(array.shape[1:]) > 1 or (name == _ENDS and array.nchunks > 1)
    if not needs_every_chunk or options.fill_missing or array.shards:
        return
    missing = int(array.nchunks) - _count_chunks(array, path)
    if missing > 0:
        raise DatasetError(f"{name!r} lacks {missing} of its {array.nchunks} chunks; fill_missing=True fills them in")


def _count_chunks(array: Any, path: Path) -> int:
    """Count the chunks that exist. zarr's own count tries every chunk that the shape implies, which may be billions."""
    if path.is_dir():
        folder = path / array.path
        keys = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    else:
        with zipfile.ZipFile(path) as archive:
            prefix = f"{array.path}/"
            keys = [name.removeprefix(prefix) for name in set(archive.namelist()) if name.startswith(prefix)]
    return sum(bool(_CHUNK_KEY.fullmatch(key)) for key in keys)


def write(export: Export, path: Path) -> None:
    """Write the group as a zip file if `path` ends in ".zip", and otherwise as a folder."""
    if path.suffix.lower() != ".zip":
        _write_folder(export, path)
        return
    folder = path.with_name("unzipped")
    _write_folder(export, folder)
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                archive.write(file, file.relative_to(folder))
    shutil.rmtree(folder)


def _write_folder(export: Export, folder: Path) -> None:
    import zarr

    marker = export.marker(lambda field: field.replace("/", "."))
    root = zarr.open_group(
        zarr.storage.LocalStore(folder), mode="w-", zarr_format=2, attributes={MARKER: marker.dumps()}
    )
    config: Any = {"write_empty_chunks": True}  # or an import would take them for lost
    meta = root.create_group("meta")
    ends = meta.create_array("episode_ends", shape=export.stops.shape, dtype="int64", config=config)
    ends[:] = export.stops
    data = root.create_group("data")
    for name, field in marker.names.items():
        kind = kind_of(export.schema[field])
        chunk_rows = min(block_rows(kind.row_bytes), max(export.count, 1))
        dtype: Any = str if isinstance(kind, Text) else kind.dtype
        array = data.create_array(
            name, shape=(export.count, *kind.shape), chunks=(chunk_rows, *kind.shape), dtype=dtype, config=config
        )
        at = 0
        for rows, last in export.blocks([field], share=1 / len(marker.names)):
            array[at : at + len(last)] = rows[field]
            at += len(last)
