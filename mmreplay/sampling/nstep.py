"""n-step returns."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..schema.field import DEFAULT_ENDS, Array, select, whole_number
from .episodes import number_field
from .steps import Steps

Names = tuple[str, ...]

_SHORT = 256


@dataclass(frozen=True)
class NStep:
    """A view of up to `n` steps as one: fewer where the episode ends or has no more steps yet.

    The field `reward` becomes their discounted sum. The fields or groups in `last` come from the last step used: by
    default those named `next_*`, and the flags that end episodes. All others come from the first. `batch.discount` is
    `gamma ** steps used`, or 0 where the flag `terminal` is set: by default `terminated`, or else `done` unless
    `truncated` is set too.
    """

    n: int
    gamma: float = 0.99
    _: KW_ONLY
    reward: str = "reward"
    last: Sequence[str] | None = None
    terminal: str | None = None

    def __post_init__(self) -> None:
        whole_number(self.n, "n")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"got gamma={self.gamma}, expected 0 to 1")
        if self.last is not None:
            object.__setattr__(self, "last", (self.last,) if isinstance(self.last, str) else tuple(self.last))

    def _plan(self, steps: Steps, fields: tuple[str, ...]) -> tuple[Names, Names, Names, np.dtype[Any]]:
        """What to read at the first step and at the last, the flags that tell a termination, and the sum's dtype."""
        schema, known = steps.schema, list(steps.schema)
        if self.reward not in schema or schema[self.reward].text:
            raise SchemaError(f"NStep finds no reward in {self.reward!r}: name one of {known} with reward=")
        if self.last is not None:
            last = select(schema, self.last)
        elif not (last := tuple(name for name in schema if name.startswith(("next_", "next/")))):
            raise SchemaError(f"NStep finds no field named next_* in {known}: name those of the last step with last=")
        if self.terminal is not None or "terminated" in schema:
            flags: tuple[str, ...] = (self.terminal or "terminated",)
        elif set(steps.ends) <= set(DEFAULT_ENDS):
            flags = tuple(name for name in ("done", "truncated") if name in schema and "done" in schema)
        else:
            raise SchemaError(f"NStep cannot tell which of {list(steps.ends)} is a termination: name it with terminal=")
        for name in flags:
            number_field(steps, name, "terminal")
        late = {*last, *flags, *steps.ends, *DEFAULT_ENDS}
        early = tuple(name for name in fields if name not in late and name != self.reward)
        dtype = np.promote_types(np.dtype(schema[self.reward].dtype), np.float32)
        return early, tuple({*flags, *(name for name in fields if name in late)}), flags, dtype

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        if (plan := steps._memo.get(key := (NStep, self.reward, self.last, self.terminal, fields))) is None:
            plan = steps._memo[key] = self._plan(steps, fields)
        early, late, flags, dtype = plan
        ids, n = steps._live_array(ids), min(self.n, max(1, len(steps)))
        walk = self._walk if n <= _SHORT else self._walk_far
        lasts, discount, summed = walk(steps, ids, n, self.reward in fields)
        rows = steps._rows(early, ids) | steps._rows(late, lasts)
        if flags:
            ended = rows[flags[0]].reshape(-1).astype(bool, copy=False)
            discount[ended & (rows[flags[1]].reshape(-1) == 0) if flags[1:] else ended] = 0
        if summed is not None:
            rows[self.reward] = summed.astype(dtype)
        return {name: rows[name] for name in fields}, {"discount": discount}

    def _walk(self, steps: Steps, ids: Array, n: int, summing: bool) -> tuple[Array, Array, Array | None]:
        """For each id: the last step used, the discount, and if `summing`, the sum of the rewards."""
        chains, powers = steps._follow(ids, n, False), _powers(self.gamma, n)
        discount, unused, summed = np.empty(len(ids), np.float32), None, None
        discount.fill(powers[-1])
        if (short := (chains[:, -1] < 0).nonzero()[0]).size:
            unused, cut = chains < 0, chains[short]
            discount[short] = powers[cut.argmin(axis=1)]
            chains[short] = np.maximum.accumulate(cut, axis=1)
        if summing:
            summed = _weighted_sum(steps._column(self.reward, chains), unused, powers[:-1])
        return chains[:, -1].copy(), discount, summed

    def _walk_far(self, steps: Steps, ids: Array, n: int, summing: bool) -> tuple[Array, Array, Array | None]:
        """`_walk` a stretch at a time, so that the cost goes by the episodes' lengths and not by `n`."""
        lasts, used, summed = ids.copy(), np.ones(len(ids)), None
        if summing:
            summed = _weighted_sum(steps._column(self.reward, ids[:, None]), None, np.ones(1))
        for rows, gone, chains in steps._stretches(ids, np.full(len(ids), n - 1), False):
            unused = chains < 0
            used[rows] += np.count_nonzero(~unused, axis=1)
            lasts[rows] = np.maximum(lasts[rows], chains.max(axis=1))
            if summed is not None:
                rewards = steps._column(self.reward, np.where(unused, lasts[rows, None], chains))
                summed[rows] += _weighted_sum(rewards, unused, self.gamma ** (gone + 1.0 + np.arange(chains.shape[1])))
        return lasts, (self.gamma**used).astype(np.float32), summed


def _weighted_sum(rewards: Array, unused: Array | None, powers: Array) -> Array:
    if unused is not None:
        rewards[unused] = 0
    summed: Array = (rewards if rewards.ndim == 2 else np.moveaxis(rewards, 1, -1)).dot(powers)
    return summed


@functools.lru_cache
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)
