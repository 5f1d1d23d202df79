import json
import shutil

import numpy as np
import pytest

from mmreplay import ReplayBuffer, export_dataset, import_dataset
from mmreplay.errors import DatasetError

NOT_UNICODE = np.array([0x7F000041, 65], np.uint32).view("U2")


def marker(**change):
    return {"__mmreplay__": json.dumps({"names": {"x": "x"}, "ends": [], "attrs": {}} | change)}


@pytest.mark.parametrize(
    ("arrays", "told"),
    [
        ({"note": NOT_UNICODE}, "not Unicode"),
        ({"note": NOT_UNICODE.reshape(())}, "not Unicode"),
        ({"x/y/z": [1]}, "as a field, and as a group"),
        (marker(attrs=[]), "expected names, ends and attrs"),
        (marker(names={"x": ".."}, ends=[".."]), "all dots"),
    ],
)
def test_a_damaged_npz(tmp_path, path, arrays, told):
    np.savez(tmp_path / "a.npz", x=[1], **arrays)
    with pytest.raises(DatasetError, match=rf"a\.npz.*{told}"):
        import_dataset(tmp_path / "a.npz", path)
    assert not path.exists()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(("array", "shape"), [("meta/episode_ends", [2**40]), ("data/x", [3, 2**40])])
def test_a_zarr_shape_of_very_many_chunks(tmp_path, path, array, shape, zipped):
    with ReplayBuffer(tmp_path / "small") as buf:
        buf.extend(x=np.ones((3, 2)))
        source = export_dataset(buf, tmp_path / "a.zarr")
    file = source / array / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"shape": shape}))
    with pytest.raises(DatasetError, match=r"lacks \d+ of its \d+ chunks"):
        import_dataset(shutil.make_archive(tmp_path / "a", "zip", source) if zipped else source, path)
