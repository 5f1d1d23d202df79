"""Selectors and views, with an `add` between calls. Its time counts, for every contender."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torchrl.data import SliceSampler

from mmreplay import NStep, Prioritized, ReplayBuffer, Window

from . import peers
from .data import MILLION, adder, filled, make_steps
from .harness import Row, files_in, in_turns, read_through

PRIORITIES = np.random.default_rng(0).random(256)
TITLES = {
    "prioritized": "prioritized `sample(256)` and `update`",
    "windows": "16 windows of 64",
    "n-step": "3-step `sample(256)`",
}


def calls(buf: ReplayBuffer) -> dict[str, Callable[[], object]]:
    add, per = adder(buf), Prioritized(buf)
    return {
        "prioritized": lambda: (add(), per.update(buf.sample(256, selector=per).ids, PRIORITIES)),
        "windows": lambda: (add(), buf.sample(16, view=Window(64))),
        "n-step": lambda: (add(), buf.sample(256, view=NStep(3, 0.99))),
    }


def tangled(path: Path, steps: dict[str, np.ndarray]) -> ReplayBuffer:
    """Eight writers that take turns at random, as separate processes do."""
    buf, rng = ReplayBuffer(path, MILLION), np.random.default_rng(0)
    vector = buf.vector_writer(8)
    for at in range(0, 200_000, 8):
        vector.add({name: rows[at : at + 8] for name, rows in steps.items()}, where=rng.random(8) < 0.7)
    return buf


def run(folder: Path) -> Iterator[Row]:
    steps = make_steps(MILLION)
    buffers = filled(folder / "1M", MILLION), filled(folder / "10M", 10 * MILLION)
    small, large = map(calls, buffers)
    cpp, cpp_add = peers.cpp(steps, "PrioritizedReplayBuffer")
    sb3, sb3_add = peers.sb3(steps, "NStepReplayBuffer", n_steps=3)
    sampler = SliceSampler(slice_len=64, end_key="done")
    rl, rl_add = peers.torchrl({**steps, "done": steps["done"][:, None]}, folder / "torchrl", sampler=sampler)
    rivals = {
        "prioritized": ("cpprb", 1, lambda: (cpp_add(), cpp.update_priorities(cpp.sample(256)["indexes"], PRIORITIES))),
        "windows": ("TorchRL", 10, lambda: (rl_add(), rl.sample(16 * 64))),
        "n-step": ("SB3", 2, lambda: (sb3_add(), sb3.sample(256))),
    }
    for name, (peer, target, call) in rivals.items():
        read_through(files_in(folder))  # some hosts drop cached pages that lie idle for a few seconds
        for buf in buffers:  # and every page has been touched, as in a run that has gone on for a while
            buf.links(ids := np.arange(buf.start, buf.stop, 32)), buf.get(ids)
        for _ in range(300):
            small[name](), large[name]()
        took = in_turns({"1M": small[name], "10M": large[name], "peer": call}, 100)
        yield Row(TITLES[name], took["1M"], peer, took["peer"], better_by=target)
        yield Row(f"{TITLES[name]}, 10M steps", took["10M"], "at 1M", took["1M"], at_most=2)
    took = in_turns({"ours": calls(tangled(folder / "tangled", steps))["windows"], "peer": rivals["windows"][2]}, 50)
    measure = "16 windows of 64, from 8 unevenly interleaved writers"
    yield Row(measure, took["ours"], "TorchRL", took["peer"], at_most=0.1)
