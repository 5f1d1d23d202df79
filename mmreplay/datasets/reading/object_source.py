"""Finding the layout of a Python object: a dict of arrays, a list of steps, or a list of trajectories."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from ...schema.meanings import FLAG_MEANINGS
from ...schema.values import as_array
from .arrays import Arrays, read_trajectory
from .axes import axes_of
from .files import origin_of, within
from .flat_names import top_level
from .layout import Contents, array_source
from .objects import as_dict, as_list, contents_of, is_list_of_dicts, unwrapped
from .options import Options
from .source import Source, SourceArray, SourceBlock
from .tables import is_table, memory_source

_PLAIN = (list, tuple, deque, dict, int, float, str)


def object_source(dataset: Path, files: Sequence[Path], load: Callable[[Path], Any], options: Options) -> Source:
    """Read files one after another, each of them whole. The first one settles their layout."""

    @functools.lru_cache(1)
    def loaded(file: Path) -> tuple[Any, dict[str, Any]]:
        return _without_wrapper(_as_data(unwrapped(load(file))), options)

    def contents_in(file: Path, _: object) -> Contents:
        return _named_contents(loaded(file)[0], options)

    with within(origin_of(files[0], dataset)):
        first, notes = loaded(files[0])
        if is_table(first) and len(files) == 1:
            return memory_source(first, options)
        if as_dict(first) is None and as_list(first) is None:
            raise DatasetError(
                f"it holds one {type(first).__name__}, expected a dict of arrays, or a list of steps or of trajectories"
            )
        has_trajectories = _trajectories(first, options) is not None
    del first

    def blocks() -> Iterator[SourceBlock]:
        for file in files:
            origin = origin_of(file, dataset)
            with within(origin):
                trajectories = _trajectories(loaded(file)[0], options)
                if trajectories is None:
                    raise DatasetError(f"there is no list of trajectories, unlike in {files[0].name}")
                yield from _episodes(trajectories, options)

    if has_trajectories:
        episodes = "at the end of each trajectory"
        return Source(blocks(), None, notes, episodes=episodes, flags_may_repeat=False, finished=True, alignment=None)
    source = array_source(dataset, files, contents_in, options)
    source.attrs.update(notes)
    return source


def _as_data(value: Any) -> Any:
    """An instance of someone's own class, such as a buffer, becomes a dict of those attributes that are data."""
    if as_dict(value) is not None or is_table(value) or not getattr(value, "__dict__", None):
        return value
    return {name: part for name, part in vars(value).items() if isinstance(part, _PLAIN) or hasattr(part, "ndim")}


def _without_wrapper(value: Any, options: Options) -> tuple[Any, dict[str, Any]]:
    """Split a dict that has one list of dicts, and no arrays, into that list and notes. Other values have no notes."""
    parts = as_dict(value)
    if parts is None or any(options.meaning(str(key)) for key in parts):
        return value, {}
    lists = [key for key, part in parts.items() if is_list_of_dicts(part)]
    if len(lists) != 1 or any(getattr(part, "ndim", 0) for key, part in parts.items() if key != lists[0]):
        return value, {}
    return parts[lists[0]], {str(key): part for key, part in parts.items() if key != lists[0]}


def _trajectories(value: Any, options: Options) -> dict[int, Any] | None:
    """The trajectories that a value holds, by number. None if it is one run of steps."""
    parts, items = as_dict(value), as_list(value)
    if parts is not None:
        items = _in_dict(parts, options)
    elif items and not _are_trajectories(items, options):
        items = None
    if not items or options.axes not in (None, "episode-step"):
        return None
    options.used.add("axes")
    return dict(enumerate(items))


def _in_dict(parts: Any, options: Options) -> Sequence[Any] | None:
    """Trajectories under keys such as "demo_0", or a dict that has a list of them for each field."""
    values = list(parts.values())
    if not any(options.meaning(str(key)) for key in parts):
        is_nested = all(as_dict(part) is not None and _parts_for(part, "action", options) for part in values)
        return values if is_nested else None
    lists = [as_list(part) for meaning in ("reward", "action") for part in _parts_for(parts, meaning, options)]
    if not lists or not lists[0] or not all(lists):
        return None
    if len({_length(item) for item in lists[0]} - {None}) < 2:  # equal lengths make arrays, which `axes_of` judges
        return None
    count = len(lists[0])
    for key, part in parts.items():
        if any(_length(leaf) not in (count, None) for leaf in _leaves(part)):
            raise DatasetError(f"{key!r} does not have {count} trajectories, as the rest do; see exclude=")
    return [_item_of_each(parts, at) for at in range(count)]


def _item_of_each(value: Any, at: int) -> Any:
    """The value with each list in it replaced by its item `at`."""
    parts = as_dict(value)
    if parts is not None:
        return {key: _item_of_each(part, at) for key, part in parts.items()}
    return value if _length(value) is None else value[at]


def _are_trajectories(items: Sequence[Any], options: Options) -> bool:
    """Whether the items of a list are trajectories, and not steps."""
    if options.axes:
        return options.axes == "episode-step"
    if _is_list_of_steps(items[0]):
        return True
    if _parts_of(items[0]) is None:
        return False
    # The first of these that the items have decides. A step has a single value of it, or always equally many.
    for meaning in ("reward", "action", *FLAG_MEANINGS):
        lengths = {_length(part) for item in items for part in _parts_for(item, meaning, options)}
        if None in lengths or lengths == {1}:
            return False
        if len(lengths) > 1:
            return True
        if lengths:
            return _has_time_axis(items, meaning, lengths.pop() or 0, options)
    return False


def _has_time_axis(items: Sequence[Any], meaning: str, length: int, options: Options) -> bool:
    """Whether items whose `meaning` always has the same `length` are trajectories.

    They may instead be the steps of a vector of environments, or steps with several rewards or actions.
    """
    obs_lengths = {_length(part) for part in _parts_for(items[0], "obs", options)}
    if obs_lengths == {length + 1}:
        return True
    if meaning != "reward":
        has_matrices = any(np.ndim(part) > 1 for part in _parts_for(items[0], "action", options))
        return obs_lengths <= {length} and (has_matrices or meaning != "action")

    def stacked(name: str) -> SourceArray:
        def read(lo: int, hi: int) -> Array:
            return np.array([as_array(name, _first_values(_named_parts(item)[name])) for item in items[lo:hi]])

        return SourceArray((len(items), *read(0, 1).shape[1:]), 1, read)

    usual = {name: stacked(name) for name in _named_parts(items[0]) if options.meaning(name)}
    return axes_of(usual, options) == "episode-step"


def _first_values(part: Any) -> Any:
    """An array with the leading axis of `part`, which may also be a group or a list of dicts."""
    return np.zeros((len(part), 1)) if is_list_of_dicts(part) else _leaves(part)[0]


def _is_list_of_steps(value: Any) -> bool:
    """Whether the items of a list are all dicts, or tuples or lists whose parts differ in type."""
    steps = as_list(value) or ()
    if not steps or len({type(step) for step in steps}) > 1:
        return False
    parts = as_list(steps[0])
    return as_dict(steps[0]) is not None or (parts is not None and len({type(part) for part in parts}) > 1)


def _parts_of(item: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict, or those of a tuple by their places."""
    return dict(enumerate(item)) if type(item) in (tuple, list) else as_dict(item)


def _named_parts(item: Any) -> dict[str, Any]:
    """The parts by name, with those of TorchRL's group "next" among them."""
    parts = {str(key): part for key, part in (_parts_of(item) or {}).items()}
    return parts | {f"next/{key}": part for key, part in (as_dict(parts.get("next")) or {}).items()}


def _parts_for(item: Any, meaning: str, options: Options) -> list[Any]:
    """The values of a dict that have a meaning. A group gives its members."""
    found = [part for name, part in _named_parts(item).items() if options.meaning(name) == meaning]
    return [leaf for part in found for leaf in _leaves(part)]


def _leaves(value: Any) -> list[Any]:
    parts = as_dict(value)
    return [value] if parts is None else [leaf for part in parts.values() for leaf in _leaves(part)]


def _length(value: Any) -> int | None:
    has_axis = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
    return len(value) if has_axis else None


def _episodes(trajectories: dict[int, Any], options: Options) -> Iterator[SourceBlock]:
    episodes = {}
    for number in options.pick(trajectories):
        with within(f"trajectory {number}"):
            episodes[number] = _named_contents(trajectories[number], options)
    _promote_dtypes([contents.arrays for contents in episodes.values()])
    for number, contents in episodes.items():
        yield from read_trajectory(contents.arrays, contents.values, options, f"trajectory {number}")


def _promote_dtypes(episodes: list[Arrays]) -> None:
    """Give each array one dtype. A list of Python's numbers may be all integers in one episode, and not in the next."""
    dtypes: dict[str, Any] = {}
    for arrays in episodes:
        for name, array in arrays.items():
            rows = array.whole()
            if len(rows) and rows.dtype.kind in "biuf":
                dtypes[name] = np.result_type(rows.dtype, dtypes.get(name, rows.dtype))
    for arrays in episodes:
        for name in arrays.keys() & dtypes.keys():
            rows = arrays[name].whole()
            if rows.dtype.kind in "biuf":
                arrays[name] = SourceArray.of(rows.astype(dtypes[name], copy=False))


def _named_contents(value: Any, options: Options) -> Contents:
    """`contents_of`, but it raises `DatasetError` if the arrays have only numbers for names."""
    contents = contents_of(value, options)
    names = list(contents.arrays)
    if names and all(top_level(name).isdecimal() for name in names) and not options.rename:
        raise DatasetError(
            f"its steps are tuples, whose parts have no names: give {names} theirs with rename={{'0': 'obs', '1': "
            "'action'}, and so on"
        )
    return contents
