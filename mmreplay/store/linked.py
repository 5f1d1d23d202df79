"""Fields whose folders are symbolic links. A copy of the store has the same link, and only one may write there."""

import os

from ..errors import BusyError
from .layout import Layout


def claim_folders(layout: Layout) -> None:
    """Each such folder has a file with the path of the store that writes to it. Raises if that is another one."""
    root = layout.root
    for column in layout.columns:
        folder = os.path.realpath(root.locate(column.name))
        if folder == root.locate(column.name) or not root.is_folder(column.name):
            continue
        owner = os.fsdecode(root.read(name := f"{column.name}/owner", 1 << 16) or b"")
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
