"""Real signals at random moments, the garbage collector, and a folder that is deleted under its handles."""

import contextlib
import gc
import random
import shutil
import signal

import pytest

from mmreplay import Prioritized, ReplayBuffer, errors
from mmreplay.store.reader import Reader
from mmreplay.store.system.flocks import LockFile

from ..helpers import assert_whole, finish, numbers, python, start, steps
from .faults import AtEntry, AtLine, each_point, interrupt, kill

STEP, BLOCK = steps(1), steps([1, 2, 3])
CALLS = {
    "add": lambda buf: buf.add(STEP),
    "extend": lambda buf: buf.extend(BLOCK),
    "update": lambda buf: Prioritized(buf).update([buf.stop - 1], 2),
    "flush": lambda buf: (buf.add(STEP), buf.flush()),
    "sample": lambda buf: (buf.extend(BLOCK), buf.sample(8, selector=Prioritized(buf))),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_leaves_no_lock_held(fast, name):
    def child():
        buf, rng, kept = ReplayBuffer(fast / "store", 2000, 500), random.Random(0), []
        buf.add(STEP)
        CALLS[name](buf)
        armed = []

        def interrupt(*_):  # on a busy machine the signal can come late, outside the `try`
            if armed:
                armed.clear()
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(500):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 2e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    CALLS[name](buf)
                armed.clear()
            except KeyboardInterrupt as error:
                kept.append(error)  # as a notebook keeps it
        with ReplayBuffer(buf.path) as other:
            other.add(STEP)
        assert len(kept) > 400 and numbers(buf) and buf.verify()

    finish(start(child))


def test_a_signal_handler_may_look_at_the_buffer_during_a_read(fast):
    def write():
        while True:
            buf.extend(steps(range(250)))

    def read():
        signal.signal(signal.SIGALRM, lambda *_: (len(buf), signal.setitimer(signal.ITIMER_REAL, 3e-4)))
        signal.setitimer(signal.ITIMER_REAL, 3e-4)
        for _ in range(300):
            batch = buf.sample(5000)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert_whole(batch)

    buf = ReplayBuffer(fast / "store", 1000, 250)
    buf.add(STEP)
    writer = start(write)
    try:
        finish(start(read))
    finally:
        writer.kill()


def test_a_signal_handler_gets_true_answers_at_each_line_of_the_first_read(fast):
    def attempt(n):
        def look():
            assert buf.ids == range(3)
            with contextlib.suppress(errors.BusyError):
                assert buf.verify() == 3

        with ReplayBuffer(fast / "store") as buf, (point := AtLine(n, look, may_miss=True, within=[Reader])):
            assert_whole(buf.sample(8))
        return point.struck

    with ReplayBuffer(fast / "store") as first:
        first.extend(BLOCK)
    each_point(attempt, least=50)


def test_a_buffer_that_is_collected_under_anothers_commit(path):
    buf, cycle = ReplayBuffer(path), [ReplayBuffer(path)]
    cycle.append(cycle)
    cycle[0].add(STEP)
    del cycle
    buf._store.session.commit_lock.run(gc.collect)
    assert numbers(buf) == [1]
    buf.clear()  # the other writer has left


def test_an_old_handle_leaves_a_new_store_at_its_path_alone(path):
    old = ReplayBuffer(path, 100, 8)
    old.extend(steps(range(200)))
    shutil.rmtree(path)
    with ReplayBuffer(path, 100, 8) as new:
        new.extend(steps(range(10)))
        for call in (old.flush, old.clear, lambda: old.add(STEP), lambda: Prioritized(old).update([199], 1)):
            with pytest.raises(errors.StoreNotFoundError, match="deleted or moved"):
                call()
        old.close()
    assert numbers(ReplayBuffer(path)) == list(range(10))


def test_the_largest_priority_survives_a_kill(path):
    def child():
        (buf := ReplayBuffer(path)).add(STEP)
        Prioritized(buf).update([0], 100)
        kill()

    (process := start(child)).join()
    assert process.exitcode == -9
    buf = ReplayBuffer(path)
    assert Prioritized(buf).priorities(buf.add(STEP)) == 100


def test_ctrl_c_at_each_line_of_a_lock_file_leaves_the_commit_lock_free(fast):
    def attempt(n):
        with ReplayBuffer(fast / str(n)) as buf:
            lock, point = buf._store.session.commit_lock, AtLine(n, interrupt, may_miss=True, within=[LockFile])
            with contextlib.suppress(KeyboardInterrupt), point:
                lock.run(lambda: None)
            assert not lock.held
            buf.flush()
        return point.struck

    each_point(attempt, least=30)


def test_ctrl_c_while_waking_the_background_thread_blocks_nothing(path):
    def attempt(buf, n):
        with contextlib.suppress(KeyboardInterrupt), (point := AtEntry(n, interrupt, may_miss=True)):
            buf._store.session._wake()
        buf._store.session._wake()
        return point.struck

    def child():
        with ReplayBuffer(path) as buf:
            each_point(lambda n: attempt(buf, n), least=1)

    finish(start(child))


def test_ctrl_c_while_taking_a_prefetched_batch_blocks_nothing(path):
    def attempt(n):
        with buf.batches(4) as batches:
            with contextlib.suppress(KeyboardInterrupt), (point := AtEntry(n, interrupt, may_miss=True)):
                next(batches)
            for _ in range(5):
                assert_whole(next(batches))
        return point.struck

    with ReplayBuffer(path) as buf:
        buf.add(STEP)
        finish(start(lambda: each_point(attempt, least=3)))


def test_a_closing_commit_imports_nothing(path):
    """It may run in a finalizer, in the middle of an import of the same module."""
    code = """
        import sys, mmreplay
        buf = mmreplay.ReplayBuffer(sys.argv[1], split=2)
        buf.add(x=0), buf.add(x=1), buf.add(x=2)
        before = set(sys.modules)
        buf.close()
        print(set(sys.modules) - before)
    """
    assert python(code, path) == "set()\n"
