# The functions of the C extension. Each returns None if it declines, and its twin must then do the work.
# Arrays are C-contiguous. Ids are int64, and arguments whose names end in `_out` are filled.

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy.typing as npt

_Array: TypeAlias = npt.NDArray[Any]
_Done: TypeAlias = Literal[True] | None
_Ring: TypeAlias = tuple[int, int, int, int]  # `Ring.form`
_Maps: TypeAlias = tuple[memoryview, memoryview] | None  # `RawReader.maps`
_Leaves: TypeAlias = tuple[_Array, _Array, _Array | None, _Array, int, int]  # see `tree.Leaves`

# pack.c; see `pack.py`
def packer(
    places: dict[str, Any],
    forms: tuple[tuple[bytes, int, int, tuple[int, ...], bytes | None, bytes | None], ...],
    convert: Callable[[int, Any, int, _Array | None], bytes | None],
    ask_flags: Callable[[list[bytes], int], bytes],
    /,
) -> Callable[..., tuple[list[bytes], bytes] | None] | None: ...

# append.c; see `append.py`
def link(
    next_ids: Any, base: int, mark: int, streams: memoryview, owners: _Array | None, ended: bytes, first: int, /
) -> tuple[bytes, bytes, int] | None: ...
def putter(
    columns: tuple[memoryview, ...], base: int, mark: int, split: int, checked_fields: int, most_steps: int, /
) -> Callable[[memoryview, _Array | None, list[Any], bytes, int, float], bytes | None] | None: ...

# rows.c
def bounds(ids: _Array, /) -> tuple[int, int] | None: ...
def gather(ring: _Ring, ids: _Array, columns: tuple[_Maps, ...], rows_out: tuple[_Array, ...], /) -> _Done: ...
def gather_ragged(
    files: tuple[memoryview, ...], which: _Array, places: _Array, split: int, item_size: int, lengths_out: _Array, /
) -> bytearray | None:
    """Read row `places[i]` of the indexed file `files[which[i]]` for each `i`, and pad them all to the longest."""

def scatter(ring: _Ring, ids: _Array, column: _Maps, rows: _Array, /) -> _Done: ...
def follow(
    ring: _Ring,
    links: _Maps,
    next_ids: _Maps,
    start: int,
    stop: int,
    ids: _Array,
    chains_out: _Array,
    across_episodes: bool,
    backward: bool,
    /,
) -> _Done: ...

# sums.c; see `rewards.py` and `tree.py`
def sum_rewards(
    chains: _Array, rewards: _Array, powers: _Array, sums_out: _Array, lasts_out: _Array, discounts_out: _Array, /
) -> _Done: ...
def resum(levels: tuple[_Array, ...], running_sum: _Array, leaves: _Leaves, /) -> _Done: ...
def descend(
    levels: tuple[_Array, ...], running_sum: _Array, uniforms: _Array, oldest_group: int, groups_out: _Array, /
) -> _Done: ...
def choose(leaves: _Leaves, uniforms: _Array, ids_out: _Array, /) -> int | None: ...

# moments.c; see `moments.py`. The last four arguments are updated
def moments(rows: _Array, shifts: _Array, least: _Array, most: _Array, sums: _Array, squares: _Array, /) -> _Done: ...
