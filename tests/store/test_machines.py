"""Machines that lack something, have several users, or run out of something other than disk space."""

import contextlib
import ctypes
import errno
import os
import platform
import resource
import shutil
import stat
import struct
import threading
import time
import types

import numpy as np
import pytest

from mmreplay import Field, Prioritized, ReplayBuffer, copy, errors, export_dataset
from mmreplay.store import presence, session

from ..helpers import contents, create, in_child, numbers, steps, until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
OWNER, MEMBER, GROUP = 61001, 61002, 61003


def without_flock():
    """Make the kernel answer this process's `flock` with ENOSYS, as a Lustre mount without that option does."""
    load_number, skip_unless, give = 0x20, 0x15, 0x06
    number = {"x86_64": 73, "aarch64": 32}[platform.machine()]
    program = [(load_number, 0, 0, 0), (skip_unless, 0, 1, number), (give, 0, 0, 0x50000 | errno.ENOSYS)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *op) for op in [*program, (give, 0, 0, 0x7FFF0000)])
    )
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert not prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    assert not prctl(set_seccomp, ctypes.c_ulong(2), struct.pack("HP", 4, ctypes.addressof(code)))


def test_a_filesystem_without_flock(path):
    def killed():
        buf = ReplayBuffer(path)
        buf.extend(steps(range(5)))
        os._exit(0)

    def child():
        without_flock()
        for target in (path, path.with_name("new")):
            with pytest.raises(OSError, match="Mount Lustre with the option flock") as caught:
                ReplayBuffer(target)
            assert caught.value.errno == errno.ENOSYS
        with pytest.raises(errors.StoreNotFoundError):
            ReplayBuffer(path.with_name("new"), mode="r")
        with ReplayBuffer(path, mode="r") as buf:
            assert numbers(buf) == list(range(5)) and buf.verify() and buf.episodes()["length"].tolist() == [5]
            buf.snapshot(path.with_name("saved"))
            export_dataset(buf, path.with_name("out.npz"))

    in_child(killed)
    in_child(child)
    assert numbers(ReplayBuffer(path.with_name("saved"))) == list(range(5))
    assert ReplayBuffer(path.with_name("new")).add(x=1) == 0


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EOPNOTSUPP])
def test_a_filesystem_that_cannot_sync_a_folder(path, monkeypatch, code):
    def fsync(fd, real=os.fsync):
        if stat.S_ISDIR(os.fstat(fd).st_mode) or refused == "files too":
            struck.append(fd)
            raise OSError(code, os.strerror(code))
        real(fd)

    struck, refused = [], "folders"
    monkeypatch.setattr(os, "fsync", fsync)
    buf = ReplayBuffer(path, split=4)
    buf.extend(steps(range(10)))
    buf.snapshot(saved := path.with_name("saved"))
    buf.restore(saved)
    assert numbers(copy(buf, path.with_name("copy"))) == list(range(10)) and struck
    buf.add(steps(10))
    refused = "files too"
    with pytest.raises(errors.SyncError):
        buf.close()
    refused = "folders"


def become(uid, umask=0o022):
    os.umask(umask)
    os.setgroups([GROUP])
    os.setgid(uid)
    os.setuid(uid)


@pytest.fixture
def shared(fast):
    """A folder that all may use. What the store imports late is loaded now, while it can be read."""
    with create(fast / "warm", "pooled-zstd") as buf:
        buf.extend(steps(range(3), "pooled-zstd"))
        buf.snapshot(fast / "warm-too")
    fast.chmod(0o777)
    return fast


def add_25(path, encoding, uid, umask):
    become(uid, umask)
    with create(path, encoding, split=4) as buf:
        for n in range(buf.stop, buf.stop + 25):
            buf.add(steps(n, encoding))
        Prioritized(buf).update(buf.ids, 2)
        assert numbers(buf, encoding) == list(range(buf.stop)) and buf.verify()


def owners(path):
    return {(s.st_uid, s.st_gid, stat.S_IMODE(s.st_mode)) for s in map(os.stat, path.rglob("*"))}


@needs_root
@pytest.mark.parametrize("first_step_by_root", [False, True])
def test_root_does_not_lock_the_owner_out(shared, first_step_by_root, encoding="pooled-zstd"):
    path = shared / "store"
    in_child(lambda: (become(OWNER), create(path, encoding, split=4).close()))
    if not first_step_by_root:
        in_child(add_25, path, encoding, OWNER, 0o022)
    in_child(add_25, path, encoding, 0, 0o077)

    def checkpoint_and_restore():
        os.umask(0o077)
        with copy(path, shared / "private") as private, ReplayBuffer(path) as buf:
            buf.restore(private.path)

    assert owners(path) == {(OWNER, OWNER, 0o755), (OWNER, OWNER, 0o644)}
    in_child(checkpoint_and_restore)
    assert owners(path) == {(OWNER, OWNER, 0o755), (OWNER, OWNER, 0o644)}
    in_child(add_25, path, encoding, OWNER, 0o022)


@needs_root
def test_a_strict_umask_does_not_lock_the_group_out(shared):
    in_child(add_25, path := shared / "store", "raw", OWNER, 0o007)
    for entry in (path, *path.rglob("*")):
        os.chown(entry, -1, GROUP)
    in_child(add_25, path, "raw", MEMBER, 0o077)
    assert {owner[1:] for owner in owners(path)} == {(GROUP, 0o770), (GROUP, 0o660)}
    in_child(add_25, path, "raw", OWNER, 0o007)


@pytest.mark.parametrize("elsewhere", ["the same disk", "another disk"])
def test_a_fields_folder_may_be_a_link(path, fast, elsewhere):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(steps(range(6)))
        buf.snapshot(saved := path.with_name("saved"))
    target = fast / "obs" if elsewhere == "another disk" else path.with_name("obs")
    shutil.move(path / "obs", target)
    (path / "obs").symlink_to(target)
    (target / "notes.txt").write_text("mine")
    with ReplayBuffer(path) as buf:
        buf.extend(steps(range(6, 14)))
        buf.restore(saved)
        buf.add(steps(6))
    with ReplayBuffer(path) as buf:
        assert numbers(buf) == list(range(7)) and buf.verify() and len(buf.to_zarr()["obs"][:]) == 7
    assert (path / "obs").is_symlink() and sorted(os.listdir(target)) == [
        "c.0.0.0",
        "c.1.0.0",
        "notes.txt",
        "owner",
        "zarr.json",
    ]


def test_names_that_differ_only_in_case_are_fine_where_the_filesystem_tells_them_apart(path):
    with ReplayBuffer(path) as buf:
        buf.add({"q": 1, "Q": 2, "é": 3, "e\u0301": 4, "Zarr.json": 5})
        buf.snapshot(path.with_name("saved"))
        assert list(buf.get(0).values()) == [1, 2, 3, 4, 5]
    assert not list(path.rglob("probe"))


def nested(depth, name):
    return {name: nested(depth - 1, name)} if depth else 1.0


@pytest.mark.parametrize("cause", ["file size", "path length"])
def test_a_first_step_that_the_filesystem_cannot_hold_changes_nothing(path, cause):
    def child():
        buf = ReplayBuffer(path)
        before = contents(path, but="live")
        if cause == "file size":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
            with pytest.raises(OSError, match=r"field 'x'.*ulimit -f.*smaller split="):
                buf.add(x=np.zeros(100))
        else:
            with pytest.raises(errors.SchemaError, match="shorten the names"):
                buf.add(nested(16, "n" * 255))
        assert contents(path, but="live") == before and not buf.schema
        buf.close()
        with ReplayBuffer(path, split=100) as again:
            again.add(x=np.zeros(100))
            assert again.verify() == 1

    in_child(child)


@contextlib.contextmanager
def no_descriptors(path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    yield errno.EMFILE
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def control_unwritable(path):
    (path / "_mmreplay/control").chmod(0o555)
    yield errno.EACCES
    (path / "_mmreplay/control").chmod(0o755)


@pytest.mark.parametrize("trouble", [no_descriptors, control_unwritable])
def test_a_failing_background_commit_is_raised_by_a_write(shared, trouble, monkeypatch):
    def child():
        if not os.geteuid():
            become(OWNER)
        buf = ReplayBuffer(path := shared / "store")
        assert buf.add(n=0) < len(buf)
        with trouble(path) as code:
            with pytest.raises(OSError) as caught:
                until(lambda: buf.add(n=buf.stop) < 0)
            assert caught.value.errno == code and "cannot be committed" in caught.value.__notes__[0]
            for call in (lambda: buf.add(n=-1), lambda: buf.extend(n=[-1]), lambda: Prioritized(buf).update([0], 1)):
                with pytest.raises(OSError):
                    call()
        count = buf.add(n=buf.stop)
        assert f'"stop": {count}' in (path / "zarr.json").read_text()
        assert buf.get(buf.ids)["n"].tolist() == list(range(count + 1))
        assert buf.episodes()["length"].tolist() == [count, 1]  # the steps that were refused leave no gap within one

    monkeypatch.setattr(session, "COMMIT_SECONDS", 0.2)
    in_child(child)


@needs_root
def test_with_no_threads_the_writes_commit(shared, monkeypatch):
    def child():
        become(OWNER)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        with pytest.raises(RuntimeError):
            threading.Thread().start()
        buf = ReplayBuffer(path := shared / "store")
        buf.add(n=0)
        until(lambda: buf.add(n=buf.stop) and '"stop": 0' not in (path / "zarr.json").read_text())
        assert buf.verify() == len(buf) and threading.active_count() == 1

    monkeypatch.setattr(session, "COMMIT_SECONDS", 0.2)
    in_child(child)


def test_after_a_reboot_a_store_opens_with_no_wait(path, monkeypatch):
    def before_the_reboot():
        monkeypatch.setattr(presence, "host", lambda: "earlier")
        buf = ReplayBuffer(path)
        buf.extend(steps(range(5)))
        os._exit(0)

    in_child(before_the_reboot)
    (file,) = path.glob("_mmreplay/control/writer.*")
    os.utime(file, (time.time() - 20,) * 2)
    monkeypatch.setattr(presence, "time", types.SimpleNamespace(time=time.time, monotonic=time.monotonic))  # no sleep
    assert numbers(ReplayBuffer(path, mode="r")) == numbers(ReplayBuffer(path)) == list(range(5))


def test_a_closed_buffer_holds_no_descriptor(path):
    before = os.listdir("/proc/self/fd")
    for mode in "ar":
        with ReplayBuffer(path, mode=mode, schema={"note": Field(dtype=str)}) as buf:
            if mode == "a":
                buf.add(note="a")
            buf.sample(1)
        until(lambda: len(os.listdir("/proc/self/fd")) <= len(before))
        assert buf.num_writers == 0
