import datetime
import os
import pickle
import random
import sys

import numpy as np
import pytest
import torch

from mmreplay import import_dataset
from mmreplay.classic import image, keyed, offline, seeded, split, tensor
from mmreplay.errors import DatasetError, NotEnoughStepsError, SchemaError

from ..helpers import python
from . import old
from .old import step

pytestmark = pytest.mark.usefixtures("in_memory")


def assert_holds(memory, model):
    batch = memory.sample(len(model))
    order = np.argsort(batch[0][:, 0])
    assert len(memory) == len(model)
    for got, expected in zip(batch, zip(*model, strict=True), strict=True):
        np.testing.assert_array_equal(got[order], np.stack(expected), strict=True)


def test_split_follows_a_list_through_changes_of_type(path):
    memory, model = split.ReplayMemory(4, 2, path=path), []
    actions = [2**62 + 1, 1, 2, 3, 4, 2**60 + 1, 0.5, *[2**61 + 1] * 4, True, np.float32(1.5)]
    for n, action in enumerate(actions):
        state = np.full(3, n, np.uint8) if n < 8 else np.full(3, n + 0.25)
        model.append((state, action, step(n)[2], state, n == 3 if n < 9 else 0.5))
        memory.push(*model[-1])
        assert_holds(memory, model[-4:])
        assert (memory.num, memory.position) == (n + 1, (n + 1) % 4)
    with pytest.raises(NotEnoughStepsError):
        memory.sample(5)
    with pytest.raises(SchemaError, match="'obs' got the shape"):
        memory.push(np.zeros(4), *step(0)[1:])


def test_split_saves_loads_and_resumes(path, tmp_path):
    memory = split.ReplayMemory(6, 2)
    for n in range(11):
        memory.push(*step(n))
        if n in (4, 8):
            memory.save(tmp_path / "saved", "gz", verbose=False)
    other = split.ReplayMemory(50, path=path)
    other.load(tmp_path / "saved", "gz")
    other.push(*step(9))
    other.store.close()
    other = split.ReplayMemory(50, path=path)
    assert (other.capacity, other.split, other.num) == (6, 2, 10)
    assert_holds(pickle.loads(pickle.dumps(other)), [step(n) for n in range(4, 10)])
    memory.load(tmp_path / "saved", "gz")
    assert_holds(memory, [step(n) for n in range(3, 9)])
    with pytest.raises(SchemaError, match="capacity of 7"):
        split.ReplayMemory(7, path=path)
    with pytest.raises(SchemaError, match="'split' interface"):
        keyed.ReplayBuffer(6, path=path)


@pytest.mark.parametrize("ext", ["pkl", "gz", "xz"])
def test_split_old_files(tmp_path, ext):
    old.write_split(tmp_path, ext)
    memory = split.ReplayMemory(3)
    memory.load(tmp_path / "memory", ext)
    memory.push(*step(18))
    (file := tmp_path / f"memory_1.{ext}").write_bytes(file.read_bytes()[:-20])
    with pytest.raises(DatasetError, match=r"memory_1.*damaged"):
        memory.load(tmp_path / "memory", ext)
    file.unlink()
    with pytest.raises(DatasetError, match=r"memory_1.*missing"):
        memory.load(tmp_path / "memory", ext)
    assert (memory.num, memory.capacity, memory.split) == (19, 12, 4)
    assert_holds(memory, [step(n) for n in range(7, 19)])


def test_keyed_gives_back_what_it_got(path, tmp_path):
    def state(n):
        when = datetime.datetime(2020, 1, 1 + n)
        nested = {"a/b": n / 2 if n % 2 else n, 3: "é" * n, "book": dict.fromkeys(range(n % 3), when)}
        return {"n": n, "x": np.full(2, n, np.uint8), "when": when, "nested": nested}

    memory = keyed.ReplayBuffer(4, chkpt_dir=tmp_path / "new", path=path)
    memory.set_ignore({"secret"})
    for n in range(6):
        memory.push(state(n), old.keyed_step(n)[1], {**state(n + 1), "secret": object()}, False)
    memory.terminate()
    memory.save(1)
    memory.reset()
    assert (len(memory), memory.position) == (0, 0)
    memory.push({"secret": 1}, 2, {"secret": 3}, True)
    assert [part.tolist() for part in memory.sample(1)] == [[{"secret": 1}], [2], [{"secret": 3}], [True]]
    memory.load(1)
    memory.store.close()
    memory = keyed.ReplayBuffer(4, path=path)
    rows = sorted(zip(*memory.sample(4), strict=True), key=lambda row: row[0]["n"])
    assert repr(rows) == repr([(state(n), old.keyed_step(n)[1], state(n + 1), np.bool_(n == 5)) for n in range(2, 6)])
    assert memory.position == 2
    with pytest.raises(SchemaError, match="prev_state lacks"):
        memory.push({}, 0, state(0), False)


@pytest.mark.parametrize("protocol", [2, 5])
def test_keyed_old_file(tmp_path, protocol):
    old.write_keyed(tmp_path, lambda n: ({"n": np.int8(n)}, np.ones(2), {"n": datetime.date.min}, False), protocol)
    memory = keyed.ReplayBuffer(chkpt_dir=tmp_path)
    for _ in range(2):
        memory.load(3)
        assert (memory.capacity, memory.position) == (12, 6)
        assert memory.store.get(memory.store.ids)["obs"]["n"].tolist() == list(range(6, 18))
        memory.save(3)
    assert (tmp_path / "memory_3.old").is_file()


def test_image(path):
    memory = image.ReplayMemory((2, 2), 1, 5, 5, np.uint8, path=path)
    for n in range(8):
        after = None if n == 6 else [np.full((2, 2), n + 1), [0.5]]
        memory.add_transition([np.full((2, 2), n), [n / 2]], n, after, -n / 2, n == 6)
    memory.store.close()
    memory = image.ReplayMemory((2, 2), 1, 5, 5, np.uint8, path=path)
    images = (batch := memory.get_sample())["s1_img"]
    assert memory.get_sample() is batch and batch["s1_img"] is images and memory.size == 5
    n = batch["a"]
    assert sorted(n) == [3, 4, 5, 6, 7] and n.dtype == images.dtype == np.uint8 and batch["r"].dtype == np.float32
    assert (batch["s2_img"][:, 0, 0] == np.where(n == 6, 0, n + 1)).all() and (batch["terminal"] == (n == 6)).all()
    assert (batch["s1_misc"][:, 0] == -batch["r"]).all()


def test_tensor(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    memory = tensor.EfficientReplayMemory(15, 3, 1, path=path)
    memory.load_memory("saved")
    assert "No memory" in capsys.readouterr().out and memory.position == -1
    old.write_tensor(tmp_path)
    memory.load_memory("saved")
    assert (len(memory), memory.position) == (12, 11)
    for n in range(18, 24):
        memory.push(torch.full((1, 3), n), torch.tensor([[n % 4]]), step(n)[2], torch.full((3,), n + 1), n % 5 != 4)
    memory.save_memory("saved")
    memory = tensor.EfficientReplayMemory(15, 3, 1)
    memory.load_memory("saved")
    state, _, reward, _, mask = memory.sample(500)
    assert set(state[:, 0].tolist()) == set(range(9, 24)) and memory.position == 2
    assert torch.equal(mask, (state[:, :1] % 5 != 4).float()) and torch.equal(reward.floor(), state[:, :1])
    with pytest.raises(SchemaError, match="'action'"):
        tensor.EfficientReplayMemory(15, 3, 2).load_memory("saved")


def test_offline(path, tmp_path):
    file = old.write_offline(tmp_path)
    with pytest.raises(DatasetError, match="naction"):
        offline.ReplayBuffer(10, 3, 4, True, file, path=path)
    memory = offline.ReplayBuffer(10, 3, 4, True, file, True, path=path)
    memory.store_transition(*step(18))
    memory.store.close()
    memory = offline.ReplayBuffer(10, 3, 4, True, file, True, path=path)
    assert memory.mem_cntr == 13
    types = [torch.float32, torch.int64, torch.float32, torch.float32, torch.int64, torch.bool]
    assert [part.dtype for part in memory.sample_buffer_nextaction(2)] == types
    assert sorted(memory.sample_buffer(10)[0][:, 0].tolist()) == list(range(9, 19))
    assert memory.sample_buffer_nextaction_givenindex(2, 1, [9, 9, 2, 3])[0][:, 0].tolist() == [18, 9]
    np.random.seed(0)
    runs = {tuple(memory.sample_buffer_nextaction_consequtive(8)[0][:, 0].tolist()) for _ in range(50)}
    assert runs == {tuple(range(n, n + 8)) for n in (9, 10, 11)}
    assert memory.sample_buffer_nextaction_consequtive(99)[0][:, 0].tolist() == list(range(9, 19))
    runs = {tuple(memory.sample_buffer_nextaction_consequtive_chunk(8, 2)[0][::4, 0].tolist()) for _ in range(50)}
    assert runs == {(9, 14), (9, 15), (10, 14), (10, 15)}
    memory.store.label(memory.store.episodes()["first_id"][-1], hidden=True)
    with pytest.warns(UserWarning, match="hidden steps"):
        memory.sample_buffer_nextaction_consequtive(99)
    memory.load_mem()
    assert memory.mem_cntr == 12


def test_seeds():
    def draws(seed, own=None):
        memories = split.ReplayMemory(30), offline.ReplayBuffer(30, 3, 4), keyed.ReplayBuffer(seed=own)
        for n in range(30):
            memories[0].push(*step(n))
            memories[1].store_transition(*step(n))
            memories[2].push({}, n, {}, False)
        random.seed(seed)
        np.random.seed(seed)
        batches = memories[0].sample(9)[2], memories[1].sample_buffer(9)[2], memories[2].sample(9)[1]
        return np.array([batch.tolist() for batch in batches])

    assert (draws(0) == draws(0)).all()
    assert (draws(0, 7) == draws(1, 7)).all(axis=1).tolist() == [False, False, True]


@pytest.mark.parametrize("first", ["a", datetime.datetime(2020, 1, 2)])
def test_a_copy_notices_a_rewrite_that_keeps_the_schema(path, first):
    def push(buffer, n, value):
        buffer.push({"n": n}, value, {"n": n}, False)

    memory = keyed.ReplayBuffer(5, path=path)
    push(memory, 0, first)
    memory.sample(1)
    pickled = pickle.dumps(memory)
    push(memory, 1, None)
    copy = pickle.loads(pickled)
    push(copy, 2, first)
    for one in (copy, memory):
        states, actions, *_ = one.sample(3)
        assert {state["n"]: action for state, action in zip(states, actions, strict=True)} == {
            0: first,
            1: None,
            2: first,
        }


def test_pickles_that_run_code_need_trust(tmp_path):
    bad = old.RunsCode(marker := tmp_path / "ran")
    old.write_split(tmp_path, make=lambda n: (np.array([bad]), *step(n)[1:]))
    old.write_keyed(tmp_path, lambda n: ({"n": bad}, 0, {"n": 0}, False))
    file = old.write_offline(tmp_path, extra=bad)
    for load in (
        lambda: split.ReplayMemory(3).load(tmp_path / "memory", "pkl"),
        lambda: keyed.ReplayBuffer(chkpt_dir=tmp_path).load(3),
        lambda: offline.ReplayBuffer(20, 3, 4, True, file, True),
    ):
        with pytest.raises(DatasetError, match=r"os\.makedirs.*trust=True"):
            load()
    assert not marker.exists()
    assert offline.ReplayBuffer(20, 3, 4, True, file, True, trust=True).mem_cntr == 12 and marker.exists()


def test_only_its_maker_removes_a_temporary_folder():
    folder = python("""
        import os, sys
        from mmreplay.classic.split import ReplayMemory
        memory = ReplayMemory(5)
        if not os.fork():
            sys.exit(memory.push(1, 2, 3, 4, False))
        os.wait()
        assert memory.sample(1)[1].tolist() == [2] and "torch" not in sys.modules
        print(memory.store.path.parent, end="")
    """)
    assert "mmreplay-" in folder and not os.path.exists(folder)


def test_a_rewrite_keeps_the_episodes():
    memory = keyed.ReplayBuffer()
    for n in range(7):
        memory.push({"x": n}, 0.5 if n == 6 else 1, {"x": n + 1}, n == 1)
        if n == 3:
            memory.terminate()
    assert memory.store.episodes()["length"].tolist()[:2] == [2, 2]
    assert sorted(memory.sample(7)[1].tolist()) == [0.5] + [1] * 6


def agents_step(n):
    return *step(n)[:4], [n % 3 >= agent for agent in range(3)]


def test_a_done_for_each_agent(path, tmp_path):
    memory, model = split.ReplayMemory(20, path=path), [agents_step(n) for n in range(7)]
    model[5] = (*model[5][:4], np.ones(3))  # this widens `done` at the end of an episode
    for one in model:
        memory.push(*one)
    assert_holds(memory, model)
    table = memory.store.episodes()
    assert table["length"].tolist() == [3, 3, 1] and table["end"].tolist() == ["terminated", "terminated", "open"]
    with pytest.raises(SchemaError, match="'done' got the shape"):
        memory.push(*step(0))
    old.write_split(tmp_path, make=agents_step)
    memory.load(tmp_path / "memory", "pkl")
    assert_holds(memory, [agents_step(n) for n in range(6, 18)])
    with import_dataset(tmp_path / "memory_0.pkl", tmp_path / "imported") as buf:
        assert buf.episodes()["length"].tolist() == memory.store.episodes()["length"].tolist() == [3] * 4


def test_keyed_with_a_done_for_each_agent():
    memory = keyed.ReplayBuffer()
    for n in range(5):
        memory.push({"n": n}, n, {"n": n}, agents_step(n)[4])
    memory.terminate()
    _, actions, _, done = memory.sample(5)
    assert done[actions.argsort()].sum(axis=1).tolist() == [1, 2, 3, 1, 3]
    assert memory.store.episodes()["end"].tolist() == ["terminated"] * 2
    memory.reset()
    memory.push({}, 0, {}, True)


@pytest.mark.parametrize(("capacity", "kept", "position"), [(1000, 10, 9), (4, 4, 0)])
def test_tensor_keeps_its_own_capacity(tmp_path, capacity, kept, position):
    memory = tensor.EfficientReplayMemory(10, 3, 1)
    for n in range(13):
        memory.push(*step(n))
    memory.save_memory(tmp_path / "saved")
    memory = tensor.EfficientReplayMemory(capacity, 3, 1)
    memory.load_memory(tmp_path / "saved")
    assert (memory.max_capacity, len(memory), memory.position) == (capacity, kept, position)
    assert memory.store.get(memory.store.ids)["obs"][:, 0].tolist() == list(range(13 - kept, 13))


def test_a_rewrite_runs_no_python_for_each_step(tmp_path):
    def calls(count):
        (tmp_path / "old").write_bytes(pickle.dumps([(n, n, n, n, False) for n in range(count)]))
        memory, events = seeded.ReplayMemory(10_000), []
        memory.load_buffer(tmp_path / "old")
        sys.setprofile(lambda *_: events.append(None))
        try:
            memory.push(0, 0.5, 0, 0, False)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2010) < calls(10) + 2000


def test_any_series_of_types_comes_back_as_given():
    values = [True, 3, 2**60 + 1, np.uint64(2**63 + 1), np.float32(0.5), 1.5, 2j, "a", {"x": 1}, {"x": 0.5}, [1, 2]]
    rng = random.Random(0)
    for _ in range(6):
        memory, given = keyed.ReplayBuffer(), [sorted(rng.sample(range(len(values)), 5)) for _ in range(3)]
        memory.store.attrs["mine"] = 1
        states = [{"n": n, **{f"v{at}": values[one[n]] for at, one in enumerate(given)}} for n in range(5)]
        for state in states:
            memory.push(state, 0, state, False)
        assert repr(sorted(memory.sample(5)[0], key=lambda state: state["n"])) == repr(states)
        assert memory.store.attrs["mine"] == 1


def test_values_that_numpy_cannot_stack_are_sampled_as_objects():
    memory, actions = keyed.ReplayBuffer(), [np.datetime64("2020-01-01"), 0.5]
    for action in actions:
        memory.push({}, action, {}, False)
    assert set(memory.sample(2)[1]) == set(actions)


def test_a_ring_whose_capacity_was_removed_has_no_slots():
    memory = offline.ReplayBuffer(5, 3, 4)
    for n in range(3):
        memory.store_transition(*step(n))
    memory.store.resize(None)
    with pytest.raises(SchemaError, match="has no capacity"):
        memory.sample_buffer_nextaction_givenindex(3, 0, [0, 1, 2])
