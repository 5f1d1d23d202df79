"""What sampling returns."""

from collections.abc import Sequence
from typing import Any, NoReturn

from .schema.field import Array, flatten, nest
from .schema.kinds import join


class Batch(dict[str, Any]):
    """A dict of arrays that the caller owns, nested as the steps were.

    The attributes describe the rows. All but `ids` are None unless a selector or a view sets them.
    """

    ids: Array
    """The id at which each row was read."""
    weights: Array | None = None
    """`Prioritized`: the importance weights."""
    discount: Array | None = None
    """`NStep`: what to multiply the value of the next observation by."""
    step_ids: Array | None = None
    """`Window`: the id of each step, or -1 in the padding."""
    valid: Array | None = None
    """`Window`: false in the padding."""
    first: Array | None = None
    """`Window`: true at the first step of an episode."""
    relabelled: Array | None = None
    """`Hindsight`: true where the goal was replaced."""
    source: Array | None = None
    """`Mix`: the index of the buffer that each row came from."""

    def __missing__(self, key: str) -> NoReturn:
        error = KeyError(key)
        error.add_note(f"It is batch.{key}." if key in self.extras() else f"The fields are {list(self)}.")
        raise error

    @staticmethod
    def concatenate(batches: "Sequence[Batch]") -> "Batch":
        """Join batches along their first axis.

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
        joined = Batch(nest(join([flatten(batch) for batch in batches])))
        vars(joined).update(join([batch.extras() for batch in batches]))
        return joined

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
