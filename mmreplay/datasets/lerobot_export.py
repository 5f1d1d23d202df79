"""Writing a LeRobot dataset of version 3, with its cameras as H.264 videos."""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.optional import require
from .._util.warn import warn
from ..analysis.mp4 import Mp4Writer
from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Field
from ..schema.kinds import kind_of
from ..schema.ragged import as_objects
from . import parquet
from .export import Export
from .lerobot import COUNTERS, FIELD_NAMES, GROUPS, INFO, MARKER_FILE
from .lerobot_meta import OWN_COLUMNS
from .lerobot_stats import Statistics
from .marker import Marker
from .reading.flat_names import in_group, top_level

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILES_IN_A_CHUNK = 1000
_DATA_MB, _VIDEO_MB = 100, 200
_EPISODES_IN_A_GROUP = 256
_DEFAULT_FPS = 30
_LEAST_SIDE = 16  # smaller images are more likely grids of numbers, which a video would blur
_KEYFRAME_INTERVAL = "2"  # LeRobot's own, since it seeks for each frame


def write(export: Export, path: Path) -> None:
    """Write the new folder `path`."""
    if not export.count:
        raise DatasetError("there are no steps to export, and a LeRobot dataset needs some")
    _leave_out_next_cameras(export)
    _warn_of_losses(export)
    marker = _marker(export)
    fps = export.fps or marker.attrs.get("fps")
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not fps > 0:
        warn(f"the store has no note 'fps', so its steps are taken to come at {_DEFAULT_FPS} a second; pass fps=")
        fps = _DEFAULT_FPS
    with ExitStack() as stack:
        writer = _Writer(export, marker, path, fps, stack)
        for block in export.blocks(list(marker.names.values())):
            writer.add(block)
    writer.write_meta()
    (path / MARKER_FILE).write_text(marker.dumps())


def _is_camera(field: Field) -> bool:
    kind = kind_of(field)
    return kind.dtype == np.uint8 and kind.shape[2:] == (3,) and min(kind.shape[:2]) >= _LEAST_SIDE


def _leave_out_next_cameras(export: Export) -> None:
    if any(_is_camera(export.schema[name]) for name in in_group(export.schema, "next_obs")):
        warn("next_obs is left out, because LeRobot's policies would take its cameras for inputs")
        export.schema = {name: field for name, field in export.schema.items() if top_level(name) != "next_obs"}


def _warn_of_losses(export: Export) -> None:
    """Warn if the dataset will have no tasks, or images that are no videos."""
    if not _task_field(export) and "task" not in export.labels:
        warn("the store has no text field or label 'task', so the task of each episode is empty")
    for name, field in export.schema.items():
        kind = kind_of(field)
        is_image = kind.dtype == np.uint8 and sum(side >= _LEAST_SIDE for side in kind.shape) > 1
        if is_image and not _is_camera(field):
            warn(f"field {name!r} has the shape {kind.shape}, so it is written as numbers. A video needs (H, W, 3)")


def _marker(export: Export) -> Marker:
    """Name the features. The counters of a store that came from LeRobot are counted anew, and others are kept."""
    schema, is_from_lerobot = export.schema, "codebase_version" in export.attrs
    usual = {field: name for name, field in FIELD_NAMES.items()}
    if "terminated" not in schema:
        usual["done"] = usual["terminated"]
    prefixes = {group: prefix for prefix, group in GROUPS.items()}

    def name_of(field: str) -> str:
        top, _, rest = field.partition("/")
        if (field in COUNTERS and not is_from_lerobot) or (field == "task" and _task_field(export) != "task"):
            return f"source.{field}"
        if _is_camera(schema[field]) and top == "obs" and not rest.startswith("image"):
            return f"observation.images.{rest.replace('/', '.') or 'main'}"
        if top in prefixes:
            return f"{prefixes[top]}.{rest.replace('/', '.') or 'state'}"
        return usual.get(field, field.replace("/", "."))

    return export.marker(name_of, label_prefix="", not_for_labels=OWN_COLUMNS)


def _task_field(export: Export) -> str | None:
    """The field that has the task's text. RLDS's name for it counts only if there is no label "task"."""
    names = ["task"] if "task" in export.labels else ["task", "language_instruction"]
    fields = {name: export.schema.get(name, Field()) for name in names}
    return next((name for name, field in fields.items() if field.text and field.shape == ()), None)


class _Series:
    """Numbered files. Once one has reached its size, the next episode starts another.

    Attributes
    ----------
    file
        The writer of the current file.
    place : dict of int
        The indices in its path.
    rows : int
        How many rows or frames it has. The caller counts them.
    """

    def __init__(self, root: Path, template: str, megabytes: int, open_file: Callable[[Path], Any], stack: ExitStack):
        self._root, self._template, self._megabytes, self._open = root, template, megabytes, open_file
        self._opened, self._number = stack.enter_context(ExitStack()), -1
        self._begin()

    def _begin(self) -> None:
        self._opened.close()
        self._number, self.rows = self._number + 1, 0
        self.place = dict(zip(("chunk_index", "file_index"), divmod(self._number, _FILES_IN_A_CHUNK), strict=True))
        self._path = self._root / self._template.format(**self.place)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.file = self._opened.enter_context(self._open(self._path))

    def begin_episode(self) -> None:
        if self.rows and self._path.exists() and self._path.stat().st_size >= self._megabytes << 20:
            self._begin()


class _Writer:
    """Takes the steps in order, and writes the data, the videos and the list of episodes."""

    def __init__(self, export: Export, marker: Marker, root: Path, fps: float, stack: ExitStack) -> None:
        self._export, self._marker, self._root, self._fps, self._stack = export, marker, root, fps, stack
        self._arrow = arrow = require("pyarrow", "datasets")
        fields = {name: export.schema[field] for name, field in marker.names.items() if name not in (*COUNTERS, "task")}
        fields |= {name: Field((), "float32" if name == "timestamp" else "int64") for name in COUNTERS}
        self._fields = fields
        self._columns = arrow.schema([_column(arrow, name, one) for name, one in fields.items() if not _is_camera(one)])
        self._data = _Series(root, _DATA_PATH, _DATA_MB, lambda path: parquet.open_writer(path, self._columns), stack)
        self._videos = {name: self._video(name, field) for name, field in fields.items() if _is_camera(field)}
        self._listing: _Series | None = None  # the files of the list of episodes
        self._unlisted: list[dict[str, Any]] = []  # the rows that are still to be written to those
        self._tasks: dict[str, int] = {}
        self._totals = self._new_stats()
        self._steps_done = self._episodes_done = 0
        self._start_episode()

    def _video(self, name: str, field: Field) -> _Series:
        def open_file(path: Path) -> Mp4Writer:
            return Mp4Writer(path, kind_of(field).shape, self._fps, exact=True, g=_KEYFRAME_INTERVAL)

        template = _VIDEO_PATH.replace("{video_key}", name.replace("{", "{{").replace("}", "}}"))
        return _Series(self._root, template, _VIDEO_MB, open_file, self._stack)

    def _new_stats(self) -> Statistics:
        numbers = {name: field for name, field in self._fields.items() if not field.text and name not in self._videos}
        return Statistics({name: kind_of(field).shape for name, field in numbers.items()}, list(self._videos))

    def add(self, block: Block) -> None:
        rows = {name: block.fields[field] for name, field in self._marker.names.items()} | self._counters(block)
        self._totals.sample(rows)
        for part in Block(rows, block.last).by_episode():
            self._add_to_episode(part)
            if part.last[-1]:
                self._end_episode()
        self._steps_done += len(block.last)

    def _counters(self, block: Block) -> dict[str, Array]:
        export = self._export
        index = self._steps_done + np.arange(len(block.last))
        episode = export.stops.searchsorted(index, "right")
        position = index - export.stops[episode] + export.table["length"][episode]
        if name := _task_field(export):
            texts = block.fields[name].tolist()
        elif "task" in export.labels:
            texts = list(map(str, export.table["task"][episode]))
        else:
            texts = [""] * len(index)
        return {
            "timestamp": (position / self._fps).astype(np.float32),
            "frame_index": position,
            "episode_index": episode,
            "index": index,
            "task_index": np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts]),
            "task": as_objects(texts),
        }

    def _start_episode(self) -> None:
        self._stats = self._new_stats()
        self._episode_tasks: dict[str, None] = {}
        for series in (self._data, *self._videos.values()):
            series.begin_episode()

    def _add_to_episode(self, part: Block) -> None:
        rows = part.fields
        arrays = [_nested(self._arrow, rows[column.name], column.type) for column in self._columns]
        self._data.file.write_table(self._arrow.table(arrays, schema=self._columns))
        for name, series in self._videos.items():
            for frame in rows[name]:
                series.file.add(frame)
        for series in (self._data, *self._videos.values()):
            series.rows += len(part.last)
        self._stats.add(rows)
        self._episode_tasks |= dict.fromkeys(rows["task"])

    def _end_episode(self) -> None:
        self._unlisted.append(self._describe_episode())
        self._totals.join(self._stats)
        self._episodes_done += 1
        is_last = self._episodes_done == len(self._export.stops)
        if is_last or len(self._unlisted) == _EPISODES_IN_A_GROUP:
            self._list_episodes()
        if not is_last:
            self._start_episode()

    def _describe_episode(self) -> dict[str, Any]:
        """The row of the current episode in the list of episodes."""
        episode, table = self._episodes_done, self._export.table
        length, stop = int(table["length"][episode]), int(self._export.stops[episode])
        row: dict[str, Any] = {"episode_index": episode, "tasks": list(self._episode_tasks), "length": length}
        row |= {f"data/{key}": number for key, number in self._data.place.items()}
        row |= {"dataset_from_index": stop - length, "dataset_to_index": stop}
        for name, series in self._videos.items():
            times = {"from_timestamp": (series.rows - length) / self._fps, "to_timestamp": series.rows / self._fps}
            row |= {f"videos/{name}/{key}": value for key, value in (series.place | times).items()}
        for name, stats in self._stats.to_json().items():
            row |= {f"stats/{name}/{key}": value for key, value in stats.items()}
        return row | {name: table[label][episode] for name, label in self._marker.labels.items()}

    def _list_episodes(self) -> None:
        def table(place: dict[str, int]) -> Any:
            own = {f"meta/episodes/{key}": number for key, number in place.items()}
            return self._arrow.Table.from_pylist([row | own for row in self._unlisted])

        if self._listing is None:
            schema = table({"chunk_index": 0, "file_index": 0}).schema
            self._listing = _Series(
                self._root, _EPISODES_PATH, _DATA_MB, lambda path: parquet.open_writer(path, schema), self._stack
            )
        self._listing.begin_episode()
        self._listing.file.write_table(table(self._listing.place))
        self._listing.rows += len(self._unlisted)
        self._unlisted.clear()

    def write_meta(self) -> None:
        """Write the tasks, the statistics and the description of the features."""
        tasks = require("pandas", "datasets").DataFrame({"task_index": self._tasks.values()}, index=list(self._tasks))
        tasks.to_parquet(self._root / "meta/tasks.parquet")  # LeRobot reads the text from the index of a pandas table
        (self._root / "meta/stats.json").write_text(json.dumps(self._totals.to_json(), indent=4))
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._marker.attrs.get("robot_type"),
            "total_episodes": self._episodes_done,
            "total_frames": self._steps_done,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_IN_A_CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes_done}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._videos else None,
            "features": {name: self._feature(name, field) for name, field in self._fields.items()},
        }
        (self._root / INFO).write_text(json.dumps(info, indent=4))

    def _feature(self, name: str, field: Field) -> dict[str, Any]:
        kind, names = kind_of(field), self._marker.attrs.get("names")
        if name not in self._videos:
            own_names = names.get(name) if isinstance(names, dict) else None
            return {
                "dtype": "string" if field.text else kind.dtype.name,
                "shape": kind.shape or (1,),
                "names": own_names,
            }
        details = {"height": kind.shape[0], "width": kind.shape[1], "codec": "h264", "is_depth_map": False}
        details |= {"pix_fmt": self._videos[name].file.pixel_format, "fps": self._fps, "channels": 3}
        info = {f"video.{key}": value for key, value in details.items()} | {"has_audio": False}
        return {"dtype": "video", "shape": kind.shape, "names": ["height", "width", "channels"], "info": info}


def _column(arrow: Any, name: str, field: Field) -> Any:
    """The column for a feature, as Hugging Face types it: one value, a list of a fixed length, or lists of lists."""
    kind = kind_of(field)
    if kind.dtype.kind == "c" or len(kind.shape) > 5 or (field.text and math.prod(kind.shape) > 1):
        raise DatasetError(
            f"LeRobot has no feature for {name!r}, which is {field}: leave it out with `copy` and fields="
        )
    row_type = arrow.string() if field.text else arrow.from_numpy_dtype(kind.dtype)
    if len(kind.shape) > 1:
        for _ in kind.shape:
            row_type = arrow.list_(row_type)
    elif math.prod(kind.shape) > 1:
        row_type = arrow.list_(row_type, kind.shape[0])
    return arrow.field(name, row_type, metadata={"shape": json.dumps(kind.shape)})


def _nested(arrow: Any, rows: Array, row_type: Any) -> Any:
    """Convert rows to the type that `_column` gave."""
    if not hasattr(row_type, "value_type"):
        return arrow.array(rows.reshape(-1), row_type)
    items = _nested(arrow, rows.reshape(-1, *rows.shape[2:]), row_type.value_type)
    if arrow.types.is_fixed_size_list(row_type):
        return arrow.FixedSizeListArray.from_arrays(items, type=row_type)
    return arrow.ListArray.from_arrays(np.arange(len(rows) + 1) * rows.shape[1], items, type=row_type)
