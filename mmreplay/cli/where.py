"""Picking episodes by the conditions of --where, and by their first ids."""

import contextlib
import datetime
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.warn import warn
from ..analysis.episodes import is_partial
from ..buffer import ReplayBuffer
from ..sampling.episodes import one_axis_each
from ..sampling.table import Table
from ..schema.labels import HIDDEN, HISTORY_COLUMNS
from ..store.log.parts import ENDS
from .arguments import UsageError

WHERE_FLAG: dict[str, Any] = {
    "action": "append",
    "default": [],
    "metavar": "CONDITION",
    "help": "take only the episodes that meet a condition on a label or a column of `mmreplay episodes`: NAME, or NAME "
    "with =, !=, <, <=, > or >= and a value, as in task=fold or 'return>=100'. Repeat the flag to require several",
}

# An operator comes before those that it starts with.
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_ANY_OPERATOR = "|".join(_OPERATORS)
# Spaces after the operator belong to the value, unless there are some before it too.
_COMPARISON = re.compile(rf"(?: +({_ANY_OPERATOR}) *|({_ANY_OPERATOR}))(.*)", re.DOTALL)
_BOOLS = {"true": True, "false": False}
_UNIX_SECONDS = (1e9, 1e11)  # a smaller or larger number is probably a date without dashes, or milliseconds
_MAX_VALUES_NAMED = 10


def table_to_pick_from(buf: ReplayBuffer, history: bool, reward: str | None = None) -> Table:
    """The episode table with its hidden episodes, and with one axis in each column."""
    if history and not buf.history:
        raise UsageError(f"got --history, but {buf.path} keeps none: its writer must open it with history=True")
    return one_axis_each(buf.episodes(reward=reward, hidden=True, history=history))


def parse_bool(text: str) -> bool | None:
    """The value of "true" or "false" in any case, and None for any other text."""
    return _BOOLS.get(text.lower())


class Condition(NamedTuple):
    """A test of one column. Without `compare`, it asks for a value that is true, not empty, or neither 0 nor NaN."""

    name: str
    compare: Callable[[Any, Any], Any] | None = None
    value: Any = None

    def holds(self, table: Mapping[str, Any]) -> Array:
        """A mask of the episodes that meet the condition."""
        # A table without the hidden episodes may have no column "hidden".
        column = table[self.name] if self.name in table else np.zeros(len(table["first_id"]), bool)
        if self.compare is None:
            mask = column != "" if column.dtype.kind in "OU" else (column != 0) & ~np.isnan(column)
        elif isinstance(self.value, float) and math.isnan(self.value):
            mask = self.compare(np.isnan(column), True)
        else:
            mask = self.compare(column, _rounded_as_in(column, self.value))
        return np.asarray(mask, bool)


def _rounded_as_in(column: Array, value: Any) -> Any:
    """`value`, rounded to float32 if the column seems to have been given as float32.

    Such a label is read as float64, and would otherwise never equal a number such as 0.1.
    """
    if column.dtype.kind != "f" or value.is_integer():
        return value
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
        is_float32 = np.array_equal(column, column.astype(np.float32), equal_nan=True)
    has_more_digits = float(str(rounded)) != value
    return float(rounded) if is_float32 and not has_more_digits else value


def _parse_value(name: str, dtype: np.dtype[Any], text: str) -> tuple[Any, str]:
    """The value that `text` stands for in a column, or None, and a description of what the column takes."""
    if dtype.kind == "b":
        return parse_bool(text), "true or false"
    if name == "end":
        return text if text in ENDS.tolist() else None, f"one of {ENDS.tolist()}"
    if dtype.kind in "OU":
        return text, "text"
    if name == "time":
        return _parse_time(text), "a date such as 2030-01-31T18:00, or Unix seconds"
    try:
        return float(text), "a number"
    except ValueError:
        return None, "a number"


def _parse_time(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if "-" in text[1:]:
            return datetime.datetime.fromisoformat(text).timestamp()
        seconds = float(text)
        if not seconds or math.isnan(seconds) or _UNIX_SECONDS[0] <= seconds < _UNIX_SECONDS[1]:
            return seconds
    return None


def _split(text: str, names: list[str]) -> tuple[str, str, str]:
    """The name, the operator and the value in a comparison."""
    # A label's name may hold an operator, so the known names are tried, the longest first.
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(name) and (match := _COMPARISON.fullmatch(text, len(name))):
            return name, match[1] or match[2], match[3]
    message = (
        f"got --where {text!r}, expected one of the columns {names}, alone or with =, !=, <, <=, > or >= and a value"
    )
    unknown = re.split(_ANY_OPERATOR, text)[0].strip()
    if unknown in HISTORY_COLUMNS:
        message += f". {unknown!r} is a column only with --history, which `episodes` and `label` take"
    raise UsageError(message)


def _parse(text: str, dtypes: Mapping[str, np.dtype[Any]]) -> Condition:
    if text in dtypes:
        return Condition(text)
    name, symbol, value_text = _split(text, list(dtypes))
    value, expected = _parse_value(name, dtypes[name], value_text)
    if value is None:
        raise UsageError(f"got {value_text!r} in --where {text!r}, expected {expected} for {name!r}")
    is_day = name == "time" and re.fullmatch(r"\d+-\d+-\d+", value_text)
    if is_day and symbol not in ("<", ">="):
        raise UsageError(
            f"got a day after {symbol} in --where {text!r}, expected >= or <, since a day stands for its first moment"
        )
    has_order = isinstance(value, float) and not math.isnan(value)
    if symbol[0] in "<>" and not has_order:
        raise UsageError(f"got {symbol} in --where {text!r}, expected = or !=, since only numbers have an order")
    return Condition(name, _OPERATORS[symbol], value)


def conditions_for(table: Table, texts: list[str]) -> list[Condition]:
    """Parse the values of --where. Raises `UsageError` if one does not fit the table's columns."""
    dtypes = {name: column.dtype for name, column in table.items()} | {HIDDEN: np.dtype(bool)}
    return [_parse(text, dtypes) for text in texts]


def matches(table: Table, conditions: list[Condition]) -> Array:
    """A mask of the episodes that meet all of the conditions."""
    mask = np.ones(len(table["first_id"]), bool)
    for condition in conditions:
        mask &= condition.holds(table)
    return mask


def no_match(table: Table, conditions: list[Condition]) -> str:
    """Say that no episode meets the conditions. If one names text that no episode has, list the text that they have."""
    message = f"none of the {len(table['first_id']):,} episodes meets --where"
    for name, _, value in conditions:
        if not isinstance(value, str):
            continue
        values = sorted(set(table[name].tolist()))
        if value not in values:
            more = " and more" if len(values) > _MAX_VALUES_NAMED else ""
            message += f" ({name} has {values[:_MAX_VALUES_NAMED]!r:.400}{more})"
    return message


def with_first_ids(table: Table, first_ids: list[int], hint: str = "") -> Array:
    """A mask of the episodes that --episodes names. Raises `UsageError` that ends with `hint` if one is unknown."""
    if unknown := sorted(set(first_ids) - set(table["first_id"].tolist())):
        raise UsageError(f"got the episodes {unknown}, expected first_ids that `mmreplay episodes` lists{hint}")
    return np.isin(table["first_id"], first_ids)


def warn_of_partial(table: Table, texts: list[str], picked: Array) -> None:
    """Warn if episodes were picked by a return or a length that is not their whole one."""
    names = {condition.name.partition("/")[0] for condition in conditions_for(table, texts)}
    if not names & {"return", "length"} or "end" not in table:  # the table of a salvage does not show it
        return
    if partial := np.count_nonzero(picked & is_partial(table)):
        has_start = "whole" if "whole" in table else "expired=false"
        warn(
            f"{partial:,} of the episodes were picked by a partial return or length, because they are open or their "
            f"first steps have expired. --where {has_start} --where 'end!=open' leaves them out"
        )


def visible_matches(table: Table, where: list[str]) -> Array:
    """A mask of the episodes that pass --where, for a command that never takes a hidden one."""
    conditions = conditions_for(table, where)
    if any(condition.name == HIDDEN and not condition.holds({HIDDEN: np.False_}) for condition in conditions):
        raise UsageError(
            "got a --where that picks hidden episodes, which are never copied or exported: unhide them first"
        )
    mask = matches(table, conditions)
    if where and not mask.any():
        raise UsageError(f"{no_match(table, conditions)}, so nothing was written")
    return mask
