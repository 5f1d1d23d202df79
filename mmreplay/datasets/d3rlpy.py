"""The format of d3rlpy 2: one HDF5 file, with arrays such as "observations_7" for each episode."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import DatasetError
from .reading import hdf5
from .reading.arrays import Arrays, read_trajectory
from .reading.files import within
from .reading.options import Options
from .reading.source import Source, SourceBlock


def detect(path: Path) -> bool:
    """Whether `path` is an HDF5 file that counts its episodes and lists their arrays."""
    return path.is_file() and hdf5.is_file_with(path, lambda file: "num_episodes" in file and "columns" in file)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file. An episode that did not terminate has timed out."""
    file = stack.enter_context(hdf5.open_file(path))
    names, count = list(file["columns"].asstr()[()]), int(file["num_episodes"][()])
    if not 0 <= count <= len(file):
        raise DatasetError(f"it is cut short: it has {len(file)} arrays, too few for its {count} episodes")

    def blocks(numbers: list[int]) -> Iterator[SourceBlock]:
        for number in numbers:
            arrays: Arrays = {}
            facts = {}
            with within(f"episode {number}"):
                for name, dataset in _datasets(file, names, number):
                    if not options.wants(name):
                        continue
                    if dataset.shape:
                        arrays[name] = hdf5.source_array(name, dataset)
                    else:
                        facts[name] = hdf5.value_of(dataset)
            yield from read_trajectory(arrays, facts, options, f"episode {number}")

    return Source(blocks(options.pick(range(count))), episodes="as stored")


def _datasets(file: Any, names: list[str], number: int) -> Iterator[tuple[str, Any]]:
    """The arrays of one episode. The parts of a tuple have a second number."""
    for name in names:
        key = f"{name}_{number}"
        if key in file:
            yield name, file[key]
        elif f"{key}_0" not in file:
            raise DatasetError(f"{key!r} is missing; episodes= imports the others")
        part = 0
        while f"{key}_{part}" in file:
            yield f"{name}/{part}", file[f"{key}_{part}"]
            part += 1
