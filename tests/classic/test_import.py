import pickle

import numpy as np
import pytest

from mmreplay import import_dataset
from mmreplay.datasets import classic
from mmreplay.errors import DatasetError

from . import old


@pytest.mark.parametrize("one_file", [False, True])
@pytest.mark.parametrize(
    "write", [old.write_split, lambda folder: old.write_split(folder, "gz"), old.write_tensor, old.write_offline]
)
def test_oldest_first_under_the_usual_names(tmp_path, path, write, one_file):
    (folder := tmp_path / "old").mkdir()
    write(folder)
    with import_dataset(max(folder.iterdir()) if one_file else folder, path) as buf:
        steps, names = buf.get(buf.ids), ("obs", "action", "reward", "next_obs", "terminated")
        assert steps.keys() == set(names) and steps["terminated"].dtype == bool
        for name, expected in zip(names, old.columns(), strict=True):
            np.testing.assert_array_equal(steps[name].squeeze(), expected)
        assert buf.episodes()["length"].tolist() == [4, 5, 3]


def test_keyed_with_rename_and_exclude(tmp_path, path):
    old.write_keyed(tmp_path)
    with import_dataset(tmp_path / "memory_3", path, rename={"action": "bids"}, exclude="next_state") as buf:
        assert buf.schema.keys() == {"obs/n", "bids", "terminated"}
        assert buf.get(buf.ids)["obs"]["n"].tolist() == list(range(6, 18)) and buf.get(1)["bids"] == '[{"bid": 0.5}]'


def test_what_is_ambiguous_or_missing(tmp_path, path):
    (folder := tmp_path / "old").mkdir()
    old.write_split(folder, make=lambda n: (*old.step(n)[:4], float(n % 5 != 4)))
    with pytest.raises(DatasetError, match="may be a mask"):
        import_dataset(folder, path)
    with import_dataset(folder, tmp_path / "masked", rename={"done": "mask"}) as buf:
        assert buf.episodes()["length"].tolist() == [4, 5, 3]
    old.write_tensor(folder)
    with pytest.raises(DatasetError, match="several saves"):
        import_dataset(folder, path)
    (folder / "mask_imitations.dat").unlink()
    with pytest.raises(DatasetError, match=r"mask_imitations.*missing"):
        import_dataset(folder / "state_imitations.dat", path)


def test_unrelated_files_are_not_claimed(tmp_path):
    np.save(tmp_path / "plain.npy", np.zeros(3))
    np.save(tmp_path / "config.npy", {"rate": 1})
    (tmp_path / "model_0.pkl").write_bytes(pickle.dumps({"buffer": [1]}))
    (tmp_path / "memory_1").write_text("xylophone capacity")
    assert not classic.detect(tmp_path)
