"""Columns that number episodes, environments or steps. They show where episodes end, and whether rows are in order."""

import re

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from .blocks import next_values
from .names import Naming, unstored_key
from .options import Options
from .source import Source, SourceBlock

_NUMBER = r"([ _.-]?(id|idx|index|no|nr|num|number))?"
_EPISODE = re.compile(rf"(episode|traj|trajectory|rollout){_NUMBER}|(ep|demo)(?=_){_NUMBER}|ep|eps_id", re.IGNORECASE)
_STREAM = re.compile(rf"(env|environment|worker|actor|agent|run){_NUMBER}|seed", re.IGNORECASE)
_STEP = re.compile(rf"(step|time_?step|episode_step){_NUMBER}|frame_index|t", re.IGNORECASE)


class RowOrder:
    """The numbering columns of a dataset.

    Attributes
    ----------
    episode : list of str
        The fields that name the episode of a row.
    streams : list of str
        Those that name its environment, within which episodes may be numbered.
    step : str or None
        The field that counts the steps.
    keys : list of str
        `streams` and `episode`, which together tell episodes apart.
    """

    def __init__(self, rows: dict[str, Array], source: Source, naming: Naming, options: Options, *, guess: bool):
        self._options, self._is_table = options, source.is_table
        self._names = naming.array_names | {unstored_key(name): name for name in source.episode_column}
        single = [name for name, values in rows.items() if values.ndim == 1 and name in naming.array_names]
        self.episode = [unstored_key(name) for name in source.episode_column]
        self.streams: list[str] = []
        self.step: str | None = None
        self._single_steps = 0  # how often it has gone up by one
        for name in options.episode_column:
            if naming.fields.get(name, name) not in single:
                raise DatasetError(f"episode_column= names {name!r}, expected one of {single!r:.2000}")
            self.episode.append(naming.fields.get(name, name))
        if guess and not self.episode:
            self.episode = [name for name in single if _EPISODE.fullmatch(name) and _are_text_or_integers(rows[name])]
        if guess and source.is_table:
            others = [name for name in single if name not in self.episode]
            self.streams = [name for name in others if _STREAM.fullmatch(name) and _are_text_or_integers(rows[name])]
            self.step = next((name for name in others if _STEP.fullmatch(name) and rows[name].dtype.kind in "iu"), None)
        self.keys = [*self.streams, *self.episode]

    def describe(self) -> list[str]:
        signs = [f"where {self._names[name]!r} changes" for name in self.keys]
        if self.step and not self.episode:
            signs.append(f"where {self._names[self.step]!r} starts again")
        return signs

    def changes(self, block: SourceBlock, next_row: SourceBlock | None) -> Array:
        """A mask of the rows after which the episode or the environment changes."""
        changed = np.zeros(len(block.last), bool)
        for name in self.keys:
            values = block.fields[name]
            if (values != values).any():  # NaN
                raise DatasetError(f"{self._names[name]!r} has no value in some rows, expected the episode of each")
            changed |= values != next_values(name, block, next_row)
        return changed

    def goes_on(self, block: SourceBlock, next_row: SourceBlock | None) -> Array:
        """A mask of the rows after which the count of steps goes up by one. It is clear unless episodes are named."""
        if not (self.step and self.episode):
            return np.zeros(len(block.last), bool)
        return np.asarray(next_values(self.step, block, next_row) == block.fields[self.step] + 1)

    def restarts(self, block: SourceBlock, next_row: SourceBlock | None, ended: Array) -> Array:
        """A mask of the rows after which the count of steps starts again, where no other end is known."""
        if not self.step:
            return np.zeros(len(block.last), bool)
        steps, following = block.fields[self.step], next_values(self.step, block, next_row)
        falls = (following <= steps) & ~ended
        starts_again = (following <= 1) & (following != steps)
        is_wrong = falls if self.episode else falls & ~starts_again
        if is_wrong.any():
            at, name = is_wrong.argmax(), self._names[self.step]
            raise DatasetError(
                f"{name!r} goes from {steps[at]} to {following[at]} within an episode, so the rows are not in order: "
                "sort them by episode and step, or name the columns that tell episodes apart with episode_column=. If "
                "it does not count steps, give it another name with rename="
            )
        return np.asarray(falls)

    def warn_of_gaps(self, block: SourceBlock, next_row: SourceBlock | None, ended: Array) -> None:
        """Warn if the count of steps goes up by one as a rule, but jumps within an episode."""
        if not self.step:
            return
        steps, following = block.fields[self.step], next_values(self.step, block, next_row)
        jumps = (following > steps + 1) & ~ended
        self._single_steps += int(np.count_nonzero(following == steps + 1))
        if 0 < np.count_nonzero(jumps) < self._single_steps:
            at, name = jumps.argmax(), self._names[self.step]
            self._options.warn_once(
                f"{name!r} goes from {steps[at]} to {following[at]} within an episode, so rows seem to be missing, and "
                "the rows on both sides are taken for consecutive steps. To end episodes at such gaps, mark the row "
                "before each in a column, and name it with ends=",
                about="gaps",
            )

    def check(self, block: SourceBlock, next_row: SourceBlock | None, seen: set[object], is_flagged: Array) -> None:
        """Raise `DatasetError` if an episode comes back within a file. `seen` has those that have ended in it."""
        if not self.keys:
            return
        changed = self.changes(block, next_row)
        if self.episode and self._is_table and not self.step and not self._options.episode_column:
            is_split = block.last & ~changed & ~is_flagged
            is_split[-1] &= next_row is not None
            if is_split.any():
                column = self._names[self.episode[0]]
                self._options.warn_once(
                    f"a file ends with the {column!r} that the next one starts with, and they are taken for two "
                    f"episodes. To join them, pass episode_column={column!r}"
                )
        stops = np.flatnonzero(changed | block.last)
        keys = zip(*(block.fields[name][stops].tolist() for name in self.keys), strict=True)
        for at, key in zip(stops.tolist(), keys, strict=True):
            if key in seen:
                names = [self._names[name] for name in self.keys]
                raise DatasetError(
                    f"the rows of {dict(zip(names, key, strict=True))} are not together: sort the rows by {names}, and "
                    "then by step. If they are in order, and the numbers start again in another run, name the columns "
                    "that tell episodes apart with episode_column=, or the flags that end them with ends="
                )
            if block.last[at]:
                seen.clear()
            elif not is_flagged[at]:  # a number may well come back after a whole episode
                seen.add(key)


def _are_text_or_integers(values: Array) -> bool:
    """Floats count if they are whole numbers, since a column with empty cells is read as floats."""
    if values.dtype.kind == "f":
        return not (values % 1 > 0).any()
    return values.dtype.kind in "iuU" or isinstance(values[0], str)
