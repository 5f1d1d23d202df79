"""Disk space that is set aside, so that a store can still be opened and committed on a full disk."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import TypeVar

from ..errors import SyncError
from .meta import Meta
from .system.files import NO_ROOM
from .system.folder import Folder, control

T = TypeVar("T")

RESERVE = control("reserve")
_XFS_EXTRA = 1 << 20  # XFS creates no file with less than about 256 kB free, and the shared page may need as much
_HISTORY_EXTRA = 256 << 10  # the rows of some thousands of episodes
_PIECE = 64 << 10


def refill(root: Folder, meta: Meta) -> None:
    """Set the space aside again, or as much of it as is free."""
    size = (32 << 10) + 2048 * len(meta.fields) + 2 * len(json.dumps(meta.attrs))
    if meta.history:
        size += _HISTORY_EXTRA + 2 * len(meta.history.open)
    with contextlib.suppress(OSError), root.open_or_create(RESERVE) as file:
        # In pieces, since ext4 refuses the whole of a write for which it has room only in part.
        for offset in range(file.size(), size, _PIECE):
            file.write(os.urandom(min(_PIECE, size - offset)), offset)  # random, so that nothing compresses it away
        if root.filesystem.reflinks:  # allocated and not written, because a reflinked copy shares only what is written
            for offset in range(file.size(), size + _XFS_EXTRA, _PIECE):
                file.allocate(offset, _PIECE)


def using_reserve(root: Folder, action: Callable[[], T]) -> T:
    """Run `action`. If the disk is full, give up the reserve and run it again."""
    try:
        return action()
    except OSError as error:
        if error.errno not in NO_ROOM or isinstance(error, SyncError):
            raise
    with contextlib.suppress(OSError), root.open(RESERVE, os.O_WRONLY) as file:
        file.resize(0)  # XFS frees the space of a deleted file only a while later
    root.remove(RESERVE)
    return action()
