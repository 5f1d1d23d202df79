"""Changes in place. test_log_faults.py strikes each of their points."""

import json
import os
import threading

import numpy as np
import pytest
import zarr

from mmreplay import Field, Prioritized, ReplayBuffer, copy, errors
from mmreplay.bulk import blocks

from ..helpers import assert_whole, contents, create, finish, in_child, start, steps, until


def returns_to_go(batch):
    return batch["reward"][::-1].cumsum()[::-1]


def filled(path, **options):
    buf = ReplayBuffer(path, split=4, **options)
    buf.extend(reward=np.ones(10), done=np.arange(10) % 4 == 3)
    return buf


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("block_bytes", [500, 1 << 20])
def test_returns_to_go_by_episode(path, monkeypatch, envs, block_bytes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    rng, buf = np.random.default_rng(0), ReplayBuffer(path, 250, 64)
    writer = buf.vector_writer(envs)
    for _ in range(300):
        writer.add(reward=rng.random(envs), image=np.zeros((envs, 9, 9)), done=rng.random(envs) < 0.2)
    table = buf.episodes()
    buf.label(table["first_id"][1], hidden=True)
    buf.flush()
    os.rename(path / "image", path / "away")  # so that reading an image would raise
    os.mkdir(path / "image")
    buf.add_field("rtg", returns_to_go, fields=["reward"], by="episode", field=Field(dtype="float32", default=0))
    assert not list((path / "image").glob("c.*")) and buf.schema["rtg"] == Field((), "float32", mutable=True, default=0)
    for first_id in table["first_id"]:
        episode = buf.episode(first_id, fields=["reward", "rtg"])
        np.testing.assert_array_equal(episode["rtg"], returns_to_go(episode).astype(np.float32))


def test_everything_goes_on_after_a_field_is_added_and_dropped(path, tmp_path, encoding):
    buf, reader = create(path, encoding, capacity=20, split=8), ReplayBuffer(path, mode="r")
    vector, writer = buf.vector_writer(2), buf.writer()

    def add_to_each(n):
        buf.add(steps(n, encoding, False))
        vector.add(steps([n + 1, n + 2], encoding, [False, False]))
        writer.extend(steps([n + 3, n + 4], encoding, [False, False]))

    for n in range(0, 25, 5):
        add_to_each(n)
    buf.snapshot(tmp_path / "before")
    saved = contents(tmp_path / "before")
    Prioritized(buf).update(24, 5)
    buf.add_field("extra/double", lambda batch: batch["n"][:, None] * [2, -2], field=Field(default=-1))
    add_to_each(25)
    buf.update(5 + 20, {"extra/double": [7, 7]})
    batch = reader.get(reader.ids)
    assert batch.pop("extra")["double"][:, 0].tolist() == [*range(20, 50, 2), 7, -1, -1, -1, -1]
    assert_whole(batch, encoding)
    assert buf.to_zarr()["extra/double"][24].tolist() == [48, -48] and Prioritized(buf).priorities(24) == 5
    buf.drop_field("extra")
    add_to_each(30)
    assert_whole(reader.get(reader.ids), encoding)
    assert reader.episodes()["first_id"].tolist() == [0, 1, 2, 3] and set(reader.episodes()["end"]) == {"open"}
    assert reader.verify() == 20 and not (path / "extra").exists() and contents(tmp_path / "before") == saved
    assert "extra" not in zarr.open_group(path, mode="r", use_consolidated=False)


def test_a_constant_is_also_the_default(path):
    buf = ReplayBuffer(path, split=4)
    buf.add_field("early", 1)
    buf.extend(x=range(9))
    buf.add_field("bonus", 0.5)
    buf.add_field("goal", [1, 2], field=Field(dtype="int8"))
    buf.add_field("grid", True, field=Field((100, 100)))
    buf.add(x=9, bonus=2)
    batch = buf.get([8, 9])
    assert (batch["bonus"].tolist(), batch["goal"].tolist(), batch["early"].tolist()) == (
        [0.5, 2],
        [[1, 2]] * 2,
        [1, 1],
    )
    assert batch["grid"].all() and batch["goal"].dtype == np.int8


def test_a_field_with_no_default_keeps_format_1_and_is_needed_from_then_on(path):
    buf = filled(path)
    buf.add_field("rtg", returns_to_go, by="episode")
    assert json.loads((path / "_mmreplay/control/meta.json").read_text())["format"] == 1
    with pytest.raises(errors.SchemaError, match="'rtg' is missing"):
        buf.add(reward=1, done=False)
    buf.add(reward=1, done=False, rtg=9)
    assert buf.episode(8)["rtg"].tolist() == [2, 1, 9]


def test_a_field_can_be_added_to_a_cleared_store(path):
    buf = filled(path)
    buf.clear()
    with pytest.raises(errors.SchemaError, match="no live step to learn its form from"):
        buf.add_field("rtg", returns_to_go)
    buf.add_field("rtg", returns_to_go, by="episode", field=Field((), float, default=3))
    assert buf.get(buf.add(reward=1, done=True))["rtg"] == 3


def test_a_function_gets_the_ragged_rows_of_each_episode(path):
    buf = ReplayBuffer(path, schema={"tokens": Field((None,))})
    buf.extend(tokens=[[1], [1, 2], [1, 2, 3], [1]], done=[False, True, False, True])
    buf.add_field("size", lambda batch: batch.lengths["tokens"] * 10 + batch["tokens"].shape[1], by="episode")
    assert buf.get(buf.ids)["size"].tolist() == [12, 22, 33, 13]


def late(result):
    return lambda batch: result(batch) if batch.ids[0] == 8 else batch.ids


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda buf: buf.add_field("a/b", late(lambda batch: [1]), by="episode"),
            errors.SchemaError,
            "gave 1 rows for the 2 steps from id 8",
        ),
        (lambda buf: buf.add_field("x", lambda batch: None), errors.SchemaError, "gave None for the 10 steps"),
        (lambda buf: buf.add_field("x", late(lambda batch: [0.5, 1]), by="episode"), errors.SchemaError, "'x' got 0.5"),
        (lambda buf: buf.add_field("x", late(lambda batch: 1 / 0), by="episode"), ZeroDivisionError, ""),
        (lambda buf: buf.add_field("x", lambda batch: ["a"] * 10), errors.SchemaError, "must be numbers of one shape"),
        (lambda buf: buf.add_field("x", np.zeros(10)), errors.SchemaError, "got 10 values, expected a function"),
        (lambda buf: buf.add_field("x", 0, field=Field(codec="zstd")), errors.SchemaError, "use `copy` with derive="),
        (lambda buf: buf.add_field("x", 0.5, field=Field(dtype=int)), errors.SchemaError, "'x' got 0.5"),
        (lambda buf: buf.add_field("x", len, fields="rewards"), errors.SchemaError, "unknown field 'rewards'"),
        (lambda buf: buf.add_field("x", len, by="step"), ValueError, "by='step'"),
        (lambda buf: buf.add_field("reward", 0), errors.SchemaError, "exists already"),
        (lambda buf: buf.add_field("reward/x", 0), errors.SchemaError, "as a field, and as a group"),
        (lambda buf: buf.add_field("../x", 0), errors.SchemaError, "empty or all dots"),
        (lambda buf: buf.add_field("mine", 0), errors.SchemaError, "mine, which is in use"),
        (lambda buf: buf.add_field("x", lambda batch: buf.resize(1)), errors.BusyError, "during another change"),
        (lambda buf: buf.drop_field("reward"), errors.SchemaError, "not mutable.* use `copy` with fields="),
        (lambda buf: buf.drop_field("done"), errors.SchemaError, "it ends episodes"),
        (lambda buf: buf.drop_field("x"), errors.SchemaError, "unknown field 'x'"),
        (lambda buf: buf.resize(0), ValueError, "capacity=0"),
    ],
)
def test_a_wrong_change_changes_nothing(path, call, error, message):
    buf = filled(path, schema={"done": Field(mutable=True)})
    (path / "mine").mkdir()
    (path / "mine/c.txt").write_text("a user's file")
    buf.flush()
    before, folders = contents(path, but="live"), sorted(path.iterdir())
    with pytest.raises(error, match=message or None):
        call(buf)
    assert contents(path, but="live") == before and sorted(path.iterdir()) == folders
    buf.add(reward=1, done=False)
    assert buf.episodes()["length"].tolist() == [4, 4, 3]
    ReplayBuffer(path).close()


def test_a_change_is_for_the_only_writer(path):
    def open_for_writing():
        with pytest.raises(errors.BusyError, match="changing .* in place"):
            ReplayBuffer(path)
        assert list(ReplayBuffer(path, mode="r").schema) == ["reward", "done"]

    def while_another_tries(batch):
        in_child(open_for_writing)
        return batch.ids

    buf, other = filled(path), ReplayBuffer(path)
    for call in (lambda: buf.add_field("x", 0), lambda: buf.drop_field("x"), lambda: buf.resize(5)):
        with pytest.raises(errors.BusyError, match="is for the only writer"):
            call()
    other.close()
    with pytest.raises(errors.BusyError, match="was written to during add_field"):
        buf.add_field("x", lambda batch: batch.ids + buf.add(reward=0, done=True))
    buf.add_field("x", while_another_tries)
    assert ReplayBuffer(path).get(10)["x"] == 10
    with pytest.raises(errors.ReadOnlyError):
        ReplayBuffer(path, mode="r").resize(5)


def test_other_threads_wait_and_readers_follow(fast):
    buf, done = create(fast / "store", "pooled", capacity=200, split=64), threading.Event()
    buf.add(steps(0, "pooled", False))

    def act():
        for n in range(1, 10**6):
            if done.is_set():
                return
            buf.add(steps(n, "pooled", False))

    def read():
        reader = ReplayBuffer(buf.path, mode="r")
        while not reader.attrs:
            batch = reader.sample(32)
            assert np.isin(batch.pop("extra", 1), [1, 2]).all()
            assert_whole(batch, "pooled")

    process = start(read)
    (thread := threading.Thread(target=act)).start()
    try:
        for turn in range(8):
            until(lambda stop=buf.stop: buf.stop > stop)
            buf.add_field("extra", lambda batch: np.full(len(batch.ids), 2), field=Field(default=1))
            buf.resize(100 + turn % 2 * 400)
            buf.drop_field("extra")
    finally:
        done.set()
        thread.join()
        buf.attrs["done"] = True
    finish(process)
    assert buf.get(buf.ids)["n"].tolist() == list(buf.ids) and buf.links(buf.stop - 1)["position"] == buf.stop - 2


def test_resize_keeps_the_ids_and_revives_nothing(path):
    buf, reader = filled(path, capacity=7, history=True), ReplayBuffer(path, mode="r")
    per = Prioritized(reader)
    reader.sample(1, selector=per)
    buf.resize(1e2)
    assert (reader.ids, reader.capacity, reader.split) == (range(3, 10), 100, 4)
    buf.extend(reward=np.ones(90), done=np.zeros(90, bool))
    assert reader.ids == range(3, 100) and len(set(reader.sample(3000, selector=per).ids.tolist())) == 97
    buf.resize(5)
    assert reader.ids == range(95, 100) and len(list((path / "reward").glob("c.*"))) == 2
    with pytest.raises(errors.SchemaError, match="got capacity=7, but .* has capacity=5"):
        ReplayBuffer(path, 7)
    buf.resize(None)
    buf.add(reward=1, done=True)
    assert reader.ids == range(95, 101) and reader.episodes(history=True)["return"].tolist() == [4, 4, 93]


@pytest.mark.parametrize(("name", "meaning"), [("truncated", "a flag"), ("reward", "from 'rewards' to 'reward'")])
def test_a_name_that_changes_what_the_store_means_gets_a_warning(path, name, meaning):
    buf = ReplayBuffer(path)
    buf.add(rewards=1.0, done=True)
    with pytest.warns(errors.ReplayWarning, match=meaning):
        buf.add_field(name, False)


def test_values_for_some_of_the_steps_are_no_constant(path):
    buf = ReplayBuffer(path)
    buf.extend(n=np.arange(50))
    with pytest.raises(errors.SchemaError, match="got 40 values.*50 live steps"):
        buf.add_field("x", np.arange(40))
    buf.add_field("x", np.zeros(40))
    assert buf.schema["x"].shape == (40,)


def test_a_field_is_dropped_under_a_copy_and_a_query(path, tmp_path, monkeypatch):
    def drop(batch):
        if batch.ids[0] and "x" in buf.schema:
            buf.drop_field("x")
        return batch.ids

    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    buf = ReplayBuffer(path)
    buf.extend(n=np.arange(50))
    buf.add_field("x", 1.0)
    reader = ReplayBuffer(path, mode="r")
    query = reader.to_arrow()
    made = copy(reader, tmp_path / "copy", derive={"i": drop})
    assert list(made.schema) == ["n", "i"] and len(made) == 50
    buf.add_field("x", np.zeros(2))
    with pytest.raises(errors.SchemaError, match="dropped during the query"):
        query.read_all()
