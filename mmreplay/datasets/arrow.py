"""Arrow's own files, also called Feather: one file, or a folder such as Hugging Face's `save_to_disk` writes."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._util.optional import require
from .reading.files import files_at, has_files, read_json, starts_with
from .reading.options import Options
from .reading.source import Source
from .reading.tables import table_source, tables_at

_SUFFIXES = (".arrow", ".feather", ".ipc")
_FILE_MAGIC = b"ARROW1"  # a stream has none


def detect(path: Path) -> bool:
    """Whether `path` is such a file, or a folder that has one."""
    return has_files(path, _SUFFIXES) or starts_with(path, _FILE_MAGIC)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. Hugging Face lists its own, beside which it may keep caches."""
    files = files_at(path, _SUFFIXES)
    if (path / "state.json").is_file():
        files = [path / Path(entry["filename"]).name for entry in read_json(path / "state.json")["_data_files"]]
    return table_source(tables_at(path, files, _batches), options)


def _batches(path: Path) -> Iterator[Any]:
    arrow = require("pyarrow", "datasets")
    with arrow.memory_map(str(path)) as file:
        if starts_with(path, _FILE_MAGIC):
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file, and a damaged one could crash it
            yield batch
