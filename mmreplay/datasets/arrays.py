"""Reading a dataset that is a set of arrays, each with a row for each step.

This module decides which field each array becomes and where the episodes end, and cuts the arrays into blocks.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ..bulk.blocks import Block, block_rows
from ..errors import DatasetError
from ..schema.field import Array
from ..schema.meanings import SPELLINGS
from .source import FLAGS, Marker, Options, Source, SourceArray, is_within, top_level

_USUAL_NAMES = {field: words for field, words in SPELLINGS.items() if field != "done"}
# These can mean other things too, so they count only if the dataset has none of the field's usual names.
_FALLBACK_NAMES = {"obs": "state", "next_obs": "next_state", "terminated": "done"}
_D3RLPY_ENDS = "episode_terminals"  # flags the last step of every episode, however it ended
_LONGEST_UNMARKED = 1000  # the usual time limit: more steps with no end are probably several episodes


def field_names(
    names: Iterable[str], options: Options, marker: Marker | None, *, state_is_obs: bool = True
) -> dict[str, str]:
    """Map the name of each array that is not excluded to the name of its field.

    `rename=` counts first. Other names come from the marker, or are guessed if there is none. `state_is_obs` allows the
    guess that "state" is `obs` and "next_state" is `next_obs`.
    """
    known = list(names)
    for asked in (*options.rename, *options.exclude):
        if not any(is_within(name, asked) for name in known):
            raise DatasetError(f"rename= or exclude= names {asked!r}, expected one of {known}")
    kept = [name for name in (marker.names if marker else known) if not options.excludes(name)]
    renames = dict(options.rename)
    if marker is None:
        _add_guessed_renames(renames, kept, state_is_obs)
    fields = {}
    for name in kept:
        matches = [old for old in renames if is_within(name, old)]
        if matches:
            closest = max(matches, key=len)
            fields[name] = renames[closest] + name.removeprefix(closest)
        else:
            fields[name] = marker.names[name] if marker else name
    _require_distinct(fields)
    return fields


def _add_guessed_renames(renames: dict[str, str], names: list[str], state_is_obs: bool) -> None:
    """For each usual field that `renames` does not produce yet, add the array or group whose name stands for it."""
    tops = {top_level(name) for name in names}
    for field, usual in _USUAL_NAMES.items():
        if field in renames.values():
            continue
        free = tops - renames.keys()
        found = _spelled_as(usual, free)
        if not found and field in _FALLBACK_NAMES and (state_is_obs or field not in ("obs", "next_obs")):
            found = _spelled_as([_FALLBACK_NAMES[field]], free)
        if len(found) > 1:
            raise DatasetError(f"any of {found} could be {field!r}: pick one with rename={{{found[0]!r}: {field!r}}}")
        if found:
            renames[found[0]] = field


def _spelled_as(words: Iterable[str], names: set[str]) -> list[str]:
    """Those of `names` that are one of `words` or its plural, in any case."""
    spellings = {spelling for word in words for spelling in (word, f"{word}s")}
    return sorted(name for name in names if name.lower() in spellings)


def _require_distinct(fields: dict[str, str]) -> None:
    """Raise `DatasetError` unless one store can have all of these fields."""
    distinct = set(fields.values())
    if len(distinct) < len(fields):
        raise DatasetError(f"two arrays would become one field in {fields}: separate them with rename= or exclude=")
    groups = {field[:at] for field in distinct for at, letter in enumerate(field) if letter == "/"}
    if both := groups & distinct:
        raise DatasetError(
            f"{min(both)!r} would be a field and a group of fields: separate them with rename= or exclude="
        )


def as_flag(name: str, rows: Array) -> Array:
    """Convert rows that are each a single 0 or 1 to a new array of bools. Other rows raise `DatasetError`."""
    if rows.size != len(rows) or rows.dtype.kind not in "biuf":
        raise DatasetError(
            f"{name!r} has rows of {rows.dtype} {rows.shape[1:]}, expected one flag for each step; see rename="
        )
    values = rows.reshape(-1)
    flags: Array = values != 0
    invalid = values != flags
    if invalid.any():
        raise DatasetError(f"{name!r} has the value {values[invalid][0]}, expected 0 or 1; see rename=")
    return flags


def normalize(rows: dict[str, Array], array_names: dict[str, str]) -> None:
    """Change `rows` so that flags are bools, and rewards and integer actions have the shape (N,) instead of (N, 1).

    `array_names` has the dataset's own name for each field.
    """
    for name in FLAGS:
        if name in rows:
            rows[name] = as_flag(array_names[name], rows[name])
    if "terminated" in rows and "truncated" in rows and array_names["terminated"].lower().startswith("done"):
        rows["terminated"] &= ~rows["truncated"]  # "done" is set at a time-out too
    if "reward" in rows and rows["reward"].shape[1:] == (1,):
        rows["reward"] = rows["reward"][:, 0]
    if "action" in rows and rows["action"].shape[1:] == (1,) and rows["action"].dtype.kind in "iu":
        rows["action"] = rows["action"][:, 0]


def read_arrays(
    columns: dict[str, SourceArray],
    options: Options,
    marker: Marker | None = None,
    stops: Array | None = None,
    *,
    state_is_obs: bool = True,
    marks_all_ends: bool = False,
) -> Source:
    """Check that the arrays fit together, and return a source that reads them a block at a time.

    Parameters
    ----------
    columns : dict of SourceArray
        The arrays, by the dataset's names for them. d3rlpy's "episode_terminals" is taken out of the dict.
    options : Options
        The options of the import.
    marker : Marker, optional
        The dataset's marker. With one, no name is guessed, the rows are not normalized, and no `next_obs` is derived.
    stops : array of int, optional
        The index after the last step of each episode. By default, the flags say where episodes end.
    state_is_obs : bool
        Whether an array named "state" may be taken for `obs`.
    marks_all_ends : bool
        Whether the format is known to have no unmarked time-outs. If not, many steps with no end are refused.
    """
    end_flags = None if marker else columns.pop(_D3RLPY_ENDS, None)
    fields = field_names(columns, options, marker, state_is_obs=state_is_obs)
    if missing := [name for name in fields if name not in columns]:
        raise DatasetError(f"the arrays {missing} are missing; exclude= imports the rest")
    if marker and not marker.names:  # the export of a store that never had a step
        return Source(iter(()), 0, marker.attrs, ends=())
    if not fields:
        raise DatasetError("it has no arrays with a row for each step")
    reader = _BlockReader(columns, fields, stops, end_flags, has_marker=marker is not None)
    blocks = reader.blocks(options.episode_length, marks_all_ends)
    if marker is None:
        return Source(blocks, reader.count, derive_next=reader.derive_next)
    return Source(blocks, reader.count, dict(marker.attrs), marker.ends_after(fields))


class _BlockReader:
    """Reads the arrays named in `fields` as blocks, once. Making it checks their lengths, and reads no rows."""

    def __init__(
        self,
        columns: dict[str, SourceArray],
        fields: dict[str, str],
        stops: Array | None,
        end_flags: SourceArray | None,
        *,
        has_marker: bool,
    ) -> None:
        self._columns = {name: columns[name] for name in fields}
        self._fields = fields
        self._array_names = {field: name for name, field in fields.items()}
        self._stops = stops
        self._end_flags = end_flags
        self._has_marker = has_marker
        self.count = self._count_steps()

        tops = {top_level(field) for field in fields.values()}
        may_have_final_obs = "next_obs" not in tops and (stops is None or len(stops) == 1)
        # A single episode may come with its final observation, so that the arrays of `obs` have one more row.
        self._with_final_obs = [
            name
            for name, field in fields.items()
            if may_have_final_obs and top_level(field) == "obs" and columns[name].shape[0] == self.count + 1
        ]
        self.derive_next = not has_marker and "obs" in tops and "next_obs" not in tops and not self._with_final_obs

        for name, column in self._columns.items():
            self._check_length(name, column)
        if end_flags is not None:
            self._check_length(_D3RLPY_ENDS, end_flags)
        self._block_rows = block_rows(sum(math.prod(one.shape[1:]) * one.itemsize for one in self._columns.values()))

    def _count_steps(self) -> int:
        stops = self._stops
        if stops is None:
            # `obs` may have an extra row, so a field that cannot is asked first.
            fields = ("reward", "action", "terminated", *self._array_names)
            name = next(self._array_names[field] for field in fields if field in self._array_names)
            return self._columns[name].shape[0]
        if stops.ndim != 1 or stops.dtype.kind not in "iu" or (np.diff(stops.astype(np.int64), prepend=0) < 0).any():
            raise DatasetError(f"its episode ends are {stops!r:.80}, expected rising integers")
        return int(stops[-1]) if len(stops) else 0

    def _check_length(self, name: str, column: SourceArray) -> None:
        expected = self.count + 1 if name in self._with_final_obs else self.count
        if column.shape[0] != expected:
            raise DatasetError(
                f"{name!r} has {column.shape[0]} rows, expected {self.count}: either the file is cut short, or this "
                f"array is not a field of the steps, and exclude=[{name!r}] leaves it out"
            )

    def blocks(self, episode_length: int | None, marks_all_ends: bool) -> Iterator[Block]:
        """Yield all steps. The last of them ends an episode, whether or not the dataset says so."""
        only_flags_mark_ends = self._stops is None and self._end_flags is None
        may_hide_time_outs = only_flags_mark_ends and not marks_all_ends and "truncated" not in self._array_names
        first_obs = {name: self._columns[name].read(0, 1) for name in self._with_final_obs}
        steps_in_episode = 0
        has_seen_end = False
        for lo in range(0, self.count, self._block_rows):
            hi = min(self.count, lo + self._block_rows)
            is_final_block = hi == self.count
            rows = self._read_rows(lo, hi, first_obs)
            if not self._has_marker:
                normalize(rows, self._array_names)
            last = self._find_ends(rows, lo, hi)
            if episode_length:
                steps_in_episode = apply_time_limit(rows, last, steps_in_episode, episode_length)
            elif self.derive_next and may_hide_time_outs:
                has_seen_end = has_seen_end or bool(last.any())
                if is_final_block and not has_seen_end and self.count > _LONGEST_UNMARKED:
                    raise DatasetError(
                        f"it marks no episode's end in {self.count} steps, so a next observation could come from "
                        f"another episode: pass the time limit as episode_length=, or {self.count} if it is all one "
                        "episode"
                    )
            if self._with_final_obs and last[: self.count - 1 - lo].any():
                raise DatasetError(
                    f"{self._with_final_obs[0]!r} has one row more than the {self.count} steps, but they are several "
                    "episodes"
                )
            if not self._has_marker:
                for name in rows.keys() & FLAGS:
                    rows[name] = rows[name] & last
            if is_final_block:
                last[-1] = True
            yield Block(rows, last)

    def _read_rows(self, lo: int, hi: int, first_obs: dict[str, Array]) -> dict[str, Array]:
        """Read the steps from `lo` up to `hi`, by field name.

        An array that has a final observation gives both `obs` and `next_obs`. A column is read only forward, so its row
        `lo` comes from `first_obs`, which is then given the row `hi` for the next block.
        """
        rows = {}
        for name, field in self._fields.items():
            shift = 1 if name in first_obs else 0
            rows[field] = self._columns[name].read(lo + shift, hi + shift)
        for name in self._with_final_obs:
            field = self._fields[name]
            next_obs = rows[f"next_{field}"] = rows[field]
            rows[field] = np.concatenate([first_obs[name], next_obs[:-1]])
            first_obs[name] = next_obs[-1:]
        return rows

    def _find_ends(self, rows: dict[str, Array], lo: int, hi: int) -> Array:
        """Return a mask of the steps that end their episodes. For d3rlpy, also add `truncated` to `rows`."""
        last = np.zeros(hi - lo, bool)
        if self._stops is not None:
            in_block = slice(self._stops.searchsorted(lo, "right"), self._stops.searchsorted(hi, "right"))
            last[self._stops[in_block].astype(int) - lo - 1] = True
        elif self._end_flags is not None:
            last = as_flag(_D3RLPY_ENDS, self._end_flags.read(lo, hi))
            if "truncated" not in rows:
                rows["truncated"] = last & ~rows["terminated"] if "terminated" in rows else last.copy()
        else:
            for name in rows.keys() & FLAGS:
                last |= rows[name] != 0
        return last


def apply_time_limit(rows: dict[str, Array], last: Array, steps_before: int, limit: int) -> int:
    """Set `truncated` and `last` on each step at which an episode reaches `limit` steps.

    `steps_before` is how many steps of the block's first episode were in earlier blocks. Returns that number for the
    next block.
    """
    index = np.arange(len(last))
    starts_episode = np.append(False, last[:-1])
    episode_starts = np.maximum.accumulate(np.where(starts_episode, index, -steps_before))
    timed_out = ((index - episode_starts + 1) % limit == 0) & ~last
    rows["truncated"] = rows.get("truncated", False) | timed_out
    last |= timed_out
    return 0 if last[-1] else int(len(last) - episode_starts[-1]) % limit
