"""RLDS, as TensorFlow Datasets saves it: a record for each episode, in shards of each split."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DatasetError
from .reading.arrays import read_run
from .reading.files import read_json, within
from .reading.flat_names import with_top_renamed
from .reading.options import Options, as_ranges
from .reading.source import Source, SourceArray, SourceBlock
from .reading.tfrecord import parse_example, records
from .rlds_features import Feature, features_of

_STEPS, _METADATA = "steps/", "episode_metadata/"
_FINAL_FLAG = "is_last"
_FIELD_NAMES = {"observation": "obs", "is_terminal": "terminated"}
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SHARD = re.compile(r".*\.tfrecord-\d+-of-\d+")


class _Shard(NamedTuple):
    path: Path
    split: str
    episodes: range
    """The numbers of its episodes, which are counted through all splits."""


def detect(path: Path) -> bool:
    """Whether `path` is the folder of one version of a dataset, or a shard in it."""
    return (_folder(path) / "features.json").is_file() and (_folder(path) / "dataset_info.json").is_file()


def _folder(path: Path) -> Path:
    return path.parent if _SHARD.fullmatch(path.name) else path


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the dataset, or just the one shard that `path` is. Each episode is read whole."""
    folder = _folder(path)
    info = read_json(folder / "dataset_info.json")
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise DatasetError(f"its files are in the format {info['fileFormat']!r}, expected 'tfrecord': prepare it so")
    described = read_json(folder / "features.json")
    with within("features.json"):
        features = features_of(described, lambda key: options.wants(_name(key)) or key == _STEPS + _FINAL_FLAG)
    if not any(key.startswith(_STEPS) for key in features):
        raise DatasetError(f"it has the features {list(features)[:10]}, expected 'steps' among them, as RLDS has")
    with within("dataset_info.json"):
        shards = [shard for shard in _shards(folder, info) if path in (folder, shard.path)]
    present = [shard for shard in shards if shard.path.exists()]
    if options.episodes is None and len(present) < len(shards):
        missing = next(shard.path.name for shard in shards if not shard.path.exists())
        raise DatasetError(
            f"{missing} is missing. episodes= imports some of the episodes that are there: {_listed(present)}"
        )
    numbers = set(options.pick(number for shard in present for number in _checked_episodes(shard)))

    def blocks() -> Iterator[SourceBlock]:
        for shard in present:
            wanted = {at for at, number in enumerate(shard.episodes) if number in numbers}
            with within(shard.path.name):
                for at, data in records(shard.path, len(shard.episodes), wanted) if wanted else ():
                    for block in _episode(data, features, shard.split, options, f"record {at}"):
                        yield block._replace(origin=f"record {at} of {shard.path.name}")

    return Source(
        blocks(),
        attrs={name: info[name] for name in ("name", "version", "description", "citation") if name in info},
        name_of=lambda name: with_top_renamed(name, _FIELD_NAMES),
        schema={_name(key): one.field for key, one in features.items() if one.field and key.startswith(_STEPS)},
        episodes=f"at the end of each record ({_listed(present)})",
        finished=True,
        alignment="final-obs",
        final_flag=_FINAL_FLAG,
        has_next_of_obs_only=True,
    )


def _name(key: str) -> str:
    return key.removeprefix(_STEPS).removeprefix(_METADATA)


def _shards(folder: Path, info: dict[str, Any]) -> Iterator[_Shard]:
    first = 0
    for split in info["splits"]:
        lengths = list(map(int, split["shardLengths"]))
        for at, length in enumerate(lengths):
            values = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
            values |= {"SHARD_INDEX": f"{at:05}", "NUM_SHARDS": f"{len(lengths):05}"}
            name = split.get("filepathTemplate", _TEMPLATE).replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
            for key, value in values.items():
                name = name.replace(f"{{{key}}}", value)
            yield _Shard(folder / Path(name).name, split["name"], range(first, first + length))
            first += length


def _checked_episodes(shard: _Shard) -> range:
    """The shard's episodes. A damaged count is refused here, before a list of that many is made."""
    if len(shard.episodes) > shard.path.stat().st_size:
        raise DatasetError(f"{shard.path.name} is cut short: it is too small for {len(shard.episodes)} records")
    return shard.episodes


def _listed(shards: list[_Shard]) -> str:
    """The numbers of the episodes in each split, in words."""
    splits: dict[str, list[int]] = {}
    for shard in shards:
        splits.setdefault(shard.split, []).extend(_checked_episodes(shard))
    return ", ".join(f"{as_ranges(numbers)} in {split!r}" for split, numbers in splits.items()) or "none"


def _episode(
    data: bytes, features: dict[str, Feature], split: str, options: Options, origin: str
) -> Iterator[SourceBlock]:
    with within(origin):
        example = parse_example(data)
        steps = {key: feature for key, feature in features.items() if key.startswith(_STEPS)}
        counts = (feature.count_steps(key, example) for key, feature in steps.items())
        count = next((count for count in counts if count is not None), None)
        if count is None:
            raise DatasetError("no feature shows the number of steps; leave out fewer with exclude=")
        arrays = {_name(key): SourceArray.of(feature.rows(key, example, count)) for key, feature in steps.items()}
        facts = {_name(key): one.rows(key, example, 1)[0] for key, one in features.items() if key not in steps}
    if "split" in facts:
        facts["source_split"] = facts.pop("split")
    return read_run(arrays, options, {**facts, "split": split}, origin)
