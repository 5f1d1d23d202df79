import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mmreplay import Prioritized, ReplayBuffer, Window
from mmreplay.integrations import torch as integration
from mmreplay.integrations.torch import EpochDataset, ReplayDataset, sample, to_tensors

from ..helpers import create, finish, start, steps

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
FORK = {"multiprocessing_context": "fork"}  # importing TorchRL makes the default spawn, which is slow


@pytest.fixture
def buf(path):
    buf = create(path, "compressed")
    buf.extend(steps(range(101), "compressed"))
    return buf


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
    finish(*[start(rank_main, buf.path, rank, method="spawn") for rank in range(2)])


def test_tensors_and_array_likes(path):
    class Like:
        def __array__(self, dtype=None, copy=None):
            return np.array([5, 6], np.float32)

    buf, tracked = ReplayBuffer(path), torch.tensor([1.0, 2.0], requires_grad=True)
    for value in (tracked, tracked.bfloat16() + 2, Like(), list(tracked + 6), np.arange(9, 13.0)[::2]):
        buf.add(x=value)
    buf.extend(x=[tracked])
    assert buf.get(buf.ids)["x"].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8], [9, 11], [1, 2]]
