import json
import os
import shutil
import threading

import numpy as np
import pytest

from mmreplay import ReplayBuffer, copy, errors, export_dataset, import_dataset, merge
from mmreplay.store import labelling
from mmreplay.store.store import Store

from ..helpers import contents, finish, flip, in_child, start, until


def filled(path, count=4, length=5, **options):
    buf = ReplayBuffer(path, **options)
    t = np.arange(count * length)
    buf.extend(n=t, reward=np.ones(len(t)), terminated=t % length == length - 1)
    return buf


def label_file(path):
    (file,) = (path / "_mmreplay/control").glob("labels.*")
    return file


def test_labels_go_to_the_latest_episode_and_keep_its_end(path):
    buf = ReplayBuffer(path)
    writer = buf.writer()
    for flags in ((True, False), (False, True), (False, False)):
        writer.add(terminated=flags[0], truncated=flags[1])
        writer.end_episode(success=flags[0], task="fold")
    writer.add(terminated=False, truncated=False)
    writer.end_episode()
    buf.add(terminated=False, truncated=False)
    buf.end_episode(score=3)
    buf.add(terminated=False, truncated=False)
    table = ReplayBuffer(path, mode="r").episodes()
    assert table["end"].tolist() == ["terminated", "truncated", "finished", "cut short", "finished", "open"]
    assert table["success"].tolist() == [True] + [False] * 5 and table["task"].tolist() == ["fold"] * 3 + [""] * 3
    np.testing.assert_array_equal(table["score"], [np.nan] * 4 + [3, np.nan])
    assert buf.labels == {"success": "bool", "task": "text", "score": "number"}
    assert buf.episodes_frame().query("task == 'fold'").shape[0] == 3


def test_a_vector_takes_one_value_or_one_for_each(path):
    buf = ReplayBuffer(path)
    writer = buf.vector_writer(3)
    writer.add(x=[0, 1, 2], where=[True, False, True])
    with pytest.raises(errors.NotEnoughStepsError, match="environment 1 has no episode"):
        writer.end_episode(success=True)
    writer.end_episode([True, False, True], success=np.array([True, True, False]), task=["a", None, "c"], level=2)
    writer.end_episode([False] * 3, success="is not looked at")
    table = buf.episodes()
    assert [table[name].tolist() for name in ("success", "task", "level")] == [[True, False], ["a", "c"], [2, 2]]
    with pytest.raises(errors.SchemaError, match=r"'success' got the shape \(2,\), expected a single value or \(3,\)"):
        writer.end_episode([True, False, True], success=[True, False])


def test_values_come_back_exactly(path):
    buf = filled(path, 6)
    texts = ["", "nul\0", "é" * 8, "x" * 17, "\x1b[31m<b>", "y" * 65_536]
    numbers = [0, -0.0, np.inf, 2**53, np.float32(0.1), np.nan]
    buf.label(np.arange(6) * 5, text=texts, number=numbers, flag=[np.True_, False] * 3, self=np.str_("a"))
    buf.label([0, 0], text=["first", "last"])
    buf.close()
    table = ReplayBuffer(path, mode="r").episodes()
    assert table["text"].tolist() == ["last", *texts[1:]] and table["flag"].tolist() == [True, False] * 3
    assert table["number"].tobytes() == np.array(numbers, float).tobytes() and set(table["self"]) == {"a"}


@pytest.mark.parametrize(
    ("ids", "labels", "error", "message"),
    [
        (0, {"length": 3}, errors.SchemaError, "label named 'length'"),
        (0, {"where": 3}, errors.SchemaError, "label named 'where'"),
        (0, {"a/b": 3}, errors.SchemaError, "'a/b', expected a name with no slash"),
        (0, {"new": 1, "success": 1.0}, errors.SchemaError, "'success' got 1.0, expected the type bool"),
        (0, {"hidden": "yes"}, errors.SchemaError, "'hidden' got 'yes', expected the type bool"),
        (0, {"new": None}, errors.SchemaError, "'new' got None"),
        (0, {"new": b"x"}, errors.SchemaError, "'new' got .*expected a bool, a real number or a str"),
        (0, {"new": 1j}, errors.SchemaError, "expected a bool, a real number or a str"),
        (0, {"new": 2**53 + 1}, errors.SchemaError, "pass it as a str"),
        (0, {"new": 2**70}, errors.SchemaError, "pass it as a str"),
        (0, {"new": "x" * 65_537}, errors.SchemaError, "at most 65,536"),
        (0, {"new": "\ud800"}, errors.SchemaError, "valid Unicode"),
        ([0, 5], {"new": [1, "a"]}, errors.SchemaError, "both 1 and 'a'"),
        ([0, 5], {"new": [1, True]}, errors.SchemaError, "both 1 and True"),
        ([0, 5], {"new": [1, 2, 3]}, errors.SchemaError, r"shape \(3,\)"),
        ([0, 7], {"new": 1}, errors.SchemaError, "id 7, which starts no episode .* episode 5"),
        (20, {"new": 1}, errors.NotLiveError, "id 20 has not been given out"),
        (-1, {"new": 1}, errors.NotLiveError, "id -1 has not been given out"),
        ([True, False], {"new": 1}, TypeError, "expected integers"),
        (0, {}, TypeError, "got no labels"),
        (0, {f"n{at}": 1 for at in range(256)}, errors.SchemaError, "limit of 256"),
    ],
)
def test_a_wrong_label_changes_nothing(path, ids, labels, error, message):
    buf = filled(path)
    buf.label(0, success=True)
    buf.flush()
    before = contents(path, but="live")
    with pytest.raises(error, match=message):
        buf.label(ids, **labels)
    buf.flush()
    assert contents(path, but="live") == before


def test_a_wrong_label_leaves_the_episode_open(path):
    buf = ReplayBuffer(path)
    with pytest.raises(errors.NotEnoughStepsError, match="this writer has no episode"):
        buf.end_episode(success=True)
    buf.add(x=0)
    with pytest.raises(errors.SchemaError):
        buf.end_episode(time=3)
    buf.add(x=1)
    assert buf.episodes()["length"].tolist() == [2] and not buf.labels
    assert json.loads((path / "_mmreplay/control/meta.json").read_text())["format"] == 1
    with pytest.raises(errors.ReadOnlyError):
        ReplayBuffer(path, mode="r").label(0, success=True)


def test_another_process_sees_a_label_in_its_next_call_and_after_a_kill(path):
    def label(first_id, value):
        own = ReplayBuffer(path)
        own.label(first_id, score=value)
        os._exit(0)

    buf, reader = filled(path), ReplayBuffer(path, mode="r")
    for value in range(3):
        in_child(label, 5, value)
        assert reader.episodes()["score"][1] == buf.episodes()["score"][1] == value
    buf.close()
    in_child(label, 10, 7)
    assert reader.episodes()["score"][1:3].tolist() == [2, 7]
    with pytest.raises(errors.SchemaError, match="expected the type number"):
        ReplayBuffer(path).label(0, score="high")


def test_the_background_thread_commits_labels_alone(path):
    buf = filled(path)
    buf.label(0, success=True)
    meta = path / "_mmreplay/control/meta.json"
    until(lambda: json.loads(meta.read_text())["labels"]["rows"] == 2)


def test_a_label_goes_with_a_lost_tail(path):
    def write():
        Store.start_background = lambda self: None
        buf = filled(path, 2)
        buf.label(0, task="flushed")
        buf.flush()
        buf.add(n=0, reward=0, terminated=False)
        buf.label(5, task="in the tail")
        for task in ("lost with its last step", "lost with its episode"):
            buf.add(n=1, reward=0, terminated=False)
            buf.end_episode(task=task)
        os._exit(0)

    in_child(write)
    flip(path / "n/c.0", 11 * 8)
    expected = ["flushed", "in the tail", ""]
    assert ReplayBuffer(path, mode="r").episodes()["task"].tolist() == expected
    with ReplayBuffer(path) as buf:
        buf.extend(n=[0, 0], reward=[0, 0], terminated=[True, True])
    (path / "_mmreplay/control/live").unlink()  # no cursor bounds the tail
    table = ReplayBuffer(path).episodes()
    assert table["task"].tolist() == [*expected, "", ""] and table["end"][2] == "cut short"


@pytest.mark.parametrize("read_only", [False, True])
def test_restore_brings_back_the_labels_of_the_snapshot(path, tmp_path, read_only):
    buf, reader = filled(path, 2), ReplayBuffer(path, mode="r")
    buf.snapshot(tmp_path / "none")
    buf.label(0, task="old")
    (reader if read_only else buf).snapshot(tmp_path / "old")
    buf.add(n=0, reward=0, terminated=True)
    buf.label([0, 10], task="new", hidden=True)
    buf.restore(tmp_path / "old")
    with pytest.raises(errors.NotEnoughStepsError):
        buf.end_episode(task="of no episode")
    buf.add(n=0, reward=0, terminated=True)
    assert reader.episodes()["task"].tolist() == ["old", "", ""] and reader.labels == {"task": "text"}
    buf.restore(tmp_path / "none")
    buf.label(5, task=1)
    assert np.isnan(reader.episodes()["task"]).tolist() == [True, False] and reader.verify() == 10


def test_a_snapshot_with_labels_of_its_own_is_not_overwritten(path, tmp_path):
    buf = filled(path)
    buf.label(0, success=True)
    buf.snapshot(tmp_path / "saved")
    with ReplayBuffer(tmp_path / "saved") as saved:
        saved.label(5, success=True)
    assert buf.episodes()["success"].sum() == 1
    with pytest.raises(errors.StoreExistsError):
        buf.snapshot(tmp_path / "saved")


def test_a_copy_made_of_hard_links_has_its_own_log(path, tmp_path):
    with filled(path, history=True) as buf:
        buf.label(0, score=0)
    shutil.copytree(path, tmp_path / "linked", copy_function=os.link)
    for score, folder in enumerate((path, tmp_path / "linked"), 1):
        with ReplayBuffer(folder) as buf:
            buf.add(n=0, reward=score, terminated=True)
            buf.end_episode(score=score)
    table = (buf := ReplayBuffer(path, mode="r")).episodes(history=True)
    assert (table["score"][-1], table["return"][-1], buf.verify()) == (1, 1, 21)


def test_labels_expire_with_their_episodes_and_their_room_is_freed(fast):
    buf, reader = ReplayBuffer(fast / "store", 50, 25), ReplayBuffer(fast / "store", mode="r")
    slow = buf.writer()
    slow.add(x=0)
    buf.label(0, note="still going")
    for n in range(4000):
        buf.add(x=n)
        buf.end_episode(note=f"episode {n}")
        if n % 20 == 0:
            slow.add(x=0)
        if n % 500 == 499:
            buf.flush()
            table = reader.episodes()
            assert table["note"][[0, -1]].tolist() == ["still going", f"episode {n}"] and table["expired"][0]
            assert table["end"].tolist() == ["open"] + ["finished"] * (len(table["end"]) - 1)
    assert label_file(buf.path).stat().st_size < 110_000 and buf.verify() == 50


def test_labels_are_read_and_written_while_their_file_is_rewritten(fast, monkeypatch):
    monkeypatch.setattr(labelling, "_LEAST_ROWS", 8)
    buf = filled(fast / "store", 3)
    buf.label([0, 5, 10], count=0)

    def count_up(first_id):
        with ReplayBuffer(buf.path) as own:
            for count in range(1, 301):
                own.label(first_id, count=count)
                assert own.episodes()["count"][first_id // 5] == count
                if count % 10 == 0:
                    own.flush()

    writers, seen = [start(count_up, first_id) for first_id in (0, 5)], np.zeros(3)
    while any(process.is_alive() for process in writers):
        counts = buf.episodes()["count"]
        assert (counts >= seen).all() and buf.verify() == 15
        seen = counts
    finish(*writers)
    assert buf.episodes()["count"].tolist() == [300, 300, 0] and int(label_file(buf.path).suffix[1:]) > 10


def test_threads_that_declare_labels_at_once_keep_them_apart(path):
    buf = filled(path)
    threads = [threading.Thread(target=buf.label, args=[5], kwargs={f"n{at}": at}) for at in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [buf.episodes()[f"n{at}"][1] for at in range(8)] == list(range(8))


def test_damage_to_the_labels_is_found_and_does_not_spread(path, tmp_path):
    with filled(path) as buf:
        buf.label([0, 5], score=[1, 2])
    flip(label_file(path), 20)
    buf = ReplayBuffer(path)
    for call in (buf.verify, lambda: buf.snapshot(tmp_path / "saved")):
        with pytest.raises(errors.DamageError, match="the labels: .*labels.0 does not match its checksum"):
            call()
    for _ in range(3):
        buf.label(np.zeros(1000, int), score=3)
        buf.flush()  # a rewrite would give the damage a new checksum
    with pytest.warns(errors.ReplayWarning, match="leaves out the damaged labels.*hidden are visible"):
        saved = copy(buf, tmp_path / "salvaged", salvage=True)
    assert len(saved) == 20 and not saved.labels and "the labels" in saved.attrs["salvage"]["damage"][0]
    label_file(path).unlink()
    with pytest.raises(errors.DamageError, match="labels.0 is missing"):
        buf.episodes()
    assert len(buf.sample(4).ids) == 4


@pytest.mark.parametrize("cut", [1, 24, 40, None])
def test_a_short_or_missing_file_takes_no_label_until_it_is_back(path, cut):
    with filled(path) as buf:
        buf.label([0, 5], score=[1, 2])
    whole = (file := label_file(path)).read_bytes()
    left = whole[:-cut] if cut else None
    file.unlink()
    if left:
        file.write_bytes(left)
    with ReplayBuffer(path) as buf:
        with pytest.raises(errors.DamageError, match=f"labels.0 is {'short' if cut else 'missing'}"):
            buf.label(10, score=3)
        assert (file.read_bytes() if file.exists() else None) == left
        file.write_bytes(whole)
        buf.label(15, score=4)
        np.testing.assert_equal(buf.episodes()["score"], [1, 2, np.nan, 4])
        assert buf.verify() == 20


def test_hidden_episodes_keep_their_ids_and_leave_everything_else(path, tmp_path):
    buf = filled(path)
    buf.add(n=20, reward=np.nan, terminated=False)
    buf.end_episode(hidden=True)
    buf.label([0, 10], hidden=[True, False], task="a")
    visible = list(range(5, 20))
    assert len(buf) == 21 and buf.get(0)["n"] == 0 and buf.episode(20).ids.tolist() == [20]
    assert buf.episodes()["first_id"].tolist() == [5, 10, 15]
    assert buf.episodes(hidden=True)["hidden"].tolist() == [True, False, False, False, True]
    assert sorted(buf.sample(15, replace=False)["n"].tolist()) == visible
    assert (buf.stats()["n"].min, buf.stats()["n"].steps, buf.stats()["reward"].nan_count) == (5, 15, 0)
    assert buf.to_arrow().read_all()["id"].to_pylist() == visible
    made = [copy(buf, tmp_path / "copy"), copy(buf, tmp_path / "salvaged", salvage=True)]
    made.append(import_dataset(export_dataset(buf, tmp_path / "out.npz"), tmp_path / "imported"))
    assert [one.get(one.ids)["n"].tolist() for one in made] == [visible] * 3
    buf.snapshot(tmp_path / "saved")
    assert len(ReplayBuffer(tmp_path / "saved", mode="r").episodes(hidden=True)["end"]) == 5
    buf.label([5, 10, 15], hidden=True)
    with pytest.raises(errors.NotEnoughStepsError, match="all of its 21 steps are hidden"):
        buf.sample(1)
    buf.label(0, hidden=False)
    assert set(buf.sample(100)["n"].tolist()) == set(range(5))


@pytest.mark.parametrize("capacity", [None, 3])
def test_copy_and_merge_move_labels_to_the_new_ids(path, tmp_path, capacity):
    buf = ReplayBuffer(path, 13)
    writer = buf.vector_writer(2)
    for t in range(9):
        writer.add(n=[t, 100 + t], done=[False, False])
        ends = np.array([t % 3 == 2, t % 4 == 3])
        writer.end_episode(ends, last=[t, 100 + t], task=["left", "right"])
    copied = copy(buf, tmp_path / "copy", capacity=capacity)
    other = ReplayBuffer(tmp_path / "other")
    other.add(n=7, done=True)
    other.end_episode(last=7, success=True)
    merged = merge([other, buf.subset(lambda table: table["task"] == "right")], tmp_path / "merged")
    for one in (copied, merged):
        table = one.episodes()
        labelled = ~np.isnan(table["last"])
        assert (one.get(table["last_id"])["n"] == table["last"])[labelled].all() and labelled.sum() >= 2
        assert set(table["end"][labelled]) <= {"finished", "terminated"} and "finished" not in table["end"][~labelled]
    assert merged.episodes()["task"].tolist() == ["", "right", "right"]
    other.label(0, task=1)
    with pytest.raises(errors.SchemaError, match="label 'task' has the type text in .* but number in"):
        merge([other, buf], tmp_path / "refused")


@pytest.mark.parametrize("name", ["Hidden", "TASK", "task ", "a/b"])
def test_a_name_that_is_probably_a_slip_is_refused(path, name):
    buf = ReplayBuffer(path)
    buf.label(buf.add(reward=1.0), task=True)
    with pytest.raises(errors.SchemaError, match=repr(name)):
        buf.label(0, **{name: True})
    assert buf.labels == {"task": "bool"}


def test_a_copy_does_not_bring_back_an_episode_whose_label_is_damaged(path, tmp_path):
    with ReplayBuffer(path) as buf:
        buf.label(buf.add(reward=1.0), hidden=True)
    flip(path / "_mmreplay/control/labels.0", 8)
    with pytest.raises(errors.DamageError, match="labels"):
        copy(path, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
