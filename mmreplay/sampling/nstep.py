"""n-step returns."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from .._util.warn import warn
from ..errors import SchemaError
from ..kernel.rewards import sum_rewards, weighted_sum
from ..schema.field import Array, as_names, select, whole_number
from ..schema.flags import Flags, members_of
from ..schema.kinds import kind_of
from ..schema.meanings import hints_at_ends, is_next, is_opposite_of_done, tells_of_an_end
from ..schema.values import as_ids
from .rewards import reward_fields
from .steps import Steps
from .walks import stretches

_SHORT = 256  # up to this many steps are followed in one read


class _Plan(NamedTuple):
    """What an `NStep` reads for one choice of fields."""

    early: tuple[str, ...]
    """The fields to read at the first step."""
    late: tuple[str, ...]
    """The fields to read at the last step."""
    flags: Flags
    rewards: dict[str, np.dtype[Any]]
    """The fields to sum, and the dtype of each sum."""
    summed: tuple[str, ...]
    """Their names."""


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
        The field to sum, or a group of fields to sum each. The default also finds other usual names, such as `rewards`.
    last : sequence of str, optional
        The fields or groups to take from the last step, beside the flags. It replaces the default, which is all that
        are named as `next_obs` or `mask_next` are.
    terminal : str, optional
        The flag that marks a termination. No sum goes past it, even if it is not among the store's `ends`. By default
        it is `terminated`, or else `done` unless `truncated` is set too; other usual names for these work as well.
        A field named as a mask is, such as `mask`, `not_done` or `discount`, marks a termination with 0.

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
        rewards = reward_fields(steps, None if self.reward == "reward" else self.reward)
        if not rewards:
            raise SchemaError(f"NStep finds no reward in {self.reward!r}: name one of {known} with reward=")
        if self.last is not None:
            last = select(schema, self.last)
        else:
            last = tuple(filter(is_next, schema))
            if not last:
                raise SchemaError(
                    f"NStep finds no field named next_* in {known}: name those of the last step with last="
                )
        flags = self._flags(steps)
        numbers = [name for name in schema if kind_of(schema[name]).is_single_number]
        like_flags = [name for name in numbers if tells_of_an_end(name.partition("/")[0])]
        late = {*last, *flags.fields, *like_flags, *filter(is_opposite_of_done, schema)}
        summed = tuple(name for name in rewards if name in fields)
        return _Plan(
            early=tuple(name for name in fields if name not in late and name not in rewards),
            late=tuple({*flags.fields, *(name for name in fields if name in late)}),
            flags=flags,
            rewards={one: np.promote_types(kind_of(schema[one]).dtype, np.float32) for one in summed},
            summed=summed,
        )

    def _flags(self, steps: Steps) -> Flags:
        schema = steps.schema
        if self.terminal is not None and not members_of(schema, self.terminal):
            found = schema.get(self.terminal) or f"no such field among {list(schema)}"
            raise SchemaError(
                f"got terminal={self.terminal!r}, expected a field with one number for each step or agent, but found "
                f"{found}"
            )
        flags = Flags(schema, steps.ends, self.terminal)
        if flags.unclear:
            raise SchemaError(f"NStep cannot tell which of {list(steps.ends)} is a termination: name it with terminal=")
        unused = [name for name in schema if hints_at_ends(name) and kind_of(schema[name]).is_single_number]
        if unused and not flags.fields:
            warn(
                f"NStep finds no flag that ends episodes, so it may sum rewards across resets, though {unused} seem to "
                "show where those are. Name the flag of a termination with terminal=, or `copy` the store with ends="
            )
        if flags.overlooked:
            warn(
                f"NStep takes every end at {list(steps.ends)} for a termination, though {flags.overlooked} may show "
                "that some are time-outs. Name the flag or the mask of a termination with terminal=, or pass "
                f"terminal={next(iter(steps.ends), 'done')!r} if this is right"
            )
        return flags

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        key = (NStep, self.reward, self.last, self.terminal, fields)
        plan = steps.cached(key, lambda: self._plan(steps, fields))
        n = min(self.n, len(steps) or 1)
        walk = self._walk if n <= _SHORT else self._walk_far
        lasts, discount, sums = walk(steps, ids, n, plan)
        rows = steps.read(ids, plan.early)
        rows |= steps.read(lasts, plan.late)
        discount[plan.flags.terminated(rows, len(lasts))] = 0
        for name, dtype in plan.rewards.items():
            rows[name] = sums[name].astype(dtype, copy=False)
        return {name: rows[name] for name in fields}, {"discount": discount}

    def _walk(self, steps: Steps, ids: Array, n: int, plan: _Plan) -> tuple[Array, Array, dict[str, Array]]:
        """For each id, find the last step used, the discount, and the sum of each reward."""
        chains, powers = steps.follow(ids, n), _powers(self.gamma, n)
        sums: dict[str, Array] = {}
        if plan.flags.unlinked:
            _cut_after_flags(steps, chains, plan.flags)
        if not plan.summed:
            return *sum_rewards(chains, np.zeros(chains.shape, np.float32), powers)[1:], sums
        is_cut = chains.size and chains.item(chains.argmin()) < 0
        live = np.maximum(chains, chains[:, :1]) if is_cut else chains  # a chain's first id stands in for each -1
        for name, rewards in steps.read(live, plan.summed).items():
            sums[name], lasts, discount = sum_rewards(chains, rewards, powers)
        return lasts, discount, sums

    def _walk_far(self, steps: Steps, ids: Array, n: int, plan: _Plan) -> tuple[Array, Array, dict[str, Array]]:
        """`_walk`, a stretch at a time, so that the cost depends on the lengths of the episodes and not on `n`."""
        ids = as_ids(ids)
        lasts, used, limits = ids.copy(), np.ones(len(ids)), np.full(len(ids), n - 1)
        first_rewards = steps.read(ids[:, None], plan.summed)
        sums = {name: weighted_sum(rewards, np.ones(1)) for name, rewards in first_rewards.items()}
        for rows, gone, chains in stretches(steps, ids, limits):
            if plan.flags.unlinked:
                chains = np.column_stack([lasts[rows], chains])
                _cut_after_flags(steps, chains, plan.flags)
                chains = chains[:, 1:]
                limits[rows[chains[:, -1] < 0]] = 0
            unused = chains < 0
            used[rows] += np.count_nonzero(~unused, axis=1)
            lasts[rows] = np.maximum(lasts[rows], chains.max(axis=1))
            powers = self.gamma ** (gone + 1.0 + np.arange(chains.shape[1]))
            for name, rewards in steps.read(np.where(unused, lasts[rows, None], chains), plan.summed).items():
                rewards[unused] = 0
                sums[name][rows] += weighted_sum(rewards, powers)
        return lasts, (self.gamma**used).astype(np.float32), sums


def _cut_after_flags(steps: Steps, chains: Array, flags: Flags) -> None:
    """Put -1 in each chain after its first flagged step. The links have done so only for the store's own ends."""
    ids = np.maximum(chains[:, :-1], chains[:, :1])  # any live id will do in place of a -1
    stopped = flags.stopped(steps.read(ids.ravel(), flags.fields), ids.size).reshape(ids.shape)
    chains[:, 1:][np.logical_or.accumulate(stopped, axis=1)] = -1


@functools.lru_cache
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)
