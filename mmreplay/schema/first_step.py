"""What a store's first step settles for good: the fields, and the flags that end episodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.warn import warn
from ..errors import SchemaError
from .field import TEXT, Field, require_no_field_is_a_group, spread
from .flags import can_end_episodes, check_ends, is_per_agent, members_of
from .kinds import kind_of
from .meanings import FLAG_MEANINGS, find_reward, hints_at_ends, is_next, is_zero_at_ends, meaning_of, top_levels
from .values import as_array, check_names, conform, require_no_none, text_bytes


def settle(
    leaves: Mapping[str, Any], leading: tuple[int, ...], declared: Mapping[str, Field], ends: tuple[str, ...] | None
) -> tuple[dict[str, Field], tuple[str, ...]]:
    """The schema and the ends, given what was declared. The values have the axes `leading` before those of a row.

    It raises if the values would be refused, since such a step must not fix the schema. It warns of what it had to
    guess and may have guessed wrongly.
    """
    if not leaves:
        raise SchemaError("got a step with no fields, expected at least one")
    require_no_field_is_a_group(leaves)
    declared = spread(declared, leaves)
    check_names(leaves, {**leaves, **declared})
    schema = {name: _infer(name, value, declared.get(name, Field()), len(leading)) for name, value in leaves.items()}
    for name, field in schema.items():
        rows = conform(name, field, leaves[name], leading)
        if field.text:
            text_bytes(name, rows)
    chosen = _usual_ends(schema, leaves) if ends is None else ends
    check_ends(schema, chosen)
    if ends is None:
        _warn_of_unused_ends(schema, chosen)
    elif masks := list(filter(is_zero_at_ends, ends)):
        warn(
            f"got {masks} in ends=, so an episode ends wherever one of them is not 0. If they are masks, in which 0 "
            "ends an episode, store a flag such as `terminated` beside them, and leave them out of ends="
        )
    _warn_of_integer_rewards(schema, declared)
    return schema, chosen


def _infer(name: str, value: Any, declared: Field, leading_axes: int) -> Field:
    array = as_array(name, value)
    dtype = array.dtype if declared.dtype is None else declared.dtype
    if dtype.kind == "O":
        require_no_none(name, array)
        if not isinstance(first := next(array.flat, None), str):
            raise SchemaError(
                f"field {name!r} got {first!r:.60} as an object, expected numbers that numpy can hold, or text"
            )
        dtype = TEXT
    elif declared.dtype is None and name == "reward" and _is_python_number(value, leading_axes):
        dtype = np.dtype(np.float32)
    try:
        shape = array.shape[leading_axes:] if declared.shape is None else declared.shape
        return replace(declared, shape=shape, dtype=dtype)
    except SchemaError as error:
        raise SchemaError(f"field {name!r}: {error}") from None


def _is_python_number(value: Any, leading_axes: int) -> bool:
    if leading_axes and isinstance(value, list | tuple):
        return all(type(item) in (int, float) for item in value)
    return type(value) in (int, float)


def _usual_ends(schema: Mapping[str, Field], leaves: Mapping[str, Any]) -> tuple[str, ...]:
    """The fields and groups at the top level that are named as flags are, and look like flags."""

    def is_end(name: str) -> bool:
        if name in FLAG_MEANINGS and not is_per_agent(schema, name):
            return True  # whatever it holds: if it cannot be a flag, `check_ends` says so
        values = (as_array(member, leaves[member]).astype(float) for member in members_of(schema, name))
        return can_end_episodes(schema, name) and all((np.isin(one, (0, 1)) | np.isnan(one)).all() for one in values)

    tops = top_levels(schema)
    return tuple(top for meaning in FLAG_MEANINGS for top in tops if meaning_of(top) == meaning and is_end(top))


def _warn_of_unused_ends(schema: Mapping[str, Field], ends: tuple[str, ...]) -> None:
    """Unless the ends already cover both terminations and time-outs, another field may be needed for that.

    Beside a `next_done`, a `done` is usually from before the action, so it would end each episode a step too late.
    """
    meanings = set(map(meaning_of, ends))
    has_next_flags = any(is_next(name) and name.replace("/", "_").removeprefix("next_") in ends for name in schema)
    if ("done" in meanings or {"terminated", "truncated"} <= meanings) and not has_next_flags:
        return
    unused = [top for top in top_levels(schema) if meaning_of(top) in FLAG_MEANINGS and top not in ends]
    unused += [
        name
        for name, field in schema.items()
        if hints_at_ends(name) and kind_of(field).is_single_number and name.partition("/")[0] not in (*ends, *unused)
    ]
    if unused:
        used = f"only {list(ends)} end episodes" if ends else "no field ends episodes"
        warn(
            f"the fields {unused} seem to show where episodes end, but {used} in this store. Make the store with ends= "
            f"to name the flags that are true at an episode's last step, or with ends={list(ends)} if this is right"
        )


def _warn_of_integer_rewards(schema: Mapping[str, Field], declared: Mapping[str, Field]) -> None:
    """A reward of 0 is often an integer by accident, and the first fractional one would then stop the run."""
    reward = find_reward(schema)
    for name, field in schema.items():
        is_guessed = name not in declared or declared[name].dtype is None
        if f"{name}/".startswith(f"{reward}/") and reward and is_guessed and kind_of(field).dtype.kind in "biu":
            warn(
                f"field {name!r} got a first value of dtype {field.dtype}, so it will refuse a reward such as 0.5. "
                f'Declare it with schema={{{reward!r}: Field(dtype="float32")}}, or with its own dtype if that is right'
            )
            return
