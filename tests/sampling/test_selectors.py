import gc
import threading
import time

import numpy as np
import pytest

from mmreplay import Episodes, Epochs, Mix, Newest, NStep, Prefetcher, Prioritized, ReplayBuffer, Window
from mmreplay.errors import NotEnoughStepsError, NotLiveError, SchemaError
from mmreplay.sampling.epochs import shuffled

from ..helpers import assert_frequencies, assert_whole, finish, start, steps


def filled(path, count, capacity=None):
    buf = ReplayBuffer(path, capacity, seed=0)
    buf.extend(steps(range(count)))
    return buf


def test_priorities_survive_a_restart(path):
    with filled(path, 4) as buf:
        Prioritized(buf).update(range(4), [1, 2, 3, 4])
    buf = ReplayBuffer(path, seed=0)
    per = Prioritized(buf, alpha=1, beta=1, eps=0)
    batch = buf.sample(20_000, selector=per)
    assert_frequencies(batch.ids, {0: 1, 1: 2, 2: 3, 3: 4})
    np.testing.assert_allclose(batch.weights, 1 / (batch.ids + 1), 1e-6)
    per.beta = 0.5
    buf.add(steps(4))
    batch = buf.sample(20_000, selector=per)
    assert_frequencies(batch.ids, {0: 1, 1: 2, 2: 3, 3: 4, 4: 4})
    np.testing.assert_allclose(batch.weights, np.minimum(batch.ids + 1, 4) ** -0.5, 1e-6)


@pytest.mark.parametrize(("capacity", "alpha"), [(None, 0.6), (100_000, 0.3), (37, 2), (16, 0)])
def test_the_tree_follows_the_ring(path, capacity, alpha):
    buf, rng, model, top = ReplayBuffer(path, capacity, seed=0), np.random.default_rng(0), np.empty(0), 1
    per = Prioritized(buf, alpha, eps=1e-3)
    for count in (3, 20, 1, 70_000, 15, 50_000, 1):
        buf.extend(x=np.zeros(count, bool))
        model = np.append(model, np.full(count, top))
        buf.sample(1, selector=per)
        ids = rng.integers(max(0, buf.start - 5), buf.stop, 40_000 if count == 15 else 30)
        per.update(ids, values := rng.random(len(ids)) * 50)
        model[ids], top = values, max([top, *values[ids >= buf.start]])
        masses = (model[buf.start :] + 1e-3) ** alpha
        assert per.total_mass() == pytest.approx(masses.sum(), 1e-5)
        width = -(-len(buf) // 7)
        bins = np.bincount(np.arange(len(buf)) // width, masses)
        assert_frequencies((buf.sample(20_000, selector=per).ids - buf.start) // width, dict(enumerate(bins)))


def test_a_million_updates_leave_no_drift(path):
    buf, rng = filled(path, 1300, 1000), np.random.default_rng(0)
    per = Prioritized(buf, alpha=1, eps=0)
    for _ in range(250):
        per.update(rng.integers(0, 1300, 4000), 10 ** rng.uniform(-6, 6, 4000))
        assert buf.sample(32, selector=per).ids.min() >= 300
    per.update(buf.ids, 0)
    with pytest.raises(NotEnoughStepsError, match="all 1000 live steps have the priority 0"):
        buf.sample(1, selector=per)
    per.update([500, 900], [1e-6, 3e-6])
    assert_frequencies(buf.sample(4000, selector=per).ids, {500: 1, 900: 3})
    per.update([900], [1e6])
    assert sorted(buf.sample(2, selector=per, replace=False).ids) == [500, 900]
    with pytest.raises(NotEnoughStepsError, match="2 steps with a priority above 0"):
        buf.sample(3, selector=per, replace=False)


def test_bad_and_late_updates_change_nothing(path):
    buf = filled(path, 6, 4)
    per = Prioritized(buf)
    for bad in (np.nan, np.inf, -1, 1e300):
        with pytest.raises(ValueError, match="for id 4"):
            per.update([3, 4, 5], [2, bad, 2])
    with pytest.raises(ValueError, match="shape"):
        per.update([3, 4], [1, 2, 3])
    with pytest.raises(NotLiveError):
        per.update([3, 6], [2, 2])
    per.update([0, 1], [[9], [9]])
    buf.add(steps(6))
    assert per.priorities(buf.ids).tolist() == [1] * 4
    with pytest.raises(ValueError, match="belongs to"):
        filled(path.with_name("other"), 1).sample(1, selector=per)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_sets_priorities(path, method):
    buf = filled(path, 100)
    per = Prioritized(buf, eps=0)
    buf.sample(1, selector=per)
    finish(start(per.update, range(100), np.arange(100) == 42, method=method))
    assert set(buf.sample(50, selector=per).ids) == {42}


def test_starts_that_cannot_fit_lose_their_mass(path):
    buf, view = ReplayBuffer(path, seed=0), Window(4)
    buf.extend(done=[*[0, 0, 0, 0, 0, 1] * 20, 0, 0, 0])
    per, fitting = Prioritized(buf, alpha=1, eps=0), [i for i in range(120) if i % 6 < 3]
    per.update(buf.ids, 1e6)
    per.update(fitting, 1)
    for _ in range(3):
        assert_frequencies(buf.sample(3000, selector=per, view=view).ids, dict.fromkeys(fitting, 1))
    assert per.total_mass(view) == 60 and per.total_mass() > 1e6
    buf.add(done=0)  # the open episode is now long enough for its first step
    assert per.total_mass(view) == 60 + 2e6
    assert set(buf.sample(50, selector=per, view=view).ids) == {120}


def test_newest(path):
    buf = filled(path, 30, 20)
    assert_frequencies(buf.sample(3000, selector=Newest(5)).ids, dict.fromkeys(range(25, 30), 1))
    assert_frequencies(buf.sample(3000, selector=Newest(99)).ids, dict.fromkeys(range(10, 30), 1))
    assert set(buf.sample(200, selector=Newest(5), view=Window(4)).ids) == {25, 26}
    with pytest.raises(NotEnoughStepsError):
        buf.sample(1, selector=Newest(3), view=Window(4))


@pytest.mark.parametrize("count", [33, 110_000])
def test_chosen_episodes(path, count):
    buf, held_out = filled(path, count, count - 5), Episodes([0, 22])
    assert_frequencies(buf.sample(4000, selector=held_out).ids, dict.fromkeys([*range(5, 11), *range(22, 33)], 1))
    assert set(buf.sample(200, selector=held_out, view=Window(10)).ids) == {22, 23}
    buf.extend(steps(range(count, count + 3)))
    assert sorted(buf.sample(14, selector=held_out, replace=False).ids) == [*range(8, 11), *range(22, 33)]
    assert not {0, 2} & set(buf.sample(4000, selector=Episodes([0, 22], exclude=True)).ids // 11)
    for nothing in ([], [5]):
        with pytest.raises(NotEnoughStepsError, match="chosen episodes"):
            buf.sample(1, selector=Episodes(nothing))


def test_epochs_cover_each_step_once_and_resume(path):
    buf, epochs = filled(path, 10_000), Epochs(seed=1)
    first = buf.sample(300, selector=epochs).ids
    buf.extend(steps(range(10_000, 10_050)))
    resumed = Epochs()
    resumed.load_state_dict(epochs.state_dict())
    rest = buf.sample(9700 + 10_050, selector=epochs).ids
    assert (rest == np.concatenate([buf.sample(1975, selector=resumed).ids for _ in range(10)])).all()
    assert sorted([*first, *rest[:9700]]) == list(range(10_000)) and sorted(rest[9700:]) == list(range(10_050))
    assert epochs.epoch == 2 and abs(np.corrcoef(rest[:9700], np.arange(9700))[0, 1]) < 0.05


def test_epochs_in_shards_with_a_short_last_batch(path):
    buf, seen = filled(path, 50), []
    for index in range(3):
        epochs = Epochs(7, shard=(index, 3))
        with pytest.raises(SchemaError):
            buf.sample(8, selector=epochs, fields="typo")
        while not epochs.epoch:
            seen.append(buf.sample(8, selector=epochs, replace=False).ids)
    assert sorted(np.concatenate(seen)) == list(range(50)) and [len(ids) for ids in seen[:3]] == [8, 8, 1]


def test_an_epoch_ends_with_its_last_usable_step(path):
    buf = filled(path, 110)
    for seed in range(5):
        epochs = Epochs(seed)
        assert sorted(buf.sample(10, selector=epochs, view=Window(11)).ids) == list(range(0, 110, 11))
        assert epochs.epoch == 1


def test_epochs_skip_what_expires(path):
    buf, epochs = filled(path, 20, 20), Epochs(0)
    first = buf.sample(5, selector=epochs).ids
    buf.extend(steps(range(20, 30)))
    assert set(buf.sample(99, selector=epochs, replace=False).ids) == set(range(10, 20)) - set(first)


def test_the_shuffle_is_even_and_needs_no_memory():
    keys = np.random.default_rng(0).integers(0, 2**63, (1500, 8), np.uint64)
    orders = np.array([shuffled(np.arange(5), 5, some) for some in keys])
    assert_frequencies(orders[:, 0] * 5 + orders[:, 1], {a * 5 + b: 1 for a in range(5) for b in range(5) if a != b})
    some = shuffled(np.arange(50_000), 10**12, keys[0])
    assert len(set(some.tolist())) == 50_000
    assert_frequencies(some // 10**11, dict.fromkeys(range(10), 1))


def test_mix(tmp_path):
    demos, online = filled(tmp_path / "a", 20), ReplayBuffer(tmp_path / "b", seed=0)
    mix = Mix([demos, online], [1, 2], selectors=[None, Prioritized(online)])
    with pytest.raises(NotEnoughStepsError, match="buffer 1"):
        mix.sample(8)
    online.extend(steps(range(100, 120)))
    batches = list(mix.batches(8, count=30))
    assert np.bincount(np.concatenate([batch.source for batch in batches])).tolist() == [80, 160]
    for batch in batches:
        assert_whole(batch)
        assert (batch["n"] == batch.ids + 100 * batch.source).all() and batch.weights.shape == (8,)
    assert Mix([demos, online]).sample(6, view=NStep(2)).discount.shape == (6,)
    other = ReplayBuffer(tmp_path / "c")
    other.add(n=1, reward=np.float64(1))
    with pytest.raises(SchemaError, match="'reward' is float32.* float64"):
        Mix([demos, other]).sample(2, fields=["n", "reward"])


def test_a_users_selector_and_view(path):
    class Even:
        def select(self, draw):
            ids = draw.evenly(range(draw.steps.start, draw.steps.stop)) // 2 * 2
            draw.weights = ids / 100
            return ids

    class WithPrevious:
        def fits(self, steps, ids):
            return steps.links(ids)["position"] > 0

        def read(self, steps, ids, fields):
            previous = steps.follow(ids, 2, backward=True)[:, 1]
            return {**steps.read(ids, fields), "before": steps.read(previous, ["n"])["n"]}, {"previous": previous}

    class Fixed:
        def __init__(self, step):
            self.select = lambda draw: [step]

    buf = filled(path, 30)
    batch = buf.sample(13, selector=Even(), view=WithPrevious(), replace=False)
    assert sorted(batch.ids) == sorted(set(range(0, 30, 2)) - {0, 22})
    assert (batch["before"] == batch.ids - 1).all() and (batch.previous == batch.ids - 1).all()
    np.testing.assert_allclose(batch.weights, batch.ids / 100, 1e-6)
    with pytest.raises(NotLiveError):
        buf.sample(2, selector=Fixed(30))
    with pytest.raises(NotEnoughStepsError, match="0 of 2 ids that fit"):
        buf.sample(2, selector=Fixed(0), view=WithPrevious())


def test_wait(path):
    buf = ReplayBuffer(path, 10)
    with pytest.raises(TimeoutError, match="0 of the 3"):
        buf.wait(3, timeout=0.02)
    with pytest.raises(ValueError, match="never"):
        buf.wait(11)
    actor = start(lambda: (time.sleep(0.1), buf.extend(steps(range(4)))))
    assert buf.wait(3, timeout=60) == 4
    finish(actor)


def test_prefetching_passes_errors_on_and_stops(path):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name == "mmreplay-prefetch"]

    values = iter([1, 2, 0])
    failing = Prefetcher(lambda: 1 / next(values), prefetch=5)
    assert [next(failing), next(failing)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(failing)
    assert list(failing) == []
    failing.close()
    buf = filled(path, 9)
    with buf.batches(4, fields="n") as batches:
        assert list(next(batches)) == ["n"]
    assert not threads() and list(batches) == []
    dropped = buf.batches(4)
    (thread,) = threads()
    del dropped
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_subclass_of_prioritized_may_override_alpha(path):
    class Even(Prioritized):
        alpha = 0.0

    buf = filled(path, 2)
    (per := Even(buf)).update([0, 1], [1, 1000])
    assert_frequencies((batch := buf.sample(2000, selector=per)).ids, {0: 1, 1: 1})
    assert (batch.weights == 1).all()
