import os

import numpy as np
import pytest

import mmreplay
from mmreplay import Field, Prioritized, ReplayBuffer, Window, copy
from mmreplay.bulk import blocks
from mmreplay.errors import ReplayWarning, SchemaError, StoreExistsError

from ..helpers import SCHEMAS, assert_same, chunk_file, contents, create, flip, numbers, steps
from ..sampling.history import History


@pytest.mark.parametrize("seed", range(len(SCHEMAS)))
def test_a_copy_has_the_same_steps_and_episodes(fast, seed, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 5000)
    history = History(fast / "a", seed, list(SCHEMAS)[seed])
    history.grow(200)
    buf = history.buf
    Prioritized(buf).update(buf.ids, np.arange(len(buf)) + 1)
    buf.attrs["seed"] = seed
    new = mmreplay.copy(buf.path, fast / "b", split=9, schema={"obs": Field(codec="lz4")})
    assert_same(new.get(new.ids), buf.get(buf.ids))
    views = [one.get(one.ids, view=Window(20, pad=True), fields="n")["n"] for one in (buf, new)]
    assert (views[0] == views[1]).all() and "open" not in new.episodes()["end"]
    assert (Prioritized(new).priorities(new.ids) == np.arange(len(buf)) + 1).all()
    assert (new.capacity, new.split, new.schema["obs"].codec, new.attrs["seed"]) == (buf.capacity, 9, "lz4", seed)
    assert new.schema["next_obs"] == buf.schema["next_obs"] and new.verify()


def test_copy_options(tmp_path, path):
    buf = ReplayBuffer(path, 100)
    buf.extend(steps(range(40)))
    with pytest.warns(ReplayWarning, match="lacks the flags"):
        new = mmreplay.copy(
            buf,
            tmp_path / "b",
            capacity=None,
            fields=["n", "info"],
            rename={"info": "more"},
            derive={"twice": lambda batch: 2 * batch["reward"]},
            episodes=lambda table: table["return"] > 200,
        )
    assert list(new.schema) == ["n", "more/half", "twice"] and new.capacity is None
    assert new.get(new.ids)["twice"].tolist() == list(range(44, 80, 2)) and new.episodes()["length"].tolist() == [11, 7]
    assert numbers(mmreplay.copy(buf, tmp_path / "c", episodes=[11], capacity=4)) == [18, 19, 20, 21]
    before = sorted(os.listdir(tmp_path))
    for options, error in [
        ({"episodes": [3]}, ValueError),
        ({"rename": {"n": "reward"}}, SchemaError),
        ({"schema": {"reward": Field(dtype="bool")}}, SchemaError),
        ({"derive": {"x": lambda batch: 1 / 0}}, ZeroDivisionError),
    ]:
        with pytest.raises(error):
            mmreplay.copy(buf, tmp_path / "d", **options)
    with pytest.raises(StoreExistsError):
        mmreplay.copy(buf, tmp_path / "c")
    assert sorted(os.listdir(tmp_path)) == before


def test_merge(tmp_path):
    for name, encoding, some in [("a", "raw", range(5)), ("b", "pooled", range(5, 8)), ("empty", "raw", [])]:
        with create(tmp_path / name, encoding, capacity=5) as buf:
            buf.extend(steps(some))
    both = mmreplay.merge([tmp_path / name for name in ("empty", "a", "b")], tmp_path / "both")
    assert numbers(both) == list(range(8)) and both.episodes()["length"].tolist() == [5, 3]
    with ReplayBuffer(tmp_path / "c") as other:
        other.add(n=8, reward=np.float64(1))
    with pytest.raises(SchemaError, match="'reward' is.*float64.*float32"):
        mmreplay.merge([both, other.path], tmp_path / "d", fields=["n", "reward"])
    with pytest.warns(ReplayWarning, match="lacks the flags"):
        assert len(mmreplay.merge([both, other.path], tmp_path / "d", fields="n")) == 9


@pytest.mark.parametrize("field", ["reward", "_mmreplay/links"])
def test_salvage(path, encoding, field):
    with create(path, encoding, split=10) as buf:
        for n in range(70):
            buf.add(steps(n, encoding))
    chunk_file(path, field, 1).unlink()
    flip(chunk_file(path, "n", 4), 8 * 6)
    before = contents(path)
    new = mmreplay.copy(path, path.with_name("sound"), salvage=True)
    assert numbers(new, encoding) == [*range(22, 44), *range(55, 70)] and contents(path) == before
    account = new.attrs["salvage"]
    assert (account["episodes_left_out"], account["steps_left_out"]) == ([0, 11, 44], 33)
    assert "ids 10-19" in account["damage"][0]


def test_a_copy_can_drop_an_axis_of_length_one(path):
    buf = ReplayBuffer(path)
    buf.add(x=[7], y=[1, 2])
    assert mmreplay.copy(buf, path.with_name("b"), schema={"x": Field(shape=())}).get([0])["x"].tolist() == [7]
    with pytest.raises(SchemaError, match="'y' got the shape"):
        mmreplay.copy(buf, path.with_name("c"), schema={"y": Field(shape=())})


def test_a_window_across_episodes_stays_within_one_writer_in_a_copy(path, tmp_path):
    buf, view = ReplayBuffer(path), Window(3, pad=True, across_episodes=True)
    envs = buf.vector_writer(2)
    for t in range(6):  # environment 1 pauses after its first episode, until that of environment 0 has ended
        envs.add(env=[0, 1], terminated=[t == 1, t == 0], where=[True, t not in (1, 2)])
    with copy(buf, tmp_path / "copy") as copied:
        assert copied.get([0, 1], view=view)["env"].tolist() == [[0, 0, 0], [1, 1, 1]]


def test_a_salvage_can_mend_the_ends_too(path, tmp_path):
    buf = ReplayBuffer(path)
    buf.extend(terminated=[False, True, False, True], over=[False, False, False, True])
    with copy(buf, tmp_path / "copy", salvage=True, ends="over") as copied:
        assert copied.episodes()["length"].tolist() == [4]


def test_a_copy_that_loses_a_flag_warns(path, tmp_path):
    buf = ReplayBuffer(path)
    buf.extend(obs=[0, 1], terminated=[False, True], truncated=[False, False])
    with pytest.warns(ReplayWarning, match=r"lacks the flags \['terminated'\].*fields="):
        copy(buf, tmp_path / "a", fields=["obs", "truncated"]).close()
    with copy(buf, tmp_path / "b", fields="obs", ends=[]) as copied:
        assert copied.episodes()["end"].tolist() == ["cut short"]
    with pytest.warns(ReplayWarning, match="lacks the flags .* of .*/store"):
        mmreplay.merge([tmp_path / "b", buf], tmp_path / "c", fields="obs").close()
