"""What sampling returns."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ._util.arrays import Array
from .errors import SchemaError
from .schema.names import flatten, nest
from .schema.ragged import LENGTHS

MASKS = "masks/"
"""Before a name that `Offsets` was given, it names the attribute of a batch that has its mask."""

Rows = tuple[dict[str, Array], dict[str, Array]]
"""A batch as a view returns it: its fields by flat name, and its attributes."""


class _Group:
    """Gives the attributes that share a prefix as one dict. Unlike a property, it lets a view set its name too."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __get__(self, batch: "Batch | None", owner: object = None) -> dict[str, Any]:
        attributes = {} if batch is None else vars(batch)
        prefix = self._prefix
        return {name.removeprefix(prefix): value for name, value in attributes.items() if name.startswith(prefix)}


class Batch(dict[str, Any]):
    """A dict of arrays that the caller owns, nested as the steps were.

    The attributes describe the rows. All but `ids` are None or empty unless a selector, a view or a field sets them.
    The arrays of `lengths` and `masks` are attributes of their own, with names such as "lengths/tokens".
    """

    ids: Array
    """The id at which each row was read."""
    weights: Array | None = None
    """`Prioritized`: the importance weights."""
    discount: Array | None = None
    """`NStep`: what to multiply the value of the next observation by."""
    step_ids: Array | None = None
    """`Window` and `sample_episodes`: the id of each step, or -1 in the padding."""
    valid: Array | None = None
    """`Window` and `sample_episodes`: false in the padding."""
    first: Array | None = None
    """`Window`: true at the first step of an episode."""
    episode_length: Array | None = None
    """`sample_episodes`: the number of steps in each episode."""
    relabelled: Array | None = None
    """`Hindsight`: true where the goal was replaced."""
    source: Array | None = None
    """`Mix`: the index of the buffer that each row came from."""
    lengths = _Group(LENGTHS)
    """For each ragged field, by flat name: the lengths of its rows before they were padded."""
    masks = _Group(MASKS)
    """`Offsets`: for each name that it was given, false where an offset lies outside the episode."""

    def __missing__(self, key: str) -> NoReturn:
        error = KeyError(key)
        error.add_note(f"It is batch.{key}." if key in self.extras() else f"The fields are {list(self)}.")
        raise error

    @staticmethod
    def concatenate(batches: "Sequence[Batch]") -> "Batch":
        """Join batches along their first axis. Ragged rows and whole episodes are padded to the longest of all.

        Parameters
        ----------
        batches : sequence of Batch
            They must have the same fields and attributes.

        Returns
        -------
        Batch
            New arrays.

        Raises
        ------
        SchemaError
            If a field or an attribute is missing from one, or has another shape or dtype.
        """
        return join([(flatten(batch), batch.extras()) for batch in batches])

    def extras(self) -> dict[str, Any]:
        """Collect the attributes that are set.

        Returns
        -------
        dict of ndarray
            By name. It always has "ids".
        """
        return {name: value for name, value in vars(self).items() if value is not None}

    def to_dict(self, prefix: str = "") -> dict[str, Any]:
        """Put the fields and the attributes into one plain dict.

        Parameters
        ----------
        prefix : str
            Is put before the name of each attribute.

        Returns
        -------
        dict
            It shares its arrays with this batch.

        Raises
        ------
        ValueError
            If a field has the same name as an attribute.
        """
        extras = {prefix + name: value for name, value in self.extras().items()}
        if clashes := sorted(extras.keys() & self.keys()):
            raise ValueError(f"{clashes} would be both fields and attributes; pass a prefix, such as to_dict('batch_')")
        return {**self, **extras}


def join(parts: Sequence[Rows], positions: Sequence[Array] | None = None) -> Batch:
    """`Batch.concatenate`. `positions` may say where in the result the rows of each part go."""
    if any(name.startswith(LENGTHS) or name == "episode_length" for name in parts[0][1]):
        parts = _padded_alike(parts)
    batch = Batch(nest(_join_arrays([fields for fields, _ in parts], positions)))
    vars(batch).update(_join_arrays([attributes for _, attributes in parts], positions))
    return batch


def _padded_alike(parts: Sequence[Rows]) -> list[Rows]:
    """Pad the axes that are as long as the longest row of each part, so that they agree in all parts."""
    fields, attributes = [dict(some) for some, _ in parts], [dict(some) for _, some in parts]
    for name, lengths in parts[0][1].items():
        if name.startswith(LENGTHS):
            _pad_axis(fields, name.removeprefix(LENGTHS), lengths.ndim)
    if all("episode_length" in some for some in attributes):
        for arrays in (fields, attributes):
            for name in list(arrays[0]):
                _pad_axis(arrays, name, 1, -1 if arrays is attributes and name == "step_ids" else 0)
    return list(zip(fields, attributes, strict=True))


def _pad_axis(parts: list[dict[str, Array]], name: str, axis: int, fill: int = 0) -> None:
    having = [part for part in parts if name in part and part[name].ndim > axis]
    longest = max((part[name].shape[axis] for part in having), default=0)
    for part in having:
        rows = part[name]
        if rows.shape[axis] < longest:
            blank = rows.flat[0][:0] if rows.dtype == object and rows.size else fill  # an empty str or bytes
            part[name] = np.empty((*rows.shape[:axis], longest, *rows.shape[axis + 1 :]), rows.dtype)
            part[name][...] = blank
            part[name][tuple(map(slice, rows.shape))] = rows


def _join_arrays(parts: list[dict[str, Array]], positions: Sequence[Array] | None) -> dict[str, Array]:
    """Raises `SchemaError` unless the parts have the same names, and their arrays the same forms."""
    forms = [{name: (rows.dtype, rows.shape[1:]) for name, rows in part.items()} for part in parts]
    for form in forms[1:]:
        if form != forms[0]:
            name = min(name for name, _ in form.items() ^ forms[0].items())
            if name.startswith(LENGTHS):
                raise SchemaError(f"field {name.removeprefix(LENGTHS)!r} is ragged in only some batches, expected all")
            one, other = (f"{f[name][0]}{list(f[name][1])}" if name in f else "missing" for f in (forms[0], form))
            raise SchemaError(
                f"field {name!r} is {one} in one batch and {other} in another, expected the same; fields= picks those "
                "that they share"
            )
    if positions is None:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    total = sum(map(len, positions))
    joined = {name: np.empty((total, *shape), dtype) for name, (dtype, shape) in forms[0].items()}
    for part, places in zip(parts, positions, strict=True):
        for name, rows in part.items():
            joined[name][places] = rows
    return joined


def shuffled_positions(counts: Sequence[int], rng: np.random.Generator) -> list[Array]:
    """The `positions` for `join` that put parts with these numbers of rows in random order."""
    return np.split(rng.permutation(sum(counts)), np.cumsum(counts[:-1], dtype=int))
