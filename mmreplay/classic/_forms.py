"""How loosely typed values lie in a store's fixed columns, and come back as they were given.

A form is the narrowest way to hold all values seen so far. Numbers share a column of their common dtype, and the
field `TYPES` records what each was. Dicts become groups. Whatever varies in structure becomes JSON text.
"""

import datetime as dt
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..schema.field import MAX_AXES, Array, check_name
from ..schema.values import as_array
from . import _text

TYPES = "classic/types"
EXACT = "classic/exact"

# Stored codes index these, so the order is fixed. The bits above say how the value was wrapped.
_DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_ARRAY, _SCALAR, _PYTHON = 0, 16, 32
_MAX_KEYS, _MAX_DEPTH = 200, 8


class Misfit(Exception):
    """The value needs a wider form."""


@dataclass(frozen=True)
class Form:
    name: str
    kind: str
    """One of "numbers", "dict", "text", "datetime" and "json"."""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    exact: bool = False
    """Whether integers that the column rounds are also kept whole, under `EXACT`."""
    parts: tuple[tuple[Any, "Form"], ...] = ()

    def dump(self) -> list[Any]:
        parts = [[_text.dumps(self.name, key), part.dump()] for key, part in self.parts]
        return [self.name, self.kind, self.shape, self.dtype, self.exact, parts]

    @staticmethod
    def load(dumped: list[Any]) -> "Form":
        name, kind, shape, dtype, exact, parts = dumped
        return Form(name, kind, tuple(shape), dtype, exact, tuple((_text.loads(k), Form.load(p)) for k, p in parts))

    def leaves(self) -> list["Form"]:
        return [leaf for _, part in self.parts for leaf in part.leaves()] if self.kind == "dict" else [self]


def _numbers(name: str, value: Any) -> tuple[Array, int] | None:
    """`value` as an array and the code of its type, if those two give it back."""
    if isinstance(value, np.ndarray | np.generic):
        array, wrap = np.asarray(value), _SCALAR if isinstance(value, np.generic) else _ARRAY
    elif isinstance(value, int | float):
        array, wrap = np.asarray(value), _PYTHON
    elif type(value) is list and set(map(type, value)) in ({int}, {float}, {bool}):
        array, wrap = np.asarray(value), _PYTHON
        if array.dtype.kind == "f" and type(value[0]) is int:
            return None
    elif hasattr(value, "__array__"):
        array, wrap = as_array(name, value), _ARRAY
    else:
        return None
    code = _CODES.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    return None if code is None or not array.size or array.ndim > MAX_AXES else (array, code | wrap)


def _rounded(array: Array, dtype: Any) -> bool:
    if array.dtype.kind not in "iu" or array.itemsize < 8 or np.dtype(dtype).kind in "iu":
        return False
    return int(array.max()) > 2**53 or int(array.min()) < -(2**53)


def _kind(value: Any) -> str:
    if type(value) is str and (value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)):
        return "text"
    return "datetime" if isinstance(value, dt.datetime) else "json"


def _names(keys: Iterable[Any]) -> list[str]:
    names: list[str] = []
    for at, key in enumerate(keys := list(keys)):
        try:
            name = check_name(key)
        except SchemaError:
            name = f"key{at}"
            while name in keys:
                name += "_"
        names.append(name)
    return names


def widen(form: Form | None, value: Any, name: str = "") -> Form:
    """The narrowest form that holds `value` and all that `form` holds."""
    if form is not None:
        name = form.name
    # A state is always a group, so that its form tells its keys.
    small = isinstance(value, Mapping) and (len(value) <= _MAX_KEYS or "/" not in name) and name.count("/") < _MAX_DEPTH
    if small and form is None:
        named = zip(value.items(), _names(value), strict=True)
        parts = ((key, widen(None, item, f"{name}/{part}" if name else part)) for (key, item), part in named)
        return Form(name, "dict", parts=tuple(parts))
    if form is not None and form.kind == "dict" and small and value.keys() == dict(form.parts).keys():
        return replace(form, parts=tuple((key, widen(part, value[key])) for key, part in form.parts))
    if (found := _numbers(name, value)) is None:
        return Form(name, kind if (kind := _kind(value)) == (form.kind if form else kind) else "json")
    array = found[0]
    if form is None:
        # Rewards so often start as an int that they get the room at once.
        form = Form(name, "numbers", array.shape, "float64" if name == "reward" else array.dtype.name)
        if array.dtype.kind in "iu":
            return replace(form, exact=_rounded(array, form.dtype))
    if form.kind != "numbers" or form.shape != array.shape:
        return Form(name, "json")
    dtype = np.result_type(form.dtype, array.dtype)
    return replace(form, dtype=dtype.name, exact=form.exact or _rounded(array, dtype))


def fit(form: Form | None, steps: Iterable[Mapping[str, Any]]) -> Form | None:
    """Widen `form` by each step. Earlier integers may still need `exact`, which a second pass over them finds."""
    for step in steps:
        form = widen(form, step)
    return form


def encode(form: Form, step: Mapping[str, Any]) -> dict[str, Any]:
    """A row for each column, by flat name. Raises `Misfit`."""
    row: dict[str, Any] = {}
    codes: list[int] = []
    _encode(form, step, row, codes)
    row[TYPES] = np.array(codes, np.uint8)
    return row


def _encode(form: Form, value: Any, row: dict[str, Any], codes: list[int]) -> None:
    name = form.name
    if form.kind == "numbers":
        if (found := _numbers(name, value)) is None or (array := found[0]).shape != form.shape:
            raise Misfit
        if array.dtype != form.dtype and (
            not np.can_cast(array.dtype, form.dtype) or (not form.exact and _rounded(array, form.dtype))
        ):
            raise Misfit
        row[name] = array.astype(form.dtype, copy=False)
        if form.exact:
            whole = array.dtype.kind in "biu"
            row[f"{EXACT}/{name}"] = array.astype(np.int64) if whole else np.zeros(form.shape, np.int64)
        codes.append(found[1])
    elif form.kind == "dict":
        if not isinstance(value, Mapping) or len(value) != len(form.parts):
            raise Misfit
        for key, part in form.parts:
            if key not in value:
                raise Misfit
            _encode(part, value[key], row, codes)
    elif form.kind == "json":
        row[name] = _text.dumps(name, value)
    elif _kind(value) == form.kind:
        row[name] = value if form.kind == "text" else value.isoformat()
    else:
        raise Misfit


def columns(form: Form, steps: Iterable[Mapping[str, Any]]) -> dict[str, Array]:
    """`encode` for several steps, stacked."""
    rows = [encode(form, step) for step in steps]
    return {
        name: np.array([row[name] for row in rows], object if isinstance(first, str) else None)
        for name, first in rows[0].items()
    }


class Rows:
    """Stored rows, by flat name, read back through their form."""

    def __init__(self, form: Form, stored: Mapping[str, Array]) -> None:
        self._parts, self._stored = dict(form.parts), stored
        names = [leaf.name for leaf in form.leaves() if leaf.kind == "numbers"]
        self._codes = dict(zip(names, stored[TYPES].T, strict=True))

    def steps(self) -> list[dict[str, Any]]:
        return [dict(zip(self._parts, step, strict=True)) for step in zip(*map(self.values, self._parts), strict=True)]

    def values(self, key: str) -> list[Any]:
        """One field of each step, as it was given."""
        return self._values(self._parts[key])

    def stacked(self, key: str) -> Array:
        """What `np.stack` makes of `values`, or a 1-D object array of them if they are ragged."""
        if (form := self._parts[key]).kind == "numbers":
            codes = set(self._codes[form.name].tolist())
            return self._cast(form, np.result_type(*(_DTYPES[code & 15] for code in codes)), slice(None))
        values = self._values(form)
        try:
            return np.stack(values)
        except ValueError:
            return np.fromiter(values, object)

    def _cast(self, form: Form, dtype: np.dtype[Any], where: slice) -> Array:
        rows = self._stored[f"{EXACT}/{form.name}" if form.exact and dtype.kind in "iu" else form.name][where]
        return (rows if dtype.kind == "c" else rows.real).astype(dtype, copy=False)

    def _values(self, form: Form) -> list[Any]:
        if form.kind == "dict":
            parts = [(key, self._values(part)) for key, part in form.parts]
            return [{key: values[at] for key, values in parts} for at in range(len(self._stored[TYPES]))]
        if form.kind != "numbers":
            revive: Any = {"text": str, "datetime": dt.datetime.fromisoformat, "json": _text.loads}[form.kind]
            return [revive(text) for text in self._stored[form.name]]
        values = []
        for at, code in enumerate(self._codes[form.name].tolist()):
            row = self._cast(form, _DTYPES[code & 15], slice(at, at + 1))[0, ...]
            values.append(row.tolist() if code & _PYTHON else row[()] if code & _SCALAR else row)
        return values
