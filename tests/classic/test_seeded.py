import pickle
import random

import numpy as np
import pytest

from mmreplay import import_dataset
from mmreplay.classic import split
from mmreplay.classic.seeded import ReplayMemory
from mmreplay.errors import BusyError, DatasetError, NotEnoughStepsError, ReplayWarning, SchemaError

from . import old
from .test_interfaces import assert_holds

pytestmark = pytest.mark.usefixtures("in_memory")


def step(n):
    """As SAC's training loop pushes it: the mask is a float, but the int 1 at a time-out."""
    return *old.step(n)[:4], 1 if n == 0 else float(n % 10 != 9)


def filled(count, capacity=100, make=step, **options):
    memory = ReplayMemory(capacity, **options)
    for n in range(count):
        memory.push(*make(n))
    return memory


def lengths(memory):
    return memory.store.episodes()["length"].tolist()


def test_a_mask_comes_back_as_given_and_ends_episodes():
    memory = filled(55, 30, mask=True)
    assert_holds(memory, [step(n) for n in range(25, 55)])
    assert (memory.capacity, memory.position, lengths(memory)) == (30, 25, [5, 10, 10, 5])
    assert memory.store.episodes()["end"].tolist() == ["terminated"] * 3 + ["open"]
    with pytest.raises(NotEnoughStepsError):
        memory.sample(batch_size=31)


def test_the_seed_wins_and_leaves_the_global_stream_alone():
    def draw(global_seed, seed):
        random.seed(global_seed)
        state = random.getstate()
        batch = filled(15, seed=seed, mask=True).sample(9)[2].tolist()
        assert seed is None or random.getstate() == state
        return batch

    assert draw(1, 0) == draw(2, 0) != draw(1, None) == draw(1, None) != draw(2, None)


@pytest.mark.parametrize(("mask", "make"), [(False, step), (True, old.step)])
def test_the_wrong_setting_warns_once_and_can_be_mended(path, tmp_path, mask, make):
    with pytest.warns(ReplayWarning, match=f"mask={not mask}") as caught:
        memory = filled(120, 20, make, mask=mask, path=path)
    assert len(caught) == 1 and caught[0].filename == __file__
    memory.save_buffer("", save_path=tmp_path / "saved")
    memory.store.close()
    loaded = ReplayMemory(20, mask=not mask)
    loaded.load_buffer(tmp_path / "saved")
    for mended in (loaded, ReplayMemory(20, mask=not mask, path=path)):
        assert lengths(mended) == ([5] * 4 if mask else [10] * 2)
        mended.push(*make(120))
        assert_holds(mended, [make(n) for n in range(101, 121)])


@pytest.mark.parametrize(("capacity", "kept", "position"), [(12, 12, 6), (5, 5, 3), (40, 12, 12)])
def test_a_checkpoint_loads_in_the_memorys_own_capacity(tmp_path, monkeypatch, capacity, kept, position):
    monkeypatch.chdir(tmp_path)
    filled(18, 12, mask=True).save_buffer("Hopper", "a")
    memory = filled(2, capacity, mask=True)
    memory.load_buffer("checkpoints/sac_buffer_Hopper_a")
    assert (memory.capacity, memory.position) == (capacity, position)
    assert_holds(memory, [step(n) for n in range(18 - kept, 18)])


def test_old_file(tmp_path, path):
    steps = [step(n) for n in range(25)]
    (file := tmp_path / "sac_buffer_Hopper_").write_bytes(pickle.dumps(steps))
    with pytest.warns(ReplayWarning, match="mask=True"):
        ReplayMemory(100).load_buffer(file)
    with import_dataset(file, path, rename={"done": "mask"}) as buf:
        assert buf.episodes()["length"].tolist() == [10, 10, 5]
    memory = ReplayMemory(20, mask=True)
    memory.load_buffer(file)
    assert (memory.position, lengths(memory)) == (5, [5, 10, 5])
    memory.save_buffer("", save_path=file)
    assert pickle.loads((tmp_path / "sac_buffer_Hopper_.old").read_bytes())[3][1] == 3
    memory.load_buffer(file)
    assert_holds(memory, steps[5:])


def test_a_failed_load_changes_nothing(tmp_path):
    memory, file, marker = filled(3), tmp_path / "old", tmp_path / "ran"
    for saved, message in [({}, "list of steps"), ([(1, 2)], "5 values"), ([old.RunsCode(marker)], "trust=True")]:
        file.write_bytes(pickle.dumps(saved))
        with pytest.raises(DatasetError, match=message):
            memory.load_buffer(file)
    for missing in (tmp_path, tmp_path / "none"):
        with pytest.raises(FileNotFoundError):
            memory.load_buffer(missing)
    with pytest.raises(SchemaError, match="'split' interface"):
        memory.load_buffer(split.ReplayMemory(3).store.path)
    assert len(memory) == 3 and not marker.exists()


def test_a_seed_in_the_place_of_a_split():
    for seed in (1, 42, 1234):
        with pytest.warns(ReplayWarning, match="mmreplay.classic.seeded"):
            split.ReplayMemory(1_000_000, seed)
    for seed, error in ((0, ValueError), (None, TypeError)):
        with pytest.raises(error, match="mmreplay.classic.seeded"):
            split.ReplayMemory(1_000_000, seed)
    split.ReplayMemory(1_000_000, 1000)


def test_a_mask_for_each_agent():
    memory = filled(7, make=lambda n: (*step(n)[:4], np.array([n % 3 < 1, n % 3 < 2], float)), mask=True)
    assert lengths(memory) == [3, 3, 1] and memory.sample(2)[4].shape == (2, 2)


def test_a_value_that_needs_wider_columns_while_they_are_shared(path):
    memory, other = ReplayMemory(10, path=path), ReplayMemory(10, path=path)
    memory.push([0.0], 0, 0.0, [0.0], False)
    with pytest.raises(BusyError, match="got {'action': .*0.5.*give the first step the widest types"):
        other.push([0.0], 0.5, 0.0, [0.0], False)
    assert len(memory) == 1


@pytest.mark.parametrize("mask", [False, True])
def test_resuming_keeps_the_steps_of_a_store_that_was_enlarged(path, mask):
    memory = filled(5, 5, mask=True, path=path)
    memory.store.resize(15)
    for n in range(5, 12):
        memory.push(*step(n))
    memory.store.close()
    assert_holds(ReplayMemory(5, mask=mask, path=path), [step(n) for n in range(12)])
