"""Gymnasium wrappers that record every step.

Wrappers get pickled with their attributes, so the names of those must stay as they are.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.optional import require
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema.field import Array, Field
from ..schema.kinds import kind_of
from ..schema.values import conform

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gymnasium")

__all__ = ["Record", "RecordVector"]

InfoKeys = str | Iterable[str] | Mapping[str, Any]
_REQUIRED = object()  # stands in for the default of an info key that has none


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that stores each step of an environment, as one stream of episodes.

    The fields are `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. A Dict or Tuple space becomes a
    group of fields, and the parts of a Tuple are named "0", "1" and so on.

    Parameters
    ----------
    env : gymnasium.Env
        The environment. Its spaces must be Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of
        those.
    buffer : ReplayBuffer
        Where to store the steps.
    info : str, iterable of str or dict
        The keys of each step's info to store, in the group `info`. A dict gives each key a default, for the steps
        that lack it.

    Attributes
    ----------
    buffer : ReplayBuffer
        The buffer that was given.
    last_id : int
        The id of the step that was recorded last, or -1 before the first.

    Raises
    ------
    SchemaError
        If a space is of another kind.
    """

    def __init__(self, env: "gymnasium.Env[Any, Any]", buffer: ReplayBuffer, info: InfoKeys = ()) -> None:
        super().__init__(env)
        self.buffer = buffer
        self.last_id = -1
        self._copy_obs = _make_copier("obs", env.observation_space)
        self._copy_action = _make_copier("action", env.action_space)
        self._writer = buffer.writer()
        self._info = _info_defaults(info)
        self._plain_actions = _types_needing_no_copy(env.action_space.dtype, env.action_space.shape)
        self._obs: Any = None  # the observation that the next step starts from

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As `gymnasium.Env.reset`. A reset in the middle of an episode cuts the recorded episode short."""
        self._obs = None
        self._writer.end_episode()
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = self._copy_obs(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """As `gymnasium.Env.step`, and it stores the step.

        Raises
        ------
        gymnasium.error.ResetNeeded
            If `reset` has not been called.
        SchemaError
            If a value does not fit its space or the store, or the info lacks a key that has no default. The step is
            not stored. If the environment has already taken it, the recorded episode is cut short.
        """
        # This runs on every step, so the common types of action and reward are tested for here, to save calls.
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("Record needs a reset() before the first step, to learn the observation")
        recorded_action = action if type(action) in self._plain_actions else self._copy_action(action)
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = result
        try:
            if type(reward) is not float and not (type(reward) is np.ndarray and reward.ndim):
                reward = float(reward)  # a new store keeps Python floats as float32, whatever type the first one had
            next_obs = self._copy_obs(obs)
            step = {
                "obs": self._obs,
                "action": recorded_action,
                "reward": reward,
                "next_obs": next_obs,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            self._obs = next_obs
            if self._info:
                step["info"] = _select_info(info, self._info)
            self.last_id = self._writer.add(step)
        except SchemaError:
            self._writer.end_episode()  # the environment has moved on, so the episode would have a gap
            raise
        return result

    def close(self) -> None:
        """End the open episode, and close the environment. The buffer stays open."""
        if not self.buffer.closed:
            self._writer.end_episode()
        super().close()


class RecordVector(gymnasium.vector.VectorWrapper):
    """A wrapper that stores each step of a vector environment, with a stream of episodes for each environment.

    It stores the same fields as `Record`. In every autoreset mode, the last step of an episode has the true final
    observation as its `next_obs`.

    Parameters
    ----------
    envs : gymnasium.vector.VectorEnv
        The environments. Their spaces must be of the kinds that `Record` takes.
    buffer : ReplayBuffer
        Where to store the steps.
    info : str, iterable of str or dict
        The keys of each step's info to store, in the group `info`. A dict gives each key a default, for the steps
        that lack it.

    Attributes
    ----------
    buffer : ReplayBuffer
        The buffer that was given.
    last_ids : ndarray
        For each environment, the id that the last `step` stored. It is -1 before the first, and where that call only
        reset the environment.

    Raises
    ------
    SchemaError
        If a space is of another kind.
    """

    def __init__(
        self, envs: "gymnasium.vector.VectorEnv[Any, Any, Any]", buffer: ReplayBuffer, info: InfoKeys = ()
    ) -> None:
        super().__init__(envs)
        count = envs.num_envs
        self._mode = _autoreset_mode(envs)
        self.buffer = buffer
        self.last_ids = np.full(count, -1)
        self._copy_obs = _make_copier("obs", envs.single_observation_space, (count,))
        self._copy_final = _make_copier("obs", envs.single_observation_space)
        self._copy_action = _make_copier("action", envs.single_action_space, (count,))
        self._writer = buffer.vector_writer(count)
        self._info = _info_defaults(info)
        self._obs: Any = None  # the observations that the next step starts from
        self._ended = np.zeros(count, bool)  # the environments whose episodes ended at the last step

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As `VectorEnv.reset`. It cuts short the open episodes of the environments that are reset."""
        # The mask is read first, because the environment's `reset` removes it from the options.
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        obs, info = self.env.reset(seed=seed, options=options)
        self._writer.end_episode(mask)
        self._obs = self._copy_obs(obs)
        self._ended = self._ended & ~mask
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """As `VectorEnv.step`, and it stores a step for each environment that took one.

        Raises
        ------
        gymnasium.error.ResetNeeded
            If `reset` has not been called.
        SchemaError
            If a value does not fit its space or the store, or an info lacks a key that has no default. No step is
            stored. If the environments have already taken theirs, all recorded episodes are cut short.
        """
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("RecordVector needs a reset() before the first step")
        modes = gymnasium.vector.AutoresetMode
        recorded_actions = self._copy_action(actions)
        result = self.env.step(actions)
        new_obs, rewards, terminated, truncated, infos = result
        # In NEXT_STEP mode, the call after an episode's end only resets that environment.
        stepped = ~self._ended if self._mode is modes.NEXT_STEP else np.ones(self.num_envs, bool)
        self._ended = np.logical_or(terminated, truncated)
        # In SAME_STEP mode, it has been reset already, and its last observation and info are in `infos`.
        restarted = self._ended & (self._mode is modes.SAME_STEP)
        try:
            obs = self._obs
            self._obs = self._copy_obs(new_obs)
            next_obs = self._copy_obs(new_obs) if restarted.any() else self._obs
            for env in np.flatnonzero(restarted).tolist():
                _set_row(next_obs, env, self._copy_final(infos["final_obs"][env]))
            step = {
                "obs": obs,
                "action": recorded_actions,
                "reward": rewards.tolist(),  # a new store keeps Python floats as float32, as for `Record`
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
            if self._info and stepped.any():
                step["info"] = self._info_rows(infos, stepped, restarted)
            self.last_ids = self._writer.add(step, where=stepped)
        except SchemaError:
            self._writer.end_episode()  # the environments have moved on, so the episodes would have a gap
            raise
        return result

    def _info_rows(self, infos: Mapping[str, Any], stepped: Array, restarted: Array) -> Any:
        """The group `info` of a step, with a row for each environment."""
        selected = {}
        for env in np.flatnonzero(stepped).tolist():
            source = infos.get("final_info", {}) if restarted[env] else infos
            selected[env] = _select_info(_info_of_env(source, env), self._info)
        filler = next(iter(selected.values()))  # for the environments that took no step, whose rows are not stored
        return _stack_dicts([selected.get(env, filler) for env in range(self.num_envs)])

    def close(self, **options: Any) -> None:
        """End the open episodes, and close the environments with `options`. The buffer stays open."""
        if not self.buffer.closed:
            self._writer.end_episode()
        super().close(**options)


def _autoreset_mode(envs: "gymnasium.vector.VectorEnv[Any, Any, Any]") -> "gymnasium.vector.AutoresetMode":
    modes = gymnasium.vector.AutoresetMode
    # The attribute comes first because, before Gymnasium 1.4, all instances share one `metadata`.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode", modes.NEXT_STEP)
    return modes(mode)


# Observations and actions


def _make_copier(name: str, space: "gymnasium.Space[Any]", leading: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """Make a function that copies a value of `space`, and casts it to the space's dtypes.

    The copy is needed because environments reuse their arrays. `leading` gives the axes before those of the space, and
    `name` is the field's name in error messages.
    """
    spaces = gymnasium.spaces
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space.spaces.keys() if isinstance(space, spaces.Dict) else range(len(space))
        parts = [(key, str(key), _make_copier(f"{name}/{key}", space[key], leading)) for key in keys]
        return lambda value: {part_name: copy_part(value[key]) for key, part_name, copy_part in parts}
    if isinstance(space, spaces.Text):
        field = Field((), str)
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        field = Field(space.shape, space.dtype)
    else:
        raise SchemaError(
            f"{name!r} has the space {space}, expected Box, Discrete, MultiDiscrete, MultiBinary, Text, "
            "or a Dict or Tuple of them"
        )
    dtype = field.dtype  # not the kind's dtype, with which an object array would pass as text unchecked
    shape = leading + kind_of(field).shape
    immutable_types = _types_needing_no_copy(dtype, shape)

    def copy(value: Any) -> Any:
        # This runs on every step, so the usual values skip `conform`.
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            return value.copy()
        if type(value) in immutable_types:
            return value
        return conform(name, field, value, leading).copy()

    return copy


def _types_needing_no_copy(dtype: object, shape: object) -> tuple[type, ...]:
    """The immutable types whose values can be recorded as they are, for a space of this dtype and shape."""
    return (int, np.int64) if dtype == np.int64 and shape == () else ()


def _set_row(rows: Any, env: int, value: Any) -> None:
    """Overwrite one environment's row in an array, or in each array of nested dicts."""
    if isinstance(rows, dict):
        for key, part in rows.items():
            _set_row(part, env, value[key])
    else:
        rows[env, ...] = value


# Infos


def _info_defaults(info: InfoKeys) -> dict[str, Any]:
    """Turn the argument `info` into a dict from each key to its default, or to `_REQUIRED`."""
    if isinstance(info, Mapping):
        return dict(info)
    keys = [info] if isinstance(info, str) else info
    return dict.fromkeys(keys, _REQUIRED)


def _select_info(info: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Take the keys that are to be stored from one step's info."""
    selected = {key: info.get(key, default) for key, default in defaults.items()}
    for key, value in selected.items():
        if value is _REQUIRED:
            raise SchemaError(
                f"got a step whose info has the keys {list(info)}, expected {key!r} too; "
                f"pass info={{{key!r}: default}} to allow steps without it"
            )
    return selected


def _info_of_env(infos: Mapping[str, Any], env: int) -> dict[str, Any]:
    """Take one environment's info out of a vector's, where the mask "_key" says which environments have "key"."""
    info = {}
    for key, values in infos.items():
        if key.startswith("_") and key[1:] in infos:  # it is a mask
            continue
        if f"_{key}" not in infos or infos[f"_{key}"][env]:
            info[key] = _info_of_env(values, env) if isinstance(values, Mapping) else values[env]
    return info


def _stack_dicts(rows: list[Any]) -> Any:
    """Turn a list of nested dicts into nested dicts of lists."""
    if not isinstance(rows[0], Mapping):
        return rows
    return {key: _stack_dicts([row[key] for row in rows]) for key in rows[0]}
