"""The format of ALOHA and ACT: an HDF5 file for each episode, whose cameras may be padded JPEG files."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .hdf5_episodes import read_files
from .reading import hdf5
from .reading.files import files_at
from .reading.options import Options
from .reading.source import Source

_ABOUT_PADDING = ("compress", "compress_len")  # the JPEG files show their own ends


def detect(path: Path) -> bool:
    """Whether `path` is the file of an episode, or a folder of them."""
    is_numbered = all(re.fullmatch(r"episode_\d+", file.stem) for file in files_at(path, hdf5.SUFFIXES))
    return is_numbered and hdf5.is_file_with(path, _is_episode)


def _is_episode(file: Any) -> bool:
    has_flags = any(name in file for name in ("terminals", "timeouts", "dones", "done"))
    return "action" in file and hdf5.is_group(file.get("observations")) and not has_flags


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the episodes one at a time, in the order of their numbers."""
    return Source(read_files(path, options, _ABOUT_PADDING), episodes="at the end of each file", finished=True)
