"""Whole episodes, as `sample_episodes` draws them."""

from dataclasses import dataclass

import numpy as np

from ..batch import Rows
from ..schema.field import Array
from ..schema.flags import Flags
from ..schema.kinds import kind_of
from .episodes import are_open
from .steps import Steps
from .walks import reach


@dataclass(frozen=True)
class WholeEpisodes:
    """A view that fits at the first step of an episode that has ended, and reads all of its steps."""

    stride = 1 << 61  # as for a `Window`: it fits only at the positions that are multiples of this
    why_unfit = "no episode has ended and still has its first step"

    def __repr__(self) -> str:
        return "a whole episode"

    def fits(self, steps: Steps, ids: Array) -> Array:
        fit: Array = steps.links(ids)["position"] == 0
        if fit.any():
            first_ids, places = np.unique(ids[fit], return_inverse=True)
            fit[fit] = _have_ended(steps, first_ids)[places]
        return fit

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        lengths = reach(steps, ids, len(steps), False)[0] + 1
        step_ids = steps.follow(ids, int(lengths.max(initial=1)))
        valid = step_ids >= 0
        rows = steps.read(step_ids[valid], fields)
        for name in fields:
            padded = kind_of(steps.schema[name]).blanks(*valid.shape)
            padded[valid] = rows[name]
            rows[name] = padded
        return rows, {"step_ids": step_ids, "valid": valid, "episode_length": lengths}


def _have_ended(steps: Steps, first_ids: Array) -> Array:
    """An open episode may be very long, so it is followed only from where an earlier call has left it."""
    newest_of: dict[int, int] = steps.cached(WholeEpisodes, dict)
    flags = steps.cached((WholeEpisodes, Flags), lambda: Flags(steps.schema, steps.ends))
    known = np.array([newest_of.pop(first, first) for first in first_ids.tolist()])
    _, lasts = reach(steps, known, len(steps), False)
    is_open = are_open(steps, lasts, flags)
    for first in [first for first in newest_of if first < steps.start]:
        del newest_of[first]
    newest_of.update(zip(first_ids[is_open].tolist(), lasts[is_open].tolist(), strict=True))
    return ~is_open
