"""What a crew was told is stored. It lies in memory that forked processes share, and that no fault touches."""

import contextlib
import json
import math
import mmap
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

STREAM = 10**7  # a step's number is its stream's times this, plus its place in the stream
_MOST_IDS = 1 << 22


def _shared(*shape: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, 8 * math.prod(shape)), np.int64).reshape(shape)


class Mark(NamedTuple):
    """What had been promised to survive a power cut, at one moment."""

    flushed_at: int
    flushed: int
    """The stop at the last flush."""
    snapshot: int
    """The least stop of the snapshot."""
    changes: int
    checkpoints: int


class Ledger:
    """An entry follows the call that it is about, unless its name says that the call has begun."""

    def __init__(self, roles: int) -> None:
        self.numbers, self.labelled_at, self.updated_at = _shared(3, _MOST_IDS)  # by id
        self.given = _shared(2, _MOST_IDS)
        """By consumer and id: how many steps the queue's view had, summed over the times that the id was given."""
        self.turns, self.stops, self.begun, self.done = _shared(4, roles)
        """By role. The last two count the steps that it has added, or the ids that it has sampled."""
        self.shapes = _shared(1 << 16, 3)
        """For each change in place that has begun: the stop, the capacity, and whether there is an added field."""
        self.changes_begun, self.is_doomed = _shared(2, 1)
        self.awaited_since = _shared(1)
        """When the wait for everyone to end a turn began, or 0."""
        self.unacknowledged_checkpoints = _shared(1)
        """How many have begun since the last that was acknowledged."""
        self.errands, self.in_errand, self.errand_ns = _shared(3, 1)
        """Of the calls at which faults are aimed: how many have begun, whether one is under way, and the last time."""
        self.failure = mmap.mmap(-1, 200)
        """The start of the message of an exception that has ended a process."""
        self._marks = _shared(len(Mark._fields))
        self._records, self._record_ends = mmap.mmap(-1, 1 << 26), _shared(1 << 16)

    def mark(self) -> Mark:
        return Mark(*self._marks.tolist())

    def promise(self, **values: int) -> None:
        for name, value in values.items():
            self._marks[Mark._fields.index(name)] = value

    @property
    def acknowledged(self) -> int:
        """The id after the newest acknowledged step."""
        return int(self.stops.max())

    @contextlib.contextmanager
    def counting(self, role: int, size: int) -> Iterator[None]:
        """Around a call that adds so many steps, or samples so many ids."""
        self.begun[role] += size
        try:
            yield
        except Exception:
            if not self.is_doomed[0]:  # a failing disk may also keep the call from being undone
                self.begun[role] -= size
            raise
        self.done[role] += size

    @contextlib.contextmanager
    def errand(self) -> Iterator[None]:
        """Around a call at which faults are aimed."""
        began, self.in_errand[0] = time.monotonic_ns(), True
        self.errands[0] += 1
        yield
        self.errand_ns[0], self.in_errand[0] = time.monotonic_ns() - began, False

    def add_checkpoint(self, record: dict[str, Any]) -> None:
        count, text = self.mark().checkpoints, json.dumps(record).encode()
        start = self._record_ends[count]
        self._records[start : start + len(text)] = text
        self._record_ends[count + 1] = start + len(text)
        self.promise(checkpoints=count + 1)

    def checkpoints_since(self, mark: Mark) -> list[dict[str, Any]]:
        """The record of the checkpoint that was the newest at the mark, and those of any later ones."""
        numbers = range(mark.checkpoints - 1, self.mark().checkpoints)
        return [json.loads(self._records[self._record_ends[k] : self._record_ends[k + 1]]) for k in numbers]
