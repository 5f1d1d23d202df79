import pickle
import tracemalloc

import numpy as np
import pytest

from mmreplay.classic import _pickles
from mmreplay.errors import DatasetError


def load(folder, data):
    (folder / "old").write_bytes(data)
    return _pickles.load_pickle(folder / "old", False)


class Reduced:
    def __init__(self, like, change):
        call, arguments, state = like.__reduce__()
        self.parts = call, arguments, tuple(change.get(at, part) for at, part in enumerate(state))

    def __reduce__(self):
        return self.parts


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["?", ">f4", "U3", "S2", "O", "M8[5ms]", "m8", "i1,(2,)f8", [("a", "O")]])
def test_sound_arrays_load_as_they_were(tmp_path, monkeypatch, dtype, protocol):
    monkeypatch.setattr(_pickles, "_PIECE", 5)
    data = pickle.dumps(np.ones((2, 3), dtype), protocol)
    found, expected = load(tmp_path, data), pickle.loads(data)
    assert found.dtype == expected.dtype and (found == expected).all()


def test_the_flags_of_a_dtype_are_not_believed(tmp_path):
    assert not load(tmp_path, pickle.dumps(Reduced(np.dtype("f8"), {7: 63}))).hasobject


def test_an_array_of_too_few_objects(tmp_path):
    with pytest.raises(DatasetError, match="does not fill"):
        load(tmp_path, pickle.dumps(Reduced(np.array([None]), {1: (10**6,)})))


@pytest.mark.parametrize("opcode", [pickle.LONG_BINPUT, pickle.BYTEARRAY8, pickle.BINBYTES8, pickle.FRAME])
def test_a_claimed_size_takes_no_memory(tmp_path, opcode):
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError):
            load(tmp_path, b"\x80\x05N" + opcode + (1 << 27).to_bytes(8, "little"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()
