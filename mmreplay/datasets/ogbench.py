"""The .npz files of OGBench. "terminals" flags the row with an episode's final observation, and none terminates."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from .reading.arrays import read_run
from .reading.npy import names_in, open_npz
from .reading.options import Options
from .reading.source import Source

_NEEDED = {"observations", "actions", "terminals"}
_NAME = re.compile(r".+-.+-v\d+(-\d+)?(-val)?\.npz")
_STATES = {"qpos", "qvel", "button_states"}


def detect(path: Path) -> bool:
    """Whether `path` could be such a file, and has either the simulator's state or a name like "cube-play-v0.npz"."""
    return (bool(_NAME.fullmatch(path.name)) or names_in(path) >= {"qpos", "qvel"}) and could_be(path)


def could_be(path: Path) -> bool:
    """Whether `path` has just OGBench's arrays, and several whole episodes of one length, as other data may too."""
    names = names_in(path) if path.is_file() else set()
    if not _NEEDED <= names <= _NEEDED | _STATES:
        return False
    with ExitStack() as stack:
        flags = open_npz(path, stack, Options(exclude=list(names - {"terminals"}))).arrays.get("terminals")
        if flags is None or len(flags.shape) != 1:
            return False
        lengths = np.diff(np.flatnonzero(flags.whole()), prepend=-1)
    are_whole = lengths.sum() == flags.shape[0]
    return bool(len(lengths) > 1 and are_whole and lengths.min() == lengths.max() > 1)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file."""
    arrays, values, _ = open_npz(path, stack, options)
    if options.renamed("terminals") is None and "terminals" in arrays:
        options.rename = {**options.rename, "terminals": "truncated"}
    return Source(read_run(arrays, options), attrs=values, alignment="final-obs")
