"""The storage and writer under TorchRL's own buffers and samplers."""

import os
import pickle
import signal
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import release
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl import data as rl

from mmreplay import Field, ReplayBuffer
from mmreplay.errors import NotLiveError, ReadOnlyError, SchemaError
from mmreplay.integrations.torchrl import DiskStorage, DiskWriter

from ..helpers import assert_frequencies, finish, start
from ..released import Released

DONE, TRAJECTORY = ("next", "done"), ("collector", "traj_ids")


def steps(first, stop, numbered=False):
    """Episodes of ten steps, each of which spells out its number."""
    n = torch.arange(first, stop)
    obs = n[:, None].float() + torch.arange(3)
    data = {"n": n, "obs": obs, "value": n.float(), "next": {"obs": obs + 1, "done": (n % 10 == 9)[:, None]}}
    if numbered:  # as a collector does, from 0 in every run
        data["collector"] = {"traj_ids": n // 10 - first // 10}
    return TensorDict(data, [len(n)])


class Tree:
    """What TorchRL's prioritized samplers ask of their compiled segment trees."""

    def __init__(self, reduce, identity, size):
        self.reduce, self.values = reduce, np.full(size, identity, np.float32)

    def __getitem__(self, index):
        return self.values[np.asarray(index)]

    def __setitem__(self, index, value):
        self.values[np.asarray(index)] = np.asarray(value)

    def query(self, start, stop):
        return float(self.reduce(self.values[start:stop]))

    def scan_lower_bound(self, mass):
        return np.searchsorted(self.values.cumsum(), np.asarray(mass))


@pytest.fixture(autouse=True)
def trees(monkeypatch):
    """TorchRL's compiled module loads only under the torch that its wheel was built for. The samplers stay real."""
    names = rl.PrioritizedSampler._init.__globals__
    if names["SumSegmentTreeFp32"] is None:
        for bits in (32, 64):
            monkeypatch.setitem(names, f"SumSegmentTreeFp{bits}", partial(Tree, np.sum, 0))
            monkeypatch.setitem(names, f"MinSegmentTreeFp{bits}", partial(Tree, np.min, np.inf))


@pytest.fixture
def make(tmp_path):
    torch.manual_seed(0)
    storages = []

    def make(capacity=32, kind=rl.TensorDictReplayBuffer, sampler=None, **options):
        storages.append(storage := DiskStorage(tmp_path / "store", capacity, **options))
        return kind(storage=storage, writer=DiskWriter(), sampler=sampler, generator=torch.Generator().manual_seed(0))

    yield make
    for storage in storages:
        storage.close()


@pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
def test_equals_torchrls_own_storage_across_restarts(make, kind):
    ours, theirs = make(kind=kind), kind(storage=rl.LazyTensorStorage(32))
    for first, stop in [(0, 7), (8, 30), (31, 45), (46, 77)]:
        assert ours.extend(steps(first, stop)).tolist() == theirs.extend(steps(first, stop)).tolist()
        assert ours.add(steps(stop, stop + 1)[0]) == theirs.add(steps(stop, stop + 1)[0])
        ours.storage.close()
        ours = make(None, kind)
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        for index in [3, slice(None), slice(1, 6, 2), torch.tensor([[0, 5], [2, 2]])]:
            got = ours[index].to_tensordict()
            assert got.batch_size == theirs[index].batch_size and (got == theirs[index].exclude("index")).all()
    assert_frequencies(ours.sample(4000)["n"], dict.fromkeys(range(46, 78), 1))


@pytest.mark.parametrize("count", [15, 45])
def test_resumes_after_a_kill(make, count):
    def run():
        make().extend(steps(0, count))
        os.kill(os.getpid(), signal.SIGKILL)

    (process := start(run)).join(60)
    assert process.exitcode == -signal.SIGKILL
    rb = make()
    assert rb.add(steps(count, count + 1)[0]) == count % 32
    assert sorted(rb["n"].tolist()) == list(range(count + 1))[-32:]


def test_priorities_after_wrapping_and_resuming(make, tmp_path):
    rb = make(8, sampler=rl.PrioritizedSampler(8, 1.0, 1.0))
    rb.extend(steps(0, 11))
    batch = rb.sample(200)
    rb.update_tensordict_priority(batch.set("td_error", batch["n"].float()))
    rb.extend(steps(11, 12))
    weights = {**{n: n for n in range(4, 11)}, 11: 10}
    assert_frequencies(rb.sample(4000)["n"], weights)
    rb.sampler.dumps(tmp_path / "priorities")
    rb.storage.close()
    rb = make(8, sampler=rl.PrioritizedSampler(8, 1.0, 1.0))
    assert_frequencies(rb.sample(4000)["n"], dict.fromkeys(weights, 1))
    rb.sampler.loads(tmp_path / "priorities")
    assert_frequencies(rb.sample(4000)["n"], weights)


def test_the_prioritized_buffer_class(make):
    rb = rl.TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=make().storage)
    rb.set_writer(DiskWriter())
    rb.extend(steps(0, 2).set("td_error", torch.tensor([1e-9, 1.0])))
    assert rb.sample(20)["n"].tolist() == [1] * 20


SLICERS = {
    "plain": lambda: rl.SliceSampler(slice_len=3),
    "flags": lambda: rl.SliceSampler(slice_len=3, end_keys=[DONE, ("next", "absent")]),
    "cached": lambda: rl.SliceSampler(slice_len=3, cache_values=True),
    "prioritized": lambda: rl.PrioritizedSliceSampler(32, 1.0, 1.0, slice_len=3),
}


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("slicer", SLICERS)
def test_slices_cross_no_end_restart_or_seam(make, slicer, numbered):
    restarts = []
    for first, stop in [(0, 5), (5, 26), (26, 37), (37, 68), (68, 75)]:
        rb = make(sampler=SLICERS[slicer]())
        restarts.append(first)
        data = steps(first, stop, numbered)
        for upto, part in [(first, None), (first + 4, data[:4]), (stop, data[4:])]:
            if part is not None:
                rb.extend(part)
            if upto:
                n = rb.sample(1800)["n"].reshape(-1, 3)
                breaks = {*restarts, *range(0, 80, 10)}
                allowed = {k for k in range(max(0, upto - 32), upto - 2) if not {k + 1, k + 2} & breaks}
                assert (n.diff() == 1).all() and set(n[:, 0].tolist()) == allowed
        rb.storage.close()


def test_a_slice_that_another_writer_overwrote_raises(make):
    rb, other = make(8, sampler=rl.SliceSampler(slice_len=8)), make(8)
    other.extend(steps(0, 8))
    index, _ = rb.sampler.sample(rb.storage, 8)
    other.extend(steps(8, 9))
    with pytest.raises(NotLiveError, match="id 0 has expired"):
        rb.storage.get(index)
    assert rb.sample(8)["n"].tolist() == list(range(1, 9))


def episodes_of_td_mpc2():
    """Three episodes of 5 rows. A first row has only an observation, and NaN in the other fields."""
    for number in range(3):
        terminated = torch.tensor([torch.nan, 0, 0, 0, number % 2])
        data = {"n": torch.arange(5) + 5 * number, "terminated": terminated, "episode": torch.full((5,), number)}
        yield TensorDict(data, [5])


@pytest.mark.filterwarnings("ignore:.*NaN:mmreplay.errors.ReplayWarning")
def test_nan_in_a_flag_breaks_no_slice(make):
    ours = make(kind=rl.ReplayBuffer, sampler=rl.SliceSampler(slice_len=3, traj_key="episode"))
    theirs = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(32),
        sampler=rl.SliceSampler(slice_len=3, traj_key="episode"),
        generator=torch.Generator().manual_seed(0),
    )
    for episode in episodes_of_td_mpc2():
        ours.extend(episode)
        theirs.extend(episode)
    drawn = ours.sample(600)["n"]
    assert torch.equal(drawn, theirs.sample(600)["n"]) and {0, 5, 10} <= set(drawn[::3].tolist())
    assert ours.storage.buffer.episodes()["length"].tolist() == [5, 5, 5]


def test_the_samplers_trajectory_key_ends_episodes(make):
    rb = make(3e1, sampler=rl.SliceSampler(slice_len=3, traj_key="episode"), ends=[])
    rb.extend(torch.cat(list(episodes_of_td_mpc2())))
    assert rb.storage.buffer.episodes()["length"].tolist() == [5, 5, 5]
    assert set(rb.sample(600)["n"][::3].tolist()) == {n for n in range(15) if n % 5 < 3}


@pytest.mark.parametrize(("strategy", "flag"), [("future", "done"), ("final", "done"), ("episode", "terminated")])
def test_hindsight_goals_come_from_the_same_episode(make, strategy, flag):
    kind = partial(rl.HERReplayBuffer, lambda data: data["next", "reward"], her_ratio=1.0, strategy=strategy)
    restarts = []
    for stops in [(0, 15), (15, 24, 37, 45, 77), (77, 83, 96)]:  # from 45 to 77 is exactly one lap
        rb = make(kind=kind)
        restarts.append(stops[0])
        for first, stop in pairwise(stops):
            data = steps(first, stop).rename_key_(DONE, ("next", flag)) if flag != "done" else steps(first, stop)
            goals = {"achieved_goal": data["n"], "desired_goal": -data["n"], ("next", "reward"): data["value"]}
            rb.extend(data.update(goals))
            batch, starts = rb.sample(500), sorted({*restarts, *range(0, 100, 10)})
            own, goal = (np.searchsorted(starts, batch[key].numpy(), "right") for key in ("n", "desired_goal"))
            assert (own == goal).all() and (batch["desired_goal"] > batch["n"]).any()
        rb.storage.close()


def test_a_key_is_read_alone(make, monkeypatch):
    rb = make()
    rb.extend(steps(0, 40))
    read, get = [], ReplayBuffer.get
    monkeypatch.setattr(ReplayBuffer, "get", lambda *args, fields: read.append(fields) or get(*args, fields=fields))
    assert rb.storage[:][DONE].shape == (32, 1) and set(rb["next"].keys()) == {"obs", "done"}
    assert read == ["next/done", "next"] and rb[:].get("absent") is None


@pytest.mark.parametrize(("ends", "lengths"), [(None, [10, 10, 5]), (DONE, [10, 10, 5]), ([], [25])])
def test_nested_flags_end_episodes(make, ends, lengths):
    rb = make(ends=ends)
    rb.extend(steps(0, 25).set("done", torch.zeros(25, 1, dtype=torch.bool)))
    assert rb.storage.buffer.episodes()["length"].tolist() == lengths


def test_a_new_trajectory_id_ends_an_episode(make):
    rb = make()
    for numbers in [[0, 0, 1], [1, 2], [3]]:
        rb.extend(TensorDict({TRAJECTORY: torch.tensor(numbers)}, [len(numbers)]))
    assert rb.storage.buffer.episodes()["length"].tolist() == [2, 2, 1, 1]


def test_encodings_text_and_agents(make):
    schema = {"obs": Field(pool="frames", codec="zstd"), ("next", "obs"): Field(pool="frames", codec="zstd")}
    data = steps(0, 4).set("agents", TensorDict({"x": torch.ones(4, 2, 5, requires_grad=True)}, [4, 2]))
    data["task"] = NonTensorStack(*"abcd")
    make(schema=schema).extend(data)
    rb = make(mode="r")
    got = rb[[2, 0]]
    assert rb.storage.buffer.schema["next/obs"].pool == "frames"
    assert torch.equal(got["next", "obs"], data["next", "obs"][[2, 0]]) and got["agents"].batch_size == (2, 2)
    assert got["task"] == ["c", "a"] and rb[1]["task"] == "b"
    with pytest.raises(ReadOnlyError):
        rb.extend(data)


def test_dicts_and_lists(make):
    rb = make(kind=rl.ReplayBuffer)
    rb.extend({"index": torch.arange(2), "x": {"y": np.zeros((2, 3))}})
    rb.add({"index": torch.tensor(2), "x": {"y": np.zeros(3)}})
    rb.extend([rb[0], rb[1]])
    assert rb["index"].tolist() == [0, 1, 2, 0, 1] and rb[-1]["x", "y"].shape == (3,)


def test_updates_reach_the_disk_or_raise(make):
    rb = make(4, schema={"value": Field(mutable=True)})
    rb.extend(steps(0, 6))
    rb.set_("value", torch.arange(4.0))
    assert rb.storage.buffer.get(range(2, 6))["value"].tolist() == [2, 3, 0, 1]
    rb.update_({"value": rb["value"] + 10, "n": torch.zeros(4)}, keys_to_update=["value"])
    rb["value"] = rb["value"] + 10
    rb.set_at_("value", torch.tensor([7.0]), torch.tensor([1]))
    rb[2] = rb[2].set("value", torch.tensor(8.0))
    for change in [
        lambda: rb.set_("n", torch.zeros(4)),
        lambda: rb.set_("absent", torch.zeros(4)),
        lambda: rb.update_({"value": torch.zeros(4), ("next", "obs"): torch.zeros(4, 3)}),
        lambda: rb.__setitem__(0, rb[1]),
    ]:
        with pytest.raises(SchemaError, match="cannot be updated"):
            change()
    with pytest.raises(AttributeError, match="has no 'zero_'"):
        rb[:].zero_()
    rb.storage.close()
    assert make(4)["value"].tolist() == [20, 7, 8, 23]


def test_slots_start_again_after_empty(make):
    rb = make(8)
    rb.extend(steps(0, 5))
    rb.empty()
    assert (len(rb), rb.write_count) == (0, 0)
    assert rb.extend(steps(5, 15)).tolist() == [*range(8), 0, 1]
    rb.storage.close()
    assert make(8)["n"].tolist() == [13, 14, *range(7, 13)]


def test_other_processes_and_pickles(make):
    rb = make()
    rb.extend(steps(0, 3))
    finish(start(lambda: rb.extend(steps(3, 6))))
    copy = pickle.loads(pickle.dumps(rb))
    with copy.storage:
        assert copy.extend(steps(6, 8)).tolist() == [6, 7]
    assert rb["n"].tolist() == list(range(8))


def test_a_pickle_of_the_release_loads(tmp_path):
    old = Released(release.unpack(tmp_path / "release") or pytest.skip(release.ABSENT))
    try:
        old("from tests.integrations.test_torchrl import DiskStorage, DiskWriter, rl, steps; None")
        old(f"rb = rl.ReplayBuffer(storage=DiskStorage({str(tmp_path / 'store')!r}, 8), writer=DiskWriter()); None")
        rb = old("rb.extend(steps(0, 3)); rb.empty(); rb.extend(steps(3, 13)); rb")
    finally:
        old.kill()
    with rb.storage:
        assert rb.extend(steps(13, 14)).tolist() == [2]
        assert rb["n"].tolist() == [11, 12, 13, *range(6, 11)]


def test_what_is_not_supported_raises(make, tmp_path):
    rb = make(kind=rl.ReplayBuffer)
    rb.extend(steps(0, 4))
    for error, match, action in [
        (NotImplementedError, "ndim=2", lambda: make(ndim=2)),
        (RuntimeError, "Conditional", lambda: rb.update_if_present(index=[0], generation=[0], patch={})),
        (ValueError, "no capacity", lambda: DiskStorage(tmp_path / "new")),
        (SchemaError, r"\[2, 2\].*reshape", lambda: rb.extend(steps(0, 4).reshape(2, 2))),
        (SchemaError, "value", lambda: rb.extend(steps(0, 4).exclude("value"))),
        (TypeError, "got a Tensor", lambda: rb.extend(torch.zeros(3))),
        (TypeError, "DiskStorage", lambda: rl.ReplayBuffer(storage=rl.LazyTensorStorage(4), writer=DiskWriter())),
        (TypeError, "DiskWriter", lambda: rl.ReplayBuffer(storage=rb.storage).extend(steps(0, 4))),
        (TypeError, "DiskWriter", lambda: rl.TensorDictReplayBuffer(storage=rb.storage).add(steps(0, 1)[0])),
        (TypeError, "tensordict-backed", rb.query),
        (TypeError, "TensorStorage", lambda: make(kind=partial(rl.ReplayBuffer, sample_unit=rl.Sequence(2))).sample(1)),
        (IndexError, "index 4", lambda: rb[4]),
        (IndexError, "float", lambda: rb[torch.zeros(1)]),
        (KeyError, "absent", lambda: rb["absent"]),
        (NotImplementedError, "fragmented", lambda: make(sampler=rl.SliceSampler(slice_len=2, fragmented=True))),
    ]:
        with pytest.raises(error, match=match):
            action()
    assert len(rb) == 4 and not (tmp_path / "new").exists()


def test_trajectories_can_be_queried_in_a_copy(make):
    rb = make()
    rb.extend(steps(0, 45, numbered=True))
    in_order = rb[(torch.arange(len(rb)) + rb.write_count) % len(rb)]
    found = rl.filter_trajectories(in_order, rl.traj.length == 10)
    assert [one["n"].tolist() for one in found] == [list(range(20, 30)), list(range(30, 40))]


def test_jpeg_and_bfloat16_fields_work_and_a_ragged_one_is_refused(tmp_path):
    schema = {"obs": Field(dtype="bfloat16"), "pixels": Field(codec="jpeg", quality=100)}
    buffer = rl.TensorDictReplayBuffer(storage=DiskStorage(tmp_path / "a", 20, schema=schema), writer=DiskWriter())
    data = steps(0, 10).set("pixels", torch.arange(10, dtype=torch.uint8)[:, None, None].expand(10, 8, 8))
    buffer.extend(data)
    batch = buffer.sample(8)
    assert batch["obs"].dtype == torch.bfloat16 and (batch["obs"][:, 0] == batch["n"]).all()
    assert (batch["pixels"][:, 0, 0] == batch["n"]).all()
    buffer[:2] = buffer[:2]
    with pytest.raises(SchemaError, match="'tokens' is ragged"):
        DiskStorage(tmp_path / "b", 20, schema={"tokens": Field((None,))})
    assert not (tmp_path / "b").exists()


def test_reading_a_hidden_step_gets_a_warning(path):
    replay = rl.TensorDictReplayBuffer(storage=DiskStorage(path, capacity=100), writer=DiskWriter())
    replay.extend(steps(0, 20))
    replay.storage.buffer.label(10, hidden=True)
    assert replay[:10]["n"].tolist() == list(range(10))
    with pytest.warns(UserWarning, match="hidden steps"):
        replay.sample(200)


@pytest.mark.parametrize("how", ["state_dict", "dumps"])
@pytest.mark.parametrize(
    "sampler",
    [rl.RandomSampler, rl.SamplerWithoutReplacement, partial(rl.SliceSampler, slice_len=2, cache_values=True)],
)
def test_a_checkpoint_brings_back_the_slots_and_the_draws(make, tmp_path, how, sampler):
    def go_on(rb):
        drawn = [rb.sample(8)["n"].tolist()]
        return [
            *drawn,
            rb.extend(steps(100, 110)).tolist(),
            rb.sample(8)["n"].tolist(),
            rb["n"].tolist(),
            rb.write_count,
        ]

    def load(rb):
        if how == "dumps":
            rb.loads(tmp_path / "dump")
        else:
            rb.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=False))

    rb = make(sampler=sampler(), keep=1)
    rb.extend(steps(0, 7)), rb.empty(empty_write_count=False)
    for first in (0, 20):
        rb.extend(steps(first, first + 20)), rb.sample(8)
        rb.dumps(tmp_path / "dump") if how == "dumps" else torch.save(rb.state_dict(), tmp_path / "state.pt")
    assert len(list(tmp_path.glob("store.checkpoints/*"))) == (how == "state_dict")
    expected = go_on(rb)
    with pytest.warns(UserWarning, match="had moved on"):
        load(rb)
    assert go_on(rb) == expected
    with DiskStorage(tmp_path / "elsewhere", 32) as storage:
        load(other := rl.TensorDictReplayBuffer(storage=storage, writer=DiskWriter(), sampler=sampler()))
        assert go_on(other) == expected
