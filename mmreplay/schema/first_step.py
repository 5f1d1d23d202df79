"""What a store's first step settles for good: the fields, and the flags that end episodes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._util.warn import warn
from ..errors import SchemaError
from . import jpeg
from .field import Field, frame_shape, spread
from .flags import can_end_episodes, check_ends, fields_of_flag, is_per_agent
from .inference import infer_schema
from .kinds import kind_of
from .meanings import FLAG_MEANINGS, find_reward, hints_at_ends, is_next, is_zero_at_ends, meaning_of, top_levels
from .names import is_within, require_no_field_is_a_group
from .plain import checked_rows, plain_rows, with_defaults
from .values import as_array, check_names

_BEST_JPEG_RATIO = 50  # a first frame that shrinks more than this is taken for a blank one


class Settled(NamedTuple):
    fields: dict[str, Field]
    ends: tuple[str, ...]
    row_sizes: dict[str, int]
    """For the fields whose rows vary in size: the mean size of the first ones, in bytes."""


def settle(
    leaves: Mapping[str, Any], leading: tuple[int, ...], declared: Mapping[str, Field], ends: tuple[str, ...] | None
) -> Settled:
    """The schema and the ends, given what was declared. The values have the axes `leading` before those of a row.

    It raises if the values would be refused, since such a step must not fix the schema. It warns of what it had to
    guess and may have guessed wrongly.
    """
    declared = spread(declared, leaves)
    schema = infer_schema(leaves, len(leading), declared)
    if not schema:
        raise SchemaError("got a step with no fields, expected at least one")
    require_no_field_is_a_group(schema)
    leaves = with_defaults(leaves, schema, leading)
    check_names(leaves, {**schema, **declared})
    row_sizes = {}
    for name, field in schema.items():
        rows = checked_rows(name, field, leaves[name], leading)
        if field.codec == jpeg.JPEG:
            row_sizes[name] = _jpeg_size(field, plain_rows(name, field, rows[:1])[0])
        elif rows.dtype == object:
            row_sizes[name] = sum(map(len, plain_rows(name, field, rows))) // len(rows)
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
    return Settled(schema, chosen, row_sizes)


def _jpeg_size(field: Field, row: Any) -> int:
    """The stored size of one frame, given a plain row."""
    assert field.quality is not None
    shape = frame_shape(field)
    frame = row[0] if isinstance(row, tuple) else row
    if not isinstance(frame, jpeg.JpegBytes):
        pixels = np.ndarray(field.shape or (), np.uint8, row)
        if field.stack_axis is not None:
            pixels = pixels.take(0, field.stack_axis)
        frame = jpeg.encode(pixels, shape, field.quality)
    return max(len(frame), math.prod(shape) // _BEST_JPEG_RATIO)


def _usual_ends(schema: Mapping[str, Field], leaves: Mapping[str, Any]) -> tuple[str, ...]:
    """The fields and groups at the top level that are named as flags are, and look like flags."""

    def is_end(name: str) -> bool:
        if name in FLAG_MEANINGS and not is_per_agent(schema, name):
            return True  # whatever it holds: if it cannot be a flag, `check_ends` says so
        values = (as_array(member, leaves[member]).astype(float) for member in fields_of_flag(schema, name))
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
        if reward and is_within(name, reward) and is_guessed and kind_of(field).dtype.kind in "biu":
            warn(
                f"field {name!r} got a first value of dtype {field.dtype}, so it will refuse a reward such as 0.5. "
                f'Declare it with schema={{{reward!r}: Field(dtype="float32")}}, or with its own dtype if that is right'
            )
            return
