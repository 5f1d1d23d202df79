"""The format of ALOHA and ACT: an HDF5 file for each episode, whose cameras may be padded JPEG files."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import DatasetError
from .reading import hdf5
from .reading.arrays import read_run
from .reading.files import files_at, origin_of, within
from .reading.options import Options
from .reading.source import Source, SourceBlock

_NUMBER = re.compile(r"episode_(\d+)\.\w+")
_FILE_SIZES = "compress_len"  # the files show their own ends, and this does not say which of its rows is which camera


def detect(path: Path) -> bool:
    """Whether `path` is the file of an episode, or a folder of them."""
    return all(_NUMBER.fullmatch(file.name) for file in files_at(path, hdf5.SUFFIXES)) and hdf5.is_file_with(
        path, _is_episode
    )


def _is_episode(file: Any) -> bool:
    has_flags = any(name in file for name in ("terminals", "timeouts", "dones", "done"))
    return "action" in file and hdf5.is_group(file.get("observations")) and not has_flags


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the episodes one at a time, in the order of their numbers."""
    found = files_at(path, hdf5.SUFFIXES)
    files = {int(match[1]) if (match := _NUMBER.fullmatch(file.name)) else at: file for at, file in enumerate(found)}
    if len(files) < len(found):
        raise DatasetError("two of its files have the same number; move one away")

    def blocks(numbers: list[int]) -> Iterator[SourceBlock]:
        for number in numbers:
            origin = origin_of(files[number], path)
            with within(origin), hdf5.open_file(files[number]) as file:
                arrays, facts = hdf5.contents_of(file, options)
                arrays.pop(_FILE_SIZES, None)
                facts.pop("compress", None)
                for block in read_run(arrays, options, facts):
                    yield block._replace(origin=origin)

    return Source(blocks(options.pick(files)), episodes="at the end of each file", finished=True)
