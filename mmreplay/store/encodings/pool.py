"""Pooled fields: their columns, and how they are read. `encoder.py` writes them.

The rows of a pool's fields are cut into frames. The frames go in a column of their own, in any encoding, and each
field's column holds only their numbers. A frame that a step shares with the one before it is not stored again.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

import numpy as np

from ..._util.arrays import INT64, Array
from ...errors import Damage, SchemaError
from ...schema.field import Field, frame_shape
from ...schema.names import BOOKKEEPING
from ..system.folder import Folder
from ..system.maps import prefetch_pages
from .codecs import encoding_of
from .column import RowReader
from .raw import Raw

MAX_FRAMES = 4096  # of one step in one pool, because a chunk may need a file, and a map, for each


def group_by_pool(fields: Mapping[str, Field]) -> dict[str, dict[str, Field]]:
    """The fields of each pool. Raises `SchemaError` if those of a pool do not fit together."""
    pools: dict[str, dict[str, Field]] = {}
    for name, field in fields.items():
        if field.pool:
            pools.setdefault(field.pool, {})[name] = field
    for pool, members in pools.items():
        frames = {name: _frame_form(field) for name, field in members.items()}
        if len(set(frames.values())) > 1:
            raise SchemaError(
                f"the fields of pool {pool!r} have the frames {frames}, expected one shape, dtype and codec"
            )
        if (count := sum(math.prod(_stack_shape(field)) for field in members.values())) > MAX_FRAMES:
            raise SchemaError(
                f"the fields {list(members)} put {count} frames for each step in pool {pool!r}, expected at most "
                f"{MAX_FRAMES}; is stack_axis the axis along which the frames are stacked?"
            )
    return pools


def _frame_form(field: Field) -> tuple[object, ...]:
    return frame_shape(field), np.dtype(field.dtype).name, field.codec, *filter(None, [field.quality])


def _stack_shape(field: Field) -> tuple[int, ...]:
    """The shape of one step's references."""
    assert field.shape is not None
    return () if field.stack_axis is None else (field.shape[field.stack_axis],)


class Pool:
    """The columns of one pool: `frames`, `ends`, and the `references` of each member."""

    def __init__(self, root: Folder, split: int, name: str, members: dict[str, Field]) -> None:
        self.name, self.members = name, members
        group, model = f"{BOOKKEEPING}/pools/{name}", next(iter(members.values()))
        counts = [math.prod(_stack_shape(field)) for field in members.values()]
        self.slices = [slice(*edges) for edges in pairwise([0, *accumulate(counts)])]
        """Which of a step's frames belong to each member."""
        self.ends = Raw(root, f"{group}/end", split, INT64)
        dtype, shape = np.dtype(model.dtype), frame_shape(model)
        self.frames = encoding_of(model)(
            root,
            f"{group}/frames",
            split,
            dtype,
            shape,
            rows_per_step=sum(counts),
            row_stops=self.ends,
            quality=model.quality,
        )
        self.references = {}
        for member, field in members.items():
            attributes = {"frames": self.frames.name, "stack_axis": field.stack_axis}
            self.references[member] = Raw(root, member, split, INT64, _stack_shape(field), attributes=attributes)

    def resolve(
        self, reader: RowReader, ids: Array, found: dict[str, Array], out: Mapping[str, Array] | None, *, cold: bool
    ) -> None:
        """In `found`, the rows at `ids`, replace this pool's references by the frames that `reader` reads."""
        references = {name: found[name] for name in self.members if name in found}
        if not references:
            return
        for name, some in references.items():
            self.require_within_chunk(name, ids, some)
        wanted = np.concatenate([some.ravel() for some in references.values()])
        if cold:
            prefetch_pages(*reader.spans(wanted, reader.ring.index(wanted)))
        frames, places = reader.take_shared(references, wanted)
        for name, at in places.items():
            field, into = self.members[name], out[name] if out else None
            found[name] = _stack(field, frames, at, into) if field.stack_axis else frames.take(at, 0, into, "clip")

    def require_within_chunk(self, name: str, ids: Array, references: Array) -> None:
        """Raise `DamageError` unless the references that the field `name` has at `ids` can be right."""
        split = self.frames.split
        chunks = (ids // split).reshape(ids.shape + (1,) * (references.ndim - ids.ndim))
        outside = references // (split * self.frames.rows_per_step) != chunks
        if outside.any():
            step = int(ids[np.nonzero(outside)[: ids.ndim]][0])
            raise self.references[name].damaged(step // split, "points outside its chunk", range(step, step + 1))

    def damage_through_frames(self, first: int, damaged: Array) -> Iterator[Damage]:
        """The other steps that use a frame of a damaged step. `damaged` is a mask of the steps from `first` on."""
        stop = first + len(damaged)
        # Step `k` stored the frames from `ends[k - 1]` up to `ends[k]`. An end that is damaged itself is cut down to
        # the next one, so that it cannot hide the frames of other steps.
        ends = np.minimum.accumulate(np.maximum(self.ends.read_range(first, stop), 0)[::-1])[::-1]
        for name, column in self.references.items():
            references = column.read_range(first, stop).reshape(len(damaged), -1)
            affected = damaged.take(ends.searchsorted(references, "right"), mode="clip").any(axis=1) & ~damaged
            for step in (first + np.flatnonzero(affected)).tolist():
                yield Damage(range(step, step + 1), name, "shares a frame with a damaged step")


def _stack(field: Field, frames: Array, references: Array, out: Array | None) -> Array:
    """The rows of a field that stacks its frames along another axis than the first."""
    assert field.shape is not None and field.stack_axis is not None
    rows = np.empty(references.shape[:-1] + field.shape, field.dtype) if out is None else out
    planes = np.moveaxis(rows, references.ndim - 1 + field.stack_axis % len(field.shape), 0)
    for at in range(len(planes)):  # one frame at a time is several times faster than one transposed copy
        planes[at] = frames.take(references[..., at], 0)
    return rows
