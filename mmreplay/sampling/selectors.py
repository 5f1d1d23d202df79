"""Selectors that draw evenly from some of the steps."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..errors import SchemaError
from ..schema.field import Array, whole_number
from ..schema.values import as_ids
from ..store.layout import EPISODE, LINKS
from .draw import Draw, has_sieve, identity, sift, uniform
from .steps import Steps


@dataclass(frozen=True)
class Newest:
    """Draws from the newest `count` steps."""

    count: int
    _exact = True

    def __post_init__(self) -> None:
        whole_number(self.count, "count")

    def select(self, draw: Draw) -> Array:
        return draw.evenly(range(max(draw.steps.start, draw.steps.stop - self.count), draw.steps.stop))


class Episodes:
    """Draws from the steps of the episodes with these "first_id"s; with `exclude`, of all others, later ones too.

    An id that is live and starts no episode raises `SchemaError`. One that has expired or is yet to come does not.
    """

    _exact = True

    def __init__(self, first_ids: Iterable[int], *, exclude: bool = False) -> None:
        self._chosen = np.unique(as_ids(first_ids if isinstance(first_ids, np.ndarray) else list(first_ids)))
        self._exclude = exclude
        self._key = (self._chosen.tobytes(), exclude)

    def select(self, draw: Draw) -> Array:
        steps = draw.steps
        self._require_first_ids(steps)

        def chosen(ids: Array, episodes: Array) -> Array:
            nearest = self._chosen.take(self._chosen.searchsorted(episodes), mode="clip") if self._chosen.size else -1
            kept: Array = ids[(nearest == episodes) != self._exclude]
            return kept

        def propose(count: int) -> Array:
            ids = uniform(draw.rng, len(steps), 2 * count) + steps.start
            return chosen(ids, steps._column(LINKS, ids)[:, EPISODE])

        def find(block: range) -> Array:
            return chosen(np.arange(block.start, block.stop), steps._column(LINKS, block)[:, EPISODE])

        if not has_sieve(steps, self._key) and (ids := draw._collect(propose)) is not None:
            return ids
        candidates = sift(steps, self._key, find)
        draw._require(len(candidates), "live steps in the chosen episodes, which are named by their first_id")
        return draw.evenly(candidates)

    def _require_first_ids(self, steps: Steps) -> None:
        """Each id is looked at once, when it is first live."""
        if (checked_until := steps._memo.get((Episodes,))) is None:
            checked_until = steps._memo[Episodes,] = weakref.WeakKeyDictionary()
        if (lo := checked_until.get(key := identity(self), 0)) == steps.stop:
            return
        ids = self._chosen[self._chosen.searchsorted(max(lo, steps.start)) : self._chosen.searchsorted(steps.stop)]
        if ids.size and (wrong := np.flatnonzero((episodes := steps._column(LINKS, ids)[:, EPISODE]) != ids)).size:
            raise SchemaError(
                f"Episodes got the id {ids[wrong[0]]}, which starts no episode of {steps._path}: it is a step of the "
                f'episode {episodes[wrong[0]]}. Expected values of the column "first_id" of episodes()'
            )
        checked_until[key] = steps.stop
