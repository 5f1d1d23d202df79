"""Steps that spell out their own number in every field, so that a wrong, torn or mixed row is obvious."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from mmreplay import Field, ReplayBuffer

ROOT = Path(__file__).parent.parent


def pooled(**options):
    return dict.fromkeys(("obs", "next_obs"), Field(pool="frames", stack_axis=0, **options))


SCHEMAS = {
    "raw": {},
    "compressed": {"obs": Field(codec="zstd"), "next_obs": Field(codec="lz4"), "info/note": Field(dtype=str)},
    "pooled": pooled(),
    "pooled-zstd": {**pooled(codec="zstd"), "info/note": Field(dtype=str, codec="zstd")},
}
if hasattr(Field, "ragged"):  # the last release runs this module too
    SCHEMAS["media"] = {
        "film": Field(codec="jpeg", quality=100, pool="film", stack_axis=0),
        "camera": Field(codec="jpeg", quality=100),
        "tokens": Field((None, 2), np.int32),
        "info/blob": Field(dtype=bytes, codec="zstd"),
        "info/half": Field(dtype="bfloat16", default=0),
    }


def frames(numbers):
    return (np.asarray(numbers, np.int64)[..., None] * 7 + np.arange(6)).astype(np.int32)


def pictures(numbers):
    """Two flat squares of grey for each number. JPEG keeps those exactly at its best quality."""
    shades = np.asarray(numbers, np.int64)[..., None, None] >> np.repeat([0, 8], 8)
    return shades.repeat(8, axis=-2).astype(np.uint8)


def _media(n):
    tokens = [np.arange(k, k + k % 4 * 2).reshape(-1, 2) % 30_000 + 1 for k in n.ravel().tolist()]
    blobs = [b"\0%d\0" % k * (k % 3) for k in n.ravel().tolist()]
    tokens, blobs = (np.fromiter(some, object, n.size).reshape(n.shape)[()] for some in (map(np.int32, tokens), blobs))
    info = {"blob": blobs, "half": np.asarray(n % 128 / 2).astype("bfloat16")}
    return {"film": pictures(n[..., None] + np.arange(2)), "camera": pictures(3 * n), "tokens": tokens, "info": info}


def steps(numbers, encoding="raw", ended=None):
    """A step for each number, or one step for one. Consecutive numbers share frames."""
    n = np.asarray(numbers, np.int64)
    info = {"half": (n % 1000 / 2).astype(np.float16)}
    if "info/note" in SCHEMAS[encoding]:
        info["note"] = np.vectorize(lambda k: f"é{k}" * (k % 3), otypes=[object])(n)
    return {
        "n": n,
        "obs": frames(n[..., None] + np.arange(3)),
        "next_obs": frames(n[..., None] + np.arange(1, 4)),
        "reward": (n % 1000).astype(np.float32),
        "terminated": n % 11 == 10 if ended is None else np.asarray(ended, bool),
        "info": info,
        **(_media(n) if encoding == "media" else {}),
    }


def is_ragged(rows):
    return getattr(rows, "dtype", None) == np.dtype(object) and rows.size and isinstance(rows.flat[0], np.ndarray)


def listed(rows):
    """Nested lists, which can be compared even if the rows are ragged."""
    if not isinstance(rows, np.ndarray):
        return rows
    return [listed(row) for row in rows] if is_ragged(rows) else rows.tolist()


def assert_padded(got, lengths, rows):
    """`got` must have the ragged `rows`, and zeros up to the length of the longest."""
    expected = np.zeros((*rows.shape, max(map(len, rows.flat)), *rows.flat[0].shape[1:]), rows.flat[0].dtype)
    for at, row in np.ndenumerate(rows):
        expected[at][: len(row)] = row
    np.testing.assert_array_equal(got, expected, strict=True)
    assert lengths.shape == rows.shape and lengths.ravel().tolist() == list(map(len, rows.flat))


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same(got[name], value)
        elif is_ragged(value):
            assert_padded(got[name], got.lengths[name], value)
        elif name in getattr(got, "lengths", ()) and value.dtype == object:
            assert got.lengths[name].shape == value.shape and not value.size
        elif isinstance(value, bytes):
            assert got[name][()] == value
        else:
            np.testing.assert_array_equal(got[name], value, err_msg=name, strict=True)


def assert_whole(batch, encoding="raw"):
    assert_same(batch, steps(batch["n"], encoding, batch["terminated"]))


def numbers(buf, encoding="raw"):
    """The numbers of all live steps, each of which must be whole."""
    if not len(buf):
        return []
    assert_whole(batch := buf.get(buf.ids), encoding)
    return batch["n"].tolist()


def create(path, encoding="raw", **options):
    return ReplayBuffer(path, schema=SCHEMAS[encoding], **options)


def contents(folder, but=None):
    files = [file for file in Path(folder).rglob("*") if file.is_file() and file.name != but]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def chunk_file(path, field, chunk):
    (file,) = [file for file in (Path(path) / field).glob("c.*") if file.name.split(".")[1] == str(chunk)]
    return file


def flip(file, offset):
    with open(file, "r+b") as handle:
        byte = os.pread(handle.fileno(), 1, offset)[0]
        os.pwrite(handle.fileno(), bytes([byte ^ 0x55]), offset)


def start(target, *args, method="fork"):
    process = multiprocessing.get_context(method).Process(target=target, args=args, daemon=True)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def python(code, *args, **options):
    """Run a script in a fresh interpreter, and return what it prints. It must end well, and in silence."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def assert_frequencies(ids, expected):
    """`expected` maps each id that may be drawn to its weight. Each count must be within five standard deviations."""
    found, counts = np.unique(ids, return_counts=True)
    assert found.tolist() == sorted(expected)
    chances = np.array([expected[i] for i in found.tolist()], float)
    chances /= chances.sum()
    assert (np.abs(counts - chances * counts.sum()) <= 5 * np.sqrt(counts.sum() * chances * (1 - chances)) + 1e-6).all()


def in_child(target, *args):
    """Run `target` in a forked process, which must end well."""
    finish(start(target, *args))
