"""The datasets in two real ranks, under DistributedDataParallel, over a ring that a third process keeps moving."""

import gc
import importlib
import multiprocessing
import socket
import time
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

from mmreplay import ReplayBuffer, Window
from mmreplay.errors import ReplayWarning
from mmreplay.integrations.torch import EpochDataset, ReplayDataset, passes, shards

from ..helpers import create, finish, python, start, steps, until

CAPACITY = 160


def keep_writing(path, done):
    with ReplayBuffer(path) as buf:
        while not done.is_set():
            buf.extend(steps(range(buf.stop, buf.stop + 7)))
            time.sleep(0.005)


def be_patient(worker=None):
    """So that a writer that the machine holds up is still waited for."""
    shards._PATIENCE = 60


def wait_for_steps(buf, count):
    stop = buf.stop + count
    until(lambda: buf.stop >= stop)


def train(model, loader, buf):
    """Make one pass, and return the batches of ids that each rank got. Unequal counts would hang it."""
    wait_for_steps(buf, 30 * distributed.get_rank())  # the ranks begin at different live ids
    seen = []
    for batch in loader:
        model(batch["reward"].reshape(-1, 1)).sum().backward()
        assert (batch["n"].reshape(len(batch["ids"]), -1)[:, 0] == batch["ids"]).all()
        if not seen:
            wait_for_steps(buf, CAPACITY // 2)  # much of the pass expires before its turn
        seen.append(batch["ids"].tolist())
    distributed.all_gather_object(both := [None, None], seen)
    return both


def rank_main(rank, address, datasets, loaders):
    distributed.init_process_group("gloo", address, timedelta(seconds=100), world_size=2, rank=rank)
    torch.set_num_threads(1)
    be_patient()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for dataset, options in zip(datasets, loaders, strict=True):
        loader = DataLoader(dataset, batch_size=None, worker_init_fn=be_patient, **options)
        for _ in range(2):
            torch.manual_seed(0)
            oldest = dataset.buffer.start
            distributed.barrier()  # so that no rank draws a step before the other has looked
            mine, theirs = train(model, loader, dataset.buffer)
            assert len(mine) == len(theirs) > 0 and mine != theirs and {len(ids) for ids in mine + theirs} == {4}
            seen = [i for ids in mine + theirs for i in ids]
            if isinstance(dataset, EpochDataset):
                assert len(set(seen)) == len(seen) and min(seen) >= oldest
            distributed.barrier()
    # If the model outlived the group, it would hold the GIL while it waits for gloo's thread, which may need the GIL.
    del model
    gc.collect()
    distributed.destroy_process_group()


def launch(path, address, method):
    """As Lightning's strategies do: the datasets are made first, and the ranks inherit them."""
    create(path, capacity=CAPACITY).extend(steps(range(120)))
    buf = ReplayBuffer(path, mode="r")
    windows = [EpochDataset(buf, 4, drop_last=True, view=Window(4)) for _ in range(2)]
    datasets = [EpochDataset(buf, 4, drop_last=True), *windows, ReplayDataset(buf, 4, count=5)]
    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    loaders = [forked, {}, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}, forked]
    context = multiprocessing.get_context(method)
    if method == "fork":
        importlib.import_module("torch._dynamo")  # DDP needs it, and each rank would take seconds to import it
    writer = start(keep_writing, path, done := context.Event())
    ranks = [context.Process(target=rank_main, args=(rank, address, datasets, loaders)) for rank in range(2)]
    try:
        for process in ranks:
            process.start()
        finish(*ranks)
    finally:
        done.set()
        for process in ranks:
            process.kill()
    finish(writer)


@pytest.mark.parametrize(("store", "method"), [("file", "fork"), pytest.param("tcp", "spawn", marks=pytest.mark.slow)])
def test_ranks_stay_in_step_over_a_moving_ring(path, monkeypatch, store, method):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = f"file://{path}-group"
    if store == "tcp":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
        monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d warns if 127.0.0.1 has no host name
    python("import sys; from tests.integrations.test_ddp import launch; launch(*sys.argv[1:])", path, address, method)


def test_a_rank_goes_on_alone_once_the_store_is_gone(monkeypatch):
    monkeypatch.setattr(passes, "_CONNECT_TIMEOUT", timedelta(milliseconds=50))
    plan = passes.Plan([range(3)], 1)
    with socket.socket() as deaf, pytest.warns(ReplayWarning, match="keep rank 0 running"):
        deaf.bind(("127.0.0.1", 0))
        assert passes.agree(passes.GroupInfo(1, 2, deaf.getsockname()), 1, "topic", lambda: plan) == plan
