"""Showing steps as images, charts and animations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..buffer import ReplayBuffer
from ..bulk.blocks import cut_by_size
from ..errors import SchemaError
from ..schema.field import Array, Field, flatten
from ..schema.kinds import kind_of, numbers_of

_MIN_IMAGE_SIDE = 7  # a shorter axis is taken for channels or for a stack of frames
_MAX_CURVES = 8
_MAX_FRAMES = 1500
_ANIMATION_SIDE = 256  # pixels
_CHART_COLOURS = 64
_MIN_FRAME_MS = 20  # browsers slow down an animation whose frames are shorter
_MAX_FRAME_MS = 60_000  # the file formats have 16 bits for the duration


def is_image(field: Field) -> bool:
    """Whether the field's rows look like images: real numbers, with at least two long axes."""
    kind = kind_of(field)
    return kind.is_real and sum(side >= _MIN_IMAGE_SIDE for side in kind.shape) >= 2


def pick_field(buf: ReplayBuffer) -> str | None:
    """The field to show by default, or None if none has real numbers. Images come first, and then observations."""
    real = {name: field for name, field in buf.schema.items() if numbers_of(field).is_real}
    return min(real, key=lambda name: (not is_image(real[name]), not name.startswith("obs")), default=None)


def _as_picture(row: Array, field: Field) -> Array:
    """A row as a grey or RGB picture, with height and width as its first axes. Of a stack, it is the newest frame."""
    if field.stack_axis is not None and row.ndim > 2:
        row = row.take(-1, field.stack_axis)
    while row.ndim > 3:
        row = row[-1]
    if row.ndim == 3:
        if row.shape[0] < row.shape[-1]:  # the channels come first
            row = np.moveaxis(row, 0, -1)
        if row.shape[-1] != 3:  # not RGB, so it is taken for a stack of grey frames
            row = row[..., -1]
    return row


def pictures(buf: ReplayBuffer, name: str, ids: Array, side: int) -> list[Any]:
    """A Pillow image of the field `name` for each id, with about `side` pixels on its longer side.

    Values that are not uint8 are scaled to run from 0 to 255 over all the images together.
    """
    pil_image = require("PIL.Image", "analysis")
    field = buf.schema[name]
    stride = max(1, max(kind_of(field).shape, default=1) // side)

    def read_shrunk(step: int) -> Array:
        row = flatten(buf.get(step, fields=name))[name]
        return _as_picture(row, field)[::stride, ::stride].copy()  # a view would keep the whole row in memory

    frames = np.stack([read_shrunk(step) for step in ids])
    if frames.dtype != np.uint8:
        values = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
        frames = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    zoom = max(1, side // max(frames.shape[1:3]))
    return [pil_image.fromarray(frame.repeat(zoom, 0).repeat(zoom, 1)) for frame in frames]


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


def _chart_frames(buf: ReplayBuffer, name: str, ids: Array, positions: Array) -> Iterator[Any]:
    """Yield a Pillow image for each id: a chart of the field, with a cursor at that step's position in its episode."""
    figure = require("matplotlib.figure", "analysis").Figure(figsize=(4.8, 2.8), dpi=100, layout="constrained")
    canvas = require("matplotlib.backends.backend_agg", "analysis").FigureCanvasAgg(figure)
    axes = figure.subplots()
    axes.plot(positions, curves(buf, name, ids))
    axes.set_xlabel("step of the episode")
    axes.set_ylabel("length" if buf.schema[name].ragged else "")
    canvas.draw()
    rgb = np.asarray(canvas.buffer_rgba())[..., :3]
    chart = require("PIL.Image", "analysis").fromarray(rgb).quantize(_CHART_COLOURS)
    image_draw = require("PIL.ImageDraw", "analysis")
    for position in positions:
        x = axes.transData.transform((position, 0))[0]
        frame = chart.copy()
        image_draw.Draw(frame).line([x, 0, x, chart.height], fill=(0, 0, 0))
        yield frame


def play(buf: ReplayBuffer, episode: int, path: Path, name: str | None, fps: float) -> int:
    """Write an animation of one episode to `path`, and return the number of frames.

    It shows the field `name`, or else the one from `pick_field`. A field that is not an image is shown as a chart with
    a moving cursor. Raises `SchemaError` if the field is unknown, or does not have real numbers.
    """
    real = [key for key, field in buf.schema.items() if numbers_of(field).is_real]
    name = name or pick_field(buf)
    if name is None or name not in real:
        raise SchemaError(f"got the field {name!r} to play, expected one of {real}")
    ids = evenly_spaced(buf.episode(episode, fields=()).ids, _MAX_FRAMES)
    if is_image(buf.schema[name]):
        frames = pictures(buf, name, ids, _ANIMATION_SIDE)
    else:
        frames = list(_chart_frames(buf, name, ids, buf.links(ids)["position"]))
    frame_ms = round(min(max(_MIN_FRAME_MS, 1000 / fps), _MAX_FRAME_MS))
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=frame_ms, loop=0)
    return len(frames)
