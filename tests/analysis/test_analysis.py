import threading

import numpy as np
import pytest

import mmreplay
from mmreplay import Field, ReplayBuffer
from mmreplay.analysis import lazy, stats
from mmreplay.errors import NotLiveError, SchemaError
from mmreplay.schema.names import flatten

from ..helpers import SCHEMAS, assert_whole, create, listed, steps


def test_repr(path):
    buf = ReplayBuffer(path, 10)
    assert "0 of 10 steps" in repr(buf)
    buf.add({"<b>\x1b[2J": np.zeros(3, np.uint8)})
    assert "ids 0 to 0" in repr(buf) and r"<b>\x1b[2J  uint8 (3,)  raw" in repr(buf)
    assert "&lt;b&gt;" in buf._repr_html_() and "<b>\\" not in buf._repr_html_()
    buf.close()
    assert "closed" in repr(buf) and "closed" in buf._repr_html_()


def test_notes(path):
    with ReplayBuffer(path) as buf:
        buf.attrs.update(env="Pong", seed=np.int64(3), gone=[1])
        del buf.attrs["gone"]
        buf.add(x=1)
        for name, value in [("stop", 1), ("f", len), ("n", float("nan")), ("big", "x" * 2**20)]:
            with pytest.raises(ValueError, match="note"):
                buf.attrs[name] = value
        buf.snapshot(path.with_name("saved"))
    saved = ReplayBuffer(path.with_name("saved"), mode="r")
    assert dict(saved.attrs) == {"env": "Pong", "seed": 3} and saved.to_zarr().attrs["env"] == "Pong"
    with pytest.raises(PermissionError):
        saved.attrs["a"] = 1


def test_xarray_and_pandas(path, encoding, monkeypatch):
    monkeypatch.setattr(lazy, "_CHUNK_BYTES", 2000)
    assert create(path, encoding, capacity=50, split=16).to_xarray().sizes["step"] == 0
    with ReplayBuffer(path) as buf:
        buf.extend(steps(range(70), encoding))
        data, frame = buf.to_xarray(), buf.episodes_frame()
    assert len(data["obs"].chunks[0]) > 1 and data["step"].values.tolist() == list(range(20, 70))
    for name, rows in flatten(steps(range(20, 70), encoding)).items():
        assert data[name].values.dtype == rows.dtype and listed(data[name].values) == listed(rows)
    assert (data["position"] == data["n"] % 11).all()
    assert data["reward"].groupby(data["episode"].compute()).sum().values.tolist() == frame["return"].tolist()


def test_xarray_after_the_ring_has_moved(path):
    buf = ReplayBuffer(path, 4)
    buf.extend(x=np.arange(4.0), episode=np.arange(4))
    data, filled = buf.to_xarray(), buf.to_xarray("episode", fill_value=-9)
    buf.add(x=4, episode=4)
    assert data["x"].mean() == 2 and data["episode_"].values.tolist() == [-1, 0, 0, 0]
    assert filled["episode"].values.tolist() == [-9, 1, 2, 3]
    with pytest.raises(NotLiveError, match="fill_value="):
        data["episode"].compute()


@pytest.mark.parametrize("block", [500, 1 << 20])
def test_stats(path, block, monkeypatch):
    monkeypatch.setattr(stats, "_BLOCK_BYTES", block)
    rng, buf = np.random.default_rng(0), ReplayBuffer(path, 3000, schema={"image": Field(pool="p", codec="zstd")})
    data = {
        "far": 1e9 + rng.normal(size=(3100, 3)),
        "image": rng.integers(0, 256, (3100, 4, 5), np.uint8),
        "half": rng.normal(size=3100).astype(np.float16),
        "drift": (np.arange(3100)[:, None] * [1e-3, 1e30, 1e-30, 0] + [1e4, 0, 0, 0.1]).astype(np.float32),
        "spike": np.where(np.arange(3100) == 100, 1e6, rng.normal(size=3100)).astype(np.float32),
        "flag": rng.random(3100) < 0.3,
        "count": rng.integers(-(2**40), 2**40, 3100),
    }
    data["far"][[5, *range(100, 130)], 1], data["far"][700] = np.nan, [np.inf, -np.inf, 1e9]
    buf.extend(data, text=["a"] * 3100, void=np.full(3100, np.nan))
    found = buf.stats()
    assert list(found) == [*data, "void"] and np.isnan(found["void"].overall()).all()
    for name, rows in data.items():
        values = np.where(np.isfinite(rows), rows.astype(float), np.nan)[100:]
        for measure, slack in (("mean", 2e-6), ("std", 2e-6), ("min", 0), ("max", 0)):
            error = abs(getattr(found[name], measure) - getattr(np, f"nan{measure}")(values, axis=0))
            assert (error <= slack * (np.nanstd(values, axis=0) + 1e-7 * abs(values[-1]))).all(), (name, measure)
    far = found["far"]
    assert (far.nan_count, far.inf_count, far.nan_ids, far.inf_ids) == (30, 2, list(range(100, 110)), [700])
    assert found["image"].overall()[1] == pytest.approx(data["image"][100:].std())
    with pytest.raises(SchemaError, match="real numbers"):
        buf.stats("text")


@pytest.mark.parametrize("block", [600, 1 << 20])
def test_stats_of_ragged_jpeg_and_bfloat16_fields(path, block, monkeypatch):
    monkeypatch.setattr(stats, "_BLOCK_BYTES", block)
    buf = ReplayBuffer(
        path, schema={**SCHEMAS["media"], "odd": Field((None,), "bfloat16"), "none": Field((None,), int)}
    )
    data, odd = steps(range(40), "media"), [[np.nan] * 20, [], [1, np.inf], [3, np.nan]] * 10
    buf.extend(data, odd=odd, none=[[]] * 40)
    found = buf.stats()
    for name, rows in {**flatten(data), "tokens": np.concatenate(data["tokens"])}.items():
        for measure in ("mean", "std", "min", "max") if name != "info/blob" else ():
            np.testing.assert_allclose(getattr(found[name], measure), getattr(np, measure)(rows.astype(float), 0), 1e-5)
    odd = found["odd"]
    assert (odd.steps, odd.nan_count, odd.inf_ids) == (40, 210, list(range(2, 40, 4))) and odd.mean == pytest.approx(2)
    assert odd.nan_ids == [0, 3, 4, 7, 8, 11, 12, 15, 16, 19]
    assert np.isnan(found["none"].overall()).all() and "info/blob" not in found


def test_analysis_while_the_ring_moves(fast):
    buf, done = ReplayBuffer(fast / "a", 3000, 500), threading.Event()
    buf.extend(steps(range(3000)))

    def write():
        while not done.wait(0.001):
            buf.extend(steps(range(buf.stop, buf.stop + 10)))

    (thread := threading.Thread(target=write)).start()
    try:
        for at in range(3):
            reader = ReplayBuffer(buf.path, mode="r")
            assert reader.stats()["n"].steps > 100 and reader.verify() and reader.to_xarray()["reward"].max() > 0
            assert_whole(batch := (new := mmreplay.copy(reader, fast / str(at))).get(new.ids))
            assert len(new) > 2900 and (np.diff(batch["n"]) == 1).all()
    finally:
        done.set()
        thread.join()
