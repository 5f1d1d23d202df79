"""`stats`, `verify`, the episode table and the command's start."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import mmreplay
from mmreplay import ReplayBuffer

from .data import MILLION, filled, make_steps
from .harness import Row, evict, files_in, in_fresh_process, in_turns, peak_private_memory, read_through, timed


def analysis_memory(path: str) -> float:
    def work() -> None:
        with ReplayBuffer(path, mode="r") as buf:
            buf.stats(), buf.verify(), buf.episodes(), mmreplay.copy(buf, f"{path}-copy").close()

    return peak_private_memory(work)


def run(folder: Path) -> Iterator[Row]:
    with ReplayBuffer(path := folder / "wide") as buf:
        for _ in range(8):
            buf.extend(make_steps(100_000, obs=256))
    files, buf = [file for file in files_in(path) if file.parent.parent == path], ReplayBuffer(path, mode="r")
    calls = {"`stats`": buf.stats, "`verify`": buf.verify, "plain": lambda: read_through(files)}
    for state, prepare in (("uncached", lambda: evict(path)), ("cached", lambda: read_through(files_in(path)))):
        times = [[(prepare(), timed(call))[1] for call in calls.values()] for _ in range(3)]
        took = dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))
        for name in ("`stats`", "`verify`"):
            yield Row(f"{name}, 1.7 GB in 1 KB rows, {state}", took[name], "a plain read", took["plain"], at_most=2)
    shutil.rmtree(path)

    filled(folder / "1M", MILLION).close()
    buf = filled(folder / "10M", 10 * MILLION)
    episodes = buf.links(buf.ids)["episode"] // 1000
    took = in_turns({"table": buf.episodes, "bincount": lambda: np.bincount(episodes)}, 1, 7)
    yield Row("the episode table of 10M steps", took["table"], "`np.bincount`", took["bincount"], at_most=10)
    small, large = (in_fresh_process(analysis_memory, folder / name) for name in ("1M", "10M"))
    yield Row("peak private memory of analysis and `copy`, 10M steps", large, "at 1M", small, "B", within=20e6)

    commands = {"info": ["-m", "mmreplay", "info", str(folder / "1M")], "numpy": ["-c", "import numpy"]}
    took = in_turns(
        {
            k: lambda a=a: subprocess.run([sys.executable, *a], capture_output=True, check=True)
            for k, a in commands.items()
        },
        1,
        7,
    )
    yield Row("`mmreplay info`", took["info"], "`import numpy`", took["numpy"])
