"""Checks of the arguments that many calls share."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Check an argument that counts something, and return it as an int."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"got {name}={value!r}, expected an integer")
    if not least <= value < 1 << 62:
        raise ValueError(f"got {name}={value}, expected {least} or more, and less than 2**62")
    return int(value)


def step_count(value: Any, name: str, least: int = 1) -> int:
    """`whole_number`, for a capacity or a split, which people often write as a float such as 1e6."""
    is_whole_float = isinstance(value, float | np.floating) and float(value).is_integer()
    return whole_number(int(value) if is_whole_float else value, name, least)


def require_keys(state: object, keys: tuple[str, ...], owner: str) -> None:
    """Raise `ValueError` unless `state` looks like what that class's `state_dict` returns."""
    if not isinstance(state, Mapping) or not set(keys) <= state.keys():
        found = f"the keys {list(state)!r:.200}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(f"got a state with {found}, expected the keys {list(keys)}, from {owner}.state_dict()")
