"""The kinds of rows that a field can have, and what a batch of each looks like in memory.

Code outside `schema/` and `store/` asks `kind_of(field)`, and does not work these facts out from the field itself.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._util.arrays import Array
from .field import Field, is_float
from .ragged import as_objects, decode_ragged, pad
from .text import decode_values

_GUESSED_BYTES = 256  # of a value of any length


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
        return self.dtype.kind in "biu" or is_float(self.dtype)

    @property
    def is_single_number(self) -> bool:
        """Whether a row is one real number, as a reward or a flag is."""
        return self.is_real and self.shape in ((), (1,))

    def empty(self, *leading: int) -> Array:
        """An uninitialized batch, whose leading axes have these lengths."""
        return np.empty(leading + self.shape, self.dtype)

    def blanks(self, *leading: int) -> Array:
        """A batch of nothing but padding."""
        if self.has_fixed_size:
            return np.zeros(leading + self.shape, self.dtype)
        rows = self.empty(*leading)
        rows[...] = self.blank
        return rows


class Varying(Kind):
    """Rows whose sizes vary. They are held in object arrays, and `Steps.sizes` gives their true sizes."""

    has_fixed_size = False

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.dtype = np.dtype(object)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * _GUESSED_BYTES

    def decode(self, rows: Sequence[bytes | memoryview]) -> Array:
        """A batch of plain rows, as `schema.plain` made them. Raises `ValueError` if any is garbled."""
        return decode_values(rows, self.shape, text=isinstance(self, Text))


class Text(Varying):
    """Rows of str. numpy's own strings would drop trailing NULs."""

    blank = ""


class Opaque(Varying):
    """Rows of bytes."""

    blank = b""


class Ragged(Varying):
    """Each element of the object array is a row: an array of any number of *items*. Only a `Batch` has them padded."""

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.item = Kind(Field(self.shape[1:], field.dtype))
        """The kind of the items."""
        self.shape = ()
        self.blank = as_objects([self.item.empty(0)]).reshape(())

    def decode(self, rows: Sequence[bytes | memoryview]) -> Array:
        return decode_ragged(rows, self.item.dtype, self.item.shape)

    def pad(self, rows: Array) -> tuple[Array, Array]:
        """The rows as one array with zeros after each, and their lengths."""
        return pad(rows, self.item.dtype, self.item.shape)


def kind_of(field: Field) -> Kind:
    """The kind of rows of a field whose shape and dtype are known."""
    if field.ragged:
        return Ragged(field)
    if field.opaque:
        return Opaque(field)
    return Text(field) if field.text else Kind(field)


def numbers_of(field: Field) -> Kind:
    """`kind_of`, but for a ragged field the kind of its items."""
    kind = kind_of(field)
    return kind.item if isinstance(kind, Ragged) else kind


def step_bytes(schema: Mapping[str, Field], names: Iterable[str] | None = None) -> int:
    """The size in memory of one step's rows, in all fields or in those named."""
    return sum(kind_of(schema[name]).row_bytes for name in (schema if names is None else names))
