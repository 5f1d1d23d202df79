"""Prioritized replay."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from ._util.arguments import require_keys
from ._util.arrays import Array
from .errors import NotEnoughStepsError
from .internals import Internals
from .kernel.tree import weights_of
from .sampling.draw import Draw, View, identity
from .sampling.nstep import NStep, has_unlinked_flags
from .sampling.steps import Steps
from .sampling.tree import Forest, Needs, Tree
from .sampling.whole import WholeEpisodes
from .sampling.window import Window
from .schema.values import as_array, as_ids, without_padding
from .subset import StepSource

_LARGEST = float(np.finfo(np.float32).max)


class Prioritized:
    """A selector that draws each step in proportion to its *mass*, `(priority + eps) ** alpha`.

    Priorities are kept in the store, so they survive a restart, and an `update` by any process counts from the next
    `sample` on. A new step gets the largest priority so far. `batch.weights` are `mass ** -beta`, scaled so that the
    largest in the batch is 1.

    Parameters
    ----------
    buffer : ReplayBuffer, Subset or ShardedReplayBuffer
        The buffer that has the priorities.
    alpha : float
        How much the priorities count, from 0 (not at all) to 6.
    beta : float
        How much the weights make up for the uneven drawing, usually from 0 to 1. It may be set at any time.
    eps : float
        Is added to each priority, so that a step with the priority 0 can still be drawn.
    """

    ids_are_final = True

    def __init__(self, buffer: Any, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6) -> None:
        priorities_of(buffer)  # refuses what is no buffer
        self.buffer, self.beta = buffer, beta
        self._alpha, self._eps = _within("alpha", alpha, 6), _within("eps", eps, 1e30)

    @property
    def alpha(self) -> float:
        """The exponent of the masses."""
        return self._alpha

    @property
    def eps(self) -> float:
        """What is added to each priority."""
        return self._eps

    @property
    def beta(self) -> float:
        """The exponent of the weights. It may be set."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = _within("beta", value, math.inf)

    def update(self, ids: npt.ArrayLike | range, priorities: npt.ArrayLike) -> None:
        """Set priorities.

        Parameters
        ----------
        ids : array of int or range
            The steps, in any shape. Ids that have expired are skipped, and so is the padding id -1.
        priorities : array of float
            One for each id, or one for all.

        Raises
        ------
        ValueError
            If the shapes differ, or a priority is negative or not finite. Nothing is changed.
        NotLiveError
            If an id has not been given out.
        """
        where, values = as_ids(ids), as_array("priorities", priorities)
        if values.shape != where.shape:
            if values.shape not in ((), (*where.shape, 1)):
                raise ValueError(f"got priorities of shape {values.shape}, expected that of the ids, {where.shape}")
            values = np.broadcast_to(values.reshape(values.shape[:-1]), where.shape)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"got priorities of dtype {values.dtype}, expected real numbers")
        if where.ndim != 1:
            where, values = where.ravel(), values.ravel()
        where, rows = without_padding(where, {"priority": values})
        values = rows["priority"]
        if values.size and not 0 <= values.item(values.argmin()) <= values.item(values.argmax()) <= _LARGEST:
            at = np.flatnonzero(~((values >= 0) & (values.astype(float) <= _LARGEST)))[0]
            raise ValueError(f"got the priority {values[at]} for id {where[at]}, expected 0 to {_LARGEST:.1e}")
        priorities_of(self.buffer).set(where, values.astype(np.float32))

    def priorities(self, ids: npt.ArrayLike | range) -> Array:
        """Read the stored priorities.

        Parameters
        ----------
        ids : array of int or range
            Live ids, in any shape.

        Returns
        -------
        ndarray
            A float32 for each id.

        Raises
        ------
        NotLiveError
            If an id is not live.
        """
        return priorities_of(self.buffer).get(as_ids(ids))

    def total_mass(self, view: View | None = None) -> float:
        """Sum the masses of the live steps, except those that are hidden or outside the subset.

        Parameters
        ----------
        view : View, optional
            If it is a `Window`, the steps are left out that its stride skips, or at which sampling has found that it
            does not fit.

        Returns
        -------
        float
            The sum.
        """
        return priorities_of(self.buffer).total_mass(self, view)

    def state_dict(self) -> dict[str, float]:
        """Save the settings. The priorities are in the store, and so in the buffer's own checkpoint.

        Returns
        -------
        dict of float
            "alpha", "beta" and "eps".
        """
        return {"alpha": self._alpha, "beta": self._beta, "eps": self._eps}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Take the saved settings in place of those that this selector was made with.

        Parameters
        ----------
        state : dict of float
            What `state_dict` returned.

        Raises
        ------
        ValueError
            If it lacks a key, or a value is out of range. Nothing is changed.
        """
        require_keys(state, ("alpha", "beta", "eps"), "Prioritized")
        loaded = Prioritized(self.buffer, state["alpha"], state["beta"], state["eps"])
        self._alpha, self._beta, self._eps = loaded.alpha, loaded.beta, loaded.eps

    def select(self, draw: Draw) -> Array:
        steps = draw.steps
        if steps.path != priorities_of(self.buffer).path:
            owner = getattr(self.buffer, "path", self.buffer)
            raise ValueError(f"this selector belongs to the buffer at {owner}, not the one at {steps.path}")
        tree = _tree(self, steps, draw.view)
        if not tree.total() and not tree.needs:
            raise NotEnoughStepsError(f"all {len(steps)} live steps have the priority 0, and eps is {self._eps}")
        ids = draw.collect(lambda count: tree.propose(steps, count, draw.rng), lambda unfit: tree.park(steps, unfit))
        if ids is None:
            candidates = draw.fitting(range(steps.start, steps.stop))
            masses = tree.exact_masses(steps, candidates)
            draw.require(int(np.count_nonzero(masses)), "steps with a priority above 0")
            ids = draw.rng.choice(candidates, draw.size, draw.replace, masses / masses.sum())
        draw.weights = weights_of(steps.priorities(ids), self.alpha, self._beta, self.eps)
        return ids


def _tree(selector: Prioritized, steps: Steps, view: View | None) -> Tree:
    """The sum tree for the selector's `alpha` and `eps`, up to date."""
    needs = None if view is None else _needs(steps, view)
    tree = steps.cached(Forest, Forest).tree(identity(selector), (selector.alpha, selector.eps, needs))
    tree.catch_up(steps)
    return tree


def _needs(steps: Steps, view: View) -> Needs | None:
    """The ids at which a view does not fit are never updated, so they keep a high priority unless they are parked."""
    if isinstance(view, Window):
        if view.pad:
            return Needs(1, stride=view.stride) if view.stride > 1 else None
        return Needs(view.length, view.across_episodes, view.stride, None if type(view) is Window else view)
    if isinstance(view, NStep) and view.next and not has_unlinked_flags(view, steps):
        return Needs(2, variant=(NStep, view.terminal) if type(view) is NStep else view)
    return Needs(1, stride=view.stride) if isinstance(view, WholeEpisodes) else None


def _within(name: str, value: float, most: float) -> float:
    if not (0 <= value <= most and math.isfinite(value)):
        raise ValueError(f"got {name}={value}, expected a finite number from 0 to {most}")
    return float(value)


class Priorities(Protocol):
    """The priorities of a buffer of any kind."""

    path: str | None
    """The store from which `Prioritized.select` may draw. None if the buffer does its own drawing."""

    def get(self, ids: Array) -> Array:
        """The priorities of live ids, in their shape."""

    def set(self, ids: Array, priorities: Array) -> None:
        """Both have one axis. The priorities are valid float32s."""

    def total_mass(self, selector: Prioritized, view: View | None) -> float:
        """As `Prioritized.total_mass`."""


@functools.singledispatch
def priorities_of(buffer: object) -> Priorities:
    """Each kind of buffer registers its `Priorities` with this function."""
    raise TypeError(f"got a {type(buffer).__name__} as the buffer, expected a ReplayBuffer")


class _StoredPriorities:
    def __init__(self, buffer: StepSource) -> None:
        self._internals = Internals(buffer)
        self.path: str | None = self._internals.path

    def get(self, ids: Array) -> Array:
        found = self._internals.read(lambda steps: steps.priorities(ids))
        found[found == 0] = 0  # the store may have -0.0
        return found

    def set(self, ids: Array, priorities: Array) -> None:
        self._internals.set_priorities(ids, priorities)

    def total_mass(self, selector: Prioritized, view: View | None) -> float:
        return self._internals.draw(lambda steps: _tree(selector, steps, view).total() if len(steps) else 0.0)


priorities_of.register(StepSource, _StoredPriorities)
