"""The base of the adapters in which a value's type may change from one step to the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..buffer import Internals, ReplayBuffer
from ..bulk.blocks import block_rows
from ..sampling.steps import Steps
from ..schema.field import Array, flatten, nest
from ..schema.kinds import step_bytes
from ._base import NOTES, Adapter
from ._forms import Form, Misfit, Rows, columns, encode, fit, widen

Step = Mapping[str, Any]
Run = tuple[Sequence[Step], bool]
"""Consecutive steps, and whether an episode ends after them."""
Runs = Callable[[], Iterator[Run]]
"""Makes a new iterator over the same runs on each call, since a rewrite may have to start over."""

# These limit how many steps exist twice in memory, as arrays and as Python objects.
_MAX_DECODED_STEPS = 4096
_MAX_ENCODED_STEPS = 256


class Loose(Adapter):
    """An adapter that rewrites its store with a wider form whenever a step does not fit the current one.

    A form only gets wider, so that happens only a few times for each field.

    The store's notes also have "form", and after a rewrite "offset": the number of pushes less the store's `stop`.
    """

    _has_fixed_schema = False

    def __len__(self) -> int:
        """The number of live steps."""
        return len(self.store)

    def _push_count(self) -> int:
        # The ids of a rewritten store start at 0 again, so `stop` alone is too small.
        return int(self.store.stop + self._notes().get("offset", 0))

    def _form(self) -> Form | None:
        """The form of the stored steps, or None before the first step."""

        def current(steps: Steps) -> Form | None:
            # A rewrite by any process empties this cache. The schema would not tell: text and JSON have the same one.
            return steps.cached(Form, lambda: Form.load(self._notes()["form"])) if steps.stop else None

        return Internals(self.store).read(current)

    def _push(self, step: Step) -> None:
        form = self._form()
        if form is None:
            form = widen(None, step)
            row = encode(form, step)
            self._update_notes(form=form.dump())
        else:
            try:
                row = encode(form, step)
            except Misfit:
                self._widen_and_push(form, step)
                return
        self.store.add(nest(row))

    def _widen_and_push(self, form: Form, step: Step) -> None:
        buffer = self.store
        notes = self._notes()
        wider = widen(form, step)
        encode(wider, step)  # if the step cannot be stored at all, raise before the slow rewrite
        block_size = min(_MAX_DECODED_STEPS, block_rows(step_bytes(buffer.schema)))
        table = buffer.episodes()
        episode_stops = table["last_id"][table["end"] != "open"] + 1

        def runs() -> Iterator[Run]:
            yield from _stored_runs(buffer, form, episode_stops, block_size)
            yield [step], False

        kept_notes = {"split": notes["split"]} if "split" in notes else {}
        self._rewrite(wider, runs, buffer.capacity, self._push_count() + 1, **kept_notes)

    def _replace_steps(self, steps: Sequence[Step], capacity: int | None, pushes: int, **notes: Any) -> None:
        """Replace the store's contents by `steps`, which count as the newest of `pushes` steps."""

        def runs() -> Iterator[Run]:
            for first in range(0, len(steps), _MAX_ENCODED_STEPS):
                yield steps[first : first + _MAX_ENCODED_STEPS], False

        self._rewrite(fit(None, steps), runs, capacity, pushes, **notes)

    def _rewrite(self, form: Form | None, runs: Runs, capacity: int | None, pushes: int, **notes: Any) -> None:
        """Replace the store's contents by the steps of `runs`, in `form` or a wider one. None leaves it empty."""
        while True:
            try:
                with self._replacing(capacity, chunk_length(notes.get("split"), capacity), **notes) as new:
                    if form is not None:
                        _write_runs(new, form, runs, pushes)
                break
            except Misfit:
                form = fit(form, (step for steps, _ in runs() for step in steps))

    def _sample(self, batch_size: int, rng: np.random.Generator) -> Rows:
        stored: dict[str, Array] = flatten(self.store.sample(batch_size, replace=False, rng=rng))
        form = self._form()
        assert form is not None
        return Rows(form, stored)


def chunk_length(split: int | None, capacity: int | None) -> int | None:
    """`split`, but no more than the capacity, because a longer chunk would only keep expired steps on disk."""
    return min(split, capacity) if split and capacity else split


def _stored_runs(buffer: ReplayBuffer, form: Form, episode_stops: Array, block_size: int) -> Iterator[Run]:
    """Decode the live steps a block at a time. `episode_stops` has the id after each ended episode's last step."""
    for first in range(buffer.start, buffer.stop, block_size):
        ids = range(first, min(buffer.stop, first + block_size))
        steps = Rows(form, flatten(buffer.get(ids))).steps()
        in_block = (episode_stops > first) & (episode_stops <= first + block_size)
        start = 0
        for stop in np.sort(episode_stops[in_block] - first).tolist():
            yield steps[start:stop], True
            start = stop
        yield steps[start:], False


def _write_runs(new: ReplayBuffer, form: Form, runs: Runs, pushes: int) -> None:
    for steps, ends_episode in runs():
        if steps:
            new.extend(nest(columns(form, steps)))
        if ends_episode:
            new.end_episode()
    new.attrs[NOTES] = {**new.attrs[NOTES], "form": form.dump(), "offset": pushes - new.stop}
