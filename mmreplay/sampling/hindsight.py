"""Hindsight experience replay."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from ..errors import SchemaError
from ..schema.field import Array, nest, select
from ..schema.values import conform
from .steps import Steps

GoalFunction = Callable[[Array, Array, dict[str, Any]], Any]

_STRIDE = 64


@dataclass(frozen=True)
class Hindsight:
    """A view that, with the chance `probability`, replaces a step's goal by one that its episode went on to achieve.

    "future" takes the goal achieved after this or a later step, evenly; "final" that after the episode's newest step.
    `compute_reward(achieved_goal, desired_goal, info)` gives the new rewards for a batch of goals, as in Gymnasium's
    goal environments; `info` has the arrays of the field group `info`, if there is one. `compute_terminated`, if given,
    does the same for the field `terminated`. `batch.relabelled` marks the rows that changed.
    """

    compute_reward: GoalFunction
    strategy: Literal["future", "final"] = "future"
    probability: float = 0.8
    _: KW_ONLY
    compute_terminated: GoalFunction | None = None
    obs: str = "obs"
    next_obs: str = "next_obs"
    reward: str = "reward"

    def __post_init__(self) -> None:
        if self.strategy not in ("future", "final"):
            raise ValueError(f"got strategy={self.strategy!r}, expected 'future' or 'final'")
        if not 0 <= self.probability <= 1:
            raise ValueError(f"got probability={self.probability}, expected 0 to 1")

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        achieved, desired = f"{self.next_obs}/achieved_goal", [f"{o}/desired_goal" for o in (self.obs, self.next_obs)]
        functions = {self.reward: self.compute_reward}
        if self.compute_terminated:
            functions["terminated"] = self.compute_terminated
        if missing := [name for name in (achieved, *desired, *functions) if name not in steps.schema]:
            raise SchemaError(
                f"Hindsight needs the fields {missing}, but got {list(steps.schema)}; see obs=, next_obs="
            )
        ids = steps._live_array(ids)
        rows, relabelled = steps._rows(fields, ids), steps.rng.random(len(ids)) < self.probability
        if (chosen := ids[relabelled]).size:
            goals = steps._column(achieved, self._later(steps, chosen))
            infos = select(steps.schema, "info") if any(name.startswith("info/") for name in steps.schema) else ()
            own = steps._rows((achieved, *infos), chosen)
            arguments = own.pop(achieved), goals, nest(own).get("info", {})
            for name in fields:
                if name in desired or name in functions:
                    values = goals if name in desired else functions[name](*arguments)
                    rows[name][relabelled] = conform(name, steps.schema[name], values, chosen.shape)
        return rows, {"relabelled": relabelled}

    def _later(self, steps: Steps, ids: Array) -> Array:
        """Walk each episode a stretch at a time, keeping one of the steps seen so far with an even chance."""
        picked, seen, going, lasts = ids.copy(), np.ones(len(ids), np.int64), np.arange(len(ids)), ids
        while going.size:
            chains = steps._follow(lasts, _STRIDE + 1, False)
            more = np.count_nonzero(chains >= 0, axis=1) - 1
            seen[going] += more
            at = more if self.strategy == "final" else (steps.rng.random(len(going)) * seen[going]).astype(int) + 1
            taken = np.flatnonzero(at <= more)
            picked[going[taken]] = chains[taken, at[taken]]
            going, lasts = going[more == _STRIDE], chains[more == _STRIDE, -1]
        return picked
