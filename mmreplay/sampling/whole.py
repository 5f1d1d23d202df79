"""Whole episodes, as `sample_episodes` draws them."""

from dataclasses import dataclass

from .._util.arrays import Array
from ..batch import Rows
from ..schema.kinds import kind_of
from .ahead import have_ended
from .steps import Steps
from .walks import reach


@dataclass(frozen=True)
class WholeEpisodes:
    """The view that `sample_episodes` uses, for `wait`, `batches` and the loaders.

    It fits at the first step of an episode that has ended, and reads all of its steps.
    """

    stride = 1 << 61  # as for a `Window`: it fits only at the positions that are multiples of this
    why_unfit = "no episode has ended and still has its first step"

    def __str__(self) -> str:
        return "a whole episode"

    def fits(self, steps: Steps, ids: Array) -> Array:
        fit: Array = steps.links(ids)["position"] == 0
        fit[fit] = have_ended(steps, ids[fit])
        return fit

    def is_complete(self, steps: Steps, ids: Array) -> Array:
        complete: Array = steps.links(ids)["position"] > 0
        complete[~complete] = have_ended(steps, ids[~complete])
        return complete

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        lengths = reach(steps, ids, len(steps), False)[0] + 1
        step_ids = steps.follow(ids, int(lengths.max(initial=1)))
        valid = step_ids >= 0
        rows = steps.read(step_ids[valid], fields)
        for name in fields:
            padded = kind_of(steps.schema[name]).blanks(*valid.shape)
            padded[valid] = rows[name]
            rows[name] = padded
        return rows, {"step_ids": step_ids, "valid": valid, "episode_length": lengths}
