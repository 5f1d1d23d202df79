"""The page that compares several runs on shared axes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._util.optional import require
from ...buffer import ReplayBuffer
from . import markup
from .by_label import MAX_LABELS, MAX_VALUES, format_value, outcomes_by
from .charts import COLOURS, MIN_RATE_WINDOW, as_percentages, chart, draw_mean
from .markup import Html, number, percent, shortened
from .means import finite_mean
from .run import Run, find_damage

# Both CSS and matplotlib know these names.
_LINE_STYLES = [(colour, style) for style in ("solid", "dashed", "dotted") for colour in COLOURS]
_FINAL_SHARE = 0.1
_MAX_NOTES = 20


class _Entry(NamedTuple):
    """One of the runs, and how it is drawn."""

    name: str
    run: Run
    stop: int
    colour: str
    style: str

    @property
    def key(self) -> Html:
        return markup.line_key(shortened(self.name), self.colour, self.style)

    @property
    def origin(self) -> int:
        """The id from which its steps are counted. In a copy, the history begins before id 0."""
        return int(self.run.episodes["first_id"].min(initial=0))


def _short_names(paths: list[Path]) -> list[str]:
    """The last parts of each path: as few as tell all of the paths apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]


def _runs_table(entries: list[_Entry]) -> str:
    has_success = any(entry.run.success_label for entry in entries)
    rows = []
    for entry in entries:
        run, shown = entry.run, entry.run.shown
        final = slice(-max(1, round(_FINAL_SHARE * len(shown["length"]))), None)
        steps = entry.stop - entry.origin
        row = [entry.key, "history" if run.has_history else "live steps", f"{steps:,}", f"{len(run):,}"]
        row += [f"{run.hidden:,}", number(finite_mean(shown["return"])), number(finite_mean(shown["return"][final]))]
        if has_success:
            success = run.success_label
            row.append(markup.share_bar(finite_mean(shown[success][final]) if success else np.nan))
        rows.append(row)
    headings = ["run", "read from", "steps", "episodes", "hidden", "mean return", "final return"]
    if has_success:
        headings.append("final success")
    note = (
        f"Final values are means over the last {_FINAL_SHARE:.0%} of a run's complete episodes. "
        "Hidden episodes are left out, and the lines are moving means."
    )
    return markup.table(headings, rows) + markup.paragraph(note)


def _shared_chart(title: str, columns: list[tuple[_Entry, str]], is_rate: bool = False) -> str:
    """The moving mean of one column of each run."""

    def draw(axes: Any) -> None:
        for entry, column in columns:
            steps, values = entry.run.shown["last_id"] - entry.origin, entry.run.shown[column]
            least_window = MIN_RATE_WINDOW if is_rate else 1
            draw_mean(axes, steps, values, least_window, color=entry.colour, linestyle=entry.style, linewidth=1.4)
        if is_rate:
            as_percentages(axes)

    return chart(title, draw, "step", half_page=True)


def _charts_section(entries: list[_Entry]) -> str:
    charts = []
    with_return = [(entry, "return") for entry in entries if np.isfinite(entry.run.shown["return"]).any()]
    if with_return:
        charts.append(_shared_chart("Return", with_return))
    with_success = [(entry, label) for entry in entries if (label := entry.run.success_label)]
    if with_success:
        charts.append(_shared_chart("Success", with_success, is_rate=True))
    charts.append(_shared_chart("Length", [(entry, "length") for entry in entries]))
    return markup.heading("Over time") + markup.grid(charts, halves=True)


def _label_table(label: str, entries: list[_Entry]) -> str:
    """A row for each value of a label and a column for each run, or a sentence if there are too many values."""
    too_many = markup.paragraph(f"The label {shortened(label)} has too many values to list.")
    cells: dict[tuple[bool, str, Any], list[str]] = {}
    for column, entry in enumerate(entries):
        outcomes = outcomes_by(entry.run, label)
        if len(outcomes.values) > MAX_VALUES:
            return too_many
        for value, count, rate, mean in zip(*outcomes, strict=True):
            # The key sorts the values, even if the label has another type in each run.
            row = cells.setdefault((value is None, type(value).__name__, value), ["-"] * len(entries))
            success = "" if np.isnan(rate) else f"{percent(rate)}; "
            row[column] = f"{success}{number(mean)} ({count:,})"
    if len(cells) > MAX_VALUES:
        return too_many
    rows = [[format_value(key[-1]), *cells[key]] for key in sorted(cells)]
    return markup.table([shortened(label), *(entry.key for entry in entries)], rows) + "<br>"


def _labels_section(entries: list[_Entry]) -> str:
    holders: dict[str, list[_Entry]] = {}
    for entry in entries:
        success = entry.run.success_label
        for label in entry.run.labels:
            if label != success:
                holders.setdefault(label, []).append(entry)
    if not holders:
        return ""
    note = "Each cell has the success rate if there is one, the mean return, and in brackets the number of episodes."
    tables = [_label_table(label, holders[label]) for label in list(holders)[:MAX_LABELS]]
    left_out = markup.not_shown(len(holders) - MAX_LABELS, "label")
    return markup.heading("By label") + markup.paragraph(note) + "".join(tables) + left_out


def _notes_section(names: list[str], notes: list[dict[str, Any]]) -> str:
    """The notes in which the runs differ, such as their seeds."""
    rows = []
    for note in dict.fromkeys(name for some in notes for name in some):
        values = [some.get(note, "-") for some in notes]
        if any(value != values[0] for value in values):
            texts = map(markup.note_text, values)
            rows.append(list(map(shortened, [note, *texts])))
    if not rows:
        return ""
    table = markup.table(["note", *map(shortened, names)], rows[:_MAX_NOTES])
    return markup.heading("Notes that differ") + table + markup.not_shown(len(rows) - _MAX_NOTES, "note")


def compare(buffers: Sequence[ReplayBuffer], progress: bool | None = None) -> str:
    """The whole page, as HTML. A store that is damaged, or has no episode, is only named in the warnings."""
    if len(buffers) > len(_LINE_STYLES):
        raise ValueError(f"got {len(buffers)} stores to compare, expected at most {len(_LINE_STYLES)}")
    require("matplotlib", "analysis")  # if it is missing, fail before the stores are read
    names = _short_names([buf.path for buf in buffers])
    entries, warnings = [], []
    for buf, name, line_style in zip(buffers, names, _LINE_STYLES, strict=False):
        problems = find_damage(buf, progress)
        if not problems:
            run = Run.read(buf)
            problems = list(run.warnings())
            if len(run):
                entries.append(_Entry(name, run, buf.stop, *line_style))
            elif not problems:
                problems = ["There are no episodes."]
        warnings += [f"{name}: {problem}" for problem in problems]
    sections = [markup.warnings_section(warnings)]
    if entries:
        sections = [_runs_table(entries), *sections, _charts_section(entries), _labels_section(entries)]
    sections.append(_notes_section(names, [dict(buf.attrs) for buf in buffers]))
    return markup.page(f"{len(buffers)} runs compared", sections)
