"""`Field`, and the declarations that a user makes with it."""

import math
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from .._util.optional import require
from ..errors import SchemaError
from .defaults import as_default, default_row, default_to_json
from .jpeg import JPEG, require_frame_shape
from .names import check_name, flatten, require_no_field_is_a_group

MAX_AXES = 16
MAX_ROW_BYTES = 1 << 30

CODECS: list[str] = []
"""The valid values of `Field(codec=)`. `store/encodings/codecs.py` fills this in when the package is imported."""
TEXT = np.dtype(str)
BYTES = np.dtype(bytes)
BFLOAT16 = "bfloat16"
"""The name of a dtype that exists only once the package `ml_dtypes` has been imported."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Field:
    """How one field is stored.

    Parameters
    ----------
    shape : int or tuple of int, optional
        The shape of the value of one step. By default it is taken from the first step. If the first axis is None, the
        field is *ragged*: that axis has any length, and may be empty.
    dtype : dtype, optional
        A bool, integer, float or complex type, "bfloat16", or `str` or `bytes` for values of any length. By default it
        is taken from the first step.
    codec : {"zstd", "lz4", "jpeg"}, optional
        Compresses each row on its own. "jpeg" is lossy. It takes uint8 frames of shape (H, W, 3), (H, W, 1) or (H, W),
        or the bytes of JPEG files, which it keeps as they are.
    pool : str, optional
        Fields that name the same pool store each frame once between them.
    stack_axis : int, optional
        The axis along which a row of a pooled field stacks its frames, if it does.
    mutable : bool
        Whether `ReplayBuffer.update` may change the field. It must then be numbers of one shape, with no codec or pool.
    quality : int, optional
        For "jpeg", from 1 to 100. By default a new store takes 90, and a copy keeps the quality of its source.
    default : number, str, bytes or array, optional
        What to store for a step that omits the field, or passes None. A single value fills the whole row.

    Raises
    ------
    SchemaError
        If an argument is not valid, or two contradict each other.
    ImportError
        For "bfloat16", if the extra of that name is not installed.
    """

    shape: tuple[Any, ...] | None
    dtype: np.dtype[Any] | None
    codec: str | None
    pool: str | None
    stack_axis: int | None
    mutable: bool
    quality: int | None = None  # pickles from release 0.1 lack these two
    default: Any = None

    def __init__(
        self,
        shape: int | Iterable[int | None] | None = None,
        dtype: npt.DTypeLike | None = None,
        *,
        codec: str | None = None,
        pool: str | None = None,
        stack_axis: int | None = None,
        mutable: bool = False,
        quality: int | None = None,
        default: Any = None,
    ) -> None:
        axes = None if shape is None else _shape(shape)
        kind = None if dtype is None else _dtype(dtype)
        if codec is not None and codec not in CODECS:
            raise SchemaError(f"unknown codec {codec!r}: expected one of {tuple(CODECS)}, or None")
        if pool is not None:
            check_name(pool, "pool")
        if stack_axis is not None:
            stack_axis = operator.index(stack_axis)
            if pool is None:
                raise SchemaError(f"stack_axis={stack_axis} says how to cut a row into frames, so it needs pool= too")
            if axes is not None and not -len(axes) <= stack_axis < len(axes):
                raise SchemaError(f"stack_axis={stack_axis} is not an axis of the shape {axes}")
        if codec == JPEG:
            kind, quality = np.dtype(np.uint8) if kind is None else kind, _quality(quality)
        elif quality is not None:
            raise SchemaError(f'got quality={quality!r} with codec={codec!r}, expected it only with codec="jpeg"')
        vars(self).update(shape=axes, dtype=kind, codec=codec, pool=pool, stack_axis=stack_axis, mutable=bool(mutable))
        vars(self).update(quality=quality, default=None if default is None else as_default(default))
        self._require_consistent()

    def _require_consistent(self) -> None:
        varies = self.text or self.opaque or self.ragged
        if self.mutable and (self.codec or self.pool or varies):
            raise SchemaError(
                "a mutable field is changed in place, so it must be numbers of one shape with no codec or pool, but "
                f"got {self}"
            )
        if self.pool and self.text:
            raise SchemaError(f"a pool holds numbers or bytes, but got {self}; store the text as bytes, or omit pool=")
        if self.stack_axis is not None and varies:
            raise SchemaError(f"only numbers of one shape can be cut into frames, but got {self}; omit stack_axis")
        if self.ragged and (self.text or self.opaque):
            raise SchemaError(f"a ragged field holds numbers, but got {self}; join the values into one, as JSON does")
        if self.codec == JPEG and self.dtype != np.uint8:
            raise SchemaError(f'JPEG holds uint8, but got {self}; for other images, such as depth, use codec="zstd"')
        if self.codec == JPEG and self.shape is not None:
            require_frame_shape(frame_shape(self))
        if self.shape is not None and self.dtype is not None:
            if math.prod(filter(None, self.shape)) * self.dtype.itemsize > MAX_ROW_BYTES:
                raise SchemaError(f"a row of {self} is larger than the limit of {MAX_ROW_BYTES} bytes")
            if self.default is not None:
                default_row(self.default, self.shape, self.dtype)

    @property
    def text(self) -> bool:
        """Whether the field holds text."""
        return self.dtype is not None and self.dtype.kind == "U"

    @property
    def opaque(self) -> bool:
        """Whether the field holds `bytes`."""
        return self.dtype is not None and self.dtype.kind == "S"

    @property
    def ragged(self) -> bool:
        """Whether the length of the first axis varies from step to step."""
        return self.shape is not None and None in self.shape

    def to_json(self) -> dict[str, Any]:
        """Describe the field in plain values.

        Returns
        -------
        dict
            The arguments that make this field again, except those at their defaults.
        """
        given = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}
        if self.dtype is not None:
            given["dtype"] = self.dtype.name
        if not self.mutable:
            del given["mutable"]
        if self.default is not None:
            given["default"] = default_to_json(self.default)
        return given

    def __eq__(self, other: object) -> bool:
        """It does not compare the attributes, because numpy says that float64 equals None."""
        return self.to_json() == other.to_json() if isinstance(other, Field) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(item for item in self.to_json().items() if item[0] != "default"))

    def __repr__(self) -> str:
        shown = self.to_json() | ({} if self.default is None else {"default": self.default})
        return f"Field({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


def frame_shape(field: Field) -> tuple[Any, ...]:
    """The shape of what the field's encoding stores: a frame if the field stacks frames, and otherwise a row."""
    assert field.shape is not None
    axes = list(field.shape)
    if field.stack_axis is not None:
        del axes[field.stack_axis]
    return tuple(axes)


def completed(name: str, declared: Field, source: Field) -> Field:
    """A declared field, with the shape, dtype, quality and default of `source` where it leaves them open."""
    parts = ["shape", "dtype", "default"]
    if declared.codec == JPEG:
        holds_files = source.opaque or len(source.shape or ()) == 1  # the first of which then gives the shape
        parts = [] if holds_files else [*parts, "quality"]
    try:
        return replace(declared, **{part: getattr(source, part) for part in parts if getattr(declared, part) is None})
    except SchemaError as error:
        raise SchemaError(f"field {name!r}: {error}") from None


def _shape(shape: Any) -> tuple[int | None, ...]:
    try:
        given = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        ragged = bool(given) and given[0] is None
        fixed = tuple(map(operator.index, given[ragged:]))
    except TypeError:
        raise SchemaError(
            f"got the shape {shape!r}, expected a tuple of integers, of which only the first may be None"
        ) from None
    axes = (None, *fixed) if ragged else fixed
    if len(axes) > MAX_AXES or any(length < 1 for length in fixed):
        raise SchemaError(
            f"got the shape {axes}, expected at most {MAX_AXES} axes, each of length 1 or more. For a first axis whose "
            "length varies, declare it as None"
        )
    return axes


def _dtype(dtype: Any) -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == BFLOAT16:
        require("ml_dtypes", BFLOAT16)  # which makes the name known to numpy
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise SchemaError(f"got the dtype {dtype!r}, which numpy does not know") from None
    if found.kind in "UTS":
        return BYTES if found.kind == "S" else TEXT
    if (found.kind not in "biufc" or found.char in "gG" or found.isbuiltin == 2) and found.name != BFLOAT16:
        raise SchemaError(
            f"got the dtype {found}, expected bool, an integer, float16/32/64, bfloat16, complex64/128, str or bytes"
        )
    return np.dtype(found.name)  # in native byte order


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """numpy counts it as no kind of number. Asking for its kind first is much quicker than asking for its name."""
    return dtype.kind == "V" and dtype.name == BFLOAT16


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def _quality(quality: Any) -> int | None:
    if quality is None:
        return None
    if isinstance(quality, bool) or not isinstance(quality, int | np.integer) or not 1 <= quality <= 100:
        raise SchemaError(f"got quality={quality!r}, expected an integer from 1 to 100")
    return int(quality)


def declare(schema: Mapping[str, Any]) -> dict[str, Field]:
    """A user's `schema=`, flat and checked."""
    declared = flatten(schema, paths=True)
    for name, field in declared.items():
        if not isinstance(field, Field):
            raise SchemaError(f"the schema has {field!r} for {name!r}, expected a mmreplay.Field")
    require_no_field_is_a_group(declared)
    return declared


def spread(declared: Mapping[str, Field], names: Collection[str]) -> dict[str, Field]:
    """Apply declarations to the fields `names`. One that names a group applies to each field in that group."""
    found = {}
    for name, field in declared.items():
        members = [] if name in names else [member for member in names if member.startswith(f"{name}/")]
        found.update(dict.fromkeys(members or [name], field))
    return found
