"""Run by test_jax.py in a process of its own, because a process that has used JAX must not fork."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from mmreplay import Batch, Field, Mix, NStep, Offsets, Prioritized, Queue, ReplayBuffer, Window, errors
from mmreplay.integrations.jax import batches, to_device

from ..helpers import assert_same, create, steps

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"  # JAX reads it when it first needs a device


@pytest.fixture
def buf(path):
    buf = create(path, seed=0)
    buf.extend(steps(range(50)))
    return buf


@pytest.mark.parametrize("through", [jax.jit(lambda x: x), jax.jit(jax.vmap(lambda x: x)), jax.device_put, to_device])
@pytest.mark.parametrize("view", [None, NStep(3), Window(4, pad=True)], ids=str)
def test_a_batch_keeps_its_attributes(buf, through, view):
    batch = buf.sample(8, view=view, selector=Prioritized(buf))
    result = through(batch)
    assert type(result) is Batch and result.extras().keys() == batch.extras().keys() >= {"ids", "weights"}
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))
    assert jax.tree.all(jax.tree.map(np.array_equal, result, batch)) and result.source is None


def test_every_kind_of_field(path):
    buf = create(path, "media")
    buf.extend(steps(range(20), "media"))
    fields = [name for name in buf.schema if name != "info/blob"]
    batch = buf.get(range(20), fields=fields, view=Offsets({"tokens": [0, 1]}))
    result = jax.jit(lambda x: x)(to_device(batch))
    assert jax.tree.all(jax.tree.map(np.array_equal, result, batch)) and result["info"]["half"].dtype == jnp.bfloat16
    assert (result.lengths["tokens"][:, 0] == result.ids % 4).all() and result.masks["tokens"].sum() == 38
    with pytest.raises(errors.SchemaError, match="'info/blob' holds text or bytes"):
        to_device(buf.sample(1))
    steps_on_device = to_device(buf.get(range(20), fields=fields))
    steps_on_device["info"]["blob"] = steps(range(20), "media")["info"]["blob"]
    assert_same(buf.get(buf.extend(steps_on_device)), steps(range(20), "media"))


def test_a_jitted_update_is_traced_once_and_its_ids_go_back(buf):
    per, traces = Prioritized(buf), []

    @jax.jit
    def loss(batch):
        traces.append(1)
        return batch.ids, batch.weights * (batch["reward"] + batch.discount)

    for _ in range(3):
        per.update(*(result := loss(buf.sample(8, replace=False, selector=per, view=NStep(1)))))
    assert len(traces) == 1 and np.allclose(per.priorities(result[0]), result[1])


def test_tree_map_and_paths(buf):
    batch = buf.get(range(4), fields=["n", "info"])
    half = jax.tree.map(lambda leaf: leaf[:2], batch)
    assert half.ids.tolist() == half["n"].tolist() == [0, 1]
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(batch)]
    assert paths == ["['info']['half']", "['n']", ".ids"]
    assert jax.tree.structure(buf.get(range(4), fields=["info", "n"])) == jax.tree.structure(batch)
    assert jax.vmap(lambda one: one["n"] + one.ids, in_axes=(jax.tree.map(lambda _: 0, batch),))(batch)[3] == 6


def test_batches_are_prefetched_to_a_device_or_a_sharding(buf):
    second = jax.devices()[1]
    found = list(batches(buf, 8, second, count=3, view=NStep(2)))
    assert len(found) == 3 and all(batch.discount.devices() == batch["obs"].devices() == {second} for batch in found)
    assert all((batch["n"] == batch.ids).all() for batch in found)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows"))
    (batch,) = batches(Mix([buf, buf]), 8, sharding, count=1)
    assert [part.data.shape[0] for part in batch.source.addressable_shards] == [4, 4]


def test_what_jax_would_change_or_cannot_hold_is_named(path):
    buf = ReplayBuffer(path)
    buf.extend(small=[1, -(2**31)], big=[1, 2**31], note=["a", "b"])
    assert to_device(buf.get(buf.ids, fields="small"))["small"].tolist() == [1, -(2**31)]
    with pytest.raises(errors.SchemaError, match="'big'.*2147483648.*jax_enable_x64"):
        to_device(buf.get(buf.ids, fields="big"))
    with pytest.raises(errors.SchemaError, match="'note' holds text.*fields="):
        next(batches(buf, 2, fields="note"))
    batch = buf.get(buf.ids, fields="small")
    batch.ids += 2**31
    with pytest.warns(errors.ReplayWarning, match="ids.*jax_enable_x64"):
        jax.device_put(batch)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e5m2, jnp.float8_e4m3fn])
@pytest.mark.parametrize("convert", [lambda x: x, np.asarray], ids=["jax", "numpy"])
@pytest.mark.parametrize("schema", [{}, {"x": Field(dtype="float32")}], ids=["inferred", "declared"])
def test_jax_arrays_are_taken_as_steps(path, dtype, convert, schema):
    buf, x = ReplayBuffer(path, schema=schema), convert(jnp.array([[0.5, -2], [3, 0.25]], dtype))
    done = jnp.array([False, True])
    buf.add(x=x[0], done=done[0])
    buf.add(x=x[1], done=done[1])
    buf.extend(x=x, done=done)
    buf.vector_writer(2).add(x=x, done=done, where=done)
    assert buf.schema["x"].dtype == np.float32 and buf.episodes()["length"].tolist() == [2, 2, 1]
    assert buf.get(buf.ids)["x"].tolist() == [[0.5, -2], [3, 0.25]] * 2 + [[3, 0.25]]


def test_writing_from_inside_a_scan(path):
    buf = ReplayBuffer(path)
    vector = buf.vector_writer(2)

    def store(step):
        vector.add(step)

    def step(t, _):
        io_callback(store, None, {"t": jnp.array([t, t + 100]), "done": t % jnp.array([3, 4]) == 2}, ordered=True)
        return t + 1, None

    rollout = jax.jit(lambda t: jax.lax.scan(step, t, length=4)[0])
    rollout(rollout(0))
    jax.effects_barrier()
    episodes = [buf.episode(first)["t"].tolist() for first in buf.episodes()["first_id"]]
    assert sorted(episodes) == [[0, 1, 2], [3, 4, 5], [6, 7], [100, 101, 102], [103, 104, 105, 106], [107]]


def test_batches_wait_for_a_queue(buf):
    with batches(buf, 40, selector=Queue(buf, "learner")) as waiting:
        assert next(waiting).ids.tolist() == list(range(40))
        buf.extend(steps(range(50, 80)))
        assert next(waiting).ids.tolist() == list(range(40, 80))
