"""A selector that gives each id at most once, oldest first, to any number of processes."""

import contextlib
import functools
import os
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from .._util.arrays import NO_IDS, Array, is_among
from ..errors import ClosedError, NotEnoughStepsError, StoreNotFoundError
from ..rate_limit import require_timeout
from ..store.queues import MOST_NAME_BYTES, Place, QueueFile, place_of
from ..store.system.folder import Folder
from .ahead import have_ended
from .draw import Draw, View
from .members import Members, members_of
from .steps import Steps, reader_of

_LARGEST_BLOCK = 1 << 14  # ids that are put to a view at once
_SPARE_IDS = 256


class Queue:
    """A selector that gives each id at most once, oldest first, over all processes that use the same name.

    An id is given only when its view is complete: when later steps can no longer change what the view reads there. An
    id at which the view will never fit is passed over. So all consumers of one queue should use the same view.

    `sample` does not wait for a queue: call `wait(size, selector=queue, view=view)` first. `batches` and the loaders
    wait by themselves. A new queue begins at the oldest live step, and its place is kept in the store's folder.

    Parameters
    ----------
    buffer : ReplayBuffer or Subset
        What to take ids from. It may be read-only, but this user must be allowed to write to the store.
    name : str
        Any text of 1 to 100 bytes. Queues of different names do not affect each other.
    fallback : bool
        Whether a batch that the queue cannot fill is filled with even draws, which come after the queue's ids.
    timeout : float, optional
        The most seconds that `batches` and the loaders wait for one batch before they raise `TimeoutError`. By default
        it is that of the buffer's rate limit, if there is one.

    Raises
    ------
    PermissionError
        If the queue's file cannot be written.
    NotEnoughStepsError
        From `sample`, if too few ids are ready, as when another consumer came first. It then takes none.
    """

    ids_are_final = True

    def __init__(self, buffer: Any, name: str, *, fallback: bool = False, timeout: float | None = None) -> None:
        buffer, self._is_of_subset = _whole_buffer(buffer)
        if not isinstance(name, str):
            raise TypeError(f"got name={name!r:.60}, expected text")
        if not 1 <= len(name.encode()) <= MOST_NAME_BYTES:
            raise ValueError(f"got name={name!r:.60}, expected 1 to {MOST_NAME_BYTES} bytes of text")
        require_timeout(timeout)
        self.buffer, self.name, self.fallback, self.timeout = buffer, name, bool(fallback), timeout
        self.path = os.fspath(buffer.path)
        self._place()

    def __repr__(self) -> str:
        return f"Queue({self.name!r}{', fallback=True' if self.fallback else ''})"

    @property
    def missed(self) -> int:
        """How many steps have expired before the queue gave them or passed them over."""
        return self._place().missed

    def _place(self) -> Place:
        return place_of(Folder(self.path), self.name, self.buffer.start)

    def select(self, draw: Draw) -> Array:
        steps, file = draw.steps, _file_of(self, draw.steps)
        if self._is_of_subset and not ((members := members_of(steps)) and members.is_subset):
            raise ValueError(f"got {self} of a subset in a call on the whole buffer; call the subset's `sample`")

        def take() -> Array:
            found = _look(steps, draw.view, file.load(steps.start), draw.size, draw.size + draw.size // 8)
            ids = found.ready[: draw.size]
            if len(ids) < draw.size and not self.fallback:
                raise NotEnoughStepsError(
                    f"cannot sample {draw.size} from {steps.path}: {self} has {len(ids)} ids ready"
                    f"{'' if draw.view is None else f' for {draw.view}'}. Call `wait` with that selector and view first"
                )
            if not reader_of(steps).was_replaced():  # otherwise this read is run again, and the file may be the new one
                give_back = functools.partial(_give_back, file, file.openings, ids.copy())
                try:
                    file.save(found.without(len(ids)))
                except KeyboardInterrupt:  # which tends to land just after the write
                    file.load(steps.start)
                    file.save(found.place)
                    raise
                # The rows are read after the lock is released, so that consumers can read at the same time.
                steps.on_failure(give_back)
            return ids

        ids = file.locked(take)
        if len(ids) == draw.size:
            return ids
        others = draw.evenly(range(steps.start, steps.stop))
        if not draw.replace:
            others = others[~is_among(others, ids)]
        return np.concatenate([ids, others[: draw.size - len(ids)]])


def _whole_buffer(source: Any) -> tuple[Any, bool]:
    """The `ReplayBuffer`, and whether `source` is a subset of it.

    It goes by attributes, because the modules of those classes import this one.
    """
    if hasattr(source, "shards"):
        raise NotImplementedError(
            "a Queue needs the ids of one store, so a sharded buffer has none. Open a shard's folder as a "
            "ReplayBuffer on its node, and make the Queue there"
        )
    is_subset = hasattr(source, "subset") and hasattr(source, "buffer")
    buffer = source.buffer if is_subset else source
    if not (hasattr(buffer, "path") and hasattr(buffer, "start")):
        raise TypeError(f"got buffer={source!r:.60}, expected a ReplayBuffer or a Subset")
    return buffer, is_subset


def key_of(queue: Queue) -> int:
    """A number above 0 that stands for the queue's name."""
    return xxh3_64_intdigest(queue.name.encode()) % (1 << 62) + 1


def _file_of(queue: Queue, steps: Steps) -> QueueFile:
    def open_file() -> QueueFile:
        if steps.path != queue.path:
            raise ValueError(f"got {queue} of {queue.path}, expected a Queue of the buffer at {steps.path}")
        return QueueFile(reader_of(steps).root, queue.name)

    return steps.cached((Queue, queue.path, queue.name), open_file)


def _give_back(file: QueueFile, openings: int, ids: Array) -> None:
    def give_back() -> None:
        if file.openings == openings:  # or else the queue has been reset meanwhile
            place = file.load(0)
            file.save(place._replace(given=place.given - len(ids), held_back=np.union1d(place.held_back, ids)))

    if len(ids):
        with contextlib.suppress(ClosedError, StoreNotFoundError):
            file.locked(give_back)


class _Found(NamedTuple):
    """What a queue has before the id `until`. The other ids before that are passed over."""

    place: Place
    ready: Array
    incomplete: Array
    until: int

    def without(self, count: int) -> Place:
        """The place after the first `count` ids that are ready have been given. It holds back as few as it can."""
        place, kept = self.place, self.ready[count:]
        if len(self.incomplete):
            kept = np.sort(np.concatenate([kept, self.incomplete]))
        cursor = max(place.cursor, self.ready.item(count - 1) + 1 if count else 0)
        held = int(kept.searchsorted(cursor)) if len(kept) else 0
        cursor = kept.item(held) if held < len(kept) else self.until
        return Place(cursor, place.given + count, place.missed, kept[:held])


def _look(steps: Steps, view: View | None, place: Place, wanted: int, size: int) -> _Found:
    """Go through the queue, `size` ids at first, until `wanted` are ready or there are no more steps."""
    members, until = members_of(steps), place.cursor
    if view is None and members is None and not len(place.held_back):
        until = max(until, min(until + wanted, steps.stop))
        return _Found(place, np.arange(place.cursor, until), NO_IDS, until)
    # Another consumer may have seen newer steps than this read does.
    block, too_new = np.split(place.held_back, [place.held_back.searchsorted(steps.stop)])
    ready, incomplete, count = [NO_IDS], [too_new], 0
    while True:
        more = np.arange(until, min(until + min(size, _LARGEST_BLOCK), steps.stop))
        block, until = np.concatenate([block, more]), until + len(more)
        if not len(block):
            break
        is_ready, is_incomplete = _judge(steps, view, members, block)
        ready.append(block[is_ready])
        incomplete.append(block[is_incomplete])
        count += len(ready[-1])
        if count >= wanted:
            break
        block, size = NO_IDS, 2 * size
    return _Found(place, np.concatenate(ready), np.concatenate(incomplete), until)


def _judge(steps: Steps, view: View | None, members: Members | None, ids: Array) -> tuple[Array, Array]:
    """Two masks: of the ids that can be given now, and of those that may be given later."""
    if members is None:
        return _judge_view(steps, view, ids)
    if members.has_rule and getattr(view, "across_episodes", False):
        raise NotImplementedError(
            f"a Queue cannot give {view} from a subset with a rule, which has yet to judge the episodes that such a "
            "window runs into. Omit across_episodes, or read the whole buffer"
        )
    is_ready, is_incomplete = np.zeros(len(ids), bool), np.zeros(len(ids), bool)
    is_member = members.mask(ids)
    is_incomplete[~is_member] = members.may_join(ids[~is_member])
    is_ready[is_member], is_incomplete[is_member] = _judge_view(steps, view, ids[is_member])
    return is_ready, is_incomplete


def _judge_view(steps: Steps, view: View | None, ids: Array) -> tuple[Array, Array]:
    fits, is_complete = getattr(view, "fits", None), getattr(view, "is_complete", None)
    fit = np.ones(len(ids), bool) if fits is None or not len(ids) else np.array(fits(steps, ids), bool)
    if is_complete and len(ids):
        complete = np.asarray(is_complete(steps, ids), bool)
    else:  # all that is known is that it may come to fit while the episode goes on
        complete = fit.copy()
        complete[~fit] = have_ended(steps, ids[~fit])
    return fit & complete, ~complete


class Backlog:
    """Counts the ids that a queue has ready, again and again, without taking any."""

    def __init__(self, queue: Queue, view: View | None, wanted: int) -> None:
        self._queue, self._view, self._wanted = queue, view, wanted
        self._seen: tuple[object, ...] = ()
        self._place = Place(0)  # where the last count ended, so that the next does not repeat its work

    def count(self, steps: Steps) -> int:
        """If enough are ready, it may stop counting."""
        file = _file_of(self._queue, steps)
        stored = file.peek(steps.start)
        if (seen := (steps, file.openings, stored.cursor, stored.given)) != self._seen:
            self._seen, self._place = seen, stored
        place = self._place.after_expiry(steps.start)
        if self._view is None and members_of(steps) is None:
            return len(place.held_back) + max(0, steps.stop - place.cursor)
        found = _look(steps, self._view, place, self._wanted, self._wanted + _SPARE_IDS)
        self._place = Place(found.until, held_back=np.sort(np.concatenate([found.ready, found.incomplete])))
        return len(found.ready)
