"""The base of the adapters in which a value's type may change from one step to the next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.seeds import Seeds
from ..buffer import ReplayBuffer
from ..errors import BusyError
from ..internals import Internals
from ..sampling.steps import Steps
from ..schema.field import Field
from ..schema.names import flatten, nest
from ._adapter import Adapter
from ._contents import NOTES, Contents, StepBlock, read_contents
from ._conversion import convert, with_exact
from ._copies import is_being_sent
from ._flags import ENDED, end_field, with_done_as, with_end_field
from ._forms import Decoder, DoesNotFit, Form, columns, encode, fit, widen
from ._seeds import rng_from_random

Step = Mapping[str, Any]

_MAX_ENCODED_STEPS = 256  # this limits how many steps exist twice in memory, as arrays and as Python objects


def stored_form(buffer: ReplayBuffer) -> Form | None:
    """The form of the stored steps, or None before the first step."""

    def current(steps: Steps) -> Form | None:
        # A rewrite by any process empties this cache. Comparing schemas would miss one from text to JSON.
        return steps.cached(Form, lambda: Form.load(buffer.attrs[NOTES]["form"])) if steps.stop else None

    return Internals(buffer).read(current)


def chunk_length(split: int | None, capacity: int | None) -> int | None:
    """`split`, but no more than the capacity, because a longer chunk would only keep expired steps on disk."""
    return min(split, capacity) if split and capacity else split


def _added_fields(contents: Contents, form: Form) -> dict[str, Field]:
    """The fields that the user has added to a store whose steps have `form`."""
    own = form.field_names() | {end_field(form)}
    return {name: field for name, field in contents.schema.items() if name not in own}


def _converted_rows(rows: dict[str, Array], old: Form, new: Form, added: Iterable[str]) -> dict[str, Array]:
    return with_end_field(new, convert(old, new, rows)) | {name: rows[name] for name in added}


class WideningAdapter(Adapter):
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
        """The fields to declare for steps of this form. If `done` is declared as mutable, `ENDED` must be so too."""
        if "done" in self._schema and end_field(form) == ENDED:
            return {**self._schema, ENDED: self._schema["done"]}
        return self._schema

    def _push(self, step: Step) -> None:
        form = self._form()
        if form is None:
            form = with_done_as(widen(None, step), mask=self._mask)
            row = encode(form, step)
            if end_field(form) == ENDED:
                # Until the first step, opening the store again can still change its fields and its ends.
                ReplayBuffer(self.store.path, schema=self._declared(form), ends=ENDED, mode="r+").close()
            self._update_notes(form=form.dump())
        else:
            try:
                row = encode(form, step)
            except DoesNotFit:
                self._widen_and_push(form, step)
                return
        self.store.add(nest(with_end_field(form, row)))

    def _widen_and_push(self, form: Form, step: Step) -> None:
        wider = with_exact(form, widen(form, step), self.store)
        new_rows = with_end_field(wider, columns(wider, [step]))  # if it cannot be stored, raise before the rewrite
        contents = read_contents(self.store, new_rows)
        added = _added_fields(contents, form)

        def widened(block: StepBlock) -> StepBlock:
            if block.rows is new_rows:
                return block
            return block._replace(rows=_converted_rows(block.rows, form, wider, added))

        try:
            self._replace(self._in_form(contents, wider, map(widened, contents.blocks), added))
        except BusyError:
            before = dict(form.parts)
            changed = {key: step.get(key) for key, part in wider.parts if part != before.get(key)}
            raise BusyError(
                f"got {changed!r:.100}, which the columns of {self.store.path} cannot hold. They cannot be widened "
                "while the memory is shared, so give the first step the widest types, such as 0.0 in place of 0"
            ) from None

    def _in_form(
        self, contents: Contents, form: Form, blocks: Iterable[StepBlock], added: Mapping[str, Field]
    ) -> Contents:
        """`contents`, with `blocks` in the place of its own steps. They have `form`, and also the fields `added`."""
        notes = {**contents.attrs[NOTES], "form": form.dump()}
        return replace(
            contents,
            split=chunk_length(notes.get("split"), contents.capacity),
            schema={**self._declared(form), **added},
            ends=(end_field(form),),
            attrs={**contents.attrs, NOTES: notes},
            blocks=blocks,
        )

    def _with_own_mask_setting(self, contents: Contents, form: Form) -> Contents:
        """`contents`, whose steps have `form`, with `done` read as `_mask` says. That gives them new episodes."""
        new, added = with_done_as(form, mask=self._mask), _added_fields(contents, form)

        def converted(block: StepBlock) -> StepBlock:
            rows = _converted_rows(block.rows, form, new, added)
            return StepBlock.of_one_stream(rows)._replace(priorities=block.priorities)

        in_new_form = self._in_form(contents, new, map(converted, contents.blocks), added)
        return replace(in_new_form, stream_count=1, lost_steps=())

    def _replace_steps(self, steps: Sequence[Step], capacity: int | None, pushes: int, **notes: Any) -> None:
        """Replace the store's contents by `steps`, which count as the newest of `pushes` steps."""
        split = chunk_length(notes.get("split"), capacity)
        empty = Contents(capacity, split, self._schema, None, {NOTES: self._initial_notes(notes)}, pushes, ())

        def write(form: Form) -> None:
            starts = range(0, len(steps), _MAX_ENCODED_STEPS)
            encoded = (columns(form, steps[first : first + _MAX_ENCODED_STEPS]) for first in starts)
            blocks = (StepBlock.of_one_stream(with_end_field(form, rows)) for rows in encoded)
            self._replace(self._in_form(empty, form, blocks, {}))

        form = fit(None, steps)
        if form is None:
            self._replace(empty)
            return
        form = with_done_as(form, mask=self._mask)
        try:
            write(form)
        except DoesNotFit:  # this is the rare case in which `fit` needs a second call
            write(fit(form, steps) or form)

    def _sample(self, batch_size: int) -> Decoder:
        rng = self._seeds.rng if self._seeds else (self._rng or rng_from_random())
        stored: dict[str, Array] = flatten(self.store.sample(batch_size, replace=False, rng=rng))
        form = self._form()
        assert form is not None
        return Decoder(form, stored)
