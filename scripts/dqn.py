"""DQN on CartPole from prioritized 3-step samples, as processes that share only a folder.

    python scripts/dqn.py learner runs/dqn &
    python scripts/dqn.py actor runs/dqn &    # as many as you like

A rate limit keeps them at 32 samples a step.
Start them in any order. Kill any of them at any time, and start it again.
"""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

from mmreplay import NStep, Prioritized, RateLimit, ReplayBuffer
from mmreplay.integrations.gymnasium import Record
from mmreplay.integrations.torch import sample

BATCH_SIZE, STEPS_AN_UPDATE, SYNC_EVERY = 128, 4, 100
LIMIT = RateLimit(samples_per_step=BATCH_SIZE / STEPS_AN_UPDATE, min_steps=1000, slack=4096)


def act(buf: ReplayBuffer, net: nn.Module, saved: Path, total: int) -> None:
    env, rng, updates = Record(gymnasium.make("CartPole-v1"), buf), np.random.default_rng(), 0
    obs, _ = env.reset()
    while updates < total:
        if saved.exists():
            state = torch.load(saved)
            net.load_state_dict(state["net"])
            updates = state["updates"]
        try:
            for _ in range(100):
                explore = rng.random() < max(0.02, 1 - updates / 3000)
                action = int(rng.integers(2) if explore else net(torch.as_tensor(obs)).argmax())
                obs, _, terminated, truncated, _ = env.step(action)  # which waits if the actors are too far ahead
                if terminated or truncated:
                    obs, _ = env.reset()
        except TimeoutError:  # the learner has finished, or is yet to be started
            obs, _ = env.reset()


def learn(buf: ReplayBuffer, net: nn.Module, saved: Path, total: int) -> None:
    optimizer, per, done = torch.optim.Adam(net.parameters(), 5e-4), Prioritized(buf), 0
    if saved.exists():
        state = torch.load(saved)
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["updates"]
        print(f"resuming at update {done}, with {len(buf)} steps", flush=True)
    for updates in range(done + SYNC_EVERY, total + SYNC_EVERY, SYNC_EVERY):
        target, per.beta = copy.deepcopy(net), 0.4 + 0.6 * min(1, updates / total)
        for _ in range(SYNC_EVERY):
            batch = sample(buf, BATCH_SIZE, selector=per, view=NStep(3, gamma=0.99))
            with torch.no_grad():
                best = net(batch["next_obs"]).argmax(1, keepdim=True)
                goal = batch["reward"] + batch.discount * target(batch["next_obs"]).gather(1, best)[:, 0]
            value = net(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
            optimizer.zero_grad()
            (batch.weights * nn.functional.smooth_l1_loss(value, goal, reduction="none")).mean().backward()
            optimizer.step()
            per.update(batch.ids, (value - goal).abs())
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "updates": updates}
        torch.save(state, partial := saved.with_suffix(".partial"))
        partial.replace(saved)
        if updates % 2000 == 0:
            table = buf.episodes()
            returns = table["return"][np.isin(table["end"], ["terminated", "truncated"])]
            print(
                f"update {updates}, step {buf.stop}: mean of the last 10 returns {returns[-10:].mean():.0f}", flush=True
            )
    print(f"{total * BATCH_SIZE / (buf.stop - LIMIT.min_steps):.2f} samples a step, over {buf.stop} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["actor", "learner"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--updates", type=int, default=20_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    limit = replace(LIMIT, timeout=3) if options.role == "actor" else LIMIT
    with ReplayBuffer(options.folder / "replay", capacity=100_000, limit=limit) as buf:
        (act if options.role == "actor" else learn)(buf, net, options.folder / "learner.pt", options.updates)


if __name__ == "__main__":
    main()
