"""The protocols of selectors and views, and the drawing of ids at which a view can read."""

import functools
from collections.abc import Callable, Hashable
from typing import Protocol, cast

import numpy as np

from .._util.arrays import Array, first_of_each, is_among
from ..errors import NotEnoughStepsError
from ..schema.values import as_ids
from .members import members_of
from .sieve import has_sieve, sift
from .steps import Steps
from .walks import FEW_LINKS

_ROUNDS = 12  # of proposals, before `collect` gives up
_MOST_EXTRA_TRIES = 64  # for a view with a stride or a sparse subset, as a factor
_BLOCK = 4096  # ids that are put to a view's `fits` at once


class Selector(Protocol):
    """What picks the ids of a batch.

    A selector may have the attribute `ids_are_final = True`. It then promises that its ids fit the view, and are
    distinct unless `draw.replace` is true. It is called once, and the batch has as many rows as it returns.
    """

    def select(self, draw: "Draw") -> Array:
        """Pick ids. Those that the view cannot read are dropped, and this is called again for the rest.

        Parameters
        ----------
        draw : Draw
            The request.

        Returns
        -------
        ndarray
            Up to `draw.size` live ids, in one axis.
        """


class View(Protocol):
    """What says which rows are read for each id.

    A view that cannot read at every id has a method `fits(steps, ids)`, which returns a mask of those where it can.

    If it may fit very few, it should be hashable and also have `fitting_ids(steps, block)`. That is called once for
    each range of new ids, and returns the ids that fit now and did not before those steps came. An attribute `length`
    then says how many steps `fits` looks at for each id, and `why_unfit` is the reason to give if none fits.

    If it fits only at steps whose position in their episode is a multiple of some integer, an attribute `stride` with
    that integer makes drawing quicker.

    A view that reads later steps should have `is_complete(steps, ids)` for a `Queue`. It returns a mask of the ids at
    which steps to come can change neither what the view reads nor whether it fits. Without it, a queue gives an id as
    soon as the view fits there, and passes it over if its episode ends first.
    """

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Read a batch.

        Parameters
        ----------
        steps : Steps
            The live steps.
        ids : ndarray
            Live ids, in one axis.
        fields : tuple of str
            The flat names of the fields that the caller asked for.

        Returns
        -------
        rows : dict of ndarray
            The arrays of the batch, by flat field name, with a row for each id.
        attributes : dict of ndarray
            Attributes to set on the batch, with a row for each id.
        """


class Draw:
    """One request for ids, as a selector is given it. It is valid only during that call.

    Attributes
    ----------
    steps : Steps
        The live steps.
    size : int
        How many ids are wanted.
    replace : bool
        Whether an id may be repeated.
    rng : numpy.random.Generator
        The random stream of the call.
    view : View or None
        The view through which the ids will be read.
    weights : ndarray or None
        A selector may set this to a weight for each id that it returns.
    """

    def __init__(self, steps: Steps, size: int, replace: bool, view: View | None, selector: object = None) -> None:
        self._selector = selector
        self.steps, self.size, self.replace, self.rng, self.view = steps, size, replace, steps.rng, view
        self.weights: Array | None = None
        self._fits: Callable[[Steps, Array], Array] | None = getattr(view, "fits", None)
        self._members, self._all_steps = members_of(steps), steps
        if self._members:
            self._fits, self._all_steps = functools.partial(_fits_and_is_member, self._fits), self._members.all_steps
        self._fitting_ids: Callable[[Steps, range], Array] | None = getattr(view, "fitting_ids", None)
        self._misses = 0  # how many ids in a row a scan has tried in vain

    def fits(self, ids: Array, *, scanning: bool = False) -> Array:
        """Find out where the view can read. In every method here, it cannot at a hidden step or outside a subset.

        Parameters
        ----------
        ids : array of int
            Live ids, in one axis.
        scanning : bool
            Pass true if you go through all ids until some fit. After many misses, the view is then asked for all the
            ids at which it fits, which is quicker.

        Returns
        -------
        ndarray
            A bool for each id.

        Raises
        ------
        NotEnoughStepsError
            If `scanning` is true, and it has become clear that the view fits nowhere.
        """
        ids = as_ids(ids)
        self.steps.require_live(ids)
        if not scanning:
            return self._mask(ids)
        if not (self._is_sifted() or self._is_sifting_cheaper(self._misses)):
            fit = self._mask(ids)
            self._misses = 0 if np.count_nonzero(fit) else self._misses + len(ids)
            return fit
        self._misses, fitting = 0, self._sift()
        if not fitting.size:
            self._require_fitting(0, len(self.steps))
        fit = is_among(ids, fitting)
        if self._members:
            fit[fit] = self._mask(ids[fit])
        return fit

    def evenly(self, candidates: range | Array) -> Array:
        """Draw `size` ids, with the same chance for each candidate at which the view can read.

        Parameters
        ----------
        candidates : range or array of int
            Live ids. An array must be sorted.

        Returns
        -------
        ndarray
            The ids, which are distinct unless `replace` is true.

        Raises
        ------
        NotEnoughStepsError
            If too few candidates fit.
        """
        candidates = self._live(candidates)
        self.require(len(candidates), "steps to choose from")
        if self._fits is not None:
            ids = self._evenly_by_trial(candidates)
            if ids is not None:
                return ids
            candidates = self.fitting(candidates)
        if self.replace:
            return _pick(candidates, uniform(self.rng, len(candidates), self.size))
        return _pick(candidates, self.rng.choice(len(candidates), self.size, replace=False))

    def _evenly_by_trial(self, candidates: range | Array) -> Array | None:
        share = 1 / stride_of(self.view)  # of the candidates, at which the view can be expected to fit
        if self._members and self._is_sifted():
            candidates, share = self._sifted_among(candidates), 1.0
        elif self._members and isinstance(candidates, range):
            candidates, share_of_members = self._members.pool(candidates)
            share *= share_of_members
        total, factor = len(candidates), 1 / max(share, 1 / _MOST_EXTRA_TRIES)

        def propose(count: int) -> Array:
            return _pick(candidates, uniform(self.rng, total, max(count, min(round(count * factor), total))))

        if not self._members:
            return self.collect(propose)
        return self._reject(propose, None) if total else None

    def collect(self, propose: Callable[[int], Array], on_unfit: Callable[[Array], None] | None = None) -> Array | None:
        """Draw by rejection: ask for proposals, and keep those that fit, until there are `size`.

        Parameters
        ----------
        propose : callable
            Takes a count, and returns about that many live ids, drawn independently.
        on_unfit : callable, optional
            Is given the proposals at which the view cannot read.

        Returns
        -------
        ndarray or None
            The ids, which are distinct unless `replace` is true. None if too few proposals were usable: choose among
            the result of `fitting` then.
        """
        # A stride alone makes fitting ids rare, but that does not slow down a selector that leaves the others out.
        if self._is_sifted() and not (on_unfit and stride_of(self.view) > 1):
            return None
        return self._reject(propose, on_unfit)

    def _reject(self, propose: Callable[[int], Array], on_unfit: Callable[[Array], None] | None) -> Array | None:
        found, tried = None, 0
        ask = self.size if self._fits is None else self.size + self.size // 4 + 4
        for _ in range(_ROUNDS):
            ids = propose(ask)
            tried += len(ids)
            if self._fits is not None:
                fit = self._mask(ids)
                if np.count_nonzero(fit) < len(ids):
                    if on_unfit:
                        on_unfit(ids[~fit])
                    ids = ids[fit]
            found = ids if found is None else np.concatenate([found, ids])
            if not self.replace:
                found = found[first_of_each(found)]
            if len(found) >= self.size:
                return found[: self.size]
            if not len(found) and tried >= 64 and self._is_sifting_cheaper(tried):
                break
            ask = min(2 * ask, max(4 * self.size, 2048))
        return None

    def fitting(self, candidates: range | Array) -> Array:
        """Find all the candidates at which the view can read.

        Parameters
        ----------
        candidates : range or array of int
            Live ids. An array must be sorted.

        Returns
        -------
        ndarray
            Those that fit, in order.

        Raises
        ------
        NotEnoughStepsError
            If they are too few for the request.
        """
        candidates = self._live(candidates)
        count = len(candidates)
        are_many = count > len(self.steps) // 16 or self._is_sifting_cheaper(count)
        if self._is_sifted() or (self._fitting_ids and are_many):
            ids = self._sifted_among(candidates)
            if self._members:
                ids = self._tried(self._members.among(ids))
        else:
            ids = self._tried(self._members.among(candidates) if self._members else candidates)
        self._require_fitting(len(ids), count)
        return ids

    def _tried(self, candidates: range | Array) -> Array:
        """Those that fit, found by trying each."""
        parts: list[Array] = [np.empty(0, np.int64)]
        for first in range(0, len(candidates), _BLOCK):
            block = _pick(candidates, np.arange(first, min(first + _BLOCK, len(candidates))))
            parts.append(block[self._mask(block)])
        return np.concatenate(parts)

    def _sifted_among(self, candidates: range | Array) -> Array:
        ids = self._sift()
        if isinstance(candidates, range):
            return ids[ids.searchsorted(candidates.start) : ids.searchsorted(candidates.stop)]
        found: Array = ids[is_among(ids, candidates)]
        return found

    def require(self, count: int, what: str) -> None:
        """Refuse the request if there are too few steps to draw from.

        Parameters
        ----------
        count : int
            How many steps there are.
        what : str
            What they are, for the message, such as "steps with a reward".

        Raises
        ------
        NotEnoughStepsError
            If there are none, or fewer than `size` while `replace` is false.
        """
        if count < (1 if self.replace else self.size):
            asked = f"{self.size}" if self.replace else f"{self.size} without replacement"
            raise NotEnoughStepsError(f"cannot sample {asked} from {self.steps.path}: there are {count} {what}")

    def _require_fitting(self, count: int, candidates: int) -> None:
        what = f"of {candidates} steps at which {self.view} fits"
        if self._members:
            what = f"steps that are {self._members.what}"
            what += "" if self.view is None else f" and at which {self.view} fits"
            what += f" among {candidates}"
        if candidates < len(self.steps):  # the view's own reason may not hold for the other steps
            what += f", and {self._selector or 'the selector'} draws only from those {candidates}"
        elif not count and not self._members and (reason := getattr(self.view, "why_unfit", None)):
            what += f", as {reason}"
        self.require(count, what)

    def _live(self, candidates: range | Array) -> range | Array:
        self.steps.require_live(candidates)
        return candidates if isinstance(candidates, range) and candidates.step == 1 else as_ids(candidates)

    def _mask(self, ids: Array) -> Array:
        return np.ones(len(ids), bool) if self._fits is None else np.asarray(self._fits(self.steps, ids), bool)

    def _is_sifted(self) -> bool:
        """Whether the few ids at which the view fits are known from an earlier call."""
        return self._fitting_ids is not None and has_sieve(self._all_steps, cast(Hashable, self.view))

    def _is_sifting_cheaper(self, tries: int) -> bool:
        """Whether trying the view at so many ids costs more than finding all the ids at which it fits."""
        return self._fitting_ids is not None and tries * getattr(self.view, "length", 1) > FEW_LINKS + len(self.steps)

    def _sift(self) -> Array:
        """The ids at which the view fits, whether or not they are members."""
        fitting_ids, steps = self._fitting_ids, self._all_steps
        assert fitting_ids is not None
        return sift(steps, cast(Hashable, self.view), lambda block: fitting_ids(steps, block))


def _fits_and_is_member(fits: Callable[[Steps, Array], Array] | None, steps: Steps, ids: Array) -> Array:
    members = members_of(steps)
    assert members is not None
    fit = members.mask(ids)
    if fits is not None and np.count_nonzero(fit):
        fit[fit] = fits(steps, ids[fit])
    return fit


def stride_of(view: object) -> int:
    """The view's `stride`, or 1 if it has none."""
    stride = getattr(view, "stride", 1)
    return int(stride) if isinstance(stride, int | np.integer) and stride > 1 else 1


class _Identity:
    pass


def identity(selector: object) -> object:
    """A key for weak dictionaries that exists as long as `selector`, which itself may not be hashable."""
    return vars(selector).get("_identity") or vars(selector).setdefault("_identity", _Identity())


def uniform(rng: np.random.Generator, count: int, size: int) -> Array:
    """`size` random numbers below `count`.

    At batch sizes this is several times as fast as `rng.integers`. With 53 bits, its bias is too small to measure.
    """
    picks = rng.random(size)
    picks *= float(count)
    return picks.astype(np.int64)


def _pick(candidates: range | Array, picks: Array) -> Array:
    return picks + candidates.start if isinstance(candidates, range) else candidates[picks]
