"""Kills and power cuts under a working crew. The seed fixes the choices, but not the timing."""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from mmreplay.store import commit
from tests import mounts
from tests.store.disk import Disk

from . import twins
from .casts import Changer, Writers
from .crew import Crew
from .fields import SCHEMAS
from .resuming import Trainer

_FAULTS_ON_A_STORE = 25
_FS_IOC_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2  # ext4 and XFS share both
_MEMORY = Path("/dev/shm")
# Each filesystem and its megabytes. XFS is written through maps only while it has over 1 GiB free.
_DISKS = [("ext4", 64), ("xfs", 320), ("ext4", 64), ("xfs", 2048)]
_CASTS = [Writers, Changer, Writers, Trainer, Changer]


def _stores(folder: Path, seed: int, count: int, most: int) -> Iterator[tuple[Path, str, int]]:
    """An empty folder, an encoding, and how many faults to strike there. Every other store is without the C kernel."""
    most, encodings = max(1, min(most, count // len(SCHEMAS))), list(SCHEMAS)
    for number, done in enumerate(range(0, count, most), seed):
        with tempfile.TemporaryDirectory(dir=folder) as place, twins.in_turn(number):
            yield Path(place), encodings[number % len(encodings)], min(most, count - done)


class _Tally:
    """Lines of a count and what it counts. Those with the same words can be added up over parts and seeds."""

    def __init__(self) -> None:
        self._faults, self._traits = Counter[str](), Counter[str]()

    def add(self, faults: str, filesystem: str, crew: Crew) -> None:
        self._faults[f"{faults} on {filesystem}, {twins.describe()}"] += 1
        self._traits.update(f"{faults} {trait}" for trait in crew.traits())

    def __str__(self) -> str:
        lines = sorted(self._faults.items()) + sorted(self._traits.items())
        return "".join(f"\n  {count} {words}" for words, count in lines)


def _filesystem_of(folder: Path) -> str:
    return subprocess.check_output(["df", "--output=fstype", folder], text=True).split()[-1]


def _write_back(crew: Crew) -> None:
    """As the kernel may at any time. Nothing else syncs these files, so a cut would hardly ever leave their bytes."""
    control = crew.folder / "store/_mmreplay/control"
    for path in [control / "live", control / "limit", control / "limit/lead", *control.glob("queue.*")]:
        if crew.rng.random() < 0.5:
            with contextlib.suppress(FileNotFoundError):
                fd = os.open(path, os.O_RDONLY)
                os.fsync(fd)
                os.close(fd)


@contextlib.contextmanager
def _simulated_disk(place: Path) -> Iterator[Disk]:
    """It sees only `fsync`. So a commit syncs a whole file where it would `msync` some rows, as it does off Linux."""
    with Disk(place / "disk") as disk, mock.patch.object(commit, "sync_range", lambda file, *_: file.sync()):
        yield disk


def _simulate_cut(crew: Crew, disk: Disk) -> bool:
    """Call this while the crew is frozen. Returns whether the cut took steps."""
    disk.cut(after := disk.root.with_name("after"), crew.rng)
    # A reboot takes a while. A presence file that is garbled and fresh would be watched for 5 s, as another host's.
    for file in after.glob("store/_mmreplay/control/writer.*"):
        os.utime(file, (time.time() - 60,) * 2)
    is_lossy = crew.check_cut(after, crew.ledger.mark())
    shutil.rmtree(after)
    return is_lossy


def kills(folder: Path, seed: int, count: int) -> str:
    """Of one process, of several or of all; now and then while they are still opening the store."""
    rng, tally, filesystem, dead, whole = np.random.default_rng(seed), _Tally(), _filesystem_of(folder), 0, 0
    for place, encoding, times in _stores(folder, seed, count, _FAULTS_ON_A_STORE):
        with Writers(place, encoding, rng) as crew:
            for _ in range(times):
                crew.start()
                crew.await_moment()
                victims = rng.choice(crew.roles, rng.choice([1, 1, 2, 3, len(crew.roles)]), replace=False).tolist()
                crew.kill(victims)
                tally.add("kills", filesystem, crew)
                crew.await_progress()
                with crew.frozen():
                    crew.check_kill(recover=rng.random() < 0.5)  # or else the next crew does
                dead, whole = dead + len(victims), whole + (not crew.processes)
    return f"{count:,} kills of {dead:,} processes, {whole:,} times of all at once: no acknowledged step lost{tally}"


def simulated_cuts(folder: Path, seed: int, count: int) -> str:
    rng, tally, lossy = np.random.default_rng(seed), _Tally(), 0
    for place, encoding, times in _stores(_MEMORY, seed, count, _FAULTS_ON_A_STORE):
        with _simulated_disk(place) as disk, Writers(disk.root, encoding, rng) as crew:
            for _ in range(times):
                _write_back(crew)
                crew.await_moment()
                with crew.frozen():
                    tally.add("simulated cuts", "tmpfs", crew)
                    lossy += _simulate_cut(crew, disk)
    return f"{count:,} simulated power cuts, {lossy:,} of which took steps: none that was flushed{tally}"


def _kills_and_cuts(cast: type[Crew], seed: int, count: int) -> _Tally:
    """Each round kills the crew's only writer, and also checks what a power cut at that moment might have left."""
    rng, tally = np.random.default_rng(seed), _Tally()
    for place, encoding, times in _stores(_MEMORY, seed, count, _FAULTS_ON_A_STORE):
        with _simulated_disk(place) as disk, cast(disk.root, encoding, rng) as crew:
            for _ in range(times):
                crew.start()
                _write_back(crew)
                crew.await_moment()
                chance = rng.choice([0, 0, 0.3, 1])
                crew.kill([crew.roles[0], *(role for role in crew.roles[1:] if rng.random() < chance)])
                with crew.frozen():
                    tally.add("kills", "tmpfs", crew)
                    tally.add("simulated cuts", "tmpfs", crew)
                    _simulate_cut(crew, disk)
                    crew.check_kill(recover=rng.random() < 0.5)
                crew.ledger.in_errand[0] = False
            crew.start()
            crew.await_progress()
    return tally


def changes(folder: Path, seed: int, count: int) -> str:
    tally = _kills_and_cuts(Changer, seed, count)
    return f"{count:,} kills and as many power cuts: each change in place was whole or not made{tally}"


def resumes(folder: Path, seed: int, count: int) -> str:
    tally = _kills_and_cuts(Trainer, seed, count)
    return f"{count:,} kills and as many power cuts: the newest checkpoint loaded each time{tally}"


def _shut_down(disk: Path) -> None:
    fd = os.open(disk, os.O_RDONLY)
    fcntl.ioctl(fd, _FS_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
    os.close(fd)


@contextlib.contextmanager
def _mounted_again(image: Path, folder: Path) -> Iterator[None]:
    """Unlike `mounts.mounted`, this fails if the kernel refuses."""
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def real_cuts(folder: Path, seed: int, count: int) -> str:
    """ext4 or XFS on a loop device is shut down under the running crew, without a flush of its data or its journal."""
    rng, tally, lossy = np.random.default_rng(seed), _Tally(), 0
    for number, (place, encoding, _) in enumerate(_stores(folder, seed, count, 1), seed):
        # The kernel alternates with each store, so the disk does with every second.
        (filesystem, megabytes), cast = _DISKS[number // 2 % len(_DISKS)], _CASTS[number % len(_CASTS)]
        image = mounts.image(place / "disk.img", filesystem, megabytes)
        with mounts.mounted(place / "disk", "-o", "loop", image) as disk, cast(disk, encoding, rng) as crew:
            time.sleep(rng.uniform(0, 1))
            _write_back(crew)
            crew.await_moment()
            tally.add("real cuts", filesystem, crew)
            mark, crew.ledger.is_doomed[0] = crew.ledger.mark(), True
            _shut_down(disk)
        with _mounted_again(image, disk):
            lossy += crew.check_cut(disk, mark)
    return f"{count:,} real power cuts, {lossy:,} of which took steps: none that was flushed{tally}"
