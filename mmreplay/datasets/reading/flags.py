"""The arrays of a dataset that flag the last row of an episode."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from ...schema.meanings import is_opposite_of_done, meaning_of
from ..marker import FLAGS
from .names import Naming, as_flag
from .source import SourceBlock


class EndFlags(NamedTuple):
    """Some fields that flag ends."""

    naming: Naming
    set_at_ends: Sequence[str] = ()
    not_done: str | None = None
    """A field that is zero at the ends, and one elsewhere."""

    def flagged(self, block: SourceBlock) -> Array:
        """A mask of the rows that any of them flags."""
        flagged = np.zeros(len(block.last), bool)
        for name in self.set_at_ends:
            flagged |= as_flag(self.naming.array_names[name], block.fields[name])
        if self.not_done:
            flagged |= ~as_flag(self.not_done, block.fields[self.not_done])
        return flagged


def named_flags(names: Iterable[str], naming: Naming) -> EndFlags:
    """The flags that `ends=` names, as arrays or as fields. "next_obs" there is no flag."""
    fields = []
    for name in names:
        if name == "next_obs":
            continue
        if name not in naming.array_names and name not in naming.fields:
            raise DatasetError(f"ends= names {name!r}, expected some of {list(naming.array_names)!r:.2000}")
        fields.append(naming.fields.get(name, name))
    return EndFlags(naming, fields)


def usual_flags(rows: dict[str, Array], naming: Naming) -> EndFlags:
    """The flags that have usual names."""
    not_done = None if "terminated" in rows else next(filter(is_opposite_of_done, single_numbers(rows)), None)
    return EndFlags(naming, [*(name for name in FLAGS if name in rows), *done_flags(rows)], not_done)


def done_flags(rows: dict[str, Array]) -> list[str]:
    """The fields that flag an end of either kind, without saying which."""
    names = [name for name in single_numbers(rows) if meaning_of(name) == "done" or name == "dones_float"]
    return [name for name in names if np.isin(rows[name], (0, 1)).all()]


def single_numbers(rows: dict[str, Array]) -> list[str]:
    """The fields outside groups that have one number in each row."""
    return [
        name
        for name, values in rows.items()
        if "/" not in name and values.size == len(values) and values.dtype.kind in "biuf"
    ]
