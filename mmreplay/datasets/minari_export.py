"""Writing a Minari dataset in its HDF5 form. Images are written as they are, and not as JPEG."""

import json
import os
import re
import string
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.kinds import Text, kind_of
from ..schema.names import nest
from .export import Export
from .marker import MARKER, Marker
from .minari import ARRAY_NAMES, NOTES, OWN_FACTS
from .reading import hdf5
from .reading.flat_names import in_group, top_level

_MINARI_VERSION = "0.5.3"
_VERSION_FOR_IMAGES = "0.5.4"  # 0.5.3 takes all images for JPEG files
_DISCRETE_LIMIT = 1 << 31  # integers that are spread more widely get a Box space

_Bounds = dict[str, tuple[int, int]]
"""The least and the greatest value seen in each field. For text, they are lengths."""


def write(export: Export, path: Path) -> None:
    """Write data/main_data.hdf5 and data/metadata.json in the new folder `path`."""
    export.require("Minari", "obs", "action", "reward")
    _require_matching_next_obs(export)
    marker = export.marker(_array_name, flagged=True, label_prefix="", not_for_labels=OWN_FACTS)
    bounds: _Bounds = {}
    (path / "data").mkdir(parents=True)
    with hdf5.open_file(path / "data/main_data.hdf5", "w") as file:
        writer = _EpisodeWriter(file, export, marker)
        for block in export.flagged_blocks():
            _widen_bounds(bounds, block)
            writer.write(block)
    spaces = nest({name: (field, bounds.get(name, (0, 0))) for name, field in export.schema.items()})
    metadata = {
        **{key: marker.attrs[key] for key in NOTES if key in marker.attrs},
        "dataset_id": _dataset_id(export.destination),
        "minari_version": _VERSION_FOR_IMAGES if _has_images(export) else _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": writer.episodes_done,
        "total_steps": export.count,
        "dataset_size": round((path / "data/main_data.hdf5").stat().st_size / 1e6, 1),  # in megabytes
        "observation_space": json.dumps(_space(spaces["obs"])),
        "action_space": json.dumps(_space(spaces["action"])),
        MARKER: marker.dumps(),
    }
    (path / "data/metadata.json").write_text(json.dumps(metadata))


def _require_matching_next_obs(export: Export) -> None:
    """Raise `DatasetError` if there is a `next_obs` whose fields, shapes or dtypes differ from those of `obs`."""

    def forms(group: str) -> dict[str, Any]:
        kinds = {name: kind_of(export.schema[name]) for name in in_group(export.schema, group)}
        return {name: (kind.shape, kind.dtype) for name, kind in kinds.items()}

    obs, next_obs = forms("obs"), forms("next_obs")
    if next_obs and next_obs != {f"next_{name}": form for name, form in obs.items()}:
        raise DatasetError(
            f"got {next_obs}, expected the shapes and dtypes of {obs}, since Minari keeps obs and next_obs in one "
            "array: export to another format"
        )


def _array_name(field: str) -> str:
    """The name of a field's array in an episode's group. Fields that Minari has no name for go into "infos"."""
    top, slash, rest = field.partition("/")
    if top == "next_obs":  # it gets no array, but the marker records that the store had it
        return field
    if top in ARRAY_NAMES:
        return ARRAY_NAMES[top] + slash + rest
    if top in ("info", "infos") and rest:
        return f"infos/{rest}"
    return f"infos/{field}"


def _has_images(export: Export) -> bool:
    """Whether an observation or an action is what Minari counts as an image."""
    kinds = [kind_of(export.schema[name]) for group in ("obs", "action") for name in in_group(export.schema, group)]
    return any(kind.dtype == np.uint8 and len(kind.shape) in (2, 3) and min(kind.shape[:2]) >= 32 for kind in kinds)


def _dataset_id(path: Path) -> str:
    """The id that Minari requires: the path within its own folder, of letters, digits, "_" and "-", and a version."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    path = path.parent.resolve() / path.name
    parts = path.relative_to(root).parts if root in path.parents else [path.name]
    name = "/".join(re.sub(r"[^-\w]", "_", part, flags=re.ASCII) for part in parts)
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


class _EpisodeWriter:
    """Writes consecutive blocks to an HDF5 file, with a group for each episode."""

    def __init__(self, file: Any, export: Export, marker: Marker) -> None:
        self._file = file
        self._table = export.table
        self._marker = marker
        self._obs_fields = in_group(export.schema, "obs")
        self._next_obs_fields = set(in_group(export.schema, "next_obs"))
        self.episodes_done = 0
        self._steps_done = 0  # of the current episode
        self._expected_obs: dict[str, Array] = {}  # the `next_obs` of the last step that was written

    def write(self, block: Block) -> None:
        for part in block.by_episode():
            self._write_part(part)

    def _write_part(self, part: Block) -> None:
        """Write steps that all belong to the current episode."""
        rows = part.fields
        ends_episode = part.last[-1]
        at = self._steps_done
        length = int(self._table["length"][self.episodes_done])
        group = self._file.require_group(f"episode_{self.episodes_done}")
        if self._next_obs_fields:
            self._require_continuous(rows)
        for name, field in self._marker.names.items():
            values = rows[field]
            if field in self._obs_fields:
                if ends_episode:  # with no `next_obs`, the last observation is repeated as the final one
                    values = np.concatenate([values, rows.get(f"next_{field}", values)[-1:]])
                hdf5.write_rows(group, name, length + 1, at, values)
            elif name.startswith("infos/"):
                if at == 0:  # Minari has an info for the reset too, so the first step's is repeated
                    hdf5.write_rows(group, name, length + 1, 0, np.concatenate([values[:1], values]))
                else:
                    hdf5.write_rows(group, name, length + 1, at + 1, values)
            elif field not in self._next_obs_fields:
                hdf5.write_rows(group, name, length, at, values)
        self._steps_done += len(part.last)
        if ends_episode:
            group.attrs.update(id=self.episodes_done, total_steps=length)
            for name, label in self._marker.labels.items():
                group.attrs[name] = self._table[label][self.episodes_done]
            seed = self._table["seed"][self.episodes_done] if "seed" in self._table else None
            if isinstance(seed, str) and re.fullmatch(r"0|[1-9][0-9]{0,19}", seed) and int(seed) < 1 << 64:
                group.attrs["seed"] = int(seed)  # an import has made it text
            self.episodes_done += 1
            self._steps_done = 0

    def _require_continuous(self, rows: dict[str, Array]) -> None:
        """Raise `DatasetError` unless each step's `obs` is the `next_obs` of the step before it in the episode."""
        for name in self._obs_fields:
            obs, next_obs = rows[name], rows[f"next_{name}"]
            first = self._expected_obs[name] if self._steps_done else obs[:1]
            if not _identical(np.concatenate([first, next_obs[:-1]]), obs):
                raise DatasetError(
                    f"in episode {self._table['first_id'][self.episodes_done]}, a step's next_{name} is not "
                    f"the next step's {name}, and Minari keeps only one of them: export to another format"
                )
            self._expected_obs[name] = next_obs[-1:]


def _identical(a: Array, b: Array) -> bool:
    """Whether two arrays hold the same text or the same bits, so that NaN equals NaN."""
    return bool(a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())


def _widen_bounds(bounds: _Bounds, block: Block) -> None:
    """Take in the observations and actions that are signed integers or text. `next_obs` counts as `obs`."""
    for name, rows in block.fields.items():
        if top_level(name) not in ("obs", "next_obs", "action") or rows.dtype.kind not in "iO":
            continue
        values = np.array([len(text) for text in rows.flat]) if rows.dtype == object else rows
        least, most = int(values.min()), int(values.max())
        field = name.removeprefix("next_")
        old_least, old_most = bounds.get(field, (least, most))
        bounds[field] = min(least, old_least), max(most, old_most)


def _space(node: Any) -> dict[str, Any]:
    """Make up a serialized Gymnasium space, since a store has none.

    `node` is a field and its bounds, or a dict of nodes. A single int64 becomes a Discrete space over the values seen,
    which starts at 0 or below. Other numbers become a Box as wide as their dtype.
    """
    if isinstance(node, dict):
        return {"type": "Dict", "subspaces": {key: _space(part) for key, part in node.items()}}
    field, (least, most) = node
    kind = kind_of(field)
    if isinstance(kind, Text):
        return {"type": "Text", "min_length": 0, "max_length": max(most, 1), "charset": string.printable}
    if not kind.is_real:
        raise DatasetError(f"Gymnasium has no space for {field}: export to another format")
    start = min(least, 0)
    if kind.dtype == np.int64 and kind.shape == () and most - start < _DISCRETE_LIMIT:
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": most - start + 1}
    low, high = (np.full(kind.shape, limit, kind.dtype).tolist() for limit in _limits(kind.dtype))
    return {"type": "Box", "dtype": kind.dtype.name, "shape": kind.shape, "low": low, "high": high}


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest value of a bool, integer or float dtype."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
