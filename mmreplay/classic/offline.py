"""A ring buffer for Q-learning and SARSA, which can be filled from a file of recorded steps."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.arguments import step_count, whole_number
from .._util.arrays import Array
from .._util.optional import require
from .._util.paths import AnyPath
from ..batch import Batch
from ..errors import NotEnoughStepsError, NotLiveError
from ..internals import Internals
from ..schema.field import Field
from ..schema.kinds import kind_of
from ..schema.values import as_ids
from ._adapter import Adapter
from ._contents import id_offset
from ._old import OFFLINE_KEYS, read_offline, storing_steps_of
from ._seeds import rng_from_numpy
from ._shapes import with_shape

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

_SARSA_FIELDS = ("obs", "action", "reward", "next_obs", "next_action", "done")
_Q_LEARNING_FIELDS = tuple(name for name in _SARSA_FIELDS if name != "next_action")


def _as_tensors(batch: Batch, fields: tuple[str, ...] = _SARSA_FIELDS) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(batch[name]) for name in fields)


class ReplayBuffer(Adapter):
    """A ring buffer of steps with flat states and discrete actions, which may include the next action.

    Batches are torch tensors: float32 for states and rewards, int64 for actions, and bool for `terminal`. Random draws
    follow `np.random.seed`.

    Parameters
    ----------
    max_size : int
        How many of the newest steps to keep.
    input_shape : int
        The number of elements in a state.
    n_actions : int
        Not used. The original class takes it.
    offline : bool
        Whether to call `load_mem` at once. It is not called if the store has had steps before.
    dir : str or path, optional
        The .npy file that `load_mem` reads. It holds one dict of arrays with a row for each step: "state", "action",
        "reward", "nstate", "naction" and "done".
    uniform : bool
        Whether to take all the file's next actions as 0. It then needs no "naction".
    path : str or path, optional
        The store's folder. A store that is already there is resumed. By default it is a temporary folder on a disk,
        which is removed at exit.
    trust : bool
        Whether the file may hold any object, and so run code. Otherwise it may hold only plain containers, datetimes
        and numpy's arrays and scalars.

    Attributes
    ----------
    store : mmreplay.ReplayBuffer
        The buffer that holds the steps.

    Raises
    ------
    SchemaError
        If the store at `path` was not written through this interface, or has another capacity or size of state.
    ValueError
        If `max_size` or `input_shape` is less than 1, or the file is to be loaded and `dir` is None.
    FileNotFoundError, DatasetError
        If the file is to be loaded and cannot be, as in `load_mem`.
    """

    _interface = "offline"

    def __init__(
        self,
        max_size: int,
        input_shape: int,
        n_actions: int,
        offline: bool = False,
        dir: AnyPath | None = None,
        uniform: bool = False,
        *,
        path: AnyPath | None = None,
        trust: bool = False,
    ) -> None:
        state = Field(whole_number(input_shape, "input_shape"), np.float32)
        action = Field((), np.int64)
        schema = {
            "obs": state,
            "action": action,
            "reward": Field((), np.float32),
            "next_obs": state,
            "next_action": action,
            "done": Field((), bool),
        }
        self._file = None if dir is None else Path(dir).expanduser().absolute()
        self._uniform = uniform
        self._trust = trust
        super().__init__(path, step_count(max_size, "max_size"), schema)
        if offline and not self.store.stop:
            try:
                self.load_mem()
            except BaseException:
                # The traceback would keep the buffer open, and a second attempt to load would find the store busy.
                self.store.close()
                raise

    def load_mem(self, *, trust: bool = False) -> None:
        """Replace the steps by those of the file `dir`, of which the last `max_size` are kept.

        A failed load changes nothing.

        Parameters
        ----------
        trust : bool
            Whether the file may hold any object, and so run code. It also may if the constructor got `trust=True`.

        Raises
        ------
        ValueError
            If the constructor was given no `dir`.
        FileNotFoundError
            If the file does not exist.
        DatasetError
            If the file is damaged, needs `trust`, lacks an array, or has values that do not fit.
        BusyError
            If another buffer has the store open for writing.
        """
        if self._file is None:
            raise ValueError("got dir=None, expected the .npy file to load")
        keys = OFFLINE_KEYS if self._uniform else (*OFFLINE_KEYS, "naction")
        saved = read_offline(self._file, trust or self._trust, keys)
        steps = {name: saved[key] for name, key in zip(_Q_LEARNING_FIELDS, OFFLINE_KEYS, strict=True)}
        steps["next_action"] = np.zeros(len(saved["done"]), np.int64) if self._uniform else saved["naction"]
        steps["done"] = saved["done"] != 0
        with storing_steps_of(self._file):
            self._replace_rows(steps)

    def store_transition(self, state: Any, action: Any, reward: Any, state_: Any, done: Any) -> None:
        """Store one step, with 0 as its next action.

        Parameters
        ----------
        state : array_like
            `input_shape` numbers.
        action : int
            The action.
        reward : float
            The reward.
        state_ : array_like
            The next state.
        done : bool or number
            Any value but 0 ends the episode.

        Raises
        ------
        SchemaError
            If a value does not fit its shape or its dtype. Nothing is stored.
        """
        self.store_transition_withnewaction(state, action, reward, state_, 0, done)

    def store_transition_withnewaction(
        self, state: Any, action: Any, reward: Any, state_: Any, action_: Any, done: Any
    ) -> None:
        """Store one step with its next action.

        Parameters
        ----------
        state : array_like
            `input_shape` numbers.
        action : int
            The action.
        reward : float
            The reward.
        state_ : array_like
            The next state.
        action_ : int
            The action taken in the next state.
        done : bool or number
            Any value but 0 ends the episode.

        Raises
        ------
        SchemaError
            If a value does not fit its shape or its dtype. Nothing is stored.
        """
        given = zip(_SARSA_FIELDS, (state, action, reward, state_, action_, done), strict=True)
        step = {name: with_shape(name, value, kind_of(self._schema[name]).shape) for name, value in given}
        self.store.add({**step, "done": bool(step["done"])})

    def sample_buffer(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        """Draw steps without replacement.

        Parameters
        ----------
        batch_size : int
            The number of steps.

        Returns
        -------
        states, actions, rewards, states_, terminal : torch.Tensor
            Each has a row for each step.

        Raises
        ------
        NotEnoughStepsError
            If fewer than `batch_size` steps are live.
        """
        batch = self.store.sample(batch_size, replace=False, fields=_Q_LEARNING_FIELDS, rng=rng_from_numpy())
        return _as_tensors(batch, _Q_LEARNING_FIELDS)

    def sample_buffer_nextaction(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        """Draw steps without replacement, and include their next actions.

        Parameters
        ----------
        batch_size : int
            The number of steps.

        Returns
        -------
        states, actions, rewards, states_, actions_, terminal : torch.Tensor
            Each has a row for each step.

        Raises
        ------
        NotEnoughStepsError
            If fewer than `batch_size` steps are live.
        """
        return _as_tensors(self.store.sample(batch_size, replace=False, rng=rng_from_numpy()))

    def sample_buffer_nextaction_givenindex(
        self, batch_size: int, itr: int, shuffle_index: Any
    ) -> tuple[torch.Tensor, ...]:
        """Read the steps in the slots `shuffle_index[itr * batch_size : (itr + 1) * batch_size]`.

        Parameters
        ----------
        batch_size : int
            The number of steps. The batch is shorter if `shuffle_index` ends first.
        itr : int
            The number of the batch, counted from 0.
        shuffle_index : sequence of int
            Slots of the ring. The step that was stored `n`-th, counted from 0, is in slot `n % mem_size`.

        Returns
        -------
        states, actions, rewards, states_, actions_, terminal : torch.Tensor
            Each has a row for each step.

        Raises
        ------
        NotLiveError
            If one of the slots holds no step.
        """
        first = whole_number(batch_size, "batch_size") * whole_number(itr, "itr", 0)
        slots = as_ids(shuffle_index[first : first + batch_size])
        live = self.store.ids
        unused = (slots < 0) | (slots >= len(live))
        if unused.any():
            raise NotLiveError(f"shuffle_index has the slot {slots[unused][0]}, expected one of the {len(live)} in use")
        ids = live.start + (slots - live.start - id_offset(self.store)) % self.mem_size
        return self._read_ids(ids)

    def sample_buffer_nextaction_consequtive(self, sequence_size: int) -> tuple[torch.Tensor, ...]:
        """Draw a run of consecutive steps from a random start. It may cross the ends of episodes.

        Parameters
        ----------
        sequence_size : int
            The number of steps. If fewer are live, all of them are returned.

        Returns
        -------
        states, actions, rewards, states_, actions_, terminal : torch.Tensor
            Each has a row for each step, oldest first.

        Raises
        ------
        NotEnoughStepsError
            If the buffer is empty.
        """
        return self.sample_buffer_nextaction_consequtive_chunk(sequence_size)

    def sample_buffer_nextaction_consequtive_chunk(
        self, sequence_size: int, chunk_num: int = 1
    ) -> tuple[torch.Tensor, ...]:
        """Divide the live steps into equal parts, and draw a run of consecutive steps from each.

        If they do not divide evenly, the newest few are in no part.

        Parameters
        ----------
        sequence_size : int
            The number of steps in all. Each run has `sequence_size // chunk_num`, or its whole part if that is shorter.
        chunk_num : int
            The number of parts.

        Returns
        -------
        states, actions, rewards, states_, actions_, terminal : torch.Tensor
            Each has a row for each step, oldest first.

        Raises
        ------
        ValueError
            If `chunk_num` is less than 1, or more than `sequence_size`.
        NotEnoughStepsError
            If fewer than `chunk_num` steps are live.
        """
        whole_number(sequence_size, "sequence_size", least=whole_number(chunk_num, "chunk_num"))
        live = self.store.ids
        part_length = len(live) // chunk_num
        if not part_length:
            raise NotEnoughStepsError(f"cannot take {chunk_num} runs from {self.store.path}: it has {len(live)} steps")
        run_length = min(part_length, sequence_size // chunk_num)
        offsets = rng_from_numpy().integers(part_length - run_length + 1, size=chunk_num)
        starts = live.start + part_length * np.arange(chunk_num) + offsets
        ids = starts[:, None] + np.arange(run_length)
        return self._read_ids(ids.ravel())

    def _read_ids(self, ids: Array) -> tuple[torch.Tensor, ...]:
        batch = self.store.get(ids)
        Internals(self.store).warn_of_hidden(ids, type(self).__name__)
        return _as_tensors(batch)

    @property
    def mem_size(self) -> int:
        """The most steps that can be live."""
        return self._slot_count()

    @property
    def mem_cntr(self) -> int:
        """How many steps were ever stored. `load_mem` sets it to the number of steps in the file."""
        return self._push_count()
