"""The format of ManiSkill: an HDF5 group for each trajectory, and a JSON file of the same name that describes them."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from .reading import hdf5
from .reading.arrays import read_run, with_raw_flag
from .reading.files import read_json, within
from .reading.options import Options
from .reading.source import Source, SourceBlock

_PREFIX = "traj_"


def detect(path: Path) -> bool:
    """Whether `path` is an HDF5 file with groups such as "traj_0"."""
    return path.is_file() and hdf5.is_file_with(path, lambda file: hdf5.has_numbered(file, _PREFIX))


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file. Observations and states have a final row, and `terminated` may be set long before the end."""
    file = stack.enter_context(hdf5.open_file(path))
    notes = read_json(path.with_suffix(".json")) if path.with_suffix(".json").exists() else {}
    described = {episode.pop("episode_id"): episode for episode in notes.pop("episodes", ())}
    keys = hdf5.numbered(file, _PREFIX)

    def blocks(numbers: list[int]) -> Iterator[SourceBlock]:
        for number in numbers:
            with within(keys[number]):
                arrays, facts = hdf5.contents_of(file[keys[number]], options)
            facts |= {name: value for name, value in described.get(number, {}).items() if name != "elapsed_steps"}
            if "success" not in facts and "success" in arrays:
                facts["success"] = arrays["success"].whole()[-1:].any()
            yield from read_run(with_raw_flag(arrays, "terminated", options), options, facts, keys[number])

    return Source(blocks(options.pick(keys)), attrs=notes, episodes="at the end of each trajectory", finished=True)
