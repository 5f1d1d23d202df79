"""Selectors that draw evenly from some of the steps."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .._util.arguments import whole_number
from .._util.arrays import Array, is_among
from ..schema.values import as_ids
from .draw import Draw, identity, uniform
from .episodes import require_first_ids
from .sieve import has_sieve, sift
from .steps import Steps


@dataclass(frozen=True)
class Newest:
    """A selector that draws evenly from the newest steps.

    Parameters
    ----------
    count : int
        How many of the newest steps to draw from.
    """

    count: int
    ids_are_final = True

    def __post_init__(self) -> None:
        whole_number(self.count, "count")

    def select(self, draw: Draw) -> Array:
        start, stop = draw.steps.start, draw.steps.stop
        return draw.evenly(range(stop - self.count if stop - start > self.count else start, stop))


class Episodes:
    """A selector that draws evenly from the steps of chosen episodes.

    Parameters
    ----------
    first_ids : iterable of int
        The "first_id" of each episode, from `ReplayBuffer.episodes`. An id may have expired, or be yet to come.
    exclude : bool
        Whether to draw from all other episodes instead, including those that are added later.

    Raises
    ------
    SchemaError
        From `sample`, if one of the ids is live and starts no episode.
    """

    ids_are_final = True

    def __init__(self, first_ids: Iterable[int], *, exclude: bool = False) -> None:
        self._chosen = np.unique(as_ids(first_ids if isinstance(first_ids, np.ndarray) else list(first_ids)))
        self._exclude = exclude
        self._key = (self._chosen.tobytes(), exclude)

    def __repr__(self) -> str:
        return f"Episodes({len(self._chosen)} first ids{', exclude=True' if self._exclude else ''})"

    def select(self, draw: Draw) -> Array:
        steps = draw.steps
        self._require_first_ids(steps)

        def chosen(ids: Array | range) -> Array:
            is_listed = is_among(steps.links(ids)["episode"], self._chosen)
            kept: Array = as_ids(ids)[~is_listed if self._exclude else is_listed]
            return kept

        if not has_sieve(steps, self._key):
            ids = draw.collect(lambda count: chosen(uniform(draw.rng, len(steps), 2 * count) + steps.start))
            if ids is not None:
                return ids
        candidates = sift(steps, self._key, chosen)
        draw.require(len(candidates), "live steps in the chosen episodes, which are named by their first_id")
        return draw.evenly(candidates)

    def _require_first_ids(self, steps: Steps) -> None:
        """Check the chosen ids that have become live since the last call."""
        checked_until: weakref.WeakKeyDictionary[object, int] = steps.cached(Episodes, weakref.WeakKeyDictionary)
        checked = checked_until.get(identity(self), 0)
        if checked == steps.stop:
            return
        lo, hi = self._chosen.searchsorted([max(checked, steps.start), steps.stop])
        if lo < hi:
            require_first_ids(steps, self._chosen[lo:hi], "Episodes")
        checked_until[identity(self)] = steps.stop
