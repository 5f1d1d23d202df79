"""Exporting a store as a dataset."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from .._util.arguments import whole_number
from .._util.paths import AnyPath, absolute
from .._util.progress import bar
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..bulk.output import new_file, retry_on_snapshots
from ..internals import buffer_of
from ..subset import StepSource
from .export import Export
from .formats import FORMATS

# Messages and the command's help list first the formats that no suffix picks, and then the rest by name.
_LISTED = sorted(FORMATS, key=lambda format: (bool(format.suffixes), format.name))
EXPORT_FORMATS = {format.name: format for format in _LISTED if format.writer is not None}
"""The formats that can be exported, by name."""
_SUFFIXES = {suffix: format.name for format in _LISTED for suffix in format.suffixes}


def export_dataset(
    buffer: StepSource | AnyPath,
    path: AnyPath,
    format: str | None = None,
    *,
    fps: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Write the live steps as a dataset, episode by episode. The dataset appears only once it is complete.

    Parameters
    ----------
    buffer : ReplayBuffer, Subset, str or path
        What to export. Hidden episodes are left out.
    path : str or path
        The file or folder to write.
    format : str, optional
        "lerobot", "minari", "d4rl", "diffusion-policy", "npz" or "parquet". By default it follows from the suffix of
        `path`. The first two have no suffix, so they must be named.
    fps : int, optional
        For LeRobot, the steps in a second. By default it is the store's note "fps", which an import from LeRobot sets.
    overwrite : bool
        Whether to replace a file that is at `path`, or a folder that holds a dataset in the same format.
    progress : bool or None
        Whether to show a progress bar. None shows one only on a terminal.

    Returns
    -------
    pathlib.Path
        `path`.

    Raises
    ------
    FileExistsError
        If something is at `path` that may not be replaced.
    DatasetError
        If the format cannot hold these steps.
    ValueError
        If neither `format` nor the suffix gives a known format, or `path` is the store, holds it or lies in it.
    ImportError
        If the format needs a package that is not installed.

    Warns
    -----
    ReplayWarning
        If the first steps of an episode have expired, which no format can record, or something else is left out.
    """
    format_name = format or _SUFFIXES.get(Path(path).suffix.lower())
    if format_name not in EXPORT_FORMATS:
        raise ValueError(
            f"got format={format!r} for {path}, expected one of {list(EXPORT_FORMATS)}, or a suffix of "
            f"{list(_SUFFIXES)}"
        )
    if fps is not None and format_name != "lerobot":
        raise ValueError(f"got fps={fps!r} for the format {format_name!r}, expected it only for 'lerobot'")
    fps = None if fps is None else whole_number(fps, "fps")
    chosen = EXPORT_FORMATS[format_name]

    def write(sources: Sequence[StepSource]) -> int:
        """Write the dataset, and return how many of its episodes lack their first steps."""
        table = sources[0].episodes()
        with (
            new_file(path, [buffer_of(source).path], overwrite, chosen.folder_marker) as target,
            bar("Exporting", int(table["length"].sum()), progress) as advance,
        ):
            buf, destination = buffer_of(sources[0]), Path(absolute(path))
            export = Export(buf, table, advance, destination, holds_any_field=chosen.holds_any_field, fps=fps)
            assert chosen.writer is not None
            chosen.writer.write(export, target)
        return int(table["expired"].sum())

    opened = contextlib.nullcontext(buffer) if isinstance(buffer, StepSource) else ReplayBuffer(buffer, mode="r")
    with opened as source:
        partly_expired = retry_on_snapshots([source], path, write)
    if partly_expired:
        warn(
            f"{partly_expired:,} of the episodes in {path} lack their first steps, which had expired, and the format "
            "cannot say so. To leave them out, export buf.subset(lambda table: ~table['expired'])"
        )
    return Path(path)
