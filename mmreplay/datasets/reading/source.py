"""What the reader of a format returns: the dataset's rows, in its own names and alignment."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Array
from ...schema.field import Field
from ..marker import Marker

FOLLOWING = " (next row)"
"""An array that has a final observation is read as two. This suffix names the one that starts at its second row."""


class SourceArray(NamedTuple):
    """An array in a file, which is read a part at a time."""

    shape: tuple[int, ...]
    itemsize: int
    read: Callable[[int, int], Array]
    """`read(lo, hi)` returns the rows from `lo` up to `hi`. Going back may be slow."""

    @staticmethod
    def of(rows: Array) -> "SourceArray":
        """For an array that is in memory, or mapped."""
        return SourceArray(rows.shape, rows.itemsize, lambda lo, hi: rows[lo:hi])

    def part(self, first: int, stop: int) -> "SourceArray":
        """The rows from `first` up to `stop`."""
        shape = (stop - first, *self.shape[1:])
        return SourceArray(shape, self.itemsize, lambda lo, hi: self.read(first + lo, first + hi))

    def whole(self) -> Array:
        return self.read(0, self.shape[0])


class SourceBlock(NamedTuple):
    """Consecutive rows of a dataset."""

    fields: dict[str, Array]
    """An image may be the bytes of its file, or a frame of a video. A ragged row is an array in an object array."""
    last: Array
    """A mask of the rows after which the format itself shows a break: the end of an episode, a stream or a file."""
    facts: Array | None = None
    """For each row, a dict of what is known about its episode, or None."""
    origin: str = ""
    """The file or episode that the first row is from, for messages."""

    def cut(self, part: slice | Array) -> "SourceBlock":
        """The block of the rows that `part` picks."""
        fields = {name: rows[part] for name, rows in self.fields.items()}
        return SourceBlock(fields, self.last[part], None if self.facts is None else self.facts[part], self.origin)

    def nan_rows(self, names: Sequence[str]) -> Array:
        """A mask of the rows in which these fields are all NaN, as empty cells are. It is clear if there are none."""
        is_nan = np.full(len(self.last), bool(names))
        for values in (self.fields[name] for name in names):
            is_nan &= values.dtype.kind == "f" and np.isnan(values).reshape(len(values), -1).all(axis=1)
        return is_nan


@dataclass
class Source:
    """A dataset that is open for reading."""

    blocks: Iterator[SourceBlock]
    total: int | None = None
    """About how many steps there are, if that is known."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """The notes for the new store."""

    # Names

    marker: Marker | None = None
    """The description that an export has left. With one, nothing is guessed, changed or derived."""
    name_of: Callable[[str], str] | None = None
    """The field for an array, if the format fixes its names and shapes. By default they are guessed and tidied."""
    state_is_obs: bool = True
    """Whether an array named "state" may be taken for `obs`."""
    schema: dict[str, Field] = field(default_factory=dict)
    """The fields to declare, where the rows alone would suggest wrong ones. They go by the names of their arrays."""
    label_columns: Mapping[str, str] = field(default_factory=dict)
    """The arrays that are no fields, but have a label at each row, and the names of those labels."""

    # Ends

    episodes: str | None = None
    """Where episodes end, in words, if `SourceBlock.last` marks all ends. None if the arrays have to show them."""
    breaks: str = "the end of each file"
    """Without `episodes`: what `SourceBlock.last` marks, in words."""
    may_continue: bool = False
    """Whether an episode goes on past such a break, if the arrays show that it does."""
    flags_may_repeat: bool = True
    """With `episodes`: whether end flags are known to be set within episodes too, so that no warning is due."""
    omits_flags: bool = False
    """Whether an environment may have been reset with no flag, even though there are flags for both kinds of end."""
    finished: bool = False
    """Whether an episode that no flag ends counts as "finished", and not as "cut short"."""
    episode_column: Sequence[str] = ()
    """Arrays that are no fields, and whose values change where an episode ends."""
    is_table: bool = False
    """Whether it is a table, whose rows may be in any order, and whose lists may vary in length."""
    is_quick_to_reread: bool = False
    """Whether a first pass may look for time-outs, so that a store gets the field `truncated` only if it needs it."""

    # Alignment

    alignment: str | None = "step"
    """One of `options.ALIGNMENTS`, or None if the arrays have to show it."""
    final_flag: str | None = None
    """The array that marks final rows. A last row in which it is not set is a step. It is read even if excluded."""
    with_action: Collection[str] = ()
    """Other arrays that belong to the row's action, and not to its observation."""
    has_next_of_obs_only: bool = False
    """Whether only the observation of a final row means anything, so that no other field gets a "next_" field."""
    derive_next: bool = True
    """Whether to make `next_obs` from `obs`, if the dataset has none."""

    # Images

    image_codecs: Mapping[str, str | None] = field(default_factory=dict)
    """The codec for an array of image files or frames. By default JPEG files stay as they are, and others get zstd."""
