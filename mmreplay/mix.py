"""Batches from several buffers at fixed shares."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ._util.arguments import require_keys, whole_number
from ._util.arrays import Array
from ._util.prefetch import Prefetcher, batches
from .batch import Batch, join, shuffled_positions
from .errors import NotEnoughStepsError, SchemaError
from .internals import Internals, buffer_of
from .sampling.draw import Selector, View
from .sampling.epochs import Epochs
from .sampling.queue import Queue
from .sampling.whole import WholeEpisodes
from .schema.names import Names, as_names, flatten
from .subset import StepSource, next_batch, when_ready


class Mix:
    """Samples several buffers at once, each with a fixed share of every batch.

    If a share is not a whole number of rows, the remainder is carried to later batches, so it holds exactly over time.

    Parameters
    ----------
    buffers : sequence of ReplayBuffer or Subset
        The buffers. They must agree in the fields that are read.
    shares : sequence of float, optional
        A number of 0 or more for each buffer. Only their ratios matter. By default they are equal.
    selectors : sequence of Selector or None, optional
        The selector to use for each buffer.
    shuffle : bool
        Whether the rows of a batch come in random order, so that it can be cut into minibatches.
    """

    shuffle = False  # pickles from release 0.1 lack it

    def __init__(
        self,
        buffers: Sequence[StepSource],
        shares: Sequence[float] | None = None,
        *,
        selectors: Sequence[Selector | None] | None = None,
        shuffle: bool = False,
    ) -> None:
        self.buffers, self.shuffle = list(buffers), shuffle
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
        # The remainders are kept, so that the shares hold over time even if they are set before every batch.
        self._shares, self._owed = parts / parts.sum(), np.where(parts > 0, getattr(self, "_owed", 0.0), 0.0)

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        fields: Names = None,
        view: View | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draw a batch.

        Parameters
        ----------
        batch_size : int
            The number of rows, over all buffers.
        replace : bool
            Whether an id of one buffer may be repeated within the batch.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        view : View, optional
            Says what to read around each id.
        rng : numpy.random.Generator, optional
            Is used instead of the buffers' own random streams.

        Returns
        -------
        Batch
            Without `shuffle`, its rows are in the order of the buffers. `source` says which buffer each came from, and
            `ids` are that buffer's.

        Raises
        ------
        NotEnoughStepsError
            If a buffer cannot fill its share.
        SchemaError
            If the buffers differ in a field.
        """
        return self._sample(batch_size, False, replace=replace, fields=fields, view=view, rng=rng)

    def _sample(
        self,
        batch_size: int,
        waits: bool,
        /,
        *,
        replace: bool = True,
        fields: Names = None,
        view: View | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """`waits` says whether to wait for the ids of a queue."""
        due = self._owed + self._shares * whole_number(batch_size, "batch_size")
        counts = self._rounded(due, batch_size)
        undo: list[Callable[[], None]] = [
            functools.partial(one.load_state_dict, one.state_dict())
            for one in self.selectors
            if isinstance(one, Epochs)
        ]
        try:
            batch = self._gather(counts, replace, as_names(fields), view, rng, waits, undo)
        except BaseException:  # a batch that is not returned uses up no steps
            while undo:
                undo.pop()()
            raise
        self._owed = due - counts
        return batch

    def sample_episodes(
        self, count: int, *, replace: bool = True, fields: Names = None, rng: np.random.Generator | None = None
    ) -> Batch:
        """Draw whole episodes, as `ReplayBuffer.sample_episodes` does. The shares count episodes.

        Parameters
        ----------
        count : int
            The number of episodes, over all buffers.
        replace, fields, rng
            As for `sample`.

        Returns
        -------
        Batch
            Arrays of shape `(count, longest, ...)`, with zeros after the end of each episode.

        Raises
        ------
        NotEnoughStepsError
            If a buffer has too few episodes that have ended and lost no steps.
        """
        return self.sample(whole_number(count, "count"), replace=replace, fields=fields, view=WholeEpisodes(), rng=rng)

    def state_dict(self) -> dict[str, Any]:
        """Save what the next batches depend on, except the steps: take a checkpoint of each buffer that changes too.

        Returns
        -------
        dict
            The shares and their remainders, the state of each selector that has one, and each buffer's random state,
            as plain values.
        """
        random = [Internals(one).save_random_state() if isinstance(one, StepSource) else None for one in self.buffers]
        return {**own_state(self), "random": random}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state.

        Parameters
        ----------
        state : dict
            What `state_dict` returned.

        Raises
        ------
        ValueError
            If it is of a mix with another number of buffers, or with other kinds of selectors.
        """
        require_keys(state, ("shares", "owed", "selectors", "random"), "Mix")
        load_own_state(self, state)
        for buffer, random in zip(self.buffers, state["random"], strict=True):
            if random is not None and isinstance(buffer, StepSource):
                Internals(buffer).load_random_state(random)

    def _rounded(self, due: Array, total: int) -> Array:
        """Whole numbers of rows that sum to `total`, as close as they can be to those that are due."""
        counts: Array = np.floor(np.maximum(due, 0)).astype(int)
        while counts.sum() < total:
            counts[np.argmax(np.where(self._shares > 0, due - counts, -np.inf))] += 1
        while counts.sum() > total:
            counts[np.argmin(np.where(counts > 0, due - counts, np.inf))] -= 1
        return counts

    def _gather(
        self,
        counts: Array,
        replace: bool,
        names: tuple[str, ...] | None,
        view: View | None,
        rng: np.random.Generator | None,
        waits: bool,
        undo: list[Callable[[], None]],
    ) -> Batch:
        def sample(buffer: StepSource, size: int, selector: Selector | None, rng: np.random.Generator | None) -> Batch:
            is_counted = isinstance(buffer, StepSource) and (isinstance(selector, Queue) or buffer_of(buffer).limit)
            if not is_counted:  # by a queue or a rate limit, to which the ids must go back if another buffer fails
                return buffer.sample(size, replace=replace, fields=names, selector=selector, view=view, rng=rng)
            draw = functools.partial(Internals(buffer).sample_undoably, size, replace, names, selector, view, rng)
            part, give_back = when_ready(buffer, size, selector, view, draw) if waits else draw()
            undo.append(give_back)
            return part

        parts, streams = [], self._streams() if rng is None else [rng] * len(self.buffers)
        for source in np.flatnonzero(counts).tolist():
            try:
                part = sample(self.buffers[source], counts.item(source), self.selectors[source], streams[source])
            except (NotEnoughStepsError, SchemaError) as error:
                raise type(error)(f"buffer {source} of the mix: {error}") from None
            part.source = np.full(len(part.ids), source)
            if any(self.selectors) and part.weights is None:
                part.weights = np.ones(len(part.ids), np.float32)
            parts.append((flatten(part), part.extras()))
        if not self.shuffle:
            return join(parts)
        sizes = [len(attributes["ids"]) for _, attributes in parts]
        return join(parts, shuffled_positions(sizes, streams[0] or np.random.default_rng()))

    def _streams(self) -> Sequence[np.random.Generator | None]:
        """The random stream for each buffer. Those with one seed share a stream, or they would draw in lockstep."""
        by_seed: dict[Hashable, np.random.Generator] = {}
        internals = [Internals(one) if isinstance(one, StepSource) else None for one in self.buffers]
        return [by_seed.setdefault(one.seed, one.rng) if one else None for one in internals]

    def batches(
        self, batch_size: int, *, count: int | None = None, prefetch: int = 2, **options: Any
    ) -> Prefetcher[Batch]:
        """Sample batches ahead of time, on a thread.

        Parameters
        ----------
        batch_size : int
            The number of rows in each batch.
        count : int, optional
            How many batches to give. By default there is no end.
        prefetch : int
            How many batches to keep ready.
        **options
            The other arguments of `sample`.

        Returns
        -------
        Prefetcher
            An iterator of batches. If a `sample` raises, so does the iterator. It waits for the ids of a `Queue`.
        """
        return batches(functools.partial(next_batch_of, self), batch_size, count, prefetch, options)


def own_state(mix: Mix) -> dict[str, Any]:
    """`Mix.state_dict` without the buffers' random states. It leaves their caches alone, so it is cheap."""
    selectors = [getattr(one, "state_dict", lambda: None)() for one in mix.selectors]
    return {"shares": mix._shares.tolist(), "owed": mix._owed.tolist(), "selectors": selectors}


def load_own_state(mix: Mix, state: Mapping[str, Any]) -> None:
    def keys_of_selectors(state: Mapping[str, Any]) -> list[list[str] | None]:
        return [one and sorted(one) for one in state["selectors"]]

    saved, found = keys_of_selectors(state), keys_of_selectors(own_state(mix))
    if saved != found:
        raise ValueError(
            f"got the state of a mix of {len(saved)} buffers whose selectors keep {saved}, expected {len(found)} "
            f"whose selectors keep {found}; make the mix as it was when it was saved"
        )
    for selector, selector_state in zip(mix.selectors, state["selectors"], strict=True):
        if selector_state is not None:
            cast(Epochs, selector).load_state_dict(selector_state)
    mix._shares, mix._owed = np.array(state["shares"], float), np.array(state["owed"], float)


def next_batch_of(source: Any, size: int, **options: Any) -> Batch:
    """`sample` of a buffer of any kind or a mix, for an iterator. It waits for the ids of a queue."""
    if isinstance(source, Mix) and any(isinstance(one, Queue) for one in source.selectors):
        return source._sample(size, True, **options)
    return next_batch(source, size, **options)
