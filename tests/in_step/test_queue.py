"""Queues within one process: which ids they give with each view, and when."""

import contextlib
import os
import pickle
import subprocess

import numpy as np
import pytest

from mmreplay import Hindsight, Mix, Newest, NStep, Offsets, Queue, RateLimit, ReplayBuffer, WholeEpisodes, Window
from mmreplay.errors import NotEnoughStepsError, ReplayWarning, SchemaError

from ..helpers import assert_whole, create, flip, steps
from ..sampling.history import History


def drain(source, queue, view=None):
    """Take all the ids that are ready."""
    ids = []
    with contextlib.suppress(TimeoutError):
        while True:
            count = source.wait(1, 0, selector=queue, view=view)
            ids += source.sample(count, selector=queue, view=view).ids.tolist()
    return ids


def queue_file(path):
    (file,) = (path / "_mmreplay/control").glob("queue.*")
    return file


def test_each_id_once_and_oldest_first(path, encoding):
    buf = create(path, encoding, capacity=40, split=8)
    buf.extend(steps(range(10), encoding))
    reader = ReplayBuffer(path, mode="r")
    mine, yours, other = Queue(buf, "a"), pickle.loads(pickle.dumps(Queue(reader, "a"))), Queue(buf, "A/../é")
    assert_whole(batch := buf.sample(4, selector=mine), encoding)
    assert batch["n"].tolist() == [0, 1, 2, 3] and reader.sample(4, selector=yours).ids.tolist() == [4, 5, 6, 7]
    with pytest.raises(NotEnoughStepsError, match=r"Queue\('a'\) has 2 ids ready"):
        buf.sample(4, selector=mine)
    assert buf.wait(1, selector=mine) == 2 and buf.sample(2, selector=other).ids.tolist() == [0, 1]
    buf.extend(steps(range(10, 55), encoding))
    assert (mine.missed, other.missed) == (7, 13)
    assert buf.sample(2, selector=mine).ids.tolist() == [15, 16] and yours.missed == 7
    assert Queue(buf, "late").missed == 0


# Each view, how many steps it needs after an id, and whether it fits in a run of steps at an index with a position.
EVERYWHERE = lambda *_: True  # noqa: E731
VIEWS = {
    "none": (None, 0, EVERYWHERE),
    "window": (Window(5), 4, lambda after, position, ends: after >= 4),
    "strided": (Window(4, stride=3), 3, lambda after, position, ends: after >= 3 and position % 3 == 0),
    "padded": (Window(6, pad=True, before=2), 3, EVERYWHERE),
    "across": (Window(7, across_episodes=True), 6, lambda after, position, ends: after >= 6),
    "across, padded": (Window(3, across_episodes=True, pad=True), 2, EVERYWHERE),
    "offsets": (Offsets({"obs": [-2, 0], "reward": range(4)}), 3, EVERYWHERE),
    "backward": (Offsets({"obs": -1}), 0, EVERYWHERE),
    "n-step": (NStep(3), 2, EVERYWHERE),
    "next": (NStep(3, next=["n"]), 3, lambda after, position, ends: after >= 1 or ends),
    "whole": (WholeEpisodes(), 10**9, lambda after, position, ends: position == 0),
}


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("name", VIEWS)
def test_against_a_model(fast, name, seed):
    view, ahead, fits = VIEWS[name]
    history = History(fast / "store", seed)
    buf, rng, given = history.buf, history.rng, []
    reader = ReplayBuffer(buf.path, mode="r")
    queues = [(buf, Queue(buf, "q")), (reader, Queue(reader, "q"))]

    def ready():
        across, start = getattr(view, "across_episodes", False), reader.start
        positions = {i: at for episode in history.episodes() for at, i in enumerate(episode)}
        runs = [[[i for run in stream for i in run]] for stream in history.streams] if across else history.streams
        found = []
        for stream in runs:
            for run in stream:
                is_open = run is stream[-1] and not buf.closed
                for at, i in enumerate(run):
                    after = len(run) - 1 - at
                    if (after >= ahead or not is_open) and fits(after, positions[i], i in history.terminated):
                        found.append(i)
        return sorted({i for i in found if i >= start} - set(given))

    for _ in range(25):
        history.grow(rng.integers(1, 25))
        (source, queue), size, expected = queues[rng.integers(2)], int(rng.integers(1, 20)), ready()
        if name == "whole":
            size = 1 + size // 8
        if size <= len(expected):
            assert size <= source.wait(size, 0, selector=queue, view=view) <= len(expected)
            given += source.sample(size, selector=queue, view=view).ids.tolist()
            assert given[-size:] == expected[:size]
        else:
            with pytest.raises(TimeoutError, match=f"has {len(expected)} of the {size} ids of Queue"):
                source.wait(size, 0, selector=queue, view=view)
            with pytest.raises(NotEnoughStepsError, match=f"has {len(expected)} ids ready"):
                source.sample(size, selector=queue, view=view)
    buf.close()
    rest = ready()
    assert drain(*queues[1], view) == rest
    if fits is EVERYWHERE:
        assert len(given) + len(rest) + queues[1][1].missed == reader.stop


def test_hindsight_waits_for_the_end_of_the_episode(path):
    buf, view = ReplayBuffer(path), Hindsight(lambda achieved, desired, info: np.zeros(len(achieved)), "final", 1)
    queue, t = Queue(buf, "q"), np.arange(10)[:, None]
    goals = {"achieved_goal": t, "desired_goal": -t}
    buf.extend(obs=goals, next_obs=goals, reward=np.zeros(10), done=t[:, 0] == 3)
    assert drain(buf, queue, view) == [0, 1, 2, 3]
    buf.end_episode()
    assert buf.sample(6, selector=queue, view=view)["obs"]["desired_goal"].tolist() == [[9]] * 6


def test_a_users_view_is_given_where_it_fits(path):
    class WithNext:
        def fits(self, steps, ids):
            return (steps.follow(ids, 2)[:, 1] >= 0) & (ids % 5 > 0)

        def read(self, steps, ids, fields):
            return steps.read(ids, fields), {}

    buf = ReplayBuffer(path)
    queue, vector = Queue(buf, "q"), buf.vector_writer(2)
    vector.add(x=[0, 0]), vector.add(x=[0, 0]), vector.add(x=[0, 0], where=[False, True])
    assert drain(buf, queue, WithNext()) == [1, 3]
    vector.add(x=[0, 0])
    assert drain(buf, queue, WithNext()) == [2, 4]
    vector.close()
    buf.extend(x=[0, 0])
    assert drain(buf, queue, WithNext()) == [7] and drain(buf, queue) == [8]


def test_a_stalled_stream_holds_back_only_its_own_steps(path):
    buf, view = ReplayBuffer(path), Window(4)
    queue, stalled = Queue(buf, "q"), buf.writer()
    stalled.extend(x=[0, 0])
    for _ in range(50):
        ids = buf.extend(x=range(100))
        buf.end_episode()
        assert drain(buf, queue, view) == list(ids[:-3])
    assert queue_file(path).stat().st_size < 200
    stalled.extend(x=[0, 0])
    assert drain(buf, queue, view) == [0]


def test_hidden_episodes_and_subsets(path):
    buf = ReplayBuffer(path)
    buf.label([], success=False)
    buf.extend(x=range(9), done=np.arange(9) % 3 == 2)
    buf.label([0, 6], success=True), buf.label(0, hidden=True)
    good, (train, _) = buf.subset(lambda table: table["success"]), buf.holdout(0.5)
    queue = Queue(good, "good")
    assert drain(buf, Queue(buf, "all")) == list(range(3, 9)) and drain(good, queue) == [6, 7, 8]
    assert drain(train, Queue(train, "train")) == sorted(set(train.sample(500).ids.tolist()))
    other = buf.writer()
    buf.extend(x=[0, 0], done=[False, True])  # which has ended, and is not labelled yet
    other.add(x=0, done=False)  # which is open
    with buf.writer() as third:
        third.add(x=0, done=False), third.end_episode(success=False)
        third.add(x=0, done=False), third.end_episode(success=True)
    assert drain(good, queue) == [13] and queue._place().held_back.tolist() == [9, 10, 11]
    buf.end_episode(success=True), other.end_episode(success=True)
    assert drain(good, queue) == [9, 10, 11]
    with pytest.raises(NotImplementedError, match="across_episodes"):
        buf.add(x=0, done=False), good.sample(1, selector=queue, view=Window(2, across_episodes=True))


def test_a_read_that_fails_takes_nothing(path):
    buf = ReplayBuffer(path)
    buf.extend(x=range(20))
    queue, other = Queue(buf, "q"), ReplayBuffer(path, mode="r")

    class Interrupted:
        def read(self, steps, ids, fields):
            assert other.sample(2, selector=queue).ids.tolist() == [4, 5]  # no lock is held while rows are read
            raise KeyboardInterrupt

    with pytest.raises(SchemaError):
        buf.sample(4, selector=queue, fields="y")
    with pytest.raises(KeyboardInterrupt):
        buf.sample(4, selector=queue, view=Interrupted())
    assert drain(buf, queue) == [0, 1, 2, 3, *range(6, 20)] and queue._place().given == 20


@pytest.mark.parametrize("hook", ["fits", "read"])
def test_a_read_that_a_restore_overtakes(path, tmp_path, hook):
    buf = ReplayBuffer(path)
    buf.extend(x=range(5))
    buf.snapshot(tmp_path / "early")
    buf.extend(x=range(20))
    reader, once = ReplayBuffer(path, mode="r"), [tmp_path / "early"]
    queue = Queue(reader, "q")
    reader.sample(10, selector=queue)

    class Restoring:
        def fits(self, steps, ids):
            if hook == "fits" and once:
                buf.restore(once.pop())
            return np.ones(len(ids), bool)

        def read(self, steps, ids, fields):
            if once:
                buf.restore(once.pop())
            return {}, {}

    assert reader.sample(2, selector=queue, view=Restoring()).ids.tolist() == [0, 1]
    assert drain(reader, queue) == [2, 3, 4]


def test_clear_resets_and_a_reopening_does_not(path):
    with ReplayBuffer(path, 10) as buf:
        queue = Queue(buf, "q")
        buf.extend(x=range(15))
        buf.sample(2, selector=queue)
    buf = ReplayBuffer(path)
    queue = Queue(buf, "q")
    assert queue.missed == 5 and buf.sample(1, selector=queue).ids.tolist() == [7]
    buf.clear()
    buf.extend(x=range(12))
    assert queue.missed == 2 and drain(buf, queue) == list(range(17, 27))


@pytest.mark.parametrize("replace", [True, False])
def test_fallback(path, replace):
    buf, view = ReplayBuffer(path, seed=0), Window(2)
    queue = Queue(buf, "q", fallback=True)
    buf.extend(x=range(21))
    batches = [buf.sample(8, selector=queue, view=view, replace=replace).ids.tolist() for _ in range(40)]
    assert [*batches[0], *batches[1], *batches[2][:4]] == list(range(20))
    assert {i for ids in batches[3:] for i in ids} == set(range(20))
    assert {len(set(ids)) for ids in batches} == {8} or replace
    buf.add(x=0)
    with pytest.raises(NotEnoughStepsError):
        buf.sample(30, selector=queue, view=view, replace=False)
    assert buf.sample(8, selector=queue, view=view).ids[0] == 20


def test_a_mix_that_fails_takes_nothing(tmp_path):
    one, two = ReplayBuffer(tmp_path / "a"), ReplayBuffer(tmp_path / "b")
    one.extend(x=range(4))
    mix = Mix([one, two], selectors=[Queue(one, "q"), Queue(two, "q", timeout=0.1)])
    with pytest.raises(NotEnoughStepsError, match="buffer 1 of the mix"):
        mix.sample(4)
    with pytest.raises(TimeoutError, match="0 of the 2 ids of Queue"):
        next(mix.batches(4))
    two.extend(x=range(4))
    assert [batch.ids.tolist() for batch in mix.batches(4, count=2)] == [[0, 1, 0, 1], [2, 3, 2, 3]]


def test_batches_wait(path):
    buf = ReplayBuffer(path)
    with buf.batches(3, selector=Queue(buf, "q"), view=NStep(2, last=[])) as batches:
        for first in range(0, 30, 3):
            buf.extend(reward=[1.0] * (3 if first else 4))
            assert (batch := next(batches)).ids.tolist() == [first, first + 1, first + 2]
            assert np.allclose(batch["reward"], 1.99)


def test_a_garbled_file_starts_the_queue_again_with_a_warning(path):
    buf = ReplayBuffer(path)
    buf.extend(x=range(9))
    queue = Queue(buf, "q")
    for offset in range(0, 48, 7):
        buf.sample(3, selector=queue)
        flip(queue_file(path), offset)
        with pytest.warns(ReplayWarning, match="queue 'q' .* is garbled"):
            assert buf.wait(1, selector=queue) == 9
    os.remove(queue_file(path))
    assert drain(buf, queue) == list(range(9))


def test_a_copy_made_of_hard_links_has_its_own_queue(path, tmp_path):
    buf, second = ReplayBuffer(path), ReplayBuffer(path, mode="r")
    buf.extend(x=range(9))
    buf.flush()
    queue = Queue(buf, "q")
    buf.sample(1, selector=queue), second.sample(1, selector=queue)
    subprocess.run(["cp", "-al", path, tmp_path / "copy"], check=True)
    assert [one.sample(1, selector=queue).ids[0] for one in (buf, second, buf)] == [2, 3, 4]
    copy = ReplayBuffer(tmp_path / "copy", mode="r")
    assert drain(copy, Queue(copy, "q")) == list(range(2, 9)) and drain(buf, queue) == [5, 6, 7, 8]


def test_wrong_arguments(path, tmp_path):
    buf, other = ReplayBuffer(path, 10), ReplayBuffer(tmp_path / "other")
    buf.add(x=0)
    for call, error, message in [
        (lambda: Queue(buf, ""), ValueError, "1 to 100 bytes"),
        (lambda: Queue(buf, "é" * 51), ValueError, "1 to 100 bytes"),
        (lambda: Queue(buf, 3), TypeError, "got name=3"),
        (lambda: Queue(path, "q"), TypeError, "expected a ReplayBuffer or a Subset"),
        (lambda: Queue(buf, "q", timeout=-1), ValueError, "got timeout=-1"),
        (lambda: buf.sample(1, selector=Queue(other, "q")), ValueError, f"expected a Queue of the buffer at {path}"),
        (lambda: buf.wait(1, selector=Newest(3)), TypeError, "expected a Queue"),
        (lambda: buf.wait(1, view=Window), TypeError, "expected an instance of a view"),
        (lambda: buf.wait(11, selector=Queue(buf, "q")), ValueError, "capacity of 10 can never hold"),
        (lambda: next(buf.batches(11, selector=Queue(buf, "q"))), NotEnoughStepsError, "cannot sample 11"),
        (lambda: buf.sample(1, selector=Queue(buf.subset([0]), "q")), ValueError, "call the subset's `sample`"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("seed", range(4))
def test_wait_counts_the_steps_at_which_a_view_fits(fast, seed):
    history = History(fast / "store", seed)
    assert history.buf.wait(0, view=Window(9)) == 0
    history.grow(1500)
    count = sum(-1 not in window for window in history.windows(9).values())
    assert history.buf.wait(count, 0, view=Window(9)) == count
    assert history.buf.wait(1, view=NStep(3)) == len(history.buf)
    with pytest.raises(TimeoutError, match=rf"has {count} of the {count + 1} steps waited for with Window\(9\)"):
        history.buf.wait(count + 1, 0, view=Window(9))
    subset = history.buf.holdout(0.5)[0]
    assert subset.wait(0) == len(subset)


@pytest.mark.parametrize(
    ("envs", "slack", "view", "source"),
    [
        (256, 64, NStep(5, last=[]), "all"),
        (4, 0, Window(20, stride=20), "all"),
        (16, 16, WholeEpisodes(), "all"),
        (8, 100, None, "rule"),
        (1, 10, None, "hidden"),
    ],
    ids=str,
)
def test_a_limit_never_starves_its_only_queue_and_loses_nothing(path, envs, slack, view, source):
    """One thread plays both sides, each until it has to wait."""
    buf = ReplayBuffer(path, 100 * envs + 400, limit=RateLimit(1, 1, slack, timeout=0))
    queue, vector, t, batches = Queue(buf, "q"), buf.vector_writer(envs), 0, 0
    readable = buf.subset(lambda table: table["length"] > 0) if source == "rule" else buf
    for _ in range(5000):
        with contextlib.suppress(TimeoutError):
            while True:
                vector.add(reward=np.ones(envs), done=np.full(envs, t % 50 == 49))
                t += 1
                if source == "hidden" and t % 100 == 0:
                    vector.end_episode(hidden=True)
        with contextlib.suppress(TimeoutError):
            while readable.wait(16, 0, selector=queue, view=view):
                batches += len(readable.sample(16, selector=queue, view=view).ids) // 16
        if t >= 300:
            break
    assert t >= 300 and batches > 1 and not queue.missed


def test_a_queue_beside_another_learner_widens_the_slack_by_one_batch_only(path):
    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 5, timeout=0))
    queue = Queue(buf, "q")
    buf.add(x=0), buf.sample(1)
    for _ in range(100):
        with contextlib.suppress(TimeoutError):
            buf.add(x=0)
        with pytest.raises(TimeoutError):
            buf.wait(8, 0, selector=queue, view=Window(500))
    assert buf.lead == 5 + 8 + 1


@pytest.mark.parametrize("fallback", [False, True])
def test_batches_wait_for_as_long_as_the_limit_says(path, fallback):
    buf = ReplayBuffer(path, limit=RateLimit(1, timeout=0.1))
    buf.add(x=0)
    with pytest.raises(TimeoutError, match="0 of the 4"):
        next(buf.batches(4, selector=Queue(buf, "q", fallback=fallback), view=Window(2)))
