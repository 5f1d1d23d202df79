"""A storage and a writer for TorchRL's replay buffers.

TorchRL addresses the slots of a ring, and a store has ids that only grow. Slots are worked out from the live ids on
each use, so there is no cursor to save or lose. Underscored methods that nothing here calls are hooks that TorchRL
calls and has no public name for.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal, NoReturn, Self

import numpy as np

from .. import optional
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema import Array, flatten, nest, whole_number
from ..writer import Writer

optional.require("torchrl", "torchrl")

import torch  # noqa: E402
from tensordict import NonTensorStack, TensorDict, is_tensor_collection  # noqa: E402
from tensordict.utils import is_non_tensor  # noqa: E402
from torchrl import data as rl  # type: ignore[import-untyped]  # noqa: E402

__all__ = ["Columns", "DiskStorage", "DiskWriter"]

Key = str | tuple[str, ...]

_ENDS = ("next/done", "next/terminated", "next/truncated")
_TRAJECTORY = "collector/traj_ids"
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
        fields = {_name(key): field for key, field in (schema or {}).items()}
        flags = None if ends is None else [_name(key) for key in (ends if isinstance(ends, list) else [ends])]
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
        steps = TensorDict(nest({name: _tensor(rows) for name, rows in leaves.items()}), ids.shape, device="cpu")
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
        numbers = any(s.traj_key is not None and _name(s.traj_key) == name for s in slicers)
        flags = any(_name(key) == name for s in slicers for key in s.end_keys or [s.end_key] if key is not None)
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
        changed = {name: rows for name, rows in leaves.items() if name not in stored or not _same(stored[name], rows)}
        if changed:
            self.buffer.update(ids, changed)
            self._bump_mutation_revision()

    def _leaves(self, data: Any) -> dict[str, Any]:
        leaves = flatten(_tree(data))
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
                _name(key): list(group.batch_size[1:])
                for key, group in steps.items(include_nested=True)
                if is_tensor_collection(group) and group.batch_dims > 1 and _name(key) not in leaves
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


class Columns:
    """`storage[:]`: the steps that were live then, in slot order, of which only the keys asked for are read.

    Reads return copies. `set_`, `set_at_`, `update_` and assignment write to the store, or raise.
    """

    def __init__(self, storage: DiskStorage, live: range) -> None:
        self._storage, self._live = storage, live
        self.shape = self.batch_size = torch.Size([len(live)])

    def _ids(self, index: Any = Ellipsis) -> Array:
        return self._storage._ids(index, self._live)

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[Any]:
        return (self[slot] for slot in range(len(self)))

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        names = self._storage.buffer.schema if self._live else {}
        outline = TensorDict(nest(dict.fromkeys(names, torch.zeros(()))))
        return list(outline.keys(include_nested, leaves_only))

    def __contains__(self, key: Key) -> bool:
        group = f"{_name(key)}/"
        return bool(self._live) and any(f"{name}/".startswith(group) for name in self._storage.buffer.schema)

    def get(self, key: Key, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __getitem__(self, item: Any) -> Any:
        if not _is_key(item):
            return self._storage._read(self._ids(item))
        if item not in self:
            raise KeyError(f"got the key {item!r}, expected one of {self.keys(True, True)}")
        name = _name(item)
        column = self._storage._read(self._ids(), name)[tuple(name.split("/"))]
        return self._storage._delimit(name, column, self._live)

    def to_tensordict(self) -> Any:
        """Every field, in memory."""
        return self[...]

    def __setitem__(self, item: Any, value: Any) -> None:
        if _is_key(item):
            self.set_(item, value)
        else:
            self._storage._update(self._ids(item), self._storage._leaves(value))

    def set_(self, key: Key, value: Any) -> Self:
        return self.set_at_(key, value, ...)

    def set_at_(self, key: Key, value: Any, index: Any) -> Self:
        self._storage._update(self._ids(index), flatten(_tree({tuple(_name(key).split("/")): value})))
        return self

    def update_(self, values: Any, clone: bool = False, *, keys_to_update: Iterable[Key] | None = None) -> Self:
        """Write the fields of `values`, or those under `keys_to_update`. They are copied whatever `clone` says."""
        leaves = self._storage._leaves(values)
        if keys_to_update is not None:
            groups = tuple(f"{_name(key)}/" for key in keys_to_update)
            leaves = {name: rows for name, rows in leaves.items() if f"{name}/".startswith(groups)}
        self._storage._update(self._ids(), leaves)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"[:] of a DiskStorage reads one key at a time, and has no {name!r}: rb[: len(rb)] copies every step "
            "into a TensorDict"
        )


class DiskWriter(rl.Writer):  # type: ignore[misc]
    """Appends to a `DiskStorage`, after its newest step, as one stream of episodes.

    A change of ("collector", "traj_ids") ends an episode, as the storage's `ends` do.
    """

    _storage: DiskStorage

    def __init__(self) -> None:
        super().__init__()
        self._stream: Writer | None = None
        self._trajectory: Array | None = None
        self._counted = 0

    def register_storage(self, storage: Any) -> None:
        if not isinstance(storage, DiskStorage):
            raise TypeError(f"a DiskWriter got a {type(storage).__name__}, expected a DiskStorage")
        storage._slicers()
        super().register_storage(storage)
        self._stream = None

    def add(self, data: Any) -> int:
        """Store one step, a TensorDict or a dict of tensors, and return its slot."""
        return int(self._append(_steps(data, 0).unsqueeze(0)))

    def extend(self, data: Any) -> torch.Tensor:
        """Store consecutive steps, stacked or in a list, and return their slots."""
        if isinstance(data, list):
            return self._append(torch.stack([_steps(step, 0) for step in data])) if data else torch.arange(0)
        return self._append(_steps(data, 1))

    def _append(self, steps: Any) -> torch.Tensor:
        storage = self._storage
        if not (count := len(steps)):
            return torch.arange(0)
        stream = self._stream = self._stream or storage.buffer.writer()
        leaves = storage._leaves(steps)
        storage._prepare(steps, leaves)
        numbers = np.asarray(leaves.get(_TRAJECTORY, np.zeros(count))).reshape(count, -1)
        starts = np.flatnonzero((numbers[1:] != numbers[:-1]).any(1)) + 1
        slots = []
        for start, stop in pairwise([0, *starts.tolist(), count]):
            if self._trajectory is not None and not np.array_equal(self._trajectory, numbers[start]):
                stream.end_episode()
            ids = stream.extend(nest({name: rows[start:stop] for name, rows in leaves.items()}))
            self._trajectory = numbers[start].copy()
            slots.append(storage._announce(ids))
        return torch.cat(slots)

    @property
    def _write_count(self) -> int:
        return self._counted + self._storage._live().stop - self._storage._origin

    def _empty(self, empty_write_count: bool = True) -> None:
        self._counted = 0 if empty_write_count else self._write_count

    def _no_checkpoint(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("a DiskWriter has no dumps, loads or state_dict: it resumes from its store")

    dumps = loads = state_dict = load_state_dict = _no_checkpoint


def _is_key(item: object) -> bool:
    return isinstance(item, str) or (isinstance(item, tuple) and bool(item) and all(map(_is_key, item)))


def _name(key: Any) -> str:
    """The store's name for a key: "next/done" for ("next", "done")."""
    if not _is_key(key):
        raise TypeError(f"got the key {key!r}, expected a string or a tuple of strings")
    return key if isinstance(key, str) else "/".join(map(_name, key))


def _steps(data: Any, axes: int) -> Any:
    """`data` as a TensorDict with `axes` batch axes."""
    if isinstance(data, dict):
        data = TensorDict(data)
        data.auto_batch_size_(axes)
    if not isinstance(data, Mapping) or not is_tensor_collection(data):
        raise TypeError(f"got a {type(data).__name__}, expected a TensorDict or a dict of tensors")
    steps: Any = data
    if steps.batch_dims != axes:
        raise SchemaError(
            f"got the batch size {list(steps.batch_size)}, expected [] for add and [steps] for extend, in every field; "
            "for [environments, time], extend with data.reshape(-1)"
        )
    return steps


def _tree(data: Any) -> dict[str, Any]:
    """A TensorDict or dict as nested dicts of what a store takes, less the groups that are empty."""
    if not isinstance(data, Mapping):
        raise TypeError(f"got a {type(data).__name__}, expected a TensorDict or a dict of tensors")
    tree: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu()
        elif is_non_tensor(value):
            value = np.array(value.tolist(), object)
        elif isinstance(value, Mapping) and not (value := _tree(value)):
            continue
        *groups, last = key if isinstance(key, tuple) else [key]
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = value
    return tree


def _tensor(rows: Any) -> Any:
    rows = np.asarray(rows)
    if rows.dtype.kind in "biufc":
        return torch.from_numpy(rows)
    return NonTensorStack.from_list(rows.tolist()) if rows.ndim else rows.item()


def _same(stored: Any, given: Any) -> bool:
    return np.array_equal(stored, given, equal_nan=np.asarray(stored).dtype.kind in "fc")
