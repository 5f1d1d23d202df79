"""The fields in which the values of Gymnasium's spaces are stored, and copies of those values."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from ..._util.warn import warn
from ...buffer import ReplayBuffer
from ...errors import SchemaError
from ...schema.field import Field, completed, spread
from ...schema.kinds import kind_of
from ...schema.plain import checked_rows
from ...schema.values import as_array, conform

_CONTAINERS = (dict, tuple, list, Mapping)  # a plain dict is much faster to test for than a Mapping


def make_copier(name: str, space: gymnasium.Space[Any], leading: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """Make a function that copies a value of `space`, and casts it to the space's dtypes.

    The copy is needed because environments reuse their arrays. `leading` gives the axes before those of the space, and
    `name` is the field's name in error messages. The function is a bound method, which unlike a closure can be pickled.
    """
    parts = _parts_of(space)
    if parts is not None:
        copiers = {key: make_copier(f"{name}/{key}", part, leading) for key, part in parts.items()}
        return _GroupCopier(name, copiers).copy
    field = _field_of(name, space)
    return _RaggedCopier(name, field, leading).copy if field.ragged else _FieldCopier(name, field, leading).copy


def fields_of(observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> dict[str, Field]:
    """The fields in which values of these spaces are stored, by their flat names."""
    fields: dict[str, Field] = {}
    for name, space in (("obs", observation_space), ("action", action_space), ("next_obs", observation_space)):
        fields |= _fields_under(name, space)
    return fields


def declare_ragged(buffer: ReplayBuffer, fields: dict[str, Field]) -> None:
    """Declare those of the `fields` that are ragged, since the first step alone would fix the length of their rows.

    Raises `SchemaError` if the store has one of them with a fixed shape, or does not allow it to be declared.
    """
    ragged = {name: field for name, field in fields.items() if field.ragged}
    if not ragged:
        return
    if isinstance(buffer, ReplayBuffer) and not buffer.stop:  # a sharded buffer has no one store to declare them in
        _declare_in_empty_store(buffer, ragged)
    declared = spread(buffer.schema, fields)
    for name, field in ragged.items():
        if name not in declared or not declared[name].ragged:
            raise SchemaError(
                f"{name!r} has a Sequence space, but the buffer has {declared.get(name, 'no field')} for it, expected "
                f"a ragged field. Make a new buffer with schema={{{name!r}: {field}}}"
            )


def _declare_in_empty_store(buffer: ReplayBuffer, fields: dict[str, Field]) -> None:
    """Fill in the shapes and dtypes that the store's own declarations leave open. Those of a group stay as they are."""
    own = buffer.schema
    in_declared_groups = spread(own, fields).keys() - own.keys()
    schema = {
        name: completed(name, own.get(name, Field()), field)
        for name, field in fields.items()
        if name not in in_declared_groups
    }
    ReplayBuffer(buffer.path, schema=schema, mode="r+").close()  # only opening a store can declare fields


def _fields_under(name: str, space: gymnasium.Space[Any]) -> dict[str, Field]:
    parts = _parts_of(space)
    if parts is None:
        return {name: _field_of(name, space)}
    fields: dict[str, Field] = {}
    for key, part in parts.items():
        fields |= _fields_under(f"{name}/{key}", part)
    return fields


def _parts_of(space: gymnasium.Space[Any]) -> Mapping[Any, gymnasium.Space[Any]] | None:
    """The parts of a Dict or Tuple space by their keys, or None for any other space."""
    if isinstance(space, gymnasium.spaces.Dict):
        return space.spaces
    if isinstance(space, gymnasium.spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def _field_of(name: str, space: gymnasium.Space[Any]) -> Field:
    """The field for a space that has no parts. Raises `SchemaError` if there is none."""
    if isinstance(space, gymnasium.spaces.Sequence):
        item = space.feature_space
        if not _holds_numbers(item):
            raise SchemaError(
                f"{name!r} has a Sequence of {item}, expected one of numbers of one shape, such as Box or Discrete; "
                "wrap the environment to convert it, for example to a Dict with a Sequence for each part"
            )
        return Field((None, *(item.shape or ())), item.dtype)
    if _holds_numbers(space):
        return Field(space.shape, space.dtype)
    if _dtype_kind(space) == "U":
        return Field(getattr(space, "shape", None) or (), str)
    raise SchemaError(
        f"{name!r} has the space {space}, expected a space of text or of arrays, such as Text, Box, Discrete or "
        "Sequence, or a Dict or Tuple of those; wrap the environment to convert or drop it"
    )


def _holds_numbers(space: gymnasium.Space[Any]) -> bool:
    """This goes by the dtype and shape, and not by the class, because environments define spaces of their own."""
    return _dtype_kind(space) in ("b", "i", "u", "f") and getattr(space, "shape", None) is not None


def _dtype_kind(space: gymnasium.Space[Any]) -> str | None:
    dtype = getattr(space, "dtype", None)
    return None if dtype is None else np.dtype(dtype).kind


class _FieldCopier:
    def __init__(self, name: str, field: Field, leading: tuple[int, ...]) -> None:
        self.name, self.field, self.leading = name, field, leading
        self.dtype = field.dtype  # not the kind's dtype, with which an object array would pass as text unchecked
        self.shape = leading + kind_of(field).shape
        self.immutable_types = types_needing_no_copy(self.dtype, self.shape)

    def copy(self, value: Any) -> Any:
        # This runs on every step, so the usual values skip `conform`.
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == self.shape:
            return value.copy()
        if type(value) in self.immutable_types:
            return value
        return conform(self.name, self.field, value, self.leading).copy()


class _RaggedCopier:
    def __init__(self, name: str, field: Field, leading: tuple[int, ...]) -> None:
        self.name, self.field, self.leading = name, field, leading

    def copy(self, value: Any) -> Any:
        """An array for one environment, or for a vector a list of them."""
        rows = [row.copy() for row in checked_rows(self.name, self.field, value, self.leading)]
        return rows if self.leading else rows[0]


class _GroupCopier:
    def __init__(self, name: str, copiers: dict[Any, Callable[[Any], Any]]) -> None:
        self.name = name
        self.parts = [(key, str(key), copy) for key, copy in copiers.items()]
        self.warned = False

    def copy(self, value: Any) -> dict[str, Any]:
        try:
            copied = {part_name: copy(value[key]) for key, part_name, copy in self.parts}
        except (LookupError, TypeError):
            raise SchemaError(f"{self.name!r} got {self._describe_mismatch(value)}") from None
        if not self.warned and isinstance(value, _CONTAINERS) and len(value) > len(copied):
            self.warned = True
            warn(
                f"{self.name!r} got {self._describe_mismatch(value)}. The other parts are not stored. Add them to the "
                "space to store them, or leave them out of the value"
            )
        return copied

    def _describe_mismatch(self, value: Any) -> str:
        got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.60}"
        return f"{got}, expected the parts that its space has: {[key for key, _, _ in self.parts]}"


def types_needing_no_copy(dtype: object, shape: object) -> tuple[type, ...]:
    """The immutable types whose values can be recorded as they are, for a space of this dtype and shape."""
    return (int, np.int64) if dtype == np.int64 and shape == () else ()


def as_reward(reward: Any) -> Any:
    """A single number as a Python float, so that a new store keeps it as float32. An array of rewards stays one."""
    array = as_array("reward", reward)
    has_axes = type(reward) is np.ndarray and reward.ndim > 0
    if has_axes or array.size != 1:
        return array
    try:
        return float(array.item())
    except (TypeError, ValueError):
        raise SchemaError(f"field 'reward' got {reward!r:.60}, expected a number or an array of numbers") from None


def row_of(space: gymnasium.Space[Any], rows: Any, env: int) -> Any:
    """One environment's value of `space`. `rows` is a sequence of such values, or is batched as observations are."""
    parts = _parts_of(space)
    batched_type = Mapping if isinstance(space, gymnasium.spaces.Dict) else tuple
    if parts is not None and isinstance(rows, batched_type):
        return {key: row_of(part, rows[key], env) for key, part in parts.items()}
    return rows[env]


def set_row(rows: Any, env: int, value: Any) -> None:
    """Overwrite one environment's row in what a copier has returned for a vector."""
    if isinstance(rows, dict):
        for key, part in rows.items():
            set_row(part, env, value[key])
    elif isinstance(rows, list):
        rows[env] = value
    else:
        rows[env, ...] = value
