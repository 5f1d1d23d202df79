import gc
import json
import pickle
import random
import shutil

import numpy as np
import pytest

from mmreplay import Batch, Field, ReplayBuffer, errors

from .helpers import assert_frequencies, assert_same, assert_whole, contents, create, numbers, python, steps


def test_ids_and_shapes(path, encoding):
    buf = create(path, encoding, split=4)
    assert buf.add(steps(0, encoding)) == 0
    assert buf.extend(**steps(range(1, 10), encoding)) == range(1, 10)
    assert buf.extend(steps([], encoding)) == range(10, 10)
    for ids in (3, np.int32(3), [9, 0, 0], [[1, 2], [7, 3]], range(2, 9), range(9, 0, -2), [], range(0)):
        batch = buf.get(ids)
        assert_same(batch, steps(np.array(ids, int), encoding))
        np.testing.assert_array_equal(batch.ids, ids)


def test_resume_keeps_the_newest(path, encoding):
    with create(path, encoding, capacity=8, split=3) as buf:
        for n in range(11):
            buf.add(steps(n, encoding))
    buf = ReplayBuffer(path)
    buf.add(steps(11, encoding))
    assert (buf.start, buf.stop, buf.capacity, buf.split) == (4, 12, 8, 3)
    assert numbers(buf, encoding) == list(range(4, 12))


@pytest.mark.parametrize("count", [0, 4, 5, 6, 10])
@pytest.mark.parametrize("split", [None, 1, 2, 5])
def test_edges_of_the_ring(path, count, split):
    with ReplayBuffer(path, 5, split) as buf:
        for n in range(count):
            buf.add(steps(n))
    assert numbers(ReplayBuffer(path, mode="r")) == list(range(count))[-5:]


def test_sampling_is_even_over_the_live_steps(path):
    buf = ReplayBuffer(path, 10, 4, seed=0)
    buf.extend(steps(range(23)))
    assert_whole(batch := buf.sample(20_000))
    assert (batch.ids == batch["n"]).all()
    assert_frequencies(batch.ids, dict.fromkeys(range(13, 23), 1))
    distinct = np.array([buf.sample(4, replace=False).ids for _ in range(2000)])
    assert all(len(set(row)) == 4 for row in distinct.tolist())
    assert_frequencies(distinct[:, 0], dict.fromkeys(range(13, 23), 1))
    assert sorted(buf.sample(10, replace=False).ids) == list(range(13, 23))


def test_fields_and_out(path, encoding):
    buf = create(path, encoding, split=8)
    buf.extend(steps(range(30), encoding))
    assert list(buf.sample(2, fields=["reward", "info/half"])) == ["reward", "info"]
    assert buf.sample(2, fields="info")["info"].keys() == steps(0, encoding)["info"].keys()
    fields = [name for name, field in buf.schema.items() if not field.ragged]
    first = buf.sample(16, fields=fields)
    obs, half = first["obs"], first["info"]["half"]
    assert buf.sample(16, fields=fields, out=first) is first
    assert first["obs"] is obs and first["info"]["half"] is half and (first.ids == first["n"]).all()
    for ids in (first.ids, range(16)):
        expected = {name: rows for name, rows in steps(ids, encoding).items() if name != "tokens"}
        assert_same(first if ids is first.ids else buf.get(ids, fields=fields, out=first), expected)
    with pytest.raises(errors.SchemaError, match=r"'n' of out=.*\(16,\).*\(8,\)"):
        buf.sample(8, fields=fields, out=first)
    with pytest.raises(errors.SchemaError, match="unknown field 'rewards'"):
        buf.sample(8, fields=["rewards"])


def test_nothing_is_aliased(path):
    buf, row = ReplayBuffer(path), np.zeros(3)
    for row[:] in (1, 2, 3):
        buf.add(x=row)
    for batch in (buf.get(range(3)), buf.get([0, 1, 2]), buf.get(0), buf.sample(5)):
        batch["x"][...] = 9
    batch = buf.get([0, 1, 2])
    buf.close()
    assert batch["x"][:, 0].tolist() == [1, 2, 3]


def test_a_batch_becomes_a_plain_dict(path):
    buf = ReplayBuffer(path)
    buf.add(x=1, ids=5)
    plain = buf.sample(2, fields="x").to_dict()
    assert type(plain) is dict and list(plain) == ["x", "ids"]
    with pytest.raises(ValueError, match="prefix"):
        buf.sample(2).to_dict()
    assert list(buf.sample(2).to_dict("batch_")) == ["x", "ids", "batch_ids"]
    copy = pickle.loads(pickle.dumps(buf.sample(2)))
    assert isinstance(copy, Batch) and copy.ids.tolist() == [0, 0] and copy.weights is None


def test_vector_writer(path, encoding):
    buf = create(path, encoding, split=4)
    vector = buf.vector_writer(3)
    assert vector.add(steps([0, 100, 200], encoding)).tolist() == [0, 1, 2]
    assert vector.add(steps([1, 101, 201], encoding), where=[True, False, True]).tolist() == [3, -1, 4]
    assert vector.add(steps([0, 0, 0], encoding), where=np.zeros(3, bool)).tolist() == [-1] * 3
    vector.end_episode([False, False, True])
    vector.add(**steps([2, 101, 202], encoding))
    assert numbers(buf, encoding) == [0, 100, 200, 1, 201, 2, 101, 202]
    links = buf.links(range(5, 8))
    assert [links[key].tolist() for key in ("episode", "position", "prev")] == [[0, 1, 7], [2, 1, 0], [3, 1, 4]]
    with pytest.raises(errors.SchemaError, match="got 2 rows, expected 3"):
        vector.add(steps([1, 2], encoding))
    with pytest.raises(ValueError, match="expected 3 bools"):
        vector.add(steps([1, 2, 3], encoding), where=[0, 1, 2])


def test_ends_are_named_and_stored(path):
    with ReplayBuffer(path, ends="last") as buf:
        buf.add(last=-0.0, done=True)
    buf = ReplayBuffer(path)
    for last in (0.0, 2.0, -0.0, 0.0):
        buf.add(last=last, done=True)
    assert buf.ends == ("last",) and buf.links(buf.ids)["episode"].tolist() == [0, 1, 1, 3, 3]
    with pytest.raises(errors.SchemaError, match=r"'done' ends episodes.*dtype='str'"):
        ReplayBuffer(path.with_name("text")).add(done="yes")


def test_mutable_fields(path):
    buf = ReplayBuffer(path, 6, 2, schema={"value": Field(mutable=True), "state/h": Field(mutable=True)})
    buf.extend(value=np.zeros(9), x=np.arange(9), state={"h": np.zeros((9, 2))})
    reader = ReplayBuffer(path, mode="r")
    buf.update([0, 4, 8, 4], value=[1, 2, 3, 4])
    buf.update(3, state={"h": [5, 6]})
    assert reader.get(reader.ids)["value"].tolist() == [0, 4, 0, 0, 0, 3]
    assert reader.get(3)["state"]["h"].tolist() == [5, 6] and reader.verify() == 6
    with pytest.raises(errors.SchemaError, match="'x' cannot be updated"):
        buf.update([4], value=[7], x=[1])
    with pytest.raises(errors.NotLiveError, match="id 9"):
        buf.update([4, 9], value=[7, 7])
    assert buf.get(4)["value"] == 4


def test_clear(path, encoding):
    buf = create(path, encoding, split=4)
    buf.extend(steps(range(10), encoding))
    reader = ReplayBuffer(path, mode="r")
    assert len(reader.sample(3).ids) == 3
    with ReplayBuffer(path), pytest.raises(errors.BusyError, match="only writer"):
        buf.clear()
    buf.clear()
    assert (len(buf), len(reader)) == (0, 0) and len(list((path / "n").glob("c.*"))) == 1
    assert buf.add(steps(50, encoding)) == 10
    assert numbers(reader, encoding) == [50] and reader.links([10])["position"] == 0 and reader.verify() == 1


def test_options_are_adopted_or_must_match(path):
    with ReplayBuffer(path, 10, 5, schema={"x": Field(dtype="uint8")}) as buf:
        buf.add(x=[1, 2], y=1.0)
        schema = buf.schema
    assert schema == {"x": Field((2,), np.uint8), "y": Field((), float)}
    ReplayBuffer(path, 10, 5, schema=schema).close()
    ReplayBuffer(path, schema={"x": Field(shape=2)}).close()
    before = contents(path)
    for mode in "ar":
        for options, message in [
            ({"capacity": 11}, "capacity=11.*capacity=10"),
            ({"split": 4}, "split=4.*split=5"),
            ({"ends": ["y"]}, r"ends=\('y',\).*ends=\(\)"),
            ({"schema": {"x": Field(dtype="int8")}}, "int8.*'x'.*uint8"),
            ({"schema": {"x": Field(codec="zstd")}}, "zstd"),
            ({"schema": {"z": Field()}}, "'z'"),
        ]:
            with pytest.raises(errors.SchemaError, match=message):
                ReplayBuffer(path, mode=mode, **options)
    assert contents(path) == before


@pytest.mark.parametrize(
    ("capacity", "row", "split"),
    [
        (None, 8, 100_000),
        (10**6, 8, 100_000),
        (10**4, 8, 2500),
        (10, 8, 1000),
        (None, 1 << 20, 256),
        (10**9, 8, 500_000),
    ],
)
def test_default_split(path, capacity, row, split):
    buf = ReplayBuffer(path, capacity)
    buf.add(x=np.zeros(row, np.uint8))
    assert buf.split == split


@pytest.mark.parametrize("options", [{"capacity": 0}, {"capacity": 1.5}, {"split": -1}, {"mode": "w"}, {"seed": -1}])
def test_a_bad_argument_creates_nothing(path, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ReplayBuffer(path, **options)
    assert not path.exists()


def test_what_is_at_the_path(path):
    for mode in ("r", "r+"):
        with pytest.raises(errors.StoreNotFoundError):
            ReplayBuffer(path, mode=mode)
    path.mkdir()
    (path / "thesis.tex").write_text("mine")
    for where in (path, path / "thesis.tex"):
        with pytest.raises(errors.NotAStoreError, match="thesis"):
            ReplayBuffer(where)
    assert contents(path) == {"thesis.tex": b"mine"}
    (path / "thesis.tex").unlink()
    ReplayBuffer(path, mode="x").close()
    with pytest.raises(FileExistsError):
        ReplayBuffer(path, mode="x")


@pytest.mark.parametrize("mode", "ar")
def test_a_damaged_or_newer_metadata_file(path, mode):
    with ReplayBuffer(path) as buf:
        buf.extend(x=np.arange(25))
    file = path / "_mmreplay/control/meta.json"
    sound = file.read_text()
    for text in ("", sound[:50], "[]", "[" * 10**5, sound.replace('"stop": 25', '"stop": 15')):
        file.write_text(text)
        before = contents(path)
        with pytest.raises(errors.DamageError, match="meta.json is damaged"):
            ReplayBuffer(path, mode=mode)
        assert contents(path) == before
    file.write_text(json.dumps({"format": 3}))
    with pytest.raises(errors.FormatVersionError, match="format 3.*up to 2"):
        ReplayBuffer(path, mode=mode)
    file.unlink()
    with pytest.raises(errors.DamageError, match="meta.json is missing"):
        ReplayBuffer(path, mode=mode)


def test_closed_and_read_only(path):
    buf = ReplayBuffer(path)
    writer = buf.writer()
    writer.add(x=1)
    buf.close()
    buf.close()
    writes = [lambda b: b.add(x=1), lambda b: b.extend(x=[1]), ReplayBuffer.clear, ReplayBuffer.writer]
    for call in [
        *writes,
        len,
        ReplayBuffer.flush,
        lambda b: b.sample(1),
        lambda b: b.get(0),
        lambda _: writer.add(x=1),
    ]:
        with pytest.raises(errors.ClosedError):
            call(buf)
    before, reader = contents(path), ReplayBuffer(path, mode="r")
    for call in writes:
        with pytest.raises(errors.ReadOnlyError):
            call(reader)
    assert reader.verify() == 1 and contents(path) == before


def test_too_few_steps_and_ids_that_are_not_live(path):
    buf = ReplayBuffer(path, 3)
    with pytest.raises(errors.NotEnoughStepsError, match="empty"):
        buf.sample(1)
    buf.extend(x=np.arange(5))
    with pytest.raises(errors.NotEnoughStepsError, match="4 without replacement.*3 steps"):
        buf.sample(4, replace=False)
    for ids, message in [(1, "1 has expired"), ([2, 5], "5 has not"), (-1, "-1 has not"), (range(2, 6), "5 has not")]:
        with pytest.raises(IndexError, match=message + r".*range\(2, 5\)"):
            buf.get(ids)
    for ids in (2.0, [True, False]):
        with pytest.raises(TypeError, match="integers"):
            buf.get(ids)


def test_seeds(tmp_path):
    def run(name):
        with ReplayBuffer(tmp_path / name, seed=7) as buf:
            if not len(buf):
                buf.extend(x=np.arange(1000))
            return tuple(buf.sample(8).ids)

    states = random.getstate(), np.random.get_state()[1].tolist()
    draws = [run("a") for _ in range(3)]
    assert len(set(draws)) == 3 and draws == [run("b") for _ in range(3)]
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_dropped_buffer_closes_unless_a_writer_holds_it(path):
    writer = ReplayBuffer(path).writer()
    gc.collect()
    writer.add(x=1)
    del writer
    assert json.loads((path / "zarr.json").read_text())["attributes"]["stop"] == 1
    ReplayBuffer(path).clear()


def test_a_reader_never_mixes_in_a_store_that_took_the_path(path):
    with ReplayBuffer(path, split=2) as buf:
        buf.extend(steps(range(6)))
    reader = ReplayBuffer(path, mode="r")
    reader.get([0])
    shutil.rmtree(path)
    with ReplayBuffer(path, split=2) as buf:
        buf.extend(steps(range(100, 106)))
    assert reader.get([0, 5])["n"].tolist() == [100, 105]


def test_import_is_light_and_windows_is_told_of_wsl():
    heavy = "{'torch', 'zarr', 'gymnasium', 'pandas', 'xarray', 'ray', 'h5py', 'rich', 'numcodecs', 'pyarrow'}"
    assert python(f"import sys, mmreplay; print({heavy} & set(sys.modules))") == "set()\n"
    code = "import sys\nsys.platform = 'win32'\ntry: import mmreplay\nexcept ImportError as error: print(error)"
    assert "WSL" in python(code)
