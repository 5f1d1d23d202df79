"""Rate limits and queues between real processes, of which some are killed, stopped or interrupted."""

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from mmreplay import NStep, Queue, RateLimit, ReplayBuffer, Window
from mmreplay.errors import BusyError, NotEnoughStepsError, SchemaError
from mmreplay.sampling.queue import Backlog
from mmreplay.store.lead import Lead
from mmreplay.store.limited_append import LimitedAppender
from mmreplay.store.queues import QueueFile
from mmreplay.store.system.flocks import LockFile

from .. import mounts
from ..helpers import chunk_file, finish, flip, in_child, start, until
from ..store.faults import AtCall, AtEntry, AtLine, each_point, interrupt, kill, strike
from .test_queue import drain
from .waiters import is_waiting

RATE, MIN_STEPS = 4, 50


@pytest.fixture
def crew():
    """Starts processes, and kills those that are left at the end."""
    started = []

    def add(*arguments, **options):
        started.append(start(*arguments, **options))
        return started[-1]

    yield add
    for process in started:
        process.kill(), process.join()


def act(buf, size=1, pause=0, count=None):
    """The steps say whose they are. With a `size` above 1, a vector writes them."""
    vector = buf.vector_writer(size)
    for t in itertools.islice(itertools.count(), count):
        step = {"pid": os.getpid(), "reward": 1.0, "next_obs": t, "done": t % 23 == 22}
        buf.add(step) if size == 1 else vector.add({name: [value] * size for name, value in step.items()})
        time.sleep(pause) if pause else None


def learn(buf, size, count=None, pause=0):
    for _ in itertools.islice(itertools.count(), count):
        buf.sample(size)
        time.sleep(pause) if pause else None


def stopped(processes):
    for process in processes:
        os.kill(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)


@pytest.mark.parametrize(
    ("actors", "learners", "vector", "batch", "slack", "slow", "method"),
    [
        (1, 1, 1, 32, 64, "learner", "fork"),
        (1, 1, 1, 32, 64, "actor", "spawn"),
        (3, 3, 5, 16, 40, "learner", "fork"),
        (3, 3, 5, 16, 40, "actor", "fork"),
        (3, 2, 1, 8, 0, None, "fork"),
        (2, 2, 40, 300, 10, None, "fork"),  # each call is larger than the slack
    ],
)
def test_the_ratio_holds_within_the_slack_and_one_call(
    path, crew, actors, learners, vector, batch, slack, slow, method
):
    limit, rounds = RateLimit(RATE, MIN_STEPS, slack), 100
    buf, reader = ReplayBuffer(path, limit=limit), ReplayBuffer(path, mode="r", limit=limit)
    writing = [crew(act, buf, vector, 0.001 * (slow == "actor"), method=method) for _ in range(actors)]
    reading = [crew(learn, reader, batch, rounds, 0.002 * (slow == "learner"), method=method) for _ in range(learners)]
    leads = []
    while any(process.is_alive() for process in reading):
        leads.append(buf.lead)
        time.sleep(0.001)
    finish(*reading)
    assert -slack - batch <= min(leads) and max(leads) <= slack + RATE * vector
    until(lambda: buf.lead > slack and all(is_waiting(path, "write", process.pid) for process in writing))
    until(lambda: buf.lead == RATE * (buf.stop - MIN_STEPS) - learners * rounds * batch)
    assert buf.lead <= slack + RATE * vector


def test_no_actor_is_starved(path, crew):
    buf = ReplayBuffer(path, 1000, limit=RateLimit(RATE, MIN_STEPS, 0))
    pids = {crew(act, buf).pid for _ in range(4)}
    buf.wait(MIN_STEPS)
    crew(learn, buf, 32)
    until(lambda: len(buf) == 1000 and set(buf.sample(100)["pid"].tolist()) == pids)


def test_many_that_are_released_at_once_overshoot_by_one_call(path, crew):
    buf = ReplayBuffer(path, limit=RateLimit(1, 0, 0))
    writing = [crew(act, buf, 2000) for _ in range(4)]
    for calls in range(1, 30):
        until(lambda: buf.stop >= 2000 * calls)  # noqa: B023
        time.sleep(0.01)
        assert buf.stop == 2000 * calls
        buf.sample(2000, fields=[])
    assert all(process.is_alive() for process in writing)


def test_a_forked_child_keeps_the_limit_in_use(path, crew):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 0))
    actor = crew(act, buf)
    until(lambda: is_waiting(path, "write", actor.pid))
    buf.close()
    with pytest.raises(SchemaError, match="same limit"):
        ReplayBuffer(path, limit=RateLimit(2))
    actor.kill(), actor.join()
    assert ReplayBuffer(path, limit=RateLimit(2)).lead == 0


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT])
def test_either_side_goes_on_when_the_other_comes_back(path, crew, end, capfd):
    buf = ReplayBuffer(path, 1000, limit=RateLimit(RATE, MIN_STEPS, 16))

    def interruptible(job, *arguments):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        job(*arguments)

    jobs = {"write": (interruptible, act, buf), "sample": (interruptible, learn, buf, 8)}
    running, rng = {side: crew(*job) for side, job in jobs.items()}, np.random.default_rng(0)
    for side, other in [("write", "sample"), ("sample", "write")] * 4:
        goal = buf.stop + rng.integers(100, 300)
        until(lambda: buf.stop > goal)  # noqa: B023
        while running[side].is_alive():  # Python drops a Ctrl-C that lands in a finalizer
            os.kill(running[side].pid, end)
            running[side].join(1)
        until(lambda: is_waiting(path, other, running[other].pid))  # noqa: B023
        running[side] = crew(*jobs[side])
    assert buf.verify() == len(buf)


@pytest.mark.parametrize(("at", "fault"), [(AtLine, kill), (AtEntry, interrupt)])
def test_a_fault_at_each_point_leaves_no_lock_and_loses_at_most_a_batch(fast, at, fault):
    """The handle that was interrupted stays open, so a lock that it kept would keep a second one waiting."""
    limit, view = RateLimit(1, 1, 1000, 5), Window(3)
    within = {"within": (Lead, LimitedAppender, QueueFile, Backlog, LockFile)} if at is AtLine else {}

    def child(point, path):
        buf = ReplayBuffer(path, limit=limit)
        queue, stalled = Queue(buf, "q"), buf.writer()
        stalled.add(x=0)
        buf.extend(x=range(9))
        buf.sample(2, selector=queue, view=view)
        with contextlib.suppress(KeyboardInterrupt), point:
            buf.wait(2, selector=queue, view=view)
            buf.sample(2, selector=queue, view=view)
            stalled.add(x=0)
        check(path)

    def check(path):
        with ReplayBuffer(path, limit=limit) as buf:
            buf.add(x=0)
            outcomes.put(drain(buf, Queue(buf, "q"), view))

    def attempt(n):
        struck = strike(lambda *given, **options: at(*given, **options, **within), n, fault, child, fast / str(n))
        if struck and fault is kill:
            check(fast / str(n))
        seen.add(tuple(outcomes.get()))
        shutil.rmtree(fast / str(n))
        return struck

    outcomes, seen = multiprocessing.SimpleQueue(), set()
    each_point(attempt, least=100, stride=7)
    assert seen == {(3, 4, 5, 6, 7), (5, 6, 7)}


def test_a_kill_at_each_point_of_a_restore_leaves_no_queue_past_the_end(fast):
    def child(point, path):
        buf = ReplayBuffer(path)
        with point:
            buf.restore(fast / "early")

    def attempt(n):
        with ReplayBuffer(path := fast / str(n)) as buf:
            buf.extend(x=range(8))
            buf.sample(6, selector=Queue(buf, "q"))
        struck = strike(AtCall, n, kill, child, path)
        with ReplayBuffer(path) as buf:
            assert drain(buf, Queue(buf, "q")) == {8: [6, 7], 7: list(range(7))}[buf.stop]
        return struck

    with ReplayBuffer(fast / "early") as early:
        early.extend(x=range(7))
    each_point(attempt, least=30, stride=7)


@pytest.mark.parametrize("cursor_is_lost", [False, True])
def test_a_lost_tail_resets_the_queue(path, cursor_is_lost):
    limit = RateLimit(2, 1, 100)

    def child():
        buf = ReplayBuffer(path, limit=limit)
        buf.extend(x=range(4))
        buf.flush()
        buf._store.session.commit_lock.run(
            lambda: (buf.extend(x=range(4)), buf.sample(6, selector=Queue(buf, "q")), kill())
        )

    start(child).join()
    flip(chunk_file(path, "x", 0), 8 * 5)
    if cursor_is_lost:
        (path / "_mmreplay/control/live").unlink()
    buf = ReplayBuffer(path, limit=limit)
    assert buf.stop == 4 and buf.lead == 0
    buf.extend(x=range(4))
    assert drain(buf, Queue(buf, "q")) == list(range(8))


def consume(path, log, size, view):
    """Opens by path alone, and writes down each batch as soon as it has it."""
    buf = ReplayBuffer(path, mode="r")
    queue, fd = Queue(buf, "learner"), os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    while True:
        buf.wait(size, selector=queue, view=view)
        with contextlib.suppress(NotEnoughStepsError):
            batch = buf.sample(size, selector=queue, view=view)
            whole = batch.discount < 0.2 if view else np.ones(size, bool)
            os.write(fd, np.where(whole | batch["done"], batch.ids, -1).tobytes())


@pytest.mark.parametrize("view", [None, NStep(3, 0.5)], ids=["plain", "n-step"])
def test_consumers_share_no_id_and_a_kill_loses_at_most_a_batch(path, tmp_path, crew, view):
    size, log, kills, rng = 8, tmp_path / "log", 0, np.random.default_rng(0)
    buf = ReplayBuffer(path)
    consumers = [crew(consume, path, log, size, view) for _ in range(3)]
    actors = [crew(act, buf, vector, 0.0005, 23 * 80) for vector in (1, 3, 4)]  # each ends with a whole episode
    while any(actor.is_alive() for actor in actors) or kills < 5:
        time.sleep(rng.uniform(0.02, 0.1))
        consumers[kills % 3].kill()
        consumers[kills % 3], kills = crew(consume, path, log, size, view), kills + 1
    finish(*actors)
    queue = Queue(buf, "learner")
    until(lambda: queue._place().given == buf.stop == 23 * 80 * 8)
    until(lambda: log.stat().st_size >= 8 * (buf.stop - kills * size))
    ids = np.fromfile(log, np.int64)
    assert len(set(ids.tolist())) == len(ids) and ids.min() >= 0 and queue.missed == 0


def test_the_windows_of_a_killed_actor_become_complete(path, crew):
    buf, view = ReplayBuffer(path, limit=RateLimit(1, 5, 0)), Window(50, pad=True)
    queue, actor = Queue(buf, "q"), crew(act, buf)
    until(lambda: is_waiting(path, "write"))
    stopped([actor])
    assert not drain(buf, queue, view)
    actor.kill()
    assert buf.wait(6, 30, selector=queue, view=view) == 6


def test_a_stopped_consumer_does_not_delay_a_timeout(path, crew):
    class Stopping:
        def fits(self, steps, ids):
            os.kill(os.getpid(), signal.SIGSTOP)

        read = fits

    buf = ReplayBuffer(path)
    buf.extend(x=range(3))
    queue = Queue(buf, "q")
    consumer = crew(lambda: buf.sample(1, selector=queue, view=Stopping()))
    os.waitid(os.P_PID, consumer.pid, os.WSTOPPED)
    with pytest.raises(TimeoutError, match="3 of the 4"):
        buf.wait(4, 0.1, selector=queue)
    consumer.kill()
    assert drain(buf, queue) == [0, 1, 2]


@pytest.mark.parametrize("how", ["wait", "batches", "try again"])
def test_a_queue_fills_a_batch_that_is_larger_than_the_slack(path, crew, how):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 4, 60))
    options = {"selector": Queue(buf, "q", timeout=60), "view": NStep(3)}
    crew(act, buf)

    def take():
        if how == "batches":
            return next(buf.batches(100, count=1, **options))
        if how == "wait":
            buf.wait(100, 60, **options)
        for _ in range(6000):
            with contextlib.suppress(NotEnoughStepsError):
                return buf.sample(100, **options)
            time.sleep(0.01)

    for first in range(0, 400, 100):
        assert take().ids.tolist() == list(range(first, first + 100))
        assert buf.stop <= first + 100 + 2 * 100 + 10  # a batch of slack, and one that a failing call held


def test_info_shows_the_rates_the_lead_and_who_waits(path, crew):
    buf = ReplayBuffer(path, limit=RateLimit(2, 1, 10))
    Queue(buf, "on\x1bline")
    command = [sys.executable, "-m", "mmreplay", "info", path, "--watch", "--interval", "0.1"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as watch:
        try:
            reports = map(json.loads, watch.stdout)
            assert next(reports)["samples_per_second"] == 0
            actor = crew(act, buf)
            facts = next(one for one in reports if one["limit"]["waiting_to_write"] == [actor.pid])
            assert facts["limit"]["lead"] == 12 and not facts["limit"]["waiting_to_sample"]
            learner = crew(learn, buf, 4)
            assert any(one["samples_per_second"] > 0 < one["steps_per_second"] for one in reports)
            actor.kill()
            waiting = (one["limit"] for one in reports if not one["limit"]["waiting_to_write"])
            assert next(one for one in waiting if one["waiting_to_sample"] == [learner.pid])["lead"] < 0
        finally:
            watch.kill()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        text = "".join(itertools.takewhile(lambda line: "on\\x1bline" not in line, watch.stdout))
        watch.kill()
    assert "0 steps a second; 0 samples a second" in text and f"waiting: process {learner.pid} to sample" in text
    assert f"2 samples a step after 1 steps; lead {buf.lead:g}, slack 10" in text and "unread" in text


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_without_write_permission(fast):
    def nobody():
        os.setuid(65534)
        refusal = pytest.raises(PermissionError, match=r'needs write permission there even with mode="r".*control')
        with refusal:
            ReplayBuffer(fast / "store", mode="r", limit=RateLimit(1))
        for name in ("old", "new"):
            with refusal:
                Queue(ReplayBuffer(fast / "store", mode="r"), name)

    fast.chmod(0o755)
    Queue(ReplayBuffer(fast / "store", limit=RateLimit(1)), "old")
    in_child(nobody)


def test_a_writer_on_another_host_is_refused(tmp_path):
    with mounts.two_hosts(tmp_path) as (here, there), ReplayBuffer(there / "store", limit=RateLimit(1)) as buf:
        buf.extend(x=range(5))
        assert buf.sample(2, selector=Queue(buf, "q")).ids.tolist() == [0, 1] and buf.lead == 2
        with pytest.raises(BusyError, match="a rate limit works within one host"):
            ReplayBuffer(here / "store", mode="r", limit=RateLimit(1))
        with ReplayBuffer(here / "store", mode="r") as reader, pytest.raises(BusyError, match="a queue works within"):
            Queue(reader, "q")


@pytest.mark.parametrize("kind", ["ext4", "btrfs"])
def test_a_full_disk_is_an_error_or_no_matter(tmp_path, kind):
    def child(folder):
        buf = ReplayBuffer(folder / "store", limit=RateLimit(1, 1, 1000))
        buf.extend(x=range(100))
        queue, ids = Queue(buf, "q"), []
        buf.flush(), os.sync()
        mounts.fill(folder / "filler")
        for _ in range(5):
            with contextlib.suppress(OSError):
                ids += buf.sample(4, selector=queue).ids.tolist()
            os.sync()
        (folder / "filler").unlink(), os.sync()
        assert ids + drain(buf, queue) == list(range(100)) and buf.lead == -1

    with mounts.disk(tmp_path / "disk", kind) as folder:
        in_child(child, folder)
