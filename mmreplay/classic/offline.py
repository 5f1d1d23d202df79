"""A ring for Q-learning and SARSA, which may start from a file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.optional import require
from ..batch import Batch
from ..errors import DatasetError, NotEnoughStepsError, NotLiveError, SchemaError
from ..schema.field import Field, whole_number
from ..schema.kinds import kind_of
from ..schema.values import as_ids
from ._base import Adapter, AnyPath, shaped
from ._old import OFFLINE_KEYS, read_offline

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

_SARSA = ("obs", "action", "reward", "next_obs", "next_action", "done")
_PLAIN = tuple(name for name in _SARSA if name != "next_action")


def _rng() -> np.random.Generator:
    return np.random.default_rng(np.random.randint(1 << 32, size=4, dtype=np.uint32))


def _tensors(batch: Batch, fields: tuple[str, ...] = _SARSA) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(batch[name]) for name in fields)


class ReplayBuffer(Adapter):
    """The newest `max_size` steps. With `path`, they live there and resume; otherwise in a temporary folder.

    With `offline`, a new buffer starts from the file `dir`, and `trust` lets that file run code. With `uniform`, the
    file needs no next actions, and they are 0. Batches follow `np.random.seed`.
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
        state, action = Field(whole_number(input_shape, "input_shape"), np.float32), Field((), np.int64)
        fields = (state, action, Field((), np.float32), state, action, Field((), bool))
        self._file = None if dir is None else Path(dir).expanduser().absolute()
        self._uniform, self._trust = uniform, trust
        super().__init__(path, whole_number(max_size, "max_size"), dict(zip(_SARSA, fields, strict=True)))
        if offline and not self.store.stop:
            try:
                self.load_mem()
            except BaseException:
                self.store.close()  # or the traceback would keep it open, and a second try could not load
                raise

    def load_mem(self, *, trust: bool = False) -> None:
        """Return to the contents of the file `dir`."""
        if self._file is None:
            raise ValueError("got dir=None, expected the .npy file to load")
        keys = OFFLINE_KEYS if self._uniform else (*OFFLINE_KEYS, "naction")
        old = read_offline(self._file, trust or self._trust, keys)
        steps = {name: old[key] for name, key in zip(_PLAIN, OFFLINE_KEYS, strict=True)}
        steps["next_action"] = np.zeros(len(old["done"]), np.int64) if self._uniform else old["naction"]
        try:
            with self._replacing(self.mem_size) as new:
                new.extend({**steps, "done": old["done"] != 0})
        except SchemaError as error:
            raise DatasetError(f"cannot load {self._file}: {error}") from None

    def store_transition(self, state: Any, action: Any, reward: Any, state_: Any, done: Any) -> None:
        """Add a step whose next action is 0."""
        self.store_transition_withnewaction(state, action, reward, state_, 0, done)

    def store_transition_withnewaction(
        self, state: Any, action: Any, reward: Any, state_: Any, action_: Any, done: Any
    ) -> None:
        """Add a step with its next action."""
        given = zip(_SARSA, (state, action, reward, state_, action_, done), strict=True)
        step = {name: shaped(name, value, kind_of(self._schema[name]).shape) for name, value in given}
        self.store.add({**step, "done": bool(step["done"])})

    def sample_buffer(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        """Distinct steps: `(states, actions, rewards, states_, terminal)`."""
        return _tensors(self.store.sample(batch_size, replace=False, fields=_PLAIN, rng=_rng()), _PLAIN)

    def sample_buffer_nextaction(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        """Distinct steps: `(states, actions, rewards, states_, actions_, terminal)`, as the methods below return."""
        return _tensors(self.store.sample(batch_size, replace=False, rng=_rng()))

    def sample_buffer_nextaction_givenindex(
        self, batch_size: int, itr: int, shuffle_index: Any
    ) -> tuple[torch.Tensor, ...]:
        """The steps in the ring slots of the `itr`-th batch of `shuffle_index`. The last batch may be short."""
        first = whole_number(batch_size, "batch_size") * whole_number(itr, "itr", 0)
        slots, live = as_ids(shuffle_index[first : first + batch_size]), self.store.ids
        if (unused := (slots < 0) | (slots >= len(live))).any():
            raise NotLiveError(f"shuffle_index has the slot {slots[unused][0]}, expected one of the {len(live)} in use")
        return _tensors(self.store.get(live.start + (slots - live.start) % self.mem_size))

    def sample_buffer_nextaction_consequtive(self, sequence_size: int) -> tuple[torch.Tensor, ...]:
        """A run of consecutive steps from a random start, across episodes; or all steps, if there are fewer."""
        return self.sample_buffer_nextaction_consequtive_chunk(sequence_size)

    def sample_buffer_nextaction_consequtive_chunk(
        self, sequence_size: int, chunk_num: int = 1
    ) -> tuple[torch.Tensor, ...]:
        """A run of `sequence_size // chunk_num` from each of `chunk_num` equal parts; all of a part that is shorter."""
        whole_number(sequence_size, "sequence_size", whole_number(chunk_num, "chunk_num"))
        live = self.store.ids
        if not (part := len(live) // chunk_num):
            raise NotEnoughStepsError(f"cannot take {chunk_num} runs from {self.store.path}: it has {len(live)} steps")
        run = min(part, sequence_size // chunk_num)
        starts = live.start + part * np.arange(chunk_num) + _rng().integers(part - run + 1, size=chunk_num)
        return _tensors(self.store.get((starts[:, None] + np.arange(run)).ravel()))

    @property
    def mem_size(self) -> int:
        return self.store.capacity or 0

    @property
    def mem_cntr(self) -> int:
        """How many steps were ever stored."""
        return self.store.stop
