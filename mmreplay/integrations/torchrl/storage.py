"""TorchRL's `Storage` interface, on a store.

`_len_along_dim0`, `_last_cursor`, `_last_cursor_index` and `_empty` are hooks that TorchRL has no public names for.
"""

import os
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
from torchrl import data as rl  # type: ignore[import-untyped]

from ..._util.arguments import whole_number
from ..._util.arrays import Array
from ..._util.paths import absolute
from ..._util.warn import warn
from ...buffer import ReplayBuffer
from ...errors import SchemaError
from ...internals import Internals
from ...schema.field import Field, declare
from ...store.opening import is_store
from .columns import Columns
from .convert import Key, name_of
from .ring import Ring


# TorchRL picks a default `collate_fn` by the class of the storage. Of the classes whose batches it leaves as they are,
# `LazyStackStorage` assumes the least about how steps are kept.
class DiskStorage(rl.LazyStackStorage):  # type: ignore[misc]
    """A TorchRL storage that keeps its steps in a store. Write to it with a `DiskWriter`.

    Reads return new TensorDicts on the CPU, except that `storage[:]` returns `Columns`.

    TorchRL's `update_if_present` and `query`, and its sample units `Sequence` and `SubgoalTriplet`, are not supported.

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
    keep : int, optional
        How many of the checkpoints that `state_dict` takes to keep. By default, all.

    Attributes
    ----------
    buffer : ReplayBuffer
        The open buffer on the store.

    Raises
    ------
    ValueError
        If neither the call nor the store gives a capacity.
    SchemaError
        If a field is ragged.
    NotImplementedError
        If `ndim` is above 1.
    ReplayError
        If the store cannot be opened, for any of the reasons that `ReplayBuffer` lists.
    """

    max_size: int
    supports_conditional_update = False
    _keep: int | None = None  # for the pickles of release 0.1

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
        keep: int | None = None,
    ) -> None:
        self._keep = None if keep is None else whole_number(keep, "keep")
        if whole_number(ndim, "ndim") != 1:
            raise NotImplementedError(f"got ndim={ndim}, expected 1: a store has one axis, so extend with reshape(-1)")
        no_capacity = (
            f"got no capacity, and {path} has none: pass capacity=, since TorchRL's storages have a fixed size"
        )
        if capacity is None and mode in ("a", "x") and not is_store(absolute(path)):
            raise ValueError(no_capacity)  # before the next lines create a store that has none
        fields = {name_of(key): field for key, field in (schema or {}).items()}
        flags = None
        if ends is not None:
            end_keys = ends if isinstance(ends, list) else [ends]  # a tuple is one nested key
            flags = [name_of(key) for key in end_keys]
        _require_not_ragged(declare(fields))
        self.buffer = ReplayBuffer(path, capacity, split, schema=fields, ends=flags, mode=mode)
        try:
            _require_not_ragged(self.buffer.schema)
            capacity = self.buffer.capacity
            if capacity is None:
                raise ValueError(no_capacity)
        except ValueError:
            self.buffer.close()
            raise
        super().__init__(capacity, device="cpu")
        self._ring = Ring(self.buffer, capacity)
        self._shown: range | None = None  # the live ids when `storage[:]` was last read, if nothing was written since

    def __len__(self) -> int:
        """The number of live steps."""
        return len(self.buffer)

    @property
    def shape(self) -> torch.Size:
        """One axis, whose length is the number of live steps."""
        return torch.Size([len(self)])

    @property
    def _len_along_dim0(self) -> int:
        return len(self)

    @property
    def _last_cursor_index(self) -> int | None:
        live = self._ring.live_ids()
        return self._ring.slots_of(live[-1]) if live else None

    @property
    def _last_cursor(self) -> int | None:
        """The newest slot, plus the size for each lap.

        `HERReplayBuffer` takes this modulo the size, and looks for episodes again only when it has changed. The laps
        make it change even if a whole ring was written between two samples.
        """
        live = self._ring.live_ids()
        if not live:
            return None
        laps = live[-1] // self.max_size
        cursor: int = self._ring.slots_of(live[-1]) + laps * self.max_size
        return cursor

    def contains(self, item: Any) -> Any:
        """Find which slots hold a step.

        Parameters
        ----------
        item : int, array or Tensor
            A slot, or several.

        Returns
        -------
        bool, array or Tensor
            A bool for each slot. Negative slots hold none.

        Raises
        ------
        TypeError
            If `item` is of another type.
        """
        if not isinstance(item, int | np.integer | np.ndarray | torch.Tensor):
            raise TypeError(f"got a {type(item).__name__}, expected a slot or a tensor of slots")
        slots: Any = item
        return (slots >= 0) & (slots < len(self))

    # Reading

    def get(self, index: Any) -> Any:
        """Read the steps in some slots.

        Parameters
        ----------
        index : int, slice, or array or Tensor of int or bool
            The slots. Negative ones count from the end.

        Returns
        -------
        TensorDict or Columns
            A new TensorDict on the CPU, or `Columns` for the index `[:]`.

        Raises
        ------
        IndexError
            If a slot holds no step, or the index is of another type or is a tuple for several axes.
        NotLiveError
            If another process has overwritten one of the slots meanwhile.
        """
        if isinstance(index, slice) and index == slice(None):
            self._shown = self._ring.live_ids()
            return Columns(self._ring, self._update, self._shown)
        live = self._ring.live_ids()
        # A slice sampler picks its slices from `storage[:]`, and then reads them with a tuple as the index. Another
        # process may overwrite a slot in between. Reading the ids that the sampler saw then raises, whereas reading the
        # current ids would silently put an unrelated step into a slice.
        if isinstance(index, tuple) and self._ring.slice_samplers() and self._shown:
            live = self._shown
        return self._ring.read(self._ring.ids_at(index, live))

    def attach(self, buffer: Any) -> None:
        """As `Storage.attach`, which each of TorchRL's replay buffers calls on its storage."""
        super().attach(buffer)
        self._ring.attach(buffer)

    # Writing

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Change the mutable fields of stored steps, as `storage[cursor] = data` does.

        Parameters
        ----------
        cursor : index
            The slots, as for `get`.
        data : TensorDict or dict
            The new values. It may have fields that are not mutable, if their values equal the stored ones.
        set_cursor : bool
            It must be false. It is true when one of TorchRL's own writers adds steps, which only a `DiskWriter` can do.

        Raises
        ------
        TypeError
            If `set_cursor` is true, or `data` is of another type.
        IndexError
            If `cursor` is not valid.
        SchemaError
            If a field that is not mutable would change, or a value does not fit. Nothing is changed.
        """
        if set_cursor:
            raise TypeError(
                f"a writer tried to put new steps into slots of {self.buffer.path}, but a store can only append: "
                "pass writer=DiskWriter() to the replay buffer"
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
        """Flush, and close the store's files, as the end of a `with` block does."""
        self.buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Take a checkpoint in `<path>.checkpoints`, as `ReplayBuffer.state_dict` does.

        Returns
        -------
        dict
            A few plain values, which name the checkpoint.
        """
        self._ring.note_origin()
        return self.buffer.state_dict(keep=self._keep)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a checkpoint, as `ReplayBuffer.load_state_dict` does. The storage takes its capacity.

        Parameters
        ----------
        state_dict : dict
            What `state_dict` returned.
        """
        try:
            self.buffer.load_state_dict(state_dict)
        finally:  # its warning may have been turned into an error
            self._follow_store()

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save a snapshot, which needs nothing outside `path`.

        Parameters
        ----------
        path : str or path
            A folder. An earlier dump there is replaced.
        """
        self._ring.note_origin()
        self.buffer.snapshot(path, overwrite=True)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Go back to a dump, as `load_state_dict` goes back to a checkpoint.

        Parameters
        ----------
        path : str or path
            The folder that was given to `dumps`.
        """
        warning = Internals(self.buffer).go_back(path)
        self._follow_store()
        if warning:
            warn(warning)

    def _follow_store(self) -> None:
        """Take over the capacity and the slots of a store that has been restored."""
        self.max_size = self.buffer.capacity or self.max_size
        self._ring.reload(self.max_size)
        self._shown = None
        self._bump_mutation_revision()

    def __getstate__(self) -> dict[str, Any]:
        # This skips `ListStorage.__getstate__`, which refuses to go to another process. A buffer pickles as its path.
        state = {**rl.Storage.__getstate__(self), **self._ring.state(), "_shown": None}
        del state["_ring"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: value for name, value in state.items() if name != "_cuts"}  # release 0.1 pickles this cache
        self._ring = Ring(state["buffer"], state["max_size"])
        self._ring.take_state(state)
        super().__setstate__(state)

    def __repr__(self) -> str:
        return f"DiskStorage({str(self.buffer.path)!r}, {self.max_size})"


def ring_of(storage: DiskStorage) -> Ring:
    """The internal side of a storage, for `DiskWriter`."""
    return storage._ring


def report_new_steps(storage: DiskStorage, ids: range) -> torch.Tensor:
    """Tell the storage and its samplers of new steps, and return their slots."""
    slots: torch.Tensor = storage._ring.slots_of(torch.arange(ids.start, ids.stop))
    storage._shown = None
    storage._bump_mutation_revision()
    storage._ring.tell_samplers(slots)
    return slots


def _require_not_ragged(schema: Mapping[str, Field]) -> None:
    for name, field in schema.items():
        if field.ragged:
            raise SchemaError(
                f"field {name!r} is ragged, but TorchRL's batches have no place for the lengths of its rows. Give it "
                "one shape, and store the lengths in another field"
            )
