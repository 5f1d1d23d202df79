"""What the rest of this package may do with a buffer, beyond its public methods."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from . import checkpoints
from ._util.arrays import Array
from ._util.paths import absolute
from ._util.warn import warn
from .batch import Batch
from .buffer import ReplayBuffer
from .errors import DamageError
from .sampling.draw import Selector, View
from .sampling.members import members_of
from .sampling.steps import Steps, reader_of
from .sampling.table import history_rows
from .sampling.waiting import sample_within_limit
from .store import labelling
from .store.bucket.client import Bucket
from .store.damage import describe
from .store.layout import PRIORITY
from .store.log import history
from .store.log.file import LOG_REMEDY
from .store.log.labels import Entries
from .store.log.state import HistoryState
from .store.meta import Meta
from .subset import StepSource, Subset, sampler_and_choices

T = TypeVar("T")


class Internals:
    """A way into a buffer, or a subset of one. It is not for users."""

    def __init__(self, source: StepSource) -> None:
        self._source = source  # a buffer closes when it is dropped, so this reference keeps it open
        self._sampler, self._choices = sampler_and_choices(source)
        self._store, self.path = self._sampler.store, self._sampler.path

    def read(self, action: Callable[[Steps], T]) -> T:
        """Call `action` with the live steps, as a view is called."""
        return self._sampler.read(action)

    def draw(self, action: Callable[[Steps], T]) -> T:
        """`read`, with the steps as a selector is given them, so that hidden ones and a subset count."""
        return self._sampler.read(action, None, self._choices)

    def sample_undoably(
        self,
        size: int,
        replace: bool,
        fields: tuple[str, ...] | None,
        selector: Selector | None,
        view: View | None,
        rng: np.random.Generator | None,
    ) -> tuple[Batch, Callable[[], None]]:
        """`sample` with a rate limit or a queue, and a function that gives the batch's ids back to those."""
        sampler, request = self._sampler, (size, replace, fields, selector, view, None)
        undo: list[Callable[[], None]] = []

        def sample(steps: Steps, *request: Any) -> Batch:
            nonlocal undo
            batch = sampler.sample(steps, *request)
            undo = reader_of(steps).undo  # the reader starts a new list once this read has succeeded
            return batch

        def give_back() -> None:
            with self._store.reader.lock:
                while undo:
                    undo.pop()()

        if sampler.is_limited:
            return sample_within_limit(sampler, self._choices, sample, request, rng), give_back
        return sampler.read(lambda steps: sample(steps, *request), rng, self._choices), give_back

    def member_mask(self, ids: range) -> Array | None:
        """See `bulk.blocks.Keep`."""
        return self._sampler.member_mask(self._choices, ids)

    def same_episodes_of(self, other: ReplayBuffer) -> StepSource:
        """The same subset, if this is one, of a snapshot."""
        return Subset(other, self._choices) if self._choices.parts else other

    def labels(self, first_ids: Array) -> dict[str, Array]:
        """See `Sampler.labels`."""
        return self._sampler.labels(first_ids)

    def label(self, entries: Mapping[str, Entries]) -> None:
        """Store labels without checking their ids."""
        labelling.label(self._store.writing(), entries)

    def history(self) -> tuple[HistoryState, Array]:
        """The history's rows, in the order of their first ids."""
        return self.read(lambda _: history_rows(self._store.reader))

    def require_sound_log(self) -> None:
        """Raise `DamageError` if the labels or the history do not match their checksums."""
        if damage := self._store.reader.verify_log():
            raise DamageError(f"{describe(damage)}. {LOG_REMEDY}", damage)

    def warn_of_hidden(self, ids: Array, reader: str) -> None:
        """For interfaces that address steps by their place in a ring. Call it right after reading `ids`."""

        def has_hidden(steps: Steps) -> bool:
            members = members_of(steps)
            return members is not None and not members.mask(ids[ids >= steps.start]).all()

        if self._sampler.may_hide and self.draw(has_hidden):
            warn(f"{reader} has read hidden steps of {self.path}, since it goes by slots. A `copy` leaves them out")

    def replace_history(self, state: HistoryState, rows: Array) -> None:
        """Only for a new store that has no open episode, and that nobody else can see yet."""
        session = self._store.writing()
        session.commit(change=lambda meta: replace(meta, history=history.rewrite(session.root, state, rows)))

    @property
    def rng(self) -> np.random.Generator:
        """The buffer's own random stream."""
        return self._sampler.seeds.rng

    @property
    def seed(self) -> Hashable:
        """The seed of that stream, which is random unless one was given."""
        seed: Hashable = self._sampler.seeds.entropy
        return seed

    def save_random_state(self) -> str:
        return self._sampler.save_random_state()

    def load_random_state(self, state: str) -> None:
        self._sampler.load_random_state(state)

    def snapshot(self, place: str | Bucket, *, overwrite: bool) -> range:
        """`ReplayBuffer.snapshot`, which returns the snapshot's ids."""
        meta = self._store.snapshot(place, overwrite=overwrite, progress=None)
        return range(meta.start, meta.stop)

    def note_resumed_from(self, checkpoint: str) -> None:
        """See `Store.resumed_from`."""
        self._store.resumed_from = checkpoint

    def go_back(self, checkpoint: str | os.PathLike[str]) -> str | None:
        """See `checkpoints.go_back`."""
        return checkpoints.go_back(self._store, absolute(checkpoint))

    def meta(self) -> Meta:
        """The store's metadata."""
        return self._store.state()[0]

    def set_priorities(self, ids: Array, priorities: Array) -> None:
        """Both have one axis. The priorities are valid float32s."""
        self._store.writing().update(ids, {PRIORITY: priorities})

    def raise_initial_priority(self, priority: float) -> None:
        """Give new steps at least this priority."""
        self._store.writing().raise_priority(priority)


def buffer_of(source: StepSource) -> ReplayBuffer:
    """The buffer itself, or that of a subset."""
    return cast(ReplayBuffer, source.buffer if isinstance(source, Subset) else source)
