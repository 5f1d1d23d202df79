"""Runs of consecutive steps."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from .._util.arguments import whole_number
from .._util.arrays import Array
from ..schema.kinds import kind_of
from ..schema.names import as_names, select
from ..schema.values import as_ids
from .ahead import has_all_ahead
from .steps import Steps
from .walks import FEW_LINKS, reach, stretches


class _LastFit:
    """The windows that `fits` found last. `read` is usually asked for them next, and a whole window never changes."""

    view: "Window | None" = None
    step_ids: Array


@dataclass(frozen=True)
class Window:
    """A view of consecutive steps of one writer, as arrays of shape `(batch, length, ...)`.

    A window starts at the id that was drawn. The batch gets the attributes `step_ids` (-1 in the padding), `valid`
    (false in the padding) and `first` (true where an episode starts).

    Parameters
    ----------
    length : int
        The number of steps in a window.
    pad : bool
        If false, only ids are drawn at which a whole window starts. If true, every step can be drawn, and a window is
        padded where it sticks out of its episode.
    before : int
        How many steps before the drawn id a window starts. It needs `pad`.
    fill : {"edge", "zero"}
        Whether the padding repeats the nearest step, or is zeros.
    across_episodes : bool
        Whether a window may run on into the same writer's next episode.
    stride : int
        Only ids are drawn whose position in their episode is 0, `stride`, `2 * stride` and so on.
    once : sequence of str, optional
        The fields or groups to read only at the window's first step, such as a recurrent state. They get no time axis.
    """

    length: int
    _: KW_ONLY
    pad: bool = False
    before: int = 0
    fill: Literal["edge", "zero"] = "edge"
    across_episodes: bool = False
    stride: int = 1
    once: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if whole_number(self.length, "length") <= whole_number(self.before, "before", 0):
            raise ValueError(f"got before={self.before}, expected less than the length, {self.length}")
        if self.before and not self.pad:
            raise ValueError(f"got before={self.before}, which needs pad=True: a whole window starts at its id")
        if self.fill not in ("edge", "zero"):
            raise ValueError(f"got fill={self.fill!r}, expected 'edge' or 'zero'")
        whole_number(self.stride, "stride")
        object.__setattr__(self, "once", as_names(self.once))

    def __repr__(self) -> str:
        changed = (f", {name}={value!r}" for name, value in vars(self).items() if value != getattr(Window, name, value))
        return f"Window({self.length}{''.join(changed)})"

    def fits(self, steps: Steps, ids: Array) -> Array:
        if self.stride == 1:
            return self._have_room(steps, ids)
        fit = self._are_on_stride(steps, ids)
        fit[fit] = self._have_room(steps, as_ids(ids)[fit])
        return fit

    def is_complete(self, steps: Steps, ids: Array) -> Array:
        starts = self._are_on_stride(steps, ids)
        complete, ahead = ~starts, self.length - self.before - 1
        complete[starts] = has_all_ahead(steps, as_ids(ids)[starts], ahead, across_episodes=self.across_episodes)
        return complete

    def _are_on_stride(self, steps: Steps, ids: Array) -> Array:
        on_stride: Array = steps.links(ids)["position"] % self.stride == 0
        return on_stride

    def _have_room(self, steps: Steps, ids: Array) -> Array:
        if self.pad or self.length > len(steps):
            steps.require_live(ids)
            return np.full(len(ids), self.pad)
        fit: Array
        if max(len(ids), 64) * self.length > FEW_LINKS:
            followers, _ = reach(steps, as_ids(ids), self.length - 1, self.across_episodes)
            fit = followers == self.length - 1
        else:
            chains = steps.follow(ids, self.length, across_episodes=self.across_episodes)
            fit = chains[:, -1] >= 0
            last = steps.cached(_LastFit, _LastFit)
            last.view, last.step_ids = self, chains[fit]
        return fit

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        ids = as_ids(ids)
        step_ids = self._step_ids(steps, ids)
        valid = step_ids >= 0
        is_padded = np.count_nonzero(valid) < valid.size
        nearest = step_ids
        if is_padded:
            oldest = np.where(valid, step_ids, steps.stop).min(axis=1, keepdims=True)
            nearest = np.maximum(np.maximum.accumulate(step_ids, axis=1), oldest)
        once = select(steps.schema, self.once) if self.once else ()
        if once:
            rows = steps.read(nearest, [name for name in fields if name not in once])
            rows |= steps.read(nearest[:, 0].copy(), [name for name in fields if name in once])
            rows = {name: rows[name] for name in fields}
        else:
            rows = steps.read(nearest, fields)
        if is_padded and self.fill == "zero":
            for name, array in rows.items():
                array[~valid[:, 0] if name in once else ~valid] = kind_of(steps.schema[name]).blank
        if self.across_episodes or self.before:
            first = (steps.links(nearest)["position"] == 0) & valid
        else:  # only a window's own first step can be the first of its episode
            first = np.zeros(valid.shape, bool)
            first[:, 0] = steps.links(ids)["position"] == 0
        return rows, {"step_ids": step_ids, "valid": valid, "first": first}

    def _step_ids(self, steps: Steps, ids: Array) -> Array:
        """The ids of the steps in each window, with -1 in the padding."""
        last = steps.cached(_LastFit, _LastFit)
        view, last.view = last.view, None
        if view is self and last.step_ids[: len(ids), 0].tobytes() == ids.tobytes():
            return last.step_ids[: len(ids)]
        later = steps.follow(ids, self.length - self.before, across_episodes=self.across_episodes)
        if not self.before:
            return later
        earlier = steps.follow(ids, self.before + 1, across_episodes=self.across_episodes, backward=True)
        return np.concatenate([earlier[:, :0:-1], later], axis=1)

    @property
    def why_unfit(self) -> str:
        unit = "writer's stream" if self.across_episodes else "episode"
        if self.pad:
            return f"no live step has a position that is a multiple of {self.stride}"
        start = "" if self.stride == 1 else f" from a position that is a multiple of {self.stride}"
        return f"no {unit} is long enough: it takes {self.length} live steps{start}, or pad=True"

    def fitting_ids(self, steps: Steps, block: range) -> Array:
        ids = self._completed_by(steps, block)
        return ids if self.stride == 1 else ids[self._are_on_stride(steps, ids)]

    def _completed_by(self, steps: Steps, block: range) -> Array:
        ends = as_ids(block)
        if self.pad or self.length == 1:
            return ends
        if self.length > len(steps):
            return ends[:0]
        # The windows that `block` completes are those that end in it. Most steps are too early in their episodes for
        # that. The others lie in runs of one writer, and each run is walked back once, from its newest step.
        links, span = steps.links(block), self.length - 1
        is_newest = np.ones(len(ends), bool) if self.across_episodes else links["position"] >= span
        earlier = links["prev"][is_newest]
        is_newest[earlier[(earlier >= block.start) & (earlier < block.stop)] - block.start] = False
        newest = ends[is_newest]
        in_block = np.ones(len(newest), np.int64)  # how many steps of each run lie in the block
        limits, starts = np.full(len(newest), len(block) + span), [ends[:0]]
        for rows, gone, chains in stretches(steps, newest, limits, across_episodes=self.across_episodes, backward=True):
            in_block[rows] += np.count_nonzero(chains >= block.start, axis=1)
            left_block = rows[chains[:, -1] < block.start]
            limits[left_block] = in_block[left_block] - 1 + span
            # For a window that starts at each column: how many steps before the run's newest it ends.
            lag = np.arange(gone + 1, gone + 1 + chains.shape[1]) - span
            starts.append(chains[(chains >= 0) & (lag >= 0) & (lag < in_block[rows, None])])
        return np.concatenate(starts)
