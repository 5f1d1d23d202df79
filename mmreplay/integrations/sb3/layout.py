"""How SB3's steps lie in a store: the fields, the capacity, and the rows of an n-step return."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ...buffer import ReplayBuffer
from ...errors import SchemaError
from ...sampling.steps import Steps
from ...schema.field import Array, Field, spread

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
        # A declared field may leave its shape and dtype open, so it has no kind to ask yet.
        if field.shape not in (None, expected.shape) or (field.dtype is not None and field.dtype != expected.dtype):
            raise SchemaError(f"the schema has {field} for {name!r}, expected the shape and dtype of {expected}")
        fields[name] = replace(field, shape=expected.shape, dtype=expected.dtype)
    return fields


def capacity_for(size: int, n_envs: int) -> int:
    """Round a `buffer_size` as SB3 does, to a whole number of steps for each environment."""
    return max(size // n_envs, 1) * n_envs


def was_made_for(buffer: ReplayBuffer, size: int) -> bool:
    """Whether the store's capacity is this `buffer_size`, as a run with some number of environments has rounded it."""
    noted_size = buffer.attrs.get(SIZE_NOTE)
    if noted_size is not None:
        return bool(noted_size == size)
    # Release 0.1 leaves no note. Its environments take turns, so the ids of one lie as far apart as there are of them.
    live = buffer.ids
    if not live:
        return False
    previous = int(buffer.links(live[-1])["prev"])
    n_envs = live[-1] - previous if previous >= 0 else len(live)
    return buffer.capacity == capacity_for(size, n_envs)


@dataclass(frozen=True)
class Ahead:
    """A view of up to `n` consecutive steps of an episode, for n-step returns.

    It reads `obs` and `action` from the first step, `reward` from each, and the other fields from the last. `NStep`
    would not do, because it sums the rewards before `VecNormalize` can clip each of them.
    """

    n: int

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        chains = steps.follow(ids, self.n)
        valid = chains >= 0
        chains = np.maximum.accumulate(chains, axis=1)  # ids grow along a chain, so its last id replaces each -1
        rows = steps.read(ids, ("obs", "action"))
        rows |= steps.read(chains, ("reward",))
        rows |= steps.read(chains[:, -1].copy(), ("next_obs", "terminated", "truncated"))
        return rows, {"valid": valid}
