"""A ring buffer of 5-tuples that takes a seed, as many implementations of SAC define it."""

from pathlib import Path
from typing import Any

import numpy as np

from .._util.arguments import step_count
from .._util.paths import AnyPath, absolute
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..errors import NotLiveError
from ._adapter import is_checkpoint
from ._contents import Contents, read_contents
from ._flags import MASK, done_part, end_field
from ._forms import Form
from ._old import Ring, read_seeded
from ._seeds import own_seeds
from ._tuples import TupleAdapter
from ._widening import stored_form

# Whether `mask` is right is judged by the newest steps, after this many pushes and after a load.
_STEPS_TO_JUDGE = 50
_FEWEST_TO_JUDGE = 20
_MAX_SHARE_OF_ENDS = 0.75


class ReplayMemory(TupleAdapter):
    """A ring buffer of steps `(state, action, reward, next_state, done)`, in which `done` may be a mask.

    Parameters
    ----------
    capacity : int
        How many of the newest steps to keep.
    seed : int, optional
        Seeds the memory's own random stream, and leaves the global one alone. By default, batches follow `random.seed`.
    mask : bool
        Whether the fifth value of a step is a mask, in which 0 ends the episode. It decides only where the episodes of
        `store` end, as `sample` returns the value that was pushed. A store or a checkpoint that was written with the
        other setting is converted when it is resumed or loaded.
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
    BusyError
        If the store at `path` has to be converted while another buffer has it open for writing.

    Warns
    -----
    ReplayWarning
        Once, from a push or a load, if nearly every step ends an episode. `mask` is then probably wrong.
    """

    _interface = "seeded"

    def __init__(
        self, capacity: int, seed: int | None = None, *, mask: bool = False, path: AnyPath | None = None
    ) -> None:
        self._seeds = own_seeds(seed)
        self._mask = bool(mask)
        self._pushes_until_check = _STEPS_TO_JUDGE
        self._has_warned = False
        super().__init__(path, step_count(capacity, "capacity"), {})
        form = self._form()
        if form is not None and self._has_other_mask_setting(form):
            self._replace(self._with_own_mask_setting(read_contents(self.store), form))
        self._check_ends()

    def _push(self, step: Any) -> None:
        super()._push(step)
        self._pushes_until_check -= 1
        if self._pushes_until_check == 0:
            self._check_ends()

    def _check_ends(self) -> None:
        """Warn, at most once, if so many of the newest steps end an episode that `mask` is probably wrong."""
        form, ids = self._form(), self.store.ids[-_STEPS_TO_JUDGE:]
        if self._has_warned or form is None or len(ids) < _FEWEST_TO_JUDGE:
            return
        try:
            ends = np.count_nonzero(self.store.get(ids, fields=end_field(form))[end_field(form)])
        except NotLiveError:  # another process is filling a small ring
            return
        if ends > _MAX_SHARE_OF_ENDS * len(ids):
            self._has_warned = True
            meaning = "a flag that is set at an episode's end" if self._mask else "a mask in which 0 ends an episode"
            warn(
                f"{ends} of the newest {len(ids)} steps end an episode. If the fifth value of a step is {meaning}, "
                f"pass mask={not self._mask} to ReplayMemory. Batches are the same either way, but the episodes of "
                "its .store are not"
            )

    def _has_other_mask_setting(self, form: Form) -> bool:
        return (done_part(form).name == MASK) != self._mask

    def _rebuilt(self, checkpoint: ReplayBuffer) -> Contents | None:
        contents, form = super()._rebuilt(checkpoint), stored_form(checkpoint)
        if form is None or not self._has_other_mask_setting(form):
            return contents
        return self._with_own_mask_setting(contents or read_contents(checkpoint), form)

    def save_buffer(self, env_name: object, suffix: object = "", save_path: AnyPath | None = None) -> None:
        """Save a checkpoint, which is a folder, and print its path.

        An earlier checkpoint of that name is replaced. A file of that name is kept, with ".old" added to its name.

        Parameters
        ----------
        env_name, suffix : str
            They make the default path, `checkpoints/sac_buffer_{env_name}_{suffix}`.
        save_path : str or path, optional
            Another path for the checkpoint.

        Raises
        ------
        NotAStoreError
            If the path is a folder that holds something other than a store.
        DamageError
            If the steps to be saved are damaged.
        """
        if save_path is None:
            save_path = f"checkpoints/sac_buffer_{env_name}_{suffix}"
        print(f"Saving buffer to {save_path}")
        self._save_over_old_file(Path(absolute(save_path)))

    def load_buffer(self, save_path: AnyPath, *, trust: bool = False) -> None:
        """Replace the steps by saved ones, and print their path. A failed load changes nothing.

        The memory keeps its own capacity, and takes the newest steps that fit.

        Parameters
        ----------
        save_path : str or path
            A checkpoint, or a file that the original class saved. Such a file does not say which step is the oldest,
            so its first is taken for that.
        trust : bool
            Whether such a file may hold any object, and so run code. Otherwise it may hold only plain containers,
            datetimes and numpy's arrays and scalars.

        Raises
        ------
        FileNotFoundError
            If there is no checkpoint or file at that path.
        DatasetError
            If the file is damaged, needs `trust`, or has steps that cannot be stored.
        SchemaError
            If the checkpoint was not written through this interface.
        DamageError
            If the checkpoint is damaged.
        BusyError
            If another buffer has the store open for writing.
        """
        print(f"Loading buffer from {save_path}")
        source = Path(absolute(save_path))
        if is_checkpoint(source):
            self._restore(source)
        elif source.is_dir():
            raise FileNotFoundError(f"{source} is a folder but no checkpoint, expected a path that save_buffer wrote")
        else:
            steps = read_seeded(source, trust)
            self._load_ring(Ring(steps, self.capacity, len(steps)), source)
        self._check_ends()
