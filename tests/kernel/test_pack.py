"""The C packer and its twin give the bytes that `conform` does, and take nothing that it refuses."""

import collections
import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mmreplay import Field, ReplayBuffer, kernel
from mmreplay.errors import SchemaError
from mmreplay.kernel.pack import Plan, step_packer, steps_packer
from mmreplay.schema.flags import Flags
from mmreplay.schema.packing import Packer
from mmreplay.schema.values import conform, picked_rows

from ..schema.test_values import DTYPES
from .both import needs_kernel, using

pytestmark = needs_kernel

LIMITS = [
    sign * 2**bits + off for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1) for off in (-1, 0)
]
ROUNDED_TWICE = [2**60 + 2**36 + 1, 1 + 2.0**-11 + 2.0**-30]  # by way of float64, and of float32
NUMBERS = [False, True, 0, 1, 2, -1, 0.0, -0.0, 1.0, 0.1, 65520.0, 3.4028235677973366e38, 1e39, 1e-50, np.inf, np.nan]
NUMBERS += [*LIMITS, *map(float, LIMITS), *ROUNDED_TWICE, 10**39, 10**400]
ODD = [
    None,
    "1",
    b"1",
    1j,
    [],
    [[1]],
    {},
    np.datetime64(1, "s"),
    np.timedelta64(1, "s"),
    np.longdouble(1),
    np.str_("1"),
]


def expected(field, value, count=-1, picked=None):
    try:
        if picked is not None:
            value, count = picked_rows("x", value, picked), len(picked)
        return conform("x", field, value, () if count < 0 else (count,)).tobytes()
    except SchemaError:
        return None


def packers(dtype, shape):
    schema = {"x": Field(shape, dtype)}
    with using(None):
        twin = Packer(schema, Flags(schema, ()))
    return schema["x"], (Packer(schema, Flags(schema, ())), twin)


def bytes_of(packed):
    return packed and packed[0][0]


def assert_one_step(field, both, value):
    def pack(packer):
        with contextlib.suppress(SchemaError):
            return bytes_of(packer.step({"x": value}) or packer.any_step({"x": value}))

    assert list(map(pack, both)) == [expected(field, value)] * 2, repr(value)


def assert_steps(field, both, value, picked=None):
    found = [bytes_of(packer.steps({"x": value}, len(value), picked)) for packer in both]
    assert found == [expected(field, value, len(value), picked)] * 2, repr(value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_at_the_limits_of_each_dtype(dtype):
    field, both = packers(dtype, ())
    for number in NUMBERS:
        assert_one_step(field, both, number)
        for others in ([], [number], [True], [1], [1.0]):
            assert_steps(field, both, [number, *others])
        for source in DTYPES if np.asarray(number).dtype.kind != "O" else ():
            with np.errstate(all="ignore"):
                values = np.array([number, 1]).astype(source)
            assert_one_step(field, both, values[0])
            assert_steps(field, both, values)
    for value in ODD:
        assert_one_step(field, both, value)
        assert_steps(field, both, [value, value])


SHAPES = [(), (1,), (2,), (1, 1), (1, 2), (2, 1), (2, 3), (3, 2), (6,)]


def test_each_shape_in_each_field():
    for shape, given_shape in itertools.product(SHAPES, SHAPES):
        field, both = packers("float32", shape)
        for source in ("float32", "float64", ">f4"):
            values = np.arange(3 * np.prod(given_shape)).astype(source).reshape(3, *given_shape)
            assert_one_step(field, both, values[0])
            for form in (values, values[::-1], np.asfortranarray(values), values.tolist(), list(values)):
                assert_steps(field, both, form)
                assert_steps(field, both, form, np.array([0, 2]))


@settings(max_examples=300)
@given(
    st.sampled_from(DTYPES),
    arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(max_dims=3, max_side=3)),
    st.integers(0, 7),
    st.booleans(),
)
def test_any_array_in_any_dtype(dtype, values, mask, is_misaligned):
    if is_misaligned:
        values = np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    field, both = packers(dtype, values.shape[1:])
    picked = np.flatnonzero([mask >> at & 1 for at in range(len(values))])
    assert_one_step(field, both, values[0])
    assert_steps(field, both, values, picked if len(picked) else None)


class Tensor:
    """What the packer needs of torch's, which is too slow to import here. `tests/integrations` has the real one."""

    def __init__(self, result):
        self.result, self.dtype = result, "float32"

    def __len__(self):
        return 2

    def numpy(self):
        if isinstance(self.result, BaseException):
            raise self.result
        return self.result

    def detach(self):
        raise ValueError("no")


def test_tensors_and_their_errors():
    _, both = packers("float32", (2,))
    for packer in both:
        assert bytes_of(packer.step({"x": Tensor(np.ones(2))})) == np.ones(2, "f4").tobytes()
        assert packer.step({"x": Tensor(RuntimeError())}) is None
        with pytest.raises(KeyboardInterrupt):
            packer.step({"x": Tensor(KeyboardInterrupt())})


def test_the_usual_values_never_reach_python():
    def fail(*args):
        raise AssertionError(args)

    forms = {"obs/a": (np.dtype("f4"), (2,)), "reward": (np.dtype("f4"), ()), "action": (np.dtype("u1"), ())}
    plan, obs = Plan(forms, (), fail, fail), np.array([[1.0, 2.0], [3.0, 4.0]])
    rows = [np.float32([3, 4]).tobytes(), np.float32(0.1).tobytes(), b"\7"]
    step = {"obs": collections.OrderedDict(a=obs[1]), "reward": 0.1, "action": np.int64(7), "info": {}}
    assert step_packer(plan, nested=True)(step) == (rows, b"\0")
    steps = {"obs/a": Tensor(obs), "reward": [np.inf, 0.1], "action": np.array([-1, 7])}
    assert steps_packer(plan)(steps, 2, np.array([1])) == (rows, b"\0")


GOOD = {"g": {"a": 1, "h": {"b": 2}}, "done": False}
STRUCTURES = [
    {"g/a": 1, "g/h/b": 2, "done": False},
    {"g": {"a": 1, "h/b": 2}, "done": False, "info": {}},
    {"g": {"a": 1}, "g/h": {"b": 2}, "done": False, "info": {"inner": {}}},
    collections.defaultdict(int, g={"a": 1, "h": {"b": 2}}),
    {**GOOD, "g": collections.namedtuple("G", "a h")(1, {"b": 2})},
    {**GOOD, "g/a": 1},
    {**GOOD, "g": {"a": 1}, "g/a": 1},
    {**GOOD, "g": {"a": 1, "h": 2}},
    {**GOOD, "g": {"a": {}, "h": {"b": 2}}},
    {**GOOD, "g": {"a": {"deeper": 1}, "h": {"b": 2}}},
    {**GOOD, "g": 1},
    {**GOOD, "done": {"a": True, "b": False}},
    {**GOOD, "more": 1},
    {**GOOD, 1: 1},
    {**GOOD, "done": 2},
    [GOOD],
]


def with_rows(step):
    if isinstance(step, tuple):
        return type(step)(*map(with_rows, step))
    if isinstance(step, dict):
        return {key: with_rows(value) for key, value in step.items()}
    return step if isinstance(step, list) else np.full(2, step)


@pytest.mark.parametrize("step", STRUCTURES, ids=str)
@pytest.mark.parametrize("call", ["single", "vector", "where"])
def test_any_structure_is_stored_or_refused_as_a_first_call_would(fast, step, call):
    """A writer's first call flattens the step by the general path."""

    is_vector, options = call != "single", {"where": np.array([True, False])} if call == "where" else {}

    def outcome(name, native, is_warm):
        with using(native), ReplayBuffer(fast / name) as buf:
            writer, convert = (buf.vector_writer(2), with_rows) if is_vector else (buf.writer(), lambda one: one)
            (writer.add if is_warm else buf.add)(convert(GOOD) if is_warm else GOOD)
            try:
                ids = writer.add(convert(step), **options)
            except SchemaError as error:
                return str(error)
            return repr(dict(buf.get(np.max(ids))))

    assert outcome("native", kernel.native, True) == outcome("twin", None, True) == outcome("first", None, False)
