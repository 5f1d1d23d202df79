"""Reading numpy's .npy and .npz files."""

import math
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..._util.arrays import Array
from ...classic._pickles import npy_header, unpickle
from ...errors import DatasetError
from ..marker import MARKER, Marker
from .arrays import check_text
from .files import ZIP_MAGIC, files_at, starts_with, within
from .layout import Contents
from .objects import add_value
from .options import Options
from .source import SourceArray

MARKER_ARRAY = f"__{MARKER}__"


def npz_files(path: Path) -> list[Path]:
    return files_at(path, [".npz"])


def names_in(path: Path) -> set[str]:
    """The names of the arrays in an .npz file, or in the first one of a folder. Anything else has none."""
    files = npz_files(path)
    if not files or not starts_with(files[0], ZIP_MAGIC) or not zipfile.is_zipfile(files[0]):
        return set()
    with zipfile.ZipFile(files[0]) as archive:
        return {member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")}


def holds_objects(path: Path) -> bool:
    """Whether `path` is a .npy file with a pickle in it."""
    if not starts_with(path, npy.MAGIC_PREFIX):
        return False
    with open(path, "rb") as file, within(path.name):
        return npy_header(file)[2].hasobject


def open_npz(path: Path, stack: ExitStack, options: Options) -> Contents:
    archive = stack.enter_context(zipfile.ZipFile(path))
    contents = Contents({}, {})
    for member in archive.namelist():
        name = member.removesuffix(".npy")
        if name != member and (name == MARKER_ARRAY or options.wants(name)):
            add_npy(contents, name, stack.enter_context(archive.open(member)), options)
    return contents._replace(marker=Marker.loads(contents.values.pop(MARKER_ARRAY, None)))


def add_npy(contents: Contents, name: str, file: IO[bytes], options: Options) -> None:
    """Add what an open .npy file holds. Pickled dicts become a group."""
    found = open_npy(name, file, options.trust)
    if isinstance(found, SourceArray):
        contents.arrays[name] = found
    else:
        add_value(contents, name, found, options)


def open_npy(name: str, file: IO[bytes], trust: bool) -> SourceArray | Array:
    """Open a .npy file. A single value or a pickle is returned as an array, and anything else as a `SourceArray`.

    An array in Fortran order is read whole. If the file is compressed, going back decompresses it from its start.
    """
    shape, fortran_order, dtype = npy_header(file)
    data_offset = file.tell()
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if dtype.hasobject:
        try:
            pickled: Any = unpickle(file, trust)
        except DatasetError as error:
            if not name:
                raise
            raise DatasetError(f"for {name!r}, {error}; exclude=[{name!r}] leaves it out") from None
        return np.asarray(pickled)
    if not shape or (fortran_order and len(shape) > 1):
        file.seek(0)
        whole = npy.read_array(file, allow_pickle=False)
        check_text(name, whole)
        return SourceArray.of(whole) if shape else whole

    def read(lo: int, hi: int) -> Array:
        offset = data_offset + lo * row_bytes
        size = (hi - lo) * row_bytes
        if file.tell() != offset:
            file.seek(offset)
        data = file.read(size)
        if len(data) != size:
            raise DatasetError(f"{name!r} is cut short: it ends in row {lo + len(data) // row_bytes} of {shape[0]}")
        rows = np.frombuffer(data, dtype).reshape(hi - lo, *shape[1:])
        return np.char.decode(rows, "utf-8") if dtype.kind == "S" else rows

    return SourceArray(shape, dtype.itemsize, read)
