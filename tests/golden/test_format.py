"""docs/format.md is enough for another reader, which must find in a store what the package finds."""

import os
import struct

import numpy as np
import pytest

from mmreplay import Field, Prioritized, ReplayBuffer
from mmreplay.schema.meanings import FLAG_MEANINGS, SPELLINGS
from mmreplay.schema.names import flatten
from mmreplay.store import features

from ..helpers import ROOT, finish, flip, listed, start
from . import plain
from .plain import PlainReader
from .writers import STORES


def assert_read_alike(path):
    reader = PlainReader(path)
    reader.verify()
    with ReplayBuffer(path, mode="r") as buf:
        assert (reader.start, reader.stop, reader.meta["attrs"]) == (buf.start, buf.stop, dict(buf.attrs))
        for i in buf.ids:
            step = flatten(buf.get([i]))
            assert {name: [reader.value(name, i).tolist()] for name in reader.fields} == {
                name: listed(rows) for name, rows in step.items()
            }
        assert list(map(reader.priority, buf.ids)) == Prioritized(buf).priorities(buf.ids).tolist()
        for history in {False, buf.history}:
            found, table = (
                reader.history() if history else reader.episodes(),
                buf.episodes(hidden=True, history=history),
            )
            assert len(found.get("first_id", ())) == len(table["first_id"])
            np.testing.assert_equal(found, {name: table[name].tolist() for name in found})
    return reader


def test_the_page_and_the_reader_know_each_feature():
    page = (ROOT / "docs/format.md").read_text()
    assert features.known() == plain.FEATURES and all(f"`{feature}`" in page for feature in plain.FEATURES)


def test_the_usual_names_of_flags_stay_as_they_are():
    """No store records them, so a new name would change how the episodes of old stores have ended."""
    assert {meaning: SPELLINGS[meaning] for meaning in FLAG_MEANINGS} == plain.USUAL_NAMES


@pytest.mark.parametrize("name", STORES)
def test_golden_stores(folder):
    assert_read_alike(folder)


@pytest.mark.parametrize("name", STORES)
def test_stores_that_are_written_today(name, fast):
    finish(start(STORES[name], fast / "store"))
    assert_read_alike(fast / "store")


@pytest.mark.parametrize("name", ["long-log"])
@pytest.mark.parametrize(
    ("damage", "stop", "has_last_labels"),
    [
        (lambda store: (store / plain.CONTROL / "live").unlink(), 10, True),
        (lambda store: set_word(store, 0, 8), 8, False),
        (lambda store: set_word(store, 0, 1), 10, True),
        (lambda store: set_word(store, 19, 1 << 40 | PlainReader(store).meta["labels"]["rows"]), 10, False),
        (lambda store: flip(store / "reward/blue/c.2", 0), 8, False),
        (lambda store: flip(file := store / plain.CONTROL / "labels.1", file.stat().st_size - 30), 10, False),
    ],
    ids=["no page", "cursor in the tail", "cursor before the commit", "early label cursor", "torn step", "torn label"],
)
def test_tails_that_a_crash_has_left(folder, damage, stop, has_last_labels):
    damage(folder)
    reader = assert_read_alike(folder)
    assert (reader.stop, "finished" in reader.episodes()["end"]) == (stop, has_last_labels)


def set_word(store, word, value):
    with open(store / plain.CONTROL / "live", "r+b") as page:
        os.pwrite(page.fileno(), struct.pack("<q", value), 8 * word)


def test_rare_fields_and_notes_while_the_writer_runs(fast):
    schema = {
        "words": Field((2,), str, codec="lz4"),
        "blobs": Field((2,), bytes, pool="blobs", codec="zstd"),
        "points": Field((None, 2), "bfloat16", pool="points", codec="lz4"),
        "stack": Field(pool="numbers", stack_axis=0),
        "phase": Field(dtype="complex64", default=1j),
    }
    with ReplayBuffer(fast / "store", 12, 4, schema=schema, history=True) as buf:
        buf.attrs.update({"é 😀": [1e-7, 1e22, 'a "b" \\'], "checksum": {"a": 1, "checksum": 2}})
        for n in range(11):
            buf.add(words=["é", str(n)], blobs=[b"\0", bytes(n // 2)], points=np.ones((n % 3, 2)), stack=[n, n + 1])
            if n in (1, 8):
                buf.end_episode()
            if n == 2:
                buf.clear()
        Prioritized(buf).update([9, 10], [0, 7])
        assert assert_read_alike(buf.path).episodes()["end"] == ["cut short", "open"]
        buf.snapshot(fast / "saved")
    assert assert_read_alike(fast / "saved").episodes()["end"] == ["cut short", "cut short"]


@pytest.mark.filterwarnings("ignore::mmreplay.errors.ReplayWarning")
@pytest.mark.parametrize(
    ("flags", "ends"),
    [
        ({"done": bool, "info/TimeLimit.truncated": bool}, None),
        ({"done": bool, "info/TimeLimit.truncated": int}, None),
        ({"done": bool, "terminated": float}, ["done"]),
        ({"done": bool, "Timeouts": bool, "terminal": int}, ["done"]),
        ({"terminal": bool, "truncated": bool, "is_last": bool}, None),
        ({"terminal": bool, "won": bool, "time_out": bool}, ["terminal", "won"]),
        ({"terminated": 2, "truncated": bool}, None),
        ({"dones": 2, "timeouts": 2}, None),
        ({"terminated": 2, "truncated": 3}, None),
        ({"terminated/a": bool, "terminated/b": bool, "truncated/b": bool, "truncated/a": bool}, None),
        ({"terminated/a": bool, "terminated/b": bool, "truncated": 2}, None),
    ],
)
def test_ends(fast, flags, ends):
    """Each flag is given as its dtype, or as its number of agents."""
    rng = np.random.default_rng(0)
    columns = {
        name: rng.random((24, kind)) < 0.6 if isinstance(kind, int) else (rng.random(24) < 0.5).astype(kind)
        for name, kind in flags.items()
    }
    with ReplayBuffer(fast, split=24, ends=ends) as buf:
        buf.extend(columns)
    assert "terminated" in assert_read_alike(fast).episodes()["end"]


@pytest.mark.parametrize("name", ["in-step"])
def test_a_queue_and_a_limit(folder):
    reader = PlainReader(folder)
    assert (reader.lead(), reader.queue("é")) == (6, [3, 2, 0, [0]])


@pytest.mark.parametrize("name", ["bucket"])
@pytest.mark.parametrize(("prefix", "ids"), [("whole", range(1, 7)), ("staged", range(5, 11))])
def test_a_bucket(folder, prefix, ids, path):
    assert assert_read_alike(plain.fetch(folder / prefix, path)).ids == ids
