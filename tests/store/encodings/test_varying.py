"""Ragged rows, and bytes."""

import os
import pickle
import tracemalloc

import numpy as np
import pandas
import pyarrow
import pytest

import mmreplay
from mmreplay import Batch, Field, Mix, ReplayBuffer, export_dataset
from mmreplay.errors import DamageError, SchemaError
from mmreplay.schema import values as checking
from mmreplay.schema.field import MAX_ROW_BYTES

from ...helpers import assert_padded, assert_same, chunk_file, contents

ENCODINGS = [{}, {"codec": "zstd"}, {"codec": "lz4"}, {"pool": "p"}, {"pool": "p", "codec": "zstd"}]


def objects(items):
    return np.fromiter(items, object)


def clouds(lengths, dtype=np.float32):
    return objects(
        (np.arange(3 * length).reshape(-1, 3) % 100 + at + 1).astype(dtype) for at, length in enumerate(lengths)
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "complex64", "bfloat16", "bool"])
@pytest.mark.parametrize("options", ENCODINGS)
def test_ragged_rows_by_every_way_in_and_out(path, options, dtype):
    field = Field((None, 3), dtype, **options)
    buf, rows = (
        ReplayBuffer(path, split=3, schema={"a": {"x": field}}),
        clouds([2, 0, 5, 0, 1, 9000, 4, 4, 3, 0], dtype),
    )
    buf.add(a={"x": rows[0]})
    buf.add(a={"x": []})
    buf.extend(a={"x": [np.asfortranarray(rows[2]), rows[3], rows[4].tolist()]})
    buf.extend(a={"x": rows[5:6]})
    buf.extend(a={"x": np.stack(rows[6:8])})
    buf.vector_writer(3).add(a={"x": [rows[8], None, rows[9]]}, where=[True, False, True])
    for _ in range(6):  # cold and then cached
        for ids in (range(10), range(6, 9), np.array([[9, 0, 0], [4, 2, 1]]), [1, 3]):
            batch = buf.get(ids)
            assert_padded(batch["a"]["x"], batch.lengths["a/x"], rows[ids])
            assert batch["a"]["x"].flags.writeable
    assert buf.get(2)["a"]["x"].shape == (5, 3) and buf.get(2).lengths == {"a/x": 5}
    assert buf.get([])["a"]["x"].shape == (0, 0, 3) and buf.verify() == 10


def test_the_first_row_gives_the_dtype_unless_it_is_an_empty_list(path):
    buf = ReplayBuffer(path, schema={"x": Field(shape=(None,))})
    for empty in ([], np.array([])):
        with pytest.raises(SchemaError, match="'x'.*dtype"):
            buf.add(x=empty)
    buf.extend(x=[[], [1, 2]])
    assert buf.schema["x"] == Field((None,), np.int64) and buf.get(range(2))["x"].tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize(
    "bad",
    [np.ones((2, 4)), np.ones(3), np.ones((0, 2)), np.ones((2, 3, 1)), 1, None, "abc", [[1, 2, 3], [4]], [[0.5] * 3]],
)
def test_a_bad_row_is_refused_whole(path, bad):
    buf, good = ReplayBuffer(path, schema={"x": Field((None, 3), np.int32)}), [[1, 2, 3]]
    buf.add(x=good)
    buf.flush()
    before = contents(path, but="live")
    for write in (
        lambda: buf.add(x=bad),
        lambda: buf.extend(x=[good, bad]),
        lambda: buf.vector_writer(2).add(x=[good, bad]),
    ):
        with pytest.raises(SchemaError, match="field 'x' got"):
            write()
    assert len(buf) == 1 and contents(path, but="live") == before


def test_a_row_past_the_limit_is_refused_without_being_copied(path, monkeypatch):
    buf = ReplayBuffer(path, schema={"x": Field((None,), np.int32), "b": Field(dtype=bytes)})
    buf.add(x=[1], b=b"")
    tracemalloc.start()
    for row in (np.broadcast_to(np.int8(1), MAX_ROW_BYTES // 4 + 1), range(MAX_ROW_BYTES)):
        with pytest.raises(SchemaError, match="'x' got a row of .* bytes, expected at most"):
            buf.add(x=row, b=b"")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr(checking, "MAX_ROW_BYTES", 100)
    with pytest.raises(SchemaError, match="'b' got a row of 101 bytes"):
        buf.extend(x=[[1], [2]], b=[b"", bytes(101)])
    assert peak < 1e6 and buf.add(x=[1] * 25, b=bytes(100)) == 1


def test_rows_of_other_lengths_in_a_fixed_field_point_to_ragged(path):
    buf = ReplayBuffer(path)
    with pytest.raises(SchemaError, match=r"shape=\(None,\)"):
        buf.extend(x=[[1], [1, 2]])
    buf.add(x=[1, 2])
    with pytest.raises(SchemaError, match=r"shape=\(None,\)"):
        buf.add(x=[1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [{"shape": (3, None)}, {"shape": (None, None)}]
    + [{"shape": (None,), **more} for more in ({"dtype": str}, {"dtype": bytes}, {"mutable": True})]
    + [{"shape": (None, 2), "pool": "p", "stack_axis": 1}, {"dtype": bytes, "mutable": True}],
)
def test_declarations_that_are_refused(options):
    with pytest.raises(SchemaError):
        Field(**options)


def test_out_refuses_a_ragged_field(path):
    buf = ReplayBuffer(path, schema={"x": Field((None,))})
    buf.add(x=[1], n=1)
    for read in (lambda out: buf.sample(2, out=out), lambda out: buf.get([0, 0], out=out)):
        with pytest.raises(SchemaError, match="out= with the ragged field 'x'"):
            read(buf.sample(2))
    assert buf.sample(2, fields="n", out=buf.sample(2, fields="n")).lengths == {}


def test_joining_batches_pads_them_again_and_storing_one_drops_the_padding(tmp_path):
    rows, schema = clouds([1, 2, 5, 0]), {"x": Field((None, 3))}
    a, b, c = (ReplayBuffer(tmp_path / name, schema=schema, seed=0) for name in "abc")
    a.extend(x=rows[:2], n=[0, 1])
    b.extend(x=rows[2:], n=[2, 3])
    joined = pickle.loads(pickle.dumps(Batch.concatenate([a.get(a.ids), b.get([1]), b.get([0])])))
    assert_padded(joined["x"], joined.lengths["x"], rows[[0, 1, 3, 2]])
    assert list(joined.to_dict()) == ["x", "n", "lengths/x", "ids"]
    for view in (None, mmreplay.Window(2, pad=True)):
        batch = Mix([a, b], shuffle=True).sample(50, view=view)
        assert_padded(batch["x"], batch.lengths["x"], rows[batch["n"]])
    c.extend(joined)
    c.add(b.get(0))
    assert c.get(c.ids).lengths["x"].tolist() == [1, 2, 0, 5, 5]


def test_a_batch_whose_rows_were_changed_is_not_cut_to_its_old_lengths(path):
    buf = ReplayBuffer(path, schema={"x": Field((None,))})
    buf.extend(x=[[1, 2, 3], [4]])
    batch = buf.get(buf.ids)
    for rows in ([[1, 2, 3, 9], [4, 9, 0, 0]], batch["x"][::-1], batch["x"][:, :2], batch["x"][:1]):
        batch["x"] = np.array(rows)
        with pytest.raises(SchemaError, match="'x' got a batch whose rows do not agree"):
            buf.extend(batch)
    (fixed := ReplayBuffer(path.with_name("fixed"))).add(x=[1, 2, 3])
    with pytest.raises(SchemaError, match="'x' is ragged in only some"):
        Batch.concatenate([fixed.get([0]), buf.get([0])])


def test_columns_of_arrow_and_pandas(tmp_path):
    rows = {"tokens": [[5, 6, 7], [8], []], "points": [[[1, 2]] * 2, [[3, 4]], []], "pair": [[1, 2]] * 3}
    rows |= {"blob": [b"a\0", b"", b"b"], "bonus": [1, None, 3]}
    schema = {"tokens": Field((None,)), "points": Field((None, 2)), "bonus": Field(default=-1)}
    table = pyarrow.table(rows)
    frame = table.to_pandas().assign(bonus=pandas.array(rows["bonus"]))
    columns = [dict(zip(rows, table.columns, strict=True)), dict(frame), {**dict(frame), "pair": frame["pair"].values}]
    (plain := ReplayBuffer(tmp_path / "plain", schema=schema)).extend(rows)
    for at, given in enumerate(columns):
        buf = ReplayBuffer(tmp_path / str(at), schema=schema)
        buf.extend(given)
        buf.vector_writer(3).add(given)
        buf.vector_writer(3).add(given, where=[False, True, True])
        buf.add({name: table[name][0] for name in rows})
        assert buf.schema == plain.schema
        assert_same(buf.get(buf.ids), plain.get([0, 1, 2, 0, 1, 2, 1, 2, 0]))


def test_a_null_in_a_field_with_no_default_is_nan_also_with_where(path):
    buf = ReplayBuffer(path)
    for column in (pyarrow.array([1.0, None]), pandas.Series([1.0, None], [7, 0], "Float64")):
        buf.vector_writer(2).add(x=column, note=["a", "b"], where=[False, True])
    assert np.isnan(buf.get(range(2))["x"]).all()


def test_a_derived_ragged_field_never_keeps_its_padding(tmp_path, path):
    buf = ReplayBuffer(path, schema={"x": Field((None,))})
    buf.extend(x=[[1, 2, 3], [4]])
    new = mmreplay.copy(buf, tmp_path / "a", derive={"x": lambda batch: batch["x"] + 0.5})
    assert new.get(new.ids)["x"].tolist() == [[1.5, 2.5, 3.5], [4.5, 0, 0]] and new.schema["x"].ragged
    new = mmreplay.copy(buf, tmp_path / "b", derive={"x": lambda batch: [row[row > 2] for row in batch["x"]]})
    assert new.get(new.ids)["x"].tolist() == [[3], [4]]
    for name, function in {"x": lambda batch: batch["x"][:, 1:], "y": lambda batch: batch["x"]}.items():
        with pytest.raises(SchemaError, match=f"ragged field '{name}', which may have padding"):
            mmreplay.copy(buf, tmp_path / "c", derive={name: function}, schema={name: Field((None,))})


def test_a_view_may_put_ragged_rows_under_any_name(path):
    class Backwards:
        def read(self, steps, ids, fields):
            rows = steps.read(ids, ["x"])["x"]
            return {"y": objects(row[::-1] / 2 for row in rows)}, {"bytes": steps.sizes(ids)["n"]}

    buf = ReplayBuffer(path, schema={"x": Field((None,))})
    buf.extend(x=[[2], [4, 6]], n=[0, 1])
    batch = buf.get([0, 1], fields="n", view=Backwards())
    assert (batch["y"].tolist(), batch.lengths["y"].tolist(), batch.bytes.tolist()) == (
        [[1, 0], [3, 2]],
        [1, 2],
        [8, 8],
    )


@pytest.mark.parametrize("kind", ["ragged", "bytes"])
def test_hindsight_relabels_goals_of_any_length(path, kind):
    def compute_reward(achieved, desired, info):
        return [len(one) == len(other) for one, other in zip(achieved, desired, strict=True)]

    goals = [[1] * n if kind == "ragged" else b"1" * n for n in range(5)]
    buf = ReplayBuffer(path, schema=dict.fromkeys(["obs", "next_obs"], Field((None,) if kind == "ragged" else ())))
    obs, next_obs = ({"achieved_goal": goals[at : at + 3], "desired_goal": [goals[4]] * 3} for at in (0, 1))
    buf.extend(obs=obs, next_obs=next_obs, reward=np.zeros(3))
    batch = buf.get(buf.ids, view=mmreplay.Hindsight(compute_reward, "final", 1))
    assert batch["obs"]["desired_goal"].tolist() == [goals[3]] * 3 and batch["reward"].tolist() == [0, 0, 1]


def test_a_copy_between_ragged_and_fixed(tmp_path, path):
    buf = ReplayBuffer(path)
    buf.extend(x=np.arange(6).reshape(3, 2))
    ragged = mmreplay.copy(buf, tmp_path / "ragged", schema={"x": Field((None,), np.int16)})
    fixed = mmreplay.copy(ragged, tmp_path / "fixed", schema={"x": Field((2,))})
    assert fixed.get(fixed.ids)["x"].tolist() == [[0, 1], [2, 3], [4, 5]] and fixed.schema["x"].dtype == np.int16
    ragged.add(x=[7])
    with pytest.raises(SchemaError, match="'x'"):
        mmreplay.copy(ragged, tmp_path / "no", schema={"x": Field((2,))})
    new = mmreplay.copy(ragged, tmp_path / "new", derive={"size": lambda batch: batch.lengths["x"]})
    assert new.get(new.ids)["size"].tolist() == new.get(new.ids).lengths["x"].tolist() == [2, 2, 2, 1]


@pytest.mark.parametrize("options", ENCODINGS)
def test_bytes_come_back_exactly(path, options):
    values = [b"", b"a\0\0", bytes(range(256)), os.urandom(300_000), b"\xff", b"\xff"]
    buf = ReplayBuffer(path, split=4, schema={"x": Field(dtype=bytes, **options)})
    buf.add(x=values[0], pair=[b"a", b"\0"])
    buf.add(x=bytearray(values[1]), pair=(memoryview(b"a"), bytearray(1)))
    buf.extend(x=values[2:], pair=[[b"a", b"\0"]] * 4)
    for ids in (range(6), np.arange(6)):
        batch = buf.get(ids)
        assert batch["x"].tolist() == values and set(map(type, batch["x"])) == {bytes}
        assert batch["pair"].tolist() == [[b"a", b"\0"]] * 6
    for bad in ("text", 3, None, np.zeros(3, np.uint8), [b"a", b"b"], [np.zeros((2, 2)), np.zeros((2, 3))]):
        with pytest.raises(SchemaError, match="field 'x' got"):
            buf.add(x=bad, pair=[b"", b""])
    assert buf.schema["pair"] == Field((2,), bytes) and buf.verify() == 6


@pytest.mark.parametrize("garbled", [b"\2", b"\1\0\0\0\xff\xff\xff\x7f", b"\1\0\0\0\0"])
@pytest.mark.parametrize("field", [Field((None,), np.int32), Field(dtype=bytes)])
def test_a_garbled_header_is_damage(path, field, garbled):
    with ReplayBuffer(path, split=2, schema={"x": field}) as buf:
        buf.extend(x=[[1, 2] if field.ragged else b"12345678"] * 3)
    with open(chunk_file(path, "x", 0), "r+b") as file:
        os.pwrite(file.fileno(), garbled, 2 * 16)
    buf = ReplayBuffer(path, mode="r")
    for ids in (range(2), [1, 0]) * 10:
        with pytest.raises(DamageError, match="id 0 of field 'x'.*does not decode"):
            buf.get(ids)
        assert len(buf.get([1, 2])["x"]) == 2


def test_rows_that_another_handle_adds_to_a_mapped_file_are_read(path):
    buf, rows = ReplayBuffer(path, 40, 16, schema={"x": Field((None, 3))}), clouds(np.arange(100) ** 2 % 301)
    reader = ReplayBuffer(path, mode="r")
    for row in rows:
        buf.add(x=row)
        for _ in range(2):
            batch = reader.get(np.array(reader.ids))
            assert_padded(batch["x"], batch.lengths["x"], rows[batch.ids])


@pytest.mark.parametrize("options", ENCODINGS[:2])
@pytest.mark.parametrize("work", ["copy", "stats", "export", "xarray"])
def test_a_few_long_rows_do_not_make_a_whole_block_that_long(path, work, options):
    buf = ReplayBuffer(path, schema={"x": Field((None,), np.uint8, **options)})
    buf.extend(x=[np.ones(1 << 20 if n % 400 == 7 else 1, np.uint8) for n in range(1000)])
    calls = {
        "copy": lambda: mmreplay.copy(buf, path.with_name("copy")),
        "stats": buf.stats,
        "export": lambda: export_dataset(buf, path.with_name("a.parquet"), overwrite=True),
        "xarray": lambda: buf.to_xarray()["x"].values,
    }
    tracemalloc.start()
    calls[work]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # padded all at once, they take 1 GB


def test_the_default_split_goes_by_the_first_rows(tmp_path):
    for name, row in {"ragged": np.zeros(1 << 18, np.int32), "bytes": bytes(1 << 20)}.items():
        buf = ReplayBuffer(tmp_path / name, schema={"x": Field((None,)) if name == "ragged" else Field()})
        buf.add(x=row)
        assert 100 < buf.split <= 256
