"""What a release saves beside its stores: checkpoints, snapshots in a bucket, pickles and exports."""

import json

import pytest

from mmreplay import Epochs, Mix, Prioritized, Queue, ReplayBuffer, import_dataset

from ..helpers import assert_same, python
from .archives import load
from .writers import FIELDS, LIMIT, every_kind, fields, next_batches, steps, views


@pytest.mark.parametrize("name", ["checkpoint"])
def test_a_checkpoint_gives_the_batches_that_came_after_it(folder):
    state = json.loads((folder / "state.json").read_text())
    with ReplayBuffer(folder / "store", limit=LIMIT) as buf:
        buf.load_state_dict(state["buffer"])
        per, epochs, mix = Prioritized(buf), Epochs(0), Mix([buf, buf])
        for name, owner in {"per": per, "epochs": epochs, "mix": mix}.items():
            owner.load_state_dict(state[name])
        assert (buf.capacity, buf.lead, buf.episodes()["task"].tolist()) == (50, 2, ["", "fold"])
        assert (per.alpha, per.beta, per.priorities([2, 3, 4]).tolist()) == (0.5, 0.25, [1, 8, 0])
        assert next_batches(buf, per, epochs, mix) == state["next"]
        assert buf.sample(5, selector=Queue(buf, "é")).ids.tolist() == [0, 3, 4, 5, 6]


@pytest.mark.parametrize("name", ["bucket"])
def test_snapshots_in_a_bucket_are_restored_and_replaced(folder, tmp_path):
    """In another process, since one that has used obstore cannot fork a child that does."""
    assert (folder / "staged/_mmreplay/control/staged").is_dir()
    script = """
        import sys
        from mmreplay import ReplayBuffer
        from tests.golden.archives import as_bucket
        with as_bucket(sys.argv[1]):
            for prefix in ("whole", "staged"):
                with ReplayBuffer(f"{sys.argv[2]}/{prefix}") as buf:
                    buf.restore(f"s3://bucket/{prefix}")
                    buf.snapshot(f"s3://bucket/{prefix}")
    """
    python(script, folder, tmp_path)
    assert not [file for file in (folder / "staged/_mmreplay/control/staged").rglob("*") if file.is_file()]
    for prefix, ids, tasks in (("whole", range(1, 7), ["early", ""]), ("staged", range(5, 11), ["early", "late", ""])):
        with ReplayBuffer(tmp_path / prefix, mode="r") as buf:
            assert_same(buf.get(buf.ids), steps(ids))
            assert buf.episodes(history=True)["task"].tolist() == tasks and buf.verify() == 6


@pytest.mark.parametrize("name", ["pickles"])
def test_pickles_load(folder):
    def first_ids(subset):
        return subset.episodes()["first_id"].tolist()

    loaded = load(folder / "values.pickle")
    assert loaded["views"] == views() and loaded["fields"] == fields()
    assert loaded["batch"].masks["reward"].tolist() == [[False, True], [True, True]]
    assert loaded["stats"]["reward"].quantiles.tolist() == [0, 39]
    with loaded["buffer"] as buf:
        assert buf.limit == LIMIT and all(len(buf.sample(2, view=view).ids) == 2 for view in loaded["views"])
        assert (first_ids(loaded["listed"]), first_ids(loaded["rule"])) == ([5, 15], [30, 35])
        for sides in (loaded["holdout"], buf.holdout(0.5, seed=0)):
            assert list(map(first_ids, sides)) == [[0, 5, 10], [15, 20, 25, 30, 35]]
        queue = loaded["queue"]
        assert (queue.name, queue.fallback, queue.timeout) == ("learner", True, 2)
        assert buf.sample(3, selector=queue).ids.tolist() == [0, 1, 2]
        mixed = loaded["mix"].sample(8)
        assert sorted(mixed.source) == [0] * 2 + [1] * 6 and mixed.ids[mixed.source == 1].max() < 5
    for memory, lengths in zip(loaded["memories"], ([3, 1], [1, 1, 2]), strict=True):
        with memory.store as store:
            assert sorted(memory.sample(4)[1].tolist()) == [2, 3, 4, 5]
            assert store.episodes()["length"].tolist() == lengths


@pytest.mark.parametrize("name", ["export"])
def test_an_export_is_imported_as_the_store_that_it_was(folder, path):
    with import_dataset(folder / "steps.parquet", path) as buf:
        assert_same(buf.get(buf.ids), every_kind(range(7)))
        table = buf.episodes()
        assert (table["length"].tolist(), table["task"].tolist(), table["score"][1]) == ([5, 2], ["", "fold"], 0.5)
        assert buf.attrs["env"] == "Golden-v0" and all(buf.schema[name].codec == "jpeg" for name in FIELDS["jpeg"])
