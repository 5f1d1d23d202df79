import copy
import multiprocessing
import os
import pickle
import select
import warnings
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mmreplay import Epochs, Field, Mix, Offsets, Prioritized, Queue, RateLimit, ReplayBuffer, Window
from mmreplay.errors import ReplayWarning
from mmreplay.integrations.torch import EpochDataset, ReplayDataset, sample, shards, to_tensors
from mmreplay.integrations.torch import tensors as integration

from ..helpers import assert_same, create, finish, start, steps, until
from ..in_step.waiters import is_waiting

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
FORK = {"multiprocessing_context": "fork"}  # importing TorchRL makes the default spawn, which is slow


@pytest.fixture
def buf(path):
    buf = create(path, "compressed")
    buf.extend(steps(range(101), "compressed"))
    return buf


@pytest.mark.parametrize("mixed", [False, True])
def test_the_loaders_read_a_subset_without_its_hidden_episodes(buf, mixed):
    buf.label(11, hidden=True)
    subset, expected = buf.subset(lambda table: table["first_id"] < 50), [*range(11), *range(22, 55)]
    source = Mix([subset]) if mixed else subset

    def seen(dataset):
        return [n for item in DataLoader(dataset, None, num_workers=2, **FORK) for n in item["n"].tolist()]

    assert set(seen(ReplayDataset(source, 200, count=10, fields="n"))) == set(expected)
    assert sorted(seen(EpochDataset(source, 1, fields="n"))) == expected
    ranks = [seen(EpochDataset(source, 2, drop_last=True, rank=rank, world_size=2, fields="n")) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1]) >= 16 and len({*ranks[0], *ranks[1]} & {*expected}) == 2 * len(ranks[0])


def test_tensors_share_the_batch(buf):
    per = Prioritized(buf)
    tensors = to_tensors(batch := buf.sample(4, selector=per))
    assert tensors["obs"].data_ptr() == batch["obs"].ctypes.data and tensors["info"]["note"] is batch["info"]["note"]
    assert tensors.weights.dtype == torch.float32 and tensors["info"]["half"].dtype == torch.float16
    per.update(tensors.ids, tensors["reward"].requires_grad_())
    assert (per.priorities(batch.ids) == batch["reward"]).all()
    assert sample(buf, 4, "meta", view=Window(3)).valid.device.type == "meta"


def test_rows_are_read_straight_into_the_staging_memory(buf, monkeypatch):
    """With plain memory in the place of pinned, which takes a GPU."""
    staged = []
    monkeypatch.setattr(integration, "_wants_pinned", lambda device: True)
    monkeypatch.setattr(integration, "_pinned", lambda tensor: tensor)
    monkeypatch.setattr(
        integration, "_empty_pinned", lambda shape, dtype: staged.append(torch.empty(shape, dtype=dtype)) or staged[-1]
    )
    batch = sample(buf, 8, fields=["n", "info"])
    assert batch["n"] is staged[0] and (batch["n"] == batch.ids).all() and len(batch["info"]["note"]) == 8
    assert sample(Mix([buf, buf]), 8, fields="n")["n"].shape == (8,)  # which cannot read into given memory


@pytest.mark.parametrize("pinned", [False, True])
def test_every_kind_of_field(path, pinned, monkeypatch):
    monkeypatch.setattr(integration, "_wants_pinned", lambda device: pinned)
    monkeypatch.setattr(integration, "_pinned", lambda tensor: tensor)
    monkeypatch.setattr(integration, "_empty_pinned", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    buf = create(path, "media")
    buf.extend(steps(range(20), "media"))
    for fields in (None, ["info", "camera"]):
        batch = sample(buf, 8, fields=fields)
        assert batch["info"]["half"].dtype == torch.bfloat16 and (batch["info"]["half"] == batch.ids / 2).all()
        assert (batch["camera"][:, 0, 0] == 3 * batch.ids).all() and type(batch["info"]["blob"][0]) is bytes
    tensors = to_tensors(buf.get(range(20)))
    assert (tensors.lengths["tokens"] == tensors.ids % 4).all()
    buf.extend(tensors)
    assert_same(buf.get(range(20, 40)), steps(range(20), "media"))
    buf.add({**steps(1, "media"), "camera": torch.tensor(list(buf.to_zarr()["camera"][5:6][0]), dtype=torch.uint8)})
    assert buf.get(40)["camera"][0, 0] == 15


def test_nested_tensors_are_ragged_rows(path):
    buf, rows = ReplayBuffer(path, schema={"x": Field((None,), torch.bfloat16)}), [torch.ones(3), torch.ones(1)]
    with warnings.catch_warnings(action="ignore"):  # torch calls them a prototype
        for layout in (torch.strided, torch.jagged):
            buf.extend(x=torch.nested.nested_tensor(rows, layout=layout))
    assert buf.get(buf.ids).lengths["x"].tolist() == [3, 1, 3, 1] and buf.schema["x"].dtype.name == "bfloat16"


def test_the_buffers_of_a_mix_are_read_in_orders_of_their_own(buf):
    batch = next(iter(EpochDataset(Mix([buf, buf]), 16, fields="n")))
    assert batch["n"][:8].tolist() != batch["n"][8:].tolist()


def test_every_kind_of_field_through_a_loaders_workers(path):
    buf = create(path, "media")
    buf.extend(steps(range(40), "media"))
    dataset = EpochDataset(Mix([buf, buf], shuffle=True), 16, view=Offsets({"tokens": [0, 1]}))
    batches = list(DataLoader(dataset, batch_size=None, num_workers=2, **FORK))
    assert any((batch["source"].diff() < 0).any() for batch in batches)
    for batch in batches:
        assert batch["info"]["half"].dtype == torch.bfloat16 and (batch["info"]["half"] == batch["n"] / 2).all()
        assert (batch["lengths/tokens"][:, 0] == batch["n"] % 4).all() and batch["masks/tokens"][:, 0].all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(buf):
    for batch in [sample(buf, 64, "cuda") for _ in range(50)]:
        assert batch["n"].is_cuda and (batch["n"] == batch.ids).all()


@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_and_pass_has_its_own_stream(buf, persistent):
    def run(rank=0):
        dataset = ReplayDataset(buf, 8, count=4, seed=1, rank=rank, world_size=2)
        loader = DataLoader(dataset, batch_size=None, num_workers=4, persistent_workers=persistent, **FORK)
        return [tuple(batch["ids"].tolist()) for _ in range(2) for batch in loader]

    draws = run()
    assert len(set(draws)) == 8 and draws == run() and not set(draws) & set(run(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3, **FORK},
        {"num_workers": 3, "persistent_workers": True, **FORK},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_a_pass_has_each_step_once_while_the_store_grows(buf, options):
    loader, orders = DataLoader(EpochDataset(buf, 16), batch_size=None, **options), []
    for _ in range(2):
        live, order = list(buf.ids), []
        for batch in loader:
            order += batch["n"].tolist()
            buf.add(steps(buf.stop, "compressed"))
        assert sorted(order) == live
        orders.append(order[:16])
    assert orders[0] != orders[1]


def test_passes_resume_and_views_filter(buf):
    def order(dataset):
        return np.concatenate([batch["ids"] for batch in dataset]).tolist()

    first, resumed = (EpochDataset(buf, 4, view=Window(10)) for _ in range(2))
    resumed.set_epoch(1)
    assert sorted(order(first)) == [i for i in range(99) if i % 11 < 2] and order(first) == order(resumed)


def ids_of(batches):
    return [i for batch in batches for i in batch["ids"].tolist()]


@pytest.mark.parametrize("make", [EpochDataset, lambda *args: ReplayDataset(*args, count=4.0)])
def test_seeding_torch_before_each_pass_repeats_no_pass(buf, make):
    loader = DataLoader(dataset := make(buf, 16), batch_size=None, num_workers=2, **FORK)

    def one_pass():
        torch.manual_seed(0)
        return ids_of(loader)

    first, second = one_pass(), one_pass()
    dataset.set_epoch(0)
    assert first != second and one_pass() == first


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_copy_counts_on_by_itself(buf, clone):
    for dataset in (EpochDataset(buf, 16), ReplayDataset(Mix([buf, buf]), 16, count=3)):
        first = ids_of(dataset)
        other = clone(dataset)
        assert ids_of(other) == ids_of(dataset) != first


def ranks(source, batch_size, world_size=4, **options):
    return [EpochDataset(source, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


@pytest.mark.parametrize("view", [None, Window(10)])
def test_ranks_get_equal_counts_of_the_live_steps(path, view):
    buf = create(path, capacity=1001)
    buf.extend(steps(range(900)))
    full, whole = ranks(buf, 4, drop_last=True, view=view), ranks(buf, 4, view=view)
    for more in (0, 1500, 7):
        buf.extend(steps(range(buf.stop, buf.stop + more)))
        usable = [i for i in buf.ids if view is None or (i % 11 < 2 and i + 10 <= buf.stop)]
        passes, all_ids = [list(dataset) for dataset in full], [ids_of(dataset) for dataset in whole]
        assert sorted(chain(*all_ids)) == usable
        assert {len(batches) for batches in passes} == {min(map(len, all_ids)) // 4}
        seen = ids_of(chain(*passes))
        assert len(set(seen)) == len(seen) == 16 * len(passes[0]) and set(seen) <= set(usable)


@pytest.mark.parametrize("ids", [range(0), range(5, 6), range(5, 7), range(3, 50), range(90, 200)])
def test_ranks_share_out_any_range(buf, ids):
    seen = [ids_of(dataset) for dataset in ranks(buf, 3, ids=ids)]
    assert sorted(chain(*seen)) == [i for i in ids if i < 101]
    assert {len(list(dataset)) for dataset in ranks(buf, 1, ids=ids, drop_last=True)} == {min(map(len, seen))}


def test_ranks_without_a_group_repeat_nothing_on_a_moving_ring(path):
    buf = create(path, capacity=200)
    datasets, passes = ranks(buf, 4, drop_last=True), []
    buf.extend(steps(range(200)))
    for dataset in datasets:
        buf.extend(steps(range(buf.stop, buf.stop + 8)))
        passes.append(iter(dataset))
    seen = []
    for batches in zip(*passes, strict=True):
        seen += ids_of(batches)
        buf.extend(steps(range(buf.stop, buf.stop + 12)))
    assert len(set(seen)) == len(seen) == 12 * 16


def test_a_rank_that_runs_short_repeats_steps_and_warns(path, monkeypatch):
    monkeypatch.setattr(shards, "_PATIENCE", 0)
    buf = create(path, capacity=100)
    buf.extend(steps(range(100)))
    batches = iter(EpochDataset(buf, 5, drop_last=True, ids=buf.ids, rank=0, world_size=2))
    buf.extend(steps(range(100, 160)))
    with pytest.warns(ReplayWarning, match="last 6 of this worker's 10 batches may repeat"):
        seen = ids_of(batches)
    assert len(seen) == 50 and len(set(seen)) == 20 and max(seen) < 100


def test_a_mix(buf, tmp_path):
    demos = create(tmp_path / "demos", "compressed")
    demos.extend(steps(range(1000, 1020), "compressed"))
    mix = Mix([demos, buf], [1, 3])
    batches = list(DataLoader(ReplayDataset(mix, 8, count=4), batch_size=None, num_workers=2, **FORK))
    assert len({tuple(batch["ids"].tolist()) for batch in batches}) == 4
    assert all((batch["n"] >= 1000).tolist() == [True] * 2 + [False] * 6 for batch in batches)
    for datasets, size, count in [([EpochDataset(mix, 8)], 8, 10), (ranks(mix, 6, 2, drop_last=True), 6, 6)]:
        passes = [list(dataset) for dataset in datasets]
        seen = [n for batch in chain(*passes) for n in batch["n"].tolist()]
        assert {len(batches) for batches in passes} == {count} and "weights" not in passes[0][0]
        assert len(set(seen)) == len(seen) == len(datasets) * size * count == 4 * sum(n >= 1000 for n in seen)


def test_bad_options(buf):
    mix = Mix([buf], selectors=[Epochs()])
    for match, action in [
        ("use EpochDataset", lambda: ReplayDataset(mix, 4)),
        ("selectors=", lambda: ReplayDataset(Mix([buf]), 4, selector=Prioritized(buf))),
        ("Mix with selectors", lambda: EpochDataset(mix, 4)),
        ("their own ids", lambda: EpochDataset(Mix([buf]), 4, ids=range(3))),
        ("step of 1", lambda: EpochDataset(buf, 4, ids=range(0, 9, 2))),
        ("world_size=2", lambda: EpochDataset(buf, 4, rank=2, world_size=2)),
        ("world_size=1", lambda: iter(ReplayDataset(buf, 4, rank=1))),
    ]:
        with pytest.raises(ValueError, match=match):
            action()


def rank_main(path, rank):
    torch.distributed.init_process_group("gloo", f"file://{path}-group", rank=rank, world_size=2)
    buf = ReplayBuffer(path, mode="r")
    seen = [[batch["ids"].tolist() for batch in EpochDataset(buf, 17, drop_last=drop)] for drop in (False, True)]
    torch.distributed.all_gather_object(both := [None, None], seen)
    assert sorted(i for whole, _ in both for ids in whole for i in ids) == list(range(101))
    assert [len(dropped) for _, dropped in both] == [2, 2]
    torch.distributed.destroy_process_group()


def test_ranks_share_out_a_pass(buf, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    finish(*[start(rank_main, buf.path, rank) for rank in range(2)])


def test_tensors_and_array_likes(path):
    class Like:
        def __array__(self, dtype=None, copy=None):
            return np.array([5, 6], np.float32)

    buf, tracked = ReplayBuffer(path), torch.tensor([1.0, 2.0], requires_grad=True)
    for value in (tracked, tracked.bfloat16() + 2, Like(), list(tracked + 6), np.arange(9, 13.0)[::2]):
        buf.add(x=value)
    buf.extend(x=[tracked])
    assert buf.get(buf.ids)["x"].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8], [9, 11], [1, 2]]


@pytest.mark.parametrize("mixed", [False, True])
def test_workers_wait_for_a_queue_and_keep_to_a_limit(path, mixed):
    def act():
        for n in range(400):
            buf.add(steps(n))

    buf = ReplayBuffer(path, limit=RateLimit(1, 0, 8, 60))
    queue, actor = Queue(buf, "learner", timeout=60), start(act)
    source, options = (Mix([buf], selectors=[queue]), {}) if mixed else (buf, {"selector": queue})
    loader = DataLoader(ReplayDataset(source, 20, count=20, **options), None, num_workers=2, **FORK)
    assert sorted(n for item in loader for n in item["n"].tolist()) == list(range(400))
    finish(actor)
    assert buf.lead == 0


def test_an_epoch_counts_each_step_once_towards_a_limit(path):
    buf = ReplayBuffer(path, limit=RateLimit(2, 0, 1000))
    buf.extend(steps(range(101)))
    assert len(list(DataLoader(EpochDataset(buf, 8), None, num_workers=2, **FORK))) == 14 and buf.lead == 101


def test_a_waiting_worker_ends_when_its_trainer_is_killed(path):
    def train():
        next(iter(DataLoader(ReplayDataset(buf, 8), None, num_workers=1, **FORK)))

    buf = ReplayBuffer(path, limit=RateLimit(1))
    watched, held = os.pipe()
    trainer = multiprocessing.get_context("fork").Process(target=train)
    trainer.start(), os.close(held)
    try:
        until(lambda: is_waiting(path, "sample"))
    finally:
        trainer.kill()
    assert select.select([watched], [], [], 60)[0]  # the pipe closes once the worker has gone too
    os.close(watched)
