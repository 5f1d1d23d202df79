"""The other buffers, full of the standard steps. Each comes with a call that adds a step in the form it likes best."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import buffers
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer

from .data import adder

logging.getLogger("torchrl").setLevel(logging.WARNING)
torch.set_num_threads(1)

Peer = tuple[Any, Callable[[], object]]


def sb3(steps: dict[str, Any], kind: str = "ReplayBuffer", **options: Any) -> Peer:
    obs, action = steps["obs"], steps["action"]
    spaces = (Box(0, 1, rows.shape[1:], rows.dtype) for rows in (obs, action))
    buf = getattr(buffers, kind)(len(obs), *spaces, device="cpu", **options)
    buf.observations[:, 0], buf.next_observations[:, 0], buf.actions[:, 0] = obs, steps["next_obs"], action
    buf.rewards[:, 0], buf.dones[:, 0], buf.timeouts[:], buf.full = steps["reward"], steps["done"], 0, True
    step = (*(steps[name][:1] for name in ("obs", "next_obs", "action", "reward", "done")), [{}])
    return buf, lambda: buf.add(*step)


def sb3_vector(steps: dict[str, Any], capacity: int) -> Callable[[], object]:
    """A call that adds `steps`, one for each environment, to a buffer whose pages have all been touched."""
    count, spaces = len(steps["obs"]), (Box(0, 1, steps[name].shape[1:]) for name in ("obs", "action"))
    buf = buffers.ReplayBuffer(capacity, *spaces, device="cpu", n_envs=count)
    for array in (buf.observations, buf.next_observations, buf.actions, buf.rewards, buf.dones, buf.timeouts):
        array.fill(0)
    given = [steps[name] for name in ("obs", "next_obs", "action", "reward", "done")]
    return partial(buf.add, *given, [{} for _ in range(count)])


def cpp(steps: dict[str, Any], kind: str = "ReplayBuffer") -> Peer:
    fields = {name: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype} for name, rows in steps.items()}
    buf = getattr(cpprb, kind)(len(steps["obs"]), fields)
    buf.add(**steps)
    return buf, adder(buf)


def torchrl(steps: dict[str, Any], folder: Path, capacity: int | None = None, **options: Any) -> Peer:
    count = len(steps["obs"])
    data = TensorDict({name: torch.as_tensor(np.asarray(rows)) for name, rows in steps.items()}, [count])
    buf = ReplayBuffer(storage=LazyMemmapStorage(capacity or count, scratch_dir=folder), **options)
    for _ in range((capacity or count) // count):
        buf.extend(data)
    step = data[0].clone()
    return buf, lambda: buf.add(step)
