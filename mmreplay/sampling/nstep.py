"""n-step returns."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import SchemaError
from ..schema.field import DEFAULT_ENDS, Array, as_names, select, whole_number
from ..schema.kinds import kind_of
from ..schema.values import as_ids
from .episodes import require_number_field
from .steps import Steps
from .walks import stretches

_SHORT = 256  # up to this many steps are followed in one read


class _Plan(NamedTuple):
    """What an `NStep` reads for one choice of fields."""

    early: tuple[str, ...]
    """The fields to read at the first step."""
    late: tuple[str, ...]
    """The fields to read at the last step."""
    flags: tuple[str, ...]
    """The flag of a termination, if there is one, and then the flag that overrules it, if there is one."""
    dtype: np.dtype[Any]
    """The dtype of the summed reward."""


@dataclass(frozen=True)
class NStep:
    """A view of up to `n` steps as one. It takes fewer where the episode ends, or has no more steps yet.

    The reward becomes the discounted sum over those steps. The fields in `last` and the flags that end episodes come
    from the last step used, and all others from the first. `batch.discount` is `gamma` to the power of the number of
    steps used, or 0 where the last one is a termination.

    Parameters
    ----------
    n : int
        The most steps to use.
    gamma : float
        The discount for each step, from 0 to 1.
    reward : str
        The field to sum.
    last : sequence of str, optional
        The fields or groups to take from the last step. By default, those named `next_*`.
    terminal : str, optional
        The flag that marks a termination. By default it is `terminated`, or else `done` unless `truncated` is set too.

    Raises
    ------
    SchemaError
        From `sample` or `get`, if the store has none of the fields that are needed, or it is unclear which are meant.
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
        object.__setattr__(self, "last", as_names(self.last))

    def _plan(self, steps: Steps, fields: tuple[str, ...]) -> _Plan:
        schema, known = steps.schema, list(steps.schema)
        if self.reward not in schema or not kind_of(schema[self.reward]).has_fixed_size:
            raise SchemaError(f"NStep finds no reward in {self.reward!r}: name one of {known} with reward=")
        if self.last is not None:
            last = select(schema, self.last)
        else:
            last = tuple(name for name in schema if name.startswith(("next_", "next/")))
            if not last:
                raise SchemaError(
                    f"NStep finds no field named next_* in {known}: name those of the last step with last="
                )
        flags = self._flags(steps)
        for name in flags:
            require_number_field(steps, name, "terminal")
        late = {*last, *flags, *steps.ends, *DEFAULT_ENDS}
        return _Plan(
            early=tuple(name for name in fields if name not in late and name != self.reward),
            late=tuple({*flags, *(name for name in fields if name in late)}),
            flags=flags,
            dtype=np.promote_types(kind_of(schema[self.reward]).dtype, np.float32),
        )

    def _flags(self, steps: Steps) -> tuple[str, ...]:
        if self.terminal is not None or "terminated" in steps.schema:
            return (self.terminal or "terminated",)
        if not set(steps.ends) <= set(DEFAULT_ENDS):
            raise SchemaError(f"NStep cannot tell which of {list(steps.ends)} is a termination: name it with terminal=")
        if "done" not in steps.schema:
            return ()
        return ("done", "truncated") if "truncated" in steps.schema else ("done",)

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        key = (NStep, self.reward, self.last, self.terminal, fields)
        early, late, flags, dtype = steps.cached(key, lambda: self._plan(steps, fields))
        n = min(self.n, len(steps) or 1)
        walk = self._walk if n <= _SHORT else self._walk_far
        lasts, discount, summed = walk(steps, ids, n, self.reward in fields)
        rows = steps.read(ids, early) | steps.read(lasts, late)
        if flags:
            terminated = rows[flags[0]].reshape(-1).astype(bool, copy=False)
            if len(flags) > 1:
                terminated = terminated & (rows[flags[1]].reshape(-1) == 0)
            discount[terminated] = 0
        if summed is not None:
            rows[self.reward] = summed.astype(dtype)
        return {name: rows[name] for name in fields}, {"discount": discount}

    def _walk(self, steps: Steps, ids: Array, n: int, summing: bool) -> tuple[Array, Array, Array | None]:
        """For each id, find the last step used, the discount, and if `summing` is true the sum of the rewards."""
        chains, powers = steps.follow(ids, n), _powers(self.gamma, n)
        discount, unused, summed = np.empty(len(chains), np.float32), None, None
        discount.fill(powers[-1])
        short = (chains[:, -1] < 0).nonzero()[0]
        if short.size:
            unused, cut = chains < 0, chains.take(short, 0)
            discount[short] = powers.take(cut.argmin(axis=1))
            chains[short] = np.maximum.accumulate(cut, axis=1)  # repeats the last step in place of each -1
        if summing:
            summed = _weighted_sum(self._rewards(steps, chains), unused, powers[:-1])
        return chains[:, -1].copy(), discount, summed

    def _walk_far(self, steps: Steps, ids: Array, n: int, summing: bool) -> tuple[Array, Array, Array | None]:
        """`_walk`, a stretch at a time, so that the cost depends on the lengths of the episodes and not on `n`."""
        ids = as_ids(ids)
        lasts, used, summed = ids.copy(), np.ones(len(ids)), None
        if summing:
            summed = _weighted_sum(self._rewards(steps, ids[:, None]), None, np.ones(1))
        for rows, gone, chains in stretches(steps, ids, np.full(len(ids), n - 1)):
            unused = chains < 0
            used[rows] += np.count_nonzero(~unused, axis=1)
            lasts[rows] = np.maximum(lasts[rows], chains.max(axis=1))
            if summed is not None:
                rewards = self._rewards(steps, np.where(unused, lasts[rows, None], chains))
                summed[rows] += _weighted_sum(rewards, unused, self.gamma ** (gone + 1.0 + np.arange(chains.shape[1])))
        return lasts, (self.gamma**used).astype(np.float32), summed

    def _rewards(self, steps: Steps, ids: Array) -> Array:
        return steps.read(ids, (self.reward,))[self.reward]


def _weighted_sum(rewards: Array, unused: Array | None, powers: Array) -> Array:
    if unused is not None:
        rewards[unused] = 0
    summed: Array = (rewards if rewards.ndim == 2 else np.moveaxis(rewards, 1, -1)).dot(powers)
    return summed


@functools.lru_cache
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)
