"""Parquet files, with a row for each step and a column for each field. Only files that mmreplay wrote are imported.

A value that has axes is flattened to a list, and its shape is kept in the column's metadata. Two more columns number
the episodes and flag their last steps.
"""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array, Field
from ..schema.kinds import Text, kind_of
from .arrays import field_names
from .export import Export
from .source import MARKER, Marker, Options, Source, starts_with

_MAGIC = b"PAR1"
_EPISODE = "episode_index"
_LAST = "episode_end"


def detect(path: Path) -> bool:
    """Whether `path` is a Parquet file."""
    return starts_with(path, _MAGIC)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file. Each row group becomes a block."""
    parquet = require("pyarrow.parquet", "datasets")
    file = stack.enter_context(parquet.ParquetFile(path, page_checksum_verification=True))
    schema = file.schema_arrow
    marker = Marker.loads((schema.metadata or {}).get(MARKER.encode()))
    if marker is None:
        raise DatasetError("it is a Parquet file that mmreplay did not export: read it with pyarrow, and call extend")
    fields = field_names(marker.names, options, marker)
    shapes = {name: json.loads(schema.field(name).metadata[b"shape"]) for name in fields}

    def blocks() -> Iterator[Block]:
        for index in range(file.num_row_groups):
            table = file.read_row_group(index, [*fields, _LAST], use_threads=False)
            rows = {name: to_numpy(name, table[name].combine_chunks()) for name in (*fields, _LAST)}
            yield Block({field: rows[name].reshape(-1, *shapes[name]) for name, field in fields.items()}, rows[_LAST])

    return Source(blocks(), file.metadata.num_rows, marker.attrs, marker.ends_after(fields))


def to_numpy(name: str, values: Any) -> Array:
    """Convert an Arrow array of numbers, text or bytes. Each level of lists, all of one length, becomes an axis."""
    if values.null_count:
        raise DatasetError(f"{name!r} has nulls, expected a value at every step; see exclude=")
    is_list = hasattr(values.type, "value_type") and hasattr(values, "value_lengths")
    if is_list:
        lengths = np.unique(values.value_lengths())
        if len(lengths) > 1:
            raise DatasetError(f"{name!r} has lists of {lengths[0]} to {lengths[-1]} values, expected one length")
        inner = to_numpy(name, values.flatten())
        return inner.reshape(len(values), -1, *inner.shape[1:])
    rows: Array = values.to_numpy(zero_copy_only=False)
    return rows


def write(export: Export, path: Path) -> None:
    """Write the file a block at a time, with checksums."""
    arrow = require("pyarrow", "datasets")
    marker = export.marker(str, taken=[_EPISODE, _LAST])
    columns = [_arrow_field(arrow, name, field) for name, field in export.schema.items()]
    episode_columns = [arrow.field(_EPISODE, arrow.int64()), arrow.field(_LAST, arrow.bool_())]
    schema = arrow.schema([*episode_columns, *columns], {MARKER: marker.dumps()})
    parquet = require("pyarrow.parquet", "datasets")
    with parquet.ParquetWriter(path, schema, use_dictionary=False, write_page_checksum=True) as writer:
        episodes_done = 0
        for rows, last in export.blocks():
            episode_numbers = episodes_done + last.cumsum() - last
            arrays = [episode_numbers, last]
            arrays.extend(_to_arrow(arrow, rows[column.name], column.type) for column in columns)
            writer.write_table(arrow.table(arrays, schema=schema))
            episodes_done += int(last.sum())


def _arrow_field(arrow: Any, name: str, field: Field) -> Any:
    """Describe the column for a field. `arrow` is the module `pyarrow`."""
    kind = kind_of(field)
    if isinstance(kind, Text):
        item_type = arrow.large_string()
    elif kind.is_real:
        item_type = arrow.from_numpy_dtype(kind.dtype)
    else:
        raise DatasetError(f"field {name!r} is {kind.dtype}, which Parquet cannot hold: export to npz")
    row_type = arrow.list_(item_type, math.prod(kind.shape)) if kind.shape else item_type
    return arrow.field(name, row_type, metadata={"shape": json.dumps(kind.shape)})


def _to_arrow(arrow: Any, rows: Array, row_type: Any) -> Any:
    if rows.ndim == 1:
        return arrow.array(rows, row_type)
    items = arrow.array(rows.reshape(-1), row_type.value_type)
    return arrow.FixedSizeListArray.from_arrays(items, type=row_type)
