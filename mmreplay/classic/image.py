"""A ring of image states, sampled into the same arrays each time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ..batch import Batch
from ..errors import SchemaError
from ..schema.field import Array, Field, nest, whole_number
from ..schema.kinds import kind_of
from ._base import Adapter, AnyPath, global_rng, shaped

_KEYS = {"s1_img": "obs/img", "s2_img": "next_obs/img", "a": "action", "r": "reward", "terminal": "terminated"}
_MISC_KEYS = {"s1_misc": "obs/misc", "s2_misc": "next_obs/misc"}


class ReplayMemory(Adapter):
    """The newest `capacity` steps. With `path`, they live there and resume; otherwise in a temporary folder."""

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
        real = dtype if np.dtype(dtype).kind in "fc" else np.float32
        state = {"img": Field(img_shape, dtype)}
        if whole_number(misc_len, "misc_len", 0):
            state["misc"] = Field(misc_len, real)
        schema = {f"{group}/{name}": field for group in ("obs", "next_obs") for name, field in state.items()}
        schema.update(action=Field((), dtype), reward=Field((), real), terminated=Field((), bool))
        super().__init__(path, whole_number(capacity, "capacity"), schema)
        self._shapes = {name: kind_of(field).shape for name, field in state.items()}
        arrays = {name: np.zeros((batch_size, *kind_of(field).shape), field.dtype) for name, field in schema.items()}
        self._out = Batch(nest(arrays))
        self._sample = {key: arrays[name] for key, name in (_KEYS | _MISC_KEYS).items() if name in arrays}

    def _state(self, name: str, state: Sequence[Any] | None) -> dict[str, Array]:
        if state is None or not hasattr(state, "__len__") or len(state) < len(self._shapes):
            expected = "[image, misc]" if "misc" in self._shapes else "[image]"
            raise SchemaError(f"{name} got {state!r:.60}, expected {expected}")
        parts = enumerate(self._shapes.items())
        return {part: shaped(f"{name}_{part}", state[at], shape) for at, (part, shape) in parts}

    def add_transition(self, s1: Sequence[Any], a: Any, s2: Sequence[Any] | None, r: Any, terminal: Any) -> None:
        """Add a step. A state is `[image]` or `[image, misc]`. A terminal step's `s2` is stored as zeros."""
        if ended := bool(shaped("terminal", terminal, ())):
            after = {part: np.zeros(shape, self._schema[f"obs/{part}"].dtype) for part, shape in self._shapes.items()}
        else:
            after = self._state("s2", s2)
        self.store.add(obs=self._state("s1", s1), next_obs=after, action=a, reward=r, terminated=ended)

    def get_sample(self) -> dict[str, Array]:
        """Distinct steps, in the same dict of the same arrays on every call. Follows `random.seed`."""
        self.store.sample(self._batch_size, replace=False, out=self._out, rng=global_rng())
        return self._sample

    @property
    def size(self) -> int:
        return len(self.store)

    @property
    def capacity(self) -> int:
        return self.store.capacity or 0
