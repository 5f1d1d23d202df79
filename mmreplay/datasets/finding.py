"""Finding the dataset that a path stands for, and its format."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import DatasetError
from ..schema.names import BOOKKEEPING
from .formats import FORMATS, READERS
from .reading.files import explained, starts_with

_SPECIAL = [format.name for format in FORMATS if not format.is_general]
_GENERAL = [format.name for format in FORMATS if format.is_general]
_LFS_POINTER = b"version https://git-lfs"
_MOST_FILES = 100_000  # that are checked for being such a pointer


def find_dataset(source: Path, format: str | None) -> tuple[Path, str]:
    """Return the path and the format of the dataset that is at `source`, or else inside it."""
    if format is not None and format not in READERS:
        raise ValueError(f"got format={format!r}, expected one of {list(READERS)}")
    if not source.exists():
        raise FileNotFoundError(f"there is no dataset at {source}")
    if (source / BOOKKEEPING).exists():
        raise DatasetError(f"{source} is a mmreplay store already: open it, or copy it")
    if format and source.is_file():
        return source, format  # its reader can say what is wrong with it
    found = _search(source, [format]) if format else _search_all(source)
    if found:
        return found
    if format:
        raise_if_other_format(source, format)
    raise DatasetError(f"{source} is in no known format, or is cut short: expected one of {list(READERS)} (format=)")


def raise_if_other_format(source: Path, named: str) -> None:
    """Raise `DatasetError` if detection gives another format than the one that the caller has named."""
    try:
        _, found = _search_all(source) or (source, named)
    except DatasetError:
        return
    if found != named:
        raise DatasetError(
            f"{source} is not in the format {named!r}, but seems to be in {found!r}: name that one, or omit format="
        ) from None


@contextlib.contextmanager
def noting_lfs_pointers(source: object) -> Iterator[None]:
    """If an error names a file that Git LFS has not fetched, say so."""
    try:
        yield
    except DatasetError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        path = Path(source).expanduser()
        for file in itertools.chain([path], itertools.islice(path.rglob("*"), _MOST_FILES)):
            if file.name in str(error) and os.access(file, os.R_OK) and starts_with(file, _LFS_POINTER):
                raise DatasetError(f"{file} is only a pointer of Git LFS: fetch it with `git lfs pull`") from None
        raise


def _search_all(source: Path) -> tuple[Path, str] | None:
    """`_search`, in all formats. The general ones count only if there is no dataset in another."""
    if special := _search(source, _SPECIAL):
        return special
    found = [name for name in _GENERAL if _detect(source, [name])]
    if source.is_dir() and len(found) > 1:
        raise DatasetError(
            f"{source} holds files of the formats {found}: pass the path of one, or name it with format="
        )
    return (source, found[0]) if found else _search(source, _GENERAL)


def _search(source: Path, formats: Sequence[str]) -> tuple[Path, str] | None:
    """The one dataset in these formats that is at `source`, or else directly inside it."""
    if detected := _detect(source, formats):
        return source, detected
    entries = sorted(entry for entry in source.iterdir() if not entry.name.startswith(".")) if source.is_dir() else []
    inside = [(entry, detected) for entry in entries if (detected := _detect(entry, formats))]
    if len(inside) > 1:
        names = [entry.name for entry, _ in inside[:5]]
        raise DatasetError(f"{source} holds several datasets, {names}: pass the path of one")
    return inside[0] if inside else None


def _detect(path: Path, formats: Sequence[str]) -> str | None:
    """The first of `formats` that `path` seems to be in, or None."""
    with explained(f"cannot import {path}: "):
        return next((name for name in formats if READERS[name].detect(path)), None)
