"""Real Atari steps under a random policy: grey 84x84 frames, stacked by 4."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
from PIL import Image

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
gymnasium.register_envs(ale_py)


class Play:
    def __init__(self, game: str, count: int) -> None:
        env, times = gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale"), []
        env.action_space.seed(0)
        self._frames: list[np.ndarray] = []
        self._steps: list[tuple[list[int], dict[str, Any]]] = []
        stack = [self._keep(env.reset(seed=0)[0])] * 4
        for _ in range(count):
            action, began = env.action_space.sample(), time.perf_counter()
            screen, reward, terminated, truncated, _ = env.step(action)
            times.append(time.perf_counter() - began)
            stack = [*stack[-4:], self._keep(screen)]
            rest = {"action": action, "reward": float(reward), "terminated": terminated, "truncated": truncated}
            self._steps.append((stack, rest))
            if terminated or truncated:
                stack = [self._keep(env.reset()[0])] * 4
        self.step_time = statistics.median(times)

    def _keep(self, screen: np.ndarray) -> int:
        self._frames.append(np.asarray(Image.fromarray(screen).resize((84, 84), Image.Resampling.BOX)))
        return len(self._frames) - 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for stack, rest in self._steps:
            five = np.stack([self._frames[at] for at in stack])
            yield {"obs": five[:4], "next_obs": five[1:], **rest}
