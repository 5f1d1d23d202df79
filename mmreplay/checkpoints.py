"""What `state_dict` saves beside the steps, and the way back to it."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ._util.arguments import require_keys, whole_number
from ._util.paths import AnyPath
from ._util.seeds import Seeds
from ._util.warn import warn
from .errors import ReadOnlyError, StoreNotFoundError
from .sampling.sampler import Sampler
from .store import checkpoints
from .store.bucket.client import Bucket, locate
from .store.lead import reset_lead
from .store.queues import MOST_NAME_BYTES, Place, places, set_place
from .store.staging import NoSnapshotError
from .store.store import Store

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

_KEYS = ("name", "folder", "ids", "lineage", "random", "lead", "queues")


def save_state(
    store: Store, sampler: Sampler, to: AnyPath | None, keep: int | None, options: StorageOptions, progress: bool | None
) -> dict[str, Any]:
    keep = None if keep is None else whole_number(keep, "keep")
    place = locate(checkpoints.default_folder(store.path) if to is None else to, options)
    store.require_open()
    queues = places(store.root)  # before the snapshot, so that none is past its end
    lead = store.lead().value if store.limit else None
    name, meta = checkpoints.save(store, place, keep, progress)
    return {
        "name": name,
        "folder": str(place),
        "ids": [meta.start, meta.stop],
        "lineage": meta.lineage[0],
        "random": sampler.save_random_state(),
        "lead": lead,
        "queues": {name: [*place[:3], place.held_back.tolist()] for name, place in queues.items()},
    }


def load_state(
    store: Store, sampler: Sampler, state: Mapping[str, Any], options: StorageOptions, progress: bool | None
) -> None:
    require_keys(state, _KEYS, "ReplayBuffer")
    read = functools.partial(_read_entry, state)  # all of the state is read first, so that a wrong one changes nothing
    for key in ("name", "folder", "lineage"):
        read(key, os.fsencode)
    read("random", Seeds(0, ()).load)
    saved_ids, lead, warning = read("ids", _ids), read("lead", _lead), None
    queues = read("queues", lambda saved: {name: _place(name, saved[name], saved_ids.stop) for name in saved})
    if store.writable:
        warning = go_back(store, _find(store, state, options), progress)
        reset_lead(store.root, lead)
        for name, place in queues.items():
            set_place(store.root, name, place)
    elif (ids := sampler.read(lambda steps: range(steps.start, steps.stop))) != saved_ids:
        raise ReadOnlyError(
            f'the buffer at {store.path} was opened with mode="r", so it cannot go back from the ids {ids} to those of '
            f"the checkpoint, {saved_ids}. Load the state in a buffer that can write first"
        )
    elif state["lineage"] not in store.load_meta().lineage:
        raise ReadOnlyError(
            f'the buffer at {store.path} was opened with mode="r", so it cannot become the checkpoint of another '
            f"store, {state['folder']}/{state['name']}. Load the state in a buffer that can write first"
        )
    store.resumed_from = state["name"]
    sampler.load_random_state(state["random"])
    if warning:
        warn(warning)


def _read_entry(state: Mapping[str, Any], key: str, read: Callable[[Any], T]) -> T:
    try:
        return read(state[key])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"got a state with {key}={state[key]!r:.200}, expected what ReplayBuffer.state_dict() gave: {error}"
        ) from None


def _ids(pair: Any) -> range:
    start, stop = (whole_number(end, "id", 0) for end in pair)
    return range(start, stop)


def _lead(value: Any) -> float:
    if not abs(lead := float(value or 0)) < 1 << 62:
        raise ValueError("it is too large, or no number")
    return lead


def _place(name: str, entry: Any, stop: int) -> Place:
    *counts, held_back = entry
    cursor, given, missed, *ids = (whole_number(number, name, 0) for number in (*counts, *held_back))
    if len(counts) != 3 or not 1 <= len(name.encode()) <= MOST_NAME_BYTES:
        raise ValueError(f"{name!r} is not a queue's name with three counts and a list of ids")
    if any(a >= b for a, b in itertools.pairwise([*ids, cursor, stop + 1])):
        raise ValueError(f"the queue {name!r} must have rising ids before its cursor, and a cursor of at most {stop}")
    return Place(cursor, given, missed, np.array(ids, np.int64))


def _find(store: Store, state: Mapping[str, Any], options: StorageOptions) -> str | Bucket:
    """The checkpoint's snapshot. A run's folder may have been moved, with its checkpoints beside the store."""
    place, name = locate(state["folder"], options), state["name"]
    if isinstance(place, Bucket):
        return place.inside(name)
    beside = f"{checkpoints.default_folder(store.path)}/{name}"
    return beside if os.path.isdir(beside) else f"{place}/{name}"


def go_back(store: Store, checkpoint: str | Bucket, progress: bool | None = False) -> str | None:
    """Make the store a copy of the checkpoint, in one step.

    If that would discard anything, the store is saved in a snapshot first, and the result is the warning to give.
    """
    try:
        set_aside = store.restore(checkpoint, progress=progress, aside=checkpoints.default_folder(store.path))
    except NoSnapshotError:
        raise StoreNotFoundError(
            f"the checkpoint {checkpoint} is gone, so {store.path} was left as it was. A later one with keep= may have "
            "deleted it, so load a newer state; or if it was moved, set the state's 'folder'"
        ) from None
    if set_aside is None:
        return None
    (backup, ids), meta = set_aside, store.load_meta()
    how = "other steps, fields or labels at " if ids == range(meta.start, meta.stop) else ""
    return (
        f"the store at {store.path} had moved on to {how}the ids {ids}, and is now back at the loaded checkpoint, "
        f"{range(meta.start, meta.stop)}. The steps that it held are kept at {backup}"
    )
