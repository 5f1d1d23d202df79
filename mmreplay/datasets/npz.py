"""numpy's .npz format: either one file with all steps, or a folder with a file for each episode."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array
from ..schema.kinds import Text, kind_of
from .arrays import read_arrays
from .export import Export
from .source import MARKER, ZIP_MAGIC, Marker, Options, Source, SourceArray, check_text, natural_order, starts_with

_STOPS = "episode_ends"
_MARKER = f"__{MARKER}__"
# Stands for an array that is not opened, because it may be a pickle.
_EXCLUDED = SourceArray((0,), 0, lambda lo, hi: np.empty(0))


def detect(path: Path) -> bool:
    """Whether `path` is named like an .npz file, is any zip file, or is a folder with an .npz file in it."""
    if path.is_dir():
        return bool(_episode_files(path))
    return path.suffix.lower() == ".npz" or starts_with(path, ZIP_MAGIC)


def _episode_files(folder: Path) -> list[Path]:
    return sorted((file for file in folder.glob("*.npz") if not file.name.startswith(".")), key=natural_order)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open a file, or a folder of files. Single values become notes, and only those of the first file are kept."""
    files = _episode_files(path) if path.is_dir() else [path]
    first = _read_file(files[0], options, stack, marks_all_ends=len(files) > 1)
    if len(files) == 1:
        return first

    def blocks() -> Iterator[Block]:
        for file in files:
            with ExitStack() as opened:
                try:
                    source = _read_file(file, options, opened, marks_all_ends=True)
                    if source.derive_next != first.derive_next:
                        a_or_no = "no" if source.derive_next else "a"
                        raise DatasetError(f"there is {a_or_no} final observation, unlike in {files[0].name}")
                    yield from source.blocks
                except (DatasetError, zipfile.BadZipFile) as error:
                    raise DatasetError(f"in {file.name}, {error}") from None

    return Source(blocks(), None, first.attrs, first.ends, first.derive_next)


def _read_file(path: Path, options: Options, stack: ExitStack, *, marks_all_ends: bool) -> Source:
    archive = stack.enter_context(zipfile.ZipFile(path))
    columns, attrs = {}, {}
    for member in archive.namelist():
        if not member.endswith(".npy"):
            continue
        name = member.removesuffix(".npy")
        if options.excludes(name):
            columns[name] = _EXCLUDED
            continue
        column = npy_column(name, stack.enter_context(archive.open(member)), options.trust)
        if column.shape:
            columns[name] = column
        else:
            attrs[name] = column.read(0, 0).tolist()
    marker = Marker.loads(attrs.pop(_MARKER, None))
    stops = None
    if _STOPS in columns and not options.excludes(_STOPS) and _STOPS not in options.rename:
        column = columns.pop(_STOPS)
        stops = column.read(0, column.shape[0])
    source = read_arrays(columns, options, marker, stops, marks_all_ends=marks_all_ends)
    source.attrs.update(attrs)
    return source


def npy_column(name: str, file: IO[bytes], trust: bool) -> SourceArray:
    """Reads an open .npy file. If the file is compressed, going back decompresses it from its start.

    An array that is pickled or in Fortran order is read whole. So is a single value, which any `read` then returns.
    """
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    data_offset = file.tell()
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if dtype.hasobject and not trust:
        raise DatasetError(f"{name!r} is a pickle, which could run code: pass trust=True, or exclude=[{name!r}]")
    if dtype.hasobject or not shape or (fortran_order and len(shape) > 1):
        file.seek(0)
        whole = npy.read_array(file, allow_pickle=trust)
        check_text(name, whole)
        if dtype.hasobject and shape:
            is_text = whole.size > 0 and isinstance(whole.flat[0], str)
            if not is_text:
                whole = np.array(whole.tolist())  # numpy works out the dtype and the shape of the objects
        return SourceArray(whole.shape, whole.itemsize, lambda lo, hi: whole[lo:hi] if shape else whole)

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


def write(export: Export, path: Path) -> None:
    """Write one uncompressed file, with an array for each field and one of the episodes' ends."""
    marker = export.marker(str, taken=[_STOPS])
    with zipfile.ZipFile(path, "w") as archive:
        for name, field in export.schema.items():
            kind = kind_of(field)
            dtype = np.dtype(f"U{_longest_text(export, name)}") if isinstance(kind, Text) else kind.dtype
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                shape = (export.count, *kind.shape)
                npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
                for rows, _ in export.blocks([name], share=1 / len(export.schema)):
                    file.write(rows[name].astype(dtype, copy=False).reshape(-1).view(np.uint8).data)
        for name, array in ((_STOPS, export.stops), (_MARKER, np.array(marker.dumps()))):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, array)


def _longest_text(export: Export, name: str) -> int:
    """The length of the longest string in a text field, and at least 1. Raises if numpy would change a string."""
    longest = 1
    for rows, _ in export.blocks([name], share=0):
        if any(text.endswith("\0") for text in rows[name].flat):
            raise DatasetError(f"field {name!r} has text that ends in NUL, which numpy drops: export to Parquet")
        longest = max(longest, *map(len, rows[name].flat))
    return longest
