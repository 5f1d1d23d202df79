import json

import numpy as np
import pytest

from mmreplay import Field, Prioritized, ReplayBuffer, errors
from mmreplay.analysis import quantiles
from mmreplay.bulk import arrow

from ..helpers import create, python, steps

# These libraries start threads, which the tests that fork must not have.
READERS = {
    "duckdb": "import duckdb; q = duckdb.sql('from steps'); columns = dict(zip(q.columns, zip(*q.fetchall())))",
    "polars": "import polars; columns = polars.DataFrame(steps).to_dict(as_series=False)",
    "pandas": "columns = steps.read_pandas().to_dict('list')",
}


@pytest.mark.parametrize("library", READERS)
def test_every_kind_of_field_reaches(path, library):
    schema = {
        "camera": Field(codec="jpeg"),
        "film": Field(codec="jpeg", pool="film", stack_axis=0),
        "points": Field((None, 2), np.float16),
        "waves": Field((None,), np.complex64),
        "logit": Field(dtype="bfloat16"),
        "packed": Field(codec="zstd"),
    }
    buf = ReplayBuffer(path, 3, 2, schema=schema)
    for n in range(5):
        plain = {"flag": n == 3, "flags": [True, n == 3], "big": np.uint64(2**63 + n), "half": np.float16(n / 2)}
        plain |= {
            "obs": {"grid": np.full((2, 3), n, np.int8)},
            "text": f"é{n}",
            "texts": ["a", "'"],
            "blob": b"\0%d" % n,
        }
        pixels = {"camera": np.full((8, 8, 3), n, np.uint8), "film": np.full((2, 8, 8), n, np.uint8)}
        other = {
            "points": np.full((n % 2, 2), n),
            "waves": [1j] * (n % 2),
            "logit": n / 4,
            "packed": [n, n],
            "z": n + 2j,
        }
        buf.add(plain | pixels | other, done=n == 2)
    Prioritized(buf).update([3, 4], [0, 2.5])
    code = f"""
        import json, sys, mmreplay
        steps = mmreplay.ReplayBuffer(sys.argv[1], mode="r").to_arrow()
        {READERS[library]}
        print(json.dumps(columns, default=lambda value: value.hex() if isinstance(value, bytes) else value.tolist()))
    """
    found = json.loads(python(code, path))
    assert (
        all(file.startswith("ffd8") for file in [*found.pop("camera"), *found["film"][0]])
        and len(found.pop("film")[2]) == 2
    )
    assert found == {
        "id": [2, 3, 4],
        "episode": [0, 3, 3],
        "position": [2, 0, 1],
        "priority": [1, 0, 2.5],
        "flag": [False, True, False],
        "flags": [[True, False], [True, True], [True, False]],
        "big": [2**63 + n for n in (2, 3, 4)],
        "half": [1, 1.5, 2],
        "obs/grid": [[n] * 6 for n in (2, 3, 4)],
        "text": ["é2", "é3", "é4"],
        "texts": [["a", "'"]] * 3,
        "blob": ["0032", "0033", "0034"],
        "points": [[], [[3, 3]], []],
        "waves": [[], [{"real": 0, "imag": 1}], []],
        "logit": [0.5, 0.75, 1],
        "packed": [[2, 2], [3, 3], [4, 4]],
        "z": [{"real": n, "imag": 2} for n in (2, 3, 4)],
        "done": [True, False, False],
    }


def test_it_streams_the_steps_that_were_live_and_skips_those_that_expire(path, encoding, monkeypatch):
    monkeypatch.setattr(arrow, "_MOST_ROWS", 8)
    buf = create(path, encoding, capacity=64, split=16)
    assert buf.to_arrow().read_all().column_names == ["id", "episode", "position", "priority"]
    buf.extend(steps(range(64), encoding))
    reader = buf.to_arrow()
    buf.add(steps(64, encoding))
    first = reader.read_next_batch()
    buf.extend(steps(range(65, 90), encoding))
    rest = reader.read_all()
    assert first["id"].equals(first["n"]) and rest["id"].equals(rest["n"]) and len(first) == 8
    assert rest["id"][0].as_py() >= 26 and rest["id"][-1].as_py() == 63


def test_a_field_with_the_name_of_a_column_needs_a_prefix(path):
    buf = ReplayBuffer(path)
    buf.add(position=[0.5, 1], ID=7, x=1)
    with pytest.raises(errors.SchemaError, match=r"\['position', 'ID'\] .* pass prefix="):
        buf.to_arrow()
    assert buf.to_arrow("x").schema.names == ["id", "episode", "position", "priority", "x"]
    assert buf.to_arrow(prefix="step_").read_all().select(["step_id", "ID"]).to_pylist() == [{"step_id": 0, "ID": 7}]


def test_quantiles_are_those_of_numpy_over_the_finite_values(path):
    rng, shares = np.random.default_rng(0), [0, 0.01, 0.5, 0.777, 1]
    values = {
        "floats": rng.normal(size=(999, 2, 3)).astype(np.float32),
        "bytes": rng.integers(-128, 128, (999, 4)).astype(np.int8),
        "flags": rng.random(999) < 0.3,
        "halves": rng.random(999).astype("float16"),
    }
    values["floats"][rng.random((999, 2, 3)) < 0.1] = np.nan
    values["floats"][5] = -np.inf
    ragged = [rng.random((n % 4, 2)) for n in range(999)]
    buf = ReplayBuffer(path, schema={"ragged": Field((None, 2))})
    buf.extend(values, ragged=ragged, nothing=np.full(999, np.nan), text=["a"] * 999)
    found = buf.stats(quantiles=shares)
    for name, rows in (values | {"ragged": np.concatenate(ragged)}).items():
        finite = np.where(np.isfinite(rows), rows.astype(float), np.nan)
        np.testing.assert_allclose(found[name].quantiles, np.nanquantile(finite, shares, axis=0), 1e-12, strict=True)
        np.testing.assert_allclose(found[name].overall_quantiles, np.nanquantile(finite, shares), 1e-12, strict=True)
        assert found[name].quantile_error == 0
    assert np.isnan(found["nothing"].quantiles).all() and buf.stats()["flags"].quantiles is None
    assert buf.stats("bytes", quantiles=0.5)["bytes"].quantiles.shape == (4,)
    assert np.isnan(buf.subset([]).stats("bytes", quantiles=[0.5])["bytes"].quantiles).all()
    with pytest.raises(ValueError, match="expected numbers from 0 to 1"):
        buf.stats(quantiles=[1, 99])


def test_quantiles_of_a_large_field_are_within_their_stated_error(path, monkeypatch):
    monkeypatch.setattr(quantiles, "_FIELD_BYTES", 200_000)
    buf, shares = ReplayBuffer(path), np.array([0.01, 0.3, 0.99])
    t = np.arange(3_000_000)
    buf.extend(drifting=t / len(t), periodic=t % 1024 / 1024)
    for found in buf.stats(quantiles=shares).values():
        assert 0 < np.abs(found.quantiles - shares).max() < found.quantile_error < 0.02


def test_stats_name_the_true_ids_of_bad_values_beside_hidden_steps(path):
    buf = ReplayBuffer(path)
    buf.extend(x=[np.nan, 1, 2, np.nan, np.inf], done=[False, True, False, False, True])
    buf.label(0, hidden=True)
    assert (buf.stats()["x"].nan_ids, buf.stats()["x"].inf_ids) == ([3], [4])
