import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

from mmreplay import NStep, Prioritized, ReplayBuffer, Window, errors
from mmreplay.store import locks, presence, reader
from mmreplay.store.encodings.encoder import Encoder

from ..helpers import assert_whole, contents, create, finish, numbers, python, start, steps, until
from .faults import AtLine, kill

METHODS = ["fork", "spawn", "forkserver"]


def write(buf, first, count, encoding="raw"):
    for n in range(first, first + count):
        buf.add(steps(n, encoding))


def read_until(buf, done, encoding):
    buf.wait(1, 60)
    per = Prioritized(buf)
    while not done.is_set():
        assert_whole(buf.sample(16, selector=per), encoding)
        assert_whole(batch := buf.sample(4, view=Window(3, pad=True)), encoding)
        assert (np.diff(batch["n"])[batch.valid[:, 1:]] == 1).all()
        assert buf.sample(4, view=NStep(2)).discount.shape == (4,)


@pytest.mark.parametrize("capacity", [None, 300])
def test_kill_9_loses_no_step_that_returned(path, encoding, capacity):
    rng, done = np.random.default_rng(0), multiprocessing.Event()
    acknowledged = multiprocessing.RawArray("q", 1_000_000)  # by id: the step's number + 1

    def actor(first):
        buf = ReplayBuffer(path)
        for n in range(first, first + 10**6, 4):
            acknowledged[buf.add(steps(n, encoding))] = n + 1
            ids = buf.extend(steps(range(n + 1, n + 4), encoding))
            acknowledged[ids.start : ids.stop] = range(n + 2, n + 5)

    create(path, encoding, capacity=capacity, split=64).close()
    watcher = ReplayBuffer(path, mode="r")
    readers = [start(read_until, watcher, done, encoding) for _ in range(2)]
    for life in range(4):
        actors = [start(actor, (life * 3 + k) * 10**6) for k in range(3)]
        for process in actors:
            goal = watcher.stop + rng.integers(20, 150)
            until(lambda goal=goal: watcher.stop > goal)
            process.kill()
            process.join()
            assert process.exitcode == -9
        with ReplayBuffer(path, mode="ra"[life % 2]) as buf:
            expected = np.frombuffer(acknowledged, np.int64)
            assert not expected[buf.stop :].any()
            live, found = expected[buf.start : buf.stop], np.array(numbers(buf, encoding))
            assert (found + 1 == live)[live > 0].all() and np.count_nonzero(live == 0) <= 9 * (life + 1)
            assert buf.verify() == len(buf)
    done.set()
    finish(*readers)


def test_races_on_a_tiny_ring(path, encoding):
    buf, done, failures = create(path, encoding, capacity=16, split=4), multiprocessing.Event(), []

    def guarded(target, *args):
        try:
            target(*args)
        except Exception as error:
            failures.append(error)

    writers = [start(write, buf, k * 10**6, 200, encoding) for k in (1, 2)]
    readers = [start(read_until, buf, done, encoding) for _ in range(2)]
    threads = [threading.Thread(target=guarded, args=(write, buf, k * 10**6, 100, encoding)) for k in (3, 4)]
    threads += [threading.Thread(target=guarded, args=(read_until, buf, done, encoding)) for _ in range(2)]
    for thread in threads:
        thread.start()
    finish(*writers)
    until(lambda: buf.stop == 600 or failures)
    done.set()
    finish(*readers)
    for thread in threads:
        thread.join()
    assert not failures and buf.verify() == 16


def create_and_write(path, barrier, first):
    barrier.wait()
    buf = ReplayBuffer(path, split=500)
    for n in range(first, first + 1000):
        buf.add(n=n)


def test_four_processes_create_one_path(path):
    barrier = multiprocessing.Barrier(4)
    finish(*[start(create_and_write, path, barrier, k * 1000) for k in range(4)])
    buf = ReplayBuffer(path)
    assert sorted(buf.get(buf.ids)["n"]) == list(range(4000)) and buf.verify() == 4000
    assert buf.episodes()["length"].tolist() == [1000] * 4


@pytest.mark.parametrize("dies", [False, True])
def test_a_second_writer_waits_for_the_sole_one(path, dies):
    inside, leave = multiprocessing.Event(), multiprocessing.Event()

    def pause():
        inside.set()
        leave.wait()
        if dies:
            kill()

    def sole():
        buf = ReplayBuffer(path)
        buf.add(n=0)
        with AtLine(12, pause):
            buf.add(n=1)

    first = start(sole)
    inside.wait()
    second = start(lambda: ReplayBuffer(path).add(n=2))
    second.join(0.5)
    assert second.is_alive()
    leave.set()
    finish(second)
    first.join()
    buf = ReplayBuffer(path)
    assert buf.get(buf.ids)["n"].tolist() == ([0, 2] if dies else [0, 1, 2])


def draw(buf, queue, index):
    queue.put((index, tuple(buf.sample(8, fields="n").ids)))
    if buf._store.writable:
        buf.add(steps(index))


@pytest.mark.parametrize("method", METHODS)
def test_children_have_streams_of_their_own(path, method):
    with ReplayBuffer(path) as buf:
        buf.extend(steps(range(1000)))

    def run():
        buf, queue = ReplayBuffer(path, mode="r", seed=3), multiprocessing.get_context(method).SimpleQueue()
        for epoch in range(2):
            finish(*[start(draw, buf, queue, epoch * 4 + k, method=method) for k in range(4)])
        return [*sorted(queue.get() for _ in range(8)), (8, tuple(buf.sample(8).ids))]

    draws = run()
    assert len({ids for _, ids in draws}) == 9 and draws == run()


@pytest.mark.parametrize("method", METHODS)
def test_a_child_writes_episodes_of_its_own(path, method):
    buf = ReplayBuffer(path, mode="x")
    write(buf, 0, 2)
    finish(start(write, buf, 100, 3, method=method))
    write(buf, 2, 1)
    assert numbers(buf) == [0, 1, 100, 101, 102, 2] and buf.links(buf.ids)["episode"].tolist() == [0, 0, 2, 2, 2, 0]


def test_one_pickle_gives_each_process_its_own_stream(path):
    buf = ReplayBuffer(path, seed=0)
    buf.extend(n=np.arange(1000))
    blob, queue = pickle.dumps(buf), multiprocessing.SimpleQueue()
    assert len(blob) < 500
    finish(*[start(lambda: queue.put(tuple(pickle.loads(blob).sample(8).ids))) for _ in range(2)])
    assert queue.get() != queue.get()


def test_fork_while_threads_write_and_read(path):
    buf, done = ReplayBuffer(path, 200, 50), threading.Event()

    def busy(call):
        while not done.is_set():
            call()

    buf.add(steps(0))
    calls = (lambda: buf.add(steps(1)), buf.flush, lambda: buf.sample(64))
    threads = [threading.Thread(target=busy, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    try:
        for _ in range(15):
            finish(start(lambda: (assert_whole(buf.sample(8)), buf.add(steps(2)), buf.close())))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert buf.verify()


def test_an_orphan_does_not_hold_its_parents_locks(path):
    gone = multiprocessing.Event()

    def parent():
        buf = ReplayBuffer(path)
        buf.add(n=0)

        def fork_and_die():
            if not os.fork():
                gone.wait(60)
                os._exit(0)
            kill()

        buf._store.session.lock.run(lambda: buf._store.session.commit_lock.run(fork_and_die))

    process = start(parent)
    until(lambda: process.exitcode is not None)
    with ReplayBuffer(path) as buf:
        buf.add(n=1)
        buf.clear()
        assert buf.stop == 2
    gone.set()


def test_a_script_that_never_closes(path):
    python("import sys, mmreplay; b = mmreplay.ReplayBuffer(sys.argv[1]); b.extend(n=range(9)); i = b.batches(2)", path)
    assert ReplayBuffer(path, mode="r").to_zarr()["n"][:].tolist() == list(range(9))


def test_steps_are_committed_with_no_flush(path):
    buf = ReplayBuffer(path)
    buf.add(n=1)
    until(lambda: '"stop": 1' in (path / "zarr.json").read_text())


def test_another_host(path, monkeypatch):
    monkeypatch.setattr(presence, "SILENCE_SECONDS", 1)
    added, again = multiprocessing.Event(), multiprocessing.Event()

    def elsewhere():
        monkeypatch.setattr(presence, "host", lambda: "elsewhere")
        monkeypatch.setattr("mmreplay.store.store.Store.start_background", lambda self: None)
        buf = ReplayBuffer(path)
        for first in (0, 5):
            write(buf, first, 3)
            buf.flush()
            write(buf, first + 3, 2)
            added.set()
            again.wait()
        kill()

    process = start(elsewhere)
    added.wait()
    with pytest.raises(errors.BusyError, match="another host"):
        ReplayBuffer(path)
    watcher = ReplayBuffer(path, mode="r")
    assert numbers(watcher) == [0, 1, 2]
    again.set()
    process.join()
    until(lambda: len(watcher) == 10)
    assert numbers(ReplayBuffer(path)) == list(range(10))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_reading_needs_no_write_permission(path):
    def crash():
        write(ReplayBuffer(path), 0, 5)
        kill()

    def nobody():
        os.chroot(path.parent)
        os.setuid(65534)
        buf = ReplayBuffer("/store", mode="r")
        assert numbers(buf) == list(range(5)) and buf.verify() == 5

    start(crash).join()
    path.parent.chmod(0o755)
    before = contents(path)
    assert len(ReplayBuffer(path, mode="r").sample(1)) and ReplayBuffer(path, mode="r").verify()  # loads lazy modules
    finish(start(nobody))
    assert contents(path) == before


def test_the_path_for_processors_that_reorder_stores(path, monkeypatch):
    monkeypatch.setattr(locks, "ORDERED_MEMORY", False)
    monkeypatch.setattr(reader, "ORDERED_MEMORY", False)
    buf, done = ReplayBuffer(path, 50, 16), multiprocessing.Event()
    watcher = start(read_until, buf, done, "raw")
    finish(*[start(write, buf, k * 1000, 200) for k in range(2)])
    done.set()
    finish(watcher)
    assert buf.stop == 400 and buf.verify() == 50


def test_other_threads_write_while_an_extend_compresses(path, monkeypatch):
    def encode(encoder, rows, count, *others):
        if count > 1:
            (thread := threading.Thread(target=buf.add, args=(steps(9, "compressed"),))).start()
            thread.join(60)
        return real(encoder, rows, count, *others)

    buf, real = create(path, "compressed"), Encoder.encode
    monkeypatch.setattr(Encoder, "encode", encode)
    buf.extend(steps(range(3), "compressed"))
    assert buf.get(buf.ids)["n"].tolist() == [9, 0, 1, 2]
