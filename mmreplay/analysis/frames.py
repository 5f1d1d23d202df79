"""Steps as pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema.field import Array, Field, flatten
from ..schema.kinds import kind_of

_SMALLEST_SIDE = 7
_MOST_FRAMES = 1500


def is_image(field: Field) -> bool:
    return kind_of(field).is_real and sum(side >= _SMALLEST_SIDE for side in kind_of(field).shape) >= 2


def pick_field(buf: ReplayBuffer) -> str | None:
    """The field to show: an image if there is one, and `obs` before others."""
    real = {name: field for name, field in buf.schema.items() if kind_of(field).is_real}
    return min(real, key=lambda name: (not is_image(real[name]), not name.startswith("obs")), default=None)


def _picture(row: Array, field: Field) -> Array:
    """Height by width, grey or RGB. Of a stack, the newest frame."""
    if field.stack_axis is not None and row.ndim > 2:
        row = row.take(-1, field.stack_axis)
    while row.ndim > 3:
        row = row[-1]
    if row.ndim == 3:
        row = np.moveaxis(row, 0, -1) if row.shape[0] < row.shape[-1] else row
        row = row if row.shape[-1] == 3 else row[..., -1]
    return row


def pictures(buf: ReplayBuffer, name: str, ids: Array, side: int) -> list[Any]:
    """Pillow images, about `side` pixels on their longer side. Values other than bytes are stretched to the range."""
    image, field = require("PIL.Image", "analysis"), buf.schema[name]
    thin = max(1, max(kind_of(field).shape, default=1) // side)
    frames = np.stack([_picture(flatten(buf.get(i, fields=name))[name], field)[::thin, ::thin].copy() for i in ids])
    if frames.dtype != np.uint8:
        values = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
        frames = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    zoom = max(1, side // max(frames.shape[1:3]))
    return [image.fromarray(frame.repeat(zoom, 0).repeat(zoom, 1)) for frame in frames]


def spread(ids: Array, count: int) -> Array:
    """At most `count` of `ids`, evenly, with the first and the last."""
    return ids.take(np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(np.int64))


def curves(buf: ReplayBuffer, name: str, ids: Array) -> Array:
    """The first few numbers of each row."""
    rows: Array = flatten(buf.get(ids, fields=name))[name].reshape(len(ids), -1)[:, :8].astype(float)
    return np.where(np.isfinite(rows), rows, np.nan)


def _moving_chart(buf: ReplayBuffer, name: str, ids: Array, positions: Array) -> Iterator[Any]:
    figure = require("matplotlib.figure", "analysis").Figure((4.8, 2.8), 100, layout="constrained")
    canvas = require("matplotlib.backends.backend_agg", "analysis").FigureCanvasAgg(figure)
    (axes := figure.subplots()).plot(positions, curves(buf, name, ids))
    axes.set_xlabel("step of the episode")
    canvas.draw()
    chart = require("PIL.Image", "analysis").fromarray(np.asarray(canvas.buffer_rgba())[..., :3]).quantize(64)
    for position in positions:
        x, frame = axes.transData.transform((position, 0))[0], chart.copy()
        require("PIL.ImageDraw", "analysis").Draw(frame).line([x, 0, x, chart.height], fill=(0, 0, 0))
        yield frame


def play(buf: ReplayBuffer, episode: int, path: Path, name: str | None, fps: float) -> int:
    """Write an animation of an image field, or else a chart with a moving cursor. Returns the number of frames."""
    real = [key for key, field in buf.schema.items() if kind_of(field).is_real]
    if (name := name or pick_field(buf)) is None or name not in real:
        raise SchemaError(f"got the field {name!r} to play, expected one of {real}")
    ids = spread(buf.episode(episode, fields=()).ids, _MOST_FRAMES)
    if is_image(buf.schema[name]):
        frames = pictures(buf, name, ids, 256)
    else:
        frames = list(_moving_chart(buf, name, ids, buf.links(ids)["position"]))
    # In milliseconds. Browsers slow down shorter frames, and the formats have 16 bits for the time.
    duration = round(min(max(20, 1000 / fps), 60_000))
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return len(frames)
