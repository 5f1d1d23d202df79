"""Finding where a dataset's episodes end."""

from collections.abc import Iterator

import numpy as np

from ...errors import DatasetError
from ...schema.field import Array
from ...schema.meanings import hints_at_ends, is_opposite_of_done, meaning_of
from ..marker import FLAGS
from .blocks import next_values, with_next_row
from .names import Naming, as_flag, is_from_done, own_key
from .options import Options
from .order import RowOrder
from .paths import top_level
from .source import FOLLOWING, Source, SourceBlock

D3RLPY_ENDS = "episode_terminals"
"""It flags the last step of every episode, however that ended."""
_STARTS = ("is_first", "episode_start", "episode_starts", "step_type")
_ROUNDING = 2e-4  # two copies of an observation may have been written with different numbers of digits
_LONGEST_UNMARKED = 1000  # the usual time limit: more steps with no end are probably several episodes


class Ends:
    """The signs of an end that a dataset has, judged by its first rows.

    Attributes
    ----------
    flags : list of str
        The fields that are set on the last row of an episode.
    done : list of str
        Those of them that do not say whether it terminated.
    starts : str or None
        The field that shows the first row of an episode.
    order : RowOrder
        The columns that number the episodes and their steps.
    uses_resets : bool
        Whether an episode ends where `next_obs` is not the next row's `obs`.
    """

    def __init__(self, sample: SourceBlock, source: Source, naming: Naming, options: Options) -> None:
        self._source, self._options, self._array_names = source, options, naming.array_names
        rows = sample.fields
        single = [name for name, some in rows.items() if "/" not in name and some.size == len(some)]
        numbers = [name for name in single if rows[name].dtype.kind in "biuf"]
        self.flags, self.done, self.starts, self.uses_resets = list[str](), list[str](), None, False
        self._not_done: str | None = None
        self._sees_resets = False

        is_open = not source.episodes and not source.marker and options.ends is None
        has_flags = any(name in FLAGS or name == D3RLPY_ENDS for name in rows)
        self.order = RowOrder(rows, source, naming, options, guess=is_open and (source.is_table or not has_flags))
        self.is_declared = bool(source.episodes or self.order.episode) and options.ends is None
        if options.ends is not None:
            self.flags = [self._field_for(name, naming) for name in options.ends if name != "next_obs"]
            self.uses_resets = "next_obs" in options.ends
            if self.uses_resets and not self._can_compare(rows):
                raise DatasetError("ends= names 'next_obs', but it has no next observations in the form of its obs")
        elif source.marker and not source.episodes:
            self.flags = [name for name in FLAGS if name in rows]
        elif is_open and D3RLPY_ENDS in rows:
            self.flags = self.done = [D3RLPY_ENDS]
        elif is_open:
            self.done = [name for name in numbers if _is_done(name) and np.isin(rows[name], (0, 1)).all()]
            self.starts = next((name for name in numbers if name.lower() in _STARTS), None)
            if not self.is_declared:
                self.flags = [*(name for name in FLAGS if name in rows), *self.done]
                if "terminated" not in rows:
                    self._not_done = next(filter(is_opposite_of_done, numbers), None)
                self._sees_resets = self._shows_resets(sample)
                self.uses_resets = self._sees_resets and (source.omits_flags or not ("truncated" in rows or self.done))
                self._warn_of_hints(numbers)

    @staticmethod
    def _field_for(name: str, naming: Naming) -> str:
        if name not in naming.array_names and name not in naming.fields:
            raise DatasetError(f"ends= names {name!r}, expected some of {list(naming.array_names)!r:.2000}")
        return naming.fields.get(name, name)

    def _can_compare(self, rows: dict[str, Array]) -> bool:
        """Whether the dataset has a `next_obs` of its own, for each part of `obs`."""
        names = [name for name in rows if top_level(name) == "obs"]
        is_own = all(f"next_{name}" in self._array_names for name in names) and not self._with_final_obs()
        return bool(names) and is_own and all(rows[f"next_{name}"].shape == rows[name].shape for name in names)

    def _shows_resets(self, sample: SourceBlock) -> bool:
        """Whether most steps lead to the next row. If not, the rows may be shuffled, or `next_obs` may be scaled."""
        rows = sample.fields
        if not self._can_compare(rows):
            return False
        is_inner = ~(self._flagged(rows, len(sample.last)) | sample.last)[:-1]
        if 2 * (_resets(sample, None)[:-1] & is_inner).sum() <= is_inner.sum():
            return True
        if "truncated" not in rows:
            self._options.warn_once(
                "next_obs is mostly not the obs of the next row, so the rows may not be in order, and episodes may "
                "be joined. If the flags do mark all ends, name them with ends="
            )
        return False

    def _warn_of_hints(self, numbers: list[str]) -> None:
        has_signs = self.flags or self.starts or self._not_done or self.uses_resets or self.order.step
        hints = [name for name in numbers if hints_at_ends(name) and name != "discount"]
        if hints and not has_signs and self._options.episode_length is None:
            self._options.warn_once(
                f"{hints[0]!r} may show where episodes end, but is not used. Rename it to 'terminated' with rename= if "
                "it is set at the ends, or to 'not_done' if it is zero there"
            )

    def _with_final_obs(self) -> str | None:
        names = (name for name in self._array_names.values() if name.endswith(FOLLOWING))
        return next((name.removesuffix(FOLLOWING) for name in names), None)

    @property
    def may_find_time_outs(self) -> bool:
        return bool(self.done) or self.uses_resets

    def describe(self) -> str:
        """Where episodes end, in words."""
        signs = [f"where {self._array_names[name]!r} is set" for name in self.flags]
        if self._not_done:
            signs.append(f"where {self._not_done!r} is zero")
        if self.starts and not self.is_declared:
            signs.append(f"before {self.starts!r} marks a start")
        if self.uses_resets:
            signs.append("where next_obs is not the next row's obs")
        signs += self.order.describe()
        if self._options.episode_length:
            signs.append(f"after {self._options.episode_length:,} steps")
        return "; ".join([*signs, self._source.episodes or f"at {self._source.breaks}"])

    def first_rows(self, block: SourceBlock) -> Array:
        """A mask of the rows that start episodes, for the first block, as far as it can be told without `marked`."""
        if self.starts:
            return _as_starts(self.starts, block.fields[self.starts])
        last = block.last | self._flagged(block.fields, len(block.last))
        return np.append(True, (last | self.order.changes(block, None))[:-1])

    def _flagged(self, rows: dict[str, Array], count: int) -> Array:
        flagged = np.zeros(count, bool)
        for name in self.flags:
            flagged |= as_flag(self._array_names[name], rows[name])
        if self._not_done:
            flagged |= ~as_flag(self._not_done, rows[self._not_done])
        return flagged

    def marked(self, blocks: Iterator[SourceBlock], add_truncated: bool, *, extra_rows: int) -> Iterator[SourceBlock]:
        """Yield the blocks with all ends in `last`, and with the flags that the signs imply.

        `extra_rows` is how many more rows an episode has than steps.
        """
        source, limit = self._source, self._options.episode_length
        rows_before, seen = 0, set[object]()
        for block, next_row in with_next_row(blocks):
            rows, count = dict(block.fields), len(block.last)
            flagged = self._flagged(rows, count)
            breaks = self._breaks(block, next_row)
            ended = flagged | self.order.changes(block, next_row) | (breaks if source.episodes else False)
            if self.starts and not self.is_declared:
                ended |= _as_starts(self.starts, next_values(self.starts, block, next_row)) & ~breaks
            ended |= self.order.restarts(block, next_row, ended | breaks)
            self.order.check(block, next_row, seen, is_flagged=self._any_flag(rows, count))

            if self._not_done:
                rows["terminated"] = rows[self._not_done].reshape(-1) == 0
            timed_out = np.zeros(count, bool)
            for name in self.done:
                timed_out |= as_flag(name, rows[name])
            if self.uses_resets:
                timed_out |= _resets(block, next_row) & ~breaks
            elif self._sees_resets and (_resets(block, next_row) & ~ended & ~breaks).any():
                self._options.warn_once(
                    "next_obs is not always the obs of the next row where no flag is set, so some episodes may be "
                    "joined. Name the flags with ends=, and also 'next_obs' if episodes are to end there"
                )
            if timed_out.any() and "terminated" in rows:
                timed_out &= ~as_flag("terminated", rows["terminated"])
            if not self.is_declared:
                ended |= timed_out
            if limit:
                at_limit, rows_before = _at_time_limit(ended | breaks, rows_before, limit + extra_rows)
                timed_out |= at_limit & ~ended
                if is_from_done(self._array_names) and "truncated" not in rows:  # "done" is set at a time-out too
                    timed_out |= at_limit
                    rows["terminated"] = rows["terminated"] & ~at_limit
                ended |= at_limit
            if add_truncated or limit or ("truncated" in rows and timed_out.any()):
                rows["truncated"] = rows.get("truncated", False) | timed_out
            if not source.episodes and (longer := self._with_final_obs()) and (ended & ~block.last).any():
                raise DatasetError(
                    f"{longer!r} has one row more than the steps, but they are several episodes; see exclude=, ends="
                )
            yield block._replace(fields=rows, last=ended | breaks)

    def _any_flag(self, rows: dict[str, Array], count: int) -> Array:
        flags = [rows[name] for name in (*FLAGS, *self.done) if name in rows and rows[name].size == count]
        return np.asarray(np.any([np.zeros(count), *(flag.reshape(-1) for flag in flags)], axis=0))

    def _breaks(self, block: SourceBlock, next_row: SourceBlock | None) -> Array:
        """The format's own breaks, less those that an episode is shown to go on past."""
        breaks = block.last.copy()
        if self._source.may_continue and not self._with_final_obs():
            if self._options.episode_column:
                breaks[:] = False
            elif self.starts:
                breaks &= _as_starts(self.starts, next_values(self.starts, block, next_row))
            else:
                breaks &= ~self.order.goes_on(block, next_row)
        breaks[-1] |= next_row is None
        return breaks

    def require_some_end(self, blocks: Iterator[SourceBlock], *, derives_next: bool) -> Iterator[SourceBlock]:
        """Pass the blocks on, but raise `DatasetError` in the end if they were many steps with no end between them."""
        is_settled = self.is_declared or self._options.episode_length or self._options.ends is not None
        matters = derives_next or (self._source.is_table and not self.flags and not self.uses_resets)
        count = ends = 0
        for block in blocks:
            count, ends = count + len(block.last), ends + int(block.last.sum())
            is_flagged = bool(self._any_flag(block.fields, len(block.last))[-1])
            yield block
        is_one_run = ends == 1 and count > _LONGEST_UNMARKED and not is_flagged and not self.order.step
        if matters and is_one_run and not is_settled and "truncated" not in self._array_names:
            raise DatasetError(
                f"it marks no episode's end in {count} steps, so a next observation could come from another episode: "
                f"pass the time limit as episode_length=, or {count} if it is all one episode. If an array shows the "
                "ends, name it with ends= or episode_column="
            )

    def tidied(self, block: SourceBlock) -> SourceBlock:
        """The block of steps with its flags set only at the ends of episodes, and without what only marked them."""
        unwanted = {own_key(name) for name in self._source.episode_column}
        rows = {name: some for name, some in block.fields.items() if name not in unwanted}
        if self._source.marker:
            return block._replace(fields=rows)
        if self.done == [D3RLPY_ENDS]:
            rows.pop(D3RLPY_ENDS, None)
        is_expected = self._source.flags_may_repeat if self._source.episodes else self.done == [D3RLPY_ENDS]
        for name in [name for name in FLAGS if name in rows]:
            if not is_expected and name in self._array_names and (rows[name] & ~block.last).any():
                array = self._array_names[name]
                self._options.warn_once(
                    f"{array!r} is also set on steps that end no episode, and is cleared there. To end episodes at "
                    f"it, pass ends=[{array!r}]. To keep it as it is, give it another name with rename="
                )
            rows[name] = rows[name] & block.last
        return block._replace(fields=rows)


def _is_done(name: str) -> bool:
    return meaning_of(name) == "done" or name == "dones_float"


def _as_starts(name: str, rows: Array) -> Array:
    """dm_env gives the first step the type 0."""
    return np.asarray(rows.reshape(-1) == 0) if name.lower() == "step_type" else as_flag(name, rows)


def _resets(block: SourceBlock, next_row: SourceBlock | None) -> Array:
    """A mask of the rows whose `next_obs` is not the `obs` of the row after them."""
    differs = np.zeros(len(block.last), bool)
    for name in [name for name in block.fields if top_level(name) == "obs"]:
        claimed, found = block.fields[f"next_{name}"], next_values(name, block, next_row)
        if claimed.dtype == object or found.dtype == object or claimed.shape != found.shape:
            differs |= [not np.array_equal(one, other) for one, other in zip(claimed, found, strict=True)]
            continue
        if claimed.dtype.kind == found.dtype.kind == "f":
            narrower = min(claimed.dtype, found.dtype, key=lambda dtype: dtype.itemsize)
            claimed, found = claimed.astype(narrower, copy=False), found.astype(narrower, copy=False)
        suspects = np.flatnonzero((claimed != found).reshape(len(differs), -1).any(axis=1))
        if len(suspects) and claimed.dtype.kind == found.dtype.kind == "f":
            is_close = np.isclose(claimed[suspects], found[suspects], 1e-6, _ROUNDING, equal_nan=True)
            suspects = suspects[~is_close.reshape(len(suspects), -1).all(axis=1)]
        differs[suspects] = True
    differs[-1] &= next_row is not None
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
