"""Whether a filesystem can hold a schema. This is asked before the first step fixes the schema for good."""

import errno
import os
import unicodedata
from collections import defaultdict

from ..errors import SchemaError
from .layout import Layout
from .meta import SCRATCH
from .reserve import using_reserve
from .system.folder import Folder, control

_PROBE = control("probe")
_HIGH_CHUNK = 10**6  # paths must still fit when the numbers of chunks are this long


def require_storable(layout: Layout) -> None:
    """Raise unless the names and the largest file can exist. Call this under the commit lock."""
    require_names(layout)
    root, largest = layout.root, max(layout.columns, key=lambda column: column.empty_size)
    try:
        with using_reserve(root, lambda: root.create(SCRATCH)) as file:
            file.resize(largest.empty_size)
    except OSError as error:
        if error.errno not in (errno.EFBIG, errno.EINVAL):
            raise
        message = (
            f"field {largest.name!r} needs files of {largest.empty_size:,} bytes for split={layout.split}, which is "
            "more than `ulimit -f` or the filesystem allows; raise the limit, or make the store with a smaller split="
        )
        raise OSError(errno.EFBIG, message, root.path) from None
    finally:
        root.remove(SCRATCH)


def require_names(layout: Layout) -> None:
    """Raise if a name is too long, or if the filesystem takes two names for the same."""
    root = layout.root
    longest_path, longest_name = root.limit("PC_PATH_MAX"), root.limit("PC_NAME_MAX")
    # For each group and each name with case and accents folded: the spellings of that name, and their full names.
    similar: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for column in layout.columns:
        size = len(os.fsencode(root.locate(f"{column.file(_HIGH_CHUNK)}.new")))
        if 0 < longest_path <= size:
            raise SchemaError(
                f"field {column.name!r:.80}... needs paths of {size} bytes in {root.path}, expected less than "
                f"{longest_path}: shorten the names, or nest them less deeply"
            )
        parts = column.name.split("/")
        for depth, part in enumerate(parts):
            if 0 < longest_name < len(os.fsencode(part)):
                raise SchemaError(
                    f"field {column.name!r} has a name longer than the {longest_name} bytes that the filesystem of "
                    f"{root.path} allows: shorten it"
                )
            group = "/".join(parts[:depth])
            similar[group, "zarr.json"].setdefault("zarr.json", f"{group}/zarr.json".lstrip("/"))
            similar[group, unicodedata.normalize("NFKC", part.casefold())][part] = "/".join(parts[: depth + 1])
    for names in similar.values():
        if len(names) > 1 and not _kept_apart(root, list(names)):
            raise SchemaError(
                f"the fields {list(names.values())} would be one folder, since the filesystem of {root.path} takes "
                "these names for the same: rename one of them"
            )


def _kept_apart(root: Folder, names: list[str]) -> bool:
    """Try out whether files of these names can exist side by side."""
    root.discard(_PROBE)
    try:
        root.make_folder(_PROBE)
        for name in names:
            root.open_or_create(f"{_PROBE}/{name}").close()
        return len(root.names(_PROBE)) == len(names)
    finally:
        root.discard(_PROBE)
