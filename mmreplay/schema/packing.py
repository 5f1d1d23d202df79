"""The fast way from a caller's steps to the bytes of their rows: what the kernel must know of a schema."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from ..kernel.pack import Flag, Packed, Plan, step_packer, steps_packer
from .field import TEXT, Field
from .flags import Flags
from .jpeg import JPEG
from .jpeg_rows import are_pixels
from .kinds import kind_of
from .leaves import leaves_of
from .plain import checked_rows, plain_rows, with_defaults, with_nones
from .text import encode_text
from .values import check_names, picked_rows


class Packer:
    """Packs steps of one schema. With `has_empty_dicts`, it stays fast for steps that have some, such as `info={}`.

    Attributes
    ----------
    step : callable
        Packs a single step. If it returns None, call `any_step`.
    steps : callable
        `steps(given, count, picked)` packs the rows `picked`, or all, of values that have `count` rows. It is only for
        rows of fixed size. If it returns None, `plain.conform_steps` takes the steps, or says what is wrong with them.
    """

    def __init__(self, schema: Mapping[str, Field], flags: Flags, *, has_empty_dicts: bool = False) -> None:
        self._schema, fields = schema, list(schema.items())
        forms = {name: _form(field) for name, field in fields}
        places = {name: at for at, name in enumerate(schema) if name in flags.end_fields}
        # A field that is all ones settles it, unless it is only one agent's part of a flag.
        ends = tuple(
            Flag(at, _filled(schema[name], 0), _filled(schema[name], 1) if name in flags.ends else b"")
            for name, at in places.items()
        )
        self._ask_flags = functools.partial(_ask_flags, schema, flags, places)
        plan = Plan(forms, ends, functools.partial(_convert, fields), self._ask_flags)
        self.step = step_packer(plan, nested=has_empty_dicts or any("/" in name for name in schema))
        self.steps = steps_packer(plan)
        self._has_defaults = any(field.default is not None for field in schema.values())
        self._defaults: dict[tuple[int, ...], dict[str, Array]] = {}

    def with_defaults(self, given: Any, leading: tuple[int, ...]) -> dict[str, Any] | None:
        """A plain dict with the defaults beside its own values, for another try at packing; or None.

        If the dict has such a field within a group, that field is there twice, and packing declines it.
        """
        if not self._has_defaults or type(given) is not dict:
            return None
        if leading not in self._defaults:
            self._defaults[leading] = {
                name: rows.copy() for name, rows in with_defaults({}, self._schema, leading).items()
            }
        return self._defaults[leading] | given

    def any_step(self, given: Any) -> Packed:
        """Pack a step of any structure, or raise `SchemaError`."""
        if (filled := self.with_defaults(given, ())) and (packed := self.step(filled)):
            return packed
        leaves = with_defaults(leaves_of(given), self._schema, ())
        if packed := self.step(leaves):
            return packed
        check_names(leaves, self._schema)
        rows = [_row(name, field, leaves[name]) for name, field in self._schema.items()]
        return rows, self._ask_flags(rows, 1)


def _form(field: Field) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The kernel hands every value for a dtype of no size to `_convert`."""
    kind = kind_of(field)
    return (kind.dtype if kind.has_fixed_size else TEXT), kind.shape


def _filled(field: Field, value: int) -> bytes:
    return np.full(field.shape or (), value, field.dtype).tobytes()


def _ask_flags(
    schema: Mapping[str, Field], flags: Flags, places: dict[str, int], rows: list[bytes], count: int
) -> bytes:
    values = {name: np.frombuffer(rows[at], schema[name].dtype) for name, at in places.items()}
    flags.warn_of_nan(values)
    return flags.ended(values, count).tobytes()


def _convert(fields: list[tuple[str, Field]], place: int, value: Any, count: int, picked: Array | None) -> bytes | None:
    name, field = fields[place]
    try:
        if isinstance(value, Mapping):
            return None
        if field.codec == JPEG and not are_pixels(field, value, () if count < 0 else (count,)):
            return None  # the kernel cannot pass on a JPEG file
        if count < 0:
            is_plain_text = type(value) is str and field.text and field.shape in ((), (1,))
            row: bytes = encode_text((value,)) if is_plain_text else _row(name, field, value)
            return row
        if isinstance(value, tuple | str) or len(value) != count:  # a named tuple's parts are not its rows
            return None
        if field.default is not None and with_nones(value) is not value:
            return None
        if picked is not None:
            value, count = picked_rows(name, value, picked), len(picked)
        return checked_rows(name, field, value, (count,)).tobytes()
    except (SchemaError, TypeError, UnicodeEncodeError):
        return None


def _row(name: str, field: Field, value: Any) -> Any:
    rows = checked_rows(name, field, value, ())
    return plain_rows(name, field, rows)[0] if rows.dtype == object else rows.tobytes()
