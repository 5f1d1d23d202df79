"""Fetching a snapshot from a bucket into the folder that is to replace a store."""

import os
import re
from dataclasses import replace

from xxhash import xxh3_64

from ..._util.progress import Advance, bar
from ..._util.threads import for_each
from ...errors import BusyError, DamageError
from .. import meta as metafile
from .. import staging, zarr_json
from ..meta import META
from ..system.folder import CONTROL, Folder
from .client import PARALLEL, Bucket, require_valid_key
from .manifest import MANIFEST, Entry, Manifest
from .upload import digest_of

_ATTEMPTS = 3
# A bucket may hold anything, so only these names become files. The zarr metadata is made anew.
_FETCHED = re.compile(rf"{CONTROL}/(meta\.json|labels\.\d+|history)|(?!{CONTROL}/).+/c\.\d+(\.0)*")


def find_snapshot(bucket: Bucket) -> tuple[Manifest, dict[str, int]]:
    """The manifest, which has files, and the size of each object. Raises if there is no snapshot."""
    manifest = Manifest.load(bucket)
    sizes = bucket.sizes()
    if manifest and manifest.files:
        return manifest, sizes
    if META in sizes and not (manifest and META in manifest.loose):  # a store that another tool has copied there
        return Manifest(files={name: Entry(name, size, None, None) for name, size in sizes.items()}), sizes
    cause = ": its upload has not finished, or it is being deleted" if manifest else ""
    raise staging.NoSnapshotError(f"there is no snapshot at {bucket} to restore{cause}")


def has_snapshot(bucket: Bucket) -> bool:
    manifest = Manifest.load(bucket)
    return bool(manifest and manifest.files)


def stage_download(root: Folder, bucket: Bucket, folder: Folder, *, verify: bool, progress: bool | None) -> None:
    """Fill `folder` with what the store at `root` is to become."""
    for _ in range(_ATTEMPTS):
        manifest, sizes = find_snapshot(bucket)
        try:
            _Download(root, bucket, folder, sizes, verify).run(manifest.files or {}, progress)
            break
        except OSError:
            if find_snapshot(bucket)[0].files == manifest.files:
                raise
        staging.empty(folder)
    else:
        raise BusyError(f"the snapshot at {bucket} is replaced faster than it can be fetched; try again later")
    shown = folder.shown_as(str(bucket))
    meta = metafile.load(shown)
    meta = replace(meta, lineage=tuple(dict.fromkeys(meta.lineage + metafile.load(root).lineage)), snapshot=False)
    zarr_json.publish(folder, meta)
    staging.finish(folder, meta)
    if verify and not manifest.verified:  # otherwise the digests show that these are the bytes that were checked
        staging.require_sound(folder, None, str(bucket), root.path)


class _Download:
    def __init__(self, root: Folder, bucket: Bucket, folder: Folder, sizes: dict[str, int], verify: bool) -> None:
        self._root, self._bucket, self._folder, self._sizes, self._verify = root, bucket, folder, sizes, verify

    def run(self, files: dict[str, Entry], progress: bool | None) -> None:
        # Those come first that an upload would replace, so that it seldom makes this start again.
        names = sorted(filter(_FETCHED.fullmatch, files), key=lambda name: files[name].steps is not None)
        for name in names:
            require_valid_key(name, str(self._bucket))
        folders = {os.path.dirname(name) for name in names}
        for parent in sorted(folders):
            self._folder.make_folder(parent)
        with bar("Downloading", sum(files[name].size for name in names), progress, in_bytes=True) as advance:
            for_each(lambda at: self._fetch(names[at], files[names[at]], advance), len(names), threads=PARALLEL)
        for parent in folders:
            self._folder.sync(parent)

    def _fetch(self, name: str, entry: Entry, advance: Advance) -> None:
        if self._link_own_copy(name, entry):
            advance(entry.size)
            return
        size, state, offset = self._sizes.get(entry.key), xxh3_64(), 0
        if size is None or (self._verify and size != entry.size):
            raise self._damaged(entry, "is missing" if size is None else f"has {size} bytes, expected {entry.size}")
        with self._folder.create(name) as file:
            for block in self._bucket.read_blocks(entry.key, size):
                state.update(block)
                file.write(block, offset)
                offset += len(block)
                advance(len(block))
            if self._verify and entry.digest not in (None, state.hexdigest()):
                raise self._damaged(entry, "does not match its checksum")
            file.sync()

    def _link_own_copy(self, name: str, entry: Entry) -> bool:
        """Going back on the same machine needs only what has changed."""
        if entry.steps is None or (file := self._root.find(name)) is None:
            return False
        with file:
            if file.size() != entry.size or digest_of(file) != entry.digest:
                return False
            file.sync()
        return self._folder.link(name, self._root)

    def _damaged(self, entry: Entry, problem: str) -> DamageError:
        return DamageError(
            f"{self._bucket}/{entry.key} {problem}, so {self._root.path} was left as it was. Restore an older "
            "snapshot. If the store still exists, delete that object and take the snapshot again. If another tool "
            f"has copied a store over this snapshot, delete {MANIFEST} instead"
        )
