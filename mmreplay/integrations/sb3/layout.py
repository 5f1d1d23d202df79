"""How SB3's steps lie in a store: the fields and the capacity."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ...buffer import ReplayBuffer
from ...errors import SchemaError
from ...schema.field import Field, spread

ENDS = ("terminated", "truncated")
SIZE_NOTE = "sb3_buffer_size"  # the store's note that has the `buffer_size` of its last run, before rounding


def schema_of_spaces(
    observation_space: spaces.Space[Any], action_space: spaces.Space[Any], declared: dict[str, Field]
) -> dict[str, Field]:
    """Make a schema with the shapes and dtypes of the spaces, and the encodings of the `declared` fields."""
    by_suffix = {"": observation_space}
    if isinstance(observation_space, spaces.Dict):
        by_suffix = {f"/{key}": space for key, space in observation_space.spaces.items()}
    fields = {
        name + suffix: Field(space.shape, space.dtype)
        for name in ("obs", "next_obs")
        for suffix, space in by_suffix.items()
    }
    action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype  # as SB3 stores actions
    fields["action"] = Field(action_space.shape, action_dtype)
    fields.update(reward=Field((), np.float32), terminated=Field((), bool), truncated=Field((), bool))
    for name, field in spread(declared, fields).items():
        if name not in fields:
            raise SchemaError(f"the schema has the field {name!r}, expected one of {list(fields)}")
        expected = fields[name]
        if field.shape not in (None, expected.shape) or (field.dtype is not None and field.dtype != expected.dtype):
            raise SchemaError(f"the schema has {field} for {name!r}, expected the shape and dtype of {expected}")
        fields[name] = replace(field, shape=expected.shape, dtype=expected.dtype)
    return fields


def steps_per_env(size: int, n_envs: int) -> int:
    """Divide a `buffer_size` or a capacity among the environments, and round as SB3 does."""
    return max(size // n_envs, 1)


def was_made_for(buffer: ReplayBuffer, size: int) -> bool:
    """Whether the store's capacity is this `buffer_size`, as a run with some number of environments has rounded it."""
    noted_size = buffer.attrs.get(SIZE_NOTE)
    if noted_size is not None:
        return bool(noted_size == size)
    # Release 0.1 leaves no note. But environments take turns, so the distance between two steps of one environment is
    # the number of environments.
    live = buffer.ids
    if not live:
        return False
    previous = int(buffer.links(live[-1])["prev"])
    n_envs = live[-1] - previous if previous >= 0 else len(live)
    return buffer.capacity == steps_per_env(size, n_envs) * n_envs
