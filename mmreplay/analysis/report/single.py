"""The page about one run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.optional import require
from ...buffer import ReplayBuffer
from ...errors import NotLiveError
from ...sampling.table import Table
from ...schema.meanings import FLAG_MEANINGS, meaning_of
from .. import frames
from ..episodes import is_partial, ranking
from ..stats import FieldStats
from ..summary import describe, disk_rows, format_bytes, headline
from . import markup
from .by_label import labels_section
from .by_writer import writers_section
from .charts import BLUE, chart, rate_chart, trend_chart
from .histograms import histograms
from .markup import counted, escape
from .run import Run, find_damage

_ENDS = ["terminated", "truncated", "finished", "cut short", "open"]
_MAX_CURVE_POINTS = 1000
_MAX_MEMBERS = 6  # each member of a group of rewards gets a chart, if there are at most this many
_STRIP_FRAMES = 8  # one row of `.wide div` in the style sheet, or two on a phone
_STRIP_SIDE = 168  # pixels


def _ends_chart(table: Table) -> str:
    names = _ENDS[::-1]  # horizontal bars are drawn from the bottom up
    counts = [np.count_nonzero(table["end"] == end) for end in names]

    def draw(axes: Any) -> None:
        axes.bar_label(axes.barh(names, counts, color=BLUE), [f"{count:,}" for count in counts], padding=2)
        axes.spines["bottom"].set_visible(False)
        axes.set_xticks([])

    return chart("How episodes ended", draw)


def _episodes_section(buf: ReplayBuffer, run: Run, stats: dict[str, FieldStats]) -> str:
    shown, steps, success = run.shown, run.shown["last_id"], run.success_label
    of_parts = " of parts of episodes" if run.shows_parts else ""
    charts = []
    if np.isfinite(shown["return"]).any():
        charts.append(trend_chart(f"Return{of_parts}", steps, shown["return"]))
    members = [name for name in shown if name.startswith("return/")]
    if len(members) <= _MAX_MEMBERS:
        for name in members:
            title = f"Return of {markup.shortened(name.removeprefix('return/'))}"
            charts.append(trend_chart(title, steps, shown[name]))
    if success:
        charts.append(rate_chart("Success", steps, shown[success]))
    charts += [trend_chart(f"Length{of_parts}", steps, shown["length"]), _ends_chart(run.episodes)]
    charts += histograms(buf, stats)
    return markup.heading(counted(len(run), "episode")) + markup.paragraph(run.scope()) + markup.grid(charts)


def _episode_figure(buf: ReplayBuffer, label: str, table: Table, row: int) -> str:
    """Show the episode in one row of the table, as a strip of images or as a chart."""
    first_id = int(table["first_id"][row])
    name = frames.pick_field(buf)
    title = f"{label}: episode {first_id}, return {table['return'][row]:.6g}, {counted(table['length'][row], 'step')}"
    if is_partial(table)[row]:
        title += " (a part of it)"
    elif table["end"][row] == "cut short":
        title += " (cut short)"
    with contextlib.suppress(NotLiveError):  # the episode may have expired since the table was made
        ids = buf.episode(int(table["last_id"][row]), fields=()).ids
        if len(ids) < table["length"][row]:
            title += f", of which the last {len(ids):,} are live"
        if name and frames.is_image(buf.schema[name]):
            pictures = frames.thumbnails(buf, name, frames.evenly_spaced(ids, _STRIP_FRAMES), _STRIP_SIDE)
            strip = "".join(markup.inline_png(picture.save, name) for picture in pictures)
            return f'<figure class="wide"><figcaption>{escape(title)}</figcaption><div>{strip}</div></figure>'
        if name:
            ids = frames.evenly_spaced(ids, _MAX_CURVE_POINTS)
            positions = buf.links(ids)["position"]
            curves = frames.curves(buf, name, ids)
            shown = f"length of {name}" if buf.schema[name].ragged else name
            line = ".-" if len(ids) == 1 else "-"
            return chart(f"{title}; {shown}", lambda axes: axes.plot(positions, curves, line), "step of the episode")
    return markup.paragraph(f"{title}. Its steps cannot be shown.")


def _extremes_section(buf: ReplayBuffer, run: Run) -> str:
    """Show the two most extreme of the episodes that have live steps."""
    live = run.live
    ranked, column = ranking(live)
    if not ranked.size:
        return ""
    highest, lowest = ("Best", "Worst") if column == "return" else ("Longest", "Shortest")
    figures = [_episode_figure(buf, highest, live, ranked[-1]), _episode_figure(buf, lowest, live, ranked[0])]
    among = " of the live episodes" if run.has_history else ""
    return markup.heading(f"{highest} and {lowest.lower()}{among}") + markup.grid(figures)


def _field_warnings(stats: dict[str, FieldStats]) -> Iterator[str]:
    for name, found in stats.items():
        if found.nan_count:
            yield f"{name} has {found.nan_count:,} NaN values, first at the ids {found.nan_ids}."
        if found.inf_count:
            yield f"{name} has {found.inf_count:,} infinite values, first at the ids {found.inf_ids}."
        if found.steps > 1 and (found.min == found.max).all() and meaning_of(name) not in FLAG_MEANINGS:
            yield f"{name} never changes."


def _fields_section(info: dict[str, Any], stats: dict[str, FieldStats]) -> str:
    stats_headings = ["mean", "std", "min", "max"]
    rows = disk_rows(info)
    for row in rows:
        found = stats.get(row[0])
        row += [f"{value:.4g}" for value in found.overall()] if found else [""] * len(stats_headings)
    return markup.heading("Fields") + markup.table(["field", "a row", "encoding", "on disk", *stats_headings], rows)


def _notes_section(attrs: dict[str, Any]) -> str:
    if not attrs:
        return ""
    rows = [[name, markup.note_text(note)] for name, note in attrs.items()]
    return markup.heading("Notes") + markup.table(["note", "value"], rows)


def report(buf: ReplayBuffer, progress: bool | None = None) -> str:
    """The whole page, as HTML. For a damaged store it lists the damage, and has no charts or statistics."""
    require("matplotlib", "analysis")  # if it is missing, fail before the store is read
    info = describe(buf)
    summary = f"{headline(buf)}; {format_bytes(info['bytes'])} on disk"
    stats: dict[str, FieldStats] = {}
    sections = []
    warnings = find_damage(buf, progress)
    if not warnings:
        run = Run.read(buf)
        if len(run.live["length"]):
            stats = buf.stats(progress=progress)
        if not len(buf):
            warnings.append("There are no live steps." if len(run) else "There are no steps.")
        warnings += [*_field_warnings(stats), *run.warnings()]
        if run.hidden:
            summary += f"; {counted(run.hidden, 'hidden episode')} left out"
        if len(run):
            episodes = _episodes_section(buf, run, stats)
            writers, troubles = writers_section(run)
            warnings = troubles + warnings
            sections = [episodes, writers, labels_section(run), _extremes_section(buf, run)]
    all_is_well = markup.paragraph("No warnings: every checksum holds, and every value is finite.")
    body = [
        markup.paragraph(summary),
        markup.warnings_section(warnings) or all_is_well,
        *sections,
        _fields_section(info, stats),
        _notes_section(info["attrs"]),
    ]
    return markup.page(buf.path.name, body)
