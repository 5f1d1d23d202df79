"""Pooled and compressed frames."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from mmreplay import Field, ReplayBuffer

from . import peers
from .atari import Play
from .harness import Row, beside_a_busy_thread, disk_use, files_in, in_turns, read_through

STEPS = 30_000


def stored(path: Path, play: Play, codec: str | None) -> ReplayBuffer:
    field = Field(pool="frames", stack_axis=0, codec=codec)
    buf = ReplayBuffer(path, schema={"obs": field, "next_obs": field})
    for step in play:
        buf.add(step)
    buf.flush()
    return buf


def run(folder: Path) -> Iterator[Row]:
    for game, target in (("Pong", 100), ("MsPacman", 40), ("Breakout", 100)):
        zstd = stored(folder / game, play := Play(game, STEPS), "zstd")
        yield Row(
            f"disk a step, pooled and zstd, {game}", disk_use(zstd.path) / STEPS, "raw", 2 * 4 * 84 * 84, "B", target
        )

    raw, lz4 = stored(folder / "raw", play, None), stored(folder / "lz4", play, "lz4")
    yield Row("disk a step, pooled and LZ4, Breakout", disk_use(lz4.path) / STEPS, "raw", 2 * 4 * 84 * 84, "B")
    rows = raw.get(raw.ids)
    sb3, _ = peers.sb3({**rows, "action": rows["action"][:, None].astype(np.float32), "done": rows["terminated"]})
    calls = {name: partial(buf.sample, 32) for name, buf in {"raw": raw, "zstd": zstd, "lz4": lz4, "SB3": sb3}.items()}
    read_through(files_in(folder))
    took = in_turns(calls, 100)
    yield Row("`sample(32)`, pooled and raw", took["raw"], "SB3", took["SB3"], better_by=1)
    yield Row("`sample(32)`, pooled and zstd", took["zstd"], "SB3", took["SB3"], at_most=2.5)
    yield Row("`sample(32)`, pooled and LZ4", took["lz4"], "SB3", took["SB3"])

    with beside_a_busy_thread():
        took = in_turns(calls, 5, 7)
    yield Row("`sample(32)`, pooled and zstd, beside a busy thread", took["zstd"], "SB3", took["SB3"], at_most=5)
    yield Row("`sample(32)`, pooled and LZ4, beside a busy thread", took["lz4"], "SB3", took["SB3"])

    some = itertools.cycle(itertools.islice(play, 2000))
    took = in_turns({"add": lambda: zstd.add(next(some))}, 2000, 9)
    yield Row("`add`, pooled and zstd", took["add"], "an emulator step", play.step_time, at_most=0.25)
