"""Deciding which field each array of a dataset becomes."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ...errors import DatasetError
from ...schema.field import Array
from ...schema.meanings import SPELLINGS
from ..marker import FLAGS
from .files import natural_order
from .options import Options
from .paths import is_within, top_level
from .source import FOLLOWING, Source

OLD_GYM_FLAG = "TimeLimit.truncated"
_USUAL_NAMES = {field: words for field, words in SPELLINGS.items() if field != "done"}
# These can mean other things too, so they count only if the dataset has none of the field's usual names.
_FALLBACK_NAMES = {
    "obs": ("state",),
    "next_obs": ("next_state",),
    "reward": ("next.reward",),
    "terminated": ("done", "is_done", "next.done"),
}


class Naming:
    """Turns the arrays of a dataset into fields.

    Attributes
    ----------
    fields : dict of str
        The field for each array that is imported. Joined arrays go by the name that `join=` gives them.
    joins : dict of list
        The arrays in each of those, in order.
    array_names : dict of str
        The inverse of `fields`.
    """

    def __init__(self, names: Iterable[str], source: Source, options: Options) -> None:
        self._source = source
        given = [name for name in names if name not in source.label_columns and name not in source.episode_column]
        kept = [name for name in given if not name.endswith(FOLLOWING) and options.wants(name)]
        if source.marker:
            expected = [name for name in source.marker.names if options.wants(name)]
            if missing := [name for name in expected if name not in kept]:
                raise DatasetError(f"the arrays {missing} are missing; exclude= imports the rest")
            kept = list(dict.fromkeys([*expected, *kept]))
        self.joins = {field: _members(field, patterns, kept) for field, patterns in options.join.items()}
        if "obs" in self.joins and "next_obs" not in (*self.joins, *options.rename.values()):
            following = [f"next_{name}" for name in self.joins["obs"]]
            if set(following) <= set(kept):
                self.joins["next_obs"] = following
        members = {name for names in self.joins.values() for name in names}
        kept = [name for name in kept if name not in members]
        if twice := [field for field in self.joins if field in kept]:
            raise DatasetError(f"join= makes {twice[0]!r}, which is an array already; choose another name")
        pinned = replace(options, rename={**{field: field for field in self.joins}, **options.rename})
        self.fields = field_names([*self.joins, *kept], pinned, source)
        for name, field in list(self.fields.items()):
            if self.joins.get(name, [name])[0] + FOLLOWING in given:
                self.fields[name + FOLLOWING] = f"next_{field}"
        _require_distinct(self.fields)
        self.array_names = {field: name for name, field in self.fields.items()}

    def apply(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The fields of some rows. The arrays that hold labels or mark episodes keep their names."""
        source, arrays = self._source, dict(arrays)
        for field, names in self.joins.items():
            for suffix in ("", FOLLOWING) if field + FOLLOWING in self.fields else ("",):
                arrays[field + suffix] = _side_by_side(arrays, [name + suffix for name in names])
        rows = {field: arrays[name] for name, field in self.fields.items()}
        if source.is_table and "action" in rows and rows["action"].dtype.kind == "f":
            is_blank = np.isnan(rows["action"]).reshape(len(rows["action"]), -1).all(axis=1)
            for name in [name for name in FLAGS if name in rows and rows[name].ndim == 1 and is_blank.any()]:
                rows[name] = np.where(is_blank & (rows[name] != rows[name]), False, rows[name])
        if not source.marker:
            normalize(rows, self.array_names, keep_shapes=source.name_of is not None)
        return rows | {own_key(name): arrays[name] for name in (*source.label_columns, *source.episode_column)}


def own_key(name: str) -> str:
    """The key, among the fields, of an array that is no field. No field may have such a name."""
    return f"__{name}"


def field_names(names: Sequence[str], options: Options, source: Source) -> dict[str, str]:
    """Map each array to its field. `rename=` counts first. Other names come from the format, or are guessed."""
    if source.marker:
        defaults = source.marker.names
    elif source.name_of:
        defaults = {name: source.name_of(name) for name in names}
    else:
        guesses = replace(options, rename=_guessed_renames(options, names, source.state_is_obs))
        defaults = {name: guesses.renamed(name) or name for name in names}
    fields = {name: options.renamed(name) or defaults.get(name, name) for name in names}
    _require_distinct(fields)
    return fields


def require_known_names(options: Options, *, has_more_parts: bool = False) -> None:
    """Raise `DatasetError` if `rename=` or `exclude=` names something that the dataset has not shown.

    What is excluded may yet turn up in a later file or episode, unless its name looks like a slip.
    """
    known = [*options.known, *options.join]
    for asked in (*options.rename, *options.exclude):
        may_come = (
            has_more_parts and asked not in options.rename and not difflib.get_close_matches(asked, known, 1, 0.9)
        )
        if not may_come and not any(is_within(name, asked) for name in known):
            raise DatasetError(f"rename= or exclude= names {asked!r}, expected one of {known!r:.2000}")


def _guessed_renames(options: Options, names: Sequence[str], state_is_obs: bool) -> dict[str, str]:
    """For each usual field that `rename=` does not produce, the array or group whose name stands for it."""
    renames = _from_next_group(options, names)
    free = {top_level(name) for name in names} - options.rename.keys() - renames.keys()
    for field, usual in _USUAL_NAMES.items():
        if field in (*options.rename.values(), *renames.values()):
            continue
        found = _spelled_as(usual, free)
        if not found and (state_is_obs or field not in ("obs", "next_obs")):
            found = _spelled_as(_FALLBACK_NAMES.get(field, ()), free)
        if not found and field == "truncated":
            found = [name for name in names if name.endswith(f"/{OLD_GYM_FLAG}") and not options.renamed(name)]
        if len(found) > 1:
            raise DatasetError(f"any of {found} could be {field!r}: pick one with rename={{{found[0]!r}: {field!r}}}")
        if found:
            renames[found[0]] = field
    return renames


def _from_next_group(options: Options, names: Sequence[str]) -> dict[str, str]:
    """TorchRL keeps what follows the action in the group "next". Its other flags are from before the action."""
    if "next/done" not in names or options.renamed("next/done"):
        return {}
    tops = {top_level(name) for name in names}
    renames = {flag: f"was_{flag}" for flag in ("done", *FLAGS) if flag in tops}
    renames |= {f"next/{name}": name for name in ("reward", *FLAGS)} | {"next/observation": "next_obs"}
    renames["next/done"] = "done" if "next/terminated" in names else "terminated"
    taken = options.rename.values()
    return {
        old: new for old, new in renames.items() if new not in taken and any(is_within(name, old) for name in names)
    }


def _spelled_as(words: Iterable[str], names: set[str]) -> list[str]:
    """Those of `names` that are one of `words` or its plural, in any case."""
    spellings = {spelling for word in words for spelling in (word, f"{word}s")}
    return sorted(name for name in names if name.lower() in spellings)


def _require_distinct(fields: dict[str, str]) -> None:
    """Raise `DatasetError` unless one store can have all of these fields."""
    arrays: dict[str, str] = {}
    for name, field in fields.items():
        if arrays.setdefault(field, name) != name:
            raise DatasetError(
                f"two arrays would become one field, {field!r}: separate {arrays[field]!r} and {name!r} with rename= "
                "or exclude=, or combine them with join="
            )
    groups = {field[:at] for field in arrays for at, letter in enumerate(field) if letter == "/"}
    if both := groups & arrays.keys():
        raise DatasetError(
            f"{min(both)!r} would be a field and a group of fields: separate them with rename= or exclude="
        )


def _members(field: str, patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The arrays that `join=` names for a field. Those that differ only in a number are put in its order."""
    members = []
    for pattern in patterns:
        wildcards = pattern.replace("[", "[[]")  # columns are often named like "obs[0]"
        found = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, wildcards)]
        if not found:
            raise DatasetError(f"join= names {pattern!r} for {field!r}, expected some of {list(names)!r:.2000}")
        is_numbered = len({re.sub(r"\d+", "0", name) for name in found}) == 1
        members += sorted(found, key=natural_order) if is_numbered else found
    if not members:
        raise DatasetError(f"join= names no arrays for {field!r}, expected some of {list(names)!r:.2000}")
    return members


def _side_by_side(arrays: dict[str, Array], names: Sequence[str]) -> Array:
    for name in names:
        if name not in arrays or arrays[name].dtype.kind not in "biuf":
            raise DatasetError(f"join= names {name!r}, expected only numbers of a fixed shape, with equally many rows")
    rows = np.concatenate([arrays[name].reshape(len(arrays[name]), -1) for name in names], axis=1)
    for name in names if rows.dtype.kind == "f" else ():
        if arrays[name].dtype.kind in "iu" and (np.abs(arrays[name]) > 2**53).any():
            raise DatasetError(f"join= would round the large integers of {name!r} to floats; leave it out of join=")
    return rows


def as_flag(name: str, rows: Array) -> Array:
    """Convert rows that are each a single 0 or 1 to a new array of bools. Other rows raise `DatasetError`."""
    if rows.size != len(rows) or rows.dtype.kind not in "biuf":
        raise DatasetError(
            f"{name!r} has rows of {rows.dtype} {rows.shape[1:]}, such as {rows[:1].tolist()[0]!r:.40}, expected one "
            "flag for each step; see rename="
        )
    values = rows.reshape(-1)
    flags: Array = values != 0
    invalid = values != flags
    if invalid.any():
        raise DatasetError(f"{name!r} has the value {values[invalid][0]}, expected 0 or 1; see rename=")
    return flags


def is_from_done(array_names: dict[str, str]) -> bool:
    """Whether `terminated` comes from an array such as "dones"."""
    return "done" in array_names.get("terminated", "").lower()


def normalize(rows: dict[str, Array], array_names: dict[str, str], *, keep_shapes: bool = False) -> None:
    """Change `rows` so that flags are bools, and rewards and integer actions have the shape (N,) instead of (N, 1).

    `array_names` has the dataset's own name for each field.
    """
    for name in FLAGS:
        if name in rows:
            rows[name] = as_flag(array_names[name], rows[name])
    if "truncated" in rows and is_from_done(array_names):
        rows["terminated"] &= ~rows["truncated"]  # "done" is set at a time-out too
    if keep_shapes:
        return
    if "reward" in rows and rows["reward"].shape[1:] == (1,):
        rows["reward"] = rows["reward"][:, 0]
    if "action" in rows and rows["action"].shape[1:] == (1,) and rows["action"].dtype.kind in "iu":
        rows["action"] = rows["action"][:, 0]
