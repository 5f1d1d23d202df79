import json
import os

import numpy as np
import pandas
import pyarrow.parquet
import pytest
import samples

from mmreplay import Field, ReplayBuffer, export_dataset, import_dataset
from mmreplay.datasets import lerobot_export
from mmreplay.errors import DatasetError, ReplayWarning
from mmreplay.schema.names import flatten

from ..helpers import contents
from .checks import assert_frames, check, ends_of, refused

TASKS = ["fold the towel", "pour <b>tea</b>", "fold the towel"]
CAMERA = "observation.images.top"


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(("version", "images"), [(2, None), (3, None), (2, "PNG"), (3, "JPEG")])
def test_import(tmp_path, path, version, images):
    root = samples.lerobot(tmp_path / "set", version, images=images)
    before = contents(root)
    buf = import_dataset(root, path)
    n, rows = check(buf, "terminated", obs="obs/state", final=None)
    assert_frames(rows["obs/images/top"], n)
    assert buf.schema["obs/images/top"].codec == "jpeg" and contents(root) == before
    assert rows["task"].tolist() == np.repeat(TASKS, samples.LENGTHS).tolist()
    assert rows["terminated"].sum() == 3 and rows["raw_done"].sum() == 6
    table = buf.episodes()
    assert table["task"].tolist() == TASKS and table["success"].tolist() == [False, True, False]
    assert table["split"].tolist() == ["train", "train", "test"]
    assert buf.attrs["fps"] == samples.FPS and buf.attrs["names"] == {"observation.state": ["left", "right"]}
    if images == "JPEG":
        files = buf.to_arrow("obs/images/top").read_all()["obs/images/top"].to_pylist()
        assert files == list(map(samples.image_file, samples.frames(n)))


@pytest.mark.parametrize("version", [2, 3])
def test_a_partial_download(tmp_path, path, version):
    root = samples.lerobot(tmp_path / "set", version)
    video = max(root.glob("videos/**/*.mp4"))
    video.unlink()
    refused(root, f"{video.name} is missing.*episodes=: 0-1, or .*exclude=\\[{CAMERA!r}")
    refused(root, f"{video.name} is missing", episodes=[1, 2])
    refused(root, "episodes= has 7, expected only some of 0-2", episodes=7)
    n, rows = check(import_dataset(root, path, episodes=[1]), "terminated", obs="obs/state", final=None, episodes=[1])
    assert_frames(rows["obs/images/top"], n)
    assert len(import_dataset(root, tmp_path / "blind", exclude=CAMERA)) == 12


def test_an_episode_far_into_a_video_is_found_by_seeking(tmp_path, path):
    buf = import_dataset(samples.lerobot(tmp_path / "set", 3, [91, 5, 2]), path, episodes=[1])
    assert_frames(buf.get(buf.ids)["obs"]["images"]["top"], samples.numbers(1, 5))


def test_a_camera_can_be_stored_without_loss(tmp_path, path):
    root = samples.lerobot(tmp_path / "set", 3, images="PNG")
    buf = import_dataset(root, path, rename={CAMERA: "top"}, schema={"top": Field(codec="zstd")}, episodes=0)
    assert (buf.get(buf.ids)["top"] == samples.frames(np.arange(3))).all()
    depths = samples.lerobot(
        tmp_path / "depth", 3, images="PNG", draw=lambda n: np.full((len(n), 9, 8), 40_000, np.uint16)
    )
    assert (import_dataset(depths, tmp_path / "b").get(0)["obs"]["images"]["top"] == 40_000).all()


def test_damage_is_named(tmp_path):
    root = samples.lerobot(tmp_path / "set", 2)
    video = root / f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
    sound = video.read_bytes()
    samples.write_video(video, samples.frames(np.arange(4)))
    refused(root, r"episode_000001.mp4, there is no frame at 0.400 s")
    samples.write_video(video, samples.frames(np.arange(5)), fps=5)
    refused(root, r"episode_000001.mp4, there is no frame at 0.100 s: the next one is at 0.200")
    video.write_bytes(sound[:900])
    refused(root, r"episode_000001.mp4, it is damaged or cut short")
    video.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    refused(root, "episode_000001.mp4 is only a pointer of Git LFS")
    video.write_bytes(sound)
    data = root / "data/chunk-001/episode_000002.parquet"
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(data)[:-1], data)
    refused(root, "episode_000002.parquet, episode 2 has 3 rows, expected 4")
    os.truncate(data, 100)
    refused(root, "episode_000002.parquet, it is damaged or cut short")
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "ta')
    refused(root, "meta/tasks.jsonl, it is damaged")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info["features"][CAMERA].update(info={"is_depth_map": True}), "video of depths.*exclude="),
        (lambda info: info["features"][CAMERA].update(info={"video.is_depth_map": True}), "video of depths"),
        (lambda info: info.update(storage_format="lance"), "storage_format is 'lance'"),
        (lambda info: info.update(codebase_version="v1.6"), "expected v2 or v3"),
        (lambda info: info.update(data_path="../{file_index}.parquet"), "within the dataset"),
        (lambda info: info.update(data_path="{file_index:9999999999d}"), "within the dataset"),
        (lambda info: info.update(total_episodes=9), "only 3 of its 9 episodes.*episodes="),
    ],
)
def test_what_is_refused(tmp_path, change, message):
    edit_info(root := samples.lerobot(tmp_path / "set", 3), change)
    refused(root, message)


def demonstrations(path):
    buf = ReplayBuffer(path, schema={"obs/top": Field(codec="jpeg")})
    for episode, length in enumerate(samples.LENGTHS):
        n = samples.numbers(episode, length)
        obs = {"state": samples.obs(n), "top": samples.frames(n), "odd": samples.frames(n)[:, :31, :17].copy()}
        extras = {"grid": np.ones((length, 2, 3), np.uint8), "one": n[:, None], "timestamp": n * 1e9}
        buf.extend(obs=obs, action=samples.action(n), reward=samples.reward(n), note=n.astype(str), **extras)
        buf.end_episode(task=TASKS[episode], success=episode == 1, tasks=2.5)
    return buf


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("megabytes", [0, 100])
def test_export_and_import_again(tmp_path, path, monkeypatch, megabytes):
    monkeypatch.setattr(lerobot_export, "_DATA_MB", megabytes)
    monkeypatch.setattr(lerobot_export, "_EPISODES_IN_A_GROUP", 2)
    buf = demonstrations(path)
    root = export_dataset(buf, tmp_path / "set", "lerobot", fps=25)
    assert len(list(root.glob("data/*/*"))) == (1 if megabytes else 3)
    back = import_dataset(root, tmp_path / "back")
    n, rows = check(back, "finished", obs="obs/state", final=None)
    assert_frames(rows["obs/top"], n)
    for name, expected in flatten(buf.get(buf.ids)).items():
        assert rows[name].shape == expected.shape and rows[name].dtype == expected.dtype
        assert name in ("obs/top", "obs/odd") or (rows[name] == expected).all()
    assert all(back.episodes()[name].tolist() == buf.episodes()[name].tolist() for name in buf.labels)


def test_an_export_has_what_lerobot_reads(tmp_path, path, monkeypatch):
    monkeypatch.setattr(lerobot_export._Series, "begin_episode", lambda self: self.rows and self._begin())
    root = export_dataset(demonstrations(path), tmp_path / "set", "lerobot", fps=25)
    (root / "meta/mmreplay.json").unlink()
    info, stats = (json.loads((root / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    assert (info["fps"], info["total_episodes"], info["total_frames"], info["total_tasks"]) == (25, 3, 12, 2)
    assert info["features"]["observation.images.top"]["dtype"] == "video" and len(list(root.glob("videos/*/*/*"))) == 6
    assert pandas.read_parquet(root / "meta/tasks.parquet").index.tolist() == TASKS[:2]
    n, rows = check(import_dataset(root, tmp_path / "back"), "finished", obs="obs/state", final=None)
    assert_frames(rows["obs/images/top"], n)
    assert rows["index"].tolist() == list(range(12)) and np.allclose(rows["timestamp"], n % 100 / 25)
    for name, value in {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}.items():
        assert np.allclose(stats["action"][name], value(samples.action(n), axis=0))
        colours = value(samples.colour(n) / 255, axis=0)[:, None, None]
        assert np.allclose(stats["observation.images.top"][name], colours, atol=0.02)
    assert stats["next.reward"]["q50"] == [np.median(samples.reward(n))]
    assert pandas.read_parquet(root / "meta/episodes")["stats/next.reward/q50"][1] == [102.5]


@pytest.mark.usefixtures("any_block_size")
def test_the_statistics_of_each_episode_and_of_all(tmp_path, path):
    values, buf = np.random.default_rng(0).normal(1e6, 1, (12, 2)), ReplayBuffer(path)
    episodes = np.split(values, [1, 8])
    for rows in episodes:
        buf.extend(action=rows)
        buf.end_episode(task="a")
    root = export_dataset(buf, tmp_path / "set", "lerobot", fps=5)
    totals = json.loads((root / "meta/stats.json").read_text())["action"]
    listed = pyarrow.parquet.read_table(root / "meta/episodes").to_pydict()
    checks = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std, "q50": np.median}
    for name, function in checks.items():
        expected = [function(rows, axis=0) for rows in (*episodes, values)]
        np.testing.assert_allclose([*listed[f"stats/action/{name}"], totals[name]], expected, rtol=0, atol=1e-7)
    assert listed["stats/action/count"] == [[1], [7], [4]] and totals["count"] == [12]


def test_the_instruction_of_rlds_is_the_task_of_an_export(tmp_path, path):
    buf = import_dataset(samples.rlds(tmp_path / "toy"), path, rename={"instruction": "language_instruction"})
    with pytest.warns(ReplayWarning, match="next_obs is left out"):
        root = export_dataset(buf, tmp_path / "set", "lerobot", fps=5)
    assert pandas.read_parquet(root / "meta/tasks.parquet").index.tolist() == ["plie la serviette é"]


def test_what_came_from_lerobot_goes_back_with_the_same_features(tmp_path, path):
    buf = import_dataset(samples.lerobot(tmp_path / "set", 2), path, exclude="raw_done")
    root = export_dataset(buf.subset(lambda table: table["split"] == "test"), tmp_path / "out", "lerobot")
    info = json.loads((root / "meta/info.json").read_text())
    columns = pyarrow.parquet.read_schema(tmp_path / "set/data/chunk-000/episode_000000.parquet").names
    assert info["features"].keys() == {*columns, CAMERA} and info["fps"] == samples.FPS
    assert info["features"]["observation.state"]["names"] == ["left", "right"]
    back = import_dataset(root, tmp_path / "back")
    assert ends_of(back) == [(4, "terminated")] and back.get(0)["episode_index"] == 0


def test_what_an_export_cannot_do(tmp_path, path):
    buf, frames = ReplayBuffer(path), samples.frames(np.arange(3))
    with pytest.raises(DatasetError, match="no steps"):
        export_dataset(buf, tmp_path / "a", "lerobot", fps=5)
    buf.extend(obs=frames[:-1], next_obs=frames[1:], action=[0, 1], grey=frames[1:, ..., 0])
    with pytest.warns(ReplayWarning) as caught:
        root = export_dataset(buf, tmp_path / "a", "lerobot")
    for told in ("pass fps=", "next_obs is left out", "task of each episode is empty", "'grey' has the shape (32, 48)"):
        assert any(told in str(warning.message) for warning in caught)
    with pytest.warns(ReplayWarning, match="drops nothing"):
        assert list(import_dataset(root, tmp_path / "back", last_step="drop").schema) == ["obs", "action", "grey"]
    with pytest.raises(ValueError, match="only for 'lerobot'"):
        export_dataset(buf, tmp_path / "a.npz", fps=5)
    buf.add_field("z", 1j)
    with pytest.raises(DatasetError, match="no feature for 'z'"), pytest.warns(ReplayWarning):
        export_dataset(buf, tmp_path / "b", "lerobot", fps=5)
    assert not (tmp_path / "b").exists()


def test_the_note_fps_is_that_of_the_dataset(tmp_path, path):
    buf = demonstrations(path)
    buf.attrs["fps"] = 10
    assert import_dataset(export_dataset(buf, tmp_path / "set", "lerobot", fps=25), tmp_path / "b").attrs["fps"] == 25
