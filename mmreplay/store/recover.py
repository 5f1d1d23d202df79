"""Recovery: what the first writer does when it opens a store that no other writer has open."""

import contextlib

from ..errors import DamageError
from . import linked, tail, torn, unshare
from . import meta as metafile
from .bucket.manifest import MANIFEST
from .commit import commit
from .incoming import current, discard_staging, install
from .layout import Layout
from .lead import LEAD_FILE, reset_lead
from .log import labels
from .log.state import LabelState, file_and_rows
from .meta import Meta
from .page import SharedPage
from .presence import Peer, home, last_seen
from .queues import reset_queues
from .reserve import using_reserve
from .strays import remove_strays
from .system.folder import Folder, control
from .system.scratch import remove_abandoned

UPLOAD = control("upload")
"""A snapshot is built beside this name before it is uploaded. If that is killed, it would keep expired chunks."""
_TRIM_LATER = -1  # as an intent it never equals the cursor, so the next append trims first


def recover(root: Folder, dead: list[Peer]) -> tuple[SharedPage, Meta]:
    """Keep the sound steps of the tail, reset the shared page from what is on disk, and commit.

    Call it under the commit lock. Readers are told to reload only if something has changed, so that writers who come
    and go cost them nothing.
    """
    using_reserve(root, lambda: unshare.control_files(root))
    page = using_reserve(root, lambda: SharedPage(root, writable=True))
    at_home = page.home == home(root)
    was_interrupted = page.begin_recovery()
    changed = was_interrupted or not at_home or bool(page.sync_error)
    if installed := current(root) is not root:
        _install_incoming(root, page)
    discard_staging(root)
    with contextlib.suppress(OSError):
        remove_abandoned(root.locate(UPLOAD))
        if root.stat(MANIFEST):  # the store was copied from a bucket, and may be copied back after it has changed
            root.remove(MANIFEST)
    meta = metafile.load(root)
    if page.priority_is_garbled():
        page.forget_priority()
    page.raise_priority(meta.max_priority)
    layout = Layout(root, meta) if meta.fixed else None
    stop = tail.sound_stop(layout, meta.stop, page.last_cursor()) if layout else meta.stop
    if layout and not installed:
        torn.require_whole(layout, meta, stop, dead, at_home)
        if stop != page.last_cursor():
            tail.require_committed_files(layout, meta.stop)
        linked.claim_folders(layout)
    for peer in dead:
        root.remove(peer.name)
    page.reload_all_if_due(len(meta.requires))  # now, before a dropped field is removed that a reader may know of
    remove_strays(root, meta)
    label_cursor = labels.sound_cursor(root, meta.labels, page, stop) if meta.labels else page.label_cursor
    if stop != page.cursor or label_cursor != page.label_cursor:
        changed = True
        page.reload_readers()  # now, before any row is removed that a reader may know of
    if not at_home and unshare.is_shared(root, LEAD_FILE):  # or a reset would reach the store that this was copied from
        using_reserve(root, lambda: unshare.replace_by_copy(root, LEAD_FILE))
    was_cleared = 0 < meta.start == stop
    if was_cleared or stop < page.cursor:  # or the tail is lost, and its ids will be given out again
        _start_afresh(root, meta.start_at(stop))
    else:  # a power cut may have lost the cursor along with the tail
        reset_queues(root, meta.start_at(stop), only_past=stop)
        if not at_home:  # the lead's file has no checksum, and a garbled count would hold one side for ever
            reset_lead(root)
    intent = stop
    unshare.log_files(root, meta)
    if meta.labels:
        _trim_labels(root, meta.labels, label_cursor, rewrite=bool(page.sync_error))
    if layout:
        changed |= unshare.chunks(layout, meta.start_at(stop), stop)
        if page.sync_error:
            tail.rewrite(layout, meta.stop, stop)
        changed |= tail.mend(layout, meta.start_at(stop), meta.stop, stop, page.max_priority)
        intent = _trim_unless_it_can_wait(layout, page, stop)
    page.cursor, page.intent, page.label_cursor = stop, intent, label_cursor
    page.end_recovery(home(root), reload_readers=changed or installed)
    return page, commit(root, page, written_at=last_seen(dead))


def _start_afresh(root: Folder, start: int) -> None:
    """Reset the rate limit's lead, and the queues to the oldest live id. Tell readers to reload first."""
    reset_lead(root)
    reset_queues(root, start)


def _trim_labels(root: Folder, state: LabelState, cursor: int, *, rewrite: bool) -> None:
    labels.remove_files(root, but=state.file)
    rows = file_and_rows(cursor)[1]
    labels.label_file(root, state.file).trim(rows, rewrite_from=state.rows if rewrite else None)


def _install_incoming(root: Folder, page: SharedPage) -> None:
    page.reload_readers()
    _start_afresh(root, metafile.load(current(root)).start)  # first, so that no kill can skip it
    install(root)
    meta = metafile.load(root)
    page.cursor, page.label_cursor = meta.stop, meta.labels.cursor if meta.labels else 0
    page.forget_priority()
    page.reload_readers()


def _trim_unless_it_can_wait(layout: Layout, page: SharedPage, stop: int) -> int:
    """Returns the intent for the shared page: `stop`, or one that leaves the trimming to the first append.

    A store that looks clean may still have the remains of a failed append. In raw columns those harm only appends, so
    leaving them keeps opening quick. In other encodings they would also mislead zarr readers.
    """
    looks_clean = stop == page.cursor == page.intent
    if not looks_clean or any(column.needs_trim for column in layout.columns):
        with contextlib.suppress(DamageError):
            tail.trim(layout, stop)
            return stop
    return _TRIM_LATER
