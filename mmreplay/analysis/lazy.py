"""A store as an xarray Dataset of lazy Dask arrays. They read through a buffer, so every encoding works."""

import contextlib
import functools
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.optional import require
from ..bulk.blocks import cut_by_size, read_block, true_sizes
from ..bulk.readable import Readable
from ..errors import NotLiveError
from ..schema.field import Field, is_float
from ..schema.kinds import kind_of
from ..schema.names import Names, select, unused_name
from ..schema.ragged import as_objects

# The limits on the size of one Dask chunk.
_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 1 << 20
_SIZE_PROBES = 256
_LINK_FIELD = Field((), np.int64)


# A pickled Dataset refers to this function, so its name and its parameters must stay as they are.
def _read(buf: Readable, name: str, field: Field | None, fill: Any, edges: Array) -> Array:
    """Read one Dask chunk of the field `name`, or of the link `name` if `field` is None.

    `edges` has the chunk's first id and the id after its last. Steps that have expired get the value `fill`, or raise
    `NotLiveError` if that is None.
    """
    start, stop = edges.ravel().tolist()
    while True:
        live = range(min(max(start, buf.start), stop), stop)
        expired = live.start - start
        if expired and fill is None:
            raise NotLiveError(
                f"ids {start} to {live.start - 1} of {name!r} have expired: pass fill_value=, or use a snapshot"
            )
        try:
            rows = buf.links(live)[name] if field is None else _rows(buf, name, live)
        except NotLiveError:
            if buf.start > live.start:  # more steps expired before they could be read
                continue
            raise
        if not expired:
            return rows
        return np.concatenate([np.full((expired, *rows.shape[1:]), fill, rows.dtype), rows])


def _rows(buf: Readable, name: str, ids: range) -> Array:
    if not buf.schema[name].ragged:
        return read_block(buf, ids, [name])[name]
    parts = (read_block(buf, ids[part], [name])[name] for part in cut_by_size(buf, ids, [name]))
    return as_objects([row.copy() for rows in parts for row in rows])  # the copies let go of the padding


def _fill_for_expired(field: Field | None, fill_value: int | None) -> Any:
    """The value that stands for an expired step in a field, or in a link if `field` is None. None means to raise."""
    if field is None:
        return -1
    kind = kind_of(field)
    if is_float(kind.dtype) or kind.dtype.kind == "c":
        return np.nan
    if fill_value is None:
        return None
    return fill_value if kind.is_real else kind.blank


def _widest_row(buf: Readable, ids: range, names: Sequence[str]) -> int:
    """The bytes of a row of the largest field. For a field whose rows vary in size, it is the mean of a few rows."""
    schema = buf.schema
    sizes = [kind_of(schema[name]).row_bytes for name in names]
    with contextlib.suppress(NotLiveError):
        probes = ids[:: -max(1, len(ids) // _SIZE_PROBES)][:_SIZE_PROBES]
        sizes += [int(some.mean()) for some in true_sizes(buf, probes, names).values() if some.size]
    return max(sizes, default=1)


def _chunk_bounds(ids: range, row_bytes: int) -> Array:
    """The start and the stop of each Dask chunk, a row for each. With no ids there is one empty chunk."""
    length = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // row_bytes))
    starts = np.arange(ids.start, max(ids.stop, ids.start + 1), length)
    return np.stack([starts, np.minimum(starts + length, ids.stop)], axis=1)


def to_xarray(buf: Readable, reader: Readable, fields: Names, fill_value: int | None) -> Any:
    """A Dataset of the steps that are live in `buf` now.

    They are read only when they are computed, through `reader`, which is a second buffer on the same store.
    """
    xarray, dask, pandas = (require(module, "analysis") for module in ("xarray", "dask.array", "pandas"))
    ids = buf.ids
    schema = buf.schema if buf.stop else {}  # before the first step, a field may have no shape or dtype yet
    names = list(schema) if fields is None else select(schema, fields)
    # All fields get the same chunks, because xarray aligns variables best when their chunks agree.
    bounds = _chunk_bounds(ids, _widest_row(buf, ids, names))
    chunk_lengths = tuple((bounds[:, 1] - bounds[:, 0]).tolist())

    unique = functools.partial(unused_name, taken=names)  # for dimensions and coordinates

    def variable(name: str, field: Field | None) -> tuple[tuple[str, ...], Any]:
        """The dimensions and the Dask array of a field, or of a link if `field` is None."""
        kind = kind_of(field or _LINK_FIELD)
        row_axes = len(kind.shape)
        edges = dask.from_array(bounds.ravel(), chunks=2)  # each block is the start and the stop of one chunk
        rows = edges.map_blocks(
            functools.partial(_read, reader, name, field, _fill_for_expired(field, fill_value)),
            chunks=(chunk_lengths, *((length,) for length in kind.shape)),
            new_axis=list(range(1, row_axes + 1)) or None,
            meta=np.empty((0,) * (row_axes + 1), kind.dtype),
            name=f"mmreplay-{secrets.token_hex(8)}",  # Dask caches by name, and a store's steps can change
        )
        row_dims = [unique(f"{name.replace('/', '.')}_dim{axis}") for axis in range(row_axes)]
        return (unique("step"), *row_dims), rows

    coords: dict[str, Any] = {unique(link): variable(link, None) for link in ("episode", "position")}
    coords[unique("step")] = pandas.RangeIndex(ids.start, ids.stop)
    return xarray.Dataset({name: variable(name, schema[name]) for name in names}, coords, dict(buf.attrs))
