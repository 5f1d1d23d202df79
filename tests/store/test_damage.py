import os
import pickle
from dataclasses import replace

import numpy as np
import pytest

from mmreplay import Field, NStep, ReplayBuffer, Window, kernel
from mmreplay.errors import DamageError, SchemaError
from mmreplay.kernel.append import PREV
from mmreplay.store import meta
from mmreplay.store.system.folder import Folder

from ..helpers import assert_whole, chunk_file, create, flip, steps


@pytest.fixture
def stored(path, encoding):
    with create(path, encoding, split=4) as buf:
        for n in range(5):
            buf.add(steps(n, encoding))
        buf.extend(steps(range(5, 11), encoding))
    return path


def named(path):
    with ReplayBuffer(path, mode="r") as buf, pytest.raises(DamageError) as caught:
        buf.verify()
    return {i for damage in caught.value.damage for i in damage.ids}, caught.value


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 5)])
@pytest.mark.parametrize("mode", "ra")
def test_a_missing_or_short_chunk_is_named(stored, encoding, harm, mode):
    harm(chunk_file(stored, "obs", 1))
    buf = ReplayBuffer(stored, mode=mode)
    for call in (lambda: buf.get([5]), lambda: buf.get(range(11)), lambda: buf.sample(200), buf.verify):
        with pytest.raises(DamageError, match=r"ids 4-7 of field 'obs'.*c\.1.* is (missing|short)") as caught:
            call()
    assert pickle.loads(pickle.dumps(caught.value)).damage == caught.value.damage
    assert_whole(buf.get([0, 3, 8, 10]), encoding)
    assert buf.get(5, fields="n")["n"] == 5


def test_verify_finds_any_changed_byte(stored, encoding):
    """In every file that is written once. Steps that it does not name still read right."""
    rng, tried = np.random.default_rng(0), 0
    for file in sorted(stored.rglob("c.[014]*")):
        if file.parent.name in ("next", "priority"):
            continue
        data = np.frombuffer(file.read_bytes(), np.uint8)
        used = (
            np.flatnonzero(data != 0 if encoding == "pooled" else data != 255)
            if file.parent.name == "frames"
            else np.arange(len(data))
        )
        for offset in rng.permutation(used)[:12].tolist():
            flip(file, offset)
            ids, _ = named(stored)
            assert 0 < len(ids) <= 4
            assert_whole(ReplayBuffer(stored, mode="r").get(sorted(set(range(11)) - ids)), encoding)
            flip(file, offset)
            tried += 1
    assert tried > 100 and ReplayBuffer(stored).verify() == 11


def test_verify_names_the_very_step(path):
    with ReplayBuffer(path, 8, 4) as buf:
        for n in range(10):
            buf.add(steps(n))
    flip(chunk_file(path, "n", 0), 8)  # expired
    assert ReplayBuffer(path).verify() == 8
    flip(chunk_file(path, "n", 1), 2 * 8)
    ids, error = named(path)
    assert ids == {6} and "id 6: the checksum" in str(error)


@pytest.mark.parametrize(
    ("change", "told"),
    [({"stop": 10**6}, "do not exist"), ({"stop": 2**61}, "do not exist"), ({"ends": ("text",)}, "one raw flag")],
)
@pytest.mark.parametrize("mode", "ra")
def test_metadata_that_cannot_be_true(path, change, told, mode):
    with ReplayBuffer(path, split=4) as buf:
        buf.add(text="a")
    meta.save(Folder(str(path)), replace(meta.load(Folder(str(path))), **change))
    with pytest.raises(DamageError, match=rf"meta\.json.*{told}"):
        ReplayBuffer(path, mode=mode)


@pytest.mark.parametrize(("value", "length"), [("a", 2**50), (np.uint8(1), 2**30)])
def test_a_shard_must_bear_out_its_shape_before_memory_is_taken(path, value, length):
    with ReplayBuffer(path, schema={"x": Field(codec="zstd")}) as buf:
        buf.add(x=[value])
        field = Field(length, buf.schema["x"].dtype, codec="zstd")
    meta.save(Folder(str(path)), replace(meta.load(Folder(str(path))), fields={"x": field}))
    with ReplayBuffer(path, mode="r") as buf, pytest.raises(DamageError, match="'x'.*does not decode"):
        buf.sample(1000)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_text_that_compresses_best_is_not_taken_for_damage(path, codec):
    with ReplayBuffer(path, schema={"x": Field(dtype=str, codec=codec)}) as buf:
        buf.add(x=(text := "a" * (1 << 25)))
        assert buf.get([0])["x"][0] == text


def test_a_pool_refuses_too_many_frames_in_a_step(path):
    with ReplayBuffer(path, schema={"x": Field(pool="p", stack_axis=0)}) as buf:
        with pytest.raises(SchemaError, match="5000 frames for each step"):
            buf.add(x=np.zeros((5000, 2)))
        assert not len(buf)


def overwrite(file, at, number):
    words = np.fromfile(file, np.int64)
    words[at] = number
    words.tofile(file)


def test_a_pools_end_so_low_that_a_difference_overflows(path):
    with ReplayBuffer(path, split=4, schema={"x": Field(pool="p")}) as buf:
        for n in range(4):
            buf.add(x=[n, n])
    overwrite(path / "_mmreplay/pools/p/end/c.0", 1, -(2**63))
    assert 1 in named(path)[0]


@pytest.mark.timeout(20)
@pytest.mark.parametrize(("step", "column", "number"), [(0, 2, 3), (2, 0, 3), (2, 0, 2**62)])
def test_links_that_go_in_a_circle_or_forward(path, step, column, number):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(x=range(4))
    overwrite(path / "_mmreplay/links/c.0.0", 3 * step + column, number)
    overwrite(path / "_mmreplay/links/c.0.0", 1, 1)  # so that no episode starts on the way
    with ReplayBuffer(path, mode="r") as buf, pytest.raises(DamageError, match="links"):
        buf.episode(2)


@pytest.mark.parametrize(
    "view", [NStep(3, 1, last=["terminated"]), Window(3, pad=True), Window(7, pad=True, before=2)], ids=repr
)
def test_a_step_that_links_to_itself_does_not_spoil_later_reads(path, monkeypatch, view):
    monkeypatch.setattr(kernel, "native", None)  # only numpy's way learns from one read for the next
    with ReplayBuffer(path, split=16) as buf:
        buf.extend(reward=np.arange(16.0), terminated=np.arange(16) % 8 == 7)
        expected = buf.get([8, 11], view=view)["reward"]
    overwrite(path / "_mmreplay/links/c.0.0", 3 * 2 + PREV, 2)
    overwrite(path / "_mmreplay/links/c.0.0", 3 * 3 + PREV, 0)
    overwrite(path / "_mmreplay/next/c.0", 2, 2)
    with ReplayBuffer(path, mode="r") as buf:
        buf.get([2], view=view)
        assert np.array_equal(buf.get([8, 11], view=view)["reward"], expected)
    assert named(path)[0] >= {2, 3}


def test_a_shape_that_the_chunks_do_not_bear_out_takes_no_memory(path):
    with ReplayBuffer(path) as buf:
        buf.extend(x=np.zeros(10_000))
    meta.save(Folder(str(path)), replace(meta.load(Folder(str(path))), fields={"x": Field(2**27, float)}))
    with ReplayBuffer(path, mode="r") as buf:
        for ids in (buf.ids, np.arange(10_000)):
            with pytest.raises(DamageError, match="field 'x'"):
                buf.get(ids)


def test_a_field_cannot_be_a_group_too(path):
    with pytest.raises(SchemaError, match="'a' as a field"):
        ReplayBuffer(path, schema={"a": Field(), "a/b/c": Field()})


@pytest.mark.parametrize("column", ["reward", "_mmreplay/next"])
def test_n_step_reads_do_not_need_a_chunk_that_they_have_no_use_for(path, column):
    with create(path, split=100) as buf:
        buf.extend(steps(range(500)))
    chunk_file(path, column, 0).unlink()
    buf, ids = ReplayBuffer(path, mode="r"), [305, 307] if column == "reward" else [55, 56]
    for _ in range(20):  # until the store counts as cached
        assert buf.get(ids, view=NStep(3, 1))["reward"].tolist() == ([918, 307] if column == "reward" else [168, 171])
