"""Each golden store opens with all that was put into it, and takes more steps."""

import json
import zipfile

import numpy as np
import pytest

from mmreplay import Prioritized, Queue, ReplayBuffer, Window
from mmreplay.schema.field import CODECS
from mmreplay.store import features

from ..helpers import assert_same
from .archives import ARCHIVES
from .writers import BUNDLES, ENCODINGS, ENDS, FIELDS, LIMIT, STORES, steps

each_mode = pytest.mark.parametrize("mode", ["r", "a"])


def test_each_writer_has_an_archive():
    assert (STORES | BUNDLES).keys() == ARCHIVES.keys()


def test_each_codec_and_each_feature_has_a_store():
    codecs, required = set(), set()
    for name in STORES:
        with zipfile.ZipFile(ARCHIVES[name]) as archive:
            meta = json.loads(archive.read("_mmreplay/control/meta.json"))
        if meta["stop"]:
            codecs |= {field["codec"] for field in meta["fields"].values() if "codec" in field}
            required |= set(meta.get("requires", ()))
    assert (codecs, required) == (set(CODECS), features.known())


@each_mode
@pytest.mark.parametrize("name", [*ENCODINGS, *FIELDS])
def test_it_opens_whole_and_takes_steps(folder, name, mode):
    with ReplayBuffer(folder, mode=mode) as buf:
        assert (buf.ids, buf.verify(), dict(buf.attrs)) == (range(9, 21), 12, {"env": "Golden-v0"})
        assert_same(buf.get(buf.ids), steps(buf.ids, name))
        assert Prioritized(buf).priorities([9, 10, 12, 20]).tolist() == [1, 3, 0.5, 3]
        assert buf.episodes()["first_id"].tolist() == [5, 10, 15, 18, 20]
        assert buf.get(13, view=Window(4, across_episodes=True)).step_ids.tolist() == [13, 14, 18, 19]
        if mode == "a":
            buf.extend(steps(range(21, 26), name))
            assert_same(buf.get(buf.ids), steps(range(14, 26), name))
            assert buf.verify() == 12 and buf.to_zarr()["reward"][14:].tolist() == list(range(14, 26))


@pytest.mark.parametrize("name", ["defaults"])
def test_defaults_keep_their_values(folder):
    with ReplayBuffer(folder) as buf:
        step = buf.get(buf.extend(steps([21])))
        assert (step["bonus"].tolist(), step["goal"].tolist()) == ([-np.inf], [[1, 2]])


@pytest.mark.parametrize("name", ENDS)
def test_ends_of_format_2_keep_their_meaning(folder, name):
    with ReplayBuffer(folder) as buf:
        buf.extend(ENDS[name])
        table = buf.episodes()
        assert table["end"].tolist() == ["terminated", "truncated"] * 2 and buf.verify() == 12
        assert table["length"].tolist() == [3] * 4


@each_mode
@pytest.mark.parametrize("name", ["labels"])
def test_labels_keep_their_values(folder, mode):
    with ReplayBuffer(folder, mode=mode) as buf:
        table = buf.episodes(hidden=True)
        assert buf.verify() == 8 and table["end"].tolist() == ["cut short", "terminated", "finished", "terminated"]
        assert table["task"].tolist() == ["", *(f"fold the towel é{n}" for n in range(3))]
        assert table["success"].tolist() == [False, False, True, False] and table["score"][1:].tolist() == [0, 0.5, 1]
        assert buf.episodes()["first_id"].tolist() == [0, 2, 5]


@each_mode
@pytest.mark.parametrize("name", ["history"])
def test_a_history_keeps_its_rows(folder, mode):
    with ReplayBuffer(folder, mode=mode) as buf:
        table = buf.episodes(history=True)
        assert buf.verify() == 8 and table["end"].tolist() == ["cut short", "terminated", "terminated"]
        assert (table["length"].tolist(), table["return"].tolist()) == ([3, 3, 6], [5, 0, 9])
        assert table["stream"].tolist() == [0, 1, 1] and table["time"][1] > 1.7e9


@each_mode
@pytest.mark.parametrize("name", ["long-log"])
def test_a_rewritten_log_and_its_tail(folder, mode):
    assert (folder / "_mmreplay/control/labels.1").exists()
    with ReplayBuffer(folder, mode=mode) as buf:
        table = {name: column.tolist() for name, column in buf.episodes(history=True).items()}
        assert buf.ids == range(4, 10) and buf.verify() == 6
    assert (table["first_id"], table["length"], table["stream"][:3]) == ([0, 1, 4, 7], [2, 3, 3, 2], [0, 1, 0])
    assert table["end"] == ["terminated", "terminated", "finished", "cut short"]
    assert table["return/red"] == [[1, 1], [1.5, 1.5], [1.5, 1.5], [1, 1]] and table["return/blue"] == [2, 6, 3, 4]
    assert table["task"] == ["gone, but in the history", "", "only in the tail: é", ""]
    np.testing.assert_equal(table["score"], [7, np.nan, -0.5, np.nan])


@each_mode
@pytest.mark.parametrize("name", ["copied"])
def test_a_copy_remembers_the_steps_that_it_never_had(folder, mode):
    with ReplayBuffer(folder, mode=mode) as buf:
        table = buf.episodes(history=True)
        assert buf.links(buf.ids)["position"].tolist() == [1, 2, 0, 1] and buf.verify() == 4
    assert table["first_id"][0] < 0 and table["first_id"][1:].tolist() == [0, 2]
    assert (table["return"].tolist(), table["task"].tolist()) == ([3, 12, 13], ["gone", "cut", ""])
    assert table["whole"].all() and table["expired"].tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["declared"])
def test_a_store_with_no_step_keeps_what_was_declared(folder):
    with ReplayBuffer(folder) as buf:
        buf.add(x=[1, 2], reward=3)
        assert (buf.schema["x"].codec, buf.get(0)["bonus"], buf.labels) == ("zstd", 1j, {"success": "bool"})
        assert buf.episodes(history=True)["return"].tolist() == [3]


@each_mode
@pytest.mark.parametrize("name", ["changed"])
def test_changes_in_place_stay_and_an_interrupted_one_is_cleared_up(folder, mode):
    n = np.arange(6, 12)
    with ReplayBuffer(folder, mode=mode) as buf:
        assert_same(buf.get(buf.ids), {"n": n, "done": n % 3 == 2, "extra": {"half": np.where(n < 11, n / 2, -1)}})
        assert (buf.capacity, buf.verify(), (folder / "old").exists()) == (6, 6, mode == "r")


@each_mode
@pytest.mark.parametrize("name", ["incoming"])
def test_an_interrupted_restore_has_taken_effect(folder, mode):
    with ReplayBuffer(folder, mode=mode) as buf:
        assert buf.get(buf.ids)["n"].tolist() == list(range(6)) and buf.episodes()["task"].tolist() == ["saved"]
        assert (buf.verify(), (folder / "_mmreplay/control/incoming").exists()) == (6, mode == "r")


@pytest.mark.parametrize("name", ["in-step"])
def test_a_queue_and_a_limit_go_on_where_they_were(folder):
    with ReplayBuffer(folder, mode="r", limit=LIMIT) as buf:  # a writer would reset the lead of a copy
        assert buf.lead == 6
        assert buf.sample(5, selector=Queue(buf, "é")).ids.tolist() == [0, 3, 4, 5, 6]
