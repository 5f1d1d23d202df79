"""What lies under the root on one node. These functions run there."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ...buffer import Internals, ReplayBuffer
from ...errors import NotAStoreError, StoreNotFoundError
from ...store.meta import Meta
from ...store.system import files

NOTE = "shard"
_MANIFEST = "shards.json"


class Family(NamedTuple):
    """What the shards of one buffer have in common. `name` is random."""

    name: str
    shards: int
    capacity: int | None

    def capacity_of(self, shard: int) -> int | None:
        return self.capacity and self.capacity // self.shards + (shard < self.capacity % self.shards)


class Found(NamedTuple):
    """A shard. Nodes that share a filesystem see the same `inode` and `stop`."""

    family: Family
    shard: int
    inode: int
    stop: int
    meta: Meta


def local_root(root: str) -> str:
    def variable(match: re.Match[str]) -> str:
        if not (value := os.environ.get(name := match[1] or match[2])):
            raise ValueError(f"got the root {root!r}, but {name} is not set on the node {os.uname().nodename}")
        return value

    return os.path.abspath(os.path.expanduser(re.sub(r"\$(\w+)|\$\{(\w+)\}", variable, root)))


def shard_path(root: str, shard: int) -> str:
    return f"{local_root(root)}/shard-{shard:03}"


def survey(root: str) -> tuple[Family | None, list[Found]]:
    """The family that the manifest names, and the shards."""
    try:
        folder = local_root(root)
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, ValueError):  # a node that is not set up to hold shards
        return None, []
    if "zarr.json" in names:
        raise NotAStoreError(f"{folder} is a zarr group, expected a folder for shards")
    found = []
    for path in (f"{folder}/{name}" for name in names if re.fullmatch(r"shard-\d+", name)):
        try:
            with ReplayBuffer(path, mode="r") as buf:
                meta, stop = Internals(buf).meta(), buf.stop
        except StoreNotFoundError:
            continue
        if not (note := meta.attrs.get(NOTE)) and not stop:  # its creation was cut off
            continue
        if not isinstance(note, dict) or path != shard_path(root, note.get("index", -1)):
            raise NotAStoreError(f"{path} has the note {NOTE}={note!r:.100}, expected that of this shard")
        found.append(Found(_family(note, path), note["index"], os.stat(path).st_ino, stop, meta))
    manifest = Path(folder, _MANIFEST)
    return _family(manifest.read_bytes(), str(manifest)) if manifest.exists() else None, found


def _family(record: Any, path: str) -> Family:
    try:
        record = json.loads(record) if isinstance(record, bytes) else record
        return Family(str(record["name"]), int(record["shards"]), record["capacity"] and int(record["capacity"]))
    except (ValueError, TypeError, KeyError) as error:
        raise NotAStoreError(f"{path} does not say which shards belong together: {error!r:.100}") from None


def create(root: str, family: Family, shard: int, options: dict[str, Any]) -> None:
    with ReplayBuffer(shard_path(root, shard), family.capacity_of(shard), **options) as buf:
        buf.attrs[NOTE] = {**family._asdict(), "index": shard}


def leave_manifest(root: str, family: Family) -> None:
    """Every node gets one, so that any of them can tell a buffer whose shards are missing from no buffer."""
    files.make_folder(folder := local_root(root))
    scratch = Path(folder, f".{os.urandom(8).hex()}")
    try:
        scratch.write_text(json.dumps(family._asdict()))
        files.sync(str(scratch))
        scratch.replace(Path(folder, _MANIFEST))
    finally:
        scratch.unlink(missing_ok=True)
    files.sync(folder)
