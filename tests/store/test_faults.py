"""A kill, a Ctrl-C or a full disk at each point of each operation."""

import contextlib
import errno
import itertools
import os
import shutil
import signal

import pytest

from mmreplay import ReplayBuffer, errors

from ..helpers import SCHEMAS, create, finish, numbers, start, steps
from .faults import AtCall, AtLine, interrupt, kill, no_room

BEFORE = list(range(7))
EVERY_POINT = bool(os.environ.get("MMREPLAY_EVERY_POINT"))  # which takes several minutes more

# For each operation: what it does to a store of BEFORE with a capacity of 8, and what that then holds.
OPERATIONS = {
    "add": (lambda buf, e: buf.add(steps(7, e)), list(range(8))),
    "extend": (lambda buf, e: buf.extend(steps(range(7, 11), e)), list(range(3, 11))),
    "flush": (lambda buf, e: buf.flush(), BEFORE),
    "clear": (lambda buf, e: buf.clear(), []),
    "restore": (lambda buf, e: buf.restore(buf.path.with_name("old")), BEFORE[:5]),
    "snapshot": (lambda buf, e: buf.snapshot(buf.path.with_name("new")), BEFORE),
    "resnapshot": (lambda buf, e: buf.snapshot(buf.path.with_name("old")), BEFORE),
}


def prepare(folder, encoding, snapshot):
    buf = create(folder / "store", encoding, capacity=8, split=4)
    buf.extend(steps(BEFORE[:5], encoding))
    buf.snapshot(folder / "old") if snapshot else buf.flush()
    for n in BEFORE[5:]:
        buf.add(steps(n, encoding))
    return buf


def assert_usable(path, encoding, *allowed):
    """It reads the same read-only as after its repair, and takes writes."""
    with ReplayBuffer(path, mode="r") as reader:
        assert (found := numbers(reader, encoding)) in allowed
    with ReplayBuffer(path) as buf:
        assert numbers(buf, encoding) == found
        buf.extend(steps([50, 51, 52], encoding))
        assert numbers(buf, encoding) == [*found, 50, 51, 52][-8:]
        assert buf.links([buf.stop - 3])["position"] == 0
        buf.verify()


def cases():
    for name in OPERATIONS:
        appends = name in ("add", "extend")
        for encoding in SCHEMAS if appends else ("pooled-zstd",) if name in ("flush", "snapshot") else ("raw",):
            for fault in (kill, interrupt, no_room):
                yield pytest.param(name, encoding, AtCall, fault, id=f"{name}-{encoding}-{fault.__name__}")
        if appends:
            yield pytest.param(name, "raw" if name == "extend" else "pooled-zstd", AtLine, kill, id=f"{name}-lines")


@pytest.mark.parametrize(("name", "encoding", "at", "fault"), list(cases()))
def test_a_fault_at_each_point(fast, name, encoding, at, fault):
    operation, after = OPERATIONS[name]

    def child(folder, n):
        buf = prepare(folder, encoding, name.startswith("re"))
        with at(n, fault) as point, contextlib.suppress(KeyboardInterrupt, OSError):
            operation(buf, encoding)
        with contextlib.suppress(errors.SyncError):
            buf.close()
        os._exit(3 if point.struck else 0)

    # Every point of a short operation; of a long one, each kind of fault takes a different twelfth.
    stride = 12 if name in ("restore", "snapshot", "resnapshot") or (at, name) == (AtLine, "extend") else 1
    stride = 1 if EVERY_POINT else stride
    for n in itertools.count([kill, interrupt, no_room].index(fault) * 4 % stride, stride):
        (process := start(child, folder := fast / str(n), n)).join()
        assert process.exitcode in (0, -signal.SIGKILL if fault is kill else 3)
        done = process.exitcode == 0
        if name == "resnapshot":
            with ReplayBuffer(folder / "old", mode="r") as old:
                assert numbers(old, encoding) in ([BEFORE] if done else [BEFORE[:5], BEFORE])
            with ReplayBuffer(folder / "store") as buf:
                buf.snapshot(folder / "old")
            assert_usable(folder / "old", encoding, BEFORE)
        elif name == "snapshot" and (done or (folder / "new").exists()):
            assert_usable(folder / "new", encoding, BEFORE)
        assert_usable(folder / "store", encoding, after, *([] if done else [BEFORE]))
        shutil.rmtree(folder)
        if done:
            assert n or name == "add"
            break


@pytest.mark.parametrize("fault", [kill, interrupt])
def test_a_fault_at_each_point_of_creation(fast, fault):
    def child(path, n):
        with AtCall(n, fault) as point, contextlib.suppress(KeyboardInterrupt):
            ReplayBuffer(path, 8, 4).add(steps(0))
        os._exit(3 if point.struck else 0)

    for n in itertools.count() if EVERY_POINT else itertools.count(fault is kill, 2):
        (process := start(child, path := fast / str(n), n)).join()
        with ReplayBuffer(path, 8, 4) as buf:
            buf.add(steps(1))
            assert numbers(buf) in ([1], [0, 1]) and buf.to_zarr()["n"][-1] == 1
        if process.exitcode == 0:
            assert n > 30
            break


def test_a_kill_at_each_point_of_recovery(fast, encoding="pooled-zstd"):
    def crash():
        buf = prepare(fast, encoding, False)
        with AtCall(12, kill):
            buf.extend(steps(range(7, 11), encoding))

    def child(path, n):
        with AtCall(n, kill):
            buf = ReplayBuffer(path)
        os._exit(len(buf))

    start(crash).join()
    for n in itertools.count():
        (process := start(child, path := shutil.copytree(fast / "store", fast / str(n)), n)).join()
        assert_usable(path, encoding, BEFORE)
        if process.exitcode == len(BEFORE):
            assert n > 10
            break


def test_a_survivor_clears_what_a_killed_append_left(fast, encoding):
    for n in itertools.count(0, 2):
        buf = prepare(fast / str(n), encoding, False)

        def child(buf=buf, n=n):
            buf.flush()
            with AtCall(n, kill):
                buf.extend(steps(range(7, 11), encoding))
            os._exit(0)

        (process := start(child)).join()
        if process.exitcode == 0:
            break
        for number in (20, 21):
            buf.add(steps(number, encoding))
        buf.close()
        assert_usable(buf.path, encoding, [*BEFORE[1:], 20, 21])
    assert n > 4


def test_an_exception_in_an_append_ends_the_episode(path):
    buf = ReplayBuffer(path, split=2)
    buf.extend(x=[0, 1])
    with AtCall(0, interrupt), pytest.raises(KeyboardInterrupt):
        buf.add(x=2)
    buf.add(x=3)
    assert buf.episodes()["end"].tolist() == ["cut short", "open"]


def test_a_failed_sync_is_never_retried_into_success(path, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    buf, other = ReplayBuffer(path), ReplayBuffer(path)
    buf.extend(steps(range(3)))
    other.add(steps(3))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(errors.SyncError):
            buf.flush()
    for call in (buf.flush, other.flush, lambda: other.add(steps(4)), buf.close, other.close):
        with pytest.raises(errors.SyncError, match="failed to sync"):
            call()
    assert_usable(path, "raw", [0, 1, 2, 3])


def test_a_signal_handler_may_close_during_an_append(path):
    def child(n):
        buf = ReplayBuffer(path / str(n))
        buf.add(steps(0))

        def handler():
            buf.close()
            os._exit(0)

        with AtLine(n, handler):
            buf.add(steps(1))
        os._exit(0)

    for n in range(0, 30, 3):
        finish(start(child, n))
        with ReplayBuffer(path / str(n), mode="r") as buf:
            assert numbers(buf) in ([0], [0, 1])
