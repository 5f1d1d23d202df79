"""A ring buffer of image states, which samples into the same arrays each time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .._util.arguments import step_count, whole_number
from .._util.arrays import Array
from .._util.paths import AnyPath
from ..batch import Batch
from ..errors import SchemaError
from ..schema.field import Field
from ..schema.kinds import kind_of
from ..schema.names import nest
from ._adapter import Adapter
from ._seeds import rng_from_random
from ._shapes import with_shape

_FIELD_OF_KEY = {
    "s1_img": "obs/img",
    "s2_img": "next_obs/img",
    "a": "action",
    "r": "reward",
    "terminal": "terminated",
    "s1_misc": "obs/misc",
    "s2_misc": "next_obs/misc",
}


class ReplayMemory(Adapter):
    """A ring buffer of steps whose states are an image and, optionally, a vector of other numbers.

    Parameters
    ----------
    img_shape : tuple of int
        The shape of an image.
    misc_len : int
        The length of the vector in each state, or 0 if there is none.
    capacity : int
        How many of the newest steps to keep.
    batch_size : int
        The number of steps that `get_sample` returns.
    dtype : dtype
        The type of the images and the actions. The vectors and the rewards have it too if it is a float or complex
        type, and are float32 otherwise.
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
        If `img_shape` or `dtype` is not valid, or the store at `path` was not written through this interface, or has
        another capacity or other fields.
    ValueError
        If `capacity` or `batch_size` is less than 1, or `misc_len` is negative.
    """

    _interface = "image"

    def __init__(
        self,
        img_shape: Iterable[int],
        misc_len: int = 0,
        capacity: int = 10000,
        batch_size: int = 32,
        dtype: npt.DTypeLike = np.float32,
        *,
        path: AnyPath | None = None,
    ) -> None:
        self._batch_size = whole_number(batch_size, "batch_size")
        float_dtype = dtype if np.dtype(dtype).kind in "fc" else np.float32
        state = {"img": Field(img_shape, dtype)}
        if whole_number(misc_len, "misc_len", 0):
            state["misc"] = Field(misc_len, float_dtype)
        schema = {f"{group}/{name}": field for group in ("obs", "next_obs") for name, field in state.items()}
        schema.update(action=Field((), dtype), reward=Field((), float_dtype), terminated=Field((), bool))
        super().__init__(path, step_count(capacity, "capacity"), schema)
        self._shapes = {name: kind_of(field).shape for name, field in state.items()}
        self._make_batch()

    def _make_batch(self) -> None:
        """Make `_out` and `_sample`, which hold the same arrays, under the store's names and under the interface's."""
        size = self._batch_size
        arrays = {name: np.zeros((size, *kind_of(field).shape), field.dtype) for name, field in self._schema.items()}
        self._out = Batch(nest(arrays))
        self._sample = {key: arrays[name] for key, name in _FIELD_OF_KEY.items() if name in arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_batch()  # joblib loads an array that occurs twice as two arrays, and may make them read-only

    def _state_fields(self, name: str, state: Sequence[Any] | None) -> dict[str, Array]:
        """Turn the argument `name`, which is `[image]` or `[image, misc]`, into a group of fields."""
        if state is None or not hasattr(state, "__len__") or len(state) < len(self._shapes):
            expected = "[image, misc]" if "misc" in self._shapes else "[image]"
            raise SchemaError(f"{name} got {state!r:.60}, expected {expected}")
        parts = enumerate(self._shapes.items())
        return {part: with_shape(f"{name}_{part}", state[index], shape) for index, (part, shape) in parts}

    def add_transition(self, s1: Sequence[Any], a: Any, s2: Sequence[Any] | None, r: Any, terminal: Any) -> None:
        """Store one step.

        Parameters
        ----------
        s1 : sequence of array_like
            The state: `[image]`, or `[image, misc]` if `misc_len` is not 0.
        a : number
            The action.
        s2 : sequence of array_like or None
            The next state, given as `s1` is. For a terminal step it is ignored, and zeros are stored.
        r : number
            The reward.
        terminal : bool
            Whether the step ends its episode.

        Raises
        ------
        SchemaError
            If a state lacks a part, or a value does not fit its shape or its dtype. Nothing is stored.
        """
        is_terminal = bool(with_shape("terminal", terminal, ()))
        if is_terminal:
            next_obs = {
                part: np.zeros(shape, self._schema[f"obs/{part}"].dtype) for part, shape in self._shapes.items()
            }
        else:
            next_obs = self._state_fields("s2", s2)
        self.store.add(obs=self._state_fields("s1", s1), next_obs=next_obs, action=a, reward=r, terminated=is_terminal)

    def get_sample(self) -> dict[str, Array]:
        """Draw `batch_size` steps without replacement. The draw follows `random.seed`.

        Returns
        -------
        dict of ndarray
            "s1_img", "s2_img", "a", "r" and "terminal", and also "s1_misc" and "s2_misc" if `misc_len` is not 0. Every
            call returns the same dict, and overwrites its arrays.

        Raises
        ------
        NotEnoughStepsError
            If fewer than `batch_size` steps are live.
        """
        self.store.sample(self._batch_size, replace=False, out=self._out, rng=rng_from_random())
        return self._sample

    @property
    def size(self) -> int:
        """The number of live steps."""
        return len(self.store)

    @property
    def capacity(self) -> int:
        """The most steps that can be live."""
        return self._slot_count()
