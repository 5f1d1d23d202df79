"""What a rate limit and a queue cost: to calls that need not wait, and to a process that does."""

import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from mmreplay import NStep, Queue, RateLimit, ReplayBuffer, Window

from .data import MILLION, adder, filled, make_steps
from .harness import Row, files_in, median_ratio, read_through

NEVER_WAITS = RateLimit(8, slack=1e15)
LONG_WAIT, WAKINGS = 3, 100


def run(folder: Path) -> Iterator[Row]:
    yield from _free_calls(folder)
    yield from _queues(folder)
    yield from _waits(folder)


def _row(measure: str, ours: Callable[[], object], plain: Callable[[], object], repeat: int, most: float | None) -> Row:
    ratio, theirs = median_ratio(ours, plain, repeat)
    return Row(measure, ratio * theirs, "the plain call", theirs, at_most=most)


def _free_calls(folder: Path) -> Iterator[Row]:
    for name in ("plain", "limited"):
        filled(folder / name, MILLION).close()
    read_through(files_in(folder))
    plain, limited = ReplayBuffer(folder / "plain"), ReplayBuffer(folder / "limited", limit=NEVER_WAITS)
    learner = ReplayBuffer(plain.path, mode="r", limit=NEVER_WAITS)  # the same pages, which two stores would not have
    for size in (32, 256, 4096):
        calls = partial(learner.sample, size), partial(plain.sample, size)
        yield _row(f"`sample({size})` under a limit", *calls, 25_600 // size, 1.2 if size == 256 else None)
    yield _row("`add` under a limit", adder(limited), adder(plain), 2000, 1.5)
    steps = make_steps(64)
    calls = partial(limited.vector_writer(64).add, steps), partial(plain.vector_writer(64).add, steps)
    yield _row("a vector's `add` of 64 under a limit", *calls, 100, 1.5)
    with ReplayBuffer(plain.path) as second, ReplayBuffer(limited.path, limit=NEVER_WAITS) as second_limited:
        yield _row("`add` under a limit, as one of several writers", adder(second_limited), adder(second), 2000, 1.5)


def _queues(folder: Path) -> Iterator[Row]:
    buf = filled(folder / "queued", MILLION)
    read_through(files_in(folder / "queued"))
    for size, view in [(32, None), (256, None), (1024, None), (256, NStep(3)), (32, Window(64))]:
        queue = Queue(buf, f"{size} {view}"[:50])
        calls = partial(buf.sample, size, selector=queue, view=view), partial(buf.sample, size, view=view)
        shown = "" if view is None else ", `NStep(3)`" if isinstance(view, NStep) else f", `{view}`"
        yield _row(
            f"a queue's `sample({size})`{shown}",
            *calls,
            min(10, 4096 // size),
            1.5 if (size, view) == (256, None) else None,
        )


class _Role(NamedTuple):
    waits: Callable[[], object]
    releases: Callable[[], object]
    """In another process, this lets one call of `waits` go on."""
    follows: Callable[[], object] = lambda: None


def _role(who: str, path: Path) -> _Role:
    if who in ("an actor", "a learner"):
        buf = ReplayBuffer(path, limit=RateLimit(1, slack=0))
        calls = adder(buf), partial(buf.sample, 1)
        return _Role(*(calls if who == "an actor" else calls[::-1]))
    buf = ReplayBuffer(path)
    options: dict[str, Any] = {"selector": Queue(buf, "learner"), "view": NStep(3) if "NStep" in who else None}
    return _Role(partial(buf.wait, 1, **options), adder(buf), partial(buf.sample, 1, **options))


def _wait_again_and_again(who: str, path: Path, pipe: Connection) -> None:
    role = _role(who, path)
    while True:
        began, used = time.monotonic(), time.process_time()
        role.waits()
        report = began, time.monotonic(), time.process_time() - used
        role.follows()
        pipe.send(report)


def _waits(folder: Path) -> Iterator[Row]:
    for who in ("an actor", "a learner", "a queue's `wait`", "a queue's `wait` with `NStep(3)`"):
        path, (ours, theirs) = folder / who, multiprocessing.Pipe()
        release = _role(who, path).releases
        process = multiprocessing.get_context("spawn").Process(target=_wait_again_and_again, args=(who, path, theirs))
        process.start()
        while not ours.poll(0.5) and who != "an actor":
            release()
        pauses = [1.0, *[LONG_WAIT] * 5, *(random.uniform(0.05, 0.5) for _ in range(WAKINGS))]
        delays, shares = [], []
        for pause in pauses:
            time.sleep(pause)
            while ours.poll():
                ours.recv()
            release()
            released = time.monotonic()
            began, ended, used = ours.recv()
            delays.append(max(0, ended - released))
            shares.append(used / (ended - began))
        process.kill()
        long, short, delay = map(statistics.median, (shares[1:6], shares[6:], delays[6:]))
        yield Row(f"{who}: processor time a second, in a wait of {LONG_WAIT} s", long, "a core", 1, at_most=0.02)
        yield Row(f"{who}: the same in waits of 0.05 to 0.5 s", short, "a core", 1, at_most=0.02)
        yield Row(f"{who}: the delay in going on", delay, "the target", 0.005, at_most=1)
