"""Changes in place: adding a field, dropping fields, and a new capacity. Each takes effect in one commit."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from .._util.arrays import Array, as_bytes
from ..errors import BusyError, SchemaError
from ..schema.field import Field, declare
from ..schema.flags import fields_of_flag
from ..schema.names import select
from . import meta as metafile
from . import storable, zarr_json
from .encodings.column import runs
from .layout import Layout
from .meta import Meta
from .rows import Columns
from .session import Session
from .store import Store
from .strays import note_strays, remove_strays


class Change:
    """One change in place. Get it from `changing`.

    Attributes
    ----------
    meta : Meta
        The store as it is before the change, with all of its steps committed.
    """

    def __init__(self, store: Store, session: Session, call: str) -> None:
        self._store, self._session, self._root, self._call = store, session, session.root, call

    def begin(self) -> None:
        """Call this under the commit lock."""
        self._store.require_alone(self._session, self._call)
        self.meta = self._session.commit_locked(mutable=True)
        remove_strays(self._root, self.meta)
        self._session.page.changer = self._session.lock.token

    def end(self) -> None:
        """Call this under the commit lock, whether or not the change was made."""
        remove_strays(self._root, metafile.load(self._root))

    def _commit(self, change: Callable[[Meta], Meta]) -> None:
        def checked(meta: Meta) -> Meta:
            # Release 0.1 does not know that it has to stay out, and the user's function may have added steps.
            self._store.require_alone(session, self._call)
            if (meta.start, meta.stop, meta.fields) != (self.meta.start, self.meta.stop, self.meta.fields):
                raise BusyError(f"{self._root.path} was written to during {self._call}, which has changed nothing")
            session.retire_appender()
            session.page.reload_all_at_next_commit()
            return change(meta)

        session = self._session
        session.commit(change=checked)

    def resize(self, capacity: int | None) -> None:
        def resized(meta: Meta) -> Meta:
            meta = replace(meta, capacity=capacity)
            return replace(meta, start=meta.start_at(meta.stop))

        self._commit(resized)

    def drop_fields(self, wanted: str) -> None:
        meta = self.meta
        names = select(meta.fields, wanted)
        kept = {name: field for name, field in meta.fields.items() if name not in names}
        ends = (
            {member for flag in meta.ends or () for member in fields_of_flag(meta.fields, flag)} if meta.fixed else ()
        )
        for name in names:
            if not meta.fields[name].mutable:
                reason = "it is not mutable, so the checksums of the steps cover it"
            elif name in ends:
                reason = "it ends episodes"
            elif meta.fixed and not kept:
                reason = "the store would have no field left"
            else:
                continue
            raise SchemaError(f"field {name!r} cannot be dropped in place, since {reason}; use `copy` with fields=")
        self._session.commit_lock.run(lambda: note_strays(self._root, names))
        self._commit(lambda meta: replace(meta, fields=kept))

    def require_free(self, name: str) -> None:
        """Raise `SchemaError` unless a field of this name can be added."""
        meta = self.meta
        if name in meta.fields:
            mend = "change it with `update`, or drop it first" if meta.fields[name].mutable else "choose another name"
            raise SchemaError(f"field {name!r} exists already in {self._root.path}; {mend}")
        declare({**meta.fields, name: Field()})
        if flags := [flag for flag in meta.ends or () if meta.fixed and name.startswith(f"{flag}/")]:
            raise SchemaError(f"field {name!r} would be part of {flags[0]!r}, which ends episodes; choose another name")
        if self._root.names(name) or (self._root.stat(name) and not self._root.is_folder(name)):
            raise SchemaError(f"field {name!r} needs {self._root.locate(name)}, which is in use; choose another name")

    def add_field(self, name: str, field: Field, blocks: Iterable[tuple[Array | range, Array]]) -> None:
        """`blocks` has ids and their rows, for each live step. Before the first step, the field is only declared."""
        new = replace(self.meta, fields={**self.meta.fields, name: field})
        if new.fixed:
            self._session.commit_lock.run(lambda: self._prepare(name, new))
            self._fill(name, new, blocks)
        self._commit(lambda meta: replace(meta, fields=new.fields))

    def _prepare(self, name: str, new: Meta) -> None:
        storable.require_storable(Layout(self._root, new))
        note_strays(self._root, [name])
        self._root.make_folder(name)

    def _fill(self, name: str, new: Meta, blocks: Iterable[tuple[Array | range, Array]]) -> None:
        columns = Columns(self._root, new, writable=True, mapped=self._session.may_map)
        columns.move(new.start, new.stop)
        column, split = columns.layout.stepped[name], columns.layout.split
        chunks = range(new.start // split, -(-new.stop // split))  # the newest may have no live step yet
        for chunk in chunks:
            column.create(chunk)
        for ids, rows in blocks:
            if not isinstance(ids, range):
                columns.put(ids, {name: rows})
                continue
            for chunk, first, stop in runs(ids.start, ids.stop, split):
                with column.open(chunk, os.O_RDWR) as file:
                    file.write(as_bytes(rows[first - ids.start : stop - ids.start]), first % split * column.row_bytes)
        for chunk in chunks:
            self._root.sync(column.file(chunk))
        zarr_json.publish(self._root, new, only=name)  # recovery takes a field that lacks this file for a lost one
        self._root.sync(name)


@contextlib.contextmanager
def changing(store: Store, call: str) -> Iterator[Change]:
    """Keep all other writers out for a change in place. Other threads that write through `store` wait for it.

    `call` is the method that makes the change, for messages.
    """
    session = store.writing()
    change = Change(store, session, call)
    with session.lock.mutex:
        if session.lock.held_or_closed:
            raise session.lock.unavailable_error()
        if session.page.changer == session.lock.token:
            raise BusyError(f"{call} was called during another change of {store.path} in place")
        try:
            session.commit_lock.run(change.begin)
            yield change
        finally:
            if session.page.changer == session.lock.token:
                try:
                    with contextlib.suppress(OSError, ValueError):  # then the next change or recovery cleans up
                        session.commit_lock.run(change.end)
                finally:
                    session.page.changer = 0
