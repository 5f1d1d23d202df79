"""Compares the batches that a case reads with what its models say."""

import numpy as np

from .fields import within
from .views import Place, Zeros


class Part:
    """A source with its models. A `Mix` has two parts, and any other way of reading has one."""

    def __init__(self, source, model, has, make_selector, rng):
        self.source, self.model, self.has = source, model, has
        self.buffer = getattr(source, "buffer", source)
        self.picks = make_selector(source, model, rng)

    def begin(self, view):
        """Catch up with the store."""
        members = [episode for episode in self.model.episodes if not episode.hidden and self.has(episode)]
        self.places = places(self.model, members)
        self.picks.begin([place for place in self.places.values() if view.fits(place)], view)


def places(model, members):
    return {i: Place(model, members, episode, i) for episode in members for i in episode.ids}


def flat(nested, prefix=""):
    arrays = {}
    for name, value in nested.items():
        arrays.update(flat(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value})
    return arrays


def check_rows(got, at, view, fields, ragged, attributes):
    """`got` is a flat batch, whose rows were read `at` these places. It must have nothing but what is expected."""
    longest = max(len(place.episode.ids) for place in at)
    rows = []
    for row, place in enumerate(at):
        values, extras = view.read(place, {"longest": longest, **{name: got[name][row] for name in got}})
        if fields:
            brought = [f"next_{name}" for name in fields if within(name, getattr(view, "next", None) or [])]
            values = {name: value for name, value in values.items() if within(name, [*fields, *brought])}
        rows.append({"ids": place.id, **values, **extras})

    expected = dict(attributes)
    for name in rows[0]:
        column = [row[name] for row in rows]
        if name in ragged or name.removeprefix("next_") in ragged:
            expected[f"lengths/{name}"] = np.array(_each(column, lambda row: 0 if isinstance(row, Zeros) else len(row)))
            column = _each(column, lambda row, name=name: _padded(row, expected[f"lengths/{name}"].max()))
        expected[name] = _array(column)

    assert got.keys() == expected.keys(), got.keys() ^ expected.keys()
    for name, array in expected.items():
        form = got[name].dtype, got[name].shape
        assert form == (array.dtype, array.shape), f"{name} has {form}, expected {array.dtype, array.shape}"
        if name in ("weights", "discount", "reward"):
            np.testing.assert_allclose(got[name].astype(float), array.astype(float), rtol=1e-5, err_msg=name)
        else:
            assert (got[name] == array).all(), f"{name} is {got[name].tolist()}, expected {array.tolist()}"


def _each(cells, change):
    return [_each(cell, change) for cell in cells] if isinstance(cells, list) else change(cells)


def _padded(row, length):
    items = row.like[:0] if isinstance(row, Zeros) else row
    return np.concatenate([items, np.zeros((length - len(items), *items.shape[1:]), items.dtype)])


def _array(cells):
    def filled(cell):
        if isinstance(cell, Zeros):
            return np.zeros_like(cell.like)
        return cell

    first = cells
    while isinstance(first, list):
        first = first[0]
    return np.array(_each(cells, filled), object if isinstance(first, str | bytes) else None)
