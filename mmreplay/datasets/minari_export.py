"""Writing a Minari dataset, in its HDF5 form, with images as they are and not as JPEG."""

import json
import re
import string
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DatasetError
from ..schema.field import Array, nest
from ..schema.kinds import Text, kind_of
from . import hdf5
from .export import Export
from .minari import NAMES, NOTES
from .source import MARKER

_VERSION = "0.5.3"


def write(export: Export, path: Path) -> None:
    export.require("Minari", "obs", "action", "reward")
    observed = [name for name in export.schema if name.split("/")[0] == "obs"]
    following = {name for name in export.schema if name.split("/")[0] == "next_obs"}
    forms = {name: (field.shape, field.dtype) for name, field in export.schema.items()}
    if following and {f"next_{name}": forms[name] for name in observed} != {name: forms[name] for name in following}:
        raise DatasetError(f"Minari keeps one run of observations, but next_obs is not of the form of obs in {forms}")

    def name_of(field: str) -> str:
        group, slash, rest = field.partition("/")
        if group == "next_obs":
            return field
        return (
            NAMES[group] + slash + rest
            if group in NAMES
            else f"infos/{rest if group in ('info', 'infos') and rest else field}"
        )

    marker = export.marker(name_of, flagged=True)
    spans: dict[str, tuple[int, int]] = {}
    (path / "data").mkdir(parents=True)
    with hdf5.open_file(path / "data/main_data.hdf5", "w") as file:
        episode = at = 0
        held: dict[str, Array] = {}
        for block in export.flagged_blocks():
            for name, values in block.fields.items():
                if name.split("/")[0] in ("obs", "next_obs", "action") and values.dtype.kind in "iO":
                    spans[name.removeprefix("next_")] = _widened(spans.get(name.removeprefix("next_")), values)
            edges = [0, *(np.flatnonzero(block.last[:-1]) + 1).tolist(), len(block.last)]
            for lo, hi in pairwise(edges):
                (rows, last), length = block.cut(slice(lo, hi)), int(export.table["length"][episode])
                group = file.require_group(f"episode_{episode}")
                for name in observed if following else ():
                    before = np.concatenate([held[name] if at else rows[name][:1], rows[f"next_{name}"][:-1]])
                    if not _identical(before, rows[name]):
                        raise DatasetError(
                            f"in episode {export.table['first_id'][episode]}, a step's next_{name} is not "
                            f"the next step's {name}, and Minari keeps only one of them: export to another format"
                        )
                    held[name] = rows[f"next_{name}"][-1:]
                for name, field in marker.names.items():
                    if field in observed:
                        final = rows.get(f"next_{field}", rows[field])[-1:][: int(last[-1])]
                        hdf5.store(group, name, length + 1, at, np.concatenate([rows[field], final]))
                    elif name.startswith("infos/"):  # Minari has one for the reset too
                        some = rows[field] if at else np.concatenate([rows[field][:1], rows[field]])
                        hdf5.store(group, name, length + 1, at and at + 1, some)
                    elif field not in following:
                        hdf5.store(group, name, length, at, rows[field])
                at += hi - lo
                if last[-1]:
                    group.attrs.update(id=episode, total_steps=length)
                    episode, at = episode + 1, 0
    spaces = nest({name: (field, spans.get(name)) for name, field in export.schema.items()})
    name = re.sub(r"[^-\w]", "_", path.name, flags=re.ASCII)
    metadata = {
        **{key: marker.attrs[key] for key in NOTES if key in marker.attrs},
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": _VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episode,
        "total_steps": export.count,
        "dataset_size": round((path / "data/main_data.hdf5").stat().st_size / 1e6, 1),
        "observation_space": json.dumps(_space(spaces["obs"])),
        "action_space": json.dumps(_space(spaces["action"])),
        MARKER: marker.dumps(),
    }
    (path / "data/metadata.json").write_text(json.dumps(metadata))


def _identical(a: Array, b: Array) -> bool:
    return bool(a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())


def _widened(span: tuple[int, int] | None, rows: Array) -> tuple[int, int]:
    """The least and greatest value so far; for text, length."""
    values = np.array([len(text) for text in rows.flat]) if rows.dtype == object else rows
    return min(int(values.min()), *span or (1 << 63,)), max(int(values.max()), *span or (-1 << 63,))


def _space(node: Any) -> dict[str, Any]:
    """A store knows no spaces. Single int64s become Discrete over the values seen; the rest span their dtype."""
    if isinstance(node, dict):
        return {"type": "Dict", "subspaces": {key: _space(part) for key, part in node.items()}}
    field, (least, most) = node[0], node[1] or (0, 0)
    if isinstance(kind_of(field), Text):
        return {"type": "Text", "min_length": 0, "max_length": max(most, 1), "charset": string.printable}
    if field.dtype == np.int64 and field.shape == () and most - min(least, 0) < 1 << 31:
        return {"type": "Discrete", "dtype": "int64", "start": min(least, 0), "n": most - min(least, 0) + 1}
    if field.dtype.kind == "c":
        raise DatasetError(f"Gymnasium has no space for {field}: export to another format")
    limits = np.iinfo(field.dtype) if field.dtype.kind in "iu" else None
    bounds = (limits.min, limits.max) if limits else (0, 1) if field.dtype.kind == "b" else (-np.inf, np.inf)
    low, high = (np.full(field.shape, bound, field.dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": field.dtype.name, "shape": field.shape, "low": low, "high": high}
