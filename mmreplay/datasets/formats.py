"""The dataset formats. To add one, write a module with the functions described here, and list it in `FORMATS`.

Every format's module is imported at once, so a module must import optional packages only inside its functions.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

from . import (
    aloha,
    arrow,
    classic,
    csv,
    d3rlpy,
    d4rl,
    diffusion,
    dqn,
    dreamer,
    hdf5_episodes,
    imitation,
    lerobot,
    lerobot_export,
    maniskill,
    minari,
    minari_export,
    npy,
    npz,
    ogbench,
    parquet,
    pickled,
    rlds,
    robomimic,
    tianshou,
    torch,
)
from .export import Export
from .reading.options import Options
from .reading.source import Source


class FormatReader(Protocol):
    """A module that imports a format."""

    def detect(self, path: Path) -> bool:
        """Whether `path` looks like a dataset in this format. It may be any file or folder."""

    def read(self, path: Path, options: Options, stack: ExitStack) -> Source:
        """Open the dataset. Files that are entered into `stack` stay open until the import is over.

        If the caller named the format, `path` may be a file that `detect` did not accept. The text of a `DatasetError`
        is put after "cannot import <path>: ", and most other errors are reported as damage.
        """


class FormatWriter(Protocol):
    """A module that exports a format."""

    def write(self, export: Export, path: Path) -> None:
        """Create the dataset at `path`, a temporary place with the output's name. The caller syncs and moves it.

        Raises `DatasetError` if the format cannot hold the steps.
        """


class Format(NamedTuple):
    """What importing and exporting need to know about one format."""

    name: str
    """The value of `format=` that picks it."""
    reader: FormatReader
    """The module that detects and reads it."""
    writer: FormatWriter | None = None
    """The module that writes it, or None if it can only be imported."""
    suffixes: tuple[str, ...] = ()
    """The suffixes, in lower case, that pick it for an export with no `format=`."""
    folder_marker: str | None = None
    """A path inside every folder of this format. An export replaces a folder with files in it only if it has this."""
    holds_any_field: bool = False
    """Whether its writer takes ragged, bytes and bfloat16 fields as they are."""
    is_general: bool = False
    """Whether such files are often not datasets. In a folder, they then count only if it has no other format."""


# Detection tries the formats in this order, so the more specific of two comes first.
FORMATS = (
    Format("minari", minari, minari_export, folder_marker="data/metadata.json"),
    Format("lerobot", lerobot, lerobot_export, folder_marker="meta/info.json"),
    Format("rlds", rlds),
    Format("diffusion-policy", diffusion, diffusion, suffixes=(".zarr", ".zip"), folder_marker="meta/episode_ends"),
    Format("dqn-replay", dqn),
    Format("imitation", imitation),
    Format("ogbench", ogbench),
    Format("dreamer", dreamer),
    Format("npz", npz, npz, suffixes=(".npz",)),
    Format("robomimic", robomimic),
    Format("maniskill", maniskill),
    Format("d3rlpy", d3rlpy),
    Format("tianshou", tianshou),
    Format("aloha", aloha),
    Format("hdf5-episodes", hdf5_episodes),
    Format("d4rl", d4rl, d4rl, suffixes=(".hdf5", ".h5")),
    Format("classic", classic),
    Format("parquet", parquet, parquet, suffixes=(".parquet",), holds_any_field=True, is_general=True),
    Format("arrow", arrow, is_general=True),
    Format("csv", csv, is_general=True),
    Format("torch", torch, is_general=True),
    Format("pickle", pickled, is_general=True),
    Format("npy", npy, is_general=True),
)
READERS = {format.name: format.reader for format in FORMATS}
"""The module that reads each format, in the order of detection."""
