import os
import pickle

import numpy as np
import pytest

from mmreplay import (
    Episodes,
    Epochs,
    Mix,
    Newest,
    NStep,
    Offsets,
    Prioritized,
    ReplayBuffer,
    Window,
    copy,
    errors,
    export_dataset,
    import_dataset,
)
from mmreplay.sampling import members

from ..helpers import assert_frequencies, finish, in_child, start, until


def succeeded(table):
    return table["success"]


def filled(path, count=40, length=6, envs=2, every=4, **options):
    """Every `every`th episode succeeds. Each step knows whether its episode does."""
    buf = ReplayBuffer(path, seed=0, **options)
    writer = buf.vector_writer(envs)
    for first in range(0, count, envs):
        good = np.arange(first, first + envs) % every == 0
        for t in range(length):
            writer.add(good=good, reward=good * 1.0, terminated=np.full(envs, t == length - 1))
        writer.end_episode(success=good)
    return buf


def good_ids(buf):
    return (buf.start + np.flatnonzero(buf.get(buf.ids)["good"])).tolist()


class Anything:
    """A user's selector that knows nothing of subsets."""

    def __init__(self, ids_are_final):
        self.ids_are_final = ids_are_final

    def select(self, draw):
        draw.weights = np.ones(draw.size)
        return draw.rng.integers(draw.steps.start, draw.steps.stop, draw.size)


SELECTORS = {
    "none": lambda buf: None,
    "newest": lambda buf: Newest(10**6),
    "episodes": lambda buf: Episodes([], exclude=True),
    "epochs": lambda buf: Epochs(0),
    "prioritized": Prioritized,
    "own": lambda buf: Anything(False),
    "own, final": lambda buf: Anything(True),
}


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("every", [2, 20])
@pytest.mark.parametrize("by_hiding", [False, True])
def test_every_selector_draws_each_member_evenly(path, selector, every, by_hiding):
    buf = filled(path, every=every, capacity=233)
    source = buf if by_hiding else buf.subset(succeeded)
    if by_hiding:
        buf.label((table := buf.episodes())["first_id"], hidden=~table["success"])
    selector, good = SELECTORS[selector](buf), good_ids(buf)
    ids = np.concatenate([source.sample(size, selector=selector).ids for size in (1, 5, 3000)])
    assert_frequencies(ids, dict.fromkeys(good, 1))
    starts = [at for at in good if buf.links(at)["position"] <= 3]
    assert_frequencies(source.sample(2000, selector=selector, view=Window(3)).ids, dict.fromkeys(starts, 1))


@pytest.mark.parametrize(
    "view", [NStep(3, next=["good"]), Offsets({"good": [-2, 2]}), Window(4, pad=True, before=2), Window(2, stride=4)]
)
def test_views_read_only_members(path, view):
    assert filled(path).subset(succeeded).sample(200, view=view)["good"].all()


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_window_does_not_run_on_into_an_episode_that_is_left_out(path, prioritized):
    buf = filled(path, 30, envs=1)
    buf.label([0, 12, 30], hidden=True)
    selector, view = Prioritized(buf) if prioritized else None, Window(9, across_episodes=True)
    visible = np.setdiff1d(buf.ids, np.r_[0:6, 12:18, 30:36])
    fitting = [at for at in visible.tolist() if np.isin(np.arange(at, at + 9), visible).all()]
    assert set(buf.sample(5000, view=view, selector=selector).ids.tolist()) == set(fitting)
    padded = buf.sample(2000, view=Window(9, pad=True, before=4, across_episodes=True), selector=selector)
    assert np.isin(padded.step_ids[padded.valid], visible).all()
    buf.label([12, 30], hidden=False)
    assert set(buf.sample(5000, view=view, selector=selector).ids.tolist()) == set(range(6, 172))


def test_a_view_that_fits_seldom_is_found_among_the_members(path):
    buf = ReplayBuffer(path, seed=0)
    ends = np.ones(300_000, bool)
    ends[[*range(1000, 1059), *range(2000, 2060)]] = False
    buf.extend(done=ends)
    buf.label(1000, hidden=True)
    for selector in (None, None, Epochs(0), Prioritized(buf)):
        assert set(buf.sample(50, view=Window(60), selector=selector).ids.tolist()) == {2000, 2001}
    with pytest.raises(errors.NotEnoughStepsError, match="0 steps that are not hidden and at which Window.62."):
        buf.sample(1, view=Window(62))


def test_priorities_count_within_a_subset_and_follow_its_changes(path):
    buf = filled(path, 100, every=50)
    subset, per = buf.subset(succeeded), Prioritized(buf, alpha=1, eps=0)
    per.update(buf.ids, 1000)
    per.update(good := good_ids(buf), np.arange(12) + 1)
    assert_frequencies(subset.sample(5000, selector=per).ids, dict(zip(good, range(1, 13), strict=True)))
    assert Prioritized(subset, alpha=1, eps=0).total_mass() == pytest.approx(78, rel=1e-4)
    buf.label([0, 1], success=[False, True])
    expected = dict(zip(good[6:], range(7, 13), strict=True)) | dict.fromkeys(range(1, 12, 2), 1000)
    assert_frequencies(subset.sample(50_000, selector=per).ids, expected)


@pytest.mark.parametrize("capacity", [None, 300])
@pytest.mark.parametrize("chance", [0.03, 0.6])
def test_it_follows_a_store_that_grows_wraps_and_is_relabelled(fast, monkeypatch, capacity, chance):
    monkeypatch.setattr(members, "BLOCK_STEPS", 64)
    rng, buf = np.random.default_rng(0), ReplayBuffer(fast / "store", capacity, seed=0)
    buf.label([], success=False)
    reader, writer = ReplayBuffer(buf.path, mode="r"), buf.vector_writer(3)
    side = reader.holdout(chance)[1]
    subsets, per = (
        {"rule": reader.subset(succeeded), "side": side, "both": side.subset(succeeded), "all": reader},
        Prioritized(reader),
    )
    for turn in range(400):
        ended = rng.random(3) < 0.1
        writer.add(reward=np.ones(3), done=ended & (rng.random(3) < 0.5))
        writer.end_episode(ended, success=rng.random(3) < chance)
        table = buf.episodes(hidden=True)
        if rng.random() < 0.2:
            name = rng.choice(["hidden", "success"])
            buf.label(
                rng.choice(table["first_id"][[0, -1, rng.integers(len(table["end"]))]]), **{name: rng.random() < chance}
            )
            table = buf.episodes(hidden=True)
        chosen = {"rule": table["success"] & (table["end"] != "open"), "all": True}
        chosen["side"] = np.isin(table["first_id"], side.episodes(hidden=True)["first_id"])
        chosen["both"] = chosen["rule"] & chosen["side"]
        for name, subset in subsets.items():
            is_member = np.isin(buf.links(buf.ids)["episode"], table["first_id"][chosen[name] & ~table["hidden"]])
            expected = set((buf.start + np.flatnonzero(is_member)).tolist())
            if expected:
                selector = per if turn % 3 == 0 else None
                assert set(subset.sample(25 * len(expected), selector=selector).ids.tolist()) == expected
            if name != "all" and turn % 7 == 0:
                assert len(subset) == len(expected)


def test_a_rule_sees_an_episode_when_it_ends_in_any_way(path):
    buf = ReplayBuffer(path, seed=0)
    subset, expected = buf.subset(lambda table: table["length"] == 2), set()

    def drawn():
        return set(subset.sample(300).ids.tolist())

    def killed():
        own = ReplayBuffer(path)
        own.extend(done=[False, False])
        os._exit(0)

    expected.update(buf.extend(done=[False, True]))
    assert drawn() == expected
    other = ReplayBuffer(path)
    for one, end in ((buf, buf.end_episode), (buf, lambda: buf.end_episode(note="")), (other, other.close)):
        ids = one.extend(done=[False, False])
        assert drawn() == expected
        end()
        expected.update(ids)
        assert drawn() == expected
    in_child(killed)
    until(lambda: len(drawn()) == 10)


def test_what_a_subset_offers(path, tmp_path):
    buf = filled(path, history=True)
    good = buf.subset(succeeded)
    assert len(good) == 60 and good.episodes()["first_id"].tolist() == list(range(0, 240, 24))
    assert good.stats()["reward"].mean == 1 and good.stats()["reward"].steps == 60
    assert good.sample_episodes(10, replace=False)["good"].sum() == 60 and len(good.episodes_frame(history=True)) == 10
    assert all(batch["good"].all() for batch in good.batches(8, count=3))
    assert good.to_arrow("good").read_all()["id"].to_pylist() == good_ids(buf)
    batch = Mix([good, buf.subset(lambda table: ~table["success"])], [1, 3]).sample(40)
    assert (batch["good"] == (batch.source == 0)).all() and batch["good"].sum() == 10
    made = copy(good, tmp_path / "copy"), import_dataset(export_dataset(good, tmp_path / "a.npz"), tmp_path / "in")
    assert [one.get(one.ids)["good"].tolist() for one in made] == [[True] * 60] * 2
    assert len(buf.subset([0, 1, 1])) == len(buf.subset({0, 24})) == 12 and len(good.subset([0, 1])) == 6
    with pytest.raises(errors.NotEnoughStepsError, match="61 without replacement .* 60 steps that are in the subset"):
        good.sample(61, replace=False)
    with pytest.raises(errors.NotEnoughStepsError, match="all of its 240 steps are outside the subset"):
        buf.subset([]).sample(1, selector=Prioritized(buf))
    buf.close()
    with pytest.raises(errors.ClosedError):
        len(good)


def check_in_another_process(good, validation, expected):
    assert good.sample(50)["good"].all() and validation.episodes()["first_id"].tolist() == expected


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_it_goes_to_another_process(path, method):
    buf = filled(path)
    good, validation = buf.subset(succeeded), buf.holdout(0.3)[1]
    arguments = good, validation, validation.episodes()["first_id"].tolist()
    finish(start(check_in_another_process, *arguments, method=method))
    check_in_another_process(*pickle.loads(pickle.dumps(arguments)))


def test_a_holdout_divides_all_episodes_for_good(path):
    buf = ReplayBuffer(path, 30_000)
    buf.extend(done=np.arange(20_001) % 10 == 9)
    train, validation = buf.holdout(0.1, seed=3)
    before = validation.episodes()["first_id"]
    assert len(train) + len(validation) == len(buf) and 150 < len(before) < 250
    assert before[:4].tolist() == [170, 200, 340, 350], "a holdout must not change from release to release"
    assert np.isin(before, buf.holdout(0.2, seed=3)[1].episodes()["first_id"]).all()
    assert np.isin(before, buf.holdout(0.1, seed=4)[1].episodes()["first_id"]).mean() < 0.25
    assert 0.07 < len(train.holdout(0.1, seed=3)[1]) / len(train) < 0.13
    buf.extend(done=np.arange(20_000) % 10 == 8)
    after = ReplayBuffer(path, mode="r").holdout(0.1, seed=3)[1].episodes()["first_id"]
    assert after[after <= 20_000].tolist() == before[before >= 10_000].tolist() and 250 < len(after) < 350
    assert [len(side) for side in (*buf.holdout(0), *buf.holdout(1))] == [30_000, 0, 0, 30_000]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda buf: buf.subset(lambda table: table["sucess"]),
            errors.SchemaError,
            "'sucess', expected one of .*'success'",
        ),
        (
            lambda buf: buf.subset(lambda table: table["length"]),
            ValueError,
            "gave int64 of shape .40,., expected a bool",
        ),
        (lambda buf: buf.subset(lambda table: True), ValueError, "expected a bool for each of 40"),
        (lambda buf: buf.subset([2]), errors.SchemaError, "subset got the id 2, which starts no episode"),
        (lambda buf: buf.subset([999]), errors.NotLiveError, "999 has not been given out"),
        (lambda buf: buf.subset(buf.episodes()["success"]), TypeError, "a mask of bools"),
        (lambda buf: buf.holdout(10), ValueError, "fraction=10, expected a number from 0 to 1"),
    ],
)
def test_a_wrong_choice_is_refused(path, call, error, message):
    with pytest.raises(error, match=message):
        call(filled(path))


def test_a_rule_that_compares_episodes_gets_a_warning(path):
    with pytest.warns(errors.ReplayWarning, match="compares episodes with each other"):
        filled(path).subset(lambda table: table["first_id"] > np.median(table["first_id"]))


def test_a_rule_that_raises_once_misses_no_episode(path):
    buf, fails = filled(path), []
    subset = buf.subset(lambda table: fails.pop()() if fails else table["success"])
    buf.label(1, success=True)
    fails.append(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        subset.sample(1)
    assert len(subset) == 66


def test_a_rule_that_compares_episodes_gets_a_warning_if_it_sees_one_at_a_time(path):
    buf = ReplayBuffer(path)
    best = buf.subset(lambda table: table["return"] == table["return"].max())
    with pytest.warns(errors.ReplayWarning, match="compares episodes") as caught:
        for n in range(40):
            buf.add(reward=float(n > 10), done=True)
            best.sample(1)
    assert len(caught) == 1
