"""Reading each field at its own offsets in time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from .._util.arrays import Array
from ..batch import MASKS, Rows
from ..schema.kinds import kind_of
from ..schema.names import flatten, select
from ..schema.values import as_ids
from .ahead import has_all_ahead
from .steps import Steps
from .walks import stretches

MAX_OFFSETS = 1 << 20
_FARTHEST = 1 << 62


class _Plan(NamedTuple):
    """What an `Offsets` reads for one choice of fields."""

    distinct: Array
    """All of the offsets that are needed, sorted."""
    parts: list[tuple[str, Array, tuple[str, ...]]]
    """For each name that was given: that name, the places of its offsets in `distinct`, and its fields."""
    others: tuple[str, ...]
    """The fields to read at the id."""


@dataclass(frozen=True, init=False)
class Offsets:
    """A view that reads each field at its own steps around the drawn one, such as 2 observations and 16 actions.

    Every step can be drawn. `batch.masks[name]` is false where an offset lies outside the live steps of the episode.
    The fields that are not named are read at the drawn step, and get no time axis.

    Parameters
    ----------
    offsets : dict
        For some fields or groups, a list or a range of offsets, which become the second axis. 0 is the drawn step, and
        -1 the one before it. A single integer gives no such axis. The offsets of a field override those of its group.
    fill : {"edge", "zero"}
        Whether a step outside the episode is replaced by the nearest one, or by zeros.

    Raises
    ------
    SchemaError
        From `sample` or `get`, if the store has no field or group of one of the names.
    """

    offsets: tuple[tuple[str, int | tuple[int, ...]], ...]
    fill: Literal["edge", "zero"]

    def __init__(self, offsets: Mapping[str, Any], fill: Literal["edge", "zero"] = "edge") -> None:
        if not isinstance(offsets, Mapping):
            raise TypeError(f"got offsets={offsets!r:.60}, expected a dict such as {{'obs': [-1, 0]}}")
        if fill not in ("edge", "zero"):
            raise ValueError(f"got fill={fill!r}, expected 'edge' or 'zero'")
        checked = tuple((name, _checked(name, given)) for name, given in flatten(offsets, paths=True).items())
        vars(self).update(offsets=checked, fill=fill)

    def __repr__(self) -> str:
        return f"Offsets({dict(self.offsets)}, fill={self.fill!r})"

    def is_complete(self, steps: Steps, ids: Array) -> Array:
        return has_all_ahead(steps, ids, max((int(np.max(offsets)) for _, offsets in self.offsets), default=0))

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        plan = steps.cached((self, fields), lambda: self._plan(steps, fields))
        nearest, inside = _steps_at(steps, as_ids(ids), plan.distinct)
        rows, masks = steps.read(ids, plan.others), {}
        for key, places, names in plan.parts:
            mask = masks[MASKS + key] = inside.take(places, 1)
            rows |= steps.read(nearest.take(places, 1), names)
            for name in names if self.fill == "zero" else ():
                rows[name][~mask] = kind_of(steps.schema[name]).blank
        return {name: rows[name] for name in fields}, masks

    def _plan(self, steps: Steps, fields: tuple[str, ...]) -> _Plan:
        offsets = dict(self.offsets)
        key_of = {name: key for key in sorted(offsets, key=len) for name in select(steps.schema, key)}
        members = {key: tuple(name for name in fields if key_of.get(name) == key) for key in offsets}
        used = [key for key in offsets if members[key]]
        distinct = np.unique(np.concatenate([[0], *(np.ravel(offsets[key]) for key in used)]))
        parts = [(key, np.asarray(distinct.searchsorted(offsets[key])), members[key]) for key in used]
        return _Plan(distinct, parts, tuple(name for name in fields if name not in key_of))


def _checked(name: str, given: Any) -> int | tuple[int, ...]:
    is_single = not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0
    offsets = [given] if is_single else list(islice(given, MAX_OFFSETS + 1))
    offsets = [one.tolist() if hasattr(one, "tolist") else one for one in offsets]
    if isinstance(given, set | frozenset) or any(type(one) is not int for one in offsets):
        raise TypeError(f"got the offsets {given!r:.60} for {name!r}, expected a list of integers, which count steps")
    if not 1 <= len(offsets) <= MAX_OFFSETS or max(map(abs, offsets)) >= _FARTHEST:
        raise ValueError(
            f"got the offsets {given!r:.60} for {name!r}, expected 1 to {MAX_OFFSETS:,} of them, each within 2**62"
        )
    return int(offsets[0]) if is_single else tuple(offsets)


def _steps_at(steps: Steps, ids: Array, offsets: Array) -> tuple[Array, Array]:
    """For each id and each of the sorted offsets: the episode's nearest live step, and whether it is at that offset."""
    zero = int(offsets.searchsorted(0))
    earlier, oldest = _walk(steps, ids, -offsets[:zero][::-1], backward=True)
    later, newest = _walk(steps, ids, offsets[zero + 1 :], backward=False)
    found = np.column_stack([earlier[:, ::-1], ids, later])
    inside = found >= 0
    return np.where(inside, found, np.where(offsets < 0, oldest[:, None], newest[:, None])), inside


def _walk(steps: Steps, ids: Array, distances: Array, *, backward: bool) -> tuple[Array, Array]:
    """The ids at some sorted distances, with -1 past the end of the episode, and the farthest id that was reached."""
    found, farthest = np.full((len(ids), len(distances)), -1), ids.copy()
    limits = np.full(len(ids), min(distances.max(initial=0), len(steps)))
    for rows, gone, chains in stretches(steps, ids, limits, backward=backward):
        lo, hi = distances.searchsorted([gone, gone + chains.shape[1]], "right")
        found[rows, lo:hi] = chains[:, distances[lo:hi] - gone - 1]
        reached = np.where(chains < 0, farthest[rows, None], chains)
        farthest[rows] = reached.min(axis=1) if backward else reached.max(axis=1)
    return found, farthest
