"""Finding the episodes of a damaged store that the damage does not touch."""

from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..errors import DamageError
from ..schema.flags import Flags
from ..schema.names import flatten
from ..store.layout import NEXT, PRIORITY

_BLOCK_STEPS = 1 << 16
_MOST_LISTED = 1000  # in each list of the report, which has to fit in the notes
_LOSSES = {
    "labels": "any episodes that were hidden are visible in it",
    "history": "it has no record of the episodes that have expired",
}


class _Parts(NamedTuple):
    """Parts of episodes. Each member has a value for each part."""

    first_id: Array
    """The id of the first step of the whole episode."""
    last_id: Array
    """The id of the part's newest step."""
    last_position: Array
    """The position of that step in the episode."""
    first_position: Array
    """The position of the episode's oldest live step, or -1 if that step is not in the part."""
    has_end_flag: Array
    """Whether an end flag is set on a step of the part."""
    length: Array
    """The number of steps in the part."""


def find_sound_episodes(
    buf: ReplayBuffer, progress: bool | None
) -> tuple[list[range], dict[str, Array], dict[str, Any], set[str | None]]:
    """Verify the store, and find the episodes that have no damaged step.

    The episode of a damaged step is not known. So an episode is also left out if it might continue into the damage: no
    flag ends it, its writer is not seen to start another, and there is damage after it.

    Returns
    -------
    runs : list of range
        The live ids that are not damaged.
    table : dict of ndarray
        The columns "first_id", "last_id" and "length" of the episode table, for the sound episodes.
    report : dict
        What was damaged and what is left out, for `attrs["salvage"]`.
    damaged_logs : set of str
        "labels" and "history", if they are damaged.
    """
    ids = buf.ids
    damage = []
    try:
        buf.verify(progress=progress)
    except DamageError as error:
        damage = error.damage
    # A copy makes its own links to next steps, and can do without priorities.
    damaged_ids = [found.ids for found in damage if found.ids and found.field not in (NEXT, PRIORITY)]
    runs = _runs_between(ids, damaged_ids)
    episodes, before_episodes = _scan(buf, runs, ids.start)

    has_start = episodes.first_position >= 0
    has_no_gap = episodes.length == episodes.last_position - episodes.first_position + 1
    is_after_damage = episodes.last_id >= max((span.stop for span in damaged_ids), default=0)
    has_end = episodes.has_end_flag | is_after_damage | np.isin(episodes.last_id, before_episodes)
    sound = has_start & has_no_gap & has_end

    table = {"first_id": episodes.first_id[sound], "last_id": episodes.last_id[sound], "length": episodes.length[sound]}
    report = {
        "damage": [str(found) for found in damage[:_MOST_LISTED]],
        "episodes_left_out": episodes.first_id[~sound][:_MOST_LISTED].tolist(),
        "steps_left_out": len(ids) - int(table["length"].sum()),
    }
    damaged_logs = {found.field for found in damage if not found.ids}
    for log, loss in _LOSSES.items():
        if log in damaged_logs:
            warn(f"the copy of {buf.path} leaves out the damaged {log}, so {loss}")
    return runs, table, report, damaged_logs


def _runs_between(ids: range, gaps: list[range]) -> list[range]:
    """The runs of `ids` that are in none of `gaps`, which are sorted by their starts and may overlap."""
    runs = []
    start = ids.start
    for gap in [*gaps, range(ids.stop, ids.stop)]:
        stop = min(gap.start, ids.stop)
        if start < stop:
            runs.append(range(start, stop))
        start = max(start, gap.stop)
    return runs


def _scan(buf: ReplayBuffer, runs: list[range], oldest_id: int) -> tuple[_Parts, Array]:
    """Return the part of each episode that lies in `runs`, and the steps after which a writer started an episode."""
    empty = np.empty(0, np.int64)
    parts = [_Parts(empty, empty, empty, empty, np.empty(0, bool), empty)]  # in case there are no runs
    before_episodes = [empty]
    for run in runs:
        for lo in range(0, len(run), _BLOCK_STEPS):
            block = run[lo : lo + _BLOCK_STEPS]
            links = buf.links(block)
            starts_episode = links["position"] == 0
            is_oldest_live = starts_episode | (links["prev"] < oldest_id)
            single_steps = _Parts(
                first_id=links["episode"],
                last_id=np.arange(block.start, block.stop),
                last_position=links["position"],
                first_position=np.where(is_oldest_live, links["position"], -1),
                has_end_flag=_has_end_flag(buf, block),
                length=np.ones(len(block), np.int64),
            )
            parts.append(_join_by_episode(single_steps))
            before_episodes.append(links["prev"][starts_episode])
    all_parts = _Parts(*map(np.concatenate, zip(*parts, strict=True)))
    return _join_by_episode(all_parts), np.concatenate(before_episodes)


def _has_end_flag(buf: ReplayBuffer, ids: range) -> Array:
    flags = Flags(buf.schema, buf.ends or ())
    return flags.ended(flatten(buf.get(ids, fields=flags.end_fields)), len(ids))


def _join_by_episode(parts: _Parts) -> _Parts:
    """Join the parts of each episode into one. The result is sorted by `first_id`."""
    order = np.argsort(parts.first_id, kind="stable")
    starts = np.flatnonzero(np.diff(parts.first_id[order], prepend=-1))

    def greatest(values: Array) -> Array:
        return np.maximum.reduceat(values[order], starts)

    return _Parts(
        first_id=greatest(parts.first_id),
        last_id=greatest(parts.last_id),
        last_position=greatest(parts.last_position),
        first_position=greatest(parts.first_position),
        has_end_flag=greatest(parts.has_end_flag),
        length=np.add.reduceat(parts.length[order], starts),
    )
