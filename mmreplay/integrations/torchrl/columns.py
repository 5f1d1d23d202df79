"""The result of `storage[:]`: a stand-in for a TensorDict of all steps, which reads one key at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch
from tensordict import TensorDict

from ..._util.arrays import Array
from ...schema.names import flatten, nest
from .convert import Key, as_tree, is_key, name_of
from .ring import Ring


class Columns:
    """The steps that were live when `storage[:]` was called, in the order of their slots.

    It has a few of TensorDict's methods, and reads only the keys that are asked for. Reads return copies.

    `set_`, `set_at_`, `update_` and assignment write to the store. They raise `SchemaError` if they would change a
    field that is not mutable. Any method that reads the steps raises `NotLiveError` if one has expired since.

    Attributes
    ----------
    shape, batch_size : torch.Size
        One axis, whose length is the number of steps.
    """

    def __init__(self, ring: Ring, update: Callable[[Array, Mapping[str, Any]], None], live: range) -> None:
        self._ring = ring
        self._update = update
        self._live = live
        self.shape = self.batch_size = torch.Size([len(live)])

    def _ids(self, index: Any = Ellipsis) -> Array:
        return self._ring.ids_at(index, self._live)

    def __len__(self) -> int:
        """The number of steps."""
        return len(self._live)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the steps, each as a TensorDict."""
        return (self[slot] for slot in range(len(self)))

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        """List the keys, as `TensorDict.keys` does.

        Parameters
        ----------
        include_nested : bool
            Whether to list the keys within groups too, as tuples.
        leaves_only : bool
            Whether to leave out the keys of the groups themselves.

        Returns
        -------
        list of keys
            It is empty if there are no steps.
        """
        names = self._ring.buffer.schema if self._live else {}
        outline = TensorDict(nest(dict.fromkeys(names, torch.zeros(()))))
        return list(outline.keys(include_nested, leaves_only))

    def __contains__(self, key: Key) -> bool:
        prefix = f"{name_of(key)}/"  # with the slash, it matches both a field and the fields of a group
        return bool(self._live) and any(f"{name}/".startswith(prefix) for name in self._ring.buffer.schema)

    def get(self, key: Key, default: Any = None) -> Any:
        """Read one key of every step, as `TensorDict.get` does.

        Parameters
        ----------
        key : str or tuple of str
            The key of a field or a group.
        default : object, optional
            What to return if there is no such key.

        Returns
        -------
        Tensor, TensorDict or object
            What `self[key]` returns, or `default`.

        Raises
        ------
        TypeError
            If `key` is of another type.
        """
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __getitem__(self, item: Any) -> Any:
        """Read one key of every step, or every key of some steps.

        Parameters
        ----------
        item : key or index
            A key, or an index of slots as `DiskStorage.get` takes it.

        Returns
        -------
        Tensor or TensorDict
            A copy. If a slice sampler or a `HERReplayBuffer` finds its trajectories by this key, the values also show
            where an episode ended with no flag set, as at a restart.

        Raises
        ------
        KeyError
            If there is no such key.
        IndexError
            If the index is not valid.
        """
        if not is_key(item):
            return self._ring.read(self._ids(item))
        if item not in self:
            raise KeyError(f"got the key {item!r}, expected one of {self.keys(include_nested=True, leaves_only=True)}")
        name = name_of(item)
        column = self._ring.read(self._ids(), name)[tuple(name.split("/"))]
        return self._ring.with_breaks(name, column, self._live)

    def to_tensordict(self) -> Any:
        """Read every field of every step into memory.

        Returns
        -------
        TensorDict
            A copy, on the CPU.
        """
        return self[...]

    def __setitem__(self, item: Any, value: Any) -> None:
        """As assignment to a TensorDict: write one key of every step, or a TensorDict or dict into some slots."""
        if is_key(item):
            self.set_(item, value)
        else:
            self._update(self._ids(item), self._ring.leaves(value))

    def set_(self, key: Key, value: Any) -> Self:
        """Write one key of every step, as `TensorDict.set_` does.

        Parameters
        ----------
        key : str or tuple of str
            The key of a field or a group.
        value : Tensor or TensorDict
            The new values, with a row for each slot.

        Returns
        -------
        Columns
            This object.

        Raises
        ------
        SchemaError
            If a field is unknown, one that is not mutable would change, or a value does not fit. Nothing is changed.
        """
        return self.set_at_(key, value, ...)

    def set_at_(self, key: Key, value: Any, index: Any) -> Self:
        """Write one key of some steps, as `TensorDict.set_at_` does.

        Parameters
        ----------
        key : str or tuple of str
            The key of a field or a group.
        value : Tensor or TensorDict
            The new values, with a row for each slot that `index` picks.
        index : index
            The slots, as `DiskStorage.get` takes them.

        Returns
        -------
        Columns
            This object.

        Raises
        ------
        SchemaError
            If a field is unknown, one that is not mutable would change, or a value does not fit. Nothing is changed.
        IndexError
            If the index is not valid.
        """
        ids = self._ids(index)
        nested_key = tuple(name_of(key).split("/"))
        self._update(ids, flatten(as_tree({nested_key: value})))
        return self

    def update_(self, values: Any, clone: bool = False, *, keys_to_update: Iterable[Key] | None = None) -> Self:
        """Write several keys of every step, as `TensorDict.update_` does.

        Parameters
        ----------
        values : TensorDict or dict
            The new values, with a row for each slot.
        clone : bool
            It has no effect, because the values are always copied.
        keys_to_update : iterable of keys, optional
            The fields or groups of `values` to write. By default, all.

        Returns
        -------
        Columns
            This object.

        Raises
        ------
        SchemaError
            If a field is unknown, one that is not mutable would change, or a value does not fit. Nothing is changed.
        TypeError
            If `values` is of another type.
        """
        leaves = self._ring.leaves(values)
        if keys_to_update is not None:
            prefixes = tuple(f"{name_of(key)}/" for key in keys_to_update)
            leaves = {name: rows for name, rows in leaves.items() if f"{name}/".startswith(prefixes)}
        self._update(self._ids(), leaves)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the result of [:] on a DiskStorage reads one key at a time, and has no {name!r}: use rb[: len(rb)] to "
            "copy every step into a TensorDict"
        )
