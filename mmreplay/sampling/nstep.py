"""n-step returns."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ..errors import SchemaError
from ..schema import DEFAULT_ENDS, Array, select, whole_number
from .episodes import number_field
from .steps import Steps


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

    def _plan(self, steps: Steps, fields: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
        """What to read at the first step and at the last, and the flags that tell a termination."""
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
        return early, tuple({*flags, *(name for name in fields if name in late)}), flags

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        if (plan := steps._memo.get(key := (NStep, self.reward, self.last, self.terminal, fields))) is None:
            plan = steps._memo[key] = self._plan(steps, fields)
        early, late, flags = plan
        chains = steps._follow(ids, min(self.n, max(1, len(steps))), False)
        powers = _powers(self.gamma, chains.shape[1])
        discount, unused = np.empty(len(ids), np.float32), None
        discount.fill(powers[-1])
        if (short := (chains[:, -1] < 0).nonzero()[0]).size:
            unused, cut = chains < 0, chains[short]
            discount[short] = powers[cut.argmin(axis=1)]
            chains[short] = np.maximum.accumulate(cut, axis=1)
        rows = steps._rows(early, ids) | steps._rows(late, chains[:, -1].copy())
        if flags:
            ended = rows[flags[0]].reshape(-1).astype(bool, copy=False)
            discount[ended & (rows[flags[1]].reshape(-1) == 0) if flags[1:] else ended] = 0
        if self.reward in fields:
            rewards = steps._column(self.reward, chains)
            if unused is not None:
                rewards[unused] = 0
            summed = (rewards if rewards.ndim == 2 else np.moveaxis(rewards, 1, -1)).dot(powers[:-1])
            rows[self.reward] = summed.astype(np.promote_types(rewards.dtype, np.float32))
        return {name: rows[name] for name in fields}, {"discount": discount}


@functools.lru_cache
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)
