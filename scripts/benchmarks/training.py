"""What the integrations cost a training run."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import DQN

from mmreplay import ReplayBuffer
from mmreplay.integrations.gymnasium import Record
from mmreplay.integrations.sb3 import DiskReplayBuffer

from .harness import Row, in_turns


def run(folder: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    disk = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": folder / "sb3"}}
    models = {
        name: DQN("MlpPolicy", "CartPole-v1", seed=0, **options) for name, options in (("disk", disk), ("RAM", {}))
    }
    took = in_turns(
        {name: partial(model.learn, 400, reset_num_timesteps=False) for name, model in models.items()}, 1, 101
    )
    models["disk"].replay_buffer.close()
    yield Row("400 steps of SB3's DQN on CartPole", took["disk"], "its RAM buffer", took["RAM"], better_by=0.97)

    def play(env: gymnasium.Env) -> None:
        if env.step(1)[2]:
            env.reset()

    plain, recorded = (
        gymnasium.make("CartPole-v1"),
        Record(gymnasium.make("CartPole-v1"), ReplayBuffer(folder / "record")),
    )
    (obs, _), _, buf = plain.reset(seed=0), recorded.reset(seed=0), ReplayBuffer(folder / "bare")

    def add() -> None:
        buf.add(obs=obs, action=1, reward=1.0, next_obs=obs, terminated=False, truncated=False)

    calls = {
        "plain": partial(play, plain),
        "recorded": partial(play, recorded),
        "by hand": lambda: (play(plain), add()),
    }
    took = in_turns({**calls, "add": add}, 2000, 41)
    extra = {name: took[name] - took["plain"] for name in calls}
    yield Row("what `Record` adds to a step", extra["recorded"], "what a bare `add` adds", extra["by hand"], at_most=2)
    yield Row("what `Record` adds to a step", extra["recorded"], "`add` in a tight loop", took["add"], at_most=2)
