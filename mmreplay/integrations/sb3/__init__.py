"""Stable-Baselines3: a replay buffer on disk for DQN, SAC, TD3 and DDPG.

`buffer` implements SB3's interface. `inputs` converts the arguments of its `add`, and `returns` computes n-step
returns. `layout` has the fields and the capacity of the store, and `checkpoints` saves and restores it.
"""

from ..._util.optional import require

require("stable_baselines3", "sb3")

from .buffer import DiskReplayBuffer  # noqa: E402

__all__ = ["DiskReplayBuffer"]
