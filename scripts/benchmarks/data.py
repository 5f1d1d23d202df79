"""The standard steps: those of a MuJoCo task, in episodes of 1,000."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import ReplayBuffer

MILLION = 1_000_000
ROW = 4 * 84 * 84


def make_steps(count: int, obs: int = 17, action: int = 6) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    seen = rng.random((count + 1, obs), np.float32)
    return {
        "obs": seen[:-1],
        "action": rng.random((count, action), np.float32),
        "reward": rng.random(count, np.float32),
        "next_obs": seen[1:].copy(),
        "done": np.arange(count) % 1000 == 999,
    }


def make_images(count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {"obs": rng.integers(0, 256, (count, 4, 84, 84), np.uint8), "reward": rng.random(count, np.float32)}


def adder(buf: Any) -> Callable[[], object]:
    """A call that adds a step, as a training loop spells it."""
    obs, action = (make_steps(1)[name][0] for name in ("obs", "action"))
    return lambda: buf.add(obs=obs, action=action, reward=1.0, next_obs=obs, done=False)


def filled(path: Path, count: int, **sizes: int) -> ReplayBuffer:
    buf, block = ReplayBuffer(path, capacity=count, seed=0), make_steps(100_000, **sizes)
    for _ in range(count // 100_000):
        buf.extend(block)
    buf.flush()
    return buf
