"""What the five adapters share: opening the store, keeping notes in it, and replacing its contents atomically."""

import atexit
import contextlib
import os
import random
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ..buffer import ReplayBuffer
from ..errors import SchemaError, StoreNotFoundError
from ..schema.field import BOOKKEEPING, Array, Field, step_count
from ..schema.values import as_array

AnyPath: TypeAlias = str | os.PathLike[str]
NOTES = "classic"
"""The key in a store's `attrs` under which an adapter keeps its notes."""


def _is_in_memory(folder: str) -> bool:
    """Whether the folder's file system is held in RAM. False if that cannot be found out."""
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    except OSError:
        return False
    file_systems = {Path(mount[1].replace("\\040", " ")): mount[2] for mount in mounts}  # \040 is an escaped space
    resolved = Path(folder).resolve()
    for ancestor in (resolved, *resolved.parents):
        if ancestor in file_systems:
            return file_systems[ancestor] in ("tmpfs", "ramfs")
    return False


def _make_temporary_folder() -> str:
    """Create a folder on a disk. The usual place for temporary files is often in RAM, which a store may outgrow."""
    parents = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~"), "."]
    for parent in parents:
        with contextlib.suppress(OSError):
            if not _is_in_memory(parent):
                return os.path.abspath(tempfile.mkdtemp(prefix="mmreplay-", dir=parent))
    raise OSError(f"none of {parents} is a writable folder on a disk: pass path=, or set TMPDIR")


def _remove_temporary_folder(folder: str, owner_pid: int, buffers: Iterable[ReplayBuffer]) -> None:
    if os.getpid() != owner_pid:  # a forked child inherits the exit handler, and its parent still needs the folder
        return
    with contextlib.suppress(OSError):
        for buffer in buffers:
            buffer.close()
    shutil.rmtree(folder, ignore_errors=True)


def global_rng() -> np.random.Generator:
    """A generator for one batch. It is seeded from the `random` module, so that batches follow `random.seed`."""
    return np.random.default_rng(random.getrandbits(128))


def is_checkpoint(path: AnyPath) -> bool:
    """Whether `path` is a store's folder, and not an old file or nothing at all."""
    return (Path(path).expanduser() / BOOKKEEPING).is_dir()


def as_numbers(name: str, value: Any) -> Array:
    """The value of the field `name` as an array. Raises `SchemaError` unless it is one or more numbers."""
    array = as_array(name, value)
    if array.dtype.kind not in "biufc" or not array.size:
        raise SchemaError(f"field {name!r} got {value!r:.60}, expected a number or an array of them")
    return array


def with_shape(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """The value as an array of `shape`. Raises `SchemaError` if its own differs by more than axes of length 1."""
    array = as_numbers(name, value)
    if array.shape != shape and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise SchemaError(f"field {name!r} got the shape {array.shape}, expected {shape}")
    return array.reshape(shape)


class Adapter:
    """The base of the classic interfaces.

    All steps are in the store, so an adapter pickles as the store's path and keeps working after a fork.

    The store's notes always have "interface", the name of the interface that wrote it, and "asked", the capacity that
    was passed to the constructor. Loading a checkpoint or old files may give the store another capacity than that.
    """

    _interface: ClassVar[str]
    _has_fixed_schema: ClassVar[bool] = True
    """Whether the constructor's arguments determine the whole schema."""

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
        to_close = weakref.WeakSet[ReplayBuffer]()
        if path is None:
            folder = _make_temporary_folder()
            atexit.register(_remove_temporary_folder, folder, os.getpid(), to_close)
            path = os.path.join(folder, "store")
        resumed = self._resume(path)
        if resumed is not None:
            self.store = resumed
            return
        self.store = ReplayBuffer(path, self._asked, split, schema=self._schema)
        to_close.add(self.store)
        self.store.attrs[NOTES] = self._initial_notes(notes)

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

    def _restore(self, path: AnyPath) -> None:
        """Replace the store's contents by those of the checkpoint at `path`."""
        with ReplayBuffer(path, mode="r") as checkpoint:
            notes = self._require_compatible(checkpoint)
        self.store.restore(path)
        if notes["asked"] != self._asked:
            self._update_notes(asked=self._asked)

    @contextlib.contextmanager
    def _replacing(self, capacity: int | None, split: int | None = None, /, **notes: Any) -> Iterator[ReplayBuffer]:
        """Yield an empty buffer to fill. Its contents replace the store's, unless the `with` block raises."""
        beside = self.store.path.parent
        parent = beside if os.access(beside, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix=".mmreplay-", dir=parent) as folder:
            with ReplayBuffer(f"{folder}/new", capacity, split, schema=self._schema) as new:
                new.attrs[NOTES] = self._initial_notes(notes)
                yield new
            self.store.restore(f"{folder}/new", verify=False)
