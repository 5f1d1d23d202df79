"""The structures in which steps come."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest

from mmreplay import ReplayBuffer, copy
from mmreplay.errors import ReplayWarning, SchemaError

Pair = namedtuple("Pair", "x y")
Transition = namedtuple("Transition", "obs reward done")


@dataclasses.dataclass
class State:
    x: object
    y: object


WAYS = {
    "add": lambda buf, make: [buf.add(make(n)) for n in range(2)],
    "extend": lambda buf, make: buf.extend(make(np.arange(2))),
    "vector": lambda buf, make: buf.vector_writer(2).add(make(np.arange(2))),
    "interleaved": lambda buf, make: buf.vector_writer(2).extend(make(np.arange(2)), [0, 1]),
}


@pytest.fixture(params=WAYS)
def store(request, path):
    """Stores the steps `make(0)` and `make(1)` in one of the ways, and returns all of the store's steps."""

    def store(make):
        buf = ReplayBuffer(path)
        WAYS[request.param](buf, make)
        return buf.get(buf.ids)

    return store


def test_a_key_with_a_slash_is_a_nested_field(store):
    batch = store(lambda n: {"obs": {"arm/joints_pos": n, "arm": {"vel": n + 1}}, "a/b/c": n})
    assert batch["obs"]["arm"]["joints_pos"].tolist() == batch["a"]["b"]["c"].tolist() == [0, 1]
    assert batch["obs"]["arm"]["vel"].tolist() == [1, 2]


def test_empty_dicts_are_left_out(store):
    batch = store(lambda n: {"x": n, "info": {}, "more": {"none": {}}})
    assert list(batch) == ["x"] and batch["x"].tolist() == [0, 1]


def test_an_empty_dict_does_not_stand_for_a_group_that_the_store_has(path):
    buf = ReplayBuffer(path)
    buf.add(x=1, info={"a": 1})
    with pytest.raises(SchemaError, match="'info/a' is missing"):
        buf.add(x=1, info={})


def test_a_named_tuple_as_the_step(store):
    batch = store(lambda n: Transition(State(n, n * 2), n / 2, n == 1))
    assert batch["obs"]["y"].tolist() == [0, 2] and batch["reward"].tolist() == [0, 0.5] and batch["done"][1]


def test_a_dataclass_as_the_step_beside_keywords(path):
    buf = ReplayBuffer(path)
    buf.add(State(1, Pair([1, 2], "a")), z=3)
    assert list(buf.schema) == ["x", "y/x", "y/y", "z"] and buf.get(0)["y"]["y"] == "a"


def test_a_named_tuple_whose_parts_do_not_stack_is_a_group(store):
    batch = store(lambda n: {"obs": Pair(n, np.asarray(n)[..., None] + np.arange(3))})
    assert batch["obs"]["x"].tolist() == [0, 1] and batch["obs"]["y"].tolist() == [[0, 1, 2], [1, 2, 3]]


def test_one_whose_parts_stack_is_an_array_with_the_parts_along_the_rows_first_axis(store):
    assert store(lambda n: {"obs": Pair(n, n + 10)})["obs"].tolist() == [[0, 10], [1, 11]]


def test_stacking_that_changes_a_dtype_warns_once(store):
    with pytest.warns(ReplayWarning, match=r"'obs'.*float64.*'x': 'int64'.*_asdict") as caught:
        assert store(lambda n: {"obs": Pair(n, n / 2)})["obs"].tolist() == [[0, 0], [1, 0.5]]
    assert [warning.filename for warning in caught] == [__file__]


def test_stacking_that_would_round_is_refused(path):
    with pytest.raises(SchemaError, match="'obs'.*cannot hold"):
        ReplayBuffer(path).add(obs=Pair(2**53 + 1, 0.5))


def test_a_capacity_may_be_a_whole_float(path):
    buf = ReplayBuffer(path, 1e6, np.float32(1e3))
    buf.add(x=1)
    assert (buf.capacity, buf.split, copy(buf, path.with_name("copy"), capacity=1e2).capacity) == (10**6, 1000, 100)
    assert type(buf.capacity) is int
    for wrong in (0.5, float("inf"), float("nan")):
        with pytest.raises(TypeError, match="capacity=.*expected an integer"):
            ReplayBuffer(path, wrong)
