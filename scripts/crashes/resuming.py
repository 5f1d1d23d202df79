"""Going back to a trainer's checkpoints, and a trainer that does so whenever it starts."""

import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import Queue, RateLimit, ReplayBuffer

from .crew import Crew
from .fields import assert_whole, create, ends_episode, steps
from .in_step import drain, require_reset
from .ledger import Ledger, Mark
from .roles import QUEUE

_LIMIT = RateLimit(2, slack=1e9)  # it only counts, since one process is both sides


def newest_checkpoint(ledger: Ledger, mark: Mark, folder: Path) -> dict[str, Any]:
    """The record of the newest that was acknowledged at the mark, as it lies in `folder`.

    A crew that is not frozen goes on between the mark and the fault, and may rightly delete that one for a later one.
    """
    records, place = ledger.checkpoints_since(mark), folder / "store.checkpoints"
    for record in records:
        if (place / record["state"]["name"]).exists():
            record["state"]["folder"] = str(place)
            return record
    raise AssertionError(f"the newest checkpoint that was acknowledged, {records[0]['state']['name']}, is gone")


def _numbers(buf: ReplayBuffer) -> list[int]:
    return buf.get(buf.ids, fields="n")["n"].tolist() if len(buf) else []


def load(buf: ReplayBuffer, state: dict[str, Any]) -> None:
    """The steps and the lead must go back, and whatever steps that discards must be set aside."""
    place, before = Path(f"{buf.path}.checkpoints"), _numbers(buf)
    earlier = set(place.glob("replaced-*"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the store at .* had moved on")
        buf.load_state_dict(state)
    assert buf.ids == range(*state["ids"]), f"a checkpoint of the ids {state['ids']} has loaded as {buf.ids}"
    assert not buf.limit or buf.lead == round(state["lead"] or 0), f"the lead is {buf.lead}, and was {state['lead']}"
    is_kept = set(before) <= set(_numbers(buf))
    for path in set(place.glob("replaced-*")) - earlier:
        with ReplayBuffer(path, mode="r") as aside:
            is_kept |= _numbers(aside) == before
    for path in place.glob("replaced-*"):  # they would make each simulated cut slower than the last
        shutil.rmtree(path)
    assert is_kept, "a load has discarded steps"


def require_queue_at(buf: ReplayBuffer, state: dict[str, Any]) -> None:
    cursor, _, _, held_back = state["queues"].get(QUEUE, (0, 0, 0, []))
    left = [at for at in buf.ids if at >= cursor or at in held_back]
    assert drain(buf).tolist() == left, "the queue is not back where it was at the checkpoint"


@contextmanager
def spare_store(limit: RateLimit | None) -> Iterator[ReplayBuffer]:
    """An empty one, into which a checkpoint can be loaded while its own store is in use."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place, ReplayBuffer(f"{place}/store", limit=limit) as buf:
        yield buf


class Trainer(Crew):
    """One process that keeps two checkpoints, and resumes from the newest whose state it has saved."""

    roles = ("train",)
    errands_a_round = 8  # the first one or two are spent on resuming

    def traits(self) -> list[str]:
        return ["in a trainer's store", *["amid a checkpoint, a load or a restore"] * int(self.ledger.in_errand[0])]

    def work(self, role: str, n: int, rng: np.random.Generator) -> Callable[[], None]:
        ledger = self.ledger
        buf = create(self.folder / "store", self.encoding, capacity=200, split=64, history=True, limit=_LIMIT)
        queue = Queue(buf, QUEUE)

        def resume() -> None:
            record = newest_checkpoint(ledger, ledger.mark(), self.folder)
            if rng.random() < 0.3:
                with ledger.errand():
                    buf.restore(Path(record["state"]["folder"], record["state"]["name"]))
                require_reset(buf, "a restore")
            with ledger.errand():
                load(buf, record["state"])
            assert _numbers(buf) == record["numbers"], "the checkpoint has other steps than the store had"
            ledger.stops[0] = buf.stop

        def train() -> None:
            nonlocal n
            block = steps(range(n, n := n + rng.integers(1, 100)), self.encoding)
            buf.extend(block)
            if ends_episode(n - 1):
                buf.end_episode(last=n - 1)
            buf.sample(rng.integers(buf.wait(1, selector=queue)) + 1, selector=queue, fields="n")
            ledger.stops[0] = buf.stop

        def turn() -> None:
            train()
            has_saved = ledger.mark().checkpoints > 0
            if has_saved and rng.random() < 0.1:
                resume()
                return
            record = {"numbers": _numbers(buf), "lead": buf.lead, "ready": buf.wait(0, selector=queue)}
            with ledger.errand():
                record["state"] = buf.state_dict(keep=2)
                time.sleep(rng.uniform(0, 0.02))  # the model is being saved
            if has_saved:
                newest_checkpoint(ledger, ledger.mark(), self.folder)  # which is still needed, if a kill comes now
            if has_saved and rng.random() < 0.2:  # as if one had
                resume()
            else:
                ledger.add_checkpoint(record)

        if ledger.mark().checkpoints:
            resume()
        return turn

    def check_kill(self, *, recover: bool) -> None:
        if recover and not self.processes:
            self.check_cut(self.folder, self.ledger.mark())
        else:
            with spare_store(_LIMIT) as buf:
                self._check_load(buf, self.folder, self.ledger.mark())

    def check_cut(self, folder: Path, mark: Mark) -> bool:
        with ReplayBuffer(folder / "store", mode="r+", limit=_LIMIT) as buf:
            assert buf.verify() == len(buf) > 0
            assert_whole(buf.get(buf.ids), self.encoding)
            is_lossy = not self.ledger.in_errand[0] and buf.stop < self.ledger.acknowledged
            ids = buf.extend(steps(range(20), self.encoding))
            assert drain(buf)[-len(ids) :].tolist() == list(ids), "the queue skips new steps"
            self._check_load(buf, folder, mark)
        return is_lossy

    def _check_load(self, buf: ReplayBuffer, folder: Path, mark: Mark) -> None:
        record = newest_checkpoint(self.ledger, mark, folder)
        load(buf, record["state"])
        assert _numbers(buf) == record["numbers"], "the checkpoint has other steps than the store had"
        assert_whole(buf.get(buf.ids), self.encoding)
        assert buf.episodes(history=True)["length"].sum() == buf.stop, "the history has lost or gained steps"
        assert buf.lead == record["lead"], f"the lead is {buf.lead}, and was {record['lead']}"
        left = buf.ids[len(buf) - record["ready"] :]
        assert drain(buf).tolist() == list(left), "the queue is not back where it was at the checkpoint"
