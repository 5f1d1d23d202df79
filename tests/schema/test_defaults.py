import pickle

import numpy as np
import pytest

import mmreplay
from mmreplay import Field, NStep, ReplayBuffer
from mmreplay.errors import SchemaError

from ..helpers import listed

DEFAULTS = {
    "float": (Field(default=0.5), 2.0, 0.5),
    "infinite": (Field(dtype="float32", default=-np.inf), 2.0, -np.inf),
    "filling": (Field((2,), int, default=7, codec="zstd"), [1, 2], [7, 7]),
    "row": (Field(default=np.array([1, 2])), [3, 4], [1, 2]),
    "flag": (Field(default=False), True, False),
    "complex": (Field(default=1j), 2j, 1j),
    "mutable": (Field(default=1.5, mutable=True), 2.0, 1.5),
    "pooled": (Field((2,), int, default=0, pool="p", stack_axis=0), [1, 2], [0, 0]),
    "text": (Field(default=""), "a", ""),
    "bytes": (Field(default=b"\0\xff"), b"a", b"\0\xff"),
    "ragged": (Field((None,), int, default=[]), [5], [0]),
    "bfloat16": (Field(dtype="bfloat16", default=0.25), 2.0, 0.25),
    "jpeg": (Field((8, 8), codec="jpeg", quality=100, default=9), [[200] * 8] * 8, [[9] * 8] * 8),
}


@pytest.mark.parametrize("first", ["given", "omitted"])
@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_default_stands_in_for_every_way_to_leave_a_value_out(path, kind, first):
    field, value, default = DEFAULTS[kind]
    with ReplayBuffer(path, schema={"info": {"x": field}}) as buf:
        buf.add({"info": {"x": value}} if first == "given" else {}, n=0)
    buf = ReplayBuffer(path, schema={"info/x": pickle.loads(pickle.dumps(field))})
    for info in ({"x": value}, {"x": None}, {}, None):
        buf.add(n=1, info=info)
    buf.add(n=1)
    buf.extend(n=[2, 2])
    buf.extend(n=[3, 3], info={"x": None})
    buf.extend(n=[4, 4], info={"x": [None, value]})
    vector = buf.vector_writer(2)
    vector.add(n=[5, 5])
    vector.add(n=[6, 6], info={"x": [value, None]}, where=[False, True])
    vector.add(n=[7, 7], info={"x": None}, where=[True, False])
    given = [first == "given", True, *[False] * 9, True, *[False] * 4]
    assert listed(buf.get(buf.ids)["info"]["x"]) == [value if one else default for one in given]
    assert mmreplay.copy(buf, path.with_name("copy")).schema == buf.schema and "default" in repr(buf)


@pytest.mark.parametrize("count", [None, 2])
def test_a_value_in_a_group_beats_its_default_while_another_is_left_out(path, count):
    buf = ReplayBuffer(path, schema={"info/x": Field(default=1.0), "y": Field(default=2.0)})
    writer, five = (buf.vector_writer(count), np.full(count, 5.0)) if count else (buf, 5.0)
    for step in ({}, {"info": {"x": five}}, {"info/x": five}, {"y": five}, {"info": {"x": five}, "y": five}):
        writer.add(step, n=five)
    found = buf.get(buf.ids[:: count or 1])
    assert found["info"]["x"].tolist() == [1, 5, 5, 1, 5] and found["y"].tolist() == [2, 2, 2, 5, 5]


def test_nan_is_a_default_that_equals_itself(path):
    for _ in range(2):
        with ReplayBuffer(path, schema={"x": Field(default=float("nan"))}) as buf:
            assert np.isnan(buf.get(buf.add(n=1))["x"])
    with pytest.raises(SchemaError, match="'x'"):
        ReplayBuffer(path, schema={"x": Field(default=0.0)})


def test_a_float_default_keeps_a_first_integer_from_fixing_the_dtype(path):
    buf = ReplayBuffer(path, schema={"x": Field(default=0.0)})
    buf.add(x=1)
    assert buf.get(buf.add(x=0.5))["x"] == 0.5


def test_a_default_for_a_group_and_for_flags(path):
    schema = {"info": Field(default=0), "terminated": Field(default=False), "reward": Field(default=0.0)}
    buf = ReplayBuffer(path, schema=schema)
    buf.add(obs=0, info={"a": 1, "b": 2})
    buf.add(obs=1, info={"b": 3}, terminated=True, reward=1)
    batch = buf.get([0], view=NStep(2, 0.5, next=["obs"]))
    assert (batch["reward"], batch.discount, buf.get(1)["info"]) == (0.5, 0, {"a": 0, "b": 3})


def test_a_misspelt_name_is_still_refused_and_so_is_a_field_with_no_default(path):
    buf = ReplayBuffer(path, schema={"bonus": Field(default=0.0)})
    buf.add(n=1)
    for step, message in [
        ({"n": 1, "bonsu": 1}, "'bonsu' is unknown"),
        ({"bonus": 1}, "'n' is missing"),
        ({"n": None}, "default="),
    ]:
        with pytest.raises(SchemaError, match=message):
            buf.add(step)
    assert len(buf) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "default"),
    [((), "uint8", -1), ((), int, 0.5), ((), bool, 2), ((), "float16", 1e9), ((), float, "a"), ((), str, 1)]
    + [((), bytes, "a"), ((), int, float("nan")), ((2,), int, [1, 2, 3]), ((None,), int, 0), ((None, 2), int, [1])]
    + [(None, None, default) for default in ({"a": 1}, len, [1, None], [[1], [1, 2]], np.zeros(10**7), "x" * 5000)],
    ids=lambda value: f"{value!r:.12}",
)
def test_a_default_that_the_field_cannot_hold(shape, dtype, default):
    with pytest.raises(SchemaError, match="default"):
        Field(shape, dtype, default=default)


def test_a_first_step_that_contradicts_the_default_fixes_nothing(path):
    buf = ReplayBuffer(path, schema={"x": Field(default=-1)})
    with pytest.raises(SchemaError, match="'x'.*default=-1"):
        buf.add(x=np.uint8(1))
    assert buf.add(x=1) == 0


def test_a_default_outlasts_another_encoding_and_fills_in_for_a_merged_store(tmp_path, path):
    with ReplayBuffer(path, schema={"x": Field(default=0.5)}) as buf:
        buf.add(n=0, x=2)
    assert ReplayBuffer(path, schema={"x": Field(dtype=float)}).schema["x"].default == 0.5
    (other := ReplayBuffer(tmp_path / "other")).add(n=1)
    both = mmreplay.merge([path, other], tmp_path / "both", schema={"x": Field(codec="zstd")})
    assert both.get(both.ids)["x"].tolist() == [2, 0.5]
    with pytest.raises(SchemaError, match="'x' is .* but missing"):
        mmreplay.merge([other, path], tmp_path / "no")
