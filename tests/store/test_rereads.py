"""Reads that are done again, ids that are not live, and signals and forks in the middle of a read."""

import contextlib
import functools
import multiprocessing
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from mmreplay import Epochs, Hindsight, Mix, NStep, Prioritized, ReplayBuffer, Window, errors
from mmreplay.sampling.tree import Tree
from mmreplay.store import locks, reader
from mmreplay.store.rows import Columns
from mmreplay.store.system.flocks import LockFile
from mmreplay.store.updates import UpdateLog

from ..helpers import assert_whole, create, finish, in_child, numbers, python, start, steps, until
from .faults import AtLine, each_point, strike


class Meddling:
    """A view that does something on its `at`th read, and counts its reads."""

    def __init__(self, at, meddle):
        self.at, self.meddle, self.reads = at, meddle, 0

    def read(self, steps, ids, fields):
        self.reads += 1
        if self.reads == self.at:
            self.meddle()
        return steps.read(ids, fields), {}


@pytest.mark.parametrize("event", ["a writer opens", "a restore"])
def test_a_read_that_is_done_again_skips_no_step_of_an_epoch(path, event):
    def meddle():
        with ReplayBuffer(path) as writer:
            if event == "a restore":
                writer.restore(saved)

    with ReplayBuffer(path) as buf:
        buf.extend(steps(range(40)))
        buf.snapshot(saved := path.with_name("saved"))
    buf, epochs, view = ReplayBuffer(path, mode="r"), Epochs(0), Meddling(2, meddle)
    drawn = np.concatenate([buf.sample(10, selector=epochs, view=view).ids for _ in range(4)])
    assert sorted(drawn) == list(range(40)) and view.reads == (5 if event == "a restore" else 4)


def test_a_mix_that_fails_uses_up_no_step_of_an_epoch(path):
    buf, epochs = ReplayBuffer(path), Epochs(0)
    buf.extend(n=range(8))
    with pytest.raises(ZeroDivisionError):
        Mix([buf, buf], selectors=[epochs, None]).sample(4, view=Meddling(2, lambda: 1 / 0))
    assert epochs.state_dict()["position"] == 0


@pytest.mark.parametrize("end", ["close", "kill"])
def test_writers_that_come_and_go_cost_a_reader_nothing(path, end, monkeypatch):
    def collect(first):
        buf = ReplayBuffer(path)
        buf.extend(steps(range(first, first + 11)))
        Prioritized(buf).update([first], 1e9)
        buf.close() if end == "close" else os._exit(0)

    with ReplayBuffer(path, 100, 16) as buf:
        buf.extend(steps(range(11)))
    buf, builds, build = ReplayBuffer(path, mode="r", seed=0), [], Tree._build
    monkeypatch.setattr(Tree, "_build", lambda *args: (builds.append(args[2]), build(*args)))
    per, columns = Prioritized(buf, alpha=1), buf._store.reader.columns
    for first in range(11, 200, 11):
        buf.sample(4, selector=per, view=(view := Meddling(1, lambda first=first: in_child(collect, first))))
        assert view.reads == 1 and numbers(buf) == list(range(first + 11))[-100:]
        assert first in buf.sample(999, selector=per).ids
    assert buf._store.reader.columns is columns and len(builds) <= 3  # as the store grows


def test_a_recovery_that_drops_steps_does_reach_a_reader(path):
    def killed():
        buf = ReplayBuffer(path)
        buf.extend(steps(range(5, 9)))
        os._exit(0)

    with ReplayBuffer(path) as buf:
        buf.extend(steps(range(5)))
    watcher = ReplayBuffer(path, mode="r")
    in_child(killed)
    assert len(watcher.sample(9, selector=Prioritized(watcher)).ids) == len(watcher) == 9
    columns = watcher._store.reader.columns
    with open(path / "n/c.0", "r+b") as file:
        os.pwrite(file.fileno(), b"\xff", 8 * 6)
    ReplayBuffer(path).extend(steps(range(20, 24)))
    assert numbers(watcher) == [*range(5), *range(20, 24)] and watcher._store.reader.columns is not columns


def test_no_call_reaches_an_id_that_is_not_live(path):
    class Keeping:
        def select(self, draw):
            kept.append(draw)
            for stray in strays:
                for call in calls:
                    with pytest.raises(errors.NotLiveError):
                        call(draw, np.array([draw.steps.start, stray]))
            return draw.evenly(range(draw.steps.start, draw.steps.stop))

    goals = Hindsight(lambda *_: 0, probability=0, obs="g", next_obs="g")
    calls = [
        lambda draw, ids: draw.fits(ids),
        lambda draw, ids: draw.evenly(np.sort(ids)),
        lambda draw, ids: draw.steps.follow(ids, 2),
        lambda draw, ids: draw.steps.links(ids),
        lambda draw, ids: draw.steps.read(ids),
        lambda draw, ids: Window(2).fits(draw.steps, ids),
        *(lambda d, ids, v=view: v.read(d.steps, ids, ("reward",)) for view in (Window(2), NStep(2, last="g"), goals)),
    ]

    def child():
        buf, block = ReplayBuffer(path, 8, 4), np.zeros(12)
        for _ in range(2):
            buf.extend(reward=block, g={"achieved_goal": block, "desired_goal": block})
            for _ in range(50):  # until all chunks are mapped, and ids are no longer looked up one by one
                buf.sample(64, view=Window(2))
        buf.sample(2, selector=Keeping(), view=Window(2))
        for call in calls:
            with pytest.raises(errors.NotLiveError, match="only during the call"):
                call(kept[0], np.array([buf.start]))

    kept, strays = [], [13, 0, -1, 24, 27, 28, 10**15, -(2**63)]
    in_child(child)


class Timeout(Exception):
    """What a user's signal handler might raise."""


def timeout():
    raise Timeout


@pytest.mark.parametrize("handler", ["raises", "reads"])
@pytest.mark.parametrize("call", ["len", "sample", "update"])
def test_a_signal_while_a_store_outgrows_its_maps(fast, call, handler, encoding="pooled"):
    def child(point):
        buf = ReplayBuffer(fast / "store")
        per = Prioritized(buf)
        for _ in range(12):
            per.update(buf.sample(999).ids, 2)
        buf.extend(steps(range(64, 66), encoding))

        def read():
            with contextlib.suppress(errors.BusyError):
                assert len(buf) in (64, 66)
                assert_whole(buf.sample(999), encoding)

        point.fault = timeout if handler == "raises" else read
        with point, contextlib.suppress(Timeout):
            {"len": buf.__len__, "sample": lambda: buf.sample(9), "update": lambda: per.update([65], 3)}[call]()
        per.update(buf.ids, np.arange(66) + 1)
        assert_whole(batch := buf.sample(999), encoding)
        assert (batch["n"] == batch.ids).all() and (per.priorities(batch.ids) == batch.ids + 1).all()

    def attempt(n):
        with ReplayBuffer(fast / "store") as buf:
            buf.restore(fast / "full", verify=False)
        return strike(functools.partial(AtLine, within=[Columns, reader.Reader]), n, None, child)

    with create(fast / "full", encoding, split=1) as full:
        full.extend(steps(range(64), encoding))
    each_point(attempt, least=50, stride=37)


def test_a_handler_may_ask_the_length_during_an_append_where_readers_take_the_lock(fast, monkeypatch):
    def child(point, path):
        buf = ReplayBuffer(path)
        buf.add(n=0)
        assert len(buf) == 1
        buf.add(n=1)
        point.fault = lambda: lengths.append(len(buf))
        with point:
            buf.add(n=2)
        assert lengths in ([2], [3]) or not point.struck

    lengths = []
    monkeypatch.setattr(locks, "ORDERED_MEMORY", False)
    monkeypatch.setattr(reader, "ORDERED_MEMORY", False)
    at = functools.partial(AtLine, within=[locks.AppendLock])
    each_point(lambda n: strike(at, n, None, child, fast / str(n)), least=8)


@pytest.mark.parametrize("alone", [False, True])
def test_a_handler_that_writes_through_another_handle_is_refused_and_does_not_wait(path, alone):
    def child():
        buf, other = ReplayBuffer(path), ReplayBuffer(path)
        for handle in (buf, buf if alone else other):
            handle.add(n=0)

        def handler():
            with pytest.raises(errors.BusyError, match="on its own thread"):
                other.add(n=2)

        with AtLine(12, handler):
            buf.add(n=1)
        other.add(n=3)
        assert buf.get(buf.ids)["n"].tolist() == [0, 0, 1, 3]

    in_child(child)


def test_a_handler_may_close_during_a_prioritized_sample(fast):
    def child(point):
        buf = ReplayBuffer(fast / "store", mode="r")
        point.fault = buf.close
        with point, contextlib.suppress(errors.ClosedError):
            assert_whole(buf.sample(8, selector=Prioritized(buf), view=Window(2)))
        if point.struck:
            with pytest.raises(errors.ClosedError):
                len(buf)

    with ReplayBuffer(fast / "store") as buf:
        buf.extend(steps(range(20)))
    at = functools.partial(AtLine, within=[reader.Reader, Prioritized, Tree])
    each_point(lambda n: strike(at, n, None, child), least=100, stride=5)


def test_a_forked_child_holds_no_chunk_of_its_parent(path, encoding):
    def held(pid):
        links = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
        return [line for line in [*Path(f"/proc/{pid}/maps").read_text().splitlines(), *links] if f"{path}/" in line]

    inside, leave, started, done = (
        threading.Event(),
        threading.Event(),
        multiprocessing.Event(),
        multiprocessing.Event(),
    )
    buf = create(path, encoding, capacity=40, split=8)
    buf.extend(steps(range(42), encoding))
    Prioritized(buf).update(buf.sample(999).ids, 2)
    with buf.batches(8, view=Meddling(1, lambda: (inside.set(), leave.wait()))):
        inside.wait()
        child = start(lambda: (started.set(), done.wait(), assert_whole(buf.sample(99), encoding)))
        leave.set()
    started.wait()
    chunks = [line for line in held(child.pid) if "/c." in line]
    done.set()
    finish(child)
    assert not chunks and any("/c." in line for line in held(os.getpid()))


def test_a_view_may_fork_and_go_on_in_the_child(path):
    def child():
        buf, forks = ReplayBuffer(path), []
        buf.extend(steps(range(20)))
        buf.sample(99)
        assert_whole(buf.sample(99, view=Meddling(1, lambda: forks.append(os.fork()))))
        if not forks[0]:
            os._exit(0)
        assert os.waitpid(forks[0], 0)[1] == 0

    in_child(child)


def test_forks_from_several_threads(path):
    code = """
        import os, sys, threading, warnings
        import mmreplay
        warnings.simplefilter("ignore", DeprecationWarning)
        if sys.version_info < (3, 12):  # `filelock` audits forks only from then on, so tell it that it is
            import filelock
            sys.version_info = (3, 12, 0)
        buf, forks = mmreplay.ReplayBuffer(sys.argv[1]), []
        sys.setswitchinterval(1e-4)
        def fork():
            for _ in range(30):
                forks.append(os.waitpid(os.fork() or os._exit(0), 0))
        threads = [threading.Thread(target=fork) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(len(forks))
    """
    assert python(code, path) == "90\n"


def test_those_who_wait_to_open_do_not_poll(path):
    def sleeps(pid):
        return int(Path(f"/proc/{pid}/status").read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0])

    def hold():
        go.set()
        until(lambda: f" {child.pid} " in "".join(x for x in Path("/proc/locks").read_text().splitlines() if "->" in x))
        before = sleeps(child.pid)
        child.join(0.3)
        return sleeps(child.pid) - before

    go = multiprocessing.Event()
    child, buf = start(lambda: (go.wait(), ReplayBuffer(path).add(n=1))), ReplayBuffer(path)
    assert buf._store.session.commit_lock.run(hold) < 5
    finish(child)


@pytest.mark.parametrize("first", [None, "forkserver"])
def test_lz4_leaves_the_start_method_alone(path, first):
    code = f"""
        import multiprocessing, sys, threading, mmreplay
        multiprocessing.set_start_method({first!r}, force=True)
        buf = mmreplay.ReplayBuffer(sys.argv[1], schema={{"x": mmreplay.Field(codec="lz4")}})
        (thread := threading.Thread(target=buf.add, kwargs={{"x": [0, 0]}})).start()  # Blosc treats threads apart
        thread.join()
        buf.add(x=[1, 2]), buf.sample(1)
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert python(code, path) == f"{first}\n"


def test_a_handler_may_flush_while_its_thread_opens_a_lock_file_and_another_commits(path):
    def child(point):
        def flush_beside_another():
            (thread := threading.Thread(target=buf.flush, daemon=True)).start()
            thread.join(0.05)
            buf.flush()

        buf = ReplayBuffer(path)
        point.fault = flush_beside_another
        with point:
            assert buf.num_writers == 1

    each_point(lambda n: strike(functools.partial(AtLine, within=[LockFile]), n, None, child), least=5)


def test_a_childs_threads_do_not_take_over_the_appends_of_its_parents(path):
    def append():
        with AtLine(12, lambda: (inside.set(), leave.wait())):
            buf.add(n=1)

    def child():
        held = []
        for _ in range(8):  # a new thread gets the id of one that is gone
            (asking := threading.Thread(target=lambda: held.append(locks.AppendLock.held_by_this_thread()))).start()
            asking.join()
        assert held == [False] * 8

    buf, inside, leave = ReplayBuffer(path), threading.Event(), threading.Event()
    buf.add(n=0)
    (thread := threading.Thread(target=append)).start()
    inside.wait()
    process = start(child)
    leave.set()
    thread.join()
    finish(process)


def test_a_flush_that_waited_while_its_handle_was_cleared(path):
    buf = ReplayBuffer(path)
    buf.add(n=0)
    session = buf._store.session
    buf.clear()
    assert session.commit(mutable=True).start == 1


@pytest.mark.parametrize("then", ["a writer opens", "another updates"])
def test_a_kill_in_an_update_leaves_no_tree_wrong(path, then):
    def child():
        UpdateLog._put_in_ring = lambda *_: os._exit(0)
        Prioritized(ReplayBuffer(path)).update(range(50), 0)

    buf = ReplayBuffer(path)
    buf.extend(n=range(100))
    if then == "a writer opens":
        buf.close()
    per = Prioritized(ReplayBuffer(path, mode="r"), alpha=1, eps=0)
    assert per.total_mass() == 100
    in_child(child)
    ReplayBuffer(path).close() if buf.closed else Prioritized(buf).update([99], 1)
    assert per.total_mass() == 50


def test_samples_within_a_selector_go_on_through_an_epoch(path):
    class Unhashable(Prioritized):
        __hash__ = None

    class Twice:
        def select(self, draw):
            return np.concatenate([buf.sample(4, selector=epochs).ids for _ in range(2)])

    buf, epochs = ReplayBuffer(path), Epochs(0)
    buf.extend(n=range(8))
    assert sorted(buf.sample(8, selector=Twice()).ids) == list(range(8))
    assert len(buf.sample(3, selector=Unhashable(buf)).ids) == 3
