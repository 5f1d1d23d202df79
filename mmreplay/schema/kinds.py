"""The kinds of rows that a field can have, and what a batch of each looks like in memory.

Code outside `schema/` and `store/` asks `kind_of(field)`, and does not work these facts out from the field itself.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError
from .field import Array, Field

_GUESSED_TEXT_BYTES = 256


class Kind:
    """Rows of numbers, all of one shape. Other kinds override what differs."""

    blank: Any = 0
    """The value that pads a batch."""
    has_fixed_size = True
    """Whether every row takes the same number of bytes, so that a batch is plain memory."""

    def __init__(self, field: Field) -> None:
        self.shape: tuple[int, ...] = field.shape or ()
        """The shape of one row."""
        self.dtype: np.dtype[Any] = np.dtype(field.dtype)
        """The dtype of the arrays that hold the rows."""

    @property
    def row_bytes(self) -> int:
        """The size of one row in memory. It is an estimate if the rows have no fixed size."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_real(self) -> bool:
        """Whether the values are bools, integers or floats."""
        return self.dtype.kind in "biuf"

    @property
    def is_single_number(self) -> bool:
        """Whether a row is one real number, as a reward or a flag is."""
        return self.is_real and self.shape in ((), (1,))

    def empty(self, *leading: int) -> Array:
        """An uninitialized batch, whose leading axes have these lengths."""
        return np.empty(leading + self.shape, self.dtype)


class Text(Kind):
    """Rows of strings of any length. They are held in object arrays, since numpy's own strings drop trailing NULs."""

    blank = ""
    has_fixed_size = False

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.dtype = np.dtype(object)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * _GUESSED_TEXT_BYTES


def kind_of(field: Field) -> Kind:
    """The kind of rows of a field whose shape and dtype are known."""
    return Text(field) if field.text else Kind(field)


def step_bytes(schema: Mapping[str, Field], names: Iterable[str] | None = None) -> int:
    """The size in memory of one step's rows, in all fields or in those named."""
    return sum(kind_of(schema[name]).row_bytes for name in (schema if names is None else names))


def join(parts: list[dict[str, Array]]) -> dict[str, Array]:
    """Join flat batches along their first axis. Raises `SchemaError` unless they have the same names and forms."""
    forms = [{name: f"{rows.dtype}{list(rows.shape[1:])}" for name, rows in part.items()} for part in parts]
    for form in forms[1:]:
        if differing := sorted({name for name, _ in form.items() ^ forms[0].items()}):
            name = differing[0]
            raise SchemaError(
                f"field {name!r} is {forms[0].get(name, 'missing')} in one batch and {form.get(name, 'missing')} in "
                "another, expected the same; fields= picks those that they share"
            )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
