"""What the five adapters share: where the store lives, its notes, and replacing its contents whole."""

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
from ..schema.field import Array, Field, whole_number
from ..schema.values import as_array

AnyPath: TypeAlias = str | os.PathLike[str]
NOTES = "classic"


def _in_memory(folder: str) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    except OSError:
        return False
    kinds = {Path(mount[1].replace("\\040", " ")): mount[2] for mount in mounts}
    place = Path(folder).resolve()
    return next((kinds[above] for above in (place, *place.parents) if above in kinds), "") in ("tmpfs", "ramfs")


def _temporary() -> str:
    tried = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~"), "."]
    for parent in tried:
        with contextlib.suppress(OSError):
            if not _in_memory(parent):
                return os.path.abspath(tempfile.mkdtemp(prefix="mmreplay-", dir=parent))
    raise OSError(f"none of {tried} is a writable folder on a disk: pass path=, or set TMPDIR")


def _remove(folder: str, owner: int, opened: Iterable[ReplayBuffer]) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            for store in opened:
                store.close()
        shutil.rmtree(folder, ignore_errors=True)


def global_rng() -> np.random.Generator:
    """A generator for one batch, which follows `random.seed`."""
    return np.random.default_rng(random.getrandbits(128))


def is_checkpoint(path: AnyPath) -> bool:
    return (Path(path).expanduser() / "_mmreplay").is_dir()


def numbers(name: str, value: Any) -> Array:
    if (array := as_array(name, value)).dtype.kind not in "biufc" or not array.size:
        raise SchemaError(f"field {name!r} got {value!r:.60}, expected a number or an array of them")
    return array


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """`value` with `shape`, from which it may differ only by axes of 1."""
    array = numbers(name, value)
    if array.shape != shape and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise SchemaError(f"field {name!r} got the shape {array.shape}, expected {shape}")
    return array.reshape(shape)


class Adapter:
    """Holds no steps itself, so it pickles as its store's path and works after a fork."""

    _interface: ClassVar[str]
    _declared: ClassVar[bool] = True
    """Whether the constructor's arguments fix the whole schema."""

    def __init__(
        self,
        path: AnyPath | None,
        capacity: int | None,
        schema: Mapping[str, Field],
        split: int | None = None,
        /,
        **notes: Any,
    ) -> None:
        self._asked = None if capacity is None else whole_number(capacity, "capacity")
        self._schema = dict(schema)
        if path is None:
            path = os.path.join(folder := _temporary(), "store")
            atexit.register(_remove, folder, os.getpid(), opened := weakref.WeakSet[ReplayBuffer]())
        else:
            opened = weakref.WeakSet()
        if is_checkpoint(path):
            with contextlib.suppress(StoreNotFoundError), ReplayBuffer(path, mode="r") as old:
                if old.stop or NOTES in old.attrs:
                    # A load may have changed the capacity since, and the same script must still resume.
                    if self._asked not in (self._check(old)["asked"], old.capacity, None):
                        raise SchemaError(f"got a capacity of {capacity}, expected the {old.capacity} of {old.path}")
                    self.store = ReplayBuffer(path, mode="r+")
                    return
        self.store = ReplayBuffer(path, self._asked, split, schema=self._schema)
        opened.add(self.store)
        self.store.attrs[NOTES] = {"interface": self._interface, "asked": self._asked, **notes}

    def _check(self, store: ReplayBuffer) -> dict[str, Any]:
        """The notes of a store that this interface wrote, with fields like ours."""
        notes = store.attrs.get(NOTES)
        if (found := notes.get("interface") if isinstance(notes, dict) else None) != self._interface:
            got = f"the {found!r} interface" if found else "no classic interface"
            raise SchemaError(f"{store.path} was written through {got}, expected {self._interface!r}")
        schema = store.schema
        for name in sorted(schema.keys() | self._schema.keys()) if self._declared else ():
            if (ours := self._schema.get(name)) != (theirs := schema.get(name)):
                raise SchemaError(f"field {name!r} of {store.path} is {theirs}, expected {ours}")
        return dict(notes or {})

    def _notes(self) -> dict[str, Any]:
        return dict(self.store.attrs[NOTES])

    def _note(self, **notes: Any) -> None:
        self.store.attrs[NOTES] = {**self._notes(), **notes}

    def _restore(self, path: AnyPath) -> None:
        with ReplayBuffer(path, mode="r") as saved:
            notes = self._check(saved)
        self.store.restore(path)
        if notes["asked"] != self._asked:
            self._note(asked=self._asked)

    @contextlib.contextmanager
    def _replacing(self, capacity: int | None, split: int | None = None, /, **notes: Any) -> Iterator[ReplayBuffer]:
        """An empty store to fill. It becomes ours only if the block ends well."""
        here = self.store.path
        parent = here.parent if os.access(here.parent, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix=".mmreplay-", dir=parent) as folder:
            with ReplayBuffer(f"{folder}/new", capacity, split, schema=self._schema) as new:
                new.attrs[NOTES] = {"interface": self._interface, "asked": self._asked, **notes}
                yield new
            self.store.restore(f"{folder}/new", verify=False)
