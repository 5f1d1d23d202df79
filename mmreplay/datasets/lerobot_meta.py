"""The list of a LeRobot dataset's episodes and tasks, which versions 2 and 3 keep in different ways."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..errors import DatasetError
from . import parquet
from .reading.files import files_at, within

# Only plain templates are filled in, since `str.format` would also look up attributes, and pad without limit.
_TEMPLATE = re.compile(r"([^{}]|\{\w+(:0?\dd?)?\})*")
OWN_COLUMNS = ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index")
"""The columns of the list of episodes that are LeRobot's own. Any others, outside its groups, hold facts."""
_OWN_GROUPS = ("data/", "videos/", "meta/", "stats/")


class Episode(NamedTuple):
    length: int
    data: str
    """The path of its Parquet file, within the dataset."""
    videos: dict[str, tuple[str, float]]
    """For each camera, the path of its file, and the time in that at which the episode starts."""
    facts: dict[str, Any]


def episodes_of(root: Path, info: dict[str, Any], cameras: list[str]) -> dict[int, Episode]:
    """The episodes by their numbers."""
    is_v2 = _is_v2(info)
    rows = _json_lines(root, "meta/episodes.jsonl") if is_v2 else _parquet_rows(root, "meta/episodes")
    splits = {name: range(*map(int, span.split(":"))) for name, span in (info.get("splits") or {}).items()}
    episodes = {}
    for row in rows:
        number = int(row["episode_index"])
        if is_v2:
            place = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
            videos = {key: (_path(info["video_path"], video_key=key, **place), 0.0) for key in cameras}
        else:
            place = _place(row, "data")
            videos = {
                key: (
                    _path(info["video_path"], video_key=key, **_place(row, f"videos/{key}")),
                    float(row[f"videos/{key}/from_timestamp"]),
                )
                for key in cameras
            }
        facts = {
            name: value for name, value in row.items() if name not in OWN_COLUMNS and not name.startswith(_OWN_GROUPS)
        }
        if len(splits) > 1:
            facts.setdefault("split", next((name for name, span in splits.items() if number in span), None))
        episodes[number] = Episode(int(row["length"]), _path(info["data_path"], **place), videos, facts)
    return episodes


def tasks_of(root: Path, info: dict[str, Any]) -> dict[int, str]:
    """The text of each task. In version 3 it is a column, or the index of a pandas table."""
    rows = _json_lines(root, "meta/tasks.jsonl") if _is_v2(info) else _parquet_rows(root, "meta/tasks.parquet")
    return {row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"] for row in rows}


def _is_v2(info: dict[str, Any]) -> bool:
    return bool(info["codebase_version"].startswith("v2"))


def _place(row: dict[str, Any], group: str) -> dict[str, int]:
    return {name: int(row[f"{group}/{name}"]) for name in ("chunk_index", "file_index")}


def _path(template: str, **values: Any) -> str:
    path = PurePosixPath(template.format(**values)) if _TEMPLATE.fullmatch(template) else None
    if path is None or path.is_absolute() or ".." in path.parts:
        raise DatasetError(f"meta/info.json has the path {template!r:.200}, expected a plain one within the dataset")
    return str(path)


def _json_lines(root: Path, name: str) -> Iterator[dict[str, Any]]:
    with within(name), open(root / name, "rb") as file:
        yield from (json.loads(line) for line in file if line.strip())


def _parquet_rows(root: Path, name: str) -> Iterator[dict[str, Any]]:
    for path in files_at(root / name, [".parquet"], deep=True):
        with within(str(path.relative_to(root))), parquet.open_file(path) as file:
            columns = [column for column in file.schema_arrow.names if not column.startswith("stats/")]
            for batch in file.iter_batches(1024, columns=columns, use_threads=False):
                yield from batch.to_pylist()
