"""A ring of steps whose states are dicts."""

import os
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._util.paths import local_text
from ..errors import DatasetError, NotEnoughStepsError, SchemaError
from ..schema.field import Array, Field
from ._base import AnyPath, global_rng, is_checkpoint, numbers, shaped
from ._forms import Form
from ._loose import Loose
from ._old import read_keyed


def _state(name: str, state: Any, keys: list[Any]) -> dict[Any, Any]:
    if not isinstance(state, Mapping):
        raise SchemaError(f"{name} got {state!r:.60}, expected a dict")
    if missing := [key for key in keys if key not in state]:
        raise SchemaError(f"{name} lacks {missing}: got the keys {list(state)}, expected {keys}")
    return {key: state[key] for key in keys}


def _step(keys: list[Any], flag: tuple[int, ...], state: Any, action: Any, after: Any, done: Any) -> dict[str, Any]:
    states = {"obs": _state("prev_state", state, keys), "next_obs": _state("current_state", after, keys)}
    return {**states, "action": action, "done": shaped("done", done, flag)}


def _flag_shape(done: Any) -> tuple[int, ...]:
    return (1,) if numbers("done", done).shape == (1,) else ()


class ReplayBuffer(Loose):
    """The newest `capacity` steps, or all. With `path`, they live there and resume; otherwise in a temporary folder.

    Batches follow `seed` if it is given, and otherwise `random.seed`.
    """

    _interface = "keyed"

    def __init__(
        self,
        capacity: int | None = None,
        seed: int | None = None,
        chkpt_dir: AnyPath | None = None,
        *,
        path: AnyPath | None = None,
    ) -> None:
        self._rng = None
        if seed is not None:
            seed = int(seed) if isinstance(seed, np.integer) else seed
            self._rng = np.random.default_rng(random.Random(seed).getrandbits(128))
        self._folder = None if chkpt_dir is None else Path(local_text(chkpt_dir)).expanduser()
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
        self._ignored: set[Any] = set()
        super().__init__(path, capacity, {"done": Field(mutable=True)})

    def push(
        self, prev_state: Mapping[Any, Any], prev_action: Any, current_state: Mapping[Any, Any], done: Any
    ) -> None:
        """Add a step. Of both states, it keeps the keys of the first `current_state`, less the ignored ones."""
        if (form := self._form()) is None:
            given = current_state if isinstance(current_state, Mapping) else ()
            keys, flag = [key for key in given if key not in self._ignored], _flag_shape(done)
        else:
            parts: dict[str, Form] = dict(form.parts)
            keys, flag = [key for key, _ in parts["next_obs"].parts], parts["done"].shape
        self._push(_step(keys, flag, prev_state, prev_action, current_state, done))

    def set_ignore(self, ignore_set: Iterable[Any]) -> None:
        """Name the keys not to store. After the first push, this has no effect."""
        if not self.store.stop:
            self._ignored = {ignore_set} if isinstance(ignore_set, str) else set(ignore_set)

    def sample(self, batch_size: int) -> tuple[Array, Array, Array, Array]:
        """Distinct steps: states as object arrays of dicts, and actions stacked, or as an object array if ragged."""
        rows = self._sample(batch_size, self._rng or global_rng())
        state, after = (np.fromiter(rows.values(name), object) for name in ("obs", "next_obs"))
        return state, rows.stacked("action"), after, rows.stacked("done")

    def terminate(self) -> None:
        """Set `done` on the newest step, and end its episode."""
        if not (ids := self.store.ids):
            raise NotEnoughStepsError(f"cannot terminate the newest step of {self.store.path}: it is empty")
        self.store.update(ids[-1], done=1)
        self.store.end_episode()

    def reset(self) -> None:
        """Forget all steps, and the kept and the ignored keys."""
        self._adopt([], self.capacity, 0)
        self._ignored = set()

    def _checkpoint(self, num: object) -> Path:
        if self._folder is None:
            raise ValueError("got chkpt_dir=None, expected a folder for the checkpoints")
        return self._folder / f"memory_{num}"

    def save(self, num: int | str) -> None:
        """Make the folder `memory_{num}` a checkpoint. An old file of that name becomes `memory_{num}.old`."""
        if not (target := self._checkpoint(num)).is_file():
            return self.store.snapshot(target, overwrite=True)
        self.store.snapshot(staged := f"{target}.new", overwrite=True)
        os.replace(target, f"{target}.old")
        os.rename(staged, target)

    def load(self, num: int | str, *, trust: bool = False) -> None:
        """Return to the checkpoint or the old file `memory_{num}`. `trust` lets an old file run code."""
        if is_checkpoint(source := self._checkpoint(num)):
            return self._restore(source)
        ring = read_keyed(source, trust)
        try:
            keys, flag = (list(ring.steps[0][2]), _flag_shape(ring.steps[0][3])) if ring.steps else ([], ())
            self._adopt([_step(keys, flag, *step) for step in ring.steps], ring.capacity, ring.pushes)
        except SchemaError as error:
            raise DatasetError(f"cannot load {source}: {error}") from None

    @property
    def capacity(self) -> int | None:
        return self.store.capacity

    @property
    def position(self) -> int:
        """The ring slot of the next step."""
        return self._pushes() % capacity if (capacity := self.capacity) else self._pushes()
