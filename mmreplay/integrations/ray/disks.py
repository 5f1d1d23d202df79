"""The files of a sharded buffer on one node. The keeper runs `survey`, `create` and `write_manifest` there as tasks.

The root folder holds a store `shard-NNN` for each of the node's shards, a journal beside each, and a *manifest* that
says which buffer the folder belongs to.
"""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ...buffer import ReplayBuffer
from ...errors import NotAStoreError, StoreNotFoundError
from ...internals import Internals
from ...store.meta import Meta
from ...store.system import files

NOTE = "shard"
"""The key, in the `attrs` of a shard's store, of the note that has its family and its number."""
_MANIFEST = "shards.json"


class Family(NamedTuple):
    """What all shards of one buffer have in common. The names of these fields are keys in the files on disk."""

    name: str
    """A random name, which tells this buffer from any other that was created at the same root."""
    shards: int
    capacity: int | None
    """The capacity of all shards together."""

    def capacity_of(self, shard: int) -> int | None:
        """An equal part of the capacity. The first shards take one step each of the remainder."""
        if self.capacity is None:
            return None
        part, remainder = divmod(self.capacity, self.shards)
        return part + 1 if shard < remainder else part

    def note_of(self, shard: int) -> dict[str, Any]:
        """The note that marks a store as this shard of this buffer."""
        return {**self._asdict(), "index": shard}


class Found(NamedTuple):
    """A shard that `survey` found. Nodes that share a filesystem report the same `inode` and `stop` for it."""

    family: Family
    shard: int
    inode: int
    stop: int
    meta: Meta


def local_root(root: str) -> str:
    """The absolute path of `root` on this node, with `~`, `$NAME` and `${NAME}` expanded."""

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        value = os.environ.get(name)
        if not value:
            raise ValueError(f"got the root {root!r}, but {name} is not set on the node {os.uname().nodename}")
        return value

    return os.path.abspath(os.path.expanduser(re.sub(r"\$(\w+)|\$\{(\w+)\}", value_of, root)))


def shard_path(root: str, shard: int) -> str:
    return f"{local_root(root)}/shard-{shard:03}"


def survey(root: str) -> tuple[Family | None, list[Found]]:
    """Return the family that this node's manifest names, or None if there is no manifest, and the node's shards."""
    try:
        folder = local_root(root)
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, ValueError):  # this node is not set up to hold shards
        return None, []
    if "zarr.json" in names:
        raise NotAStoreError(f"{folder} is a zarr group, expected a folder for shards")
    inspected = [_inspect_shard(root, f"{folder}/{name}") for name in names if re.fullmatch(r"shard-\d+", name)]
    shards = [found for found in inspected if found is not None]
    manifest = Path(folder, _MANIFEST)
    family = _parse_family(manifest.read_bytes(), str(manifest)) if manifest.exists() else None
    return family, shards


def _inspect_shard(root: str, path: str) -> Found | None:
    """Describe the shard at `path`, or return None if its creation was not finished."""
    try:
        with ReplayBuffer(path, mode="r") as buf:
            meta = Internals(buf).meta()
            stop = buf.stop
    except StoreNotFoundError:
        return None
    note = meta.attrs.get(NOTE)
    if not note and not stop:
        return None
    if not isinstance(note, dict) or path != shard_path(root, note.get("index", -1)):
        raise NotAStoreError(f"{path} has the note {NOTE}={note!r:.100}, expected one with the index in its name")
    return Found(_parse_family(note, path), note["index"], os.stat(path).st_ino, stop, meta)


def _parse_family(record: Any, path: str) -> Family:
    """Read a family from a shard's note, or from the bytes of a manifest."""
    try:
        if isinstance(record, bytes):
            record = json.loads(record)
        capacity = None if record["capacity"] is None else int(record["capacity"])
        return Family(str(record["name"]), int(record["shards"]), capacity)
    except (ValueError, TypeError, KeyError) as error:
        raise NotAStoreError(f"{path} does not say which shards belong together: {error!r:.100}") from None


def create(root: str, family: Family, shard: int, options: dict[str, Any]) -> None:
    """Create the store of one shard, or finish creating it. `options` go to `ReplayBuffer`."""
    with ReplayBuffer(shard_path(root, shard), family.capacity_of(shard), **options) as buf:
        buf.attrs[NOTE] = family.note_of(shard)


def write_manifest(root: str, family: Family) -> None:
    """Write the manifest, atomically.

    Every node gets one, so that even a node without shards can tell that the buffer exists and its shards are missing.
    """
    folder = local_root(root)
    files.make_folder(folder)
    scratch = Path(folder, f".{os.urandom(8).hex()}")
    try:
        scratch.write_text(json.dumps(family._asdict()))
        files.sync(str(scratch))
        scratch.replace(Path(folder, _MANIFEST))
    finally:
        scratch.unlink(missing_ok=True)
    files.sync(folder)
