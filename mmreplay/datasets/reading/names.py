"""Deciding which field each array of a dataset becomes."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError, SchemaError
from ...schema.labels import LARGEST_EXACT
from ...schema.meanings import SPELLINGS, meaning_of
from ...schema.names import is_within, require_no_field_is_a_group
from ..marker import FLAGS
from .files import natural_order
from .flat_names import top_level
from .options import Options
from .source import FOLLOWING, Source, SourceBlock

OLD_GYM_FLAG = "TimeLimit.truncated"
_USUAL_NAMES = {field: words for field, words in SPELLINGS.items() if field != "done"}
# These can mean other things too, so they count only if the dataset has none of the field's usual names.
_FALLBACK_NAMES = {
    "obs": ("state",),
    "next_obs": ("next_state",),
    "reward": ("next.reward",),
    "terminated": ("done", "is_done", "next.done"),
}
_TABLE_LABELS = {"success": "success", "is_success": "success", "task": "task"}  # columns that give a label too
_COLUMN_NUMBER = re.compile(r"[\W_]*\d+\W*$")  # as in "action_0" and "action[0]"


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
    label_keys : dict of str
        The keys of the columns that hold a label at each row, and the names of those labels.
    """

    def __init__(self, names: Iterable[str], source: Source, options: Options) -> None:
        self._source = source
        names = list(names)
        not_fields = [*source.label_columns, *source.episode_column]
        kept = [name for name in names if name not in not_fields and not name.endswith(FOLLOWING)]
        kept = list(filter(options.wants, kept))
        if source.marker:
            expected = list(filter(options.wants, source.marker.names))
            if missing := [name for name in expected if name not in kept]:
                raise DatasetError(f"the arrays {missing} are missing; exclude= imports the rest")
            kept = list(dict.fromkeys([*expected, *kept]))

        self.joins = _joins(kept, options)
        joined = {name for parts in self.joins.values() for name in parts}
        kept = [name for name in kept if name not in joined]
        if twice := [field for field in self.joins if field in kept]:
            raise DatasetError(f"join= makes {twice[0]!r}, which is an array already; choose another name")
        rename = {field: field for field in self.joins} | dict(options.rename)  # no name is guessed for a joined field
        self.fields = field_names([*self.joins, *kept], replace(options, rename=rename), source)
        for name, field in list(self.fields.items()):
            if self._parts_of(name)[0] + FOLLOWING in names:
                _require_no_flag(name, field)
                self.fields[name + FOLLOWING] = f"next_{field}"
        _require_distinct(self.fields)
        self.array_names = {field: name for name, field in self.fields.items()}
        self._roles = {field: self._role_of(field) for field in self.array_names}

        self._unstored_arrays = not_fields + [name for name in names if name == source.final_flag]
        self._label_fields = _label_fields(self.array_names) if source.is_table and not source.marker else {}
        labels = {**source.label_columns, **self._label_fields}
        self.label_keys = {unstored_key(name): label for name, label in labels.items()}

    def _parts_of(self, name: str) -> list[str]:
        return self.joins.get(name, [name])

    def _role_of(self, field: str) -> set[str]:
        """The usual meaning of the field's name, or else of its array's. Failing that, those names themselves."""
        tops = [top_level(name) for name in (field, *self._parts_of(self.array_names[field]))]
        meanings = (meaning_of(top) or meaning_of(_COLUMN_NUMBER.sub("", top)) for top in tops)
        meaning = next(filter(None, meanings), None)
        return {meaning} if meaning else set(tops)

    def with_role(self, *roles: str) -> list[str]:
        """The fields that are, or are part of, such a thing as "action" or "discount", even if they were renamed."""
        return [field for field, own in self._roles.items() if not own.isdisjoint(roles)]

    def apply(self, block: SourceBlock) -> SourceBlock:
        """The block under the names of its fields. What is needed only during the import gets an `unstored_key`."""
        source, arrays = self._source, dict(block.fields)
        for field, names in self.joins.items():
            arrays[field] = _side_by_side(arrays, names)
            if field + FOLLOWING in self.fields:
                arrays[field + FOLLOWING] = _side_by_side(arrays, [name + FOLLOWING for name in names])
        rows = {field: arrays[name] for name, field in self.fields.items()}
        if source.is_table:  # a row that is no step may have empty cells for the flags, as it has for the action
            is_empty = block._replace(fields=rows).nan_rows(self.with_role("action"))
            for name in FLAGS:
                if name in rows and rows[name].ndim == 1 and rows[name].dtype.kind == "f":
                    rows[name] = np.where(is_empty & np.isnan(rows[name]), 0, rows[name])
        if not source.marker:
            normalize(rows, self.array_names, keep_shapes=source.name_of is not None)
        rows |= {unstored_key(name): rows[name] for name in self._label_fields}
        rows |= {unstored_key(name): arrays[name] for name in self._unstored_arrays}
        return block._replace(fields=rows)

    def stored(self, rows: dict[str, Array]) -> dict[str, Array]:
        """The fields among `rows`, without what has an `unstored_key`."""
        unstored = {*map(unstored_key, self._unstored_arrays), *self.label_keys}
        return {name: values for name, values in rows.items() if name not in unstored}


def unstored_key(name: str) -> str:
    """The key, among the fields of a block, of a column that guides the import and is not stored."""
    return f"(not stored) {name}"


def _label_fields(fields: Collection[str]) -> dict[str, str]:
    """The fields of a table that give a label too, and the names of those labels."""
    found = {}
    for name, label in _TABLE_LABELS.items():
        field = f"next_{name}" if f"next_{name}" in fields else name
        if field in fields:
            found[field] = label
    return found


def _require_no_flag(name: str, field: str) -> None:
    """Raise `DatasetError` if an array that has a row more than the steps is an end flag."""
    if field in FLAGS:
        raise DatasetError(
            f"{name!r} has one row more than the steps, so it is not clear which step each of its flags belongs to: "
            "remove its first or its last row, or give it another name with rename="
        )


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

    With `has_more_parts`, an excluded name may yet turn up in a later file or episode. It is then refused only if it
    looks like a misspelling of a known one.
    """
    known = [*options.known, *options.join]
    for asked in (*options.rename, *options.exclude):
        if any(is_within(name, asked) for name in known):
            continue
        if not has_more_parts or asked in options.rename or difflib.get_close_matches(asked, known, n=1, cutoff=0.9):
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
    """The renames for TorchRL's group "next", which has what follows the action. Flags outside it are from before."""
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


def stand_ins_for_obs(names: Iterable[str]) -> list[str]:
    """Those of these arrays that count as the observations, if there are no others."""
    return _spelled_as(_FALLBACK_NAMES["obs"], names)


def _spelled_as(words: Iterable[str], names: Iterable[str]) -> list[str]:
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
    try:
        require_no_field_is_a_group(arrays)
    except SchemaError as error:
        raise DatasetError(f"{error} with rename=, or see exclude=") from None


def _joins(names: Sequence[str], options: Options) -> dict[str, list[str]]:
    """The arrays in each field of `join=`. If each part of `obs` has a "next_" array, those make `next_obs`."""
    joins = {field: _matching(field, patterns, names) for field, patterns in options.join.items()}
    following = [f"next_{name}" for name in joins.get("obs", ())]
    if "next_obs" in joins:
        if sorted(joins["next_obs"]) == sorted(following):  # the file may have them in another order than `obs`
            joins["next_obs"] = following
    elif following and set(following) <= set(names) and "next_obs" not in options.rename.values():
        joins["next_obs"] = following
    return joins


def _matching(field: str, patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The arrays that `join=` names for a field. Those that differ only in a number are put in its order."""
    if not patterns:
        raise DatasetError(f"join= names no arrays for {field!r}, expected some of {list(names)!r:.2000}")
    matching = []
    for pattern in patterns:
        wildcards = pattern.replace("[", "[[]")  # columns are often named like "obs[0]"
        found = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, wildcards)]
        if not found:
            raise DatasetError(f"join= names {pattern!r} for {field!r}, expected some of {list(names)!r:.2000}")
        is_numbered = len({re.sub(r"\d+", "0", name) for name in found}) == 1
        matching += sorted(found, key=natural_order) if is_numbered else found
    return matching


def _side_by_side(arrays: dict[str, Array], names: Sequence[str]) -> Array:
    for name in names:
        if name not in arrays or arrays[name].dtype.kind not in "biuf":
            raise DatasetError(f"join= names {name!r}, expected only numbers of a fixed shape, with equally many rows")
    rows = np.concatenate([arrays[name].reshape(len(arrays[name]), -1) for name in names], axis=1)
    for name in names:
        became_floats = rows.dtype.kind == "f" and arrays[name].dtype.kind in "iu"
        if became_floats and (np.abs(arrays[name]) > LARGEST_EXACT).any():
            raise DatasetError(f"join= would round the large integers of {name!r} to floats; leave it out of join=")
    return rows


def as_flag(name: str, rows: Array) -> Array:
    """Convert rows that are each a single 0 or 1 to a new array of bools. Other rows raise `DatasetError`."""
    if rows.size != len(rows) or rows.dtype.kind not in "biuf":
        raise DatasetError(
            f"{name!r} has rows of {rows.dtype} {rows.shape[1:]}, such as {rows[:1].tolist()[0]!r:.40}, expected one "
            "flag for each step; see rename=, or pass axes='episode-step' if each row is an episode"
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
