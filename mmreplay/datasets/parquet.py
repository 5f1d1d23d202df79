"""Parquet files, with a row for each step and a column for each field. Only files that mmreplay wrote are imported.

`bulk/arrow.py` says what type each field gets. Two more columns number the episodes and flag their last steps.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..bulk.arrow import arrow_array, arrow_field
from ..bulk.blocks import Block, block_rows
from ..errors import DatasetError
from ..schema.field import Array, Field, unused_name
from ..schema.jpeg import JPEG
from ..schema.kinds import step_bytes
from ..schema.ragged import as_objects
from .arrays import field_names
from .export import Export
from .source import MARKER, Marker, Options, Source, starts_with

_MAGIC = b"PAR1"
# A field may have one of these names too, as those from LeRobot do.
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
    last = unused_name(_LAST, marker.names)
    shapes = {name: json.loads(schema.field(name).metadata[b"shape"]) for name in fields}
    described = {field: schema.field(name).metadata.get(b"field") for name, field in fields.items()}
    known = {field: Field(**json.loads(text)) for field, text in described.items() if text}
    most_rows = block_rows(step_bytes(known, [name for name, field in known.items() if field.codec == JPEG]))

    def blocks() -> Iterator[Block]:
        for index in range(file.num_row_groups):
            table = file.read_row_group(index, [*fields, last], use_threads=False)
            rows = {field: _rows(name, table[name].combine_chunks(), shapes[name]) for name, field in fields.items()}
            block = Block(rows, to_numpy(last, table[last].combine_chunks()))
            for first in range(0, len(block.last), most_rows):  # the files may have to be decoded
                yield block.cut(slice(first, first + most_rows))

    return Source(blocks(), file.metadata.num_rows, marker.attrs, marker.ends_after(fields), schema=known)


def _rows(name: str, values: Any, shape: list[Any]) -> Array:
    """The rows of a column, as `Steps.read` would give them."""
    if shape[:1] != [None] or values.null_count:
        return to_numpy(name, values).reshape(-1, *shape)
    lengths = values.value_lengths().to_numpy()
    items = to_numpy(name, values.flatten()) if lengths.any() else np.empty(0, bool)
    return as_objects(np.split(items.reshape(lengths.sum(), *shape[1:]), lengths.cumsum()[:-1]))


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
    marker = export.marker(str)
    columns = [_column(arrow, name, field) for name, field in export.schema.items()]
    episode_columns = [
        arrow.field(unused_name(_EPISODE, marker.names), arrow.int64()),
        arrow.field(unused_name(_LAST, marker.names), arrow.bool_()),
    ]
    schema = arrow.schema([*episode_columns, *columns], {MARKER: marker.dumps()})
    parquet = require("pyarrow.parquet", "datasets")
    with parquet.ParquetWriter(path, schema, use_dictionary=False, write_page_checksum=True) as writer:
        episodes_done = 0
        for rows, last in export.blocks(files=[name for name, field in export.schema.items() if field.codec == JPEG]):
            episode_numbers = episodes_done + last.cumsum() - last
            arrays = [episode_numbers, last]
            arrays.extend(arrow_array(arrow, rows[column.name], column.type) for column in columns)
            writer.write_table(arrow.table(arrays, schema=schema))
            episodes_done += int(last.sum())


def _column(arrow: Any, name: str, field: Field) -> Any:
    if np.dtype(field.dtype).kind == "c":
        advice = "split it into real numbers" if field.ragged else "export to npz"
        raise DatasetError(f"field {name!r} is {field.dtype}, which Parquet cannot hold: {advice}")
    return arrow_field(arrow, name, field)
