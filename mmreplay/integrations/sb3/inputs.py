"""From the arguments of SB3's `add` to the steps of a store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.warn import warn
from ...errors import SchemaError
from ...schema.field import Field
from ...schema.kinds import kind_of
from ...schema.names import nest
from ...schema.values import conform

Infos = Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""SB3's list with a dict for each environment, or the one dict of a Gymnasium vector environment."""

_TIMED_OUT = "TimeLimit.truncated"


class Inputs:
    """Converts the arguments of `add` to rows. `keys` are those of a Dict observation, or None for any other."""

    def __init__(self, schema: Mapping[str, Field], keys: tuple[str, ...] | None, n_envs: int) -> None:
        self._schema = schema
        self._keys = keys
        self._n_envs = n_envs
        self._shapes = {name: (n_envs, *kind_of(field).shape) for name, field in schema.items()}
        self.has_slashes = any("/" in key for key in keys or ())  # such keys are stored as nested fields
        self._has_warned = False  # of infos that do not say which episodes ran out of time

    def rows(self, name: str, value: Any) -> Array:
        """`value` as an array with a row for each environment. As in SB3, axes of length 1 may be missing or extra."""
        shape = self._shapes[name]
        array = value if type(value) is np.ndarray else np.asarray(value)
        if array.shape == shape:
            return array
        if array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise SchemaError(
                f"field {name!r} got the shape {array.shape}, expected {shape}: a row for each environment"
            )
        return array.reshape(shape)

    def observations(self, name: str, value: Any) -> tuple[Any, list[bytes]]:
        """Return the rows of "obs" or "next_obs", and for `find_jumps` the bytes of each of its fields."""
        keys = self._keys
        if keys is None:
            rows = self._cast_rows(name, value)
            return rows, [rows.tobytes()]
        if not isinstance(value, Mapping) or any(key not in value for key in keys):
            got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise SchemaError(f"field {name!r} got {got}, expected a dict with the keys {list(keys)}")
        by_key = {key: self._cast_rows(f"{name}/{key}", value[key]) for key in keys}
        group = nest(by_key) if self.has_slashes else by_key
        return group, [rows.tobytes() for rows in by_key.values()]

    def _cast_rows(self, name: str, value: Any) -> Array:
        """`rows` in the field's dtype, so that equal observations have equal bytes."""
        field = self._schema[name]
        if type(value) is np.ndarray and value.shape == self._shapes[name] and value.dtype == field.dtype:
            return value
        return conform(name, field, self.rows(name, value), (self._n_envs,))

    def flags(self, dones: Array, infos: Infos, handle_timeouts: bool) -> tuple[Array, Array | list[bool]]:
        """Divide SB3's `dones` into the flags `terminated` and `truncated`."""
        if type(infos) is not list and isinstance(infos, Mapping):  # testing for a list is much faster
            infos = self._split_infos(infos, dones, handle_timeouts)
        if len(infos) != self._n_envs:
            raise SchemaError(f"got {len(infos)} infos, expected {self._n_envs}: one for each environment")
        timed_out = [bool(info.get(_TIMED_OUT)) for info in infos]
        if True not in timed_out:
            return dones, timed_out
        truncated = np.array(timed_out)
        if not handle_timeouts:  # SB3 then goes by `dones` alone, so a time-out without one ends nothing
            truncated &= dones
        return dones & ~truncated, truncated

    def _split_infos(self, infos: Mapping[str, Any], dones: Array, handle_timeouts: bool) -> list[dict[str, Any]]:
        """A dict for each environment, with what `flags` needs of Gymnasium's one dict of arrays."""
        if _TIMED_OUT in infos:
            return [{_TIMED_OUT: flag} for flag in np.ravel(infos[_TIMED_OUT])]
        if handle_timeouts and not self._has_warned and dones.any():
            self._has_warned = True
            warn(
                f"got infos as a dict without {_TIMED_OUT!r}, so every `done` is stored as a termination, even at a "
                "time limit. Pass Gymnasium's `terminations` as `done`, and set handle_timeout_termination=False"
            )
        return [{}] * self._n_envs


def find_jumps(obs: list[bytes], last_next_obs: list[bytes], last_dones: bytes) -> set[int]:
    """The environments whose `obs` is not their last `next_obs`, although their last step was not done.

    The observations are as `Inputs.observations` gives them, and `last_dones` has a byte for each environment.
    """
    jumped = set()
    first = 0
    for run in last_dones.split(b"\1"):  # for speed, a run of environments that were not done is compared as a whole
        stop = first + len(run)
        for new, old in zip(obs, last_next_obs, strict=True):
            size = len(new) // len(last_dones)
            if new[first * size : stop * size] != old[first * size : stop * size]:
                rows = {env: slice(env * size, (env + 1) * size) for env in range(first, stop)}
                jumped |= {env for env, row in rows.items() if new[row] != old[row]}
        first = stop + 1
    return jumped
