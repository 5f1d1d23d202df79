"""The adapters whose steps may change type from one to the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..buffer import ReplayBuffer
from ..bulk.blocks import block_rows
from ..schema.field import Array, Field, flatten, nest
from ..schema.kinds import step_bytes
from ._base import NOTES, Adapter, AnyPath
from ._forms import Form, Misfit, Rows, columns, encode, fit, widen

Step = Mapping[str, Any]
Runs = Callable[[], Iterator[tuple[Sequence[Step], bool]]]
"""Gives runs of steps, each with whether an episode ends after it."""


class Loose(Adapter):
    """A step that the columns cannot hold has the store rewritten with wider ones, which happens few times a field."""

    _declared = False
    _known: tuple[dict[str, Field], Form] | None = None

    def __len__(self) -> int:
        return len(self.store)

    def _pushes(self) -> int:
        # A rewritten store counts its ids from 0 again.
        return int(self.store.stop + self._notes().get("offset", 0))

    def _form(self) -> Form | None:
        schema = self.store.schema  # another process may have widened it
        if self._known is None or self._known[0] != schema:
            self._known = (schema, Form.load(self._notes()["form"])) if self.store.stop else None
        return self._known and self._known[1]

    def _push(self, step: Step) -> None:
        if (form := self._form()) is None:
            row = encode(form := widen(None, step), step)
            self._note(form=form.dump())
        else:
            try:
                row = encode(form, step)
            except Misfit:
                return self._widen(form, step)
        self.store.add(nest(row))

    def _widen(self, form: Form, step: Step) -> None:
        store, notes = self.store, self._notes()
        encode(wider := widen(form, step), step)  # refuse a bad step before the long part
        size = min(4096, block_rows(step_bytes(store.schema)))
        table = store.episodes()
        cuts = table["last_id"][table["end"] != "open"] + 1

        def runs() -> Iterator[tuple[Sequence[Step], bool]]:
            for lo in range(store.start, store.stop, size):
                steps = Rows(form, flatten(store.get(range(lo, min(store.stop, lo + size))))).steps()
                at = 0
                for cut in np.sort(cuts[(cuts > lo) & (cuts <= lo + size)] - lo).tolist():
                    yield steps[at:cut], True
                    at = cut
                yield steps[at:], False
            yield [step], False

        kept = {"split": notes["split"]} if "split" in notes else {}
        self._rebuild(wider, runs, store.capacity, self._pushes() + 1, **kept)

    def _adopt(self, steps: Sequence[Step], capacity: int | None, pushes: int, **notes: Any) -> None:
        """Hold just `steps`, as the newest of `pushes`."""

        def runs() -> Iterator[tuple[Sequence[Step], bool]]:
            return ((steps[lo : lo + 256], False) for lo in range(0, len(steps), 256))

        self._rebuild(fit(None, steps), runs, capacity, pushes, **notes)

    def _rebuild(self, form: Form | None, runs: Runs, capacity: int | None, pushes: int, **notes: Any) -> None:
        while True:
            try:
                with self._replacing(capacity, chunk(notes.get("split"), capacity), **notes) as new:
                    if form is not None:
                        _fill(new, form, runs, pushes)
                break
            except Misfit:
                form = fit(form, (step for steps, _ in runs() for step in steps))
        self._known = None

    def _restore(self, path: AnyPath) -> None:
        self._known = None
        super()._restore(path)

    def _sample(self, batch_size: int, rng: np.random.Generator) -> Rows:
        stored: dict[str, Array] = flatten(self.store.sample(batch_size, replace=False, rng=rng))
        form = self._form()
        assert form is not None
        return Rows(form, stored)


def chunk(split: int | None, capacity: int | None) -> int | None:
    """A chunk longer than the ring would only keep expired steps on disk."""
    return split and min(split, capacity or split)


def _fill(new: ReplayBuffer, form: Form, runs: Runs, pushes: int) -> None:
    for steps, ended in runs():
        if steps:
            new.extend(nest(columns(form, steps)))
        if ended:
            new.end_episode()
    new.attrs[NOTES] = {**new.attrs[NOTES], "form": form.dump(), "offset": pushes - new.stop}
