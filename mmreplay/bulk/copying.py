"""New stores from old ones."""

import contextlib
import functools
import heapq
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from .._util.paths import AnyPath
from .._util.progress import bar
from ..attrs import MAX_BYTES
from ..batch import Batch
from ..buffer import ReplayBuffer, open_for_salvage
from ..errors import DamageError, ReplayWarning, SchemaError
from ..prioritized import Prioritized
from ..schema.field import Array, Field, Names, declare, flatten, nest, select, spread
from ..schema.kinds import step_bytes
from ..schema.values import as_array, as_ids
from ..writer import streams_of
from .blocks import block_rows
from .output import new_store, retry_on_snapshots
from .salvage import survey

Chooser = npt.ArrayLike | Callable[[dict[str, Array]], npt.ArrayLike]


def copy(
    source: ReplayBuffer | AnyPath,
    path: AnyPath,
    *,
    capacity: int | Literal["same"] | None = "same",
    split: int | None = None,
    schema: Mapping[str, Any] | None = None,
    fields: Names = None,
    rename: Mapping[str, str] | None = None,
    derive: Mapping[str, Callable[[Batch], Any]] | None = None,
    episodes: Chooser | None = None,
    salvage: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Copy the live steps into a new store, in order and with their priorities and the notes. Its ids start at 0.

    The new store appears only once it is complete. An episode whose first steps have expired is still marked "expired".

    Parameters
    ----------
    source : ReplayBuffer, str or path
        The store to copy.
    path : str or path
        Where to put the new store.
    capacity : int, None or "same"
        The new store's capacity.
    split : int, optional
        The number of steps in a chunk of the new store.
    schema : dict, optional
        A `Field` for each field whose encoding or dtype is to change, by its new name.
    fields : str or iterable of str, optional
        The fields or groups of fields to keep. By default, all.
    rename : dict of str, optional
        A new name for some fields or groups.
    derive : dict of callable, optional
        New fields. Each function is given a `Batch` of the source's steps, and returns a row for each.
    episodes : array of int or callable, optional
        The "first_id"s of the episodes to keep, or a function that is given the episode table and returns a mask.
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
    """
    recipe = _Recipe(declare(schema or {}), fields, rename or {}, derive or {}, episodes, salvage)
    return _make([source], path, capacity, split, recipe, overwrite, progress)


def merge(
    sources: Iterable[ReplayBuffer | AnyPath],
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
    sources : iterable of ReplayBuffer, str or path
        The stores. They must agree in the shapes and dtypes of the fields, but may differ in their encodings.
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
        If the stores do not agree in a field.
    """
    if isinstance(sources, str) or not (listed := list(sources)):
        raise ValueError(f"got sources={sources!r}, expected a list of stores")
    recipe = _Recipe(declare(schema or {}), fields, {}, {}, None, salvage=False, lists_sources=True)
    return _make(listed, path, capacity, split, recipe, overwrite, progress)


@dataclass
class _Recipe:
    schema: dict[str, Field]
    fields: Names
    rename: Mapping[str, str]
    derive: Mapping[str, Callable[[Batch], Any]]
    episodes: Chooser | None
    salvage: bool
    lists_sources: bool = False

    def names(self, buf: ReplayBuffer) -> dict[str, str]:
        """The new name of each field that is kept."""
        names = {name: name for name in (buf.schema if self.fields is None else select(buf.schema, self.fields))}
        for old, new in self.rename.items():
            names.update({name: new + name[len(old) :] for name in select(names, old)})
        if len(set(names.values())) < len(names):
            raise SchemaError(f"got rename={dict(self.rename)}, which gives two fields one name")
        return {name: new for name, new in names.items() if new not in self.derive}

    def table(self, buf: ReplayBuffer, table: dict[str, Array]) -> dict[str, Array]:
        if self.episodes is None:
            return table
        if callable(self.episodes):
            mask = as_array("episodes", self.episodes(table))
            if mask.dtype != bool or mask.shape != table["length"].shape:
                raise ValueError(f"episodes= gave {mask.dtype} of shape {mask.shape}, expected a bool for each episode")
        else:
            if (unknown := np.setdiff1d(chosen := as_ids(self.episodes), table["first_id"])).size:
                raise ValueError(
                    f"got the episodes {unknown[:5].tolist()}, expected first_ids of live ones in {buf.path}"
                )
            mask = np.isin(table["first_id"], chosen)
        return {name: column[mask] for name, column in table.items()}


def _make(
    sources: Sequence[ReplayBuffer | AnyPath],
    path: AnyPath,
    capacity: int | Literal["same"] | None,
    split: int | None,
    recipe: _Recipe,
    overwrite: bool,
    progress: bool | None,
) -> ReplayBuffer:
    def work(buffers: list[ReplayBuffer]) -> None:
        filled = [buf for buf in buffers if buf.stop] or buffers[:1]
        first, names = filled[0], recipe.names(filled[0])
        _require_alike(filled, recipe)
        schema = {new: first.schema[name] for name, new in names.items()}
        for name, field in spread(recipe.schema, schema).items():
            old = schema.get(name, field)
            schema[name] = replace(
                field, shape=field.shape or old.shape, dtype=old.dtype if field.dtype is None else field.dtype
            )
        alike = capacity == "same" and not (recipe.schema or recipe.derive)
        options = {
            "capacity": first.capacity if capacity == "same" else capacity,
            "split": first.split if split is None and alike and first.stop else split,
            "ends": first.ends
            and [names.get(name, name) for name in first.ends if name in names or name in recipe.derive],
        }
        with new_store(path, paths, overwrite, schema=schema, **options) as target:
            target.attrs.update({name: note for buf in reversed(buffers) for name, note in buf.attrs.items()})
            listed = []
            for buf, origin in zip(buffers, paths, strict=True):
                start = target.stop
                if buf in filled:
                    _pour(buf, target, recipe, progress)
                listed.append({"path": str(origin), "start": start, "stop": target.stop, "attrs": dict(buf.attrs)})
            if recipe.lists_sources:
                _list_sources(target, listed)

    with contextlib.ExitStack() as stack:
        read = open_for_salvage if recipe.salvage else functools.partial(ReplayBuffer, mode="r")
        opened = [one if isinstance(one, ReplayBuffer) else stack.enter_context(read(one)) for one in sources]
        paths = [buf.path for buf in opened]
        retry_on_snapshots(opened, path, work)
    return ReplayBuffer(path, mode="r+")


def _list_sources(target: ReplayBuffer, sources: list[dict[str, Any]]) -> None:
    notes = dict(target.attrs)
    for listing in (sources, [{**source, "attrs": None} for source in sources], None):
        if len(json.dumps({**notes, "sources": listing})) <= MAX_BYTES:
            target.attrs["sources"] = listing
            break
    if listing is not sources:
        message = f'attrs["sources"] is not complete, since the notes would be larger than {MAX_BYTES} bytes'
        warnings.warn(message, ReplayWarning, stacklevel=6)


def _require_alike(buffers: list[ReplayBuffer], recipe: _Recipe) -> None:
    forms = [
        {name: Field(buf.schema[name].shape, buf.schema[name].dtype) for name in recipe.names(buf)} for buf in buffers
    ]
    for buf, form in zip(buffers, forms, strict=True):
        for name in sorted({name for name, _ in form.items() ^ forms[0].items()}):
            raise SchemaError(
                f"field {name!r} is {form.get(name, 'missing')} in {buf.path}, but {forms[0].get(name, 'missing')} in "
                f"{buffers[0].path}; fields= picks those that agree"
            )


def _pour(source: ReplayBuffer, target: ReplayBuffer, recipe: _Recipe, progress: bool | None) -> None:
    if recipe.salvage:
        runs, table, target.attrs["salvage"] = survey(source, progress)
    else:
        start, table = source.start, source.episodes()
        runs = [range(start, 1 << 62)]
    if not len((table := recipe.table(source, table))["length"]):
        return
    wanted = range(int(table["first_id"][0]), int(table["last_id"].max()) + 1)
    runs = [range(max(run.start, wanted.start), min(run.stop, wanted.stop)) for run in runs]
    lost = source.links(table["last_id"])["position"] + 1 - table["length"]  # steps that expired from each one's start
    names, slots, schema = recipe.names(source), _slots(table, lost > 0), source.schema
    read = list(schema if recipe.derive else names)
    size, writer = block_rows(step_bytes(schema, read)), target.vector_writer(int(slots.max()) + 1)
    streams_of(writer).lost_steps = dict(zip(slots[lost > 0].tolist(), lost[lost > 0].tolist(), strict=True))
    with bar("Copying", int(table["length"].sum()), progress) as advance:
        for block in (run[lo : lo + size] for run in runs for lo in range(0, len(run), size)):
            keys, ids = source.links(block)["episode"], np.arange(block.start, block.stop)
            rows = np.minimum(table["first_id"].searchsorted(keys), len(slots) - 1)
            if not (kept := (table["first_id"][rows] == keys) & (ids <= table["last_id"][rows])).any():
                continue
            batch, rows = source.get(block if kept.all() else ids[kept], fields=read), rows[kept]
            leaves = flatten(batch)
            steps = {new: leaves[name] for name, new in names.items()}
            steps.update({name: function(batch) for name, function in recipe.derive.items()})
            stored = writer.extend(nest(steps), slots[rows], ended=batch.ids == table["last_id"][rows])
            Prioritized(target).update(stored, _priorities(source, batch.ids, recipe.salvage))
            advance(len(stored))


def _priorities(source: ReplayBuffer, ids: Array, salvage: bool) -> Array:
    """Those that a power cut has garbled, or that a damaged store has lost, become 1, as in a new store."""
    try:
        priorities = Prioritized(source).priorities(ids)
    except DamageError:
        if not salvage:
            raise
        return np.ones(len(ids))
    return np.where(np.isfinite(priorities) & (priorities >= 0), priorities, 1)


def _slots(table: dict[str, Array], fragments: Array) -> Array:
    """A stream for each episode, such that no two in one stream overlap. The one free for longest is used again.

    A fragment gets a new one, or it would seem to go on from the episode before it.
    """
    slots, busy = [], list[tuple[int, int]]()
    for first, last, new in zip(table["first_id"].tolist(), table["last_id"].tolist(), fragments.tolist(), strict=True):
        slots.append(heapq.heappop(busy)[1] if busy and busy[0][0] < first and not new else len(busy))
        heapq.heappush(busy, (last, slots[-1]))
    return np.array(slots)
