"""Reading arrays that have a row for each step, as blocks."""

import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...bulk.blocks import block_rows
from ...errors import DatasetError
from ...schema.meanings import FLAG_MEANINGS
from ...schema.ragged import as_objects
from .files import within
from .options import Options
from .source import FOLLOWING, SourceArray, SourceBlock

Arrays = dict[str, SourceArray]
Facts = Mapping[str, Any]


def require_arrays(names: Collection[str]) -> None:
    if not names:
        raise DatasetError("it has no arrays with a row for each step")


def count_rows(arrays: Arrays, options: Options) -> int:
    """The number of steps. Observations may have a row more, so the reward, the action or a flag decides if it can."""
    require_arrays(arrays)
    meanings = {options.meaning(name): array for name, array in reversed(arrays.items())}
    for meaning in ("reward", "action", "terminated"):
        if meaning in meanings:
            return meanings[meaning].shape[0]
    lengths = [array.shape[0] for array in arrays.values()]
    return min(lengths) if max(lengths) - min(lengths) == 1 else lengths[0]


def rows_per_block(arrays: Iterable[SourceArray]) -> int:
    return block_rows(sum(math.prod(array.shape[1:]) * array.itemsize for array in arrays))


def read_run(arrays: Arrays, options: Options, facts: Facts | None = None, origin: str = "") -> Iterator[SourceBlock]:
    """Yield consecutive rows, such as one episode's, and mark the last.

    An array that has one more row than the rest has a final observation. It gives a second array, named by `FOLLOWING`.
    """
    with within(origin):
        count = count_rows(arrays, options)
        _require_lengths(arrays, count, count + 1)
        # Two blocks share a row of such an array. It is kept, since going back in a file may be slow.
        shared = {name: array.read(0, 1) for name, array in arrays.items() if array.shape[0] > count}
        size = rows_per_block(arrays.values())
        for lo in range(0, count, size):
            hi = min(count, lo + size)
            rows = {name: array.read(lo, hi) for name, array in arrays.items() if name not in shared}
            for name in shared:
                following = rows[name + FOLLOWING] = arrays[name].read(lo + 1, hi + 1)
                rows[name] = np.concatenate([shared[name], following[:-1]])
                shared[name] = following[-1:]
            rows = {name: rows[name] for name in arrays} | rows  # in the dataset's order
            yield SourceBlock(rows, np.arange(lo + 1, hi + 1) == count, repeated_facts(facts, hi - lo), origin)


def read_trajectory(arrays: Arrays, facts: dict[str, Any], options: Options, origin: str) -> Iterator[SourceBlock]:
    """Yield one episode. If it has no flags, a fact such as "terminal" says how it ended, as in `imitation`."""
    terminated = next((name for name in facts if options.meaning(name) == "terminated"), None)
    if terminated and arrays and not any(options.meaning(name) in FLAG_MEANINGS for name in arrays):
        stops = np.array([count_rows(arrays, options)])
        arrays = arrays | end_flags(stops, np.array([bool(facts.pop(terminated))]))
    return read_run(arrays, options, facts, origin)


def read_episodes(
    arrays: Arrays, options: Options, stops: Array, facts: Arrays | None = None, origin: str = ""
) -> Iterator[SourceBlock]:
    """Yield episodes that lie one after another. `stops` has the index after the last step of each.

    An array may have a final observation after each episode. `facts` have a row for each episode.
    """
    with within(origin):
        if stops.ndim != 1 or stops.dtype.kind not in "iu" or (np.diff(stops.astype(np.int64), prepend=0) < 0).any():
            raise DatasetError(f"its episode ends are {stops!r:.80}, expected rising integers")
        stops, count = stops.astype(np.int64), int(stops[-1]) if len(stops) else 0
        lengths = {array.shape[0] for array in arrays.values()}
        if len(arrays) > 1 and len(lengths) == 1 and count not in lengths:
            raise DatasetError(
                f"its last episode ends at {count}, expected {lengths.pop()}, which is how many rows the arrays have: "
                "either it is cut short, or the ends are not the indices after each last step"
            )
        _require_lengths(arrays, count, count + len(stops))
        _require_lengths(facts or {}, len(stops))
        require_arrays(arrays)
        values = {name: array.whole() for name, array in (facts or {}).items()}

        def facts_of(episode: int) -> Facts:
            return {name: rows[episode] for name, rows in values.items()}

        if any(array.shape[0] > count for array in arrays.values()):
            for episode, (lo, hi) in enumerate(zip([0, *stops[:-1].tolist()], stops.tolist(), strict=True)):
                parts = {
                    name: array.part(lo + episode, hi + episode + 1) if array.shape[0] > count else array.part(lo, hi)
                    for name, array in arrays.items()
                }
                yield from read_run(parts, options, facts_of(episode))
            return
        size = rows_per_block(arrays.values())
        for lo in range(0, count, size):
            hi = min(count, lo + size)
            first, stop = stops.searchsorted([lo, hi], "right")
            last = np.zeros(hi - lo, bool)
            last[stops[first:stop] - lo - 1] = True
            block = SourceBlock({name: array.read(lo, hi) for name, array in arrays.items()}, last, None, origin)
            if values:
                episodes = stops.searchsorted(np.arange(lo, hi), "right")
                dicts = as_objects([facts_of(episode) for episode in range(episodes[0], episodes[-1] + 1)])
                block = block._replace(facts=dicts[episodes - episodes[0]])
            yield block


def _require_lengths(arrays: Arrays, count: int, or_else: int | None = None) -> None:
    for name, array in arrays.items():
        if array.shape[0] not in (count, or_else):
            raise DatasetError(
                f"{name!r} has {array.shape[0]} rows, expected {count}: either the file is cut short, or this "
                f"array is not a field of the steps, and exclude=[{name!r}] leaves it out"
            )


def repeated_facts(facts: Facts | None, count: int) -> Array | None:
    """`SourceBlock.facts` for rows of one episode."""
    return as_objects([facts]).repeat(count) if facts else None


def end_flags(stops: Array, terminated: Array) -> Arrays:
    """The two flags of each step, for episodes of which a format says only whether each of them terminated."""
    flags = {}
    for name, is_set in (("terminated", terminated), ("truncated", ~terminated)):
        rows = np.zeros(stops[-1], bool)
        rows[stops[is_set & (stops > 0)] - 1] = True
        flags[name] = SourceArray.of(rows)
    return flags


def with_raw_flag(arrays: Arrays, name: str, options: Options) -> Arrays:
    """Add a copy of a flag that may be set within episodes, where the field that it becomes is cleared."""
    copy = f"raw_{name.rpartition('.')[2]}"
    becomes_terminated = name in arrays and options.renamed(name) in (None, "terminated")
    if becomes_terminated and options.wants(copy) and copy not in arrays:
        return arrays | {copy: arrays[name]}
    return arrays


def oldest_first(ring: SourceArray, span: Sequence[int]) -> SourceArray:
    """The rows of a ring buffer that holds the consecutive steps `span`, in the order in which they were added."""

    def read(lo: int, hi: int) -> Array:
        capacity = ring.shape[0]
        slot = (span[0] + lo) % capacity
        rows = ring.read(slot, min(slot + hi - lo, capacity))
        wrapped = hi - lo - len(rows)
        return np.concatenate([rows, ring.read(0, wrapped)]) if wrapped else rows

    return SourceArray((min(len(span), ring.shape[0]), *ring.shape[1:]), ring.itemsize, read)


def check_text(name: str, rows: Array) -> None:
    """Raise `DatasetError` if `rows` are numpy strings with a code point outside Unicode.

    numpy accepts any 32 bits as a character, and then makes a str that Python cannot handle.
    """
    if rows.dtype.kind == "U":
        code_points = np.frombuffer(rows.tobytes(), f"{rows.dtype.byteorder}u4")
        if code_points.max(initial=0) > sys.maxunicode:
            raise DatasetError(f"{name!r} is damaged: its text is not Unicode")
