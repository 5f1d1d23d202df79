"""The formats that are one HDF5 or .npz file, or a folder of them."""

import gzip
import pickle
import shutil

import h5py
import numpy as np
import pytest
import samples

from mmreplay import Field, import_dataset
from mmreplay.errors import ReplayWarning

from .checks import assert_frames, check, ends_of, refused
from .test_import import dqn_replay

pytestmark = pytest.mark.usefixtures("any_block_size")
ENDS = ["truncated", "terminated", "truncated"]
FINISHED = ["finished", "terminated", "finished"]


def test_robomimic(tmp_path, path):
    file = samples.robomimic(tmp_path / "low_dim.hdf5")
    buf = import_dataset(file, path)
    n, rows = check(buf, FINISHED, obs="obs/pos")
    assert (rows["states"] == n).all() and rows["raw_dones"].sum() == 2 and rows["terminated"].sum() == 1
    assert buf.episodes()["valid"].tolist() == [False, True, False] and "Lift" in buf.attrs["env_args"]
    some = import_dataset(file, tmp_path / "some", episodes=[10], rename={"train": "seen"}, exclude="valid")
    check(some, "finished", obs="obs/pos", episodes=[2])
    assert some.labels == {"seen": "bool"}


def test_what_is_wrong_with_one_demonstration(tmp_path, path):
    file = samples.robomimic(tmp_path / "set/a.hdf5")
    with h5py.File(file, "a") as handle:
        del handle["data/demo_10/states"]
        handle["data/demo_9"].attrs["model_file"] = "<body/>" * 9999
    refused(file, "in demo_10, there is no 'states', unlike in demo_8; exclude=", exclude=())
    with pytest.warns(ReplayWarning, match="'model_file' is left out"):
        assert "model_file" not in import_dataset(file, path, exclude="states").labels
    shutil.copy(file, tmp_path / "set/b.hdf5")
    refused(file.parent, "several datasets")


def test_what_only_a_later_demonstration_has_can_be_excluded(tmp_path, path):
    file = samples.robomimic(tmp_path / "a.hdf5", lengths=[9, 9, 9])
    with h5py.File(file, "a") as handle:
        handle["data/demo_10/extra"] = np.ones(9)
    assert len(import_dataset(file, path, exclude="extra")) == 27
    refused(file, "names 'other', expected one of", exclude=["extra", "other"])


def test_libero_records_its_observations_after_the_actions(tmp_path, path):
    for name in ("drawer", "oven"):
        file = samples.robomimic(tmp_path / f"suite/{name}.hdf5", "libero")
    with pytest.warns(ReplayWarning, match="first row is dropped.*alignment='step'"):
        n, rows = check(import_dataset(file, path), "terminated", obs="obs/pos")
    assert (rows["states"] == n).all()
    table = import_dataset(file.parent, tmp_path / "all", alignment="step").episodes()
    assert table["length"].tolist() == [4, 6, 5] * 2 and table["task"][[0, 3]].tolist() == [
        "open the drawer",
        "open the oven",
    ]


def test_isaac_lab(tmp_path, path):
    buf = import_dataset(samples.robomimic(tmp_path / "a.hdf5", "isaac"), path)
    n, rows = check(buf, "finished", obs="obs/pos", final=False, has_reward=False)
    assert (rows["initial_state/pose"] == samples.obs(n // 100 * 100)).all()
    assert buf.episodes()["success"].tolist() == [False, True, False] and buf.episodes()["seed"].tolist() == [7] * 3


def test_maniskill(tmp_path, path):
    buf = import_dataset(samples.maniskill(tmp_path / "set/trajectory.h5").parent, path)
    n, rows = check(buf, ["truncated", "terminated", "finished"])
    assert (rows["next_env_states/cube"] == n + 1).all() and rows["raw_terminated"].sum() == 4
    assert (
        buf.episodes()["success"].tolist() == [False, True, False] and buf.attrs["env_info"]["env_id"] == "PickCube-v1"
    )
    file = samples.maniskill(tmp_path / "bare/trajectory.h5", has_obs=False)
    file.with_suffix(".json").unlink()
    bare = import_dataset(file, tmp_path / "b")
    assert "obs" not in bare.schema and bare.episodes()["success"].tolist() == [False, True, False]
    file.with_suffix(".json").write_text("{'episodes'")
    refused(file, "in trajectory.json, it is damaged")


@pytest.mark.parametrize("compress", [False, True])
def test_aloha(tmp_path, path, compress):
    root = samples.aloha(tmp_path / "task", compress=compress)
    buf = import_dataset(root, path)
    n, rows = check(buf, "finished", obs="obs/qpos", final=False, has_reward=False)
    assert_frames(rows["obs/images/top"], n)
    if compress:
        files = buf.to_arrow("obs/images/top").read_all()["obs/images/top"].to_pylist()
        assert files == list(map(samples.image_file, samples.frames(n)))
    schema = {"obs/images": Field(codec="jpeg")}
    lean = import_dataset(root, tmp_path / "lean", episodes=9, last_step="no-next-obs", schema=schema)
    n, rows = check(lean, "finished", obs="obs/qpos", final=None, has_reward=False, episodes=[1])
    assert_frames(rows["obs/images/top"], n)
    (root / "episode_10.hdf5").write_bytes((root / "episode_10.hdf5").read_bytes()[:-9])
    refused(root, "in episode_10.hdf5, it is damaged or cut short")


@pytest.mark.parametrize("tuples", [False, True])
def test_d3rlpy_2(tmp_path, path, tuples):
    file = samples.d3rlpy(tmp_path / "a.h5", tuples=tuples)
    check(import_dataset(file, path), ENDS, obs="obs/0" if tuples else "obs", final=False)
    with h5py.File(file, "a") as handle:
        del handle["rewards_2"]
    refused(file, "'rewards_2' is missing; episodes=")


@pytest.mark.parametrize(
    ("rings", "expected"),
    [
        ([[1, 2, 3, 4]], [[1, 2], [3, 4]]),
        ([[3, 4, 5, 25, 26]], [[3, 4, 5], [25, 26]]),
        ([range(1, 11)], [[1, 2], [3, 4, 5, 6, 7, 8, 9, 10]]),
        ([range(1, 15)], [[5, 6, 7, 8, 9, 10, 11, 12], [13, 14]]),
        ([[3, 4], [], range(101, 114)], [[3, 4], list(range(104, 113)), [113]]),
    ],
)
def test_tianshou_has_only_its_filled_slots_oldest_first(tmp_path, path, rings, expected):
    buf = import_dataset(samples.tianshou(tmp_path / "a.h5", rings, 10), path)
    episodes = [buf.episode(first) for first in buf.episodes()["first_id"]]
    assert [episode["info"]["id"].tolist() for episode in episodes] == expected
    rows = buf.get(buf.ids)
    n = rows["info"]["id"]
    assert (rows["next_obs"] == samples.obs(n + 1)).all() and rows["info"]["word"].tolist() == [f"w{k}" for k in n]


@pytest.mark.parametrize("format", [None, "d4rl"])
def test_tianshou_with_the_options_that_release_0_1_needed(tmp_path, path, format):
    file = samples.tianshou(tmp_path / "a.h5", [[1, 2, 3, 4]], 10)
    options = {"rename": {"_meta/obs": "obs", "_meta/act": "push"}, "exclude": ["last_index", "_meta/info"]}
    buf = import_dataset(file, path, format=format, **options)
    assert buf.get(buf.ids)["push"][:, 0].tolist() == [1.25, 2.25, 3.25, 4.25] and "info/id" not in buf.schema


@pytest.mark.parametrize("kind", ["episodes", "drq", "chunks"])
def test_dreamer_and_drq(tmp_path, path, kind):
    root = samples.dreamer(tmp_path / "replay", kind)
    if kind == "chunks":  # an earlier save of a chunk that was still growing
        np.savez(
            root / "20240101T000000F000-id0x0-000-2.npz", **{k: v[:2] for k, v in np.load(min(root.iterdir())).items()}
        )
    _, rows = check(import_dataset(root, path), ENDS)
    assert not rows.keys() & {"is_first", "is_last", "next_reward", "next_discount"}


def test_a_chunk_that_was_saved_at_its_full_size(tmp_path, path):
    root = samples.dreamer(tmp_path / "replay", "chunks")
    for file in root.glob("*-[12].npz"):
        with np.load(file) as arrays:
            np.savez(file, **{name: np.concatenate([rows, np.ones_like(rows)]) for name, rows in dict(arrays).items()})
    check(import_dataset(root, path), ENDS)


def test_a_run_of_chunks_that_stops_within_an_episode(tmp_path, path):
    root = samples.dreamer(tmp_path / "replay", "chunks")
    next(root.glob("*-id0x1-id0x2-*")).unlink()
    buf = import_dataset(root, path)
    assert sorted(ends_of(buf)) == [(1, "terminated"), (3, "truncated"), (4, "truncated")]
    next(root.glob("*-id1x1-id1x2-*")).unlink()
    assert (3, "cut short") in ends_of(import_dataset(root, tmp_path / "b"))


def test_imitation(tmp_path, path):
    check(import_dataset(samples.imitation(tmp_path / "rollouts.npz"), path), ENDS)


def test_ogbench(tmp_path, path):
    arrays = {"observations": np.arange(10), "actions": np.ones(10), "terminals": np.arange(10) % 5 == 4}
    np.savez(tmp_path / "a.npz", **arrays, qpos=np.arange(10), qvel=np.ones(10))
    buf = import_dataset(tmp_path / "a.npz", path)
    assert ends_of(buf) == [(4, "truncated")] * 2 and buf.get(buf.ids)["next_qpos"].tolist() == [1, 2, 3, 4, 6, 7, 8, 9]
    for name in ("visual-cube-play-v0-val.npz", "demos.npz"):
        np.savez(tmp_path / name, **arrays)
    assert ends_of(import_dataset(tmp_path / "visual-cube-play-v0-val.npz", tmp_path / "a")) == ends_of(buf)
    assert ends_of(import_dataset(tmp_path / "demos.npz", tmp_path / "b", format="ogbench")) == ends_of(buf)
    with pytest.warns(ReplayWarning, match="Pass format='ogbench'"):
        assert ends_of(import_dataset(tmp_path / "demos.npz", tmp_path / "c")) == [(5, "terminated")] * 2


@pytest.mark.parametrize("name", ["episode_{}", "{}", "runs/trajectory_{:03}", "ep{}.h5"])
def test_hdf5_with_a_group_or_a_file_for_each_episode(tmp_path, path, name):
    (folder := tmp_path / "set").mkdir()
    for at, arrays in enumerate(samples.trajectories(), 8):
        is_file = name.endswith(".h5")
        with h5py.File(folder / (name.format(at) if is_file else "all.h5"), "a") as file:
            group = file if is_file else file.create_group(name.format(at))
            group.update(arrays)
            group.attrs["success"] = at == 9
    buf = import_dataset(folder, path)
    check(buf, FINISHED)
    assert buf.episodes()["success"].tolist() == [False, True, False]


def test_dopamines_list_of_time_outs(tmp_path, path):
    logs = dqn_replay(tmp_path / "logs", 0, [9, 9, 0, 0, 0, 1, 2, 3, 0, 0, 0, 4, 5, 0, 0, 0, 6, 7], 16)
    (logs / "episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(pickle.dumps({np.int64(7), 12})))
    buf = import_dataset(logs, path)
    assert ends_of(buf) == [(3, "truncated"), (2, "terminated"), (2, "cut short")]
    assert buf.get(buf.ids)["next_obs"][:, 0, 0].tolist() == [2, 3, 3, 5, 5, 7, 7]


def test_a_whole_run_of_dqn_replay(tmp_path, path):
    values = [0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10, 0, 0, 0, 11, 12]
    for number, count in enumerate((8, 16, 21)):
        logs = dqn_replay(tmp_path / "logs", number, values[:count], 8)
    with gzip.open(logs / "add_count_ckpt.2.gz", "wb") as file:
        np.save(file, 21 % 8)
    buf = import_dataset(logs, path)
    assert buf.get(buf.ids)["action"].tolist() == list(range(1, 13))


def test_a_folder_of_npz_files_that_are_each_a_dataset(tmp_path, path):
    check(import_dataset(samples.imitation(tmp_path / "expert/rollouts.npz").parent, path), ENDS)
    (folder := tmp_path / "ogbench").mkdir()
    arrays = {"observations": np.arange(10), "actions": np.ones(10), "terminals": np.arange(10) % 5 == 4}
    np.savez(folder / "cube-play-v0.npz", **arrays)
    assert ends_of(import_dataset(folder, tmp_path / "a")) == [(4, "truncated")] * 2
    np.savez(folder / "cube-play-v0-val.npz", **arrays)
    refused(folder, "several datasets")


def test_two_episodes_with_one_number(tmp_path):
    with h5py.File(file := samples.maniskill(tmp_path / "a.h5"), "a") as handle:
        handle.copy("traj_8", "traj_08")
    refused(file, "'traj_08' and 'traj_8' have the same number")
    root = samples.aloha(tmp_path / "task")
    shutil.copy(root / "episode_9.hdf5", root / "episode_8.h5")
    refused(root, "two have the same number")
