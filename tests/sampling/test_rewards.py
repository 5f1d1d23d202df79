"""Rewards of other names and shapes, and the other fields that `NStep` finds by name."""

import numpy as np
import pytest

from mmreplay import Field, NStep, ReplayBuffer, copy
from mmreplay.errors import ReplayWarning, SchemaError

T = np.arange(40.0)
DONE = T % 20 == 19


@pytest.fixture(params=["one stream", "interleaved"])
def make(request, path):
    def make(**fields):
        buf = ReplayBuffer(path)
        envs = np.zeros(40, int) if request.param == "one stream" else np.arange(40) % 2
        done = DONE if request.param == "one stream" else T >= 38
        buf.vector_writer(2).extend({"next_obs": T, "done": done, **fields}, envs)
        return buf, [buf.episode(first).ids for first in buf.episodes()["first_id"]]

    return make


@pytest.mark.parametrize("name", ["rewards", "rew", "Reward", "next/reward"])
def test_a_reward_of_another_name(make, name):
    buf, episodes = make(**{name: T})
    assert buf.episodes()["return"].tolist() == [ids.sum() for ids in episodes]
    batch = buf.get(0, view=NStep(3, 1))
    assert (batch["next"]["reward"] if "/" in name else batch[name]) == episodes[0][:3].sum()


def test_an_array_of_rewards_gives_returns_a_second_axis(make):
    buf, episodes = make(reward=np.stack([np.ones(40), -T], axis=1))
    sums = [-ids.sum() for ids in episodes]
    assert buf.episodes()["return"].tolist() == [[20, one] for one in sums]
    frame = buf.episodes_frame()
    assert frame["return/1"].tolist() == sums and frame["return"].tolist() == [20 + one for one in sums]
    assert buf.get(0, view=NStep(3, 1))["reward"].tolist() == [3, -episodes[0][:3].sum()]


@pytest.mark.parametrize("n", [3, 1000])
def test_a_group_of_rewards_gives_a_column_and_a_sum_for_each(make, n):
    buf, episodes = make(reward={"red": np.ones(40), "blue": T})
    buf.extend(next_obs=np.zeros(300), done=np.ones(300, bool), reward=dict.fromkeys(["red", "blue"], np.zeros(300)))
    table = {name: column[:2].tolist() for name, column in buf.episodes().items()}
    assert table["return/red"] == [20, 20] and table["return/blue"] == [ids.sum() for ids in episodes]
    assert table["return"] == [20 + ids.sum() for ids in episodes]
    assert buf.get(0, view=NStep(n, 1))["reward"] == {"red": min(n, 20), "blue": episodes[0][:n].sum()}
    assert buf.get(0, view=NStep(n, 1), fields="reward/red")["reward"] == {"red": min(n, 20)}


def test_returns_with_a_second_axis_over_many_blocks_and_an_expired_start(path):
    buf = ReplayBuffer(path, capacity=150_000)
    buf.extend(reward=np.tile([1.0, 2.0], (160_000, 1)), done=np.arange(160_000) % 100_000 == 99_999)
    assert buf.episodes()["return"].tolist() == [[90_000, 180_000], [60_000, 120_000]]


def test_every_value_from_after_the_action_comes_from_the_last_step(make):
    late = dict.fromkeys(["mask_next", "obs_tp1", "new_obs", "not_done", "mask"], T)
    buf, episodes = make(reward=T, action_mask=T, nextdoor=T, **late)
    with pytest.warns(ReplayWarning, match="takes every end"):  # for the masks beside `done`
        batch = buf.get(0, view=NStep(3))
    assert {name for name in batch if batch[name] == episodes[0][2]} == {"next_obs", *late}


@pytest.mark.parametrize(
    ("step", "name"),
    [({"reward": np.clip(0, -1, 1)}, "reward"), ({"rewards": 0}, "rewards"), ({"reward": {"red": 0}}, "reward/red")],
)
def test_a_first_reward_that_is_an_integer_warns_and_the_refusal_says_what_mends_it(path, step, name):
    buf = ReplayBuffer(path)
    with pytest.warns(ReplayWarning, match=rf"'{name}'.*int64.*Field\(dtype=\"float32\"\)"):
        buf.add(step)
    buf.add(step)
    with pytest.raises(SchemaError, match=r"0\.5.*schema=(.*) in a new store.*`copy`") as caught:
        buf.add({name: 0.5})
    schema = eval(str(caught.value).partition("schema=")[2].partition(" in a new")[0], {"Field": Field})
    assert copy(buf, path.with_name("mended"), schema=schema).add({name: 0.5}) == 2


def test_several_rewards_must_be_a_group():
    with pytest.raises(TypeError, match="expected one name.*in a group"):
        NStep(3, reward=["reward", "cost"])
