"""Stable-Baselines3: a replay buffer on disk for DQN, SAC, TD3 and DDPG."""

# ruff: noqa: E402 (the check that names the extra comes before the imports that need it)

import os
import secrets
import shutil
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .._util import optional
from .._util.paths import absolute
from ..buffer import ReplayBuffer
from ..errors import BusyError, DamageError, NotEnoughStepsError, NotLiveError, SchemaError, StoreNotFoundError
from ..sampling.steps import Steps
from ..schema.field import Array, Field, declare, spread, whole_number
from ..schema.kinds import kind_of
from ..writer import Writer

optional.require("stable_baselines3", "sb3")

import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["DiskReplayBuffer"]

_RUN = "sb3_run"  # a note that is new for each spell of writing, since ids come again after a return to a checkpoint


class DiskReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` that keeps its steps in the store at `path`, and resumes one that is there.

    `n_steps` and `gamma` ask for n-step returns; the model's own do not reach this class. `schema` gives encodings for
    "obs", "next_obs" or keys such as "obs/image". `split` is the number of steps in a chunk.

    Nothing is created, locked or changed before the first `add`. Pickling takes a snapshot into the folder
    `<path>.checkpoints`, and the loaded buffer has exactly those steps. Its first `add` takes the store back to them;
    if the store has moved on, what it held is kept in that folder too, and a warning says where.
    """

    _writing: ClassVar["weakref.WeakSet[DiskReplayBuffer]"] = weakref.WeakSet()

    def __init__(
        self,
        buffer_size: int,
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
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "got optimize_memory_usage=True, expected False: to store each observation once, "
                'give "obs" and "next_obs" one Field(pool=...) in schema='
            )
        if (gamma is None and whole_number(n_steps, "n_steps") > 1) or not 0 <= (gamma or 0) <= 1:
            raise ValueError(
                f"got n_steps={n_steps} and gamma={gamma}, expected the model's gamma, 0 to 1, in replay_buffer_kwargs"
            )
        self.path = Path(absolute(path))
        # The base classes' constructors would allocate the arrays, and assign `pos` and `full`.
        self.n_envs = whole_number(n_envs, "n_envs")
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.observation_space, self.action_space, self.device = observation_space, action_space, get_device(device)
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.n_steps, self.gamma = whole_number(n_steps, "n_steps"), gamma
        self._keys = tuple(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None
        self._schema = _schema(observation_space, action_space, declare(schema or {}))
        self._shapes = {name: (n_envs, *kind_of(field).shape) for name, field in self._schema.items()}
        self._split = split
        self._checkpoint: Path | None = None  # what a loaded buffer reads, until it first writes
        self._forget()

    def _forget(self) -> None:
        self._store: ReplayBuffer | None = None
        self._writers: list[Writer] = []
        self._expected: list[object] = [None] * self.n_envs  # the bytes of each environment's last `next_obs`

    # Writing

    def add(self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]) -> None:
        """Store a step for each environment. An `obs` that is not the last `next_obs` starts a new episode."""
        rows, keys, expected = self._rows, self._keys, self._expected
        if keys is None:
            obs, next_obs = rows("obs", obs), rows("next_obs", next_obs)
        else:
            obs, next_obs = self._group("obs", obs, keys), self._group("next_obs", next_obs, keys)
        action = rows("action", action)
        rewards, dones = rows("reward", reward).tolist(), rows("terminated", done).tolist()
        if len(infos) != self.n_envs:
            raise SchemaError(f"got {len(infos)} infos, expected {self.n_envs}: one an environment")
        for at, writer in enumerate(self._writers or self._start_writing()):
            if keys is None:
                here, there = obs[at], next_obs[at]
                seen, coming = here.tobytes(), there.tobytes()
            else:
                here, there = {key: obs[key][at] for key in keys}, {key: next_obs[key][at] for key in keys}
                seen, coming = [row.tobytes() for row in here.values()], [row.tobytes() for row in there.values()]
            if expected[at] is not None and seen != expected[at]:
                writer.end_episode()
            ended, timeout = bool(dones[at]), bool(infos[at].get("TimeLimit.truncated"))
            writer.add(
                {
                    "obs": here,
                    "action": action[at],
                    "reward": rewards[at],
                    "next_obs": there,
                    "terminated": ended and not timeout,
                    "truncated": timeout and (ended or self.handle_timeout_termination),
                }
            )
            expected[at] = None if ended else coming

    def _rows(self, name: str, value: Any) -> Array:
        """`value` with a row for each environment. Axes of length 1 may come and go, as they do in SB3."""
        shape, array = self._shapes[name], np.asarray(value)
        if array.shape == shape:
            return array
        if array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise SchemaError(f"field {name!r} got the shape {array.shape}, expected {shape}: a row an environment")
        return array.reshape(shape)

    def _group(self, name: str, value: Any, keys: tuple[str, ...]) -> dict[str, Array]:
        if not isinstance(value, Mapping) or any(key not in value for key in keys):
            got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise SchemaError(f"field {name!r} got {got}, expected a dict with the keys {list(keys)}")
        return {key: self._rows(f"{name}/{key}", value[key]) for key in keys}

    def _start_writing(self) -> list[Writer]:
        self.close()
        if self._checkpoint:
            self._go_back(self._checkpoint)
        # Another number of environments rounds the same `buffer_size` to another capacity, so adopt one that is close.
        capacity, found = self.buffer_size * self.n_envs, self._open()
        if found is not None and found.capacity is not None and found.capacity // self.n_envs == self.buffer_size:
            capacity = found.capacity
        self.close()
        store = ReplayBuffer(self.path, capacity, self._split, schema=self._schema)
        store.attrs[_RUN] = secrets.token_hex(8)
        self._store, self._writers = store, [store.writer() for _ in range(self.n_envs)]
        self._writing.add(self)
        return self._writers

    def reset(self) -> None:
        """Expire every step of the store. No other process may be writing to it."""
        if self._open() is not None:
            self._close_others()
            if not self._writers:
                self._start_writing()
            assert self._store is not None
            self._store.clear()

    def close(self) -> None:
        """Flush, end the open episodes, and let go of the store. A later call opens it again."""
        store, self._store, self._writers = self._store, None, []
        self._writing.discard(self)
        if store is not None:
            store.close()

    def _close_others(self) -> None:
        """A model's callbacks keep the buffer that `load_replay_buffer` replaced alive, and so its lock."""
        for other in list(self._writing):
            if other is not self and other.path == self.path:
                other.close()

    # Reading

    def _open(self) -> ReplayBuffer | None:
        """The handle there is, or else a read-only one. None if there is no store yet."""
        if self._store is None:
            try:
                self._store = ReplayBuffer(self._checkpoint or self.path, schema=self._schema, mode="r")
            except StoreNotFoundError:
                if self._checkpoint:
                    raise StoreNotFoundError(
                        f"this replay buffer was saved as the checkpoint {self._checkpoint}, which is gone; a model "
                        f"that is loaded without load_replay_buffer goes on with the store at {self.path} as it is"
                    ) from None
        return self._store

    def _live(self) -> range:
        return range(0) if (store := self._open()) is None else store.ids

    def size(self) -> int:
        """How many steps there are for each environment."""
        return len(self._live()) // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        """Where SB3's ring would write next."""
        return self._live().stop // self.n_envs % self.buffer_size if self.full else self.size()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """The batch that SB3's own buffer would draw from the same steps and the same state of `np.random`."""
        while True:
            live = self._live()
            if not (count := len(live)):
                raise NotEnoughStepsError(f"cannot sample {batch_size} from {self.path}: it is empty")
            if count % self.n_envs:  # after a kill between two environments, or a change in their number
                slots = np.random.randint(0, count, size=batch_size)
            else:
                slots = self._slots(np.random.randint(0, count // self.n_envs, size=batch_size))
            try:
                return self._read(slots, live, env)
            except NotLiveError:
                if self._live() == live:  # or else another process has expired a step since, so draw again
                    raise

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        return self._read(self._slots(batch_inds), self._live(), env)

    def _slots(self, positions: Array) -> Array:
        if self.n_envs == 1:  # where SB3's draw of an environment takes nothing from the random stream
            return positions
        slots: Array = positions * self.n_envs + np.random.randint(0, self.n_envs, size=len(positions))
        return slots

    def _read(self, slots: Array, live: range, env: VecNormalize | None) -> Any:
        """The batch at `slots`, which are places in SB3's ring of positions by environments."""
        if self._store is None:
            raise NotEnoughStepsError(f"cannot sample {len(slots)} from {self.path}: it is empty")
        if live.start and len(live) >= self.buffer_size * self.n_envs:
            slots = (slots - live.start) % len(live)
        view = None if self.n_steps == 1 else _Ahead(self.n_steps)
        batch, size = self._store.get(slots + live.start if live.start else slots, view=view), len(slots)
        rewards, discounts = self._normalize_reward(batch["reward"].reshape(size, -1), env), None
        if batch.valid is not None:
            # `NStep` would sum before `VecNormalize` clips each reward. This is also SB3's rounding, in float32.
            assert self.gamma is not None
            powers = self.gamma ** np.arange(self.n_steps, dtype=np.float32)
            rewards = (rewards * powers * batch.valid).sum(axis=1, keepdims=True)
            discounts = self._tensor(self.gamma ** batch.valid.sum(axis=1, keepdims=True).astype(np.float32))
        dones = batch["terminated"] if self.handle_timeout_termination else batch["terminated"] | batch["truncated"]
        samples: Any = ReplayBufferSamples if self._keys is None else DictReplayBufferSamples
        return samples(
            self._observations(batch["obs"], size, env),
            self._tensor(batch["action"].reshape(size, -1)),
            self._observations(batch["next_obs"], size, env),
            self._tensor(dones.astype(np.float32).reshape(size, 1)),
            self._tensor(rewards),
            discounts,
        )

    def _observations(self, rows: Any, size: int, env: VecNormalize | None) -> Any:
        shape: Any = self.obs_shape
        if self._keys is None:
            rows = rows.reshape(size, *shape)
            return self._tensor(rows if env is None else env.normalize_obs(rows))
        rows = self._normalize_obs({key: rows[key].reshape(size, *shape[key]) for key in self._keys}, env)
        return {key: self._tensor(array) for key, array in rows.items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        """A batch's arrays are the caller's, so unlike `to_torch` this need not copy them."""
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    # Checkpoints

    def _new_folder(self, kind: str, store: ReplayBuffer | None) -> Path:
        stop = 0 if store is None else store.stop
        return Path(f"{self.path}.checkpoints", f"{kind}-{stop}-{secrets.token_hex(4)}")

    def __getstate__(self) -> dict[str, Any]:
        store, checkpoint = self._open(), self._checkpoint
        if checkpoint is None:
            checkpoint = self._new_folder("saved", store)
            if store is None:
                ReplayBuffer(checkpoint, self.buffer_size * self.n_envs, self._split, schema=self._schema).close()
            else:
                store.snapshot(checkpoint)
        state = {name: value for name, value in vars(self).items() if name not in ("_store", "_writers", "_expected")}
        return {**state, "_checkpoint": checkpoint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()
        self._open()  # a checkpoint that is gone fails the load, and not the training

    def _go_back(self, checkpoint: Path) -> None:
        """Make the store a copy of `checkpoint`, having set aside whatever else it holds."""
        saved, aside = self._open(), None
        assert saved is not None
        wanted = saved.ids, saved.attrs.get(_RUN)
        self.close()
        self._close_others()
        with ReplayBuffer(self.path) as store:
            if (found := store.ids, store.attrs.get(_RUN)) != wanted or not found:
                if found:
                    store.snapshot(aside := self._new_folder("replaced", store), verify=False)
                try:
                    store.restore(checkpoint)
                except (BusyError, DamageError):
                    if aside:  # the store is as it was
                        shutil.rmtree(aside)
                    raise
        self._checkpoint = None
        if aside:
            warnings.warn(
                f"the store at {self.path} had moved on to the ids {found}, and is now back at the loaded checkpoint, "
                f"{wanted[0]}. What it held is kept at {aside}",
                stacklevel=4,
            )


@dataclass(frozen=True)
class _Ahead:
    """A view of up to `n` steps: each one's reward, the first one's `obs` and `action`, and the rest from the last."""

    n: int

    def read(self, steps: Steps, ids: Array, fields: tuple[str, ...]) -> tuple[dict[str, Array], dict[str, Array]]:
        chains = steps.follow(ids, self.n)
        valid, chains = chains >= 0, np.maximum.accumulate(chains, axis=1)
        rows = steps.read(ids, ("obs", "action")) | steps.read(chains, ("reward",))
        return rows | steps.read(chains[:, -1].copy(), ("next_obs", "terminated", "truncated")), {"valid": valid}


def _schema(observations: spaces.Space[Any], actions: spaces.Space[Any], given: dict[str, Field]) -> dict[str, Field]:
    """The shapes and dtypes of the spaces, with the encodings that were `given`."""
    parts = {"": observations}
    if isinstance(observations, spaces.Dict):
        parts = {f"/{key}": space for key, space in observations.spaces.items()}
    fields = {name + key: Field(one.shape, one.dtype) for name in ("obs", "next_obs") for key, one in parts.items()}
    fields["action"] = Field(actions.shape, np.float32 if actions.dtype == np.float64 else actions.dtype)
    fields.update(reward=Field((), np.float32), terminated=Field((), bool), truncated=Field((), bool))
    for name, field in spread(given, fields).items():
        if (plain := fields.get(name)) is None:
            raise SchemaError(f"the schema has the field {name!r}, expected one of {list(fields)}")
        if field.shape not in (None, plain.shape) or (field.dtype is not None and field.dtype != plain.dtype):
            raise SchemaError(f"the schema has {field} for {name!r}, expected the shape and dtype of {plain}")
        fields[name] = replace(field, shape=plain.shape, dtype=plain.dtype)
    return fields
