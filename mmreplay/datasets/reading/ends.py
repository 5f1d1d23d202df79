"""Finding where a dataset's episodes end."""

from collections.abc import Iterator

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from ...schema.meanings import hints_at_ends
from ..marker import FLAGS
from .blocks import next_values, with_next_row
from .flags import EndFlags, done_flags, named_flags, single_numbers, usual_flags
from .flat_names import in_group
from .names import Naming, as_flag, is_from_done
from .options import Options
from .order import RowOrder
from .source import FOLLOWING, Source, SourceBlock

_D3RLPY_ENDS = "episode_terminals"  # it flags the last step of every episode, however that ended
_STARTS = ("is_first", "episode_start", "episode_starts", "step_type")
_ROUNDING = 2e-4  # two copies of an observation may have been written with different numbers of digits
_LONGEST_UNMARKED = 1000  # the usual time limit: more steps with no end are probably several episodes


class Ends:
    """The signs of an end that a dataset has, judged by its first block.

    One sign is a *jump*: a row whose `next_obs` is not the `obs` of the row after it.

    Attributes
    ----------
    done : list of str
        The fields that flag an end, and do not say whether the episode terminated.
    starts : str or None
        The field that shows the first row of an episode.
    order : RowOrder
        The columns that number the episodes and their steps.
    """

    def __init__(self, first: SourceBlock, source: Source, naming: Naming, options: Options) -> None:
        self._source, self._options, self._array_names = source, options, naming.array_names
        rows = first.fields
        self.done: list[str] = []
        self.starts: str | None = None
        self._flags = EndFlags(naming)
        self._ends_at_jumps = self._warns_of_jumps = False
        longer = [name.removesuffix(FOLLOWING) for name in naming.fields if name.endswith(FOLLOWING)]
        self._with_final_obs = longer[0] if longer else None  # an array that has a row more than the others

        must_guess = not source.episodes and not source.marker and options.ends is None
        has_flags = any(name in FLAGS or name == _D3RLPY_ENDS for name in rows)
        self.order = RowOrder(rows, source, naming, options, guess=must_guess and (source.is_table or not has_flags))
        # If the format or a column tells the episodes apart, flags only say how they ended.
        self._are_known = bool(source.episodes or self.order.episode) and options.ends is None

        if options.ends is not None:
            self._flags = named_flags(options.ends, naming)
            self._ends_at_jumps = "next_obs" in options.ends
            if self._ends_at_jumps and not self._can_find_jumps(rows):
                raise DatasetError("ends= names 'next_obs', but it has no next observations in the form of its obs")
        elif source.marker and not source.episodes:
            self._flags = EndFlags(naming, [name for name in FLAGS if name in rows])
        elif must_guess and _D3RLPY_ENDS in rows:
            self.done = [_D3RLPY_ENDS]
            self._flags = EndFlags(naming, self.done)
        elif must_guess:
            self._guess_signs(first, naming)

    def _guess_signs(self, first: SourceBlock, naming: Naming) -> None:
        rows = first.fields
        self.done = done_flags(rows)
        self.starts = next((name for name in single_numbers(rows) if name.lower() in _STARTS), None)
        if self._are_known:
            return
        self._flags = usual_flags(rows, naming)
        if self._can_find_jumps(rows) and self._jumps_are_rare(first):
            flags_time_outs = "truncated" in rows or bool(self.done)
            self._ends_at_jumps = self._source.omits_flags or not flags_time_outs
            self._warns_of_jumps = not self._ends_at_jumps
        has_signs = self.flags or self._flags.not_done or self.starts or self._ends_at_jumps or self.order.step
        hints = [name for name in single_numbers(rows) if hints_at_ends(name) and name != "discount"]
        if hints and not has_signs and self._options.episode_length is None:
            self._options.warn_once(
                f"{hints[0]!r} may show where episodes end, but is not used. Rename it to 'terminated' with rename= if "
                "it is set at the ends, or to 'not_done' if it is zero there"
            )

    def _can_find_jumps(self, rows: dict[str, Array]) -> bool:
        """Whether the dataset has a `next_obs` of its own, for each part of `obs`."""
        names = in_group(rows, "obs")
        is_own = all(f"next_{name}" in self._array_names for name in names) and not self._with_final_obs
        return bool(names) and is_own and all(rows[f"next_{name}"].shape == rows[name].shape for name in names)

    def _jumps_are_rare(self, first: SourceBlock) -> bool:
        """Whether most steps lead to the next row. If not, the rows may be shuffled, or `next_obs` may be scaled."""
        goes_on = ~(self._flags.flagged(first) | first.last)[:-1]
        if 2 * (_jumps(first, None)[:-1] & goes_on).sum() <= goes_on.sum():
            return True
        if "truncated" not in first.fields:
            self._options.warn_once(
                "next_obs is mostly not the obs of the next row, so the rows may not be in order, and episodes may "
                "be joined. If the flags do mark all ends, name them with ends="
            )
        return False

    @property
    def flags(self) -> list[str]:
        """The fields that end an episode where they are set."""
        return list(self._flags.set_at_ends)

    @property
    def may_find_time_outs(self) -> bool:
        return bool(self.done) or self._ends_at_jumps

    def describe(self) -> str:
        """Where episodes end, in words."""
        signs = [f"where {self._array_names[name]!r} is set" for name in self.flags]
        if self._flags.not_done:
            signs.append(f"where {self._flags.not_done!r} is zero")
        if self.starts and not self._are_known:
            signs.append(f"before {self.starts!r} marks a start")
        if self._ends_at_jumps:
            signs.append("where next_obs is not the next row's obs")
        signs += self.order.describe()
        if self._options.episode_length:
            signs.append(f"after {self._options.episode_length:,} steps")
        return "; ".join([*signs, self._source.episodes or f"at {self._source.breaks}"])

    def first_rows(self, block: SourceBlock) -> Array:
        """A mask of the rows that start episodes, as far as this block alone shows."""
        if self.starts:
            return _as_starts(self.starts, block.fields[self.starts])
        last = block.last | self._flags.flagged(block) | self.order.changes(block, None)
        return np.append(True, last[:-1])

    def marked(
        self, blocks: Iterator[SourceBlock], *, add_truncated: bool, has_final_rows: bool
    ) -> Iterator[SourceBlock]:
        """Yield the blocks with all ends in `last`, and with the flags that the signs imply.

        `has_final_rows` says that an episode has one row more than it has steps.
        """
        limit = self._options.episode_length
        rows_before = 0  # of the block's first episode
        past_episodes: set[object] = set()
        for block, next_row in with_next_row(blocks):
            rows = dict(block.fields)
            breaks = self._breaks(block, next_row)
            ended = self._ended(block, next_row, breaks)
            self.order.check(block, next_row, past_episodes, is_flagged=self._has_any_flag(block))
            if self._flags.not_done:
                rows["terminated"] = rows[self._flags.not_done].reshape(-1) == 0

            timed_out = self._time_outs(block._replace(fields=rows), next_row, ended, breaks)
            if not self._are_known:
                ended |= timed_out
            if limit:
                at_limit, rows_before = _at_time_limit(ended | breaks, rows_before, limit + has_final_rows)
                self._require_resets_flagged(at_limit & ~ended & ~breaks)
                timed_out |= at_limit & ~ended
                if is_from_done(self._array_names) and "truncated" not in rows:  # "done" is set at a time-out too
                    timed_out |= at_limit
                    rows["terminated"] = rows["terminated"] & ~at_limit
                ended |= at_limit
            if add_truncated or limit or ("truncated" in rows and timed_out.any()):
                rows["truncated"] = rows.get("truncated", False) | timed_out

            if self._with_final_obs and not self._source.episodes and (ended & ~block.last).any():
                raise DatasetError(
                    f"{self._with_final_obs!r} has one row more than the steps, but they are several episodes; see "
                    "exclude=, ends="
                )
            yield block._replace(fields=rows, last=ended | breaks)

    def _breaks(self, block: SourceBlock, next_row: SourceBlock | None) -> Array:
        """A mask of the format's own breaks, without those that an episode is shown to go on past."""
        breaks = block.last.copy()
        if self._source.may_continue and not self._with_final_obs:
            if self._options.episode_column:
                breaks[:] = False
            elif self.starts:
                breaks &= self._precedes_start(self.starts, block, next_row)
            else:
                breaks &= ~self.order.goes_on(block, next_row)
        breaks[-1] |= next_row is None
        return breaks

    @staticmethod
    def _precedes_start(starts: str, block: SourceBlock, next_row: SourceBlock | None) -> Array:
        return _as_starts(starts, next_values(starts, block, next_row))

    def _ended(self, block: SourceBlock, next_row: SourceBlock | None, breaks: Array) -> Array:
        """A mask of the ends that the format, the flags, the starts or the numbering columns show."""
        ended: Array = self._flags.flagged(block) | self.order.changes(block, next_row)
        if self._source.episodes:
            ended |= breaks
        if self.starts and not self._are_known:
            ended |= self._precedes_start(self.starts, block, next_row) & ~breaks
        ended |= self.order.restarts(block, next_row, ended | breaks)
        self.order.warn_of_gaps(block, next_row, ended | breaks)
        return ended

    def _time_outs(self, block: SourceBlock, next_row: SourceBlock | None, ended: Array, breaks: Array) -> Array:
        """A mask of the rows that have not terminated, though a flag in `done` or a jump ends the episode there."""
        rows, timed_out = block.fields, np.zeros(len(block.last), bool)
        for name in self.done:
            timed_out |= as_flag(name, rows[name])
        if self._ends_at_jumps:
            timed_out |= _jumps(block, next_row) & ~breaks
        elif self._warns_of_jumps and (_jumps(block, next_row) & ~ended & ~breaks).any():
            self._options.warn_once(
                "next_obs is not always the obs of the next row where no flag is set, so some episodes may be "
                "joined. Name the flags with ends=, and also 'next_obs' if episodes are to end there"
            )
        if timed_out.any() and "terminated" in rows:
            timed_out &= ~as_flag("terminated", rows["terminated"])
        return timed_out

    def _require_resets_flagged(self, unflagged_time_outs: Array) -> None:
        if self._options.alignment == "reset-row" and unflagged_time_outs.any():
            raise DatasetError(
                "an episode reaches episode_length= with no end flag, but with alignment='reset-row' only a flag shows "
                "that the next row is a reset: add a flag for time-outs to the dataset"
            )

    def _has_any_flag(self, block: SourceBlock) -> Array:
        """A mask of the rows in which a usual flag is set, whether or not that flag ends episodes."""
        is_set = np.zeros(len(block.last), bool)
        for name in (*FLAGS, *self.done):
            if name in block.fields and block.fields[name].size == len(is_set):
                is_set |= block.fields[name].reshape(-1).astype(bool)
        return is_set

    def require_some_end(self, blocks: Iterator[SourceBlock], *, derives_next: bool) -> Iterator[SourceBlock]:
        """Pass the blocks on. After the last, raise `DatasetError` if they were many steps with no end between them."""
        count = ends = 0
        for block in blocks:
            count, ends = count + len(block.last), ends + int(block.last.sum())
            ends_with_flag = bool(self._has_any_flag(block)[-1])
            yield block
        is_one_run = ends == 1 and count > _LONGEST_UNMARKED and not ends_with_flag
        is_told = self._options.episode_length is not None or self._options.ends is not None
        would_show_ends = self._are_known or self.order.step or "truncated" in self._array_names
        is_bare_table = self._source.is_table and not self.flags and not self._ends_at_jumps
        if is_one_run and not is_told and not would_show_ends and (derives_next or is_bare_table):
            raise DatasetError(
                f"it marks no episode's end in {count} steps, so a next observation could come from another episode: "
                f"pass the time limit as episode_length=, or {count} if it is all one episode. If an array shows the "
                "ends, name it with ends= or episode_column="
            )

    def with_flags_only_at_ends(self, steps: SourceBlock) -> SourceBlock:
        """Clear `terminated` and `truncated` within episodes. The flags of an export stay as they are."""
        if self._source.marker:
            return steps
        rows, is_d3rlpy = dict(steps.fields), self.done == [_D3RLPY_ENDS]
        if is_d3rlpy:
            rows.pop(_D3RLPY_ENDS, None)
        may_repeat = self._source.flags_may_repeat if self._source.episodes else is_d3rlpy
        for name in [name for name in FLAGS if name in rows]:
            if not may_repeat and name in self._array_names and (rows[name] & ~steps.last).any():
                array = self._array_names[name]
                self._options.warn_once(
                    f"{array!r} is also set on steps that end no episode, and is cleared there. To end episodes at "
                    f"it, pass ends=[{array!r}]. To keep it as it is, give it another name with rename="
                )
            rows[name] = rows[name] & steps.last
        return steps._replace(fields=rows)


def _as_starts(name: str, rows: Array) -> Array:
    """A mask of the rows that the field `name` marks as starts. dm_env gives the first step the type 0."""
    return np.asarray(rows.reshape(-1) == 0) if name.lower() == "step_type" else as_flag(name, rows)


def _jumps(block: SourceBlock, next_row: SourceBlock | None) -> Array:
    """A mask of the rows whose `next_obs` is not the `obs` of the row after them."""
    jumps = np.zeros(len(block.last), bool)
    for name in in_group(block.fields, "obs"):
        jumps |= _differing_rows(block.fields[f"next_{name}"], next_values(name, block, next_row))
    jumps[-1] &= next_row is not None
    return jumps


def _differing_rows(a: Array, b: Array) -> Array:
    """A mask of the rows that differ. Floats have to differ by more than rounding."""
    if a.dtype == object or b.dtype == object or a.shape != b.shape:
        return np.array([not np.array_equal(one, other) for one, other in zip(a, b, strict=True)])
    are_floats = a.dtype.kind == b.dtype.kind == "f"
    if are_floats:
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(narrower, copy=False), b.astype(narrower, copy=False)
    differs: Array = (a != b).reshape(len(a), -1).any(axis=1)
    if are_floats and differs.any():  # `isclose` is slow, so it gets only the rows that are not equal
        is_close = np.isclose(a[differs], b[differs], rtol=1e-6, atol=_ROUNDING, equal_nan=True)
        differs[differs.copy()] = ~is_close.reshape(len(is_close), -1).all(axis=1)
    return differs


def _at_time_limit(last: Array, rows_before: int, limit: int) -> tuple[Array, int]:
    """A mask of the rows at which an episode reaches `limit` rows.

    `rows_before` is how many rows of the block's first episode were in earlier blocks. That number for the next block
    is returned too.
    """
    index = np.arange(len(last))
    episode_starts = np.maximum.accumulate(np.where(np.append(False, last[:-1]), index, -rows_before))
    at_limit = (index - episode_starts + 1) % limit == 0
    return at_limit, 0 if last[-1] else int(len(last) - episode_starts[-1]) % limit
