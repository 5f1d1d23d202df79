"""n-step returns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from .._util.arguments import whole_number
from .._util.arrays import Array
from .._util.warn import warn
from ..errors import NotEnoughStepsError, SchemaError
from ..kernel.rewards import sum_rewards, weighted_sum
from ..schema.field import Field
from ..schema.flags import Flags, fields_of_flag
from ..schema.kinds import kind_of
from ..schema.meanings import hints_at_ends, is_next, is_opposite_of_done, tells_of_an_end
from ..schema.names import as_names, select
from ..schema.rewards import reward_fields
from ..schema.values import as_ids
from .ahead import has_all_ahead
from .steps import Steps
from .walks import stretches

_SHORT = 256  # up to this many steps are followed in one read

_Walk = tuple[Array, Array, Array, dict[str, Array]]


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
    successive: tuple[str, ...]
    """The fields to read at the first step, and also at the step after the last."""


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
    terminal : str or sequence of str, optional
        The flags that mark a termination, which no other then does. No sum goes past them, even if they are not among
        the store's `ends`. By default it is `terminated`, or else `done` unless `truncated` is set too; other usual
        names for these work as well.
        A field named as a mask is, such as `mask`, `not_done` or `discount`, marks a termination with 0.
    next : sequence of str, optional
        For a store that has no `next_obs`: the fields or groups to read also at the step after the last one used. For
        "obs", the batch gains "next_obs". A step that has no successor is then used only if it terminates, and its own
        values stand in.
    stack : int, optional
        Gives the fields of `next`, at both steps, a second axis with this many steps up to that one, oldest first.
        Where the episode has fewer, its oldest live step is repeated.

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
    terminal: str | Sequence[str] | None = None
    next: Sequence[str] | None = None
    stack: int | None = None

    def __post_init__(self) -> None:
        whole_number(self.n, "n")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"got gamma={self.gamma}, expected 0 to 1")
        if not isinstance(self.reward, str):
            raise TypeError(
                f"got reward={self.reward!r}, expected one name; to sum several fields, store them in a group"
            )
        object.__setattr__(self, "last", as_names(self.last))
        object.__setattr__(self, "next", as_names(self.next))
        if not isinstance(self.terminal, str):
            object.__setattr__(self, "terminal", as_names(self.terminal))
        if self.stack is not None:
            whole_number(self.stack, "stack")
            if not self.next:
                raise ValueError(f'got stack={self.stack}, which needs the fields to stack, as in next=["obs"]')

    def __repr__(self) -> str:
        shown = f"n={self.n}, gamma={self.gamma}, reward={self.reward!r}, last={self.last}, terminal={self.terminal!r}"
        return f"NStep({shown}, next={self.next}, stack={self.stack})" if self.next else f"NStep({shown})"

    why_unfit = "no live step has a successor in its episode or terminates"

    @property
    def fits(self) -> Callable[[Steps, Array], Array]:
        """This exists only with `next`. Without it the view fits everywhere, and knowing that makes drawing quicker."""
        if not self.next:
            raise AttributeError("fits")
        return self._fits

    def _fits(self, steps: Steps, ids: Array) -> Array:
        flags = _cached_flags(self, steps)
        fit: Array = _chains(steps, ids, 2, flags)[:, 1] >= 0
        if not fit.all():
            fit[~fit] = _terminate(steps, as_ids(ids)[~fit], flags)
        return fit

    def is_complete(self, steps: Steps, ids: Array) -> Array:
        return has_all_ahead(steps, ids, self.n if self.next else self.n - 1)

    def _plan(self, steps: Steps, fields: tuple[str, ...]) -> _Plan:
        schema, known = steps.schema, list(steps.schema)
        rewards = reward_fields(steps.schema, None if self.reward == "reward" else self.reward)
        if not rewards and self.reward in schema:
            raise SchemaError(f"NStep sums rewards of one shape, but {self.reward!r} is {schema[self.reward]}")
        if not rewards:
            raise SchemaError(f"NStep finds no reward in {self.reward!r}: name one of {known} with reward=")
        if self.last is not None:
            last = select(schema, self.last)
        else:
            last = tuple(filter(is_next, schema))
            if not last and not self.next:
                raise SchemaError(
                    f"NStep finds no field named next_* in {known}: name those of the last step with last=, or pass "
                    'next=["obs"] to take the next observation from the following step'
                )
        flags = _cached_flags(self, steps)
        numbers = [name for name in schema if kind_of(schema[name]).is_single_number]
        like_flags = [name for name in numbers if tells_of_an_end(name.partition("/")[0])]
        late = {*last, *flags.fields, *like_flags, *filter(is_opposite_of_done, schema)}
        summed = tuple(name for name in rewards if name in fields)
        successive = select(schema, self.next or ())
        _require_free(successive, schema, {*late, *rewards})
        return _Plan(
            early=tuple(name for name in fields if name not in (*late, *rewards, *successive)),
            late=tuple({*flags.fields, *(name for name in fields if name in late)}),
            flags=flags,
            rewards={one: np.promote_types(kind_of(schema[one]).dtype, np.float32) for one in summed},
            summed=summed,
            successive=tuple(name for name in successive if name in fields),
        )

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        key = (NStep, self.reward, self.last, self.terminal, self.next, fields)
        plan = steps.cached(key, lambda: self._plan(steps, fields))
        n = min(self.n, len(steps) or 1)
        walk = self._walk if n <= _SHORT else self._walk_far
        lasts, successors, discount, sums = walk(steps, ids, n, plan)
        rows = steps.read(ids, plan.early)
        rows |= steps.read(lasts, plan.late)
        discount[plan.flags.terminated(rows, len(lasts))] = 0
        for name, dtype in plan.rewards.items():
            rows[name] = sums[name].astype(dtype, copy=False)
        if plan.successive:
            # Both are read in one call, so that the frames that they share may be decoded only once.
            for name, both in steps.read(self._stacks(steps, np.stack([ids, successors])), plan.successive).items():
                rows[name], rows[f"next_{name}"] = both
                fields = (*fields, f"next_{name}")
        return {name: rows[name] for name in fields}, {"discount": discount}

    def _stacks(self, steps: Steps, ids: Array) -> Array:
        """The ids with one more axis for the steps that lead up to each, if there is a `stack`."""
        if self.stack is None:
            return ids
        chains = steps.follow(ids.ravel(), self.stack, backward=True)
        chains = np.minimum.accumulate(np.where(chains < 0, chains[:, :1], chains), axis=1)
        return np.ascontiguousarray(chains[:, ::-1]).reshape(*ids.shape, self.stack)

    def _walk(self, steps: Steps, ids: Array, n: int, plan: _Plan) -> _Walk:
        """For each id, find the last step used, the step that `next` reads, the discount, and each reward's sum."""
        successors, powers = ids, _powers(self.gamma, n)
        if self.next:
            chains = _chains(steps, ids, n + 1, plan.flags)
            successors = chains.max(axis=1)
            used = _usable(steps, np.count_nonzero(chains >= 0, axis=1), successors, n, plan.flags)
            chains = np.where(np.arange(n) < used[:, None], chains[:, :n], -1)
        else:
            chains = _chains(steps, ids, n, plan.flags)
        sums: dict[str, Array] = {}
        if not plan.summed:
            _, lasts, discount = sum_rewards(chains, np.zeros(chains.shape, np.float32), powers)
            return lasts, successors, discount, sums
        is_cut = chains.size and chains.item(chains.argmin()) < 0
        live = np.maximum(chains, chains[:, :1]) if is_cut else chains  # a chain's first id stands in for each -1
        for name, rewards in steps.read(live, plan.summed).items():
            sums[name], lasts, discount = sum_rewards(chains, rewards, powers)
        return lasts, successors, discount, sums

    def _walk_far(self, steps: Steps, ids: Array, n: int, plan: _Plan) -> _Walk:
        """`_walk`, a stretch at a time, so that the cost depends on the lengths of the episodes and not on `n`."""
        ids = successors = as_ids(ids)
        most = np.full(len(ids), n)
        if self.next:
            successors, reached, _ = self._sum_far(steps, ids, most + 1, plan.flags, ())
            most = _usable(steps, reached, successors, n, plan.flags)
        lasts, used, sums = self._sum_far(steps, ids, most, plan.flags, plan.summed)
        return lasts, successors, (self.gamma ** used.astype(float)).astype(np.float32), sums

    def _sum_far(
        self, steps: Steps, ids: Array, most: Array, flags: Flags, summed: tuple[str, ...]
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Go over at `most` so many steps from each id. Returns the last of them, their number, and the sums."""
        lasts, used, limits = ids.copy(), np.ones(len(ids), np.int64), most - 1
        sums = {name: weighted_sum(rewards, np.ones(1)) for name, rewards in steps.read(ids[:, None], summed).items()}
        for rows, gone, chains in stretches(steps, ids, limits):
            distances = gone + 1 + np.arange(chains.shape[1])
            chains = np.where(distances < most[rows, None], chains, -1)
            if flags.unlinked:
                chains = np.column_stack([lasts[rows], chains])
                _cut_after_flags(steps, chains, flags)
                chains = chains[:, 1:]
                limits[rows[chains[:, -1] < 0]] = 0
            unused = chains < 0
            used[rows] += np.count_nonzero(~unused, axis=1)
            lasts[rows] = np.maximum(lasts[rows], chains.max(axis=1))
            for name, rewards in steps.read(np.where(unused, lasts[rows, None], chains), summed).items():
                rewards[unused] = 0
                sums[name][rows] += weighted_sum(rewards, self.gamma ** distances.astype(float))
        return lasts, used, sums


def has_unlinked_flags(view: NStep, steps: Steps) -> bool:
    """Whether more than the links decides where a step has a successor."""
    return bool(_cached_flags(view, steps).unlinked)


def _cached_flags(view: NStep, steps: Steps) -> Flags:
    return steps.cached((NStep, view.terminal), lambda: _find_flags(steps, as_names(view.terminal) or ()))


def _find_flags(steps: Steps, terminal: tuple[str, ...]) -> Flags:
    schema = steps.schema
    for flag in terminal:
        if not fields_of_flag(schema, flag):
            found = schema.get(flag) or f"no such field among {list(schema)}"
            raise SchemaError(
                f"got terminal={flag!r}, expected a field with one number for each step or agent, but found {found}"
            )
    flags = Flags(schema, steps.ends, terminal)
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


def _require_free(successive: tuple[str, ...], schema: Mapping[str, Field], taken: set[str]) -> None:
    """Raise `SchemaError` if a field of `next` is read in another way too, or the store has its new name already."""
    for name in successive:
        if name in taken:
            raise SchemaError(f"got {name!r} in next=, but it is summed or taken from the last step; leave it out")
        new = f"next_{name}/"
        if clashes := [other for other in schema if new.startswith(f"{other}/") or other.startswith(new)]:
            raise SchemaError(f"got {name!r} in next=, but the store has {clashes[0]!r} already; leave it out")


def _chains(steps: Steps, ids: Array, length: int, flags: Flags) -> Array:
    """`Steps.follow`, which also stops at the flags."""
    chains = steps.follow(ids, length)
    if flags.unlinked:
        _cut_after_flags(steps, chains, flags)
    return chains


def _terminate(steps: Steps, ids: Array, flags: Flags) -> Array:
    return flags.terminated(steps.read(ids, flags.fields), len(ids))


def _usable(steps: Steps, reached: Array, lasts: Array, n: int, flags: Flags) -> Array:
    """Given the length and the last id of chains of up to `n + 1` steps: how many of those `next` lets a sum use."""
    used, short = reached - 1, np.flatnonzero(reached <= n)
    if short.size:
        used[short] += _terminate(steps, lasts[short], flags)
        if not used.all():
            raise NotEnoughStepsError(
                f"id {lasts[used.argmin()]} of {steps.path} has no successor, and does not terminate"
            )
    return used


def _cut_after_flags(steps: Steps, chains: Array, flags: Flags) -> None:
    """Put -1 in each chain after its first flagged step. The links have done so only for the store's own ends."""
    ids = np.maximum(chains[:, :-1], chains[:, :1])  # any live id will do in place of a -1
    stopped = flags.stopped(steps.read(ids.ravel(), flags.fields), ids.size).reshape(ids.shape)
    chains[:, 1:][np.logical_or.accumulate(stopped, axis=1)] = -1


@functools.lru_cache
def _powers(gamma: float, n: int) -> Array:
    return gamma ** np.arange(n + 1.0)
