"""The flags that end episodes, and how they tell a termination from a time-out.

A flag is one number for each step, or one for each of several agents: an array, or a group of fields. It is set where
it is neither 0 nor NaN. An episode ends at a step at which every agent has one of the store's `ends` set.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .._util.arrays import Array
from .._util.warn import warn
from ..errors import SchemaError
from .field import Field, is_float
from .kinds import kind_of
from .meanings import FLAG_MEANINGS, is_zero_at_ends, meaning_of, tells_of_an_end, top_levels
from .names import is_within


def fields_of_flag(schema: Mapping[str, Field], flag: str) -> list[str]:
    """The fields that make up a flag, sorted. There are none if `flag` names nothing that can be one."""
    if flag in schema:
        return [flag] if kind_of(schema[flag]).is_real else []
    members = sorted(name for name in schema if name.startswith(f"{flag}/"))
    return members if all(kind_of(schema[name]).is_single_number for name in members) else []


def can_end_episodes(schema: Mapping[str, Field], flag: str) -> bool:
    """Whether it is a flag, and raw."""
    members = fields_of_flag(schema, flag)
    return bool(members) and not any(schema[name].pool or schema[name].codec for name in members)


def check_ends(schema: Mapping[str, Field], ends: Iterable[str]) -> None:
    for flag in ends:
        if not can_end_episodes(schema, flag):
            found = {name: field for name, field in schema.items() if is_within(name, flag)}
            raise SchemaError(
                f"field {flag!r} ends episodes, so it must be one raw flag for each step or for each agent, but got "
                f"{found.get(flag) or found or 'no such field'}; ends= names the fields that end episodes, and may be "
                "empty"
            )


def is_per_agent(schema: Mapping[str, Field], flag: str) -> bool:
    return flag not in schema or schema[flag].shape not in ((), (1,))


def renamed_ends(ends: Iterable[str], fields: Collection[str], new_names: Mapping[str, str]) -> list[str]:
    """The ends after `fields` are renamed, or left out if `new_names` lacks them. A group must stay whole."""
    kept = []
    for flag in ends:
        members = [name for name in fields if is_within(name, flag)]
        groups = {new_names.get(name, "").removesuffix(name[len(flag) :]) for name in members}
        if len(groups) == 1 and "" not in groups:
            kept.append(groups.pop())
    return kept


class Flags:
    """The flags of a store whose schema is fixed. Each method takes rows by flat name, with one leading axis.

    Beside the `ends`, it uses the other fields that are clearly flags: those with a standard name, and bools with a
    usual one. With `terminal`, only those flags mark a termination. One that is named as a mask is does so with 0.

    Attributes
    ----------
    ends : tuple of str
        The flags that end episodes.
    end_fields : tuple of str
        The fields that `ended` needs.
    fields : tuple of str
        The fields that the other methods need.
    unlinked : list of str
        The flags that may be set at a step after which the store's links let the episode go on.
    unclear : list of str
        The ends of which neither the name nor another flag says whether they are terminations.
    overlooked : list of str
        If every end is taken for a termination: the other fields that seem to know better.
    """

    def __init__(self, schema: Mapping[str, Field], ends: Sequence[str], terminal: Sequence[str] = ()) -> None:
        others = [top for top in top_levels(schema) if _is_clearly_a_flag(schema, top)]
        others += [name for name in schema if name.endswith("/TimeLimit.truncated") and _is_one_bool(schema[name])]
        self._inverted = [flag for flag in terminal if flag not in ends and is_zero_at_ends(flag)]
        self._members = {flag: fields_of_flag(schema, flag) for flag in (*ends, *others, *terminal)}
        self.ends = tuple(ends)
        self._time_outs = [flag for flag in self._members if meaning_of(flag) == "truncated"]
        if decisive := terminal or (["terminated"] if "terminated" in self._members else []):
            self._terminations, self._unless_timed_out, self.unclear = list(decisive), [], []
        else:
            self._terminations = [flag for flag in self._members if meaning_of(flag) == "terminated"]
            self.unclear = [flag for flag in ends if meaning_of(flag) not in FLAG_MEANINGS]
            dones = [flag for flag in self._members if meaning_of(flag) == "done" and not self._terminations]
            self._unless_timed_out = dones + self.unclear
        self.end_fields = tuple(name for flag in ends for name in self._members[flag])
        self.fields = tuple(dict.fromkeys(name for members in self._members.values() for name in members))
        self.overlooked = []
        if self._unless_timed_out and not self._time_outs:
            candidates = (name for name in schema if name not in self.fields and kind_of(schema[name]).is_single_number)
            self.overlooked = list(filter(tells_of_an_end, candidates))
        self.unlinked = [
            flag
            for flag, members in self._members.items()
            if flag not in ends or any(schema[name].mutable for name in members)
        ]
        # Flags are combined agent by agent only if they all have the same agents. If not, each counts for all agents.
        agents = {_agents(schema, flag, members) for flag, members in self._members.items()}
        self._have_same_agents = len(agents - {1}) <= 1
        self._may_be_nan = [name for name in self.end_fields if is_float(kind_of(schema[name]).dtype)]
        # Most stores have one bool that marks terminations, and `NStep` asks for it in every batch.
        deciding = self._terminations + self._unless_timed_out + (self._time_outs if self._unless_timed_out else [])
        is_one_bool = len(deciding) == 1 and _is_one_bool(schema.get(deciding[0])) and not self._inverted
        self._termination_mask = deciding[0] if is_one_bool else None

    def ended(self, rows: Mapping[str, Array], count: int) -> Array:
        """A mask of the `count` steps that end their episodes."""
        return _for_all_agents(self._any(self.ends, rows, count))

    def stopped(self, rows: Mapping[str, Array], count: int) -> Array:
        """`ended`, as it would be if all of the flags were among the ends."""
        return _for_all_agents(self._any(self._members, rows, count))

    def terminated(self, rows: Mapping[str, Array], count: int) -> Array:
        """A mask of the steps at which the task has ended for every agent. A time-out does not count."""
        if self._termination_mask:
            return rows[self._termination_mask]
        terminated = self._any(self._terminations, rows, count)
        if self._unless_timed_out:
            timed_out = self._any(self._time_outs, rows, count)
            terminated = terminated | (self._any(self._unless_timed_out, rows, count) & ~timed_out)
        return _for_all_agents(terminated)

    def timed_out(self, rows: Mapping[str, Array], count: int) -> Array:
        """A mask of the steps at which a time-out is flagged for any agent."""
        return np.asarray(self._any(self._time_outs, rows, count).any(axis=1))

    def warn_of_nan(self, rows: Mapping[str, Array]) -> None:
        """For writers. It warns only once."""
        for name in self._may_be_nan:
            if np.isnan(rows[name]).any():
                warn(f"field {name!r} ends episodes, and got NaN, which ends none. Pass 0 instead to make that clear")
                self._may_be_nan = []
                return

    def _any(self, flags: Iterable[str], rows: Mapping[str, Array], count: int) -> Array:
        """Where any of the flags is set, with a column for each agent, or one for all of them."""
        found = None
        for flag in flags:
            mask = self._mask(flag, rows, count)
            found = mask if found is None else found | mask
        return np.zeros((count, 1), bool) if found is None else found

    def _mask(self, flag: str, rows: Mapping[str, Array], count: int) -> Array:
        values = rows[flag] if flag in rows else np.column_stack([rows[name] for name in self._members[flag]])
        mask = (values == 0 if flag in self._inverted else _is_set(values)).reshape(count, -1 if count else 1)
        return mask if self._have_same_agents else _for_all_agents(mask)[:, None]


def _is_one_bool(field: Field | None) -> bool:
    """Whether it is a raw bool that cannot be updated. It may have a default."""
    return field is not None and replace(field, default=None) == Field((), bool)


def _is_clearly_a_flag(schema: Mapping[str, Field], name: str) -> bool:
    members = fields_of_flag(schema, name) if meaning_of(name) in FLAG_MEANINGS else []
    return bool(members) and (name in FLAG_MEANINGS or all(schema[member].dtype == bool for member in members))


def _agents(schema: Mapping[str, Field], flag: str, members: list[str]) -> object:
    """The names of a group's agents, or the number of an array's."""
    if flag in schema:
        return math.prod(schema[flag].shape or ())
    return tuple(name.removeprefix(flag) for name in members)


def _is_set(values: Array) -> Array:
    if values.dtype.kind == "b":
        return values
    is_set: Array = np.abs(values) > 0 if is_float(values.dtype) else values != 0
    return is_set


def _for_all_agents(mask: Array) -> Array:
    return mask[:, 0] if mask.shape[1] == 1 else np.asarray(mask.all(axis=1))
