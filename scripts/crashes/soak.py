"""Many laps of the ring, with a rate limit, a queue, snapshots and checkpoints, after which nothing may have grown."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from benchmarks.harness import disk_use, private_memory

from mmreplay import Prioritized, Queue, RateLimit, ReplayBuffer, Window

from . import twins
from .fields import SCHEMAS, assert_whole, create, steps

_CAPACITY, _SPLIT = 4000, 500
_LIMIT = RateLimit(1.48, slack=1000, timeout=0)  # for each 200 steps, 296 ids are sampled
# For each measure: how much larger it may be late than early, as a factor and then a sum.
_SLACK = {"seconds": (1.25, 0), "maps": (1, 20), "descriptors": (1, 2), "memory": (1, 4e6), "disk": (1.1, 0)}


def _lap(buf: ReplayBuffer, reader: ReplayBuffer, encoding: str) -> list[float]:
    began, per = time.process_time(), Prioritized(buf)
    queue, view = Queue(reader, "learner"), Window(3, pad=True)
    for _ in range(_CAPACITY // 200):
        buf.extend(steps(range(buf.stop, buf.stop + 180), encoding))
        for _ in range(20):
            buf.add(steps(buf.stop, encoding))
        per.update(buf.sample(32, selector=per, view=Window(4)).ids, np.arange(32))
        assert_whole(reader.sample(64), encoding)
        assert (np.diff(reader.sample(200, selector=queue, view=view, fields="n").ids) == 1).all()
    seconds = time.process_time() - began
    buf.snapshot(buf.path.with_name(f"{buf.path.name}-snapshot"))
    assert reader.verify() == _CAPACITY
    assert not queue.missed and abs(buf.lead) < 10, f"the queue has missed {queue.missed}, at a lead of {buf.lead}"
    buf.state_dict(keep=2)
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    disk = disk_use(buf.path) + disk_use(Path(f"{buf.path}.checkpoints"))
    return [seconds, maps, len(os.listdir("/proc/self/fd")), private_memory(), disk]


@contextlib.contextmanager
def _laps(path: Path, encoding: str, seed: int) -> Iterator[Callable[[], list[float]]]:
    buf = create(path, encoding, capacity=_CAPACITY, split=_SPLIT, seed=seed, limit=_LIMIT)
    # So that no lap ends at a chunk's border, where an idle writer closes its files, and the queue has whole windows.
    buf.extend(steps(range(3), encoding))
    with buf, ReplayBuffer(path, mode="r", limit=_LIMIT) as reader:
        yield lambda: _lap(buf, reader, encoding)


def run(folder: Path, seed: int, count: int) -> str:
    """Compares the second tenth of the laps with the last; for speed, further laps in turns with a young store's."""
    lines, tenth = [], max(2, count // 10)
    for number, encoding in enumerate(SCHEMAS, seed):
        with twins.in_turn(number), _laps(folder / encoding, encoding, seed) as lap:
            kernel, laps = twins.describe(), np.array([lap() for _ in range(count)])
            early, late = np.median(laps[tenth : 2 * tenth], axis=0), np.median(laps[-tenth:], axis=0)
            with _laps(folder / f"young-{encoding}", encoding, seed) as young:
                early[0], late[0] = np.median([(young()[0], lap()[0]) for _ in range(11)][2:], axis=0)
        figures = [f"{name} {a:.4g} to {b:.4g}" for name, a, b in zip(_SLACK, early, late, strict=True)]
        for figure, (factor, more), a, b in zip(figures, _SLACK.values(), early, late, strict=True):
            assert b <= a * factor + more, f"{encoding}: {figure}"
        lines.append(f"\n  {encoding}, {kernel}: {', '.join(figures)}")
    return f"{count} laps in each encoding{''.join(lines)}"
