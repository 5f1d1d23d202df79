"""The live steps, as selectors and views see them."""

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn, TypeVar

import numpy as np

from .. import kernel
from .._util.arrays import INT64, Array
from ..errors import NotLiveError
from ..kernel.append import EPISODE, POSITION, PREV
from ..kernel.arrays import bounds
from ..kernel.tree import FANOUT
from ..schema.jpeg import JPEG
from ..schema.kinds import kind_of
from ..schema.names import select
from ..schema.values import as_ids
from ..store.layout import LINKS, PRIORITY
from ..store.reader import Reader
from ..store.rows import Columns
from .links import Links

T = TypeVar("T")

GROUP = FANOUT
"""The number of ids in a group of `Steps.priority_groups`."""
_CACHED = 64


class Steps:
    """The live steps of a store, as a selector or a view is given them.

    It is valid only during that call, and `start` and `stop` do not move meanwhile. Every method that takes ids raises
    `NotLiveError` if one of them is not live, or if the call is over. The built-in selectors and views use nothing but
    what is listed here.

    Attributes
    ----------
    path : str
        The store's folder.
    capacity : int or None
        The most steps that can be live at once.
    schema : dict of Field
        The fields, by flat names such as "obs/image".
    ends : tuple of str
        The fields that end an episode.
    rng : numpy.random.Generator
        The random stream of the call.
    """

    rng: np.random.Generator

    def __init__(self, reader: Reader) -> None:
        self._reader = reader  # a weak proxy, since a forked child must be able to drop its parent's maps
        self._generation = reader.generation
        self.path, self.capacity = reader.path, reader.meta.capacity
        self.schema, self.ends = reader.meta.fields, reader.meta.ends or ()
        self._links = Links(self._reader)
        self._names: dict[tuple[str, ...] | None, tuple[str, ...]] = {None: tuple(self.schema)}
        self._cache: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    @property
    def start(self) -> int:
        """The oldest live id."""
        return self._reader.start

    @property
    def stop(self) -> int:
        """The id after the newest."""
        return self._reader.stop

    def __len__(self) -> int:
        return self._reader.stop - self._reader.start

    # Rows and links

    def read(self, ids: Array | range, fields: Iterable[str] | None = None, *, decode: bool = True) -> dict[str, Array]:
        """Read rows.

        Parameters
        ----------
        ids : array of int or range
            Live ids, in any shape. A range is read fastest.
        fields : iterable of str, optional
            The fields or groups to read. By default, all.
        decode : bool
            If false, a JPEG field gives an object array of its files, with a last axis for the frames of a stack.

        Returns
        -------
        dict of ndarray
            New arrays by flat field name, whose leading axes are those of `ids`. A ragged field gives an object array
            with an array for each row. Those that a view returns are padded afterwards.
        """
        asked = fields if fields is None or type(fields) is tuple else tuple(fields)
        names = self._names.get(asked)
        if names is None:
            names = self._names[asked] = select(self.schema, asked or ())
        ids, columns = self._check(ids)
        if columns is None:
            return {}
        if not decode:
            files = [name for name in names if self.schema[name].codec == JPEG]
            rows = columns.read([name for name in names if name not in files], ids)
            return {name: rows[name] if name in rows else columns.read_files(name, as_ids(ids)) for name in names}
        return {names[0]: columns.read_one(names[0], ids)} if len(names) == 1 else columns.read(names, ids)

    def sizes(self, ids: Array | range, fields: Iterable[str] | None = None) -> dict[str, Array]:
        """Find out how much memory rows would take, without decoding them.

        Parameters
        ----------
        ids : array of int or range
            Live ids, in any shape.
        fields : iterable of str, optional
            The fields or groups. By default, all.

        Returns
        -------
        dict of ndarray
            By flat field name, the bytes of each row. For text, bytes and ragged rows, a few more are counted.
        """
        ids, columns = self._check(as_ids(ids))
        sizes: dict[str, Array] = {}
        if columns is not None:
            for name in self.schema if fields is None else select(self.schema, fields):
                kind = kind_of(self.schema[name])
                sizes[name] = (
                    np.full(ids.shape, kind.row_bytes) if kind.has_fixed_size else columns.plain_sizes(name, ids)
                )
        return sizes

    def links(self, ids: Array | range) -> dict[str, Array]:
        """Find where steps lie in their episodes.

        Parameters
        ----------
        ids : array of int or range
            Live ids, in any shape.

        Returns
        -------
        dict of ndarray
            "episode" is the id of the episode's first step, "position" counts from 0 within the episode, and "prev" is
            the id of the same writer's previous step, or -1.
        """
        ids, columns = self._check(ids)
        links = np.empty((*np.shape(ids), 3), int) if columns is None else columns.read_one(LINKS, ids)
        return {"episode": links[..., EPISODE], "position": links[..., POSITION], "prev": links[..., PREV]}

    def follow(self, ids: Array, length: int, *, across_episodes: bool = False, backward: bool = False) -> Array:
        """Follow the streams of some steps.

        Parameters
        ----------
        ids : array of int
            Live ids, in one axis.
        length : int
            How many ids to give for each, itself included.
        across_episodes : bool
            Whether to go on into the same writer's next episode.
        backward : bool
            Whether to go to earlier steps.

        Returns
        -------
        ndarray
            Of shape `(len(ids), length)`. A row has -1 from where its episode or stream ends, or is not live.
        """
        ids, columns = self._check(ids)
        if columns is None:
            return np.empty((0, length), np.int64)
        return self._links.follow(
            columns, as_ids(ids) if type(ids) is range else ids, length, across_episodes, backward
        )

    def next_ids(self, ids: Array) -> Array:
        """Look up the hints that `follow` starts from. It is quick, but only `follow` confirms them.

        Parameters
        ----------
        ids : array of int
            Live ids, in one axis.

        Returns
        -------
        ndarray
            The id of the same writer's next step. It is -1 if that step is yet to come, and 0 if it is yet to come and
            the writer has ended the episode with `end_episode`.
        """
        hints = self._hints(ids)
        return np.where((hints < 0) | (hints >= self.stop), -1, hints)

    def is_open(self, ids: Array, *, across_episodes: bool = False) -> Array:
        """Find the steps from which a running writer may still go on.

        Parameters
        ----------
        ids : array of int
            Live ids, in one axis.
        across_episodes : bool
            Whether to count a step after which `end_episode` was called. The store then no longer knows whose step it
            is, so it counts while any writer is running.

        Returns
        -------
        ndarray
            A bool for each id.
        """
        tokens = self._require_current().tokens()  # first, so that the hints of a writer who is gone are its last
        hints = self._hints(ids)
        is_newest = np.isin(-hints, tokens)  # a negative hint -T marks the newest step of the writer whose token is T
        is_going_on: Array = (hints >= self.stop) & (hints < self._reader.frontier(has_writers=bool(tokens)))
        if across_episodes and tokens:
            is_going_on |= hints == 0
        return is_newest | is_going_on

    def _hints(self, ids: Array) -> Array:
        ids, columns = self._check(as_ids(ids))
        return ids if columns is None else self._links.hints(columns, ids)

    # Priorities

    def priorities(self, ids: Array | range) -> Array:
        """Read the stored priorities.

        Parameters
        ----------
        ids : array of int or range
            Live ids, in any shape.

        Returns
        -------
        ndarray
            A float32 for each id. They have no checksum, so after a power cut one may be negative or not finite.
        """
        ids, columns = self._check(ids)
        return np.empty(np.shape(ids), np.float32) if columns is None else columns.read_one(PRIORITY, ids)

    def priority_groups(self, groups: Array) -> Array:
        """Read the stored priorities 16 at a time, which is several times as fast as `priorities`.

        Parameters
        ----------
        groups : array of int
            Group numbers, in one axis. Group `g` has the ids from `16 * g` to `16 * g + 15`. Any number is allowed.

        Returns
        -------
        ndarray
            Of shape `(len(groups), 16)`. The value for an id that is not live has no meaning.
        """
        reader = self._require_current()
        groups, columns, start, stop = as_ids(groups), reader.columns, reader.start, reader.stop
        if columns is None or start == stop or not groups.size:
            return np.zeros((len(groups), GROUP), np.float32)
        oldest, newest, (least, most) = start // GROUP, (stop - 1) // GROUP, bounds(groups)
        if least < oldest or most > newest:  # on a full tmpfs, even reading a row that was never written gives SIGBUS
            groups = np.minimum(np.maximum(groups, oldest), newest)
        return columns.take_groups(PRIORITY, groups, GROUP)

    def changed_priorities(self, since: int) -> tuple[int, Array | None]:
        """Find the steps whose priorities any process has set.

        Parameters
        ----------
        since : int
            The count that an earlier call returned, or 0.

        Returns
        -------
        count : int
            What to pass next time.
        ids : ndarray or None
            The ids set since then, of which some may repeat or not be live. None if there were too many to remember.
        """
        return self._require_current().page.updates.reprioritized_since(since)

    # State that outlasts the call

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keep a value between calls, for as long as ids stand for the same steps.

        A `clear` or a `restore` empties the cache. It holds the 64 values that were used last.

        Parameters
        ----------
        key : hashable
            The name of the value. Put your own class in it, so that it clashes with no other.
        make : callable
            Called with no arguments to make the value, if the cache does not have it.

        Returns
        -------
        object
            The value.
        """
        cache = self._cache
        value: T
        try:
            value = cache[key]
        except KeyError:
            pass
        else:
            cache.move_to_end(key)
            return value
        value = cache[key] = make()
        if len(cache) > _CACHED:
            cache.popitem(last=False)
        return value

    def on_failure(self, undo: Callable[[], None]) -> None:
        """Take back a change of state if this call raises, or has to be run again.

        Parameters
        ----------
        undo : callable
            Called with no arguments in that case.
        """
        self._require_current().undo.append(undo)

    # Checks

    def require_live(self, ids: Array | range) -> None:
        """Raise `NotLiveError` unless all of the ids are live.

        Parameters
        ----------
        ids : array of int or range
            Ids, in any shape.
        """
        self._check(ids)

    def _check(self, ids: Any) -> tuple[Any, Columns | None]:
        """Every id from outside passes here, because only the chunks of live ids are mapped.

        Returns the ids as an int64 array or a range with a step of 1, and the columns, which are None in a new store.
        """
        reader = self._reader
        if not reader.busy or reader.generation is not self._generation:
            self._require_current()
        if type(ids) is not np.ndarray or ids.dtype is not INT64:
            if isinstance(ids, range) and ids.step == 1:
                if ids and not (reader.start <= ids.start and ids.stop <= reader.stop):
                    self._refuse(ids.start, ids.stop - 1)
                return ids, reader.columns
            ids = as_ids(ids)
        if ids.size:  # this is `bounds`, without the call
            found = kernel.native and kernel.native.bounds(ids)
            least, most = found or (ids.item(ids.argmin()), ids.item(ids.argmax()))
            if least < reader.start or most >= reader.stop:
                self._refuse(least, most)
        return ids, reader.columns

    def _require_current(self) -> Reader:
        reader = self._reader
        if not reader.busy or reader.generation is not self._generation:
            raise NotLiveError(f"these Steps of {self.path} were good only during the call that they were passed to")
        return reader

    def _refuse(self, least: int, most: int) -> NoReturn:
        wrong = most if self.start <= least < self.stop else least
        why = "has expired" if 0 <= wrong < self.start else "has not been given out"
        raise NotLiveError(f"id {wrong} {why}: the live ids of {self.path} are range({self.start}, {self.stop})")


def reader_of(steps: Steps) -> Reader:
    """The store behind the steps, for what keeps files in it or waits for it to change."""
    return steps._require_current()
