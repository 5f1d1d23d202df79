"""Faults in the caller's own process: reads that are done again, signals, and odd requests."""

import contextlib
import signal
import sys
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from benchmarks.harness import disk_use

from mmreplay import Epochs, ReplayBuffer
from mmreplay.errors import SchemaError
from tests.helpers import assert_whole, create, in_child, steps

from .scribes import trials


def rereads(folder: Path, seed: int, count: int) -> str:
    """In the middle of a reader's batches, writers open the store, or restore it to the same steps."""

    class Meddling:
        def read(self, found: Any, ids: Any, fields: Any) -> Any:
            if (chance := rng.random()) < 0.3:
                with ReplayBuffer(place / "store") as writer:
                    if chance < 0.15:
                        writer.restore(place / "saved")
            return found.read(ids, fields), {}

    rng = Random(seed)
    for place, encoding in trials(folder, count):
        with create(place / "store", encoding, split=32) as buf:
            buf.extend(steps(range(60), encoding))
            buf.snapshot(place / "saved")
        with ReplayBuffer(place / "store", mode="r") as buf:
            epochs = Epochs(rng.getrandbits(32))
            drawn = np.concatenate([buf.sample(6, selector=epochs, view=Meddling())["n"] for _ in range(10)])
        assert sorted(drawn) == list(range(60)), "an epoch skipped steps"
    return f"{count} epochs under writers that came and went: each step once"


def signals(folder: Path, seed: int, count: int) -> str:
    """A handler raises at random moments of reads, on a store that keeps outgrowing its maps."""

    def interrupt(*_: object) -> None:
        if armed:
            armed.clear()
            raise ZeroDivisionError

    def child(path: Path, encoding: str, rng: Random) -> None:
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None  # Python reports an exception that lands in a finalizer, and drops it
        buf = create(path, encoding, split=1)
        buf.extend(steps(range(64), encoding))
        readers = [ReplayBuffer(path, mode="r") for _ in range(30)]
        for reader in readers:
            reader.get(np.arange(64))
        buf.add(steps(64, encoding))
        for reader in readers:
            with contextlib.suppress(ZeroDivisionError):
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-3))
                len(reader)
                armed.clear()
            assert_whole(batch := reader.get(np.arange(65)), encoding)
            assert (batch["n"] == batch.ids).all()

    armed: list[bool] = []
    for trial, (place, encoding) in enumerate(trials(folder, count)):
        in_child(child, place / "store", encoding, Random(seed * count + trial))
    return f"{30 * count} timers set against reads: the next read was right each time"


def odd_requests(folder: Path, seed: int, count: int) -> str:
    """Stores that are very wide or very long must stay small, and near misses must not pass."""
    rng = Random(seed)
    for place, _ in trials(folder, count):
        values = rng.choice([[1.0], [1.0], ["a"], [1.0, "a"]])
        step = {f"f{k}": rng.choice(values) for k in range(rng.choice([1, 30, 200]))}
        with ReplayBuffer(place / "store", rng.choice([None, 10**6, 10**12])) as buf:
            buf.add(step)
            misspelt = defaultdict(float, {"g" + name[1:] if name == "f0" else name: v for name, v in step.items()})
            with contextlib.suppress(SchemaError):
                buf.add(misspelt)
            assert len(buf) == 1, "a step with a misspelt field was stored"
            for note in rng.sample([1, True, 1.0], 3):
                buf.attrs["k"] = note
                assert repr(buf.attrs["k"]) == repr(note), "a change to a note was dropped"
        assert disk_use(place) < 100e6, f"one step of {len(step)} fields takes {disk_use(place) >> 20} MiB"
    return f"{count} wide or long stores: each under 100 MB, with no near miss taken for a match"
