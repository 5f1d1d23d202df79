import re
from ast import literal_eval

import numpy as np
import pytest

from mmreplay import Field, ReplayBuffer
from mmreplay.errors import ReplayWarning, SchemaError

from ..helpers import contents

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905


def test_every_bit_comes_back(path):
    rng, buf = np.random.default_rng(0), ReplayBuffer(path)
    data = {name: rng.integers(0, 2 if name == "bool" else 256, 160, np.uint8).view(name)[:10] for name in DTYPES}
    buf.extend(data)
    for at in range(10):
        buf.add({name: rows[at] for name, rows in data.items()})
    for name, rows in buf.get(np.arange(20)).items():
        assert rows.dtype == name and rows.tobytes() == data[name].tobytes() * 2


ROWS_OF_STEPS = {
    "lists": list,
    "arrays": lambda rows: list(map(np.array, rows)),
    "lists in an object array": lambda rows: np.fromiter(rows, object),
    "arrays in an object array": lambda rows: np.fromiter(map(np.array, rows), object),
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("form", ROWS_OF_STEPS.values(), ids=ROWS_OF_STEPS)
@pytest.mark.parametrize(
    ("rows", "ragged"),
    [
        ([[1, 2, 3], [4]], (None,)),
        ([[[1, 2]] * 3, [[1, 2]] * 2], (None, 2)),
        ([[[1, 2]] * 3, []], (None, 2)),
        ([[[1, 2]] * 3, [[1, 2, 3]] * 2], None),
        ([["a", "b"], ["c"]], None),
    ],
)
def test_rows_of_several_shapes_are_named_with_a_remedy_that_works(tmp_path, is_first, form, rows, ragged):
    buf = ReplayBuffer(tmp_path / "fixed")
    if not is_first:
        buf.add(x=rows[0])
    with pytest.raises(SchemaError) as caught:
        buf.extend(x=form(rows))
    expected = "one shape" if is_first else np.shape(rows[0])
    assert f"'x' got rows of the shapes {list(map(np.shape, rows))}, expected {expected}" in str(caught.value)
    assert str(caught.value).endswith(f"Field(shape={ragged})" if ragged else "Pad them to one shape")
    assert len(buf) == (not is_first)
    if ragged:
        (mended := ReplayBuffer(tmp_path / "ragged", schema={"x": Field(shape=ragged)})).extend(x=form(rows))
        assert [mended.get([at])["x"][0].tolist() for at in range(2)] == rows


def test_a_later_row_of_another_length_is_told_the_whole_shape(path):
    (buf := ReplayBuffer(path)).add(x=np.ones((2, 3)))
    with pytest.raises(SchemaError, match=r"Field\(shape=\(None, 3\)\)"):
        buf.add(x=np.ones((1, 3)))


@pytest.mark.parametrize("dtype", [None, "int32"])
@pytest.mark.parametrize("row", [[[1, 2], [3]], [[1, 2, 3]]])
def test_several_ragged_rows_in_one_add_are_sent_to_extend(path, dtype, row):
    buf = ReplayBuffer(path, schema={"x": Field((None,), dtype)})
    with pytest.raises(SchemaError, match="`extend`"):
        buf.add(x=row)
    assert len(buf.extend(x=row)) == len(row)


@pytest.mark.parametrize(
    ("shape", "dtype", "default"), [((None,), "int32", "[]"), ((), bytes, 'b""'), ((2,), "f4", "0"), ((2,), str, '""')]
)
def test_none_is_refused_with_a_default_that_suits_the_field(tmp_path, shape, dtype, default):
    with pytest.raises(SchemaError, match=f"'x' got None.* default={re.escape(default)} in a new store"):
        ReplayBuffer(tmp_path / "a", schema={"x": Field(shape, dtype)}).add(x=None)
    assert (
        ReplayBuffer(tmp_path / "b", schema={"x": Field(shape, dtype, default=literal_eval(default))}).add(x=None) == 0
    )


def test_none_for_the_first_ragged_rows_is_refused(path):
    with pytest.raises(SchemaError, match=r"'x' got None.*pass \[\]"):
        ReplayBuffer(path, schema={"x": Field((None,))}).extend(x=None, t=[0, 1])


def test_a_list_that_holds_itself_is_refused(path):
    (endless := []).append(endless)
    with pytest.raises(SchemaError, match="'x' got a list that makes no array"):
        ReplayBuffer(path).extend(x=endless)


def test_numbers_in_an_object_array_are_refused_with_the_remedy(path):
    buf = ReplayBuffer(path, schema={"x": Field((3,), "float64")})
    with pytest.raises(SchemaError, match=r"dtype object\), expected float64; convert it with `astype`"):
        buf.extend(x=np.zeros((2, 3), object))


def test_an_update_of_no_steps_takes_an_empty_list(path):
    buf = ReplayBuffer(path, schema={"x": Field(mutable=True)})
    buf.add(x=np.ones(3))
    buf.update([], x=[])
    with pytest.raises(SchemaError, match="'x' got the shape"):
        buf.update([0], x=[])
    assert buf.get([0])["x"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("many", [False, True])
def test_inference(tmp_path, many):
    step = {"reward": 1, "big": 2**53 + 1, "x": 0.1, "flag": True, "list": [1, 2], "swapped": np.ones(2, ">f4")}
    buf = ReplayBuffer(tmp_path / "a")
    buf.extend({name: [value] for name, value in step.items()}) if many else buf.add(step)
    assert [f.dtype.name for f in buf.schema.values()] == ["float32", "int64", "float64", "bool", "int64", "float32"]
    assert buf.get(0)["big"].item() == 2**53 + 1
    other = ReplayBuffer(tmp_path / "b")
    other.add(reward=np.float64(0.1))
    assert other.schema["reward"].dtype == np.float64


def test_one_number_may_have_an_axis_or_none(path):
    buf = ReplayBuffer(path)
    buf.add(a=1.0, b=[1.0])
    buf.add(a=[2.0], b=2.0)
    buf.extend(a=[[3.0]], b=[3.0])
    assert buf.get(buf.ids)["a"].tolist() == [1, 2, 3] and buf.get(buf.ids)["b"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("uint8", bad) for bad in (0.5, 300, -1, np.nan, np.int64(256), np.float32(0.5), "1", None, 1j, b"1")],
        *[("bool", bad) for bad in (2, 0.5, np.nan)],
        *[("int64", bad) for bad in (2**63, 2.0**63, np.uint64(2**63), 2**70, np.inf)],
        ("uint64", np.int64(-1)),
        ("float32", 1e39),
        ("float32", np.float64(1e39)),
        ("float16", 70000),
        ("float64", 1j),
        ("str", 1),
        ("str", b"bytes"),
        ("str", "\ud800"),
    ],
)
def test_a_cast_that_changes_a_value_is_refused(path, dtype, value):
    buf, good = ReplayBuffer(path, schema={"x": Field(dtype=dtype)}), "" if dtype == "str" else 1.0
    for stored in (0, 1):
        for call in (lambda: buf.add(y=1, x=value), lambda: buf.extend(y=[1], x=[value])):
            with pytest.raises(SchemaError, match="field 'x'"):
                call()
        assert len(buf) == stored and ("y" in buf.schema) == stored
        buf.add(y=1, x=good)


def test_rounding_is_allowed_but_not_by_guessing(path):
    buf = ReplayBuffer(path, schema={"x": Field(dtype="float32")})
    buf.extend(x=[0.1, np.inf, 1e-60])
    buf.add(x=2**70 + 1)
    buf.extend(x=[-(2**70)])
    assert buf.get(buf.ids)["x"].tolist() == [np.float32(0.1), np.inf, 0, 2**70, -(2**70)]
    with pytest.raises(SchemaError, match=str(2**53 + 1)):
        ReplayBuffer(path.with_name("b")).add(x=[2**53 + 1, 0.5])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"a": [1, 2]}, "'g/b' is missing"),
        ({"a": [1, 2], "g": {"b": 1}, "c": 1}, "'c' is unknown"),
        ({"a": [1, 2], "g": {"b": 1, "c": 1}}, "'g/c' is unknown"),
        ({"a": [1, 2], "g": 1}, "'g/b' is missing"),
        ({"a": [1, 2], "g/b": 1, "g": {"b": 2}}, "'g/b' twice"),
        ({"a": 1, "g": {"b": 1}}, r"'a' got the shape \(\), expected \(2,\)"),
        ({"a": np.ones((1, 2), int), "g": {"b": 1}}, r"\(1, 2\), expected \(2,\)"),
        (
            {"a": [[1], [2, 3]], "g": {"b": 1}},
            r"'a' got a row whose parts have the shapes \[\(1,\), \(2,\)\].*`extend`",
        ),
        ([1, 2], "expected a dict"),
    ],
)
def test_a_wrong_step_stores_nothing_and_keeps_the_episode(path, step, message):
    buf = ReplayBuffer(path)
    buf.add(a=[1, 2], g={"b": 1})
    with pytest.raises(SchemaError, match=message):
        buf.add(step)
    assert buf.add(a=[1, 2], g={"b": 1}) == 1 and buf.links([1])["position"] == 1


def test_extend_needs_one_length(path):
    buf = ReplayBuffer(path)
    with pytest.raises(SchemaError, match="'a': 2, 'b': 3"):
        buf.extend(a=[1, 2], b=[1, 2, 3])
    for single in (1, "ab", np.float32(1)):
        with pytest.raises(SchemaError, match="'b' got the single value"):
            buf.extend(a=[1, 2], b=single)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "/x", "a\\b", "__a", "zarr.json", "_mmreplay", "\0", 3, "é" * 128]
)
def test_bad_names(path, name):
    buf = ReplayBuffer(path)
    before = contents(path.parent)
    for step in ({name: 1}, {"group": {name: 1}}):
        with pytest.raises(SchemaError, match="field name"):
            buf.add(step)
    assert contents(path.parent) == before


def test_odd_names_work(path):
    step = dict.fromkeys(["self", "step", "c", "c.0", "ä b", "<b>", "control", "where", "a", "A"], 1)
    with ReplayBuffer(path) as buf:
        buf.add(**step)
    assert ReplayBuffer(path, mode="r").get(0) == step


def test_limits(path):
    buf, loop = ReplayBuffer(path), {}
    loop["a"] = loop
    for step, message in [
        ({f"f{i}": 0 for i in range(100_000)}, "limit of 1000 fields"),
        (loop, "limit of 16"),
        ({"x": np.broadcast_to(np.uint8(0), 1 << 40)}, "'x'.*limit of 1073741824 bytes"),
        ({"x": np.zeros((0, 3))}, "'x'.*length 1 or more"),
        ({"x": np.datetime64("2020-01-01")}, "'x'.*datetime64"),
        ({"x": {}}, "no fields"),
        ({"x": 1, "x/y": 1}, "'x' as a field, and as a group"),
        ({}, "no fields"),
    ]:
        with pytest.raises(SchemaError, match=message):
            buf.add(step)
    buf.add({f"f{i}": i for i in range(1000)})
    assert buf.sample(1)["f999"] == 999


@pytest.mark.parametrize("dtype", ["i4,(", "(-1,)i4", "nonsense"])
def test_a_dtype_that_numpy_cannot_parse(dtype):
    with pytest.raises(SchemaError, match="got the dtype"):
        Field(dtype=dtype)


def test_masked_elements_warn_unless_where_leaves_them_out(path):
    buf, masked = ReplayBuffer(path), np.ma.masked_equal([1.0, -999.0], -999.0)
    vector = buf.vector_writer(2)
    for _ in range(2):
        vector.add(x=masked, where=[True, False])
    for call in (lambda: vector.add(x=masked), lambda: buf.extend(x=masked), lambda: buf.add(x=masked[1:])):
        with pytest.warns(ReplayWarning, match="'x' got masked elements"):
            call()
    assert buf.get(buf.ids)["x"].tolist() == [1, 1, 1, -999, 1, -999, -999]


def test_where_takes_an_array_of_objects_as_it_does_a_list(path):
    buf, where = ReplayBuffer(path), [False, True]
    vector = buf.vector_writer(2)
    for _ in range(2):
        vector.add(x=np.array([None, np.ones(3)], object), where=where)  # as Gymnasium's "final_obs" is
    assert buf.get(buf.ids)["x"].tolist() == [[1, 1, 1]] * 2
    with pytest.raises(SchemaError, match="got the single value b'ab', expected one row for each"):
        vector.add(x=b"ab", where=where)
    with pytest.raises(SchemaError, match=r"(?s)shape \(1, 2\).*only the 1 of the 2 rows"):
        vector.add(x=np.ones((2, 2)), where=where)


@pytest.mark.parametrize("odd", ["3", 2**70, 1j])
def test_a_refusal_names_the_odd_element(path, odd):
    buf = ReplayBuffer(path, schema={"x": Field(dtype="int32")})
    with pytest.raises(SchemaError, match=f"got {odd!r} "):
        buf.extend(x=[1, 2, odd])
