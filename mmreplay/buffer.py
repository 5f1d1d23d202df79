"""The replay buffer."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import numpy.typing as npt

from . import checkpoints
from ._util.arguments import step_count, whole_number
from ._util.arrays import Array
from ._util.paths import absolute
from ._util.progress import bar
from ._util.seeds import Seeds
from .analysis import summary
from .analysis.lazy import to_xarray
from .attrs import Attrs
from .batch import Batch
from .bulk import added
from .checkpoints import StorageOptions
from .errors import DamageError, SchemaError
from .rate_limit import RateLimit, require_room
from .sampling import episodes
from .sampling.choices import NO_CHOICES
from .sampling.draw import View
from .sampling.sampler import Sampler
from .schema.field import Field, declare
from .schema.labels import as_labels
from .schema.names import Names, as_names, end_names, flatten, select
from .schema.values import as_ids, conform_update, without_padding
from .store import labelling
from .store.bucket.client import locate
from .store.changing import changing
from .store.damage import describe
from .store.layout import default_split
from .store.log.labels import Entries
from .store.log.state import HistoryState
from .store.meta import MAX_SPLIT, Meta
from .store.store import MODES, Store
from .store.streams import Streams
from .subset import StepSource
from .writer import VectorWriter, Writer, end_episodes, with_keywords

if TYPE_CHECKING:
    import xarray
    import zarr


class ReplayBuffer(StepSource):
    """A log of steps in a folder, which any number of processes on one host may write and read at once.

    Each step gets an id, and ids only grow. Once `capacity` is reached, the oldest steps expire; the others are *live*.

    If the store exists, an omitted `capacity`, `split`, `schema`, `ends` or `history` is taken from it.

    Every method raises `ClosedError` after `close`, and `StoreNotFoundError` if the folder was deleted or moved. One
    that writes raises `ReadOnlyError` with `mode="r"`, and `OSError` if the disk is full or fails. One that reads
    raises `DamageError` if a file is missing or cut short.

    Parameters
    ----------
    path : str or path
        The store's folder.
    capacity : int, optional
        How many of the newest steps to keep. By default, all.
    split : int, optional
        The number of steps in a chunk. By default it follows from the capacity and the size of a step.
    schema : dict, optional
        A `Field` for some or all of the fields. The first step fixes whatever this leaves open.
    ends : str or iterable of str, optional
        The flags that end an episode. By default, those with usual names, such as `terminated`, `dones` or `timeouts`.
    history : bool, optional
        Whether to keep a row for every episode, even after its steps have expired. Once on, it stays on.
    mode : {"a", "x", "r+", "r"}
        "a" creates the store or resumes it, "x" only creates it, "r+" only resumes it, and "r" opens it read-only.
    seed : int, optional
        Seeds the buffer's own random stream.
    limit : RateLimit, optional
        Makes this buffer's writes and samples keep in step with those of all others that have the limit. Such a call
        raises `TimeoutError` if it has waited for the limit's `timeout`.

    Raises
    ------
    StoreNotFoundError
        If there is no store, and `mode` is "r" or "r+".
    StoreExistsError
        If there is one, and `mode` is "x".
    NotAStoreError
        If the path holds something else.
    SchemaError
        If `capacity`, `split`, `schema`, `ends` or `history` differs from the store's, or `limit` from that of another
        open buffer.
    ValueError
        If the limit's `min_steps` is more than the capacity.
    FormatVersionError
        If a newer release wrote the store.
    BusyError
        If a process on another host is writing to it, or another writer is changing it in place.
    """

    _choices = NO_CHOICES

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int | None = None,
        split: int | None = None,
        *,
        schema: Mapping[str, Any] | None = None,
        ends: Names = None,
        history: bool | None = None,
        mode: Literal["a", "r", "r+", "x"] = "a",
        seed: int | None = None,
        limit: RateLimit | None = None,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"got mode={mode!r}, expected one of {MODES}")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise ValueError(f"got seed={seed!r}, expected None or an integer of 0 or more")
        split = None if split is None else step_count(split, "split")
        if split is not None and split > MAX_SPLIT:
            raise ValueError(f"got split={split}, expected at most {MAX_SPLIT}")
        capacity = None if capacity is None else step_count(capacity, "capacity")
        if not isinstance(history, bool | np.bool | None):
            raise TypeError(f"got history={history!r}, expected True, False or None")
        if not isinstance(limit, RateLimit | None):
            raise TypeError(f"got limit={limit!r}, expected None or a RateLimit, such as RateLimit(samples_per_step=8)")
        wanted = Meta(
            capacity, split, end_names(ends), declare(schema or {}), history=HistoryState() if history else None
        )
        self._start(Store(absolute(path), mode, wanted, limit=limit), seed)
        if history is not None and history != self.history:
            self.close()
            fact = 'keeps none, and mode="r" cannot start one' if history else "keeps one, for good"
            raise SchemaError(f"got history={history}, but the store at {self.path} {fact}; omit it to adopt that")

    def _start(self, store: Store, seed: int | None) -> None:
        self._store = store
        self._finalizer = weakref.finalize(self, store.close)
        self._local = threading.local()
        # The seed is mixed with how far the store has come, so that a resumed run does not repeat its draws.
        progress = (store.session.stop, store.session.number) if store.session else (store.reader.stop, 0)
        self._sampler = Sampler(store, Seeds(seed, progress))

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> int:
        """Store one step, in this thread's stream of episodes.

        Parameters
        ----------
        step : dict, optional
            A value for each field. Nested dicts make groups of fields.
        **fields
            More fields, as keywords.

        Returns
        -------
        int
            The id of the step. Once it is returned, the step survives a kill of the process.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its value does not fit. Nothing is stored.
        """
        try:
            streams: Streams = self._local.streams
        except AttributeError:
            streams = self._own_stream()
        return streams.add(fields if step is None else with_keywords(step, fields) if fields else step)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **fields: Any) -> range:
        """Store consecutive steps, in this thread's stream of episodes.

        Parameters
        ----------
        steps : dict, optional
            An array for each field, whose leading axis is time.
        **fields
            More fields, as keywords.

        Returns
        -------
        range
            The ids of the steps.

        Raises
        ------
        SchemaError
            If a field is missing or unknown, or its values do not fit. Nothing is stored.
        """
        return self._own_stream().extend(with_keywords(steps, fields))

    def end_episode(self, /, **labels: Any) -> None:
        """End the episode of this thread's stream, as `Writer.end_episode` does.

        Parameters
        ----------
        **labels
            Bools, numbers or text for the stream's latest episode.
        """
        end_episodes(self._own_stream(), np.zeros(1, np.int64), (), labels)

    def _own_stream(self) -> Streams:
        streams: Streams = getattr(self._local, "streams", None) or Streams(self._store, 1)
        self._local.streams = streams
        return streams

    def writer(self) -> Writer:
        """Start a new stream of episodes.

        Returns
        -------
        Writer
            It keeps this buffer open for as long as it exists.
        """
        self._store.writing()
        return Writer(self._store, 1, self)

    def vector_writer(self, num_envs: int) -> VectorWriter:
        """Start a new stream of episodes for each environment of a vector.

        Parameters
        ----------
        num_envs : int
            The number of environments.

        Returns
        -------
        VectorWriter
            It keeps this buffer open for as long as it exists.
        """
        self._store.writing()
        return VectorWriter(self._store, whole_number(num_envs, "num_envs"), self)

    def update(self, ids: npt.ArrayLike, values: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Change the mutable fields of stored steps.

        Parameters
        ----------
        ids : array of int
            The steps, in any shape. Ids that have expired are skipped, and so is the padding id -1. If an id is given
            twice, its last value stays.
        values : dict, optional
            An array for each field to change, whose leading axes are those of `ids`.
        **fields
            More fields, as keywords.

        Raises
        ------
        SchemaError
            If a field is not mutable, or its values do not fit. Nothing is changed.
        NotLiveError
            If an id has not been given out.
        """
        session, schema, where = self._store.writing(), self.schema, as_ids(ids)
        rows = conform_update(flatten(with_keywords(values, fields), paths=True), schema, where.shape)
        session.update(*without_padding(where.ravel(), rows))

    def label(self, first_ids: npt.ArrayLike, /, **labels: Any) -> None:
        """Set labels of episodes, whichever writer they came from. They are as durable as steps.

        Parameters
        ----------
        first_ids : int or array of int
            The "first_id" of each episode. Without a history, the labels of one that has expired are dropped. With no
            ids, the call only declares the labels.
        **labels
            Bools, numbers or text: one value for all, or one for each episode. A label's first value fixes its type.
            `hidden=True` keeps an episode out of sampling, statistics, exports and copies.

        Raises
        ------
        SchemaError
            If a label has a reserved name or the wrong type, or an id starts no episode. Nothing is changed.
        NotLiveError
            If an id has not been given out.
        """
        session, where = self._store.writing(), as_ids(first_ids)
        if not labels:
            raise TypeError("got no labels, expected keywords such as success=True")
        values = as_labels(labels, where.shape)
        self._sampler.require_episodes(where.ravel(), "label")
        labelling.label(session, {name: Entries(where.ravel(), some) for name, some in values.items()})

    # Reading

    def get(
        self, ids: npt.ArrayLike | range, *, fields: Names = None, view: View | None = None, out: Batch | None = None
    ) -> Batch:
        """Read the steps at chosen ids.

        Parameters
        ----------
        ids : int, range or array of int
            Live ids, in any shape. A range is read fastest.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        view : View, optional
            Says what to read around each id. By default, the step itself.
        out : Batch, optional
            An earlier batch of the same form, to fill again.

        Returns
        -------
        Batch
            Arrays whose leading axes are those of `ids`.

        Raises
        ------
        NotLiveError
            If an id is not live.
        NotEnoughStepsError
            If the view does not fit at an id.
        SchemaError
            If a field is unknown, or `out` has another form or is given for a ragged field.
        """
        where, names = ids if isinstance(ids, range) else as_ids(ids), as_names(fields)
        return self._sampler.read(lambda steps: self._sampler.get(steps, where, names, view, out))

    def episode(self, step: int, *, fields: Names = None) -> Batch:
        """Read all the live steps of one episode, in order.

        Parameters
        ----------
        step : int
            The episode's "first_id", or the id of any of its live steps.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.

        Returns
        -------
        Batch
            Arrays whose leading axis is time.

        Raises
        ------
        NotLiveError
            If the id leads to no episode with a live step.
        """
        sampler, step, names = self._sampler, whole_number(step, "step", 0), as_names(fields)
        return sampler.read(lambda steps: sampler.get(steps, episodes.ids_of(steps, step), names, None, None))

    def links(self, ids: npt.ArrayLike | range) -> dict[str, Array]:
        """Find where steps lie in their episodes.

        Parameters
        ----------
        ids : int, range or array of int
            Live ids, in any shape.

        Returns
        -------
        dict of ndarray
            "episode" is the id of the episode's first step, "position" counts from 0 within the episode, and "prev" is
            the id of the same writer's previous step, or -1.

        Raises
        ------
        NotLiveError
            If an id is not live.
        """
        where = ids if isinstance(ids, range) else as_ids(ids)
        return self._sampler.read(lambda steps: steps.links(where))

    # What is there

    def __len__(self) -> int:
        _, start, stop = self._store.state()
        return stop - start

    @property
    def ids(self) -> range:
        """The live ids. Both ends are read at the same moment, which `start` and `stop` in turn are not."""
        return range(*self._store.state()[1:])

    @property
    def start(self) -> int:
        """The oldest live id."""
        return self._store.state()[1]

    @property
    def stop(self) -> int:
        """The id after the newest."""
        return self._store.state()[2]

    @property
    def capacity(self) -> int | None:
        """The most steps that can be live, or None if all are kept."""
        return self._store.state()[0].capacity

    @property
    def split(self) -> int:
        """The number of steps in a chunk. If it was not given, the first step may still lower it."""
        meta = self._store.state()[0]
        return meta.split or default_split(meta.capacity)

    @property
    def schema(self) -> dict[str, Field]:
        """The fields, by names such as "obs/image". Before the first step, only those declared."""
        return dict(self._store.state()[0].fields)

    @property
    def ends(self) -> tuple[str, ...] | None:
        """The fields that end an episode; None while that is left to the first step."""
        return self._store.state()[0].ends

    @property
    def labels(self) -> dict[str, str]:
        """The type of each label: "bool", "number" or "text"."""
        state = self._store.state()[0].labels
        return dict(state.types) if state else {}

    @property
    def history(self) -> bool:
        """Whether the store keeps a row for every episode; see `episodes`."""
        return self._store.state()[0].history is not None

    @property
    def attrs(self) -> Attrs:
        """Your own notes, such as the environment and the seed: a mapping of JSON values, kept as zarr attributes."""
        return Attrs(self._store, self)

    @property
    def path(self) -> Path:
        """The store's folder, with links resolved."""
        return Path(self._store.path)

    @property
    def num_writers(self) -> int:
        """How many handles, in all processes, have the store open to write."""
        return self._store.count_writers()

    @property
    def limit(self) -> RateLimit | None:
        """The rate limit that this buffer was opened with."""
        return self._store.limit

    @property
    def lead(self) -> float | None:
        """How many ids the learners are behind under the rate limit, or if negative, ahead. None without a limit."""
        return self._sampler.read(lambda _: self._store.lead().value) if self.limit else None

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._store.closed

    def verify(self, *, progress: bool | None = False) -> int:
        """Check all live steps, and the labels and the history, against their checksums.

        Parameters
        ----------
        progress : bool or None
            Whether to show a progress bar. None shows one only on a terminal.

        Returns
        -------
        int
            How many steps were checked.

        Raises
        ------
        DamageError
            If any is damaged. Its attribute `damage` lists their ids.
        """
        with bar("Checking", len(self), progress) as advance:
            count, damage = self._store.reader.verify(advance)
        if damage:
            raise DamageError(f"{self.path} is damaged: {describe(damage)}", damage)
        return count

    def to_zarr(self) -> "zarr.Group":
        """Flush, and open the store with zarr.

        Returns
        -------
        zarr.Group
            A read-only group of the committed steps. Its attributes `start` and `stop` say which rows are live.
        """
        import zarr

        self.flush()
        return zarr.open_group(self.path, mode="r")

    # The store as a whole

    def flush(self) -> None:
        """Make all steps, updates and labels so far survive a power cut, and make them visible to zarr.

        With `mode="r"` it does nothing.

        Raises
        ------
        SyncError
            If the disk fails to sync.
        """
        self._store.flush()

    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        verify: bool = True,
        storage_options: StorageOptions = None,
        progress: bool | None = None,
    ) -> None:
        """Save the live steps as an independent store. If this fails, `path` has the old snapshot or the new one.

        Parameters
        ----------
        path : str or path
            Where to put it: a folder, or with the extra `buckets` a URL of `s3://`, `gs://` or `az://`. An earlier
            snapshot of this store is brought up to date.
        overwrite : bool
            Whether to replace any other store that is there, or in a bucket any objects that are in the way.
        verify : bool
            Whether to check the chunks that are copied, and those that would replace an earlier store's.
        storage_options : dict, optional
            For a bucket: keywords of `obstore.store.from_url`, such as `endpoint` or `region`.
        progress : bool or None
            Whether an upload shows a progress bar. None shows one only on a terminal.

        Raises
        ------
        StoreExistsError
            If another store is at `path`, or anything else in a bucket, and `overwrite` is false.
        BusyError
            If the store at `path` is open for writing, or another process is uploading there.
        DamageError
            If the check finds damage.
        OSError
            If the bucket is missing, refuses the credentials, or cannot be reached.
        """
        self._store.snapshot(locate(path, storage_options), overwrite=overwrite, verify=verify, progress=progress)

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        verify: bool = True,
        storage_options: StorageOptions = None,
        progress: bool | None = None,
    ) -> None:
        """Make this store a copy of another: its steps and ids, and its capacity, split and schema.

        Parameters
        ----------
        path : str or path
            The other store, usually a snapshot, in a folder or a bucket. It is not changed.
        verify : bool
            Whether to check all of its steps first.
        storage_options, progress
            As for `snapshot`.

        Raises
        ------
        StoreNotFoundError
            If there is no store at `path`, or no such bucket.
        BusyError
            If any other handle has this store open for writing.
        DamageError
            If the check finds damage. Nothing is changed.
        OSError
            If the bucket refuses the credentials, or cannot be reached. Nothing is changed.
        """
        self._store.restore(locate(path, storage_options), verify=verify, progress=progress)

    def state_dict(
        self,
        *,
        keep: int | None = None,
        to: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions = None,
        progress: bool | None = None,
    ) -> dict[str, Any]:
        """Take a checkpoint: a new snapshot, and a small dict to save with the model.

        Parameters
        ----------
        keep : int, optional
            How many of this store's checkpoints to keep in that place, the new one included. By default, all. With
            1, a kill before the dict is saved leaves no checkpoint that can be loaded.
        to : str or path, optional
            The folder or the URL in which to put the snapshot. By default, `<path>.checkpoints`.
        storage_options, progress
            As for `snapshot`. The options are not saved.

        Returns
        -------
        dict
            The snapshot's "folder", "name" and "ids", the random state, the lead of the rate limit and the places of
            the queues, as plain values.

        Raises
        ------
        DamageError, OSError
            As `snapshot` does. No older checkpoint is deleted then.
        """
        return checkpoints.save_state(self._store, self._sampler, to, keep, storage_options, progress)

    def load_state_dict(
        self, state: Mapping[str, Any], *, storage_options: StorageOptions = None, progress: bool | None = None
    ) -> None:
        """Go back to a checkpoint, in one atomic step. The same calls then draw the same batches as they did after it.

        Episodes that were open are cut short. If the store has steps, fields or labels that the checkpoint lacks, it is
        first saved in `<path>.checkpoints`, and a warning says where. A read-only buffer takes only the random state.

        Parameters
        ----------
        state : dict
            What `state_dict` returned, on this or another machine.
        storage_options, progress
            As for `snapshot`.

        Raises
        ------
        StoreNotFoundError
            If the checkpoint has been deleted.
        ReadOnlyError
            If the buffer is read-only, and the store is another one, or does not have the checkpoint's ids.
        BusyError, DamageError, OSError
            As `restore` does. Nothing is changed.
        """
        checkpoints.load_state(self._store, self._sampler, state, storage_options, progress)

    def clear(self) -> None:
        """Expire every step. The schema stays, and ids go on from `stop`.

        Raises
        ------
        BusyError
            If any other handle has this store open for writing.
        """
        self._store.clear()

    def add_field(
        self,
        name: str,
        values: Callable[[Batch], Any] | Any,
        *,
        fields: Names = None,
        by: Literal["block", "episode"] = "block",
        field: Field | None = None,
    ) -> None:
        """Add a mutable field in place. It happens completely or not at all, and open episodes go on.

        Parameters
        ----------
        name : str
            Its flat name, such as "rtg" or "obs/embedding".
        values : callable or constant
            A function that is given a `Batch` of live steps, and returns a row for each. Or one row for all steps,
            which also becomes the field's default.
        fields : str or iterable of str, optional
            The fields or groups of fields that the function needs. Only these are read. By default, all.
        by : {"block", "episode"}
            Whether the function gets any consecutive ids, or the live steps of one episode, in order.
        field : Field, optional
            The shape, dtype and default. What it leaves open is taken from the first rows. Without a default, every
            later step must have a value.

        Raises
        ------
        SchemaError
            If the name is taken, or the rows do not fit. Nothing is changed.
        BusyError
            If any other handle has this store open for writing.
        """
        if by not in ("block", "episode"):
            raise ValueError(f'got by={by!r}, expected "block" or "episode"')
        declared = added.as_mutable(name, field)
        with changing(self._store, "add_field()") as change:
            change.require_free(name)
            if callable(values):
                sources = tuple(self.schema) if fields is None or not self.stop else select(self.schema, fields)
                derived = added.Derived(self, name, values, sources, declared)
                blocks = derived.by_block() if by == "block" else derived.by_episode(self._sampler)
                change.add_field(name, *derived.field_and_rows(blocks))
            else:
                change.add_field(name, *added.constant(self, name, values, declared))
        added.warn_of_new_meaning(name, change.meta, self.schema)

    def drop_field(self, name: str) -> None:
        """Remove a mutable field in place, and free its space.

        Parameters
        ----------
        name : str
            The field, or a group of such fields.

        Raises
        ------
        SchemaError
            If it is unknown, is not mutable, or ends episodes. Nothing is changed.
        BusyError
            If any other handle has this store open for writing.
        """
        with changing(self._store, "drop_field()") as change:
            change.drop_fields(name)

    def resize(self, capacity: int | None) -> None:
        """Change the capacity in place. `split` stays, and steps that have expired do not come back.

        Parameters
        ----------
        capacity : int or None
            How many of the newest steps to keep from now on. None keeps all.

        Raises
        ------
        BusyError
            If any other handle has this store open for writing.
        """
        capacity = None if capacity is None else step_count(capacity, "capacity")
        require_room(self.limit, capacity)
        with changing(self._store, "resize()") as change:
            change.resize(capacity)

    def close(self) -> None:
        """Flush, and close the store's files. This also happens when the buffer is dropped, and at exit."""
        self._store.close()
        self._sampler.forget()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Analysis

    def to_xarray(self, fields: Names = None, *, fill_value: int | None = None) -> "xarray.Dataset":
        """Give the steps that are live now as lazy Dask arrays. It needs the extra `analysis`.

        A step may have expired by the time that it is computed. Its floats are then NaN and its coordinates -1.

        Parameters
        ----------
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        fill_value : int, optional
            What to give for the other fields of such a step. Without it, they raise `NotLiveError`.

        Returns
        -------
        xarray.Dataset
            It has the dimension `step`, and the coordinates `episode` and `position`.
        """
        self._store.require_open()
        own_handle = ReplayBuffer(self.path, mode="r")  # the Dataset may outlive this buffer
        dataset: xarray.Dataset = to_xarray(self, own_handle, fields, fill_value)
        return dataset

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    def _reduce(self, sender: int | None = None) -> tuple[Any, ...]:
        arguments = type(self), self._store.path, self._store.writable, *self._sampler.seeds.child(), sender
        return _reopen, (*arguments, self.limit) if self.limit else arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(os.getpid())


def _reopen(
    cls: type[ReplayBuffer],
    path: str,
    writable: bool,
    entropy: Any,
    key: tuple[int, ...],
    sender: int | None,
    limit: RateLimit | None = None,
) -> ReplayBuffer:
    buffer = cls.__new__(cls)
    ReplayBuffer.__init__(buffer, path, mode="r+" if writable else "r", limit=limit)
    buffer._sampler.seeds = Seeds(entropy, key if sender in (None, os.getpid()) else (*key, 0, os.getpid()))
    return buffer


# What multiprocessing pickles has one receiver, whose stream can then be the same on every run. Any other pickle may
# be loaded by many processes, so each mixes in its process id.
ForkingPickler.register(ReplayBuffer, ReplayBuffer._reduce)


def open_for_salvage(path: str | os.PathLike[str]) -> ReplayBuffer:
    """Open a store read-only, even if it is a torn copy. Only the steps that `verify` passes can be trusted."""
    buffer = ReplayBuffer.__new__(ReplayBuffer)
    buffer._start(Store(absolute(path), "r", Meta(), salvage=True), None)
    return buffer
