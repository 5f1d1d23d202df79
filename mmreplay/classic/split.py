"""A ring of 5-tuples, saved a split at a time."""

from collections.abc import Sequence
from typing import Any

from ..errors import DatasetError, SchemaError
from ..schema.field import Array, whole_number
from ._base import AnyPath, global_rng, is_checkpoint, numbers, shaped
from ._loose import Loose, chunk
from ._old import read_split

_FIELDS = ("obs", "action", "reward", "next_obs", "done")


def _step(values: Sequence[Any], shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """A field that `shapes` lacks is added to it."""
    step = {}
    for name, value in zip(_FIELDS, values, strict=True):
        if name not in shapes:
            shapes[name] = () if name == "done" and numbers(name, value).size > 1 else numbers(name, value).shape
        step[name] = shaped(name, value, shapes[name])
    return step


class ReplayMemory(Loose):
    """The newest `capacity` steps. With `path`, they live there and resume; otherwise in a temporary folder."""

    _interface = "split"

    def __init__(self, capacity: int, split: int = 100000, *, path: AnyPath | None = None) -> None:
        capacity, split = whole_number(capacity, "capacity"), whole_number(split, "split")
        super().__init__(path, capacity, {}, chunk(split, capacity), split=split)

    def push(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        """Add a step. The first fixes the shapes, but not the dtypes."""
        form = self._form()
        shapes = {name: part.shape for name, part in form.parts} if form else {}
        self._push(_step((state, action, reward, next_state, done), shapes))

    def sample(self, batch_size: int) -> tuple[Array, Array, Array, Array, Array]:
        """Distinct steps, as `np.stack` would join them. Follows `random.seed`."""
        state, action, reward, next_state, done = map(self._sample(batch_size, global_rng()).stacked, _FIELDS)
        return state, action, reward, next_state, done

    def save(self, filename_body: AnyPath, filename_ext: str, verbose: bool = True) -> None:
        """Make the folder `{filename_body}.{filename_ext}` a checkpoint, writing only the splits that changed."""
        self.store.snapshot(target := f"{filename_body}.{filename_ext}", overwrite=True)
        if verbose:
            print(f"Saved {len(self)} steps to {target}")

    def load(self, filename_body: AnyPath, filename_ext: str, *, trust: bool = False) -> None:
        """Return to that checkpoint or, with none, to the old files of that name. `trust` lets those run code."""
        if is_checkpoint(source := f"{filename_body}.{filename_ext}"):
            return self._restore(source)
        ring = read_split(str(filename_body), filename_ext, trust)
        shapes: dict[str, tuple[int, ...]] = {}
        try:
            self._adopt([_step(step, shapes) for step in ring.steps], ring.capacity, ring.pushes, split=ring.split)
        except SchemaError as error:
            raise DatasetError(f"cannot load {filename_body}_*.{filename_ext}: {error}") from None

    @property
    def capacity(self) -> int:
        return self.store.capacity or 0

    @property
    def split(self) -> int:
        return int(self._notes()["split"])

    @property
    def num(self) -> int:
        """How many steps were ever pushed."""
        return self._pushes()

    @property
    def position(self) -> int:
        """The ring slot of the next step."""
        return self.num % self.capacity
