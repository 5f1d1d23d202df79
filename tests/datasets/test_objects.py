"""Pickles, torch's files and .npy files."""

import argparse
import dataclasses
import gzip
import pickle

import numpy as np
import pytest
import samples
import torch

from mmreplay import import_dataset
from mmreplay.errors import ReplayWarning

from .checks import check, ends_of, refused
from .test_import import Touch

ENDS = ["finished", "terminated", "finished"]
FLAGGED = ["truncated", "terminated", "truncated"]


def steps_of(arrays):
    return [{name: rows[t] for name, rows in arrays.items()} for t in range(len(arrays["rewards"]))]


TRAJECTORIES = samples.trajectories()
FLAT = {name: np.concatenate([one[name] for one in TRAJECTORIES]) for name in TRAJECTORIES[0]}
FORMS = {
    "trajectories": (TRAJECTORIES, ENDS),
    "lists of numbers": ([{name: rows.tolist() for name, rows in one.items()} for one in TRAJECTORIES], ENDS),
    "lists of steps": (list(map(steps_of, TRAJECTORIES)), ENDS),
    "a dict of trajectories": ({f"demo_{at}": one for at, one in enumerate(TRAJECTORIES)}, ENDS),
    "a list for each field": ({name: [one[name] for one in TRAJECTORIES] for name in FLAT}, ENDS),
    "a wrapper": ({"paths": TRAJECTORIES, "env": "toy"}, ENDS),
    "arrays": (FLAT | {"env": "toy"}, ["truncated", "terminated", "cut short"]),
    "steps": (steps_of(FLAT), ["truncated", "terminated", "cut short"]),
}


@pytest.mark.parametrize("suffix", [".pkl", ".npy"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form(tmp_path, path, form, suffix):
    value, ends = FORMS[form]
    if suffix == ".pkl":
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
    else:
        np.save(tmp_path / "a.npy", np.fromiter(value, object) if isinstance(value, list) else value)
    buf = import_dataset(tmp_path / f"a{suffix}", path)
    check(buf, ends)
    assert buf.attrs.get("env") == (value.get("env") if isinstance(value, dict) else None)


def test_appended_pickles_and_a_folder_of_them(tmp_path, path):
    (tmp_path / "a.pkl.gz").write_bytes(gzip.compress(b"".join(map(pickle.dumps, TRAJECTORIES))))
    check(import_dataset(tmp_path / "a.pkl.gz", path), ENDS)
    (tmp_path / "run").mkdir()
    for at, one in enumerate(TRAJECTORIES):
        (tmp_path / f"run/{at + 8}.pkl").write_bytes(pickle.dumps(one | {"success": at == 1}))
    buf = import_dataset(tmp_path / "run", tmp_path / "b")
    check(buf, ["cut short", "terminated", "cut short"])
    assert buf.episodes()["success"].tolist() == [False, True, False]
    (tmp_path / "run/10.pkl").write_bytes(pickle.dumps(TRAJECTORIES[2])[:-30])
    refused(tmp_path / "run", "in 10.pkl, it is damaged or cut short")


def test_tuples_need_names(tmp_path, path):
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps([tuple(step.values()) for step in steps_of(FLAT)]))
    refused(file, "tuples, whose parts have no names.*rename=")
    names = dict(zip("01234", ["obs", "next_obs", "action", "reward", "terminated"], strict=True))
    check(import_dataset(file, path, rename=names), ["truncated", "terminated", "cut short"])


def test_tuples_of_arrays_and_of_trajectories(tmp_path, path):
    names = dict(zip("01234", ["obs", "next_obs", "action", "reward", "terminated"], strict=True))
    forms = [
        ([tuple(one.values()) for one in TRAJECTORIES], ENDS),
        ([[list(step.values()) for step in steps_of(one)] for one in TRAJECTORIES], ENDS),
        (tuple(FLAT.values()), ["truncated", "terminated", "cut short"]),
    ]
    for value, ends in forms:
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
        with import_dataset(tmp_path / "a.pkl", path, rename=names, overwrite=True) as buf:
            check(buf, ends)


def test_none_for_the_next_state_is_a_termination(path):
    steps = [{"state": k, "action": 0, "next_state": None if k == 1 else k + 1} for k in range(3)]
    buf = import_dataset(steps, path)
    assert ends_of(buf) == [(2, "terminated"), (1, "cut short")] and buf.get(buf.ids)["next_obs"].tolist() == [1, 1, 3]


def test_a_npy_with_some_of_a_classic_buffers_keys_and_an_object_with_arrays(tmp_path, path):
    np.save(tmp_path / "a.npy", {"obs": [1, 2], "action": [0, 0], "reward": [1.0, 1.0]})
    assert len(import_dataset(tmp_path / "a.npy", path)) == 2
    refused(tmp_path / "a.npy", "seems to be in 'pickle'", format="npy")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(argparse.Namespace(**FLAT, pos=8, full=False, space=range(3))))
    assert len(import_dataset(tmp_path / "b.pkl", tmp_path / "b", trust=True)) == 8
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(argparse.Namespace()).replace(b"Namespace", b"Nowhere__"))
    refused(tmp_path / "b.pkl", "needs a class that is not here", trust=True)


def test_the_steps_of_a_vector_are_not_taken_for_trajectories(tmp_path, path):
    n = 100 * np.arange(3) + np.arange(4)[:, None]
    steps = [{"obs": samples.obs(k), "reward": samples.reward(k), "done": k == 101} for k in n]
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(steps))
    refused(file, "'done' has the shape.*axes=")
    buf = import_dataset(file, path, axes="step-env")
    assert buf.episodes()["length"].tolist() == [4, 2, 2, 4] and buf.get(5)["reward"] == 101.5


def test_infos_facts_and_numbers_that_start_as_integers(tmp_path, path):
    last = {"obs": [{"x": 1}], "rewards": [0.5], "infos": [{"lives": 2}], "task": "b"}
    first = {
        "obs": [{"x": 1}, {"x": 2}],
        "rewards": [0, 1],
        "infos": [{"lives": 3}, {"lives": 2, "score": 9}],
        "task": "a",
    }
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps([first] * 40 + [last]))
    with pytest.warns(ReplayWarning, match="'infos/score' is left out, because only some steps have it"):
        buf = import_dataset(file, path)
    assert buf.get(80)["reward"] == 0.5 and buf.get(79)["infos"]["lives"] == 2 and buf.episodes()["task"][-1] == "b"
    file.write_bytes(pickle.dumps([{"obs": 1, "reward": 0}, {"obs": 2}]))
    refused(file, "only 1 of 2 steps have 'reward'")
    file.write_bytes(pickle.dumps(7))
    refused(file, "it holds one int, expected a dict of arrays")


@dataclasses.dataclass
class Trajectory:
    obs: np.ndarray
    acts: np.ndarray
    rews: np.ndarray
    infos: None
    terminal: bool


def test_objects_need_trust(tmp_path, path):
    rows = [samples.numbers(episode, length + 1) for episode, length in enumerate(samples.LENGTHS)]
    value = [
        Trajectory(samples.obs(n), samples.action(n[:-1]), samples.reward(n[:-1]), None, n[0] == 100) for n in rows
    ]
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
    refused(file, "names tests.datasets.test_objects.Trajectory.*trust=True")
    check(import_dataset(file, path, trust=True), FLAGGED)
    file.write_bytes(pickle.dumps({"obs": Touch(tmp_path / "ran")}))
    np.save(tmp_path / "b.npy", {"obs": Touch(tmp_path / "ran")})
    for source in (file, tmp_path / "b.npy"):
        refused(source, "trust=True")


def test_a_folder_of_arrays_and_a_file_of_records(tmp_path, path):
    (tmp_path / "run").mkdir()
    records = np.zeros(12, [(name, rows.dtype, rows.shape[1:]) for name, rows in FLAT.items()])
    for name, rows in FLAT.items():
        np.save(tmp_path / f"run/{name}.npy", rows)
        records[name] = rows
    np.save(tmp_path / "records.npy", records)
    for source in ("run", "records.npy"):
        buf = import_dataset(tmp_path / source, tmp_path / f"{source}-store")
        check(buf, ["truncated", "terminated", "cut short"])


def test_torch(tmp_path):
    tensors = [{name: torch.tensor(rows) for name, rows in one.items()} for one in TRAJECTORIES]
    torch.save(tensors, tmp_path / "list.pt")
    check(import_dataset(tmp_path / "list.pt", tmp_path / "a"), ENDS)
    flat = {name: torch.tensor(rows, requires_grad=name == "actions") for name, rows in FLAT.items()}
    torch.save(flat | {"value": torch.ones(12, dtype=torch.bfloat16), "epoch": torch.tensor(3)}, tmp_path / "flat.pth")
    buf = import_dataset(tmp_path / "flat.pth", tmp_path / "b")
    check(buf, ["truncated", "terminated", "cut short"])
    assert buf.attrs["epoch"] == 3 and buf.get(0)["value"] == 1
    torch.save({"obs": torch.ones(4, 5, 3), "reward": torch.ones(4, 5)}, tmp_path / "axes.pt")
    assert ends_of(import_dataset(tmp_path / "axes.pt", tmp_path / "c")) == [(5, "finished")] * 4
    torch.save({"obs": Touch(tmp_path / "ran")}, tmp_path / "code.pt")
    refused(tmp_path / "code.pt", "trust=True")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "list.pt").read_bytes()[:-99])
    refused(tmp_path / "cut.pt", "cut.pt: it is damaged or cut short")


def test_an_object_with_tensors_and_numpys_own_integers(tmp_path, path):
    parts = FLAT | {"actions": torch.tensor(FLAT["actions"]), "pos": np.int64(8), "full": np.False_}
    check(import_dataset(argparse.Namespace(**parts), path), FLAGGED[:2], episodes=(0, 1))


def test_a_list_of_trajectories_for_each_member_of_a_group(path):
    lists = FORMS["a list for each field"][0]
    groups = {name: {"x": lists[name]} for name in ("observations", "next_observations")}
    check(import_dataset(lists | groups, path), ENDS, obs="obs/x")


def test_two_values_for_one_label(tmp_path):
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps([one | {"a": 1, "b": 2} for one in TRAJECTORIES]))
    refused(file, "both 'a' and 'b' would become the label 'b'", rename={"a": "b"})


@pytest.mark.parametrize(("envs", "saves_memory"), [(1, False), (2, False), (1, True)])
def test_a_buffer_of_stable_baselines3(tmp_path, path, envs, saves_memory):
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    ring = ReplayBuffer(8 * envs, spaces.Box(0, 99, (2,)), spaces.Discrete(99), "cpu", envs, saves_memory, False)
    for t in range(11):
        n = t + 50 * np.arange(envs)
        ring.add(np.outer(n, [1, 1]), np.outer(n + 1, [1, 1]), n, n, n % 50 == 6, [{}] * envs)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(ring))
    buf = import_dataset(tmp_path / "a.pkl", path, trust=True)
    rows, expected = buf.get(buf.ids), [t + 50 * env for env in range(envs) for t in range(3 + saves_memory, 11)]
    assert rows["obs"][:, 0].tolist() == rows["action"].tolist() == rows["reward"].tolist() == expected
    assert buf.episodes()["length"].tolist() == [4 - saves_memory, 4] * envs


def test_a_sound_file_of_a_kind_that_cannot_be_read_is_not_called_cut_short(tmp_path):
    np.savez(file := tmp_path / "steps.npz", reward=np.ones(3))
    data = bytearray(file.read_bytes())
    data[data.index(b"PK\1\2") + 10] = 9  # Deflate64, which Windows uses for large files and Python lacks
    file.write_bytes(data)
    refused(file, "of a kind that cannot be read.*compression method")
