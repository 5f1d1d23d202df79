"""The replay buffer."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
import numpy.typing as npt

from ._util.optional import require
from ._util.paths import absolute
from ._util.prefetch import Prefetcher, batches
from ._util.progress import bar
from ._util.seeds import Seeds
from .analysis import summary
from .analysis.lazy import to_xarray
from .analysis.stats import FieldStats, stats
from .attrs import Attrs
from .batch import Batch
from .errors import DamageError
from .sampling import episodes
from .sampling.draw import Selector, View
from .sampling.sampler import Sampler
from .sampling.steps import Steps
from .schema.field import Array, Field, Names, as_names, declare, end_names, flatten, whole_number
from .schema.values import as_ids, conform_update, without_padding
from .store.checksums import describe
from .store.layout import PRIORITY, default_split
from .store.meta import MAX_SPLIT, Meta
from .store.store import MODES, Store
from .store.streams import Streams
from .writer import VectorWriter, Writer, merged

if TYPE_CHECKING:
    import pandas
    import xarray
    import zarr

T = TypeVar("T")


class ReplayBuffer:
    """A log of steps in the folder `path`, which any number of processes on one host may write and read at once.

    `capacity` is how many of the newest steps are kept; by default all are. `split` is the number of steps in a chunk.
    `schema` maps field names to `Field`s; the first step fixes the rest. `ends` names the flags that end an episode,
    by default `terminated`, `truncated` and `done`. Of these four, one that is omitted is adopted from the store, and
    one that differs from the store's raises.

    `mode` is "a" to create or resume, "x" to create, "r+" to resume, or "r" to read and change nothing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int | None = None,
        split: int | None = None,
        *,
        schema: Mapping[str, Any] | None = None,
        ends: Names = None,
        mode: Literal["a", "r", "r+", "x"] = "a",
        seed: int | None = None,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"got mode={mode!r}, expected one of {MODES}")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise ValueError(f"got seed={seed!r}, expected None or an integer of 0 or more")
        if split is not None and (split := whole_number(split, "split")) > MAX_SPLIT:
            raise ValueError(f"got split={split}, expected at most {MAX_SPLIT}")
        capacity = None if capacity is None else whole_number(capacity, "capacity")
        self._start(Store(absolute(path), mode, Meta(capacity, split, end_names(ends), declare(schema or {}))), seed)

    def _start(self, store: Store, seed: int | None) -> None:
        self._store = store
        self._finalizer = weakref.finalize(self, store.close)
        self._local = threading.local()
        # What the store has been through goes into the stream, so that a resumed run does not repeat its draws.
        history = (store.session.stop, store.session.number) if store.session else (store.reader.stop, 0)
        self._sampler = Sampler(store, Seeds(seed, history))

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> int:
        """Store one step in this thread's stream of episodes, and return its id."""
        try:
            streams: Streams = self._local.streams
        except AttributeError:
            streams = self._own_stream()
        return streams.add(fields if step is None else merged(step, fields) if fields else step)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> range:
        """Store consecutive steps, whose leading axis is time, in this thread's stream. Returns their ids."""
        return self._own_stream().extend(merged(steps, fields))

    def end_episode(self) -> None:
        """End the episode of this thread's stream."""
        self._own_stream().end_episodes([0])

    def _own_stream(self) -> Streams:
        streams: Streams = getattr(self._local, "streams", None) or Streams(self._store, 1)
        self._local.streams = streams
        return streams

    def writer(self) -> Writer:
        """A new stream of episodes."""
        self._store.writing()
        return Writer(self._store, 1, self)

    def vector_writer(self, num_envs: int) -> VectorWriter:
        """A new stream of episodes for each of `num_envs` environments."""
        self._store.writing()
        return VectorWriter(self._store, whole_number(num_envs, "num_envs"), self)

    def update(self, ids: npt.ArrayLike, values: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Change mutable fields. Expired ids and padding (-1) are dropped; of an id given twice, the last stays."""
        session, schema, where = self._store.writing(), self.schema, as_ids(ids)
        rows = conform_update(flatten(merged(values, fields), paths=True), schema, where.shape)
        session.update(*without_padding(where.ravel(), rows))

    # Reading

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        fields: Names = None,
        selector: Selector | None = None,
        view: View | None = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draw `batch_size` ids, evenly unless a `selector` picks them, and read them as `get` does.

        `replace=False` repeats no id within the batch. `rng` stands in for the buffer's own random stream.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number(batch_size, "batch_size")
        sampler, names = self._sampler, as_names(fields)
        return sampler.read(lambda steps: sampler.sample(steps, batch_size, replace, names, selector, view, out), rng)

    def get(
        self, ids: npt.ArrayLike | range, *, fields: Names = None, view: View | None = None, out: Batch | None = None
    ) -> Batch:
        """The steps at an id, a range or an array of ids, all of which must be live.

        `fields` names the fields or groups to read. A `view` reads more than one step around each id. `out` is an
        earlier batch of the same form, to fill again and return.
        """
        where, names = ids if isinstance(ids, range) else as_ids(ids), as_names(fields)
        return self._sampler.read(lambda steps: self._sampler.get(steps, where, names, view, out))

    def batches(
        self, batch_size: int, *, count: int | None = None, prefetch: int = 2, **options: Any
    ) -> Prefetcher[Batch]:
        """`count` batches, or no end of them, which a thread samples ahead. `options` are those of `sample`."""
        return batches(self.sample, batch_size, count, prefetch, options)

    def episodes(self, *, reward: str | None = None) -> dict[str, Array]:
        """A row for each episode with a live step, in order of their starts, as a dict of columns.

        - "first_id" names the episode, and "last_id" is its newest step.
        - "length" and "return" count its live steps. The return is NaN if no field is or is named as the `reward`.
        - "end" is "terminated", "truncated", "cut short" or "open".
        - "expired" is true if its first steps are gone.
        """
        return self._sampler.read(lambda steps: episodes.table(steps, reward))

    def episode(self, step: int, *, fields: Names = None) -> Batch:
        """All live steps, in order, of the episode that has the id `step`: its "first_id", or any that is live."""
        step, names = whole_number(step, "step", 0), as_names(fields)
        return self._sampler.read(
            lambda steps: self._sampler.get(steps, episodes.ids_of(steps, step), names, None, None)
        )

    def links(self, ids: npt.ArrayLike | range) -> dict[str, Array]:
        """For live ids: "episode" (its first id), "position" in it, and "prev", the writer's previous id or -1."""
        where = ids if isinstance(ids, range) else as_ids(ids)
        return self._sampler.read(lambda steps: steps.links(where))

    def wait(self, min_steps: int = 1, timeout: float | None = None) -> int:
        """Block until `min_steps` are live, and return how many are. Raises `TimeoutError` after `timeout` seconds."""
        return wait_for(self, self.path, min_steps, timeout, 0.005)

    # What is there

    def _state(self) -> tuple[Meta, int, int]:
        with (reader := self._store.reader).lock:
            reader.refresh()
            return reader.meta, reader.start, reader.stop

    def __len__(self) -> int:
        _, start, stop = self._state()
        return stop - start

    @property
    def ids(self) -> range:
        """The live ids. Unlike `start` and `stop` read in turn, both ends are of one moment."""
        return range(*self._state()[1:])

    @property
    def start(self) -> int:
        """The oldest live id."""
        return self._state()[1]

    @property
    def stop(self) -> int:
        """The id after the newest."""
        return self._state()[2]

    @property
    def capacity(self) -> int | None:
        return self._state()[0].capacity

    @property
    def split(self) -> int:
        """Steps in a chunk. A default may still be lowered by the first step."""
        meta = self._state()[0]
        return meta.split or default_split(meta.capacity)

    @property
    def schema(self) -> dict[str, Field]:
        """The fields, by names such as "obs/image". Before the first step, only those declared."""
        return dict(self._state()[0].fields)

    @property
    def ends(self) -> tuple[str, ...] | None:
        """The fields that end an episode; None while that is left to the first step."""
        return self._state()[0].ends

    @property
    def attrs(self) -> Attrs:
        """Your own notes, such as the environment and the seed: a mapping of JSON values, kept as zarr attributes."""
        return Attrs(self._store, self)

    @property
    def path(self) -> Path:
        return Path(self._store.path)

    @property
    def num_writers(self) -> int:
        """How many handles, in all processes, have the store open to write."""
        return self._store.count_writers()

    @property
    def closed(self) -> bool:
        return self._store.closed

    def verify(self, *, progress: bool | None = False) -> int:
        """Check all live steps against their checksums, and return how many there were.

        Raises a `DamageError` whose `damage` lists the ids at fault. `progress=None` shows a bar on a terminal.
        """
        with bar("Checking", len(self), progress) as advance:
            count, damage = self._store.reader.verify(advance)
        if damage:
            raise DamageError(f"{self.path} is damaged: {describe(damage)}", damage)
        return count

    def to_zarr(self) -> "zarr.Group":
        """The committed steps as a read-only zarr group, after a `flush`. Its attributes have `start` and `stop`."""
        import zarr

        self.flush()
        return zarr.open_group(self.path, mode="r")

    # The store as a whole

    def flush(self) -> None:
        """Make all steps and updates so far survive a power cut, and show them to zarr. Read-only, it does nothing."""
        self._store.require_open()
        if self._store.writable:
            self._store.writing().commit(mutable=True)

    def snapshot(self, path: str | os.PathLike[str], *, overwrite: bool = False, verify: bool = True) -> None:
        """Make `path` an independent store of the live steps, or bring an earlier snapshot there up to date.

        Any other store at `path` is replaced only with `overwrite`. If this fails, `path` stays as it was.

        Unless `verify` is false, damage raises `DamageError` if it lies in a chunk that is copied, or in one that would
        take the place of what an earlier store at `path` has.
        """
        self._store.snapshot(absolute(path), overwrite=overwrite, verify=verify)

    def restore(self, path: str | os.PathLike[str], *, verify: bool = True) -> None:
        """Become a copy of the store at `path`: its steps and ids, capacity, split and schema. For the only writer.

        Unless `verify` is false, all of its steps are checked first. Damage raises `DamageError`, and changes nothing.
        """
        self._store.restore(absolute(path), verify=verify)

    def clear(self) -> None:
        """Expire every step. Ids go on from `stop`, and the schema stays. For the only writer."""
        self._store.clear()

    def close(self) -> None:
        """Flush, and let go of the store. It also happens when the buffer is dropped, and at exit."""
        self._store.close()
        self._sampler.forget()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Analysis

    def stats(self, fields: Names = None, *, progress: bool | None = False) -> "dict[str, FieldStats]":
        """Statistics of the live steps, in one pass, for each field of real numbers or for those in `fields`."""
        return stats(self, fields, progress)

    def to_xarray(self, fields: Names = None, *, fill_value: int | None = None) -> "xarray.Dataset":
        """The steps that are live now, as lazy Dask arrays along `step`, with the coordinates `episode` and `position`.

        Where a step has expired by the time that it is read, floats are NaN and the coordinates -1. Other fields raise,
        unless `fill_value` says what to put there.
        """
        self._store.require_open()
        own_handle = ReplayBuffer(self.path, mode="r")  # the Dataset may outlive this buffer
        dataset: xarray.Dataset = to_xarray(self, own_handle, fields, fill_value)
        return dataset

    def episodes_frame(self, *, reward: str | None = None) -> "pandas.DataFrame":
        """`episodes` as a pandas frame."""
        frame: pandas.DataFrame = require("pandas", "analysis").DataFrame(self.episodes(reward=reward))
        return frame

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    def _reduce(self, sender: int | None = None) -> tuple[Any, ...]:
        return _reopen, (type(self), self._store.path, self._store.writable, *self._sampler.seeds.child(), sender)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(os.getpid())


class Internals:
    """What other parts of this package may do with a buffer, beyond its public methods. It is not for users."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self.path = buffer._store.path

    def read(self, action: Callable[[Steps], T]) -> T:
        """Call `action` with the live steps, as a view is called."""
        return self._buffer._sampler.read(action)

    def meta(self) -> Meta:
        """The store's metadata."""
        return self._buffer._state()[0]

    def set_priorities(self, ids: Array, priorities: Array) -> None:
        """Both have one axis. The priorities are valid float32s."""
        self._buffer._store.writing().update(ids, {PRIORITY: priorities})

    def raise_initial_priority(self, priority: float) -> None:
        """Give new steps at least this priority."""
        self._buffer._store.writing().raise_priority(priority)


def _reopen(
    cls: type[ReplayBuffer], path: str, writable: bool, entropy: Any, key: tuple[int, ...], sender: int | None
) -> ReplayBuffer:
    buffer = cls.__new__(cls)
    ReplayBuffer.__init__(buffer, path, mode="r+" if writable else "r")
    buffer._sampler.seeds = Seeds(entropy, key if sender in (None, os.getpid()) else (*key, 0, os.getpid()))
    return buffer


# What multiprocessing pickles has one receiver, whose stream can then be the same on every run. Any other pickle may
# be loaded by many processes, so each mixes in its process id.
ForkingPickler.register(ReplayBuffer, ReplayBuffer._reduce)


def open_for_salvage(path: str | os.PathLike[str]) -> ReplayBuffer:
    """Read-only, and even if the store is a torn copy. Only the steps that `verify` passes are to be believed."""
    buffer = ReplayBuffer.__new__(ReplayBuffer)
    buffer._start(Store(absolute(path), "r", Meta(), salvage=True), None)
    return buffer


def wait_for(buffer: Any, name: object, min_steps: int, timeout: float | None, pause: float) -> int:
    if whole_number(min_steps, "min_steps", 0) > (buffer.capacity or min_steps):
        raise ValueError(f"got min_steps={min_steps}, which a capacity of {buffer.capacity} can never hold")
    began = time.monotonic()
    while (live := len(buffer)) < min_steps:
        if timeout is not None and time.monotonic() - began >= timeout:
            raise TimeoutError(f"after {timeout} s, {name} has {live} of the {min_steps} steps waited for")
        time.sleep(pause)
    return live
