"""A folder with a .npy file for each array, or one .npy file of records."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from .._util.arrays import Array
from ..errors import DatasetError
from .reading.files import files_at, has_suffix, origin_of, within
from .reading.layout import Contents, array_source
from .reading.npy import add_npy, holds_objects
from .reading.options import Options
from .reading.source import Source, SourceArray


def detect(path: Path) -> bool:
    """Whether `path` is a .npy file that holds no pickle, or a folder that has one."""
    return any(has_suffix(file, [".npy"]) and not holds_objects(file) for file in files_at(path, [".npy"]))


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. Each array is named after its file."""
    if not detect(path):
        raise DatasetError("it is not a .npy file of numbers")
    contents = Contents({}, {})
    for file in files_at(path, [".npy"]):
        if options.wants(file.stem):
            with within(origin_of(file, path)):
                add_npy(contents, file.stem, stack.enter_context(open(file, "rb")), options)  # noqa: SIM115
    records = contents.arrays.get(path.stem) if path.is_file() else None
    if records and (dtype := records.read(0, 0).dtype).names:
        contents.arrays.clear()
        for name in filter(options.wants, dtype.names):
            shape = (*records.shape, *dtype[name].shape)
            contents.arrays[name] = SourceArray(shape, dtype[name].base.itemsize, _reader_of(records, name))
    return array_source(path, [path], lambda *_: contents, options)


def _reader_of(records: SourceArray, name: str) -> Callable[[int, int], Array]:
    return lambda lo, hi: records.read(lo, hi)[name]
