import numpy as np
import pytest
from ml_dtypes import bfloat16

from mmreplay import Field, NStep, ReplayBuffer, Window
from mmreplay.errors import SchemaError

from ..helpers import chunk_file, python


@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"codec": "lz4"}, {"pool": "p", "stack_axis": -1}])
def test_every_bit_pattern_comes_back(path, options):
    values = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 16, 4).view(bfloat16)
    buf = ReplayBuffer(path, schema={"x": Field(dtype="bfloat16", **options)})
    buf.extend(x=values[:-3])
    buf.add(x=values[-3])
    buf.vector_writer(2).add(x=values[-2:])
    for ids in [buf.ids, *[np.array(buf.ids)] * 10]:
        assert (rows := buf.get(ids)["x"]).dtype == bfloat16 and rows.tobytes() == values.tobytes()


def test_it_takes_two_bytes_and_rounds_other_floats(path):
    buf = ReplayBuffer(path, split=8, schema={"x": Field(dtype=bfloat16, mutable=True)})
    buf.extend(x=[1.001, 3, np.inf])
    buf.add(x=np.float16(0.5))
    buf.update([1], x=[1e30])
    assert buf.get(buf.ids)["x"].tolist() == [1, float(bfloat16(1e30)), np.inf, 0.5]
    assert chunk_file(path, "x", 0).stat().st_size == 16 and buf.schema["x"] == Field((), "bfloat16", mutable=True)
    for bad in (1e39, 1j, "a"):
        with pytest.raises(SchemaError, match="field 'x' got"):
            buf.add(x=bad)


def test_it_is_widened_unless_it_is_declared(path):
    buf = ReplayBuffer(path)
    buf.add(x=np.ones(2, bfloat16))
    assert buf.schema["x"].dtype == np.float32


def test_rewards_and_flags_are_summed_and_read_as_numbers(path):
    buf = ReplayBuffer(path, schema=dict.fromkeys(["reward", "done"], Field(dtype="bfloat16")))
    buf.extend(obs=np.arange(1000), reward=np.ones(1000), done=np.arange(1000) == 999)
    for n in (3, 301):  # bfloat16 itself cannot count past 256
        batch = buf.get([0, 998], view=NStep(n, 1, next=["obs"]))
        assert batch["reward"].tolist() == [n, 2] and batch.discount.tolist() == [1, 0]
    assert buf.episodes()["return"].tolist() == [1000] and buf.stats()["reward"].mean == 1
    assert buf.get(999, view=Window(2, pad=True, fill="zero"))["reward"].tolist() == [1, 0]


def test_a_process_that_has_not_imported_the_type_opens_the_store(path):
    with ReplayBuffer(path, schema={"x": Field(dtype="bfloat16")}) as buf:
        buf.add(x=1.5)
    script = """
        import sys, mmreplay
        assert "ml_dtypes" not in sys.modules
        if sys.argv[2:]:
            sys.modules["ml_dtypes"] = None
        try:
            print(mmreplay.ReplayBuffer(sys.argv[1]).get(0)["x"])
        except ImportError as error:
            print(error)
    """
    assert python(script, path) == "1.5\n" and "mmreplay[bfloat16]" in python(script, path, "without")
