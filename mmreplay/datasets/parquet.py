"""Parquet files, with a column for each field: one file, or a folder of them.

In an export, `bulk/arrow.py` says what type each field gets. More columns number the episodes, flag their last steps,
and repeat their labels.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from .._util.warn import warn
from ..bulk.arrow import arrow_array, arrow_field
from ..bulk.blocks import block_rows
from ..errors import DatasetError
from ..schema.field import Field
from ..schema.jpeg import JPEG
from ..schema.labels import type_of
from ..schema.names import unused_name
from .export import Export
from .marker import MARKER, Marker
from .reading.columns import is_list
from .reading.files import files_at, has_files, origin_of, starts_with, within
from .reading.names import as_flag
from .reading.options import Options
from .reading.source import Source, SourceBlock
from .reading.tables import table_source, tables_at

_MAGIC = b"PAR1"
_SUFFIXES = (".parquet", ".pq")
# A field may have one of these names too, as those from LeRobot do.
_EPISODE = "episode_index"
_LAST = "episode_end"


def detect(path: Path) -> bool:
    """Whether `path` is a Parquet file, or a folder that has some, and no LeRobot dataset further down."""
    if path.is_dir():
        return has_files(path, _SUFFIXES, deep=True) and not any(path.glob("**/meta/info.json"))
    return starts_with(path, _MAGIC)


def open_file(path: Path) -> Any:
    parquet = require("pyarrow.parquet", "datasets")
    return parquet.ParquetFile(path, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. The description that an export has left is used as far as it still fits the columns."""
    files = files_at(path, _SUFFIXES, deep=True)
    with within(origin_of(files[0], path)), open_file(files[0]) as file:
        schema, total = file.schema_arrow, file.metadata.num_rows
        marker = Marker.loads((schema.metadata or {}).get(MARKER.encode()))
    if marker and len(files) > 1:
        raise DatasetError(f"it holds several datasets, {[file.name for file in files[:5]]}: pass the path of one")
    tables = tables_at(path, files, lambda file: _batches(file, options))
    source = table_source(tables, options, rows_are_steps=marker is not None)
    if len(files) == 1 and source.is_table:
        source.total = total
    return _as_exported(source, marker, schema, options) if marker else source


def _batches(path: Path, options: Options) -> Iterator[Any]:
    with open_file(path) as file:
        names = [name for name in file.schema_arrow.names if options.wants(name)]
        leaves = [at for at, (name, *_) in enumerate(file.reader.column_paths) if options.wants(name)]
        for index in range(file.num_row_groups):
            # If a column's description is damaged, reading a row raises an error, but `group.column` ends the process.
            if next(file.iter_batches(1, [index], names, use_threads=False), None) is None:
                continue
            group = file.metadata.row_group(index)
            values = sum(group.column(at).num_values for at in leaves)
            size = max(group.total_byte_size, 4 * values)  # values that the file has packed take more room in memory
            row_bytes = size // max(1, group.num_rows)
            yield from file.iter_batches(block_rows(row_bytes), [index], names, use_threads=False)


def _as_exported(source: Source, marker: Marker, schema: Any, options: Options) -> Source:
    """Describe the table by its marker. A missing column was removed on purpose: a cut-off file would not open."""
    arrow = require("pyarrow", "datasets")
    last, episode = (unused_name(name, marker.names) for name in (_LAST, _EPISODE))
    wanted = list(filter(options.wants, schema.names))
    if last not in wanted and episode not in wanted:
        raise DatasetError(f"it has lost both {episode!r} and {last!r}, which show where episodes end; keep one")
    if episode not in schema.names:
        warn(f"the export has lost {episode!r}, so if its rows with {last!r} were removed too, episodes are joined")

    def blocks(rows: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        for block in rows:
            flags = as_flag(last, block.fields.pop(last)) if last in block.fields else False
            yield block._replace(last=block.last | flags)

    fields = {}
    for column in schema:
        described = (column.metadata or {}).get(b"field")
        field = Field(**json.loads(described)) if described else None
        if field and arrow_field(arrow, column.name, field).type == column.type:
            fields[column.name] = field
    present = {name: field for name, field in marker.names.items() if name in schema.names}
    ends = marker.ends_after(present)
    return Source(
        blocks(source.blocks),
        source.total,
        marker.attrs,
        marker._replace(names=present, ends=ends),
        schema=fields,
        label_columns={name: label for name, label in marker.labels.items() if name in wanted},
        episodes="as exported",
        episode_column=[episode] if episode in wanted else [],
        is_table=True,
    )


def write(export: Export, path: Path) -> None:
    """Write the file a block at a time, with checksums."""
    arrow = require("pyarrow", "datasets")
    own = [unused_name(name, export.schema) for name in (_EPISODE, _LAST)]
    marker = export.marker(str, taken=own, label_prefix="")
    columns = [_column(arrow, name, field) for name, field in export.schema.items()]
    label_types = {"bool": arrow.bool_(), "number": arrow.float64(), "text": arrow.large_string()}
    labels = {name: export.table[label] for name, label in marker.labels.items()}
    episode_columns = [arrow.field(own[0], arrow.int64()), arrow.field(own[1], arrow.bool_())]
    label_columns = [arrow.field(name, label_types[type_of(values)]) for name, values in labels.items()]
    schema = arrow.schema([*episode_columns, *columns, *label_columns], {MARKER: marker.dumps()})
    with open_writer(path, schema, labels) as writer:
        episodes_done = 0
        for rows, last in export.blocks(files=[name for name, field in export.schema.items() if field.codec == JPEG]):
            episode_numbers = episodes_done + last.cumsum() - last
            arrays = [episode_numbers, last]
            arrays.extend(arrow_array(arrow, rows[column.name], column.type) for column in columns)
            arrays.extend(arrow.array(labels[column.name][episode_numbers], column.type) for column in label_columns)
            writer.write_table(arrow.table(arrays, schema=schema))
            episodes_done += int(last.sum())


def open_writer(path: Path, schema: Any, repetitive: Iterable[str] = ()) -> Any:
    """Open a writer that uses dictionaries for the `repetitive` columns, and for small integers.

    Without a dictionary, Parquet keeps those in 32 bits each.
    """
    types, leaves = require("pyarrow.types", "datasets"), list(repetitive)
    for column in schema:
        leaf, kind = column.name, column.type
        while is_list(kind):
            leaf, kind = f"{leaf}.list.element", kind.value_type
        if types.is_integer(kind) and kind.bit_width <= 16:
            leaves.append(leaf)
    parquet = require("pyarrow.parquet", "datasets")
    return parquet.ParquetWriter(path, schema, use_dictionary=leaves or False, write_page_checksum=True)


def _column(arrow: Any, name: str, field: Field) -> Any:
    if np.dtype(field.dtype).kind == "c":
        advice = "split it into real numbers" if field.ragged else "export to npz"
        raise DatasetError(f"field {name!r} is {field.dtype}, which Parquet cannot hold: {advice}")
    return arrow_field(arrow, name, field)
