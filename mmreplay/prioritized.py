"""Prioritized replay."""

import math
from typing import Protocol

import numpy as np
import numpy.typing as npt

from .buffer import ReplayBuffer
from .errors import NotEnoughStepsError
from .sampling.draw import Draw, identity
from .sampling.steps import Steps
from .sampling.tree import Forest, Tree
from .sampling.window import Window
from .schema.field import Array
from .schema.values import as_array, as_ids, without_padding
from .store.layout import PRIORITY

_LARGEST = float(np.finfo(np.float32).max)


class _Elsewhere(Protocol):
    """A buffer whose steps are in other processes, and which does its own drawing."""

    def _set_priorities(self, ids: Array, priorities: Array) -> None: ...
    def _priorities(self, ids: Array) -> Array: ...
    def _total_mass(self, alpha: float, eps: float, view: object) -> float: ...


class Prioritized:
    """A selector that draws each step in proportion to its mass, `(priority + eps) ** alpha`.

    Priorities are kept in the store, where a new step gets the largest so far. So they survive a restart, and an
    `update` by any process counts from the next `sample` on. `batch.weights` are `mass ** -beta`, scaled so that the
    batch's largest is 1. `beta` may be set at any time.
    """

    _exact = True

    def __init__(
        self, buffer: ReplayBuffer | _Elsewhere, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6
    ) -> None:
        if not (isinstance(buffer, ReplayBuffer) or hasattr(buffer, "_set_priorities")):
            raise TypeError(f"got a {type(buffer).__name__} as the buffer, expected a ReplayBuffer")
        self.buffer, self.beta = buffer, beta
        self._alpha, self._eps = _within("alpha", alpha, 6), _within("eps", eps, 1e30)

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = _within("beta", value, math.inf)

    def update(self, ids: npt.ArrayLike | range, priorities: npt.ArrayLike) -> None:
        """Set a priority for each id, or one for all. Ids that have expired are dropped, and so is padding (-1)."""
        where, values = as_ids(ids), as_array("priorities", priorities)
        if values.shape != where.shape:
            if values.shape not in ((), (*where.shape, 1)):
                raise ValueError(f"got priorities of shape {values.shape}, expected that of the ids, {where.shape}")
            values = np.broadcast_to(values.reshape(values.shape[:-1]), where.shape)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"got priorities of dtype {values.dtype}, expected real numbers")
        where, rows = without_padding(where.ravel(), {PRIORITY: values.ravel()})
        values = rows[PRIORITY]
        if values.size and not 0 <= values.item(values.argmin()) <= values.item(values.argmax()) <= _LARGEST:
            at = np.flatnonzero(~((values >= 0) & (values.astype(float) <= _LARGEST)))[0]
            raise ValueError(
                f"got the priority {values.flat[at]} for id {where.flat[at]}, expected 0 to {_LARGEST:.1e}"
            )
        values = values.astype(np.float32)
        if isinstance(self.buffer, ReplayBuffer):
            self.buffer._store.writing().update(where, {PRIORITY: values})
        else:
            self.buffer._set_priorities(where, values)

    def priorities(self, ids: npt.ArrayLike | range) -> Array:
        """The stored priorities of live ids."""
        where = as_ids(ids)
        if not isinstance(self.buffer, ReplayBuffer):
            return self.buffer._priorities(where)
        found = self.buffer._read(lambda steps: steps._column(PRIORITY, steps._require_live(where)))
        found += 0  # which makes 0.0 of the -0.0 that the store may have
        return found

    def total_mass(self, view: object = None) -> float:
        """The summed mass of the live steps, less those found to start no whole window of `view`."""
        if not isinstance(self.buffer, ReplayBuffer):
            return self.buffer._total_mass(self._alpha, self._eps, view)
        return self.buffer._read(lambda steps: self._tree(steps, view).total() if len(steps) else 0.0)

    def _tree(self, steps: Steps, view: object) -> Tree:
        key = (self._alpha, self._eps, view if isinstance(view, Window) and not view.pad else None)
        if (forest := steps._memo.get((Forest,))) is None:
            forest = steps._memo[Forest,] = Forest()
        tree: Tree = forest.tree(identity(self), key)
        tree.catch_up(steps)
        return tree

    def select(self, draw: Draw) -> Array:
        steps = draw.steps
        if not isinstance(self.buffer, ReplayBuffer) or steps._path != self.buffer._store.path:
            owner = getattr(self.buffer, "path", self.buffer)
            raise ValueError(f"this selector belongs to the buffer at {owner}, not the one at {steps._path}")
        tree = self._tree(steps, draw.view)
        if not tree.total() and not tree.window:
            raise NotEnoughStepsError(f"all {len(steps)} live steps have the priority 0, and eps is {self._eps}")
        ids = draw._collect(lambda count: tree.propose(steps, count, draw.rng), lambda unfit: tree.park(steps, unfit))
        if ids is None:
            candidates = draw._fitting(range(steps.start, steps.stop))
            masses = tree.exact_masses(steps, candidates)
            draw._require(np.count_nonzero(masses), "steps with a priority above 0")
            ids = draw.rng.choice(candidates, draw.size, draw.replace, masses / masses.sum())
        masses = np.maximum(tree.exact_masses(steps, ids), 1e-300)  # another process may just have set one to 0
        draw.weights = ((masses.min() / masses) ** self._beta).astype(np.float32)
        return ids


def _within(name: str, value: float, most: float) -> float:
    if not (0 <= value <= most and math.isfinite(value)):
        raise ValueError(f"got {name}={value}, expected a finite number from 0 to {most}")
    return float(value)
