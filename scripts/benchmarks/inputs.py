"""`add` with the kinds of values that people pass. SB3 gets the same values, though never nested."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space

from mmreplay import ReplayBuffer
from mmreplay.integrations.gymnasium import RecordVector

from . import peers
from .data import MILLION, make_steps
from .harness import Row, in_turns

ENVIRONMENTS = 8
Step = dict[str, Any]


def _nested(step: Step) -> Step:
    rest = {name: step[name] for name in ("action", "reward", "done")}
    return {"obs": {"arm": {"joints": step["obs"]}}, "next_obs": {"arm": {"joints": step["next_obs"]}}, **rest}


FORMS: dict[str, Callable[[Step], Step]] = {
    "nested dicts": _nested,
    "Python numbers": lambda step: {**step, "reward": step["reward"].tolist(), "done": step["done"].tolist()},
    "float64 into float32": lambda step: {**step, **{one: step[one].astype(float) for one in step if one != "done"}},
    "CPU tensors": lambda step: {name: torch.tensor(value) for name, value in step.items()},
}


class _Replayed(gymnasium.vector.VectorEnv):
    """It takes next to no time. One environment's episode ends every 125 steps, so they are 1,000 steps long."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, steps: Step) -> None:
        self.num_envs, self._obs = ENVIRONMENTS, steps["obs"]
        self.single_observation_space, self.single_action_space = Box(0, 1, (17,)), Box(0, 1, (6,))
        self.observation_space = batch_space(self.single_observation_space, ENVIRONMENTS)
        self.action_space = batch_space(self.single_action_space, ENVIRONMENTS)
        ends = np.arange(1000)[:, None] == 125 * np.arange(ENVIRONMENTS)
        rewards, never = steps["reward"].astype(float), np.zeros(ENVIRONMENTS, bool)
        self._results = itertools.cycle([(steps["next_obs"], rewards, ended, never, {}) for ended in ends])

    def reset(self, **_: Any) -> Any:
        return self._obs, {}

    def step(self, actions: Any) -> Any:
        return next(self._results)


def run(folder: Path) -> Iterator[Row]:
    steps, numbers = make_steps(ENVIRONMENTS), itertools.count()
    step = {name: rows[0] for name, rows in steps.items()}

    def new_buffer(first: Step | None = None) -> ReplayBuffer:
        buf = ReplayBuffer(folder / str(next(numbers)), MILLION)
        if first:
            buf.add(first)
        return buf

    def compare(measure: str, call: Callable[[], object], peer: Callable[[], object], at_most: float) -> Row:
        took = in_turns({"ours": call, "SB3": peer}, 20_000, 9)
        return Row(measure, took["ours"], "SB3", took["SB3"], at_most=at_most)

    for name, convert in FORMS.items():
        is_nested = convert is _nested
        first = _nested(step) if is_nested else step
        sb3_one, sb3_each = (
            peers.sb3_vector(some if is_nested else convert(some), MILLION) for some in (make_steps(1), steps)
        )
        yield compare(f"`add`, {name}", partial(new_buffer(first).add, convert(step)), sb3_one, 0.75)
        add_each = partial(new_buffer(first).vector_writer(ENVIRONMENTS).add, convert(steps))
        yield compare(f"a vector's `add` of 8, {name}", add_each, sb3_each, 1.25)

    sb3_each = peers.sb3_vector(steps, MILLION)
    add_some = partial(new_buffer().vector_writer(ENVIRONMENTS).add, steps, where=np.arange(ENVIRONMENTS) != 3)
    yield compare("a vector's `add` of 8, with `where=`", add_some, sb3_each, 1.25)
    env = RecordVector(_Replayed(steps), new_buffer())
    env.reset()
    yield compare("a step of `RecordVector`, 8 environments", partial(env.step, steps["action"]), sb3_each, 1.25)
