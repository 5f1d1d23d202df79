"""Today's code against the last release, in one process and in many short turns, on 1M cached steps."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import release

import mmreplay

from .data import MILLION, adder, make_steps
from .harness import Row, files_in, median_ratio, read_through


def _calls(package: ModuleType, folder: Path) -> dict[str, tuple[Callable[[], object], int]]:
    """What to time, and how many calls make a turn."""
    buf, shared = (package.ReplayBuffer(folder / name, capacity=MILLION, seed=0) for name in ("alone", "shared"))
    block, eight = make_steps(100_000), make_steps(8)
    for _ in range(10):
        buf.extend(block)
    buf.flush()
    if not (folder.parent / "read").exists():  # one for both, since where pages lie in memory is worth several percent
        buf.snapshot(folder.parent / "read")
    read_through(files_in(folder))
    reader = package.ReplayBuffer(folder.parent / "read", mode="r", seed=0)
    second, per, vector = package.ReplayBuffer(shared.path), package.Prioritized(buf), shared.vector_writer(8)

    options = {
        "`out=`": {"out": reader.sample(32)},
        "`Newest`": {"selector": package.Newest(1000)},
        "`Episodes`": {"selector": package.Episodes(range(0, MILLION, 2000))},
        "`Epochs`": {"selector": package.Epochs(0)},
        "`NStep(3)`": {"view": package.NStep(3)},
        "a padded `Window(8)`": {"view": package.Window(8, pad=True, before=2)},
    }

    def prioritized(size: int) -> None:
        batch: Any = buf.sample(size, selector=per)
        per.update(batch.ids, batch["reward"])

    return {
        **{f"`sample({size})`": (partial(reader.sample, size), 20_000 // (size + 50)) for size in (32, 256, 4096)},
        **{f"`sample(32)` with {name}": (partial(reader.sample, 32, **given), 100) for name, given in options.items()},
        "3-step `sample(256)`": (partial(reader.sample, 256, view=package.NStep(3)), 40),
        "16 windows of 64": (partial(reader.sample, 16, view=package.Window(64)), 40),
        **{f"prioritized `sample({size})` and `update`": (partial(prioritized, size), 15) for size in (32, 256)},
        "`add`": (adder(buf), 2000),
        "`add`, as one of several writers": (adder(second), 2000),
        "a vector's `add`, 8 environments": (partial(vector.add, eight), 40),
    }


def run(folder: Path) -> Iterator[Row]:
    if (source := release.unpack(folder / "source")) is None:
        print(f"The comparison with the release {release.ABSENT}.", file=sys.stderr)
        return
    ours, theirs = _calls(mmreplay, folder / "ours"), _calls(release.load(source), folder / "theirs")
    for measure, (call, repeat) in ours.items():
        ratio, seconds = median_ratio(call, theirs[measure][0], repeat)
        yield Row(measure, ratio * seconds, "release 0.1", seconds, at_most=1.05)
