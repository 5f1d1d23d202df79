"""The standard steps: those of a MuJoCo task, in episodes of 1,000."""

from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import ReplayBuffer

MILLION = 1_000_000


def make_steps(count: int, obs: int = 17, action: int = 6) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((count, obs), np.float32),
        "action": rng.random((count, action), np.float32),
        "reward": rng.random(count, np.float32),
        "next_obs": rng.random((count, obs), np.float32),
        "done": np.arange(count) % 1000 == 999,
    }


def one_step() -> dict[str, Any]:
    return {**{name: rows[0] for name, rows in make_steps(1).items()}, "reward": 1.0, "done": False}


def filled(path: Path, count: int, **sizes: int) -> ReplayBuffer:
    buf, block = ReplayBuffer(path, capacity=count, seed=0), make_steps(100_000, **sizes)
    for _ in range(count // 100_000):
        buf.extend(block)
    buf.flush()
    return buf
