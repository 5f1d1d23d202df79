"""Finding episodes from the links of their steps."""

from typing import NamedTuple

import numpy as np

from ..errors import Damage, DamageError, NotLiveError, SchemaError
from ..schema.field import Array
from ..schema.kinds import kind_of
from ..schema.values import ended_by
from ..store.layout import LINKS
from .steps import Steps
from .walks import stretches

ENDS = np.array(["cut short", "open", "truncated", "terminated"])

_BLOCK = 1 << 16


def _is_number_field(steps: Steps, name: str) -> bool:
    field = steps.schema.get(name)
    return field is not None and field.shape is not None and field.dtype is not None and kind_of(field).is_single_number


def require_number_field(steps: Steps, name: str, argument: str) -> None:
    """Raise unless `name`, which the caller gave as `argument`, is a field of one real number for each step."""
    if not _is_number_field(steps, name):
        found = steps.schema.get(name) or f"no such field among {list(steps.schema)}"
        raise SchemaError(f"got {argument}={name!r}, expected a field of one number a step, but found {found}")


class _Parts(NamedTuple):
    """Episodes, or parts of them, in columns. `ends` are indices into ENDS."""

    keys: Array
    lengths: Array
    returns: Array
    lasts: Array
    ends: Array
    expired: Array

    def rows(self, which: Array) -> "_Parts":
        return _Parts(*(column[which] for column in self))


_NO_PARTS = _Parts(*(np.empty(0, dtype) for dtype in (np.int64, np.int64, float, np.int64, np.int8, bool)))


def table(steps: Steps, reward: str | None) -> dict[str, Array]:
    """The episode table, as `ReplayBuffer.episodes` describes it.

    The steps are read in blocks. The episodes that start in a block are already in their final order, so only the parts
    of episodes that started earlier ever have to be sorted.
    """
    if reward is not None and len(steps):
        require_number_field(steps, reward or "reward", "reward")
    reward = reward or "reward"
    if not _is_number_field(steps, reward):
        reward = None
    columns, later = [[column] for column in _NO_PARTS], [_NO_PARTS]
    for lo in range(steps.start, steps.stop, _BLOCK):
        ids = range(lo, min(lo + _BLOCK, steps.stop))
        parts = _block(steps, ids, reward)
        starts_here = (parts.keys >= ids.start) & (parts.keys < ids.stop)
        for pieces, piece in zip(columns, parts.rows(starts_here), strict=True):
            pieces.append(piece)
        later.append(parts.rows(~starts_here))
        if sum(len(some.keys) for some in later[1:]) > len(later[0].keys) + _BLOCK or len(later) > 256:
            later = [_merged(later)]
    whole = [np.concatenate(columns.pop(0)) for _ in _NO_PARTS]
    _add_later_parts(whole, _merged(later))
    keys, lengths, returns, lasts, ends, expired = whole
    return {
        "first_id": keys,
        "last_id": lasts,
        "length": lengths,
        "return": returns,
        "end": ENDS[ends],
        "expired": expired,
    }


def is_complete(table: dict[str, Array]) -> Array:
    """A mask of the episodes in the episode table that a flag has ended, and that have lost no steps."""
    complete: Array = np.isin(table["end"], ["terminated", "truncated"]) & ~table["expired"]
    return complete


def _merged(several: list[_Parts]) -> _Parts:
    """A row for each episode, in order of their keys, from parts in order of time."""
    parts = _Parts(*map(np.concatenate, zip(*several, strict=True)))
    if (parts.keys[1:] > parts.keys[:-1]).all():
        return parts
    parts = parts.rows(np.argsort(parts.keys, kind="stable"))
    firsts = np.flatnonzero(np.append(True, parts.keys[1:] != parts.keys[:-1]))
    with np.errstate(invalid="ignore"):
        lengths, returns = np.add.reduceat(parts.lengths, firsts), np.add.reduceat(parts.returns, firsts)
    return parts.rows(np.append(firsts[1:], len(parts.keys)) - 1)._replace(lengths=lengths, returns=returns)


def _add_later_parts(columns: list[Array], later: _Parts) -> None:
    whole = _Parts(*columns)
    places = whole.keys.searchsorted(later.keys)
    known = places < len(whole.keys)
    known[known] = whole.keys[places[known]] == later.keys[known]
    at, parts = places[known], later.rows(known)
    whole.lengths[at] += parts.lengths
    with np.errstate(invalid="ignore"):
        whole.returns[at] += parts.returns
    whole.lasts[at], whole.ends[at] = parts.lasts, parts.ends
    del whole
    if not known.all():  # those whose first steps have expired
        for number, rows in enumerate(later.rows(~known)):
            columns[number] = np.insert(columns[number], places[~known], rows)


def _block(steps: Steps, ids: range, reward: str | None) -> _Parts:
    """The part of each episode that lies in `ids`."""
    links = steps.links(ids)
    keys = links["episode"]
    rewards = steps.read(ids, (reward,))[reward].reshape(-1) if reward else None
    lasts = np.append(np.flatnonzero(keys[1:] != keys[:-1]), len(ids) - 1)
    if len(lasts) < len(ids) // 8:  # long runs of one episode
        keys, lengths = keys[lasts], np.diff(lasts, prepend=-1)
        with np.errstate(invalid="ignore"):
            returns = None if rewards is None else np.add.reduceat(rewards, lasts - lengths + 1, dtype=float)
    else:
        if ids.start - _BLOCK < (oldest := int(keys.min())) and keys.max() < ids.stop:
            known, groups = np.arange(oldest, ids.stop), keys - oldest
        else:
            known, groups = np.unique(keys, return_inverse=True)
        lengths, lasts = np.bincount(groups), np.empty(len(known), np.int64)
        lasts[groups] = np.arange(len(ids))
        present = np.flatnonzero(lengths)
        keys, lengths, lasts = known[present], lengths[present], lasts[present]
        returns = None if rewards is None else np.bincount(groups, rewards)[present]
    lasts += ids.start
    # In a copy, an episode that had lost its first steps starts at a position above 0.
    expired = (keys < ids.start) | (links["position"].take(keys - ids.start, mode="clip") > 0)
    returns = np.full(len(keys), np.nan) if returns is None else returns
    return _merged([_Parts(keys, lengths, returns, lasts, _ends(steps, lasts).astype(np.int8), expired)])


def _ends(steps: Steps, lasts: Array) -> Array:
    """Indices into ENDS, for steps that are the last of their episodes."""
    names = [
        name for name in ("terminated", "truncated") if name in steps.schema and steps.schema[name].shape in ((), (1,))
    ]
    flags = {name: rows.reshape(-1) != 0 for name, rows in steps.read(lasts, (*steps.ends, *names)).items()}
    ended = ended_by(flags, steps.ends, len(lasts))
    terminated = flags["terminated"] if "terminated" in flags else ~flags.get("truncated", ~ended)
    ends = np.where(ended, 2 + terminated, 0)
    if not ended.all():
        ends[~ended] = steps.is_open(lasts[~ended])
    return ends


def ids_of(steps: Steps, step: int) -> Array | range:
    """The live ids of the episode that `step` is a live step of, or the expired first one."""
    if step >= steps.start:
        if (first := int(steps.links(np.array([step]))["episode"][0])) > step:
            raise _bad_link(steps, step)
        step = first
    parts = [np.array([step if step >= steps.start else _first_live(steps, step)])]
    for _, _, (chain,) in stretches(steps, parts[0], np.array([len(steps)])):
        chain = chain[chain >= 0]
        if (back := chain[np.diff(chain, prepend=parts[-1][-1]) <= 0]).size:
            raise _bad_link(steps, int(back[0]))
        parts.append(chain)
    ids = np.concatenate(parts)
    return range(ids[0], ids[-1] + 1) if ids[-1] - ids[0] == len(ids) - 1 else ids


def ids_before(steps: Steps, lasts: Array, lengths: Array) -> Array:
    """The ids of several episodes, one after another, given the last id and the length of each."""
    stops = lengths.cumsum()
    ids = np.full(stops[-1], -1)
    steps.require_live(lasts)
    ids[stops - 1] = lasts
    for rows, gone, chains in stretches(steps, lasts, lengths - 1, backward=True):
        back = np.arange(gone + 1, gone + 1 + chains.shape[1])
        wanted = back < lengths[rows, None]
        ids[(stops[rows, None] - 1 - back)[wanted]] = chains[wanted]
    if ids.min() < 0:
        raise NotLiveError(
            f"steps of the episode of id {lasts[stops.searchsorted(ids.argmin(), 'right')]} have expired"
        )
    return ids


def _bad_link(steps: Steps, step: int) -> DamageError:
    damage = Damage(range(step, step + 1), LINKS, f"{steps.path}/{LINKS} links a step to a later one")
    return DamageError(str(damage), [damage])


def _first_live(steps: Steps, episode: int) -> int:
    for lo in range(steps.start, steps.stop, _BLOCK):
        keys = steps.links(range(lo, min(lo + _BLOCK, steps.stop)))["episode"]
        if (found := np.flatnonzero(keys == episode)).size:
            return lo + int(found[0])
    raise NotLiveError(f"id {episode} has expired, and is the first_id of no episode that has live steps")
