"""The values of a JPEG field, which a caller may give as pixels or as files."""

from typing import Any

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from . import jpeg
from .field import Field, frame_shape
from .values import BYTES_TYPES, as_array, conform, is_list_of_rows, require_within_limit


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


def checked_pixels(name: str, field: Field, value: Any, leading: tuple[int, ...] = ()) -> Array:
    return conform(name, field, as_pixels(name, value), leading)


def takes_files_of(field: Field, source: Field, *, has_own_quality: bool = True) -> bool:
    """Whether a copy can move the JPEG files of `source` into `field` as they are, and so lose nothing more.

    It encodes them again only if the frames are cut in another way, or if the caller has chosen a lower quality.
    """
    if not field.codec == source.codec == jpeg.JPEG or field.shape != source.shape:
        return False
    axes = {None if one.stack_axis is None else one.stack_axis % len(source.shape or ()) for one in (field, source)}
    return len(axes) == 1 and not (has_own_quality and (field.quality or 0) < (source.quality or 0))


def decoded_files(name: str, field: Field, files: Array) -> Array:
    """The pixels of a JPEG field's rows, given their files as `Steps.read` gives them."""
    shape = frame_shape(field)
    frames = jpeg.decode([_checked_file(name, field, file) for file in files.flat], shape).reshape(files.shape + shape)
    return frames if field.stack_axis is None else np.moveaxis(frames, 1, 1 + field.stack_axis % (len(shape) + 1))


def jpeg_file(value: Any) -> bytes | None:
    """The value as the bytes of a file, or None if it is no file. OpenCV and torchvision give an array of uint8."""
    if isinstance(value, BYTES_TYPES):
        return value if isinstance(value, bytes) else bytes(value)
    shape = tuple(getattr(value, "shape", ()))
    if not shape or shape[1:] not in ((), (1,)) or not str(value.dtype).endswith("uint8"):
        return None
    data = as_array("", value).tobytes()
    return data if len(shape) == 1 or data.startswith(jpeg.MAGIC) else None


def jpeg_row(name: str, field: Field, value: Any) -> Any:
    """One step's value, checked: an array of pixels, a `JpegBytes`, or a tuple of them for a stack."""
    assert field.shape is not None
    if field.stack_axis is None:
        file = jpeg_file(value)
        return checked_pixels(name, field, value) if file is None else _checked_file(name, field, file)
    count = field.shape[field.stack_axis]
    files = [jpeg_file(item) for item in value] if is_list_of_rows(value) else []
    if jpeg_file(value) is None and not any(file is not None for file in files):
        return checked_pixels(name, field, value)
    if len(files) != count or None in files:
        raise SchemaError(
            f"field {name!r} got {value!r:.60}, expected an array of shape {field.shape}, or {count} JPEG files"
        )
    return tuple(_checked_file(name, field, file or b"") for file in files)


def _checked_file(name: str, field: Field, file: bytes) -> jpeg.JpegBytes:
    require_within_limit(name, len(file))
    try:
        return jpeg.checked(file, frame_shape(field))
    except ValueError as error:
        raise SchemaError(
            f"field {name!r} got {len(file):,} bytes that are no sound JPEG of shape {frame_shape(field)}: {error}. "
            "Pass such a JPEG, or decode the image and pass its pixels"
        ) from None
