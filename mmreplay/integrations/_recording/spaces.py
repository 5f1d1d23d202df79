"""From the values of Gymnasium's spaces to private copies, which have the spaces' dtypes."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._util.optional import require
from ..._util.warn import warn
from ...errors import SchemaError
from ...schema.field import Field
from ...schema.kinds import kind_of
from ...schema.values import as_array, conform

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gymnasium")

_CONTAINERS = (dict, tuple, list, Mapping)  # a plain dict is much faster to test for than a Mapping


def make_copier(name: str, space: "gymnasium.Space[Any]", leading: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """Make a function that copies a value of `space`, and casts it to the space's dtypes.

    The copy is needed because environments reuse their arrays. `leading` gives the axes before those of the space, and
    `name` is the field's name in error messages. The function is a bound method, which unlike a closure can be pickled.
    """
    parts = _parts_of(space)
    if parts is None:
        return _Leaf(name, _field_of(name, space), leading).copy
    return _Group(name, {key: make_copier(f"{name}/{key}", part, leading) for key, part in parts.items()}).copy


def fields_of(name: str, space: "gymnasium.Space[Any]") -> dict[str, Field]:
    """The fields in which values of `space` are stored, by their flat names."""
    parts = _parts_of(space)
    if parts is None:
        return {name: _field_of(name, space)}
    return {leaf: field for key, part in parts.items() for leaf, field in fields_of(f"{name}/{key}", part).items()}


def _parts_of(space: "gymnasium.Space[Any]") -> "Mapping[Any, gymnasium.Space[Any]] | None":
    """The parts of a Dict or Tuple space by their keys, or None for any other space."""
    if isinstance(space, gymnasium.spaces.Dict):
        return space.spaces
    if isinstance(space, gymnasium.spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def _field_of(name: str, space: "gymnasium.Space[Any]") -> Field:
    """This goes by the dtype and shape, and not by the class, because environments define spaces of their own."""
    dtype, shape = getattr(space, "dtype", None), getattr(space, "shape", None)
    kind = None if dtype is None else np.dtype(dtype).kind
    if kind == "U":
        return Field(shape or (), str)
    if kind in ("b", "i", "u", "f") and shape is not None:
        return Field(shape, dtype)
    raise SchemaError(
        f"{name!r} has the space {space}, expected a space of text or of arrays of one shape, such as Text, Box or "
        "Discrete, or a Dict or Tuple of those; wrap the environment to convert or drop it"
    )


class _Leaf:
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


class _Group:
    def __init__(self, name: str, copiers: dict[Any, Callable[[Any], Any]]) -> None:
        self.name = name
        self.parts = [(key, str(key), copy) for key, copy in copiers.items()]
        self.warned = False

    def copy(self, value: Any) -> dict[str, Any]:
        try:
            copied = {part_name: copy(value[key]) for key, part_name, copy in self.parts}
        except (LookupError, TypeError):
            raise SchemaError(f"{self.name!r} got {self._contrast(value)}") from None
        if not self.warned and isinstance(value, _CONTAINERS) and len(value) > len(copied):
            self.warned = True
            warn(
                f"{self.name!r} got {self._contrast(value)}. The other parts are not stored. Add them to the space to "
                "store them, or leave them out of the value"
            )
        return copied

    def _contrast(self, value: Any) -> str:
        got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.60}"
        return f"{got}, expected the parts that its space has: {[key for key, _, _ in self.parts]}"


def types_needing_no_copy(dtype: object, shape: object) -> tuple[type, ...]:
    """The immutable types whose values can be recorded as they are, for a space of this dtype and shape."""
    return (int, np.int64) if dtype == np.int64 and shape == () else ()


def as_reward(reward: Any) -> Any:
    """A single reward as a Python float, which a new store keeps as float32, whatever type the first one had."""
    array = as_array("reward", reward)
    if array.size != 1 or (type(reward) is np.ndarray and reward.ndim):
        return array
    try:
        return float(array.item())
    except (TypeError, ValueError):
        raise SchemaError(f"field 'reward' got {reward!r:.60}, expected a number or an array of numbers") from None


def row_of(space: "gymnasium.Space[Any]", rows: Any, env: int) -> Any:
    """One environment's value of `space`. `rows` is a sequence of such values, or is batched as observations are."""
    parts = _parts_of(space)
    if parts is not None and isinstance(rows, Mapping if isinstance(space, gymnasium.spaces.Dict) else tuple):
        return {key: row_of(part, rows[key], env) for key, part in parts.items()}
    return rows[env]


def set_row(rows: Any, env: int, value: Any) -> None:
    """Overwrite one environment's row in an array, or in each array of nested dicts."""
    if isinstance(rows, dict):
        for key, part in rows.items():
            set_row(part, env, value[key])
    else:
        rows[env, ...] = value
