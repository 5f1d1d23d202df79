import os

import pytest

from mmreplay import Field, ReplayBuffer, errors

from ..helpers import chunk_file, contents, create, numbers, steps
from ..mounts import mounted


def inode(path, field, chunk):
    return chunk_file(path, field, chunk).stat().st_ino


def test_full_chunks_are_shared_and_the_stores_are_independent(path, encoding):
    buf, saved = create(path, encoding, capacity=12, split=4), path.parent / "a/b/saved"
    buf.extend(steps(range(10), encoding))
    buf.snapshot(saved)
    assert [inode(saved, "obs", k) == inode(path, "obs", k) for k in range(3)] == [True, True, False]
    before = contents(saved)
    buf.extend(steps(range(10, 13), encoding))
    buf.flush()
    assert contents(saved) == before
    with ReplayBuffer(saved) as other:
        other.extend(steps(range(100, 104), encoding))
        assert numbers(other, encoding) == [*range(2, 10), *range(100, 104)] and other.verify()
    assert numbers(buf, encoding) == list(range(1, 13)) and buf.verify()
    with pytest.raises(FileExistsError, match="changed since"):
        buf.snapshot(saved)


def test_mutable_fields_are_not_shared(path):
    buf = ReplayBuffer(path, split=2, schema={"v": Field(mutable=True)})
    buf.extend(v=[1, 2, 3])
    buf.snapshot(saved := path.with_name("saved"))
    buf.update([0], v=[9])
    assert ReplayBuffer(saved, mode="r").get(0)["v"] == 1
    buf.restore(saved)
    buf.update([1], v=[9])
    assert ReplayBuffer(saved, mode="r").get(1)["v"] == 2 and buf.get(0)["v"] == 1


def test_across_filesystems_only_what_changed_is_copied(path, encoding):
    buf = create(path, encoding, split=4)
    buf.extend(steps(range(6), encoding))
    buf.snapshot(early := path.with_name("early"))
    with mounted(path.with_name("other"), "-t", "tmpfs", "-o", "size=8m", "tmpfs") as other:
        buf.extend(steps(range(6, 10), encoding))
        buf.snapshot(other)
        first = [inode(other, "obs", k) for k in range(2)]
        buf.restore(early)  # the same ids now get other steps
        buf.extend(steps(range(106, 114), encoding))
        buf.snapshot(other)
        assert [inode(other, "obs", k) == first[k] for k in range(2)] == [True, False]
        with ReplayBuffer(other, mode="r") as saved:
            assert numbers(saved, encoding) == [*range(6), *range(106, 114)] and saved.verify()


def test_restore_brings_back_everything_and_readers_notice(path):
    with ReplayBuffer(other := path.with_name("other"), 3, 2) as source:
        source.extend(x=[1, 2, 3, 4])
    buf = ReplayBuffer(path)
    buf.extend(steps(range(9)))
    (path / "notes.txt").write_text("mine")
    reader = ReplayBuffer(path, mode="r")
    reader.sample(8)
    with ReplayBuffer(path), pytest.raises(errors.BusyError):
        buf.restore(other)
    with pytest.raises(errors.StoreNotFoundError):
        buf.restore(path.with_name("nothing"))
    assert numbers(buf) == list(range(9))
    buf.restore(other)
    buf.add(x=5)
    assert (reader.capacity, reader.split, reader.get(reader.ids)["x"].tolist()) == (3, 2, [3, 4, 5])
    assert sorted(os.listdir(path)) == ["_mmreplay", "notes.txt", "x", "zarr.json"]


def test_what_a_snapshot_will_not_replace(path):
    buf = ReplayBuffer(path)
    buf.add(x=1)
    with ReplayBuffer(run := path.with_name("run")) as other:
        other.add(y=2)
        other.snapshot(theirs := path.with_name("theirs"))
        with pytest.raises(errors.BusyError):
            buf.snapshot(run, overwrite=True)
    (papers := path.with_name("papers")).mkdir()
    (papers / "a.txt").write_text("mine")
    before = contents(path.parent)
    for target, error in [(run, FileExistsError), (theirs, FileExistsError), (papers, errors.NotAStoreError)]:
        with pytest.raises(error):
            buf.snapshot(target)
    for target in (path, path / "inside", path.parent):
        with pytest.raises(ValueError, match="neither holds nor lies in"):
            buf.snapshot(target)
    assert contents(path.parent) == before
    buf.snapshot(run, overwrite=True)
    assert ReplayBuffer(run).get(0) == {"x": 1}


def test_a_damaged_store_does_not_replace_a_sound_snapshot(path):
    buf = ReplayBuffer(path, split=4)
    buf.extend(steps(range(10)))
    buf.snapshot(saved := path.with_name("saved"))
    chunk_file(path, "obs", 1).unlink()
    with pytest.raises(errors.DamageError, match="'obs'"):
        buf.snapshot(saved)
    buf.restore(saved)
    assert numbers(buf) == list(range(10))


def test_a_private_stores_chunks_are_shared_too(path):
    buf = ReplayBuffer(path, split=4)
    buf.extend(steps(range(6)))
    chunk_file(path, "obs", 0).chmod(0o600)
    for _ in range(2):
        buf.snapshot(saved := path.with_name("saved"))
        assert inode(saved, "obs", 0) == inode(path, "obs", 0)
