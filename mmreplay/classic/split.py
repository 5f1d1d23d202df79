"""A ring buffer of 5-tuples, whose checkpoints are written in splits of a fixed number of steps."""

import math

from .._util.arguments import step_count
from .._util.paths import AnyPath
from .._util.warn import warn
from ._adapter import is_checkpoint
from ._old import read_split
from ._tuples import TupleAdapter
from ._widening import chunk_length

_MANY_SPLITS = 100
_SMALL_SPLIT = 1000
_IF_A_SEED = "If it is meant as a seed, import ReplayMemory from mmreplay.classic.seeded"


def _checked_split(given: int, capacity: int) -> int:
    """Check `split`. A common class of the same name takes a seed in its place."""
    try:
        split = step_count(given, "split")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}. {_IF_A_SEED}") from None
    if capacity > _MANY_SPLITS * split and (split < _SMALL_SPLIT or capacity % split):
        warn(
            f"got split={split}, which cuts a capacity of {capacity} into {math.ceil(capacity / split)} splits of "
            f"several files each. {_IF_A_SEED}. Otherwise pass a split of {_SMALL_SPLIT} or more that divides the "
            "capacity"
        )
    return split


class ReplayMemory(TupleAdapter):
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

    Warns
    -----
    ReplayWarning
        If `split` looks like a seed, which `mmreplay.classic.seeded.ReplayMemory` takes in its place.
    """

    _interface = "split"
    _loads_capacity = True

    def __init__(self, capacity: int, split: int = 100000, *, path: AnyPath | None = None) -> None:
        capacity = step_count(capacity, "capacity")
        split = _checked_split(split, capacity)
        super().__init__(path, capacity, {}, chunk_length(split, capacity), split=split)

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
        self._load_ring(ring, f"{filename_body}_*.{filename_ext}", split=ring.split)

    @property
    def split(self) -> int:
        """The number of steps in a split, as it was given or loaded."""
        return int(self._notes()["split"])

    @property
    def num(self) -> int:
        """How many steps were ever pushed."""
        return self._push_count()
