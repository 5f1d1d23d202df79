"""A store as the ring of slots that TorchRL expects.

TorchRL addresses steps by slot, and a store has ids that only grow. The slots are worked out from the live ids on each
use, so there is no cursor to save or to lose.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torchrl import data as rl  # type: ignore[import-untyped]

from ..._util.arrays import Array
from ...buffer import ReplayBuffer
from ...internals import Internals
from ...schema.names import flatten, nest
from .convert import as_entry, as_tree, name_of, same_values

_ENDS = ("next/done", "next/terminated", "next/truncated")
_ORIGIN = "torchrl_origin"  # the note that has the id of the first step in slot 0
_GROUPS = "torchrl_groups"  # the note that has the batch axes of nested TensorDicts, such as one over agents
_PICKLED = ("_owners", "_origin", "_noted", "_groups")


class Ring:
    """The state and the work that a `DiskStorage`, its `Columns` and its `DiskWriter` share."""

    def __init__(self, buffer: ReplayBuffer, size: int) -> None:
        self.buffer = buffer
        self._owners: list[Any] = []  # TorchRL's replay buffers that use the storage
        self.reload(size)

    def reload(self, size: int) -> None:
        """Forget all that was known of the store, and read its notes again."""
        self._size = size
        self._origin: int = self.buffer.attrs.get(_ORIGIN, 0)  # the id of the first step that slot 0 had
        self._noted = self._origin  # the origin that the store's notes have
        self._groups: dict[str, list[int]] | None = None
        self._breaks: tuple[range, Array] | None = None  # the last result of `_breaks_in`, with its argument

    def state(self) -> dict[str, Any]:
        """What goes into the storage's pickle. The keys are those of release 0.1."""
        return {name: getattr(self, name) for name in _PICKLED}

    def take_state(self, state: dict[str, Any]) -> None:
        """Move what `state` gave out of a storage's pickle."""
        vars(self).update({name: state.pop(name) for name in _PICKLED})

    def attach(self, owner: Any) -> None:
        """Note that one of TorchRL's replay buffers uses the storage."""
        if not any(owner is known for known in self._owners):
            self._owners.append(owner)

    # Slots and ids

    def live_ids(self) -> range:
        """The live ids. This also moves the origin, if the store has been cleared."""
        live = self.buffer.ids
        if len(live) < self._size:  # samplers expect a ring that is not full to start at slot 0
            self._origin = live.start
        return live

    def write_count(self) -> int:
        """How many steps have been written since the ring was last empty."""
        return self.live_ids().stop - self._origin

    def slots_of(self, ids: Any) -> Any:
        """The slot of an id, or of each in an array or a tensor."""
        return (ids - self._origin) % self._size

    def ids_at(self, index: Any, live: range) -> Array:
        """The ids in the slots that `index` picks, in its shape."""
        slots = self._picked_slots(index, len(live))
        return np.asarray(live.start + (slots + self._origin - live.start) % self._size)

    def _picked_slots(self, index: Any, count: int) -> Array:
        if isinstance(index, tuple):
            if len(index) != 1:
                raise IndexError(f"got an index with {len(index)} axes, expected 1: a DiskStorage has one")
            (index,) = index
        if index is Ellipsis:
            index = slice(None)
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        slots = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if slots.dtype == bool and slots.shape == (count,):
            slots = np.flatnonzero(slots)
        if slots.size and slots.dtype.kind not in "iu":
            raise IndexError(f"got an index of {slots.dtype}{list(slots.shape)}, expected integers or {count} bools")
        slots = slots.astype(np.int64)
        outside = slots[(slots < -count) | (slots >= count)]
        if outside.size:
            raise IndexError(f"got the index {outside[0]}, but {self.buffer.path} has {count} steps")
        return np.where(slots < 0, slots + count, slots)

    # Reading

    def read(self, ids: Array, fields: str | None = None) -> Any:
        """The steps at `ids`, as a TensorDict."""
        leaves = flatten(self.buffer.get(ids, fields=fields))
        Internals(self.buffer).warn_of_hidden(ids, "DiskStorage")
        steps = TensorDict(nest({name: as_entry(rows) for name, rows in leaves.items()}), ids.shape, device="cpu")
        if self._groups is None and ids.size:
            self._groups = self.buffer.attrs.get(_GROUPS, {})
        for name, axes in (self._groups or {}).items():
            group = steps.get(tuple(name.split("/")), None)
            if group is not None:
                group.batch_size = torch.Size([*ids.shape, *axes])
        return steps

    # Trajectories

    def slice_samplers(self) -> list[Any]:
        """The owners' samplers that draw slices of trajectories. Raises if one of them cannot work on a store."""
        samplers = (getattr(owner, "sampler", None) for owner in self._owners)
        found = [sampler for sampler in samplers if isinstance(sampler, rl.SliceSampler)]
        if any(sampler.fragmented for sampler in found):
            raise NotImplementedError(
                "got a SliceSampler with fragmented=True, expected False: trajectory ids start again after a restart, "
                "so it could join the steps of two runs"
            )
        return found

    def trajectory_keys(self) -> list[str]:
        """The names of the fields in which the owners' slice samplers look for trajectory ids."""
        return [name_of(sampler.traj_key) for sampler in self.slice_samplers() if sampler.traj_key is not None]

    def _hindsight_flags(self) -> list[str]:
        """The names of the fields in which the owners that relabel goals look for the ends of episodes."""
        flags = []
        for owner in self._owners:
            if isinstance(owner, rl.HERReplayBuffer):
                name = name_of(owner.end_key)
                if name not in self.buffer.schema:  # such a buffer then goes by the "terminated" in the same group
                    name = "/".join([*name.split("/")[:-1], "terminated"])
                flags.append(name)
        return flags

    def _slice_flags(self) -> list[str]:
        """The names of the fields in which the owners' slice samplers look for the ends of episodes."""
        keys = [key for sampler in self.slice_samplers() for key in sampler.end_keys or [sampler.end_key]]
        return [name_of(key) for key in keys if key is not None]

    def with_breaks(self, name: str, column: Any, live: range) -> Any:
        """If TorchRL finds trajectories by this column, add the *breaks* that only the store knows of.

        Those are the places where an episode ended with no flag set, as at a restart.
        """
        has_trajectory_ids = name in self.trajectory_keys()
        is_for_goals = name in self._hindsight_flags()
        if not (has_trajectory_ids or is_for_goals or name in self._slice_flags()):
            return column
        breaks = self._breaks_in(live)
        oldest_slot = self.slots_of(live.start)
        oldest_first = column.roll(-oldest_slot, 0)
        if has_trajectory_ids:
            numbers = _renumbered(oldest_first, breaks)
            return column if numbers is None else numbers.roll(oldest_slot, 0)
        oldest_first[:-1][breaks] = True
        flags = oldest_first.roll(oldest_slot, 0)
        if is_for_goals and oldest_slot:
            # `HERReplayBuffer` cannot follow an episode from the last slot to the first. Unless the episode ends there,
            # its steps would get their goals from the episode before it.
            flags[-1] = True
        return flags

    def _breaks_in(self, live: range) -> torch.Tensor:
        """For each of these ids but the last, whether the next one is of another episode."""
        if self._breaks is None or self._breaks[0] != live:
            self._breaks = live, np.diff(self.buffer.links(live)["episode"]) != 0
        return torch.from_numpy(self._breaks[1])

    # Writing

    def leaves(self, data: Any) -> dict[str, Any]:
        """The fields of a TensorDict or a dict, by flat name."""
        leaves = flatten(as_tree(data))
        if any(isinstance(owner, rl.TensorDictReplayBuffer) for owner in self._owners):
            leaves.pop("index", None)  # TorchRL writes this key into whatever it is given, and into every sample
        return leaves

    def update(self, ids: Array, leaves: Mapping[str, Any]) -> bool:
        """Write the mutable fields, and return whether there were any. Other fields must come as they are stored."""
        schema = self.buffer.schema
        fixed = [name for name in leaves if name in schema and not schema[name].mutable]
        stored = flatten(self.buffer.get(ids, fields=fixed)) if fixed else {}
        changed = {
            name: rows for name, rows in leaves.items() if name not in stored or not same_values(stored[name], rows)
        }
        if changed:
            self.buffer.update(ids, changed)  # it refuses a field that is not mutable, before it changes anything
        return bool(changed)

    def prepare(self, steps: Any, leaves: Mapping[str, Any]) -> None:
        """Before `steps` are written, record what a later run needs in order to read them."""
        if not self.live_ids().stop:
            self._declare_ends(leaves)
            self._note_groups(steps, leaves)
        self.note_origin()

    def _declare_ends(self, leaves: Mapping[str, Any]) -> None:
        """Unless the store has its ends already, declare those of TorchRL's flags that have one value for each step."""
        flags = [name for name in _ENDS if name in leaves and np.prod(np.shape(leaves[name])[1:]) == 1]
        if flags and self.buffer.ends is None:
            ReplayBuffer(self.buffer.path, ends=flags, mode="r+").close()  # only opening a store can declare them

    def _note_groups(self, steps: Any, leaves: Mapping[str, Any]) -> None:
        self._groups = {
            name_of(key): list(group.batch_size[1:])
            for key, group in steps.items(include_nested=True)
            if is_tensor_collection(group) and group.batch_dims > 1 and name_of(key) not in leaves
        }
        if self._groups != self.buffer.attrs.get(_GROUPS, {}):
            self.buffer.attrs[_GROUPS] = self._groups

    def note_origin(self) -> None:
        """Save the origin in the store's notes if it has moved, so that the steps keep their slots in a later run."""
        if self._noted != self._origin:
            self.buffer.attrs[_ORIGIN] = self._noted = self._origin

    def tell_samplers(self, slots: torch.Tensor) -> None:
        """Tell the owners' samplers that these slots have new steps."""
        for owner in self._owners:
            owner.mark_update(slots)


def _renumbered(trajectory_ids: torch.Tensor, breaks: torch.Tensor) -> torch.Tensor | None:
    """New trajectory ids that also change at each break, or None if these do so already. The oldest step is first."""
    differs = trajectory_ids[1:] != trajectory_ids[:-1]
    changes = differs.reshape(len(breaks), trajectory_ids[0].numel()).any(1)
    if not (breaks & ~changes).any():
        return None
    numbers = torch.cat([torch.zeros(1, dtype=torch.int64), (breaks | changes).cumsum(0)])
    return numbers.reshape(-1, *[1] * (trajectory_ids.ndim - 1)).expand(trajectory_ids.shape)
