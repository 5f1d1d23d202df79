"""A store 1.5 times the machine's memory, filled past wrapping and sampled while a writer runs.

It needs that much free disk and a little more, and writes it twice. The contenders take turns at the disk, since both
would not fit. It draws docs/beyond-ram.png.
"""

import itertools
import multiprocessing
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mmreplay import ReplayBuffer

from .data import ROW, make_images
from .harness import Row, disk_use, private_memory, timed

SECONDS, WINDOW = 90, 5
ADDS_A_SECOND = 1000


def work(sample: Callable[[], object], add: Callable[[], object]) -> dict[str, Any]:
    done, slowest, rates, memory = threading.Event(), [0.0], [], 0

    def write() -> None:
        began = time.monotonic()
        for count in itertools.count():
            if done.wait(began + count / ADDS_A_SECOND - time.monotonic()):
                return
            slowest.append(max(slowest.pop(), timed(add)))

    (writer := threading.Thread(target=write)).start()
    for _ in range(SECONDS // WINDOW):
        began, count = time.monotonic(), 0
        while time.monotonic() < began + WINDOW:
            sample()
            count += 1
        rates.append(count / (time.monotonic() - began))
        memory = max(memory, private_memory())
    done.set()
    writer.join()
    return {"rates": rates, "slowest": slowest[0], "memory": memory}


def ours(folder: Path, capacity: int) -> dict[str, Any]:
    rows = make_images(1000)
    with ReplayBuffer(folder, capacity) as buf:
        while buf.stop < 1.1 * capacity:
            buf.extend(rows)
        result = work(lambda: buf.sample(256), lambda: buf.add(obs=rows["obs"][0], reward=1.0))
        return {**result, "disk": disk_use(folder)}


def torchrl(folder: Path, capacity: int) -> dict[str, Any]:
    from . import peers

    buf, add = peers.torchrl(make_images(1000), folder, capacity)
    block = buf[:1000].clone()
    for _ in range(capacity // 10_000):
        buf.extend(block)
    return {**work(lambda: buf.sample(256), add), "disk": disk_use(folder)}


def draw(results: dict[str, dict[str, Any]], title: str) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure((7, 3.2), layout="constrained")).subplots()
    for name, result in results.items():
        axes.plot(range(WINDOW, SECONDS + 1, WINDOW), result["rates"], marker="o", label=name)
    axes.set(xlabel="seconds", ylabel="batches of 256 a second", title=title, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[2] / "docs/beyond-ram.png", dpi=110)


def run(folder: Path) -> Iterator[Row]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    capacity = int(1.5 * memory / ROW) // 1000 * 1000
    if (free := shutil.disk_usage(folder).free) < (needed := capacity * ROW + (4 << 30)):
        raise SystemExit(f"this needs {needed / 1e9:.0f} GB free under {folder.parent}, which has {free / 1e9:.0f}")
    results = {}
    for name, contender in (("mmreplay", ours), ("TorchRL", torchrl)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[name] = pool.apply(contender, (folder / name, capacity))
        shutil.rmtree(folder / name, ignore_errors=True)
    draw(results, f"{capacity * ROW / 1e9:.0f} GB of steps in {memory / 1e9:.0f} GB of memory")
    a, b = results.values()
    late = [len(half := result["rates"][SECONDS // WINDOW // 2 :]) / sum(half) for result in (a, b)]
    yield Row("beyond RAM: `sample(256)`", late[0], "TorchRL", late[1])
    yield Row("beyond RAM: the slowest `add`", a["slowest"], "TorchRL", b["slowest"])
    yield Row("beyond RAM: disk", a["disk"], "TorchRL", b["disk"], "B")
    yield Row("beyond RAM: private memory", a["memory"], "the limit", 300e6, "B", at_most=1)
