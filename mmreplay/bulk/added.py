"""The rows of a field that is added in place: a constant, or what a user's function gives."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Array, as_range_if_consecutive
from .._util.warn import warn
from ..batch import Batch
from ..errors import SchemaError
from ..sampling.episodes import ids_before, sum_episodes
from ..sampling.sampler import Sampler
from ..schema.field import Field
from ..schema.flags import Flags
from ..schema.inference import infer_schema
from ..schema.kinds import kind_of, step_bytes
from ..schema.meanings import find_reward
from ..schema.names import flatten, nest
from ..schema.values import as_array, conform
from ..store.meta import Meta
from .blocks import block_rows, cut_by_size
from .readable import Readable

Blocks = Iterator[tuple[Array | range, Array]]
"""Ids, and a row for each."""

_LONGEST_ROW = 16  # a longer constant whose values vary may be meant as a value for each of some steps
_FIRST_BLOCK = 64  # steps. The size of the function's rows is not known until then


def as_mutable(name: str, field: Field | None) -> Field:
    if not isinstance(field, Field | None):
        raise SchemaError(f"got field={field!r:.60} for {name!r}, expected a mmreplay.Field")
    try:
        return replace(field or Field(), mutable=True)
    except SchemaError as error:
        raise SchemaError(f"field {name!r} is added in place, and {error}; use `copy` with derive=") from None


def constant(buf: Readable, name: str, value: Any, declared: Field) -> tuple[Field, Blocks]:
    """The complete field, which has the constant as its default unless it has another, and the rows."""
    ids, row = buf.ids, as_array(name, value)
    count = len(row) if row.ndim else 1
    is_suspect = count == len(ids) or (count > _LONGEST_ROW and (row[1:] != row[:-1]).any())
    if count > 1 and is_suspect and declared.shape != row.shape:
        raise SchemaError(
            f"field {name!r} got {count} values, expected a function, or one row for all steps. For a value for "
            f"each of the {len(ids)} live steps, hidden or not, pass `lambda batch: values[batch.ids - buf.start]`. "
            f"If it is one row, pass field=Field(shape={row.shape})"
        )
    field = infer_schema({name: value}, 0, {name: declared})[name]
    row = conform(name, field, np.broadcast_to(row, field.shape or ()) if not row.ndim else row)
    if field.default is None:
        field = replace(field, default=row.flat[0] if not np.ndim(value) else row)
    size = block_rows(row.nbytes)
    rows = np.broadcast_to(row, (min(size, len(ids)), *row.shape)).copy()
    parts = (ids[first : first + size] for first in range(0, len(ids), size))
    return field, ((part, rows[: len(part)]) for part in parts)


def warn_of_new_meaning(name: str, before: Meta, schema: Mapping[str, Field]) -> None:
    """A usual name makes an added field count as a flag or as the reward, which its user may not have meant."""
    if not before.fixed:
        return
    effect = ""
    if Flags(schema, before.ends or ()).fields != Flags(before.fields, before.ends or ()).fields:
        effect = "is named as a flag, so it now counts for how episodes ended, and for where n-step sums stop"
    elif (old := find_reward(before.fields)) != (new := find_reward(schema)) and (old or before.history):
        effect = f"is named as a reward, so the store's reward has changed from {old!r} to {new!r}"
    if effect:
        history = ". What the history has stays as it is" if before.history else ""
        warn(f"field {name!r} {effect}{history}. If that is not meant, drop it, and add it under another name")


class Derived:
    """Calls a function on all live steps, hidden or not. Nothing may be added to the store meanwhile."""

    def __init__(
        self, buf: Readable, name: str, function: Callable[[Batch], Any], sources: tuple[str, ...], declared: Field
    ) -> None:
        self._buf, self._name, self._function, self._sources, self._field = buf, name, function, sources, declared
        self._is_settled = False

    def field_and_rows(self, blocks: Blocks) -> tuple[Field, Blocks]:
        """Run the function once, which settles whatever the declaration leaves open."""
        first = list(itertools.islice(blocks, 1))
        if self._buf.stop and (self._field.shape is None or self._field.dtype is None):
            raise SchemaError(
                f"field {self._name!r} has no live step to learn its form from; pass field=Field(shape, dtype)"
            )
        return self._field, itertools.chain(first, blocks)

    def _block_size(self) -> int:
        own_bytes = kind_of(self._field).row_bytes if self._is_settled else 0
        size = block_rows(step_bytes(self._buf.schema, self._sources) + own_bytes)
        return size if self._is_settled else min(size, _FIRST_BLOCK)

    def _rows(self, batch: Batch) -> Array:
        name, count = self._name, len(batch.ids)
        result = self._function(batch)
        rows = as_array(name, result)
        if rows.shape[:1] != (count,):
            came = f"{len(rows)} rows" if rows.ndim else f"{result!r:.60}"
            raise SchemaError(
                f"the function for field {name!r} gave {came} for the {count} steps from id {batch.ids[0]} on, "
                "expected a row for each"
            )
        if not self._is_settled:
            self._field, self._is_settled = infer_schema({name: rows}, 1, {name: self._field})[name], True
        try:
            return np.ascontiguousarray(conform(name, self._field, rows, (count,)))
        except SchemaError as error:
            problem = str(error).partition(". If ")[0]  # what follows is advice for `add`
            raise SchemaError(
                f"{problem}, for the steps from id {batch.ids[0]} on. The function's first rows fix what field= leaves "
                "open, so pass field=Field(shape, dtype) with a form that holds all of its rows"
            ) from None

    def by_block(self) -> Blocks:
        buf, left = self._buf, self._buf.ids
        while left:
            block = left[: self._block_size()]
            for part in cut_by_size(buf, block, self._sources):
                yield block[part], self._rows(buf.get(block[part], fields=self._sources))
            left = left[len(block) :]

    def by_episode(self, sampler: Sampler) -> Blocks:
        """Many episodes are read at once, unless their rows vary in size."""
        if not len(self._buf):
            return
        episodes = sampler.read(lambda steps: sum_episodes(steps, range(steps.start, steps.stop), {}))
        stops, schema = episodes.lengths.cumsum(), self._buf.schema
        can_share = all(kind_of(schema[name]).has_fixed_size for name in self._sources)
        lo = 0
        while lo < len(stops):
            room = self._block_size() if can_share else 0
            hi = max(lo + 1, int(stops.searchsorted(stops[lo] - episodes.lengths[lo] + room, "right")))
            lengths = episodes.lengths[lo:hi]
            ids = sampler.read(functools.partial(ids_before, lasts=episodes.last_ids[lo:hi], lengths=lengths))
            where = as_range_if_consecutive(ids)
            batches = _each_episode(self._buf.get(where, fields=self._sources), lengths)
            # A function may return the same array each time, so each result is copied at once.
            yield where, np.concatenate([self._rows(batch).copy() for batch in batches])
            lo = hi


def _each_episode(batch: Batch, lengths: Array) -> Iterator[Batch]:
    if len(lengths) == 1:
        yield batch
        return
    fields = flatten(batch)
    for lo, hi in itertools.pairwise([0, *lengths.cumsum().tolist()]):
        episode = Batch(nest({name: rows[lo:hi] for name, rows in fields.items()}))
        episode.ids = batch.ids[lo:hi].copy()
        yield episode
