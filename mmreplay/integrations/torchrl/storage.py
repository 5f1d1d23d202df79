"""The storage. Its underscored methods that nothing here calls are hooks for which TorchRL has no public name."""

import os
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, Self

import numpy as np
import torch
from torchrl import data as rl  # type: ignore[import-untyped]

from ...buffer import ReplayBuffer
from ...schema.field import Array, whole_number
from .columns import Columns
from .convert import Key, name_of
from .ring import Ring


# TorchRL picks a default collate by `isinstance`. Of the classes whose batches it leaves alone, this assumes least.
class DiskStorage(rl.LazyStackStorage):  # type: ignore[misc]
    """A TorchRL storage that keeps its steps in a store. Write to it with a `DiskWriter`.

    Reads return new TensorDicts on the CPU, except that `storage[:]` returns `Columns`.

    Parameters
    ----------
    path : str or path
        The store's folder. A store that exists is resumed.
    capacity : int, optional
        How many of the newest steps are kept. It may be left out if the store exists.
    split : int, optional
        The number of steps in a chunk.
    schema : dict, optional
        A `Field` for some of the keys.
    ends : key or list of keys, optional
        The flags that end an episode in the store. By default, "done", "terminated" and "truncated" under "next".
    mode : {"a", "r", "r+", "x"}
        As for `ReplayBuffer`.
    ndim : int
        It must be 1.

    Attributes
    ----------
    buffer : ReplayBuffer
        The store.

    Raises
    ------
    ValueError
        If neither the call nor the store gives a capacity.
    """

    supports_conditional_update = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int | None = None,
        *,
        split: int | None = None,
        schema: Mapping[Any, Any] | None = None,
        ends: Key | list[Key] | None = None,
        mode: Literal["a", "r", "r+", "x"] = "a",
        ndim: int = 1,
    ) -> None:
        if whole_number(ndim, "ndim") != 1:
            raise NotImplementedError(f"got ndim={ndim}, expected 1: a store has one axis, so extend with reshape(-1)")
        unbounded = f"got no capacity, and {path} has none: expected one, since TorchRL's storages have a fixed size"
        folder = os.path.expanduser(path)
        if capacity is None and mode in ("a", "x") and not (os.path.isdir(folder) and os.listdir(folder)):
            raise ValueError(unbounded)
        fields = {name_of(key): field for key, field in (schema or {}).items()}
        flags = None if ends is None else [name_of(key) for key in (ends if isinstance(ends, list) else [ends])]
        self.buffer = ReplayBuffer(path, capacity, split, schema=fields, ends=flags, mode=mode)
        if (capacity := self.buffer.capacity) is None:
            self.buffer.close()
            raise ValueError(unbounded)
        super().__init__(capacity, device="cpu")
        self._ring = Ring(self.buffer, capacity)
        self._shown: range | None = None  # the live ids when `storage[:]` was last read, if nothing was written since

    def __len__(self) -> int:
        return len(self.buffer)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    @property
    def _len_along_dim0(self) -> int:
        return len(self)

    @property
    def _last_cursor_index(self) -> int | None:
        live = self._ring.live_ids()
        return self._ring.slots_of(live[-1]) if live else None

    def contains(self, item: Any) -> Any:
        """Whether a slot, or each of a tensor of them, holds a step."""
        if not isinstance(item, int | np.integer | np.ndarray | torch.Tensor):
            raise TypeError(f"got a {type(item).__name__}, expected a slot or a tensor of slots")
        slots: Any = item
        return (slots >= 0) & (slots < len(self))

    # Reading

    def get(self, index: Any) -> Any:
        """The steps in the slots that `index` picks."""
        if isinstance(index, slice) and index == slice(None):
            self._shown = self._ring.live_ids()
            return Columns(self._ring, self._update, self._shown)
        live = self._ring.live_ids()
        # A slice sampler reads `storage[:]`, then asks for a tuple. If another process overwrites a slot in between,
        # asking for the old id raises, where the new step would have gone into the slice unseen.
        if isinstance(index, tuple) and self._ring.slice_samplers() and self._shown:
            live = self._shown
        return self._ring.read(self._ring.ids_at(index, live))

    def attach(self, buffer: Any) -> None:
        super().attach(buffer)
        self._ring.attach(buffer)

    # Writing

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Change steps in place, as `storage[cursor] = data`. A field that is not mutable must come as it is stored."""
        if set_cursor:
            raise TypeError(
                f"a writer chose a slot in {self.buffer.path}, where steps are only appended: pass writer=DiskWriter()"
            )
        ring = self._ring
        self._update(ring.ids_at(cursor, ring.live_ids()), ring.leaves(data))

    def _update(self, ids: Array, leaves: Mapping[str, Any]) -> None:
        if self._ring.update(ids, leaves):
            self._bump_mutation_revision()

    def _empty(self) -> None:
        self.buffer.clear()
        self._shown = None
        self._bump_mutation_revision()

    # The store as a whole

    def close(self) -> None:
        """Flush, and let go of the store."""
        self.buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _no_checkpoint(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f"a DiskStorage has no dumps, loads or state_dict: open {self.buffer.path} again to resume it, or copy it "
            "with storage.buffer.snapshot(path)"
        )

    dumps = loads = state_dict = load_state_dict = _no_checkpoint

    def __getstate__(self) -> dict[str, Any]:
        # The list storage refuses to be sent to another process; a store goes as its path.
        state = {**rl.Storage.__getstate__(self), **self._ring.state(), "_shown": None}
        del state["_ring"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: value for name, value in state.items() if name != "_cuts"}  # a cache, in release 0.1
        self._ring = Ring(state["buffer"], state["max_size"])
        self._ring.take_state(state)
        super().__setstate__(state)

    def __repr__(self) -> str:
        return f"DiskStorage({str(self.buffer.path)!r}, {self.max_size})"


def ring_of(storage: DiskStorage) -> Ring:
    """For `DiskWriter`."""
    return storage._ring


def announce(storage: DiskStorage, ids: range) -> torch.Tensor:
    """Tell the storage and its samplers of new steps, and return their slots."""
    slots: torch.Tensor = storage._ring.slots_of(torch.arange(ids.start, ids.stop))
    storage._shown = None
    storage._bump_mutation_revision()
    storage._ring.tell_samplers(slots)
    return slots
