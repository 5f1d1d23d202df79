"""Gymnasium wrappers that record every step."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.optional import require
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema.field import Field
from ..schema.kinds import kind_of
from ..schema.values import conform

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gymnasium")

__all__ = ["Record", "RecordVector"]

InfoKeys = str | Iterable[str] | Mapping[str, Any]
_REQUIRED = object()


def _copier(name: str, space: "gymnasium.Space[Any]", leading: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """A function from a value of the space to a private copy with the space's dtypes. Environments reuse arrays."""
    spaces = gymnasium.spaces
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space.spaces.keys() if isinstance(space, spaces.Dict) else range(len(space))
        parts = [(key, str(key), _copier(f"{name}/{key}", space[key], leading)) for key in keys]
        return lambda value: {text: copy(value[key]) for key, text, copy in parts}
    if isinstance(space, spaces.Text):
        field = Field((), str)
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        field = Field(space.shape, space.dtype)
    else:
        raise SchemaError(
            f"{name!r} has the space {space}, expected Box, Discrete, Multi*, Text, or a Dict or Tuple of them"
        )
    dtype, shape = field.dtype, leading + kind_of(field).shape

    plain = _immutable(dtype, shape)

    def copy(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            return value.copy()
        return value if type(value) in plain else conform(name, field, value, leading).copy()

    return copy


def _immutable(dtype: object, shape: object) -> tuple[type, ...]:
    """The types of value that need no copy and no cast."""
    return (int, np.int64) if dtype == np.int64 and shape == () else ()


def _defaults(info: InfoKeys) -> dict[str, Any]:
    return (
        dict(info) if isinstance(info, Mapping) else dict.fromkeys([info] if isinstance(info, str) else info, _REQUIRED)
    )


def _chosen(info: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    chosen = {key: info.get(key, default) for key, default in defaults.items()}
    for key, value in chosen.items():
        if value is _REQUIRED:
            raise SchemaError(
                f"a step's info has {list(info)}, expected {key!r} too; info={{{key!r}: default}} allows that"
            )
    return chosen


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stores `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated` of each step in `buffer`.

    `info` names the keys of the step's info to store in the group `info`; a dict of them gives each a default for steps
    that lack it. The parts of a Tuple are named "0", "1" and so on. A `reset` in mid-episode cuts the episode short.
    `last_id` is the newest step's id. Closing leaves the buffer open.
    """

    def __init__(self, env: "gymnasium.Env[Any, Any]", buffer: ReplayBuffer, info: InfoKeys = ()) -> None:
        super().__init__(env)
        self.buffer, self.last_id = buffer, -1
        self._copy_obs, self._copy_action = _copier("obs", env.observation_space), _copier("action", env.action_space)
        self._writer, self._info = buffer.writer(), _defaults(info)
        self._plain_actions = _immutable(env.action_space.dtype, env.action_space.shape)
        self._obs: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._obs = None
        self._writer.end_episode()
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = self._copy_obs(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("Record needs a reset() before the first step, to learn the observation")
        taken = action if type(action) in self._plain_actions else self._copy_action(action)
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        try:
            step = {
                "obs": self._obs,
                "action": taken,
                "reward": reward
                if type(reward) is float or (type(reward) is np.ndarray and reward.ndim)
                else float(reward),
                "next_obs": (after := self._copy_obs(obs)),
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            self._obs = after
            if self._info:
                step["info"] = _chosen(info, self._info)
            self.last_id = self._writer.add(step)
        except SchemaError:
            self._writer.end_episode()  # the environment has moved on, so the episode would have a gap
            raise
        return result

    def close(self) -> None:
        if not self.buffer.closed:
            self._writer.end_episode()
        super().close()


class RecordVector(gymnasium.vector.VectorWrapper):
    """`Record` for a vector environment, in any autoreset mode. `last_ids` has -1 where a step was only a reset."""

    def __init__(
        self, envs: "gymnasium.vector.VectorEnv[Any, Any, Any]", buffer: ReplayBuffer, info: InfoKeys = ()
    ) -> None:
        super().__init__(envs)
        count, modes = envs.num_envs, gymnasium.vector.AutoresetMode
        # Before Gymnasium 1.4, all instances share one `metadata`.
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode", modes.NEXT_STEP)
        self._mode = modes(mode)
        self.buffer, self.last_ids = buffer, np.full(count, -1)
        self._copy_obs = _copier("obs", envs.single_observation_space, (count,))
        self._copy_final = _copier("obs", envs.single_observation_space)
        self._copy_action = _copier("action", envs.single_action_space, (count,))
        self._writer, self._info = buffer.vector_writer(count), _defaults(info)
        self._obs: Any = None
        self._ended = np.zeros(count, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))  # `reset` takes it out of the options
        obs, info = self.env.reset(seed=seed, options=options)
        self._writer.end_episode(mask)
        self._obs, self._ended = self._copy_obs(obs), self._ended & ~mask
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("RecordVector needs a reset() before the first step")
        modes, taken = gymnasium.vector.AutoresetMode, self._copy_action(actions)
        obs, rewards, terminated, truncated, infos = result = self.env.step(actions)
        stepped = ~self._ended if self._mode is modes.NEXT_STEP else np.ones(self.num_envs, bool)
        self._ended = np.logical_or(terminated, truncated)
        restarted = self._ended & (self._mode is modes.SAME_STEP)
        try:
            before, self._obs = self._obs, self._copy_obs(obs)
            after = self._copy_obs(obs) if restarted.any() else self._obs
            for at in np.flatnonzero(restarted).tolist():
                _put(after, at, self._copy_final(infos["final_obs"][at]))
            step = {"obs": before, "action": taken, "reward": rewards.tolist(), "next_obs": after}
            step.update(terminated=terminated, truncated=truncated)
            if self._info and stepped.any():
                own = {
                    at: _chosen(_own_info(infos.get("final_info", {}) if restarted[at] else infos, at), self._info)
                    for at in np.flatnonzero(stepped).tolist()
                }
                filler = next(iter(own.values()))
                step["info"] = _gather([own.get(at, filler) for at in range(self.num_envs)])
            self.last_ids = self._writer.add(step, where=stepped)
        except SchemaError:
            self._writer.end_episode()
            raise
        return result

    def close(self, **options: Any) -> None:
        if not self.buffer.closed:
            self._writer.end_episode()
        super().close(**options)


def _put(rows: Any, at: int, value: Any) -> None:
    if isinstance(rows, dict):
        for key, part in rows.items():
            _put(part, at, value[key])
    else:
        rows[at, ...] = value


def _own_info(infos: Mapping[str, Any], at: int) -> dict[str, Any]:
    """One environment's info. The mask "_key" says which have "key"."""
    return {
        key: _own_info(values, at) if isinstance(values, Mapping) else values[at]
        for key, values in infos.items()
        if not (key.startswith("_") and key[1:] in infos) and (f"_{key}" not in infos or infos[f"_{key}"][at])
    }


def _gather(rows: list[Any]) -> Any:
    return {key: _gather([row[key] for row in rows]) for key in rows[0]} if isinstance(rows[0], Mapping) else rows
