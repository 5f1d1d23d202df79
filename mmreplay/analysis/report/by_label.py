"""The section with the success rate and the mean return for each value of each label."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Array
from . import markup
from .charts import trend_chart
from .markup import counted, number, shortened
from .means import means_by
from .run import Run

MAX_LABELS = 12
MAX_VALUES = 50
_COMMONEST_OF_MANY = 10


class Outcomes(NamedTuple):
    """How the episodes with each value of a label went. Each member has an entry for each value."""

    values: list[Any]
    """In ascending order, and then None for the episodes without the label, if there are any."""
    episodes: Array
    success_rates: Array
    """NaN where no episode says whether it succeeded."""
    mean_returns: Array


def _distinct(column: Array) -> tuple[list[Any], Array]:
    """The values of a label as `Outcomes` lists them, and for each episode an index into them."""
    if column.dtype != object:
        numbers, indices = np.unique(column, return_inverse=True)
        return [None if math.isnan(value) else value for value in numbers.tolist()], indices
    texts = column.tolist()  # `np.unique` would sort all of the strings, which is much slower than a dict
    ordered = sorted(set(texts), key=lambda text: (not text, text))
    index_of = {text: at for at, text in enumerate(ordered)}
    return [text or None for text in ordered], np.fromiter(map(index_of.__getitem__, texts), np.int64, len(texts))


def outcomes_by(run: Run, label: str) -> Outcomes:
    values, indices = _distinct(run.shown[label])
    count, success = len(values), run.success_label
    rates = means_by(indices, run.shown[success], count) if success else np.full(count, np.nan)
    return Outcomes(values, np.bincount(indices, minlength=count), rates, means_by(indices, run.shown["return"], count))


def format_value(value: Any) -> str:
    """A value of `Outcomes`, for a table."""
    if value is None:
        return markup.Html("<i>unset</i>")
    if isinstance(value, bool):
        return str(value).lower()
    return shortened(value) if isinstance(value, str) else repr(value).removesuffix(".0")


def _outcomes_table(label: str, outcomes: Outcomes, with_success: bool) -> str:
    count = len(outcomes.values)
    listed, note = np.arange(count), ""
    if count > MAX_VALUES:
        listed = np.argsort(-outcomes.episodes, kind="stable")[:_COMMONEST_OF_MANY]
        note = f"These are the commonest of {counted(count - (outcomes.values[-1] is None), 'value')}."
    rows = []
    for at in listed.tolist():
        success = [markup.share_bar(outcomes.success_rates[at])] if with_success else []
        value = format_value(outcomes.values[at])
        rows.append([value, f"{outcomes.episodes[at]:,}", *success, number(outcomes.mean_returns[at])])
    headings = [shortened(label), "episodes", *(["success"] if with_success else []), "mean return"]
    return f"<div>{markup.table(headings, rows)}{markup.paragraph(note)}</div>"


def labels_section(run: Run) -> str:
    """A table for each label, or a chart over time for one that has many different numbers."""
    if not run.labels or not len(run):
        return ""
    success = run.success_label
    tables, charts = [], []  # each table comes with its number of values
    for label in list(run.labels)[:MAX_LABELS]:
        outcomes = outcomes_by(run, label)
        if len(outcomes.values) > MAX_VALUES and run.labels[label] == "number":
            title = f"Label {shortened(label)}"
            charts.append(trend_chart(title, run.shown["last_id"], run.shown[label], half_page=True))
        else:
            tables.append((len(outcomes.values), _outcomes_table(label, outcomes, success not in (None, label))))
    tables.sort(key=lambda entry: min(entry[0], MAX_VALUES + 1))  # tables of like heights leave smaller gaps
    return "".join(
        [
            markup.heading("Success by label" if success else "Return by label"),
            markup.grid([table for _, table in tables] + charts, halves=True),
            markup.not_shown(len(run.labels) - MAX_LABELS, "label"),
        ]
    )
