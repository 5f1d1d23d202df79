"""Reading the rows of any field at any live ids, whatever their encoding, and whether or not they are cached."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .. import kernel
from .._util.arrays import Array, distinct
from .encodings.column import Column, RowReader
from .encodings.raw import RawReader
from .encodings.ring import Ring
from .layout import LINKS, NEXT, Layout
from .meta import Meta
from .system.folder import Folder
from .system.machine import blocks_read
from .system.maps import prefetch_pages

_WARM_AFTER = 8  # after so many reads without disk traffic, the store counts as cached
_CHECK_EVERY = 8  # a cached store is checked for disk traffic once in so many reads
_SMALL_ROW = 64
_MOST_SLOTS = 4096


class Columns:
    """A reader for each column of a store. With `writable`, only for the mutable ones, which it can also change.

    While the store seems not to be cached, it asks Linux for all of a batch's pages before it touches any.

    It is not safe for two threads at once, nor after an exception in `move`.
    """

    def __init__(self, root: Folder, meta: Meta, *, writable: bool = False, mapped: bool = True) -> None:
        self.layout = Layout(root, meta)
        self._writable, self._mapped = writable, mapped
        self._cold_reads_left, self._reads_unchecked = _WARM_AFTER, 0
        self._arrange(64 if meta.capacity is None else min(meta.capacity // self.layout.split + 2, _MOST_SLOTS))

    def _arrange(self, slots: int) -> None:
        """Make new readers, with room for this many chunks."""
        layout = self.layout
        sizes = {column.rows_per_step for column in layout.columns}
        self._rings = {size: Ring(layout.split, slots * size) for size in sizes}
        self._ring = self._rings[1]
        self._readers: dict[str, RowReader] = {
            column.name: column.reader(self._rings[column.rows_per_step], writable=self._writable, mapped=self._mapped)
            for column in layout.columns
            if column.mutable or not self._writable
        }
        self._raw = {name: reader for name, reader in self._readers.items() if isinstance(reader, RawReader)}
        self._forms = {name: (raw, raw.column.shape, raw.column.dtype) for name, raw in self._raw.items()}
        self._pooled = {name for pool in layout.pools for name in pool.members}
        self._small = {
            name: reader
            for name, reader in self._raw.items()
            if reader.column.row_bytes <= _SMALL_ROW and name not in self._pooled
        }

    def move(self, start: int, stop: int) -> None:
        """Follow the live ids."""
        split = self.layout.split
        first, after = start // split, -(-stop // split)
        if first == self._ring.chunks.start and after == self._ring.chunks.stop:
            return
        if after - first > self._ring.slots:
            self._arrange(2 * (after - first))
        some_expired = first > self._ring.chunks.start
        for size, ring in self._rings.items():
            ring.move(range(first * size, after * size))
        if some_expired:
            for reader in self._readers.values():
                reader.expire()

    # The caller of the methods below has made sure that the ids are live.

    def read(
        self, names: Sequence[str], ids: Array | range, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """The rows at an array of ids of any shape, or at a range with a step of 1. `out` may or may not be used."""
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

    def take(
        self,
        names: Sequence[str],
        ids: Array,
        out: Mapping[str, Array] | None = None,
        lengths: dict[str, Array] | None = None,
    ) -> dict[str, Array]:
        """`read`, for an array with at least one axis.

        With `lengths`, ragged rows may come padded, if that is quicker. Their lengths are then put there.
        """
        if not self._cold_reads_left and self._reads_unchecked < _CHECK_EVERY:
            self._reads_unchecked += 1
            return self._take(names, ids, out, lengths)
        before = blocks_read()
        if self._cold_reads_left and names:
            index = self._ring.index(ids)
            prefetch_pages(*np.concatenate([self._readers[name].spans(ids, index) for name in names], axis=1))
        found = self._take(names, ids, out, lengths)
        self._cold_reads_left = _WARM_AFTER if blocks_read() > before else max(0, self._cold_reads_left - 1)
        self._reads_unchecked = 0
        return found

    def _take(
        self, names: Sequence[str], ids: Array, out: Mapping[str, Array] | None, lengths: dict[str, Array] | None
    ) -> dict[str, Array]:
        pooled = self._pooled
        # The C kernel keeps the GIL for its first few page faults, so it is not for a store that is known to be cold.
        found = self._gather(names, ids, out) if kernel.native and not self._cold_reads_left else None
        if found is None:
            found, readers, index = {}, self._readers, self._ring.index(ids)
            for name in names:
                if lengths is not None and (padded := readers[name].take_padded(ids)):
                    found[name], lengths[name] = padded
                else:
                    found[name] = readers[name].take(ids, index, out[name] if out and name not in pooled else None)
        if pooled and not pooled.isdisjoint(names):
            self._resolve_pools(ids, found, out, cold=self._cold_reads_left > 0)
        return found

    def _gather(self, names: Sequence[str], ids: Array, out: Mapping[str, Array] | None) -> dict[str, Array] | None:
        """Read all columns in one call to the kernel. It is None unless they are all raw, and mapped at these ids."""
        found, maps, leading, empty = {}, [], ids.shape, np.empty
        for name in names:
            if name not in self._forms:
                return None
            reader, shape, dtype = self._forms[name]
            if reader.maps is None:
                return None
            found[name] = out[name] if out and name not in self._pooled else empty(leading + shape, dtype)
            maps.append(reader.maps)
        return found if kernel.native.gather(self._ring.form, ids, tuple(maps), tuple(found.values())) else None

    def take_one(self, name: str, ids: Array) -> Array:
        """`take`, for one column. For small rows of a cached store, it skips the check for a cold cache."""
        if not self._cold_reads_left and (reader := self._small.get(name)):
            return reader.take_any(ids)
        return self.take((name,), ids)[name]

    def follow(
        self, ids: Array, length: int, start: int, stop: int, across_episodes: bool, backward: bool
    ) -> Array | None:
        """`Steps.follow` by the kernel, given the live ids. It is None if the links are not cached and mapped."""
        if self._cold_reads_left:
            return None
        ring, links, next_ids = self._ring.form, self._raw[LINKS].maps, self._raw[NEXT].maps
        chains = np.empty((len(ids), length), np.int64)
        if kernel.native.follow(ring, links, next_ids, start, stop, ids, chains, across_episodes, backward):
            return chains
        if not backward:
            self._raw[NEXT].try_to_map(ids)  # for the next call, since the twin may not need these files
        return None

    def take_range(
        self, names: Sequence[str], lo: int, hi: int, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """`read`, for the ids `[lo, hi)`."""
        found = {}
        for name in names:
            into = out[name] if out and name not in self._pooled and out[name].flags.c_contiguous else None
            found[name] = self.layout.stepped[name].read_range(lo, hi, into)
        if not self._pooled.isdisjoint(names):
            self._resolve_pools(np.arange(lo, hi), found, out, cold=True)
        return found

    def read_files(self, name: str, ids: Array) -> Array:
        """The files that a JPEG field's rows are stored as, with a last axis for the frames if it stacks them."""
        return self._for_each_stored_row(name, ids, lambda column, rows: column.read_files(rows))

    def plain_sizes(self, name: str, ids: Array) -> Array:
        """The size of each row of a field whose rows vary in size."""
        return self._for_each_stored_row(name, ids, lambda column, rows: column.plain_sizes(rows))

    def _for_each_stored_row(self, name: str, ids: Array, find: Callable[[Column, Array], Array]) -> Array:
        """`find` is given the column that holds the field's rows or frames, and their distinct numbers in order."""
        shape, ids = ids.shape, ids.ravel()
        column, rows = self.layout.stepped[name], ids
        for pool in self.layout.pools:
            if name in pool.members:
                column, rows = pool.frames, self._readers[name].take(ids, self._ring.index(ids))
                pool.require_within_chunk(name, ids, rows)
        wanted = distinct(rows)
        return find(column, wanted)[wanted.searchsorted(rows)].reshape(shape + rows.shape[1:])

    def _resolve_pools(
        self, ids: Array, found: dict[str, Array], out: Mapping[str, Array] | None, *, cold: bool
    ) -> None:
        for pool in self.layout.pools:
            pool.resolve(self._readers[pool.frames.name], ids, found, out, cold=cold)

    # Mutable columns are always raw.

    def take_groups(self, name: str, groups: Array, size: int) -> Array:
        """See `RawReader.take_groups`."""
        return self._raw[name].take_groups(groups, size)

    def put(self, ids: Array, values: Mapping[str, Array]) -> None:
        for name, rows in values.items():
            self._raw[name].put(ids, rows)
