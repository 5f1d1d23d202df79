"""The .npz files of the package `imitation`. Its newer form is a table of Hugging Face, which `arrow.py` reads."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..errors import DatasetError
from .reading.arrays import count_rows, end_flags, read_episodes
from .reading.npy import names_in, open_npz
from .reading.options import Options
from .reading.source import Source

_NEEDED = {"obs", "acts", "indices", "terminal"}


def detect(path: Path) -> bool:
    """Whether `path` is an .npz file with its arrays."""
    return path.is_file() and names_in(path) >= _NEEDED


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file. "indices" has the ends of all episodes but the last, and "terminal" a value for each episode."""
    arrays, values, _ = open_npz(path, stack, options)
    if missing := sorted({"indices", "terminal"} - arrays.keys()):
        raise DatasetError(f"it lacks {missing}, which show the episodes")
    indices, terminal = arrays.pop("indices").whole(), arrays.pop("terminal").whole()
    count = count_rows(arrays, options)
    stops = np.append(indices.astype(np.int64), count)
    if terminal.shape != stops.shape or not (stops > np.append(0, stops[:-1])).all():
        raise DatasetError(f"its {len(terminal)} episodes do not fit its 'indices', {indices!r:.80}")
    arrays |= end_flags(stops, terminal != 0)
    return Source(read_episodes(arrays, options, stops), count, values, episodes="as 'indices' says")
