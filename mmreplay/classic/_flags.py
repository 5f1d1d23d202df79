"""How the value `done` of a loosely typed step ends its episode.

One flag is stored as the field "done", and the store reads it directly. A flag for each agent, or a mask, which is
stored as "mask", gets the field `ENDED` beside it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..schema.field import Array
from ._forms import Form

ENDED = "terminated"
MASK = "mask"


def done_part(form: Form) -> Form:
    """The form of a step's `done`."""
    return next(part for key, part in form.parts if key == "done")


def as_mask(form: Form, mask: bool) -> Form:
    """The form of a step in which `done` is a mask, or is not."""
    name = MASK if mask else "done"
    parts = tuple((key, replace(part, name=name) if key == "done" else part) for key, part in form.parts)
    return replace(form, parts=parts)


def end_field(form: Form) -> str:
    """The field that ends episodes."""
    done = done_part(form)
    return ENDED if done.name == MASK or math.prod(done.shape) > 1 else "done"


def with_end_field(form: Form, rows: dict[str, Any]) -> dict[str, Any]:
    """Add `ENDED`, if the form needs it, to the fields of one or more steps. It is set if all agents have ended."""
    if end_field(form) == ENDED:
        done = done_part(form)
        values: Array = rows[done.name]
        ended = values == 0 if done.name == MASK else values != 0
        rows[ENDED] = (ended & ~np.isnan(values)).all(axis=tuple(range(-len(done.shape), 0)))
    return rows
