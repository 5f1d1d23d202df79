"""Episodes, as the links of their steps make them out."""

import numpy as np

from ..errors import DamageError, NotLiveError, SchemaError
from ..schema import Array
from ..store.layout import EPISODE, LINKS, Column
from .steps import Steps

ENDS = np.array(["cut short", "open", "truncated", "terminated"])

_BLOCK = 1 << 16


def number_field(steps: Steps, name: str, argument: str) -> None:
    field = steps.schema.get(name)
    if field is None or field.shape not in ((), (1,)) or field.dtype is None or field.dtype.kind not in "biuf":
        found = field or f"no such field among {list(steps.schema)}"
        raise SchemaError(f"got {argument}={name!r}, expected a field of one number a step, but found {found}")


def table(steps: Steps, reward: str | None) -> dict[str, Array]:
    try:
        number_field(steps, reward or "reward", "reward")
        reward = reward or "reward"
    except SchemaError:
        if reward is not None and len(steps):
            raise
        reward = None
    blocks = [
        _block(steps, range(lo, min(lo + _BLOCK, steps.stop)), reward) for lo in range(steps.start, steps.stop, _BLOCK)
    ]
    nothing = np.empty(0, np.int64)
    keys, lengths, returns, lasts, ends = map(np.concatenate, zip(*blocks, (nothing,) * 5, strict=True))
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    newest = order[np.append(firsts[1:], len(order))[: len(firsts)] - 1]
    with np.errstate(invalid="ignore"):
        summed = np.add.reduceat(returns[order].astype(float), firsts)
    return {
        "first_id": keys[newest],
        "last_id": lasts[newest],
        "length": np.add.reduceat(lengths[order], firsts),
        "return": summed,
        "end": ENDS[ends[newest]],
        "expired": keys[newest] < steps.start,
    }


def _block(steps: Steps, ids: range, reward: str | None) -> tuple[Array, ...]:
    """For each episode in `ids`: its first id, and its length, return, last id and end as far as they lie there."""
    keys = steps._column(LINKS, ids)[:, EPISODE]
    rewards = steps._column(reward, ids).reshape(-1) if reward else None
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
    return keys, lengths, np.full(len(keys), np.nan) if returns is None else returns, lasts, _ends(steps, lasts)


def _ends(steps: Steps, lasts: Array) -> Array:
    """Indices into ENDS, for steps that are the last of their episodes."""
    names = [
        name for name in ("terminated", "truncated") if name in steps.schema and steps.schema[name].shape in ((), (1,))
    ]
    flags = {name: rows.reshape(-1) != 0 for name, rows in steps._rows((*steps.ends, *names), lasts).items()}
    ended = np.logical_or.reduce([np.zeros(len(lasts), bool), *(flags[name] for name in steps.ends)])
    terminated = flags["terminated"] if "terminated" in flags else ~flags.get("truncated", ~ended)
    ends = np.where(ended, 2 + terminated, 0)
    if not ended.all():
        ends[~ended] = steps._is_open(lasts[~ended])
    return ends


def ids_of(steps: Steps, step: int) -> Array | range:
    """The live ids of the episode that `step` is a live step of, or the expired first one."""
    if step >= steps.start:
        if (first := int(steps.links(np.array([step]))["episode"][0])) > step:
            raise _bad_link(steps, step)
        step = first
    ids = np.array([step if step >= steps.start else _first_live(steps, step)])
    while True:
        chain = steps._follow(ids[-1:], min(4 * len(ids) + 64, _BLOCK), False)[0]
        if (back := chain[1:][(chain[1:] >= 0) & (chain[1:] <= chain[:-1])]).size:  # a circle would never end
            raise _bad_link(steps, int(back[0]))
        ids = np.append(ids, chain[1:][chain[1:] >= 0])
        if chain[-1] < 0:
            return range(ids[0], ids[-1] + 1) if ids[-1] - ids[0] == len(ids) - 1 else ids


def _bad_link(steps: Steps, step: int) -> DamageError:
    links: Column = steps._table.layout.stepped[LINKS]
    return links.damaged(step // links.split, "links a step to a later one", range(step, step + 1))


def _first_live(steps: Steps, episode: int) -> int:
    for lo in range(steps.start, steps.stop, _BLOCK):
        keys = steps._column(LINKS, range(lo, min(lo + _BLOCK, steps.stop)))[:, EPISODE]
        if (found := np.flatnonzero(keys == episode)).size:
            return lo + int(found[0])
    raise NotLiveError(f"id {episode} has expired, and is the first_id of no episode that has live steps")
