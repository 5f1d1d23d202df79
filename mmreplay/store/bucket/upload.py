"""Uploading a snapshot, so that the bucket has the old one or the new one, whole, at every moment.

A bucket has no rename. So a file whose key is in use is *staged* under another key, and the manifest then switches to
all new files at once. After that the server copies the staged objects to their own keys, which makes the prefix a plain
zarr group again. The manifest lists each key before it is written, so that only such objects are ever deleted.
"""

import contextlib
import functools
import operator
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from ..._util.arrays import as_bytes
from ..._util.progress import Advance, bar
from ..._util.threads import for_each
from ...errors import BusyError, DamageError, StoreExistsError
from .. import meta as metafile
from .. import opening, staging, zarr_json
from ..encodings.column import runs
from ..incoming import current
from ..layout import CHECK, NEXT, Layout
from ..log.files import committed_files
from ..meta import META, Meta
from ..recover import UPLOAD
from ..system.files import NOT_WRITABLE, File
from ..system.flocks import LockFile
from ..system.folder import Folder, control
from ..system.scratch import scratch_beside
from .client import BLOCK_BYTES, MOST_COPIED_BYTES, PARALLEL, Bucket, require_valid_key
from .manifest import MANIFEST, Entry, Manifest

_STAGED = control("staged")
_LAST = (META, "zarr.json")  # these make a reader take the prefix for a store, so they get their own keys last


def upload(
    root: Folder,
    stage: Callable[[Folder], object],
    bucket: Bucket,
    *,
    overwrite: bool,
    verify: bool,
    progress: bool | None,
    earlier: Bucket | None = None,
) -> Meta:
    """Make `bucket` a snapshot of the store at `root`, which `stage` puts in a local folder.

    `earlier` is another snapshot in the same bucket, from which the server can copy what has not changed.
    """
    with _only_upload_of(root), _scratch_for(root) as folder:
        old, sizes = _replaceable(bucket, metafile.load(current(root)).lineage, overwrite)
        stage(local := opening.make_root(folder))
        job = _Upload(local, bucket, old, sizes)
        if earlier:
            job.copy_from(earlier)
        job.plan(verify_as=root.path if verify else None, overwrite=overwrite)
        job.run(progress)
        return job.meta


@contextlib.contextmanager
def _only_upload_of(root: Folder) -> Iterator[None]:
    """All ranks of a trainer may take the same snapshot at once. They then take turns."""
    with LockFile(root.open, "") as lock:
        lock.lock_if_possible()
        yield


@contextlib.contextmanager
def _scratch_for(root: Folder) -> Iterator[str]:
    """Within the store, so that full chunks can be linked, unless this user may not write there."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(scratch_beside(root.locate(UPLOAD)))
        except OSError as error:
            if error.errno not in NOT_WRITABLE:
                raise
            folder = stack.enter_context(scratch_beside(f"{tempfile.gettempdir()}/mmreplay-upload"))
        yield folder


def _replaceable(bucket: Bucket, lineage: tuple[str, ...], overwrite: bool) -> tuple[Manifest | None, dict[str, int]]:
    """The manifest and the objects that are there now. Raises unless they may be replaced."""
    try:
        old = Manifest.load(bucket)
    except DamageError as error:
        if not overwrite:
            raise DamageError(f"{error}; overwrite=True replaces the snapshot") from None
        Manifest(lineage).save(bucket)
        old = Manifest(lineage)
    sizes = bucket.sizes(None if old or overwrite else 3)
    if not overwrite and old is None and sizes:
        raise StoreExistsError(
            f"{bucket} holds {sorted(sizes)[:3]}, expected a snapshot of this store, or nothing; choose another "
            "prefix, or pass overwrite=True to replace the objects that are in the way"
        )
    if not overwrite and old and old.files and set(old.lineage).isdisjoint(lineage):
        raise StoreExistsError(f"{bucket} is a snapshot of another store; overwrite=True replaces it")
    return old, sizes


class _Upload:
    """One upload of the snapshot in `local`."""

    def __init__(self, local: Folder, bucket: Bucket, old: Manifest | None, sizes: dict[str, int]) -> None:
        self.meta, self._local, self._bucket, self._sizes = metafile.load(local), local, bucket, sizes
        self._current = old  # the manifest in the bucket, as far as this upload knows
        self._old = old or Manifest()
        self._own_keys, self._token = self._old.own_keys, secrets.token_hex(6)
        self._source, self._source_manifest, self._known = bucket, self._old, _present(self._old, sizes)
        self._files: dict[str, Entry] = {}
        self._to_send: list[str] = []
        self._to_copy: list[str] = []
        self._check: Callable[[], None] = lambda: None

    def copy_from(self, earlier: Bucket) -> None:
        with contextlib.suppress(DamageError):
            if manifest := Manifest.load(earlier):
                known = _present(manifest, earlier.sizes())
                self._known = {name: entry for name, entry in known.items() if entry.size <= MOST_COPIED_BYTES}
                self._source, self._source_manifest = earlier, manifest

    # Deciding what to send

    def plan(self, verify_as: str | None, overwrite: bool) -> None:
        """`verify_as` is the store's path, if the steps that are to be sent must be checked."""
        self._verified = verify_as is not None
        trusts_steps = self._source_manifest.verified or not self._verified
        for name in self._changeable():
            self._plan_file(name, None, is_unchanged=False, overwrite=overwrite)
        suspect = []
        for ids, steps_by_name in self._chunks():
            is_unchanged = trusts_steps and all(self._has_same_steps(*item) for item in steps_by_name.items())
            if not is_unchanged:
                suspect.append(ids)
            for name, steps in steps_by_name.items():
                self._plan_file(name, steps, is_unchanged=is_unchanged, overwrite=overwrite)
        if verify_as:
            self._check = functools.partial(staging.require_sound, self._local, suspect, verify_as, str(self._bucket))

    def _plan_file(self, name: str, steps: str | None, *, is_unchanged: bool, overwrite: bool) -> None:
        """Decide whether to keep, copy or send a file. Unless it `is_unchanged` by its `steps`, its bytes are read."""
        require_valid_key(name, str(self._bucket))
        same = self._known.get(name)
        with self._local.open(name) as file:
            size = file.size()
            if same and not (same.size == size and (is_unchanged or digest_of(file) == same.digest)):
                same = None
        if same and self._source is self._bucket:
            self._files[name] = same._replace(steps=steps)
            return
        self._files[name] = Entry(self._new_key(name, overwrite), size, same.digest if same else None, steps)
        (self._to_copy if same else self._to_send).append(name)

    def _new_key(self, name: str, overwrite: bool) -> str:
        """The key to write a file to: its own name, unless it has to be staged."""
        exists = name in self._sizes
        if exists and name not in self._own_keys and not overwrite:
            raise StoreExistsError(f"{self._bucket}/{name} is no part of the snapshot; overwrite=True replaces it")
        is_in_use = name in (self._old.files or ()) or (exists and name not in self._old.loose)
        return f"{_STAGED}/{self._token}.{len(self._files)}" if is_in_use or name in _LAST else name

    def _has_same_steps(self, name: str, steps: str | None) -> bool:
        return steps is not None and name in self._known and self._known[name].steps == steps

    def _changeable(self) -> Iterator[str]:
        """The files that can change while their steps stay the same."""
        meta, local = self.meta, self._local
        yield META
        yield from (f"{node}/zarr.json".lstrip("/") for node in zarr_json.documents(local, meta))
        yield from (file.name for file, rows in committed_files(local, meta) if rows)
        for column in Layout(local, meta).columns if meta.fixed else ():
            if column.mutable:
                yield from (name for _, name in column.listing())

    def _chunks(self) -> Iterator[tuple[range, dict[str, str | None]]]:
        """The ids of each chunk, and its write-once files, each with its `Entry.steps` if the chunk is full."""
        meta = self.meta
        if not meta.fixed:
            return
        layout = Layout(self._local, meta)
        fields = repr([(name, field.to_json()) for name, field in meta.fields.items() if not field.mutable]).encode()
        for _, first, after in runs(meta.start // layout.split * layout.split, meta.stop, layout.split):
            steps = None
            if after - first == layout.split:
                steps = xxh3_64_hexdigest(fields + as_bytes(layout.stepped[CHECK].read_range(first, after)), first)
            files = (column.file(number) for column, number, _ in layout.files(after) if not column.mutable)
            yield range(first, after), dict.fromkeys(files, steps)

    # Sending it

    def run(self, progress: bool | None) -> None:
        old, files, lineage = self._old, self._files, self.meta.lineage
        new_keys = {files[name].key for name in (*self._to_send, *self._to_copy)}
        existing = self._own_keys & self._sizes.keys()
        loose = tuple(sorted(set(old.loose) & existing | new_keys))
        self._switch(replace(old, lineage=old.lineage if old.files else lineage, loose=loose))

        self._to_send.sort(key=lambda name: -files[name].size)  # so that no large one is left for the end
        total = sum(files[name].size for name in self._to_send)
        with bar("Uploading", total, progress, in_bytes=True) as advance:
            # The steps are checked meanwhile. That may mend the links, which therefore go afterwards.
            jobs = {name: functools.partial(self._send, name, files[name].key, advance) for name in self._to_send}
            links = [jobs.pop(name) for name in self._to_send if name.startswith(f"{NEXT}/")]
            _each(operator.call, [self._check, *jobs.values()])
            _each(operator.call, links)
        _each(lambda name: self._bucket.copy(files[name].key, self._source, self._known[name].key), self._to_copy)
        staged = [name for name, entry in files.items() if entry.key != name]
        obsolete = existing - files.keys() - {entry.key for entry in files.values()}
        self._switch(Manifest(lineage, dict(files), tuple(sorted(obsolete)), self._verified))

        _each(self._unstage, [name for name in staged if name not in _LAST])
        _each(self._unstage, [name for name in staged if name in _LAST])
        obsolete |= {files[name].key for name in staged}
        final = {name: entry._replace(key=name) for name, entry in files.items()}
        self._switch(Manifest(lineage, final, tuple(sorted(obsolete)), self._verified))
        self._bucket.delete(obsolete)

    def _switch(self, manifest: Manifest) -> None:
        if Manifest.load(self._bucket) != self._current:
            raise BusyError(f"another process has changed {self._bucket} during this upload; give each its own prefix")
        manifest.save(self._bucket)
        self._current = manifest

    def _send(self, name: str, key: str, advance: Advance) -> None:
        entry, state = self._files[name], xxh3_64()

        def blocks() -> Iterator[bytes]:
            for block in _blocks_of(file):
                state.update(block)
                yield block
                advance(len(block))

        with self._local.open(name) as file:
            if entry.size > BLOCK_BYTES:
                self._bucket.write_blocks(key, blocks(), entry.size)
            else:
                self._bucket.write(key, b"".join(blocks()))
        self._files[name] = entry._replace(digest=state.hexdigest())

    def _unstage(self, name: str) -> None:
        if self._files[name].size <= MOST_COPIED_BYTES:
            self._bucket.copy(name, self._bucket, self._files[name].key)
        else:
            self._send(name, name, lambda count: None)


def _present(manifest: Manifest, sizes: dict[str, int]) -> dict[str, Entry]:
    """The files whose objects are there. So the next upload mends an object that is missing or cut short."""
    return {name: entry for name, entry in (manifest.files or {}).items() if sizes.get(entry.key) == entry.size}


def _each(function: Callable[[Any], object], items: list[Any]) -> None:
    for_each(lambda at: function(items[at]), len(items), threads=PARALLEL)


def _blocks_of(file: File) -> Iterator[bytes]:
    for offset in range(0, file.size(), BLOCK_BYTES):
        yield os.pread(file.fd, BLOCK_BYTES, offset)


def digest_of(file: File) -> str:
    state = xxh3_64()
    for block in _blocks_of(file):
        state.update(block)
    return state.hexdigest()


def delete(bucket: Bucket, manifest: Manifest) -> None:
    """Delete the snapshot that has this manifest. It is gone at the first request, and the rest frees its space."""
    keys = manifest.own_keys & bucket.sizes().keys()
    Manifest(manifest.lineage, None, tuple(sorted(keys))).save(bucket)
    bucket.delete(keys)
    bucket.delete([MANIFEST])
