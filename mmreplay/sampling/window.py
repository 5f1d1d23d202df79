"""Runs of consecutive steps."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from ..schema.field import Array, whole_number
from ..store.layout import LINKS, POSITION, PREV
from .steps import FEW_LINKS, Steps


@dataclass(frozen=True)
class Window:
    """A view of `length` consecutive steps of one writer, as arrays of shape `(batch, length, ...)`.

    A window starts at the id that was drawn, and lies whole within one episode, or with `across_episodes` within the
    writer's stream. With `pad`, every step can be drawn: the window starts `before` steps earlier, and where it sticks
    out, it repeats the nearest step (`fill="edge"`) or has zeros (`fill="zero"`).

    The batch gets `step_ids` (-1 in the padding), `valid` (false there) and `first` (true where an episode starts).
    """

    length: int
    _: KW_ONLY
    pad: bool = False
    before: int = 0
    fill: Literal["edge", "zero"] = "edge"
    across_episodes: bool = False

    def __post_init__(self) -> None:
        if whole_number(self.length, "length") <= whole_number(self.before, "before", 0):
            raise ValueError(f"got before={self.before}, expected less than the length, {self.length}")
        if self.before and not self.pad:
            raise ValueError(f"got before={self.before}, which needs pad=True: a whole window starts at its id")
        if self.fill not in ("edge", "zero"):
            raise ValueError(f"got fill={self.fill!r}, expected 'edge' or 'zero'")

    def __repr__(self) -> str:
        changed = (f", {name}={value!r}" for name, value in vars(self).items() if value != getattr(Window, name, value))
        return f"Window({self.length}{''.join(changed)})"

    def fits(self, steps: Steps, ids: Array) -> Array:
        ids = steps._live_array(ids)
        if self.pad or self.length > len(steps):
            return np.full(len(ids), self.pad)
        if max(len(ids), 64) * self.length > FEW_LINKS:
            whole: Array = steps._reach(ids, self.length - 1, self.across_episodes)[0] == self.length - 1
            return whole
        chains = steps._follow(ids, self.length, self.across_episodes)
        fit: Array = chains[:, -1] >= 0
        steps._walked = self, chains[fit]
        return fit

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        ids = steps._live_array(ids)
        (view, step_ids), steps._walked = steps._walked, (None, None)
        if view is self and step_ids[: len(ids), 0].tobytes() == ids.tobytes():  # a whole window never changes
            step_ids = step_ids[: len(ids)]
        else:
            step_ids = steps._follow(ids, self.length - self.before, self.across_episodes)
        if self.before:
            earlier = steps._follow(ids, self.before + 1, self.across_episodes, backward=True)
            step_ids = np.concatenate([earlier[:, :0:-1], step_ids], axis=1)
        valid, nearest = step_ids >= 0, step_ids
        if padded := np.count_nonzero(valid) < valid.size:
            oldest = np.where(valid, step_ids, steps.stop).min(axis=1, keepdims=True)
            nearest = np.maximum(np.maximum.accumulate(step_ids, axis=1), oldest)
        rows = steps._rows((*fields, LINKS), nearest)
        first = (rows.pop(LINKS)[..., POSITION] == 0) & valid
        if padded and self.fill == "zero":
            for array in rows.values():
                array[~valid] = "" if array.dtype == object else 0
        return rows, {"step_ids": step_ids, "valid": valid, "first": first}

    @property
    def _why_unfit(self) -> str:
        unit = "writer's stream" if self.across_episodes else "episode"
        return f"no {unit} is long enough: it takes {self.length} live steps, or pad=True"

    def _anchors(self, steps: Steps, block: range) -> Array:
        """The ids at which the windows start that end in `block`.

        Positions rule most steps out at a glance. The rest lie in runs of one writer, and each run is walked back once.
        """
        ends = np.arange(block.start, block.stop)
        if self.pad or self.length == 1:
            return ends
        if self.length > len(steps):
            return ends[:0]
        links, span = steps._column(LINKS, block), self.length - 1
        possible = np.ones(len(ends), bool) if self.across_episodes else links[:, POSITION] >= span
        earlier = links[possible, PREV]
        possible[earlier[(earlier >= block.start) & (earlier < block.stop)] - block.start] = False
        newest = ends[possible]
        in_block, limits, starts = np.ones(len(newest), np.int64), np.full(len(newest), len(block) + span), [ends[:0]]
        for rows, gone, chains in steps._stretches(newest, limits, self.across_episodes, backward=True):
            in_block[rows] += np.count_nonzero(chains >= block.start, axis=1)
            left = rows[chains[:, -1] < block.start]
            limits[left] = in_block[left] - 1 + span
            end_is_back_by = np.arange(gone + 1, gone + 1 + chains.shape[1]) - span
            starts.append(chains[(chains >= 0) & (end_is_back_by >= 0) & (end_is_back_by < in_block[rows, None])])
        return np.concatenate(starts)
