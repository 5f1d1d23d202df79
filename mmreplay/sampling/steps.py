"""The live steps, as selectors and views see them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import NotLiveError
from ..schema.field import Array, select
from ..schema.values import as_ids
from ..store.layout import EPISODE, INT64, LINKS, NEXT, POSITION, PREV
from ..store.reader import Reader

_FEW_HOPS = 4
FEW_LINKS = 1 << 18
"""So many links are followed at once. Longer walks go a stretch at a time, and drop the rows that have ended."""


class Steps:
    """Good for the one call that it is passed to, during which `start` and `stop` stand still."""

    rng: np.random.Generator
    """The random stream of the call."""

    def __init__(self, reader: Reader) -> None:
        self._reader: Reader = weakref.proxy(reader)
        self._path = reader.path
        self._table: Any = reader.table
        self.schema = reader.meta.fields
        """The fields, by names such as "obs/image"."""
        self.ends = reader.meta.ends or ()
        """The fields that end an episode."""
        self._selections: dict[tuple[str, ...] | None, tuple[tuple[str, ...], bool]] = {}
        self._stride = 1  # the usual distance between a stream's steps
        self._walked: tuple[Any, Any] = (None, None)  # the chains that a view last checked, for it to read next
        self._memo: dict[Any, Any] = {}  # what selectors work out, for as long as ids stand for the same steps

    @property
    def start(self) -> int:
        return self._reader.start

    @property
    def stop(self) -> int:
        return self._reader.stop

    def __len__(self) -> int:
        return self._reader.stop - self._reader.start

    def read(self, ids: Array | range, fields: Iterable[str] | None = None) -> dict[str, Array]:
        """The rows at live ids of any shape, by flat field name."""
        return self._rows(self._select(None if fields is None else tuple(fields))[0], self._require_live(ids))

    def links(self, ids: Array | range) -> dict[str, Array]:
        """For live ids: "episode" (its first id), "position" in it, and "prev", the writer's previous id or -1."""
        links = self._column(LINKS, self._require_live(ids)) if self._table else np.empty((*np.shape(ids), 3), int)
        return {"episode": links[..., EPISODE], "position": links[..., POSITION], "prev": links[..., PREV]}

    def follow(self, ids: Array, length: int, *, across_episodes: bool = False, backward: bool = False) -> Array:
        """For each of a 1-D array of live ids, that id and its writer's next ones, `length` in all.

        A row has -1 from where the episode (or, `across_episodes`, the stream) ends or is not live.
        """
        return self._follow(self._live_array(ids), length, across_episodes, backward)

    def _on_failure(self, undo: Callable[[], None]) -> None:
        """Call `undo` if this read fails, or has to be done again."""
        self._reader.undo.append(undo)

    def _live_array(self, ids: Any) -> Array:
        """`_require_live`, for a caller that needs an array. It is quicker for what it usually gets."""
        reader = self._reader
        if type(ids) is np.ndarray and ids.dtype is INT64 and ids.size and reader.busy and reader.table is self._table:
            first, last = ids.item(ids.argmin()), ids.item(ids.argmax())
            if reader.start <= first and last < reader.stop:
                return ids
        return as_ids(self._require_live(ids))

    def _require_live(self, ids: Any) -> Any:
        """Every id from outside passes here, because only the chunks of live ids are mapped."""
        reader = self._reader
        if not reader.busy or reader.table is not self._table:
            raise NotLiveError(f"these Steps of {self._path} were good only during the call that they were passed to")
        if isinstance(ids, range) and ids.step == 1:
            extremes = (ids.start, ids.stop - 1) if ids else ()
        else:
            ids = as_ids(ids)
            extremes = (ids.item(ids.argmin()), ids.item(ids.argmax())) if ids.size else ()
        for one in extremes:
            if not reader.start <= one < reader.stop:
                why = "has expired" if 0 <= one < self.start else "has not been given out"
                raise NotLiveError(f"id {one} {why}: the live ids of {self._path} are range({self.start}, {self.stop})")
        return ids

    def _select(self, fields: tuple[str, ...] | None) -> tuple[tuple[str, ...], bool]:
        """The flat names that `fields` stands for, and whether any is nested."""
        if (found := self._selections.get(fields)) is None:
            names = tuple(self.schema) if fields is None else select(self.schema, fields)
            found = self._selections[fields] = names, any("/" in name for name in names)
        return found

    def _rows(self, names: tuple[str, ...], ids: Any, out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """`read`, for ids that are known to be live."""
        if self._table is None:
            return {}
        rows: dict[str, Array]
        if isinstance(ids, range):
            rows = self._table.take_range(names, ids.start, ids.start + len(ids), out)
        elif ids.ndim:
            rows = self._table.take(names, ids, out)
        else:
            rows = {name: found[0, ...] for name, found in self._table.take(names, ids.reshape(1)).items()}
        return rows

    def _column(self, name: str, ids: Any) -> Array:
        if type(ids) is range or not ids.ndim:
            return self._rows((name,), ids)[name]
        rows: Array = self._table.take_one(name, ids)
        return rows

    def _hints(self, ids: Array) -> Array:
        """What NEXT says, which may be anything."""
        hints = self._column(NEXT, ids)
        if lost := self._reader.lost_links:
            at = np.minimum(lost[0].searchsorted(ids), len(lost[0]) - 1)
            hints = np.where(lost[0][at] == ids, lost[1][at], hints)
        return hints

    def _is_open(self, ids: Array) -> Array:
        """Whether a living writer may yet go on from these steps."""
        hints = self._hints(ids)
        if not (tokens := self._reader.tokens()):
            return np.zeros(len(ids), bool)
        return np.isin(-hints, tokens) | ((hints >= self.stop) & (hints < self._reader.frontier()))

    def _follow(self, ids: Array, length: int, across: bool, backward: bool = False) -> Array:
        """A lone writer or a vector of environments spaces its steps evenly, so guess that, and check in one read.

        Only the rows where the guess fails and the stream goes on are followed link by link.
        """
        stride = -self._stride if backward else self._stride
        chains = ids[:, None] + np.arange(0, stride * length, stride)
        (np.maximum if backward else np.minimum)(chains, self.start if backward else self.stop - 1, out=chains)
        unsure = self._check(chains, across, backward)
        if unsure.size and length > _FEW_HOPS:
            lasts = chains[unsure, np.count_nonzero(chains[unsure] >= 0, axis=1) - 1]
            unsure = unsure[self._hop(lasts, 2, across, backward)[:, 1] >= 0]
        if unsure.size:
            chains[unsure] = found = self._hop(ids[unsure], length, across, backward)
            if 2 * unsure.size > len(ids) and (linked := found[found[:, 1] >= 0]).size:
                self._stride = abs(int(linked[0, 1] - linked[0, 0]))
        return chains

    def _stretches(
        self, ids: Array, limits: Array, across: bool, backward: bool = False
    ) -> Iterator[tuple[Array, int, Array]]:
        """Follow each id for at least as many steps as `limits` says, which may be lowered meanwhile, or to its end.

        Yields the rows that are still going, how many steps they had gone, and their next ids, as `follow` gives them.
        """
        rows, gone = np.flatnonzero(limits > 0), 0
        ids = ids[rows]
        while rows.size:
            doubled = max(32, 2 * gone, (1 << 14) // rows.size)
            width = min(int(limits[rows].max()) - gone, doubled, max(_FEW_HOPS, FEW_LINKS // rows.size))
            chains = self._follow(ids, width + 1, across, backward)[:, 1:]
            yield rows, gone, chains
            gone += width
            going = (chains[:, -1] >= 0) & (limits[rows] > gone)
            rows, ids = rows[going], chains[going, -1]

    def _reach(self, ids: Array, limit: int, across: bool) -> tuple[Array, Array]:
        """How many steps follow each id, up to `limit`, and the last of them."""
        counts, lasts = np.zeros(len(ids), np.int64), ids.copy()
        for rows, _, chains in self._stretches(ids, np.full(len(ids), min(limit, len(self))), across):
            counts[rows] += np.count_nonzero(chains >= 0, axis=1)
            lasts[rows] = np.maximum(lasts[rows], chains.max(axis=1))
        return counts, lasts

    def _clip(self, ids: Array) -> Array:
        np.maximum(ids, self._reader.start, out=ids)
        return np.minimum(ids, self._reader.stop - 1, out=ids)

    def _hop(self, ids: Array, length: int, across: bool, backward: bool) -> Array:
        chains = np.empty((len(ids), length), np.int64)
        chains[:, 0] = ids
        for at in range(1, length):
            chains[:, at] = ids = self._clip(self._column(LINKS, ids)[:, PREV] if backward else self._hints(ids))
        self._check(chains, across, backward)
        return chains

    def _check(self, chains: Array, across: bool, backward: bool) -> Array:
        """Put -1 in each row from the first pair on that PREV, which has a checksum, does not bear out.

        Returns the rows that were cut for that reason, and not because their episode ended.
        """
        later, earlier = (chains[:, :-1], chains[:, 1:]) if backward else (chains[:, 1:], chains[:, :-1])
        links = self._column(LINKS, np.ascontiguousarray(later))
        astray = links[..., PREV] != earlier
        broken = astray if across else astray | (links[..., POSITION] == 0)
        breaks: Array = broken.ravel().nonzero()[0]
        if not breaks.size:
            return breaks
        chains[:, 1:][np.logical_or.accumulate(broken, axis=1)] = -1
        if not astray.any():
            return breaks[:0]
        rows: Array = np.flatnonzero(astray[np.arange(len(chains)), broken.argmax(axis=1)])
        return rows
