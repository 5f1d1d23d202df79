"""Ragged rows, and the views for sequence models."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from mmreplay import Field, NStep, Prioritized, ReplayBuffer, Window

from .harness import Row, files_in, in_turns, read_through


def tokens(folder: Path, count: int) -> Row:
    rng = np.random.default_rng(0)
    ragged, fixed = ReplayBuffer(folder / "ragged", schema={"tokens": Field((None,))}), ReplayBuffer(folder / "fixed")
    for _ in range(count // 1000):
        rows = rng.integers(50_000, size=(1000, 2000), dtype=np.int32)
        ragged.extend(tokens=[row[: rng.integers(100, 2001)] for row in rows])
        fixed.extend(tokens=rows)
    for buf in (ragged, fixed):
        buf.flush()
    read_through(files_in(folder))
    took = in_turns({"ragged": partial(ragged.sample, 256), "fixed": partial(fixed.sample, 256)})
    measure = f"`sample(256)` of {count:,} ragged rows of 100 to 2,000 tokens"
    return Row(measure, took["ragged"], "2,000 in every row", took["fixed"], at_most=2)


def views(path: Path, count: int) -> Iterator[Row]:
    rng, buf = np.random.default_rng(0), ReplayBuffer(path)
    for _ in range(count // 100_000):
        obs, ended = rng.random((100_000, 17), np.float32), rng.random(100_000) < 1 / 500
        buf.extend(obs=obs, reward=obs[:, 0], terminated=ended)
    buf.flush()
    read_through(files_in(path))
    per = Prioritized(buf)

    def learn(view: Window) -> None:
        buf.add(obs=obs[0], reward=1.0, terminated=rng.random() < 1 / 500)
        per.update(buf.sample(64, selector=per, view=view).ids, rng.random(64))

    strided, plain = Window(80, stride=40), Window(80)
    took = in_turns({"strided": partial(learn, strided), "plain": partial(learn, plain)})
    measure = f"`add`, prioritized `sample(64)` of `Window(80, stride=40)` and `update`, {count:,} steps"
    yield Row(measure, took["strided"], "no stride", took["plain"], at_most=2)
    took = in_turns({"strided": partial(buf.sample, 64, view=strided), "plain": partial(buf.sample, 64, view=plain)})
    yield Row(f"uniform `sample(64)` of those windows, {count:,} steps", took["strided"], "no stride", took["plain"])
    successors, plain_sums = NStep(3, next=["obs"]), NStep(3, last=["obs"])
    took = in_turns(
        {"next": partial(buf.sample, 256, view=successors), "last": partial(buf.sample, 256, view=plain_sums)}
    )
    yield Row(f"`sample(256)` of `NStep(3, next=)`, {count:,} steps", took["next"], "without `next`", took["last"])


def run(folder: Path) -> Iterator[Row]:
    for count in (10_000, 100_000):
        yield tokens(folder / f"tokens-{count}", count)
    for count in (100_000, 10_000_000):
        yield from views(folder / f"views-{count}", count)
