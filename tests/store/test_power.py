import os
import shutil
import subprocess

import numpy as np
import pytest

from mmreplay import Prioritized, ReplayBuffer, Window
from mmreplay.store.store import Store

from ..helpers import create, numbers, start, steps
from ..mounts import image, mounted
from .disk import Disk
from .faults import AtCall, kill


@pytest.fixture
def disk(fast, monkeypatch):
    monkeypatch.setattr(
        Store, "start_background", lambda self: None
    )  # no commit but those asked for, so that runs repeat
    with Disk(fast / "disk") as disk:
        yield disk


def assert_survived(path, encoding, flushed, written, capacity):
    """Steps are numbered by id. Returns the stop."""
    stops = []
    for mode in "ra":
        with ReplayBuffer(path, mode=mode) as buf:
            assert flushed <= buf.stop <= written
            assert numbers(buf, encoding) == list(range(buf.stop))[-capacity:]
            if buf.verify():
                pairs = buf.get(buf.ids, view=Window(2, pad=True, across_episodes=True)).step_ids
                linked = {
                    (prev, i) for i, prev in zip(buf.ids, buf.links(buf.ids)["prev"], strict=True) if prev >= buf.start
                }
                assert {(a, b) for a, b in pairs.tolist() if b >= 0} == linked
                assert np.isfinite(buf.sample(4, selector=Prioritized(buf)).weights).all()
            stops.append(buf.stop)
            if mode == "a":
                buf.extend(steps(range(buf.stop, buf.stop + 5), encoding))
                assert numbers(buf, encoding) == list(range(buf.stop))[-capacity:] and buf.verify()
    assert stops[0] == stops[1]
    shutil.rmtree(path)
    return stops[0]


def test_simulated_cuts(fast, disk, encoding, seed=0):
    rng, buf = np.random.default_rng(seed), create(disk.root / "store", encoding, capacity=40, split=16)
    writers, flushed, losses = [buf.writer(), buf.writer()], 0, set()
    for _ in range(25):
        for _ in range(rng.integers(1, 5)):
            if rng.random() < 0.7:
                writers[rng.integers(2)].add(steps(buf.stop, encoding))
            else:
                writers[rng.integers(2)].extend(steps(range(buf.stop, buf.stop + rng.integers(1, 12)), encoding))
        if rng.random() < 0.25:
            buf.flush()
            flushed = buf.stop
        disk.cut(fast / "after", rng)
        losses.add(assert_survived(fast / "after/store", encoding, flushed, buf.stop, 40) < buf.stop)
        shutil.rmtree(fast / "after")
    assert losses == {False, True}


@pytest.mark.parametrize("operation", ["flush", "snapshot"])
def test_a_cut_at_each_point_of(fast, disk, operation, encoding="pooled-zstd"):
    rng, buf = np.random.default_rng(0), create(disk.root / "store", encoding, capacity=8, split=4)
    buf.extend(steps(range(6), encoding))
    buf.snapshot(disk.root / "saved")
    buf.extend(steps(range(6, 14), encoding))
    images = []

    class Cutting(AtCall):
        def step(self):
            if self.left and rng.random() < (0.15 if operation == "flush" else 0.04):
                self.left = 0
                images.append(fast / f"after{len(images)}")
                disk.cut(images[-1], rng)
                self.left = 1

    with Cutting(1, None, may_miss=True):  # the count of images shows that it struck
        buf.flush() if operation == "flush" else buf.snapshot(disk.root / "saved")
    disk.cut(fast / "done", rng, loss=1)
    assert len(images) > 10
    for after in images:
        assert_survived(after / "store", encoding, 6, 14, 8)
        assert assert_survived(after / "saved", encoding, 6, 14, 8) in (6, 14)
    assert_survived(fast / "done" / ("store" if operation == "flush" else "saved"), encoding, 14, 14, 8)


def test_steps_that_one_cut_dropped_do_not_come_back_after_another(fast, disk):
    buf = ReplayBuffer(disk.root / "store", split=100)
    buf.add(steps(0))
    buf.flush()
    for n in range(1, 6):
        buf.add(steps(n))
    shutil.copytree(buf.path, path := fast / "copy")
    with open(path / "n/c.0", "r+b") as file:
        os.pwrite(file.fileno(), b"\xff", 8 * 2)
    with ReplayBuffer(path) as again:
        again.add(steps(20))
    (path / "_mmreplay/control/live").unlink()  # no cursor bounds the tail
    assert numbers(ReplayBuffer(path)) == [0, 1, 20]


def test_flushed_priorities_survive(fast, disk):
    buf = ReplayBuffer(disk.root / "store", split=4)
    buf.extend(steps(range(10)))
    buf.flush()
    Prioritized(buf).update([1, 9], [5, 7])
    buf.flush()
    disk.cut(fast / "after", np.random.default_rng(0), loss=1)
    after = ReplayBuffer(fast / "after/store")
    after.add(steps(10))
    assert Prioritized(after).priorities([0, 1, 9, 10]).tolist() == [1, 5, 7, 7]


def test_a_real_cut_on_a_loop_device(tmp_path, encoding):
    def child():
        buf = create(tmp_path / "disk/store", encoding, capacity=500, split=128)
        buf.extend(steps(range(700), encoding))
        buf.flush()
        for n in range(700, 900):
            buf.add(steps(n, encoding))
        kill()

    with mounted(tmp_path / "disk", "-o", "loop", image(tmp_path / "disk.img", megabytes=32)):
        (process := start(child)).join()
        assert process.exitcode == -9
        subprocess.run(["cp", tmp_path / "disk.img", tmp_path / "cut.img"], check=True)
    with mounted(tmp_path / "after", "-o", "loop", tmp_path / "cut.img") as after:
        assert assert_survived(after / "store", encoding, 700, 900, 500) >= 700
