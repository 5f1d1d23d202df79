"""Streams of blocks: making them of an even size, and looking ahead."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ..._util.arrays import Array
from ...bulk.blocks import block_rows
from ...errors import DatasetError
from ...schema.ragged import as_objects, holds_arrays
from .arrays import check_text
from .source import FOLLOWING, SourceBlock

T = TypeVar("T")

_FIRST_BLOCK_ROWS = 32  # at least, if the dataset has so many, since its layout is judged by that block


def evened(blocks: Iterable[SourceBlock], *, lengths_may_vary: bool) -> Iterator[SourceBlock]:
    """Join small blocks, drop empty ones, and check that all have the same arrays.

    The blocks that come out have from half of the usual size to all of it, as far as those that go in allow.
    """
    pending: list[SourceBlock] = []
    first_row = None
    missing_rows, fullness = _FIRST_BLOCK_ROWS, 0.0
    for block in blocks:
        if not len(block.last):
            continue
        block = block._replace(fields=_plain(block.fields))
        first_row = first_row or block.cut(np.zeros(1, int))  # a copy, so that the block can be freed
        _require_alike(block, first_row, lengths_may_vary)
        share = len(block.last) / block_rows(sum(map(_row_bytes, block.fields.values())))
        if pending and missing_rows <= 0 and fullness + share > 1:
            yield _join_and_clear(pending)
            fullness = 0.0
        pending.append(block)
        missing_rows, fullness = missing_rows - len(block.last), fullness + share
        if missing_rows <= 0 and fullness > 0.5:
            yield _join_and_clear(pending)
            fullness = 0.0
    if pending:
        yield _join_and_clear(pending)


def _join_and_clear(pending: list[SourceBlock]) -> SourceBlock:
    """Join the blocks, and empty the list so that their memory is freed."""
    block = joined_blocks(pending)
    pending.clear()
    return block


def _plain(fields: dict[str, Array]) -> dict[str, Array]:
    """The arrays, with their text checked. An array of records becomes a group."""
    plain: dict[str, Array] = {}
    for name, rows in fields.items():
        if rows.dtype.names:
            plain |= _plain({f"{name}/{part}": rows[part] for part in rows.dtype.names})
        else:
            check_text(name, rows)
            plain[name] = rows
    return plain


def _row_bytes(rows: Array) -> int:
    """About how much memory one of these rows takes."""
    if rows.dtype != object or not rows.size:
        return rows[:1].nbytes
    some = rows.reshape(-1)[:: 1 + rows.size // 8]
    return sum(map(_value_bytes, some)) // len(some) * rows[:1].size


def _value_bytes(value: object) -> int:
    if isinstance(value, bytes | str):
        return len(value) + 8
    frame_bytes = 3 * getattr(value, "width", 0) * getattr(value, "height", 0)  # if it is a frame of a video
    return int(getattr(value, "nbytes", 8 + frame_bytes))


def _require_alike(block: SourceBlock, first: SourceBlock, lengths_may_vary: bool) -> None:
    """Raise `DatasetError` unless both have the same arrays, with rows of the same shape, and of numbers or not."""
    here = f"in {block.origin}, " if block.origin else ""
    unlike = f"unlike in {first.origin or 'the first episode'}"
    if block.fields.keys() != first.fields.keys():
        name = min(block.fields.keys() ^ first.fields.keys(), key=lambda name: (name.endswith(FOLLOWING), name))
        a_or_no = "a" if name in block.fields else "no"
        if name.endswith(FOLLOWING):
            array = name.removesuffix(FOLLOWING)
            raise DatasetError(f"{here}there is {a_or_no} final observation in {array!r}, {unlike}")
        raise DatasetError(f"{here}there is {a_or_no} {name!r}, {unlike}; exclude=[{name!r}] imports the rest")
    for name, rows in block.fields.items():
        expected = first.fields[name]
        if (rows.dtype, rows.shape[1:]) == (expected.dtype, expected.shape[1:]):
            continue
        if lengths_may_vary and (holds_arrays(rows) or holds_arrays(expected)):
            continue
        first_fixed_axis = 2 if lengths_may_vary and rows.ndim == expected.ndim else 1
        is_same_shape = rows.shape[first_fixed_axis:] == expected.shape[first_fixed_axis:]
        if not is_same_shape or (rows.dtype.kind in "OU") != (expected.dtype.kind in "OU"):
            could_be_ragged = rows.shape[2:] == expected.shape[2:] or holds_arrays(rows) or holds_arrays(expected)
            hint = ", and schema= can declare a ragged field" if could_be_ragged else ""
            raise DatasetError(
                f"{here}{name!r} has rows of {rows.dtype} {rows.shape[1:]}, {unlike}, where they are {expected.dtype} "
                f"{expected.shape[1:]}; exclude=[{name!r}] imports the rest{hint}"
            )


def joined_blocks(blocks: Sequence[SourceBlock]) -> SourceBlock:
    if len(blocks) == 1:
        return blocks[0]
    fields = {name: _joined([block.fields[name] for block in blocks]) for name in blocks[0].fields}
    facts = None
    if any(block.facts is not None for block in blocks):
        facts = np.concatenate([np.full(len(one.last), None) if one.facts is None else one.facts for one in blocks])
    return SourceBlock(fields, np.concatenate([block.last for block in blocks]), facts, blocks[0].origin)


def _joined(parts: Sequence[Array]) -> Array:
    """`np.concatenate`, but rows of different shapes become ragged ones."""
    if len({part.shape[1:] for part in parts}) > 1:
        return as_objects([row for part in parts for row in part])
    return np.concatenate(parts)


def peek(items: Iterator[T]) -> tuple[T | None, Iterator[T]]:
    """The first item, and all of them again. Unlike `itertools.chain`, it frees the first once it has yielded it."""
    held = list(itertools.islice(items, 1))

    def again() -> Iterator[T]:
        while held:
            yield held.pop()
        yield from items

    return held[0] if held else None, again()


def with_next_row(blocks: Iterator[SourceBlock]) -> Iterator[tuple[SourceBlock, SourceBlock | None]]:
    """Yield each block together with the row after it, which is None at the end."""
    block = next(blocks, None)
    while block is not None:
        following = next(blocks, None)
        yield block, None if following is None else following.cut(slice(1))
        block = following


def next_values(name: str, block: SourceBlock, next_row: SourceBlock | None) -> Array:
    """A new array that has, for each row, the value of the row after it. The very last row gets its own."""
    rows = block.fields[name]
    return _joined([rows[1:], rows[-1:] if next_row is None else next_row.fields[name]])


def next_within_run(name: str, block: SourceBlock, next_row: SourceBlock | None) -> Array:
    """For each row, the value of the next one. A row that `last` marks gets its own."""
    rows = block.fields[name]
    following = next_values(name, block, None if block.last[-1] else next_row)
    if following.shape != rows.shape:  # the next block has rows of another length
        rows = _joined([rows, following])[: len(rows)]
    following[block.last] = rows[block.last]
    return following
