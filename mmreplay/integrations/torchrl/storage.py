"""The storage.

TorchRL addresses the slots of a ring, and a store has ids that only grow. Slots are worked out from the live ids on
each use, so there is no cursor to save or lose. Underscored methods that nothing here calls are hooks that TorchRL
calls and has no public name for.
"""

import os
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torchrl import data as rl  # type: ignore[import-untyped]

from ...buffer import ReplayBuffer
from ...schema.field import Array, flatten, nest, whole_number
from .columns import Columns
from .convert import Key, as_tensor, as_tree, name_of, same

_ENDS = ("next/done", "next/terminated", "next/truncated")
_ORIGIN = "torchrl_origin"  # the note that has the id of the first step in slot 0
_GROUPS = "torchrl_groups"  # the note that has the batch axes of nested TensorDicts, such as one over agents


# TorchRL picks a default collate by `isinstance`. Of the classes whose batches it leaves alone, this assumes least.
class DiskStorage(rl.LazyStackStorage):  # type: ignore[misc]
    """The newest `capacity` steps, in the store at `path`, which is resumed if it exists. Write with a `DiskWriter`.

    `ends` is a key, or a list of keys, whose flags end an episode in the store; by default "done", "terminated" and
    "truncated" under "next". `schema` maps keys to `Field`s. The other arguments are those of `ReplayBuffer`, and the
    attribute `buffer` is that buffer. Reads return new TensorDicts on the CPU, but `storage[:]` returns `Columns`.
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
        if (
            capacity is None
            and mode in ("a", "x")
            and not (os.path.isdir(at := os.path.expanduser(path)) and os.listdir(at))
        ):
            raise ValueError(unbounded)
        fields = {name_of(key): field for key, field in (schema or {}).items()}
        flags = None if ends is None else [name_of(key) for key in (ends if isinstance(ends, list) else [ends])]
        self.buffer = ReplayBuffer(path, capacity, split, schema=fields, ends=flags, mode=mode)
        if (capacity := self.buffer.capacity) is None:
            self.buffer.close()
            raise ValueError(unbounded)
        super().__init__(capacity, device="cpu")
        self._owners: list[Any] = []
        self._origin: int = self.buffer.attrs.get(_ORIGIN, 0)
        self._noted = self._origin
        self._groups: dict[str, list[int]] | None = None
        self._shown: range | None = None
        self._cuts: tuple[range, Array] | None = None

    # Slots and ids

    def _live(self) -> range:
        live = self.buffer.ids
        if len(live) < self.max_size:  # samplers expect a ring that is not full to start at slot 0
            self._origin = live.start
        return live

    def _slots(self, ids: Any) -> Any:
        return (ids - self._origin) % self.max_size

    def _ids(self, index: Any, live: range) -> Array:
        """The ids in the slots that `index` picks, in its shape."""
        count = len(live)
        if isinstance(index, tuple):
            if len(index) != 1:
                raise IndexError(f"got an index with {len(index)} axes, expected 1: a DiskStorage has one")
            (index,) = index
        if index is Ellipsis:
            index = slice(None)
        if isinstance(index, slice):
            slots = np.arange(*index.indices(count))
        else:
            slots = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
            if slots.dtype == bool and slots.shape == (count,):
                slots = np.flatnonzero(slots)
            if slots.size and slots.dtype.kind not in "iu":
                raise IndexError(
                    f"got an index of {slots.dtype}{list(slots.shape)}, expected integers or {count} bools"
                )
            slots = slots.astype(np.int64)
            if (outside := slots[(slots < -count) | (slots >= count)]).size:
                raise IndexError(f"got the index {outside[0]}, but {self.buffer.path} has {count} steps")
            slots = np.where(slots < 0, slots + count, slots)
        return np.asarray(live.start + (slots + self._origin - live.start) % self.max_size)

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
        live = self._live()
        return self._slots(live[-1]) if live else None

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
            self._shown = self._live()
            return Columns(self, self._shown)
        live = self._live()
        # A slice sampler reads `storage[:]`, then asks for a tuple. If another process overwrites a slot in between,
        # asking for the old id raises, where the new step would have gone into the slice unseen.
        if isinstance(index, tuple) and self._slicers() and self._shown:
            live = self._shown
        return self._read(self._ids(index, live))

    def _read(self, ids: Array, fields: str | None = None) -> Any:
        leaves = flatten(self.buffer.get(ids, fields=fields))
        steps = TensorDict(nest({name: as_tensor(rows) for name, rows in leaves.items()}), ids.shape, device="cpu")
        if self._groups is None and ids.size:
            self._groups = self.buffer.attrs.get(_GROUPS, {})
        for name, axes in (self._groups or {}).items():
            if (group := steps.get(tuple(name.split("/")), None)) is not None:
                group.batch_size = torch.Size([*ids.shape, *axes])
        return steps

    def attach(self, buffer: Any) -> None:
        super().attach(buffer)
        if not any(buffer is owner for owner in self._owners):
            self._owners.append(buffer)

    def _slicers(self) -> list[Any]:
        samplers = (getattr(owner, "sampler", None) for owner in self._owners)
        slicers = [sampler for sampler in samplers if isinstance(sampler, rl.SliceSampler)]
        if any(sampler.fragmented for sampler in slicers):
            raise NotImplementedError(
                "got a SliceSampler with fragmented=True, expected False: trajectory ids start again after a restart, "
                "so it could join the steps of two runs"
            )
        return slicers

    def _delimit(self, name: str, column: Any, live: range) -> Any:
        """`column`, and if a slice sampler finds trajectories by it, with every break that the store knows of."""
        slicers = self._slicers()
        numbers = any(s.traj_key is not None and name_of(s.traj_key) == name for s in slicers)
        flags = any(name_of(key) == name for s in slicers for key in s.end_keys or [s.end_key] if key is not None)
        if not (numbers or flags):
            return column
        if self._cuts is None or self._cuts[0] != live:
            self._cuts = live, np.diff(self.buffer.links(live)["episode"]) != 0
        cuts, oldest = torch.from_numpy(self._cuts[1]), self._slots(live.start)
        ordered = column.roll(-oldest, 0)
        if numbers:
            changes = (ordered[1:] != ordered[:-1]).reshape(len(cuts), column[0].numel()).any(1)
            if not (cuts & ~changes).any():
                return column
            ordered = torch.cat([torch.zeros(1, dtype=torch.int64), (cuts | changes).cumsum(0)])
            ordered = ordered.reshape(-1, *[1] * (column.ndim - 1)).expand(column.shape)
        else:
            ordered[:-1][cuts] = True
        return ordered.roll(oldest, 0)

    # Writing

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Change steps in place, as `storage[cursor] = data`. A field that is not mutable must come as it is stored."""
        if set_cursor:
            raise TypeError(
                f"a writer chose a slot in {self.buffer.path}, where steps are only appended: pass writer=DiskWriter()"
            )
        self._update(self._ids(cursor, self._live()), self._leaves(data))

    def _update(self, ids: Array, leaves: Mapping[str, Any]) -> None:
        schema = self.buffer.schema
        fixed = [name for name in leaves if name in schema and not schema[name].mutable]
        stored = flatten(self.buffer.get(ids, fields=fixed)) if fixed else {}
        # `update` refuses whatever else is not mutable, before it changes anything.
        changed = {name: rows for name, rows in leaves.items() if name not in stored or not same(stored[name], rows)}
        if changed:
            self.buffer.update(ids, changed)
            self._bump_mutation_revision()

    def _leaves(self, data: Any) -> dict[str, Any]:
        leaves = flatten(as_tree(data))
        if any(isinstance(owner, rl.TensorDictReplayBuffer) for owner in self._owners):
            leaves.pop("index", None)  # it writes this into whatever it is given, and into every sample
        return leaves

    def _prepare(self, steps: Any, leaves: Mapping[str, Any]) -> None:
        """Record what a later run needs in order to read `steps`, before they are written."""
        live = self._live()
        if not live.stop:
            flags = [name for name in _ENDS if name in leaves and np.prod(np.shape(leaves[name])[1:]) == 1]
            if flags and self.buffer.ends is None:  # only opening a store can declare them
                ReplayBuffer(self.buffer.path, ends=flags, mode="r+").close()
            self._groups = {
                name_of(key): list(group.batch_size[1:])
                for key, group in steps.items(include_nested=True)
                if is_tensor_collection(group) and group.batch_dims > 1 and name_of(key) not in leaves
            }
            if self._groups != self.buffer.attrs.get(_GROUPS, {}):
                self.buffer.attrs[_GROUPS] = self._groups
        if self._noted != self._origin:
            self.buffer.attrs[_ORIGIN] = self._noted = self._origin

    def _announce(self, ids: range) -> torch.Tensor:
        """Tell the samplers of new steps, and return their slots."""
        slots: torch.Tensor = self._slots(torch.arange(ids.start, ids.stop))
        self._shown = None
        self._bump_mutation_revision()
        for owner in self._owners:
            owner.mark_update(slots)
        return slots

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
        return {**rl.Storage.__getstate__(self), "_cuts": None, "_shown": None}

    def __repr__(self) -> str:
        return f"DiskStorage({str(self.buffer.path)!r}, {self.max_size})"
