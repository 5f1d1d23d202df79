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


# Newer versions of numpy deprecate a timedelta with no unit, but old files may still hold one.
NO_UNIT = pytest.param("m8", marks=pytest.mark.filterwarnings("ignore::DeprecationWarning"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["?", ">f4", "U3", "S2", "O", "M8[5ms]", "m8[s]", NO_UNIT, "i1,(2,)f8", [("a", "O")]])
def test_sound_arrays_load_as_they_were(tmp_path, monkeypatch, dtype, protocol):
    monkeypatch.setattr(_pickles, "_MAX_READ_BYTES", 5)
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


def test_a_dtype_cannot_change_once_an_array_has_it(tmp_path):
    """Otherwise the array's bytes, which are zeros here, could be turned into pointers to objects."""
    state = pickle.dumps(np.dtype([("a", "O")]).__reduce__()[2], 2)[2:-1]
    dtype = b"cnumpy\ndtype\n(VV8\ntRp99\n"
    array = b"cnumpy._core.numeric\n_frombuffer\n(C\x08" + bytes(8) + b"g99\n(I1\ntVC\ntR"
    _, found, _ = load(tmp_path, b"(" + dtype + array + b"g99\n" + state + b"bt.")
    assert found.dtype == "V8"


def test_arrays_that_share_a_dtype(tmp_path):
    arrays = [np.arange(2).astype(dtype) for dtype in [np.dtype(">i2"), np.dtype("M8[s]"), np.dtype("i1,f4")] * 2]
    for found, expected in zip(load(tmp_path, pickle.dumps(arrays)), arrays, strict=True):
        assert found.tolist() == expected.tolist()
