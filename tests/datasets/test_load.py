"""Finding a dataset, and what an import does as a whole. Unlike the other tests, these need only one size of block."""

import gc
import os
import tracemalloc

import h5py
import numpy as np
import pytest
import samples

from mmreplay import ReplayBuffer, import_dataset
from mmreplay.bulk import blocks as ordered
from mmreplay.errors import DatasetError, StoreExistsError

from ..helpers import python, start
from ..store.faults import AtCall, kill
from .checks import refused
from .test_import import D4RL, write


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_cut_short_and_unknown(tmp_path, path, suffix):
    file = write(tmp_path / f"a{suffix}", D4RL)
    os.truncate(file, file.stat().st_size - 30)
    with pytest.raises(DatasetError, match="cut short"):
        import_dataset(file, path)
    (other := tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(DatasetError, match=r"notes\.txt is in no known format"):
        import_dataset(other, path)
    assert not path.exists()


def test_an_interrupted_import_leaves_no_store_and_replaces_none(tmp_path, path):
    file = write(tmp_path / "a.h5", D4RL)

    def child():
        with AtCall(120, kill):
            import_dataset(file, path)

    (process := start(child)).join()
    assert process.exitcode == -9 and not path.exists()
    import_dataset(file, path, exclude="rewards").close()
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "store"]
    with pytest.raises(StoreExistsError):
        import_dataset(file, path)
    assert "reward" in import_dataset(file, path, overwrite=True).schema


def test_a_store_is_no_dataset(path):
    ReplayBuffer(path).close()
    with pytest.raises(DatasetError, match="store already"):
        import_dataset(path, path.with_name("b"))


def test_blocks_are_freed_without_the_collector(tmp_path, path, monkeypatch):
    monkeypatch.setattr(ordered, "BLOCK_BYTES", 100_000)
    file = write(
        tmp_path / "a.npz", {"obs": np.ones((10_000, 250), np.float32), "timeouts": np.arange(10_000) % 99 == 0}
    )
    import_dataset(write(tmp_path / "b.npz", D4RL), tmp_path / "warm").close()
    gc.disable()
    tracemalloc.start()
    try:
        import_dataset(file, path).close()
        assert tracemalloc.get_traced_memory()[1] < 3e6  # of 10 MB
    finally:
        tracemalloc.stop()
        gc.enable()


def test_an_hdf5_file_that_another_process_is_writing(tmp_path):
    code = """
        import sys, mmreplay
        try: mmreplay.import_dataset(sys.argv[1], sys.argv[1] + "-store")
        except ValueError as error: print(error)
    """
    with h5py.File(file := write(tmp_path / "a.h5", D4RL), "a"):
        assert "a.h5: another process has it open for writing" in python(code, file)


def test_a_wrong_format_names_the_right_one(tmp_path):
    file = write(tmp_path / "a.npz", D4RL)
    for format in ("d4rl", "parquet", "minari", "lerobot", "csv", "pickle"):
        refused(file, f"a.npz is not in the format '{format}', but seems to be in 'npz'", format=format)
    refused(samples.rlds(tmp_path / "toy"), "not in the format 'lerobot', but seems to be in 'rlds'", format="lerobot")
    (tmp_path / "set/data").mkdir(parents=True)
    (tmp_path / "set/data/metadata.json").write_text("{")
    refused(tmp_path / "set", "in metadata.json, it is damaged")


def test_other_files_beside_a_dataset_are_no_datasets(tmp_path, path):
    write(tmp_path / "run/a.h5", D4RL)
    (tmp_path / "run/progress.csv").write_text("a,b\n1,2\n")
    (tmp_path / "run/model.pt").write_bytes(b"")
    assert len(import_dataset(tmp_path / "run", path)) == 9
    (tmp_path / "run/a.h5").unlink()
    refused(tmp_path / "run", r"files of the formats \['csv', 'torch'\]")
