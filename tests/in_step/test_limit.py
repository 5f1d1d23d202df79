"""The rate limit within one process: what it counts, when it waits, and what it refuses."""

import pickle
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mmreplay import Epochs, Field, Mix, Prioritized, Queue, RateLimit, ReplayBuffer, Window
from mmreplay.errors import BusyError, ClosedError, NotEnoughStepsError, ReplayWarning, SchemaError, StoreNotFoundError
from mmreplay.sampling import waiting
from mmreplay.store.lead import LEAD_FILE

from ..helpers import create, numbers, steps, until
from ..store.faults import AtLine, no_room
from .waiters import is_waiting


def impatient(path, *limit, **options):
    return ReplayBuffer(path, limit=RateLimit(*limit, timeout=0), **options)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(3)
    yield pool
    pool.shutdown(wait=False)


@pytest.mark.parametrize("seed", range(6))
def test_against_a_model(path, seed):
    rng = np.random.default_rng(seed)
    rate, min_steps, slack = [(8, 10, 20), (0.25, 0, 0), (1, 30, 5)][seed % 3]
    one, two = (impatient(path, rate, min_steps, slack, capacity=50) for _ in range(2))
    reader, plain = impatient(path, rate, min_steps, slack, mode="r"), ReplayBuffer(path)
    vector, stop, lead, refused = two.vector_writer(3), 0, 0, set()
    writes = [
        (1, lambda: one.add(x=0)),
        (7, lambda: two.extend(x=[0] * 7)),
        (3, lambda: vector.add(x=[0] * 3)),
        (2, lambda: vector.add(x=[0] * 3, where=[True, False, True])),
    ]
    for _ in range(600):
        if rng.random() < 0.5:
            (count, call), kind = writes[rng.integers(4)], "write to"
            is_free = lead <= slack
            change = rate * max(0, min(count, stop + count - min_steps))
        else:
            size, kind, count = int(rng.integers(1, 1 + 8 * rate)), "sample", 0
            call = lambda: [one, reader][rng.integers(2)].sample(size)  # noqa: B023, E731
            is_free, change = stop >= max(1, min_steps) and lead >= -slack, -size
        if is_free:
            call()
            stop, lead = stop + count, lead + change
        else:
            refused.add(kind)
            with pytest.raises(TimeoutError, match=f"too early to {kind} {path}: the lead is {lead:g} under"):
                call()
        if rng.random() < 0.05:  # neither of these counts
            stop = plain.add(x=0) + 1
            plain.sample(5), one.get(stop - 1)
        assert (one.stop, one.lead, reader.lead) == (stop, lead, lead)
    assert len(refused) == 2 and plain.lead is plain.limit is None


def test_a_write_that_timed_out_can_be_repeated_in_the_same_episode(path, encoding):
    buf = create(path, encoding, limit=RateLimit(1, 1, 0, 0))
    buf.extend(steps([0, 1], encoding))
    for n in range(2, 8):
        with pytest.raises(TimeoutError, match="Nothing was stored"):
            buf.add(steps(n, encoding))
        buf.sample(1)
        buf.add(steps(n, encoding))
    assert numbers(buf, encoding) == list(range(8)) and buf.episodes()["length"].tolist() == [8]


def test_a_writer_that_another_overtakes_stores_its_frames_whole(path, encoding, monkeypatch):
    buf = create(path, encoding, limit=RateLimit(1, 1, 0, 5))
    buf.add(steps(0, encoding))
    answers = iter([False, True] * 2)  # free at first sight, and held under the lock
    monkeypatch.setattr(buf._store.lead(), "holds_writers", lambda: next(answers, False))
    buf.add(steps(1, encoding))
    answers = iter([False, True] * 2)
    buf.extend(steps([2, 3], encoding))
    assert numbers(buf, encoding) == [0, 1, 2, 3] and buf.lead == 3 and buf.verify() == 4


def test_only_what_is_stored_or_returned_counts(path):
    buf = impatient(path, 2, 1, 1000)
    buf.extend(x=range(11))
    with pytest.raises(SchemaError):
        buf.add(y=0)
    with pytest.raises(NotEnoughStepsError):
        buf.sample(5, view=Window(20))
    with pytest.raises(SchemaError):
        buf.sample(5, fields="y")
    assert buf.lead == 20
    assert len(buf.sample(50, selector=Epochs(), replace=False).ids) == 11 and buf.lead == 9
    buf.end_episode()
    buf.sample(2, view=Window(4)), buf.sample_episodes(1), buf.subset([0]).sample(3, selector=Prioritized(buf))
    assert buf.lead == 3


def test_an_append_that_fails_counts_the_steps_that_it_stored(fast):
    counts = set()
    for n in range(0, 400, 7):
        with impatient(fast / str(n), 1, 2, 1000, capacity=4, split=4) as buf:
            buf.add(x=0)
            try:
                with AtLine(n, no_room, may_miss=True):
                    buf.extend(x=range(12))
            except OSError:
                counts.add(buf.stop)
            assert buf.lead == max(0, buf.stop - 2) or (buf.stop, buf.lead) == (1, 11)  # struck as it was admitted
    assert len(counts) > 2


def test_a_mix_that_fails_counts_nothing(tmp_path):
    one, two = impatient(tmp_path / "a", 1, 1, 100), impatient(tmp_path / "b", 1, 5, 100)
    one.extend(x=range(5))
    mix = Mix([one, two], [3, 1])
    with pytest.raises(TimeoutError):
        mix.sample(8)
    assert one.lead == 4
    two.extend(x=range(5))
    assert len(mix.sample(8).ids) == 8 and (one.lead, two.lead) == (-2, -2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1,), ValueError, "samples_per_step=-1"),
        ((0,), ValueError, "samples_per_step=0"),
        ((float("nan"),), ValueError, "samples_per_step=nan"),
        (("8",), TypeError, "samples_per_step='8'"),
        ((8, -1), ValueError, "min_steps=-1"),
        ((8, 0.5), TypeError, "min_steps=0.5"),
        ((8, 1, -1), ValueError, "slack=-1"),
        ((8, 1, float("inf")), ValueError, "slack=inf"),
        ((8, 1, 1, -1), ValueError, "timeout=-1"),
    ],
)
def test_wrong_numbers(arguments, error, message):
    with pytest.raises(error, match=f"got {message}, expected"):
        RateLimit(*arguments)


def test_min_steps_above_the_capacity(path, tmp_path):
    too_many = pytest.raises(ValueError, match="min_steps=1000, which a capacity of 100 can never hold")
    with too_many:
        ReplayBuffer(path, 100, limit=RateLimit(8, 1e3))
    with pytest.raises(TypeError, match="got limit=8"):
        ReplayBuffer(path, limit=8)
    assert not path.exists()
    ReplayBuffer(path, 100).close()
    for mode in ("a", "r"):
        with too_many:
            ReplayBuffer(path, limit=RateLimit(8, 1000), mode=mode)
    buf = ReplayBuffer(tmp_path / "large", 2000, limit=RateLimit(8, 1000))
    with too_many:
        buf.resize(100)
    assert buf.capacity == 2000
    buf.restore(path)
    with too_many:
        buf.sample(1)


def test_limits_must_agree_while_they_are_in_use(path):
    buf = impatient(path, 8, 2, 100)
    buf.extend(x=range(5))
    for other in (RateLimit(4, 2, 100), RateLimit(8, 3, 100), RateLimit(8, 2, 99)):
        with pytest.raises(SchemaError, match=r"open use samples_per_step=8, min_steps=2, slack=100\. Give"):
            ReplayBuffer(path, limit=other)
    assert buf.num_writers == 1
    copy = pickle.loads(pickle.dumps(buf))
    assert copy.limit == buf.limit and copy.lead == 24
    buf.close(), copy.close()
    with ReplayBuffer(path, limit=RateLimit(8.0, 2, 100, timeout=3)) as same:
        assert same.lead == 24
    with impatient(path, 1, 2, 0) as new:
        assert new.lead == 0


@pytest.mark.parametrize("first", ["add", "sample"])
def test_a_full_store_with_a_new_limit(path, first):
    ReplayBuffer(path, 100).extend(x=range(500))
    buf = impatient(path, 1, 100, 0)
    calls = {"add": lambda: buf.add(x=0), "sample": lambda: buf.sample(1)}
    calls[first]()
    with pytest.raises(TimeoutError):
        calls.pop(first)()
    calls.popitem()[1]()
    assert buf.lead == 0


@pytest.mark.parametrize("call", ["clear", "restore"])
def test_clear_and_restore_let_a_waiting_writer_go_on(path, tmp_path, threads, call):
    buf = ReplayBuffer(path, limit=RateLimit(1, 3, 5, 60))
    buf.extend(x=range(4))
    buf.snapshot(tmp_path / "early")
    buf.extend(x=range(100))
    added = threads.submit(buf.add, x=7)
    until(lambda: is_waiting(path, "write"))
    buf.clear() if call == "clear" else buf.restore(tmp_path / "early")
    assert (added.result(60), buf.lead) == {"clear": (104, 0), "restore": (4, 1)}[call]


def test_clear_makes_a_learner_wait_for_min_steps_and_no_longer(path, threads):
    buf, learner = (ReplayBuffer(path, limit=RateLimit(1, 3, 0, 60), mode=mode) for mode in "ar")
    buf.extend(x=range(3))
    learner.sample(10_000)
    batch = threads.submit(learner.sample, 50)
    until(lambda: is_waiting(path, "sample"))
    buf.clear()
    buf.extend(x=[7, 8])
    time.sleep(0.3)
    assert not batch.done()
    buf.add(x=9)
    assert set(batch.result(60)["x"]) == {7, 8, 9} and buf.lead == -50


def test_a_waiting_thread_holds_no_lock(path, threads):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 0, 60), schema={"x": Field(mutable=True)})
    buf.extend(x=range(3))
    added = threads.submit(buf.add, x=7)
    until(lambda: is_waiting(path, "write"))
    buf.update([0], x=[5]), buf.flush(), buf.add_field("y", 0.0), buf.resize(10)
    buf.sample(50)
    assert added.result(60) == 3
    batch = threads.submit(buf.sample, 1)
    until(lambda: is_waiting(path, "sample"))
    assert buf.get(0)["x"] == 5 and not batch.done()
    buf.extend(x=range(50))
    assert len(batch.result(60).ids) == 1


@pytest.mark.parametrize("event", ["close", "delete", "delete the file"])
@pytest.mark.parametrize("side", ["write", "sample"])
def test_a_wait_that_could_never_end_raises(path, threads, side, event):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 0, 60))
    buf.extend(x=range(3))
    if side == "sample":
        buf.sample(100)
    call = threads.submit(lambda: buf.add(x=0) if side == "write" else buf.sample(1))
    until(lambda: is_waiting(path, side))
    action, error = {
        "close": (buf.close, ClosedError),
        "delete": (lambda: path.rename(path.with_name("gone")), StoreNotFoundError),
        "delete the file": ((path / LEAD_FILE).unlink, BusyError),
    }[event]
    action()
    assert isinstance(call.exception(30), error)


def test_a_timeout_comes_on_time(path):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 0, 0.4))
    for call in (lambda: buf.sample(1), lambda: buf.wait(1, 0.4), lambda: buf.wait(1, 0.4, selector=Queue(buf, "q"))):
        began = time.monotonic()
        with pytest.raises(TimeoutError, match=r"after 0\.4 s"):
            call()
        assert 0.4 <= time.monotonic() - began < 5


def test_closing_an_iterator_ends_its_wait(path):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 0))
    buf.add(x=0)
    with buf.batches(8) as batches:
        assert len(next(batches).ids) == 8
        until(lambda: is_waiting(path, "sample"))
    assert buf.lead == -8 and not batches._thread.is_alive()


def test_a_wait_for_steps_that_the_limit_holds_back_says_so(path, monkeypatch):
    monkeypatch.setattr(waiting, "_STALLED_SECONDS", 0)
    buf = impatient(path, 8, 1, 16)
    buf.extend(x=range(4))
    cause = "Its writers are held by RateLimit.*lead of 24"
    with pytest.warns(ReplayWarning, match=cause) as warned, pytest.raises(TimeoutError, match=cause):
        buf.wait(100, 1.1)
    assert len(warned) == 1


def test_a_copy_made_of_hard_links_has_its_own_lead(path, tmp_path):
    with impatient(path, 1, 1, 100) as buf:
        buf.extend(x=range(5))
    subprocess.run(["cp", "-al", path, tmp_path / "copy"], check=True)
    buf, copy = impatient(path, 1, 1, 100), impatient(tmp_path / "copy", 1, 1, 100)
    copy.sample(3)
    assert (buf.lead, copy.lead) == (4, -3)  # a copy starts at 0


def test_a_lead_that_a_power_cut_has_garbled_holds_nobody(path, tmp_path):
    with impatient(path, 1, 1, 100) as buf:
        buf.extend(x=range(50))
    moved = shutil.copytree(path, tmp_path / "moved")  # recovery cannot tell a copy from the store after a reboot
    with open(moved / "_mmreplay/control/limit/lead", "r+b") as file:
        file.seek(40)
        file.write((1 << 40).to_bytes(8, "little"))
    buf = impatient(moved, 1, 1, 100)
    assert buf.add(x=1) == 50 and buf.lead == 1


def test_a_reader_joins_the_limit_of_a_new_store_at_its_path(path):
    with impatient(path, 1, 1, 100) as old:
        old.extend(x=range(5))
    reader = impatient(path, 1, 1, 100, mode="r")
    shutil.rmtree(path)
    new = impatient(path, 1, 1, 100)
    new.extend(x=range(30))
    until(lambda: len(reader) == 30)
    reader.sample(4)
    assert new.lead == 25
