"""Finding a dataset's files, and naming them in errors."""

import contextlib
import errno
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...errors import DatasetError, SchemaError

GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGIC = b"PK\x03\x04"
_NOT_THE_DATASETS_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)


def natural_order(path: Path | str) -> list[Any]:
    """A sort key that compares runs of digits as numbers, so that 9 comes before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]


def starts_with(path: Path, magic: bytes) -> bool:
    """Whether `path` is a file whose first bytes are `magic`."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic


def has_suffix(path: Path, suffixes: Collection[str]) -> bool:
    return path.name.lower().endswith(tuple(suffixes))


def files_at(path: Path, suffixes: Collection[str], *, deep: bool = False) -> list[Path]:
    """`path` itself if it is a file. Otherwise the files in it that have one of the suffixes, in natural order.

    Hidden files are skipped. With `deep`, subfolders are searched too, apart from those such as Spark's "_temporary".
    """
    if not path.is_dir():
        return [path]
    found = []
    for entry in sorted(path.iterdir(), key=natural_order):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if deep and not entry.is_symlink() and not entry.name.startswith("_"):
                found += files_at(entry, suffixes, deep=True)
        elif has_suffix(entry, suffixes):
            found.append(entry)
    return found


def has_files(path: Path, suffixes: Collection[str], *, deep: bool = False) -> bool:
    """Whether `path` is a file with one of the suffixes, or a folder that has one."""
    return any(has_suffix(file, suffixes) for file in files_at(path, suffixes, deep=deep))


def origin_of(file: Path, dataset: Path) -> str:
    """What messages call a file. It is empty for the dataset itself, which they name anyway."""
    return "" if file == dataset else str(file.relative_to(dataset))


def read_json(path: Path) -> Any:
    with within(path.name):
        return json.loads(path.read_bytes())


def within(origin: str) -> contextlib.AbstractContextManager[None]:
    """`explained`, for one file or episode of a dataset."""
    return explained(f"in {origin}, " if origin else "")


@contextlib.contextmanager
def explained(prefix: str, *, damage: bool = True) -> Iterator[None]:
    """Turn an error in reading into a `DatasetError` that starts with `prefix`, unless the dataset is not the cause.

    Libraries raise all sorts of errors on a damaged file, and few of those name the file. Without `damage`, only this
    package's own errors are changed.
    """
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{prefix}{error}") from error.__cause__
    except SchemaError as error:
        raise DatasetError(f"{prefix}{error}; see rename=, exclude=") from None
    except (ImportError, PermissionError, Warning):
        raise
    except Exception as error:
        if not damage or (isinstance(error, OSError) and error.errno in _NOT_THE_DATASETS_FAULT):
            raise
        if isinstance(error, FileNotFoundError):
            raise DatasetError(f"{prefix}a file is missing ({error})") from None
        cause = "of a kind that cannot be read" if isinstance(error, NotImplementedError) else "cut short"
        raise DatasetError(f"{prefix}it is damaged or {cause} ({type(error).__name__}: {error!s:.500})") from error
