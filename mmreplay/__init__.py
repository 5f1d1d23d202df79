"""A crash-safe replay buffer for reinforcement learning, stored as zarr and read through mmap."""

import importlib
import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError("mmreplay needs POSIX maps and file locks. On Windows, run it under WSL 2, on a Linux folder.")
if sys.byteorder != "little":
    raise ImportError("mmreplay maps little-endian files as they are, so it needs a little-endian processor.")

from . import errors
from ._util.prefetch import Prefetcher
from .analysis.stats import FieldStats
from .batch import Batch
from .buffer import ReplayBuffer
from .bulk.copying import copy, merge
from .mix import Mix
from .prioritized import Prioritized
from .rate_limit import RateLimit
from .sampling.draw import Draw, Selector, View
from .sampling.epochs import Epochs
from .sampling.hindsight import Hindsight
from .sampling.nstep import NStep
from .sampling.offsets import Offsets
from .sampling.queue import Queue
from .sampling.selectors import Episodes, Newest
from .sampling.steps import Steps
from .sampling.whole import WholeEpisodes
from .sampling.window import Window
from .schema.field import Field
from .subset import Subset
from .writer import VectorWriter, Writer

if TYPE_CHECKING:
    from .datasets.load import import_dataset
    from .datasets.save import export_dataset
else:
    # The dataset formats are many, so they are imported only when they are first asked for.
    _LAZY = {"import_dataset": ".datasets.load", "export_dataset": ".datasets.save"}

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


# Pickles from release 0.1 look for functions and classes in these modules, which have moved.
for _old, _new in (("analysis.copying", "bulk.copying"), ("prefetch", "_util.prefetch"), ("values", "schema.values")):
    sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_new}"]

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Draw",
    "Episodes",
    "Epochs",
    "Field",
    "FieldStats",
    "Hindsight",
    "Mix",
    "NStep",
    "Newest",
    "Offsets",
    "Prefetcher",
    "Prioritized",
    "Queue",
    "RateLimit",
    "ReplayBuffer",
    "Selector",
    "Steps",
    "Subset",
    "VectorWriter",
    "View",
    "WholeEpisodes",
    "Window",
    "Writer",
    "copy",
    "errors",
    "export_dataset",
    "import_dataset",
    "merge",
]
