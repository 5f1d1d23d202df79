"""n-step returns, as SB3's `NStepReplayBuffer` computes them.

`NStep` would not do, because it sums the rewards before `VecNormalize` can clip each of them.
"""

from dataclasses import dataclass

import numpy as np

from ..._util.arrays import Array
from ...batch import Rows
from ...sampling.steps import Steps


@dataclass(frozen=True)
class ReturnSteps:
    """A view of the steps of one return, which are up to `n` consecutive steps of an episode.

    It reads `obs` and `action` from the first step, `reward` from each, and the other fields from the last. The batch's
    `valid` is false for the rewards after the end of the episode.
    """

    n: int

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> Rows:
        chains = steps.follow(ids, self.n)
        valid = chains >= 0
        chains = np.maximum.accumulate(chains, axis=1)  # ids grow along a chain, so its last id replaces each -1
        rows = steps.read(ids, ("obs", "action"))
        rows |= steps.read(chains, ("reward",))
        rows |= steps.read(chains[:, -1].copy(), ("next_obs", "terminated", "truncated"))
        return rows, {"valid": valid}


def sum_rewards(rewards: Array, valid: Array, gamma: float) -> tuple[Array, Array]:
    """The return and the discount of each row. They are computed in float32, so that they round as SB3's do."""
    powers = gamma ** np.arange(valid.shape[1], dtype=np.float32)
    returns = (rewards * powers * valid).sum(axis=1, keepdims=True)
    discounts = gamma ** valid.sum(axis=1, keepdims=True).astype(np.float32)
    return returns, discounts
