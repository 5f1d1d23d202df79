import json
import os
import time

import numpy as np
import pytest

from mmreplay import Field, ReplayBuffer, copy, errors, merge
from mmreplay.store.log import history
from mmreplay.store.store import Store

from ..helpers import flip, in_child

COLUMNS = ("first_id", "last_id", "length", "return", "end")


def play(buffers, num_envs, count, seed=0, chance=0.05):
    """The same steps for each buffer. An environment's reward is its number."""
    rng, writers = np.random.default_rng(seed), [buf.vector_writer(num_envs) for buf in buffers]
    for _ in range(count):
        flags = rng.random((3, num_envs)) < chance / 3
        for writer in writers:
            writer.add(reward=np.arange(num_envs, dtype=np.float32), terminated=flags[0], truncated=flags[1])
            writer.end_episode(flags[2])
    return writers


def assert_same_episodes(got, expected, columns=COLUMNS):
    for name in columns:
        np.testing.assert_array_equal(got[name], expected[name], name, strict=True)


@pytest.mark.parametrize(("num_envs", "capacity", "block"), [(1024, 51_200, 1 << 18), (7, 20, 16), (64, 16, 100)])
def test_it_has_what_a_store_with_no_limit_has(fast, monkeypatch, num_envs, capacity, block):
    monkeypatch.setattr(history, "_BLOCK_VALUES", block)
    ring, full = ReplayBuffer(fast / "ring", capacity, history=True), ReplayBuffer(fast / "full")
    began = time.time()
    play([ring, full], num_envs, 200)
    for buf in (ring, full):
        buf.close()
    for mode in "ra":
        table = ReplayBuffer(ring.path, mode=mode).episodes(history=True)
        assert_same_episodes(table, ReplayBuffer(full.path, mode="r").episodes())
        assert (table["return"] == table["stream"] * table["length"]).all() and table["whole"].all()
        assert (table["expired"] == (table["first_id"] < 200 * num_envs - capacity)).all()
        assert (began <= table["time"]).all() and (table["time"] <= time.time()).all()
    assert (ring.path / "_mmreplay/control/history").stat().st_size == 56 * len(table["end"])


def test_a_stream_keeps_its_number_over_a_long_pause(fast):
    buf = ReplayBuffer(fast / "store", 10, history=True)
    ended, paused = buf.writer(), buf.writer()
    ended.add(reward=1.0, done=True)
    paused.add(reward=2.0, done=False)
    buf.extend(reward=np.zeros(50_000), done=np.ones(50_000, bool))
    buf.flush()
    assert buf.episodes(history=True)["end"][1] == "open" and np.isnan(buf.episodes(history=True)["time"][1])
    ended.add(reward=1.0, done=True)
    paused.add(reward=2.0, done=True)
    table = buf.episodes(history=True)
    assert table["stream"][[0, 1, 2, -2, -1]].tolist() == [0, 1, 2, 2, 0] and table["return"][1] == 4


def test_it_begins_with_the_live_steps_and_stays_on(path):
    buf, reader = ReplayBuffer(path, 7), ReplayBuffer(path, mode="r")
    buf.extend(reward=np.ones(12), done=np.arange(12) % 4 == 3)
    with pytest.raises(errors.SchemaError, match="keeps no history"):
        reader.episodes(history=True)
    with pytest.raises(errors.SchemaError, match='mode="r" cannot start one'):
        ReplayBuffer(path, mode="r", history=True)
    buf.flush()
    ReplayBuffer(path, history=True).close()
    buf.extend(reward=np.ones(20), done=np.arange(20) == 19)
    buf.clear()
    table = reader.episodes(history=True)
    assert (table["length"].tolist(), table["whole"].tolist()) == ([3, 4, 20], [False, True, True])
    assert np.isnan(table["time"]).tolist() == [True, True, False] and ReplayBuffer(path).history
    assert json.loads((path / "_mmreplay/control/meta.json").read_text())["requires"] == ["history"]
    with pytest.raises(errors.SchemaError, match="keeps one, for good"):
        ReplayBuffer(path, history=False)
    with pytest.raises(errors.SchemaError, match="has the sums of 'reward'"):
        reader.episodes(history=True, reward="done")


def test_the_time_of_a_killed_writers_episodes_is_that_of_its_death(path):
    def write():
        Store.start_background = lambda self: None
        buf = ReplayBuffer(path, history=True)
        buf.extend(reward=[1.0, 1.0], done=[True, False])
        os._exit(0)

    in_child(write)
    (presence,) = (path / "_mmreplay/control").glob("writer.*")
    os.utime(presence, (1e9, 1e9))
    for mode in "ra":
        table = ReplayBuffer(path, mode=mode).episodes(history=True)
        assert table["time"].tolist() == [1e9, 1e9] and table["end"].tolist() == ["terminated", "cut short"]


@pytest.mark.parametrize(
    ("rewards", "schema"),
    [
        ({"reward": np.ones((9, 2, 3))}, {}),
        ({"reward": {"red": np.ones(9), "blue": np.ones((9, 2))}}, {}),
        ({"rews": np.ones((9, 1), np.float16)}, {"rews": Field(codec="zstd")}),
        ({"reward": np.ones(9)}, {"reward": Field(pool="p")}),
        ({"reward": ["none"] * 9}, {}),
        ({"x": np.ones(9)}, {}),
    ],
)
def test_any_reward_is_summed_as_in_the_table(path, rewards, schema):
    buf = ReplayBuffer(path, split=4, schema=schema, history=True)
    assert not len(buf.episodes(history=True)["time"])
    for _ in range(2):
        buf.extend(rewards, done=np.arange(9) % 4 == 3)
        buf.flush()
    assert_same_episodes(buf.episodes(history=True), table := buf.episodes(), table)


def test_labels_stay_and_can_be_set_after_their_steps_have_gone(path):
    buf = ReplayBuffer(path, 4, history=True)
    for n in range(1500):
        buf.extend(reward=[1.0, 2.0])
        buf.end_episode(n=n)
    buf.label([0, 2], hidden=[True, False], n=-1)
    buf.flush()
    table = buf.episodes(history=True)
    assert table["n"].tolist() == [-1, *range(2, 1500)] and set(table["end"]) == {"finished"}
    assert buf.subset(lambda table: table["n"] < 3).episodes(history=True)["first_id"].tolist() == [2, 4]
    with pytest.raises(errors.SchemaError, match="id 3, which starts no episode in the history"):
        buf.label(3, n=0)


def test_an_update_of_a_mutable_end_does_not_list_an_episode_twice(path):
    buf = ReplayBuffer(path, schema={"done": Field(mutable=True)}, history=True)
    buf.update(buf.add(reward=1.0, done=False), done=True)
    buf.flush()
    buf.add(reward=1.0, done=True)
    assert_same_episodes(buf.episodes(history=True), buf.episodes())


def test_a_stream_keeps_its_number_after_an_update_of_a_mutable_end(path):
    buf = ReplayBuffer(path, schema={"done": Field(mutable=True)}, history=True)
    envs = buf.vector_writer(2)
    buf.update(envs.add(reward=[1.0, 1.0], done=[False, False])[1], done=True)
    buf.flush()
    for _ in range(2):
        envs.add(reward=[1.0, 1.0], done=[True, True])
    assert buf.episodes(history=True)["stream"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("read_only", [False, True])
def test_snapshot_and_restore_carry_it(path, tmp_path, read_only):
    buf, reader = ReplayBuffer(path, 30, 10, history=True), ReplayBuffer(path, mode="r")
    len(reader)
    writers = play([buf], 3, 100)
    before = buf.episodes(history=True)
    (reader if read_only else buf).snapshot(tmp_path / "saved")
    play([buf], 3, 100, seed=1)
    del writers
    buf.restore(tmp_path / "saved")
    before["end"][before["end"] == "open"] = "cut short"
    for one in (reader, ReplayBuffer(tmp_path / "saved", mode="r")):
        assert_same_episodes(one.episodes(history=True), before, (*COLUMNS, "stream"))
        assert one.verify() == 30


def labelled_run(path, seed):
    with ReplayBuffer(path, 40, history=True) as buf:
        play([buf], 3, 100, seed, chance=0.15)
        table = buf.episodes(history=True)
        buf.label(table["first_id"], tag=np.arange(len(table["end"])) + 1000 * seed)
        buf.label(table["first_id"][[0, -1]], hidden=True)
    return ReplayBuffer(path, mode="r")


def by_tag(table):
    order = np.argsort(table["tag"])
    return {name: column[order] for name, column in table.items()}


def test_a_copy_and_a_merge_carry_it(tmp_path):
    one, two = labelled_run(tmp_path / "one", 1), labelled_run(tmp_path / "two", 2)
    old, same = one.episodes(history=True), ("length", "return", "end", "stream", "time", "tag", "whole", "expired")
    copied = copy(one, tmp_path / "copy", rename={"reward": "rew"})
    again = copy(copied, tmp_path / "again", capacity=5)
    assert_same_episodes(by_tag(copied.episodes(history=True)), old, same)
    assert_same_episodes(by_tag(again.episodes(history=True)), old, same[:-1])
    assert (np.argsort(by_tag(copied.episodes(history=True))["last_id"]) == np.argsort(old["last_id"])).all()
    assert set(copied.episodes()["first_id"]) == {
        first for first in copied.episodes(history=True)["first_id"] if first >= 0
    }
    copied.add(rew=5, terminated=True, truncated=False)
    assert copied.episodes(history=True)["stream"][-1] == 3 and copied.verify()

    plain = ReplayBuffer(tmp_path / "plain")
    plain.add(reward=np.float32(9), terminated=True, truncated=False)
    plain.end_episode(tag=5000)
    table = by_tag(merge([one, two, plain], tmp_path / "merged").episodes(history=True))
    expected = [*old["return"], *two.episodes(history=True)["return"], 9]
    assert (
        table["return"].tolist() == expected and set(table["stream"]) == set(range(7)) and np.isnan(table["time"][-1])
    )
    assert len(set(table["first_id"])) == len(expected)

    some = copy(one, tmp_path / "some", episodes=lambda table: table["tag"] % 2 == 0)
    assert set(some.episodes(history=True)["tag"]) == {tag for tag in one.episodes()["tag"] if tag % 2 == 0}
    scaled = copy(one, tmp_path / "scaled", derive={"reward": lambda batch: batch["reward"] * 2})
    table = scaled.episodes(history=True)
    assert np.isnan(table["return"][table["expired"]]).all()
    assert (table["return"] == 2 * table["stream"] * table["length"])[~table["expired"]].all()


def test_a_copy_of_a_cleared_store_has_its_history_alone(path, tmp_path):
    buf = ReplayBuffer(path, history=True)
    buf.extend(reward=[1.0, 2.0], done=[False, True])
    buf.end_episode(task="a")
    buf.clear()
    copied = copy(buf, tmp_path / "copy")
    assert copied.episodes(history=True)["task"].tolist() == ["a"]
    copied.add(reward=4.0, done=True)
    assert copied.episodes(history=True)["return"].tolist() == [3, 4]


def test_damage_to_it_is_found_and_keeps_no_step_from_being_stored(path, tmp_path):
    with ReplayBuffer(path, history=True) as buf:
        buf.extend(reward=np.ones(4), done=np.ones(4, bool))
    flip(file := path / "_mmreplay/control/history", 30)
    with pytest.raises(errors.DamageError, match="the history: .* does not match its checksum"):
        ReplayBuffer(path, mode="r").verify()
    file.unlink()
    with pytest.warns(errors.ReplayWarning, match="history is missing.*Steps can still be added"):
        buf = ReplayBuffer(path)
    with buf:
        with pytest.raises(errors.DamageError, match="history is missing"):
            buf.episodes(history=True)
        buf.add(reward=1, done=True)
        buf.flush()
        with pytest.raises(errors.DamageError, match="history is short"):
            buf.episodes(history=True)
    with pytest.raises(errors.DamageError, match="history is short.*salvage=True"):
        copy(path, tmp_path / "salvaged")
    with pytest.warns(errors.ReplayWarning, match="leaves out the damaged history"):
        assert len(copy(path, tmp_path / "salvaged", salvage=True).episodes(history=True)["end"]) == 5


def test_a_row_that_is_no_episode_is_refused(path):
    with ReplayBuffer(path, history=True) as buf:
        buf.add(reward=1.0, done=True)
    file = path / "_mmreplay/control/history"
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(errors.DamageError, match="no episode"):
        ReplayBuffer(path, mode="r").episodes(history=True)


@pytest.mark.parametrize("cut", [1, 30, 4 * 56])
def test_a_short_file_is_not_filled_up_with_zeros(path, cut):
    with ReplayBuffer(path, history=True) as buf:
        buf.extend(reward=np.ones(4), done=np.ones(4, bool))
    whole = (file := path / "_mmreplay/control/history").read_bytes()
    file.write_bytes(whole[:-cut])
    with pytest.warns(errors.ReplayWarning, match="history is short"), ReplayBuffer(path) as buf:
        buf.add(reward=1, done=True)
    assert file.read_bytes() == whole[:-cut]
    for data in (whole[:-cut], whole):  # even the whole file lacks the newest episode
        file.write_bytes(data)
        with ReplayBuffer(path, mode="r") as buf:
            assert len(buf) == 5
            for call in (buf.verify, lambda: buf.episodes(history=True)):
                with pytest.raises(errors.DamageError, match="history is short"):
                    call()


def test_damaged_ids_that_are_far_apart_still_give_a_row_for_each_episode(path):
    with ReplayBuffer(path, history=True) as buf:
        buf.vector_writer(3).add(reward=[10.0, 11.0, 12.0], done=np.ones(3, bool))
    rows = np.memmap(path / "_mmreplay/control/history", "<i8").reshape(3, -1)
    rows[:, 0] = [5, -(2**63), 2]  # their differences overflow
    table = ReplayBuffer(path, mode="r").episodes(history=True)
    assert table["first_id"].tolist() == [-(2**63), 2, 5] and table["return"].tolist() == [11, 12, 10]
    assert table["stream"].tolist() == [1, 2, 0] and {len(column) for column in table.values()} == {3}


@pytest.mark.parametrize(
    ("options", "newest"),
    [
        ({}, [(5, 5, True), (5, 5, True)]),
        ({"ends": "game_over"}, [(5, 5, True), (8, 8, False)]),
        ({"fields": "life_lost"}, [(5, -1, True), (5, -1, True)]),
    ],
)
def test_a_copy_has_an_episodes_expired_steps_only_if_it_is_the_same_episode(path, tmp_path, options, newest):
    buf, t = ReplayBuffer(path, 8, history=True, ends="life_lost"), np.arange(20)
    buf.extend(reward=np.ones(20), life_lost=t % 5 == 4, game_over=t % 10 == 9)
    table = copy(buf, tmp_path / "copy", **options).episodes(history=True)
    returns = np.nan_to_num(table["return"], nan=-1)
    assert list(zip(table["length"], returns, table["whole"], strict=True))[-2:] == newest
    assert returns[0] == newest[0][1]


def test_a_copy_has_the_expired_steps_of_an_open_episode(path, tmp_path):
    buf = ReplayBuffer(path, 10, history=True)
    buf.extend(reward=np.ones(25))
    table = copy(buf, tmp_path / "copy").episodes(history=True)
    assert [table[name].tolist() for name in ("length", "return", "whole")] == [[25], [25], [True]]
