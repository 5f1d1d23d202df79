"""The promises on real overlays, XFS, btrfs, exFAT, and two mounts that stand for two hosts."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from mmreplay import Prioritized, ReplayBuffer, errors
from mmreplay.store import presence

from .. import mounts
from ..helpers import assert_whole, create, finish, in_child, numbers, start, steps, until
from .faults import kill

pytestmark = pytest.mark.slow
COPY_ON_WRITE = ["xfs", "btrfs", "overlay/xfs", "overlay/btrfs"]


@pytest.fixture
def hosts(tmp_path):
    with mounts.two_hosts(tmp_path) as pair:
        yield [mount / "store" for mount in pair]


@pytest.fixture(params=[*COPY_ON_WRITE, "overlay/ext4", "bindfs"])
def anywhere(request, tmp_path):
    with contextlib.ExitStack() as stack:
        if request.param == "bindfs":
            yield stack.enter_context(mounts.two_hosts(tmp_path))[0]
        else:
            yield stack.enter_context(mounts.disk(tmp_path / "disk", request.param, 2048))


def test_a_whole_life(anywhere, encoding):
    path, saved = anywhere / "store", anywhere / "saved"

    def write(first):
        buf = create(path, encoding, capacity=100, split=16)
        for n in range(first, first + 70):
            buf.add(steps(n, encoding))
        kill()

    for process in [start(write, 0), start(write, 1000)]:
        process.join()
        assert process.exitcode == -9
    with ReplayBuffer(path) as buf, ReplayBuffer(path, mode="r") as reader:
        found = numbers(reader, encoding)
        assert (buf.stop, buf.verify()) == (140, 100)
        for _ in range(2):  # NFS renames the deleted chunks that are still mapped, so their folders cannot go
            buf.snapshot(saved)
            buf.extend(steps(range(50), encoding))
            Prioritized(buf).update(buf.sample(200).ids, 3)
            assert_whole(reader.sample(200), encoding)
            buf.restore(saved)
            assert numbers(buf, encoding) == numbers(reader, encoding) == found and buf.verify()
        assert buf.to_zarr()["n"][40:].tolist() == found


@pytest.mark.parametrize("state", ["closed", "killed"])
def test_a_store_in_the_lower_layer_of_an_overlay(tmp_path, encoding, state):
    def make():
        buf = create(tmp_path / "image/store", encoding, split=16)
        buf.extend(steps(range(40), encoding))
        buf.close() if state == "closed" else os._exit(0)

    in_child(make)
    with mounts.overlay(tmp_path / "container", tmp_path / "image", tmp_path / "layers") as container:
        reader = ReplayBuffer(container / "store", mode="r")
        assert_whole(reader.sample(500, selector=Prioritized(reader)), encoding)
        with reader, ReplayBuffer(container / "store") as buf:
            assert_whole(buf.sample(500, selector=Prioritized(buf)), encoding)
            for n in range(40, 45):
                buf.add(steps(n, encoding))
            Prioritized(buf).update([0, 44], 9)
            for handle in (buf, reader):
                assert_whole(batch := handle.get(np.arange(45)), encoding)
                assert batch["n"].tolist() == list(range(45)) and len(handle.episode(44).ids) == 1
                assert Prioritized(handle).priorities([0, 1, 44]).tolist() == [9, 1, 9]
    assert numbers(ReplayBuffer(tmp_path / "image/store", mode="r"), encoding) == list(range(40))


def until_full(buf, encoding):
    for call in (lambda n: buf.add(steps(n, encoding)), lambda n: buf.extend(steps(range(n, n + 700), encoding))):
        with pytest.raises(OSError) as caught:
            while True:
                call(count := buf.stop)
        assert caught.value.errno == errno.ENOSPC and numbers(buf, encoding) == list(range(count))
    with contextlib.suppress(OSError):
        Prioritized(buf).update(buf.ids, 3.0)
    return count


@pytest.mark.parametrize("backup", ["none", "before opening", "while open"])
@pytest.mark.parametrize("kind", COPY_ON_WRITE)
@pytest.mark.parametrize("encoding", ["raw", "pooled-zstd"])
def test_a_full_disk_that_copies_on_write(tmp_path, encoding, kind, backup):
    def back_up():
        reflink = "always" if "xfs" in kind else "auto"  # btrfs clones all but the live file
        subprocess.run(["cp", "-r", f"--reflink={reflink}", disk / "store", disk / "backup"], check=True)

    def child():
        with create(disk / "store", encoding, split=2000) as buf:
            buf.extend(steps(range(100), encoding))
        if backup == "before opening":
            back_up()
        buf = ReplayBuffer(disk / "store")
        buf.add(steps(100, encoding))
        Prioritized(buf).update([0], 2.0)
        if backup == "while open":
            back_up()
        mounts.fill(disk / "ballast")
        count = until_full(buf, encoding)
        try:
            buf.close()
        except OSError as error:  # btrfs frees the reserve only when it next commits, and may have no room for that
            assert "btrfs" in kind and error.errno == errno.ENOSPC
        else:
            assert ReplayBuffer(disk / "store", mode="r").to_zarr().attrs["stop"] == count
        if "xfs" in kind:
            assert len(ReplayBuffer(disk / "store")) == count
        (disk / "ballast").unlink()
        subprocess.run(["sync", "--file-system", disk], check=True)
        with ReplayBuffer(disk / "store") as buf:
            buf.extend(steps(range(count, count + 700), encoding))
            assert numbers(buf, encoding) == list(range(count + 700)) and buf.verify()

    with mounts.disk(tmp_path / "disk", kind) as disk:
        in_child(child)


@pytest.mark.parametrize("backup", ["before opening", "while open"])
def test_a_roomy_xfs_that_fills(tmp_path, backup):
    """Rows go through maps there at first. A backup from before cannot hurt even if the disk is full at a stroke."""

    def child():
        with ReplayBuffer(disk / "store") as buf:
            buf.extend(steps(range(3000)))
        copy = ["cp", "-r", "--reflink=always", disk / "store", disk / "backup"]
        if backup == "before opening":
            subprocess.run(copy, check=True)
        buf = ReplayBuffer(disk / "store")
        buf.add(steps(3000))
        Prioritized(buf).update([0], 2.0)
        assert not buf._store.session._short_of_space
        if backup == "while open":
            subprocess.run(copy, check=True)
        else:
            buf._store.session.lock.check_at = np.inf
        with open(disk / "ballast", "wb") as ballast:
            status = os.statvfs(disk)
            os.posix_fallocate(ballast.fileno(), 0, status.f_bavail * status.f_frsize - (4 << 20))
        mounts.fill(disk / "ballast")
        if backup == "while open":
            time.sleep(0.3)
        os.sync()
        with contextlib.suppress(OSError):
            for n in range(3001, 3100):
                buf.add(steps(n))
            Prioritized(buf).update(buf.ids, 3.0)
        buf.close()
        assert ReplayBuffer(disk / "store", mode="r").verify() > 3000

    with mounts.disk(tmp_path / "disk", "xfs", 2048) as disk:
        in_child(child)


def test_no_inodes_during_the_first_append(tmp_path, encoding):
    with mounts.mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "nr_inodes=120", "tmpfs") as disk:
        outcomes = set()
        for spare in range(0, 75, 3):
            create(path := disk / "store", encoding, split=4).close()
            taken = [disk / f"taken-{n}" for n in range(os.statvfs(disk).f_ffree - spare)]
            for file in taken:
                file.touch()
            with contextlib.suppress(OSError), ReplayBuffer(path) as buf:
                buf.add(steps(0, encoding))
            for file in taken:
                file.unlink()
            with ReplayBuffer(path) as buf:
                buf.add(steps(1, encoding))
                outcomes.add(tuple(numbers(buf, encoding)))
            subprocess.run(["rm", "-r", path], check=True)
        assert outcomes == {(1,), (0, 1)}


def test_names_that_a_filesystem_takes_for_the_same(tmp_path):
    with ReplayBuffer(tmp_path / "elsewhere") as other:
        other.add(q=1, Q=2)
    with mounts.disk(tmp_path / "disk", "exfat") as disk, ReplayBuffer(disk / "store", split=10) as buf:
        for step in ({"q": 1, "Q": 2}, {"a": {"x": 1}, "A": {"y": 2}}, {"Zarr.json": 1}, {"_MMREPLAY": 1}):
            with pytest.raises(errors.SchemaError, match="would be one folder"):
                buf.add(step)
        with pytest.raises(errors.SchemaError, match=r"\['q', 'Q'\]"):
            buf.restore(other.path)
        with pytest.raises(errors.SchemaError, match=r"\['q', 'Q'\]"):
            ReplayBuffer(other.path, mode="r").snapshot(disk / "saved")
        buf.add(q=1, R=2)
        assert buf.get(0) == {"q": 1, "R": 2}


def test_a_second_host_is_refused_while_the_first_is_idle_or_busy(hosts):
    here, there = hosts
    with ReplayBuffer(here) as buf:
        buf.extend(steps(range(10)))
        buf.flush()
        time.sleep(presence.SILENCE_SECONDS + 1)
        with pytest.raises(errors.BusyError, match="another host"):
            ReplayBuffer(there)
        other = ReplayBuffer(here.with_name("other"))
        with other, pytest.raises(errors.BusyError):  # nor does a long commit silence it
            buf._store.session.commit_lock.run(lambda: other.snapshot(there, overwrite=True))
        buf.extend(steps(range(10, 20)))
    with ReplayBuffer(there) as buf:
        buf.extend(steps(range(20, 30)))
    time.sleep(1.1)  # for the first mount's cache
    assert numbers(ReplayBuffer(here)) == list(range(30))


def test_hosts_that_take_turns_never_take_a_cached_size_of_the_log_for_a_short_file(hosts):
    for turn in range(6):
        with ReplayBuffer(hosts[turn % 2], history=True) as buf:
            buf.add(reward=float(turn))
            buf.end_episode(turn=turn)
    with ReplayBuffer(hosts[1], mode="r") as buf:
        table = buf.episodes(history=True)
        assert table["return"].tolist() == table["turn"].tolist() == list(range(6)) and buf.verify() == 6


def test_two_hosts_that_create_a_store_at_once_never_both_write(hosts):
    barrier, opened = multiprocessing.Barrier(2), multiprocessing.RawArray("b", 2)

    def create_at_once(k):
        barrier.wait()
        with contextlib.suppress(errors.BusyError):
            (buf := ReplayBuffer(hosts[k])).add(n=k)
            opened[k] = len(buf)
        barrier.wait(60)

    finish(*[start(create_at_once, k) for k in range(2)])
    assert sum(map(bool, opened)) < 2


def test_the_store_of_a_dead_host_opens(hosts):
    def write():
        buf = ReplayBuffer(hosts[0])
        buf.extend(steps(range(10)))
        buf.flush()
        buf.extend(steps(range(10, 15)))
        kill()

    start(write).join()
    assert numbers(ReplayBuffer(hosts[1])) in (list(range(10)), list(range(15)))


def test_a_host_that_stood_still_finds_that_it_was_taken_over(hosts):
    def write():
        buf = ReplayBuffer(hosts[0])
        buf.extend(steps(range(10)))
        buf.flush()
        os.kill(os.getpid(), signal.SIGSTOP)
        for call in (lambda: buf.add(steps(-1)), buf.close):
            with pytest.raises(errors.BusyError, match="another host took the store over"):
                call()

    os.waitid(os.P_PID, (process := start(write)).pid, os.WSTOPPED | os.WNOWAIT)
    with ReplayBuffer(hosts[1]) as buf:
        buf.extend(steps(range(10, 20)))
        buf.flush()
        os.kill(process.pid, signal.SIGCONT)
        finish(process)
        buf.add(steps(20))
    assert numbers(ReplayBuffer(hosts[1], mode="r")) == list(range(21))


@pytest.mark.parametrize("first_writer", ["here", "there"])
def test_another_hosts_store_is_read_without_maps(hosts, encoding, first_writer):
    def mapped():
        return [
            line for line in Path("/proc/self/maps").read_text().splitlines() if f"{here}/" in line and "/c." in line
        ]

    here, there = hosts
    with create(here if first_writer == "here" else there, encoding, capacity=20, split=8) as buf:
        buf.extend(steps(range(20), encoding))
        if first_writer == "here":
            reader = ReplayBuffer(here, mode="r")
    if first_writer == "there":
        reader = ReplayBuffer(here, mode="r")
    assert_whole(reader.sample(100), encoding)
    assert mapped()
    with reader, ReplayBuffer(there) as buf:
        for stop in (40, 60):
            buf.extend(steps(range(stop - 20, stop), encoding))
            buf.flush()
            until(lambda stop=stop: (reader.sample(50, fields="n").ids >= stop - 20).all())
            assert_whole(batch := reader.sample(100), encoding)
            assert (batch["n"] == batch.ids).all() and not mapped()


def test_a_checkpoint_is_read_on_one_host_while_another_renews_it(hosts, tmp_path):
    def renew():
        for first in range(40, 400, 20):
            buf.extend(steps(range(first, first + 20)))
            buf.snapshot(hosts[0])

    buf = ReplayBuffer(tmp_path / "run", 40, 16)
    buf.extend(steps(range(40)))
    buf.snapshot(hosts[0])
    with ReplayBuffer(hosts[1], mode="r") as reader:
        process = start(renew)
        while process.is_alive():
            assert_whole(batch := reader.sample(16))
            assert (batch["n"] == batch.ids).all()
        finish(process)
        until(lambda: reader.stop == 400)
