"""Reading files of plain arrays, which have no format that says where their episodes are, as one source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import DatasetError
from ..marker import LABEL_PREFIX, Marker
from .arrays import Arrays, count_rows, oldest_first, read_episodes, read_run
from .axes import LENGTHS, axes_of, read_along
from .files import origin_of, within
from .flat_names import top_level
from .options import Options
from .source import Source, SourceArray, SourceBlock

STOPS = "episode_ends"
"""The array that has the index after the last step of each episode."""


class Contents(NamedTuple):
    """What one file holds."""

    arrays: Arrays
    values: dict[str, Any]
    """Its single values. They are facts if each file is an episode, and otherwise notes."""
    marker: Marker | None = None


def array_source(
    dataset: Path, files: Sequence[Path], open_file: Callable[[Path, ExitStack], Contents], options: Options
) -> Source:
    """Read files one after another. The first one settles their layout."""
    with ExitStack() as stack, within(origin_of(files[0], dataset)):
        arrays, values, marker = _filled_slots(open_file(files[0], stack))
        stops_name = _stops_name(arrays, options)
        axes = "step" if marker or stops_name else axes_of(arrays, options, "step-env" if _is_sb3(values) else None)
        total = count_rows(arrays, options) if len(files) == 1 and axes == "step" and arrays else None

    def blocks() -> Iterator[SourceBlock]:
        for file in files:
            origin = origin_of(file, dataset)
            with ExitStack() as stack:
                with within(origin):
                    contents = _filled_slots(open_file(file, stack))
                    if marker and contents.marker and contents.marker.names != marker.names:
                        raise DatasetError(f"the fields are {list(contents.marker.names)}, unlike in {files[0].name}")
                if marker and not marker.names:  # the export of a store that never had a step
                    continue
                if stops_name:
                    yield from _with_stops(contents, stops_name, options, origin)
                elif axes != "step":
                    yield from read_along(axes, contents.arrays, options, origin, stack)
                else:
                    facts = contents.values if len(files) > 1 else None
                    yield from read_run(contents.arrays, options, facts, origin)

    source = Source(blocks(), total, {**(marker.attrs if marker else {}), **values}, marker, alignment=None)
    if stops_name:
        source.episodes = f"as {stops_name!r} says"
    elif axes == "episode-step":
        source.episodes = "at the end of each row of the arrays"
        source.finished, source.flags_may_repeat = True, False
    elif axes != "step":
        source.breaks = "the end of each environment's steps"
    else:
        source.may_continue = True
    return source


def _filled_slots(contents: Contents) -> Contents:
    """Put the arrays of a ring buffer in order, without its empty slots. Other contents are returned as they are.

    A ring buffer is known by its cursor and size, under the names that SB3 or Spinning Up give them.
    """
    arrays, values, marker = contents
    if _is_sb3(values):
        arrays = {name: array for name, array in arrays.items() if top_level(name) != "obs_shape"}
    capacities = {array.shape[0] for array in arrays.values()}
    if marker or len(capacities) != 1:
        return contents
    capacity = capacities.pop()
    if {"pos", "full"} <= values.keys():
        cursor = values["pos"]
        size = capacity if values["full"] else cursor
    else:
        cursor, size = values.get("ptr"), values.get("size")
    if type(cursor) is not int or type(size) is not int or not 0 <= cursor <= size <= capacity:
        return contents
    first = cursor if size == capacity else 0
    if size == capacity and values.get("optimize_memory_usage"):  # SB3 has put the newest `next_obs` in that slot
        first, size = first + 1, size - 1
    ordered = {name: oldest_first(array, range(first, first + size)) for name, array in arrays.items()}
    return contents._replace(arrays=ordered)


def _is_sb3(values: dict[str, Any]) -> bool:
    """Whether these are the attributes of a buffer of Stable-Baselines3."""
    return {"pos", "full", "n_envs"} <= values.keys()


def _stops_name(arrays: Arrays, options: Options) -> str | None:
    """The array that has the ends or the lengths of the episodes, if there is one."""
    for name, array in arrays.items():
        if name in options.rename or len(array.shape) != 1:
            continue
        others = {other: rows for other, rows in arrays.items() if other != name}
        if name == STOPS and not (others and _is_step_flag(array, count_rows(others, options))):
            return name
        if LENGTHS.fullmatch(name) and others:
            count = count_rows(others, options)
            if array.shape[0] < count and array.whole().sum() == count:
                return name
    return None


def _is_step_flag(array: SourceArray, count: int) -> bool:
    """Whether the array has a flag for each of `count` steps. It is enough to look at two, since stops only rise."""
    return array.shape[0] == count and count > 1 and bool(np.isin(array.read(0, 2), (0, 1)).all())


def _with_stops(contents: Contents, name: str, options: Options, origin: str) -> Iterator[SourceBlock]:
    """Yield the episodes whose ends or lengths are in the array `name`. One with a row for each episode holds facts."""
    with within(origin):
        arrays = dict(contents.arrays)
        if name not in arrays:
            raise DatasetError(f"there is no {name!r}, unlike in the first file")
        stops = arrays.pop(name).whole()
        stops = stops if name == STOPS else stops.cumsum()
        labels = contents.marker.labels if contents.marker else {}
        facts = {label: arrays.pop(array) for array, label in labels.items() if array in arrays}
        exported_fields = contents.marker.names if contents.marker else ()
        if len(stops) and len(stops) != stops[-1]:  # with one step in each episode, a fact would look like a field
            for other, array in list(arrays.items()):
                if array.shape == stops.shape and other not in exported_fields:
                    facts[other.removeprefix(LABEL_PREFIX)] = arrays.pop(other)
    yield from read_episodes(arrays, options, stops, facts, origin)
