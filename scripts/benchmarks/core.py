"""`sample`, `add` and `extend` on 1M cached steps, with default settings."""

import os
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mmreplay import ReplayBuffer

from . import peers
from .data import MILLION, adder, filled, make_steps
from .harness import Row, files_in, in_turns, read_through, timed


def run(folder: Path) -> Iterator[Row]:
    steps, ours = make_steps(MILLION), filled(folder / "ours", MILLION)
    (sb3, sb3_add), (_, cpp_add) = peers.sb3(steps), peers.cpp(steps)
    buffers = {"ours": ours, "SB3": sb3, "TorchRL": peers.torchrl(steps, folder / "torchrl")[0]}

    read_through(files_in(folder))
    took = in_turns({name: partial(buf.sample, 256) for name, buf in buffers.items()}, 300)
    for peer in ("SB3", "TorchRL"):
        yield Row("`sample(256)`", took["ours"], peer, took[peer], better_by=2.5)

    # Long turns, so that new chunks and commits count.
    took = in_turns({"ours": adder(ours), "SB3": sb3_add, "cpprb": cpp_add}, 100_000, 7)
    yield Row("`add`", took["ours"], "SB3", took["SB3"], at_most=0.75)
    yield Row("`add`", took["ours"], "cpprb", took["cpprb"], better_by=3)
    with ReplayBuffer(folder / "ours") as second:
        took = in_turns({"ours": adder(second), "SB3": sb3_add}, 100_000, 5)
    yield Row("`add`, as one of several writers", took["ours"], "SB3", took["SB3"], at_most=1.25)

    block, times = make_steps(100_000), []
    with ReplayBuffer(folder / "extend") as buf, open(folder / "plain", "wb", buffering=0) as file:
        for _ in range(21):
            times.append([timed(lambda: buf.extend(block)), timed(lambda: [file.write(a) for a in block.values()])])
            buf.flush()
            os.fsync(file.fileno())
    extend, plain = map(statistics.median, zip(*times, strict=True))
    yield Row("`extend`, 100,000 steps", extend, "a plain write", plain, at_most=2)
