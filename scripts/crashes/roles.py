"""What each process of a crew does in one turn, and enters in the ledger."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import Field, Newest, NStep, Prioritized, Queue, RateLimit, ReplayBuffer, Window
from mmreplay.errors import BusyError, NotEnoughStepsError, NotLiveError
from mmreplay.store import labelling

from .fields import assert_whole, create, ends_episode, steps
from .ledger import STREAM, Ledger

CAPACITY, SPLIT = 400, 110
CAPACITIES = (200, CAPACITY, 600)  # of a store that is resized
MIN_STEPS = 20
MOST_STEPS = 40  # in one call
QUEUE = "learner"

ADDERS = ("add", "extend", "vector", "change")
CONSUMERS = ("consume", "compete")
MOST_IDS = {"read": 32, "prioritize": 16, "consume": 16, "compete": 16}
"""For each role that samples, its largest batch."""


def priority_of(numbers: np.ndarray) -> np.ndarray:
    return 1 + numbers % 7 / 8


@dataclass(frozen=True)
class Plan:
    """What one store has."""

    encoding: str
    has_log: bool
    """Whether it has labels and a history."""
    limit: RateLimit | None
    limited: tuple[str, ...]
    """The roles that have the limit."""
    queue_view: Window | None


class Worker:
    """One process. A role's turn is the method of that name."""

    def __init__(
        self, folder: Path, plan: Plan, ledger: Ledger, roles: tuple[str, ...], role: str, n: int, rng: Any
    ) -> None:
        self.folder, self.plan, self.ledger, self.n, self.rng = folder, plan, ledger, n, rng
        self.index = roles.index(role)
        labelling._LEAST_ROWS = 64  # so that the labels are often being rewritten
        warnings.filterwarnings("ignore", "`wait` has seen no new step")  # the crew may have been frozen
        self.may_write = role == "change" if "change" in roles else role not in ("read", *CONSUMERS)
        self.buf = self._open(plan.limit if role in plan.limited else None, is_alone="change" in roles)
        if role not in (*ADDERS, *CONSUMERS):  # until a consumer has begun, a limit may hold the writers
            self.buf.wait(MIN_STEPS)
        self.per, self.has_twice = Prioritized(self.buf), "twice" in self.buf.schema
        if role == "vector":
            self.writer, self.streams = self.buf.vector_writer(3), n + np.arange(3) * STREAM
        elif role in CONSUMERS:
            self.queue, self.given = Queue(self.buf, QUEUE), ledger.given[CONSUMERS.index(role)]
        elif role == "change":
            with self._changing_to(self.buf.capacity, self.has_twice):  # a kill may have left either of two shapes
                self.buf.flush()

    def _open(self, limit: RateLimit | None, *, is_alone: bool) -> ReplayBuffer:
        path, plan = self.folder / "store", self.plan
        if not self.may_write:
            while not self.ledger.acknowledged:
                time.sleep(0.005)
            return ReplayBuffer(path, mode="r", limit=limit)
        capacity = None if is_alone and self.ledger.acknowledged else CAPACITY
        return create(path, plan.encoding, capacity=capacity, split=SPLIT, history=plan.has_log, limit=limit)

    # Adding

    def add(self) -> None:
        for step in [self._steps(n) for n in range(self.n, self.n + 8)]:
            with self.ledger.counting(self.index, 1):
                at = self.buf.add(step)
                self._acknowledge([at], step["n"])
            if self.plan.has_log and ends_episode(step["n"]):
                self.buf.end_episode(last=step["n"], note=f"ends with {step['n']}")
                self.ledger.labelled_at[at] = time.monotonic_ns()
        self.n += 8
        self._pause()

    def extend(self) -> None:
        size = int(self.rng.integers(1, MOST_STEPS))
        block = self._steps(range(self.n, self.n + size))
        with self.ledger.counting(self.index, size):
            self._acknowledge(self.buf.extend(block), block["n"])
        self.n += size
        self._pause()

    def vector(self) -> None:
        where, block = self.rng.random(3) < 0.7, self._steps(self.streams)
        with self.ledger.counting(self.index, where.sum()):
            self._acknowledge(self.writer.add(block, where=where)[where], self.streams[where])
        self.streams = self.streams + where
        self._pause()

    def _steps(self, numbers: Any) -> dict[str, Any]:
        block = steps(numbers, self.plan.encoding)
        return block | {"twice": 2 * block["n"]} if self.has_twice else block

    def _acknowledge(self, ids: Any, numbers: np.ndarray) -> None:
        if len(ids):
            self.ledger.numbers[ids] = numbers
            self.ledger.stops[self.index] = ids[-1] + 1

    def _pause(self) -> None:
        time.sleep(self.rng.exponential(0.0005))

    # Sampling

    def read(self) -> None:
        windows = self._sample(8, view=Window(4, pad=True, across_episodes=True))
        assert (np.diff(windows["n"]) == windows.valid[:, 1:]).all(), "a window mixes streams"
        self._require_true(windows)
        self._require_true(self._sample(MOST_IDS["read"]))
        time.sleep(0.002)

    def prioritize(self) -> None:
        self._update(self._sample(MOST_IDS["prioritize"], selector=self.per, view=NStep(3), fields="n"))
        if self.plan.has_log:
            self._label(self._sample(4, selector=Newest(100), fields="n"))
        time.sleep(0.002)

    def consume(self) -> None:
        size, options = MOST_IDS["consume"], {"selector": self.queue, "view": self.plan.queue_view}
        while True:
            self.buf.wait(size, **options)
            with contextlib.suppress(NotEnoughStepsError), self.ledger.counting(self.index, size):
                batch = self.buf.sample(size, **options)
                self.given[batch.ids] += batch.valid.sum(axis=1) if self.plan.queue_view else 1
                break
        assert (np.diff(batch.ids) > 0).all(), "the queue does not give the oldest first"
        self._require_true(batch)
        time.sleep(0.002)

    compete = consume

    def _sample(self, size: int, **options: Any) -> Any:
        with self.ledger.counting(self.index, size):
            return self.buf.sample(size, **options)

    def _require_true(self, batch: Any) -> None:
        assert (batch.get("twice", 2 * batch["n"]) == 2 * batch["n"]).all(), "an added field has wrong values"
        assert_whole(batch, self.plan.encoding)

    def _update(self, batch: Any) -> None:
        """Set the priorities, and negate the values that are even."""
        ids, numbers, is_even = batch.ids, batch["n"], batch["n"] % 2 == 0
        self.per.update(ids, priority_of(numbers))
        self.buf.update(ids[is_even], value=-numbers[is_even])
        self.ledger.updated_at[ids] = time.monotonic_ns()

    def _label(self, batch: Any) -> None:
        with contextlib.suppress(NotLiveError):
            self.buf.label(self.buf.links(batch.ids)["episode"], writer=batch["n"] // STREAM)

    # Saving

    def snapshot(self) -> None:
        """Or a checkpoint, or a flush. The first turn takes both, so that each fault finds them."""
        while True:
            try:
                return self._save()
            except BusyError as error:  # a read-only buffer cannot hold a store still, and gives up after some attempts
                if self.may_write or "keep expiring" not in str(error):
                    raise

    def _save(self) -> None:
        ledger, began, stop = self.ledger, time.monotonic_ns(), self.buf.stop
        chance, is_first = self.rng.random(), not ledger.turns[self.index]
        if chance < 0.2 or is_first:
            self.buf.snapshot(self.folder / "snapshot")
            ledger.promise(snapshot=stop)
        if chance > 0.8 or is_first:
            # It cannot resume while others write, so those that a kill has left behind count towards `keep`.
            ledger.unacknowledged_checkpoints[0] += 1
            state = self.buf.state_dict(keep=1 + int(ledger.unacknowledged_checkpoints[0]))
            ledger.add_checkpoint({"state": state, "least": stop})
            ledger.unacknowledged_checkpoints[0] = 0
        elif chance >= 0.2:
            self.buf.flush()
        if self.may_write:
            ledger.promise(flushed_at=began, flushed=stop)
        time.sleep(self.rng.uniform(0, 0.02))

    # Changing in place

    def change(self) -> None:
        """The only writer does some of all that the writers of a larger crew do, and then changes the store."""
        buf, rng = self.buf, self.rng
        self.add()
        for _ in range(rng.integers(1, 6)):
            self.extend()
        newest = buf.get(buf.ids[-24::3], fields="n")
        self._update(newest)
        if self.plan.has_log:
            self._label(newest)
        if rng.random() < 0.3:
            capacity = int(rng.choice(CAPACITIES))
            with self._changing_to(capacity, self.has_twice), self.ledger.errand():
                buf.resize(capacity)
            return
        with self._changing_to(buf.capacity, not self.has_twice), self.ledger.errand():
            if self.has_twice:
                buf.drop_field("twice")
            else:
                by = rng.choice(["block", "episode"])
                buf.add_field("twice", lambda batch: 2 * batch["n"], fields="n", by=by, field=Field((), int))

    @contextlib.contextmanager
    def _changing_to(self, capacity: int, has_twice: bool) -> Iterator[None]:
        ledger, began, stop = self.ledger, time.monotonic_ns(), self.buf.stop
        ledger.shapes[ledger.changes_begun[0]] = stop, capacity, has_twice
        ledger.changes_begun[0] += 1
        yield
        ledger.promise(flushed_at=began, flushed=stop, changes=ledger.changes_begun[0])
        self.has_twice = has_twice
