"""Disk, memory, maps and descriptors."""

import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest

from mmreplay import Field, Prioritized, ReplayBuffer
from mmreplay.store import append, session
from mmreplay.store.system import filesystem, maps

from ..helpers import assert_whole, create, finish, numbers, python, start, steps, until
from ..mounts import disk, fill


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(request, tmp_path):
    with disk(tmp_path / "small", request.param) as folder:
        yield folder


def test_a_full_disk(small_disk, encoding):
    def child():
        buf = create(small_disk / "store", encoding, split=300)
        buf.extend(steps(range(100), encoding))
        fill(small_disk / "ballast")
        for call in (lambda n: buf.extend(steps(range(n, n + 700), encoding)), lambda n: buf.add(steps(n, encoding))):
            with pytest.raises(OSError) as caught:
                while True:
                    call(count := buf.stop)
            assert caught.value.errno == errno.ENOSPC and numbers(buf, encoding) == list(range(count))
        fill(small_disk / "ballast")
        Prioritized(buf).update([0, count - 1], 3.0)
        buf.close()
        buf = ReplayBuffer(small_disk / "store")
        assert buf.to_zarr().attrs["stop"] == count
        assert_whole(buf.sample(64, selector=Prioritized(buf)), encoding)
        with pytest.raises(OSError, match="No space"):
            buf.snapshot(small_disk / "copy")
        (small_disk / "ballast").unlink()
        buf.extend(steps(range(count, count + 700), encoding))
        assert numbers(buf, encoding) == list(range(count + 700)) and buf.verify()
        assert not [name for name in os.listdir(small_disk) if "copy" in name]

    finish(start(child))


@pytest.mark.parametrize("many", [False, True])
def test_disk_use_stays_near_the_capacity(path, many, monkeypatch):
    buf, peak, real = ReplayBuffer(path, 100, 10), [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda *args, **at: (real(*args, **at), peak.append(len(list(path.glob("n/c.*")))))
    )
    buf.extend(n=np.arange(600)) if many else [buf.add(n=n) for n in range(600)]
    assert 10 < max(peak) <= 14
    buf.flush()
    assert len(list(path.glob("n/c.*"))) == 10


@pytest.mark.parametrize("field", [Field((None,)), Field(dtype=bytes), Field(dtype=bytes, pool="p")])
def test_the_true_sizes_of_rows_bound_what_is_not_synced(path, field, monkeypatch):
    monkeypatch.setattr(session, "_UNSYNCED_BYTES", 2_000_000)
    monkeypatch.setattr(append, "_PACED_BYTES", 100_000)
    monkeypatch.setattr(session.Session, "_commit_is_due", lambda self: False)  # only the pacing commits
    buf, unsynced = ReplayBuffer(path, schema={"x": field}), []
    for size in [1] * 5 + [100_000] * 100:
        row = os.urandom(size)
        buf.add(x=np.frombuffer(row, np.uint8) if field.ragged else row)
        unsynced.append(buf.stop - buf._store.session.page.committed)
    assert 15 < max(unsynced) < 30


def test_idle_handles_let_go_of_expired_chunks(path, encoding):
    def held():
        return [
            line
            for line in Path("/proc/self/maps").read_text().splitlines()
            if str(path) in line and "(deleted)" in line
        ]

    buf = create(path, encoding, capacity=20, split=10)
    buf.extend(steps(range(15), encoding))
    reader = ReplayBuffer(path, mode="r")
    Prioritized(buf).update(reader.sample(100).ids, 2.0)
    finish(start(lambda: (buf.extend(steps(range(15, 80), encoding)), buf.close())))
    until(lambda: not held())
    assert numbers(reader, encoding) == list(range(60, 80))


def test_5000_chunks_with_256_descriptors(fast):
    def child():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        buf = ReplayBuffer(fast, split=2)
        buf.extend(steps(range(10_000)))
        buf.flush()
        for _ in range(3):
            assert_whole(buf.sample(10_000))
        assert numbers(buf) == list(range(10_000))

    finish(start(child))


@pytest.mark.parametrize("limit", ["maps", "address space"])
def test_reading_falls_back_past_a_limit(path, encoding, limit):
    def child():
        buf = create(path, encoding, capacity=10**6, split=4)
        buf.extend(steps(range(100), encoding))
        if limit == "maps":
            maps.budget.left = 5
        else:
            size = int(Path("/proc/self/statm").read_text().split()[0]) * maps.PAGE
            resource.setrlimit(resource.RLIMIT_AS, (size + (60 << 20),) * 2)
        per = Prioritized(buf, eps=0)
        per.update(buf.ids, np.arange(100) % 2)
        assert_whole(batch := buf.sample(300, selector=per), encoding)
        assert_whole(buf.sample(300, selector=per, out=None if batch.lengths else batch), encoding)
        assert (batch["n"] == batch.ids).all() and (batch.ids % 2).all()
        assert not buf._store.reader.columns._raw["n"]._mapped

    finish(start(child))


def test_the_path_for_other_systems_and_filesystems(path, encoding, monkeypatch):
    monkeypatch.setattr(maps, "LINUX", False)
    monkeypatch.setattr(filesystem, "LINUX", False)
    monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.delattr(resource, "RUSAGE_THREAD")
    buf = create(path, encoding, capacity=20, split=8)
    assert not buf._store.root.filesystem.takes_mapped_writes
    buf.extend(steps(range(20), encoding))
    for n in range(20, 30):
        buf.add(steps(n, encoding))
    Prioritized(buf).update([29], [4])
    assert_whole(buf.sample(50), encoding)
    assert numbers(buf, encoding) == list(range(10, 30)) and buf.verify() and Prioritized(buf).priorities(29) == 4
    assert buf.episode(22)["n"].tolist() == list(range(22, 30))


def test_private_memory_is_flat(tmp_path):
    code = """
        import sys, numpy as np, mmreplay
        path, block = sys.argv[1], np.ones((20_000, 16), np.float32)
        with mmreplay.ReplayBuffer(path) as buf:
            for _ in range(int(sys.argv[2])):
                buf.extend(obs=block, reward=block[:, 0])
            buf.snapshot(path + "-snapshot")
        buf = mmreplay.ReplayBuffer(path)
        buf.sample(4096), buf.verify(), buf.episodes()
        print(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])
    """
    small, large = (int(python(code, tmp_path / str(blocks), blocks)) for blocks in (10, 100))
    assert large - small < 8000  # kB, where the store grows by 200 MB


def test_opening_reads_no_rows(path):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(steps(range(10)))
    for file in path.glob("obs/c.*"):
        file.unlink()
    assert len(ReplayBuffer(path, mode="r")) == len(ReplayBuffer(path)) == 10
