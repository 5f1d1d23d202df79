"""The cells of a text table as bools, numbers, lists of numbers or text."""

import re
from typing import Any

import numpy as np

from ..._util.optional import require
from ...errors import DatasetError
from .options import Options

_NULL = r"|na|n/a|#n/a|null|none"
_MISSING = rf"{_NULL}|nan"
_SPACES = " \xa0\u202f"
# GROUP stands for the marks that set off thousands, and MARK for the decimal mark.
_NUMBER = r"[-+]?(((\d+|[1-9]\d{0,2}([GROUP]\d{3})+)(MARK\d*)?|MARK\d+)(e[-+]?\d+)?|inf|infinity|nan)"
_POINT = _NUMBER.replace("GROUP", f",{_SPACES}").replace("MARK", r"\.")
_COMMA = _NUMBER.replace("GROUP", f".{_SPACES}").replace("MARK", ",")
_IN_A_LIST = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)"
_LIKE_A_NUMBER = r"[-+\x{2212}]?[\d.]+(e[-+]?\d+)?|[-+]?\d+,\d+"
_LIKE_A_LIST = re.compile(r"[\w.]*[\[({].*\d", re.DOTALL)  # such as "tensor([0.5])"
_COMMA_AND_SPACE = re.compile(r"\d,\d+\s+[-+]?\d|\d\s+[-+]?\d+,\d")  # such as "[1,5 2,5]"
_EXACT_DIGITS = 15  # a float holds every integer of so many digits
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


class CsvColumn:
    """Finds the type of a column. Call `note` with all cells, then `settle`, and then `typed` with all cells."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_empty = True
        self._kinds = list(_KINDS)  # those that all cells so far fit
        self._has_gaps = self._has_long_integers = False
        self._mark = ""  # the first "." or "," that was seen
        self._numbers = self._others = 0  # how many cells look like numbers, and how many do not
        self._odd_cell: str | None = None  # an example of a cell that fits no kind

    def note(self, cells: Any) -> None:
        """Take in some of the column's cells, as an array of Arrow."""
        compute = _compute()
        distinct = compute.unique(cells)
        values = distinct.filter(compute.invert(_matches(distinct, _MISSING)))
        self._has_gaps |= len(values) < len(distinct)
        self.is_empty &= distinct[:2].to_pylist() in ([], [""])
        if not len(values):
            return
        self._kinds = [kind for kind in self._kinds if compute.all(_matches(values, _KINDS[kind])).as_py()]
        for mark in ".,":
            if not self._mark and compute.any(compute.match_substring(values, mark)).as_py():
                self._mark = mark
        if "integer" in self._kinds:
            self._has_long_integers |= compute.max(compute.utf8_length(values)).as_py() > _EXACT_DIGITS
        numbers = len(cells) if self._kinds else compute.sum(_matches(cells, _LIKE_A_NUMBER)).as_py()
        self._numbers += numbers
        self._others += len(cells) - numbers
        if not self._kinds and self._odd_cell is None:
            odd = values.filter(compute.invert(_matches(values, _POINT)))
            self._odd_cell = (odd if len(odd) else values)[0].as_py()

    @property
    def _kind(self) -> str:
        if self._numbers == self._others == 0:  # a column with no values becomes NaN
            return "point"
        return self._kinds[0] if self._kinds else "text"

    @property
    def decimal_mark(self) -> str | None:
        """Either "point" or "comma", if the column has numbers that can be read in only that way."""
        return self._kinds[0] if self._kinds in (["point"], ["comma"]) and self._numbers else None

    def settle(self, options: Options, marks: set[str | None]) -> None:
        """Raise `DatasetError` if the cells could be read in two ways. `marks` has each column's `decimal_mark`."""
        if self._kinds == ["point", "comma"] and self._mark:
            if marks - {None} == {"comma"} and self._mark == ",":
                self._kinds = ["comma"]
            elif "comma" in marks or self._mark == ",":
                raise DatasetError(
                    f"{self.name!r} has only numbers such as 1{self._mark}234, where the mark could set off thousands "
                    "or decimals: save the file with decimal points, and with no mark for thousands"
                )
        if self._kind != "text":
            return
        must_be_numbers = options.meaning(self.name) not in (None, "obs", "next_obs", "action")
        problem = f"{self.name!r} has the cell {self._odd_cell!r:.60}, expected a plain number in each"
        if must_be_numbers or self._numbers > 3 * self._others:
            raise DatasetError(f"{problem}: mend it, or leave the column out with exclude=[{self.name!r}]")
        if self._numbers > self._others:
            options.warn_once(f"{problem}, so the whole column is read as text")
        elif _LIKE_A_LIST.match(self._odd_cell or ""):
            options.warn_once(
                f"{self.name!r} is read as text, since {self._odd_cell!r:.60} is no plain list of numbers"
            )

    def typed(self, cells: Any) -> Any:
        """Convert some of the column's cells to its type."""
        arrow, compute, kind = require("pyarrow", "datasets"), _compute(), self._kind
        if kind == "text":
            return cells
        if self._has_gaps:
            missing = _NULL if kind in ("point", "comma") else _MISSING  # among floats, "nan" is a number
            cells = compute.if_else(_matches(cells, missing), None, cells)
        if kind in ("bool", "flag"):
            flags = compute.is_in(compute.utf8_lower(cells), arrow.array(_TRUE))
            return compute.if_else(cells.is_null(), None, flags).cast(arrow.float64()) if self._has_gaps else flags
        if kind == "list":
            return arrow.array([None if text is None else self._as_list(text) for text in cells.to_pylist()])
        if kind == "integer" and self._has_long_integers:
            try:
                return compute.utf8_ltrim(cells, "+").cast(arrow.int64())
            except arrow.ArrowInvalid:
                raise DatasetError(f"{self.name!r} has integers that int64 cannot hold; see exclude=") from None
        group_mark = "." if kind == "comma" else ","
        cells = compute.replace_substring_regex(cells, rf"^\+|[{group_mark}{_SPACES}]", "")
        if kind == "comma":
            cells = compute.replace_substring(cells, ",", ".")
        return cells.cast(arrow.int64() if kind == "integer" and not self._has_gaps else arrow.float64())

    def _as_list(self, text: str) -> Any:
        if _COMMA_AND_SPACE.search(text):
            raise DatasetError(
                f"{self.name!r} has the cell {text!r:.60}, in which a comma may mark decimals or part two numbers: "
                "save lists with decimal points"
            )
        try:
            return _parse_list(text)
        except (ValueError, IndexError):
            raise DatasetError(
                f"{self.name!r} has the cell {text!r:.60}, expected a list of numbers, or of equally long lists: mend "
                f"it, or leave the column out with exclude=[{self.name!r}]"
            ) from None


def _parse_list(text: str) -> Any:
    """Parse numbers in brackets, as Python or numpy prints them. Each level of brackets is an axis."""
    open_lists: list[list[Any]] = [[]]
    for part in re.split(r"([][()])", text):
        if part in ("[", "("):
            open_lists.append([])
        elif part in ("]", ")"):
            closed = open_lists.pop()
            open_lists[-1].append(closed)
        else:
            open_lists[-1].extend(map(float, part.replace(",", " ").split()))
    [[value]] = open_lists  # this raises unless the text is one list
    return np.array(value, float).tolist()  # and this unless its parts have one shape
