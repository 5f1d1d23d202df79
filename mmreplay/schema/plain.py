"""From a caller's values for any kind of field to the *plain* rows that an encoding takes.

A plain row is the bytes of its numbers in C order, or for text, bytes and ragged rows what `text.py` lays out. If a
JPEG field was given files, its plain row is a `JpegBytes`, or a tuple of them if it is a stack of frames.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError
from . import jpeg
from .defaults import default_row
from .field import MAX_ROW_BYTES, Array, Field, frame_shape
from .ragged import as_objects
from .text import encode_bytes, encode_text
from .values import as_array, cast, check_names, conform, is_list_of_rows, require_no_none

_BYTES_TYPES = (bytes, bytearray, memoryview)


def checked_rows(name: str, field: Field, value: Any, leading: tuple[int, ...]) -> Array:
    """Check the value of one step, or with `leading=(count,)` of several, and return it with one leading axis.

    For a ragged field, or a JPEG field that was given any file, that is an object array with an element for each row.
    """
    if field.ragged:
        return _row_by_row(name, field, value, leading, _ragged_row)
    if field.codec == jpeg.JPEG and not are_pixels(field, value, leading):
        return _row_by_row(name, field, value, leading, _jpeg_row)
    if field.opaque:
        rows = _row_by_row(name, field, value, leading, _bytes_row)
        return as_objects([item for row in rows for item in row]).reshape(len(rows), *(field.shape or ()))
    rows = (_pixels if field.codec == jpeg.JPEG else conform)(name, field, value, leading)
    return rows if leading else rows[None]


def plain_rows(name: str, field: Field, rows: Array) -> list[Any]:
    """The plain form of each row that `checked_rows` gave."""
    if field.text:
        try:
            return [encode_text(row) for row in rows.reshape(len(rows), -1).tolist()]
        except UnicodeEncodeError as error:
            raise SchemaError(f"field {name!r} got text that is not valid Unicode: {error}") from None
    if field.opaque:
        return [encode_bytes(row) for row in rows.reshape(len(rows), math.prod(rows.shape[1:])).tolist()]
    if field.ragged:
        return [encode_bytes([row.tobytes()]) for row in rows]
    return [row if isinstance(row, jpeg.JpegBytes | tuple) else row.tobytes() for row in rows]


def conform_steps(leaves: Mapping[str, Any], schema: Mapping[str, Field], count: int) -> dict[str, Any]:
    """`count` steps: a contiguous array for each field of fixed size, and a list of plain rows for any other."""
    leaves = with_defaults(leaves, schema, (count,))
    check_names(leaves, schema)
    block: dict[str, Any] = {}
    for name, field in schema.items():
        rows = checked_rows(name, field, leaves[name], (count,))
        block[name] = plain_rows(name, field, rows) if rows.dtype == object else np.ascontiguousarray(rows)
    return block


def with_defaults(leaves: Mapping[str, Any], schema: Mapping[str, Field], leading: tuple[int, ...]) -> dict[str, Any]:
    """Put each field's default where its value is missing or None. A None may also stand for a whole group."""
    filled = dict(leaves)
    for name, field in schema.items():
        if field.default is None:
            continue
        value = with_nones(filled.get(name)) if leading else filled.get(name)
        if value is None:
            row = _default_of(field)
            filled[name] = np.broadcast_to(row, leading + row.shape)
            for group in (name[:at] for at, letter in enumerate(name) if letter == "/"):
                if group in filled and filled[group] is None:
                    del filled[group]
        elif leading and is_list_of_rows(value) and any(item is None for item in value):
            row = _default_of(field)[()]
            filled[name] = [row if item is None else item for item in value]
    return filled


def with_nones(rows: Any) -> Any:
    """A column of Arrow or pandas as a list with None for each null, if it has any. numpy would make those NaN."""
    if hasattr(rows, "to_pylist") and hasattr(rows, "null_count") and rows.null_count:
        return rows.to_pylist()
    if getattr(rows, "hasnans", False) and not (isinstance(rows.dtype, np.dtype) and rows.dtype.kind in "fc"):
        return rows.to_numpy(object, na_value=None).tolist()
    return rows


def _default_of(field: Field) -> Array:
    assert field.shape is not None and field.dtype is not None
    return default_row(field.default, field.shape, field.dtype)


def _row_by_row(
    name: str, field: Field, value: Any, leading: tuple[int, ...], check: Callable[[str, Field, Any], Any]
) -> Array:
    if leading and (isinstance(value, (str, *_BYTES_TYPES)) or _length(value) != leading[0]):
        require_no_none(name, [value])
        raise SchemaError(
            f"field {name!r} got {value!r:.60}, expected a list with a row for each of {leading[0]} steps"
        )
    rows = list(value) if leading else [value]
    require_no_none(name, rows)
    return as_objects([check(name, field, row) for row in rows])


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return None


def _require_within_limit(name: str, size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise SchemaError(
            f"field {name!r} got a row of {size:,} bytes, expected at most {MAX_ROW_BYTES:,}; divide it among several "
            "steps or fields"
        )


def _ragged_row(name: str, field: Field, value: Any) -> Array:
    assert field.shape is not None and field.dtype is not None
    item_shape = field.shape[1:]
    _require_within_limit(name, (_length(value) or 0) * math.prod(item_shape) * field.dtype.itemsize)
    array = as_array(name, value)
    if array.shape == (0,):  # an empty list says nothing of the other axes, or of the dtype
        return np.empty((0, *item_shape), field.dtype)
    if not array.ndim or array.shape[1:] != item_shape:
        raise SchemaError(
            f"field {name!r} got a row of shape {array.shape}, expected {field.shape}, where None is any length"
        )
    return array if array.dtype == field.dtype else cast(name, array, field.dtype)


def _bytes_row(name: str, field: Field, value: Any) -> list[bytes]:
    """The values of one row, in C order."""
    row = np.empty((), object)
    if isinstance(value, _BYTES_TYPES):
        row[()] = value
    else:
        row = np.array(_as_bytes(value), object)
    if row.shape != field.shape and not {row.shape, field.shape} <= {(), (1,)}:
        raise SchemaError(f"field {name!r} got the shape {row.shape}, expected bytes in the shape {field.shape}")
    items = row.ravel().tolist()
    for item in items:
        if not isinstance(item, _BYTES_TYPES):
            raise SchemaError(f"field {name!r} got {item!r:.60} of type {type(item).__name__}, expected bytes")
    _require_within_limit(name, sum(memoryview(item).nbytes for item in items))
    return list(map(bytes, items))


def _as_bytes(value: Any) -> Any:
    """numpy would take a bytearray or a memoryview in a list for an array of numbers."""
    if isinstance(value, list | tuple):
        return list(map(_as_bytes, value))
    return bytes(value) if isinstance(value, _BYTES_TYPES) else value


def are_pixels(field: Field, value: Any, leading: tuple[int, ...]) -> bool:
    """Whether the value for a JPEG field is one array of pixels, and so holds no file."""
    shape = getattr(value, "shape", None)
    row_shape = field.shape or ()
    if shape is None or len(shape) != len(leading) + len(row_shape) or value.dtype == object:
        return False
    return len(row_shape) > 2 or shape[-1] != 1 or row_shape[-1] == 1  # otherwise, files as older OpenCV gives them


def as_pixels(name: str, value: Any) -> Array:
    """A value for a JPEG field that is not a file. Floats may well run from 0 to 1, and would be stored as black."""
    if hasattr(value, "getbands") and value.mode not in ("RGB", "L"):  # a Pillow image
        raise SchemaError(f"field {name!r} got an image of mode {value.mode}, expected RGB or L; pass its `convert`")
    try:
        array = as_array(name, value)
    except SchemaError:
        array = np.empty((), object)
    if array.dtype.kind not in "biufc":
        raise SchemaError(f"field {name!r} got {value!r:.60}, expected an array of pixels, or the bytes of a JPEG file")
    if array.dtype != np.uint8 and (array.dtype.kind not in "iu" or ((array < 0) | (array > 255)).any()):
        raise SchemaError(
            f"field {name!r} got pixels of dtype {array.dtype}, expected uint8 from 0 to 255 for JPEG. Convert them, "
            'or for images such as depth, use codec="zstd"'
        )
    return array


def _pixels(name: str, field: Field, value: Any, leading: tuple[int, ...] = ()) -> Array:
    return conform(name, field, as_pixels(name, value), leading)


def takes_files_of(field: Field, source: Field, *, is_declared: bool = True) -> bool:
    """Whether a copy can move the JPEG files of `source` into `field` as they are, and so lose nothing more.

    It encodes them again only if the frames are cut in another way, or if a lower quality was declared.
    """
    if not field.codec == source.codec == jpeg.JPEG or field.shape != source.shape:
        return False
    axes = {None if one.stack_axis is None else one.stack_axis % len(source.shape or ()) for one in (field, source)}
    return len(axes) == 1 and not (is_declared and (field.quality or 0) < (source.quality or 0))


def decoded_files(name: str, field: Field, files: Array) -> Array:
    """The pixels of a JPEG field's rows, given their files as `Steps.read` gives them."""
    shape = frame_shape(field)
    frames = jpeg.decode([_checked_file(name, field, file) for file in files.flat], shape).reshape(files.shape + shape)
    return frames if field.stack_axis is None else np.moveaxis(frames, 1, 1 + field.stack_axis % (len(shape) + 1))


def jpeg_file(value: Any) -> bytes | None:
    """The value as the bytes of a file, or None if it is no file. OpenCV and torchvision give an array of uint8."""
    if isinstance(value, _BYTES_TYPES):
        return value if isinstance(value, bytes) else bytes(value)
    shape = tuple(getattr(value, "shape", ()))
    if not shape or shape[1:] not in ((), (1,)) or not str(value.dtype).endswith("uint8"):
        return None
    data = as_array("", value).tobytes()
    return data if len(shape) == 1 or data.startswith(jpeg.MAGIC) else None


def _jpeg_row(name: str, field: Field, value: Any) -> Any:
    assert field.shape is not None
    if field.stack_axis is None:
        file = jpeg_file(value)
        return _pixels(name, field, value) if file is None else _checked_file(name, field, file)
    count = field.shape[field.stack_axis]
    files = [jpeg_file(item) for item in value] if is_list_of_rows(value) else []
    if jpeg_file(value) is None and not any(file is not None for file in files):
        return _pixels(name, field, value)
    if len(files) != count or None in files:
        raise SchemaError(
            f"field {name!r} got {value!r:.60}, expected an array of shape {field.shape}, or {count} JPEG files"
        )
    return tuple(_checked_file(name, field, file or b"") for file in files)


def _checked_file(name: str, field: Field, file: bytes) -> jpeg.JpegBytes:
    _require_within_limit(name, len(file))
    try:
        return jpeg.checked(file, frame_shape(field))
    except ValueError as error:
        raise SchemaError(
            f"field {name!r} got {len(file):,} bytes that are no sound JPEG of shape {frame_shape(field)}: {error}. "
            "Pass such a JPEG, or decode the image and pass its pixels"
        ) from None
