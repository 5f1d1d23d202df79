"""numpy's .npz: one file of all steps, or a folder with a file an episode."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array
from ..schema.kinds import Text, kind_of
from .arrays import read_table
from .export import Export
from .source import MARKER, Column, Marker, Options, Source, check_text, natural, starts_with

_STOPS = "episode_ends"
_MARKER = f"__{MARKER}__"


def _episodes(folder: Path) -> list[Path]:
    return sorted((file for file in folder.glob("*.npz") if not file.name.startswith(".")), key=natural)


def detect(path: Path) -> bool:
    return bool(_episodes(path)) if path.is_dir() else path.suffix.lower() == ".npz" or starts_with(path, b"PK\x03\x04")


def stream(name: str, opener: Callable[[], IO[bytes]], trust: bool) -> Column:
    """A .npy file that can only be read in order. Reading an earlier row starts it again."""
    file = opener()
    version = npy.read_magic(file)
    shape, fortran, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(file)
    start, size = file.tell(), math.prod(shape[1:]) * dtype.itemsize
    if dtype.hasobject and not trust:
        raise DatasetError(f"{name!r} is a pickle, which could run code: pass trust=True, or exclude=[{name!r}]")
    if dtype.hasobject or not shape or (fortran and len(shape) > 1):
        file.seek(0)
        whole = npy.read_array(file, allow_pickle=trust)
        check_text(name, whole)
        if dtype.hasobject and shape:
            whole = whole if whole.size and isinstance(whole.flat[0], str) else np.array(whole.tolist())
        return Column(whole.shape, whole.itemsize, lambda lo, hi: whole[lo:hi] if shape else whole)

    def read(lo: int, hi: int) -> Array:
        if file.tell() != start + lo * size:
            file.seek(start + lo * size)
        if len(data := file.read((hi - lo) * size)) != (hi - lo) * size:
            raise DatasetError(f"{name!r} is cut short: it ends in row {lo + len(data) // size} of {shape[0]}")
        rows = np.frombuffer(data, dtype).reshape(hi - lo, *shape[1:])
        return np.char.decode(rows, "utf-8") if dtype.kind == "S" else rows

    return Column(shape, dtype.itemsize, read)


def _read_file(path: Path, options: Options, stack: ExitStack, *, endless: bool) -> Source:
    archive, columns, attrs = stack.enter_context(zipfile.ZipFile(path)), {}, {}
    for member in archive.namelist():
        if (name := member.removesuffix(".npy")) == member:
            continue
        if options.excludes(name):
            columns[name] = Column((0,), 0, lambda lo, hi: np.empty(0))
        elif (column := stream(name, lambda: stack.enter_context(archive.open(member)), options.trust)).shape:  # noqa: B023
            columns[name] = column
        else:
            attrs[name] = column.read(0, 0).tolist()
    marker, stops = Marker.loads(attrs.pop(_MARKER, None)), None
    if _STOPS in columns and not options.excludes(_STOPS) and _STOPS not in options.rename:
        stops = (column := columns.pop(_STOPS)).read(0, column.shape[0])
    source = read_table(columns, options, marker, stops, endless=endless)
    source.attrs.update(attrs)
    return source


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    files = _episodes(path) if path.is_dir() else [path]
    first = _read_file(files[0], options, stack, endless=len(files) > 1)
    if len(files) == 1:
        return first

    def blocks() -> Iterator[Block]:
        for file in files:
            with ExitStack() as own:
                try:
                    source = _read_file(file, options, own, endless=True)
                    if source.derive_next != first.derive_next:
                        has = "no" if source.derive_next else "a"
                        raise DatasetError(f"there is {has} final observation, unlike in {files[0].name}")
                    yield from source.blocks
                except (DatasetError, zipfile.BadZipFile) as error:
                    raise DatasetError(f"in {file.name}, {error}") from None

    return Source(blocks(), None, first.attrs, first.ends, first.derive_next)


def write(export: Export, path: Path) -> None:
    marker = export.marker(str, taken=[_STOPS])
    with zipfile.ZipFile(path, "w") as archive:
        for name, field in export.schema.items():
            kind = kind_of(field)
            dtype = np.dtype(f"U{_longest(export, name)}") if isinstance(kind, Text) else kind.dtype
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                shape = (export.count, *kind.shape)
                npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
                for rows, _ in export.blocks([name], 1 / len(export.schema)):
                    file.write(rows[name].astype(dtype, copy=False).reshape(-1).view(np.uint8).data)
        for name, array in ((_STOPS, export.stops), (_MARKER, np.array(marker.dumps()))):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, array)


def _longest(export: Export, name: str) -> int:
    longest = 1
    for rows, _ in export.blocks([name], 0):
        if any(text.endswith("\0") for text in rows[name].flat):
            raise DatasetError(f"field {name!r} has text that ends in NUL, which numpy drops: export to Parquet")
        longest = max(longest, *map(len, rows[name].flat))
    return longest
