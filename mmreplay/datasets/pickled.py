"""A pickle, or a .npy file that holds one: a dict of arrays, or a list of steps or of trajectories."""

import gzip
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..classic._pickles import load_joblib, unpickle
from .reading.files import GZIP_MAGIC, files_at, has_suffix, starts_with
from .reading.npy import holds_objects, open_npy
from .reading.object_source import object_source
from .reading.options import Options
from .reading.source import Source

_SUFFIXES = (".pkl", ".pickle", ".p", ".pkl.gz", ".pickle.gz", ".joblib", ".npy")


def detect(path: Path) -> bool:
    """Whether `path` is named like a pickle or is a .npy file of objects, or is a folder that has only such files."""
    files = files_at(path, _SUFFIXES)
    return bool(files) and all(
        holds_objects(one) if has_suffix(one, [".npy"]) else has_suffix(one, _SUFFIXES) for one in files
    )


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files, each of which is loaded whole."""
    return object_source(path, files_at(path, _SUFFIXES), lambda file: _load(file, options.trust), options)


def _load(path: Path, trust: bool) -> Any:
    if has_suffix(path, [".joblib"]):
        return load_joblib(path, trust)
    file: Any
    with gzip.open(path) if starts_with(path, GZIP_MAGIC) else open(path, "rb") as file:
        if holds_objects(path):
            return open_npy("", file, trust)
        loaded = [unpickle(file, trust)]
        while file.peek(1):  # people often append a pickle for each trajectory
            loaded.append(unpickle(file, trust))
    return loaded if len(loaded) > 1 else loaded[0]
