"""The format of LeRobot, versions 2 and 3: Parquet files with a row for each frame, and a video for each camera."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.optional import require
from ..errors import DatasetError
from ..schema.jpeg import JPEG
from ..schema.ragged import as_objects
from . import parquet
from .lerobot_meta import Episode, episodes_of, tasks_of
from .marker import MARKER, Marker
from .reading.arrays import Arrays, read_run, with_raw_flag
from .reading.columns import arrays_of
from .reading.files import read_json, within
from .reading.options import Options, as_ranges
from .reading.source import Source, SourceArray, SourceBlock
from .reading.video import Video

INFO = "meta/info.json"
MARKER_FILE = f"meta/{MARKER}.json"
COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
"""The columns that every dataset has."""
FIELD_NAMES = {"next.reward": "reward", "next.done": "terminated", "next.truncated": "truncated"}
"""The field for each of LeRobot's usual features."""
GROUPS = {"observation": "obs", "next.observation": "next_obs"}
"""The group of fields for each of its usual prefixes."""
_TOLERANCE = 0.4  # of a frame's duration: enough for times that were rounded, and too little to hide a missing frame


def detect(path: Path) -> bool:
    """Whether `path` is a folder with meta/info.json in it, or that file."""
    return (_root(path) / INFO).is_file() and b"codebase_version" in (_root(path) / INFO).read_bytes()


def _root(path: Path) -> Path:
    return path.parent.parent if path.match(INFO) else path


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the dataset, and check that it has the files of all episodes to import. No `next_obs` is derived."""
    root = _root(path)
    info = read_json(root / INFO)
    features = {name: feature for name, feature in info["features"].items() if options.wants(name)}
    _require_supported(info, features)
    cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
    episodes, tasks = episodes_of(root, info, cameras), tasks_of(root, info)
    numbers = options.pick(episodes)
    _require_files(root, episodes, numbers, info.get("total_episodes") if options.episodes is None else None)
    marker = Marker.loads((root / MARKER_FILE).read_bytes()) if (root / MARKER_FILE).exists() else None

    def blocks() -> Iterator[SourceBlock]:
        with closing(_Files(root, info, options)) as files:
            for number in numbers:
                episode = episodes[number]
                rows = files.rows(episode.data, number, episode.length)
                arrays, facts = _episode(rows, episode, tasks, marker, options)
                for key, (name, start) in episode.videos.items():
                    arrays[key] = files.camera(key, name, start + rows["timestamp"].astype(float).reshape(-1))
                yield from read_run(arrays, options, facts, f"episode {number}")

    notes = {name: info[name] for name in ("codebase_version", "fps", "robot_type") if info.get(name) is not None}
    notes["names"] = {name: one["names"] for name, one in features.items() if one.get("names") and name not in cameras}
    return Source(
        blocks(),
        sum(episodes[number].length for number in numbers),
        marker.attrs | {"fps": info["fps"]} if marker else notes,
        marker,
        name_of=lambda name: _field_name(name, list(features)),
        episodes="as meta/episodes says",
        finished=True,
        derive_next=False,
        image_codecs={name: JPEG for name, feature in features.items() if feature["dtype"] in ("video", "image")},
    )


def _require_supported(info: dict[str, Any], features: dict[str, Any]) -> None:
    if not info["codebase_version"].startswith(("v2.", "v3.")):
        raise DatasetError(f"it has LeRobot's version {info['codebase_version']!r}, expected v2 or v3: convert it")
    if info.get("storage_format") not in (None, "lerobot", "parquet"):
        raise DatasetError(f"its storage_format is {info['storage_format']!r}, expected Parquet and MP4: convert it")
    for name, feature in features.items():
        details = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        if feature["dtype"] == "video" and (details.get("is_depth_map") or details.get("video.is_depth_map")):
            raise DatasetError(
                f"{name!r} is a video of depths, which RGB would ruin; exclude=[{name!r}] imports the rest"
            )


def _require_files(root: Path, episodes: dict[int, Episode], numbers: list[int], total: int | None) -> None:
    """Raise `DatasetError` for a partial download, and say which episodes are whole. `total` is how many to expect."""

    def missing(number: int) -> list[str]:
        names = [episodes[number].data, *(name for name, _ in episodes[number].videos.values())]
        return [name for name in names if not (root / name).is_file()]

    absent = next((name for number in numbers for name in missing(number)), None)
    if absent or len(episodes) < (total or 0):
        problem = f"{absent} is missing" if absent else f"it lists only {len(episodes)} of its {total} episodes"
        whole = [number for number in episodes if not missing(number)]
        advice = [f"name some of its whole episodes with episodes=: {as_ranges(whole)}"] if whole else []
        videos = [(key, name) for number in numbers for key, (name, _) in episodes[number].videos.items()]
        advice += [f"leave the camera out with exclude=[{key!r}]" for key, name in videos if name == absent][:1]
        raise DatasetError(f"{problem}. For a partial download, {', or '.join(advice) or 'fetch at least one episode'}")


def _field_name(name: str, names: list[str]) -> str:
    """Observations become a group, so "observation.images.top" is "obs/images/top"."""
    for prefix, group in GROUPS.items():
        if name == prefix or name.startswith(f"{prefix}."):
            rest = name.removeprefix(prefix)
            is_nested = any(name.startswith(f"{other}.") for other in names)  # no field can be a group too
            return group + rest.replace(".", "/", 1 if is_nested else -1)
    if name == "is_terminal" and "next.done" not in names:  # as in datasets that were converted from RLDS
        return "terminated"
    return FIELD_NAMES.get(name, name)


def _episode(
    rows: dict[str, Array], episode: Episode, tasks: dict[int, str], marker: Marker | None, options: Options
) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and facts of an episode, apart from its videos."""
    indices = rows["task_index"].reshape(-1).tolist()
    if unknown := set(indices) - tasks.keys():
        raise DatasetError(f"{episode.data} has the task_index {min(unknown)}, which is not among the tasks in meta/")
    texts = [tasks[index] for index in indices]
    arrays = {name: SourceArray.of(values) for name, values in {"task": as_objects(texts), **rows}.items()}
    if marker:
        arrays = {name: one for name, one in arrays.items() if name in marker.names or name not in (*COUNTERS, "task")}
        return arrays, {marker.labels.get(name, name): value for name, value in episode.facts.items()}
    facts: dict[str, Any] = {"task": "; ".join(dict.fromkeys(texts))}
    if "next.success" in rows:
        facts["success"] = rows["next.success"].any()
    return with_raw_flag(arrays, "next.done", options), facts | episode.facts


class _Files:
    """Keeps the latest Parquet file and videos open, since in version 3 the next episode is usually in them too."""

    def __init__(self, root: Path, info: dict[str, Any], options: Options) -> None:
        self._root, self._info, self._options = root, info, options
        self._videos: dict[str, Video] = {}
        self._name = ""  # of the Parquet file that is open
        self._file: Any = None
        self._groups_of: dict[int, list[int]] = {}  # the row groups of each of its episodes
        self._group = -1  # the row group that was read last
        self._table: Any = None

    def rows(self, name: str, number: int, length: int) -> dict[str, Array]:
        """The columns of an episode, which are read a row group at a time."""
        arrow, compute = require("pyarrow", "datasets"), require("pyarrow.compute", "datasets")
        with within(name):
            if name != self._name:
                self._open(name)
            groups = self._groups_of.get(number, [])
            parts = [table.filter(compute.equal(table["episode_index"], number)) for table in map(self._read, groups)]
            count = sum(part.num_rows for part in parts)
            if count != length or not count:
                raise DatasetError(f"episode {number} has {count} rows, expected {length} as meta/episodes says")
            table = arrow.concat_tables(parts)
            counters = {name: table[name].to_numpy() for name in ("timestamp", "task_index")}
            return arrays_of(table, self._options) | counters

    def _open(self, name: str) -> None:
        if self._file:
            self._file.close()
        self._file, self._name, self._group = parquet.open_file(self._root / name), name, -1
        self._groups_of = {}
        for group in range(self._file.num_row_groups):
            for number in np.unique(self._file.read_row_group(group, ["episode_index"])[0]).tolist():
                self._groups_of.setdefault(number, []).append(group)

    def _read(self, group: int) -> Any:
        if group != self._group:
            names = [name for name in self._file.schema_arrow.names if self._options.wants(name) or name in COUNTERS]
            self._table, self._group = self._file.read_row_group(group, names, use_threads=False), group
        return self._table

    def camera(self, key: str, name: str, times: Array) -> SourceArray:
        """The frames of a video at these times."""

        def read(lo: int, hi: int) -> Array:
            with within(name):
                if key not in self._videos or self._videos[key].path != self._root / name:
                    if key in self._videos:
                        self._videos.pop(key).close()
                    self._videos[key] = Video(self._root / name, _TOLERANCE / self._info["fps"])
                return self._videos[key].frames_at(times[lo:hi])

        return SourceArray(times.shape, int(np.prod(self._info["features"][key]["shape"])), read)

    def close(self) -> None:
        for file in filter(None, [self._file, *self._videos.values()]):
            file.close()
