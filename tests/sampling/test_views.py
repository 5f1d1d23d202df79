import numpy as np
import pytest

from mmreplay import Epochs, Hindsight, Newest, NStep, Prioritized, ReplayBuffer, Window
from mmreplay.errors import NotEnoughStepsError, SchemaError

from ..helpers import SCHEMAS, assert_frequencies, assert_same, assert_whole, steps
from .history import History


@pytest.mark.parametrize("seed", range(12))
def test_views_against_the_model(fast, seed):
    history = History(fast / "store", seed, encoding := list(SCHEMAS)[seed % len(SCHEMAS)])
    buf, per = history.buf, Prioritized(history.buf)
    for _ in range(4):
        history.grow(70)
        firsts = {episode[0] for episode in history.episodes()}
        for length, across in [(1, False), (3, False), (9, False), (30, False), (9, True), (25, True)]:
            before = int(history.rng.integers(length))
            batch = buf.get(buf.ids, view=Window(length, pad=True, before=before, across_episodes=across))
            assert dict(zip(buf.ids, batch.step_ids.tolist(), strict=True)) == history.windows(length, across, before)
            assert_whole(batch, encoding)
            assert (batch.valid == (batch.step_ids >= 0)).all() and (batch["n"] == batch.step_ids)[batch.valid].all()
            assert (batch.first == np.isin(batch.step_ids, list(firsts))).all()

            whole = {i: ids for i, ids in history.windows(length, across).items() if ids[-1] >= 0}
            view = Window(length, across_episodes=across)
            for selector in (None, per, Epochs(seed), Newest(10**6)):
                if not whole:
                    with pytest.raises(NotEnoughStepsError):
                        buf.sample(4, view=view, selector=selector)
                    continue
                batch = buf.sample(5, view=view, selector=selector)
                assert batch["n"].tolist() == [whole[i] for i in batch.ids]
                selector = Epochs(seed) if isinstance(selector, Epochs) else selector
                everything = buf.sample(len(whole), replace=False, view=view, selector=selector, fields="n")
                assert sorted(everything.ids) == sorted(whole)

        for n in (1, 3, 8):
            batch = buf.get(buf.ids, view=NStep(n, 0.5))
            used = [[i for i in history.windows(n)[start] if i >= 0] for start in buf.ids]
            lasts = [ids[-1] for ids in used]
            expected = steps(buf.ids, encoding, [i in history.terminated for i in lasts])
            expected["next_obs"] = steps(lasts)["next_obs"]
            expected["reward"] = np.float32([sum(i % 1000 * 0.5**k for k, i in enumerate(ids)) for ids in used])
            assert_same(batch, expected)
            assert batch.discount.tolist() == [0 if ids[-1] in history.terminated else 0.5 ** len(ids) for ids in used]

        table, live = buf.episodes(), [episode for episode in history.episodes() if episode[-1] >= buf.start]
        newest = [stream[-1] for stream in history.streams]
        for at, episode in enumerate(live):
            ids = [i for i in episode if i >= buf.start]
            end = "terminated" if ids[-1] in history.terminated else "open" if episode in newest else "cut short"
            row = [episode[0], ids[-1], len(ids), sum(i % 1000 for i in ids), end, ids != episode]
            assert [column[at] for column in table.values()] == row
            assert buf.episode(episode[0])["n"].tolist() == buf.episode(ids[-1]).ids.tolist() == ids
        assert len(table["length"]) == len(live)


@pytest.mark.parametrize(
    ("capacity", "lengths", "window", "starts"), [(10, [7, 7], 4, range(7, 11)), (8, [11], 3, range(3, 9))]
)
def test_window_starts_are_exact_and_even(path, capacity, lengths, window, starts):
    buf = ReplayBuffer(path, capacity, 4, seed=0)
    for length in lengths:
        buf.end_episode()
        buf.extend(x=np.zeros(length))
    assert_frequencies(buf.sample(6000, view=Window(window)).ids, dict.fromkeys(starts, 1))
    with pytest.raises(NotEnoughStepsError, match=rf"Window\({window}\) does not fit at id {starts.stop}"):
        buf.get([starts.start, starts.stop], view=Window(window))
    with pytest.raises(NotEnoughStepsError, match="no episode is long enough"):
        buf.sample(1, view=Window(9))


def test_padding(path):
    buf = ReplayBuffer(path)
    buf.extend(x=[9, 1, 2, 9], done=[1, 0, 1, 0], text=list("zabz"))
    edge, zero = (buf.get(1, view=Window(5, pad=True, before=2, fill=fill)) for fill in ("edge", "zero"))
    assert edge["x"].tolist() == [1, 1, 1, 2, 2] and edge.step_ids.tolist() == [-1, -1, 1, 2, -1]
    assert zero["x"].tolist() == [0, 0, 1, 2, 0] and zero["text"].tolist() == ["", "", "a", "b", ""]
    assert buf.get(2, view=Window(5, pad=True), out=edge) is edge and edge["x"].tolist() == [2] * 5


@pytest.mark.parametrize("prioritized", [False, True])
def test_rare_windows_are_found_without_a_scan_each_call(path, prioritized, monkeypatch):
    buf = ReplayBuffer(path, seed=0)
    buf.extend(done=~np.isin(np.arange(300_000), range(1000, 1009)))
    options = {"view": Window(8), "selector": Prioritized(buf) if prioritized else None}
    assert_frequencies(buf.sample(900, **options).ids, dict.fromkeys(range(1000, 1003), 1))
    buf.extend(done=np.zeros(8, bool))
    columns, rows = buf._store.reader.columns, []
    take, take_range = columns.take, columns.take_range
    monkeypatch.setattr(columns, "take", lambda names, ids, out: (rows.append(ids.size), take(names, ids, out))[1])
    monkeypatch.setattr(columns, "take_range", lambda n, lo, hi, out: (rows.append(hi - lo), take_range(n, lo, hi))[1])
    assert set(buf.sample(64, **options).ids) == {1000, 1001, 1002, 300_000} and sum(rows) < 5000


@pytest.mark.parametrize("flag", ["truncated", "terminated"])
def test_n_step_at_an_episode_end(path, flag):
    buf, flags = ReplayBuffer(path), {"truncated": [0] * 4, "terminated": [0] * 4, flag: [0, 0, 1, 0]}
    buf.extend(obs=[10, 11, 12, 20], next_obs=[11, 12, 13, 21], reward=[1, 2, 4, np.nan], **flags)
    step = buf.get(1, view=NStep(3, gamma=0.5))
    assert (step["obs"], step["reward"], step["next_obs"], step[flag]) == (11, 4, 13, 1)
    assert step.discount == (0.25 if flag == "truncated" else 0)


def test_n_step_needs_to_know_its_fields(path):
    buf = ReplayBuffer(path, ends=["over"])
    buf.extend(s=[0, 1], s2=[1, 2], r=[[1, 10], [2, 20]], over=[0, 1], dead=[0, 1])
    options = {}
    for argument, value in [("reward", "r"), ("last", "s2"), ("terminal", "dead")]:
        with pytest.raises(SchemaError, match=f"{argument}="):
            buf.sample(1, view=NStep(2, **options))
        options[argument] = value
    step = buf.get(0, view=NStep(2, 0.5, **options))
    assert (step["s"], step["s2"], step["r"].tolist(), step["over"], step.discount) == (0, 2, [2, 20], 1, 0)


def test_done_is_no_termination_where_truncated_is_set(path):
    buf = ReplayBuffer(path)
    buf.extend(next_obs=[1, 2], reward=[1, 1], done=[1, 1], truncated=[0, 1])
    assert buf.get([0, 1], view=NStep(2, 0.5), fields="reward").discount.tolist() == [0, 0.5]


def goal_store(path, lengths):
    """Environment `k` achieves the goal 1000 k + t at its step t, and wants -1."""
    buf = ReplayBuffer(path, seed=0)
    vector, lengths = buf.vector_writer(len(lengths)), np.array(lengths)
    for t in range(lengths.max()):
        obs, next_obs = (
            {
                "achieved_goal": 1000.0 * np.arange(len(lengths))[:, None] + at,
                "desired_goal": -np.ones((len(lengths), 1)),
            }
            for at in (t, t + 1)
        )
        flags = {"terminated": np.zeros(len(lengths), bool), "truncated": t == lengths - 1}
        vector.add(
            obs=obs, next_obs=next_obs, reward=-2.0 + 0 * lengths, info={"cost": lengths}, **flags, where=t < lengths
        )
    return buf


def reached(achieved, desired, info):
    assert len(info["cost"]) == len(achieved)
    return (achieved == desired).all(axis=-1)


def test_hindsight(path):
    buf = goal_store(path, [150, 4])
    view = Hindsight(lambda *goals: reached(*goals) - 1.0, probability=0.75, compute_terminated=reached)
    for start, later in [(10, range(7, 151)), (3, range(1002, 1005))]:
        batch = buf.get([start] * 8000, view=view)
        goals, changed = batch["obs"]["desired_goal"][:, 0], batch.relabelled
        assert_frequencies(changed, {False: 1, True: 3})
        assert_frequencies(goals[changed], dict.fromkeys(later, 1))
        assert (goals == batch["next_obs"]["desired_goal"][:, 0]).all() and (goals[~changed] == -1).all()
        assert (batch["reward"] == np.where(changed, (goals == later[0]) - 1, -2)).all()
        assert (batch["terminated"] == (goals == later[0])).all()
    final = buf.get(buf.ids, view=Hindsight(reached, "final", 1))
    assert (final["obs"]["desired_goal"] == np.where(final["obs"]["achieved_goal"] < 1000, 150, 1004)).all()
    assert (buf.get(buf.ids)["obs"]["desired_goal"] == -1).all()
    with pytest.raises(SchemaError, match="(?s)'reward' got the shape.*came from compute_reward"):
        buf.sample(8, view=Hindsight(lambda *_: 0.0, probability=1))
    with pytest.raises(SchemaError, match="state/desired_goal"):
        buf.sample(8, view=Hindsight(reached, obs="state"))


def test_hindsight_finds_the_usual_names(path):
    goals = {"achieved_goal": np.arange(3.0), "desired_goal": -np.ones(3)}
    buf = ReplayBuffer(path)
    buf.extend(obs=goals, next_obs=goals, rewards=-np.ones(3), terminals=[False] * 3, timeouts=[False, False, True])
    view = Hindsight(lambda a, b, _: (a == b) - 1.0, "final", 1, compute_terminated=lambda a, b, _: a == b)
    batch = buf.get(buf.ids, view=view)
    assert batch["rewards"].tolist() == [-1, -1, 0] and batch["terminals"].tolist() == [False, False, True]


def test_a_restart_never_glues_episodes(path):
    with ReplayBuffer(path) as buf:
        assert all(len(column) == 0 for column in buf.episodes().values())
        buf.extend(terminated=[0] * 3, truncated=[0] * 3)
        assert ReplayBuffer(path, mode="r").episodes()["end"].tolist() == ["open"]
    buf = ReplayBuffer(path)
    buf.extend(terminated=[0] * 7, truncated=[0] * 6 + [1])
    table = buf.episodes()
    assert table["length"].tolist() == [3, 7] and table["end"].tolist() == ["cut short", "truncated"]
    assert np.isnan(table["return"]).all()
    with pytest.raises(SchemaError, match="reward='score'"):
        buf.episodes(reward="score")


def test_the_episode_table_over_many_blocks(path):
    buf = ReplayBuffer(path, 200_000)
    vector, slow = buf.vector_writer(1000), buf.writer()
    slow.add(reward=1.0, done=False)
    for t in range(220):
        vector.add(reward=np.ones(1000, np.float32), done=(t + np.arange(1000)) % 90 == 0)
    slow.extend(reward=np.ones(70_000, np.float32), done=np.zeros(70_000, bool))
    table = buf.episodes()
    keys, counts = np.unique(buf.links(buf.ids)["episode"], return_counts=True)
    assert (table["first_id"] == keys).all() and (table["length"] == counts).all() and (table["return"] == counts).all()
    assert len(buf.episode(0).ids) == 70_000


def test_what_is_no_view_or_selector_is_named(path):
    buf = ReplayBuffer(path)
    buf.add(x=1)
    for name, value in [("view", Window), ("view", 3), ("selector", Prioritized), ("selector", Window(1))]:
        with pytest.raises(TypeError, match=f"got {name}="):
            buf.sample(1, **{name: value})
    with pytest.raises(KeyError, match="batch.weights"):
        buf.sample(1, selector=Prioritized(buf))["weights"]
