"""Minari: metadata.json, and the episodes as HDF5 groups or Arrow folders, each with a final observation."""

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
from .arrays import FLAGS, as_flag, read_table
from .parquet import to_numpy
from .source import MARKER, Column, Marker, Options, Source, natural

NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
NOTES = ("dataset_id", "env_spec", "author", "algorithm_name", "description", "ref_min_score", "ref_max_score")


def _data_folder(path: Path) -> Path | None:
    folders = (
        [path / "data", path] if path.is_dir() else [path.parent] * (path.name in ("metadata.json", "main_data.hdf5"))
    )
    for folder in folders:
        if (folder / "metadata.json").is_file() and (
            (folder / "main_data.hdf5").exists() or folder.name == "data" or (folder / "0").is_dir()
        ):
            return folder
    return None


def detect(path: Path) -> bool:
    return _data_folder(path) is not None


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    if (folder := _data_folder(path)) is None:
        raise DatasetError("it has no data/metadata.json, as a Minari dataset does")
    metadata = json.loads((folder / "metadata.json").read_text("utf-8-sig"))
    marker, spaces = Marker.loads(metadata.get(MARKER)), {}
    for group, key in (("observations", "observation_space"), ("actions", "action_space")):
        spaces.update(_leaf_spaces(group, json.loads(metadata[key])) if key in metadata else {})
    if (kind := metadata.get("data_format", "hdf5")) == "hdf5":
        file = stack.enter_context(hdf5.open_file(folder / "main_data.hdf5"))
        keys = sorted((key for key in file if re.fullmatch(r"episode_\d+", key)), key=natural)
        episodes = (_from_hdf5(file[key]) for key in keys)
    else:
        keys = sorted((entry.name for entry in folder.iterdir() if entry.name.isdecimal()), key=int)
        episodes = (_from_arrow(folder / key, kind, spaces) for key in keys)
    if len(keys) != metadata.get("total_episodes", len(keys)):
        raise DatasetError(
            f"it is cut short: it has {len(keys)} episodes, and its metadata says {metadata['total_episodes']}"
        )

    def blocks() -> Iterator[Block]:
        for key, columns in zip(keys, episodes, strict=True):
            try:
                yield from _episode(columns, spaces, options, marker)
            except DatasetError as error:
                raise DatasetError(f"in episode {key}, {error}") from None

    attrs = marker.attrs if marker else {name: metadata[name] for name in NOTES if metadata.get(name) is not None}
    return Source(blocks(), metadata.get("total_steps"), attrs, ["terminated", "truncated"] if marker else None)


def _episode(
    columns: dict[str, Column], spaces: dict[str, Any], options: Options, marker: Marker | None
) -> Iterator[Block]:
    count = columns["rewards"].shape[0]
    for name, column in list(columns.items()):
        shape = tuple(spaces.get(name, {}).get("shape", ()))
        if len(shape) >= 2 and column.shape[1:] != shape:
            column = columns[name] = _jpeg(column, shape)
        if name.split("/")[0] == "observations" and column.shape[0] != count + 1:
            raise DatasetError(f"{name!r} has {column.shape[0]} rows, expected {count + 1}: one more than the steps")
        if name.startswith("infos/") and column.shape[0] == count + 1:  # the first is the reset's
            columns[name] = _rows(column, 1, count)
    if marker is None:  # Minari's names are fixed, and its shapes are its spaces', so nothing needs guessing
        plain = {group: field for field, group in NAMES.items()}
        names = {name: plain.get(top := name.split("/")[0], top) + name[len(top) :] for name in columns}
        blocks = read_table(columns, options, Marker(names, [], {}), np.array([count])).blocks
        return (
            Block({**rows, **{k: as_flag(k, rows[k]) & last for k in FLAGS if k in rows}}, last)
            for rows, last in blocks
        )
    blocks = read_table(
        columns,
        options,
        marker._replace(names={k: v for k, v in marker.names.items() if k in columns}),
        np.array([count]),
    ).blocks
    wanted = set(marker.names.values())
    return (
        Block({k: v for k, v in rows.items() if k in wanted or not k.startswith("next_obs")}, last)
        for rows, last in blocks
    )


def _rows(column: Column, skip: int, count: int) -> Column:
    return Column((count, *column.shape[1:]), column.itemsize, lambda lo, hi: column.read(lo + skip, hi + skip))


def _jpeg(column: Column, shape: tuple[int, ...]) -> Column:
    def decode(lo: int, hi: int) -> Array:
        image = require("PIL.Image", "datasets")
        frames = [np.asarray(image.open(io.BytesIO(bytes(data)), formats=["JPEG"])) for data in column.read(lo, hi)]
        return np.stack(frames).reshape(-1, *shape)

    return Column((column.shape[0], *shape), 1, decode)


def _leaf_spaces(name: str, space: dict[str, Any]) -> dict[str, Any]:
    if space["type"] in ("Dict", "Tuple"):
        parts = space["subspaces"].items() if space["type"] == "Dict" else enumerate(space["subspaces"])
        return {k: v for key, part in parts for k, v in _leaf_spaces(f"{name}/{key}", part).items()}
    if space["type"] == "MultiDiscrete":
        return {name: {"shape": np.shape(space["nvec"])}}
    return {name: {"shape": np.ravel(space["n"]).tolist()} if space["type"] == "MultiBinary" else space}


def _from_hdf5(group: Any) -> dict[str, Column]:
    found = hdf5.datasets(group).items()
    return {name.replace("/_index_", "/"): hdf5.column(dataset) for name, dataset in found if dataset.shape}


def _from_arrow(folder: Path, kind: str, spaces: dict[str, Any]) -> dict[str, Column]:
    parts = sorted((str(file) for file in folder.glob("part-*")), key=natural)
    table = require("pyarrow.dataset", "datasets").dataset(parts, format=kind).to_table()
    parts_of = (_arrow_columns(field.name, field, table[field.name].combine_chunks(), spaces) for field in table.schema)
    return {name: column for some in parts_of for name, column in some}


def _arrow_columns(name: str, field: Any, values: Any, spaces: dict[str, Any]) -> Iterator[tuple[str, Column]]:
    if str(field.type).startswith("struct"):
        for at, child in enumerate(field.type):
            yield from _arrow_columns(f"{name}/{child.name}", child, values.field(at), spaces)
        return
    if name.split("/")[0] not in ("observations", "infos"):
        values = values[:-1]  # padded to the length of the observations
    rows, shape = to_numpy(name, values), spaces.get(name, {}).get("shape")
    if (stated := (field.metadata or {}).get(b"shape")) is not None:
        shape = [int(length) for length in stated.split(b",") if length]
    if shape is not None and rows.dtype != object:
        rows = rows.reshape(len(rows), *shape)
    yield name, Column(rows.shape, rows.itemsize, lambda lo, hi: rows[lo:hi])
