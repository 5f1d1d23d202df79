"""On a real cluster of two nodes, "a" and "b". Starting actors is slow, so each test tells a long story."""

import math
import multiprocessing
import os
import shutil
import signal
import time
import warnings
from unittest import mock

import numpy as np
import offline
import pytest
import ray

import mmreplay
from mmreplay import Field, Newest, NStep, Offsets, Prioritized, Queue, RateLimit, ReplayBuffer, Window
from mmreplay.errors import (
    ClosedError,
    NotEnoughStepsError,
    NotLiveError,
    ReplayError,
    SchemaError,
    StoreExistsError,
    StoreNotFoundError,
)
from mmreplay.integrations.ray import ShardedReplayBuffer, ShardUnavailableError, ShardWarning, channel

from ...helpers import ROOT, SCHEMAS, assert_frequencies, assert_whole, numbers, steps

ENCODING = "pooled-zstd"


def write(buf, spans, encoding="raw"):
    writer = buf.writer()  # never closed
    for span in spans:
        writer.extend(steps(span, encoding, np.arange(len(span)) == len(span) - 1))


def on(node, function, *args):
    return ray.remote(function).options(resources={node: 1}).remote(*args)


def stored(folder, name, encoding="raw"):
    """The numbers in each shard, by its node and number."""
    found = {}
    for path in sorted(folder.glob(f"*/{name}/shard-*")):
        with ReplayBuffer(path, mode="r") as shard:
            assert shard.verify() == len(shard)
            found[path.parent.parent.name, int(path.name[-3:])] = numbers(shard, encoding)
    return found


def eventually(condition):
    deadline = time.monotonic() + 90
    with warnings.catch_warnings(action="ignore", category=ShardWarning):
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)


def pinned(buf, writer, shard):
    """A block in which the writer's episodes begin on `shard`.

    The keeper is not asked, since it grants no lease on a shard whose last ping was slow, as it is on a busy machine.
    """
    return mock.patch.object(writer._outbox._leases, "_request", return_value=(shard, buf._cluster.actors[shard], 1000))


class OddError(Exception):
    def __init__(self, code, reason):  # pickle calls this with the one argument below
        super().__init__(f"{code}: {reason}")


class Failing:
    def __init__(self, in_result=False):
        self.in_result = in_result

    def read(self, steps, ids, fields):
        if self.in_result:
            return {"x": np.full(len(ids), OddError(1, "no"), object)}, {}
        raise OddError(1, "no")


def sampling(folder):
    buf = ShardedReplayBuffer("$DISK/s", capacity=1000, schema=SCHEMAS[ENCODING], seed=0, timeout=120)
    with pytest.raises(NotEnoughStepsError, match="0 steps"):
        buf.sample(1)
    here, there = [range(10)], [range(100, 104), range(104, 130)]
    ray.get([on("a", write, buf, here, ENCODING), on("b", write, buf, there, ENCODING)])
    found = stored(folder, "s", ENCODING)
    assert found == {("a", 0): list(range(10)), ("b", 1): list(range(100, 130))}, found
    assert (len(buf), buf.wait(40, 1), buf.shards, buf.schema["obs"].codec) == (40, 40, 2, "zstd")

    everything = [*range(10), *range(100, 130)]
    assert_whole(batch := buf.sample(20_000), ENCODING)
    assert_frequencies(batch["n"], dict.fromkeys(everything, 1))
    assert_frequencies(batch["n"][:4000], dict.fromkeys(everything, 1))  # rows are not sorted by shard
    assert batch["obs"].flags.writeable and sorted(buf.sample(40, replace=False)["n"]) == everything
    with pytest.raises(NotEnoughStepsError, match="40 steps"):
        buf.sample(41, replace=False)
    assert (buf.get(grid := batch.ids[:6].reshape(2, 3))["n"] == batch["n"][:6].reshape(2, 3)).all()
    assert (buf.locate(grid)[0] == (buf.get(grid)["n"] >= 100)).all() and buf.get([])["n"].shape == (0,)
    with pytest.raises(NotLiveError, match="none of the 2 shards"):
        buf.get(-1)

    windows = buf.sample(8000, view=Window(8), fields="n")
    assert_frequencies(windows["n"][:, 0], dict.fromkeys([0, 1, 2, *range(104, 123)], 1))
    assert (np.diff(windows["n"]) == 1).all() and (buf.get(windows.step_ids[:9])["n"] == windows["n"][:9]).all()
    assert buf.sample(50, view=Window(20))["n"].min() >= 104
    with pytest.raises(NotEnoughStepsError, match="long enough"):
        buf.sample(1, view=Window(27))
    padded = buf.sample(99, view=Window(8, pad=True))
    assert ((padded.step_ids == -1) == ~padded.valid).all() and not padded.valid.all()
    assert set(buf.sample(999, view=NStep(2, 0.5)).discount) == {0, 0.25}
    with mock.patch.object(buf, "_request_batch", wraps=buf._request_batch) as requests:
        assert [len(one["n"]) for one in buf.batches(5, count=3, fields="n", copy=False)] == [5, 5, 5]
    assert requests.call_count == 3
    with pytest.raises(SchemaError, match="unknown field 'x'"):
        next(buf.batches(5, count=1, fields="x"))
    for view in (Failing(), Failing(in_result=True)):
        with pytest.raises(ReplayError, match="cannot be unpickled") as caught:
            buf.sample(4, view=view)
        assert type(caught.value) is ReplayError and "OddError" in str(caught.value)
    with pytest.raises(TypeError, match="expected None or a Prioritized"):
        buf.sample(1, selector=Newest(3))

    per, every = Prioritized(buf, alpha=1, beta=0.5, eps=0), buf.sample(40, replace=False)
    ray.get(on("b", lambda: per.update(every.ids, priorities := np.where(every["n"] < 10, 9.0, 1)) or priorities))
    assert per.total_mass() == 120 and (per.priorities(every.ids) == np.where(every["n"] < 10, 9, 1)).all()
    batch = buf.sample(20_000, selector=per, fields="n")
    assert_frequencies(batch["n"], {n: 9 if n < 10 else 1 for n in everything})
    np.testing.assert_allclose(batch.weights, np.where(batch["n"] < 10, 1 / 3, 1), 1e-6)
    starts = buf.sample(8000, selector=per, view=Window(8), fields="n")["n"][:, 0]
    assert_frequencies(starts, {**dict.fromkeys(range(3), 9), **dict.fromkeys(range(104, 123), 1)})
    assert sorted(buf.sample(40, selector=per, replace=False)["n"]) == everything
    ray.get(on("b", write, buf, [range(130, 131)], ENCODING))
    assert per.total_mass() == 129  # a new step gets the largest priority of any shard

    with pytest.raises(StoreExistsError):
        ShardedReplayBuffer("$DISK/s", mode="x")
    with pytest.raises(SchemaError, match="shards=3"):
        ShardedReplayBuffer("$DISK/s", shards=3)
    with ShardedReplayBuffer("$DISK/s") as second:
        buf.close()
        assert (second.capacity, len(second)) == (1000, 41)
    with pytest.raises(ClosedError):
        len(buf)
    with mmreplay.merge(sorted(folder.glob("*/s/shard-*")), folder / "merged") as merged:
        assert numbers(merged, ENCODING) == [*everything, 130] and len(merged.episodes()["length"]) == 4


def writing(folder):
    root = folder / "shared/w"  # which both nodes see
    with ShardedReplayBuffer(root, shards=3, capacity=300, schema={"value": Field(mutable=True)}) as buf:
        with pytest.raises(SchemaError, match="'done' ends episodes"):
            buf.add(value=0.0, done="yes")
        value = np.zeros(())
        for n in range(290):  # one writer fills all shards
            value[...] = n
            buf.add(value=value, done=n % 5 == 4, info={})
        with pytest.raises(SchemaError, match="'value' got the shape"):
            buf.add(value=[1, 2], done=False)
        buf.flush()
        batch = buf.sample(290, replace=False)
        assert sorted(batch["value"]) == list(range(290)) and len({one["node"] for one in buf.status()}) == 2
        with mock.patch.object(buf._cluster, "keeper", None):  # the schema is known, so it is not needed
            buf.update(batch.ids, value=batch["value"] // 5)
        windows = buf.sample(500, view=Window(5))["value"]
        assert (windows == windows[:, :1]).all() and len(set(windows[:, 0])) > 50

        with buf.vector_writer(3, batch_steps=4, max_in_flight=2) as vector:
            for t in range(40):
                vector.add(value=[1000, 1001, 1002], done=[t % 8 == 7, False, False], where=[True, t < 30, t % 2 == 0])
                if t in (9, 20):
                    t == 9 or vector.flush()
                    with pytest.raises(NotImplementedError, match="success"):
                        vector.end_episode(success=True)
                    vector.end_episode([False, True, False])
                assert sum(len(channel.in_flight) for channel in vector._outbox._channels.values()) <= 2
        assert vector.stored == 90
    lengths = {1000: [], 1001: [], 1002: []}
    for path in root.glob("shard-*"):
        with ReplayBuffer(path, mode="r") as shard:
            table = shard.episodes()
            for env, length in zip(shard.get(table["last_id"])["value"], table["length"], strict=True):
                lengths.get(env, []).append(length)
    assert {env: sorted(some) for env, some in lengths.items()} == {1000: [8] * 5, 1001: [9, 10, 11], 1002: [20]}
    with ShardedReplayBuffer(root, mode="r+") as again:
        assert again.shards == 3 and len(again) > 280


def beginnings():
    with ShardedReplayBuffer("$DISK/b", capacity=40) as buf:
        buf.extend(n=range(10))
        assert buf.wait(10, 0) == 10  # a thread reads its own writes
        with pytest.raises(SchemaError, match="'n'"):
            ShardedReplayBuffer("$DISK/b", schema={"n": Field(dtype="float32")})

        @ray.remote(resources={"b": 1})
        def captured():  # Ray keeps the function, so this handle is never dropped
            buf.extend(n=range(100, 120))

        ray.get(captured.remote())
        assert buf.wait(30, 30) == 30 and set(buf.sample(999, view=Window(8))["n"][:, 0] >= 100) == {False, True}
        with buf.writer() as writer, pinned(buf, writer, 0):
            for n in range(20):  # these push the only long episode out of shard 0
                writer.extend(n=[n])
                writer.end_episode()
            with pytest.raises(NotImplementedError, match="success"):
                writer.end_episode(success=True)
        assert buf.sample(99, view=Window(8))["n"].min() >= 100
        for call, named in [
            (buf.state_dict, "a sharded buffer has no state_dict"),
            (lambda: Queue(buf, "learner"), "a Queue needs the ids of one store"),
            (lambda: buf.wait(1, view=Window(8)), r"view=Window\(8\)"),
            (lambda: ShardedReplayBuffer("unused", limit=RateLimit(8)), "got limit=RateLimit"),
        ]:
            with pytest.raises(NotImplementedError, match=named):
                call()
        with pytest.raises(ClosedError):
            writer.end_episode()
        for error in (OSError("it failed"), MemoryError("it failed")):
            an_error_in_the_background(buf, error)
        dropped_writers(buf)


def an_error_in_the_background(buf, error):
    """While the error waits for the caller, the steps for the other shard are still sent."""
    with buf.writer(batch_steps=2) as writer:
        outbox = writer._outbox
        with outbox._mutex:  # which holds up the background thread
            outbox._next_send = math.inf
            with pinned(buf, writer, 1):
                writer.extend(n=[1, 2])  # a full parcel, which is sent at once
            writer.end_episode()
            outbox._channels[1].await_oldest = mock.Mock(side_effect=error)
            outbox._leases.overruns[1] = 0
            with pinned(buf, writer, 0):
                writer.add(n=3)
            outbox._next_send = 0
        eventually(lambda: writer.stored == 1)
        with pytest.raises(type(error), match="it failed") as caught:
            writer.flush()
        assert caught.value.__notes__[0].startswith("The last 2 steps for shard 1")
    assert (writer.stored, writer.in_doubt) == (1, 2)


def dropped_writers(buf):
    """A writer delivers its steps when it is dropped, whatever its background thread is doing."""
    writer = buf.writer()
    outbox = writer._outbox
    with outbox._mutex:
        writer.add(n=0)
        time.sleep(0.3)  # by now the thread waits for the mutex
        del writer
        assert outbox.closed and outbox.stored == 1

    writers = [buf.writer()]
    outbox = writers[0]._outbox
    with outbox._mutex:
        writers[0].add(n=0)
        outbox._send_what_is_due = writers.clear  # as if the garbage collector ran on that thread
    eventually(lambda: outbox.closed and outbox.stored == 1)


def agents():
    with ShardedReplayBuffer("$DISK/g", shards=1) as buf:
        for t in range(6):  # the first episode ends when its second agent does, and the next runs out of time
            dones = {"red": t in (1, 2), "blue": t == 2}
            buf.add(t=t, next_t=t + 1, rewards={"red": 1.0, "blue": 2.0}, dones=dones, timeouts=t == 5)
        batch = buf.sample(6, replace=False, view=NStep(5, 1.0))
        order = batch["t"].argsort()
        assert batch["rewards"]["blue"][order].tolist() == [6, 4, 2] * 2
        assert batch.discount[order].tolist() == [0, 0, 0, 1, 1, 1]


def media():
    buf = ShardedReplayBuffer("$DISK/m", schema={**SCHEMAS["media"], "extra": Field(default=7)}, seed=0, timeout=120)
    writer, vector = buf.writer(), buf.vector_writer(1)
    with pinned(buf, writer, 0), pinned(buf, vector, 1):
        writer.extend(given := steps([0, 1], "media", [False, False]))
        given["tokens"][1][:] = given["film"][:] = 0  # the writer has taken copies
        for n in (2, 4):
            writer.add(steps(n, "media", n == 4))
        with pytest.raises(SchemaError, match="'camera' got 3 bytes"):
            writer.add({**steps(5, "media"), "camera": b"abc"})
        for n in range(99, 125):
            vector.add(steps([n], "media"))
    buf.flush()
    for view in (None, Window(2, stride=4), Offsets({name: [0, 1] for name in buf.schema})):
        for _ in range(2):
            batch = buf.sample(100, view=view)
            assert (batch.pop("extra") == 7).all()
            assert_whole(batch, "media")
    assert batch.masks["n"].shape == (100, 2)
    grid = buf.get(batch.ids.reshape(4, 25))
    assert grid.pop("extra").shape == (4, 25)
    assert_whole(grid, "media")
    for selector in (None, Prioritized(buf)):
        starts = buf.sample(7000, view=Window(2, stride=4), selector=selector, fields="n")["n"][:, 0]
        assert_frequencies(starts, dict.fromkeys([0, 99, 103, 107, 110, 114, 118, 121], 1))
        episodes = buf.sample_episodes(900, selector=selector)
        assert_frequencies(episodes["n"][:, 0], dict.fromkeys([0, 99, 110], 1))
    assert episodes["tokens"].shape == (900, 11, 3, 2) and set(episodes["info"]["blob"][~episodes.valid]) == {b""}
    assert (episodes.lengths["tokens"] == episodes["n"] % 4).all()
    assert ((episodes.step_ids >= 0) == episodes.valid).all() and set(episodes.episode_length) == {4, 11}
    assert len(set(buf.sample_episodes(3, replace=False).ids)) == 3
    pairs = buf.sample(200, view=NStep(1, next="tokens", stack=2))
    assert (pairs.lengths["next_tokens"][:, 0] == pairs["n"] % 4)[~pairs["terminated"]].all()

    with pinned(buf, writer, 0), mock.patch.object(channel, "Parcel", wraps=channel.Parcel) as parcels:
        writer.extend({**steps(range(12), "media"), "tokens": np.ones((12, 1 << 17, 2), np.int32)})
        writer.flush()
    assert max(len(call.kwargs["envs"]) for call in parcels.call_args_list) == 4  # of 1 MiB each
    buf.close()


def sampling_and_writing(tmp_path):
    with pytest.raises(RuntimeError, match="ray.init"):
        ShardedReplayBuffer(tmp_path)
    with offline.ray_cluster(tmp_path, "a", "b"):
        sampling(tmp_path)
        writing(tmp_path)
        beginnings()
        agents()
        media()


def act(buf, first, stop_file):
    with buf.writer(batch_steps=16) as writer:
        n = first
        while not os.path.exists(stop_file):
            writer.extend(steps(range(n, n := n + 7)))
            time.sleep(0.002)
    return range(first, first + writer.stored), n


def kill_shards_under_load(buf, folder):
    actors = [on(node, act, buf, at * 10**7, folder / "stop") for at, node in enumerate("abb")]
    eventually(lambda: all(status.get("ids") for status in buf.status()))  # each must be able to fill a batch alone
    for shard in (0, 1, 1, 0):
        before = buf.status()[shard]
        eventually(lambda k=shard, old=before: buf.status()[k].get("ids", old["ids"]).stop > old["ids"].stop + 300)
        os.kill(before["pid"], signal.SIGKILL)
        with warnings.catch_warnings(action="ignore", category=ShardWarning):  # unless Ray holds the call meanwhile
            assert_whole(buf.sample(64))
        eventually(lambda k=shard: not buf.status()[k]["away"])
        assert (after := buf.status()[shard])["node"] == before["node"] and after["pid"] != before["pid"]
    (folder / "stop").touch()
    results = ray.get(actors)
    assert all(acknowledged.stop == end for acknowledged, end in results)
    found = stored(folder, "k")
    # A writer whose lease runs out while its own shard is away goes on at the other.
    assert sorted(found["a", 0] + found["b", 1]) == [n for acknowledged, _ in results for n in acknowledged]


class Actor:
    def __init__(self, buf):
        self.buf = buf

    def size(self):
        return len(self.buf)


def lose_a_node(buf, cluster):
    writer, torn = buf.writer(), buf.writer(batch_steps=4, max_in_flight=1)
    for one in (writer, torn):
        with pinned(buf, one, 1):  # which is on the other node
            one.add(steps(0))
        one.flush()
    size, buf._cluster.timeout = len(buf), 3
    os.kill(pid := buf.status()[1]["pid"], signal.SIGSTOP)  # first it goes silent, as behind a broken switch
    with pytest.warns(ShardWarning, match="shard 1.*GetTimeoutError"):
        assert len(buf) < size
    writer.add(steps(1))
    began = time.monotonic()
    with pytest.raises(ShardUnavailableError, match="shard 1") as caught:
        writer.flush()
    assert time.monotonic() - began < 10 and "last 1 steps" in caught.value.__notes__[0]
    writer.add(steps(2))
    writer.close()
    assert (writer.stored, writer.in_doubt) == (2, 1)
    torn.extend(steps(range(1, 5), ended=[0, 0, 0, 1]))  # in flight to the silent shard
    torn._outbox._leases.overruns[1] = 0
    with pinned(buf, torn, 0), pytest.raises(ShardUnavailableError):
        torn.extend(steps(range(20, 30), ended=[0] * 10))  # held up on its way to the sound one
    torn.add(steps(40))
    torn.close()
    assert (torn.stored, torn.in_doubt) == (6, 10)
    with ReplayBuffer(cluster.folder / "a/k/shard-000", mode="r") as shard:
        assert shard.episodes()["length"][-2:].tolist() == [4, 1]
    size += 5
    with pytest.warns(ShardWarning, match="shard 1"):
        assert not buf.locate(buf.sample(99).ids)[0].any()
    with pytest.raises(ShardUnavailableError, match="shard 1"):
        buf.flush()
    cluster.kill("b", pid)
    cluster.start("b")
    eventually(lambda: len(buf) == size + 1)

    buf._cluster.timeout = 60
    ray.kill(buf._cluster.keeper, no_restart=False)  # which takes the shards with it
    time.sleep(1)
    buf.add(steps(3))
    buf.flush()
    eventually(lambda: len(buf) == size + 2)
    return size + 2


def failures(tmp_path):
    with offline.ray_cluster(tmp_path, "a", "b") as cluster:
        buf = ShardedReplayBuffer("$DISK/k", timeout=60)
        kill_shards_under_load(buf, tmp_path)
        size = lose_a_node(buf, cluster)
        assert ray.get(ray.remote(Actor).remote(buf).size.remote()) == size
    with offline.ray_cluster(tmp_path, "b") as cluster:
        with pytest.raises(StoreNotFoundError, match=r"shards \[0\] of the 2"):
            ShardedReplayBuffer("$DISK/k")
        with pytest.raises(StoreNotFoundError, match="no node has"):
            ShardedReplayBuffer("$DISK/other", mode="r+")
        cluster.start("a")
        with ShardedReplayBuffer("$DISK/k") as buf:
            assert len(buf) == size
        for path in tmp_path.glob("*/k/shard-*"):
            shutil.rmtree(path)
        with pytest.raises(StoreNotFoundError, match=r"shards \[0, 1\]"):
            ShardedReplayBuffer("$DISK/k")
        assert not list(tmp_path.glob("*/k/shard-*"))


@pytest.mark.timeout(480)
@pytest.mark.parametrize("story", [sampling_and_writing, pytest.param(failures, marks=pytest.mark.slow)])
def test_on_two_nodes(tmp_path_factory, monkeypatch, story):
    """In a process of its own: one that has run Ray cannot fork safely any more, and other tests fork."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'scripts'}", prepend=":")
    folder = tmp_path_factory.mktemp("nodes")  # on disk, since Ray needs the shared memory
    (process := multiprocessing.get_context("spawn").Process(target=story, args=[folder])).start()
    process.join(450)
    process.kill()
    assert process.exitcode == 0
