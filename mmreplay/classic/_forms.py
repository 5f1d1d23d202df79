"""Storing loosely typed values in fields of fixed types, and reading them back as they were given.

A *form* is the narrowest layout that holds all the values seen so far. Numbers are stored in their common dtype, and
the field `TYPES` records the original type of each. Dicts become groups of fields. Values that vary in structure
become JSON text.
"""

import datetime as dt
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from ..schema.field import MAX_AXES
from ..schema.names import check_name
from ..schema.values import as_array
from . import _tagged_json

TYPES = "classic/types"
"""The field that has a type code for each numeric value of a step."""
_EXACT = "classic/exact"
"""The group that has int64 copies of the fields whose float dtype would round an integer."""

# Type codes are stored, so none of this may change. The low four bits of a code are an index into `_DTYPES`. The bits
# above them say whether the value was an array, a numpy scalar, or a Python number or list.
_DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_DTYPE_MASK = 15
_ARRAY, _SCALAR, _PYTHON = 0, 16, 32

# A larger or deeper dict is stored as JSON, because a store limits the number and the depth of its fields.
_MAX_GROUP_KEYS = 200
_MAX_GROUP_DEPTH = 8
_MAX_EXACT_INTEGER = 2**53  # a float64 holds every integer up to this

_PARSERS: dict[str, Callable[[str], Any]] = {
    "text": str,
    "datetime": dt.datetime.fromisoformat,
    "json": _tagged_json.loads,
}


class DoesNotFit(Exception):
    """A value does not fit the form, which has to be widened."""


@dataclass(frozen=True)
class Form:
    """The layout of one value. The form of a whole step is a "dict" whose name is empty."""

    name: str
    """The flat name of the field or the group."""
    kind: str
    """One of "numbers", "dict", "text", "datetime" and "json"."""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    exact: bool = False
    """Whether integers are also stored under `exact_name`, because `dtype` would round some of them."""
    parts: tuple[tuple[Any, "Form"], ...] = ()
    """For a dict, each key and the form of its value."""

    def dump(self) -> list[Any]:
        """The form as JSON values, for the store's notes."""
        parts = [[_tagged_json.dumps(self.name, key), part.dump()] for key, part in self.parts]
        return [self.name, self.kind, self.shape, self.dtype, self.exact, parts]

    @staticmethod
    def load(dumped: list[Any]) -> "Form":
        """The inverse of `dump`."""
        name, kind, shape, dtype, exact, dumped_parts = dumped
        parts = tuple((_tagged_json.loads(key), Form.load(part)) for key, part in dumped_parts)
        return Form(name, kind, tuple(shape), dtype, exact, parts)

    def leaves(self) -> list["Form"]:
        """The forms within this one that are not dicts, in the order in which they are encoded."""
        return [leaf for _, part in self.parts for leaf in part.leaves()] if self.kind == "dict" else [self]

    def field_names(self) -> set[str]:
        """The flat names of the fields that `encode` gives."""
        leaves = self.leaves()
        return {TYPES, *(leaf.name for leaf in leaves), *(leaf.exact_name for leaf in leaves if leaf.exact)}

    @property
    def exact_name(self) -> str:
        """The flat name of the field that has the int64 copies, if `exact` is set."""
        return f"{_EXACT}/{self.name}"


def _array_and_code(name: str, value: Any) -> tuple[Array, int] | None:
    """`value` as an array of numbers, and its type code. None if it could not be rebuilt from those two."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        container = _SCALAR if isinstance(value, np.generic) else _ARRAY
    elif isinstance(value, int | float):
        array = np.asarray(value)
        container = _PYTHON
    elif type(value) is list and set(map(type, value)) in ({int}, {float}, {bool}):
        array = np.asarray(value)
        container = _PYTHON
        if array.dtype.kind == "f" and type(value[0]) is int:  # no integer dtype held them all, so numpy made floats
            return None
    elif hasattr(value, "__array__"):
        array = as_array(name, value)
        container = _ARRAY
    else:
        return None
    code = _DTYPE_CODES.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    if code is None or not array.size or array.ndim > MAX_AXES:
        return None
    return array, code | container


def would_round(array: Array, dtype: Any) -> bool:
    """Whether `array` has integers that may be rounded in `dtype`, to which numpy has promoted its own."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or np.dtype(dtype).kind in "iu":
        return False
    return int(array.max()) > _MAX_EXACT_INTEGER or int(array.min()) < -_MAX_EXACT_INTEGER


def _text_kind(value: Any) -> str:
    """The kind of form for a value that is stored as text."""
    # UTF-8 cannot encode a surrogate, but JSON escapes it.
    if type(value) is str and (value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)):
        return "text"
    return "datetime" if isinstance(value, dt.datetime) else "json"


def _field_names(keys: list[Any]) -> list[str]:
    """A field name for each key of a dict: the key itself if it is a valid name, or else one made from its index."""
    names: list[str] = []
    for index, key in enumerate(keys):
        try:
            name = check_name(key)
        except SchemaError:
            name = f"key{index}"
            while name in keys:
                name += "_"
        names.append(name)
    return names


def _can_be_group(name: str, value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    depth = name.count("/")
    # A state, at depth 0, is a group however many keys it has, because the keyed adapter reads them from its form.
    return depth == 0 or (len(value) <= _MAX_GROUP_KEYS and depth < _MAX_GROUP_DEPTH)


def _group_form(name: str, value: Mapping[Any, Any]) -> Form:
    prefix = f"{name}/" if name else ""
    named_items = zip(_field_names(list(value)), value.items(), strict=True)
    parts = tuple((key, widen(None, item, prefix + field)) for field, (key, item) in named_items)
    return Form(name, "dict", parts=parts)


def _widen_numbers(form: Form | None, array: Array, name: str) -> Form:
    if form is None:
        # The first reward is often an int and a later one a float. Starting with float64 saves rewriting the store.
        form = Form(name, "numbers", array.shape, "float64" if name == "reward" else array.dtype.name)
    if form.kind != "numbers" or form.shape != array.shape:
        return Form(name, "json")
    dtype = np.result_type(form.dtype, array.dtype)
    return replace(form, dtype=dtype.name, exact=form.exact or would_round(array, dtype))


def widen(form: Form | None, value: Any, name: str = "") -> Form:
    """The narrowest form that holds `value` and everything that `form` holds. `name` is used if there is no form."""
    if form is not None:
        name = form.name
    if _can_be_group(name, value):
        if form is None:
            return _group_form(name, value)
        if form.kind == "dict" and value.keys() == dict(form.parts).keys():
            return replace(form, parts=tuple((key, widen(part, value[key])) for key, part in form.parts))
    numeric = _array_and_code(name, value)
    if numeric is not None:
        return _widen_numbers(form, numeric[0], name)
    kind = _text_kind(value)
    return Form(name, kind if form is None or form.kind == kind else "json")


def fit(form: Form | None, steps: Iterable[Mapping[str, Any]]) -> Form | None:
    """Widen `form` to hold each step in turn.

    If a field turns to floats after it has held large integers, it takes a second call to find that those need `exact`.
    """
    for step in steps:
        form = widen(form, step)
    return form


def encode(form: Form, step: Mapping[str, Any]) -> dict[str, Any]:
    """The values to store for one step, by flat field name. Raises `DoesNotFit` if the form cannot hold the step."""
    row: dict[str, Any] = {}
    codes: list[int] = []
    _encode_into(form, step, row, codes)
    row[TYPES] = np.array(codes, np.uint8)
    return row


def _encode_into(form: Form, value: Any, row: dict[str, Any], codes: list[int]) -> None:
    name = form.name
    if form.kind == "numbers":
        numeric = _array_and_code(name, value)
        if numeric is None:
            raise DoesNotFit
        array, code = numeric
        if array.shape != form.shape:
            raise DoesNotFit
        if array.dtype != form.dtype:
            if not np.can_cast(array.dtype, form.dtype):
                raise DoesNotFit
            if not form.exact and would_round(array, form.dtype):
                raise DoesNotFit
        row[name] = array.astype(form.dtype, copy=False)
        if form.exact:
            is_integer = array.dtype.kind in "biu"
            row[form.exact_name] = array.astype(np.int64) if is_integer else np.zeros(form.shape, np.int64)
        codes.append(code)
    elif form.kind == "dict":
        if not isinstance(value, Mapping) or len(value) != len(form.parts):
            raise DoesNotFit
        for key, part in form.parts:
            if key not in value:
                raise DoesNotFit
            _encode_into(part, value[key], row, codes)
    elif form.kind == "json":
        row[name] = _tagged_json.dumps(name, value)
    elif _text_kind(value) == form.kind:
        row[name] = value if form.kind == "text" else value.isoformat()
    else:
        raise DoesNotFit


def columns(form: Form, steps: Iterable[Mapping[str, Any]]) -> dict[str, Array]:
    """Encode one or more steps, and stack their values into an array for each field."""
    rows = [encode(form, step) for step in steps]
    return {
        name: np.array([row[name] for row in rows], object if isinstance(first, str) else None)
        for name, first in rows[0].items()
    }


class Decoder:
    """Decodes a batch of stored steps, which is given by flat field name, into the values that were pushed."""

    def __init__(self, form: Form, stored: Mapping[str, Array]) -> None:
        self._parts = dict(form.parts)
        self._stored = stored
        numeric_names = [leaf.name for leaf in form.leaves() if leaf.kind == "numbers"]
        self.codes = dict(zip(numeric_names, stored[TYPES].T, strict=True))
        """The type code in each step, by the name of each part that has numbers."""

    def values(self, key: str) -> list[Any]:
        """The value of `key` in each step, as it was given."""
        return self.decode(self._parts[key])

    def stacked(self, key: str) -> Array:
        """The same as `np.stack(self.values(key))`, or an object array with one axis if that fails."""
        form = self._parts[key]
        if form.kind == "numbers":
            codes = set(self.codes[form.name].tolist())
            dtype = np.result_type(*(_DTYPES[code & _DTYPE_MASK] for code in codes))
            return self._cast(form, dtype, slice(None))
        values = self.decode(form)
        try:
            return np.stack(values)
        except (ValueError, TypeError):  # their shapes differ, or they have no common dtype
            return np.fromiter(values, object)

    def _cast(self, form: Form, dtype: np.dtype[Any], where: slice) -> Array:
        name = form.exact_name if form.exact and dtype.kind in "iu" else form.name
        rows = self._stored[name][where]
        if dtype.kind != "c":
            rows = rows.real  # numpy warns of a cast from complex numbers to real ones
        return rows.astype(dtype, copy=False)

    def integers(self, form: Form) -> Array:
        """The int64 copies of a part with numbers, stored or not. They are 0 where a value is no integer."""
        if form.exact:
            return self._stored[form.exact_name]
        is_integer = np.array([dtype.kind in "biu" for dtype in _DTYPES])[self.codes[form.name] & _DTYPE_MASK]
        rows = self._stored[form.name].real
        integers = np.zeros(rows.shape, np.int64)
        integers[is_integer] = rows[is_integer]
        return integers

    def decode(self, form: Form) -> list[Any]:
        """The value of one part of the form in each step, as it was given."""
        if form.kind == "dict":
            parts = [(key, self.decode(part)) for key, part in form.parts]
            return [{key: values[index] for key, values in parts} for index in range(len(self._stored[TYPES]))]
        if form.kind != "numbers":
            parse = _PARSERS[form.kind]
            return [parse(text) for text in self._stored[form.name]]
        values = []
        for index, code in enumerate(self.codes[form.name].tolist()):
            # With the ellipsis, a single number stays an array.
            row = self._cast(form, _DTYPES[code & _DTYPE_MASK], slice(index, index + 1))[0, ...]
            if code & _PYTHON:
                values.append(row.tolist())
            elif code & _SCALAR:
                values.append(row[()])
            else:
                values.append(row)
        return values
