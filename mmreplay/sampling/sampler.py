"""From a request to a batch: a selector picks ids, and a view reads around them."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._util.arrays import NO_IDS, Array, first_of_each, is_among
from .._util.seeds import Seeds
from .._util.warn import warn
from ..batch import Batch, Rows
from ..errors import NotEnoughStepsError, SchemaError
from ..schema.kinds import Kind, Ragged, kind_of
from ..schema.labels import HIDDEN
from ..schema.names import flatten, nest, select
from ..schema.ragged import LENGTHS, holds_arrays, pad
from ..schema.values import as_ids
from ..store.log.labels import FINISHED_LABEL
from ..store.store import Store
from .choices import Choices
from .draw import Draw, Selector, View, uniform
from .episodes import require_first_ids
from .labels import Labels, all_labels
from .members import Members, members_of
from .steps import Steps
from .table import Table, history_table, live_table, pick_rows, without_hidden

T = TypeVar("T")
Fields = tuple[str, ...] | None

_MEMBER_ROUNDS = 4
_OWN_MODULES = f"{__package__}."
_MOST_FRUITLESS_CALLS = 200  # of a user's selector, in a row


class _Selection(NamedTuple):
    """The fields that one value of `fields=` stands for."""

    names: tuple[str, ...]
    kinds: dict[str, Kind]
    are_nested: bool
    ragged: tuple[str, ...]
    store_has_ragged: bool
    """A view may read such a field even if it was not asked for."""


class Sampler:
    """The reading side of one buffer. It keeps the `Steps`, and so their cache, while ids stand for the same steps."""

    _steps: Steps

    def __init__(self, store: Store, seeds: Seeds) -> None:
        self.store, self.seeds = store, seeds
        self.path, self.is_limited, self.lead = store.path, store.limit is not None, store.lead
        self._generation: object = None
        self._selections: dict[Fields, _Selection] = {}
        self._members: weakref.WeakKeyDictionary[Choices, Members] = weakref.WeakKeyDictionary()
        self.may_hide = False
        """Whether the store had the label "hidden" at the last read."""

    def read(
        self, action: Callable[[Steps], T], rng: np.random.Generator | None = None, choices: Choices | None = None
    ) -> T:
        """Call `action` with the live steps. It runs again if a chunk expires or the store is replaced under it.

        With `choices`, only the members may be drawn from the steps; see `members_of`.
        """
        store = self.store
        reader = store.reader
        if not store.background_started:
            store.start_background()

        def act() -> T:
            if reader.generation is not self._generation:
                self._steps, self._selections = Steps(weakref.proxy(reader)), {}
                self._members.clear()
                self.may_hide = reader.meta.labels is not None and HIDDEN in reader.meta.labels.types
                self._generation = reader.generation
            steps = self._steps
            steps.rng = rng or self.seeds.rng
            if choices is not None and (self.may_hide or choices.parts):
                steps = self._caught_up(choices, thorough=False).steps
                steps.rng = self._steps.rng
            return action(steps)

        return reader.read(act)

    def ask(self, choices: Choices, question: Callable[[Members], T]) -> T:
        """`read`, for a question about the members. Unlike a draw, it always notices a writer that was killed."""
        return self.read(lambda _: question(self._caught_up(choices, thorough=True)))

    def member_mask(self, choices: Choices, ids: range) -> Array | None:
        """A mask of the members among live ids, or None if all steps are."""

        def mask(steps: Steps) -> Array | None:
            steps.require_live(ids)
            return self._caught_up(choices, thorough=True).mask(ids) if self.may_hide or choices.parts else None

        return self.read(mask)

    def _caught_up(self, choices: Choices, *, thorough: bool) -> Members:
        members = self._members.get(choices)
        if members is None or not members.is_current():
            members = self._members[choices] = Members(weakref.proxy(self.store.reader), self._steps, choices)
        members.catch_up(thorough=thorough)
        return members

    def table(self, choices: Choices, reward: str | None, hidden: bool, history: bool) -> Table:
        """`ReplayBuffer.episodes`."""

        def make(steps: Steps) -> Table:
            reader = self.store.reader
            labels = all_labels(reader)
            table = history_table(reader, labels, reward) if history else live_table(steps, labels, reward)
            if hidden:
                table.setdefault(HIDDEN, np.zeros(len(table["first_id"]), bool))
            if choices.parts and not (hidden or history):
                return pick_rows(table, self._caught_up(choices, thorough=True).has(table["first_id"]))
            return choices.pick(table if hidden else without_hidden(table))

        return self.read(make)

    def labels(self, first_ids: Array) -> dict[str, Array]:
        """The values of each label, and under the key `FINISHED`, whether the episodes were ended with labels."""

        def find(_: Steps) -> dict[str, Array]:
            labels = all_labels(self.store.reader)
            return {name: labels.get(name, first_ids) for name in (*labels.types, FINISHED_LABEL)}

        return self.read(find)

    def require_episodes(self, first_ids: Array, taker: str) -> None:
        """Raise unless each id starts an episode, as far as the store can still tell."""

        def check(steps: Steps) -> None:
            reader, expired = self.store.reader, first_ids[first_ids < steps.start]
            require_first_ids(steps, first_ids[first_ids >= steps.start], taker)
            if len(expired) and reader.meta.history:
                known = history_table(reader, Labels(reader), None)["first_id"]
                if not (are_known := is_among(expired, known)).all():
                    raise SchemaError(
                        f"{taker} got the id {expired[~are_known][0]}, which starts no episode in the history of "
                        f'{steps.path}. Expected values of the column "first_id" of episodes(history=True)'
                    )
            elif len(expired):
                steps.require_live(expired[expired < 0])

        self.read(check)

    def forget(self) -> None:
        """Free what the selectors have cached."""
        with self.store.reader.lock:
            if not self.store.reader.busy:
                self._generation = None
                self._members.clear()
                vars(self).pop("_steps", None)

    # What a selector draws can depend on its caches, and so on earlier calls. A run that resumes has none, so the run
    # that saves drops its own too.

    def save_random_state(self) -> str:
        with self.store.reader.lock:
            self.forget()
            return self.seeds.dump()

    def load_random_state(self, state: str) -> None:
        with self.store.reader.lock:
            self.forget()
            self.seeds.load(state)

    # The two methods below are actions for `read`.

    def sample(
        self,
        steps: Steps,
        size: int,
        replace: bool,
        fields: Fields,
        selector: Selector | None,
        view: View | None,
        out: Batch | None,
    ) -> Batch:
        if view is not None or selector is not None:
            require_protocols(selector, view)
        count = len(steps)
        if not count:
            raise NotEnoughStepsError(f"cannot sample {size} from {steps.path}: it is empty")
        members = members_of(steps) if type(steps) is not Steps else None
        if selector is None and replace and (view is None or not hasattr(view, "fits")):
            if members is None:
                ids = uniform(steps.rng, count, size)
                ids += steps.start
                return self._batch(steps, ids, fields, view, out)
            if len(ids := _draw_members(steps, members, size)) == size:
                return self._batch(steps, ids, fields, view, out)
        draw = Draw(steps, size, replace, view, selector)
        if members is not None:
            ids = _select_members(selector, draw, members)
        elif selector is None:
            ids = draw.evenly(range(steps.start, steps.stop))
        elif getattr(selector, "ids_are_final", False):
            ids = _proposal(selector, draw)
        else:
            ids = _select(selector, draw, _proposal(selector, draw))
        batch = self._batch(steps, ids, fields, view, out)
        if draw.weights is not None:
            batch.weights = draw.weights
        return batch

    def get(self, steps: Steps, ids: Array | range, fields: Fields, view: View | None, out: Batch | None) -> Batch:
        steps.require_live(ids)
        if view is None and isinstance(ids, range) and ids.step == 1:
            return self._batch(steps, ids, fields, None, out)
        ids = as_ids(ids).copy()
        if view is not None:
            require_protocols(None, view)
            fit = Draw(steps, ids.size, True, view).fits(ids.ravel())
            if not fit.all():
                raise NotEnoughStepsError(f"{view} does not fit at id {ids.ravel()[~fit][0]} of {steps.path}")
        return self._batch(steps, ids, fields, view, out)

    def _batch(self, steps: Steps, ids: Any, fields: Fields, view: View | None, out: Batch | None) -> Batch:
        """Read at ids that are known to be live. Without a view, this goes to the store directly, for speed."""
        selection = self._selections.get(fields)
        if selection is None:
            try:
                selection = self._selections[fields] = _selection(steps, fields)
            except SchemaError as error:
                if view is not None:
                    error.add_note("fields= names only stored fields. Those that a view makes come with their sources.")
                raise
        names, kinds, are_nested, ragged, store_has_ragged = selection
        columns = self.store.reader.columns
        attributes: dict[str, Array] = {}
        if ragged and out is not None:
            raise SchemaError(
                f"got out= with the ragged field {ragged[0]!r}, whose shape differs from batch to batch; omit out=, or "
                "leave that field out with fields="
            )
        if view is not None:
            rows, attributes = view.read(steps, ids.ravel(), names)
            if not type(view).__module__.startswith(_OWN_MODULES):  # the built-in ones are tested, and must be quick
                _check_row_counts(view, rows, ids.size)
            if store_has_ragged:
                rows, attributes = _padded(steps, rows, attributes)
            if ids.ndim != 1:
                rows, attributes = unravel(rows, ids.shape), unravel(attributes, ids.shape)
            if out is None:
                out = Batch(nest(rows))
            else:
                _fill(_targets(out, {name: (some.shape, some.dtype) for name, some in rows.items()}), rows)
        elif ragged and columns is not None:
            lengths: dict[str, Array] = {}
            has_axes = getattr(ids, "ndim", 0) > 0
            rows = columns.take(names, ids, None, lengths) if has_axes else columns.read(names, ids)
            rows, attributes = _padded(steps, rows, {LENGTHS + name: some for name, some in lengths.items()})
            out = Batch(nest(rows))
        elif out is None:
            rows = {} if columns is None else columns.read(names, ids)
            batch = Batch(nest(rows) if are_nested else rows)
            batch.ids = np.arange(ids.start, ids.stop) if type(ids) is range else ids
            return batch
        else:
            leading = (len(ids),) if type(ids) is range else ids.shape
            targets = _targets(out, {name: (leading + kind.shape, kind.dtype) for name, kind in kinds.items()})
            if columns is not None:
                _fill(targets, columns.read(names, ids, targets))
        vars(out).clear()
        vars(out).update(attributes, ids=as_ids(ids))
        return out


def _selection(steps: Steps, fields: Fields) -> _Selection:
    names = tuple(steps.schema) if fields is None else select(steps.schema, fields)
    kinds = {name: kind_of(steps.schema[name]) for name in names}
    ragged = tuple(name for name in names if steps.schema[name].ragged)
    store_has_ragged = any(field.ragged for field in steps.schema.values())
    return _Selection(names, kinds, any("/" in name for name in names), ragged, store_has_ragged)


def _check_row_counts(view: View, rows: dict[str, Array], count: int) -> None:
    """It only warns, because release 0.1 let a view return anything."""
    for name, some in rows.items():
        shape = getattr(some, "shape", None)
        if shape is not None and tuple(shape[:1]) != (count,):
            warn(
                f"{type(view).__name__}.read gave the shape {tuple(shape)} for {name!r}, expected a row for each of "
                f"{count} ids. The rows of the batch do not line up with its ids and weights"
            )
            return


def _padded(steps: Steps, rows: dict[str, Array], attributes: dict[str, Array]) -> Rows:
    """Pad the ragged rows, under whatever name a view has put them, and add their lengths to the attributes."""
    rows, attributes = dict(rows), dict(attributes)
    for name, some in rows.items():
        if holds_arrays(some):
            rows[name], attributes[LENGTHS + name] = pad(some, some.flat[0].dtype, some.flat[0].shape[1:])
        elif some.dtype == object and not some.size:
            field = steps.schema.get(name) or steps.schema.get(name.removeprefix("next_"))
            if field and isinstance(kind := kind_of(field), Ragged):
                rows[name], attributes[LENGTHS + name] = kind.pad(some)
    return rows, attributes


def require_protocols(selector: object, view: object) -> None:
    if view is not None and (isinstance(view, type) or not hasattr(view, "read")):
        raise TypeError(f"got view={view!r}, expected an instance of a view, such as Window(8) or NStep(3)")
    if selector is not None and (isinstance(selector, type) or not hasattr(selector, "select")):
        raise TypeError(f"got selector={selector!r}, expected an instance of a selector, such as Prioritized(buf)")


def _proposal(selector: Selector, draw: Draw) -> Array:
    """Call the selector once, and check that it gives live ids, and as many weights if it gives any."""
    ids = as_ids(selector.select(draw))
    draw.steps.require_live(ids)
    if ids.ndim != 1 or (draw.weights is not None and np.asarray(draw.weights).shape != ids.shape):
        weights = np.shape(ids if draw.weights is None else draw.weights)
        raise ValueError(f"{selector} gave ids of shape {ids.shape} and weights of {weights}, expected one length")
    return ids


def _draw_members(steps: Steps, members: Members, size: int) -> Array:
    """`Draw.evenly` with fewer calls, which may give too few ids.

    They are the first members in a series of random ids, so they do not depend on how well their share is known.
    """
    pool, share = members.pool(range(steps.start, steps.stop))
    count, found = int((size + size // 32 + 4 + 4 * math.sqrt(size * (1 - share))) / share), NO_IDS
    for _ in range(_MEMBER_ROUNDS if len(pool) else 0):
        ids = uniform(steps.rng, len(pool), count)
        if isinstance(pool, range):
            ids += pool.start
        else:
            ids = pool.take(ids)
        ids = ids.compress(members.mask(ids))
        found = np.concatenate([found, ids]) if len(found) else ids
        if len(found) >= size:
            break
        count *= 2
    return found[:size]


def _select_members(selector: Selector | None, draw: Draw, members: Members) -> Array:
    steps, size = draw.steps, draw.size
    try:
        if selector is None:
            return draw.evenly(range(steps.start, steps.stop))
        ids = _proposal(selector, draw)
        if getattr(selector, "ids_are_final", False) and members.mask(ids).all():
            return ids
        # A user's selector may know nothing of members, and then needs more calls the fewer there are.
        return _select(selector, draw, ids, lambda: len(steps) / count if (count := members.count()) else 0)
    except NotEnoughStepsError:
        if members.count():
            raise
    raise NotEnoughStepsError(
        f"cannot sample {size} from {steps.path}: all of its {len(steps)} steps are {members.others}"
    )


def _select(selector: Selector, draw: Draw, ids: Array, patience: Callable[[], float] = lambda: 1) -> Array:
    """Call the selector until there are enough ids that fit the view, and are distinct if they must be.

    `ids` are what its first call gave. `patience` gives a factor on the number of calls that may be in vain.
    """
    size, fruitless_calls = draw.size, 0
    found, weights = np.empty(0, np.int64), np.empty(0, np.float32)
    while True:
        had = len(found)
        given = np.ones(len(ids), np.float32) if draw.weights is None else np.asarray(draw.weights, np.float32)
        fit = draw.fits(ids)
        found, weights = np.append(found, ids[fit]), np.append(weights, given[fit])
        if not draw.replace:
            distinct = first_of_each(found)
            found, weights = found[distinct], weights[distinct]
        fruitless_calls = 0 if len(found) > had else fruitless_calls + 1
        if len(found) >= size:
            break
        rounds, rest = divmod(fruitless_calls, _MOST_FRUITLESS_CALLS)
        if rounds and not rest and rounds >= patience():
            need = ("" if draw.replace else "distinct ") + ("ids" if draw.view is None else f"ids that fit {draw.view}")
            raise NotEnoughStepsError(
                f"{selector} gave only {len(found)} of {size} {need}, and no more in {fruitless_calls} calls"
            )
        draw.size, draw.weights = size - len(found), None
        ids = _proposal(selector, draw)
    if draw.weights is not None:
        draw.weights = weights[:size]
    return found[:size]


def unravel(arrays: dict[str, Array], shape: tuple[int, ...]) -> dict[str, Array]:
    """Turn the first axis of each array into `shape`."""
    return {name: array.reshape(shape + array.shape[1:]) for name, array in arrays.items()}


def _targets(out: Batch, forms: dict[str, Any]) -> dict[str, Array]:
    """The arrays of `out` by flat name. Raises unless each has the shape and dtype in `forms`."""
    if not isinstance(out, Batch):
        raise TypeError(f"got a {type(out).__name__} as out=, expected a Batch; Batch(arrays) makes one of a dict")
    targets = out if out.keys() == forms.keys() else flatten(out)
    if targets.keys() != forms.keys():
        raise SchemaError(f"out= has the fields {list(targets)}, expected {list(forms)}")
    for name, (shape, dtype) in forms.items():
        array = targets[name]
        is_writable = isinstance(array, np.ndarray) and array.flags.writeable
        if not (is_writable and array.shape == shape and array.dtype == dtype):
            found = f"{getattr(array, 'dtype', '')} {type(array).__name__} of shape {getattr(array, 'shape', None)}"
            raise SchemaError(f"field {name!r} of out= is a {found}, expected a writable {dtype} one of {shape}")
    return targets


def _fill(targets: dict[str, Array], rows: dict[str, Array]) -> None:
    for name, array in targets.items():
        if rows[name] is not array:
            array[...] = rows[name]
