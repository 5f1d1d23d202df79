"""Arrays with a row a step, under the many names that datasets give them, as blocks of steps."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ..bulk.blocks import Block, block_rows
from ..errors import DatasetError
from ..schema.field import Array
from .source import Column, Marker, Options, Source

# For each field, the names that stand for it, plural or not. A later tier counts only if no earlier one is there.
_USUAL = {
    "obs": ["obs ob observation", "state"],
    "next_obs": ["next_obs next_ob next_observation obs_next obs2 new_obs", "next_state"],
    "action": ["action act"],
    "reward": ["reward rew"],
    "terminated": ["terminated terminal termination is_terminal", "done"],
    "truncated": ["truncated truncation timeout"],
}
FLAGS = ("terminated", "truncated")
BOUNDARY = "episode_terminals"
_LONGEST_UNMARKED = 1000


def field_names(
    names: Iterable[str], options: Options, marker: Marker | None, *, states: bool = True
) -> dict[str, str]:
    """The field for each of a source's arrays that is kept."""
    known = list(names)
    for asked in (*options.rename, *options.exclude):
        if not any(name == asked or name.startswith(f"{asked}/") for name in known):
            raise DatasetError(f"rename= or exclude= names {asked!r}, expected one of {known}")
    kept = [name for name in (marker.names if marker else known) if not options.excludes(name)]
    groups = dict(options.rename)
    for field, tiers in _USUAL.items() if marker is None else ():
        for tier in (
            tiers[: 1 if field.endswith("obs") and not states else None] if field not in groups.values() else ()
        ):
            spellings = {spelling for word in tier.split() for spelling in (word, f"{word}s")}
            if found := sorted(
                {top for name in kept if (top := name.split("/")[0]).lower() in spellings} - set(groups)
            ):
                if len(found) > 1:
                    raise DatasetError(
                        f"any of {found} could be {field!r}: pick one with rename={{{found[0]!r}: {field!r}}}"
                    )
                groups[found[0]] = field
                break
    fields = {}
    for name in kept:
        group = max((old for old in groups if name == old or name.startswith(f"{old}/")), key=len, default=None)
        fields[name] = (marker.names[name] if marker else name) if group is None else groups[group] + name[len(group) :]
    if len(set(fields.values())) < len(fields):
        raise DatasetError(f"two arrays would become one field in {fields}: part them with rename= or exclude=")
    parents = {field[:at] for field in fields.values() for at, letter in enumerate(field) if letter == "/"}
    if both := sorted(parents & set(fields.values())):
        raise DatasetError(f"{both[0]!r} would be a field and a group of fields: part them with rename= or exclude=")
    return fields


def as_flag(name: str, rows: Array) -> Array:
    if rows.size != len(rows) or rows.dtype.kind not in "biuf":
        raise DatasetError(f"{name!r} has rows of {rows.dtype} {rows.shape[1:]}, expected one flag a step; see rename=")
    flags: Array = rows.reshape(-1) != 0
    if (odd := rows.reshape(-1) != flags).any():
        raise DatasetError(f"{name!r} has the value {rows.reshape(-1)[odd][0]}, expected 0 or 1; see rename=")
    return flags


def tidy(rows: dict[str, Array], origins: dict[str, str]) -> None:
    """Make ordinary differences go away: flags become bools, and single numbers lose an axis of 1."""
    for name in FLAGS:
        if name in rows:
            rows[name] = as_flag(origins[name], rows[name])
    if len(rows.keys() & FLAGS) == 2 and origins["terminated"].lower().startswith("done"):
        rows["terminated"] &= ~rows["truncated"]
    for name in ("reward", "action"):
        if name in rows and rows[name].shape[1:] == (1,) and (name == "reward" or rows[name].dtype.kind in "iu"):
            rows[name] = rows[name][:, 0]


def read_table(
    columns: dict[str, Column],
    options: Options,
    marker: Marker | None = None,
    stops: Array | None = None,
    *,
    states: bool = True,
    endless: bool = False,
) -> Source:
    """`stops`, if the format has them, are where episodes end: cumulative and exclusive. Otherwise flags tell.

    `states` lets "state" stand for `obs`. `endless` says that the table hides no time-outs,
    so that a long run without an end is no cause for doubt.
    """
    boundary = None if marker else columns.pop(BOUNDARY, None)
    fields = field_names(columns, options, marker, states=states)
    if missing := [name for name in fields if name not in columns]:
        raise DatasetError(f"the arrays {missing} are missing; exclude= imports the rest")
    if marker and not marker.names:
        return Source(iter(()), 0, marker.attrs, ())
    if not fields:
        raise DatasetError("it has no arrays with a row a step")
    origins = {field: name for name, field in fields.items()}
    count = next(columns[origins[f]].shape[0] for f in ("reward", "action", "terminated", *origins) if f in origins)
    if stops is not None:
        if stops.ndim != 1 or stops.dtype.kind not in "iu" or (np.diff(stops.astype(np.int64), prepend=0) < 0).any():
            raise DatasetError(f"its episode ends are {stops!r:.80}, expected rising integers")
        count = int(stops[-1]) if len(stops) else 0
    # One episode may come with a final observation, so that its `obs` has a row more.
    single = stops is None or len(stops) == 1
    has_next = any(field.split("/")[0] == "next_obs" for field in origins)
    longer = [name for name, f in fields.items() if f.split("/")[0] == "obs" and columns[name].shape[0] == count + 1]
    longer = longer if single and not has_next else []
    for name, column in [*((name, columns[name]) for name in fields), *([(BOUNDARY, boundary)] if boundary else [])]:
        if column.shape[0] != count + (name in longer):
            raise DatasetError(
                f"{name!r} has {column.shape[0]} rows, expected {count}: the file is cut short, or else it is no field "
                f"of the steps, and exclude=[{name!r}] leaves it out"
            )
    size = block_rows(sum(math.prod(columns[name].shape[1:]) * columns[name].itemsize for name in fields))
    derive = marker is None and "obs" in {field.split("/")[0] for field in origins} and not (has_next or longer)

    def blocks() -> Iterator[Block]:
        held, since = {name: columns[name].read(0, 1) for name in longer}, 0
        for lo in range(0, count, size):
            hi = min(count, lo + size)
            rows = {
                field: columns[name].read(lo + (name in held), hi + (name in held)) for name, field in fields.items()
            }
            for name in longer:
                after = rows[f"next_{fields[name]}"] = rows[fields[name]]
                rows[fields[name]], held[name] = np.concatenate([held[name], after[:-1]]), after[-1:]
            if marker is None:
                tidy(rows, origins)
            last = np.zeros(hi - lo, bool)
            if stops is not None:
                last[stops[stops.searchsorted(lo, "right") : stops.searchsorted(hi, "right")].astype(int) - lo - 1] = (
                    True
                )
            elif boundary:
                last = as_flag(BOUNDARY, boundary.read(lo, hi))
                rows.setdefault("truncated", last & ~rows.get("terminated", ~last))
            else:
                for name in rows.keys() & FLAGS:
                    last |= rows[name] != 0
            if options.episode_length:
                since = _time_out(rows, last, since, options.episode_length)
            elif derive and stops is None and not boundary and not endless and "truncated" not in rows:
                since = 0 if last.any() else since + len(last)
                if since == count > _LONGEST_UNMARKED:
                    raise DatasetError(
                        f"it marks no episode's end in {count} steps, so a next observation could come from another "
                        f"episode: pass the time limit as episode_length=, or {count} if it is all one episode"
                    )
            if longer and last[: count - 1 - lo].any():
                raise DatasetError(
                    f"{longer[0]!r} has one row more than the {count} steps, but they are several episodes"
                )
            for name in rows.keys() & (FLAGS if marker is None else ()):
                rows[name] = rows[name] & last
            last[-1] |= hi == count
            yield Block(rows, last)

    ends = marker and [fields[name] for name, field in marker.names.items() if field in marker.ends and name in fields]
    return Source(blocks(), count, dict(marker.attrs) if marker else {}, ends, derive)


def _time_out(rows: dict[str, Array], last: Array, since: int, limit: int) -> int:
    """Truncate episodes at `limit` steps. `since` steps of the first came before; returns that for the next block."""
    index = np.arange(len(last))
    starts = np.maximum.accumulate(np.where(np.append(False, last[:-1]), index, -since))
    timed_out = ((index - starts + 1) % limit == 0) & ~last
    rows["truncated"] = rows.get("truncated", False) | timed_out
    last |= timed_out
    return 0 if last[-1] else int(len(last) - starts[-1]) % limit
