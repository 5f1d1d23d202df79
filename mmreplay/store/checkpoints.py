"""A series of snapshots in one folder or under one prefix, of which only the newest may be kept.

Each is named `saved-STOP-RANDOM-NUMBER`. The numbers give their order, which the stops do not after a way back.
"""

import contextlib
import os
import re
from collections.abc import Iterable

from ..errors import DamageError, FormatVersionError, NotAStoreError, StoreNotFoundError
from . import meta as metafile
from .bucket import upload
from .bucket.client import Bucket
from .bucket.manifest import Manifest
from .meta import Meta
from .opening import is_store
from .presence import writers
from .snapshot import new_name, require_apart
from .store import Store
from .system import files
from .system.folder import Folder
from .system.scratch import scratch_beside

_NAME = re.compile(r"saved-(\d+)-[0-9a-f]{8}(?:-(\d+))?")  # release 0.1 gave no number


def default_folder(path: str | os.PathLike[str]) -> str:
    return f"{path}.checkpoints"


def _numbered(names: Iterable[str]) -> list[tuple[int, int, str]]:
    """The number, the stop and the name of each checkpoint, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted((int(match[2] or 0), int(match[1]), match[0]) for match in matches)


def save(store: Store, place: str | Bucket, keep: int | None, progress: bool | None) -> tuple[str, Meta]:
    """Add a checkpoint, and then delete this store's older ones beyond `keep`. Returns its name and its metadata."""
    meta, series = store.load_meta(), _InBucket(place) if isinstance(place, Bucket) else _OnDisk(place)
    numbered = _numbered(series.names())
    # Those that are newer than the one a run resumed from were abandoned, often before their dicts had been saved.
    ranked = sorted((name for _, _, name in reversed(numbered)), key=lambda name: name != store.resumed_from)
    own = (name for name in ranked if series.is_whole_and_own(name, meta.lineage))
    number, newest = numbered[-1][0] + 1 if numbered else 1, next(own, None)
    _, _, stop = store.state()
    name = f"{new_name('saved', stop)}-{number}"
    saved = series.add(store, name, newest, progress)
    store.resumed_from = None
    if keep is not None:
        older = [newest, *own] if newest else []
        for doomed in older[keep - 1 :]:
            series.delete(doomed)
        series.delete_unfinished()
    return name, saved


class _OnDisk:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self._folder)
        return []

    def is_whole_and_own(self, name: str, lineage: tuple[str, ...]) -> bool:
        """One that somebody has written to, or has open to write, no longer counts as a checkpoint."""
        path = f"{self._folder}/{name}"
        with contextlib.suppress(DamageError, FormatVersionError, NotAStoreError, StoreNotFoundError):
            if is_store(path) and not os.path.islink(path):
                meta = metafile.load(root := Folder(path))
                return meta.snapshot and not set(meta.lineage).isdisjoint(lineage) and not writers(root)
        return False

    def add(self, store: Store, name: str, earlier: str | None, progress: bool | None) -> Meta:
        require_apart(store.path, f"{self._folder}/{name}")
        # The scratch folder always has the same name, so that the next call removes what a kill has left.
        with scratch_beside(f"{self._folder}/checkpoint") as scratch:
            meta = store.snapshot(f"{scratch}/store", earlier=earlier and f"{self._folder}/{earlier}")
            os.rename(f"{scratch}/store", f"{self._folder}/{name}")
            files.sync(self._folder)
        return meta

    def delete(self, name: str) -> None:
        """It is moved away first, so that a kill cannot leave half of it."""
        with scratch_beside(f"{self._folder}/checkpoint") as scratch, contextlib.suppress(FileNotFoundError):
            os.rename(f"{self._folder}/{name}", f"{scratch}/old")
            files.sync(self._folder)

    def delete_unfinished(self) -> None:
        """`scratch_beside` has done so."""


class _InBucket:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._own: dict[str, Manifest] = {}  # of those that have been looked at

    def names(self) -> list[str]:
        return self._bucket.folders()

    def is_whole_and_own(self, name: str, lineage: tuple[str, ...]) -> bool:
        with contextlib.suppress(DamageError, FormatVersionError):
            manifest = Manifest.load(self._bucket.inside(name))
            if manifest and not set(manifest.lineage).isdisjoint(lineage):
                self._own[name] = manifest
                return manifest.files is not None
        return False

    def add(self, store: Store, name: str, earlier: str | None, progress: bool | None) -> Meta:
        before = self._bucket.inside(earlier) if earlier else None
        return store.snapshot(self._bucket.inside(name), earlier=before, progress=progress)

    def delete(self, name: str) -> None:
        upload.delete(self._bucket.inside(name), self._own[name])

    def delete_unfinished(self) -> None:
        for name, manifest in self._own.items():
            if manifest.files is None and Manifest.load(self._bucket.inside(name)) == manifest:
                self.delete(name)
