"""A ring buffer of steps whose states are dicts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.paths import AnyPath, local_text
from ..errors import NotEnoughStepsError, SchemaError
from ..schema.field import Field
from ._adapter import is_checkpoint
from ._flags import ENDED
from ._forms import Form
from ._old import read_keyed, storing_steps_of
from ._seeds import own_seeds
from ._shapes import as_numbers, with_shape
from ._widening import WideningAdapter


def _pick_keys(name: str, state: Any, keys: list[Any]) -> dict[Any, Any]:
    if not isinstance(state, Mapping):
        raise SchemaError(f"{name} got {state!r:.60}, expected a dict")
    if missing := [key for key in keys if key not in state]:
        raise SchemaError(f"{name} lacks {missing}: got the keys {list(state)}, expected {keys}")
    return {key: state[key] for key in keys}


def _make_step(
    keys: list[Any], done_shape: tuple[int, ...], state: Any, action: Any, next_state: Any, done: Any
) -> dict[str, Any]:
    return {
        "obs": _pick_keys("prev_state", state, keys),
        "next_obs": _pick_keys("current_state", next_state, keys),
        "action": action,
        "done": with_shape("done", done, done_shape),
    }


def _done_shape(done: Any) -> tuple[int, ...]:
    """The shape in which to store `done`, given that of the first step."""
    first = as_numbers("done", done)
    return first.shape if first.size > 1 or first.ndim == 1 else ()


def _convert_old_steps(old_steps: list[Any]) -> list[dict[str, Any]]:
    if not old_steps:
        return []
    _, _, first_next_state, first_done = old_steps[0]
    keys = list(first_next_state)
    done_shape = _done_shape(first_done)
    return [_make_step(keys, done_shape, *step) for step in old_steps]


class ReplayBuffer(WideningAdapter):
    """A ring buffer of steps whose states are dicts, and whose values may change type from one step to the next.

    Parameters
    ----------
    capacity : int, optional
        How many of the newest steps to keep. By default a new store keeps all, and a resumed one its own capacity.
    seed : int, optional
        Seeds the buffer's own random stream, and leaves the global one alone. By default, batches follow `random.seed`.
    chkpt_dir : str or path, optional
        The folder that `save` and `load` use. It is created if it does not exist.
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
        If the store at `path` was not written through this interface, or has another capacity.
    ValueError
        If `capacity` is less than 1.
    """

    _interface = "keyed"
    _loads_capacity = True

    def __init__(
        self,
        capacity: int | None = None,
        seed: int | None = None,
        chkpt_dir: AnyPath | None = None,
        *,
        path: AnyPath | None = None,
    ) -> None:
        self._seeds = own_seeds(seed)
        self._folder = None if chkpt_dir is None else Path(local_text(chkpt_dir)).expanduser()
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
        self._ignored: set[Any] = set()
        super().__init__(path, capacity, {"done": Field(mutable=True)})  # `terminate` changes it

    def push(
        self, prev_state: Mapping[Any, Any], prev_action: Any, current_state: Mapping[Any, Any], done: Any
    ) -> None:
        """Store one step.

        The first step fixes which keys of the states are stored: those of its `current_state` that `set_ignore` has not
        named. If a value does not fit the type of its field, the store is first rewritten with a wider type.

        Parameters
        ----------
        prev_state : dict
            The state before the action. Its values may be numbers, arrays, strings, datetimes, or containers of those.
        prev_action : object
            The action, which may be any such value.
        current_state : dict
            The state after the action.
        done : bool, number or array_like
            Any value but 0 ends the episode. If it has a value for each agent, the episode ends when all of them do.

        Raises
        ------
        SchemaError
            If a state is not a dict or lacks a stored key, if `done` has another shape than at first, or if a value has
            a type that cannot be stored. Nothing is stored.
        BusyError
            If the store has to be rewritten while another buffer has it open for writing.
        """
        form = self._form()
        if form is None:
            given_keys = current_state if isinstance(current_state, Mapping) else ()  # `_make_step` refuses the rest
            keys = [key for key in given_keys if key not in self._ignored]
            done_shape = _done_shape(done)
        else:
            parts: dict[str, Form] = dict(form.parts)
            keys = [key for key, _ in parts["next_obs"].parts]
            done_shape = parts["done"].shape
        self._push(_make_step(keys, done_shape, prev_state, prev_action, current_state, done))

    def set_ignore(self, ignore_set: Iterable[Any]) -> None:
        """Name the keys of the states that are not to be stored. Once a step is stored, this has no effect.

        Parameters
        ----------
        ignore_set : iterable or str
            The keys, or a single key that is a string. They replace those of an earlier call.
        """
        if not self.store.stop:
            self._ignored = {ignore_set} if isinstance(ignore_set, str) else set(ignore_set)

    def sample(self, batch_size: int) -> tuple[Array, Array, Array, Array]:
        """Draw steps without replacement.

        Parameters
        ----------
        batch_size : int
            The number of steps.

        Returns
        -------
        prev_states : ndarray
            An object array of dicts.
        actions : ndarray
            The actions stacked, or an object array of them if their shapes differ.
        current_states : ndarray
            An object array of dicts.
        dones : ndarray
            The values of `done`, stacked.

        Raises
        ------
        NotEnoughStepsError
            If fewer than `batch_size` steps are live.
        """
        rows = self._sample(batch_size)
        states = np.fromiter(rows.values("obs"), object)
        next_states = np.fromiter(rows.values("next_obs"), object)
        return states, rows.stacked("action"), next_states, rows.stacked("done")

    def terminate(self) -> None:
        """Set `done` on the newest step, for all agents, and end its episode.

        Raises
        ------
        NotEnoughStepsError
            If the buffer is empty.
        """
        ids = self.store.ids
        if not ids:
            raise NotEnoughStepsError(f"cannot terminate the newest step of {self.store.path}: it is empty")
        flags = self.store.get(ids[-1], fields={"done", ENDED} & self.store.schema.keys())
        self.store.update(ids[-1], {name: np.ones_like(value) for name, value in flags.items()})
        self.store.end_episode()

    def reset(self) -> None:
        """Remove all steps, and forget which keys are stored and which are ignored.

        Raises
        ------
        BusyError
            If another buffer has the store open for writing.
        """
        self._replace_steps([], self.capacity, 0)
        self._ignored = set()

    def _checkpoint_path(self, num: object) -> Path:
        if self._folder is None:
            raise ValueError("got chkpt_dir=None, expected a folder for the checkpoints")
        return self._folder / f"memory_{num}"

    def save(self, num: int | str) -> None:
        """Save a checkpoint as the folder `memory_{num}` in `chkpt_dir`.

        An earlier checkpoint of that name is replaced. A file of that name is renamed to `memory_{num}.old`.

        Parameters
        ----------
        num : int or str
            The label of the checkpoint.

        Raises
        ------
        ValueError
            If the constructor was given no `chkpt_dir`.
        DamageError
            If the steps to be saved are damaged.
        """
        self._save_over_old_file(self._checkpoint_path(num))

    def load(self, num: int | str, *, trust: bool = False) -> None:
        """Replace the steps and the capacity by those of `memory_{num}` in `chkpt_dir`. A failed load changes nothing.

        Parameters
        ----------
        num : int or str
            The label of a checkpoint, or of a file that the original class saved.
        trust : bool
            Whether such a file may hold any object, and so run code. Otherwise it may hold only plain containers,
            datetimes and numpy's arrays and scalars.

        Raises
        ------
        ValueError
            If the constructor was given no `chkpt_dir`.
        FileNotFoundError
            If there is no checkpoint or file of that name.
        DatasetError
            If the file is damaged, needs `trust`, or has steps that cannot be stored.
        SchemaError
            If the checkpoint was not written through this interface.
        DamageError
            If the checkpoint is damaged.
        BusyError
            If another buffer has the store open for writing.
        """
        source = self._checkpoint_path(num)
        if is_checkpoint(source):
            self._restore(source)
            return
        ring = read_keyed(source, trust)
        with storing_steps_of(source):
            self._replace_steps(_convert_old_steps(ring.steps), ring.capacity, ring.pushes)

    @property
    def capacity(self) -> int | None:
        """The most steps that can be live, or None if all are kept."""
        return self.store.capacity

    @property
    def position(self) -> int:
        """The slot of the ring that the next step goes into. With no capacity, it is the number of steps pushed."""
        capacity = self.capacity
        pushes = self._push_count()
        return pushes % capacity if capacity else pushes
