"""TorchRL's `Writer` interface, for a `DiskStorage`.

`_write_count` and `_empty` are hooks that TorchRL calls, and has no public names for.
"""

import json
import os
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl import data as rl  # type: ignore[import-untyped]

from ..._util.arguments import require_keys
from ..._util.arrays import Array
from ...schema.names import nest
from ...writer import Writer
from .convert import as_steps
from .storage import DiskStorage, report_new_steps, ring_of

_TRAJECTORY_IDS = "collector/traj_ids"
_STATE_FILE = "metadata.json"


class DiskWriter(rl.Writer):  # type: ignore[misc]
    """A TorchRL writer that appends to a `DiskStorage`, as one stream of episodes. It takes no arguments.

    An episode ends at one of the storage's `ends`, and wherever ("collector", "traj_ids") changes. In steps without
    that key, the `traj_key` of the replay buffer's slice sampler takes its place.
    """

    _storage: DiskStorage

    def __init__(self) -> None:
        super().__init__()
        # The names of these attributes are in saved pickles, and must stay as they are.
        self._stream: Writer | None = None
        self._trajectory: Array | None = None  # the trajectory id of the step that was written last
        self._counted = 0  # the part of the write count that was carried over when the storage was emptied

    def register_storage(self, storage: Any) -> None:
        """As `Writer.register_storage`, which TorchRL's replay buffer calls.

        Raises
        ------
        TypeError
            If `storage` is not a `DiskStorage`.
        NotImplementedError
            If a replay buffer on that storage has a `SliceSampler` with `fragmented=True`.
        """
        if not isinstance(storage, DiskStorage):
            raise TypeError(f"a DiskWriter got a {type(storage).__name__}, expected a DiskStorage")
        ring_of(storage).slice_samplers()  # refuses a sampler that cannot work on a store
        super().register_storage(storage)
        self._stream = None

    def add(self, data: Any) -> int:
        """Store one step.

        Parameters
        ----------
        data : TensorDict or dict of Tensor
            The step, with no batch axis.

        Returns
        -------
        int
            Its slot.

        Raises
        ------
        TypeError
            If `data` is of another type.
        SchemaError
            If it has a batch axis, a field is missing or unknown, or a value does not fit.
        """
        return int(self._append(as_steps(data, 0).unsqueeze(0)))

    def extend(self, data: Any) -> torch.Tensor:
        """Store consecutive steps.

        Parameters
        ----------
        data : TensorDict, dict of Tensor, or list
            The steps, with one batch axis, or a list of single steps.

        Returns
        -------
        Tensor
            Their slots.

        Raises
        ------
        TypeError
            If `data` is of another type.
        SchemaError
            If it has other batch axes, a field is missing or unknown, or a value does not fit. Trajectories are
            written one at a time, so those before the one at fault may be stored.
        """
        if not isinstance(data, list):
            return self._append(as_steps(data, 1))
        if not data:
            return torch.arange(0)
        return self._append(torch.stack([as_steps(step, 0) for step in data]))

    def _append(self, steps: Any) -> torch.Tensor:
        """Write a TensorDict with one batch axis, a trajectory at a time, and return the slots."""
        storage = self._storage
        count = len(steps)
        if not count:
            return torch.arange(0)
        if self._stream is None:
            self._stream = storage.buffer.writer()
        stream = self._stream
        ring = ring_of(storage)
        leaves = ring.leaves(steps)
        ring.prepare(steps, leaves)
        id_name = next((name for name in (_TRAJECTORY_IDS, *ring.trajectory_keys()) if name in leaves), None)
        trajectory_ids = np.zeros((count, 1)) if id_name is None else np.asarray(leaves[id_name]).reshape(count, -1)
        changes = np.flatnonzero((trajectory_ids[1:] != trajectory_ids[:-1]).any(axis=1)) + 1
        slots = []
        for start, stop in pairwise([0, *changes.tolist(), count]):
            if self._trajectory is not None and not np.array_equal(self._trajectory, trajectory_ids[start]):
                stream.end_episode()
            ids = stream.extend(nest({name: rows[start:stop] for name, rows in leaves.items()}))
            self._trajectory = trajectory_ids[start].copy()
            slots.append(report_new_steps(storage, ids))
        return torch.cat(slots)

    @property
    def _write_count(self) -> int:
        return self._counted + ring_of(self._storage).write_count()

    def _empty(self, empty_write_count: bool = True) -> None:
        self._counted = 0 if empty_write_count else self._write_count

    def state_dict(self) -> dict[str, int]:
        """Save the write count. There is no cursor to save, since the writer goes on after the store's newest step.

        Returns
        -------
        dict of int
            One number.
        """
        return {"counted": self._counted}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Resume the write count.

        Parameters
        ----------
        state_dict : dict of int
            What `state_dict` returned.
        """
        require_keys(state_dict, ("counted",), "DiskWriter")
        self._counted, self._trajectory = state_dict["counted"], None

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save `state_dict` in a folder.

        Parameters
        ----------
        path : str or path
            The folder.
        """
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, _STATE_FILE).write_text(json.dumps(self.state_dict()))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Load what `dumps` saved.

        Parameters
        ----------
        path : str or path
            The folder.
        """
        self.load_state_dict(json.loads(Path(path, _STATE_FILE).read_text()))
