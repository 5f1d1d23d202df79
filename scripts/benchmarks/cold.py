"""Raw 28 KB rows that are not in the page cache."""

import ctypes
import mmap
import resource
import statistics
from collections.abc import Iterator
from pathlib import Path

from mmreplay import ReplayBuffer

from . import peers
from .data import ROW, make_images
from .harness import Row, evict, timed

STEPS = 100_000


def bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def unmap_pages(folder: Path) -> None:
    """Drop this process's page tables for the files under `folder`, so that `evict` can drop the pages."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:
            start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def run(folder: Path) -> Iterator[Row]:
    rows = make_images(2000)
    with ReplayBuffer(folder / "ours", STEPS) as buf:
        for _ in range(STEPS // 2000):
            buf.extend(rows)
    rl, _ = peers.torchrl(rows, folder / "torchrl", STEPS)
    times: dict[str, list[float]] = {"ours": [], "TorchRL": []}
    read = []
    for _ in range(10):
        unmap_pages(folder)
        evict(folder)
        times["TorchRL"].append(timed(lambda: rl.sample(256)))
        with ReplayBuffer(folder / "ours", mode="r") as buf:
            before = bytes_read()
            times["ours"].append(timed(lambda: buf.sample(256)))
            read.append(bytes_read() - before)
    # The first round also reads the program's own code from the disk.
    ours, theirs = (statistics.median(some[1:]) for some in times.values())
    yield Row("`sample(256)` of 28 KB rows, uncached, first batch", ours, "TorchRL", theirs, better_by=10)
    yield Row("bytes read for it", max(read[1:]), "asked for", 256 * (ROW + 4), "B", at_most=1.3)
