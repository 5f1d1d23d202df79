"""A ring buffer of flat float32 steps, which are pushed and sampled as torch tensors."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.arguments import step_count, whole_number
from .._util.optional import require
from .._util.paths import AnyPath
from ..schema.field import Field
from ._adapter import Adapter, is_checkpoint
from ._old import TENSOR_FILES, read_tensor, storing_steps_of
from ._seeds import rng_from_random
from ._shapes import with_shape

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

_FIELDS = ("obs", "action", "reward", "next_obs", "mask")


class EfficientReplayMemory(Adapter):
    """A ring buffer of steps `(state, action, reward, next_state, mask)`, which are stored as float32.

    Parameters
    ----------
    capacity : int
        How many of the newest steps to keep.
    state_size : int
        The number of elements in a state.
    action_size : int
        The number of elements in an action.
    path : str or path, optional
        The store's folder. A store that is already there is resumed. By default it is a temporary folder on a disk,
        which is removed at exit.

    Attributes
    ----------
    store : mmreplay.ReplayBuffer
        The buffer that holds the steps.

    Raises
    ------
    SchemaError
        If the store at `path` was not written through this interface, or has another capacity or other sizes.
    ValueError
        If `capacity` or a size is less than 1.
    """

    _interface = "tensor"

    def __init__(self, capacity: int, state_size: int, action_size: int, *, path: AnyPath | None = None) -> None:
        state_shape = (whole_number(state_size, "state_size"),)
        action_shape = (whole_number(action_size, "action_size"),)
        self._shapes = dict(zip(_FIELDS, (state_shape, action_shape, (), state_shape, ()), strict=True))
        schema = {name: Field(shape, np.float32) for name, shape in self._shapes.items()}
        super().__init__(path, step_count(capacity, "capacity"), {**schema, "done": Field((), bool)})

    def __len__(self) -> int:
        """The number of live steps."""
        return len(self.store)

    def push(self, state: Any, action: Any, reward: Any, next_state: Any, mask: Any) -> None:
        """Store one step. Each value may be a tensor, an array or a number, and may have extra axes of length 1.

        Parameters
        ----------
        state : array_like
            `state_size` numbers.
        action : array_like
            `action_size` numbers.
        reward : array_like
            One number.
        next_state : array_like
            `state_size` numbers.
        mask : array_like
            One number. A mask of 0 ends the episode.

        Raises
        ------
        SchemaError
            If a value is not numeric, or has another shape. Nothing is stored.
        """
        given = zip(self._shapes.items(), (state, action, reward, next_state, mask), strict=True)
        step = {name: with_shape(name, value, shape) for (name, shape), value in given}
        self.store.add(step, done=bool(step["mask"] == 0))

    def sample(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        """Draw steps with replacement. The draw follows `random.seed`.

        Parameters
        ----------
        batch_size : int
            The number of steps.

        Returns
        -------
        state, action, reward, next_state, mask : torch.Tensor
            Each is float32 with two axes, and has a row for each step. `reward` and `mask` have one column.

        Raises
        ------
        NotEnoughStepsError
            If the buffer is empty.
        """
        batch = self.store.sample(batch_size, fields=_FIELDS, rng=rng_from_random())
        return tuple(torch.from_numpy(batch[name].reshape(batch_size, -1)) for name in _FIELDS)

    def save_memory(self, name: AnyPath) -> None:
        """Save a checkpoint. An earlier checkpoint of that name is replaced.

        Parameters
        ----------
        name : str or path
            The checkpoint's folder.

        Raises
        ------
        NotAStoreError
            If the path holds something other than a store.
        DamageError
            If the steps to be saved are damaged.
        """
        self.store.snapshot(name, overwrite=True)

    def load_memory(self, name: AnyPath, *, trust: bool = False) -> None:
        """Replace the steps by saved ones. A failed load changes nothing.

        It reads the checkpoint `name`. If there is none, it reads the files `*_imitations.dat` that the original class
        saved in the working folder. If there are none of those either, it prints a message and changes nothing. The
        memory keeps its own capacity, and takes the newest steps that fit.

        Parameters
        ----------
        name : str or path
            The checkpoint's folder.
        trust : bool
            Whether the original class's files may hold any object, and so run code. Otherwise they may hold only plain
            containers, datetimes and numpy's arrays and scalars.

        Raises
        ------
        DatasetError
            If one of the files is missing or damaged, needs `trust`, or has rows of another size.
        SchemaError
            If the checkpoint was not written through this interface, or has other sizes.
        DamageError
            If the checkpoint is damaged.
        BusyError
            If another buffer has the store open for writing.
        """
        if is_checkpoint(name):
            self._restore(name)
            return
        folder = Path.cwd()
        if not any((folder / file).exists() for file in TENSOR_FILES.values()):
            print(f"No memory to load: there is no checkpoint {name}, and no *_imitations.dat in {folder}")
            return
        steps = dict(zip(_FIELDS, read_tensor(folder, trust).values(), strict=True))
        with storing_steps_of(folder / "*_imitations.dat"):
            self._replace_rows({**steps, "done": steps["mask"] == 0})

    @property
    def max_capacity(self) -> int:
        """The most steps that can be live."""
        return self._slot_count()

    @property
    def current_capacity(self) -> int:
        """The number of live steps."""
        return len(self.store)

    @property
    def position(self) -> int:
        """The slot of the ring that holds the newest step, or -1 before the first step."""
        pushes = self._push_count()
        return (pushes - 1) % self.max_capacity if pushes else -1
