"""The protocols of selectors and views, and the drawing of ids that a view can read."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ..errors import NotEnoughStepsError
from ..schema.field import Array
from .steps import FEW_LINKS, Steps

_ROUNDS = 12
_BLOCK = 1 << 16


class Selector(Protocol):
    def select(self, draw: "Draw") -> Array:
        """Up to `draw.size` live ids. Those that the view cannot read are dropped, and it is called for the rest."""


class View(Protocol):
    """It may also have `fits(steps, ids)`, which returns a mask of the ids at which it can read."""

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        """For a 1-D array of live ids: arrays by flat field name, and attributes for the batch, a row an id."""


class _Identity:
    pass


def identity(selector: object) -> object:
    """A key for weak dictionaries that lives as long as `selector`, which itself may not be hashable."""
    return vars(selector).get("_identity") or vars(selector).setdefault("_identity", _Identity())


class Sieve:
    """The live ids that pass a test which few do. Each step is looked at once, when it is new."""

    def __init__(self) -> None:
        self.ids: Array = np.empty(0, np.int64)
        self._seen = 0

    def catch_up(self, steps: Steps, find: Callable[[range], Array]) -> Array:
        blocks = range(max(self._seen, steps.start), steps.stop, _BLOCK)
        if found := [ids for lo in blocks if (ids := find(range(lo, min(lo + _BLOCK, steps.stop)))).size]:
            self.ids = np.sort(np.concatenate([self.ids, *found]), kind="stable")
        self.ids, self._seen = self.ids[self.ids.searchsorted(steps.start) :], steps.stop
        return self.ids


def sift(steps: Steps, key: object, find: Callable[[range], Array]) -> Array:
    """Through the sieve kept under `key`. Once many ids pass, trying at random is as quick, and it is dropped."""
    sieve: Sieve = steps._memo.pop((Sieve, key), None) or Sieve()
    if len(ids := sieve.catch_up(steps, find)) < len(steps) / 16:
        steps._memo[Sieve, key] = sieve
        for old in [name for name in steps._memo if name[0] is Sieve][:-16]:
            del steps._memo[old]
    return ids


def has_sieve(steps: Steps, key: object) -> bool:
    return (Sieve, key) in steps._memo


def uniform(rng: np.random.Generator, count: int, size: int) -> Array:
    """Several times quicker than `rng.integers` at batch sizes. 53 bits leave no bias that could be measured."""
    picks = rng.random(size)
    picks *= count
    return picks.astype(np.int64)


class Draw:
    """One request for ids."""

    def __init__(self, steps: Steps, size: int, replace: bool, view: View | None) -> None:
        self.steps, self.size, self.replace, self.rng, self.view = steps, size, replace, steps.rng, view
        self.weights: Array | None = None
        """A selector may set a weight for each id that it returns."""
        self._fits: Callable[[Steps, Array], Array] | None = getattr(view, "fits", None)
        self._anchors: Callable[[Steps, range], Array] | None = getattr(view, "_anchors", None)
        self._unfit = 0  # how many ids in a row have been tried in vain

    def fits(self, ids: Array) -> Array:
        """A mask of the live `ids` at which the view can read."""
        return self._mask(self.steps._live_array(ids))

    def _mask(self, ids: Array) -> Array:
        return np.ones(len(ids), bool) if self._fits is None else np.asarray(self._fits(self.steps, ids), bool)

    def _fits_by_any_means(self, ids: Array) -> Array:
        """`fits`, for a caller that goes through all ids. Raises as soon as it is clear that the view fits nowhere."""
        if not (self._anchors and (has_sieve(self.steps, self.view) or self._worth_a_scan(self._unfit))):
            fit = self._mask(ids)
            self._unfit = 0 if fit.any() else self._unfit + len(ids)
            return fit
        self._unfit, anchors = 0, self._sift()
        if not anchors.size:
            self._fitting(range(self.steps.start, self.steps.stop))
        is_anchor: Array = anchors.take(anchors.searchsorted(ids), mode="clip") == ids
        return is_anchor

    def _worth_a_scan(self, tries: int) -> bool:
        """Whether trying a window at so many ids costs more than finding all the ids at which it fits."""
        return self._anchors is not None and tries * getattr(self.view, "length", 1) > FEW_LINKS + len(self.steps)

    def _sift(self) -> Array:
        find = self._anchors
        assert find is not None
        return sift(self.steps, self.view, lambda block: find(self.steps, block))

    def evenly(self, candidates: range | Array) -> Array:
        """`size` ids, drawn evenly from those of a range or a sorted array of live ids at which the view can read."""
        candidates = self.steps._require_live(candidates)
        self._require(len(candidates), "steps to choose from")
        if self._fits is not None:
            ids = self._collect(lambda count: _pick(candidates, uniform(self.rng, len(candidates), count)))
            if ids is not None:
                return ids
            candidates = self._fitting(candidates)
        count = len(candidates)
        picks = (
            uniform(self.rng, count, self.size) if self.replace else self.rng.choice(count, self.size, replace=False)
        )
        return _pick(candidates, picks)

    def _require(self, count: int | np.integer, what: str) -> None:
        if count < (1 if self.replace else self.size):
            asked = f"{self.size}" if self.replace else f"{self.size} without replacement"
            raise NotEnoughStepsError(f"cannot sample {asked} from {self.steps._path}: there are {count} {what}")

    def _collect(
        self, propose: Callable[[int], Array], on_unfit: Callable[[Array], None] | None = None
    ) -> Array | None:
        """Keep the proposals that fit until there are enough. None if too few do, and an exact way is needed."""
        if self._anchors and has_sieve(self.steps, self.view):
            return None
        found, tried, ask = None, 0, self.size if self._fits is None else self.size + self.size // 4 + 4
        for _ in range(_ROUNDS):
            tried += len(ids := propose(ask))
            if self._fits is not None and np.count_nonzero(fit := self._mask(ids)) < len(ids):
                if on_unfit:
                    on_unfit(ids[~fit])
                ids = ids[fit]
            found = ids if found is None else np.concatenate([found, ids])
            if not self.replace:
                found = found[first_of_each(found)]
            if len(found) >= self.size:
                return found[: self.size]
            if not len(found) and tried >= 64 and self._worth_a_scan(tried):
                break
            ask = min(2 * ask, max(4 * self.size, 2048))
        return None

    def _fitting(self, candidates: range | Array) -> Array:
        """All of the candidates at which the view can read. Raises if they are too few."""
        many = len(candidates) > len(self.steps) // 16 or self._worth_a_scan(len(candidates))
        if self._anchors and (many or has_sieve(self.steps, self.view)):
            ids = self._sift()
            if isinstance(candidates, range):
                ids = ids[ids.searchsorted(candidates.start) : ids.searchsorted(candidates.stop)]
            else:
                ids = ids[candidates.take(candidates.searchsorted(ids), mode="clip") == ids]
        else:
            blocks = (np.arange(lo, min(lo + 4096, len(candidates))) for lo in range(0, len(candidates), 4096))
            ids = np.concatenate([some[self._mask(some)] for some in (_pick(candidates, block) for block in blocks)])
        self._require(len(ids), f"of {len(candidates)} steps at which {self.view} fits{_why(self.view, len(ids))}")
        return ids


def _why(view: View | None, count: int) -> str:
    return f", as {reason}" if not count and (reason := getattr(view, "_why_unfit", None)) else ""


def _pick(candidates: range | Array, picks: Array) -> Array:
    return picks + candidates.start if isinstance(candidates, range) else candidates[picks]


def first_of_each(ids: Array) -> Array:
    """The places at which an id comes up for the first time, in order."""
    return np.sort(np.unique(ids, return_index=True)[1])
