"""Finding a store's rewards: one number for each step, an array of them, or a group with a field for each agent."""

from ..schema.kinds import kind_of
from ..schema.meanings import find_reward
from .steps import Steps


def reward_fields(steps: Steps, name: str | None) -> tuple[str, ...]:
    """The field `name`, or the fields of the group `name`. By default, the reward is found by its usual names.

    There are none if there is no such field, or if it does not hold numbers.
    """
    name = name or find_reward(steps.schema)
    found = tuple(field for field in steps.schema if name and f"{field}/".startswith(f"{name}/"))
    return found if all(kind_of(steps.schema[field]).has_fixed_size for field in found) else ()
