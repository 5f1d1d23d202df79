"""An encoding that a test registers works with everything else, with no change to the package."""

import os

import pytest
import zarr

from mmreplay import Field, NStep, Prioritized, ReplayBuffer, Window, copy, errors, export_dataset, import_dataset

from ...helpers import assert_same, assert_whole, chunk_file, create, flip, in_child, numbers, steps
from ..test_model import check_against_the_model


@pytest.fixture(params=["toys", "pooled-big-endian", "pooled-gzip"])
def encoding(request, with_toys):
    return request.param


def test_against_the_model(fast, encoding):
    check_against_the_model(fast, encoding, examples=10)


def test_zarr_reads_it(path, encoding):
    with create(path, encoding, split=4) as buf:
        buf.extend(steps(range(10), encoding))
    group = zarr.open_group(path, mode="r")
    for name in ("obs", "next_obs"):
        frames = group[name].attrs.get("frames")
        rows = group[frames][:][group[name][:]] if frames else group[name][:]
        assert rows.tolist() == steps(range(10))[name].tolist()


def test_views_selectors_copies_and_exports(path, encoding):
    buf = create(path, encoding, capacity=19, split=8)
    buf.extend(steps(range(30), encoding))
    assert_whole(batch := buf.sample(8, view=Window(3), selector=Prioritized(buf)), encoding)
    assert_whole(buf.sample(8, view=Window(3), out=batch), encoding)
    assert buf.get(11, view=NStep(3))["next_obs"].tolist() == steps(13)["next_obs"].tolist()
    assert buf.stats("obs")["obs"].max.max() == steps(29)["obs"].max()
    duplicate = copy(buf, path.with_name("copy"))
    assert duplicate.schema == buf.schema and numbers(duplicate, encoding) == list(range(11, 30))
    export_dataset(buf, path.with_name("steps.parquet"))
    again = import_dataset(path.with_name("steps.parquet"), path.with_name("again"))
    assert_same(again.get(again.ids, fields=list(buf.schema)), buf.get(buf.ids))


def test_its_tail_is_recovered_and_its_damage_found(path, encoding):
    def die_without_a_commit():
        buf = create(path, encoding, split=8)
        for n in range(12):
            buf.add(steps(n, encoding))
        os._exit(0)

    in_child(die_without_a_commit)
    with ReplayBuffer(path) as buf:
        assert numbers(buf, encoding) == list(range(12)) and buf.verify() == 12
    file = chunk_file(path, "obs" if encoding == "toys" else "_mmreplay/pools/frames/frames", 0)
    flip(file, file.stat().st_size - 1)
    with ReplayBuffer(path, mode="r") as buf, pytest.raises(errors.DamageError) as caught:
        buf.verify()
    assert all(damage.ids.stop <= 8 for damage in caught.value.damage)


@pytest.mark.parametrize("options", [{}, {"pool": "p", "stack_axis": 0}])
def test_rows_that_it_refuses_do_not_fix_the_schema(path, with_toys, options):
    buf = ReplayBuffer(path, schema={"x": Field(codec="big-endian", **options)})
    with pytest.raises(errors.SchemaError, match="'x' is bool"):
        buf.add(x=[True, False])
    assert buf.add(x=[1, 2, 3]) == 0 and buf.get(0)["x"].tolist() == [1, 2, 3]


def test_the_errors_of_its_compressor_become_damage(path, with_toys):
    with ReplayBuffer(path, split=1, schema={"x": Field(codec="gzip")}) as buf:
        buf.add(x=range(100))
    flip(chunk_file(path, "x", 0), 40)
    with ReplayBuffer(path, mode="r") as buf, pytest.raises(errors.DamageError, match="id 0 of field 'x'"):
        buf.get(0)
