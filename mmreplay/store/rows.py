"""Rows of any field at any live ids, whatever the encoding, and whether or not they are cached."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..schema.field import Array
from .encodings import indexed as shard
from .encodings import raw
from .encodings.indexed import ShardRows
from .encodings.pool import stack
from .encodings.raw import RawRows, Ring
from .layout import Layout, Pool
from .meta import Meta
from .system.folder import Folder
from .system.maps import announce, blocks_read

_PATIENCE = 8  # reads without disk traffic, after which the store counts as cached; and reads between two checks
_MOST_SLOTS = 4096


class Table:
    """The maps of one layout. Not safe for two threads at once, nor after an exception in `move`."""

    def __init__(self, root: Folder, meta: Meta, *, writable: bool = False, mapped: bool = True) -> None:
        self.layout = layout = Layout(root, meta)
        self._writable, self._mapped = writable, mapped
        self._pooled = {name: pool for pool in layout.pools for name in pool.members}
        self._cold, self._unchecked = _PATIENCE, 0
        self._arrange(64 if meta.capacity is None else min(meta.capacity // layout.split + 2, _MOST_SLOTS))

    def _arrange(self, slots: int) -> None:
        split = self.layout.split
        self.ring = Ring(split, slots)
        self._rings = {pool.frames.name: Ring(split, slots * pool.frames.width) for pool in self.layout.pools}
        self.raw: dict[str, RawRows] = {}
        self._shards: dict[str, ShardRows] = {}
        for column in self.layout.columns:
            ring = self._rings.get(column.name, self.ring)
            if column.sharded:
                self._shards[column.name] = ShardRows(column, ring, mapped=self._mapped)
            elif column.mutable or not self._writable:
                self.raw[column.name] = RawRows(column, ring, writable=self._writable, mapped=self._mapped)
        self._plain = {name: rows for name, rows in self.raw.items() if name not in self._pooled}

    def move(self, start: int, stop: int) -> None:
        """Follow the live ids."""
        split = self.layout.split
        first, after = start // split, -(-stop // split)
        if first == self.ring.live.start and after == self.ring.live.stop:
            return
        if after - first > self.ring.slots:
            self._arrange(2 * (after - first))
        expired = first > self.ring.live.start
        self.ring.live = range(first, after)
        for pool in self.layout.pools:
            self._rings[pool.frames.name].live = range(first * pool.frames.width, after * pool.frames.width)
        if expired:
            for rows in self.raw.values():
                rows.expire()
            for shards in self._shards.values():
                shards.expire()

    def read(
        self, names: Sequence[str], ids: Array | range, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """The rows at live ids: an array of any shape, or a range with a step of 1. `out` may or may not be used."""
        if isinstance(ids, range):
            return self.take_range(names, ids.start, ids.start + len(ids), out)
        if ids.ndim:
            return self.take(names, ids, out)
        return {name: rows[0, ...] for name, rows in self.take(names, ids.reshape(1)).items()}

    def read_one(self, name: str, ids: Array | range) -> Array:
        """`read`, for one column."""
        if isinstance(ids, range) or not ids.ndim:
            return self.read((name,), ids)[name]
        return self.take_one(name, ids)

    def take(self, names: Sequence[str], ids: Array, out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """The rows at `ids`, which the caller has made sure are live."""
        index = self.ring.index(ids)
        if not self._cold and self._unchecked < _PATIENCE:
            self._unchecked += 1
            return self._take(names, ids, index, out)
        before = blocks_read()
        if self._cold and (spans := [self.raw[name].spans(ids, index) for name in names if name in self.raw]):
            announce(*np.concatenate(spans, axis=1))
        found = self._take(names, ids, index, out)
        self._cold = _PATIENCE if blocks_read() > before else max(0, self._cold - 1)
        self._unchecked = 0
        return found

    def _take(
        self, names: Sequence[str], ids: Array, index: Array, out: Mapping[str, Array] | None
    ) -> dict[str, Array]:
        found, pools = {}, []
        for name in names:
            if rows := self._plain.get(name):
                found[name] = rows.take(ids, index, out[name] if out else None)
            elif pool := self._pooled.get(name):
                found[name] = self.raw[name].take(ids, index)
                pools.append(pool)
            else:
                found[name] = self._shards[name].take(ids, cold=self._cold > 0)
                if out:
                    out[name][...] = found[name]
                    found[name] = out[name]
        for pool in dict.fromkeys(pools) if pools else ():
            self._resolve(pool, ids, found, out)
        return found

    def take_one(self, name: str, ids: Array) -> Array:
        """`take` for one column. While the store is cached, it skips the check for a cold cache."""
        if not self._cold and (rows := self._plain.get(name)):
            return rows.take(ids, self.ring.index(ids))
        return self.take((name,), ids)[name]

    def take_range(
        self, names: Sequence[str], lo: int, hi: int, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Consecutive rows. Those that can be read straight into `out` are."""
        found = {}
        for name in names:
            column = self.layout.stepped[name]
            if column.sharded:
                found[name] = shard.read_range(column, lo, hi)
            else:
                into = out[name] if out and name in self._plain and out[name].flags.c_contiguous else None
                found[name] = raw.read_range(column, lo, hi, into)
        for pool in self.layout.pools:
            if not pool.members.keys().isdisjoint(names):
                self._resolve(pool, np.arange(lo, hi), found, out, cold=True)
        return found

    def _resolve(
        self, pool: Pool, ids: Array, found: dict[str, Array], out: Mapping[str, Array] | None, *, cold: bool = False
    ) -> None:
        """Replace the references in `found` by their frames. A frame that several rows share is decoded once."""
        column, split, cold = pool.frames, self.layout.split, cold or self._cold > 0
        refs = {name: found[name] for name in pool.members if name in found}
        for name, some in refs.items():
            chunks = (ids // split).reshape(ids.shape + (1,) * (some.ndim - ids.ndim))
            if (astray := some // (split * column.width) != chunks).any():
                i = int(ids[np.nonzero(astray)[: ids.ndim]][0])
                raise self.layout.stepped[name].damaged(i // split, "points outside its chunk", range(i, i + 1))
        wanted = np.concatenate([some.ravel() for some in refs.values()])
        if column.sharded:
            wanted = np.unique(wanted)
            frames = self._shards[column.name].take(wanted, cold=cold)
            places = {name: wanted.searchsorted(some) for name, some in refs.items()}
        else:
            rows = self.raw[column.name]
            if cold:
                announce(*rows.spans(wanted, rows.ring.index(wanted)))
            frames, places = rows.locate(refs, wanted)
        for name, at in places.items():
            field, into = pool.members[name], out[name] if out else None
            found[name] = stack(field, frames, at, into) if field.stack_axis else frames.take(at, 0, into, "clip")
