"""What `Steps` and `Draw` offer to a user's own selectors and views."""

import gc
import weakref

import numpy as np
import pytest

from mmreplay import Prioritized, ReplayBuffer, Window
from mmreplay.errors import NotEnoughStepsError, NotLiveError, ReplayWarning

from ..helpers import assert_frequencies


class Calling:
    """A view that keeps what `action(steps)` returns."""

    def __init__(self, action):
        self.action = action

    def read(self, steps, ids, fields):
        self.result = self.action(steps)
        return {}, {}


def ask(buf, action):
    view = Calling(action)
    buf.get([], view=view)
    return view.result


class Selecting:
    def __init__(self, select, final=False):
        self.select, self.ids_are_final = select, final


@pytest.fixture
def buf(path):
    """Ids 10 to 49 are live."""
    buf = ReplayBuffer(path, capacity=40, split=8, seed=0)
    buf.extend(n=range(50), done=np.arange(50) % 10 == 9)
    return buf


CALLS = {
    "read": lambda steps, ids: steps.read(ids),
    "links": lambda steps, ids: steps.links(ids),
    "follow": lambda steps, ids: steps.follow(ids, 3),
    "next_ids": lambda steps, ids: steps.next_ids(ids),
    "is_open": lambda steps, ids: steps.is_open(ids),
    "priorities": lambda steps, ids: steps.priorities(ids),
    "require_live": lambda steps, ids: steps.require_live(ids),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_id_is_checked(buf, call):
    for ids, problem in [([20, 9], "id 9 has expired"), (range(48, 51), "id 50 has not"), ([-1], "id -1 has not")]:
        for given in (ids, np.array(ids), np.array(ids, np.int32)):
            with pytest.raises(NotLiveError, match=problem):
                ask(buf, lambda steps, given=given: call(steps, given))
    with pytest.raises(NotLiveError, match="only during the call"):
        call(ask(buf, lambda steps: steps), np.array([20]))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_ids_give_no_rows(buf, call, tmp_path):
    for one in (buf, ReplayBuffer(tmp_path / "new")):
        result = ask(one, lambda steps: call(steps, np.empty(0, np.int64)))
        arrays = result.values() if isinstance(result, dict) else [] if result is None else [result]
        assert all(len(array) == 0 for array in arrays)


def test_next_ids_and_open_steps(path):
    buf = ReplayBuffer(path)
    first, second = buf.writer(), buf.writer()
    for writer in (first, second, first, second):
        writer.add(n=0)
    second.end_episode()
    assert ask(buf, lambda steps: steps.next_ids(np.arange(4))).tolist() == [2, 3, -1, 0]
    assert ask(buf, lambda steps: steps.is_open(np.arange(4))).tolist() == [False, False, True, False]


def test_priorities_and_what_changed(buf, path):
    seen, _ = ask(buf, lambda steps: steps.changed_priorities(0))
    with ReplayBuffer(path) as other:
        Prioritized(other).update([17, 48], [5, 7])
    count, ids = ask(buf, lambda steps: steps.changed_priorities(seen))
    assert ids.tolist() == [17, 48] and not ask(buf, lambda steps: steps.changed_priorities(count))[1].size
    assert ask(buf, lambda steps: steps.priorities(np.array([[16, 17]]))).tolist() == [[1, 5]]
    groups = ask(buf, lambda steps: steps.priority_groups(np.array([1, 3, -(1 << 60), 1 << 60])))
    assert groups.shape == (4, 16) and groups[0].tolist() == [1, 5, *[1] * 14] and groups[1, :2].tolist() == [7, 1]
    # Rows that were never written must not be read: on a full tmpfs, that gives SIGBUS.
    for beyond in (4, 5):
        assert ask(buf, lambda steps, at=beyond: steps.priority_groups(np.array([at])))[0, :2].tolist() == [7, 1]
    assert ask(buf, lambda steps: (steps.path, steps.capacity)) == (str(buf.path), 40)


def test_the_cache_is_bounded_and_ends_with_the_steps(buf):
    class Value:
        pass

    def cached(key):
        return ask(buf, lambda steps: steps.cached(key, Value))

    used, unused = cached("used"), weakref.ref(cached("unused"))
    for key in range(100):
        cached(key)
        buf.add(n=0, done=False)
        assert cached("used") is used
    gc.collect()
    assert unused() is None
    buf.clear()
    last = weakref.ref(cached("used"))
    assert last() not in (used, None)
    buf.close()
    gc.collect()
    assert last() is None


def test_a_change_of_state_is_undone_only_if_the_call_fails(buf):
    undone = []
    ask(buf, lambda steps: steps.on_failure(lambda: undone.append("fine")))
    with pytest.raises(ZeroDivisionError):
        ask(buf, lambda steps: (steps.on_failure(lambda: undone.append("failed")), 1 / 0))
    assert undone == ["failed"]


def test_final_ids_may_be_few_but_must_be_live(buf):
    assert buf.sample(8, selector=Selecting(lambda draw: np.array([11, 12]), final=True))["n"].tolist() == [11, 12]
    with pytest.raises(NotLiveError, match="id 3 has expired"):
        buf.sample(8, selector=Selecting(lambda draw: np.array([11, 3]), final=True))


def test_a_selector_built_on_collect_and_fitting(buf):
    def even(draw):
        ids = draw.collect(lambda count: draw.rng.integers(5, 25, count) * 2)
        return draw.rng.choice(draw.fitting(range(10, 50, 2)), draw.size, draw.replace) if ids is None else ids

    selector = Selecting(even, final=True)
    starts = [n for n in range(10, 50, 2) if n % 10 <= 2]
    assert_frequencies(buf.sample(4000, selector=selector, view=Window(8)).ids, dict.fromkeys(starts, 1))
    with pytest.raises(NotEnoughStepsError, match="there are 8 of 20 steps at which Window"):
        buf.sample(9, replace=False, selector=selector, view=Window(8))


def test_a_view_that_fits_few_ids_is_asked_about_each_step_once(path):
    class Successes:
        why_unfit = "no step is a success"

        def __init__(self):
            self.asked = []

        def fits(self, steps, ids):
            return steps.read(ids, ["success"])["success"]

        def fitting_ids(self, steps, block):
            self.asked += block
            return np.flatnonzero(self.fits(steps, block)) + block.start

        def read(self, steps, ids, fields):
            return steps.read(ids, fields), {}

    buf, view = ReplayBuffer(path, seed=0), Successes()
    buf.extend(success=np.zeros(50_000, bool))
    with pytest.raises(NotEnoughStepsError, match="as no step is a success"):
        buf.sample(4, view=view)
    buf.extend(success=[False, True, False])
    assert buf.sample(4, view=view).ids.tolist() == [50_001] * 4 and view.asked == list(range(50_003))


def test_a_view_whose_rows_do_not_line_up_with_the_ids_is_warned_of(buf):
    class Even:
        def read(self, steps, ids, fields):
            return steps.read(ids[ids % 2 == 0], fields), {}

    assert buf.get([10, 12], view=Even())["n"].tolist() == [10, 12]
    with pytest.warns(ReplayWarning, match=r"Even.read gave the shape \(1,\) for 'n', expected a row for each of 2"):
        buf.get([11, 12], view=Even())
