"""Whether the steps that follow an id have all come, so that what a view reads there can no longer change."""

import numpy as np

from .._util.arrays import Array
from ..schema.flags import Flags
from ..schema.values import as_ids
from .episodes import are_open
from .steps import Steps
from .walks import reach


def has_all_ahead(steps: Steps, ids: Array, count: int, *, across_episodes: bool = False) -> Array:
    """A mask of the ids that have `count` steps after them in their episode or stream, or will get no more."""
    if count <= 0:
        return np.ones(len(ids), bool)
    followers, lasts = reach(steps, as_ids(ids), count, across_episodes)
    has_all: Array = followers >= count
    if len(short := np.flatnonzero(~has_all)):
        lasts, places = np.unique(lasts[short], return_inverse=True)
        if across_episodes:
            may_grow = steps.is_open(lasts, across_episodes=True)
        else:
            may_grow = are_open(steps, lasts, _flags(steps))
        has_all[short] = ~may_grow[places]
    return has_all


def have_ended(steps: Steps, ids: Array) -> Array:
    """A mask of the ids whose episodes have ended.

    An open episode may be very long, so it is followed only from where an earlier call has left it.
    """
    if not len(ids):
        return np.empty(0, bool)
    newest_of: dict[int, int] = steps.cached(have_ended, dict)
    episodes, places = np.unique(steps.links(ids)["episode"], return_inverse=True)
    known = np.array([newest_of.pop(first, -1) for first in episodes.tolist()], np.int64)
    np.maximum.at(known, places, ids)
    _, lasts = reach(steps, known, len(steps), False)
    is_open = are_open(steps, lasts, _flags(steps))
    for first in [first for first, newest in newest_of.items() if newest < steps.start]:
        del newest_of[first]
    newest_of.update(zip(episodes[is_open].tolist(), lasts[is_open].tolist(), strict=True))
    has_ended: Array = ~is_open[places]
    return has_ended


def _flags(steps: Steps) -> Flags:
    return steps.cached((_flags, Flags), lambda: Flags(steps.schema, steps.ends))
