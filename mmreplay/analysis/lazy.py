"""A store as an xarray Dataset on Dask, read through the buffer's own path."""

import functools
import secrets
from typing import Any

import numpy as np

from .._util.optional import require
from ..bulk.readable import Readable
from ..errors import NotLiveError
from ..schema.field import Array, Field, Names, flatten, select
from ..schema.kinds import kind_of

_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 1 << 20
_LINK = Field((), np.int64)


def _read(buf: Readable, name: str, field: Field | None, fill: Any, edges: Array) -> Array:
    """The rows of a field, or with no `field` of a link, from the first of `edges` to the last."""
    lo, hi = edges.ravel().tolist()
    while True:
        ids = range(min(max(lo, buf.start), hi), hi)
        if ids.start > lo and fill is None:
            raise NotLiveError(
                f"ids {lo} to {ids.start - 1} of {name!r} have expired: pass fill_value=, or use a snapshot"
            )
        try:
            rows: Array = flatten(buf.get(ids, fields=name))[name] if field else buf.links(ids)[name]
        except NotLiveError:
            if buf.start <= ids.start:
                raise
        else:
            if ids.start == lo:
                return rows
            return np.concatenate([np.full((ids.start - lo, *rows.shape[1:]), fill, rows.dtype), rows])


def _fill(field: Field | None, fill_value: int | None) -> Any:
    if field is None:
        return -1
    kind = kind_of(field)
    if kind.dtype.kind in "fc":
        return np.nan
    return fill_value if kind.is_real or fill_value is None else kind.blank


def to_xarray(buf: Readable, reader: Readable, fields: Names, fill_value: int | None) -> Any:
    """The steps that are live in `buf`. They are read when they are computed, through `reader`, a second handle."""
    xarray, dask, pandas = (require(module, "analysis") for module in ("xarray", "dask.array", "pandas"))
    ids, schema = buf.ids, buf.schema if buf.stop else {}
    names = list(schema) if fields is None else select(schema, fields)
    # One length for all fields: xarray aligns variables best when their chunks agree.
    widest = max((kind_of(schema[name]).row_bytes for name in names), default=1)
    size = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // widest))
    starts = np.arange(ids.start, max(ids.stop, ids.start + 1), size)
    bounds = np.stack([starts, np.minimum(starts + size, ids.stop)], axis=1)

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in names else name

    def lazy(name: str, field: Field | None) -> Any:
        kind = kind_of(field or _LINK)
        shape, dtype = kind.shape, kind.dtype
        edges = dask.from_array(bounds.ravel(), chunks=2)
        rows = edges.map_blocks(
            functools.partial(_read, reader, name, field, _fill(field, fill_value)),
            chunks=(tuple(np.diff(bounds)[:, 0].tolist()), *((length,) for length in shape)),
            new_axis=list(range(1, len(shape) + 1)) or None,
            meta=np.empty((0,) * (len(shape) + 1), dtype),
            name=f"mmreplay-{secrets.token_hex(8)}",
        )
        return (unused("step"), *(unused(f"{name.replace('/', '.')}_dim{at}") for at in range(len(shape)))), rows

    coords = {unused(link): lazy(link, None) for link in ("episode", "position")}
    coords[unused("step")] = pandas.RangeIndex(ids.start, ids.stop)
    return xarray.Dataset({name: lazy(name, schema[name]) for name in names}, coords, dict(buf.attrs))
