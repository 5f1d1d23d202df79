"""The format of Diffusion Policy: a zarr v2 group, often zipped, with the arrays data/<key> and meta/episode_ends."""

import importlib
import json
import math
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..bulk.blocks import block_rows
from ..errors import DatasetError
from ..schema.kinds import Text, kind_of
from .export import Export
from .marker import LABEL_PREFIX, MARKER, Marker
from .reading.arrays import read_episodes
from .reading.files import ZIP_MAGIC, starts_with, within
from .reading.options import Options
from .reading.source import Source, SourceArray

_ENDS = "meta/episode_ends/"
_DESCRIPTIONS = (".zarray", ".zgroup", "zarr.json")
_CHUNK_KEY = re.compile(r"(c[./])?\d+([./]\d+)*")


def detect(path: Path) -> bool:
    """Whether `path` is a folder or a zip file that has meta/episode_ends."""
    return (path / _ENDS).is_dir() or (
        starts_with(path, ZIP_MAGIC) and zipfile.is_zipfile(path) and _group_in_zip(path) is not None
    )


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
    root: Path | zipfile.Path = path
    if path.is_dir():
        group = zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r", use_consolidated=False)
    else:
        inner = _group_in_zip(path)
        root = zipfile.Path(stack.enter_context(zipfile.ZipFile(path)), inner or "")
        archive = stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
        group = zarr.open_group(archive, path=inner, mode="r", use_consolidated=False)

    def opened(key: str, name: str) -> SourceArray:
        _require_codecs(name, root / key)
        with within(key):
            array = group[key]
        return _source_array(name, array, path, options)

    attrs = dict(group.attrs)
    marker = Marker.loads(attrs.pop(MARKER, None))
    arrays = {name: opened(f"data/{name}", name) for name in _array_names(root / "data", options)}
    stops = opened(_ENDS, _ENDS).whole()
    labels = marker.labels if marker else {}
    facts = {}
    for name in _array_names(root / "meta", options):
        if f"meta/{name}/" == _ENDS:
            continue
        array = opened(f"meta/{name}", name)
        if array.shape[:1] == stops.shape:
            facts[labels.get(name, name.removeprefix(LABEL_PREFIX))] = array
        else:
            options.leave_out(name, "it is in meta/, but has no row for each episode")
    blocks = read_episodes(arrays, options, stops, facts)
    total = int(stops[-1]) if len(stops) else 0
    if marker and not marker.names:  # the export of a store that never had a step
        blocks = iter(())
    attrs |= marker.attrs if marker else {}
    return Source(blocks, total, attrs, marker, state_is_obs=False, episodes=f"as {_ENDS} says", derive_next=False)


def _array_names(folder: Any, options: Options, above: str = "") -> Iterator[str]:
    """The wanted arrays below a group. zarr's own list would open them all, and fail if it lacks the codec of any."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name) if folder.is_dir() else ():
        name = f"{above}{entry.name}"
        description = _description(entry) if entry.is_dir() and options.wants(name) else None
        if description is not None and "shape" in description:
            yield name
        elif description is not None:
            yield from _array_names(entry, options, f"{name}/")


def _description(folder: Path | zipfile.Path) -> Any:
    for file in (folder / name for name in _DESCRIPTIONS):
        if file.exists():
            with within(f"{folder.name}/{file.name}"):
                return json.loads(file.read_bytes())
    return None


def _require_codecs(name: str, folder: Path | zipfile.Path) -> None:
    """Make the array's codecs available, or raise. Those that UMI uses for cameras are registered by imagecodecs."""
    import numcodecs

    description = _description(folder) or {}
    for codec in filter(None, [description.get("compressor"), *(description.get("filters") or ())]):
        if codec["id"] in numcodecs.registry.codec_registry or codec["id"] in numcodecs.registry.entries:
            continue
        advice = f"{name!r} needs the codec {codec['id']!r}. exclude=[{name!r}] imports the rest, or else"
        if not codec["id"].startswith("imagecodecs_"):
            raise DatasetError(f"{advice} register it with numcodecs first")
        try:
            importlib.import_module("imagecodecs.numcodecs").register_codecs(verbose=False)
        except ModuleNotFoundError:
            raise DatasetError(f"{advice}: pip install imagecodecs") from None


def _source_array(name: str, array: Any, path: Path, options: Options) -> SourceArray:
    """A `SourceArray` that can only be read forward. It decodes each chunk once, since one may be many blocks long."""
    if not array.shape:
        return SourceArray((), array.dtype.itemsize, lambda lo, hi: np.asarray(array[()]))
    _refuse_pickles(name, array, options)
    _refuse_missing_chunks(name, array, path, options)
    cached = array[:0]
    cached_start = 0

    def read(lo: int, hi: int) -> Array:
        nonlocal cached, cached_start
        assert lo >= cached_start
        cached_stop = cached_start + len(cached)
        if hi > cached_stop:
            chunk_stop = hi + -hi % array.chunks[0]  # `hi`, rounded up to a whole chunk
            with within(repr(name)):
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

    marker = export.marker(lambda field: field.replace("/", "."), label_prefix=LABEL_PREFIX)
    root = zarr.open_group(
        zarr.storage.LocalStore(folder), mode="w-", zarr_format=2, attributes={MARKER: marker.dumps()}
    )
    config: Any = {"write_empty_chunks": True}  # or an import would take them for lost
    meta = root.create_group("meta")
    ends = meta.create_array("episode_ends", shape=export.stops.shape, dtype="int64", config=config)
    ends[:] = export.stops
    for name, label in marker.labels.items():
        values = export.table[label]
        label_dtype: Any = str if values.dtype == object else values.dtype
        meta.create_array(name, shape=values.shape, dtype=label_dtype, config=config)[:] = values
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
