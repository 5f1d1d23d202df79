"""Files that are deleted, moved, replaced or hard-linked under an open handle."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import time

import numpy as np
import pytest

from mmreplay import Field, Prioritized, ReplayBuffer, errors
from mmreplay.store import session

from ..helpers import contents, create, finish, in_child, numbers, start, steps, until
from .faults import AtCall, each_point

WIDE = np.ones((1000, 17), np.float32)  # enough for a write that does not go through the map


def emptied(path):
    for entry in path.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


@pytest.fixture(params=[shutil.rmtree, lambda path: path.rename(path.with_name("moved")), emptied], ids="dme")
def remove(request):
    """Deletes the folder, moves it, or empties it."""
    return request.param


def new_store_at(path):
    with ReplayBuffer(path) as new:
        new.extend(x=np.arange(2000 * 17).reshape(-1, 17))
    return contents(path)


def test_no_byte_goes_into_a_store_that_took_the_path(path, remove, monkeypatch):
    monkeypatch.setattr(session, "CHECK_SECONDS", 1e9)  # so that it is not the periodic check which saves it
    old = ReplayBuffer(path)
    old.extend(x=WIDE)
    remove(path)
    before = new_store_at(path)
    with contextlib.suppress(errors.StoreNotFoundError):
        old.extend(x=2 * WIDE)
    for call in (old.flush, old.clear, lambda: old.attrs.update(a=1), lambda: old.snapshot(path.with_name("saved"))):
        with pytest.raises(errors.StoreNotFoundError, match="deleted or moved"):
            call()
    old.close()
    assert contents(path) == before
    if (moved := path.with_name("moved")).exists():
        assert ReplayBuffer(moved, mode="r").to_zarr()["x"][:, 0].tolist() == [1] * 1000 + [2] * 1000


@pytest.mark.parametrize("how", ["moved", "emptied"])
def test_the_path_is_taken_at_each_point_of_an_append_and_a_commit(fast, how):
    def attempt(n):
        old, new = ReplayBuffer(path := fast / str(n), 8, 4), {}
        old.extend(steps(range(7)))

        def take_path():
            if how == "moved":
                path.rename(path.with_name(f"moved-{n}"))
            else:
                emptied(path)
            finish(start(fill_new_store))  # in another process, since this thread may be in the middle of a commit
            new.update(contents(path))

        def fill_new_store():
            with ReplayBuffer(path, split=4) as buf:  # its files have the names that the old writer uses
                buf.extend(steps(range(100, 116)))

        with AtCall(n, take_path, may_miss=True) as point, contextlib.suppress(errors.StoreNotFoundError):
            old.extend(steps(range(7, 13)))
            old.flush()
        old.close()
        assert not point.struck or contents(path) == new
        return point.struck

    each_point(attempt, least=100, stride=13)


def test_single_adds_raise_at_the_next_check(path, remove):
    old = ReplayBuffer(path)
    old.add(x=1)
    remove(path)
    time.sleep(session.CHECK_SECONDS * 1.1)
    with pytest.raises(errors.StoreNotFoundError, match=str(path)):
        old.add(x=2)


@pytest.mark.parametrize("mode", "ra")
def test_a_reader_never_gets_the_bytes_of_a_store_with_other_fields(path, remove, mode):
    old = ReplayBuffer(path)
    old.extend(x=WIDE)
    reader = ReplayBuffer(path, mode=mode)
    assert len(reader) == 1000
    remove(path)
    new_store_at(path)
    for ids in (range(8), np.arange(8)):
        with contextlib.suppress(errors.StoreNotFoundError):
            assert (reader.get(ids)["x"] == 1).all()

    def refuses():
        with contextlib.suppress(errors.StoreNotFoundError):
            return len(reader) < 0
        return True

    until(refuses)


@pytest.mark.parametrize("pattern", ["*.lock", "writer.*", "[acw]*", "live"])
def test_deleted_lock_files_lose_no_step(path, pattern):
    acknowledged, noticed, may_close = (
        multiprocessing.RawArray("q", 2),
        multiprocessing.Barrier(3),
        multiprocessing.Event(),
    )

    def write(k):
        buf = ReplayBuffer(path)
        with pytest.raises(errors.BusyError, match="were deleted"):
            while True:
                buf.add(n=k * 10**9 + acknowledged[k])
                acknowledged[k] += 1
        noticed.wait(60)
        may_close.wait(60)
        with pytest.raises(errors.BusyError, match="were deleted"):
            buf.close()

    writers = [start(write, k) for k in range(2)]
    until(lambda: min(acknowledged) > 100)
    for file in (path / "_mmreplay/control").glob(pattern):
        file.unlink()
    with pytest.raises(errors.BusyError, match="never go stale"):
        ReplayBuffer(path)
    noticed.wait(60)
    may_close.set()
    finish(*writers)
    with ReplayBuffer(path) as buf:
        expected = [k * 10**9 + n for k in range(2) for n in range(acknowledged[k])]
        assert sorted(buf.get(buf.ids)["n"].tolist()) == expected and buf.verify()


def test_a_deleted_commit_lock_still_keeps_two_commits_apart(path):
    buf, inside = ReplayBuffer(path), multiprocessing.Event()

    buf.add(x=1)
    lock_type = type(buf._store.session.commit_lock)

    def rival():
        vars(lock_type._threads).clear()  # which this thread, being forked under the lock, has inherited
        buf.flush()
        inside.set()

    def hold():
        (path / "_mmreplay/control/commit.lock").unlink()
        process = start(rival)
        return process, inside.wait(0.5)

    process, overlapped = buf._store.session.commit_lock.run(hold)
    finish(process)
    assert not overlapped and inside.is_set()


@pytest.mark.parametrize("written", ["a", "b"])
@pytest.mark.parametrize("state", ["closed", "killed"])
def test_a_copy_made_of_hard_links_has_steps_of_its_own(tmp_path, encoding, written, state):
    def make():
        buf = create(tmp_path / "a", encoding, split=8)
        buf.extend(steps(range(20), encoding))
        buf.close() if state == "closed" else os._exit(0)

    in_child(make)
    subprocess.run(["cp", "-al", tmp_path / "a", tmp_path / "b"], check=True)
    ours, other = (ReplayBuffer(tmp_path / name, mode="r") for name in sorted("ab", key=lambda name: name != written))
    assert numbers(ours, encoding) == numbers(other, encoding) == list(range(20)) and len(ours.sample(99).ids)
    with ReplayBuffer(tmp_path / written) as buf:
        buf.extend(steps(range(20, 70), encoding))
        Prioritized(buf).update([0, 19], 5)
        assert ours.get(np.arange(70))["n"].tolist() == list(range(70))
        assert Prioritized(ours).priorities([0, 19]).tolist() == [5, 5]
        with ReplayBuffer(other.path) as second:
            assert numbers(second, encoding) == list(range(20))
            second.add(steps(99, encoding))
        assert numbers(buf, encoding) == list(range(70)) and buf.verify()
    assert numbers(other, encoding) == [*range(20), 99] and other.verify()
    assert Prioritized(other).priorities([0, 19]).tolist() == [1, 1]


def test_a_copy_made_of_hard_links_while_the_original_is_open(tmp_path):
    original = ReplayBuffer(tmp_path / "a", split=8, schema={"v": Field(mutable=True)})
    original.extend(v=range(20))
    subprocess.run(["cp", "-al", tmp_path / "a", tmp_path / "b"], check=True)
    with ReplayBuffer(tmp_path / "b") as copy:
        copy.extend(v=range(100, 150))
        copy.update([0], v=[-1])
        original.add(v=20)
        assert (copy.num_writers, original.num_writers) == (1, 1)
        assert copy.get(copy.ids)["v"].tolist() == [-1, *range(1, 20), *range(100, 150)] and copy.verify()
    assert original.get(original.ids)["v"].tolist() == list(range(21)) and original.verify()
    original.close()


def test_a_snapshot_onto_one_that_a_backup_shares_by_hard_links(path):
    buf = ReplayBuffer(path, split=4)
    buf.extend(steps(range(6)))
    buf.snapshot(saved := path.with_name("saved"))
    subprocess.run(["cp", "-al", saved, backup := path.with_name("backup")], check=True)
    buf.extend(steps(range(6, 11)))
    buf.snapshot(saved)
    assert numbers(ReplayBuffer(saved, mode="r")) == list(range(11))
    assert numbers(ReplayBuffer(backup)) == list(range(6))


def test_uncommitted_steps_outlive_a_kill_and_the_loss_of_the_live_file(path, encoding):
    def killed():
        buf = create(path, encoding)
        for n in range(20):
            buf.add(steps(n, encoding))
        os._exit(0)

    in_child(killed)
    (path / "_mmreplay/control/live").unlink()
    for mode in "ra":
        assert numbers(ReplayBuffer(path, mode=mode), encoding) == list(range(20))


def move_behind_a_link(path, name):
    shutil.copytree(path / name, target := path.with_name("other-disk"))
    shutil.rmtree(path / name)
    (path / name).symlink_to(target)
    return target


def test_a_field_that_is_moved_under_its_writer(path, encoding):
    buf = create(path, encoding)
    buf.extend(steps(range(5), encoding))
    move_behind_a_link(path, "obs")
    with pytest.raises(errors.DamageError, match="field 'obs' .* were deleted or replaced"):
        until(lambda: buf.add(steps(buf.stop, encoding)) < 0)
    with contextlib.suppress(errors.DamageError):
        buf.close()
    with ReplayBuffer(path) as buf:
        assert numbers(buf, encoding) == list(range(5)) and buf.verify()


@pytest.mark.parametrize("committed", [6, 8])
@pytest.mark.parametrize("left", ["a dangling link", "an empty folder"])
def test_no_step_is_dropped_while_a_fields_disk_is_not_mounted(path, left, committed):
    def killed():
        buf = ReplayBuffer(path)
        buf.extend(steps(range(committed, 11)))
        os._exit(0)

    with ReplayBuffer(path, split=4) as buf:
        buf.extend(steps(range(committed)))
    disk = move_behind_a_link(path, "obs")
    in_child(killed)
    away = disk.rename(disk.with_name("away"))
    if left == "an empty folder":
        disk.mkdir()
    with pytest.raises(errors.DamageError, match="obs/.* is missing.*mount it"):
        ReplayBuffer(path)
    away.rename(disk)
    assert numbers(ReplayBuffer(path)) == list(range(11))


def test_two_stores_do_not_write_through_one_link(path):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(steps(range(6)))
    move_behind_a_link(path, "obs")
    shutil.copytree(path, fork := path.with_name("fork"), symlinks=True)
    with ReplayBuffer(path) as buf:
        buf.add(steps(6))
    with pytest.raises(errors.BusyError, match=f"to which the store at {path} writes"):
        ReplayBuffer(fork)
    with ReplayBuffer(path.rename(path.with_name("renamed"))) as buf:
        assert numbers(buf) == list(range(7)) and len(buf.to_zarr()["obs"][:]) == 7
