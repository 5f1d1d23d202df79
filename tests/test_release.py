"""Today's code beside the last release, which runs in processes of its own."""

import os

import numpy as np
import pytest
import release

import mmreplay
from mmreplay import Batch, Field, Prioritized, ReplayBuffer, copy, errors
from mmreplay.store import features

from .helpers import SCHEMAS, assert_same, assert_whole, create, numbers, steps, until
from .released import Released
from .store.test_features import format_of, require


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return release.unpack(tmp_path_factory.mktemp("release")) or pytest.skip(release.ABSENT)


@pytest.fixture(params=[name for name, schema in SCHEMAS.items() if not features.used_by(schema)])
def encoding(request):
    """Only those of format 1."""
    return request.param


@pytest.fixture
def old(source, path):
    released = Released(source)
    released(f"path = {str(path)!r}; None")
    yield released
    if released.process.returncode is None:
        released.kill()


@pytest.mark.parametrize("mode", "ra")
def test_its_stores_open_here(old, path, encoding, mode):
    old(f"e = {encoding!r}; buf = create(path, e, capacity=20, split=8); buf.extend(steps(range(30), e))")
    old("Prioritized(buf).update([15], 4); buf.attrs['a'] = 1; buf.snapshot(path + '-saved')")
    old("buf.extend(steps(range(30, 35), e))")
    old.kill()
    for name, stop in (("store", 35), ("store-saved", 30)):
        with ReplayBuffer(path.with_name(name), mode=mode) as buf:
            assert numbers(buf, encoding) == list(range(stop - 20, stop)) and buf.verify() == 20
            assert Prioritized(buf).priorities(15) == 4 and dict(buf.attrs) == {"a": 1}


def test_our_stores_open_there(old, path, encoding):
    with create(path, encoding, capacity=20, split=8) as buf:
        buf.extend(steps(range(30), encoding))
        Prioritized(buf).update([15, 29], [4, 0])
        buf.snapshot(f"{path}-saved")
        copy(buf, f"{path}-copy").close()
    for suffix in ("", "-saved", "-copy"):
        old(f"e = {encoding!r}; buf = ReplayBuffer(path + {suffix!r}); buf.add(steps(30, e))")
        assert old("numbers(buf, e), buf.verify()") == (list(range(11, 31)), 20)
        assert old("Prioritized(buf).priorities([buf.stop - 16, buf.stop - 2]).tolist()") == [4, 0]
        assert old("buf.episode(buf.start)['n'].tolist()") == list(range(11, 22))


def test_its_pickles_load(old, path):
    old(
        "buf = ReplayBuffer(path); buf.extend(steps(range(30))); epochs = Epochs(0); buf.sample(5, selector=epochs).ids"
    )
    expected = old("copy = pickle.loads(pickle.dumps(epochs)); buf.sample(5, selector=copy).ids")
    buf, batch, field = old("buf, buf.get(range(3)), Field((2,), 'f8', codec='zstd')")
    assert numbers(buf) == list(range(30)) and field in {Field((2,), float, codec="zstd")}
    assert type(batch) is Batch and batch.ids.tolist() == [0, 1, 2]
    assert_same(batch, steps(range(3)))
    assert buf.sample(5, selector=old("epochs")).ids.tolist() == expected.tolist()
    for selector in old("Prioritized(buf), Newest(20), Episodes([11]), None"):
        for view in old("Window(3), NStep(2), None"):
            assert buf.sample(4, selector=selector, view=view).ids.shape == (4,)
    mix = old("Mix([buf, buf], [3, 1])")
    assert mix.shares == (0.75, 0.25) and mix.sample(4).source.tolist() == [0, 0, 0, 1]
    assert old("buf.writer()").add(steps(30)) == 30 and old("buf.vector_writer(1)").add(steps([31])).tolist() == [31]


def test_its_public_functions_and_classes_unpickle_by_name(old):
    theirs = old("{name: getattr(mmreplay, name) for name in mmreplay.__all__ if name != 'errors'}")
    assert "copy" in theirs and theirs == {name: getattr(mmreplay, name) for name in theirs}


@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_both_write_to_one_store_at_once(old, path, encoding, first):
    opening = f"e = {encoding!r}; buf = create(path, e, split=64); buf.add(steps(10_000, e))"
    if first == "theirs":
        old(opening)
    buf = create(path, encoding, split=64)
    buf.add(steps(0, encoding))
    if first == "ours":
        old(opening)
    old.send("[(buf.add(steps(n, e)), n % 100 or buf.flush()) for n in range(10_001, 10_400)] and None")
    until(lambda: len(buf) > 2)
    for n in range(1, 400):
        buf.add(steps(n, encoding))
        if not n % 100:
            buf.flush()
    old.receive()
    found = numbers(buf, encoding)
    assert sorted(found) == [*range(400), *range(10_000, 10_400)] and old("numbers(buf, e)") == found
    assert buf.verify() == old("buf.verify()") == 800 and buf.num_writers == old("buf.num_writers") == 2
    with pytest.raises(errors.BusyError):
        buf.clear()
    with pytest.raises(errors.BusyError):
        old("buf.clear()")


def test_they_take_turns_and_each_ones_readers_keep_up(old, path):
    ReplayBuffer(path, 50, 8).close()
    reader = ReplayBuffer(path, mode="r")
    old("reader = ReplayBuffer(path, mode='r'); None")
    for turn in range(0, 120, 20):
        if turn % 40:
            old(f"buf = ReplayBuffer(path); buf.extend(steps(range({turn}, {turn} + 20)))")
        else:
            (buf := ReplayBuffer(path)).extend(steps(range(turn, turn + 20)))
        assert numbers(reader) == old("numbers(reader)") == list(range(turn + 20))[-50:]
        assert_whole(reader.sample(64, selector=Prioritized(reader)))
        old("buf.close()") if turn % 40 else buf.close()


def test_a_flush_here_also_syncs_what_a_released_writer_updated(old, path, monkeypatch):
    def synced_by_flush():
        synced.clear()
        buf.flush()
        return str(path / "_mmreplay/priority/c.0") in synced

    buf, synced, real = ReplayBuffer(path, split=4), [], os.fsync
    buf.extend(n=np.arange(20))
    buf.flush()
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.readlink(f"/proc/self/fd/{fd}")), real(fd)))
    old("buf = ReplayBuffer(path); None")
    for _ in range(2):
        old("Prioritized(buf).update([0], 5)")
        assert synced_by_flush()
    old.kill()
    assert [synced_by_flush(), synced_by_flush()] == [True, False]


def test_a_store_that_a_kill_in_its_first_add_left_unusable_opens_here(old, path):
    old("from mmreplay.store import zarr_json; buf = ReplayBuffer(path); None")
    old.send("zarr_json.publish = lambda *_: os._exit(9); buf.add(x='a')")
    assert old.process.wait() == 9
    old.kill()
    with ReplayBuffer(path) as buf:
        assert buf.add(x="b") == 0 and buf.get(0)["x"] == "b"


@pytest.mark.parametrize("has_steps", [False, True])
def test_no_upgrade_while_a_released_writer_is_running(old, path, with_toys, has_steps):
    def upgrade():
        if has_steps:
            require(buf, "gzip")
        else:
            ReplayBuffer(path, schema={"obs": Field(codec="gzip")}).close()

    old(f"buf = ReplayBuffer(path); {has_steps} and buf.add(steps(0))")
    buf = ReplayBuffer(path)
    with pytest.raises(errors.BusyError, match=r"'gzip'.*0\.1.*close that writer"):
        upgrade()
    assert format_of(path) == (1, "absent") and old("buf.flush(); buf.num_writers") == 2
    assert old("reader = ReplayBuffer(path, mode='r'); buf.close(); len(reader)") == has_steps
    upgrade()
    assert format_of(path) == (2, ["gzip"])
    for call in ("len(reader)", "ReplayBuffer(path)", "ReplayBuffer(path, mode='r')"):
        with pytest.raises(errors.FormatVersionError, match="format 2"):
            old(call)
    assert buf.add(steps(1)) == has_steps and buf.verify() == 1 + has_steps


def test_a_released_writer_that_was_killed_does_not_hold_up_an_upgrade(old, path, with_toys):
    buf = ReplayBuffer(path)
    old("buf = ReplayBuffer(path); buf.extend(steps(range(5)))")
    old.kill()
    require(buf, "gzip")
    assert format_of(path) == (2, ["gzip"]) and numbers(buf) == list(range(5))


def test_it_refuses_each_new_kind_of_field(old, path):
    kinds = {
        "jpeg": (Field(codec="jpeg"), np.zeros((8, 8), np.uint8)),
        "ragged": (Field((None,)), [1]),
        "bytes": (Field(), b"a"),
        "bfloat16": (Field(dtype="bfloat16"), 1),
        "defaults": (Field(default=0), 1),
    }
    for name, (field, value) in kinds.items():
        with ReplayBuffer(path / name, schema={"x": field}) as buf:
            if name != "bytes":  # which only the first step shows
                with pytest.raises(errors.FormatVersionError):
                    old(f"ReplayBuffer(path + '/{name}')")
            buf.add(x=value)
        assert format_of(path / name) == (2, [name])
        for mode in "ra":
            with pytest.raises(errors.FormatVersionError):
                old(f"ReplayBuffer(path + '/{name}', mode={mode!r})")


def test_its_stores_keep_their_ends(old, path):
    flags = {"n": [0, 1, 2], "dones": [False, True, False], "timeouts": [False, True, False]}
    old(f"buf = ReplayBuffer(path); buf.extend({flags}); buf.close()")
    old(f"buf = ReplayBuffer(path + '-named', ends=['dones', 'timeouts']); buf.extend({flags}); buf.close()")
    for name, ends, lengths in (("store", (), [3, 3]), ("store-named", ("dones", "timeouts"), [2, 1, 2, 1])):
        with ReplayBuffer(path.with_name(name)) as buf:
            buf.extend(flags)
            assert buf.ends == ends and buf.episodes()["length"].tolist() == lengths
        assert format_of(path.with_name(name)) == (1, "absent")


def test_it_goes_on_with_other_names_of_ends_unless_it_would_misread_them(old, path):
    with ReplayBuffer(path) as buf:
        buf.extend(dones=[0, 1, 0])
    assert old("buf = ReplayBuffer(path); buf.extend(dones=[1, 0]); buf.episodes()['length'].tolist()") == [2, 1, 1, 1]
    for name, flags in (("a", {"dones": 0, "timeouts": 0}), ("b", {"done": [0, 0]})):
        with ReplayBuffer(path.with_name(name)) as buf:
            buf.add(flags)
        with pytest.raises(errors.FormatVersionError):
            old(f"ReplayBuffer({str(path.with_name(name))!r})")


def test_copy_mends_the_episodes_that_nan_has_cut_there(old, path):
    old("buf = ReplayBuffer(path); buf.extend(terminated=[float('nan'), 0, 0, 0, 1] * 3); buf.close()")
    assert ReplayBuffer(path, mode="r").episodes()["length"].tolist() == [1, 4] * 3
    with pytest.warns(errors.ReplayWarning, match="NaN"):
        mended = copy(path, path.with_name("mended"), ends="terminated")
    assert mended.episodes()["length"].tolist() == [5] * 3


def test_a_seed_gives_the_same_prioritized_batches_there(old, path):
    with ReplayBuffer(path) as buf:
        buf.extend(x=np.arange(200_000))
        Prioritized(buf).update(buf.ids, 1 + np.arange(200_000) % 7)
    draw = "buf.sample(8, selector=Prioritized(buf), rng=np.random.default_rng(0))"
    theirs = old(f"buf = ReplayBuffer(path, mode='r'); {draw}")
    with ReplayBuffer(path, mode="r") as buf:
        ours = buf.sample(8, selector=Prioritized(buf), rng=np.random.default_rng(0))
    assert ours.ids.tolist() == theirs.ids.tolist() and ours.weights == pytest.approx(theirs.weights)


@pytest.mark.parametrize("feature", ["labels", "history"])
def test_the_episode_log_waits_for_a_released_writer_and_then_keeps_it_out(old, path, feature):
    def upgrade():
        buf.label(0, success=True) if feature == "labels" else ReplayBuffer(path, history=True).close()

    old("buf = ReplayBuffer(path); buf.extend(steps(range(30)))")
    buf = ReplayBuffer(path)
    with pytest.raises(errors.BusyError, match=rf"'{feature}'.*0\.1"):
        upgrade()
    assert format_of(path) == (1, "absent") and old("buf.add(steps(30))") == 30
    old("buf.close()")
    upgrade()
    assert format_of(path) == (2, [feature]) and buf.episodes(history=buf.history)["length"].sum() == 31
    with pytest.raises(errors.FormatVersionError):
        old("ReplayBuffer(path, mode='r')")


def test_it_follows_changes_in_place(old, path):
    old("buf = ReplayBuffer(path, 50, 8); buf.extend(n=np.arange(30)); reader = ReplayBuffer(path, mode='r'); None")
    buf = ReplayBuffer(path)
    with pytest.raises(errors.BusyError):
        buf.resize(20)
    old("buf.close()")
    buf.add_field("twice", lambda batch: 2 * batch["n"])
    buf.resize(20)
    buf.close()
    assert format_of(path) == (1, "absent")
    old("buf = ReplayBuffer(path); buf.add(n=30, twice=60)")
    for handle in ("buf", "reader"):
        assert old(f"{handle}.get({handle}.ids)['twice'].tolist()") == list(range(22, 62, 2))
