"""The cells of a text table as bools, numbers, lists of numbers or text."""

import re
from typing import Any, Self

import numpy as np

from ..._util.optional import require
from ...errors import DatasetError
from .options import Options

_MISSING = r"|nan|na|n/a|#n/a|null|none"
_SPACES = " \xa0\u202f"
_NUMBER = r"[-+]?(((\d+|[1-9]\d{0,2}([GROUP]\d{3})+)(MARK\d*)?|MARK\d+)(e[-+]?\d+)?|inf|infinity|nan)"
_POINT = _NUMBER.replace("GROUP", f",{_SPACES}").replace("MARK", r"\.")
_COMMA = _NUMBER.replace("GROUP", f".{_SPACES}").replace("MARK", ",")
_IN_A_LIST = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)"
# Each kind of column, and what all of its cells match, in any letter case. The first that fits is taken.
_KINDS = {
    "bool": r"true|false|wahr|falsch|vrai|faux|yes|no",
    "integer": r"[-+]?\d+",
    "flag": r"true|false|0|1",
    "point": _POINT,
    "comma": _COMMA,
    "list": rf"[\[(][\s\[]*({_IN_A_LIST}[\s,\[\]]*)*[\])]",
}
_TRUE = ["true", "wahr", "vrai", "yes", "1"]


def is_number(text: str) -> bool:
    return re.fullmatch(rf"{_POINT}|{_COMMA}|true|false", text, re.IGNORECASE) is not None


def _compute() -> Any:
    return require("pyarrow.compute", "datasets")


def _matches(cells: Any, pattern: str) -> Any:
    return _compute().match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True)


class Column:
    """Call `note` with all cells, then `settled`, and then `typed` with all cells again."""

    def __init__(self, name: str) -> None:
        self.name, self.is_empty = name, True
        self._kinds, self._has_gaps, self._is_exact = list(_KINDS), False, True
        self._mark = ""
        self._numbers = self._others = 0
        self._odd: str | None = None

    def note(self, cells: Any) -> None:
        compute = _compute()
        given = compute.unique(cells)
        values = given.filter(compute.invert(_matches(given, _MISSING)))
        self._has_gaps |= len(values) < len(given)
        self.is_empty &= not any(given[:2].to_pylist())
        if not len(values):
            return
        self._kinds = [kind for kind in self._kinds if compute.all(_matches(values, _KINDS[kind])).as_py()]
        for mark in ".," if not self._mark else ():
            self._mark = mark if compute.any(compute.match_substring(values, mark)).as_py() else self._mark
        if "integer" in self._kinds:
            self._is_exact &= compute.max(compute.utf8_length(values)).as_py() < 16
        is_number = _matches(cells, r"[-+\x{2212}]?[\d.]+(e[-+]?\d+)?|[-+]?\d+,\d+") if not self._kinds else None
        numbers = len(cells) if is_number is None else compute.sum(is_number).as_py()
        self._numbers, self._others = self._numbers + numbers, self._others + len(cells) - numbers
        if not self._kinds and self._odd is None:
            odd = values.filter(compute.invert(_matches(values, _POINT)))
            self._odd = odd[0].as_py() if len(odd) else values[0].as_py()

    @property
    def _kind(self) -> str:
        if self._numbers == self._others == 0:
            return "point"
        return self._kinds[0] if self._kinds else "text"

    @property
    def decimal_mark(self) -> str | None:
        """The kind of a column of numbers that can be read in only one way."""
        return self._kinds[0] if self._kinds in (["point"], ["comma"]) and self._numbers else None

    def settled(self, options: Options, marks: set[str | None]) -> Self:
        """Raise `DatasetError` if the cells could be read in two ways. `marks` are those of the other columns."""
        if self._kinds == ["point", "comma"] and self._mark:
            if marks - {None} == {"comma"} and self._mark == ",":
                self._kinds = ["comma"]
            elif "comma" in marks or self._mark == ",":
                raise DatasetError(
                    f"{self.name!r} has only numbers such as 1{self._mark}234, where the mark could set off thousands "
                    "or decimals: save the file with decimal points, and with no mark for thousands"
                )
        must_be_numbers = options.meaning(self.name) not in (None, "obs", "next_obs", "action")
        if self._kind == "text" and (must_be_numbers or self._numbers > self._others):
            message = f"{self.name!r} has the cell {self._odd!r:.60}, expected a plain number in each"
            if must_be_numbers or self._numbers > 3 * self._others:
                raise DatasetError(f"{message}: mend it, or leave the column out with exclude=[{self.name!r}]")
            options.warn_once(f"{message}, so the whole column is read as text")
        elif self._kind == "text" and re.match(r"[\w.]*[\[({].*\d", self._odd or "", re.DOTALL):
            options.warn_once(f"{self.name!r} is read as text, since {self._odd!r:.60} is no plain list of numbers")
        return self

    def typed(self, cells: Any) -> Any:
        arrow, compute, kind = require("pyarrow", "datasets"), _compute(), self._kind
        if kind == "text":
            return cells
        if kind in ("point", "comma") and self._has_gaps:  # "nan" is a number, and needs no warning
            cells = compute.if_else(_matches(cells, _MISSING.replace("|nan", "")), None, cells)
        elif self._has_gaps:
            cells = compute.if_else(_matches(cells, _MISSING), None, cells)
        if kind in ("bool", "flag"):
            flags = compute.is_in(compute.utf8_lower(cells), arrow.array(_TRUE))
            return compute.if_else(cells.is_null(), None, flags).cast(arrow.float64()) if self._has_gaps else flags
        if kind == "list":
            return arrow.array([None if text is None else _as_list(text) for text in cells.to_pylist()])
        if kind == "integer" and not self._is_exact:
            try:
                return compute.utf8_ltrim(cells, "+").cast(arrow.int64())
            except arrow.ArrowInvalid:
                raise DatasetError(f"{self.name!r} has integers beyond 64 bits; see exclude=") from None
        group_mark = "." if kind == "comma" else ","
        cells = compute.replace_substring_regex(cells, rf"^\+|[{group_mark}{_SPACES}]", "")
        cells = compute.replace_substring(cells, ",", ".") if kind == "comma" else cells
        return cells.cast(arrow.int64() if kind == "integer" and not self._has_gaps else arrow.float64())


def _as_list(text: str) -> Any:
    """Numbers in brackets, as Python or numpy prints them. Inner brackets are a second axis."""
    rows = [np.array(re.findall(r"[^\s,]+", row), float).tolist() for row in re.findall(r"[\[(]([^][()]*)[\])]", text)]
    return rows if text.count("[") > 1 else rows[0]
