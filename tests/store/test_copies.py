"""Damage must not spread through snapshots, and a careless copy must not pass for a sound one."""

import os
import shutil
import threading
import time

import numpy as np
import pytest

from mmreplay import Prioritized, ReplayBuffer, copy, errors
from mmreplay.store.system.files import File

from ..helpers import chunk_file, contents, create, flip, in_child, numbers, steps


def stored_bytes(file):
    """An offset at which a chunk of any encoding has part of its first row."""
    return 64 if file.read_bytes()[:8] == (64).to_bytes(8, "little") else 0


@pytest.mark.parametrize("chunk", [1, 2], ids=["filled since", "unfilled"])
@pytest.mark.parametrize("mode", "ra")
def test_damage_does_not_replace_a_sound_snapshot(path, encoding, chunk, mode):
    with create(path, encoding, split=4) as buf:
        buf.extend(steps(range(6), encoding))
        buf.snapshot(saved := path.with_name("saved"))
        buf.extend(steps(range(6, 10), encoding))
    flip(file := chunk_file(path, "obs", chunk), stored_bytes(file))
    before, buf = contents(saved), ReplayBuffer(path, mode=mode)
    with pytest.raises(errors.DamageError, match=rf"{path} is damaged, so {saved} was left.*ids? {4 * chunk}"):
        buf.snapshot(saved)
    assert {name: data for name, data in contents(saved).items() if "commit.lock" not in name} == before
    buf.snapshot(saved, verify=False)
    assert len(ReplayBuffer(saved, mode="r")) == 10


def test_a_new_snapshot_checks_what_it_copies(path):
    buf = ReplayBuffer(path, split=4)
    buf.extend(steps(range(6)))
    flip(chunk_file(path, "n", 1), 0)
    with pytest.raises(errors.DamageError, match="ids 4-5"):
        buf.snapshot(path.with_name("saved"))
    assert os.listdir(path.parent) == ["store"]


@pytest.mark.parametrize("chunk", [0, 1])
def test_a_damaged_snapshot_is_not_restored_unasked(path, chunk):
    with ReplayBuffer(path.with_name("other"), split=4) as other:
        other.extend(steps(range(6)))
        other.snapshot(saved := path.with_name("saved"))
    flip(chunk_file(saved, "n", chunk), 0)
    buf = ReplayBuffer(path)
    buf.extend(steps(range(20, 23)))
    with pytest.raises(errors.DamageError, match="verify=False"):
        buf.restore(saved)
    buf.add(steps(23))
    assert numbers(buf) == [20, 21, 22, 23] and buf.episodes()["length"].tolist() == [2, 2]
    buf.restore(saved, verify=False)
    assert len(buf) == 6


@pytest.mark.parametrize("verify", [False, True])
def test_a_restore_from_another_disk_keeps_no_damage_of_the_store(path, fast, verify):
    buf = ReplayBuffer(path, split=4)
    buf.extend(steps(range(10)))
    buf.snapshot(fast / "saved")
    flip(chunk_file(path, "n", 0), 0)
    buf.restore(fast / "saved", verify=verify)
    assert numbers(buf) == list(range(10))


def two_streams(path, *, flush):
    def child():
        buf = ReplayBuffer(path, split=64)
        vector = buf.vector_writer(2)
        for n in range(10):
            vector.add(n=[n, 100 + n])
        if flush:
            buf.close()
        os._exit(0)

    in_child(child)
    for name in ("next", "priority")[: 2 - flush]:
        (file := chunk_file(path, f"_mmreplay/{name}", 0)).write_bytes(bytes(file.stat().st_size))


def test_a_read_only_snapshot_rebuilds_what_a_power_cut_took_from_the_tail(path):
    two_streams(path, flush=False)
    with ReplayBuffer(path, mode="r") as buf:
        assert buf.verify() == 20
        buf.snapshot(saved := path.with_name("saved"))
    with ReplayBuffer(saved, mode="r") as buf:
        assert buf.episode(0)["n"].tolist() == list(range(10)) and buf.verify() == 20
        assert Prioritized(buf).priorities(buf.ids).tolist() == [1] * 20


def test_verify_finds_lost_links_and_restore_and_copy_rebuild_them(path):
    two_streams(path, flush=True)
    with pytest.raises(errors.DamageError, match="ids 0-17 of field '_mmreplay/next'"):
        ReplayBuffer(path, mode="r").verify()
    (restored := ReplayBuffer(path.with_name("restored"))).restore(path)
    for buf in (restored, copy(path, path.with_name("copy")), copy(path, path.with_name("salvaged"), salvage=True)):
        assert buf.episode(1)["n"].tolist() == list(range(100, 110)) and buf.verify() == 20


def test_a_priority_of_0_survives_a_kill(path):
    def child():
        buf = ReplayBuffer(path)
        buf.extend(n=range(3))
        Prioritized(buf).update([0, 1], [7, 0])
        assert '"stop": 0' in (path / "zarr.json").read_text()
        os._exit(0)

    in_child(child)
    per = Prioritized(ReplayBuffer(path), eps=0)
    assert per.priorities(range(3)).tobytes() == np.float32([7, 0, 1]).tobytes()
    assert set(per.buffer.sample(300, selector=per).ids) == {0, 2}


@pytest.mark.parametrize("mode", "ra")
def test_a_snapshot_under_load_has_no_open_episode(path, mode):
    done, buf = threading.Event(), ReplayBuffer(path, 5000, 1000)

    def write():
        while not done.wait(0.0002):
            buf.add(n=1)

    buf.add(n=1)
    (thread := threading.Thread(target=write)).start()
    try:
        for k in range(10):
            ReplayBuffer(path, mode=mode).snapshot(saved := path.with_name(str(k)))
            for opened in "ra":
                with ReplayBuffer(saved, mode=opened) as snapshot:
                    assert set(snapshot.episodes()["end"]) == {"cut short"}
    finally:
        done.set()
        thread.join()


def slow_copy(buf, target, early, encoding, more, close):
    """Copy the folders `early`, let `more` steps be added and committed, and copy the rest, as a slow `tar` would."""
    for name in early:
        shutil.copytree(buf.path / name, target / name)
    for n in range(buf.stop, buf.stop + more):
        buf.add(steps(n, encoding))
    buf.close() if close else buf.flush()

    def copied(folder, names):
        return [name for name in names if os.path.relpath(f"{folder}/{name}", buf.path) in early]

    shutil.copytree(buf.path, target, ignore=copied, dirs_exist_ok=True)


ALL_CHUNKS = ["n", "obs", "next_obs", "reward", "terminated", "info", "_mmreplay/links", "_mmreplay/check"]


@pytest.mark.parametrize("more", [9, 40], ids=["same chunk", "next chunk"])
@pytest.mark.parametrize(
    ("early", "close"),
    [
        *((early, False) for early in (ALL_CHUNKS, ["obs"], ["terminated"], ["_mmreplay/next"])),
        *((early, True) for early in (ALL_CHUNKS, ["obs"], ["reward"])),
    ],
)
@pytest.mark.parametrize("encoding", ["raw", "pooled-zstd"])
def test_a_copy_whose_metadata_came_last_is_refused(fast, encoding, early, close, more):
    buf = create(fast / "store", encoding, split=32)
    buf.extend(steps(range(47), encoding))
    slow_copy(buf, torn := fast / "copy", early, encoding, more, close)
    for mode in "rara":
        with pytest.raises(errors.DamageError, match="Copy a running store with `snapshot`"):
            ReplayBuffer(torn, mode=mode)
    with copy(torn, fast / "salvaged", salvage=True) as salvaged:
        assert numbers(salvaged, encoding)[:33] == list(range(33))


def test_a_copy_whose_metadata_came_first(fast, encoding):
    buf = create(fast / "store", encoding, split=8)
    buf.extend(steps(range(12), encoding))
    buf.flush()
    slow_copy(buf, fast / "copy", ["_mmreplay/control"], encoding, 20, False)
    for mode in "ra":
        assert numbers(ReplayBuffer(fast / "copy", mode=mode), encoding) == list(range(12))


def test_a_copy_that_the_ring_outran_is_refused(fast):
    buf = ReplayBuffer(fast / "store", 16, 8)
    buf.extend(steps(range(20)))
    buf.flush()
    slow_copy(buf, fast / "copy", ["_mmreplay/control"], "raw", 10, False)
    with pytest.raises(errors.DamageError, match="is missing.*snapshot"):
        ReplayBuffer(fast / "copy", mode="r")


@pytest.mark.parametrize("closed", [False, True])
def test_opening_a_copy_checks_no_more_than_its_newest_chunk(fast, closed):
    buf = ReplayBuffer(fast / "store", split=4)
    buf.extend(steps(range(14)))
    buf.close() if closed else buf.flush()
    for chunk in range(3):
        flip(chunk_file(shutil.copytree(buf.path, fast / str(chunk)), "n", chunk), 0)
        assert len(ReplayBuffer(fast / str(chunk), mode="r")) == len(ReplayBuffer(fast / str(chunk))) == 14


def test_a_files_time_moves_on_even_if_the_kernels_clock_lags(fast, monkeypatch):
    (fast / "file").touch()
    before = int((fast / "file").stat().st_mtime)
    monkeypatch.setattr(time, "time_ns", lambda: (before + 1) * 10**9)
    with File(str(fast / "file")) as file:
        file.advance_mtime()
    assert int((fast / "file").stat().st_mtime) > before


def test_a_tool_that_goes_by_size_and_time_sees_every_change(fast):
    def sync():
        """As `rsync -a` does: a file is passed over if its size and the second of its last change are the same."""
        for file in [file for file in buf.path.rglob("*") if file.is_file()]:
            (target := fast / "copy" / file.relative_to(buf.path)).parent.mkdir(parents=True, exist_ok=True)
            if not target.exists() or len({(s.st_size, int(s.st_mtime)) for s in map(os.stat, (file, target))}) > 1:
                shutil.copy2(file, target)

    with ReplayBuffer(fast / "store", split=50) as buf:
        for n in range(120):
            buf.add(steps(n))
            if n == 10:
                Prioritized(buf).update([0], 2)
                sync()
        Prioritized(buf).update([0], 7)
    sync()
    with ReplayBuffer(fast / "copy") as copied:
        assert numbers(copied) == list(range(120)) and copied.verify() and Prioritized(copied).priorities(0) == 7


@pytest.mark.parametrize("harm", ["garbled", "missing"])
def test_a_salvage_does_without_the_priorities_and_still_checks_the_steps(path, harm):
    with ReplayBuffer(path, split=33) as buf:
        for n in range(33):
            buf.add(steps(n))
    file = chunk_file(path, "_mmreplay/priority", 0)
    file.unlink() if harm == "missing" else file.write_bytes(b"\xff" * 4 * 33)
    flip(chunk_file(path, "n", 0), 8 * 15)
    salvaged = copy(path, path.with_name("salvaged"), salvage=True)
    assert (
        numbers(salvaged) == [*range(11), *range(22, 33)] and (Prioritized(salvaged).priorities(range(22)) == 1).all()
    )


def test_a_copied_checkpoint_with_a_damaged_last_step_still_opens(path):
    buf = ReplayBuffer(path)
    buf.add(n=1, reward=0.0)
    buf.snapshot(saved := path.with_name("saved"))
    flip(chunk_file(copied := shutil.copytree(saved, path.with_name("copied")), "n", 0), 0)
    assert len(ReplayBuffer(copied, mode="r")) == 1
    buf.restore(copied, verify=False)
