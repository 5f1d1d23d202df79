"""SB3's `ReplayBuffer` interface, on a store."""

import copy
import os
import secrets
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from ..._util.arguments import step_count, whole_number
from ..._util.arrays import Array
from ..._util.paths import absolute
from ..._util.warn import warn
from ...batch import Batch
from ...buffer import ReplayBuffer
from ...errors import NotEnoughStepsError, NotLiveError, SchemaError, StoreNotFoundError
from ...internals import Internals
from ...schema.field import declare
from ...schema.labels import HIDDEN
from ...schema.names import flatten
from ...writer import VectorWriter
from . import checkpoints
from .inputs import Infos, Inputs, find_jumps
from .layout import ENDS, SIZE_NOTE, schema_of_spaces, steps_per_env, was_made_for
from .returns import ReturnSteps, sum_rewards

# The names of all other attributes are in saved pickles, and must stay as they are.
_NOT_PICKLED = ("_buffer", "_writer", "_inputs", "_last_next_obs", "_last_dones")


class DiskReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` that keeps its steps in a store, and resumes the store if it exists.

    Nothing is created, locked or changed before the first `add`.

    Pickling saves a *checkpoint*, which is a snapshot in the folder `<path>.checkpoints`. The loaded buffer has exactly
    those steps, and its first `add` takes the store back to them. If the store had moved on, its steps are saved in
    that folder too, and a warning says where. Loading raises `StoreNotFoundError` if the checkpoint is gone.
    After a model's `load_replay_buffer`, the store is the one at that model's `path`, whichever run saved the pickle.

    `copy.deepcopy` gives a buffer with a store of its own, which is a snapshot in the folder `<path>.copies`.

    SB3 passes the arguments up to `optimize_memory_usage` itself. Give the others in `replay_buffer_kwargs`.

    Parameters
    ----------
    buffer_size : int
        How many steps to keep, for all environments together. It is rounded down to a multiple of `n_envs`, but not
        to 0. A float such as 1e6 is taken. A store that is resumed keeps the rounding of its first run.
    observation_space, action_space : gymnasium.Space
        The spaces of one environment. The observation space may be a Dict.
    device : torch.device or str
        Where `sample` puts its tensors.
    n_envs : int
        The number of environments.
    optimize_memory_usage : bool
        It must be false. To store each observation once, give "obs" and "next_obs" a pool in `schema`.
    handle_timeout_termination : bool
        Whether a batch's `dones` are 0 where an episode ended only because of a time limit.
    path : str or path
        The store's folder.
    n_steps : int
        How many rewards to sum for each row of a batch. SB3 does not pass on the model's own `n_steps`.
    gamma : float, optional
        The discount of that sum, from 0 to 1. It is needed if `n_steps` is above 1, and should be the model's.
    schema : dict, optional
        A `Field` with an encoding for some of the fields, such as "obs", "next_obs" or "obs/image".
    split : int, optional
        The number of steps in a chunk.
    history : bool
        Whether to turn on the store's history of episodes.
    keep : int, optional
        How many checkpoints to keep. Pickles of older ones can no longer be loaded. By default, all are kept.

    Raises
    ------
    ValueError
        If `optimize_memory_usage` is true, or `gamma` is missing or out of range.
    SchemaError
        If `schema` has an unknown field, or a shape or dtype that differs from the space's.
    """

    _open_for_writing: ClassVar["weakref.WeakSet[DiskReplayBuffer]"] = weakref.WeakSet()
    # For the pickles of release 0.1:
    _history = False
    _keep: int | None = None

    def __init__(
        self,
        buffer_size: int | float,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str],
        n_steps: int = 1,
        gamma: float | None = None,
        schema: Mapping[str, Any] | None = None,
        split: int | None = None,
        history: bool = False,
        keep: int | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "got optimize_memory_usage=True, expected False: to store each observation once, "
                'give "obs" and "next_obs" one Field(pool=...) in schema='
            )
        n_steps = whole_number(n_steps, "n_steps")
        gamma_is_valid = n_steps == 1 if gamma is None else 0 <= gamma <= 1
        if not gamma_is_valid:
            raise ValueError(
                f"got n_steps={n_steps} and gamma={gamma}, expected a gamma from 0 to 1: "
                "pass the model's gamma in replay_buffer_kwargs"
            )
        self.path = Path(absolute(path))

        # The base classes' constructors are not called, since they would allocate arrays and assign `pos` and `full`.
        self.observation_space = observation_space
        self.action_space = action_space
        self.device = get_device(device)
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma

        self._keys = tuple(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None
        self._schema = schema_of_spaces(observation_space, action_space, declare(schema or {}))
        self._size = step_count(buffer_size or 1, "buffer_size")  # for all environments, before rounding
        self._set_n_envs(whole_number(n_envs, "n_envs"))
        self._split = split
        self._history = history
        self._keep = None if keep is None else whole_number(keep, "keep")
        self._checkpoint: Path | None = None  # a loaded buffer reads from here, until it first writes
        self._init_unsaved_state()

    def _set_n_envs(self, n_envs: int) -> None:
        self.n_envs = n_envs
        self.buffer_size = steps_per_env(self._size, n_envs)

    def _init_unsaved_state(self) -> None:
        """Set the attributes that are left out of a pickle."""
        self._buffer: ReplayBuffer | None = None
        self._writer: VectorWriter | None = None  # None while the store is not open for writing
        self._inputs = Inputs(self._schema, self._keys, self.n_envs)
        self._last_next_obs: list[bytes] = []  # this and the next are as `find_jumps` takes them
        self._last_dones = b""

    # Writing

    def add(self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: Infos) -> None:
        """Store a step for each environment, as SB3's `ReplayBuffer.add` does.

        An `obs` that differs from that environment's last `next_obs` starts a new episode. `infos` is SB3's list
        with a dict for each environment, or the one dict of a Gymnasium vector environment.

        Raises
        ------
        SchemaError
            If a value does not fit its space, or an existing store has other spaces, another size or other encodings.
        BusyError
            If the store must go back to a loaded checkpoint while another process is writing to it.
        """
        inputs = self._inputs
        obs, obs_bytes = inputs.observations("obs", obs)
        next_obs, next_obs_bytes = inputs.observations("next_obs", next_obs)
        dones = inputs.rows("terminated", done).astype(bool, copy=False)
        terminated, truncated = inputs.flags(dones, infos, self.handle_timeout_termination)
        step = {
            "obs": obs,
            "action": inputs.rows("action", action),
            "reward": inputs.rows("reward", reward),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        writer = self._writer or self._start_writing()
        if obs_bytes != self._last_next_obs and self._last_next_obs:
            # SB3 does not tell its buffer when it resets an environment in mid-episode.
            jumped = find_jumps(obs_bytes, self._last_next_obs, self._last_dones)
            if jumped:
                writer.end_episode([env in jumped for env in range(self.n_envs)])
        writer.add(step)
        self._last_next_obs = next_obs_bytes
        self._last_dones = dones.tobytes()

    def _start_writing(self) -> VectorWriter:
        """Create or open the store for writing, after going back to the checkpoint if one was loaded."""
        self.close()
        if loaded := self._checkpoint:
            self._restore_checkpoint(loaded)
        capacity = self._capacity_to_ask_for()
        self.close()
        buffer = ReplayBuffer(
            self.path, capacity, self._split, schema=self._schema, ends=ENDS, history=self._history or None
        )
        if loaded:
            Internals(buffer).note_resumed_from(loaded.name)
        buffer.attrs.update({checkpoints.RUN_NOTE: secrets.token_hex(8), SIZE_NOTE: self._size})
        writer = buffer.vector_writer(self.n_envs)
        self._buffer = buffer
        self._writer = writer
        self._open_for_writing.add(self)
        return writer

    def _capacity_to_ask_for(self) -> int:
        """The capacity for a new store, or that of the existing one, which must round to this `buffer_size`."""
        existing = self._open()
        capacity = None if existing is None else existing.capacity
        if existing is None or (capacity is None and not existing.stop):
            return self.buffer_size * self.n_envs
        if capacity is None or steps_per_env(capacity, self.n_envs) != self.buffer_size:
            mend = "`resize` it" if capacity is None else "pass that as buffer_size"
            raise SchemaError(
                f"got buffer_size={self._size}, but the store at {self.path} has the capacity {capacity}: {mend} to "
                "resume it, or give another path"
            )
        return capacity

    def reset(self) -> None:
        """Expire every step of the store. If there is no store yet, it does nothing.

        Raises
        ------
        BusyError
            If another process is writing to the store.
        """
        if self._open() is not None:
            self._close_others()
            if self._writer is None:
                self._start_writing()
            assert self._buffer is not None
            self._buffer.clear()

    def close(self) -> None:
        """Flush, end the open episodes, and close the store's files. Any later use opens them again."""
        buffer = self._buffer
        self._buffer = None
        self._writer = None
        self._open_for_writing.discard(self)
        if buffer is not None:
            buffer.close()

    def _close_others(self) -> None:
        """Close the other buffers of this process that write to the same store.

        After `load_replay_buffer`, a model's callbacks still refer to the replaced buffer, which still holds its lock.
        """
        for other in list(self._open_for_writing):
            if other is not self and other.path == self.path:
                other.close()

    # Reading

    def _open(self) -> ReplayBuffer | None:
        """Return the open buffer, after opening one read-only if there is none. It is None if there is no store yet."""
        if self._buffer is None:
            try:
                buffer = ReplayBuffer(self._checkpoint or self.path, schema=self._schema, mode="r")
            except StoreNotFoundError:
                if self._checkpoint:
                    raise StoreNotFoundError(
                        f"this replay buffer was saved as the checkpoint {self._checkpoint}, which is gone, as "
                        f"keep= deletes the older ones. Load a newer pickle; or to go on with the store at "
                        f"{self.path} as it is, load the model without load_replay_buffer"
                    ) from None
                return None
            self._buffer = buffer
            capacity = buffer.capacity
            # A run with another number of environments may have rounded the same size to another capacity.
            if capacity is not None and (self._checkpoint or was_made_for(buffer, self._size)):
                self.buffer_size = steps_per_env(capacity, self.n_envs)
        return self._buffer

    def _live_ids(self) -> range:
        buffer = self._open()
        return range(0) if buffer is None else buffer.ids

    def size(self) -> int:
        """Count the live steps for each environment.

        Returns
        -------
        int
            The number of live steps divided by `n_envs`, rounded down. It is 0 if there is no store yet.
        """
        return len(self._live_ids()) // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether `size()` has reached `buffer_size`. Unlike SB3's, it is read-only."""
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        """The position at which SB3's ring would write next. Unlike SB3's, it is read-only."""
        if not self.full:
            return self.size()
        return self._live_ids().stop // self.n_envs % self.buffer_size

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw the batch that SB3's own buffer would draw from the same steps and the same state of `np.random`.

        Once the store has the label "hidden", it draws evenly from the other steps instead, seeded by `np.random`.

        Parameters
        ----------
        batch_size : int
            The number of rows.
        env : VecNormalize, optional
            Normalizes the observations and the rewards.

        Returns
        -------
        ReplayBufferSamples or DictReplayBufferSamples
            Tensors on `device`. Their `discounts` are None unless `n_steps` is above 1.

        Raises
        ------
        NotEnoughStepsError
            If there are no live steps.
        SchemaError
            If an existing store has other spaces or other encodings.
        """
        while True:
            live = self._live_ids()
            count = len(live)
            if not count:
                raise NotEnoughStepsError(f"cannot sample {batch_size} from {self.path}: it is empty")
            if self._buffer is not None and HIDDEN in self._buffer.labels:
                rng = np.random.default_rng(np.random.randint(1 << 32, size=4, dtype=np.uint32))
                return self._as_samples(self._buffer.sample(batch_size, view=self._view(), rng=rng), env)
            if count % self.n_envs:  # after a change in `n_envs`, or a kill of release 0.1 in the middle of an `add`
                slots = np.random.randint(0, count, size=batch_size)
            else:
                slots = self._draw_slots(np.random.randint(0, count // self.n_envs, size=batch_size))
            try:
                return self._read(slots, live, env)
            except NotLiveError:
                # If the live ids have moved, another process expired a step after the draw, so draw again.
                if self._live_ids() == live:
                    raise

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        """SB3's hook for reading the batch at given positions of its ring."""
        return self._read(self._draw_slots(batch_inds), self._live_ids(), env)

    def _draw_slots(self, positions: Array) -> Array:
        """Draw an environment for each position, as SB3 does, and return the slots.

        A *slot* is a flat index into SB3's ring, whose shape is `(buffer_size, n_envs)`.
        """
        if self.n_envs == 1:  # SB3's draw among one environment leaves the state of `np.random` as it was
            return positions
        slots: Array = positions * self.n_envs + np.random.randint(0, self.n_envs, size=len(positions))
        return slots

    def _read(self, slots: Array, live: range, env: VecNormalize | None) -> Any:
        """Read the steps in `slots` as SB3's samples. It runs for every batch, so it skips arithmetic where it can."""
        size = len(slots)
        if self._buffer is None:
            raise NotEnoughStepsError(f"cannot sample {size} from {self.path}: it is empty")
        ids = slots
        if live.start:
            if len(live) >= self.buffer_size * self.n_envs:  # in a full ring, a step's slot is its id modulo the size
                ids = (slots - live.start) % len(live)
            ids = ids + live.start
        return self._as_samples(self._buffer.get(ids, view=self._view()), env)

    def _view(self) -> ReturnSteps | None:
        return None if self.n_steps == 1 else ReturnSteps(self.n_steps)

    def _as_samples(self, batch: Batch, env: VecNormalize | None) -> Any:
        size = len(batch.ids)
        rewards = self._normalize_reward(batch["reward"].reshape(size, -1), env)
        discounts = None
        if batch.valid is not None:
            assert self.gamma is not None
            rewards, discounts = sum_rewards(rewards, batch.valid, self.gamma)
        dones = batch["terminated"] if self.handle_timeout_termination else batch["terminated"] | batch["truncated"]
        samples_type: Any = ReplayBufferSamples if self._keys is None else DictReplayBufferSamples
        return samples_type(
            self._as_observations(batch["obs"], size, env),
            self._as_tensor(batch["action"].reshape(size, -1)),
            self._as_observations(batch["next_obs"], size, env),
            self._as_tensor(dones.astype(np.float32).reshape(size, 1)),
            self._as_tensor(rewards),
            None if discounts is None else self._as_tensor(discounts),
        )

    def _as_observations(self, rows: Any, size: int, env: VecNormalize | None) -> Any:
        """Give stored observations SB3's shapes, normalize them, and make them tensors."""
        shape: Any = self.obs_shape
        if self._keys is None:
            rows = rows.reshape(size, *shape)
            return self._as_tensor(rows if env is None else env.normalize_obs(rows))
        if self._inputs.has_slashes:
            rows = flatten(rows)
        rows = self._normalize_obs({key: rows[key].reshape(size, *shape[key]) for key in self._keys}, env)
        return {key: self._as_tensor(array) for key, array in rows.items()}

    def _as_tensor(self, array: Any) -> torch.Tensor:
        """As SB3's `to_torch`, but without its copy: the arrays of a batch are new already."""
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    # Pickles and copies

    def __getstate__(self) -> dict[str, Any]:
        buffer = self._open()
        checkpoint = self._checkpoint  # a loaded buffer that has not written yet is saved as the same checkpoint
        if buffer is None:
            checkpoint = checkpoints.save_empty(self.path, self.buffer_size * self.n_envs, self._split, self._schema)
        elif checkpoint is None:
            saved = buffer.state_dict(keep=self._keep)
            checkpoint = Path(saved["folder"], saved["name"])
        return {**self._saved_attributes(), "_checkpoint": checkpoint}

    def _saved_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._size = state.get("_size", self.buffer_size * self.n_envs)  # release 0.1 keeps only the rounded size
        replaced = checkpoints.buffer_being_replaced()
        if isinstance(replaced, DiskReplayBuffer):
            self.path = replaced.path
            self._keep = replaced._keep
            self._set_n_envs(replaced.n_envs)
        self._init_unsaved_state()
        self._open()  # so that a missing checkpoint raises now, and not in the middle of training

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        buffer = self._open()
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        vars(duplicate).update(copy.deepcopy(self._saved_attributes(), memo))
        duplicate.path = checkpoints.save_copy(self.path, buffer)
        duplicate._checkpoint = None
        duplicate._init_unsaved_state()
        return duplicate

    def _restore_checkpoint(self, checkpoint: Path) -> None:
        """Make the store a copy of `checkpoint`. If it holds other steps, they are saved in a snapshot first."""
        self._open()  # raises if the checkpoint is gone
        self.close()
        self._close_others()
        warning = checkpoints.restore(self.path, checkpoint)
        self._checkpoint = None
        if warning:
            warn(warning)
