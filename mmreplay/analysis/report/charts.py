"""Charts as HTML figures. Their size does not grow with the number of episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.optional import require
from ..frames import evenly_spaced
from .markup import escape, inline_png

BLUE, GREY = "#2563eb", "#94a3b8"
COLOURS = (BLUE, "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777", "#78350f", "#334155")

_MAX_DOTS = 3000
_MAX_MEAN_POINTS = 500
_MEAN_WINDOWS = 25  # a moving mean spans 1/25 of the episodes
MIN_RATE_WINDOW = 20
"""A success rate is over at least this many episodes, or a quarter of them. Over fewer it would only jump about."""


def chart(title: str, draw: Callable[[Any], object], xlabel: str = "", *, half_page: bool = False) -> str:
    """A `<figure>` with the chart that `draw` makes on the matplotlib axes that it is given."""
    size = (6, 3.2) if half_page else (4, 2.4)
    figure = require("matplotlib.figure", "analysis").Figure(figsize=size, dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(xlabel)
    axes.locator_params(nbins=5)
    if xlabel == "step":
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "analysis").EngFormatter(sep=""))
    draw(axes)
    return f"<figure><figcaption>{escape(title)}</figcaption>{inline_png(figure.savefig, title)}</figure>"


def draw_mean(axes: Any, steps: Array, values: Array, least_window: int = 1, **style: Any) -> None:
    """Draw the moving mean of the finite values, at the middle of each window.

    `steps` must be in ascending order.
    """
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite].astype(float)
    count = len(steps)
    if not count:
        return
    window = max(1, count // _MEAN_WINDOWS, min(least_window, count // 4))
    ends = evenly_spaced(np.arange(window - 1, count), _MAX_MEAN_POINTS)
    # Differences of a running sum would be faster, but one huge value would spoil all those after it.
    means = [values[end + 1 - window : end + 1].mean() for end in ends.tolist()]
    axes.plot(steps[ends - window // 2], means, marker="." if len(ends) == 1 else "", **style)


def as_percentages(axes: Any) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.set_yticks([0, 0.5, 1], ["0%", "50%", "100%"])


def trend_chart(title: str, steps: Array, values: Array, *, half_page: bool = False) -> str:
    """Plot a value for each episode against the id of its last step, as dots and as a moving mean."""

    def draw(axes: Any) -> None:
        dots = evenly_spaced(np.flatnonzero(np.isfinite(values)), _MAX_DOTS)
        axes.plot(steps[dots], values[dots], ".", color=GREY, markersize=3)
        draw_mean(axes, steps, values, color=BLUE)

    return chart(title, draw, "step", half_page=half_page)


def rate_chart(title: str, steps: Array, successes: Array) -> str:
    """Plot the moving share of the episodes that succeeded."""

    def draw(axes: Any) -> None:
        axes.update_datalim([(steps[0], 0), (steps[-1], 1)])
        draw_mean(axes, steps, successes, MIN_RATE_WINDOW, color=BLUE)
        as_percentages(axes)

    return chart(title, draw, "step")
