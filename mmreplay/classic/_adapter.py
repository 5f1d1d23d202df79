"""What the adapters share: opening the store, keeping notes in it, copying it, and replacing it atomically."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsIndex

from .._util.arguments import step_count
from .._util.arrays import Array
from .._util.paths import AnyPath, absolute
from ..buffer import ReplayBuffer
from ..errors import SchemaError, StoreNotFoundError
from ..schema.field import Field
from ..schema.names import BOOKKEEPING
from . import _temporary
from ._contents import NOTES, Contents, StepBlock, push_count, read_contents
from ._copies import StoreStandIn


def is_checkpoint(path: AnyPath) -> bool:
    """Whether `path` is a store's folder, and not an old file or nothing at all."""
    return (Path(path).expanduser() / BOOKKEEPING).is_dir()


class Adapter:
    """The base of the classic interfaces.

    All steps are in the store, so an adapter keeps working after a fork. `_copies.py` says how it is pickled.

    The store's notes always have "interface", the name of the interface that wrote it, and "asked", the capacity that
    was passed to the constructor. Loading a checkpoint or old files may give the store another capacity than that.
    A store that was rebuilt also has "offset": the number of pushes less the store's `stop`.
    """

    _interface: ClassVar[str]
    _has_fixed_schema: ClassVar[bool] = True
    """Whether the constructor's arguments determine the whole schema."""
    _loads_capacity: ClassVar[bool] = False
    """Whether loading a checkpoint brings back its capacity too."""

    def __init__(
        self,
        path: AnyPath | None,
        capacity: int | None,
        schema: Mapping[str, Field],
        split: int | None = None,
        /,
        **notes: Any,
    ) -> None:
        self._asked = None if capacity is None else step_count(capacity, "capacity")
        self._schema = dict(schema)
        if path is None:
            path = _temporary.new_path()
        else:
            resolved = Path(absolute(path))
            _temporary.keep_until_exit(resolved)
            _temporary.sweep(resolved.parent)  # a kill during a rewrite leaves a store there
        resumed = self._resume(path)
        if resumed is not None:
            self.store = _temporary.track(resumed)
            return
        self.store = _temporary.track(ReplayBuffer(path, self._asked, split, schema=self._schema))
        self.store.attrs[NOTES] = self._initial_notes(notes)

    def __copy__(self) -> Self:
        """A shallow copy shares the store, just as a shallow copy of an original class shares its steps."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # `__getstate__` would be simpler, but a script's own subclass may replace that.
        reduced = super().__reduce_ex__(protocol)
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        constructor, arguments, state, *rest = reduced
        return constructor, arguments, self._pickled_state(state), *rest

    def _pickled_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """What to pickle or deep-copy in the place of `state`."""
        return {name: StoreStandIn(value.path) if value is self.store else value for name, value in state.items()}

    def _resume(self, path: AnyPath) -> ReplayBuffer | None:
        """Open the store at `path` for writing. Returns None if there is none, or it has never been used."""
        if not is_checkpoint(path):
            return None
        with contextlib.suppress(StoreNotFoundError), ReplayBuffer(path, mode="r") as existing:
            if existing.stop or NOTES in existing.attrs:
                notes = self._require_compatible(existing)
                # A load may have changed the capacity, and the script that made the store must still be able to resume.
                if self._asked not in (notes["asked"], existing.capacity, None):
                    raise SchemaError(
                        f"got a capacity of {self._asked}, expected the {existing.capacity} of {existing.path}"
                    )
                return ReplayBuffer(path, mode="r+")
        return None

    def _require_compatible(self, buffer: ReplayBuffer) -> dict[str, Any]:
        """Return a store's notes. Raises `SchemaError` unless this interface wrote it, with this adapter's fields."""
        notes = buffer.attrs.get(NOTES)
        interface = notes.get("interface") if isinstance(notes, dict) else None
        if interface != self._interface:
            got = f"the {interface!r} interface" if interface else "no classic interface"
            raise SchemaError(f"{buffer.path} was written through {got}, expected {self._interface!r}")
        if self._has_fixed_schema:
            schema = buffer.schema
            for name in sorted(schema.keys() | self._schema.keys()):
                found, expected = schema.get(name), self._schema.get(name)
                if found != expected:
                    raise SchemaError(f"field {name!r} of {buffer.path} is {found}, expected {expected}")
        return dict(notes or {})

    def _initial_notes(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        return {"interface": self._interface, "asked": self._asked, **extra}

    def _notes(self) -> dict[str, Any]:
        return dict(self.store.attrs[NOTES])

    def _update_notes(self, **notes: Any) -> None:
        self.store.attrs[NOTES] = {**self._notes(), **notes}

    def _push_count(self) -> int:
        return push_count(self.store)

    def _slot_count(self) -> int:
        """The capacity, for the interfaces that always have one."""
        capacity = self.store.capacity
        if capacity is None:
            raise SchemaError(f"{self.store.path} has no capacity, but this interface is a ring: resize it to have one")
        return capacity

    def _save_over_old_file(self, target: Path) -> None:
        """Save a checkpoint. A file that is in its way is renamed, with ".old" added."""
        if not target.is_file():
            self.store.snapshot(target, overwrite=True)
            return
        staged = f"{target}.new"  # the old file stays in place until the checkpoint is complete
        self.store.snapshot(staged, overwrite=True)
        os.replace(target, f"{target}.old")
        os.rename(staged, target)

    def _restore(self, path: AnyPath) -> None:
        """Replace the store's contents by those of the checkpoint at `path`."""
        with ReplayBuffer(path, mode="r") as checkpoint:
            notes = self._require_compatible(checkpoint)
            contents = self._rebuilt(checkpoint)
            if contents is not None:
                checkpoint.verify()
                self._replace(contents)
        if contents is None:
            self.store.restore(path)
        if notes["asked"] != self._asked:
            self._update_notes(asked=self._asked)

    def _rebuilt(self, checkpoint: ReplayBuffer) -> Contents | None:
        """The contents to load from a checkpoint that does not suit this adapter as it is, and otherwise None."""
        if self._loads_capacity or checkpoint.capacity == self._asked:
            return None
        contents = replace(read_contents(checkpoint), capacity=self._asked, split=None)
        if self._asked is None or len(checkpoint) < self._asked:
            contents.pushes = len(checkpoint)  # a ring that is not full has its steps in its first slots
        return contents

    def _replace(self, contents: Contents) -> None:
        """Replace the store's contents. If that fails, nothing changes."""
        with _temporary.scratch_for(self.store.path) as scratch:
            contents.write(scratch)
            self.store.restore(scratch, verify=False)

    def _replace_rows(self, rows: dict[str, Array]) -> None:
        """Replace the store's steps by these, and keep its capacity. It is for an adapter with a fixed schema."""
        block, attrs = StepBlock.of_one_stream(rows), {NOTES: self._initial_notes({})}
        self._replace(Contents(self.store.capacity, None, self._schema, None, attrs, len(block.last), [block]))
