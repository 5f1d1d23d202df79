"""Other people's filesystems, for real. These parts need root, and the tools that `.ci/run` installs."""

import subprocess
from pathlib import Path
from random import Random

from mmreplay import Prioritized, ReplayBuffer
from tests import mounts
from tests.helpers import assert_whole, create, numbers, steps

from .scribes import Scribes, trials


def two_hosts(folder: Path, seed: int, count: int) -> str:
    """Two hosts whose locks are their own start to write, at once or one after the other. Then both die."""
    rng, both_refused = Random(seed), 0
    for place, encoding in trials(folder, count):
        with mounts.two_hosts(place) as hosts:
            paths = [host / "store" for host in hosts]
            if rng.random() < 0.5:
                create(paths[0], encoding).close()
            with Scribes(paths, encoding) as scribes:
                scribes.wait(scribes.have_settled, "a host is stuck")
                assert not all(scribes.acknowledged), "two hosts wrote at once"
            both_refused += all(scribes.refused)
            if any(scribes.acknowledged):
                scribes.require_all_in(paths[0] if scribes.acknowledged[1] else paths[1])
    return f"{count} races of two hosts: one wrote, or {both_refused} times neither, and the other took over its steps"


def full_disks(folder: Path, seed: int, count: int) -> str:
    """A disk that copies on write fills under a writer, which may have had a reflinked backup made of its store."""
    rng = Random(seed)
    for trial, (place, encoding) in enumerate(trials(folder, count)):
        kind = ["xfs", "overlay/xfs", "btrfs", "overlay/btrfs"][(trial + trial // 4) % 4]
        with mounts.disk(place / "disk", kind) as disk:
            with Scribes([path := disk / "store"], encoding, split=2000) as scribes:
                scribes.add_more(rng.randint(1, 500))
                with scribes.between_steps():
                    if rng.random() < 0.8:
                        subprocess.run(["cp", "-r", "--reflink=auto", path, disk / "backup"], check=True)
                    mounts.fill(disk / "ballast")
                scribes.await_refusal(60)
            scribes.require_all_in(path, "r")
    return f"{count} full disks of XFS and btrfs, bare or under an overlay: an OSError each time, and no step lost"


def overlays(folder: Path, seed: int, count: int) -> str:
    """A store in a container's image is read there, and then written."""
    rng = Random(seed)
    for place, encoding in trials(folder, count):
        with create(place / "image/store", encoding, split=16) as buf:
            buf.extend(steps(range(stop := rng.randint(1, 60)), encoding))
        with mounts.overlay(place / "container", place / "image", place / "layers") as container:
            reader = ReplayBuffer(container / "store", mode="r")
            assert_whole(reader.sample(200), encoding)
            with reader, ReplayBuffer(reader.path) as buf:
                for n in range(stop, stop + 20):
                    handle = rng.choice([buf, reader])
                    assert_whole(batch := handle.sample(200, selector=Prioritized(handle)), encoding)
                    assert (batch["n"] == batch.ids).all(), "a map shows the image's chunk, and not its copy"
                    buf.add(steps(n, encoding))
                assert numbers(reader, encoding) == list(range(stop + 20))
    return f"{count} stores in the lower layer of an overlay: every row was right"
