"""Timing in turns, and the rows that report it."""

import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from mmreplay import kernel


@dataclass
class Row:
    """Less is better in both columns, unless there is `at_least`. The target is one of the bounds, or none."""

    measure: str
    ours: float
    peer: str
    theirs: float
    unit: str = "s"
    better_by: float | None = None  # theirs / ours is at least this
    at_most: float | None = None  # ours / theirs is at most this
    within: float | None = None  # ours - theirs is at most this
    at_least: float | None = None  # ours / theirs is at least this
    # For a point of a sweep: the curve's name, the size, and our time without the kernel.
    curve: str | None = None
    size: int | None = None
    twin: float | None = None

    def _show(self, value: float) -> str:
        if self.unit == "dB":
            return f"{value:.3g} dB"
        scales = {"s": {"s": 1, "ms": 1e-3, "µs": 1e-6}, "B": {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}}[self.unit]
        name = next((name for name, scale in scales.items() if abs(value) >= scale), list(scales)[-1])
        return f"{float(f'{value / scales[name]:.3g}'):g} {name}"

    def __str__(self) -> str:
        if self.within is not None:
            extra = self.ours - self.theirs
            verdict = f"{'+' * (extra >= 0)}{self._show(extra)}", f"≤ +{self._show(self.within)}", extra <= self.within
        elif self.at_least is not None:
            ratio = self.ours / self.theirs
            verdict = f"{ratio:.3g} of it", f"≥ {self.at_least:g}", ratio >= self.at_least
        elif self.at_most is not None or self.curve:
            ratio, most = self.ours / self.theirs, self.at_most
            verdict = f"{ratio:.3g} of it", f"≤ {most:g}" if most else "", ratio <= (most or 0)
        else:
            ratio, least = self.theirs / self.ours, self.better_by
            verdict = f"{ratio:.3g}x", f"≥ {least:g}x" if least else "", ratio >= (least or 0)
        met = ("yes" if verdict[2] else "**no**") if verdict[1] else ""
        cells = self.measure, self._show(self.ours), self.peer, self._show(self.theirs), *verdict[:2], met
        return f"| {' | '.join(cells)} |"


def in_turns(
    calls: Mapping[str, Callable[[], object]],
    repeat: int = 200,
    rounds: int = 15,
    between: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Seconds a call: the median over rounds, after one to warm up, in each of which every contender has its turn.

    `between` is called before each turn, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            between()
            began = time.perf_counter()
            for _ in range(repeat):
                call()
            times[name].append((time.perf_counter() - began) / repeat)
    return {name: statistics.median(some[1:]) for name, some in times.items()}


def without_kernel(call: Callable[[], object]) -> Callable[[], None]:
    """The same call, with the twins. A buffer that it writes to must not be written to in the other way too."""
    native = kernel.native

    def with_twins() -> None:
        kernel.native = None
        call()
        kernel.native = native

    return with_twins


@contextlib.contextmanager
def beside_a_busy_thread() -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def median_ratio(ours: Callable[[], object], theirs: Callable[[], object], repeat: int) -> tuple[float, float]:
    """For differences of a few percent: the median of our time over theirs in 200 rounds, and their seconds a call."""

    def turn(call: Callable[[], object]) -> float:
        began = time.perf_counter()
        for _ in range(repeat):
            call()
        return time.perf_counter() - began

    rounds = [(turn(ours), turn(theirs)) if n % 2 else (turn(theirs), turn(ours))[::-1] for n in range(220)][20:]
    return statistics.median(a / b for a, b in rounds), statistics.median(b for _, b in rounds) / repeat


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def files_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def disk_use(folder: Path) -> int:
    return sum(entry.stat().st_blocks * 512 for entry in folder.rglob("*"))


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. Pages that are mapped stay."""
    for file in files_in(folder):
        with open(file, "rb") as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(files: list[Path]) -> None:
    block = bytearray(1 << 20)
    for file in files:
        with open(file, "rb", buffering=0) as handle:
            while handle.readinto(block):
                pass


def private_memory() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def peak_private_memory(call: Callable[[], object]) -> int:
    with ThreadPoolExecutor(1) as pool:
        work, peak = pool.submit(call), private_memory()
        while not wait([work], 0.005).done:
            peak = max(peak, private_memory())
        work.result()
    return peak


def in_fresh_process(function: Callable[..., float], *args: object) -> float:
    """For memory, which this process's history would blur. The arguments arrive as strings."""
    code = f"import sys; from {function.__module__} import {function.__name__} as f; print(f(*sys.argv[1:]))"
    return float(
        subprocess.run([sys.executable, "-c", code, *map(str, args)], stdout=subprocess.PIPE, check=True).stdout
    )
