"""The mass of one shard. Its share of a batch is in proportion to that."""

from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from ..._util.arrays import Array
from ...batch import Rows
from ...buffer import ReplayBuffer
from ...kernel.tree import mass_of
from ...prioritized import Prioritized
from ...sampling.draw import View, stride_of
from ...sampling.steps import Steps
from ...sampling.window import Window
from ...schema.labels import HIDDEN

_PROBES = 8192  # steps tried for an estimate of where a view fits: enough for about 1% if it fits at half of them
_MAX_DRIFT = 0.01  # an estimate is made again once the steps or the mass have changed by this fraction
_CACHED_ESTIMATES = 16


class _Estimate(NamedTuple):
    """The fraction of a shard's mass at which a view fits, and the shard's stop and mass when it was estimated."""

    fraction: float = 0.0
    stop: int = 0
    mass: float = 0.0


class _Fits(NamedTuple):
    """A view that reads no field. It sets the batch's `valid` to whether another view fits at each id."""

    view: Any

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        return {}, {"valid": np.asarray(self.view.fits(steps, ids), bool)}


def masses_of(selector: Prioritized, ids: Array | range) -> Array:
    """The mass of each of these steps."""
    return mass_of(selector.priorities(ids), selector.alpha, selector.eps)


class Masses:
    """Sums the masses of a store's steps. Without a selector, each step that is not hidden has the mass 1."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._uniform = Prioritized(buffer, alpha=0)
        self._estimates: dict[bytes, _Estimate] = {}  # by pickled view and priority, least recently used first

    def count_steps(self) -> int:
        """The number of live steps that are not hidden."""
        if HIDDEN in self._buffer.labels:
            return round(self._uniform.total_mass())
        return len(self._buffer)

    def where_view_fits(self, view: View | None, selector: Prioritized | None, total: float) -> float:
        """Estimate how much of the `total` mass lies at steps at which `view` fits.

        Raises `NotEnoughStepsError` if the view fits nowhere.
        """
        buffer = self._buffer
        if strided := _strided_window(view):  # few probes would find those steps, so their mass is summed exactly
            total = (selector or self._uniform).total_mass(strided)
        priority = (selector.alpha, selector.eps) if selector else None
        key = cloudpickle.dumps((view, priority))  # type: ignore[no-untyped-call]
        estimate = self._estimates.pop(key, _Estimate())
        steps_have_changed = abs(buffer.stop - estimate.stop) > _MAX_DRIFT * len(buffer)
        mass_has_changed = abs(total - estimate.mass) > _MAX_DRIFT * total
        if steps_have_changed or mass_has_changed:
            estimate = _Estimate(self._probe(view, selector), buffer.stop, total)
        self._estimates[key] = estimate
        if len(self._estimates) > _CACHED_ESTIMATES:
            del self._estimates[next(iter(self._estimates))]
        return total * estimate.fraction

    def _probe(self, view: View | None, selector: Prioritized | None) -> float:
        """Estimate the fraction of the mass at which `view` fits. In a small store every step is tried."""
        buffer = self._buffer
        ids: Array | range = buffer.ids
        weights = None  # ids that are drawn need none, since they come in proportion to their masses
        if strided := _strided_window(view):
            ids = buffer.sample(_PROBES, selector=selector or self._uniform, fields=(), view=strided).ids
        elif len(ids) > _PROBES or HIDDEN in buffer.labels:
            ids = buffer.sample(_PROBES, selector=selector, fields=()).ids
        elif selector:
            weights = masses_of(selector, ids)
        fits = buffer.get(ids, fields=(), view=_Fits(view)).valid
        assert fits is not None
        fraction = float(np.average(fits, weights=weights))
        if fraction:
            return fraction
        buffer.sample(1, selector=selector, fields=(), view=view)  # raises if the view fits nowhere
        return 0.5 / _PROBES  # it fits somewhere, but too rarely for the probes to find


def _strided_window(view: View | None) -> Window | None:
    """A window that fits at exactly the steps that the stride of `view` does not skip, or None if it skips none."""
    stride = stride_of(view)
    return Window(1, stride=stride) if stride > 1 else None
