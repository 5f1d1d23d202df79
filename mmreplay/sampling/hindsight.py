"""Hindsight experience replay."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from .._util.arrays import Array
from ..errors import SchemaError
from ..schema.meanings import find_field, find_reward
from ..schema.names import nest, select
from ..schema.plain import checked_rows
from ..schema.values import as_ids
from .ahead import have_ended
from .steps import Steps

GoalFunction = Callable[[Array, Array, dict[str, Any]], Any]

_STRETCH = 64


@dataclass(frozen=True)
class Hindsight:
    """A view that replaces the goals of some steps by goals that their episodes went on to achieve.

    `batch.relabelled` marks the rows that were changed.

    Parameters
    ----------
    compute_reward : callable
        `compute_reward(achieved_goal, desired_goal, info)` gives the new rewards for a batch of goals, as in
        Gymnasium's goal environments. `info` has the arrays of the group of fields `info`, if there is one.
    strategy : {"future", "final"}
        "future" takes the goal achieved after this step or a later one, each with the same chance. "final" takes the
        goal achieved after the episode's newest step.
    probability : float
        The chance that a row is changed.
    compute_terminated : callable, optional
        Like `compute_reward`, for the field `terminated`, or else `done`. Other usual names work as well.
    obs, next_obs : str
        The groups that have the fields `achieved_goal` and `desired_goal`.
    reward : str
        The field that `compute_reward` replaces. The default also finds other usual names, such as `rewards`.

    Raises
    ------
    SchemaError
        From `sample` or `get`, if the store lacks one of those fields, or a function's result does not fit its field.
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

    def is_complete(self, steps: Steps, ids: Array) -> Array:
        return have_ended(steps, ids)

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        achieved, desired = f"{self.next_obs}/achieved_goal", [f"{o}/desired_goal" for o in (self.obs, self.next_obs)]
        reward = (self.reward == "reward" and find_reward(steps.schema)) or self.reward
        functions = {reward: self.compute_reward}
        if self.compute_terminated:
            flag = find_field(steps.schema, "terminated") or find_field(steps.schema, "done")
            if flag is None:
                raise SchemaError(
                    f"got compute_terminated=, but none of {list(steps.schema)} is a flag such as `terminated` or "
                    "`done` for it to replace; leave it out"
                )
            functions[flag] = self.compute_terminated
        if missing := [name for name in (achieved, *desired, *functions) if name not in steps.schema]:
            raise SchemaError(
                f"Hindsight needs the fields {missing}, but got {list(steps.schema)}; see obs=, next_obs="
            )
        ids = as_ids(ids)
        rows, relabelled = steps.read(ids, fields), steps.rng.random(len(ids)) < self.probability
        chosen = ids[relabelled]
        if chosen.size:
            goals = steps.read(self._later(steps, chosen), (achieved,))[achieved]
            infos = select(steps.schema, "info") if any(name.startswith("info/") for name in steps.schema) else ()
            own = steps.read(chosen, (achieved, *infos))
            arguments = own.pop(achieved), goals, nest(own).get("info", {})
            for name in fields:
                if name in desired or name in functions:
                    values = goals if name in desired else functions[name](*arguments)
                    try:
                        rows[name][relabelled] = checked_rows(name, steps.schema[name], values, chosen.shape)
                    except SchemaError as error:
                        if name in functions:
                            option = "compute_reward" if name == reward else "compute_terminated"
                            error.add_note(f"That came from {option}, which must return a row for each goal it gets.")
                        raise
        return rows, {"relabelled": relabelled}

    def _later(self, steps: Steps, ids: Array) -> Array:
        """For each id, pick the step whose achieved goal it gets.

        Episodes are walked a stretch at a time. Reservoir sampling gives each step seen so far the same chance.
        """
        picked, seen, going, lasts = ids.copy(), np.ones(len(ids), np.int64), np.arange(len(ids)), ids
        while going.size:
            chains = steps.follow(lasts, _STRETCH + 1)
            more = np.count_nonzero(chains >= 0, axis=1) - 1
            seen[going] += more
            at = more if self.strategy == "final" else (steps.rng.random(len(going)) * seen[going]).astype(int) + 1
            taken = np.flatnonzero(at <= more)
            picked[going[taken]] = chains[taken, at[taken]]
            going, lasts = going[more == _STRETCH], chains[more == _STRETCH, -1]
        return picked
