"""Reading and writing HDF5 files, for D4RL and Minari."""

from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..errors import DatasetError
from ..schema.field import Array
from .source import SourceArray

MAGIC = b"\x89HDF\r\n\x1a\n"
_METADATA_CACHE_BYTES = 1 << 19  # by default, the cache grows to hundreds of megabytes in a file of many groups


def open_file(path: Path, mode: str = "r") -> Any:
    """Open an `h5py.File` with a small metadata cache."""
    file = require("h5py", "datasets").File(path, mode)
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file


def arrays_in(group: Any) -> dict[str, Any]:
    """Every `h5py.Dataset` below `group`, by path. Links are not followed, since they could lead out of the file."""
    found: dict[str, Any] = {}

    def visit(name: str, node: Any) -> None:
        if hasattr(node, "dtype"):
            found[name] = node

    group.visititems(visit)
    return found


def decoded(array: Any) -> Any:
    """The array itself, or if it holds strings, a view that reads them as str instead of bytes."""
    return array.asstr("utf-8") if require("h5py", "datasets").check_string_dtype(array.dtype) else array


def column(array: Any) -> SourceArray:
    """A `SourceArray` that reads an `h5py.Dataset`."""
    rows = decoded(array)
    return SourceArray(array.shape, array.dtype.itemsize, lambda lo, hi: rows[lo:hi])


def write_rows(group: Any, name: str, length: int, at: int, rows: Array) -> None:
    """Write `rows` to the array `name`, from row `at` on. If `at` is 0, first create the array with `length` rows."""
    is_text = rows.dtype == object
    if at == 0:
        dtype = require("h5py", "datasets").string_dtype() if is_text else rows.dtype
        group.create_dataset(name, (length, *rows.shape[1:]), dtype)
    if is_text and any("\0" in text for text in np.ravel(rows)):
        raise DatasetError(f"{name!r} has text with a NUL in it, which HDF5 cannot hold: export to Parquet")
    group[name][at : at + len(rows)] = rows
