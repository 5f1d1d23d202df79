"""The C kernel and its twins write the same bytes, and draw the same batches for a seed."""

import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmreplay import Newest, NStep, Prioritized, ReplayBuffer, Window, kernel
from mmreplay.errors import NotEnoughStepsError
from mmreplay.kernel.moments import column_moments
from mmreplay.kernel.rewards import sum_rewards
from mmreplay.kernel.tree import mass_of, masses_for

from ..helpers import assert_same, assert_whole, contents, create, steps
from ..store.test_model import check_against_the_model
from .both import Spy, needs_kernel, using

pytestmark = needs_kernel


def write_at_random(buf, encoding, seed, calls):
    """Two single writers, and vectors of 1, 3 and 40 environments, take turns."""
    rng, fresh = np.random.default_rng(seed), itertools.count()
    singles, vectors = [buf, buf.writer()], {count: buf.vector_writer(count) for count in (1, 3, 40)}

    def some(count):
        return steps([next(fresh) for _ in range(count)], encoding, rng.random(count) < 0.1)

    for _ in range(calls):
        single, count = singles[rng.integers(2)], rng.choice([1, 3, 3, 3, 40])
        match rng.integers(8):
            case 0 | 1:
                single.add(steps(next(fresh), encoding))
            case 2:
                single.extend(some(rng.choice([1, 2, 30])))
            case 3 | 4:
                vectors[count].add(some(count))
            case 5:
                vectors[count].add(some(count), where=rng.random(count) < 0.7)
            case 6:
                vectors[count].extend(some(30), rng.integers(rng.choice([1, count]), size=30))
            case 7:
                vectors[count].end_episode(rng.random(count) < 0.3)
    buf.add(steps(next(fresh), encoding))


def chunk_files(path):
    """The mark of a stream's newest step has its writer's token, which is made the same in all stores."""
    files = {name: data for name, data in contents(path).items() if "/c." in name}
    for name in [name for name in files if "/next/" in name]:
        files[name] = np.maximum(np.frombuffer(files[name], np.int64), -1).tobytes()
    assert any("/next/" in name for name in files)
    return files


@pytest.mark.parametrize(("split", "capacity"), [(7, 50), (64, None), (1000, 300)])
def test_the_same_bytes(fast, encoding, split, capacity):
    for seed in range(2):
        found = []
        for name, native in (("native", kernel.native), ("twin", None)):
            with using(native), create(fast / f"{name}{seed}", encoding, split=split, capacity=capacity) as buf:
                write_at_random(buf, encoding, seed, 60)
                assert buf.verify() == len(buf)
            found.append(chunk_files(buf.path))
        assert found[0].keys() == found[1].keys()
        assert [name for name in found[0] if found[0][name] != found[1][name]] == []


VIEWS = [None, NStep(3, 0.9), NStep(9), Window(4), Window(6, across_episodes=True), Window(8, pad=True)]


def batches(buf, seed):
    rng, found = np.random.default_rng(seed), []
    selectors = [None, Newest(30), Prioritized(buf), Prioritized(buf, alpha=1.5), Prioritized(buf, alpha=0)]
    for selector, view, size in itertools.product(selectors, VIEWS, (1, 70)):
        try:
            batch = buf.sample(size, selector=selector, view=view)
        except NotEnoughStepsError as error:
            found.append({"error": np.array(str(error).replace(str(buf.path), ""))})
            continue
        extras = {name: getattr(batch, name) for name in ("ids", "weights", "discount", "valid")}
        found.append({**batch, **{name: value for name, value in extras.items() if value is not None}})
        if isinstance(selector, Prioritized):
            selector.update(batch.ids, rng.lognormal(0, 3, batch.ids.shape))
            buf.add(steps(rng.integers(1000)))
    return found


def assert_the_same_draws(path, seed):
    found, copy = [], shutil.copytree(path, path.with_name("copy"))
    for folder, native in ((path, Spy()), (copy, None)):
        with using(native), ReplayBuffer(folder, seed=seed) as buf:
            found.append((native, batches(buf, seed)))
        shutil.rmtree(folder)
    for with_kernel, without in zip(found[0][1], found[1][1], strict=True):
        assert_same(with_kernel, without)
    return found[0][0].done


@pytest.mark.parametrize(("split", "capacity"), list(itertools.product([7, 64, 1000], [None, 100])))
def test_the_same_draws(fast, split, capacity):
    with create(fast / "store", split=split, capacity=capacity) as buf:
        write_at_random(buf, "raw", split, 60)
    done = assert_the_same_draws(fast / "store", split)
    tested_apart = {"link", "gather_ragged", "moments"}
    assert set(+done) >= {name for name in dir(kernel.native) if not name.startswith("_")} - tested_apart


def test_the_same_ragged_rows(fast):
    with create(fast / "store", "media", split=7, capacity=100) as buf:
        buf.extend(steps(range(130), "media"))
    for native in (spy := Spy(), None):
        with using(native), ReplayBuffer(fast / "store", mode="r", seed=0) as buf:
            for size in (1, 2, 300) * 5:
                assert_whole(buf.sample(size), "media")
    assert spy.done["gather_ragged"] >= 10


def test_the_same_draws_from_a_tree_of_several_levels(fast):
    with create(fast / "store", capacity=150_000) as buf:
        buf.extend(steps(np.arange(160_003)))
        Prioritized(buf).update(buf.ids, np.random.default_rng(0).lognormal(0, 3, len(buf)))
    assert assert_the_same_draws(fast / "store", 1)["descend"] > 30


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.integers(1, 12), st.sampled_from(["float32", "float64"]), st.floats(0, 1))
def test_the_same_sums_of_rewards(seed, length, dtype, gamma):
    rng = np.random.default_rng(seed)
    chains = np.arange(40 * length).reshape(40, length)
    chains[np.arange(length) >= rng.integers(1, length + 1, (40, 1))] = -1
    rewards, powers = rng.normal(0, 100, chains.shape).astype(dtype), gamma ** np.arange(length + 1.0)
    rewards[chains < 0] = np.nan
    with_kernel = sum_rewards(chains, rewards.copy(), powers)
    with using(None):
        assert_same(dict(enumerate(with_kernel)), dict(enumerate(sum_rewards(chains, rewards, powers))))


@pytest.mark.parametrize("alpha", [0, 0.1, 0.5, 0.6, 0.99, 1])
@pytest.mark.parametrize("eps", [0, 1e-6, 1])
def test_the_table_of_masses_is_right_to_two_parts_in_a_million(alpha, eps):
    priorities = np.float32(10 ** np.random.default_rng(0).uniform(-37, 38, 100_000))
    (values, slopes), bits = masses_for(alpha, eps).table, priorities.view(np.uint32)
    found = values[bits >> 16] + slopes[bits >> 16] * (bits & 0xFFFF)
    np.testing.assert_allclose(found, mass_of(priorities, alpha, eps), rtol=2e-6)


@pytest.mark.slow
def test_the_twins_against_the_model(fast, encoding):
    with using(None):
        check_against_the_model(fast, encoding, examples=10)


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (64, 512), (131, 1029)])
def test_the_same_moments(dtype, shape):
    rows = (np.random.default_rng(0).random(shape) * 255).astype(dtype)
    shifts = rows[-1].astype(np.promote_types(dtype, "f4"))
    distances = rows - shifts.astype(float)
    for native in (spy := Spy(), None):
        with using(native):
            least, most, sums, squares = column_moments(rows, shifts)
        assert (least == rows.min(axis=0)).all() and (most == rows.max(axis=0)).all()
        np.testing.assert_allclose(sums, distances.sum(axis=0), atol=1e-4 * len(rows))
        np.testing.assert_allclose(squares, (distances**2).sum(axis=0), rtol=1e-6)
    assert spy.done["moments"] == 1
