"""Putting one store in the place of another.

The new store is built in a folder inside the old one, and that folder is then renamed to `incoming`. From that moment
it is the store: readers read it there, and the next recovery finishes moving it in. In this way the lock files stay
where they are, and nothing needs an atomic exchange of two folders, which few systems have.
"""

import contextlib
from collections.abc import Iterator

from .._util.seeds import random_int64
from ..errors import DamageError
from ..schema.names import BOOKKEEPING
from . import meta as metafile
from . import zarr_json
from .layout import Layout
from .log.files import committed_files, remove_log
from .system.folder import CONTROL, Folder, control

INCOMING = control("incoming")
_STAGING = "staging"


def current(root: Folder) -> Folder:
    """The folder that holds the store at `root` just now."""
    # On a network filesystem, `stat` may answer from a cache, but a listing is fresh.
    waiting = root.is_folder(INCOMING) if root.filesystem.local else "incoming" in root.names(CONTROL)
    return root.inside(INCOMING) if waiting else root


def _staging_name() -> str:
    """A new name each time, because NFS cannot remove an old folder while a reader has one of its files open."""
    return control(f"{_STAGING}.{random_int64()}")


def discard_staging(root: Folder) -> None:
    for name in root.names(CONTROL):
        if name.partition(".")[0] == _STAGING:
            root.discard(control(name))


@contextlib.contextmanager
def replacing(root: Folder) -> Iterator[Folder]:
    """A folder to build the new store in, under the commit lock. It becomes the store unless the block raises."""
    discard_staging(root)
    name = _staging_name()
    try:
        root.make_folder(f"{name}/{CONTROL}")
        yield root.inside(name)
        root.rename(name, INCOMING)
        root.sync(CONTROL)
    finally:
        root.discard(name)


def install(root: Folder) -> None:
    """Move `incoming` in. It stays whole until the last step, so this can be interrupted anywhere and run again."""
    incoming = root.inside(INCOMING)
    meta = metafile.load(incoming)
    new_nodes = set(zarr_json.documents(root, meta))
    nodes = set(new_nodes)
    with contextlib.suppress(DamageError):
        nodes.update(zarr_json.documents(root, metafile.load(root)))
    for name in {node.split("/")[0] for node in nodes} - {""}:
        _clear(root, name, nodes, new_nodes)
    for column in Layout(incoming, meta).columns if meta.fixed else ():
        root.make_folder(column.name)
        for _, name in column.listing():
            _put_file(root, incoming, name)
        root.sync(column.name)
    remove_log(root)
    for file, rows in committed_files(incoming, meta):
        if rows:
            _put_file(root, incoming, file.name)
    zarr_json.publish(root, meta)
    metafile.save(root, meta)
    root.rename(INCOMING, _staging_name())
    root.sync(CONTROL)


def _put_file(root: Folder, incoming: Folder, name: str) -> None:
    if not root.link(name, incoming):
        with incoming.open(name) as file, root.create(name) as copy:
            file.copy_to(copy, file.size(), sparse=True)
            copy.sync()


def _clear(root: Folder, folder: str, nodes: set[str], new_nodes: set[str]) -> None:
    """Remove the arrays in a folder. The folder itself may be a user's link to another disk, or be held by NFS."""
    for entry in root.names(folder):
        name = f"{folder}/{entry}"
        if root.is_folder(name, follow=name in nodes):
            if name != CONTROL:
                _clear(root, name, nodes, new_nodes)
        elif entry.startswith(("c.", "zarr.json")) and folder != BOOKKEEPING:
            root.remove(name)
    if folder not in new_nodes:
        root.remove_if_empty(folder)
