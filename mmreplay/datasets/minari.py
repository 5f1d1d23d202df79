"""Reading a Minari dataset: metadata.json, and an HDF5 group or an Arrow folder for each episode.

An episode has its final observation, so its observations have one more row than it has steps.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.optional import require
from ..errors import DatasetError
from ..schema.ragged import as_objects
from .marker import FLAGS, MARKER, Marker
from .reading import hdf5
from .reading.arrays import Arrays, Facts, read_run
from .reading.columns import to_numpy
from .reading.files import natural_order, read_json, within
from .reading.flat_names import in_group, top_level, with_top_renamed
from .reading.options import Options
from .reading.source import Source, SourceArray, SourceBlock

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
OWN_FACTS = ("id", "total_steps", "seed")
"""Attributes of an episode that Minari itself uses."""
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
    metadata = read_json(folder / "metadata.json")
    marker = Marker.loads(metadata.get(MARKER))
    spaces = {}
    for name, key in (("observations", "observation_space"), ("actions", "action_space")):
        if key in metadata:
            spaces.update(_leaf_spaces(name, json.loads(metadata[key])))
    data_format = metadata.get("data_format", "hdf5")
    if data_format == "hdf5":
        with within("main_data.hdf5"):
            file = stack.enter_context(hdf5.open_file(folder / "main_data.hdf5"))
            keys = hdf5.numbered(file, "episode_")
    else:
        keys = {int(entry.name): entry.name for entry in folder.iterdir() if entry.name.isdecimal()}
    if options.episodes is None and len(keys) != metadata.get("total_episodes", len(keys)):
        raise DatasetError(
            f"it is cut short: it has {len(keys)} episodes, and its metadata says {metadata['total_episodes']}; "
            "episodes= imports some"
        )
    numbers = options.pick(keys)
    images: dict[str, str | None] = {}  # the arrays of JPEG files, which get no codec. The first episode fills it
    # There is no array for `next_obs`, but the marker lists it if the store had it.
    has_next = not marker or bool(in_group(marker.names.values(), "next_obs"))

    def blocks() -> Iterator[SourceBlock]:
        for key in map(keys.__getitem__, numbers):
            with within(f"episode {key}"):
                if data_format == "hdf5":
                    arrays, facts = _hdf5_episode(file[key], options)
                else:
                    arrays, facts = _arrow_episode(folder / key, data_format, spaces, options)
                arrays = _step_arrays(arrays, spaces, images, has_next)
            yield from read_run(arrays, options, _labels(facts, marker), f"episode {key}")

    total = metadata.get("total_steps") if options.episodes is None else None
    source = Source(blocks(), total, episodes="as stored", image_codecs=images)
    if marker:
        names = {name: field for name, field in marker.names.items() if top_level(field) != "next_obs"}
        source.marker, source.attrs = marker._replace(names=names, ends=list(FLAGS)), marker.attrs
    else:
        source.name_of = lambda name: with_top_renamed(name, _FIELD_NAMES)
        source.attrs = {name: metadata[name] for name in NOTES if metadata.get(name) is not None}
    return source


def _labels(facts: Facts, marker: Marker | None) -> Facts:
    """The facts that the episode table does not have anyway. Seeds are text, since most have 64 bits."""
    names = marker.labels if marker else {}
    own = {name for name in facts if name in OWN_FACTS or name.startswith("rewards_")} - names.keys()
    kept = {name: value for name, value in facts.items() if name not in own}
    seed = {} if facts.get("seed") is None else {"seed": str(facts["seed"])}
    return {names.get(name, name): value for name, value in (kept | seed).items()}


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


def _step_arrays(arrays: Arrays, spaces: dict[str, Any], images: dict[str, str | None], has_next: bool) -> Arrays:
    """Adapt the arrays of an episode: drop the info of the reset, and note in `images` those that have JPEG files."""
    count = next(array.shape[0] for name, array in arrays.items() if top_level(name) not in ("observations", "infos"))
    adapted = {}
    for name, array in arrays.items():
        shape = tuple(spaces.get(name, {}).get("shape", ()))
        if len(shape) >= 2 and array.shape[1:] != shape:  # the space is of images, but the rows are not
            images[name] = None
            array = _as_files(array)
        if top_level(name) == "observations" and array.shape[0] != count + 1:
            raise DatasetError(f"{name!r} has {array.shape[0]} rows, expected {count + 1}: one more than the steps")
        if top_level(name) == "observations" and not has_next:
            array = array.part(0, count)
        elif name.startswith("infos/") and array.shape[0] == count + 1:
            array = array.part(1, count + 1)
        adapted[name] = array
    return adapted


def _as_files(array: SourceArray) -> SourceArray:
    size = len(array.read(0, 1)[0])
    return SourceArray(array.shape[:1], size, lambda lo, hi: as_objects(list(map(bytes, array.read(lo, hi)))))


def _hdf5_episode(group: Any, options: Options) -> tuple[Arrays, Facts]:
    """The arrays and facts of one episode. The part of a Tuple that Minari names "_index_0" becomes "0"."""
    datasets = hdf5.datasets_in(group, options, lambda name: name.replace("/_index_", "/"))
    values = {name: hdf5.value_of(dataset) for name, dataset in datasets.items() if not dataset.shape}
    arrays = {name: hdf5.source_array(name, dataset) for name, dataset in datasets.items() if dataset.shape}
    return arrays, hdf5.attributes(group) | values


def _arrow_episode(folder: Path, data_format: str, spaces: dict[str, Any], options: Options) -> tuple[Arrays, Facts]:
    """The arrays and facts of one episode, which is read whole."""
    parts = sorted((str(file) for file in folder.glob("part-*")), key=natural_order)
    table = require("pyarrow.dataset", "datasets").dataset(parts, format=data_format).to_table()
    arrays: Arrays = {}
    for field in table.schema:
        arrays.update(_arrow_columns(field.name, field, table[field.name].combine_chunks(), spaces, options))
    return arrays, read_json(folder / "metadata.json") if (folder / "metadata.json").exists() else {}


def _arrow_columns(
    name: str, field: Any, values: Any, spaces: dict[str, Any], options: Options
) -> Iterator[tuple[str, SourceArray]]:
    """Yield the flat name and the rows of an Arrow column, or of each leaf if it is a struct."""
    if not options.wants(name):
        return
    if str(field.type).startswith("struct"):
        for at, child in enumerate(field.type):
            yield from _arrow_columns(f"{name}/{child.name}", child, values.field(at), spaces, options)
        return
    if top_level(name) not in ("observations", "infos"):
        values = values[:-1]  # Minari pads the other columns to the length of the observations
    rows = to_numpy(name, values, options)
    shape = spaces.get(name, {}).get("shape")
    stated_shape = (field.metadata or {}).get(b"shape")
    if stated_shape is not None:
        shape = [int(length) for length in stated_shape.split(b",") if length]
    if shape is not None and rows.dtype != object:
        rows = rows.reshape(len(rows), *shape)
    yield name, SourceArray.of(rows)
