"""Copying a store, and merging several, into a new store."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .._util.arrays import Array
from .._util.paths import AnyPath
from .._util.progress import bar
from .._util.warn import warn
from ..attrs import MAX_BYTES
from ..batch import Batch
from ..buffer import ReplayBuffer, open_for_salvage
from ..errors import DamageError, SchemaError
from ..internals import Internals, buffer_of
from ..prioritized import Prioritized
from ..sampling.steps import Steps
from ..sampling.table import without_hidden
from ..schema.field import Field, declare
from ..schema.kinds import step_bytes
from ..schema.names import Names, end_names, nest
from ..schema.values import as_ids
from ..store.log.labels import FINISHED_LABEL
from ..subset import StepSource, Subset
from .blocks import block_rows, cut_by_size
from .changes import Changes, Chooser
from .episode_log import LogCopy, require_same_label_types
from .output import new_store, retry_on_snapshots
from .salvage import find_sound_episodes
from .streams import find_continued, open_streams

_ID_LIMIT = 1 << 62  # greater than any id


def copy(
    source: StepSource | AnyPath,
    path: AnyPath,
    *,
    capacity: int | Literal["same"] | None = "same",
    split: int | None = None,
    schema: Mapping[str, Any] | None = None,
    fields: Names = None,
    rename: Mapping[str, str] | None = None,
    derive: Mapping[str, Callable[[Batch], Any]] | None = None,
    episodes: Chooser | None = None,
    ends: Names = None,
    salvage: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Copy the live steps into a new store, in order, with their priorities, labels and history, and the notes.

    The new store's ids start at 0, and it appears only once it is complete. An episode whose first steps have expired
    is still marked "expired". Hidden episodes are left out. The history of episodes that have wholly expired is kept
    only if all episodes are copied.

    Parameters
    ----------
    source : ReplayBuffer, Subset, str or path
        What to copy.
    path : str or path
        Where to put the new store.
    capacity : int, None or "same"
        The new store's capacity. None keeps all steps, and "same" takes the source's capacity.
    split : int, optional
        The number of steps in a chunk of the new store. By default it is the source's, unless `capacity`, `schema` or
        `derive` is given.
    schema : dict, optional
        A `Field` for each field whose encoding or dtype is to change, by its new name. JPEG files are moved as they
        are, unless this gives them a lower quality or cuts their frames in another way.
    fields : str or iterable of str, optional
        The fields or groups of fields to keep. By default, all.
    rename : dict of str, optional
        A new name for some fields or groups.
    derive : dict of callable, optional
        Fields to add or replace. Each function is given a `Batch` of the source's steps, and returns a row for each.
        For a ragged field that is a list of rows. One that replaces a ragged field may also be padded as that was.
    episodes : array of int or callable, optional
        The "first_id"s of the episodes to keep, or a function that is given the episode table and returns a mask.
    ends : str or iterable of str, optional
        The flags that end episodes in the new store, by their new names. They mend a store with the wrong ends:
        episodes are split at these flags, and joined where only one of the source's flags had parted them.
    salvage : bool
        Whether to copy only the sound episodes of a damaged store. The copy's `attrs["salvage"]` says what was lost.
    overwrite : bool
        Whether to replace a store that is at `path`.
    progress : bool or None
        Whether to show a progress bar. None shows one only on a terminal.

    Returns
    -------
    ReplayBuffer
        The new store, open for writing.

    Raises
    ------
    StoreExistsError
        If there is a store at `path`, and `overwrite` is false.
    SchemaError
        If a field is unknown, or a value does not fit its new dtype.
    DamageError
        If damaged steps are met, and `salvage` is false.
    ValueError
        If `episodes` names an unknown episode or returns no mask, or `path` is the source, holds it or lies in it.
    """
    if salvage and isinstance(source, Subset):
        raise ValueError("got a subset with salvage=True: salvage the store first, and take the subset of the result")
    changes = Changes(declare(schema or {}), fields, rename or {}, derive or {}, episodes, salvage, end_names(ends))
    return _copy_stores([source], path, capacity, split, changes, overwrite, progress)


def merge(
    sources: Iterable[StepSource | AnyPath],
    path: AnyPath,
    *,
    capacity: int | None = None,
    split: int | None = None,
    schema: Mapping[str, Any] | None = None,
    fields: Names = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Copy several stores, one after another, into a new one.

    Where their notes differ, the first store's are kept. `attrs["sources"]` lists each store's "path", its own "attrs",
    and the ids that its steps were given, from "start" up to "stop".

    Parameters
    ----------
    sources : iterable of ReplayBuffer, Subset, str or path
        The stores. They must agree in the shapes and dtypes of the fields, but may differ in their encodings. A later
        store may lack a field that has a default.
    path : str or path
        Where to put the new store.
    capacity : int, optional
        The new store's capacity. By default it keeps all steps.
    split : int, optional
        The number of steps in a chunk of the new store.
    schema : dict, optional
        A `Field` for each field whose encoding or dtype is to differ from the first store's.
    fields : str or iterable of str, optional
        The fields or groups of fields to keep. By default, all.
    overwrite : bool
        Whether to replace a store that is at `path`.
    progress : bool or None
        Whether to show a progress bar. None shows one only on a terminal.

    Returns
    -------
    ReplayBuffer
        The new store, open for writing.

    Raises
    ------
    StoreExistsError
        If there is a store at `path`, and `overwrite` is false.
    SchemaError
        If the stores do not agree in a field, or in the type of a label.
    ValueError
        If `sources` is empty, or `path` is one of them, holds one or lies in one.

    Warns
    -----
    ReplayWarning
        If the notes have no room for all of `attrs["sources"]`, or if a field becomes JPEG only because the first store
        has it so.
    """
    stores = [] if isinstance(sources, str) else list(sources)
    if not stores:
        raise ValueError(f"got sources={sources!r}, expected a list of stores")
    changes = Changes(
        declare(schema or {}), fields, rename={}, derive={}, episodes=None, salvage=False, lists_sources=True
    )
    return _copy_stores(stores, path, capacity, split, changes, overwrite, progress)


def _copy_stores(
    sources: Sequence[StepSource | AnyPath],
    path: AnyPath,
    capacity: int | Literal["same"] | None,
    split: int | None,
    changes: Changes,
    overwrite: bool,
    progress: bool | None,
) -> ReplayBuffer:
    """Copy the sources, one after another, into a new store that is modelled on the first that ever had a step."""

    def write(chosen: Sequence[StepSource]) -> None:
        buffers = list(map(buffer_of, chosen))
        require_same_label_types(buffers)
        with_steps = [buf for buf in buffers if buf.stop] or buffers[:1]
        first = with_steps[0]
        names = changes.new_names(first)
        schema = changes.new_schema(first, names)
        _require_same_fields(with_steps, changes, {name for name, field in schema.items() if field.default is not None})
        for buf in with_steps:
            changes.warn_of_lost_ends(buf)
        keeps_split = split is None and capacity == "same" and not changes.schema and not changes.derive
        options = {
            "schema": schema,
            "capacity": first.capacity if capacity == "same" else capacity,
            "split": first.split if keeps_split and first.stop else split,
            "ends": changes.new_ends(first, names),
            "history": any(buf.history for buf in buffers),
        }
        with new_store(path, source_paths, overwrite, **options) as target:
            target.attrs.update({name: note for buf in reversed(buffers) for name, note in buf.attrs.items()})
            listing, log = [], LogCopy(target)
            for source, buf, origin in zip(chosen, buffers, source_paths, strict=True):
                start = target.stop
                if buf in with_steps or buf.history:
                    _copy_source(source, target, changes, log, progress)
                listing.append({"path": str(origin), "start": start, "stop": target.stop, "attrs": dict(buf.attrs)})
            log.finish()
            if changes.lists_sources:
                _list_sources(target, listing)

    with contextlib.ExitStack() as stack:
        open_store = open_for_salvage if changes.salvage else functools.partial(ReplayBuffer, mode="r")
        opened = [one if isinstance(one, StepSource) else stack.enter_context(open_store(one)) for one in sources]
        source_paths = [buffer_of(one).path for one in opened]  # `write` may be given snapshots, which have other paths
        retry_on_snapshots(opened, path, write)
    return ReplayBuffer(path, mode="r+")


def _list_sources(target: ReplayBuffer, sources: list[dict[str, Any]]) -> None:
    """Set `attrs["sources"]`. If it does not fit, warn, and try it without the sources' own notes, and then None."""
    notes = dict(target.attrs)
    without_notes = [{**source, "attrs": None} for source in sources]
    for listing in (sources, without_notes, None):
        if len(json.dumps({**notes, "sources": listing})) <= MAX_BYTES:
            target.attrs["sources"] = listing
            break
    if listing is not sources:
        warn(f'attrs["sources"] is not complete, since the notes would be larger than {MAX_BYTES} bytes')


def _require_same_fields(buffers: list[ReplayBuffer], changes: Changes, optional: set[str]) -> None:
    """Raise `SchemaError` unless the fields to copy have the same names, shapes and dtypes in all of the stores.

    A later store may lack those that are `optional`.
    """
    schemas = [
        {name: Field(buf.schema[name].shape, buf.schema[name].dtype) for name in changes.new_names(buf)}
        for buf in buffers
    ]
    expected = schemas[0]
    for buf, schema in zip(buffers, schemas, strict=True):
        differing = [
            name for name in schema.keys() | (expected.keys() - optional) if schema.get(name) != expected.get(name)
        ]
        if differing:
            name = min(differing)
            raise SchemaError(
                f"field {name!r} is {schema.get(name, 'missing')} in {buf.path}, but {expected.get(name, 'missing')} "
                f"in {buffers[0].path}. First `copy` one of them with rename= or schema= so that they agree, or leave "
                "that field out with fields="
            )


def _copy_source(
    chosen: StepSource, target: ReplayBuffer, changes: Changes, log: LogCopy, progress: bool | None
) -> None:
    """Append the chosen episodes of one store to `target`, with their labels."""
    source = buffer_of(chosen)
    if changes.salvage:
        runs, table, target.attrs["salvage"], damaged_logs = find_sound_episodes(source, progress)
        log.begin(source, damaged_logs)
        labels = log.labels(table["first_id"])
        table = without_hidden(table | {name: values for name, values in labels.items() if name != FINISHED_LABEL})
    else:
        Internals(source).require_sound_log()  # a damaged label could bring a hidden episode back

        def at_one_moment(steps: Steps) -> tuple[list[range], dict[str, Array]]:
            log.begin(source, ())
            return [range(steps.start, _ID_LIMIT)], chosen.episodes()

        runs, table = Internals(source).read(at_one_moment)
    table = changes.pick_episodes(source, table)
    if len(table["length"]):
        _copy_steps(source, target, runs, table, changes, log, progress)
    log.end(table, changes.new_names(source), with_expired=chosen is source and changes.episodes is None)


def _copy_steps(
    source: ReplayBuffer,
    target: ReplayBuffer,
    runs: list[range],
    table: dict[str, Array],
    changes: Changes,
    log: LogCopy,
    progress: bool | None,
) -> None:
    """Append the steps in `runs` of the episodes in `table`. They stay in the order of their ids."""
    continued = np.full(len(table["length"]), -1) if changes.ends is None else find_continued(source, table)
    # Episodes that are left out still show which of the others share a stream. A salvage may be unable to read them.
    known = table if changes.salvage else source.episodes(hidden=True)
    writer, streams = open_streams(source, target, table, known)
    last_ids = table["last_id"].copy()
    last_ids[continued[continued >= 0]] = -1  # only the new flags can end those
    names = changes.new_names(source)
    fields_to_read = list(source.schema if changes.derive else names)
    size = block_rows(step_bytes(source.schema, fields_to_read))
    if log.is_needed:
        size = min(size, target.capacity or size)
    files = changes.moved_files(source, target, names)
    with bar("Copying", int(table["length"].sum()), progress) as advance:
        for block, block_table_rows in _blocks_of_ids(source, runs, table, size):
            for part in cut_by_size(source, block, fields_to_read):
                ids, table_rows = as_ids(block[part]), block_table_rows[part]
                steps = changes.new_steps(source, target, block[part], names, files)
                new_ids = writer.extend(nest(steps), streams[table_rows], ended=ids == last_ids[table_rows])
                Prioritized(target).update(new_ids, read_priorities(source, ids, changes.salvage))
                log.note(new_ids, table["first_id"][table_rows])
                advance(len(new_ids))


def _blocks_of_ids(
    source: ReplayBuffer, runs: list[range], table: dict[str, Array], size: int
) -> Iterator[tuple[Array | range, Array]]:
    """Yield the ids in `runs` that belong to the episodes in `table`, up to `size` at a time, and their rows of it."""
    first_ids, last_ids = table["first_id"], table["last_id"]
    start, stop = int(first_ids[0]), int(last_ids.max()) + 1
    for run in runs:
        wanted = range(max(run.start, start), min(run.stop, stop))
        for lo in range(0, len(wanted), size):
            block = wanted[lo : lo + size]
            ids = np.arange(block.start, block.stop)
            episodes = source.links(block)["episode"]
            table_rows = np.minimum(first_ids.searchsorted(episodes), len(first_ids) - 1)
            # An episode that is still open may have grown since the table was made.
            kept = (first_ids[table_rows] == episodes) & (ids <= last_ids[table_rows])
            if kept.all():
                yield block, table_rows  # a range is read faster than an array
            elif kept.any():
                yield ids[kept], table_rows[kept]


def read_priorities(source: ReplayBuffer, ids: Array | range, salvage: bool = False) -> Array:
    """Read priorities. Those that a power cut has garbled, or that a salvage cannot read, become the default of 1."""
    try:
        priorities = Prioritized(source).priorities(ids)
    except DamageError:
        if not salvage:
            raise
        return np.ones(len(ids))
    return np.where(np.isfinite(priorities) & (priorities >= 0), priorities, 1)
