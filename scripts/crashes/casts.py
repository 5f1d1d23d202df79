"""The crews whose stores are held against the ledger, step by step."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from mmreplay import RateLimit, ReplayBuffer, Window
from mmreplay.store.page import SharedPage
from mmreplay.store.system.folder import Folder

from . import resuming
from .audit import ALWAYS, Due, compare
from .crew import Crew
from .fields import steps
from .in_step import Books, drain
from .ledger import Mark
from .roles import ADDERS, CONSUMERS, MIN_STEPS, MOST_IDS, Plan, Worker


def draw_plan(encoding: str, rng: np.random.Generator) -> Plan:
    """A limit holds the writers up, and so makes their races rarer. That is why some stores have none."""
    has_log, chance, slack = bool(rng.random() < 0.7), rng.random(), float(rng.choice([0, 100, 1000]))
    view = Window(3, pad=True) if rng.random() < 0.7 else None
    if chance < 0.3:
        return Plan(encoding, has_log, None, (), view)
    if chance < 0.5:  # the queue alone samples, and with no steps in hand it often needs a wider slack
        return Plan(encoding, has_log, RateLimit(1, 1, slack), (*ADDERS, *CONSUMERS, "snapshot"), view)
    rate = float(rng.choice([1.5, 4]))
    return Plan(encoding, has_log, RateLimit(rate, MIN_STEPS, slack), (*ADDERS, *MOST_IDS, "snapshot"), view)


class Writers(Crew):
    """Many writers, whose store keeps overflowing its capacity."""

    roles = ("add", "extend", "vector", "read", "prioritize", "snapshot", *CONSUMERS)

    def __init__(self, folder: Path, encoding: str, rng: np.random.Generator) -> None:
        super().__init__(folder, encoding, rng)
        self.plan = draw_plan(encoding, rng)
        self._books = Books(self.plan, self.ledger, self.roles)

    def work(self, role: str, first_number: int, rng: np.random.Generator) -> Callable[[], None]:
        return getattr(Worker(self.folder, self.plan, self.ledger, self.roles, role, first_number, rng), role)

    def traits(self) -> list[str]:
        found = {
            "with a queue, a snapshot and a checkpoint": True,
            "with labels and a history": self.plan.has_log,
            "with a rate limit": self.plan.limit,
            "amid a change in place": self.ledger.in_errand[0],
        }
        return [trait for trait, holds in found.items() if holds]

    def can_work(self, role: str) -> bool:
        running, limited = self.processes.keys(), set(self.plan.limited)
        if role == "snapshot" or (role not in limited and role not in CONSUMERS):
            return True
        # A queue alone cannot keep up a ratio above 1, and the side that is held keeps the other from going on.
        samplers = limited & ({"read", "prioritize"} if "read" in limited else set(CONSUMERS))
        return bool(running & set(ADDERS)) and bool(not limited or running & samplers)

    def check_kill(self, *, recover: bool) -> None:
        due, mark = Due(self.ledger.acknowledged, ALWAYS), self.ledger.mark()
        self._check_store(self.folder, mark, due, recover=recover and not self.processes)
        with ReplayBuffer(self.folder / "store", mode="r") as buf:
            self._books.check_kill(buf, [role for role in self.roles if role not in self.processes])
        self._check_saved(self.folder, mark, lambda: resuming.spare_store(self.plan.limit))

    def check_cut(self, folder: Path, mark: Mark) -> bool:
        path = folder / "store"
        cursor = SharedPage(Folder(str(path))).cursor
        stop = self._check_store(folder, mark, Due(mark.flushed, mark.flushed_at, mark.flushed), recover=True)
        with ReplayBuffer(path, mode="r", limit=self.plan.limit) as buf:
            self._books.check_cut(buf, shows_loss=cursor > stop)
        with ReplayBuffer(path) as buf:
            block = steps(range(50), self.encoding)
            ids = buf.extend(block | ({"twice": 2 * block["n"]} if "twice" in buf.schema else {}))
            buf.verify()
            table = buf.episodes()
            for name in {"last", "writer"} & table.keys():
                assert np.isnan(table[name][table["first_id"] >= ids.start]).all(), "a new episode has an old label"
            assert drain(buf).tolist() == list(ids), "after a power cut, the queue skips new steps"
        self._check_saved(folder, mark, lambda: ReplayBuffer(path, limit=self.plan.limit))
        return stop < self.ledger.acknowledged

    def _check_store(self, folder: Path, mark: Mark, due: Due, *, recover: bool) -> int:
        """Returns the store's stop."""
        found = []
        for mode in ("r", "r+") if recover else ("r",):
            with ReplayBuffer(folder / "store", mode=mode) as buf:
                self._compare(buf, mark, due)
                found.append((buf.ids, buf.capacity, buf.schema))
        assert found[0] == found[-1], "readers and writers recover unalike"
        ids, _, schema = found[0]
        assert not recover or (folder / "store/twice").exists() == ("twice" in schema), "a change has left files behind"
        return ids.stop

    def _compare(self, buf: ReplayBuffer, mark: Mark, due: Due) -> None:
        compare(buf, self.plan, self.ledger, due)

    def _check_saved(self, folder: Path, mark: Mark, open_store: Callable) -> None:
        """The snapshot, and the newest checkpoint, which is loaded into the store that `open_store` gives."""
        with ReplayBuffer(folder / "snapshot", mode="r") as buf:
            compare(buf, self.plan, self.ledger, Due(mark.snapshot))
        record = resuming.newest_checkpoint(self.ledger, mark, folder)
        with open_store() as buf:
            resuming.load(buf, record["state"])
            compare(buf, self.plan, self.ledger, Due(record["least"]))
            resuming.require_queue_at(buf, record["state"])


class Changer(Writers):
    """One writer that keeps changing its store in place. The others read it, and one of them also saves it."""

    roles = ("change", "read", "snapshot", *CONSUMERS)

    def rest_seconds(self, role: str, waited: float) -> float:
        """A read-only snapshot starts again at each change. On a slow disk, it needs a longer gap between two."""
        return super().rest_seconds(role, waited) + (waited / 4 if role == "change" else 0)

    def _compare(self, buf: ReplayBuffer, mark: Mark, due: Due) -> None:
        shapes = self.ledger.shapes[mark.changes - 1 : self.ledger.changes_begun[0]].tolist()
        stops = [stop for stop, *shape in shapes if shape == [buf.capacity, "twice" in buf.schema]]
        assert stops, "the store is neither as the last change that returned has left it, nor as a later one would"
        synced = stops[0]  # a change that has been made has flushed the steps before it
        super()._compare(buf, mark, Due(max(due.stop, synced), due.updates_until, max(due.mutable_until, synced)))
