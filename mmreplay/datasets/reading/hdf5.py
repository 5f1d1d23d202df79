"""Reading and writing HDF5 files."""

import importlib
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.optional import require
from ...errors import DatasetError
from ...schema.names import MAX_DEPTH, MAX_FIELDS
from .arrays import Arrays
from .files import files_at, starts_with
from .images import as_files
from .options import Options
from .source import SourceArray

MAGIC = b"\x89HDF\r\n\x1a\n"
SUFFIXES = (".hdf5", ".h5")
_METADATA_CACHE_BYTES = 1 << 19  # by default, the cache grows to hundreds of megabytes in a file of many groups
_MOST_NODES = 100 * MAX_FIELDS  # links can make a small file look like an endless tree


def _h5py() -> Any:
    return require("h5py", "datasets")


def open_file(path: Path, mode: str = "r") -> Any:
    """Open an `h5py.File` with a small metadata cache."""
    if mode == "r" and path.is_file() and not _h5py().is_hdf5(path) and not starts_with(path, MAGIC):
        raise DatasetError("it is not an HDF5 file")
    try:
        file = _h5py().File(path, mode)
    except OSError as error:
        if isinstance(error, BlockingIOError) or "already open for" in str(error):
            raise DatasetError("another process has it open for writing; close it there, or wait for it") from None
        raise
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file


def is_file_with(path: Path, test: Callable[[Any], Any]) -> bool:
    """Whether `path` is an HDF5 file that passes `test`. For a folder, its first such file is tested."""
    files = files_at(path, SUFFIXES)
    if not files or not starts_with(files[0], MAGIC):
        return False
    with open_file(files[0]) as file:
        return bool(test(file))


def is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def numbered(group: Any, prefix: str) -> dict[int, str]:
    """The names in a group that are made up of `prefix` and a number, by that number."""
    names: dict[int, str] = {}
    for name in group:
        match = re.fullmatch(rf"{prefix}(\d+)", name)
        if match and names.setdefault(int(match[1]), name) != name:
            raise DatasetError(f"{names[int(match[1])]!r} and {name!r} have the same number; rename one in the file")
    return names


def has_numbered(group: Any, prefix: str) -> bool:
    return is_group(group) and any(re.fullmatch(rf"{prefix}\d+", name) for name in group)


def datasets_in(group: Any, options: Options, name_of: Callable[[str], str] = str) -> dict[str, Any]:
    """Every `h5py.Dataset` below `group` that is not excluded, by path. Links within the file are followed."""
    found = {}
    for count, (name, node) in enumerate(_walk(group, "", (group.id,), options, name_of)):
        if count > _MOST_NODES:
            raise DatasetError(f"it has more than {_MOST_NODES:,} arrays and groups in {group.name}")
        if hasattr(node, "shape"):  # groups and named datatypes have none
            found[name] = node
            if options.meaning(name) in ("obs", "action") and _has_unwritten_chunks(node):
                options.warn_once(
                    f"some rows of {name!r} were never written, and are read as steps of zeros. If its recorder "
                    "stopped early, resize the arrays in the file to the rows that it wrote",
                    about="unwritten rows",
                )
    return found


def _has_unwritten_chunks(dataset: Any) -> bool:
    if not dataset.chunks:
        return False
    expected = math.prod(-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() < expected)


def _walk(
    group: Any, above: str, ancestors: tuple[Any, ...], options: Options, name_of: Callable[[str], str]
) -> Iterator[tuple[str, Any]]:
    for key in sorted(group):
        name = name_of(f"{above}{key}")
        if not options.wants(name):
            continue
        link = group.get(key, getlink=True)
        if hasattr(link, "filename"):
            raise DatasetError(f"{name!r} is a link to another file, {link.filename!r}; exclude=[{name!r}] skips it")
        node = group.get(key)
        if node is None and hasattr(link, "path"):
            raise DatasetError(f"{name!r} is a link to {link.path!r}, which is missing; exclude=[{name!r}] skips it")
        if node is None:
            node = group[key]  # which raises the library's own error
        yield name, node
        if is_group(node) and node.id not in ancestors:
            if len(ancestors) > MAX_DEPTH:
                raise DatasetError(f"{name!r} is nested deeper than the limit of {MAX_DEPTH}; see exclude=")
            yield from _walk(node, f"{above}{key}/", (*ancestors, node.id), options, name_of)


def contents_of(group: Any, options: Options) -> tuple[Arrays, dict[str, Any]]:
    """The arrays below a group, with image files recognised, and its attributes and single values."""
    arrays, values = {}, attributes(group)
    for name, dataset in datasets_in(group, options).items():
        if dataset.shape:
            undecoded = _undecoded(name, dataset)
            files = as_files(undecoded)
            arrays[name] = _with_text(undecoded, dataset) if files is undecoded else files
        else:
            values[name] = value_of(dataset)
    return arrays, values


def attributes(node: Any) -> dict[str, Any]:
    """The attributes of a file or a group, as plain values."""
    return {name: _plain(value) for name, value in node.attrs.items()}


def value_of(dataset: Any) -> Any:
    """The value of a dataset that has no axes."""
    return None if dataset.shape is None else _plain(dataset[()])


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def source_array(name: str, dataset: Any) -> SourceArray:
    """A `SourceArray` that reads an `h5py.Dataset`. Strings are read as str."""
    return _with_text(_undecoded(name, dataset), dataset)


def _undecoded(name: str, dataset: Any) -> SourceArray:
    _require_filters(name, dataset)
    _require_sources(name, dataset)
    return SourceArray(dataset.shape, dataset.dtype.itemsize, lambda lo, hi: dataset[lo:hi])


def _with_text(array: SourceArray, dataset: Any) -> SourceArray:
    if not _h5py().check_string_dtype(dataset.dtype):
        return array
    return array._replace(read=lambda lo, hi: dataset.asstr("utf-8")[lo:hi])


def _require_filters(name: str, dataset: Any) -> None:
    """Make the dataset's compressions available, or raise. Importing the package hdf5plugin registers many."""
    settings = dataset.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not _h5py().h5z.filter_avail(number):
            try:
                importlib.import_module("hdf5plugin")
            except ModuleNotFoundError:
                raise DatasetError(
                    f"{name!r} is compressed with the HDF5 filter {number}, which may come with: pip install "
                    f"hdf5plugin. exclude=[{name!r}] imports the rest"
                ) from None


def _require_sources(name: str, dataset: Any) -> None:
    """Where the source of a virtual dataset is missing, HDF5 gives zeros, and no error."""
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        own = Path(dataset.file.filename)
        named = own if source.file_name == "." else Path(source.file_name)
        places = (own.parent / named, named, own.parent / named.name)  # where HDF5 looks
        if not any(place.is_file() and _has_array(place, source.dset_name) for place in places):
            raise DatasetError(
                f"{name!r} takes its rows from {source.dset_name!r} in {source.file_name!r}, which is missing: put "
                f"that file beside this one, or import the rest with exclude=[{name!r}]"
            )


def _has_array(path: Path, name: str) -> bool:
    with open_file(path) as file:
        return name in file


def write_rows(group: Any, name: str, length: int, at: int, rows: Array) -> None:
    """Write `rows` to the array `name`, from row `at` on. If `at` is 0, first create the array with `length` rows."""
    is_text = rows.dtype == object
    if at == 0:
        dtype = _h5py().string_dtype() if is_text else rows.dtype
        group.create_dataset(name, (length, *rows.shape[1:]), dtype)
    if is_text and any("\0" in text for text in np.ravel(rows)):
        raise DatasetError(f"{name!r} has text with a NUL in it, which HDF5 cannot hold: export to Parquet")
    group[name][at : at + len(rows)] = rows
