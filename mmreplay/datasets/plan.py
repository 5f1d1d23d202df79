"""What an import has found in a dataset, and would do with it."""

from typing import Any

from .._util.arrays import Array
from ..schema.field import Field
from .load import Opened
from .reading.conversion import Conversion
from .reading.source import FOLLOWING


def plan_of(opened: Opened) -> dict[str, Any]:
    """Describe the import in plain values. Only the dataset's first rows have been read."""
    conversion = opened.conversion
    first = conversion.first_steps
    rows = conversion.naming.stored(first.fields) if first else {}
    return {
        "path": opened.name,
        "format": opened.format,
        "steps": conversion.source.total,
        "fields": [_describe(name, values, conversion) for name, values in rows.items()],
        "ends": conversion.ends.describe() if first else "nowhere, as there are no steps",
        "alignment": conversion.alignment.describe() if first else "none",
        "labels": list(conversion.labeller.labels_at(first, 0)) if first else [],
        "notes": list(conversion.source.attrs),
        "left_out": conversion.options.left_out,
    }


def _describe(name: str, rows: Array, conversion: Conversion) -> dict[str, str]:
    field = conversion.schema.get(name, Field())
    dtype = (rows.dtype if field.dtype is None else field.dtype).name
    if field.dtype is None and rows.dtype.kind in "OUT":
        dtype = "bytes" if isinstance(rows.flat[0], bytes) else "str"
    stored = " ".join(filter(None, [field.codec or "raw", field.pool and "in a pool"]))
    shape = rows.shape[1:] if field.shape is None else field.shape
    return {"field": name, "from": _origin(name, conversion), "dtype": dtype, "shape": str(shape), "stored": stored}


def _origin(field: str, conversion: Conversion) -> str:
    """The arrays that a field comes from, in words."""
    naming = conversion.naming
    if field in naming.array_names:
        array = naming.array_names[field]
        own = array.removesuffix(FOLLOWING)
        origin = ", ".join(naming.joins.get(own, [own])) + array.removeprefix(own)
        return origin + FOLLOWING if field in conversion.alignment.from_next_row else origin
    if field.startswith("next_") and field.removeprefix("next_") in naming.array_names:
        return _origin(field.removeprefix("next_"), conversion) + FOLLOWING
    return "(how episodes end)"
