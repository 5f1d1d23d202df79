"""Gymnasium wrappers that record every step.

Wrappers get pickled with their attributes, so the names of those must stay as they are, and a new attribute needs a
value for older pickles.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from .._util.optional import require
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema.values import as_array
from ..writer import VectorWriter, Writer, streams_of
from ._recording import resets
from ._recording.infos import InfoKeys, StepInfos, info_defaults, info_of_env
from ._recording.resets import Mode, VectorEnv
from ._recording.spaces import as_reward, declare_ragged, fields_of, make_copier, set_row, types_needing_no_copy

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gymnasium")

__all__ = ["Record", "RecordVector"]

_PLAIN_REWARDS = (int, np.float64, np.float32)
_NEXT_STEP = Mode.NEXT_STEP  # looking up an enum's member is slow
_TRUE = 1  # `_TRUE in mask.tobytes()` takes a tenth of the time of `mask.any()`


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that stores each step of an environment, as one stream of episodes.

    The fields are `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. A Dict or Tuple space becomes a
    group of fields, and the parts of a Tuple are named "0", "1" and so on. A Sequence becomes a ragged field.

    Parameters
    ----------
    env : gymnasium.Env
        The environment. Its spaces must hold text or arrays of one shape, as Text, Box and Discrete do, or be a
        Sequence of such arrays, or a Dict or Tuple of any of those.
    buffer : ReplayBuffer
        Where to store the steps.
    info : str, iterable of str or dict
        The keys of each step's info to store, in the group `info`. A dict gives each key a default, for the steps
        that lack it.
    autoreset_mode : {"NextStep", "SameStep", "Disabled"} or AutoresetMode, optional
        Whether the environment resets itself in the call of `step` after an episode's end, in the call that ends it, or
        never. By default, Gymnasium's wrapper `Autoreset` and a final observation in the info are recognized.

    Attributes
    ----------
    buffer : ReplayBuffer
        The buffer that was given.
    last_id : int
        The id of the step that was recorded last, or -1 before the first.

    Raises
    ------
    SchemaError
        If a space is of another kind, or the field for a Sequence is not ragged.
    """

    def __init__(
        self,
        env: "gymnasium.Env[Any, Any]",
        buffer: ReplayBuffer,
        info: InfoKeys = (),
        *,
        autoreset_mode: Mode | str | None = None,
    ) -> None:
        super().__init__(env)
        self.buffer = buffer
        self.last_id = -1
        self._copy_obs = make_copier("obs", env.observation_space)
        self._copy_action = make_copier("action", env.action_space)
        self._writer = buffer.writer()
        declare_ragged(buffer, fields_of(env.observation_space, env.action_space))
        self._info = info_defaults(info)
        self._plain_actions = types_needing_no_copy(env.action_space.dtype, env.action_space.shape)
        self._obs: Any = None  # the observation that the next step starts from
        self._mode = resets.as_mode(autoreset_mode)
        self._step_infos = StepInfos(self._info, wrapped=env is not env.unwrapped)
        self._needs_reset = False  # whether an episode has ended, and the environment has not been reset since
        self._warned = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        step_infos = StepInfos.for_old_pickle(state["_info"])
        added = {"_step_infos": step_infos, "_mode": None, "_needs_reset": False, "_warned": False}
        vars(self).update(added | state)

    @property
    def spec(self) -> "gymnasium.envs.registration.EnvSpec | None":  # type: ignore[override]
        """The spec of the wrapped environment. An environment that is made from it does not record."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As `gymnasium.Env.reset`. A reset in the middle of an episode cuts the recorded episode short."""
        self._obs = None
        self._writer.end_episode()
        obs, info = self.env.reset(seed=seed, options=options)
        self._begin_episode(obs, info)
        return obs, info

    def _begin_episode(self, obs: Any, info: dict[str, Any]) -> None:
        self._needs_reset = False
        self._obs = self._copy_obs(obs)
        self._step_infos.note_reset([info])

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """As `gymnasium.Env.step`, and it stores the step, unless the call only resets the environment.

        Raises
        ------
        gymnasium.error.ResetNeeded
            If `reset` has not been called, or not since an observation was refused.
        SchemaError
            If a value does not fit its space or the store, or the info lacks a key that has no default. The step is
            not stored. If the environment has already taken it, the recorded episode is cut short.
        """
        # This runs on every step, so the common types of action and reward are tested for here, to save calls.
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("Record needs a reset() before this step, to learn the observation")
        if self._needs_reset and self._next_call_resets():
            return self._step_as_reset(action)
        recorded_action = action if type(action) in self._plain_actions else self._copy_action(action)
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = result
        previous, self._obs = self._obs, None  # if the new observation is refused, the old must not stand in for it
        try:
            self._obs = self._copy_obs(obs)
            step = {
                "obs": previous,
                "action": recorded_action,
                "reward": reward,
                "next_obs": self._obs,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            if terminated or truncated:
                self._complete_last_step(step, info)
            elif self._info:
                step["info"] = self._step_infos.without_reset(info)
            if type(reward) is not float:  # this may raise, so it comes after the end of the episode has been noted
                step["reward"] = float(reward) if type(reward) in _PLAIN_REWARDS else as_reward(reward)
            self.last_id = self._writer.add(step)
        except BaseException as error:
            _cut_after_lost_step(self.buffer, self._writer, error)
            raise
        return result

    def _complete_last_step(self, step: dict[str, Any], info: dict[str, Any]) -> None:
        """Give an episode's last step its true `next_obs` and info, in case the environment has been reset already."""
        key = resets.final_key(info)
        self._needs_reset = key is None or self._mode is Mode.NEXT_STEP
        if key is not None:
            step["next_obs"] = self._copy_obs(info[key])
        elif self._mode is Mode.SAME_STEP:
            raise resets.no_final_observation(info)
        if self._info:
            step["info"] = self._step_infos.without_reset(info) if key is None else self._step_infos.with_reset(info)

    def _next_call_resets(self) -> bool:
        """Whether a call of `step` that follows the end of an episode will only reset the environment."""
        if self._mode is not None:
            only_resets = self._mode is Mode.NEXT_STEP
        else:
            only_resets = resets.will_autoreset(self.env)
            if not only_resets and not self._warned:
                self._warned = True
                warn(
                    "got a call of `step` after the end of an episode, with no `reset` between them. It is stored as "
                    "the first step of a new episode. Pass autoreset_mode='NextStep' if such a call only resets the "
                    "environment, and 'Disabled' if it is a real step"
                )
        self._needs_reset = only_resets
        return only_resets

    def _step_as_reset(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._obs = None
        self._writer.end_episode()
        result = self.env.step(action)
        self._begin_episode(result[0], result[4])
        return result

    def end_episode(self, /, **labels: Any) -> None:
        """End the recorded episode, as `Writer.end_episode` does. The environment is not reset.

        Parameters
        ----------
        **labels
            Bools, numbers or text for the latest episode, even if the environment has just ended it.
        """
        self._writer.end_episode(**labels)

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
    autoreset_mode : {"NextStep", "SameStep", "Disabled"} or AutoresetMode, optional
        When the environments reset themselves. By default, it is what they declare. If they declare nothing, it is
        "SameStep" if their info has final observations, and otherwise "NextStep", with a warning.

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
        As for `Record`, or if a step of the vector covers only some of its environments.
    """

    def __init__(
        self,
        envs: VectorEnv,
        buffer: ReplayBuffer,
        info: InfoKeys = (),
        *,
        autoreset_mode: Mode | str | None = None,
    ) -> None:
        super().__init__(envs)
        _require_whole_steps(envs)
        count = envs.num_envs
        self._mode = resets.as_mode(autoreset_mode) or resets.declared_mode(envs)
        self._mode_is_settled = autoreset_mode is not None
        self._final_checks = resets.FinalChecks()
        self.buffer = buffer
        self.last_ids = np.full(count, -1)
        self._copy_obs = make_copier("obs", envs.single_observation_space, (count,))
        self._copy_final = make_copier("obs", envs.single_observation_space)
        self._copy_action = make_copier("action", envs.single_action_space, (count,))
        self._writer = buffer.vector_writer(count)
        declare_ragged(buffer, fields_of(envs.single_observation_space, envs.single_action_space))
        self._info = info_defaults(info)
        self._obs: Any = None  # the observations that the next step starts from
        self._ended = np.zeros(count, bool)  # the environments whose episodes ended at the last step
        self._step_infos = StepInfos(self._info, wrapped=envs is not envs.unwrapped)

    def __setstate__(self, state: dict[str, Any]) -> None:
        step_infos = StepInfos.for_old_pickle(state["_info"])
        added = {"_step_infos": step_infos, "_mode_is_settled": False, "_final_checks": resets.FinalChecks()}
        vars(self).update(added | state)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As `VectorEnv.reset`. It cuts short the open episodes of the environments that are reset."""
        # The mask is read first, because the environment's `reset` removes it from the options.
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = None
        self._writer.end_episode(mask)
        self._ended = self._ended & ~mask
        self._obs = self._copy_obs(obs)
        if self._info:
            self._step_infos.note_reset(info_of_env(info, env) for env in np.flatnonzero(mask).tolist())
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """As `VectorEnv.step`, and it stores a step for each environment that took one.

        Raises
        ------
        gymnasium.error.ResetNeeded
            If `reset` has not been called, or not since an observation was refused.
        SchemaError
            If a value does not fit its space or the store, or an info lacks a key that has no default. No step is
            stored. If the environments have already taken theirs, all recorded episodes are cut short.
        """
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("RecordVector needs a reset() before this step")
        recorded_actions = self._copy_action(actions)
        result = self.env.step(actions)
        new_obs, rewards, terminated, truncated, infos = result
        obs, self._obs = self._obs, None  # if the new observations are refused, the old must not stand in for them
        try:
            # In NEXT_STEP mode, the call after an episode's end only resets that environment.
            some_only_reset = self._mode is _NEXT_STEP and _TRUE in self._ended.tobytes()
            stepped = ~self._ended if some_only_reset else None  # None stands for all
            self._ended = np.logical_or(as_array("terminated", terminated), as_array("truncated", truncated)).ravel()
            self._obs = next_obs = self._copy_obs(new_obs)
            finals = self._final_observations(infos) if _TRUE in self._ended.tobytes() else {}
            if finals:
                next_obs = self._copy_obs(new_obs)
                for env, final in finals.items():
                    set_row(next_obs, env, self._copy_final(final))
                self._final_checks.check(self.env, finals, obs, next_obs, self._obs)
            step = {
                "obs": obs,
                "action": recorded_actions,
                "reward": as_array("reward", rewards).astype(float).tolist(),  # a new store keeps these as float32
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
            if self._info and (stepped is None or stepped.any()):
                mask = np.ones(self.num_envs, bool) if stepped is None else stepped
                step["info"] = self._step_infos.rows(infos, mask, were_reset=finals)
            self.last_ids = self._writer.add(step, where=stepped)
        except BaseException as error:
            _cut_after_lost_step(self.buffer, self._writer, error)
            raise
        return result

    def _final_observations(self, infos: Any) -> dict[int, Any]:
        """The last observation of each environment that ended an episode and was reset, both within this step."""
        ended = self._ended.nonzero()[0].tolist()
        finals = resets.final_observations(self.env.single_observation_space, infos, ended)
        if not self._mode_is_settled:
            self._mode = resets.settle_mode(self.env, self._mode, bool(finals))
            self._mode_is_settled = True
        if self._mode is Mode.SAME_STEP and len(finals) < len(ended):
            raise resets.no_final_observation(info_of_env(infos, min(set(ended) - set(finals))))
        return finals

    def end_episode(self, /, where: npt.ArrayLike | None = None, **labels: Any) -> None:
        """End recorded episodes, as `VectorWriter.end_episode` does. The environments are not reset.

        Parameters
        ----------
        where : array of bool, optional
            The environments whose episodes to end. By default, all.
        **labels
            One value for all, or one for each environment.
        """
        self._writer.end_episode(where, **labels)

    def close(self, **options: Any) -> None:
        """End the open episodes, and close the environments with `options`. The buffer stays open."""
        if not self.buffer.closed:
            self._writer.end_episode()
        super().close(**options)


def _cut_after_lost_step(buffer: ReplayBuffer, writer: Any, error: BaseException) -> None:
    """The environment has moved on, so the recorded episodes would have a gap."""
    error.add_note(
        "The environment has taken this step, so a repeated call would take another. Its result is lost, and the "
        "recorded episode was cut short. Call `reset` to go on."
    )
    if buffer.closed:
        return
    if isinstance(writer, Writer | VectorWriter):
        streams_of(writer).cut_after_lost_step()
    else:  # that of a sharded buffer, which has no labels
        writer.end_episode()


def _require_whole_steps(envs: VectorEnv) -> None:
    """Refuse the asynchronous mode of ale-py and EnvPool, in which a step returns whichever environments are ready."""
    batch_size = getattr(envs.unwrapped, "batch_size", None)
    shape = getattr(getattr(envs.unwrapped, "observation_space", None), "shape", None)
    is_asynchronous = shape and shape[0] == batch_size and batch_size != envs.num_envs
    if is_asynchronous:
        raise SchemaError(
            f"got a vector that steps batch_size={batch_size} of its {envs.num_envs} environments at a time, expected "
            "one that steps all: RecordVector does not support the asynchronous mode. Make it without `batch_size`, "
            "or store its steps with `VectorWriter.extend`, which takes the number of each step's environment"
        )
