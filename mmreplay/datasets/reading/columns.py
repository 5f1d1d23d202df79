"""Arrow's columns as numpy arrays."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.optional import require
from ...errors import DatasetError
from ...schema.labels import LARGEST_EXACT
from ...schema.ragged import as_objects
from .options import Options


def arrays_of(table: Any, options: Options) -> dict[str, Array]:
    """The columns of a table or a batch that are not excluded. A struct becomes a group."""
    arrays: dict[str, Array] = {}
    for field, values in zip(table.schema, table.columns, strict=True):
        if field.name.startswith("__index_level_"):
            options.left_out[field.name] = "it is the index of a pandas table"
            continue
        for name, leaf in leaves(field.name, values, options):
            if name in arrays:
                raise DatasetError(f"it has two columns named {name!r}, expected one")
            arrays[name] = _in_shape(to_numpy(name, leaf, options), field)
    return arrays


def leaves(name: str, values: Any, options: Options) -> Iterator[tuple[str, Any]]:
    """Yield the flat name and the values of a column, or of each part of it if it is a struct."""
    if not options.wants(name):
        return
    if hasattr(values, "combine_chunks"):
        values = values.combine_chunks()
    values = _decoded(values)
    if not _types().is_struct(values.type):
        yield name, values
        return
    parts = dict(zip((part.name for part in values.type), values.flatten(), strict=True))
    if parts.keys() == {"bytes", "path"}:  # an image of Hugging Face
        if parts["bytes"].null_count:
            raise DatasetError(f"{name!r} has the paths of images, expected their bytes; exclude=[{name!r}] skips it")
        yield name, parts["bytes"]
        return
    for key, part in parts.items():
        yield from leaves(f"{name}/{key}", part, options)


def arrays_in_list(name: str, row: Any, options: Options) -> dict[str, Array]:
    """The items of a column that has one list, or one tensor. A list of structs becomes a group."""
    if _is_tensor(row.type):
        return {name: to_numpy(name, row, options)[0]}
    items = _decoded(getattr(row, "storage", row)).flatten()
    return {key: to_numpy(key, leaf, options) for key, leaf in leaves(name, items, options)}


def _in_shape(rows: Array, field: Any) -> Array:
    """Give the rows the shape that an export has noted, unless a tool has changed the column since."""
    noted = (field.metadata or {}).get(b"shape", b"")
    if not noted.startswith(b"[") or not len(rows):
        return rows
    shape = json.loads(noted)
    if shape[:1] != [None]:
        return rows.reshape(len(rows), *shape) if rows[0:1].size == np.prod(shape) else rows
    return as_objects([row.reshape(len(row), *shape[1:]) for row in rows])


def _types() -> Any:
    return require("pyarrow.types", "datasets")


def is_list(kind: Any) -> bool:
    types = _types()
    is_view = types.is_list_view(kind) or types.is_large_list_view(kind)
    return bool(is_view or types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor"


def decoded_type(kind: Any) -> Any:
    """The type of the values themselves, if Arrow keeps them in a dictionary, as runs, or in an extension."""
    types = _types()
    if hasattr(kind, "storage_type"):
        return decoded_type(kind.storage_type)
    return decoded_type(kind.value_type) if types.is_dictionary(kind) or types.is_run_end_encoded(kind) else kind


def _decoded(values: Any) -> Any:
    arrow, types, kind = require("pyarrow", "datasets"), _types(), values.type
    if types.is_dictionary(kind):
        return _decoded(values.cast(arrow.dictionary(arrow.int64(), _plain(kind.value_type))).dictionary_decode())
    if types.is_run_end_encoded(kind):  # Arrow's `run_end_decode` lacks several types
        runs = np.searchsorted(values.run_ends.to_numpy(), values.offset + np.arange(len(values)), "right")
        return _decoded(values.values.cast(_plain(kind.value_type)).take(runs))
    return values


def to_numpy(name: str, values: Any, options: Options) -> Array:
    """Convert one column. Each level of lists becomes an axis, and lists of varying length become ragged rows."""
    values = _decoded(values)
    arrow, types, kind = require("pyarrow", "datasets"), _types(), values.type
    if hasattr(kind, "storage_type"):
        rows = to_numpy(name, values.storage, options)
        is_tensor = _is_tensor(kind)
        if is_tensor and kind.permutation and list(kind.permutation) != sorted(kind.permutation):
            return np.asarray(values.to_numpy_ndarray())
        return rows.reshape(len(rows), *kind.shape) if is_tensor else rows
    if _is_structured(kind):
        return as_objects([json.dumps(value, default=str) for value in values.to_pylist()])
    if is_list(kind):
        return _from_lists(name, values, options)
    if types.is_temporal(kind):
        values = _nanoseconds(name, values)
    elif types.is_decimal(kind) or types.is_null(kind):
        values = values.cast(arrow.float64())
    values = values.cast(_plain(values.type))
    if values.null_count:
        values = _filled(name, values, options)
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _plain(kind: Any) -> Any:
    """The ordinary type for text or bytes that Arrow keeps in a special way."""
    arrow, types = require("pyarrow", "datasets"), _types()
    if types.is_string_view(kind):
        return arrow.large_string()
    return arrow.large_binary() if types.is_binary_view(kind) or types.is_fixed_size_binary(kind) else kind


def _is_structured(kind: Any) -> bool:
    """Whether such values fit no array, and so are kept as JSON: maps, unions, and lists of records or of any text."""
    types, varies = _types(), False
    while is_list(kind):
        kind, varies = decoded_type(kind.value_type), varies or not types.is_fixed_size_list(kind)
    is_text = types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)
    return bool(types.is_nested(kind) or (varies and is_text))


def _nanoseconds(name: str, values: Any) -> Any:
    """Times as integers: since 1970, since midnight, or the length of a duration."""
    arrow, types, kind = require("pyarrow", "datasets"), _types(), values.type
    if types.is_duration(kind):
        finest = arrow.duration("ns")
    else:
        finest = arrow.time64("ns") if types.is_time(kind) else arrow.timestamp("ns", getattr(kind, "tz", None))
    try:
        return values.cast(finest).cast(arrow.int64())
    except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError):
        raise DatasetError(
            f"{name!r} has values of {kind} that int64 nanoseconds cannot hold, expected times from 1678 to 2261, or "
            "durations of up to 292 years: convert them to numbers, or see exclude="
        ) from None


def _filled(name: str, values: Any, options: Options) -> Any:
    """Missing numbers become NaN, as in pandas, and missing text becomes empty."""
    arrow, types, kind = require("pyarrow", "datasets"), _types(), values.type
    if types.is_string(kind) or types.is_large_string(kind):
        return values.fill_null("")
    if types.is_floating(kind) or (types.is_integer(kind) and _fits_floats(values)):
        options.warn_once(f"{name!r} has empty cells, which are read as NaN")
        return values if types.is_floating(kind) else values.cast(arrow.float64())
    raise _no_value(name)


def _fits_floats(values: Any) -> bool:
    return bool((np.abs(values.drop_null().to_numpy()) <= LARGEST_EXACT).all())


def _no_value(name: str) -> DatasetError:
    return DatasetError(f"{name!r} has nulls, expected a value at every step: fill them in, or see exclude=")


def _from_lists(name: str, values: Any, options: Options) -> Array:
    if values.null_count:
        raise _no_value(name)
    items = to_numpy(name, values.flatten(), options)
    if _types().is_fixed_size_list(values.type):
        return items.reshape(len(values), values.type.list_size, *items.shape[1:])
    if not len(values):  # nothing shows their length, so the lists that hold these are like any empty list
        return items.reshape(0)
    lengths = values.value_lengths().to_numpy()
    if items.dtype == object and len(items) and isinstance(items[0], np.ndarray):
        raise DatasetError(
            f"{name!r} has lists of lists that vary in length, but only the first axis of a step can. If each row is "
            "an episode, pass axes='episode-step'; otherwise pad the inner lists, or see exclude="
        )
    if lengths.min() == lengths.max() > 0:
        return items.reshape(len(values), -1, *items.shape[1:])
    return as_objects(np.split(items, lengths.cumsum()[:-1]))
