"""Work must be in proportion to the job. These tests count rows, bytes and calls, and time nothing."""

import gc
import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mmreplay import Episodes, Epochs, Field, Newest, NStep, Prioritized, ReplayBuffer, Window, export_dataset
from mmreplay.errors import NotEnoughStepsError
from mmreplay.sampling.steps import Steps
from mmreplay.sampling.tree import Tree

from .helpers import in_child


@pytest.fixture
def follows(monkeypatch):
    """The number of links that each walk has followed."""
    counts, real = [], Steps.follow

    def follow(steps, ids, length, **options):
        counts.append(ids.size * length)
        return real(steps, ids, length, **options)

    monkeypatch.setattr(Steps, "follow", follow)
    return counts


def peak_memory(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def disk_use(path):
    return sum(entry.stat().st_blocks * 512 for entry in path.rglob("*"))


def episodes_of_1000(path, envs, count=400_000):
    buf, ids = ReplayBuffer(path, seed=0), np.arange(count)
    block = {"reward": np.ones(count), "next_n": ids, "done": ids // envs % 1000 == 999}
    buf.vector_writer(envs).extend(block, ids % envs) if envs > 1 else buf.extend(block)
    return buf


def trees():
    gc.collect()
    return [found for found in gc.get_objects() if type(found) is Tree]


def test_selectors_that_are_dropped_take_their_trees_along(path):
    buf, before = ReplayBuffer(path), len(trees())
    buf.extend(n=range(100))
    kept = [Prioritized(buf, 1 + k / 100) for k in range(10)]
    for per in kept:
        buf.sample(1, selector=per)
    theirs = trees()
    for k in range(100):
        buf.sample(1, selector=Prioritized(buf, k / 100))
        buf.sample(1, selector=kept[0], view=Window(1 + k % 50))
    for per in kept[1:]:
        buf.sample(1, selector=per)
    assert len(trees()) - before <= 22 and len(set(trees()) - set(theirs)) <= 12


@pytest.mark.parametrize(
    "view", [Window(2000), Window(20_000), Window(200_000, across_episodes=True)], ids=["2k", "20k", "across"]
)
@pytest.mark.parametrize("selector", [None, "prioritized", Epochs(0), Newest(20_000), Episodes([0])])
def test_a_window_that_fits_nowhere_is_refused_after_little_work(fast, follows, view, selector):
    buf = episodes_of_1000(fast, 400 if view.across_episodes else 1, 400_000 if view.length < 10**5 else 200_400)
    selector = Prioritized(buf) if selector == "prioritized" else selector
    with pytest.raises(NotEnoughStepsError, match="long enough|draws only from"):
        buf.sample(32, view=view, selector=selector)
    assert sum(follows) < 8 * len(buf) and max(follows) < 300_000


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("selector", [None, "prioritized", "epochs"])
def test_the_few_long_windows_that_fit_are_found(fast, follows, envs, selector):
    buf, count = episodes_of_1000(fast, 1, 200_000), 5004 * envs
    block = {"reward": np.ones(count), "next_n": np.arange(count) + 200_000, "done": np.zeros(count, bool)}
    buf.vector_writer(envs).extend(block, np.arange(count) % envs)
    selector = {None: None, "prioritized": Prioritized(buf), "epochs": Epochs(0)}[selector]
    batch = buf.sample(5 * envs, replace=False, view=Window(5000), selector=selector, fields="next_n")
    assert sorted(batch.ids) == list(range(200_000, 200_000 + 5 * envs))
    assert (batch["next_n"] == batch.ids[:, None] + envs * np.arange(5000)).all() and sum(follows) < 4_000_000


@pytest.mark.parametrize("envs", [1, 4])
def test_a_huge_n_costs_what_the_episodes_do(fast, follows, envs):
    batch = episodes_of_1000(fast, envs, 200_000).sample(64, view=NStep(10**9, 0.999))
    left = 1000 - batch.ids // envs % 1000
    np.testing.assert_allclose(batch["reward"], (1 - 0.999**left) / 0.001)
    assert (batch["next_n"] == batch.ids + (left - 1) * envs).all() and not batch.discount.any()
    assert sum(follows) < 64 * 3000


def test_an_export_follows_many_episodes_at_once(fast, follows):
    buf, ids = ReplayBuffer(fast / "store"), np.arange(20_000)
    buf.vector_writer(1000).extend({"n": ids}, ids % 1000)
    with np.load(export_dataset(buf, fast / "out.npz")) as file:
        assert (file["n"] == ids.reshape(20, 1000).T.ravel()).all() and len(follows) < 5


def test_one_long_episode_is_put_together_once(fast, monkeypatch):
    buf, joined = ReplayBuffer(fast), []
    buf.extend(x=np.zeros(2_000_000, bool))
    for name in ("append", "concatenate"):
        real = getattr(np, name)
        monkeypatch.setattr(np, name, lambda *a, real=real, **k: (joined.append((r := real(*a, **k)).size), r)[1])
    assert len(buf.episode(0)["x"]) == 2_000_000 and sum(joined) < 12_000_000


def test_the_episode_table_takes_little_more_memory_than_it_has(fast):
    buf = ReplayBuffer(fast)
    buf.extend(reward=np.ones(1_000_000, np.float32), done=np.ones(1_000_000, bool))
    table, peak = peak_memory(buf.episodes)
    assert len(table["end"]) == 1_000_000 and peak < 1.2 * sum(column.nbytes for column in table.values())


@pytest.mark.parametrize(
    ("capacity", "step"),
    [
        (10**12, {"x": "a"}),
        (10**12, {"x": 1.0}),
        *((None, dict.fromkeys(map(str, range(n)), v)) for n, v in [(1000, 1.0), (300, "a")]),
    ],
    ids=["huge text", "huge", "wide", "wide text"],
)
def test_a_few_steps_take_little_disk(fast, capacity, step):
    with ReplayBuffer(fast, capacity) as buf:
        for _ in range(10):
            buf.add(step)
        Prioritized(buf).update([0], 2)
    assert disk_use(fast) < 70e6


def test_a_wide_store_grows_its_reserves(fast):
    buf, numbers = ReplayBuffer(fast), np.arange(30_000.0)
    buf.extend(dict.fromkeys(map(str, range(100)), numbers[:20_000]))
    for n in numbers[20_000:].tolist():
        buf.add(dict.fromkeys(buf._store.session.meta.fields, n))
    assert (buf.get(buf.ids, fields="99")["99"] == numbers).all() and buf.verify() and disk_use(fast) < 100 * 600_000


def test_300_text_fields_with_256_descriptors(fast):
    def child():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with ReplayBuffer(fast, split=2) as buf:
            for n in range(3):
                buf.add({str(k): f"{k}-{n}" for k in range(300)})
            assert buf.get([2, 0])["299"].tolist() == ["299-2", "299-0"] and buf.verify()

    in_child(child)


def test_a_flush_syncs_only_what_has_changed(fast, monkeypatch):
    def flushed():
        synced.clear()
        buf.flush()
        return sorted(name for name in synced if "/c." in name)

    with ReplayBuffer(fast, split=2, schema={"v": Field(mutable=True)}) as buf:
        buf.extend(v=np.arange(400))
    buf, other, synced, real = ReplayBuffer(fast), ReplayBuffer(fast), [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.readlink(f"/proc/self/fd/{fd}")), real(fd)))
    assert flushed() == [] and len(synced) < 3
    other.update([20], v=[0])
    other.attrs["a"] = 1  # a commit that is no flush
    assert flushed() == [f"{fast}/_mmreplay/priority/c.10", f"{fast}/v/c.10"] and flushed() == []


def test_a_commit_leaves_updated_rows_to_the_flush(path):
    def written():
        return int(Path("/proc/self/io").read_text().split("\nwrite_bytes:")[1].split()[0])

    buf, rows = ReplayBuffer(path, schema={"v": Field(mutable=True)}), np.ones((500, 10_000), np.float32)
    before = written()
    buf.extend(v=rows)
    if written() - before < rows.nbytes:
        pytest.skip("needs a filesystem that counts what it writes")
    for turn in range(8):
        buf.update(np.arange(500), v=rows * turn)
        buf.add(v=rows[0])
        buf._store.session.commit()
    assert written() - before < 5 * rows.nbytes  # twice, unless the kernel steps in; and not 9 times
