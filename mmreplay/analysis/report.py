"""One self-contained page about a run. Names and notes appear only as escaped text, never inside a chart."""

import base64
import contextlib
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
from ..schema.field import Array
from . import frames
from .stats import FieldStats
from .summary import describe, encoding, form, headline, html_table, printable, size

_BLUE, _GREY = "#2563eb", "#94a3b8"
_ENDS = ["terminated", "truncated", "cut short", "open"]
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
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


def _text(value: object) -> str:
    return html.escape(printable(value))


def _png(save: Callable[..., object], alt: str) -> str:
    save(data := io.BytesIO(), format="png")
    return f'<img alt="{_text(alt)}" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'


def _chart(title: str, draw: Callable[[Any], object], xlabel: str = "") -> str:
    figure = require("matplotlib.figure", "analysis").Figure((4, 2.4), 150, layout="constrained")
    (axes := figure.subplots()).spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(xlabel)
    axes.locator_params(nbins=5)
    draw(axes)
    return f"<figure><figcaption>{_text(title)}</figcaption>{_png(figure.savefig, title)}</figure>"


def _over_time(title: str, ids: Array, values: Array) -> str:
    def draw(axes: Any) -> None:
        some, width = frames.spread(np.arange(len(ids)), 3000), max(1, len(ids) // 25)
        sums = np.append(0, values.cumsum())
        axes.plot(ids[some], values[some], ".", color=_GREY, markersize=3)
        means = frames.spread(np.arange(width - 1, len(ids)), 500)
        axes.plot(ids[means], (sums[means + 1] - sums[means + 1 - width]) / width, color=_BLUE)

    return _chart(title, draw, "step")


def _histograms(buf: ReplayBuffer, stats: dict[str, FieldStats]) -> Iterator[str]:
    edges = {}
    for name in [name for name in stats if name.split("/")[0] in ("reward", "action")][:6]:
        *_, least, most = stats[name].overall()
        if np.isfinite(most - least):
            whole = np.dtype(buf.schema[name].dtype).kind != "f" and most - least < 60 and abs(most) < 1e12
            margin = 0.5 if whole else max((most - least) / 80 or max(0.5, abs(most) / 2), abs(most) * 1e-6)
            edges[name] = np.linspace(least - margin, most + margin, int(most - least) + 2 if whole else 42)
    counts = {name: np.zeros(len(some) - 1, np.int64) for name, some in edges.items()}
    for _, block in in_order(buf, edges, BLOCK_BYTES) if edges else ():
        for name, rows in block.items():
            counts[name] += np.histogram(rows.astype(float), len(counts[name]), tuple(edges[name][[0, -1]]))[0]
    for name, heights in counts.items():

        def draw(axes: Any, heights: Array = heights, edges: Array = edges[name]) -> None:
            top = heights.max()
            skewed = top > 50 * heights[heights > 0].min(initial=top) and top > heights.sum() / 2
            axes.bar(edges[:-1], heights, np.diff(edges) * 0.9, align="edge", color=_BLUE, log=skewed)

        yield _chart(f"Values of {name}", draw)


def _episode(buf: ReplayBuffer, title: str, table: dict[str, Array], at: int) -> str:
    first, name = int(table["first_id"][at]), frames.pick_field(buf)
    title = f"{title}: episode {first}, return {table['return'][at]:.6g}, {table['length'][at]:,} steps"
    with contextlib.suppress(NotLiveError):
        ids = buf.episode(first, fields=()).ids
        if name and frames.is_image(buf.schema[name]):
            strip = "".join(_png(one.save, name) for one in frames.pictures(buf, name, frames.spread(ids, 8), 168))
            return f'<figure class="wide"><figcaption>{_text(title)}</figcaption><div>{strip}</div></figure>'
        if name:
            ids = frames.spread(ids, 1000)
            values = buf.links(ids)["position"], frames.curves(buf, name, ids)
            return _chart(f"{title}; {name}", lambda axes: axes.plot(*values), "step of the episode")
    return f"<p>{_text(title)}. Its steps cannot be shown.</p>"


def _warnings(stats: dict[str, FieldStats], table: dict[str, Array]) -> Iterator[str]:
    for name, found in stats.items():
        for kind, count, ids in (("NaN", found.nan_count, found.nan_ids), ("infinite", found.inf_count, found.inf_ids)):
            if count:
                yield f"{name} has {count:,} {kind} values, first at the ids {ids}."
        if found.steps > 1 and (found.min == found.max).all() and name not in ("terminated", "truncated"):
            yield f"{name} never changes."
    if cut := np.count_nonzero(table["end"] == "cut short"):
        yield f"{cut:,} of {len(table['end']):,} episodes were cut short, by a reset, a restart or a kill."
    if not np.isin(table["end"], _ENDS[:2]).any():
        yield "No episode has ended by a flag."


def _findings(buf: ReplayBuffer, progress: bool | None) -> tuple[list[str], list[str], dict[str, FieldStats]]:
    """Warnings, sections of the page, and statistics."""
    table, stats = buf.episodes(), buf.stats(progress=progress)
    whole = np.isin(table["end"], _ENDS[:2]) & ~table["expired"]
    shown = np.flatnonzero(whole if whole.any() else ~whole)
    shown = shown[np.argsort(table["last_id"][shown])]
    scored = shown[np.isfinite(table["return"][shown])]
    charts = [_over_time("Return", table["last_id"][scored], table["return"][scored])] if scored.size else []
    charts.append(_over_time("Length", table["last_id"][shown], table["length"][shown]))
    ends = [np.count_nonzero(table["end"] == end) for end in _ENDS[::-1]]
    charts.append(
        _chart("How episodes ended", lambda axes: axes.bar_label(axes.barh(_ENDS[::-1], ends, color=_BLUE), padding=2))
    )
    charts += _histograms(buf, stats)
    ranked = scored[np.argsort(table["return"][scored])] if scored.size else shown[np.argsort(table["length"][shown])]
    titles = ("Best", "Worst") if scored.size else ("Longest", "Shortest")
    extremes = [_episode(buf, title, table, at) for title, at in zip(titles, ranked[[-1, 0]], strict=True)]
    sections = [
        f'<h2>{len(table["end"]):,} episodes</h2><div class="grid">{"".join(charts)}</div>',
        f'<h2>{" and ".join(titles).capitalize()}</h2><div class="grid">{"".join(extremes)}</div>',
    ]
    return list(_warnings(stats, table)), sections, stats


def report(buf: ReplayBuffer, progress: bool | None = None) -> str:
    require("matplotlib", "analysis")
    info, warnings, sections, stats = describe(buf), [], list[str](), dict[str, FieldStats]()
    try:
        buf.verify(progress=progress)
    except DamageError as error:
        warnings = [f"Damaged: {found}." for found in error.damage[:20]]
        warnings.append("Nothing is drawn from a damaged store. `mmreplay copy --salvage` keeps its sound episodes.")
    else:
        warnings, sections, stats = _findings(buf, progress) if len(buf) else (["There are no steps."], [], {})
    rows = [
        [name, form(field), encoding(field), size(info["fields"][name]["bytes"])]
        + ([f"{value:.4g}" for value in stats[name].overall()] if name in stats else [""] * 4)
        for name, field in buf.schema.items()
    ]
    rows += [[f"(pool {name})", "", "", size(pool["bytes"]), *[""] * 4] for name, pool in info["pools"].items()]
    notes = [[name, note if isinstance(note, str) else json.dumps(note)] for name, note in info["attrs"].items()]
    body = [
        f"<h1>{_text(buf.path.name)}</h1><p>{headline(buf)}; {size(info['bytes'])} on disk</p>",
        f"<h2>Warnings</h2><ul>{''.join(f'<li>{_text(line)}</li>' for line in warnings)}</ul>"
        if warnings
        else "<p>No warnings: every checksum holds, and every value is finite.</p>",
        *sections,
        "<h2>Fields</h2>" + html_table(["field", "a row", "encoding", "on disk", "mean", "std", "min", "max"], rows),
        "<h2>Notes</h2>" + html_table(["note", "value"], notes) if notes else "",
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{_text(buf.path.name)}</title><style>{_STYLE}</style>{''.join(body)}</html>"
    )
