"""Which episodes can be compared with each other, and which of them are the best and the worst."""

import numpy as np

from .._util.arrays import Array
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..errors import NotEnoughStepsError
from ..sampling.episodes import has_ended_whole, one_axis_each
from ..sampling.table import Table, pick_rows


def is_partial(table: Table) -> Array:
    """A mask of the episodes whose length and return are not final: they are open, or their first steps are lost."""
    lacks_start = ~table["whole"] if "whole" in table else table["expired"]
    partial: Array = lacks_start | (table["end"] == "open")
    return partial


def comparable(table: Table) -> Array:
    """A mask of the complete episodes. Without any, it has those that were cut short, and failing that, all."""
    for mask in (has_ended_whole(table), ~is_partial(table)):
        if mask.any():
            return mask
    return np.ones(len(table["length"]), bool)


def ranking(table: Table) -> tuple[Array, str]:
    """The rows of the `comparable` episodes in ascending order, and the column that they are sorted by.

    That is "return", and episodes whose return is not finite are left out. If all would be, it is "length".
    """
    rows = np.flatnonzero(comparable(table))
    with_return = rows[np.isfinite(table["return"][rows])]
    rows, column = (with_return, "return") if with_return.size else (rows, "length")
    return rows[np.argsort(table[column][rows], kind="stable")], column


def find_episode(buf: ReplayBuffer, which: str) -> int:
    """The first id of the "best", "worst" or "last" of the episodes that have a live step. A complete one is preferred.

    With a history, returns count the expired steps too.
    """
    table = one_axis_each(buf.episodes(history=buf.history))
    table = pick_rows(table, table["last_id"] >= buf.start)
    if not len(table["length"]):
        raise NotEnoughStepsError(f"{buf.path} has no episode to play")
    if which == "last":
        order = np.lexsort([table["last_id"], has_ended_whole(table)])  # the last key is the primary one
    else:
        order, column = ranking(table)
        if column != "return":
            warn(f"no episode has a finite return to go by, so the {which} is chosen by its length")
    return int(table["first_id"][order[0 if which == "worst" else -1]])
