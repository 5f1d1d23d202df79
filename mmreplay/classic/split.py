"""A ring buffer of 5-tuples, whose checkpoints are written in splits of a fixed number of steps."""

from collections.abc import Sequence
from typing import Any

from ..errors import DatasetError, SchemaError
from ..schema.field import Array, step_count
from ._base import AnyPath, as_numbers, global_rng, is_checkpoint, with_shape
from ._loose import Loose, chunk_length
from ._old import read_split

_FIELDS = ("obs", "action", "reward", "next_obs", "done")


def _make_step(values: Sequence[Any], shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """Name the values, and give each its shape from `shapes`. A shape that is not there yet is added to `shapes`."""
    step = {}
    for name, value in zip(_FIELDS, values, strict=True):
        if name not in shapes:
            first = as_numbers(name, value)
            # `done` has to be one number. Expecting the shape () makes `with_shape` refuse more.
            shapes[name] = () if name == "done" and first.size > 1 else first.shape
        step[name] = with_shape(name, value, shapes[name])
    return step


class ReplayMemory(Loose):
    """A ring buffer of steps `(state, action, reward, next_state, done)`, each part a number or an array.

    Parameters
    ----------
    capacity : int
        How many of the newest steps to keep.
    split : int
        The number of steps in a split. `save` writes only the splits that have changed. A resumed store keeps its own.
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
        If `capacity` or `split` is less than 1.
    """

    _interface = "split"

    def __init__(self, capacity: int, split: int = 100000, *, path: AnyPath | None = None) -> None:
        capacity = step_count(capacity, "capacity")
        split = step_count(split, "split")
        super().__init__(path, capacity, {}, chunk_length(split, capacity), split=split)

    def push(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        """Store one step.

        The first step fixes the shapes, but not the dtypes. If a value does not fit the dtype of its field, the store
        is first rewritten with a wider one.

        Parameters
        ----------
        state, action, reward, next_state : array_like
            Numbers, or arrays of them. A shape may differ from that in the first step only by axes of length 1.
        done : bool or number
            Any value but 0 ends the episode.

        Raises
        ------
        SchemaError
            If a value is not numeric, or has another shape. Nothing is stored.
        BusyError
            If the store has to be rewritten while another buffer has it open for writing.
        """
        form = self._form()
        shapes = {name: part.shape for name, part in form.parts} if form else {}
        self._push(_make_step((state, action, reward, next_state, done), shapes))

    def sample(self, batch_size: int) -> tuple[Array, Array, Array, Array, Array]:
        """Draw steps without replacement. The draw follows `random.seed`.

        Parameters
        ----------
        batch_size : int
            The number of steps.

        Returns
        -------
        state, action, reward, next_state, done : ndarray
            The values that were pushed, joined as `np.stack` would join them.

        Raises
        ------
        NotEnoughStepsError
            If fewer than `batch_size` steps are live.
        """
        rows = self._sample(batch_size, global_rng())
        state, action, reward, next_state, done = map(rows.stacked, _FIELDS)
        return state, action, reward, next_state, done

    def save(self, filename_body: AnyPath, filename_ext: str, verbose: bool = True) -> None:
        """Save a checkpoint as the folder `{filename_body}.{filename_ext}`.

        An earlier checkpoint of that name is replaced, and only the splits that have changed since are written.

        Parameters
        ----------
        filename_body : str or path
            The checkpoint's path, without the extension.
        filename_ext : str
            The extension, without the dot.
        verbose : bool
            Whether to print how many steps were saved.

        Raises
        ------
        NotAStoreError
            If the path holds something other than a store.
        DamageError
            If the steps to be saved are damaged.
        """
        target = f"{filename_body}.{filename_ext}"
        self.store.snapshot(target, overwrite=True)
        if verbose:
            print(f"Saved {len(self)} steps to {target}")

    def load(self, filename_body: AnyPath, filename_ext: str, *, trust: bool = False) -> None:
        """Replace the steps, the capacity and the split by saved ones. A failed load changes nothing.

        It reads the checkpoint `{filename_body}.{filename_ext}`. If there is none, it reads the files
        `{filename_body}_{i}.{filename_ext}` that the original class saved, which needs the extra `classic`.

        Parameters
        ----------
        filename_body : str or path
            The checkpoint's path, without the extension.
        filename_ext : str
            The extension, without the dot.
        trust : bool
            Whether the original class's files may hold any object, and so run code. Otherwise they may hold only plain
            containers, datetimes and numpy's arrays and scalars.

        Raises
        ------
        FileNotFoundError
            If there is neither a checkpoint nor any such file.
        DatasetError
            If one of the files is missing, damaged or out of date, needs `trust`, or has steps that cannot be stored.
        SchemaError
            If the checkpoint was not written through this interface.
        DamageError
            If the checkpoint is damaged.
        BusyError
            If another buffer has the store open for writing.
        """
        source = f"{filename_body}.{filename_ext}"
        if is_checkpoint(source):
            self._restore(source)
            return
        ring = read_split(str(filename_body), filename_ext, trust)
        shapes: dict[str, tuple[int, ...]] = {}
        try:
            steps = [_make_step(step, shapes) for step in ring.steps]
            self._replace_steps(steps, ring.capacity, ring.pushes, split=ring.split)
        except SchemaError as error:
            raise DatasetError(f"cannot load {filename_body}_*.{filename_ext}: {error}") from None

    @property
    def capacity(self) -> int:
        """The most steps that can be live."""
        return self.store.capacity or 0

    @property
    def split(self) -> int:
        """The number of steps in a split, as it was given or loaded."""
        return int(self._notes()["split"])

    @property
    def num(self) -> int:
        """How many steps were ever pushed."""
        return self._push_count()

    @property
    def position(self) -> int:
        """The slot of the ring that the next step goes into."""
        return self.num % self.capacity
