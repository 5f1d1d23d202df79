"""Finding a store's rewards: one number for each step, an array of them, or a group with a field for each agent."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from .field import Field
from .kinds import kind_of
from .meanings import find_reward
from .names import is_within

MAX_REWARDS = 256
"""The most numbers of one step that are summed for returns."""


def reward_fields(schema: Mapping[str, Field], name: str | None) -> tuple[str, ...]:
    """The field `name`, or the fields of the group `name`. By default, the reward is found by its usual names.

    There are none if there is no such field, or if it does not hold numbers.
    """
    name = name or find_reward(schema)
    found = tuple(field for field in schema if name and is_within(field, name))
    return found if all(kind_of(schema[field]).has_fixed_size for field in found) else ()


def rewards_to_sum(schema: Mapping[str, Field], reward: str | None) -> dict[str, tuple[int, ...]]:
    """The fields whose sums are the returns, and their shapes. Only a `reward` that the user names must be usable."""
    kinds = {name: kind_of(schema[name]) for name in reward_fields(schema, reward)}
    shapes = {name: kind.shape for name, kind in kinds.items()}
    if kinds and all(kind.is_real for kind in kinds.values()) and return_width(shapes) <= MAX_REWARDS:
        return shapes
    if reward is not None:
        found = schema.get(reward) or f"no such field among {list(schema)}"
        raise SchemaError(
            f"got reward={reward!r}, expected a field or a group with 1 to {MAX_REWARDS} real numbers for each step, "
            f"but found {found}"
        )
    return {}


def return_width(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """How many numbers make a return. With no reward it is one, which is NaN."""
    return max(1, sum(map(math.prod, shapes.values())))


def side_by_side(fields: Iterable[Array]) -> Array:
    """Given the rows of each reward field: a reward for each step, or a row of them if there are several."""
    columns = [rows.reshape(len(rows), -1) for rows in fields]
    rewards = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1, dtype=float)
    return rewards[:, 0] if rewards.shape[1] == 1 else rewards
