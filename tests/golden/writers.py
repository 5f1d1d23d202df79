"""How each archive was written. Each writer runs in a process of its own, which it may kill."""

import contextlib
import json
import os
import shutil
from functools import partial
from unittest import mock

import numpy as np

from mmreplay import (
    Epochs,
    Field,
    Mix,
    NStep,
    Offsets,
    Prioritized,
    Queue,
    RateLimit,
    ReplayBuffer,
    WholeEpisodes,
    Window,
    copy,
    export_dataset,
)
from mmreplay.classic import seeded, split

from .archives import as_bucket, dump

ENCODINGS = {
    "raw": {},
    "zstd": {"codec": "zstd"},
    "lz4": {"codec": "lz4"},
    "pooled": {"pool": "p", "stack_axis": 0},
    "pooled-zstd": {"pool": "p", "stack_axis": -1, "codec": "zstd"},
}
# For the features that concern ends: the flags of six steps, of which the third terminates and the sixth times out.
ENDS = {
    "agents": {"terminated": {"red": [0, 1, 1, 0, 1, 1], "blue": [0, 0, 1, 0, 0, 0]}, "truncated": [0, 0, 0, 0, 0, 1]},
    "time-outs": {"dones": [0, 0, 1, 0, 0, 1], "timeouts": [0, 0, 0, 0, 0, 1]},
}
# For the other features: the fields of a store, which has the same steps as those above.
FIELDS = {
    "jpeg": {
        "camera": {"codec": "jpeg", "quality": 100},
        "film": {"codec": "jpeg", "quality": 100, "pool": "f", "stack_axis": 0},
    },
    "ragged": {"points": {"shape": (None, 2)}, "tokens": {"shape": (None,), "codec": "zstd", "pool": "t"}},
    "bytes": {"blob": {"dtype": bytes}, "pair": {"dtype": bytes, "codec": "lz4"}},
    "bfloat16": {"logit": {"dtype": "bfloat16"}, "logits": {"dtype": "bfloat16", "codec": "zstd"}},
    "defaults": {"bonus": {"default": float("-inf")}, "goal": {"default": [1, 2]}},
}
LIMIT = RateLimit(samples_per_step=2, min_steps=3, slack=100, timeout=5)


def more_fields(ids, name):
    """Values for the fields of `FIELDS[name]`. These must never change either."""
    n = np.array(ids)
    grey = np.broadcast_to((n[:, None] + np.arange(2)).astype(np.uint8)[..., None, None], (len(n), 2, 8, 8))
    values = {
        "camera": grey[:, 0, :, :, None].repeat(3, -1),
        "film": grey,
        "points": np.fromiter((np.full((k % 3, 2), k / 2, np.float32) for k in ids), object),
        "tokens": np.fromiter((np.arange(1, 2 + k // 2 % 4) for k in ids), object),
        "blob": np.array([b"\0%d\0" % k * (k % 3) for k in ids], object),
        "pair": np.array([[b"", b"%d" % k] for k in ids], object),
        "logit": (n / 4).astype(Field(dtype="bfloat16").dtype),
        "logits": (n[:, None] * [-1, 2.0**100]).astype("bfloat16"),
        "bonus": np.where(n % 2, n, -np.inf),
        "goal": n[:, None] * [1, 2],
    }
    return {field: values[field] for field in FIELDS.get(name, ())}


def steps(ids, name=None):
    """What the stores hold, so it must never change."""
    n = np.array(ids)
    frames = (n[:, None, None] + np.arange(4)[:, None] + np.arange(4)).astype(np.uint8)
    return {
        "value": n / 4,
        "obs": {"image": frames},
        "next_obs": {"image": frames + 1},
        "note": np.array([f"é{k}" * (k % 3) for k in ids], object),
        "reward": n.astype(np.float32),
        "done": n % 5 == 4,
        **more_fields(ids, name),
    }


def write(path, encoding):
    """Wrapped, from two writers, and killed with three steps after the commit."""
    image = Field(**ENCODINGS.get(encoding, {}))
    schema = {"obs/image": image, "next_obs/image": image, "value": Field(mutable=True)}
    note = Field(dtype=str, codec=image.codec if image.codec in ("zstd", "lz4") else None)
    schema |= {name: Field(**options) for name, options in FIELDS.get(encoding, {}).items()}
    buf = ReplayBuffer(path, 12, 8, schema={**schema, "note": note})
    buf.extend(steps(range(15), encoding))
    buf.writer().extend(steps(range(15, 18), encoding))
    Prioritized(buf).update([10, 12], [3, 0.5])
    buf.attrs["env"] = "Golden-v0"
    buf.flush()
    for n in range(18, 21):
        buf.extend(steps([n], encoding))
    os._exit(0)


def write_ends(path, name):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(ENDS[name])


def write_log(path, name):
    """Wrapped, from two writers, and killed with an open episode, and with steps and labels after the commit."""
    buf = ReplayBuffer(path, 8, 4, history=name == "history")
    other = buf.writer()
    other.extend(reward=[0.5, 0.5], done=[False, False])
    for n in range(3):
        buf.extend(reward=[float(n)] * 3, done=[False, False, n != 1])
        if name == "labels":
            buf.end_episode(success=n == 1, score=n / 2, task=f"fold the towel é{n}")
    buf.end_episode()
    buf.flush()
    other.add(reward=4, done=False)
    if name == "labels":
        buf.label(8, hidden=True)
    os._exit(0)


def die(*_):
    os._exit(0)


def write_declared(path):
    """It has no step yet, so its schema is not fixed."""
    with ReplayBuffer(path, schema={"x": Field(codec="zstd"), "bonus": Field(default=1j)}, history=True) as buf:
        buf.label([], success=False)


def write_long_log(path):
    """Its labels have moved to a second file. It is killed with an episode that only the tail says is finished."""
    buf = ReplayBuffer(path, 6, 4, history=True, schema={"truncated": Field(mutable=True)})
    envs = buf.vector_writer(2)

    def add(terminated=(False, False)):
        reward = {"red": np.full((2, 2), 0.5), "blue": [1.0, 2.0]}
        envs.add(reward=reward, terminated=list(terminated), truncated=[False, False])

    add()
    buf.update([1], truncated=[True])  # so the history has two rows for this episode
    buf.flush()
    add((True, False))
    envs.end_episode([True, False], task="gone, but in the history")
    buf.label([0] * 2100, score=[0] * 2099 + [7])
    add((False, True))
    buf.flush()
    add()
    add()
    envs.end_episode([True, False], task="only in the tail: é", score=-0.5)
    die()


def write_copied(path):
    """Its first episode had wholly expired before the copy, and its second in part."""
    with ReplayBuffer(path.with_name("source"), 4, 4, history=True) as source:
        source.extend(reward=np.arange(8.0), done=np.arange(8) % 3 == 2)
        source.label([0, 3], task=["gone", "cut"])
        copy(source, path).close()


def write_changed(path):
    """A field was added, and the capacity cut. It is killed before it deletes the files of a dropped field."""
    buf = ReplayBuffer(path, 20, 4, schema={"old": Field(mutable=True)})
    buf.extend(n=np.arange(11), old=np.zeros(11), done=np.arange(11) % 3 == 2)
    buf.add_field("extra/half", lambda batch: batch["n"] / 2, field=Field(default=-1.0))
    buf.resize(6)
    buf.add(n=11, old=0, done=True)
    with mock.patch("mmreplay.store.changing.Change.end", die):
        buf.drop_field("old")


def write_incoming(path):
    """It is killed in a `restore` that has taken effect, and has deleted the old arrays."""
    buf = ReplayBuffer(path, split=4)
    buf.extend(n=np.arange(6))
    buf.end_episode(task="saved")
    buf.snapshot(path.with_name("saved"))
    buf.extend(n=np.arange(6, 10))
    with mock.patch("mmreplay.store.incoming._put_file", die):
        buf.restore(path.with_name("saved"))


def in_step(path):
    """The queue has given the ids 1 and 2, and holds back 0, whose window is not complete. The lead is 6."""
    buf = ReplayBuffer(path, 50, 4, seed=0, limit=LIMIT)
    envs = buf.vector_writer(2)
    for t in range(6):
        envs.add(t=[t, t], where=[t == 0, True])
    buf.sample(2, selector=Queue(buf, "é"), view=Window(2))
    return buf, envs


def write_in_step(path):
    buf, _envs = in_step(path)
    buf.flush()
    die()


def write_checkpoint(folder):
    """A trainer's checkpoint, and the batches that came after it. The store itself is left out."""
    buf, _envs = in_step(folder / "store")
    per, epochs = Prioritized(buf, alpha=0.5, beta=0.25), Epochs(1)
    per.update([3, 4], [8, 0])
    buf.label(1, task="fold")
    buf.sample(3, selector=epochs)
    mix = Mix([buf, buf], [1, 2])
    mix.sample(1)
    state = {"buffer": buf, "per": per, "epochs": epochs, "mix": mix}
    state = {name: owner.state_dict() for name, owner in state.items()}
    state["buffer"]["folder"] = "/runs/store.checkpoints"  # as if the run's folder had been moved since
    state["next"] = next_batches(buf, per, epochs, mix)
    (folder / "state.json").write_text(json.dumps(state))
    buf.close()
    shutil.rmtree(folder / "store")


def next_batches(buf, per, epochs, mix):
    batches = buf.sample(8), buf.sample(8, selector=per), buf.sample(4, selector=epochs)
    return [*(batch.ids.tolist() for batch in batches), mix.sample(5).source.tolist()]


def write_bucket(folder):
    """Under "whole" is a snapshot. Under "staged", an upload of a later one was cut off just after its switch."""
    with ReplayBuffer(folder / "store", 6, 4, history=True) as buf, as_bucket(folder):
        buf.extend(steps(range(7)))
        buf.label(0, task="early")
        buf.snapshot("s3://bucket/whole")
        buf.snapshot("s3://bucket/staged")
        buf.extend(steps(range(7, 11)))
        buf.label(5, task="late")
        with (
            mock.patch("mmreplay.store.bucket.client.Bucket.copy", side_effect=EOFError),
            contextlib.suppress(EOFError),
        ):
            buf.snapshot("s3://bucket/staged")
    shutil.rmtree(folder / "store")


def views():
    return [
        Offsets({"reward": [-1, 0], "obs": 1}, fill="zero"),
        WholeEpisodes(),
        Window(2, stride=2, once=["note"]),
        NStep(2, 0.5, next=["value"], stack=2),
    ]


def fields():
    return [Field(**options) for some in FIELDS.values() for options in some.values()]


def write_pickles(folder):
    """The classes and the arguments that are new in release 0.2."""
    buf = ReplayBuffer(folder / "store", split=8, limit=LIMIT)
    buf.extend(steps(range(40)))
    memories = seeded.ReplayMemory(4, 1, mask=True), split.ReplayMemory(4, path=folder / "classic")
    for n in range(6):
        for memory in memories:
            memory.push(np.full(2, n), n, n / 2, np.full(2, n + 1), float(n != 4))
    values = {
        "buffer": buf,
        "listed": buf.subset([5, 15]),
        "holdout": buf.holdout(0.5, seed=0),
        "rule": buf.subset(is_late),
        "queue": Queue(buf, "learner", fallback=True, timeout=2),
        "mix": Mix([buf, buf.subset([0])], [1, 3], shuffle=True),
        "views": views(),
        "fields": fields(),
        "batch": buf.get([0, 1], view=Offsets({"reward": [-1, 0]})),
        "stats": buf.stats("reward", quantiles=[0, 1]),
        "memories": memories,
    }
    dump(values, folder / "values.pickle")
    buf.close()
    for memory in memories:
        memory.store.close()


def is_late(table):
    """A pickle names this function."""
    return table["first_id"] >= 30


def every_kind(ids):
    return {field: values for name in FIELDS for field, values in steps(ids, name).items()}


def write_export(folder):
    """A Parquet file, which declares each kind of field again when it is imported."""
    schema = {field: Field(**options) for some in FIELDS.values() for field, options in some.items()}
    with ReplayBuffer(folder / "store", schema=schema) as buf:
        buf.extend(every_kind(range(7)))
        buf.end_episode(task="fold", score=0.5)
        buf.attrs["env"] = "Golden-v0"
        export_dataset(buf, folder / "steps.parquet")
    shutil.rmtree(folder / "store")


STORES = {
    **{name: partial(write, encoding=name) for name in (*ENCODINGS, *FIELDS)},
    **{name: partial(write_ends, name=name) for name in ENDS},
    **{name: partial(write_log, name=name) for name in ("labels", "history")},
    "declared": write_declared,
    "long-log": write_long_log,
    "copied": write_copied,
    "changed": write_changed,
    "incoming": write_incoming,
    "in-step": write_in_step,
}
"""The writers of the archives that are one store each."""
BUNDLES = {"checkpoint": write_checkpoint, "bucket": write_bucket, "pickles": write_pickles, "export": write_export}
"""The writers of the other archives."""
