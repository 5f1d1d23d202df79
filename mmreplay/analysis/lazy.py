"""A store as an xarray Dataset on Dask, read through the buffer's own path."""

import functools
import secrets
from typing import Any

import numpy as np

from .._util.optional import require
from ..buffer import Names, ReplayBuffer
from ..bulk.blocks import row_bytes
from ..errors import NotLiveError
from ..schema.field import Array, Field, flatten, select

_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 1 << 20


def _read(buf: ReplayBuffer, name: str, field: Field | None, fill: Any, edges: Array) -> Array:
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
    if np.dtype(field.dtype).kind in "fc":
        return np.nan
    return "" if field.text and fill_value is not None else fill_value


def to_xarray(buf: ReplayBuffer, fields: Names, fill_value: int | None) -> Any:
    xarray, dask, pandas = (require(module, "analysis") for module in ("xarray", "dask.array", "pandas"))
    ids, schema = buf.ids, buf.schema if buf.stop else {}
    reader = ReplayBuffer(buf.path, mode="r")  # the Dataset may outlive `buf`
    names = list(schema) if fields is None else select(schema, fields)
    # One length for all fields: xarray aligns variables best when their chunks agree.
    size = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max((row_bytes(schema[name]) for name in names), default=1)))
    starts = np.arange(ids.start, max(ids.stop, ids.start + 1), size)
    bounds = np.stack([starts, np.minimum(starts + size, ids.stop)], axis=1)

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in names else name

    def lazy(name: str, field: Field | None) -> Any:
        shape = (field and field.shape) or ()
        dtype = np.dtype(int if field is None else object if field.text else field.dtype)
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
