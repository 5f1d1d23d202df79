import os

import numpy as np
import pytest

from mmreplay import Field, ReplayBuffer
from mmreplay.errors import DamageError, SchemaError
from mmreplay.store import rows as reading
from mmreplay.store.system import machine, maps

from ...helpers import assert_whole, chunk_file, create, flip, steps


def frames_stored(buf, pool="p"):
    group = buf.to_zarr()
    return len(np.unique([group[name][:] for name, field in buf.schema.items() if field.pool == pool]))


@pytest.mark.parametrize("codec", [None, "zstd", "lz4"])
@pytest.mark.parametrize("axis", [0, -1, 1, None])
def test_a_pool_is_lossless_for_any_input(path, axis, codec):
    rng = np.random.default_rng(0)
    film = rng.random((60, 3, 5), np.float32)
    film[5:15], film[20], film[21], film[22] = film[5], np.nan, 0.0, -0.0
    film[23].view(np.uint32)[:] = 0x7FC00001  # another NaN
    order = np.concatenate([np.arange(40), rng.permutation(55)])
    stacks = np.maximum(order[:, None] + np.arange(-3, 2), 0)  # the first frame is repeated, as after a reset

    def rows(picks):
        return film[picks[:, -1]] if axis is None else np.moveaxis(film[picks], 1, axis % 3 + 1)

    data = {"obs": rows(stacks[:, :4]), "next_obs": rows(stacks[:, 1:])}
    field = Field(pool="p", stack_axis=axis, codec=codec)
    buf = ReplayBuffer(path, split=16, schema={"s": {"obs": field}, "next_obs": field})
    for obs, next_obs in zip(*data.values(), strict=True):
        buf.add(s={"obs": obs}, next_obs=next_obs)
    buf.extend(s={"obs": data["obs"]}, next_obs=data["next_obs"])
    for ids in (buf.ids, np.arange(190).reshape(2, 95)):
        batch = buf.get(ids)
        assert batch["s"]["obs"].shape[-data["obs"].ndim + 1 :] == data["obs"].shape[1:]
        assert batch["s"]["obs"].tobytes() == data["obs"].tobytes() * 2
        assert batch["next_obs"].tobytes() == data["next_obs"].tobytes() * 2
    assert buf.verify() == 190


def test_each_environment_stores_one_frame_a_step(path):
    field = Field(pool="p", stack_axis=0)
    buf = ReplayBuffer(path, split=200, schema={"obs": field, "next_obs": field})
    vector = buf.vector_writer(2)
    for t in range(50):
        vector.add(steps([t, 1000 + t]))
    assert frames_stored(buf) == 2 * (50 + 3)


def test_a_screen_that_never_changes_is_stored_once_a_chunk(path):
    buf = ReplayBuffer(path, 25, 10, schema={"obs": Field(pool="p")})
    buf.extend(obs=np.ones((20, 4)))
    assert frames_stored(buf) == 2
    buf.extend(obs=np.ones((20, 4)))
    buf.flush()
    assert (buf.get(buf.ids)["obs"] == 1).all() and len(list(path.glob("_mmreplay/pools/p/frames/c.*"))) == 3


def test_a_truncated_episode_keeps_its_last_observation(path):
    buf = ReplayBuffer(path, schema=dict.fromkeys(["obs", "next_obs"], Field(pool="p")))
    for obs, next_obs, truncated in [(10, 11, False), (11, 12, True), (20, 21, False)]:
        buf.add(obs=obs, next_obs=next_obs, truncated=truncated)
    assert buf.get(buf.ids)["next_obs"].tolist() == [11, 12, 21] and frames_stored(buf) == 5


def test_two_pools_beside_other_encodings(path):
    schema = {"a": Field(pool="x"), "b": Field(pool="y", stack_axis=0, codec="lz4"), "m": Field(mutable=True)}
    buf = ReplayBuffer(path, split=3, schema=schema)
    data = {"m": np.arange(8), "a": np.arange(8) // 2, "t": list("abcdefgh"), "b": steps(range(8))["obs"]}
    for at in range(4):
        buf.add({name: rows[at] for name, rows in data.items()})
    buf.extend({name: rows[4:] for name, rows in data.items()})
    assert all(np.array_equal(buf.get(np.arange(8))[name], rows) for name, rows in data.items()) and buf.verify() == 8


@pytest.mark.parametrize("codec", [None, "zstd", "lz4"])
def test_text_of_any_length(path, codec):
    texts = ["", "a\0", "日本語🎮", "x" * 300_000, " \n"]
    buf = ReplayBuffer(path, split=4, schema={"t": Field(codec=codec)})
    buf.add(t="short", pair=["a", "bc"])
    buf.get([0])
    buf.extend(t=texts, pair=np.array([["é", ""]] * 5))
    for rows in (buf.get(range(1, 6))["t"], buf.get(np.arange(1, 6))["t"], buf.to_zarr()["t"][1:]):
        assert rows.tolist() == texts
    assert buf.get([0, 5])["pair"].tolist() == [["a", "bc"], ["é", ""]] and buf.schema["t"].dtype == str


@pytest.mark.parametrize("garbled", [bytes(8), b"\3\0\0\0", b"\x0c\0\0\0", b"\xff" * 4, b"\4\0\0\0\xff"])
def test_a_garbled_row_of_text_never_shifts_the_others(path, garbled):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(t=["move", "left", "", "end"])
        buf.extend(t=["last"])
    with open(chunk_file(path, "t", 0), "r+b") as file:
        os.pwrite(file.fileno(), garbled, 4 * 16 + 4)  # after the index, and the first row's count
    buf = ReplayBuffer(path, mode="r")
    for ids in (range(4), [0, 2], [1, 0, 3]):
        with pytest.raises(DamageError, match="id 0 of field 't'.*does not decode"):
            buf.get(ids)
    assert buf.get(range(1, 4))["t"].tolist() == ["left", "", "end"]


def test_a_short_file_of_a_pools_ends_is_named_when_writing_without_maps(path):
    buf = ReplayBuffer(path, schema={"x": Field(pool="p")})
    buf.add(x=1)
    buf._store.session._appender.use_maps(False)
    buf.add(x=2)
    buf.flush()
    os.truncate(chunk_file(path, "_mmreplay/pools/p/end", 0), 8)
    with pytest.raises(DamageError, match="pools/p/end.*is short"):
        buf.add(x=3)


@pytest.mark.parametrize("size", [1, 255, 256, 300, 65791, 65792, 3_000_000])
def test_zstd_rows_of_each_header_form(path, size):
    buf, row = ReplayBuffer(path, schema={"x": Field(codec="zstd")}), np.arange(size).astype(np.uint8)
    buf.add(x=row)
    assert (buf.sample(2)["x"] == row).all()


def test_what_cannot_be_stored_is_refused_first(path):
    for options in ({"codec": "gzip"}, {"stack_axis": 0}, {"pool": "../p"}, {"mutable": True, "codec": "zstd"}):
        with pytest.raises(SchemaError):
            ReplayBuffer(path, schema={"x": Field(**options)})
    assert not path.exists()
    buf = ReplayBuffer(path, schema={"a": Field(pool="p"), "b": Field(pool="p", stack_axis=1)})
    with pytest.raises(SchemaError, match="'b': stack_axis=1"):
        buf.add(a=[1], b=[1])
    with pytest.raises(SchemaError, match="pool 'p'"):
        buf.add(a=[1], b=[[1], [2]])
    assert buf.add(a=[1, 2], b=[[1], [2]]) == 0


def test_a_damaged_compressed_row_is_named_when_read(path):
    with create(path, "compressed", split=4) as buf:
        buf.extend(steps(range(8), "compressed"))
    file = chunk_file(path, "obs", 0)
    flip(file, file.stat().st_size - 6)
    os.truncate(file := chunk_file(path, "next_obs", 1), file.stat().st_size - 1)
    buf = ReplayBuffer(path, mode="r")
    with pytest.raises(DamageError, match=r"id 3 of field 'obs'.*does not decode"):
        buf.get([1, 3, 4])
    with pytest.raises(DamageError, match=r"id 7 of field 'next_obs'.*short"):
        buf.get([1, 7])


@pytest.mark.parametrize("batched", [True, False])
def test_cold_reads_fetch_little_more_than_their_rows(path, batched, monkeypatch):
    if not batched:
        monkeypatch.setattr(maps, "_advise_many", lambda vectors: False)
    with ReplayBuffer(path, split=1000) as buf:
        buf.extend(x=np.ones((3000, 28224), np.uint8))
    buf = ReplayBuffer(path, mode="r", seed=0)
    for file in path.glob("x/c.*"):
        with open(file, "rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = machine.blocks_read()
    assert buf.sample(64, replace=False)["x"].all()
    if not (read := (machine.blocks_read() - before) * 512):
        pytest.skip("this filesystem reads no blocks")
    assert read <= 1.3 * 64 * 28224


def test_prefetching_stops_once_reads_are_cached(path, encoding, monkeypatch):
    buf, calls = create(path, encoding), []
    buf.extend(steps(range(50), encoding))
    monkeypatch.setattr(reading, "prefetch_pages", lambda *spans: calls.append(spans))
    monkeypatch.setattr(reading, "blocks_read", lambda: 0)

    def prefetched():
        calls.clear()
        for _ in range(20):
            assert_whole(buf.sample(4), encoding)
        return bool(calls)

    assert prefetched() and not prefetched()
    monkeypatch.setattr(reading, "blocks_read", iter(range(1000)).__next__)
    assert prefetched()
