"""Kills and power cuts under a working crew. The seed fixes the choices, but not the timing."""

import contextlib
import fcntl
import itertools
import os
import shutil
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay import ReplayBuffer
from tests import mounts
from tests.helpers import SCHEMAS, steps
from tests.store.disk import Disk

from .crew import ROLES, Crew

_ROUND = 25
_EXT4_IOC_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2


def _rounds(folder: Path, count: int, size: int) -> Iterator[tuple[Path, str, int]]:
    """An empty folder, an encoding, and how many faults to strike there."""
    size = max(1, min(size, count // len(SCHEMAS)))
    for done, encoding in zip(range(0, count, size), itertools.cycle(SCHEMAS)):
        with tempfile.TemporaryDirectory(dir=folder) as place:
            yield Path(place), encoding, min(size, count - done)


def kills(folder: Path, seed: int, count: int) -> str:
    """Of one process, of several or of all; now and then while they are still opening the store."""
    rng, dead, whole = np.random.default_rng(seed), 0, 0
    for place, encoding, times in _rounds(folder, count, _ROUND):
        with Crew(place, encoding, rng) as crew:
            for _ in range(times):
                crew.start()
                time.sleep(rng.uniform(0, 0.08))
                crew.require_alive()
                crew.kill(victims := rng.choice(ROLES, rng.choice([1, 1, 2, 3, 6]), replace=False).tolist())
                crew.await_progress()
                with crew.frozen():
                    recover = not crew.processes and rng.random() < 0.5  # or else the next crew does
                    crew.check(place, crew.ledger.mark(), power_cut=False, recover=recover)
                dead, whole = dead + len(victims), whole + (not crew.processes)
    return f"{count:,} kills of {dead:,} processes, {whole:,} times of all at once: no acknowledged step lost"


def _check_cut(crew: Crew, folder: Path, mark: dict[str, int]) -> bool:
    lost = crew.check(folder, mark, power_cut=True, recover=True)
    with ReplayBuffer(folder / "store") as buf:
        ids = buf.extend(steps(range(50), crew.encoding))
        buf.verify()
        table = buf.episodes()
        for name in {"last", "writer"} & table.keys():
            assert np.isnan(table[name][table["first_id"] >= ids.start]).all(), "a new episode has an old label"
    return lost > 0


def simulated_cuts(folder: Path, seed: int, count: int) -> str:
    rng, lossy = np.random.default_rng(seed), 0
    for place, encoding, times in _rounds(Path("/dev/shm"), count, _ROUND):
        with Disk(place / "disk") as disk, Crew(disk.root, encoding, rng) as crew:
            for _ in range(times):
                time.sleep(rng.uniform(0, 0.08))
                with crew.frozen():
                    disk.cut(place / "after", rng)
                    lossy += _check_cut(crew, place / "after", crew.ledger.mark())
                shutil.rmtree(place / "after")
    return f"{count:,} simulated power cuts, {lossy:,} of which took steps: none that was flushed"


@contextlib.contextmanager
def _mounted(image: Path) -> Iterator[Path]:
    (folder := image.with_suffix("")).mkdir(exist_ok=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def real_cuts(folder: Path, seed: int, count: int) -> str:
    """ext4 on a loop device is shut down under the running crew, without a flush of its data or its journal."""
    rng, lossy = np.random.default_rng(seed), 0
    for place, encoding, _ in _rounds(folder, count, 1):
        with (
            _mounted(image := mounts.image(place / "disk.img", megabytes=64)) as disk,
            Crew(disk, encoding, rng) as crew,
        ):
            time.sleep(rng.uniform(0.1, 1.5))
            crew.require_alive()
            mark, fd = crew.ledger.mark(), os.open(disk, os.O_RDONLY)
            crew.ledger.doomed[0] = 1
            fcntl.ioctl(fd, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
            os.close(fd)
        with _mounted(image) as disk:
            lossy += _check_cut(crew, disk, mark)
    return f"{count:,} real power cuts, {lossy:,} of which took steps: none that was flushed"
