"""A writer's side of the labels: adding them, and rewriting their file without those that are no longer needed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._util.arrays import Array, distinct
from ..errors import DamageError, SyncError
from ..kernel.append import EPISODE
from ..schema.labels import with_types_of
from . import meta as metafile
from .commit import raise_if_failed
from .layout import LINKS, Layout
from .log import labels
from .log.labels import FINISHED_LABEL, Entries
from .log.parts import BLOCK_STEPS
from .log.state import LabelState, file_and_rows, label_cursor
from .meta import Meta
from .session import Session

_LEAST_ROWS = 2048  # a smaller file is never rewritten
_STEPS_FOR_A_ROW = 64  # a rewrite reads the links of all live steps, so in a large store it waits for more rows


def label(session: Session, entries: Mapping[str, Entries]) -> None:
    """Store labels of episodes that exist, all or none. The first use of a name is a commit."""
    values = {name: some.values for name, some in entries.items() if name != FINISHED_LABEL}
    known = session.meta.labels.types if session.meta.labels else {}
    if with_types_of(known, values) != known or (not session.meta.labels and FINISHED_LABEL in entries):
        session.meta = session.commit(change=lambda meta: _declared(session, meta, values))

    def append() -> None:
        page = session.page
        session.root.require_in_place()
        raise_if_failed(session.root, page)
        session.reload_if_told()
        state = session.meta.labels
        assert state is not None
        cursor = max(page.label_cursor, state.cursor)  # the page is behind if a rewrite was killed at its very end
        page.label_cursor = labels.append(session.root, state.types, cursor, entries, page.cursor)

    if session.meta.labels and any(len(some.episodes) for some in entries.values()):
        session.lock.run(append)


def _declared(session: Session, meta: Meta, values: Mapping[str, Array]) -> Meta:
    state = meta.labels or LabelState()
    types = with_types_of(state.types, values)
    if not meta.labels:
        session.page.label_cursor = 0
    if types != state.types:
        session.page.reload_all_at_next_commit()
    return replace(meta, labels=replace(state, types=types))


class Tidier:
    """Rewrites the file of labels whenever it has doubled, so that its size follows the labels that still count."""

    def __init__(self) -> None:
        self._not_before = 0  # a label cursor

    def tidy(self, session: Session) -> None:
        cursor = session.page.label_cursor
        if not session.meta.labels or (cursor < self._not_before and _is_same_file(cursor, self._not_before)):
            return
        meta = metafile.load(session.root)
        if not meta.labels:
            return
        slack = _LEAST_ROWS if meta.history else max(_LEAST_ROWS, (meta.stop - meta.start) // _STEPS_FOR_A_ROW)
        self._not_before = label_cursor(meta.labels.file, 2 * meta.labels.kept + slack)
        if cursor < self._not_before:
            return
        self._not_before = cursor + file_and_rows(cursor)[1]  # in case it fails
        try:
            _rewrite(session, meta)
        except SyncError:
            raise
        except OSError:  # the old file serves as well, and reads report any damage
            pass


def _is_same_file(cursor: int, other: int) -> bool:
    return file_and_rows(cursor)[0] == file_and_rows(other)[0]


def _rewrite(session: Session, meta: Meta) -> None:
    """All that takes long is done before the locks are taken. Then only the newest labels are left to move."""
    root, page, old = session.root, session.page, meta.labels
    assert old is not None
    file, moved = labels.label_file(root, old.file), page.label_cursor
    if not _is_same_file(moved, old.cursor):  # another writer has just done it
        return
    rows = file_and_rows(moved)[1]
    types = (metafile.load(root).labels or old).types  # which has all the names that those rows use
    file.require_sound(rows)  # or the damage would get a new checksum
    kept = {name: labels.latest([some]) for name, some in labels.read(file, types, 0, rows).items()}
    if not meta.history:
        start, partly_live = _live_episodes(session, meta)
        kept = {
            name: some.pick((some.episodes >= start) | np.isin(some.episodes, partly_live))
            for name, some in kept.items()
        }

    def switch(current: Meta) -> Meta:
        state = current.labels
        if not state or state.file != old.file or bool(current.history) != bool(meta.history):
            return current
        new_file = labels.label_file(root, old.file + 1)
        root.remove(new_file.name)
        cursor = labels.append(root, state.types, label_cursor(old.file + 1, 0), kept, 0)
        cursor = labels.append(root, state.types, cursor, labels.read(file, state.types, rows, state.rows), 0)
        new_file.sync()
        page.reload_writers()
        count = file_and_rows(cursor)[1]
        return replace(current, labels=LabelState(state.types, old.file + 1, count, count))

    def commit_and_remove() -> None:
        state = session.commit_locked(change=switch).labels
        assert state is not None
        page.label_cursor = max(page.label_cursor, state.cursor)
        labels.remove_files(root, but=state.file)

    session.lock.run(lambda: session.commit_lock.run(commit_and_remove))


def _live_episodes(session: Session, meta: Meta) -> tuple[int, Array]:
    """The oldest live id, and the first ids before it whose episodes still have live steps."""
    stop = session.stop
    start, links = meta.start_at(stop), Layout(session.root, meta).stepped[LINKS]
    found = [np.empty(0, np.int64)]
    for first in range(start, stop, BLOCK_STEPS):
        until = min(first + BLOCK_STEPS, stop)
        while (first := max(first, meta.start_at(session.stop))) < until:
            try:
                episodes = links.read_range(first, until)[:, EPISODE]
            except DamageError:
                if first >= meta.start_at(session.stop):  # otherwise its chunk has just expired
                    raise
            else:
                found.append(distinct(episodes[episodes < start]))
                break
    return start, np.concatenate(found)
