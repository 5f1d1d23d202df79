"""Taking a snapshot of a store, and making a store a copy of one."""

import contextlib
import os
import secrets
from dataclasses import replace

from ..errors import BusyError, DamageError, StoreExistsError
from . import meta as metafile
from . import opening, staging
from .bucket.client import Bucket
from .incoming import current, replacing
from .locks import CommitLock
from .meta import Meta
from .presence import Presence, writers
from .reader import Reader
from .recover import recover
from .session import Session
from .system import files
from .system.folder import Folder
from .system.scratch import scratch_beside


def new_name(label: str, stop: int) -> str:
    return f"{label}-{stop}-{secrets.token_hex(4)}"


def stage_snapshot(
    root: Folder, session: Session | None, target: Folder, earlier: Folder | None = None, *, salvage: bool
) -> list[range]:
    """`staging.stage` the store at `root`, through the caller's session if it has one."""
    if session:
        session.root.require_in_place()
        # The lock keeps expired chunks from being deleted meanwhile.
        return session.commit_lock.run(lambda: _stage_committed(session, target, earlier))
    return _stage_as_read(Reader(root, salvage=salvage), target, earlier, None)


def take(
    root: Folder, session: Session | None, path: str, *, overwrite: bool, verify: bool, earlier: str | None = None
) -> Meta:
    """Make `path` a snapshot of the store at `root`. If it is new, it may share files with the snapshot `earlier`."""
    require_apart(root.path, path)

    def fill(target: Folder, earlier: Folder | None) -> Meta:
        suspect = stage_snapshot(root, session, target, earlier, salvage=not verify)
        if verify:  # the store's commit lock is released by now, so its writers need not wait
            staging.require_sound(target, suspect, root.path, path if os.path.lexists(path) else None)
        return metafile.load(target)

    if not os.path.lexists(path):
        with scratch_beside(path) as folder:
            meta = fill(opening.make_root(folder), Folder(earlier) if earlier else None)
            os.rename(folder, path)
            files.sync(os.path.dirname(path))
        return meta
    _require_replaceable(root, path, overwrite)
    target = opening.make_root(path)

    def replace_target() -> Meta:
        presence = Presence(target)
        try:
            alive, dead = presence.survey()
            if alive:
                raise _open_for_writing(path)
            _require_replaceable(root, path, overwrite)
            if current(target) is not target:
                recover(target, dead)
            with replacing(target) as folder:
                meta = fill(folder, target if opening.is_store(path) else None)
            recover(target, dead)
            return meta
        finally:
            presence.leave()

    return CommitLock(target).run(replace_target)


def source_of_restore(root: Folder, path: str) -> Folder:
    require_apart(root.path, path)
    if not opening.is_store(path):
        raise staging.NoSnapshotError(f"there is no store at {path} to restore")
    return Folder(path)


def stage_restore(root: Folder, source: Folder, folder: Folder, *, verify: bool) -> None:
    """Fill `folder` with what the store at `root` is to become."""
    _stage_as_read(Reader(source, salvage=not verify), folder, root, metafile.load(root).lineage)
    if verify:
        staging.require_sound(folder, None, source.path, root.path)


def _open_for_writing(path: str) -> BusyError:
    return BusyError(f'{path} cannot be replaced while it is open for writing; open snapshots with mode="r"')


def _require_replaceable(root: Folder, path: str, overwrite: bool) -> None:
    if not opening.is_store(path):
        return
    target = Folder(path)
    if any(peer.locked for peer in writers(target)):
        raise _open_for_writing(path)
    if overwrite:
        with contextlib.suppress(DamageError):
            metafile.load(current(target))  # raises if it is too new, since its files could then not all be removed
        return
    old = metafile.load(current(target))
    if not old.snapshot or set(old.lineage).isdisjoint(metafile.load(current(root)).lineage):
        raise StoreExistsError(
            f"{path} is not a snapshot of {root.path}, or has been changed since; overwrite=True replaces it"
        )


def _stage_committed(session: Session, target: Folder, earlier: Folder | None) -> list[range]:
    """Call this under the commit lock."""
    meta = session.commit_locked(mutable=True)
    return staging.stage(session.root, replace(meta, snapshot=True), meta.stop, target, earlier)


def set_aside(session: Session, staged: Folder, folder: str, source: str | Bucket) -> tuple[str, range] | None:
    """Save the store in a new snapshot in `folder`, unless `staged` has all of it. Returns the path and the ids.

    `source` is what was staged. Call this as the only writer, under the commit lock.
    """
    meta = session.commit_locked(mutable=True)
    if staging.has_all_of(staged, session.root, meta):
        return None
    path = f"{folder}/{new_name('replaced', meta.stop)}"
    with scratch_beside(f"{folder}/checkpoint") as scratch:
        try:
            _stage_committed(session, opening.make_root(scratch), None)
        except DamageError as error:
            options = " with the same storage_options" if isinstance(source, Bucket) else ""
            raise DamageError(
                f"the steps of {session.root.path} cannot be set aside, so it was left as it was: {error}. "
                f"To go back without them, call restore({str(source)!r}){options}, and then load again",
                error.damage,
            ) from None
        os.rename(scratch, path)
        files.sync(folder)
    return path, range(meta.start, meta.stop)


def _stage_as_read(
    reader: Reader, target: Folder, earlier: Folder | None, lineage: tuple[str, ...] | None
) -> list[range]:
    """Stage what a reader sees. A reader cannot keep chunks from being deleted, so it starts again if one is.

    A restore passes the `lineage` of the store that it replaces. With None, the result is marked as a snapshot.
    """

    def stage() -> list[range]:
        staging.empty(target)
        reader.undo.append(reader.load_again)  # the history goes on from a commit, whose steps may be gone by then
        meta = replace(
            reader.current_meta(),
            start=reader.start,
            stop=reader.stop,
            lineage=tuple(dict.fromkeys(reader.meta.lineage + (lineage or ()))),
            snapshot=lineage is None,
        )
        return staging.stage(reader.source, meta, reader.meta.stop, target, earlier)

    return reader.read(stage, attempts=20)


def require_apart(root: str, path: str) -> None:
    if os.path.commonpath(both := [os.path.realpath(root), os.path.realpath(path)]) in both:
        raise ValueError(f"got the path {path}, expected one that neither holds nor lies in the store at {root}")
