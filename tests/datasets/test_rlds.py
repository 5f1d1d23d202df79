import json

import numpy as np
import pytest
import samples

from mmreplay import import_dataset
from mmreplay.errors import ReplayWarning

from .checks import assert_frames, check, ends_of, refused

ENDS = ["truncated", "terminated", "truncated"]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("sets_is_last", [True, False])
def test_import(tmp_path, path, sets_is_last):
    buf = import_dataset(samples.rlds(tmp_path / "toy/1.0.0", sets_is_last=sets_is_last).parent, path)
    n, rows = check(
        buf, ENDS if sets_is_last else ["finished", "terminated", "finished"], obs="obs/state", final=sets_is_last
    )
    assert_frames(rows["next_obs/image"], rows["next_obs/state"][:, 0].astype(int))
    assert buf.to_arrow("obs/image").read_all()["obs/image"].to_pylist() == list(
        map(samples.image_file, samples.frames(n))
    )
    assert buf.schema["obs/image"].pool == buf.schema["next_obs/image"].pool is not None
    assert rows["obs/grid"].dtype == np.int16 and (rows["obs/grid"][:, 1, 1] == -n % 999).all()
    assert set(rows["instruction"]) == {"plie la serviette é"} and "next_instruction" not in rows
    table = buf.episodes()
    assert table["split"].tolist() == ["train", "train", "val"] and table["success"].tolist() == [False, True, False]
    assert table["source_length"].tolist() == [-1] * 3


def test_a_reward_in_the_last_row_is_not_dropped_in_silence(tmp_path, path):
    root = samples.rlds(tmp_path / "toy", change=lambda _, values, n: values.update({"steps/reward": n / 1.0}))
    with pytest.warns(ReplayWarning, match="reward of each episode's last row is dropped.*alignment='step'"):
        assert len(import_dataset(root, path)) == 12
    assert len(import_dataset(root, tmp_path / "a", alignment="final-obs")) == 12
    kept = import_dataset(root, tmp_path / "b", alignment="step")
    assert kept.episodes()["return"].tolist() == [6, 615, 1010] and ends_of(kept)[1] == (6, "terminated")


def test_every_kind_of_feature(tmp_path, path):
    def change(steps, values, n):
        image = {"shape": {"dimensions": ["2", "3", "1"]}, "dtype": "uint16"}
        steps["depth"], steps["far"] = {"image": image}, {"image": image | {"dtype": "float32"}}
        values["steps/depth"] = [samples.image_file(np.full((2, 3), 50_000 + k, np.uint16), "PNG") for k in n]
        values["steps/far"] = [samples.image_file(np.full((2, 3, 1), k / 8, "<f4").view(np.uint8), "PNG") for k in n]
        steps["points"] = samples.tensor("float64", -1, 2, encoding="bytes")
        values["steps/points"] = [np.full((k % 100, 2), k / 3).tobytes() for k in n]
        steps["tokens"] = {"sequence": {"feature": samples.tensor("int32")}}
        values["steps/tokens/ragged_flat_values"] = np.repeat(n, n % 100)
        values["steps/tokens/ragged_row_lengths_0"] = n % 100
        steps["kind"], values["steps/kind"] = {"classLabel": {}}, n % 3
        steps["big"], values["steps/big"] = samples.tensor("uint64"), -n - 1
        steps["sound"] = {"pythonClassName": "tfds.Audio", "audio": {}}

    root = samples.rlds(tmp_path / "toy", change=change)
    refused(root, "features.json, 'steps/sound' is a Audio.*exclude=")
    buf = import_dataset(root, path, exclude="sound")
    n, rows = check(buf, ENDS, obs="obs/state")
    assert (rows["depth"][:, 0, 0] == 50_000 + n).all() and (rows["far"][:, 1, 2, 0] == n / 8).all()
    lengths = buf.get(buf.ids).lengths
    assert (lengths["points"] == n % 100).all() and (lengths["tokens"] == n % 100).all()
    assert rows["points"][-1, 0, 0] == 203 / 3 and rows["tokens"][-1].tolist() == [203, 203, 203, 0]
    assert (rows["kind"] == n % 3).all() and rows["big"][0] == 2**64 - 1


def test_the_older_description_of_features(tmp_path, path):
    def older(node):
        [(kind, body)] = node.items()
        if kind == "featuresDict":
            body = {name: older(child) for name, child in body["features"].items()}
        elif kind == "sequence":
            kind, body = "dataset", {"feature": older(body["feature"]), "length": None}
        elif body:
            body = body | {"shape": list(map(int, body["shape"]["dimensions"]))}
        return {"type": f"tensorflow_datasets.core.features.{kind[0].upper()}{kind[1:]}", "content": body}

    file = samples.rlds(tmp_path / "toy") / "features.json"
    file.write_text(json.dumps(older(json.loads(file.read_text()))))
    check(import_dataset(file.parent, path), ENDS, obs="obs/state")


def test_some_of_the_shards(tmp_path, path):
    root = samples.rlds(tmp_path / "toy")
    (root / "toy-train.tfrecord-00000-of-00002").unlink()
    refused(root, "00000-of-00002 is missing. episodes=.*1 in 'train', 2 in 'val'")
    check(import_dataset(root, path, episodes=[1, 2]), ENDS[1:], obs="obs/state", episodes=[1, 2])
    shard = import_dataset(root / "toy-val.tfrecord-00000-of-00001", tmp_path / "val")
    check(shard, "truncated", obs="obs/state", episodes=[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "record 0 fails its CRC"),
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "the length of record 0 fails its CRC"),
        (lambda data: data[:-1], "it is cut short: it ends in record 0"),
        (lambda data: data[:5], "it is cut short: it has 0 records, expected 1"),
        (lambda data: data * 2, "it has more than the 1 records"),
        (lambda data: samples.tfrecord([b"\xff"]), "in record 0, it is damaged"),
        (lambda data: samples.tfrecord([b""]), "in record 0, there is no 'steps/action'"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, change, message):
    shard = samples.rlds(tmp_path / "toy") / "toy-val.tfrecord-00000-of-00001"
    shard.write_bytes(change(shard.read_bytes()))
    refused(shard.parent, f"in {shard.name}, {message}")


def test_other_damage(tmp_path):
    root = samples.rlds(tmp_path / "a", change=lambda _, values, n: values.update({"steps/reward": n[1:] / 1.0}))
    refused(root, "'steps/reward' has 3 steps, expected 4")
    images = {"steps/observation/image": [samples.image_file(samples.frames(np.arange(1))[0])[:-40]] * 4}
    root = samples.rlds(tmp_path / "b", [3, 3, 3], change=lambda _, values, n: values.update(images))
    refused(root, "an image of 'obs/image' in or after record 0 of toy-train")
    (root / "features.json").write_text("{")
    refused(root, "in features.json, it is damaged")
    (root / "dataset_info.json").write_text('{"fileFormat": "array_record"}')
    refused(root, "'array_record', expected 'tfrecord'")


@pytest.mark.parametrize("options", [{"exclude": ["is_first", "is_last"]}, {"rename": {"is_last": "end"}}])
def test_the_final_row_is_no_step_whatever_becomes_of_is_last(tmp_path, path, options):
    check(import_dataset(samples.rlds(tmp_path / "toy"), path, **options), ENDS, obs="obs/state")


def test_a_renamed_observation_keeps_its_final_value(tmp_path, path):
    buf = import_dataset(samples.rlds(tmp_path / "toy"), path, rename={"observation/state": "joints"})
    check(buf, ENDS, obs="joints")


def test_metadata_named_split_is_not_replaced(tmp_path, path):
    root = samples.rlds(
        tmp_path / "toy", change=lambda _, values, n: values.update({"episode_metadata/split": n[:1] // 100})
    )
    file = root / "features.json"
    file.write_text(file.read_text().replace('"length": {', '"split": {'))
    table = import_dataset(root, path).episodes()
    assert table["split"].tolist() == ["train", "train", "val"] and table["source_split"].tolist() == [0, 1, 2]
