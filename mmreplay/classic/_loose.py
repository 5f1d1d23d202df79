"""The base of the adapters in which a value's type may change from one step to the next."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.seeds import Seeds
from ..buffer import Internals, ReplayBuffer
from ..errors import BusyError
from ..sampling.steps import Steps
from ..schema.field import Array, Field, flatten, nest
from ._base import Adapter, global_rng
from ._contents import NOTES, Contents, Piece, read_contents
from ._copies import is_being_sent
from ._flags import ENDED, as_mask, end_field, with_end_field
from ._forms import Form, Misfit, Rows, columns, encode, fit, widen
from ._reform import convert, with_exact

Step = Mapping[str, Any]

_MAX_ENCODED_STEPS = 256  # this limits how many steps exist twice in memory, as arrays and as Python objects


def stored_form(buffer: ReplayBuffer) -> Form | None:
    """The form of the stored steps, or None before the first step."""

    def current(steps: Steps) -> Form | None:
        # A rewrite by any process empties this cache. The schema would not tell: text and JSON have the same one.
        return steps.cached(Form, lambda: Form.load(buffer.attrs[NOTES]["form"])) if steps.stop else None

    return Internals(buffer).read(current)


def own_seeds(seed: Any) -> Seeds | None:
    """The random stream for a constructor's `seed`."""
    if seed is None:
        return None
    # `random.Random` takes seeds that numpy refuses, such as negative ones, but not numpy's integers.
    return Seeds(random.Random(int(seed) if isinstance(seed, np.integer) else seed).getrandbits(128), ())


def chunk_length(split: int | None, capacity: int | None) -> int | None:
    """`split`, but no more than the capacity, because a longer chunk would only keep expired steps on disk."""
    return min(split, capacity) if split and capacity else split


def _one_stream(blocks: Iterable[dict[str, Array]], form: Form) -> Iterator[Piece]:
    """Blocks of steps whose episodes end only where their flags say."""
    for rows in blocks:
        count = len(next(iter(rows.values())))
        yield Piece(with_end_field(form, rows), np.zeros(count, np.int64), np.zeros(count, bool))


class Loose(Adapter):
    """An adapter that rewrites its store with a wider form whenever a step does not fit the current one.

    A form only gets wider, so that happens only a few times for each field. The store's notes also have "form".
    """

    _has_fixed_schema = False
    _mask = False
    """Whether a step's `done` is a mask, in which 0 ends the episode."""
    _seeds: Seeds | None = None
    _rng: np.random.Generator | None = None
    """What pickles of release 0.1 have in the place of `_seeds`."""

    def __len__(self) -> int:
        """The number of live steps."""
        return len(self.store)

    def _pickled_state(self, state: dict[str, Any]) -> dict[str, Any]:
        state = super()._pickled_state(state)
        if self._seeds and is_being_sent():  # or all workers would draw the same batches
            state["_seeds"] = Seeds(*self._seeds.child())
        return state

    def _form(self) -> Form | None:
        return stored_form(self.store)

    def _declared(self, form: Form) -> dict[str, Field]:
        """The fields to declare for steps of this form. If `done` can be changed, so can what follows from it."""
        if "done" in self._schema and end_field(form) == ENDED:
            return {**self._schema, ENDED: self._schema["done"]}
        return self._schema

    def _push(self, step: Step) -> None:
        form = self._form()
        if form is None:
            form = as_mask(widen(None, step), self._mask)
            row = encode(form, step)
            if end_field(form) == ENDED:  # opening a store that has no step yet adds to what it declares
                ReplayBuffer(self.store.path, schema=self._declared(form), ends=ENDED, mode="r+").close()
            self._update_notes(form=form.dump())
        else:
            try:
                row = encode(form, step)
            except Misfit:
                self._widen_and_push(form, step)
                return
        self.store.add(nest(with_end_field(form, row)))

    def _widen_and_push(self, form: Form, step: Step) -> None:
        wider = with_exact(form, widen(form, step), self.store)
        new_rows = with_end_field(wider, columns(wider, [step]))  # if it cannot be stored, raise before the rewrite
        contents = read_contents(self.store, new_rows)

        def widened(piece: Piece) -> Piece:
            if piece.rows is new_rows:
                return piece
            return piece._replace(rows=with_end_field(wider, convert(form, wider, piece.rows)))

        try:
            self._replace(self._in_form(contents, wider, map(widened, contents.pieces)))
        except BusyError:
            before = dict(form.parts)
            changed = {key: step.get(key) for key, part in wider.parts if part != before.get(key)}
            raise BusyError(
                f"got {changed!r:.100}, which the columns of {self.store.path} cannot hold. They cannot be widened "
                "while the memory is shared, so give the first step the widest types, such as 0.0 in place of 0"
            ) from None

    def _in_form(self, contents: Contents, form: Form, pieces: Iterable[Piece]) -> Contents:
        """`contents`, with steps of another form in the place of its own."""
        notes = {**contents.attrs[NOTES], "form": form.dump()}
        return replace(
            contents,
            split=chunk_length(notes.get("split"), contents.capacity),
            schema=self._declared(form),
            ends=(end_field(form),),
            attrs={**contents.attrs, NOTES: notes},
            pieces=pieces,
        )

    def _reinterpreted(self, contents: Contents, form: Form) -> Contents:
        """`contents`, which have `form`, with `done` taken as this adapter takes it, and the episodes found anew."""
        new = as_mask(form, self._mask)
        pieces = _one_stream((convert(form, new, piece.rows) for piece in contents.pieces), new)
        return replace(self._in_form(contents, new, pieces), stream_count=1, lost_steps=())

    def _replace_steps(self, steps: Sequence[Step], capacity: int | None, pushes: int, **notes: Any) -> None:
        """Replace the store's contents by `steps`, which count as the newest of `pushes` steps."""
        split = chunk_length(notes.get("split"), capacity)
        empty = Contents(capacity, split, self._schema, None, {NOTES: self._initial_notes(notes)}, pushes, ())

        def write(form: Form) -> None:
            starts = range(0, len(steps), _MAX_ENCODED_STEPS)
            blocks = (columns(form, steps[first : first + _MAX_ENCODED_STEPS]) for first in starts)
            self._replace(self._in_form(empty, form, _one_stream(blocks, form)))

        form = fit(None, steps)
        if form is None:
            self._replace(empty)
            return
        form = as_mask(form, self._mask)
        try:
            write(form)
        except Misfit:
            write(fit(form, steps) or form)

    def _sample(self, batch_size: int) -> Rows:
        rng = self._seeds.rng if self._seeds else self._rng or global_rng()
        stored: dict[str, Array] = flatten(self.store.sample(batch_size, replace=False, rng=rng))
        form = self._form()
        assert form is not None
        return Rows(form, stored)
