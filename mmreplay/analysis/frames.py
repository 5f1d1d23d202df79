"""Reading steps as pictures and as curves."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.optional import require
from ..buffer import ReplayBuffer
from ..bulk.blocks import block_rows, cut_by_size
from ..schema.field import Field
from ..schema.kinds import kind_of, numbers_of
from ..schema.names import flatten

_MIN_IMAGE_SIDE = 7  # a shorter axis is taken for channels or for a stack of frames
_MAX_CURVES = 8
_PROBED_FRAMES = 5
_DARKEST = 16  # a picture with only smaller values would look black


def is_image(field: Field) -> bool:
    """Whether the field's rows look like images: real numbers, with at least two long axes."""
    kind = kind_of(field)
    return kind.is_real and sum(side >= _MIN_IMAGE_SIDE for side in kind.shape) >= 2


def pick_field(buf: ReplayBuffer) -> str | None:
    """The field to show by default, or None if none has real numbers. Images come first, and then observations."""
    real = {name: field for name, field in buf.schema.items() if numbers_of(field).is_real}
    return min(real, key=lambda name: (not is_image(real[name]), not name.startswith("obs")), default=None)


def _is_rgba(rows: Array, field: Field) -> bool:
    """Whether the rows have four channels, of which the last is opaque. Otherwise they are a stack of frames."""
    if rows.ndim != 4 or field.stack_axis is not None or min(rows.shape[1], rows.shape[3]) != 4:
        return False
    alpha = rows[:, 3] if rows.shape[1] < rows.shape[3] else rows[..., 3]
    return bool(alpha.min() == alpha.max() and alpha.max() in (1, 255))


def _as_picture(row: Array, field: Field, is_rgba: bool = False) -> Array:
    """A row as a grey or RGB picture, with height and width as its first axes. Of a stack, it is the newest frame."""
    if field.stack_axis is not None and row.ndim > 2:
        row = row.take(-1, field.stack_axis)
    while row.ndim > 3:
        row = row[-1]
    if row.ndim == 3:
        if row.shape[0] < row.shape[-1]:  # the channels come first
            row = np.moveaxis(row, 0, -1)
        if is_rgba:
            row = row[..., :3]
        elif row.shape[-1] != 3:  # not RGB, so it is taken for a stack of grey frames
            row = row[..., -1]
    return row


def picture_size(field: Field) -> tuple[int, int]:
    """The height and the width of the pictures of an image field."""
    height, width = _as_picture(np.empty(kind_of(field).shape, bool), field).shape[:2]
    return height, width


def pictures(buf: ReplayBuffer, name: str, ids: Array, stride: int = 1) -> Iterator[Array]:
    """Yield a grey or RGB picture in uint8 for each id, with every `stride`th pixel of the image field `name`.

    Values that are not uint8, or are small like those of a segmentation map, are scaled to run from 0 to 255 over all
    the pictures together, which reads them twice. Those that are not finite become black.
    """
    field = buf.schema[name]
    size = block_rows(kind_of(field).row_bytes)
    probed = flatten(buf.get(evenly_spaced(ids, _PROBED_FRAMES), fields=name))[name]
    is_rgba = _is_rgba(probed, field)

    def read() -> Iterator[Array]:
        for first in range(0, len(ids), size):
            for row in flatten(buf.get(ids[first : first + size], fields=name))[name]:
                yield _as_picture(row, field, is_rgba)[::stride, ::stride]

    if field.dtype == np.uint8 and not 0 < probed.max() < _DARKEST:
        yield from read()
        return
    least, most = np.inf, -np.inf
    for picture in read():
        values = picture.astype(float)
        finite = np.isfinite(values)
        least = values.min(initial=least, where=finite)
        most = values.max(initial=most, where=finite)
    if least >= most:  # nothing varies, so assume the usual range of such values
        least, most = 0, (255 if most > 1 else 1)
    for picture in read():
        with np.errstate(all="ignore"):
            scaled = (picture.astype(float) - least) * (255 / (most - least))
        yield np.where(np.isfinite(scaled), scaled, 0).clip(0, 255).round().astype(np.uint8)


def enlarged(picture: Array, zoom: int) -> Array:
    """A copy of a picture in which each pixel is a square with `zoom` pixels on each side."""
    return picture.repeat(zoom, 1).repeat(zoom, 0) if zoom > 1 else picture.copy()


def thumbnails(buf: ReplayBuffer, name: str, ids: Array, side: int) -> list[Any]:
    """A Pillow image of the field `name` for each id, with about `side` pixels on its longer side."""
    pil_image = require("PIL.Image", "analysis")
    longer = max(picture_size(buf.schema[name]))
    stride, zoom = max(1, longer // side), max(1, side // longer)
    return [pil_image.fromarray(enlarged(picture, zoom)) for picture in pictures(buf, name, ids, stride)]


def evenly_spaced(ids: Array, count: int) -> Array:
    """At most `count` of `ids`, evenly spaced from the first to the last."""
    return ids.take(np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(np.int64))


def curves(buf: ReplayBuffer, name: str, ids: Array) -> Array:
    """The first few elements of each row, as a column for each curve of a chart. Infinities become NaN.

    Of a ragged field, the one curve is the length of the rows.
    """
    if buf.schema[name].ragged:
        lengths = [buf.get(ids[part], fields=name).lengths[name] for part in cut_by_size(buf, ids, [name])]
        return np.concatenate(lengths)[:, None].astype(float)
    rows: Array = flatten(buf.get(ids, fields=name))[name]
    values = rows.reshape(len(ids), -1)[:, :_MAX_CURVES].astype(float)
    return np.where(np.isfinite(values), values, np.nan)
