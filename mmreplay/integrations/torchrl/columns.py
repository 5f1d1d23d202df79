"""What `storage[:]` gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch
from tensordict import TensorDict

from ...schema.field import Array, flatten, nest
from .convert import Key, as_tree, is_key, name_of
from .ring import Ring


class Columns:
    """`storage[:]`: the steps that were live then, in slot order, of which only the keys asked for are read.

    Reads return copies. `set_`, `set_at_`, `update_` and assignment write to the store, or raise.
    """

    def __init__(self, ring: Ring, update: Callable[[Array, Mapping[str, Any]], None], live: range) -> None:
        self._ring, self._update, self._live = ring, update, live
        self.shape = self.batch_size = torch.Size([len(live)])

    def _ids(self, index: Any = Ellipsis) -> Array:
        return self._ring.ids_at(index, self._live)

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[Any]:
        return (self[slot] for slot in range(len(self)))

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        names = self._ring.buffer.schema if self._live else {}
        outline = TensorDict(nest(dict.fromkeys(names, torch.zeros(()))))
        return list(outline.keys(include_nested, leaves_only))

    def __contains__(self, key: Key) -> bool:
        group = f"{name_of(key)}/"
        return bool(self._live) and any(f"{name}/".startswith(group) for name in self._ring.buffer.schema)

    def get(self, key: Key, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __getitem__(self, item: Any) -> Any:
        if not is_key(item):
            return self._ring.read(self._ids(item))
        if item not in self:
            raise KeyError(f"got the key {item!r}, expected one of {self.keys(True, True)}")
        name = name_of(item)
        column = self._ring.read(self._ids(), name)[tuple(name.split("/"))]
        return self._ring.with_breaks(name, column, self._live)

    def to_tensordict(self) -> Any:
        """Every field, in memory."""
        return self[...]

    def __setitem__(self, item: Any, value: Any) -> None:
        if is_key(item):
            self.set_(item, value)
        else:
            self._update(self._ids(item), self._ring.leaves(value))

    def set_(self, key: Key, value: Any) -> Self:
        return self.set_at_(key, value, ...)

    def set_at_(self, key: Key, value: Any, index: Any) -> Self:
        self._update(self._ids(index), flatten(as_tree({tuple(name_of(key).split("/")): value})))
        return self

    def update_(self, values: Any, clone: bool = False, *, keys_to_update: Iterable[Key] | None = None) -> Self:
        """Write the fields of `values`, or those under `keys_to_update`. They are copied whatever `clone` says."""
        leaves = self._ring.leaves(values)
        if keys_to_update is not None:
            groups = tuple(f"{name_of(key)}/" for key in keys_to_update)
            leaves = {name: rows for name, rows in leaves.items() if f"{name}/".startswith(groups)}
        self._update(self._ids(), leaves)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"[:] of a DiskStorage reads one key at a time, and has no {name!r}: rb[: len(rb)] copies every step "
            "into a TensorDict"
        )
