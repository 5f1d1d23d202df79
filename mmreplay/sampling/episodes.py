"""Finding episodes from the links of their steps."""

from collections.abc import Mapping

import numpy as np

from .._util.arrays import Array, as_range_if_consecutive
from ..errors import Damage, DamageError, NotLiveError, SchemaError
from ..schema.flags import Flags
from ..schema.rewards import return_width, side_by_side
from ..store.layout import LINKS
from ..store.log.parts import BLOCK_STEPS, CUT_SHORT, OPEN, Parts, flag_codes, merged, no_parts, parts_in_block
from .steps import Steps
from .walks import stretches

_MAX_UNMERGED_BLOCKS = 256


def sum_episodes(steps: Steps, ids: range, rewards: Mapping[str, tuple[int, ...]]) -> Parts:
    """The part of each episode that lies in the live `ids`, sorted by first id. `rewards` has the fields to sum.

    The steps are read in blocks. The episodes that start in a block are already in their final order, so only the
    *continuations*, which are the parts of episodes that started before their block, ever have to be sorted.
    """
    flags = Flags(steps.schema, steps.ends) if ids else Flags({}, ())
    if 0 < len(ids) <= BLOCK_STEPS:
        return _parts_in_block(steps, ids, tuple(rewards), flags)
    nothing = no_parts(return_width(rewards))
    pieces_by_column = [[column] for column in nothing]
    continuations = [nothing]  # the first item has all those that have been merged so far
    for first in range(0, len(ids), BLOCK_STEPS):
        block = ids[first : first + BLOCK_STEPS]
        parts = _parts_in_block(steps, block, tuple(rewards), flags)
        starts_here = (parts.first_ids >= block.start) & (parts.first_ids < block.stop)
        for pieces, piece in zip(pieces_by_column, parts.pick(starts_here), strict=True):
            pieces.append(piece)
        continuations.append(parts.pick(~starts_here))
        # Merging now and then bounds the memory. Doing it seldom keeps the same parts from being sorted many times.
        merged_count = len(continuations[0].first_ids)
        unmerged_count = sum(len(some.first_ids) for some in continuations[1:])
        if unmerged_count > merged_count + BLOCK_STEPS or len(continuations) > _MAX_UNMERGED_BLOCKS:
            continuations = [merged(continuations)]

    # `pop` frees the pieces of each column as soon as they are joined.
    columns = [np.concatenate(pieces_by_column.pop(0)) for _ in nothing]
    _add_continuations(columns, merged(continuations))
    return Parts(*columns)


def total_of(returns: Array) -> Array:
    """One number for each row of a column of the episode table."""
    with np.errstate(invalid="ignore"):
        total: Array = returns if returns.ndim == 1 else returns.sum(axis=tuple(range(1, returns.ndim)))
    return total


def one_axis_each(table: dict[str, Array]) -> dict[str, Array]:
    """The episode table with one axis in each column: a return that is an array becomes "return/0"... and a total."""
    flat = {}
    for name, column in table.items():
        flat[name] = total_of(column)
        if column.ndim > 1:
            flat.update({f"{name}/{at}": column[:, *index] for at, index in enumerate(np.ndindex(column.shape[1:]))})
    return flat


def has_ended_whole(table: dict[str, Array]) -> Array:
    """A mask of the episodes in the episode table that a flag or labels have ended, and whose steps all count."""
    is_whole = table["whole"] if "whole" in table else ~table["expired"]
    complete: Array = np.isin(table["end"], ["terminated", "truncated", "finished"]) & is_whole
    return complete


def _add_continuations(columns: list[Array], continuations: Parts) -> None:
    """Add merged continuations to the episodes in `columns`, which are those of a sorted `Parts`, in place."""
    episodes = Parts(*columns)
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


def _parts_in_block(steps: Steps, ids: range, reward_names: tuple[str, ...], flags: Flags) -> Parts:
    links = steps.links(ids)
    rewards = side_by_side(steps.read(ids, reward_names).values()) if reward_names else None
    parts = parts_in_block(ids, links["episode"], links["position"], rewards)
    return parts._replace(end_codes=end_codes(steps, parts.last_ids, flags))


def end_codes(steps: Steps, last_ids: Array, flags: Flags) -> Array:
    """Find how the episodes whose last steps are `last_ids` have ended, as indices into `ENDS`, labels aside."""
    codes = flag_codes(flags, steps.read(last_ids, flags.fields), len(last_ids))
    if (unflagged := codes == CUT_SHORT).any():
        codes[unflagged] = np.where(steps.is_open(last_ids[unflagged]), OPEN, CUT_SHORT)
    return codes


def are_open(steps: Steps, last_ids: Array, flags: Flags) -> Array:
    """A mask of the episodes that may still go on, given their newest steps."""
    is_open: Array = end_codes(steps, last_ids, flags) == OPEN
    return is_open


def require_first_ids(steps: Steps, ids: Array, taker: str) -> None:
    """Raise `SchemaError` unless each of these live ids starts an episode. `taker` names what was given them."""
    episodes = steps.links(ids)["episode"]
    if (episodes != ids).any():
        wrong = (episodes != ids).argmax()
        raise SchemaError(
            f"{taker} got the id {ids[wrong]}, which starts no episode of {steps.path}: it is a step of the "
            f'episode {episodes[wrong]}. Expected values of the column "first_id" of episodes()'
        )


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
    return as_range_if_consecutive(np.concatenate(pieces))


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
    for first in range(steps.start, steps.stop, BLOCK_STEPS):
        episode_of_step = steps.links(range(first, min(first + BLOCK_STEPS, steps.stop)))["episode"]
        offsets = np.flatnonzero(episode_of_step == first_id)
        if offsets.size:
            return first + int(offsets[0])
    raise NotLiveError(f"id {first_id} has expired, and is not the first_id of any episode that has live steps")
