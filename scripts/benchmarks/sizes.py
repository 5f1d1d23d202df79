"""Sweeps over the number of environments and the batch size, on 1M cached steps, with and without the kernel."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import NStep, Prioritized, ReplayBuffer

from . import peers
from .data import MILLION, filled, make_steps
from .harness import Row, beside_a_busy_thread, files_in, in_turns, read_through, without_kernel

ENVIRONMENTS = [1, 2, 4, 8, 16, 64, 256, 1024, 4096]
BATCHES = [32, 64, 128, 256, 1024, 4096]


def vectors(folder: Path) -> Iterator[Row]:
    """A turn has 40,000 steps or more, so that new chunks count. Between turns, all that was written is synced."""
    ours, twin = filled(folder / "ours", MILLION), filled(folder / "twin", MILLION)
    for count in ENVIRONMENTS:
        steps = make_steps(count)
        with open(folder / "plain", "wb", buffering=0) as file:
            calls = {
                "ours": partial(ours.vector_writer(count).add, steps),
                "twin": without_kernel(partial(twin.vector_writer(count).add, steps)),
                "SB3": peers.sb3_vector(steps, MILLION),
                "a plain write": lambda file=file, steps=steps: [file.write(rows) for rows in steps.values()],
            }
            if count < 1024:
                del calls["a plain write"]

            def sync(file: Any = file) -> None:
                ours.flush(), twin.flush(), os.fsync(file.fileno())

            took = in_turns(calls, max(40_000 // count, min(5000, 200_000 // count)), 9, between=sync)
        measure, curve = f"a vector's `add` of {count:,}", {"curve": "a vector's `add`", "size": count}
        target = 1.25 if count <= 8 else 2 if count <= 64 else None
        yield Row(measure, took["ours"], "SB3", took["SB3"], at_most=target, twin=took["twin"], **curve)
        if count in (1, 8, 64):
            yield Row(f"{measure}, without the kernel", took["twin"], "SB3", took["SB3"], at_most=5)
        if count >= 1024:
            yield Row(measure, took["ours"], "a plain write", took["a plain write"], at_most=3)


def unpaused_vectors(folder: Path) -> Iterator[Row]:
    """A turn has 2M steps, so it includes the commits with which a full store frees its expired chunks."""
    usual, wide = ReplayBuffer(folder / "usual", MILLION), ReplayBuffer(folder / "wide", MILLION, split=MILLION // 2)
    for count, target in {8: 1.25, 64: 2, 1024: None}.items():
        steps = make_steps(count)
        calls = {
            "usual": partial(usual.vector_writer(count).add, steps),
            "wide": partial(wide.vector_writer(count).add, steps),
            "SB3": peers.sb3_vector(steps, MILLION),
        }
        took = in_turns(calls, 2 * MILLION // count, 5, between=lambda: (usual.flush(), wide.flush()))
        measure = f"a vector's `add` of {count:,}, with no pause"
        yield Row(measure, took["usual"], "SB3", took["SB3"], at_most=target)
        yield Row(f"{measure} and `split={wide.split:_}`", took["wide"], "SB3", took["SB3"], at_most=target)


def _prioritized(buf: ReplayBuffer, cpp: Any, size: int) -> dict[str, Callable[[], object]]:
    per, priorities = Prioritized(buf), np.random.default_rng(0).random(size)
    return {
        "ours": lambda: per.update(buf.sample(size, selector=per).ids, priorities),
        "cpprb": lambda: cpp.update_priorities(cpp.sample(size)["indexes"], priorities),
    }


def batches(folder: Path) -> Iterator[Row]:
    steps, buf = make_steps(MILLION), filled(folder / "read", MILLION)
    cpp, cpp_per = peers.cpp(steps)[0], peers.cpp(steps, "PrioritizedReplayBuffer")[0]

    def sweep(curve: str, calls_for: Callable[[int], Any], targets: dict[int, float]) -> Iterator[Row]:
        for size in BATCHES:
            calls = calls_for(size)
            peer = list(calls)[1]
            read_through(files_in(buf.path))  # some hosts drop cached pages that lie idle for a few seconds
            buf.links(ids := np.arange(0, MILLION, 16)), buf.get(ids)
            took = in_turns({**calls, "twin": without_kernel(calls["ours"])}, 60_000 // (size + 100))
            options = {"at_most": targets.get(size), "twin": took["twin"], "curve": curve, "size": size}
            yield Row(f"{curve} of {size:,}", took["ours"], peer, took[peer], **options)

    halves = {size: 0.6 if size < 256 else 0.5 for size in BATCHES}
    yield from sweep("`sample`", lambda n: {"ours": partial(buf.sample, n), "cpprb": partial(cpp.sample, n)}, halves)
    yield from sweep("prioritized `sample` and `update`", partial(_prioritized, buf, cpp_per), halves)
    for view in (NStep(3), NStep(5)):
        yield from sweep(
            f"{view.n}-step `sample`",
            lambda n, view=view: {"ours": partial(buf.sample, n, view=view), "plain `sample`": partial(buf.sample, n)},
            dict.fromkeys(BATCHES[:-1], 2.5),
        )

    with beside_a_busy_thread():
        took = in_turns(_prioritized(buf, cpp_per, 256), 20, 7)
    measure = "prioritized `sample` and `update` of 256, beside a busy thread"
    yield Row(measure, took["ours"], "cpprb", took["cpprb"], at_most=1)


def run(folder: Path) -> Iterator[Row]:
    yield from vectors(folder)
    yield from unpaused_vectors(folder)
    yield from batches(folder)
