"""Images that a dataset has as files or as frames of a video, and pixels that are to be stored as JPEG."""

import functools
import io
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.optional import require
from ..._util.threads import threaded_map
from ...bulk.blocks import block_rows
from ...errors import DatasetError
from ...schema import jpeg
from ...schema.field import Field, completed
from ...schema.jpeg import JPEG
from ...schema.jpeg_rows import decoded_files, takes_files_of
from ...schema.kinds import step_bytes
from ...schema.ragged import as_objects
from .files import within
from .source import SourceArray, SourceBlock

_PNG = b"\x89PNG\r\n\x1a\n"
_TIFF = b"II*\0\x08\0\0\0"
_MAGICS = (jpeg.MAGIC, _PNG, _TIFF)
_FORMATS = ["JPEG", "PNG", "TIFF"]
_THREADS = min(16, os.cpu_count() or 1)


def holds_images(rows: Array) -> bool:
    """Whether these rows are image files, or frames of a video."""
    first = rows[0] if rows.dtype == object and rows.ndim == 1 and len(rows) else None
    return first.startswith(_MAGICS) if isinstance(first, bytes) else hasattr(first, "to_ndarray")


def as_files(array: SourceArray) -> SourceArray:
    """Turn an array whose rows are image files, as uint8 or as strings, into one of bytes. Others stay as they are."""
    may_be_files = len(array.shape) == 1 or (len(array.shape) == 2 and array.itemsize == 1)
    if not may_be_files or not array.shape[0]:
        return array
    first = array.read(0, 1)[0]
    is_uint8_row = isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim == 1
    if not (is_uint8_row or isinstance(first, bytes | np.void)) or not bytes(first).startswith(_MAGICS):
        return array
    return SourceArray(array.shape[:1], len(bytes(first)), lambda lo, hi: _unpadded(array.read(lo, hi)))


def _unpadded(rows: Array) -> Array:
    """Strip the zeros after each JPEG file, which never ends with one. Other files are decoded, padding and all."""
    return as_objects([file.rstrip(b"\0") if file.startswith(jpeg.MAGIC) else file for file in map(bytes, rows)])


def _reformatter() -> Any:
    """A converter for frames. PyAV's default one is set up anew for each frame, or has threads that hang a fork."""
    return require("av.video.reformatter", "video").VideoReformatter()


def pixels_of(image: Any, reformatter: Any = None) -> Array:
    """Decode a file, or convert a frame of a video."""
    if not isinstance(image, bytes):
        return np.asarray((reformatter or _reformatter()).reformat(image, format="rgb24").to_ndarray())
    bit_depth, colour_type = image[24:25], image[25:26]  # in the header of a PNG file, where the type 0 is grey
    if image.startswith(_PNG) and bit_depth == b"\x10" and colour_type != b"\0":
        return _deep_colours(image)
    opened = require("PIL.Image", "datasets").open(io.BytesIO(image), formats=_FORMATS)
    return np.asarray(opened.convert("RGB") if opened.mode == "P" else opened)


def _deep_colours(png: bytes) -> Array:
    """Decode a colour PNG of 16 bits a channel, of which Pillow would keep only 8."""
    av = require("av", "video")
    [frame] = av.CodecContext.create("png", "r").decode(av.Packet(png))
    return np.asarray(frame.to_ndarray(), np.uint16)


def field_for(first: Any, codec: str | None, *, is_chosen: bool) -> Field:
    """The field for images like this one. Unless `codec` is the format's choice, the field loses no detail."""
    if _is_jpeg(first) and (codec == JPEG or not is_chosen):
        return Field(jpeg.shape_of(first), np.uint8, codec=JPEG)
    pixels = pixels_of(first)
    fits_jpeg = pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,))
    if not is_chosen or (codec == JPEG and not fits_jpeg):
        codec = "zstd"
    return Field(pixels.shape, pixels.dtype, codec=codec)


def _is_jpeg(image: Any) -> bool:
    return isinstance(image, bytes) and image.startswith(jpeg.MAGIC)


class Images:
    """Converts images to what the new store takes, on all cores. JPEG files are kept as they are, where it can.

    Attributes
    ----------
    schema : dict of Field
        The declared fields, with the shapes of those that are encoded here filled in.
    """

    def __init__(
        self, rows: Mapping[str, Array], declared: dict[str, Field], of_source: Mapping[str, Field], files: list[str]
    ) -> None:
        """`rows` are the first steps. The other arguments are the parts of a `Declared`."""
        self.schema = dict(declared)
        self._converters: dict[str, Callable[[Array], Array]] = {}
        for name, field in declared.items():
            if name not in rows:
                continue
            values, original = rows[name], of_source.get(name, Field())
            encodes_here = field.codec == JPEG and field.stack_axis is None
            if original.codec == JPEG:  # the files of a store that was exported
                if not takes_files_of(field, original):
                    self._converters[name] = functools.partial(decoded_files, name, original)
            elif name in files:
                self._converters[name] = _to_jpeg(field) if encodes_here else _to_pixels(field)
            elif encodes_here and not field.pool and values.dtype == np.uint8 and values.ndim > 2:
                self.schema[name] = completed(name, field, Field(values.shape[1:]))
                if self.schema[name].shape == values.shape[1:]:
                    self._converters[name] = _to_jpeg(self.schema[name])
        # A block of files grows when it is decoded, so it is cut by the size of its pixels.
        as_pixels = {
            name: replace(self.schema[name], codec=None, quality=None)
            for name in self._converters
            if not (self.schema[name].codec == JPEG and _is_jpeg(rows[name][0]))
        }
        self._most_rows = block_rows(step_bytes(as_pixels))

    def converted(self, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        if not self._converters:
            return blocks
        size = self._most_rows
        parts = (block.cut(slice(lo, lo + size)) for block in blocks for lo in range(0, len(block.last), size))
        return threaded_map(self._convert, parts, _THREADS)

    def _convert(self, block: SourceBlock) -> SourceBlock:
        rows = dict(block.fields)
        for name, convert in self._converters.items():
            with within(origin_of(name, block)):
                rows[name] = convert(rows[name])
        return block._replace(fields=rows)


def origin_of(name: str, block: SourceBlock | None) -> str:
    """What messages call an image of a field."""
    return f"an image of {name!r}" + (f" in or after {block.origin}" if block and block.origin else "")


def _frames(images: Array, field: Field) -> Iterator[Array]:
    """The pixels of each image, in the field's shape."""
    assert field.shape is not None
    reformatter = _reformatter() if hasattr(images[0], "to_ndarray") else None
    for image in images:
        pixels = image if isinstance(image, np.ndarray) else pixels_of(image, reformatter)
        if pixels.shape != field.shape and (*pixels.shape, 1) != field.shape:
            raise DatasetError(
                f"the shape is {pixels.shape}, expected {field.shape}. To keep files of several sizes as they are, "
                "declare the field with the dtype bytes in schema=; see also exclude="
            )
        yield pixels.reshape(field.shape)


def _to_pixels(field: Field) -> Callable[[Array], Array]:
    return lambda images: np.stack(list(_frames(images, field)))


def _to_jpeg(field: Field) -> Callable[[Array], Array]:
    shape, quality = field.shape or (), field.quality or jpeg.DEFAULT_QUALITY

    def is_kept(image: Any) -> bool:
        return _is_jpeg(image) and jpeg.shape_of(image)[:2] == shape[:2]

    def convert(images: Array) -> Array:
        if all(map(is_kept, images)):
            return as_objects([jpeg.checked(image, shape) for image in images])
        frames = _frames(images, field)
        return as_objects([jpeg.encode(np.ascontiguousarray(frame), shape, quality) for frame in frames])

    return convert
