import gzip
import os
import pickle
import shutil
import zipfile

import gymnasium
import h5py
import numpy as np
import pytest
import zarr
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from mmreplay import Field, import_dataset
from mmreplay.bulk import blocks as ordered
from mmreplay.errors import DatasetError

from ..helpers import assert_same, contents
from .checks import ends_of

N = 9
OBS = np.arange(N * 2, dtype=np.float32).reshape(N, 2)
TERMINALS, TIMEOUTS = np.arange(N) == 2, np.arange(N) == 6
D4RL = {
    "observations": OBS,
    "actions": np.arange(N),
    "rewards": OBS[:, 0],
    "terminals": TERMINALS,
    "timeouts": TIMEOUTS,
}
EXPECTED = {
    "obs": OBS,
    "next_obs": OBS[[1, 2, 2, 4, 5, 6, 6, 8, 8]],
    "action": np.arange(N),
    "reward": OBS[:, 0],
    "terminated": TERMINALS,
    "truncated": TIMEOUTS,
}


@pytest.fixture(params=[1, 300, 8 << 20], autouse=True)
def block_size(request, monkeypatch):
    """No result may depend on where blocks are cut."""
    monkeypatch.setattr(ordered, "BLOCK_BYTES", request.param)


def write(file, arrays):
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".npz":
        np.savez_compressed(file, **arrays)
    else:
        with h5py.File(file, "w") as handle:
            handle.update(arrays)
    return file


@pytest.mark.parametrize("suffix", [".hdf5", ".npz"])
@pytest.mark.parametrize("form", ["plain", "columns", "floats", "singular", "dones", "folder"])
def test_ordinary_differences_give_one_result(tmp_path, path, form, suffix):
    arrays = dict(D4RL)
    if form == "columns":
        arrays = {name: rows.reshape(N, -1) for name, rows in arrays.items()}
    elif form == "floats":
        arrays.update(terminals=TERMINALS * 1.0, timeouts=TIMEOUTS.astype(np.float32))
    elif form == "singular":
        arrays = {name[:-1]: rows for name, rows in arrays.items()}
    elif form == "dones":
        arrays["dones"] = arrays.pop("terminals") | TIMEOUTS
    file = write(tmp_path / "mes données" / f"é t{suffix}", arrays)
    before = contents(file.parent)
    buf = import_dataset(file.parent if form == "folder" else str(file), path)
    assert_same(buf.get(buf.ids), EXPECTED)
    assert ends_of(buf) == [(3, "terminated"), (4, "truncated"), (2, "cut short")]
    assert contents(file.parent) == before


def test_d4rl_extras_metadata_and_encodings(tmp_path, path):
    extras = {
        "next_observations": -OBS,
        "infos/qpos": OBS,
        "metadata/algorithm": "SAC",
        "metadata/policy/w": np.ones(4),
    }
    schema = dict.fromkeys(["obs", "next_obs"], Field(pool="p", codec="zstd"))
    buf = import_dataset(write(tmp_path / "a.hdf5", D4RL | extras), path, schema=schema, split=4)
    assert_same(buf.get(buf.ids), {**EXPECTED, "next_obs": -OBS, "infos": {"qpos": OBS}})
    assert dict(buf.attrs) == {"metadata/algorithm": "SAC"} and buf.schema["obs"].pool == "p"


def test_the_last_step(tmp_path):
    file = write(tmp_path / "a.hdf5", D4RL)
    dropped = import_dataset(file, tmp_path / "a", last_step="drop")
    assert dropped.get(dropped.ids)["action"].tolist() == [0, 1, 3, 4, 5, 7]
    assert (dropped.get(dropped.ids)["next_obs"] == OBS[[1, 2, 4, 5, 6, 8]]).all()
    assert ends_of(dropped) == [(2, "truncated"), (3, "truncated"), (1, "truncated")]
    assert "next_obs" not in import_dataset(file, tmp_path / "b", last_step="no-next-obs").schema


def test_d3rlpy_is_split_on_episode_terminals_alone(tmp_path, path):
    arrays = {**D4RL, "terminals": np.isin(range(N), [1, 2]) * 1.0, "episode_terminals": (TERMINALS | TIMEOUTS) * 1.0}
    del arrays["timeouts"]
    buf = import_dataset(write(tmp_path / "a.h5", {**arrays, "discrete_action": True}), path)
    assert_same(buf.get(buf.ids), EXPECTED)


def test_unmarked_time_outs(tmp_path, path):
    file = write(tmp_path / "a.h5", {"observations": np.arange(1200), "terminals": np.zeros(1200)})
    with pytest.raises(DatasetError, match="episode_length="):
        import_dataset(file, path)
    buf = import_dataset(file, path, episode_length=500)
    assert ends_of(buf) == [(500, "truncated"), (500, "truncated"), (200, "cut short")]
    assert buf.get([498, 499])["next_obs"].tolist() == [499, 499]


@pytest.mark.parametrize(
    ("change", "message", "options"),
    [
        ({"obs": OBS}, r"\['obs', 'observations'\] could be 'obs'.*rename=", {"rename": {"obs": "other"}}),
        ({"goal": np.ones(3)}, "'goal' has 3 rows, expected 9.*exclude=", {"exclude": "goal"}),
        ({"timeouts": TIMEOUTS * 0.5}, "'timeouts' has the value 0.5", {"exclude": ["timeouts"]}),
        ({"__x": OBS}, "'__x' is reserved", {"rename": {"__x": "x"}}),
    ],
)
def test_errors_name_the_option_that_settles_them(tmp_path, path, change, message, options):
    file = write(tmp_path / "a.h5", D4RL | change)
    with pytest.raises(DatasetError, match=f"a.h5.*{message}"):
        import_dataset(file, path)
    assert os.listdir(tmp_path) == ["a.h5"]
    assert len(import_dataset(file, path, **options)) == N


def test_a_folder_of_episodes(tmp_path, path):
    for k in (10, 9):
        write(tmp_path / "runs" / f"episode-{k}.npz", {"obs": np.arange(k + 1) + 100 * k, "reward": np.ones(k)})
    buf = import_dataset(tmp_path / "runs", path)
    assert ends_of(buf) == [(9, "cut short"), (10, "cut short")]
    assert (buf.get(buf.ids)["next_obs"] == buf.get(buf.ids)["obs"] + 1).all() and buf.get(9)["obs"] == 1000
    write(tmp_path / "runs/episode-11.npz", {"obs": np.arange(3), "reward": np.ones(3)})
    with pytest.raises(DatasetError, match="episode-11.npz, there is no final observation"):
        import_dataset(tmp_path / "runs", tmp_path / "b")


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def test_no_pickle_runs_without_trust(tmp_path, path):
    file = write(tmp_path / "a.npz", {**D4RL, "infos": np.array([Touch(tmp_path / "ran")] * N)})
    with pytest.raises(DatasetError, match="trust=True"):
        import_dataset(file, path)
    assert len(import_dataset(file, path, exclude="infos")) == N and not (tmp_path / "ran").exists()
    file = write(tmp_path / "b.npz", {**D4RL, "note": np.array(list("abcdefghi"), object)})
    assert import_dataset(file, tmp_path / "b", trust=True).get(2)["note"] == "c"

    folder = diffusion_policy(tmp_path / "c.zarr")
    text = (folder / "data/state/.zarray").read_text()
    (folder / "data/state/.zarray").write_text(text.replace('"compressor": null', '"compressor": {"id": "pickle"}'))
    (folder / "data/state/0.0").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    with pytest.raises(DatasetError, match="pickle"):
        import_dataset(folder, tmp_path / "c")
    assert not (tmp_path / "ran").exists()


def diffusion_policy(folder):
    group = zarr.open_group(folder, mode="w", zarr_format=2)
    group.create_array("data/state", data=OBS, chunks=(4, 2), compressors=None)
    group.create_array("data/action", data=-OBS, chunks=(100, 2))
    group.create_array("meta/episode_ends", data=np.array([3, 7, 9]))
    return folder


@pytest.mark.parametrize("packing", ["folder", "zip", "zip of the folder"])
def test_diffusion_policy(tmp_path, path, packing):
    source = diffusion_policy(tmp_path / "push.zarr")
    if packing != "folder":
        source = shutil.make_archive(source, "zip", *((source,) if packing == "zip" else (tmp_path, source.name)))
        assert zipfile.is_zipfile(source)
    buf = import_dataset(source, path)
    assert_same(buf.get(buf.ids), {"state": OBS, "action": -OBS})
    assert buf.episodes()["length"].tolist() == [3, 4, 2]


def test_a_missing_zarr_chunk_is_not_read_as_zeros(tmp_path, path):
    (diffusion_policy(source := tmp_path / "push.zarr") / "data/state/1.0").unlink()
    with pytest.raises(DatasetError, match="'state' lacks 1 of its 3 chunks; fill_missing=True"):
        import_dataset(source, path)
    assert not import_dataset(source, path, fill_missing=True).get(5)["state"].any()


def dqn_replay(folder, k, values, capacity):
    """0 stands for a step of padding, and a multiple of 5 ends an episode."""
    ring = np.full(capacity, 99)
    ring[np.arange(len(values)) % capacity] = values
    arrays = {"observation": np.tile(ring[:, None, None], (1, 2, 2)).astype(np.uint8), "action": ring.astype(np.int32)}
    arrays.update(reward=ring.astype(np.float32), terminal=((ring > 0) & (ring % 5 == 0)).astype(np.uint8))
    folder.mkdir(exist_ok=True)
    for name, array in {**{f"$store$_{key}": rows for key, rows in arrays.items()}, "add_count": len(values)}.items():
        with gzip.open(folder / f"{name}_ckpt.{k}.gz", "wb") as file:
            np.save(file, array)
    return folder


@pytest.mark.parametrize(("capacity", "first"), [(30, 1), (16, 4)])
def test_dqn_replay(tmp_path, path, capacity, first):
    values = [0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10, 0, 0, 0, 11, 12, 13]
    buf = import_dataset(dqn_replay(tmp_path / "logs", 0, values, capacity), path)
    batch, numbers = buf.get(buf.ids), list(range(first, 14))
    assert batch["action"].tolist() == batch["obs"][:, 0, 0].tolist() == numbers
    assert batch["next_obs"][:, 0, 0].tolist() == [n + (n not in (5, 10, 13)) for n in numbers]
    assert ends_of(buf) == [(6 - first, "terminated"), (5, "terminated"), (3, "cut short")]
    dqn_replay(tmp_path / "logs", 1, [*values, 14], capacity)
    with pytest.raises(DatasetError, match="checkpoints="):
        import_dataset(tmp_path / "logs", tmp_path / "b")
    assert import_dataset(tmp_path / "logs/add_count_ckpt.1.gz", tmp_path / "b").episodes()["length"][-1] == 4


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("capacity", [5, 6, 7, 8])
def test_a_ring_of_dqn_replay_may_start_within_the_padding(tmp_path, path, capacity):
    logs = dqn_replay(tmp_path / "logs", 0, [0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10], capacity)
    buf = import_dataset(logs, path)
    assert buf.get(buf.ids)["action"].tolist() == [6, 7, 8, 9, 10]


@pytest.mark.parametrize(("limit", "lengths"), [(5, [5, 5]), (3, [3, 2, 3, 2])])
def test_dqn_replays_padding_does_not_count_towards_a_time_limit(tmp_path, path, limit, lengths):
    logs = dqn_replay(tmp_path / "logs", 0, [0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10], 100)
    buf = import_dataset(logs, path, episode_length=limit, checkpoints=np.int64(0))
    assert buf.episodes()["length"].tolist() == lengths and buf.get(buf.ids)["action"].tolist() == list(range(1, 11))


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_minari(tmp_path, path, form, jpeg):
    spaces = gymnasium.spaces
    pair = spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 99, (2, 1))])
    observations = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), pair=pair, word=spaces.Text(9))
    (root := tmp_path / "set-v0").mkdir()
    storage = MinariStorage.new(root / "data", observations, spaces.Discrete(99), data_format=form, jpeg_encoding=jpeg)
    for k in range(11):
        t = np.arange(3) + 3 * k
        obs = {
            "image": np.tile(t.astype(np.uint8)[:, None, None, None], (1, 32, 32, 3)),
            "pair": (t, np.tile(t.astype(np.float32)[:, None, None], (1, 2, 1))),
            "word": [f"w{n}" for n in t],
        }
        flags = {"terminations": [False, k % 2 == 0], "truncations": [False, k % 2 == 1]}
        storage.update_episodes(
            [EpisodeBuffer(observations=obs, actions=t[:2], rewards=[1.0, 2.0], infos={"t": t}, **flags)]
        )
    buf = import_dataset(root / "data/metadata.json" if jpeg else root, path)
    batch, t = buf.get(buf.ids), np.flatnonzero(np.arange(33) % 3 < 2)
    assert ends_of(buf) == [(2, "truncated" if k % 2 else "terminated") for k in range(11)]
    assert (batch["action"] == t).all() and (batch["infos"]["t"] == t + 1).all()
    for obs, expected in ((batch["obs"], t), (batch["next_obs"], t + 1)):
        assert (obs["pair"]["0"] == expected).all() and obs["pair"]["1"].shape == (22, 2, 1)
        assert obs["word"].tolist() == [f"w{n}" for n in expected]
        assert np.abs(obs["image"][:, 5, 5, 0] - expected).max() <= jpeg
    if form == "arrow":
        shutil.rmtree(root / "data/10")
        with pytest.raises(DatasetError, match="10 episodes.*says 11"):
            import_dataset(root, tmp_path / "b")
