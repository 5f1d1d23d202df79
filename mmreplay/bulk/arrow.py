"""Fields as columns of Arrow, for Parquet files and for queries.

A value that has axes is flattened to a list, and its shape is kept in the column's metadata. A ragged row is a list of
such values. JPEG files and bytes are binary, and bfloat16 is widened to float32; for these the metadata also has the
field. Each function takes the module `pyarrow` as `arrow`.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.optional import require
from ..errors import SchemaError
from ..sampling.sampler import Sampler
from ..sampling.steps import Steps
from ..schema.field import Field, is_bfloat16
from ..schema.jpeg import JPEG
from ..schema.kinds import numbers_of
from ..schema.names import Names, select
from ..schema.values import as_ids
from .blocks import Keep, in_order
from .readable import Readable

_BOOKKEEPING = {"id": np.int64, "episode": np.int64, "position": np.int64, "priority": np.float32}
_BLOCK_BYTES = 16 << 20
_MOST_ROWS = 1 << 18  # the four columns of bookkeeping take memory too, however small the fields are


def arrow_field(arrow: Any, name: str, field: Field, *, for_queries: bool = False) -> Any:
    """Describe the column for a field. DuckDB has no float16, so `for_queries` widens that too."""
    kind, described = numbers_of(field), _described(field)
    shape = kind.shape
    if field.codec == JPEG:
        item_type, shape = arrow.large_binary(), () if field.stack_axis is None else (shape[field.stack_axis],)
    elif field.text or field.opaque:
        item_type = arrow.large_string() if field.text else arrow.large_binary()
    elif kind.dtype.kind == "c":
        part = arrow.from_numpy_dtype(np.finfo(kind.dtype).dtype)
        item_type = arrow.struct({"real": part, "imag": part})
    else:
        is_widened = is_bfloat16(kind.dtype) or (for_queries and kind.dtype == np.float16)
        item_type = arrow.float32() if is_widened else arrow.from_numpy_dtype(kind.dtype)
    row_type = arrow.list_(item_type, math.prod(shape)) if shape else item_type
    metadata = {"shape": json.dumps(field.shape if field.ragged else shape)}
    if described:
        metadata["field"] = json.dumps(described.to_json())
    return arrow.field(name, arrow.large_list(row_type) if field.ragged else row_type, metadata=metadata)


def _described(field: Field) -> Field | None:
    """What an import must know of a field beyond its values, if anything. How numbers are compressed is not kept."""
    if field.codec == JPEG:
        return field
    if field.ragged or field.opaque or field.default is not None or is_bfloat16(np.dtype(field.dtype)):
        return Field(field.shape, field.dtype, default=field.default)
    return None


def arrow_array(arrow: Any, rows: Array, row_type: Any) -> Any:
    """Convert rows, as `Steps.read` gives them with `decode=False`, to the type that `arrow_field` gave."""
    if arrow.types.is_large_list(row_type):
        items = arrow_array(arrow, np.concatenate(rows.tolist()), row_type.value_type)
        return arrow.LargeListArray.from_arrays(np.cumsum([0, *map(len, rows)]), items, type=row_type)
    if rows.ndim > 1:
        items = arrow_array(arrow, rows.reshape(-1), row_type.value_type)
        return arrow.FixedSizeListArray.from_arrays(items, type=row_type)
    if rows.dtype.kind == "c":
        return arrow.StructArray.from_arrays([rows.real.copy(), rows.imag.copy()], fields=list(row_type))
    return arrow.array(rows.astype(np.float32, copy=False) if row_type == arrow.float32() else rows, row_type)


def record_batches(buf: Readable, sampler: Sampler, keep: Keep, fields: Names, prefix: str) -> Any:
    """The implementation of `ReplayBuffer.to_arrow`."""
    arrow = require("pyarrow", "analysis")
    schema = buf.schema if buf.stop else {}  # before the first step, a field may have no shape or dtype yet
    names = tuple(schema) if fields is None else select(schema, fields)
    own_names = [prefix + name for name in _BOOKKEEPING]
    if clashes := [name for name in names if name.lower() in map(str.lower, own_names)]:  # SQL ignores case
        raise SchemaError(
            f"the fields {clashes} have the names of the columns {own_names}; pass prefix=, such as prefix='step_', "
            "or leave them out with fields="
        )
    columns = [arrow.field(prefix + name, arrow.from_numpy_dtype(dtype)) for name, dtype in _BOOKKEEPING.items()]
    columns += [arrow_field(arrow, name, schema[name], for_queries=True) for name in names]
    arrow_schema = arrow.schema(columns)

    def read(ids: Array | range) -> dict[str, Array]:
        def rows(steps: Steps) -> dict[str, Array]:
            if changed := [name for name in names if steps.schema.get(name) != schema[name]]:
                raise SchemaError(f"the fields {changed} of {steps.path} were dropped during the query; run it again")
            links, priorities = steps.links(ids), steps.priorities(ids)
            priorities += 0  # the store may have -0.0
            own = [as_ids(ids), links["episode"].copy(), links["position"].copy(), priorities]
            return dict(zip(own_names, own, strict=True)) | steps.read(ids, names, decode=False)

        return sampler.read(rows)

    blocks = in_order(buf, names, _BLOCK_BYTES, keep=keep, read=read, most_rows=_MOST_ROWS, ids=buf.ids)

    def batches() -> Iterator[Any]:
        for _, rows in blocks:
            arrays = [arrow_array(arrow, rows[column.name], column.type) for column in columns]
            yield arrow.RecordBatch.from_arrays(arrays, schema=arrow_schema)

    return arrow.RecordBatchReader.from_batches(arrow_schema, batches())
