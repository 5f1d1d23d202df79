"""What the integrations cost a training run."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

from mmreplay import ReplayBuffer
from mmreplay.integrations.gymnasium import Record
from mmreplay.integrations.sb3 import DiskReplayBuffer

from .harness import Row, in_turns, median_ratio


def _training(folder: Path, algorithm: Any, env: str, count: int, steps: int) -> Row:
    disk = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": folder / f"{env}-{count}"}}
    models = [algorithm("MlpPolicy", make_vec_env(env, count, seed=0), seed=0, **options) for options in (disk, {})]

    def learn(model: Any) -> None:
        """With the same seeds, both models sample the same batches, and so play the same episodes."""
        np.random.seed(model.num_timesteps)
        torch.default_generator.manual_seed(model.num_timesteps)
        model.learn(steps, reset_num_timesteps=False)

    ratio, seconds = median_ratio(*(partial(learn, model) for model in models), 1)
    assert all(map(torch.equal, *(model.policy.parameters() for model in models)))
    models[0].replay_buffer.close()
    measure = f"{steps} steps of SB3's {algorithm.__name__}, {count} environment{'s' * (count > 1)}"
    return Row(measure, ratio * seconds, "its RAM buffer", seconds, at_most=1.02)


def run(folder: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    for count in (1, 16):
        yield _training(folder, DQN, "CartPole-v1", count, 100 * count)
        yield _training(folder, SAC, "Pendulum-v1", count, 10 * count)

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
