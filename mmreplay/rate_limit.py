"""The ratio of samples to steps that actors and learners keep to."""

import math
import numbers
from dataclasses import dataclass

from ._util.arguments import step_count


@dataclass(frozen=True)
class RateLimit:
    """Makes writes and samples wait for each other. Give it to the `ReplayBuffer` of each process that takes part.

    While fewer than `min_steps` steps are live, writes are free and `sample` waits. From then on, the *lead* starts at
    0, grows by `samples_per_step` for each step that is added, and falls by 1 for each id that is sampled. A write
    waits while the lead is above `slack`, and `sample` waits while it is below `-slack`. A call of any size goes ahead
    once it may, so the lead can pass the slack by one call.

    Parameters
    ----------
    samples_per_step : float
        How many ids are sampled for each step. A window or a whole episode counts as one id.
    min_steps : int
        How many steps must be live before the first sample.
    slack : float
        How far either side may get ahead, in ids.
    timeout : float, optional
        The most seconds that one call waits before it raises `TimeoutError`. By default there is no limit. This is the
        only argument that may differ between processes.

    Raises
    ------
    ValueError
        If a number is negative or not finite, or `samples_per_step` is 0.
    """

    samples_per_step: float
    min_steps: int = 1
    slack: float = 2048
    timeout: float | None = None

    def __post_init__(self) -> None:
        if not _amount(self.samples_per_step, "samples_per_step"):
            raise ValueError("got samples_per_step=0, expected more than 0; omit the limit to have none")
        _amount(self.slack, "slack")
        require_timeout(self.timeout)
        object.__setattr__(self, "min_steps", step_count(self.min_steps, "min_steps", 0))


def require_room(limit: RateLimit | None, capacity: int | None) -> None:
    """Raise `ValueError` if a store of this capacity could never be sampled under the limit."""
    if limit and capacity is not None and limit.min_steps > capacity:
        raise ValueError(
            f"got a limit with min_steps={limit.min_steps}, which a capacity of {capacity} can never hold; lower "
            "min_steps, or raise the capacity"
        )


def require_timeout(value: object) -> None:
    if value is not None and value != math.inf:
        _amount(value, "timeout")


def _amount(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"got {name}={value!r}, expected a number")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"got {name}={value}, expected a finite number that is not negative")
    return float(value)
