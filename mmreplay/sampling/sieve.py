"""Lists of the live ids that pass a test which few pass. Drawing ids at random would rarely find them."""

from collections.abc import Callable, Hashable

import numpy as np

from .._util.arrays import Array
from .steps import Steps

_BLOCK = 1 << 16
_KEPT = 16
_RARE = 1 / 16  # once this share of the ids passes, drawing at random is as quick, and the list is dropped


class _Sieve:
    """The ids that have passed. Each step is tested once, when it is new."""

    def __init__(self) -> None:
        self._ids: Array = np.empty(0, np.int64)
        self._tested_until = 0

    def catch_up(self, steps: Steps, find: Callable[[range], Array]) -> Array:
        firsts = range(max(self._tested_until, steps.start), steps.stop, _BLOCK)
        blocks = (find(range(first, min(first + _BLOCK, steps.stop))) for first in firsts)
        found = [ids for ids in blocks if ids.size]
        if found:
            self._ids = np.sort(np.concatenate([self._ids, *found]), kind="stable")
        self._ids, self._tested_until = self._ids[self._ids.searchsorted(steps.start) :], steps.stop
        return self._ids


def _sieves(steps: Steps) -> dict[Hashable, _Sieve]:
    return steps.cached(_Sieve, dict)


def sift(steps: Steps, key: Hashable, find: Callable[[range], Array]) -> Array:
    """The sorted live ids that pass the test named `key`. `find` gives those that a block of new steps adds.

    Each step is tested only once, so the test must not depend on a mutable field.
    """
    sieves = _sieves(steps)
    sieve = sieves.pop(key, None) or _Sieve()
    ids = sieve.catch_up(steps, find)
    if len(ids) < len(steps) * _RARE:
        sieves[key] = sieve
        if len(sieves) > _KEPT:
            del sieves[next(iter(sieves))]
    return ids


def has_sieve(steps: Steps, key: Hashable) -> bool:
    """Whether the test named `key` has been found to pass few ids, so that `sift` is the quick way."""
    return key in _sieves(steps)
