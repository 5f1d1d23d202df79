"""Parquet: a row a step, a column a field with its rows flattened to lists, and a column that numbers the episodes."""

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
from ..schema.field import Array
from ..schema.kinds import Text, kind_of
from .arrays import field_names
from .export import Export
from .source import MARKER, Marker, Options, Source, starts_with

_EPISODE = "episode_index"
_LAST = "episode_end"


def detect(path: Path) -> bool:
    return starts_with(path, b"PAR1")


def to_numpy(name: str, values: Any) -> Array:
    """An Arrow array of numbers, text or bytes, or of equally long lists of them."""
    if values.null_count:
        raise DatasetError(f"{name!r} has nulls, expected a value at every step; see exclude=")
    if hasattr(values.type, "value_type") and hasattr(values, "value_lengths"):
        if len(lengths := np.unique(values.value_lengths())) > 1:
            raise DatasetError(f"{name!r} has lists of {lengths[0]} to {lengths[-1]} values, expected one length")
        inner = to_numpy(name, values.flatten())
        return inner.reshape(len(values), -1, *inner.shape[1:])
    rows: Array = values.to_numpy(zero_copy_only=False)
    return rows


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    file = stack.enter_context(
        require("pyarrow.parquet", "datasets").ParquetFile(path, page_checksum_verification=True)
    )
    schema = file.schema_arrow
    if (marker := Marker.loads((schema.metadata or {}).get(MARKER.encode()))) is None:
        raise DatasetError("it is a Parquet file that mmreplay did not export: read it with pyarrow, and call extend")
    fields = field_names(marker.names, options, marker)
    shapes = {name: json.loads(schema.field(name).metadata[b"shape"]) for name in fields}

    def blocks() -> Iterator[Block]:
        for index in range(file.num_row_groups):
            table = file.read_row_group(index, [*fields, _LAST], use_threads=False)
            rows = {name: to_numpy(name, table[name].combine_chunks()) for name in (*fields, _LAST)}
            yield Block({field: rows[name].reshape(-1, *shapes[name]) for name, field in fields.items()}, rows[_LAST])

    return Source(
        blocks(), file.metadata.num_rows, marker.attrs, [fields[name] for name in marker.ends if name in fields]
    )


def write(export: Export, path: Path) -> None:
    arrow, marker = require("pyarrow", "datasets"), export.marker(str, taken=[_EPISODE, _LAST])
    columns = [arrow.field(_EPISODE, arrow.int64()), arrow.field(_LAST, arrow.bool_())]
    for name, field in export.schema.items():
        kind = kind_of(field)
        if kind.dtype.kind == "c":
            raise DatasetError(f"field {name!r} is {field.dtype}, which Parquet cannot hold: export to npz")
        item = arrow.large_string() if isinstance(kind, Text) else arrow.from_numpy_dtype(kind.dtype)
        row = arrow.list_(item, math.prod(kind.shape)) if kind.shape else item
        columns.append(arrow.field(name, row, metadata={"shape": json.dumps(kind.shape)}))
    schema, episode = arrow.schema(columns, {MARKER: marker.dumps()}), 0
    options = {"use_dictionary": False, "write_page_checksum": True}
    with require("pyarrow.parquet", "datasets").ParquetWriter(path, schema, **options) as writer:
        for rows, last in export.blocks():
            arrays = [episode + last.cumsum() - last, last]
            for column in columns[2:]:
                values = arrow.array(rows[column.name].reshape(-1), getattr(column.type, "value_type", column.type))
                listed = rows[column.name].ndim > 1
                arrays.append(arrow.FixedSizeListArray.from_arrays(values, type=column.type) if listed else values)
            writer.write_table(arrow.table(arrays, schema=schema))
            episode += int(last.sum())
