"""What defines a subset: plain values that pickle, each of which says yes or no to an episode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from .._util.arrays import Array, is_among
from ..errors import SchemaError
from ..schema.labels import HISTORY_COLUMNS
from ..schema.values import as_array
from .table import Table, pick_rows


@dataclass(frozen=True, eq=False)
class Listed:
    """The episodes with these first ids, which are sorted."""

    first_ids: Array

    def has(self, episodes: Array) -> Array:
        return is_among(episodes, self.first_ids)


@dataclass(frozen=True)
class Side:
    """One side of a holdout. It goes by a hash of the first id, which must stay the same in every release."""

    fraction: float
    key: int
    is_held_out: bool

    def has(self, episodes: Array) -> Array:
        mixed = episodes.astype(np.uint64) * 0x9E3779B97F4A7C15 + np.uint64(self.key)  # SplitMix64
        mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
        mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
        is_below: Array = (mixed ^ (mixed >> 31)) >> 11 < int(self.fraction * 2**53)
        return is_below if self.is_held_out else ~is_below


class _Columns(dict[str, Array]):
    def __missing__(self, name: str) -> NoReturn:
        mend = f"To use a label before any episode has it, declare it with no ids, as in buf.label([], {name}=False)"
        if name in HISTORY_COLUMNS:
            mend = "A rule gets no column of the history, so pass first ids from episodes(history=True) instead"
        raise SchemaError(f"the subset's rule asked for the column {name!r}, expected one of {list(self)}. {mend}")


@dataclass(frozen=True)
class Rule:
    """The episodes that have ended, and for whose row of the episode table a user's function gives true."""

    function: Callable[[Table], npt.ArrayLike]

    def judge(self, table: Table) -> Array:
        verdicts: Array = table["end"] != "open"
        if count := np.count_nonzero(verdicts):
            # The function gets copies, which it may change.
            mask = as_array("rule", self.function(_Columns(pick_rows(table, verdicts))))
            if mask.dtype != bool or mask.shape != (count,):
                raise ValueError(
                    f"the subset's rule gave {mask.dtype} of shape {mask.shape}, expected a bool for each of {count} "
                    "episodes"
                )
            verdicts[verdicts] = mask
        return verdicts


Choice = Listed | Side | Rule


class Choices:
    """The episodes that pass all of `parts`. A reader keeps what it has found out for as long as this object exists."""

    def __init__(self, *parts: Choice) -> None:
        self.parts = parts

    def pick(self, table: Table) -> Table:
        """Judge the rows of a table as they are, without what a reader has kept."""
        for part in self.parts:
            table = pick_rows(table, part.judge(table) if isinstance(part, Rule) else part.has(table["first_id"]))
        return table


NO_CHOICES = Choices()
