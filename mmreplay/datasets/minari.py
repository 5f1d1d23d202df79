"""Reading a Minari dataset: metadata.json, and an HDF5 group or an Arrow folder for each episode.

An episode has its final observation, so its observations have one more row than it has steps.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array
from . import hdf5
from .arrays import as_flag, read_arrays
from .parquet import to_numpy
from .source import FLAGS, MARKER, Marker, Options, Source, SourceArray, natural_order, top_level, with_top_renamed

ARRAY_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
"""Minari's name for each of the usual fields."""
NOTES = ("dataset_id", "env_spec", "author", "algorithm_name", "description", "ref_min_score", "ref_max_score")
"""The entries of metadata.json that an import turns into notes, and an export takes from them."""
_FIELD_NAMES = {name: field for field, name in ARRAY_NAMES.items()}


def detect(path: Path) -> bool:
    """Whether `path` is a dataset's folder, the "data" folder in it, or its metadata.json or main_data.hdf5."""
    return _data_folder(path) is not None


def _data_folder(path: Path) -> Path | None:
    """The folder that has metadata.json and the episodes, or None if `path` is not part of a Minari dataset."""
    if path.is_dir():
        candidates = [path / "data", path]
    elif path.name in ("metadata.json", "main_data.hdf5"):
        candidates = [path.parent]
    else:
        return None
    for folder in candidates:
        if not (folder / "metadata.json").is_file():
            continue
        if (folder / "main_data.hdf5").exists() or folder.name == "data" or (folder / "0").is_dir():
            return folder
    return None


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the dataset. Its episodes are opened one at a time, in the order of their numbers."""
    folder = _data_folder(path)
    if folder is None:
        raise DatasetError("it has no data/metadata.json, as a Minari dataset does")
    metadata = json.loads((folder / "metadata.json").read_text("utf-8-sig"))
    marker = Marker.loads(metadata.get(MARKER))
    spaces = {}
    for name, key in (("observations", "observation_space"), ("actions", "action_space")):
        if key in metadata:
            spaces.update(_leaf_spaces(name, json.loads(metadata[key])))
    data_format = metadata.get("data_format", "hdf5")
    if data_format == "hdf5":
        file = stack.enter_context(hdf5.open_file(folder / "main_data.hdf5"))
        keys = sorted((key for key in file if re.fullmatch(r"episode_\d+", key)), key=natural_order)
        episodes = (_hdf5_episode(file[key]) for key in keys)
    else:
        keys = sorted((entry.name for entry in folder.iterdir() if entry.name.isdecimal()), key=int)
        episodes = (_arrow_episode(folder / key, data_format, spaces) for key in keys)
    if len(keys) != metadata.get("total_episodes", len(keys)):
        raise DatasetError(
            f"it is cut short: it has {len(keys)} episodes, and its metadata says {metadata['total_episodes']}"
        )

    def blocks() -> Iterator[Block]:
        for key, columns in zip(keys, episodes, strict=True):
            try:
                yield from _episode_blocks(columns, spaces, options, marker)
            except DatasetError as error:
                raise DatasetError(f"in episode {key}, {error}") from None

    if marker:
        return Source(blocks(), metadata.get("total_steps"), marker.attrs, ends=FLAGS)
    attrs = {name: metadata[name] for name in NOTES if metadata.get(name) is not None}
    return Source(blocks(), metadata.get("total_steps"), attrs)


def _leaf_spaces(name: str, space: dict[str, Any]) -> dict[str, Any]:
    """Flatten a serialized Gymnasium space to one for each array, with a "shape" if its rows have axes."""
    if space["type"] in ("Dict", "Tuple"):
        parts = space["subspaces"].items() if space["type"] == "Dict" else enumerate(space["subspaces"])
        leaves = {}
        for key, part in parts:
            leaves.update(_leaf_spaces(f"{name}/{key}", part))
        return leaves
    if space["type"] == "MultiDiscrete":
        return {name: {"shape": np.shape(space["nvec"])}}
    if space["type"] == "MultiBinary":
        return {name: {"shape": np.ravel(space["n"]).tolist()}}
    return {name: space}


def _episode_blocks(
    columns: dict[str, SourceArray], spaces: dict[str, Any], options: Options, marker: Marker | None
) -> Iterator[Block]:
    """Yield the steps of one episode."""
    count = columns["rewards"].shape[0]
    columns = {name: _step_column(name, column, spaces, count) for name, column in columns.items()}
    stops = np.array([count])
    if marker is None:
        # Minari's names are fixed and its spaces give the shapes. A marker keeps `read_arrays` from changing either.
        names = {name: with_top_renamed(name, _FIELD_NAMES) for name in columns}
        for rows, last in read_arrays(columns, options, Marker(names, [], {}), stops).blocks:
            flags = {name: as_flag(name, rows[name]) & last for name in FLAGS if name in rows}
            yield Block({**rows, **flags}, last)
    else:
        # The marker lists `next_obs` only if the store had it, and there is no array of that name in either case.
        names = {name: field for name, field in marker.names.items() if name in columns}
        exported = set(marker.names.values())
        for rows, last in read_arrays(columns, options, marker._replace(names=names), stops).blocks:
            kept = [name for name in rows if name in exported or not name.startswith("next_obs")]
            yield Block({name: rows[name] for name in kept}, last)


def _step_column(name: str, column: SourceArray, spaces: dict[str, Any], count: int) -> SourceArray:
    """Adapt an array of an episode of `count` steps: decode its JPEG images, and drop the info of the reset."""
    shape = tuple(spaces.get(name, {}).get("shape", ()))
    if len(shape) >= 2 and column.shape[1:] != shape:  # the space is of images, but the rows are not
        column = _decoded_jpegs(column, shape)
    if top_level(name) == "observations" and column.shape[0] != count + 1:
        raise DatasetError(f"{name!r} has {column.shape[0]} rows, expected {count + 1}: one more than the steps")
    if name.startswith("infos/") and column.shape[0] == count + 1:
        return SourceArray((count, *column.shape[1:]), column.itemsize, lambda lo, hi: column.read(lo + 1, hi + 1))
    return column


def _decoded_jpegs(column: SourceArray, shape: tuple[int, ...]) -> SourceArray:
    def decode(lo: int, hi: int) -> Array:
        image = require("PIL.Image", "datasets")
        frames = [np.asarray(image.open(io.BytesIO(bytes(data)), formats=["JPEG"])) for data in column.read(lo, hi)]
        return np.stack(frames).reshape(-1, *shape)

    return SourceArray((column.shape[0], *shape), itemsize=1, read=decode)


def _hdf5_episode(group: Any) -> dict[str, SourceArray]:
    """The arrays of one episode. Minari names the parts of a Tuple "_index_0" and so on, and they become "0"."""
    arrays = hdf5.arrays_in(group)
    return {name.replace("/_index_", "/"): hdf5.column(array) for name, array in arrays.items() if array.shape}


def _arrow_episode(folder: Path, data_format: str, spaces: dict[str, Any]) -> dict[str, SourceArray]:
    """The arrays of one episode, which is read whole."""
    parts = sorted((str(file) for file in folder.glob("part-*")), key=natural_order)
    table = require("pyarrow.dataset", "datasets").dataset(parts, format=data_format).to_table()
    columns: dict[str, SourceArray] = {}
    for field in table.schema:
        columns.update(_arrow_columns(field.name, field, table[field.name].combine_chunks(), spaces))
    return columns


def _arrow_columns(name: str, field: Any, values: Any, spaces: dict[str, Any]) -> Iterator[tuple[str, SourceArray]]:
    """Yield the flat name and the rows of an Arrow column, or of each leaf if it is a struct."""
    if str(field.type).startswith("struct"):
        for at, child in enumerate(field.type):
            yield from _arrow_columns(f"{name}/{child.name}", child, values.field(at), spaces)
        return
    if top_level(name) not in ("observations", "infos"):
        values = values[:-1]  # Minari pads the other columns to the length of the observations
    rows = to_numpy(name, values)
    shape = spaces.get(name, {}).get("shape")
    stated_shape = (field.metadata or {}).get(b"shape")
    if stated_shape is not None:
        shape = [int(length) for length in stated_shape.split(b",") if length]
    if shape is not None and rows.dtype != object:
        rows = rows.reshape(len(rows), *shape)
    yield name, SourceArray(rows.shape, rows.itemsize, lambda lo, hi: rows[lo:hi])
