"""Finding episodes from the links of their steps."""

import math
from typing import NamedTuple

import numpy as np

from ..errors import Damage, DamageError, NotLiveError, SchemaError
from ..schema.field import Array
from ..schema.flags import Flags
from ..schema.kinds import kind_of
from ..schema.meanings import find_reward
from ..store.layout import LINKS
from .rewards import reward_fields
from .steps import Steps
from .walks import stretches

ENDS = np.array(["cut short", "open", "truncated", "terminated"])
"""The values of the episode table's column "end". `_end_codes` relies on their order."""
_CUT_SHORT = 0
_OPEN = 1
_TRUNCATED = 2

_BLOCK_STEPS = 1 << 16  # links are read this many at a time
_MAX_UNMERGED_BLOCKS = 256
_MAX_REWARDS = 256  # of one step
_LONG_RUN = 8  # if runs of one episode's steps are longer than this on average, they are summed run by run


class _Parts(NamedTuple):
    """Episodes, or parts of episodes. Each array has an entry for each part."""

    first_ids: Array
    """The id of the first step of the part's episode, which need not be in the part or be live."""
    lengths: Array
    returns: Array
    """It has a second axis if a step has several rewards."""
    last_ids: Array
    """The id of the part's last step."""
    end_codes: Array
    """An index into `ENDS`, which is right if the part is the last of its episode."""
    expired: Array
    """Whether the episode's first step is missing from the block of steps in which the part was found."""

    def pick(self, index: Array) -> "_Parts":
        """The parts that a mask or an array of indices picks."""
        return _Parts(*(column[index] for column in self))


_NO_PARTS = _Parts(*(np.empty(0, dtype) for dtype in (np.int64, np.int64, float, np.int64, np.int8, bool)))


def table(steps: Steps, reward: str | None) -> dict[str, Array]:
    """Make the episode table, as `ReplayBuffer.episodes` describes it.

    The steps are read in blocks. The episodes that start in a block are already in their final order, so only the
    *continuations*, which are the parts of episodes that started before their block, ever have to be sorted.
    """
    rewards = _rewards_to_sum(steps, reward)
    flags = Flags(steps.schema, steps.ends) if len(steps) else Flags({}, ())
    width = sum(math.prod(kind_of(steps.schema[name]).shape) for name in rewards)
    no_parts = _NO_PARTS._replace(returns=np.empty((0, width))) if width > 1 else _NO_PARTS
    pieces_by_column = [[column] for column in no_parts]
    continuations = [no_parts]  # the first item has all those that have been merged so far
    for first in range(steps.start, steps.stop, _BLOCK_STEPS):
        ids = range(first, min(first + _BLOCK_STEPS, steps.stop))
        parts = _parts_in_block(steps, ids, rewards, flags)
        starts_here = (parts.first_ids >= ids.start) & (parts.first_ids < ids.stop)
        for pieces, piece in zip(pieces_by_column, parts.pick(starts_here), strict=True):
            pieces.append(piece)
        continuations.append(parts.pick(~starts_here))
        # Merging now and then bounds the memory. Doing it seldom keeps the same parts from being sorted many times.
        merged_count = len(continuations[0].first_ids)
        unmerged_count = sum(len(some.first_ids) for some in continuations[1:])
        if unmerged_count > merged_count + _BLOCK_STEPS or len(continuations) > _MAX_UNMERGED_BLOCKS:
            continuations = [_merged(continuations)]

    # `pop` frees the pieces of each column as soon as they are joined.
    columns = [np.concatenate(pieces_by_column.pop(0)) for _ in _NO_PARTS]
    _add_continuations(columns, _merged(continuations))
    episodes = _Parts(*columns)
    return {
        "first_id": episodes.first_ids,
        "last_id": episodes.last_ids,
        "length": episodes.lengths,
        **_return_columns(steps, reward, rewards, episodes.returns),
        "end": ENDS[episodes.end_codes],
        "expired": episodes.expired,
    }


def _rewards_to_sum(steps: Steps, reward: str | None) -> tuple[str, ...]:
    """The fields whose sums are the returns. Only a `reward` that the user has named must be usable."""
    names = reward_fields(steps, reward) if len(steps) else ()
    kinds = [kind_of(steps.schema[name]) for name in names]
    if kinds and all(kind.is_real for kind in kinds) and sum(math.prod(kind.shape) for kind in kinds) <= _MAX_REWARDS:
        return names
    if reward is not None and len(steps):
        found = steps.schema.get(reward) or f"no such field among {list(steps.schema)}"
        raise SchemaError(
            f"got reward={reward!r}, expected a field or a group with 1 to {_MAX_REWARDS} real numbers for each step, "
            f"but found {found}"
        )
    return ()


def _read_rewards(steps: Steps, ids: range, names: tuple[str, ...]) -> Array:
    """A reward for each step, or a row of them if there are several."""
    columns = [rows.reshape(len(ids), -1) for rows in steps.read(ids, names).values()]
    rewards = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1, dtype=float)
    return rewards[:, 0] if rewards.shape[1] == 1 else rewards


def _return_columns(steps: Steps, reward: str | None, names: tuple[str, ...], returns: Array) -> dict[str, Array]:
    """The columns for the sums of the fields `names`. A group has one for each member, and their total as "return"."""
    group = reward or find_reward(steps.schema) or ""
    by_value = returns[:, None] if returns.ndim == 1 else returns
    columns, first = {"return": _total(returns)}, 0
    for name in names:
        kind = kind_of(steps.schema[name])
        shape = () if kind.is_single_number else kind.shape
        stop = first + math.prod(shape)
        columns[f"return{name.removeprefix(group)}"] = by_value[:, first:stop].reshape(len(returns), *shape)
        first = stop
    return columns


def _total(returns: Array) -> Array:
    with np.errstate(invalid="ignore"):
        total: Array = returns if returns.ndim == 1 else returns.sum(axis=tuple(range(1, returns.ndim)))
    return total


def one_axis_each(table: dict[str, Array]) -> dict[str, Array]:
    """The episode table with one axis in each column: a return that is an array becomes "return/0"... and a total."""
    flat = {}
    for name, column in table.items():
        flat[name] = _total(column)
        if column.ndim > 1:
            flat.update({f"{name}/{at}": column[:, *index] for at, index in enumerate(np.ndindex(column.shape[1:]))})
    return flat


def is_complete(table: dict[str, Array]) -> Array:
    """A mask of the episodes in the episode table that a flag has ended, and that have lost no steps."""
    complete: Array = np.isin(table["end"], ["terminated", "truncated"]) & ~table["expired"]
    return complete


def _merged(several: list[_Parts]) -> _Parts:
    """Join the parts of each episode, which must be given oldest first. The result is sorted by first id."""
    parts = _Parts(*map(np.concatenate, zip(*several, strict=True)))
    if (parts.first_ids[1:] > parts.first_ids[:-1]).all():
        return parts
    parts = parts.pick(np.argsort(parts.first_ids, kind="stable"))
    first_parts = np.flatnonzero(np.append(True, parts.first_ids[1:] != parts.first_ids[:-1]))
    last_parts = np.append(first_parts[1:], len(parts.first_ids)) - 1
    lengths = np.add.reduceat(parts.lengths, first_parts)
    with np.errstate(invalid="ignore"):  # infinite rewards of both signs add up to NaN
        returns = np.add.reduceat(parts.returns, first_parts)
    return parts.pick(last_parts)._replace(lengths=lengths, returns=returns)


def _add_continuations(columns: list[Array], continuations: _Parts) -> None:
    """Add merged continuations to the episodes in `columns`, which are those of a sorted `_Parts`, in place."""
    episodes = _Parts(*columns)
    positions = episodes.first_ids.searchsorted(continuations.first_ids)
    is_listed = positions < len(episodes.first_ids)
    is_listed[is_listed] = episodes.first_ids[positions[is_listed]] == continuations.first_ids[is_listed]
    targets = positions[is_listed]
    listed = continuations.pick(is_listed)
    episodes.lengths[targets] += listed.lengths
    with np.errstate(invalid="ignore"):
        episodes.returns[targets] += listed.returns
    episodes.last_ids[targets] = listed.last_ids
    episodes.end_codes[targets] = listed.end_codes
    del episodes  # so that each old column is freed as soon as it is replaced below
    if not is_listed.all():  # an episode whose first step has expired has nothing but continuations
        for number, values in enumerate(continuations.pick(~is_listed)):
            columns[number] = np.insert(columns[number], positions[~is_listed], values, axis=0)


def _parts_in_block(steps: Steps, ids: range, reward_names: tuple[str, ...], flags: Flags) -> _Parts:
    """The part of each episode that lies in `ids`, sorted by first id. Without rewards, the returns are NaN."""
    links = steps.links(ids)
    episode_of_step = links["episode"]
    rewards = _read_rewards(steps, ids, reward_names) if reward_names else None
    returns = None
    # A *run* is a series of consecutive steps of one episode. Offsets count from the start of the block.
    last_offsets = np.append(np.flatnonzero(episode_of_step[1:] != episode_of_step[:-1]), len(ids) - 1)
    if len(last_offsets) < len(ids) // _LONG_RUN:
        # Make a part of each run. `_merged` joins those of the same episode.
        first_ids = episode_of_step[last_offsets]
        lengths = np.diff(last_offsets, prepend=-1)
        if rewards is not None:
            with np.errstate(invalid="ignore"):
                returns = np.add.reduceat(rewards, last_offsets - lengths + 1, dtype=float)
    else:
        # Streams are interleaved or episodes are short, so count the steps into a bin for each episode.
        oldest = int(episode_of_step.min())
        if ids.start - _BLOCK_STEPS < oldest and episode_of_step.max() < ids.stop:
            # The first ids are close together, so a bin for every id is cheaper than the sort in `np.unique`.
            first_id_of_bin = np.arange(oldest, ids.stop)
            bin_of_step = episode_of_step - oldest
        else:
            first_id_of_bin, bin_of_step = np.unique(episode_of_step, return_inverse=True)
        lengths = np.bincount(bin_of_step)
        last_offsets = np.empty(len(first_id_of_bin), np.int64)
        last_offsets[bin_of_step] = np.arange(len(ids))  # where a bin repeats, the last assignment stays
        used_bins = np.flatnonzero(lengths)
        first_ids, lengths, last_offsets = first_id_of_bin[used_bins], lengths[used_bins], last_offsets[used_bins]
        if rewards is not None and rewards.ndim == 1:
            returns = np.bincount(bin_of_step, rewards)[used_bins]
        elif rewards is not None:
            returns = np.stack([np.bincount(bin_of_step, column)[used_bins] for column in rewards.T], axis=1)
    if returns is None:
        returns = np.full(len(first_ids), np.nan)
    last_ids = last_offsets + ids.start
    # In a copy, an episode that had lost its first steps starts at a position above 0.
    first_positions = links["position"].take(first_ids - ids.start, mode="clip")
    expired = (first_ids < ids.start) | (first_positions > 0)
    end_codes = _end_codes(steps, last_ids, flags).astype(np.int8)
    return _merged([_Parts(first_ids, lengths, returns, last_ids, end_codes, expired)])


def _end_codes(steps: Steps, last_ids: Array, flags: Flags) -> Array:
    """Find how the episodes whose last steps are `last_ids` have ended, as indices into `ENDS`."""
    rows = steps.read(last_ids, flags.fields)
    ended, terminated = flags.ended(rows, len(last_ids)), flags.terminated(rows, len(last_ids))
    codes = np.where(ended, _TRUNCATED + terminated, _CUT_SHORT)  # "terminated" comes right after "truncated"
    if not ended.all():
        codes[~ended] = steps.is_open(last_ids[~ended])  # false is 0, "cut short", and true is 1, "open"
    return codes


def are_open(steps: Steps, last_ids: Array, flags: Flags) -> Array:
    """A mask of the episodes that may still go on, given their newest steps."""
    is_open: Array = _end_codes(steps, last_ids, flags) == _OPEN
    return is_open


def ids_of(steps: Steps, step: int) -> Array | range:
    """The live ids of one episode, in order. They are a range if they are consecutive.

    `step` is the id of one of the episode's live steps, or its first id, which may have expired. Raises `NotLiveError`
    if there is no such episode, and `DamageError` if its links are out of order.
    """
    first_id = step
    if step >= steps.start:
        first_id = int(steps.links(np.array([step]))["episode"][0])
        if first_id > step:
            raise _link_error(steps, step)
    oldest_live_id = first_id if first_id >= steps.start else _oldest_live_id(steps, first_id)
    pieces = [np.array([oldest_live_id])]
    for _, _, (chain,) in stretches(steps, pieces[0], np.array([len(steps)])):
        chain = chain[chain >= 0]
        out_of_order = chain[np.diff(chain, prepend=pieces[-1][-1]) <= 0]
        if out_of_order.size:
            raise _link_error(steps, int(out_of_order[0]))
        pieces.append(chain)
    ids = np.concatenate(pieces)
    are_consecutive = ids[-1] - ids[0] == len(ids) - 1
    return range(ids[0], ids[-1] + 1) if are_consecutive else ids


def ids_before(steps: Steps, lasts: Array, lengths: Array) -> Array:
    """The ids of several episodes, one episode after another, given the last id and the length of each.

    Raises `NotLiveError` if any of those steps has expired.
    """
    stops = lengths.cumsum()
    ids = np.full(stops[-1], -1)
    steps.require_live(lasts)
    ids[stops - 1] = lasts
    for episodes, followed, chains in stretches(steps, lasts, lengths - 1, backward=True):
        steps_back = np.arange(followed + 1, followed + 1 + chains.shape[1])
        wanted = steps_back < lengths[episodes, None]
        positions = stops[episodes, None] - 1 - steps_back
        ids[positions[wanted]] = chains[wanted]
    if ids.min() < 0:
        last_id = lasts[stops.searchsorted(ids.argmin(), "right")]
        raise NotLiveError(f"some steps of the episode whose last id is {last_id} have expired")
    return ids


def _link_error(steps: Steps, step: int) -> DamageError:
    """The error for a step whose link names a later step as an earlier one."""
    damage = Damage(range(step, step + 1), LINKS, f"{steps.path}/{LINKS} links a step to a later one")
    return DamageError(str(damage), [damage])


def _oldest_live_id(steps: Steps, first_id: int) -> int:
    """Search the links for the oldest live step of an episode whose first step has expired."""
    for first in range(steps.start, steps.stop, _BLOCK_STEPS):
        episode_of_step = steps.links(range(first, min(first + _BLOCK_STEPS, steps.stop)))["episode"]
        offsets = np.flatnonzero(episode_of_step == first_id)
        if offsets.size:
            return first + int(offsets[0])
    raise NotLiveError(f"id {first_id} has expired, and is not the first_id of any episode that has live steps")
