"""Fields whose folders are symbolic links. A copy of the store has the same link, but only one may write there."""

import os

from ..errors import BusyError
from .layout import Layout


def claim_folders(layout: Layout) -> None:
    """Write this store's path into a file `owner` in each such folder. Raises if another store owns the folder."""
    root = layout.root
    for column in layout.columns:
        folder = os.path.realpath(root.locate(column.name))
        if folder == root.locate(column.name) or not root.is_folder(column.name):
            continue
        name = f"{column.name}/owner"
        owner = os.fsdecode(root.read(name, 1 << 16) or b"")
        if owner == root.path:
            continue
        theirs = os.path.join(owner, column.name)
        if owner and os.path.realpath(theirs) == folder and not os.path.samefile(owner, root.path):
            raise BusyError(
                f"field {column.name!r} of {root.path} is a link to {folder}, to which the store at {owner} writes. "
                "Replace the link by a copy of that folder, or make the store with `snapshot`"
            )
        with root.creating(name) as file:
            file.write(os.fsencode(root.path), 0)
