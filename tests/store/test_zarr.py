"""Other readers. Any warning fails a test."""

import numpy as np
import pytest
import simplejpeg
import tensorstore
import xarray
import zarr

from mmreplay import ReplayBuffer
from mmreplay.schema.names import flatten

from ..helpers import create, listed, steps
from ..schema.test_values import DTYPES


def through_tensorstore(folder, index):
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{folder}"}).result()[index].read().result()


def decoded(values, attrs):
    """The values of an array whose attributes say that they stand for something else."""
    if "shape" not in attrs:
        return values.view(attrs["dtype"]) if "dtype" in attrs else values
    if attrs.get("codec") == "jpeg":
        return np.array([simplejpeg.decode_jpeg(file, "GRAY") for file in values.flat]).reshape(
            *values.shape, *attrs["shape"]
        )
    return np.fromiter((np.frombuffer(row, attrs["dtype"]).reshape(-1, *attrs["shape"][1:]) for row in values), object)


@pytest.mark.parametrize("count", [7, 30])
def test_zarr_tensorstore_and_xarray_read_the_same(path, encoding, count):
    buf = create(path, encoding, capacity=10, split=4)
    buf.extend(steps(range(count - 1), encoding))
    buf.add(steps(count - 1, encoding))
    buf.flush()
    for consolidated in (True, False):
        group = zarr.open_group(path, mode="r", use_consolidated=consolidated)
        assert "_mmreplay/links" in dict(group.members(max_depth=None))
    live = slice(group.attrs["start"], group.attrs["stop"])
    assert (live.start, live.stop) == (buf.start, buf.stop)
    tree = xarray.open_datatree(path, engine="zarr", chunks=None)
    assert xarray.open_zarr(path, chunks=None).sizes["step"] == count
    readers = [lambda name, index: group[name][index], lambda name, index: tree[name][index].values]
    for name, expected in flatten(steps(buf.ids, encoding)).items():
        frames = group[name].attrs.get("frames")
        has_objects = expected.dtype == object or group[frames or name].dtype == object
        tensors = [] if has_objects else [lambda name, index: through_tensorstore(path / name, index)]
        for read in readers + tensors:
            rows = read(frames, slice(None))[read(name, live)] if frames else read(name, live)
            rows = decoded(rows, group[frames or name].attrs)
            assert listed(rows) == listed(expected) and (expected.dtype == object or rows.dtype == expected.dtype)
    assert np.isnan(group["reward"][: buf.start // 4 * 4]).all()


def test_every_dtype_and_names_that_clash_with_dimensions(path):
    step = {**{name: np.ones(2, name) for name in DTYPES}, "step": np.ones((2, 3)), "bool_dim0": 1}
    with ReplayBuffer(path) as buf:
        buf.add(step)
    dataset = xarray.open_zarr(path, chunks=None)
    assert set(dataset.data_vars) == set(step)
    for name, value in step.items():
        for rows in (dataset[name].values, through_tensorstore(path / name, slice(None))):
            np.testing.assert_array_equal(rows, [value], strict=True)


def test_an_empty_store_is_a_group(path):
    assert dict(ReplayBuffer(path).to_zarr().attrs) == {"start": 0, "stop": 0}
