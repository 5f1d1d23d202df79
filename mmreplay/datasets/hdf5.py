"""What the two HDF5 formats share."""

from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..errors import DatasetError
from ..schema.field import Array
from .source import Column

MAGIC = b"\x89HDF\r\n\x1a\n"


def open_file(path: Path, mode: str = "r") -> Any:
    """The metadata cache is kept small: by default it grows to hundreds of megabytes over many groups."""
    file = require("h5py", "datasets").File(path, mode)
    config = file.id.get_mdc_config()
    config.set_initial_size, config.initial_size, config.min_size, config.max_size = True, 1 << 19, 1 << 19, 1 << 19
    file.id.set_mdc_config(config)
    return file


def datasets(group: Any) -> dict[str, Any]:
    """All below `group`, by path. Links, which could lead out of the file, are not followed."""
    found: dict[str, Any] = {}
    group.visititems(lambda name, node: found.update({name: node}) if hasattr(node, "dtype") else None)
    return found


def readable(dataset: Any) -> Any:
    return dataset.asstr("utf-8") if require("h5py", "datasets").check_string_dtype(dataset.dtype) else dataset


def column(dataset: Any) -> Column:
    rows = readable(dataset)
    return Column(dataset.shape, dataset.dtype.itemsize, lambda lo, hi: rows[lo:hi])


def store(group: Any, name: str, length: int, at: int, rows: Array) -> None:
    """Write rows from `at` on, to an array of `length` rows that the first call creates."""
    if not at:
        dtype = require("h5py", "datasets").string_dtype() if rows.dtype == object else rows.dtype
        group.create_dataset(name, (length, *rows.shape[1:]), dtype)
    if rows.dtype == object and any("\0" in text for text in np.ravel(rows)):
        raise DatasetError(f"{name!r} has text with a NUL in it, which HDF5 cannot hold: export to Parquet")
    group[name][at : at + len(rows)] = rows
