"""What must not grow with the store: the time to a first batch, and private memory."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from mmreplay import ReplayBuffer

from .data import MILLION, filled
from .harness import Row, evict, files_in, in_fresh_process, private_memory, read_through, timed


def memory_after_use(path: str, count: str) -> float:
    filled(Path(path), int(count)).close()
    with ReplayBuffer(path) as buf:
        buf.snapshot(f"{path}-snapshot")
        for _ in range(2000):
            buf.sample(256)
        buf.verify()
        return private_memory()


def first_batch(path: Path) -> float:
    opened = []
    took = timed(lambda: (opened.append(ReplayBuffer(path)), opened[0].sample(256)))
    opened[0].close()
    return took


def run(folder: Path) -> Iterator[Row]:
    small, large = (in_fresh_process(memory_after_use, folder / "m" / str(n), n) for n in (MILLION, 10 * MILLION))
    yield Row("private memory, 10M steps", large, "at 1M", small, "B", within=20e6)
    shutil.rmtree(folder / "m")

    filled(path := folder / "small steps", 100 * MILLION, obs=4, action=1).close()
    files = files_in(path)
    for state, prepare in (("uncached", evict), ("cached", lambda _: None)):
        times = []
        for _ in range(3):
            prepare(path)
            opening = first_batch(path)
            prepare(path)
            times.append((opening, timed(lambda: read_through(files))))
        ours, whole = map(statistics.median, zip(*times, strict=True))
        yield Row(f"open and first batch, 100M small steps, {state}", ours, "reading the store", whole, at_most=0.01)
