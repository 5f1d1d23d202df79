"""A self-contained HTML page about a run.

Field names and notes come from the store, so they appear only as escaped text. They are never drawn inside a chart,
where matplotlib would interpret them.
"""

import base64
import contextlib
import functools
import html
import io
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._util.optional import require
from ..buffer import ReplayBuffer
from ..bulk.blocks import BLOCK_BYTES, in_order
from ..errors import DamageError, NotLiveError
from ..sampling.episodes import is_complete, one_axis_each
from ..schema.field import Array, Field, is_float
from ..schema.kinds import numbers_of
from ..schema.meanings import FLAG_MEANINGS, meaning_of
from . import frames
from .stats import FieldStats
from .summary import (
    describe,
    disk_rows,
    format_bytes,
    headline,
    html_table,
    printable,
)

_BLUE, _GREY = "#2563eb", "#94a3b8"
_FLAGGED_ENDS = ["terminated", "truncated"]
_ENDS = [*_FLAGGED_ENDS, "cut short", "open"]

# These limits keep the page small, however large the store is.
_MAX_DOTS = 3000
_MAX_MEAN_POINTS = 500
_MAX_CURVE_POINTS = 1000
_MAX_HISTOGRAMS = 6
_MAX_DAMAGE_LINES = 20

_MEAN_WINDOWS = 25  # a moving mean spans 1/25 of the episodes
_STRIP_FRAMES = 8  # the number of columns of `.wide div` in the style sheet
_STRIP_SIDE = 168  # pixels
_BINS = 41
_MAX_INTEGER_BINS = 60
_MAX_BINNED_INTEGER = 1e12  # well below the size at which a float64 cannot hold an integer plus a half
_LOG_SCALE_RATIO = 50

_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#0f172a;max-width:1080px;margin:24px auto;padding:0 16px}
h1{margin:0;overflow-wrap:anywhere} h2{margin:24px 0 6px;font-size:19px} p{margin:4px 0;color:#475569}
.grid{display:grid;grid-template-columns:repeat(auto-fill,minmax(330px,1fr));gap:12px}
figure{margin:0} figcaption{font-weight:600} figure img{width:100%}
.wide{grid-column:1/-1} .wide div{display:grid;grid-template-columns:repeat(8,1fr);gap:4px}
.wide img{image-rendering:pixelated}
table{border-collapse:collapse;width:100%} td,th{padding:3px 10px 3px 0;text-align:left;border-bottom:1px solid #e2e8f0}
td{overflow-wrap:anywhere} li{color:#b45309}
"""


def _escape(value: object) -> str:
    return html.escape(printable(value))


def _inline_png(save: Callable[..., object], alt: str) -> str:
    """An `<img>` that embeds its data. `save` is the method that writes a Pillow image or a matplotlib figure."""
    png = io.BytesIO()
    save(png, format="png")
    return f'<img alt="{_escape(alt)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def _chart(title: str, draw: Callable[[Any], object], xlabel: str = "") -> str:
    """A `<figure>` with the chart that `draw` makes on the matplotlib axes that it is given."""
    figure = require("matplotlib.figure", "analysis").Figure(figsize=(4, 2.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(xlabel)
    axes.locator_params(nbins=5)
    draw(axes)
    return f"<figure><figcaption>{_escape(title)}</figcaption>{_inline_png(figure.savefig, title)}</figure>"


def _trend_chart(title: str, last_ids: Array, values: Array) -> str:
    """Plot a value for each episode against the id of its last step, as dots and as a moving mean."""

    def draw(axes: Any) -> None:
        count = len(last_ids)
        dots = frames.evenly_spaced(np.arange(count), _MAX_DOTS)
        axes.plot(last_ids[dots], values[dots], ".", color=_GREY, markersize=3)
        window = max(1, count // _MEAN_WINDOWS)
        window_ends = frames.evenly_spaced(np.arange(window - 1, count), _MAX_MEAN_POINTS)
        sums = np.append(0, values.cumsum())
        means = (sums[window_ends + 1] - sums[window_ends + 1 - window]) / window
        axes.plot(last_ids[window_ends], means, color=_BLUE)

    return _chart(title, draw, "step")


def _ends_chart(table: dict[str, Array]) -> str:
    labels = _ENDS[::-1]  # horizontal bars are drawn from the bottom up
    counts = [np.count_nonzero(table["end"] == end) for end in labels]
    return _chart("How episodes ended", lambda axes: axes.bar_label(axes.barh(labels, counts, color=_BLUE), padding=2))


def _bin_edges(field: Field, least: float, most: float) -> Array:
    """The edges of equal bins that cover the values. Integers in a small range get one bin each."""
    span = most - least
    if not is_float(numbers_of(field).dtype) and span < _MAX_INTEGER_BINS and abs(most) < _MAX_BINNED_INTEGER:
        return np.linspace(least - 0.5, most + 0.5, int(span) + 2)
    half_bin = span / (2 * (_BINS - 1))  # as a margin, it centres the outer bins on the extremes
    if not half_bin:  # the field is constant
        half_bin = max(0.5, abs(most) / 2)
    margin = max(half_bin, abs(most) * 1e-6)  # the edges must stay distinct if the span is tiny beside the values
    return np.linspace(least - margin, most + margin, _BINS + 1)


def _draw_histogram(counts: Array, edges: Array, axes: Any) -> None:
    tallest = counts.max()
    shortest = counts[counts > 0].min(initial=tallest)
    # On a linear scale, one dominant bar would hide the rare values, such as sparse rewards.
    log_scale = tallest > _LOG_SCALE_RATIO * shortest and tallest > counts.sum() / 2
    axes.bar(edges[:-1], counts, np.diff(edges) * 0.9, align="edge", color=_BLUE, log=log_scale)


def _histograms(buf: ReplayBuffer, stats: dict[str, FieldStats]) -> Iterator[str]:
    """Yield a histogram for each field of the rewards and the actions."""
    names = [name for name in stats if meaning_of(name.split("/")[0]) in ("reward", "action")]
    edges = {}
    for name in names[:_MAX_HISTOGRAMS]:
        _, _, least, most = stats[name].overall()
        if np.isfinite(most - least):
            edges[name] = _bin_edges(buf.schema[name], least, most)
    if not edges:
        return
    counts = {name: np.zeros(len(edges[name]) - 1, np.int64) for name in edges}
    for _, block in in_order(buf, edges, BLOCK_BYTES):
        for name, rows in block.items():
            limits = (edges[name][0], edges[name][-1])
            values = np.concatenate(rows.tolist()) if rows.dtype == object else rows  # the former if it is ragged
            counts[name] += np.histogram(values.astype(float), len(counts[name]), limits)[0]
    for name in edges:
        yield _chart(f"Values of {name}", functools.partial(_draw_histogram, counts[name], edges[name]))


def _episode_figure(buf: ReplayBuffer, label: str, table: dict[str, Array], row: int) -> str:
    """Show the episode in one row of the table, as a strip of images or as a chart."""
    first_id = int(table["first_id"][row])
    name = frames.pick_field(buf)
    title = f"{label}: episode {first_id}, return {table['return'][row]:.6g}, {table['length'][row]:,} steps"
    with contextlib.suppress(NotLiveError):  # the episode may have expired since the table was made
        ids = buf.episode(first_id, fields=()).ids
        if name and frames.is_image(buf.schema[name]):
            pictures = frames.thumbnails(buf, name, frames.evenly_spaced(ids, _STRIP_FRAMES), _STRIP_SIDE)
            strip = "".join(_inline_png(picture.save, name) for picture in pictures)
            return f'<figure class="wide"><figcaption>{_escape(title)}</figcaption><div>{strip}</div></figure>'
        if name:
            ids = frames.evenly_spaced(ids, _MAX_CURVE_POINTS)
            positions = buf.links(ids)["position"]
            curves = frames.curves(buf, name, ids)
            shown = f"length of {name}" if buf.schema[name].ragged else name
            return _chart(f"{title}; {shown}", lambda axes: axes.plot(positions, curves), "step of the episode")
    return f"<p>{_escape(title)}. Its steps cannot be shown.</p>"


def _grid_section(heading: str, figures: list[str]) -> str:
    return f'<h2>{heading}</h2><div class="grid">{"".join(figures)}</div>'


def _episode_sections(buf: ReplayBuffer, table: dict[str, Array], stats: dict[str, FieldStats]) -> list[str]:
    """The section of charts, and the section that shows the two most extreme episodes."""
    # Partial episodes would distort the returns and the lengths, so they are shown only if there are no others.
    complete = is_complete(table)
    shown = np.flatnonzero(complete) if complete.any() else np.arange(len(complete))
    shown = shown[np.argsort(table["last_id"][shown])]
    with_return = shown[np.isfinite(table["return"][shown])]

    charts = []
    if with_return.size:
        charts.append(_trend_chart("Return", table["last_id"][with_return], table["return"][with_return]))
    charts.append(_trend_chart("Length", table["last_id"][shown], table["length"][shown]))
    charts.append(_ends_chart(table))
    charts += _histograms(buf, stats)

    if with_return.size:
        ranked = with_return[np.argsort(table["return"][with_return])]
        highest, lowest = "Best", "Worst"
    else:
        ranked = shown[np.argsort(table["length"][shown])]
        highest, lowest = "Longest", "Shortest"
    extremes = [_episode_figure(buf, highest, table, ranked[-1]), _episode_figure(buf, lowest, table, ranked[0])]
    return [
        _grid_section(f"{len(table['end']):,} episodes", charts),
        _grid_section(f"{highest} and {lowest.lower()}", extremes),
    ]


def _find_warnings(stats: dict[str, FieldStats], table: dict[str, Array]) -> Iterator[str]:
    for name, found in stats.items():
        if found.nan_count:
            yield f"{name} has {found.nan_count:,} NaN values, first at the ids {found.nan_ids}."
        if found.inf_count:
            yield f"{name} has {found.inf_count:,} infinite values, first at the ids {found.inf_ids}."
        if found.steps > 1 and (found.min == found.max).all() and meaning_of(name) not in FLAG_MEANINGS:
            yield f"{name} never changes."
    if cut_short := np.count_nonzero(table["end"] == "cut short"):
        yield f"{cut_short:,} of {len(table['end']):,} episodes were cut short, by a reset, a restart or a kill."
    if not np.isin(table["end"], _FLAGGED_ENDS).any():
        yield "No episode has ended by a flag."


def _examine(buf: ReplayBuffer, progress: bool | None) -> tuple[list[str], list[str], dict[str, FieldStats]]:
    """Read the steps. Returns the warnings, the HTML sections about episodes, and the statistics of each field."""
    try:
        buf.verify(progress=progress)
    except DamageError as error:
        warnings = [f"Damaged: {damage}." for damage in error.damage[:_MAX_DAMAGE_LINES]]
        warnings.append("Nothing is drawn from a damaged store. `mmreplay copy --salvage` keeps its sound episodes.")
        return warnings, [], {}
    if not len(buf):
        return ["There are no steps."], [], {}
    table = one_axis_each(buf.episodes())
    stats = buf.stats(progress=progress)
    sections = _episode_sections(buf, table, stats)
    return list(_find_warnings(stats, table)), sections, stats


def _warnings_section(warnings: list[str]) -> str:
    if not warnings:
        return "<p>No warnings: every checksum holds, and every value is finite.</p>"
    items = "".join(f"<li>{_escape(line)}</li>" for line in warnings)
    return f"<h2>Warnings</h2><ul>{items}</ul>"


def _fields_section(info: dict[str, Any], stats: dict[str, FieldStats]) -> str:
    stats_headings = ["mean", "std", "min", "max"]
    rows = disk_rows(info)
    for row in rows:
        found = stats.get(row[0])
        row += [f"{value:.4g}" for value in found.overall()] if found else [""] * len(stats_headings)
    return "<h2>Fields</h2>" + html_table(["field", "a row", "encoding", "on disk", *stats_headings], rows)


def _notes_section(attrs: dict[str, Any]) -> str:
    if not attrs:
        return ""
    rows = [[name, note if isinstance(note, str) else json.dumps(note)] for name, note in attrs.items()]
    return "<h2>Notes</h2>" + html_table(["note", "value"], rows)


def report(buf: ReplayBuffer, progress: bool | None = None) -> str:
    """The whole page, as HTML. For a damaged store it lists the damage, and has no charts or statistics."""
    require("matplotlib", "analysis")  # if it is missing, fail before the store is read
    info = describe(buf)
    warnings, episode_sections, stats = _examine(buf, progress)
    title = _escape(buf.path.name)
    body = [
        f"<h1>{title}</h1><p>{headline(buf)}; {format_bytes(info['bytes'])} on disk</p>",
        _warnings_section(warnings),
        *episode_sections,
        _fields_section(info, stats),
        _notes_section(info["attrs"]),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style>{''.join(body)}</html>"
    )
