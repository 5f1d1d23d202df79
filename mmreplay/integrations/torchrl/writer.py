"""The writer."""

from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from torchrl import data as rl  # type: ignore[import-untyped]

from ...schema.field import Array, nest
from ...writer import Writer
from .convert import as_steps
from .storage import DiskStorage, announce, ring_of

_TRAJECTORY = "collector/traj_ids"


class DiskWriter(rl.Writer):  # type: ignore[misc]
    """Appends to a `DiskStorage`, after its newest step, as one stream of episodes.

    A change of ("collector", "traj_ids") ends an episode, as the storage's `ends` do.
    """

    _storage: DiskStorage

    def __init__(self) -> None:
        super().__init__()
        self._stream: Writer | None = None
        self._trajectory: Array | None = None
        self._counted = 0

    def register_storage(self, storage: Any) -> None:
        if not isinstance(storage, DiskStorage):
            raise TypeError(f"a DiskWriter got a {type(storage).__name__}, expected a DiskStorage")
        ring_of(storage).slice_samplers()
        super().register_storage(storage)
        self._stream = None

    def add(self, data: Any) -> int:
        """Store one step, a TensorDict or a dict of tensors, and return its slot."""
        return int(self._append(as_steps(data, 0).unsqueeze(0)))

    def extend(self, data: Any) -> torch.Tensor:
        """Store consecutive steps, stacked or in a list, and return their slots."""
        if isinstance(data, list):
            return self._append(torch.stack([as_steps(step, 0) for step in data])) if data else torch.arange(0)
        return self._append(as_steps(data, 1))

    def _append(self, steps: Any) -> torch.Tensor:
        storage = self._storage
        if not (count := len(steps)):
            return torch.arange(0)
        stream = self._stream = self._stream or storage.buffer.writer()
        leaves = ring_of(storage).leaves(steps)
        ring_of(storage).prepare(steps, leaves)
        numbers = np.asarray(leaves.get(_TRAJECTORY, np.zeros(count))).reshape(count, -1)
        starts = np.flatnonzero((numbers[1:] != numbers[:-1]).any(1)) + 1
        slots = []
        for start, stop in pairwise([0, *starts.tolist(), count]):
            if self._trajectory is not None and not np.array_equal(self._trajectory, numbers[start]):
                stream.end_episode()
            ids = stream.extend(nest({name: rows[start:stop] for name, rows in leaves.items()}))
            self._trajectory = numbers[start].copy()
            slots.append(announce(storage, ids))
        return torch.cat(slots)

    @property
    def _write_count(self) -> int:
        return self._counted + ring_of(self._storage).write_count()

    def _empty(self, empty_write_count: bool = True) -> None:
        self._counted = 0 if empty_write_count else self._write_count

    def _no_checkpoint(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("a DiskWriter has no dumps, loads or state_dict: it resumes from its store")

    dumps = loads = state_dict = load_state_dict = _no_checkpoint
