"""Images that a dataset has as files or as frames of a video, and pixels that are to be stored as JPEG."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._util.optional import require
from ..._util.threads import threaded_map
from ...bulk.blocks import block_rows
from ...errors import DatasetError
from ...schema import jpeg
from ...schema.field import Array, Field, completed
from ...schema.jpeg import JPEG
from ...schema.jpeg_rows import decoded_files, takes_files_of
from ...schema.kinds import step_bytes
from ...schema.ragged import as_objects
from .files import within
from .source import SourceArray, SourceBlock

_PNG = b"\x89PNG\r\n\x1a\n"
_MAGICS = (jpeg.MAGIC, _PNG, b"II*\0\x08\0\0\0")
_FORMATS = ["JPEG", "PNG", "TIFF"]
_THREADS = min(16, os.cpu_count() or 1)


def holds_images(rows: Array) -> bool:
    """Whether these rows are image files, or frames of a video."""
    first = rows[0] if rows.dtype == object and rows.ndim == 1 and len(rows) else None
    return first.startswith(_MAGICS) if isinstance(first, bytes) else hasattr(first, "to_ndarray")


def as_files(array: SourceArray) -> SourceArray:
    """If each row is an image file as numbers or as a string, perhaps padded with zeros, the array of those files."""
    if len(array.shape) > 2 or not array.shape[0] or (array.itemsize != 1 and len(array.shape) == 2):
        return array
    first = array.read(0, 1)[0]
    if not (isinstance(first, bytes | np.void) or (getattr(first, "dtype", None) == np.uint8 and np.ndim(first) == 1)):
        return array
    if not bytes(first).startswith(_MAGICS):
        return array
    return SourceArray(array.shape[:1], len(bytes(first)), lambda lo, hi: _unpadded(array.read(lo, hi)))


def _unpadded(rows: Array) -> Array:
    """A JPEG file never ends with a zero, and other decoders ignore what follows a file."""
    return as_objects([file.rstrip(b"\0") if file.startswith(jpeg.MAGIC) else file for file in map(bytes, rows)])


def _reformatter() -> Any:
    """PyAV's default is slow to set up for each frame, or in later versions has threads that hang a forked process."""
    return require("av.video.reformatter", "video").VideoReformatter()


def pixels_of(image: Any, reformatter: Any = None) -> Array:
    """Decode a file, or convert a frame of a video."""
    if not isinstance(image, bytes):
        return np.asarray((reformatter or _reformatter()).reformat(image, format="rgb24").to_ndarray())
    if image.startswith(_PNG) and image[24:25] == b"\x10" and image[25:26] != b"\0":
        return _deep_colours(image)
    opened = require("PIL.Image", "datasets").open(io.BytesIO(image), formats=_FORMATS)
    return np.asarray(opened.convert("RGB") if opened.mode == "P" else opened)


def _deep_colours(png: bytes) -> Array:
    """Decode a colour PNG of 16 bits a channel, of which Pillow would keep only 8."""
    av = require("av", "video")
    [frame] = av.CodecContext.create("png", "r").decode(av.Packet(png))
    return np.asarray(frame.to_ndarray(), np.uint16)


def field_for(first: Any, codec: str | None, *, is_chosen: bool) -> Field:
    """The field for images like this one. Unless the format has chosen `codec`, nothing is lost."""
    if is_jpeg(first) and (codec == JPEG or not is_chosen):
        return Field(jpeg.shape_of(first), np.uint8, codec=JPEG)
    pixels = pixels_of(first)
    fits_jpeg = pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,))
    if not is_chosen or (codec == JPEG and not fits_jpeg):
        codec = "zstd"
    return Field(pixels.shape, pixels.dtype, codec=codec)


def is_jpeg(image: Any) -> bool:
    return isinstance(image, bytes) and image.startswith(jpeg.MAGIC)


class Images:
    """Converts images to what the new store takes, on all cores. JPEG files are kept as they are, where it can."""

    def __init__(
        self, rows: Mapping[str, Array], declared: dict[str, Field], of_source: Mapping[str, Field], files: list[str]
    ) -> None:
        """`files` are the fields that have files or frames, and `of_source` describes those that a store exported."""
        self._converters: dict[str, Callable[[Array], Array]] = {}
        for name, field in list(declared.items()):
            if name not in rows:
                continue
            values, source = rows[name], of_source.get(name, Field())
            encodes_here = field.codec == JPEG and field.stack_axis is None
            if source.codec == JPEG:
                if not takes_files_of(field, source):
                    self._converters[name] = lambda files, name=name, old=source: decoded_files(name, old, files)  # type: ignore[misc]
            elif name in files:
                self._converters[name] = _to_jpeg(field) if encodes_here else _to_pixels(field)
            elif encodes_here and not field.pool and values.dtype == np.uint8 and values.ndim > 2:
                declared[name] = completed(name, field, Field(values.shape[1:]))
                if declared[name].shape == values.shape[1:]:
                    self._converters[name] = _to_jpeg(declared[name])
        decoded = [name for name in self._converters if not (declared[name].codec == JPEG and is_jpeg(rows[name][0]))]
        plain = {name: replace(declared[name], codec=None, quality=None) for name in decoded}
        self._most_rows = block_rows(step_bytes(plain, decoded))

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
        return is_jpeg(image) and jpeg.shape_of(image)[:2] == shape[:2]

    def convert(images: Array) -> Array:
        if all(map(is_kept, images)):
            return as_objects([jpeg.checked(image, shape) for image in images])
        frames = _frames(images, field)
        return as_objects([jpeg.encode(np.ascontiguousarray(frame), shape, quality) for frame in frames])

    return convert
