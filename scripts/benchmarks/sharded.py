"""One shard on Ray, against an actor that does nothing but return arrays."""

import collections
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import offline
import ray

from mmreplay.integrations.ray import ShardedReplayBuffer

from .data import adder, make_images, make_steps
from .harness import Row, in_turns


class Bare:
    def __init__(self) -> None:
        self.batches: dict[int, dict[str, Any]] = {}

    def keep(self, size: int, batch: dict[str, Any]) -> None:
        self.batches[size] = {name: rows.copy() for name, rows in batch.items()}

    def batch(self, size: int) -> dict[str, Any]:
        return self.batches[size]

    def take(self, _: object) -> None:
        pass


def ahead(call: Any, count: int) -> None:
    """With as many calls under way as `batches` has."""
    calls = collections.deque(call() for _ in range(2))
    for at in range(count):
        if at + 2 < count:
            calls.append(call())
        ray.get(calls.popleft())


def run(folder: Path) -> Iterator[Row]:
    with offline.ray_cluster(folder, "a"), ShardedReplayBuffer(folder / "images", capacity=20_000) as buf:
        images = make_images(1000)
        ray.cloudpickle.register_pickle_by_value(__import__(__name__, fromlist=["Bare"]))
        bare = ray.remote(Bare).remote()
        for _ in range(20):
            buf.extend(images)
        buf.flush()
        for size in (32, 256):
            bare.keep.remote(size, {name: rows[:size] for name, rows in images.items()})
            for _ in range(100):  # until every page has been touched, as in a run that has gone on for a while
                buf.sample(1024)
            ask, title = partial(bare.batch.remote, size), f"one shard, `sample({size})` of 28 KB rows"
            calls = {
                "view": partial(buf.sample, size, copy=False),
                "bare view": lambda ask=ask: ray.get(ask()),
                "own": partial(buf.sample, size),
                "bare own": lambda ask=ask: {name: np.array(rows) for name, rows in ray.get(ask()).items()},
            }
            took = in_turns(calls, 60)
            yield Row(f"{title}, `copy=False`", took["view"], "a bare actor", took["bare view"], better_by=0.7)
            yield Row(title, took["own"], "a bare actor and a copy", took["bare own"], better_by=0.7)
            yield Row(title, took["own"], "a bare actor", took["bare view"], better_by=0.7)
            calls = {
                "ours": lambda size=size: collections.deque(buf.batches(size, count=100), 0),
                "bare": partial(ahead, ask, 100),
            }
            ours, theirs = (seconds / 100 for seconds in in_turns(calls, 1, 9).values())
            yield Row(f"one shard, `batches({size})`", ours, "a bare actor", took["bare view"], better_by=0.7)
            yield Row(f"one shard, `batches({size})`", ours, "a bare actor, asked ahead", theirs)

        parcel = {name: rows[:128] for name, rows in images.items()}
        calls = {"ours": lambda: (buf.extend(images), buf._own_writer().flush())}
        took = in_turns({**calls, "bare": lambda: ahead(partial(bare.take.remote, parcel), 8)}, 3)
        yield Row("one shard, writing 28 KB steps, each", took["ours"] / 1000, "a bare actor", took["bare"] / 1024)
        with ShardedReplayBuffer(folder / "small") as one, ShardedReplayBuffer(folder / "wide", shards=4) as four:
            for target in (one, four):
                target.extend(make_steps(400_000))
                target.flush()
            took = in_turns({"1": partial(one.sample, 256), "4": partial(four.sample, 256)}, 100)
            yield Row("four shards, `sample(256)` of small steps", took["4"], "one shard", took["1"])
            took = in_turns({"add": adder(one), "call": lambda: ray.get(bare.take.remote(0))}, 1024, 5)
            yield Row("one shard, `add` of a small step", took["add"], "a call a step", took["call"])
