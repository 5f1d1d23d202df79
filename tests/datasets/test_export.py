import os
import warnings

import h5py
import minari
import numpy as np
import pyarrow.parquet
import pytest
import zarr

import mmreplay
from mmreplay import Field, ReplayBuffer, export_dataset, import_dataset
from mmreplay.bulk import blocks as ordered
from mmreplay.datasets import npz
from mmreplay.errors import DatasetError
from mmreplay.schema import jpeg

from ..helpers import assert_same, create, listed, python, steps

TARGETS = [
    ("out-v0", "minari"),
    ("a.hdf5", None),
    ("a.zarr", None),
    ("a.zarr.zip", None),
    ("a.npz", None),
    ("a.parquet", None),
]

# Most stores here have wrapped. The warning has a test of its own.
pytestmark = pytest.mark.filterwarnings("ignore:.* lack their first steps:mmreplay.errors.ReplayWarning")


def interleaved(path, encoding="pooled-zstd"):
    """Two environments, wrapped: episodes that have lost their start, terminated, were truncated, and are open."""
    buf = create(path, encoding, capacity=27, split=8)
    vector = buf.vector_writer(2)
    for t in range(16):
        vector.add(steps([t, 100 + t], encoding), action=[t, t + 1], truncated=[t == 5, False])
    buf.attrs["seed"] = 3
    return buf


@pytest.mark.parametrize("block", [600, 8 << 20])
@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_import_after_export_gives_the_same_steps(tmp_path, path, name, format, block, monkeypatch):
    monkeypatch.setattr(ordered, "BLOCK_BYTES", block)
    buf = interleaved(path)
    table = buf.episodes()
    expected = buf.get(np.concatenate([buf.episode(first).ids for first in table["first_id"]]))
    back = import_dataset(export_dataset(buf, tmp_path / name, format), tmp_path / "back")
    unended = "cut short"
    if name in ("out-v0", "a.hdf5"):
        expected["truncated"][table["length"].cumsum() - 1] |= table["end"] == "open"
        unended = "truncated"
    assert_same(back.get(back.ids), expected)
    assert back.episodes()["length"].tolist() == table["length"].tolist() and back.attrs["seed"] == 3
    assert back.episodes()["end"].tolist() == [unended if end == "open" else end for end in table["end"]]
    with pytest.raises(FileExistsError):
        export_dataset(path, tmp_path / name, format)
    export_dataset(path, tmp_path / name, format, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == sorted([name, "back", "store"])


@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_no_next_obs_is_made_up(tmp_path, path, name, format):
    with ReplayBuffer(path) as buf:
        buf.extend(obs={"a": [1.0, 2, 3]}, action=[[0.5]] * 3, reward=[1, 2, 3], done=[0, 1, 0])
    back = import_dataset(export_dataset(path, tmp_path / name, format), tmp_path / "back")
    assert_same(back.get(back.ids, fields=["obs", "action", "reward", "done"]), ReplayBuffer(path).get(range(3)))
    assert "next_obs/a" not in back.schema and back.episodes()["end"][0] == "terminated"


@pytest.mark.parametrize("count", [0, 4, 6])
@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "a.zarr"])
def test_edges_of_the_ring(tmp_path, path, count, name):
    with ReplayBuffer(path, 5) as buf:
        buf.extend(x=np.arange(count))
    back = import_dataset(export_dataset(path, tmp_path / name), tmp_path / "back")
    assert back.get(back.ids).get("x", np.array([])).tolist() == list(range(count))[-5:]


def test_the_formats_own_tools_read_them(tmp_path, path, monkeypatch):
    buf = interleaved(path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_dataset(buf, tmp_path / "runs-v0", "minari")
    dataset = minari.load_dataset("runs-v0")
    assert (dataset.total_steps, dataset.total_episodes) == (27, len(buf.episodes()["length"]))
    for episode, first in zip(dataset.iterate_episodes(), buf.episodes()["first_id"], strict=True):
        ours = buf.episode(first)
        assert (episode.observations[:-1] == ours["obs"]).all() and (episode.observations[1:] == ours["next_obs"]).all()
        assert episode.observations[0] in dataset.observation_space and episode.actions[-1] in dataset.action_space
        assert (episode.rewards == ours["reward"]).all() and (episode.terminations | episode.truncations)[-1]
    with (
        h5py.File(export_dataset(buf, tmp_path / "a.hdf5")) as file,
        np.load(export_dataset(buf, tmp_path / "a.npz")) as arrays,
    ):
        assert {"observations", "next_observations", "actions", "rewards", "terminals", "timeouts"} <= set(file)
        assert (file["observations"][:] == arrays["obs"]).all() and arrays["episode_ends"][-1] == 27


def test_what_a_format_cannot_hold_leaves_no_output(tmp_path, path):
    buf = ReplayBuffer(path)
    buf.extend(obs=[1, 5], next_obs=[2, 6], action=[0, 0], reward=[0, 0], z=[1j, 2j], text=["a\0", ""])
    for name, format, message in [
        ("m", "minari", "next_obs is not the next step's obs"),
        ("a.parquet", None, "'z' is complex128"),
        ("a.npz", None, "'text'.*NUL"),
        ("a.h5", None, "'text'.*NUL"),
    ]:
        with pytest.raises(DatasetError, match=message):
            export_dataset(buf, tmp_path / name, format)
    with pytest.raises(ValueError, match="format="):
        export_dataset(buf, tmp_path / "a.csv")
    with pytest.raises(ValueError, match="neither holds"):
        export_dataset(buf, tmp_path, "minari", overwrite=True)
    assert os.listdir(tmp_path) == ["store"]


def test_an_export_that_the_ring_overtakes(tmp_path, path, monkeypatch):
    buf, write = ReplayBuffer(path, 10, 2), npz.write
    buf.extend(x=np.arange(10))
    monkeypatch.setattr(npz, "write", lambda *args: (buf.extend(x=np.arange(5) + buf.stop), write(*args)))
    with np.load(export_dataset(path, tmp_path / "a.npz")) as arrays:
        assert arrays["x"].tolist() == list(range(5, 15))


def test_a_missing_package_names_its_extra(path):
    code = """
        import sys, mmreplay
        sys.modules["h5py"] = None
        (buf := mmreplay.ReplayBuffer(sys.argv[1])).add(obs=1, action=1, reward=1)
        try: mmreplay.export_dataset(buf, sys.argv[1] + ".h5")
        except ImportError as error: print(error)
    """
    assert "mmreplay[datasets]" in python(code, path)


@pytest.mark.parametrize("block", [600, 8 << 20])
def test_parquet_carries_every_kind_of_field(tmp_path, path, block, monkeypatch):
    monkeypatch.setattr(ordered, "BLOCK_BYTES", block)
    buf = interleaved(path, "media")
    ids = np.concatenate([buf.episode(first).ids for first in buf.episodes()["first_id"]])
    file, expected = export_dataset(buf, tmp_path / "a.parquet"), buf.get(ids)
    table = pyarrow.parquet.read_table(file)
    assert table["camera"].to_pylist() == buf.to_zarr()["camera"][:][ids].tolist()
    assert table["tokens"].to_pylist() == listed(steps(expected["n"], "media")["tokens"])
    monkeypatch.setattr(jpeg, "encode", None)
    back = import_dataset(file, tmp_path / "back")
    assert back.schema == {**buf.schema, "info/blob": Field((), bytes)}
    schema = {"movie": Field(codec="zstd"), "camera": Field(), "tokens": Field(dtype="int64", codec="lz4")}
    plain = import_dataset(file, tmp_path / "plain", rename={"film": "movie"}, schema=schema)
    assert plain.schema["tokens"] == Field((None, 2), "int64", codec="lz4") and plain.schema["camera"].codec is None
    assert_same(back.get(back.ids), expected)
    for name, old in {"movie": "film", "camera": "camera", "tokens": "tokens"}.items():
        assert np.array_equal(plain.get(plain.ids)[name], expected[old])


def test_parquet_with_fields_that_have_the_names_of_its_own_columns(tmp_path, path):
    buf = ReplayBuffer(path, ends="done")
    buf.extend(episode_index=[7, 7, 9], episode_end=[5, 5, 5], done=[False, True, False])
    back = import_dataset(export_dataset(buf, tmp_path / "a.parquet"), tmp_path / "back")
    assert_same(back.get(back.ids), buf.get(buf.ids))
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet")["episode_index_"].to_pylist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "uint64"])
def test_parquet_with_ragged_rows_that_are_all_empty(tmp_path, path, dtype):
    buf = ReplayBuffer(path, schema={"x": Field((None,), dtype), "y": Field((None, 2, 3), dtype)})
    buf.extend(x=[[], []], y=[np.ones((2, 2, 3)), []])
    back = import_dataset(export_dataset(buf, tmp_path / "a.parquet"), tmp_path / "back")
    assert_same(back.get(back.ids), buf.get(buf.ids))
    assert back.schema == buf.schema and back.get(back.ids).lengths["y"].tolist() == [2, 0]


@pytest.mark.parametrize(("name", "format"), TARGETS[:-1])
def test_other_formats_carry_jpeg_and_bfloat16_as_plain_numbers_and_refuse_the_rest(tmp_path, path, name, format):
    buf = interleaved(path, "media")
    kept = list(buf.schema)
    for refused in ("info/blob", "tokens"):
        with pytest.raises(DatasetError, match=f"field '{refused}' .*export to Parquet"):
            export_dataset(buf, tmp_path / name, format)
        kept.remove(refused)
        buf = mmreplay.copy(buf, tmp_path / str(len(kept)), fields=kept)
    assert not (tmp_path / name).exists()
    back = import_dataset(export_dataset(buf, tmp_path / name, format), tmp_path / "back")
    batch = back.get(back.ids)
    expected = steps(batch["n"], "media")
    assert np.array_equal(batch["film"], expected["film"]) and np.array_equal(batch["camera"], expected["camera"])
    assert batch["info"]["half"].dtype == np.float32 and (batch["info"]["half"] == expected["info"]["half"]).all()


def labelled(path):
    buf = ReplayBuffer(path)
    for at, labels in enumerate(
        [{"id": 1.5, "task": "plie é", "rewards_seen": 2}, {}, {"success": True, "obs": "<b>", "seed": 7}]
    ):
        buf.extend(obs=[at, at + 0.5], action=[0, 1], reward=[0.0, 1.0], terminated=[False, at == 1])
        buf.end_episode(**labels)
    return buf


@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_labels_go_along_where_there_is_a_place_for_them(tmp_path, path, name, format):
    buf = labelled(path)
    if name == "a.hdf5":
        with pytest.warns(mmreplay.errors.ReplayWarning, match="the labels .* are left out"):
            export_dataset(buf, tmp_path / name)
        return
    back = import_dataset(export_dataset(buf, tmp_path / name, format), tmp_path / "back")
    assert back.labels == buf.labels and back.schema.keys() - {"truncated"} == buf.schema.keys()
    for label in buf.labels:
        np.testing.assert_array_equal(back.episodes()[label], buf.episodes()[label])


@pytest.mark.parametrize(("name", "format"), [target for target in TARGETS if target[0] != "a.zarr.zip"])
def test_a_column_that_was_added_to_an_export_is_imported(tmp_path, path, name, format):
    with ReplayBuffer(path) as buf:
        buf.extend(obs=[1, 2, 3], action=[0, 0, 0], reward=[0.0] * 3)
    file, added = export_dataset(path, tmp_path / name, format), np.array([7, 8, 9])
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(file).append_column("value", [added]), file)
    elif name == "a.npz":
        with np.load(file) as arrays:
            np.savez(file, **dict(arrays), value=added)
    elif name == "a.zarr":
        zarr.open_group(file).create_array("data/value", data=added)
    else:
        with h5py.File(file / "data/main_data.hdf5" if format else file, "a") as handle:
            handle["episode_0/value" if format else "value"] = added
    assert import_dataset(file, tmp_path / "back").get(range(3))["value"].tolist() == [7, 8, 9]


def test_a_parquet_export_that_was_edited(tmp_path, path):
    file = export_dataset(labelled(path), tmp_path / "a.parquet")
    table = pyarrow.parquet.read_table(file)

    def imported(edited):
        pyarrow.parquet.write_table(edited, file)
        return import_dataset(file, tmp_path / "back", overwrite=True)

    with imported(table.take([0, 2, 4, 5])) as back:
        assert back.episodes()["length"].tolist() == [1, 1, 2] and back.episodes()["task"][0] == "plie é"
    at = table.schema.get_field_index("obs")
    with imported(table.set_column(at, "obs", table["obs"].cast("string")).drop(["terminated", "episode_end"])) as back:
        assert back.episodes()["length"].tolist() == [2, 2, 2] and back.get(1)["obs"] == "0.5"
    with pytest.raises(DatasetError, match="are not together"):
        imported(table.take([0, 2, 1, 3]))
    with pytest.warns(mmreplay.errors.ReplayWarning, match="has lost 'episode_index'"):
        imported(table.drop(["episode_index"])).close()
    with pytest.raises(DatasetError, match="has lost both"):
        imported(table.drop(["episode_index", "episode_end"]))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_noisy_images_take_no_more_room_in_parquet_than_raw(tmp_path, path, dtype):
    frames = np.random.default_rng(0).integers(0, 256, (50, 64, 64, 3)).astype(dtype)
    with ReplayBuffer(path) as buf:
        buf.extend(obs={"front.left": frames})
    assert export_dataset(path, tmp_path / "a.parquet").stat().st_size < 1.02 * frames.nbytes


def test_minari_lists_an_export_in_a_namespace_and_gets_a_true_version(tmp_path, path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    export_dataset(labelled(path), tmp_path / "minari/me/runs-v0", "minari")
    with ReplayBuffer(tmp_path / "pixels") as buf:
        buf.extend(obs=np.ones((2, 32, 32, 3), np.uint8), action=[0, 1], reward=[0.0, 1.0])
        export_dataset(buf, tmp_path / "minari/pixels-v0", "minari")
    versions = {name: metadata["minari_version"] for name, metadata in minari.list_local_datasets().items()}
    assert versions == {"me/runs-v0": "0.5.3", "pixels-v0": "0.5.4"}
    assert next(iter(minari.load_dataset("me/runs-v0").storage.get_episode_metadata([0])))["task"] == "plie é"


@pytest.mark.parametrize("excluded", ["task", "episode_index"])
def test_a_column_of_a_parquet_export_that_is_no_field_can_be_excluded(tmp_path, path, excluded):
    back = import_dataset(export_dataset(labelled(path), tmp_path / "a.parquet"), tmp_path / "b", exclude=excluded)
    assert back.episodes()["length"].tolist() == [2, 2, 2] and ("task" in back.labels) == (excluded != "task")


@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_a_subset_with_no_episodes(tmp_path, path, name, format):
    buf = labelled(path).subset([])
    with warnings.catch_warnings(action="ignore"):
        assert len(import_dataset(export_dataset(buf, tmp_path / name, format), tmp_path / "back")) == 0


def test_a_seed_that_is_text_becomes_minaris_own(tmp_path, path):
    buf, seeds = ReplayBuffer(path), ["7", str(2**64 - 1), "none"]
    buf.extend(obs=[0.0] * 3, action=[0] * 3, reward=[1.0] * 3, terminated=[True] * 3)
    buf.label([0, 1, 2], seed=seeds)
    root = export_dataset(buf, tmp_path / "a-v0", "minari")
    found = minari.MinariDataset(root / "data").storage.get_episode_metadata(range(3))
    assert [episode.get("seed") for episode in found] == [7, 2**64 - 1, None]
    assert import_dataset(root, tmp_path / "b").episodes()["seed"].tolist() == seeds
