"""Batches from several buffers at fixed shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._util.prefetch import Prefetcher, batches
from .batch import Batch
from .buffer import ReplayBuffer
from .errors import NotEnoughStepsError, SchemaError
from .sampling.draw import Selector, View
from .sampling.epochs import Epochs
from .schema.field import Array, Names, as_names, whole_number


class Mix:
    """Samples `buffers` in proportion to `shares`, by default equal, each through its own entry of `selectors`.

    Where a share is no whole number of rows, the rest is carried to later batches, so that it holds exactly over time.
    """

    def __init__(
        self,
        buffers: Sequence[ReplayBuffer],
        shares: Sequence[float] | None = None,
        *,
        selectors: Sequence[Selector | None] | None = None,
    ) -> None:
        self.buffers = list(buffers)
        self.selectors = [None] * len(self.buffers) if selectors is None else list(selectors)
        self.shares = shares
        if len(self.selectors) != len(self.buffers):
            raise ValueError(
                f"got {len(self.selectors)} selectors, expected one for each of {len(self.buffers)} buffers"
            )

    @property
    def shares(self) -> tuple[float, ...]:
        """Each buffer's part of a batch; they sum to 1. Set it at any time, as in the constructor."""
        return tuple(self._shares.tolist())

    @shares.setter
    def shares(self, shares: Sequence[float] | None) -> None:
        parts = np.ones(len(self.buffers)) if shares is None else np.asarray(shares, float)
        if parts.shape != (len(self.buffers),) or not (np.isfinite(parts).all() and (parts >= 0).all() and parts.any()):
            raise ValueError(f"got shares={shares}, expected {len(self.buffers)} numbers of 0 or more, not all 0")
        # What is owed is kept, so that shares that are set before every batch still hold over time.
        self._shares, self._owed = parts / parts.sum(), np.where(parts > 0, getattr(self, "_owed", 0.0), 0.0)

    def sample(self, batch_size: int, *, replace: bool = True, fields: Names = None, view: View | None = None) -> Batch:
        """Rows in the order of the buffers. `source` says which each came from, and `ids` are that buffer's."""
        due = self._owed + self._shares * whole_number(batch_size, "batch_size")
        counts = np.floor(np.maximum(due, 0)).astype(int)
        while (short := batch_size - counts.sum()) != 0:
            candidates = np.flatnonzero(self._shares if short > 0 else counts)
            counts[candidates[np.argmax((due - counts)[candidates] * short)]] += np.sign(short)
        states = [(one, one.state_dict()) for one in self.selectors if isinstance(one, Epochs)]
        try:
            batch = self._gather(counts, replace, as_names(fields), view)
        except BaseException:  # a batch that is not returned uses up no steps
            for epochs, state in states:
                epochs.load_state_dict(state)
            raise
        self._owed = due - counts
        return batch

    def _gather(self, counts: Array, replace: bool, names: tuple[str, ...] | None, view: View | None) -> Batch:
        parts = []
        for source in np.flatnonzero(counts).tolist():
            buffer, selector = self.buffers[source], self.selectors[source]
            try:
                part = buffer.sample(counts[source], replace=replace, fields=names, selector=selector, view=view)
            except (NotEnoughStepsError, SchemaError) as error:
                raise type(error)(f"buffer {source} of the mix: {error}") from None
            part.source = np.full(len(part.ids), source)
            if any(self.selectors) and part.weights is None:
                part.weights = np.ones(len(part.ids), np.float32)
            parts.append(part)
        return Batch.concatenate(parts)

    def batches(
        self, batch_size: int, *, count: int | None = None, prefetch: int = 2, **options: Any
    ) -> Prefetcher[Batch]:
        """As `ReplayBuffer.batches`."""
        return batches(self.sample, batch_size, count, prefetch, options)
