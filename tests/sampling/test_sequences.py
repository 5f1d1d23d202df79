"""The views for sequence models: offsets, strides, successors and whole episodes."""

import pickle

import numpy as np
import pytest

from mmreplay import Batch, Episodes, Epochs, Field, Mix, Newest, NStep, Offsets, Prioritized, ReplayBuffer, Window
from mmreplay.errors import NotEnoughStepsError, ReplayWarning, SchemaError
from mmreplay.sampling import draw, nstep

from ..helpers import SCHEMAS, assert_frequencies, assert_padded, assert_same, create, is_ragged, steps
from .history import History


def histories(folder, seed):
    history = History(folder / "store", seed, ["media", *SCHEMAS][seed % (1 + len(SCHEMAS))])
    per = Prioritized(history.buf)
    for _ in range(3):
        history.grow(70)
        yield history, per


def assert_draws_exactly(history, per, view, ids):
    """Every selector gives all of these ids, and no other."""
    buf = history.buf
    for selector in (None, per, Epochs(0), Newest(10**6), Episodes([], exclude=True)):
        if not ids:
            with pytest.raises(NotEnoughStepsError):
                buf.sample(1, view=view, selector=selector)
            continue
        assert sorted(buf.sample(len(ids), replace=False, view=view, selector=selector, fields=()).ids) == sorted(ids)
        assert set(buf.sample(20, view=view, selector=selector, fields=()).ids) <= set(ids)


def assert_rows(batch, name, ids, encoding, kept=True, source=None):
    """The field has the rows of these ids where `kept` is true, and is blank elsewhere."""
    ids = np.asarray(ids)
    expected, got = steps(ids, encoding), batch
    for key in (source or name).split("/"):
        expected = expected[key]
    for key in name.split("/"):
        got = got[key]
    for at in zip(*np.nonzero(~np.broadcast_to(kept, ids.shape)), strict=True):
        expected[at] = expected[at][:0] if expected.dtype == object else 0
    if is_ragged(expected):
        assert_padded(got, batch.lengths[name], expected)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def data_fields(buf):
    return [name for name in buf.schema if name != "terminated"]


@pytest.mark.parametrize("seed", range(9))
def test_offsets_against_the_model(fast, seed):
    for history, per in histories(fast, seed):
        buf, rng = history.buf, history.rng
        place = {i: (run, at) for run in history.runs() for at, i in enumerate(run)}
        choices = [0, -2, [3], range(5), [40, -1, 0, -1, -300], np.array([2, 10**15])]
        offsets = {name: choices[rng.integers(len(choices))] for name in data_fields(buf) if rng.random() < 0.8}
        for fill in ("edge", "zero"):
            batch = buf.sample(len(buf), replace=False, selector=per, view=Offsets(offsets, fill))
            assert batch.masks.keys() == offsets.keys() and batch.keys() == buf.get(buf.start).keys()
            for name in data_fields(buf):
                wanted = [(place[i][0], place[i][1] + np.array(offsets.get(name, 0))) for i in batch.ids]
                inside = np.array([(at >= 0) & (at < len(run)) for run, at in wanted])
                ids = [np.take(run, at, mode="clip") for run, at in wanted]
                assert_rows(batch, name, ids, history.encoding, inside | (fill == "edge"))
                assert name not in offsets or batch.masks[name].tolist() == inside.tolist()


def test_offsets_of_groups(path):
    buf = ReplayBuffer(path)
    buf.extend(obs={"a": range(5), "b": range(5)}, action=range(5))
    view = Offsets({"obs/b": [1], "obs": [-1, 0]})
    batch = pickle.loads(pickle.dumps(buf.get([[0, 4]], view=pickle.loads(pickle.dumps(view)))))
    assert_same(
        batch, {"obs": {"a": np.array([[[0, 0], [3, 4]]]), "b": np.array([[[1], [4]]])}, "action": np.array([[0, 4]])}
    )
    assert {name: mask.sum() for name, mask in batch.masks.items()} == {"obs/b": 1, "obs": 3}
    assert buf.get([1], fields="action", view=view).masks == {} and buf.get([], view=view)["obs"]["a"].shape == (0, 2)
    assert Offsets({"obs": {"b": range(1, 2)}}) == Offsets({"obs/b": [1]}) and eval(repr(view)) == view
    out = buf.sample(3, view=view)
    assert buf.get([0, 1, 4], view=view, out=out) is out and out.masks["obs/b"].tolist() == [[True], [True], [False]]
    assert Mix([buf, buf]).sample(4, view=view).masks["obs"].shape == (4, 2)
    with pytest.raises(SchemaError, match="unknown field 'actions'"):
        buf.sample(1, view=Offsets({"actions": [0]}))


@pytest.mark.parametrize("bad", [[], [0.5], 0.1, [True], "01", [[0]], None, {0, 1}, [2**70], range(10**12)])
def test_bad_offsets(bad):
    with pytest.raises((TypeError, ValueError), match="offsets .* for 'obs'"):
        Offsets({"obs": bad})


@pytest.mark.parametrize("seed", range(9))
def test_strides_against_the_model(fast, seed):
    for history, per in histories(fast, seed):
        buf, position = history.buf, {i: at for episode in history.episodes() for at, i in enumerate(episode)}
        for length, stride, across, pad in [(4, 2, False, False), (3, 20, True, False), (5, 3, False, True)]:
            once = [name for name in data_fields(buf) if history.rng.random() < 0.5]
            before = 2 * pad
            view = Window(length, stride=stride, once=once, across_episodes=across, pad=pad, before=before, fill="zero")
            windows = history.windows(length, across, before)
            windows = {i: ids for i, ids in windows.items() if position[i] % stride == 0 and (pad or ids[-1] >= 0)}
            assert_draws_exactly(history, per, view, list(windows))
            if windows:
                batch, ids = buf.get(list(windows), view=view), np.array(list(windows.values()))
                for name in data_fields(buf):
                    some = ids[:, 0] if name in once else ids
                    assert_rows(batch, name, np.maximum(some, 0), history.encoding, some >= 0)


@pytest.mark.parametrize("stride", [3, 40, 500])
def test_strided_windows_are_drawn_evenly_or_by_priority(path, stride):
    buf = ReplayBuffer(path, 4000, 512, seed=0)
    per, view = Prioritized(buf, alpha=1, eps=0), Window(stride + 1, stride=stride)
    for lap in range(3):
        buf.extend(terminated=np.arange(3003) % 1001 == 1000)
        per.update(buf.ids, np.array(buf.ids) % 3 + 1)
        starts = [i for i in buf.ids if i % 1001 % stride == 0 and i % 1001 + stride <= 1000]
        assert_frequencies(buf.sample(30 * len(starts), view=view, fields=()).ids, dict.fromkeys(starts, 1))
        ids = buf.sample(60 * len(starts), view=view, selector=per, fields=()).ids
        assert_frequencies(ids, {i: i % 3 + 1 for i in starts})
        assert per.total_mass(view) == sum(i % 3 + 1 for i in starts), lap
    with pytest.raises(NotEnoughStepsError, match=f"stride={stride}.* does not fit"):
        buf.get(starts[0] + 1, view=view)


@pytest.mark.parametrize("view", [Window(8, stride=100), Window(8, stride=100, pad=True), NStep(1, next=["obs"])])
def test_priorities_of_ids_that_never_fit_do_not_lead_to_scans(path, view, monkeypatch):
    buf = ReplayBuffer(path, seed=0)
    buf.extend(obs=range(20_000), reward=np.ones(20_000), truncated=np.arange(20_000) % 200 == 199)
    per = Prioritized(buf, alpha=1)
    per.update(buf.ids, np.where(np.arange(20_000) % 200 == 199, 1e9, 1))
    buf.sample(300, view=view)
    for _ in range(3):
        buf.sample(64, view=view, selector=per)
    monkeypatch.setattr(draw.Draw, "fitting", None)
    buf.add(obs=0, reward=1, truncated=False)
    assert len(buf.sample(64, view=view, selector=per).ids) == 64


def test_bad_strides_and_names(path):
    for options in ({"stride": 0}, {"stride": 1.5}):
        with pytest.raises((TypeError, ValueError), match="stride"):
            Window(4, **options)
    buf = ReplayBuffer(path, 5)
    buf.extend(x=range(9))
    with pytest.raises(SchemaError, match="unknown field 'state'"):
        buf.sample(1, view=Window(2, once="state"))
    for pad in (False, True):
        for selector in (None, Prioritized(buf)):
            with pytest.raises(NotEnoughStepsError, match="multiple of 10"):
                buf.sample(1, view=Window(2, stride=10, pad=pad), selector=selector)


@pytest.mark.parametrize("seed", range(10))
def test_successors_against_the_model(fast, seed, monkeypatch):
    monkeypatch.setattr(nstep, "_SHORT", [256, 2][seed % 2])
    for history, per in histories(fast, seed // 2 * 3 + seed % 2 * 6):
        buf = history.buf
        names = [name for name in data_fields(buf) if name not in ("obs", "next_obs", "reward")]
        place = {i: (run, at) for run in history.runs() for at, i in enumerate(run)}
        for n, stack in [(1, None), (3, 4), (40, 1)]:
            view, used = NStep(n, 0.5, next=names, stack=stack), {}
            for i, (run, at) in place.items():
                if some := (run if run[-1] in history.terminated else run[:-1])[at : at + n]:
                    used[i] = some
            assert_draws_exactly(history, per, view, list(used))
            batch, lasts = buf.get(list(used), view=view), [ids[-1] for ids in used.values()]
            rewards = [sum(i % 1000 * 0.5**k for k, i in enumerate(ids)) for ids in used.values()]
            np.testing.assert_allclose(batch["reward"], rewards, 1e-6)
            assert batch.discount.tolist() == [
                (ids[-1] not in history.terminated) * 0.5 ** len(ids) for ids in used.values()
            ]
            assert_rows(batch, "next_obs", lasts, history.encoding)
            back = 0 if stack is None else np.arange(1 - stack, 1)
            ends = {
                "": [place[i] for i in used],
                "next_": [(run, min(at + 1, len(run) - 1)) for run, at in map(place.get, lasts)],
            }
            for prefix, places in ends.items():
                ids = [np.take(run, at + back, mode="clip") for run, at in places]
                for name in names:
                    assert_rows(batch, prefix + name, ids, history.encoding, source=name)


@pytest.mark.parametrize("n", [2, 1000])
def test_a_flag_that_does_not_end_episodes_still_parts_a_step_from_its_successor(path, n):
    buf, t = ReplayBuffer(path, ends=[]), np.arange(600)
    buf.extend(obs=t, reward=np.ones(600), terminated=t == 2, truncated=t == 5)
    view = NStep(n, 0.5, next="obs")
    batch = buf.get([1, 2, 3, 4], view=view)
    assert (batch["next_obs"].tolist(), batch.discount.tolist()) == ([2, 2, 5, 5], [0, 0, 0.25, 0.5])
    assert set(t) - set(buf.sample(598, replace=False, view=view, selector=Prioritized(buf)).ids) == {5, 599}


def test_the_newest_step_is_drawn_once_it_has_a_successor(path):
    buf, view = ReplayBuffer(path), NStep(3, next=["obs"])
    per = Prioritized(buf)
    buf.add(obs=0, reward=1)
    for selector in (None, per):
        with pytest.raises(NotEnoughStepsError, match="successor"):
            buf.sample(1, view=view, selector=selector)
    for t in range(1, 4):
        buf.add(obs=t, reward=1)
        batch = buf.sample(200, view=view, selector=per)
        assert set(batch.ids) == set(range(t)) and set(batch["next_obs"]) == {t}


def test_what_next_refuses(path):
    buf = create(path)
    buf.extend(steps(range(5)))
    for names, message in [
        ("obs", "has 'next_obs' already"),
        ("reward", "summed"),
        ("terminated", "last step"),
        ("x", "unknown"),
    ]:
        with pytest.raises(SchemaError, match=message):
            buf.sample(1, view=NStep(2, next=names))
    with pytest.raises(ValueError, match="stack=4, which needs"):
        NStep(3, stack=4)
    assert not hasattr(NStep(3), "fits") and list(buf.sample(1, view=NStep(2, next="n"), fields="reward")) == ["reward"]


@pytest.mark.parametrize("seed", range(9))
def test_whole_episodes_against_the_model(fast, seed):
    for history, per in histories(fast, seed):
        buf, newest = history.buf, [stream[-1] for stream in history.streams]
        whole = {ids[0]: ids for ids in history.episodes() if ids[0] >= buf.start and ids not in newest}
        with pytest.raises(NotEnoughStepsError, match=f"there are {len(whole)} .*whole episode"):
            buf.sample_episodes(len(whole) + 1, replace=False)
        for selector in (None, per, Epochs(0)) if whole else ():
            batch = buf.sample_episodes(len(whole), replace=False, selector=selector)
            longest = max(map(len, whole.values()))
            assert sorted(batch.ids) == sorted(whole) and (batch.valid == (batch.step_ids >= 0)).all()
            assert batch.step_ids.tolist() == [(whole[i] + [-1] * longest)[:longest] for i in batch.ids]
            assert batch.episode_length.tolist() == [len(whole[i]) for i in batch.ids]
        for name in data_fields(buf) if whole else ():
            assert_rows(batch, name, np.maximum(batch.step_ids, 0), history.encoding, batch.valid)


def test_episodes_are_drawn_evenly_whatever_their_lengths(path):
    buf = ReplayBuffer(path, 2000, seed=0)
    for length in (900, 1, 1500, 3, 40):
        buf.extend(done=np.arange(length) == length - 1, note=["a"] * length)
    buf.extend(done=[False] * 5, note=["a"] * 5)
    assert_frequencies(buf.sample_episodes(600, fields=()).ids, dict.fromkeys([900, 901, 2401, 2404], 1))
    buf.end_episode()
    assert set(buf.sample_episodes(50, selector=Newest(46)).ids) == {2404, 2444}
    joined = Batch.concatenate([buf.sample_episodes(1, selector=Episodes([first])) for first in (900, 2401)])
    assert joined["note"].tolist() == [["a", "", ""], ["a"] * 3] and joined.step_ids[0].tolist() == [900, -1, -1]
    assert joined.valid.sum(axis=1).tolist() == joined.episode_length.tolist() == [1, 3]
    with pytest.raises(ValueError, match="count=0"):
        buf.sample_episodes(0)


def test_a_shuffled_mix(tmp_path):
    def batches(**options):
        buffers = [ReplayBuffer(tmp_path / name, mode="r", seed=0) for name in "ab"]
        mix = Mix(buffers, [1, 3], selectors=[None, Prioritized(buffers[1])], shuffle=True)
        return [mix.sample(8, **options) for _ in range(200)]

    for name, first in (("a", 0), ("b", 100)):
        with ReplayBuffer(tmp_path / name, schema={"n": Field()}) as buf:
            buf.extend(n=range(first, first + 10))
    drawn = batches()
    assert all((one["n"] == one.ids + 100 * one.source).all() and one.source.sum() == 6 for one in drawn)
    assert_frequencies(np.nonzero([one.source == 0 for one in drawn])[1], dict.fromkeys(range(8), 1))
    for one, other in [(drawn, batches()), [batches(rng=np.random.default_rng(1)) for _ in range(2)]]:
        assert [batch["n"].tolist() for batch in one] == [batch["n"].tolist() for batch in other]


def test_buffers_with_one_seed_do_not_draw_in_lockstep(tmp_path):
    buffers = [ReplayBuffer(tmp_path / name, seed=0) for name in "ab"]
    for buf, length in zip(buffers, (2, 5), strict=True):
        buf.extend(done=np.arange(1000) % length == length - 1)
    assert abs(np.corrcoef(Mix(buffers).sample(1000).ids.reshape(2, -1))[0, 1]) < 0.2
    batch = Mix(buffers, shuffle=True).sample_episodes(8)
    assert batch["done"].shape == (8, 5) and (batch.valid.sum(axis=1) == 2 + 3 * batch.source).all()


def test_several_flags_of_a_termination(path):
    buf, t = ReplayBuffer(path, ends="terminated"), np.arange(10)
    buf.extend(obs=t, reward=np.ones(10), terminated=t == 5, life_lost=t == 2, mask=t != 7)
    view = NStep(3, 0.5, terminal=["life_lost", "terminated", "mask"], next="obs")
    batch = buf.get([1, 4, 6, 8], view=view)
    assert (batch["reward"].tolist(), batch.discount.tolist()) == ([1.5, 1.5, 1.5, 1], [0, 0, 0, 0.5])


def test_a_flag_named_as_in_lerobot_gives_a_warning(path):
    with pytest.warns(ReplayWarning, match="next.done.*ends="):
        ReplayBuffer(path).add({"action": 1, "next.done": False})
