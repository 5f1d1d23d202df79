"""A ring of flat float32 steps, given and sampled as torch tensors."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.optional import require
from ..errors import DatasetError, SchemaError
from ..schema.field import Field, whole_number
from ._base import Adapter, AnyPath, global_rng, is_checkpoint, shaped
from ._old import TENSOR_FILES, read_tensor

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

_FIELDS = ("obs", "action", "reward", "next_obs", "mask")


class EfficientReplayMemory(Adapter):
    """The newest `capacity` steps. With `path`, they live there and resume; otherwise in a temporary folder."""

    _interface = "tensor"

    def __init__(self, capacity: int, state_size: int, action_size: int, *, path: AnyPath | None = None) -> None:
        state, action = (whole_number(state_size, "state_size"),), (whole_number(action_size, "action_size"),)
        self._shapes = dict(zip(_FIELDS, (state, action, (), state, ()), strict=True))
        schema = {name: Field(shape, np.float32) for name, shape in self._shapes.items()}
        super().__init__(path, whole_number(capacity, "capacity"), {**schema, "done": Field((), bool)})

    def __len__(self) -> int:
        return len(self.store)

    def push(self, state: Any, action: Any, reward: Any, next_state: Any, mask: Any) -> None:
        """Add a step of tensors or numbers. A `mask` of 0 ends the episode."""
        given = zip(self._shapes.items(), (state, action, reward, next_state, mask), strict=True)
        step = {name: shaped(name, value, shape) for (name, shape), value in given}
        self.store.add(step, done=bool(step["mask"] == 0))

    def sample(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        """Steps with repeats, as five float32 tensors of two axes. Follows `random.seed`."""
        batch = self.store.sample(batch_size, fields=_FIELDS, rng=global_rng())
        return tuple(torch.from_numpy(batch[name].reshape(batch_size, -1)) for name in _FIELDS)

    def save_memory(self, name: AnyPath) -> None:
        """Make the folder `name` a checkpoint."""
        self.store.snapshot(name, overwrite=True)

    def load_memory(self, name: AnyPath, *, trust: bool = False) -> None:
        """Return to the checkpoint `name` or, with none, to the old files in the working folder.

        With neither, it says so and changes nothing. `trust` lets the old files run code.
        """
        if is_checkpoint(name):
            return self._restore(name)
        folder = Path.cwd()
        if not any((folder / file).exists() for file in TENSOR_FILES.values()):
            print(f"No memory to load: there is no checkpoint {name}, and no *_imitations.dat in {folder}")
            return
        old = read_tensor(folder, trust).values()
        try:
            with self._replacing(self.max_capacity) as new:
                steps = dict(zip(_FIELDS, old, strict=True))
                new.extend(steps, done=steps["mask"] == 0)
        except SchemaError as error:
            raise DatasetError(f"cannot load {folder}/*_imitations.dat: {error}") from None

    @property
    def max_capacity(self) -> int:
        return self.store.capacity or 0

    @property
    def current_capacity(self) -> int:
        return len(self.store)

    @property
    def position(self) -> int:
        """The ring slot of the newest step, or -1 when there is none."""
        return (stop - 1) % self.max_capacity if (stop := self.store.stop) else -1
