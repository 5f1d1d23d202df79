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
"""The largest size of all notes together, as JSON."""


class Attrs(MutableMapping[str, Any]):
    """The notes on a store: a mapping from names to JSON values, which zarr shows as the root group's attributes.

    Each change is a commit. Values are stored as JSON has them, so tuples and arrays are read back as lists.

    Setting a note raises `ValueError` if its name is reserved or is not a string, if JSON cannot hold its value, or if
    the notes would be larger than `MAX_BYTES`.
    """

    def __init__(self, store: Store, owner: object) -> None:
        self._store = store
        self._owner = owner  # a buffer closes when it is dropped, so this reference keeps it open

    def _load(self) -> dict[str, Any]:
        return self._store.load_meta().attrs

    def _edit(self, edit: Callable[[dict[str, Any]], object]) -> None:
        """Call `edit` to change a copy of the current notes in place, and commit the result."""

        def change(meta: Meta) -> Meta:
            attrs = copy.copy(meta.attrs)
            edit(attrs)
            size = len(json.dumps(attrs))
            if size > MAX_BYTES:
                raise ValueError(f"the notes would take {size} bytes as JSON, expected at most {MAX_BYTES}")
            return replace(meta, attrs=attrs)

        self._store.writing().commit(change=change)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """As `dict.update`, in a single commit. If any note is refused, none is changed."""
        notes = {name: _checked_note(name, value) for name, value in dict(other, **more).items()}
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


def _checked_note(name: object, value: Any) -> Any:
    """Return `value` as it will be read back from JSON. Raises `ValueError` if the name or the value is not allowed."""
    if not isinstance(name, str) or name in RESERVED_ATTRS:
        raise ValueError(f"got a note named {name!r}, expected a str other than {' and '.join(RESERVED_ATTRS)}")
    try:
        text = json.dumps(value, allow_nan=False, default=lambda array: array.tolist())
        return json.loads(text)
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"got {value!r:.60} for the note {name!r}, expected a value that JSON can hold") from None
