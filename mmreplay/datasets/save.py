"""Exporting."""

import warnings
from pathlib import Path

from .._util.paths import AnyPath
from .._util.progress import bar
from ..buffer import ReplayBuffer
from ..bulk.output import new_file, retry_on_snapshots
from ..errors import ReplayWarning
from . import d4rl, diffusion, minari_export, npz, parquet
from .export import Export

WRITERS = {"minari": minari_export, "d4rl": d4rl, "diffusion-policy": diffusion, "npz": npz, "parquet": parquet}
_SUFFIXES = {
    ".hdf5": "d4rl",
    ".h5": "d4rl",
    ".zarr": "diffusion-policy",
    ".zip": "diffusion-policy",
    ".npz": "npz",
    ".parquet": "parquet",
}
_FOLDER_MARKS = {"minari": "data/metadata.json", "diffusion-policy": "meta/episode_ends"}


def export_dataset(
    buffer: ReplayBuffer | AnyPath,
    path: AnyPath,
    format: str | None = None,
    *,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Write the live steps as a dataset, episode by episode. It appears only once it is complete.

    Parameters
    ----------
    buffer : ReplayBuffer, str or path
        The store to export.
    path : str or path
        The file or folder to write.
    format : str, optional
        "minari", "d4rl", "diffusion-policy", "npz" or "parquet". All but the first also follow from their usual suffix.
    overwrite : bool
        Whether to replace a dataset that is at `path`.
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
    """
    if not isinstance(buffer, ReplayBuffer):
        with ReplayBuffer(buffer, mode="r") as opened:
            return export_dataset(opened, path, format, overwrite=overwrite, progress=progress)
    if (kind := format or _SUFFIXES.get(Path(path).suffix.lower())) not in WRITERS:
        raise ValueError(
            f"got format={format!r} for {path}, expected one of {list(WRITERS)}, or a suffix of {list(_SUFFIXES)}"
        )

    def write(buffers: list[ReplayBuffer]) -> int:
        table = buffers[0].episodes()
        with (
            new_file(path, [buffer.path], overwrite, _FOLDER_MARKS.get(kind)) as target,
            bar("Exporting", int(table["length"].sum()), progress) as advance,
        ):
            WRITERS[kind].write(Export(buffers[0], table, advance), target)
        return int(table["expired"].sum())

    if fragments := retry_on_snapshots([buffer], path, write):
        warnings.warn(
            f"{fragments:,} of the episodes in {path} lack their first steps, which had expired, and the format cannot "
            "say so. To leave them out, export a copy made with episodes=lambda table: ~table['expired']",
            ReplayWarning,
            stacklevel=2,
        )
    return Path(path)
