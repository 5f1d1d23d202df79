"""Folders of fields that the metadata file does not list, which an interrupted change in place can leave.

Before such a change touches the disk, it notes the names of its fields. Only those folders are ever removed.
"""

import contextlib
import json
from collections.abc import Iterable

from ..schema.names import flatten
from . import zarr_json
from .meta import SCRATCH, Meta
from .reserve import using_reserve
from .system.folder import CONTROL, Folder, control

_NOTE = control("changing.json")


def note_strays(root: Folder, names: Iterable[str]) -> None:
    """Call this under the commit lock."""

    def write() -> None:
        with root.creating(_NOTE, SCRATCH) as file:
            file.write(json.dumps(list(names)).encode(), 0)
            file.sync()

    using_reserve(root, write)  # so that a field can be dropped from a full disk
    root.sync(CONTROL)


def remove_strays(root: Folder, meta: Meta) -> None:
    """Remove the arrays of those noted fields that the store does not have, and the groups that this leaves empty."""
    if (text := root.read(_NOTE, 1 << 24)) is None:
        return
    names: Iterable[str] = ()
    with contextlib.suppress(ValueError, TypeError, RecursionError):  # a store may come from anywhere
        names = flatten(dict.fromkeys(json.loads(text)), paths=True)
    nodes, is_done = zarr_json.documents(root, meta), True
    for name in names:
        files: tuple[str, ...] = ("c.", "zarr.json", "owner")
        while name and name not in nodes:
            if root.is_folder(name):
                for entry in root.names(name):
                    if entry.startswith(files):
                        root.remove(f"{name}/{entry}")
                root.sync(name)
                root.remove_if_empty(name)
                root.sync(name.rpartition("/")[0])
                is_done &= not root.is_folder(name, follow=False) or bool(root.names(name))
            name, files = name.rpartition("/")[0], ("zarr.json",)
    if is_done:  # on some filesystems, even removing an empty folder needs space
        root.remove(_NOTE)
        root.sync(CONTROL)
