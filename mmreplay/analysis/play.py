"""One episode as a video or an animation, with a panel for each field that is shown."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.optional import require
from .._util.progress import bar
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema.kinds import numbers_of
from ..schema.meanings import is_next
from ..schema.names import is_within, select
from .frames import curves, enlarged, evenly_spaced, is_image, pick_field, picture_size, pictures
from .mp4 import write_mp4

SUFFIXES = (".mp4", ".gif", ".webp", ".png")

_SIDE = 256  # pixels; smaller cameras are enlarged towards it, and in an animation larger ones are reduced
_MAX_WIDTH = 3840  # browsers may fail to decode a wider video
_MAX_CURVE_POINTS = 1500
_CHART_COLOURS = 64

_MAX_ANIMATION_FRAMES = 1500  # Pillow holds them all in memory
_MIN_FRAME_MS = 20  # browsers slow down an animation whose frames are shorter
_MAX_FRAME_MS = 60_000  # the file formats have 16 bits for the duration


class _Panel(NamedTuple):
    """The pictures of one field, and how much to enlarge them."""

    pictures: Iterator[Array]
    height: int
    width: int
    zoom: int = 1


def _fields_to_show(buf: ReplayBuffer, wanted: Sequence[str], all_cameras: bool) -> list[str]:
    """The flat names for `wanted`. A group stands for its cameras or, if it has none, for its fields of numbers."""
    schema = buf.schema
    real = [name for name, field in schema.items() if numbers_of(field).is_real]
    cameras = [name for name in real if is_image(schema[name])]
    if not wanted:
        default = pick_field(buf)
        if default is None:
            raise SchemaError(f"{buf.path} has no field of real numbers to play")
        before_action = [name for name in cameras if not is_next(name)]
        return (before_action or cameras or [default]) if all_cameras else [default]
    names: list[str] = []
    for given in wanted:
        if not any(is_within(name, given) for name in real):
            raise SchemaError(f"got the field {given!r} to play, expected one of {real}, or a group of them")
        members = select(real, given)
        names += [name for name in members if name in cameras] or members
    return list(dict.fromkeys(names))


def _camera_panel(buf: ReplayBuffer, name: str, ids: Array, is_video: bool) -> _Panel:
    height, width = picture_size(buf.schema[name])
    longer = max(height, width)
    stride = math.ceil(longer / _MAX_WIDTH) if is_video else max(1, longer // _SIDE)
    zoom = max(1, _SIDE // longer)
    return _Panel(pictures(buf, name, ids, stride), math.ceil(height / stride), math.ceil(width / stride), zoom)


def _chart_panel(buf: ReplayBuffer, name: str, ids: Array) -> _Panel:
    """A chart of the field over the episode, with a cursor at each step in turn."""
    figure = require("matplotlib.figure", "analysis").Figure(figsize=(4.8, 2.8), dpi=100, layout="constrained")
    canvas = require("matplotlib.backends.backend_agg", "analysis").FigureCanvasAgg(figure)
    axes = figure.subplots()
    positions = buf.links(ids)["position"]
    drawn = evenly_spaced(np.arange(len(ids)), _MAX_CURVE_POINTS)
    axes.plot(positions[drawn], curves(buf, name, ids[drawn]))
    axes.update_datalim([(positions[0], 0), (positions[-1], 0)], updatey=False)  # the curves may be NaN there
    axes.set_xlabel("step of the episode")
    axes.set_ylabel("length" if buf.schema[name].ragged else "")
    canvas.draw()
    chart = np.array(canvas.buffer_rgba())[..., :3].copy()
    columns = axes.transData.transform(np.c_[positions, np.zeros(len(ids))])[:, 0].astype(int)

    def with_cursor(column: int) -> Array:
        picture: Array = chart.copy()
        picture[:, column : column + 1] = 0
        return picture

    return _Panel(map(with_cursor, columns), chart.shape[0], chart.shape[1])


def _side_by_side(panels: list[_Panel]) -> Iterator[Array]:
    """Yield frames that have the panels from left to right, and in further rows if one would be too wide.

    Each panel is enlarged by a whole factor towards the height of the tallest, and is centred on black.
    """
    if len(panels) == 1:
        yield from (enlarged(picture, panels[0].zoom) for picture in panels[0].pictures)
        return
    row_height = max(panel.height * panel.zoom for panel in panels)
    zooms = [min(row_height // panel.height, _MAX_WIDTH // panel.width) for panel in panels]
    places = []
    top = left = frame_width = 0
    for panel, zoom in zip(panels, zooms, strict=True):
        height, width = panel.height * zoom, panel.width * zoom
        if left + width > _MAX_WIDTH:
            top, left = top + row_height, 0
        centred_top = top + (row_height - height) // 2
        places.append((slice(centred_top, centred_top + height), slice(left, left + width)))
        left += width
        frame_width = max(frame_width, left)
    for step_pictures in zip(*(panel.pictures for panel in panels), strict=True):
        frame = np.zeros((top + row_height, frame_width, 3), np.uint8)
        for picture, zoom, place in zip(step_pictures, zooms, places, strict=True):
            frame[place] = np.atleast_3d(enlarged(picture, zoom))
        yield frame


def _write_animation(frames: Iterable[Array], path: Path, fps: float, only_charts: bool) -> None:
    pil_image = require("PIL.Image", "analysis")
    images = map(pil_image.fromarray, frames)
    if only_charts:  # one palette for all frames saves time, and three quarters of the memory
        first = next(images)
        palette = first.quantize(_CHART_COLOURS)
        undithered = pil_image.Dither.NONE
        held = [image.quantize(palette=palette, dither=undithered) for image in itertools.chain([first], images)]
    else:
        held = list(images)
    frame_ms = round(min(max(_MIN_FRAME_MS, 1000 / fps), _MAX_FRAME_MS))
    held[0].save(path, save_all=True, append_images=held[1:], duration=frame_ms, loop=0)


def play(
    buf: ReplayBuffer, episode: int, path: Path, fields: Sequence[str], fps: float, progress: bool | None = None
) -> tuple[int, list[str]]:
    """Write one episode to `path`, whose suffix is one of `SUFFIXES`. Returns the number of frames, and the fields.

    An MP4 has every step, and by default every camera except those of the next observation. The other formats have a
    limited number of evenly spaced steps, and by default the one field from `pick_field`. A field that is not an image
    is shown as a chart. Raises `SchemaError` if a field is unknown, or does not have real numbers.
    """
    is_video = path.suffix.lower() == ".mp4"
    ids = buf.episode(episode, fields=()).ids
    if not is_video:
        ids = evenly_spaced(ids, _MAX_ANIMATION_FRAMES)
    names = _fields_to_show(buf, fields, all_cameras=is_video)
    cameras = [name for name in names if is_image(buf.schema[name])]
    panels = [
        _camera_panel(buf, name, ids, is_video) if name in cameras else _chart_panel(buf, name, ids) for name in names
    ]
    with bar("Drawing", len(ids), progress) as advance:

        def counted_frames() -> Iterator[Array]:
            for frame in _side_by_side(panels):
                yield frame
                advance(1)

        if is_video:
            write_mp4(counted_frames(), path, fps)
        else:
            _write_animation(counted_frames(), path, fps, only_charts=not cameras)
    return len(ids), names
