"""A kill, a Ctrl-C or a full disk at each point of each operation."""

import contextlib
import errno
import os
import shutil

import pytest

from mmreplay import ReplayBuffer, errors

from ..helpers import SCHEMAS, contents, create, numbers, start, steps
from .faults import AtCall, AtLine, each_point, interrupt, kill, no_room, strike

BEFORE = list(range(7))
FAULTS = [kill, interrupt, no_room]

# For each operation: what it does to a store of BEFORE with a capacity of 8, what that then holds, and what else it
# may hold on the way. The second `add` starts a chunk.
OPERATIONS = {
    "add": (lambda buf, e: (buf.add(steps(7, e)), buf.add(steps(8, e))), list(range(1, 9)), list(range(8))),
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
            for fault in FAULTS:
                yield pytest.param(name, encoding, AtCall, fault, id=f"{name}-{encoding}-{fault.__name__}")
        if appends:
            for encoding in ("raw", "pooled-zstd") if name == "add" else ("raw",):
                yield pytest.param(name, encoding, AtLine, kill, id=f"{name}-{encoding}-lines")


@pytest.mark.parametrize(("name", "encoding", "at", "fault"), list(cases()))
def test_a_fault_at_each_point(fast, name, encoding, at, fault):
    operation, after, *between = OPERATIONS[name]

    def child(point, folder):
        buf = prepare(folder, encoding, name.startswith("re"))
        with point, contextlib.suppress(KeyboardInterrupt, OSError):
            operation(buf, encoding)
        with contextlib.suppress(errors.SyncError):
            buf.close()

    def attempt(n):
        struck = strike(at, n, fault, child, folder := fast / str(n))
        if name == "resnapshot":
            with ReplayBuffer(folder / "old", mode="r") as old:
                assert numbers(old, encoding) in ([BEFORE[:5], BEFORE] if struck else [BEFORE])
            with ReplayBuffer(folder / "store") as buf:
                buf.snapshot(folder / "old")
            assert_usable(folder / "old", encoding, BEFORE)
        elif name == "snapshot" and (not struck or (folder / "new").exists()):
            assert_usable(folder / "new", encoding, BEFORE)
        assert_usable(folder / "store", encoding, after, *([BEFORE, *between] if struck else []))
        shutil.rmtree(folder)
        return struck

    # By default each kind of fault takes different points, and the longer an operation, the fewer.
    long, turn = name in ("restore", "snapshot", "resnapshot"), FAULTS.index(fault)
    stride = 30 if long else 11 if at is AtLine else 6
    each_point(attempt, least=25, first=turn * stride // 3, stride=stride, share=(turn, 3) if long else (0, 1))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_each_point_of_creation_and_the_first_append(fast, encoding, fault):
    """Twice in a row: the second run meets whatever the first left, and is struck at the same point or an early one."""

    def child(point, path, number):
        with point, contextlib.suppress(KeyboardInterrupt, OSError):
            buf = create(path, encoding, capacity=8, split=4)
            buf.add(steps(number, encoding))
            (path.parent / f"stored-{path.name}-{number}").symlink_to("/")  # which is no point to strike

    def attempt(n):
        struck = strike(AtCall, n, fault, child, path := fast / str(n), 0)
        assert strike(AtCall, n, fault, child, path, 1) or strike(AtCall, n % 6, fault, child, path, 2)
        with create(path, encoding, capacity=8, split=4) as buf:
            buf.add(steps(9, encoding))
            found = numbers(buf, encoding)
            assert found == sorted(set(found)) and buf.verify() and buf.to_zarr()["n"][:].tolist() == found
        assert {number for number in range(3) if (fast / f"stored-{n}-{number}").exists()} <= set(found)
        shutil.rmtree(path)
        return struck

    turn = list(SCHEMAS).index(encoding)
    share = (0, 1) if fault is kill else (turn, len(SCHEMAS))
    each_point(attempt, least=100, first=turn * 3 + FAULTS.index(fault), stride=12, share=share)


@pytest.mark.parametrize("linked", [False, True])
def test_a_kill_at_each_point_of_recovery(fast, linked, encoding="pooled-zstd"):
    """Also of a copy made of hard links, whose original must not change."""

    def crash():
        buf = prepare(fast, encoding, False)
        with AtCall(20, kill):
            buf.extend(steps(range(7, 11), encoding))

    def child(point, path):
        with point:
            point.buf = ReplayBuffer(path)

    def attempt(n):
        path = shutil.copytree(fast / "store", fast / str(n), copy_function=os.link if linked else shutil.copy2)
        struck = strike(AtCall, n, kill, child, path)
        assert_usable(path, encoding, BEFORE)
        shutil.rmtree(path)
        return struck

    (process := start(crash)).join()
    assert process.exitcode == -9
    before = contents(fast / "store", but="live")
    each_point(attempt, least=40, stride=7 if linked else 4)
    assert contents(fast / "store", but="live") == before


def test_a_survivor_clears_what_a_killed_append_left(fast, encoding):
    def child(point, buf):
        buf.flush()
        with point:
            buf.extend(steps(range(7, 11), encoding))

    def attempt(n):
        buf = prepare(fast / str(n), encoding, False)
        if struck := strike(AtCall, n, kill, child, buf):
            for number in (20, 21):
                buf.add(steps(number, encoding))
            buf.close()
            assert_usable(buf.path, encoding, [*BEFORE[1:], 20, 21])
        return struck

    each_point(attempt, least=25, stride=5)


def test_a_block_that_no_fault_strikes_fails():
    for at in (AtCall, AtLine):
        with pytest.raises(AssertionError, match="before its fault"), at(0, kill):
            pass
    with pytest.raises(AssertionError, match="only 0 faults"):
        each_point(lambda n: False, least=0)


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


def test_a_signal_handler_may_close_during_an_append(fast):
    def child(point, path):
        buf = ReplayBuffer(path)
        buf.add(steps(0))
        point.fault = buf.close
        with point, contextlib.suppress(errors.ClosedError):
            buf.add(steps(1))
            (path / "stored").touch()

    def attempt(n):
        struck = strike(AtLine, n, None, child, path := fast / str(n))
        with ReplayBuffer(path, mode="r") as buf:
            assert numbers(buf) == ([0, 1] if (path / "stored").exists() else [0])
        return struck

    each_point(attempt, least=20, stride=3)
