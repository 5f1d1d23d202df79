"""HDF5 as people lay it out by hand: a numbered group for each episode, or a folder with a numbered file for each."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import DatasetError
from .reading import hdf5
from .reading.arrays import read_trajectory
from .reading.files import files_at, origin_of, within
from .reading.options import Options
from .reading.source import Source, SourceBlock

_NUMBERED = re.compile(r"(?:episode|ep|trajectory|traj|demo|rollout|path)?[ _-]?(\d+)", re.IGNORECASE)
_METADATA = ("meta", "metadata")
_MINARI = "main_data.hdf5"


def detect(path: Path) -> bool:
    """Whether `path` is such a file or folder."""
    if path.is_dir():
        return len(_numbered_files(path)) > 1
    return path.name != _MINARI and hdf5.is_file_with(path, _episodes_in)


def _by_number(names: Iterable[str]) -> dict[int, str]:
    """The names by their numbers. It is empty unless each name has a number that no other has."""
    names = list(names)
    numbered = {int(match[1]): name for name in names if (match := _NUMBERED.fullmatch(name))}
    return numbered if len(numbered) == len(names) else {}


def _numbered_files(path: Path) -> dict[int, Path]:
    files = files_at(path, hdf5.SUFFIXES)
    by_stem = {file.stem: file for file in files}
    return {number: by_stem[stem] for number, stem in _by_number(file.stem for file in files).items()}


def _episodes_in(group: Any) -> dict[int, str]:
    """The paths of the episodes, at the top of the file or in its only group."""
    names = [name for name in group if name not in _METADATA]
    if len(names) == 1 and not _by_number(names) and hdf5.is_group(group.get(names[0])):
        names = [f"{names[0]}/{name}" for name in group[names[0]]]
    paths = {name.rpartition("/")[2]: name for name in names}
    numbered = {number: paths[name] for number, name in _by_number(paths).items()}
    return numbered if numbered and hdf5.is_group(group.get(next(iter(numbered.values())))) else {}


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the episodes one at a time, in the order of their numbers."""
    source = Source(iter(()), episodes="as stored", flags_may_repeat=False, finished=True, alignment=None)
    if path.is_dir():
        source.blocks = read_files(path, options)
        return source
    file = stack.enter_context(hdf5.open_file(path))
    keys = _episodes_in(file)
    if not keys:
        raise DatasetError(f"it has {list(file)[:10]}, expected only numbered groups, such as 'episode_0'")
    source.attrs = hdf5.attributes(file)
    for name in [name for name in _METADATA if name in file and options.wants(name)]:
        options.leave_out(name, "it is not an episode")
    source.blocks = (
        block for number in options.pick(keys) for block in _episode(file[keys[number]], options, keys[number])
    )
    return source


def read_files(path: Path, options: Options, unwanted: Iterable[str] = ()) -> Iterator[SourceBlock]:
    """Yield the episode of each file, without the `unwanted` arrays and facts."""
    files = _numbered_files(path) or ({0: path} if path.is_file() else {})
    if not files:
        raise DatasetError("its files are not numbered as in 'episode_0.hdf5', or two have the same number")
    for number in options.pick(files):
        origin = origin_of(files[number], path)
        with within(origin), hdf5.open_file(files[number]) as file:
            yield from (block._replace(origin=origin) for block in _episode(file, options, "", unwanted))


def _episode(group: Any, options: Options, origin: str, unwanted: Iterable[str] = ()) -> Iterator[SourceBlock]:
    with within(origin):
        arrays, facts = hdf5.contents_of(group, options)
    for name in unwanted:
        arrays.pop(name, None)
        facts.pop(name, None)
    return read_trajectory(arrays, facts, options, origin)
