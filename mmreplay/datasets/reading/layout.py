"""Files that are just named arrays: finding out what their leading axes mean, and reading them as one source."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import DatasetError
from ...schema.meanings import FLAG_MEANINGS
from ...schema.ragged import holds_arrays
from ..marker import LABEL_PREFIX, Marker
from .arrays import Arrays, count_rows, end_flags, oldest_first, read_episodes, read_run, rows_per_block
from .files import origin_of, within
from .options import Options
from .source import Source, SourceArray, SourceBlock

STOPS = "episode_ends"
"""The array that has the index after the last step of each episode."""
_LENGTHS = re.compile(r"(episode|ep|traj|trajectory|path|seq)?_?len(gth)?s", re.IGNORECASE)
_IS_STEP = ("valid", "attention_mask")
_AXES_ADVICE = "pass axes='episode-step', 'env-step' or 'step-env' to say what its first two axes are"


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
        axes = "step" if marker or stops_name else axes_of(arrays, options)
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
                    yield from _along_axes(contents.arrays, axes, options, origin, stack)
                else:
                    facts = contents.values if len(files) > 1 else None
                    yield from read_run(contents.arrays, options, facts, origin)

    source = Source(blocks(), total, {**(marker.attrs if marker else {}), **values}, marker, alignment=None)
    if stops_name:
        source.episodes = f"as {stops_name!r} says"
    elif axes == "episode-step":
        source.episodes, source.finished, source.flags_may_repeat = "at the end of each row of the arrays", True, False
    elif axes != "step":
        source.breaks = "the end of each environment's steps"
    else:
        source.may_continue = True
    return source


def _filled_slots(contents: Contents) -> Contents:
    """If these are the arrays of a ring buffer, with its cursor as SB3 or Spinning Up name it, its steps in order."""
    arrays, values, marker = contents
    capacities = {array.shape[0] for array in arrays.values()}
    if marker or len(capacities) != 1:
        return contents
    capacity = capacities.pop()
    if {"pos", "full"} <= values.keys():
        cursor, size = values["pos"], capacity if values["full"] else values["pos"]
    else:
        cursor, size = values.get("ptr"), values.get("size")
    if type(cursor) is not int or type(size) is not int or not 0 <= cursor <= size <= capacity:
        return contents
    first = cursor if size == capacity else 0
    ordered = {name: oldest_first(array, range(first, first + size)) for name, array in arrays.items()}
    return contents._replace(arrays=ordered)


def _stops_name(arrays: Arrays, options: Options) -> str | None:
    """The array that has the ends or the lengths of the episodes, if there is one."""
    for name, array in arrays.items():
        if name in options.rename or (len(arrays) == 1 and name != STOPS) or len(array.shape) != 1:
            continue
        others = {other: rows for other, rows in arrays.items() if other != name}
        if name == STOPS and (not others or not _is_step_flag(array, count_rows(others, options))):
            return name
        if _LENGTHS.fullmatch(name) and array.shape[0] < count_rows(others, options) == array.whole().sum():
            return name
    return None


def _is_step_flag(array: SourceArray, count: int) -> bool:
    return array.shape[0] == count > 1 and bool(np.isin(array.read(0, 2), (0, 1)).all())


def _with_stops(contents: Contents, name: str, options: Options, origin: str) -> Iterator[SourceBlock]:
    """An array that has a row for each episode, and not for each step, holds facts."""
    with within(origin):
        arrays = dict(contents.arrays)
        if name not in arrays:
            raise DatasetError(f"there is no {name!r}, unlike in the first file")
        stops = arrays.pop(name).whole()
        stops = stops if name == STOPS else stops.cumsum()
        labels = contents.marker.labels if contents.marker else {}
        facts = {label: arrays.pop(array) for array, label in labels.items() if array in arrays}
        own = contents.marker.names if contents.marker else ()
        for other, array in list(arrays.items()) if len(stops) and len(stops) != stops[-1] else ():
            if array.shape == stops.shape and other not in own:
                facts[other.removeprefix(LABEL_PREFIX)] = arrays.pop(other)
    yield from read_episodes(arrays, options, stops, facts, origin)


def axes_of(arrays: Arrays, options: Options) -> str:
    """One of `options.AXES`. A second axis is looked for only if the reward has one, and all arrays agree with it."""
    options.used.add("axes")
    if options.axes:
        return options.axes
    meanings = {name: options.meaning(name) for name in arrays}
    reward = next((name for name, meaning in meanings.items() if meaning == "reward"), None)
    if reward and arrays[reward].shape[0] and _has_arrays(arrays[reward]):
        return "episode-step"
    if reward is None or len(arrays[reward].shape) < 2 or arrays[reward].shape[1] < 2:
        return "step"
    shape = arrays[reward].shape
    for name, array in arrays.items():
        is_fact = len(array.shape) == 1 and meanings[name] is None and not _is_flag(name, options)
        if not is_fact and array.shape[:2] not in (shape[:2], (shape[0], shape[1] + 1)):
            return "step"
    if flags := [name for name in arrays if _is_flag(name, options) and arrays[name].whole().any()]:
        for name in flags:
            if arrays[name].whole()[:, :-1].any():
                raise DatasetError(
                    f"{name!r} has the shape {arrays[name].shape}, and is set before the end of a row, so the rows may "
                    f"not be episodes: {_AXES_ADVICE}"
                )
        return "episode-step"
    has_episodes = any(array.shape[1:2] > shape[1:2] or len(array.shape) > len(shape) for array in arrays.values())
    if has_episodes and shape[0] <= shape[1]:
        return "episode-step"
    if has_episodes:
        options.warn_once(
            f"{reward!r} has the shape {shape}, which is read as {shape[0]:,} episodes of {shape[1]:,} steps. To "
            f"confirm or change that, {_AXES_ADVICE}, or axes='step' if each step has several rewards"
        )
    elif len(arrays) > 1:
        options.warn_once(
            f"{reward!r} has the shape {shape}, which is read as {shape[0]:,} steps with several rewards each. Pass "
            f"axes='step' to confirm that, or else {_AXES_ADVICE}"
        )
    return "episode-step" if has_episodes else "step"


def _has_arrays(array: SourceArray) -> bool:
    """Whether this is an array of arrays that differ in length."""
    return len(array.shape) == 1 and holds_arrays(array.read(0, 1))


def _is_flag(name: str, options: Options) -> bool:
    return options.meaning(name) in FLAG_MEANINGS


def _along_axes(arrays: Arrays, axes: str, options: Options, origin: str, stack: ExitStack) -> Iterator[SourceBlock]:
    """Yield each episode, or the steps of each environment."""
    with within(origin):
        facts = {name: one.whole() for name, one in arrays.items() if len(one.shape) == 1 and not _has_arrays(one)}
        if facts and axes != "episode-step":
            name = next(iter(facts))
            raise DatasetError(f"{name!r} has one axis, expected two or more for {axes!r}; exclude=[{name!r}]")
        arrays = {name: array for name, array in arrays.items() if name not in facts}
        if axes != "episode-step":
            mapped = {name: _mapped(array, stack) for name, array in arrays.items()}
            arrays = {
                name: SourceArray.of(rows.swapaxes(0, 1) if axes == "step-env" else rows)
                for name, rows in mapped.items()
            }
        lengths = {name: array.shape[0] for name, array in arrays.items()} | {k: len(v) for k, v in facts.items()}
        if len(set(lengths.values())) > 1 or not arrays:
            raise DatasetError(f"its arrays have {lengths} episodes or environments, expected one number; see exclude=")
        count, size = max(lengths.values()), rows_per_block(arrays.values())
        for lo in range(0, count, size):
            rows = {name: array.read(lo, min(count, lo + size)) for name, array in arrays.items()}
            for at in range(lo, min(count, lo + size)):
                run = {name: SourceArray.of(some[at - lo]) for name, some in rows.items()}
                own_facts = {name: values[at] for name, values in facts.items()}
                yield from read_run(
                    _without_padding(run, own_facts, options) if axes == "episode-step" else run, options, own_facts
                )


def read_trajectory(arrays: Arrays, facts: dict[str, Any], options: Options, origin: str) -> Iterator[SourceBlock]:
    """Yield one episode. A single value named "terminal" says how it ended, as in the package `imitation`."""
    ended = next((name for name in facts if options.meaning(name) == "terminated"), None)
    if ended and arrays and not any(options.meaning(name) in FLAG_MEANINGS for name in arrays):
        arrays = arrays | end_flags(count_rows(arrays, options), terminated=bool(facts.pop(ended)))
    return read_run(arrays, options, facts, origin)


def _without_padding(episode: Arrays, facts: dict[str, Any], options: Options) -> Arrays:
    """Cut an episode that fills a row of a fixed length: at its stated length, or else after its first end flag."""
    count = count_rows(episode, options)
    stated = [int(facts.pop(name)) for name in list(facts) if _LENGTHS.fullmatch(name)]
    for name, array in episode.items():
        if array.shape == (count,) and (options.renamed(name) or name) in _IS_STEP:
            stated.append(int(np.count_nonzero(array.whole())))
        elif array.shape == (count,) and name in ("mask", "masks") and count > 1 and not array.whole()[-2:].any():
            options.warn_once(f"{name!r} may mark padding, which is read as steps. If it does, rename= it to 'valid'")
    flags = [array.whole() for name, array in episode.items() if _is_flag(name, options)]
    flagged = [int(flag.reshape(count, -1).all(1).argmax()) + 1 for flag in flags if flag.any()]
    length = min(stated or flagged or [count])
    if not 0 <= length <= count:
        raise DatasetError(f"an episode has the length {length}, expected at most its {count} rows")
    if length < count and not stated:
        options.warn_once(
            "the rows after an episode's first end flag are taken for padding, and left out; axes='env-step' reads "
            "them as further episodes"
        )
    return {name: array.part(0, length + array.shape[0] - count) for name, array in episode.items()}


def _mapped(array: SourceArray, stack: ExitStack) -> Any:
    """A copy of the array in a temporary file, from which any part can be read quickly."""
    first = array.read(0, min(1, array.shape[0]))
    if first.dtype.kind not in "biufc" or not first.size:
        return array.whole()
    file, size = stack.enter_context(tempfile.TemporaryFile()), rows_per_block([array])  # noqa: SIM115
    for lo in range(0, array.shape[0], size):
        file.write(array.read(lo, min(lo + size, array.shape[0])).tobytes())
    file.flush()
    return np.asarray(np.memmap(file, first.dtype, "r", shape=array.shape))
