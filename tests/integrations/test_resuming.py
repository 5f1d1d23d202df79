"""A trainer that is killed and resumed from its checkpoint, and loaders that resume."""

import itertools
import os
import signal
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from mmreplay import Mix, NStep, Prioritized, ReplayBuffer, Window
from mmreplay.integrations.gymnasium import Record
from mmreplay.integrations.torch import EpochDataset, ReplayDataset, sample, shards

from ..helpers import ROOT, create, steps

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")


def train(folder, kill_at=None):
    """Resumes if it finds a checkpoint. Returns the weights, and how many steps it had to go back."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    buf = ReplayBuffer(f"{folder}/replay", capacity=150, split=32, seed=0)
    per, optimizer = Prioritized(buf), torch.optim.Adam(net.parameters(), 0.01)
    parts, saved = {"net": net, "optimizer": optimizer, "buffer": buf, "per": per}, f"{folder}/checkpoint.pt"
    env, first, found = Record(gymnasium.make("CartPole-v1", max_episode_steps=30), buf), 0, buf.stop
    if os.path.exists(saved):
        state = torch.load(saved, weights_only=True)
        with warnings.catch_warnings(action="ignore"):
            for name, part in parts.items():
                part.load_state_dict(state[name])
        first = state["episode"] + 1
    lost = found - buf.stop
    for episode in range(first, 40):
        (obs, _), rng, over = env.reset(seed=episode), np.random.default_rng(episode), False
        while not over:
            action = int(rng.integers(2) if rng.random() < 0.3 else net(torch.as_tensor(obs)).argmax())
            obs, _, terminated, truncated, _ = env.step(action)
            over = terminated or truncated
            batch = sample(buf, 16, selector=per, view=NStep(3))
            goal = batch["reward"] + batch.discount * net(batch["next_obs"]).detach().max(1).values
            error = net(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - goal
            optimizer.zero_grad(), (batch.weights * error**2).mean().backward(), optimizer.step()
            per.update(batch.ids, error.abs())
            per.beta += 0.001
            if episode == kill_at and buf.links(buf.stop - 1)["position"] == 4:
                assert buf.start > 0
                os.kill(os.getpid(), signal.SIGKILL)
        if episode % 5 == 4:
            state = {name: part.state_dict(**({"keep": 2} if part is buf else {})) for name, part in parts.items()}
            torch.save({**state, "episode": episode}, f"{saved}.new")
            os.replace(f"{saved}.new", saved)
    return torch.cat([weights.flatten() for weights in net.parameters()]).tolist(), lost


def test_a_killed_trainer_ends_with_the_same_weights(tmp_path):
    code = f"from {__name__} import train; import sys; train(sys.argv[1], 27)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "killed"], cwd=ROOT).returncode == -signal.SIGKILL
    (resumed, lost), (expected, _) = train(tmp_path / "killed"), train(tmp_path / "whole")
    assert resumed == expected and lost > 20
    assert len(list((tmp_path / "killed/replay.checkpoints").glob("saved-*"))) == 2


@pytest.fixture
def buf(path, monkeypatch):
    monkeypatch.setattr(shards, "_BLOCK", 16)
    buf = create(path)
    buf.extend(steps(range(101)))
    return buf


DATASETS = {
    "random": lambda buf: ReplayDataset(buf, 4, count=12, seed=1, fields="n", selector=Prioritized(buf)),
    "random mix": lambda buf: ReplayDataset(Mix([buf, buf], [1, 2], shuffle=True), 4, count=12, seed=1, fields="n"),
    "epochs": lambda buf: EpochDataset(buf, 4, fields="n", view=Window(3)),
    "epochs of a mix": lambda buf: EpochDataset(Mix([buf, buf], [1, 2], shuffle=True), 7, fields="n"),
    "epochs of a rank": lambda buf: EpochDataset(buf, 4, drop_last=True, rank=1, world_size=2, fields="n"),
}


def ids_of(items):
    return [item["ids"].tolist() for item in items]


@pytest.mark.parametrize("taken", [0, 7, None])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_a_stateful_loader_resumes_within_a_pass(buf, tmp_path, name, workers, taken):
    def loader():
        options = {"multiprocessing_context": "fork"} if workers else {}
        return StatefulDataLoader(DATASETS[name](buf), None, num_workers=workers, **options)

    first, second = loader(), loader()
    list(first)
    items = iter(first)
    list(itertools.islice(items, taken))
    torch.save(first.state_dict(), tmp_path / "state.pt")
    expected = [some for some in (ids_of(items), ids_of(first)) if some]
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=False))
    assert [ids_of(second) for _ in expected] == expected and len(expected) == 1 + (taken is not None)


@pytest.mark.parametrize("name", ["random", "epochs"])
def test_a_plain_loader_resumes(buf, tmp_path, name):
    def in_workers(dataset):
        return ids_of(DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork"))

    def resumed():
        torch.save(first.state_dict(), tmp_path / "state.pt")
        (second := DATASETS[name](buf)).seed = 99
        second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
        return second

    first = DATASETS[name](buf)
    earlier = in_workers(first)
    assert in_workers(resumed()) == in_workers(first) != earlier
    items = iter(DataLoader(first, None))
    next(items), next(items)
    second, third = resumed(), resumed()
    second.set_epoch(2)  # which is the pass under way
    assert [ids_of(second), ids_of(second)] == [ids_of(items), ids_of(first)]
    items = iter(DataLoader(third, None, num_workers=2, multiprocessing_context="fork"))
    with pytest.raises(ValueError, match="resume with the same num_workers"):
        next(items)
    items._shutdown_workers()  # left to the garbage collector, this waits 5 seconds for each worker
