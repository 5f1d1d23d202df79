"""Labels, history, subsets, changes in place and queries, at 10M steps in 100,000 episodes."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

from mmreplay import Field, Prioritized, ReplayBuffer

from .data import MILLION, make_steps
from .harness import (
    Row,
    disk_use,
    files_in,
    in_fresh_process,
    in_turns,
    median_ratio,
    peak_private_memory,
    read_through,
    timed,
)

LENGTH = 100


def _filled(path: Path, count: int, length: int = LENGTH, **options: object) -> ReplayBuffer:
    buf, block = ReplayBuffer(path, capacity=count, seed=0, **options), make_steps(100_000)
    block["done"] = np.arange(100_000) % length == length - 1
    for _ in range(count // 100_000):
        buf.extend(block)
    buf.flush()
    return buf


def _adder(buf: ReplayBuffer) -> Callable[[], int]:
    """Each call adds a step, and every hundredth ends an episode."""
    obs, action = (make_steps(1)[name][0] for name in ("obs", "action"))
    ends = itertools.cycle([False] * (LENGTH - 1) + [True])
    return lambda: buf.add(obs=obs, action=action, reward=1.0, next_obs=obs, done=next(ends))


def adding(folder: Path) -> Row:
    """One writer runs at a time, for longer than two commits, so that each pays for its own background thread."""

    def turn(history: bool) -> float:
        with ReplayBuffer(folder / str(history), capacity=10 * MILLION, history=history) as buf:
            add = _adder(buf)
            add()
            return timed(lambda: [add() for _ in range(MILLION)] and buf.flush()) / MILLION

    rounds = [(turn(True), turn(False)) if n % 2 else (turn(False), turn(True))[::-1] for n in range(21)]
    ratio, plain = np.median([ours / theirs for ours, theirs in rounds]), np.median([theirs for _, theirs in rounds])
    return Row("`add` with history, commits included", ratio * plain, "without", plain, at_most=1.05)


def sampling(folder: Path, count: int) -> Iterator[Row]:
    """The targets are for 10M steps."""
    hidden_limit, subset_limit = (1.3, 2) if count == 10 * MILLION else (None, None)
    buf = _filled(folder / "store", count)
    buf.snapshot(folder / "hiding")
    hiding, rng = ReplayBuffer(folder / "hiding"), np.random.default_rng(0)
    first_ids = buf.episodes()["first_id"]
    hiding.label(rng.choice(first_ids, len(first_ids) // 100, replace=False), hidden=True)
    read_through(files_in(folder))
    for one in (buf, hiding):  # maps all pages
        for _ in range(100):
            one.sample(count // 200)
    ratio, plain = median_ratio(partial(hiding.sample, 256), partial(buf.sample, 256), 50)
    measure = f"`sample(256)` with 1% hidden, {count:,} steps"
    yield Row(measure, ratio * plain, "none hidden", plain, at_most=hidden_limit)
    hiding.close()

    add = _adder(buf)

    def after_an_add(source: ReplayBuffer, **options: object) -> None:
        last = add()
        if last % LENGTH == LENGTH - 1:
            buf.end_episode(luck=rng.random())
        source.sample(256, **options)

    buf.label(first_ids, luck=rng.random(len(first_ids)))
    for share in (0.01, 0.5):
        subsets = {
            "a rule's": buf.subset(lambda table, s=share: table["luck"] < s),
            "a holdout's": buf.holdout(share)[1],
        }
        for name, subset in subsets.items():
            ratio, plain = median_ratio(partial(after_an_add, subset), partial(after_an_add, buf), LENGTH)
            measure = f"`add`, and `sample(256)` from {name} {share:.0%}, {count:,} steps"
            yield Row(measure, ratio * plain, "from all", plain, at_most=subset_limit)
    per, subset = Prioritized(buf), buf.subset(lambda table: table["luck"] < 0.01)
    calls = {"subset": partial(after_an_add, subset, selector=per), "all": partial(after_an_add, buf, selector=per)}
    took = in_turns(calls)
    yield Row(
        f"the same with `Prioritized`, from a rule's 1%, {count:,} steps", took["subset"], "from all", took["all"]
    )


def history(folder: Path) -> Iterator[Row]:
    plain = _filled(folder / "plain", 10 * MILLION)
    for streams in (1, 64):
        buf, rng = ReplayBuffer(folder / f"history-{streams}", 100_000, history=True), np.random.default_rng(0)
        writer, envs = buf.vector_writer(streams), np.arange(128_000) % streams
        for _ in range(10 * MILLION // len(envs) + 1):
            writer.extend({"reward": rng.random(len(envs), np.float32), "done": rng.random(len(envs)) < 0.1}, envs)
        buf.flush()
        count = len(buf.episodes(history=True)["length"])
        took = in_turns({"history": partial(buf.episodes, history=True), "steps": plain.episodes}, 1, 9)
        measure = f"the history's table of {count:,} episodes, from {streams} stream{'s' * (streams > 1)}"
        yield Row(measure, took["history"], "the table of 10M steps", took["steps"], at_most=1)
    size = (buf.path / "_mmreplay/control/history").stat().st_size
    yield Row("the history's bytes for an episode", size / count, "the limit", 100, "B", at_most=1)


def _with_images(path: Path, count: int) -> ReplayBuffer:
    buf, rng = ReplayBuffer(path), np.random.default_rng(0)
    block = {"image": rng.integers(0, 256, (100_000, 16, 16), np.uint8), "reward": rng.random(100_000, np.float32)}
    for _ in range(count // 100_000):
        buf.extend(block, done=np.arange(100_000) % LENGTH == LENGTH - 1)
    buf.flush()
    return buf


def _sum(steps: object) -> float:
    return duckdb.sql("select sum(reward) from steps").fetchall()[0][0]


def memory_of_a_sum(path: str) -> float:
    with ReplayBuffer(path, mode="r") as buf:
        return peak_private_memory(lambda: _sum(buf.to_arrow("reward")))


def _bytes_moved() -> int:
    """By this process's reads and writes."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"]) + int(counts["wchar"])


def queries(folder: Path) -> Iterator[Row]:
    small, buf = _with_images(folder / "small", MILLION), _with_images(folder / "large", 10 * MILLION)
    for one in (small, buf):
        table = one.to_arrow("reward").read_all()
        calls = {
            "ours": lambda one=one: _sum(one.to_arrow("reward")),
            "memory": partial(_sum, table),
            "read": partial(one.get, one.ids, fields="reward"),
        }
        took = in_turns(calls, 1)
        measure = f"a DuckDB sum over `to_arrow('reward')`, {len(one):,} steps with images"
        limit = 2 * took["memory"] + took["read"]
        yield Row(
            measure, took["ours"], "twice that over a table in memory, and a `get` of the field", limit, at_most=1
        )
    less, more = (in_fresh_process(memory_of_a_sum, one.path) for one in (small, buf))
    yield Row("private memory during that sum, 10M steps", more, "1M steps", less, "B", within=20e6)

    def returns_to_go(batch: dict[str, np.ndarray]) -> np.ndarray:
        return batch["reward"][::-1].cumsum()[::-1]

    before, field = _bytes_moved(), Field(dtype="float32", default=0)
    seconds = timed(lambda: buf.add_field("rtg", returns_to_go, fields=["reward"], by="episode", field=field))
    measure = "bytes read and written by `add_field` of returns-to-go, 10M steps"
    yield Row(measure, _bytes_moved() - before, "the images", disk_use(buf.path / "image"), "B")
    yield Row("its time", seconds, "`verify`, which reads the images", timed(buf.verify))


def run(folder: Path) -> Iterator[Row]:
    yield adding(folder / "adding")
    for count in (100_000, 10 * MILLION):
        yield from sampling(folder / f"sampling-{count}", count)
    yield from history(folder / "history")
    yield from queries(folder / "queries")
