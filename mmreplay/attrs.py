"""The user's notes on a store."""

import copy
import json
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any

from .store.meta import Meta
from .store.store import Store
from .store.zarr_json import RESERVED_ATTRS

MAX_BYTES = 1 << 20


class Attrs(MutableMapping[str, Any]):
    """JSON values by name, which zarr shows as the root group's attributes. Each change is a commit."""

    def __init__(self, store: Store, owner: object) -> None:
        self._store, self._owner = store, owner

    def _load(self) -> dict[str, Any]:
        return self._store.load_meta().attrs

    def _edit(self, edit: Callable[[dict[str, Any]], object]) -> None:
        def change(meta: Meta) -> Meta:
            edit(attrs := copy.copy(meta.attrs))
            if (size := len(json.dumps(attrs))) > MAX_BYTES:
                raise ValueError(f"got notes of {size} bytes in all, expected at most {MAX_BYTES}")
            return replace(meta, attrs=attrs)

        self._store.writing().commit(change=change)

    def update(self, other: Any = (), /, **more: Any) -> None:
        notes = {name: _plain(name, value) for name, value in dict(other, **more).items()}
        self._edit(lambda attrs: attrs.update(notes))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        self._edit(lambda attrs: attrs.pop(name))

    def __getitem__(self, name: str) -> Any:
        return self._load()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._load())

    def __len__(self) -> int:
        return len(self._load())

    def __repr__(self) -> str:
        return repr(self._load())


def _plain(name: object, value: Any) -> Any:
    if not isinstance(name, str) or name in RESERVED_ATTRS:
        raise ValueError(f"got a note named {name!r}, expected a str other than {' and '.join(RESERVED_ATTRS)}")
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"the note {name!r} got {value!r:.60}, expected what JSON can hold") from None
