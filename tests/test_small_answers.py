"""Calls that are easy to get slightly wrong, and must not answer wrongly in silence."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest

from mmreplay import (
    Episodes,
    Field,
    Mix,
    Newest,
    Prioritized,
    ReplayBuffer,
    Window,
    copy,
    errors,
    export_dataset,
    import_dataset,
    merge,
)

from .helpers import steps


@pytest.mark.parametrize("kind", [collections.defaultdict, collections.Counter])
def test_a_dict_that_makes_up_values(path, kind):
    buf = ReplayBuffer(path)
    buf.add(obs=1, reward=5)
    step = collections.defaultdict(float, obs=1, rewrad=5) if kind is collections.defaultdict else kind(obs=1, rewrad=5)
    with pytest.raises(errors.SchemaError, match="'reward' is missing, and field 'rewrad' is unknown"):
        buf.add(step)
    step["reward"] = step.pop("rewrad")
    assert buf.add(step) == 1 and list(step) == ["obs", "reward"]


def test_a_note_may_change_to_an_equal_value_of_another_type(path):
    buf = ReplayBuffer(path)
    for value in (1, True, 1.0, [0], [False], {"a": 0.0}, {"a": -0.0}):
        buf.attrs["k"] = value
        assert repr(ReplayBuffer(path, mode="r").attrs["k"]) == repr(value)


def test_float64_may_be_declared_after_no_dtype(path):
    assert Field(dtype="f8") != Field() and len({Field(dtype="f8"), Field(dtype=float), Field()}) == 2
    for field in (Field(), Field(dtype="f8")):
        ReplayBuffer(path, schema={"x": field}).close()
    (buf := ReplayBuffer(path)).add(x=1)
    assert buf.schema["x"].dtype == np.float64


def test_a_field_declared_for_a_group_applies_to_each_member(path):
    schema = {"dyn": Field(mutable=True, dtype="float32")}
    with ReplayBuffer(path, schema=schema) as buf:
        with pytest.raises(errors.SchemaError, match="'dyn' as a field, and as a group"):
            ReplayBuffer(path, schema={"dyn/a": Field()})
        buf.add(dyn={"a": 1.0, "b": {"c": [2, 3]}}, dynamics=1)
    buf = ReplayBuffer(path, schema=schema)
    buf.update([0], dyn={"a": [5]})
    assert [(field.mutable, field.dtype) for field in buf.schema.values()] == [(True, "f4"), (True, "f4"), (False, int)]
    with pytest.raises(errors.SchemaError, match="'dyn/a'"):
        ReplayBuffer(path, schema={"dyn": Field(codec="zstd")})
    packed = copy(buf, path.with_name("copy"), schema={"dyn": Field(codec="zstd")})
    assert [field.codec for field in packed.schema.values()] == ["zstd", "zstd", None] and packed.get(0)["dyn"][
        "a"
    ] == 5


@pytest.mark.parametrize("exclude", [False, True])
def test_episodes_are_named_by_their_first_ids(path, exclude):
    buf = ReplayBuffer(path, 30)
    buf.extend(steps(range(40)))
    with pytest.raises(errors.SchemaError, match="id 12, which starts no episode.* of the episode 11"):
        buf.sample(4, selector=Episodes([11, 12], exclude=exclude))
    expired_or_to_come = Episodes([1, 22, 41], exclude=exclude)
    assert (buf.sample(50, selector=expired_or_to_come).ids // 11 == 2).all() != exclude
    buf.extend(steps(range(40, 42)))
    for _ in range(2):
        with pytest.raises(errors.SchemaError, match="id 41"):
            buf.sample(4, selector=expired_or_to_come)


def test_updates_pass_over_padding(path):
    buf = ReplayBuffer(path, schema={"v": Field(mutable=True)})
    buf.extend(v=[0, 0, 0], done=[0, 1, 0])
    batch, per = buf.get([1], view=Window(3, pad=True, before=1)), Prioritized(buf)
    buf.update(batch.step_ids, v=[[4, 5, 6]])
    per.update(batch.step_ids, [[4, 5, np.nan]])
    per.update([-1], 99)
    buf.add(v=0, done=0)
    assert buf.get(buf.ids)["v"].tolist() == [4, 5, 0, 0] and per.priorities(buf.ids).tolist() == [4, 5, 1, 5]
    with pytest.raises(errors.NotLiveError, match="id -2"):
        per.update([-1, -2], 1)


def test_the_shares_of_a_mix_may_be_set(path):
    buf = ReplayBuffer(path)
    buf.add(x=1)
    mix, counts = Mix([buf, buf]), np.zeros(2)
    for _ in range(30):
        mix.shares = [1, 9]
        counts += np.bincount(mix.sample(3).source, minlength=2)
    assert counts.tolist() == [9, 81] and mix.shares == (0.1, 0.9)
    with pytest.raises(ValueError, match="expected 2 numbers"):
        mix.shares = [1]
    mix.shares = [1, 0]
    assert not mix.sample(50).source.any()


@pytest.mark.parametrize("envs", [1, 2])
def test_a_fragment_stays_expired_in_copies_and_an_export_warns_of_it(path, envs):
    buf, ids = ReplayBuffer(path, 250 * envs), np.arange(500 * envs)
    buf.vector_writer(envs).extend({"reward": -np.ones(len(ids)), "done": ids // envs % 100 == 99}, ids % envs)
    expired = [True] * envs + [False] * 2 * envs
    copied = copy(copy(buf, path.with_name("a")), path.with_name("b"), split=7)
    assert copied.episodes()["expired"].tolist() == expired and copied.verify()
    assert copied.links([0])["position"] == 50 and not copied.get(0, view=Window(2)).first.any()
    assert len(copied.episode(0).ids) == 50 and set(copied.sample(9, selector=Episodes([0])).ids) < set(
        range(50 * envs)
    )
    table = merge([copied, buf], path.with_name("c")).episodes()
    assert table["expired"].tolist() == expired * 2 and (table["length"] == np.where(table["expired"], 50, 100)).all()
    with pytest.warns(errors.ReplayWarning, match=f"{envs} of the episodes .* lack their first steps") as caught:
        export_dataset(copied.path, path.with_name("a.npz"))
    assert caught[0].filename == __file__
    export_dataset(copy(buf, path.with_name("d"), episodes=lambda table: ~table["expired"]), path.with_name("b.npz"))


def test_a_merge_lists_its_sources(tmp_path):
    for seed, count in enumerate([3, 0, 5]):
        with ReplayBuffer(tmp_path / str(seed)) as buf:
            buf.extend(n=np.arange(count))
            buf.attrs["seed"] = seed
    notes = merge([tmp_path / name for name in "012"], tmp_path / "all").attrs
    assert notes["seed"] == 0 and notes["sources"] == [
        {"path": str(tmp_path / str(seed)), "start": start, "stop": stop, "attrs": {"seed": seed}}
        for seed, (start, stop) in enumerate([(0, 3), (3, 3), (3, 8)])
    ]
    ReplayBuffer(tmp_path / "0").attrs["big"] = "x" * 600_000
    with pytest.warns(errors.ReplayWarning, match="not complete"):
        notes = merge([tmp_path / "0", tmp_path / "2"], tmp_path / "big").attrs
    assert [source["stop"] for source in notes["sources"]] == [3, 8] and len(notes["big"]) == 600_000


@pytest.mark.parametrize("url", ["s3://bucket/x.npz", Path("gs://bucket/x.npz")])
def test_a_url_is_refused_before_anything_is_written(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    buf = ReplayBuffer("store")
    buf.extend(obs=[1, 2])
    export_dataset(buf, "in.npz")
    calls = [ReplayBuffer, lambda to: import_dataset(to, "out")]
    if isinstance(url, Path):  # which has lost a slash; as text, these two take a URL
        calls += [buf.snapshot, buf.restore]
    calls += [lambda to, call=call: call(buf, to) for call in (export_dataset, copy)]
    for call in [*calls, lambda to: merge([buf], to), lambda to: import_dataset("in.npz", to)]:
        with pytest.raises(ValueError, match="on this machine"):
            call(url)
    assert sorted(os.listdir()) == ["in.npz", "store"]


def test_a_window_that_is_too_long_for_a_selectors_steps_names_the_selector(path):
    buf = ReplayBuffer(path)
    buf.extend(x=np.arange(500))
    with pytest.raises(errors.NotEnoughStepsError, match=r"Newest\(count=64\) draws only from those 64") as caught:
        buf.sample(4, selector=Newest(64), view=Window(100))
    assert "long enough" not in str(caught.value)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_none_is_named(path, shape):
    buf, value = ReplayBuffer(path), np.zeros(shape)
    calls = [lambda: buf.add(next_obs=None), lambda: buf.extend(next_obs=[value, None])]
    for _ in range(2):  # as the first step, and as a later one
        for call in calls:
            with pytest.raises(errors.SchemaError, match="'next_obs' got None"):
                call()
        buf.add(next_obs=value)
    assert len(buf) == 2


def test_a_writer_that_an_old_selector_keeps_open_is_said_to_be_in_this_process(path):
    buf = ReplayBuffer(path)
    buf.snapshot(path.with_name("saved"))
    selector = Prioritized(buf)
    buf = ReplayBuffer(path)  # as when a notebook's cell is run again
    with pytest.raises(errors.BusyError, match="1 of them in this process.*selector"):
        buf.restore(path.with_name("saved"))
    del selector
    buf.restore(path.with_name("saved"))
