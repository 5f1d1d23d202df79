"""Histograms of the rewards and the actions."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...buffer import ReplayBuffer
from ...bulk.blocks import BLOCK_BYTES, in_order
from ...internals import Internals
from ...schema.field import Field, is_float
from ...schema.kinds import numbers_of
from ...schema.meanings import meaning_of
from ..stats import FieldStats
from .charts import BLUE, chart

_MAX_HISTOGRAMS = 6
_BINS = 41
_MAX_INTEGER_BINS = 60
_MAX_BINNED_INTEGER = 1e12  # well below the size at which a float64 cannot hold an integer plus a half
_LOG_SCALE_RATIO = 50


def _bin_edges(field: Field, least: float, most: float) -> Array:
    """The edges of equal bins that cover the values. For integers, each bin covers the same number of them."""
    span = most - least
    may_be_integers = not is_float(numbers_of(field).dtype) or (span >= _BINS and least % 1 == most % 1 == 0)
    if may_be_integers and max(-least, most) < _MAX_BINNED_INTEGER:
        width = span // _MAX_INTEGER_BINS + 1
        return least - 0.5 + width * np.arange(span // width + 2)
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
    axes.bar(edges[:-1], counts, np.diff(edges) * 0.9, align="edge", color=BLUE, log=log_scale)
    axes.locator_params(axis="x", integer=bool(edges[1] - edges[0] >= 1))


def histograms(buf: ReplayBuffer, stats: dict[str, FieldStats]) -> Iterator[str]:
    """Yield a histogram for each field of the rewards and the actions, over the live steps that are not hidden."""
    names = [name for name in stats if meaning_of(name.split("/")[0]) in ("reward", "action")]
    edges = {}
    for name in names[:_MAX_HISTOGRAMS]:
        _, _, least, most = stats[name].overall()
        if np.isfinite(most - least):
            edges[name] = _bin_edges(buf.schema[name], least, most)
    if not edges:
        return
    counts = {name: np.zeros(len(edges[name]) - 1, np.int64) for name in edges}
    for _, block in in_order(buf, edges, BLOCK_BYTES, keep=Internals(buf).member_mask):
        for name, rows in block.items():
            limits = (edges[name][0], edges[name][-1])
            is_ragged = rows.dtype == object
            values = np.concatenate(rows.tolist()) if is_ragged else rows
            counts[name] += np.histogram(values.astype(float), len(counts[name]), limits)[0]
    for name in edges:
        yield chart(f"Values of {name}", functools.partial(_draw_histogram, counts[name], edges[name]))
