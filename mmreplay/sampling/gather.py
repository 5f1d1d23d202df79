"""From a request to a batch: a selector's ids, read through a view."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..batch import Batch
from ..errors import NotEnoughStepsError, SchemaError
from ..schema.field import Array, flatten, nest
from ..schema.values import as_ids
from .draw import Draw, Selector, View, first_of_each, uniform
from .steps import Steps

_PATIENCE = 200  # calls of a user's selector in a row that bring nothing


def frozen(fields: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)


def require_protocols(selector: object, view: object) -> None:
    if view is not None and (isinstance(view, type) or not hasattr(view, "read")):
        raise TypeError(f"got view={view!r}, expected an instance of a view, such as Window(8) or NStep(3)")
    if selector is not None and (isinstance(selector, type) or not hasattr(selector, "select")):
        raise TypeError(f"got selector={selector!r}, expected an instance of a selector, such as Prioritized(buf)")


def sample(
    steps: Steps,
    size: int,
    replace: bool,
    fields: tuple[str, ...] | None,
    selector: Selector | None,
    view: View | None,
    out: Batch | None,
) -> Batch:
    if view is not None or selector is not None:
        require_protocols(selector, view)
    if not (count := len(steps)):
        raise NotEnoughStepsError(f"cannot sample {size} from {steps._path}: it is empty")
    if selector is None and replace and (view is None or not hasattr(view, "fits")):
        ids = uniform(steps.rng, count, size)
        ids += steps.start
        return _batch(steps, ids, fields, view, out)
    draw = Draw(steps, size, replace, view)
    ids = draw.evenly(range(steps.start, steps.stop)) if selector is None else _select(selector, draw)
    batch = _batch(steps, ids, fields, view, out)
    if draw.weights is not None:
        batch.weights = draw.weights
    return batch


def _select(selector: Selector, draw: Draw) -> Array:
    """Ask until there are enough ids that are live, fit the view, and are distinct if they must be."""
    if getattr(selector, "_exact", False):  # ours see to all that themselves
        return selector.select(draw)
    size, idle = draw.size, 0
    found, weights = np.empty(0, np.int64), np.empty(0, np.float32)
    while len(found) < size:
        draw.size, draw.weights = size - len(found), None
        ids = draw.steps._require_live(as_ids(selector.select(draw)))
        some = np.ones(len(ids), np.float32) if draw.weights is None else np.asarray(draw.weights, np.float32)
        if ids.ndim != 1 or some.shape != ids.shape:
            raise ValueError(
                f"{selector} gave ids of shape {ids.shape} and weights of {some.shape}, expected one length"
            )
        fit, before = draw.fits(ids), len(found)
        found, weights = np.append(found, ids[fit]), np.append(weights, some[fit])
        if not draw.replace:
            found, weights = found[keep := first_of_each(found)], weights[keep]
        if (idle := 0 if len(found) > before else idle + 1) == _PATIENCE:
            need = ("" if draw.replace else "distinct ") + ("ids" if draw.view is None else f"ids that fit {draw.view}")
            raise NotEnoughStepsError(
                f"{selector} gave only {len(found)} of {size} {need}, and no more in {idle} calls"
            )
    if draw.weights is not None:
        draw.weights = weights[:size]
    return found[:size]


def get(
    steps: Steps, ids: Array | range, fields: tuple[str, ...] | None, view: View | None, out: Batch | None
) -> Batch:
    ids = steps._require_live(ids)
    if view is None:
        return _batch(steps, ids if isinstance(ids, range) else ids.copy(), fields, None, out)
    require_protocols(None, view)
    ids = as_ids(ids).copy()
    if not (fit := Draw(steps, ids.size, True, view).fits(ids.ravel())).all():
        raise NotEnoughStepsError(f"{view} does not fit at id {ids.ravel()[~fit][0]} of {steps._path}")
    return _batch(steps, ids, fields, view, out)


def _batch(steps: Steps, ids: Any, fields: tuple[str, ...] | None, view: View | None, out: Batch | None) -> Batch:
    names, nested = steps._select(fields)
    if view is None and out is None:
        rows = steps._rows(names, ids)
        batch = Batch(nest(rows) if nested else rows)
        batch.ids = np.arange(ids.start, ids.stop) if type(ids) is range else ids
        return batch
    extras: dict[str, Array] = {}
    if view is not None:
        rows, extras = view.read(steps, ids.ravel(), names)
        if ids.ndim != 1:
            rows, extras = ({k: v.reshape(ids.shape + v.shape[1:]) for k, v in part.items()} for part in (rows, extras))
        if out is None:
            out = Batch(nest(rows))
        else:
            _fill(_targets(out, {name: (some.shape, some.dtype) for name, some in rows.items()}), rows)
    else:
        assert out is not None
        where, ids = ids, as_ids(ids)
        forms = {name: steps.schema[name] for name in names}
        into = _targets(out, {k: (ids.shape + f.shape, object if f.text else f.dtype) for k, f in forms.items()})
        _fill(into, steps._rows(names, where, into))
    vars(out).clear()
    vars(out).update(extras, ids=ids)
    return out


def _targets(out: Batch, forms: dict[str, Any]) -> dict[str, Array]:
    if not isinstance(out, Batch):
        raise TypeError(f"got a {type(out).__name__} as out=, expected a Batch; Batch(arrays) makes one of a dict")
    into = out if out.keys() == forms.keys() else flatten(out)
    if into.keys() != forms.keys():
        raise SchemaError(f"out= has the fields {list(into)}, expected {list(forms)}")
    for name, (shape, dtype) in forms.items():
        array = into[name]
        if not (
            isinstance(array, np.ndarray) and array.shape == shape and array.dtype == dtype and array.flags.writeable
        ):
            found = f"{getattr(array, 'dtype', '')} {type(array).__name__} of shape {getattr(array, 'shape', None)}"
            raise SchemaError(
                f"field {name!r} of out= is a {found}, expected a writable {np.dtype(dtype)} one of {shape}"
            )
    return into


def _fill(into: dict[str, Array], rows: dict[str, Array]) -> None:
    for name, array in into.items():
        if rows[name] is not array:
            array[...] = rows[name]
