"""The section that compares a run's writers, to show which one broke, and when."""

import datetime
import math
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.optional import require
from ...sampling.table import Table, pick_rows
from . import markup
from .charts import BLUE, COLOURS, GREY, chart, draw_mean
from .lagging import STOPPED_SHARE, Returns, collect_returns, find_behind
from .markup import Html, counted, number
from .means import means_by
from .run import Run

_MAX_LISTED = 8
_MAX_WARNED = 2  # of each kind of trouble
_MAX_DRAWN_OF_MANY = 4
_MAX_DOTS = 4096
_MIN_LINE_WINDOW = 5
_BRIGHTEST_SHARE = 0.98  # a few lucky means would otherwise leave the rest of the map dark
_MAX_MAP_ROWS = 128  # more could not be told apart on the page
_STUCK_RATIO = 2  # a writer is stuck if its episode is this many times as long as any that has ended

_Remarks = dict[int, str]
"""A sentence for each writer that has one kind of trouble, the most notable first."""


def _describe_lag(returns: Returns, writer: int, entries: slice) -> str:
    step, seconds = returns.steps[entries.start], returns.times[entries.start]
    date = f" ({datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M})" if np.isfinite(seconds) else ""
    own, typical = number(returns.values[entries].mean()), number(returns.expected(entries).mean())
    when = f"since step {step:,}{date}"
    if entries.stop < returns.entries_of(writer).stop:
        when = f"from step {step:,}{date} to step {returns.steps[entries.stop - 1]:,}"
    return f"Behind {when}: a mean return of {own} against the others' {typical}."


def _with_nonfinite_return(episodes: Table) -> _Remarks:
    rows = np.flatnonzero(~np.isfinite(episodes["return"]))
    _, first_of_each_writer = np.unique(episodes["stream"][rows], return_index=True)
    rows = rows[np.sort(first_of_each_writer)]
    return {
        writer: f"Its first return that is not finite is that of episode {first_id}."
        for writer, first_id in zip(episodes["stream"][rows].tolist(), episodes["first_id"][rows], strict=True)
    }


def _stuck(episodes: Table) -> _Remarks:
    """The writers whose open episode is much longer than any that has ended."""
    lengths, is_open = episodes["length"], episodes["end"] == "open"
    if is_open.all():
        return {}
    rows = np.flatnonzero(is_open & (lengths > _STUCK_RATIO * lengths[~is_open].max()))
    return {
        int(episodes["stream"][row]): f"Episode {episodes['first_id'][row]} has gone on for {lengths[row]:,} steps."
        for row in rows
    }


def _stopped(episodes: Table, last_steps: Array) -> _Remarks:
    """The writers that have stopped, latest first, except those that a new writer has replaced, as at a restart."""
    newest = last_steps.max()
    silent = np.flatnonzero(last_steps < newest - STOPPED_SHARE * (newest - episodes["first_id"].min()))
    first_steps = np.full(len(last_steps), newest)
    np.minimum.at(first_steps, episodes["stream"], episodes["first_id"])
    starts = sorted(first_steps.tolist())
    remarks = {}
    for writer in silent[np.argsort(-last_steps[silent])].tolist():
        if starts[-1] > last_steps[writer]:
            starts.pop()  # each new writer replaces only one
        else:
            remarks[writer] = "It seems to have stopped."
    return remarks


def _lines_chart(returns: Returns, colours: dict[int, str], has_others: bool) -> str:
    def draw(axes: Any) -> None:
        if has_others:
            steps, typical = returns.typical_line()
            axes.plot(steps, typical, color=GREY, linewidth=3, marker="o" if len(steps) == 1 else "")
        for writer, colour in colours.items():
            own = returns.entries_of(writer)
            draw_mean(axes, returns.steps[own], returns.values[own], _MIN_LINE_WINDOW, color=colour, linewidth=1.3)

    title = "Return of the median writer (grey) and of some in the table" if has_others else "Return of each writer"
    return chart(title, draw, "step", half_page=True)


def _map_chart(returns: Returns, numbers: Array) -> str:
    """A row for each writer, whose colour is its mean return in each period."""
    group = math.ceil(len(numbers) / _MAX_MAP_ROWS)
    firsts = np.arange(0, len(numbers), group)
    lowest = np.fmin.reduceat(returns.means, firsts)
    brightest = np.nanquantile(lowest, _BRIGHTEST_SHARE, method="higher")
    if brightest == np.nanmin(lowest):  # as with rare successes
        brightest = np.nanmax(lowest)

    def draw(axes: Any) -> None:
        extent = (returns.edges[0], returns.edges[-1], len(firsts) - 0.5, -0.5)
        image = axes.imshow(lowest, aspect="auto", interpolation="nearest", extent=extent, vmax=brightest)
        ticks = require("matplotlib.ticker", "analysis").MaxNLocator(8, integer=True).tick_values(0, len(firsts) - 1)
        rows = np.unique(ticks[(ticks >= 0) & (ticks < len(firsts))].astype(int))
        axes.set_yticks(rows, numbers[firsts[rows]].tolist())
        axes.set_ylabel("writer")
        axes.figure.colorbar(image, pad=0.02, extend="max").outline.set_visible(False)

    title = "Mean return; white where no episode ended"
    if group > 1:
        title = f"Lowest mean return of each {group} writers"
    return chart(title, draw, "step", half_page=True)


def _writers_to_list(troubles: dict[str, _Remarks], mean_returns: Array) -> tuple[list[int], str]:
    """Choose a few of many writers, and say how they were chosen."""
    # The kinds of trouble take turns, so that one that many writers have does not crowd out the others.
    heads = [list(found)[:_MAX_LISTED] for found in troubles.values()]
    troubled = [head[at] for at in range(_MAX_LISTED) for head in heads if at < len(head)]
    if not troubled:
        lowest = np.argsort(mean_returns, kind="stable")[:_MAX_DRAWN_OF_MANY]
        return lowest.tolist(), "No writer is clearly behind. These have the lowest mean returns."
    listed = list(dict.fromkeys(troubled))[:_MAX_LISTED]
    totals = ", ".join(f"{len(found):,} {kind}" for kind, found in troubles.items() if found)
    is_cut = len(set().union(*troubles.values())) > len(listed)
    return listed, f"Writers that stand out: {totals}." + (f" The table has {len(listed)} of them." if is_cut else "")


def _by_return(episodes: Table, shown: Table, numbers: Array, last_steps: Array) -> tuple[list[str], list[str]]:
    """Charts of returns over time, and a table of all writers or of those that stand out. Also the warnings."""
    returns = collect_returns(shown, last_steps)
    lags = find_behind(returns)
    returns = returns.without(list(lags))
    behind = {writer: _describe_lag(returns, writer, entries) for writer, entries in lags.items()}
    troubles = {
        "behind the others": behind,
        "with a return that is not finite": _with_nonfinite_return(episodes),
        "in an overlong episode": _stuck(episodes),
        "stopped": _stopped(episodes, last_steps),
    }
    mean_returns = means_by(returns.writers, returns.values, len(numbers))
    has_others = len(numbers) > _MAX_LISTED
    listed, note = _writers_to_list(troubles, mean_returns) if has_others else (list(range(len(numbers))), "")
    colours = dict(zip(listed[:_MAX_DRAWN_OF_MANY] if has_others else listed, COLOURS, strict=False))
    rows = []
    for writer in listed:
        remarks = " ".join(found[writer] for found in troubles.values() if writer in found)
        rows.append(
            [
                markup.line_key(numbers[writer], colours.get(writer, "transparent")),
                f"{np.count_nonzero(shown['stream'] == writer):,}",
                number(mean_returns[writer]),
                f"{last_steps[writer]:,}",
                Html(f"<mark>{markup.escape(remarks)}</mark>"),
            ]
        )
    warnings = [
        f"Writer {numbers[writer]}: {remark}"
        for found in troubles.values()
        for writer, remark in list(found.items())[:_MAX_WARNED]
    ]
    if more := sum(map(len, troubles.values())) - len(warnings):
        warnings.append(f"Not listed here: {counted(more, 'more remark')} about writers.")
    parts = [
        markup.grid([_lines_chart(returns, colours, has_others), _map_chart(returns, numbers)], halves=True),
        markup.paragraph(note),
        markup.table(["writer", "episodes", "mean return", "last step", ""], rows),
    ]
    return parts, warnings


def _by_reward(episodes: Table, numbers: Array, last_steps: Array) -> list[str]:
    """Compare the writers by the mean reward of a step, which partial episodes have too."""
    lengths, sums = (np.bincount(episodes["stream"], episodes[name]) for name in ("length", "return"))
    rewards = sums / lengths
    ranked = np.argsort(np.where(np.isfinite(rewards), rewards, -np.inf), kind="stable")
    listed = ranked[:_MAX_LISTED] if len(numbers) > _MAX_LISTED else np.arange(len(numbers))

    def draw(axes: Any) -> None:
        dots = np.concatenate([listed, ranked[:: math.ceil(len(ranked) / _MAX_DOTS)], ranked[-1:]])
        axes.plot(numbers[dots], rewards[dots], ".", color=BLUE, markersize=4 if len(listed) < len(numbers) else 12)
        axes.locator_params(axis="x", integer=True)

    rows = [[numbers[at], f"{lengths[at]:,.0f}", f"{rewards[at]:.4g}", f"{last_steps[at]:,}"] for at in listed]
    note = "The writers have too few whole episodes to be compared by return, so this is by the reward of a step."
    if len(listed) < len(numbers):
        note += " The table has those with the lowest."
    figure = chart("Mean reward of a step", draw, "writer", half_page=True)
    table = markup.table(["writer", "steps", "mean reward", "last step"], rows)
    return [markup.paragraph(note), markup.grid([figure, table], halves=True)]


def writers_section(run: Run) -> tuple[str, list[str]]:
    """The section and its warnings, or nothing without returns or a second writer. Each environment is a writer."""
    columns = [
        name for name in ("first_id", "last_id", "length", "return", "end", "stream", "time") if name in run.shown
    ]
    episodes, shown = (
        pick_rows({name: table[name] for name in columns}, table["stream"] >= 0) for table in (run.episodes, run.shown)
    )
    # From here on a writer is an index into `numbers`, which lacks the writers whose episodes are all hidden.
    numbers, episodes["stream"] = np.unique(episodes["stream"], return_inverse=True)
    shown["stream"] = numbers.searchsorted(shown["stream"])
    if len(numbers) < 2 or not np.isfinite(episodes["return"]).any():
        return "", []
    last_steps = run.last_steps[numbers]
    if run.shows_parts or np.count_nonzero(np.isfinite(shown["return"])) < 2 * len(numbers):
        parts, warnings = _by_reward(episodes, numbers, last_steps), list[str]()
    else:
        parts, warnings = _by_return(episodes, shown, numbers, last_steps)
    return markup.heading(f"Return by writer: {counted(len(numbers), 'writer')}") + "".join(parts), warnings
