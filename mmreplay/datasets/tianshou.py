"""What Tianshou's `save_hdf5` writes: a ring at its full capacity, or one for each environment."""

import io
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..classic._pickles import unpickle
from ..errors import DatasetError
from .reading import hdf5
from .reading.arrays import Arrays, oldest_first, read_run
from .reading.files import within
from .reading.objects import contents_of
from .reading.options import Options
from .reading.source import Source, SourceArray, SourceBlock

_STEPS = "_meta"


def detect(path: Path) -> bool:
    """Whether `path` is an HDF5 file that has one of its buffers."""
    return path.is_file() and hdf5.is_file_with(path, is_buffer)


def is_buffer(file: Any) -> bool:
    return hdf5.is_group(file.get(_STEPS)) and ("maxsize" in file.attrs or "_size" in file.attrs)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the file. The options may name an array with or without its group, "_meta"."""
    file = stack.enter_context(hdf5.open_file(path))
    if not is_buffer(file):
        raise DatasetError(f"it has no group {_STEPS!r}, as a buffer of Tianshou does")
    bookkeeping = set(file) - set(file[_STEPS])
    options.respell(lambda name: None if name in bookkeeping else name.removeprefix(f"{_STEPS}/"))
    datasets = hdf5.datasets_in(file[_STEPS], options)
    rings = list(_rings(file, options))

    def blocks() -> Iterator[SourceBlock]:
        pickled = {
            name: _unpickled(name, dataset, options) for name, dataset in datasets.items() if _is_pickle(dataset)
        }
        arrays: Arrays = {name: hdf5.source_array(name, one) for name, one in datasets.items() if name not in pickled}
        for slots, span in rings:
            steps = {name: oldest_first(array.part(slots.start, slots.stop), span) for name, array in arrays.items()}
            for name, rows in pickled.items():
                ordered = oldest_first(SourceArray.of(rows[slots.start : slots.stop]), span).whole()
                steps |= contents_of({name: ordered}, options).arrays
            yield from read_run(steps, options)

    return Source(
        blocks(), sum(len(span) for _, span in rings), breaks="the newest step of each ring", omits_flags=True
    )


def _rings(file: Any, options: Options) -> Iterator[tuple[range, range]]:
    """The slots of each ring that has steps, and those steps, numbered so that they wrap as the slots do."""

    def value(name: str) -> Any:
        if name in file.attrs:
            return file.attrs[name]
        return _unpickled(name, file[name], options) if _is_pickle(file[name]) else file[name][()]

    capacity = int(value("maxsize"))
    starts, sizes = (value("_offset"), value("_lengths")) if "_lengths" in file else ([0], [value("_size")])
    if "last_index" in file:
        following = value("last_index") + 1
    else:
        following = [value("_insertion_idx" if "_insertion_idx" in file.attrs else "_index")]
    for start, stop, size, slot in zip(starts, [*starts[1:], capacity], sizes, following, strict=True):
        if not 0 <= size <= stop - start:
            raise DatasetError(f"it is damaged: a ring of {stop - start} slots claims {size} steps")
        first = (slot - start) % size if 0 < size == stop - start else 0
        if size:
            yield range(start, stop), range(first, first + size)


def _is_pickle(dataset: Any) -> bool:
    return dataset.attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor")


def _unpickled(name: str, dataset: Any, options: Options) -> Any:
    with within(f"{name!r}, which exclude=[{name!r}] leaves out"):
        return np.asarray(unpickle(io.BytesIO(dataset[()].tobytes()), options.trust))
