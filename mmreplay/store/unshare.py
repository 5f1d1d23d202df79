"""Making sure that the files which are changed in place are this store's alone.

A copy made of hard links (`cp -al`, `rsync --link-dest`) shares them with another store. In the lower layer of an
overlay, as in a container image, the first write replaces a file by a copy that earlier maps do not show. Recovery
deals with both cases at once, so that readers have to reload only once.
"""

import contextlib
import os

from ..errors import DamageError
from .encodings.column import runs
from .layout import Layout
from .locks import APPEND_LOCK
from .log.files import committed_files
from .meta import Meta
from .page import PAGE_FILE, reload_readers_of
from .reserve import RESERVE
from .system.folder import Folder


def is_shared(root: Folder, name: str) -> bool:
    return (status := root.stat(name)) is not None and status.st_nlink > 1


def replace_by_copy(root: Folder, name: str) -> None:
    with root.open(name) as file, root.creating(name) as copy:
        file.copy_to(copy, file.size(), sparse=True)
        copy.sync()
    root.sync(os.path.dirname(name))


def control_files(root: Folder) -> None:
    for name in (APPEND_LOCK, RESERVE):
        if is_shared(root, name):
            root.remove(name)
    if is_shared(root, PAGE_FILE):
        with root.open(PAGE_FILE, os.O_RDWR) as old:
            replace_by_copy(root, PAGE_FILE)
            reload_readers_of(old)  # this sends our readers to the new file, and does no harm to the other store's


def log_files(root: Folder, meta: Meta) -> None:
    for file, _ in committed_files(root, meta):
        if is_shared(root, file.name):
            replace_by_copy(root, file.name)


def chunks(layout: Layout, start: int, stop: int) -> bool:
    """Unshare the files of mutable columns, and those that are not yet full. Returns whether any file was replaced."""
    root, replaced = layout.root, False
    mutable = [column for column in layout.columns if column.mutable]
    names = {column.file(chunk) for chunk, _, _ in runs(start, stop, layout.split) for column in mutable}
    if stop % layout.split:
        names.update(column.file(stop // layout.split) for column in layout.stepped.values())
        with contextlib.suppress(DamageError):  # such damage also stops any append
            names.update(column.file(number) for column, number, count in layout.files(stop) if count < layout.split)
    for name in sorted(names):
        if (before := root.stat(name)) is None:
            continue
        if before.st_nlink > 1:
            replace_by_copy(root, name)
            replaced = True
        elif root.filesystem.overlay:
            with root.open(name, os.O_RDWR) as file:
                replaced |= os.fstat(file.fd).st_ctime_ns != before.st_ctime_ns
    return replaced
