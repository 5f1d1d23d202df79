"""What `torch.save` wrote: a dict of tensors, or a list of steps or of trajectories. One file, or a folder of them."""

import pickle
import re
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._util.optional import require
from ..errors import DatasetError
from .reading.files import files_at, has_files
from .reading.object_source import object_source
from .reading.options import Options
from .reading.source import Source

_SUFFIXES = (".pt", ".pth")


def detect(path: Path) -> bool:
    """Whether `path` is named like such a file, or is a folder that has one."""
    return has_files(path, _SUFFIXES)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. Their tensors are mapped, and not loaded."""
    return object_source(path, files_at(path, _SUFFIXES), lambda file: _load(file, options.trust), options)


def _load(path: Path, trust: bool) -> Any:
    try:
        return require("torch", "torch").load(path, "cpu", weights_only=not trust, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if trust or not named:
            raise pickle.UnpicklingError(str(error).rpartition("error:")[2].partition("Check the")[0].strip()) from None
        raise DatasetError(
            f"its pickle names {named[1]}, expected only plain containers and tensors; trust=True loads it, and runs "
            "whatever code it holds"
        ) from None
