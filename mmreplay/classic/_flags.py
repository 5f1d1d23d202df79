"""How the value `done` of a loosely typed step ends its episode.

A flag is stored as the field "done", and a mask as the field "mask". The store can end episodes only by a single flag,
so a mask, or a flag for each agent, gets the field `ENDED` beside it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Array
from ._forms import Form

ENDED = "terminated"
MASK = "mask"


def done_part(form: Form) -> Form:
    """The form of a step's `done`."""
    return next(part for key, part in form.parts if key == "done")


def with_done_as(form: Form, *, mask: bool) -> Form:
    """The same form of a step, with `done` stored as a mask if `mask` is true, and otherwise as a flag."""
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
