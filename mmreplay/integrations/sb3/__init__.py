"""Stable-Baselines3: a replay buffer on disk for DQN, SAC, TD3 and DDPG.

`buffer` implements SB3's interface. `layout` says how its steps lie in a store, and `checkpoints` saves and restores
that store.
"""

from ..._util.optional import require

require("stable_baselines3", "sb3")

from .buffer import DiskReplayBuffer  # noqa: E402

__all__ = ["DiskReplayBuffer"]
