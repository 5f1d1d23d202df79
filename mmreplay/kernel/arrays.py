"""What numpy does too slowly for a small batch."""

from typing import Any, TypeAlias

import numpy.typing as npt

from .. import kernel

Array: TypeAlias = npt.NDArray[Any]


def bounds(ids: Array) -> tuple[int, int]:
    """The least and the greatest of one or more ids. `argmin` and `argmax` cost a fraction of what `min` does."""
    return (kernel.native and kernel.native.bounds(ids)) or (ids.item(ids.argmin()), ids.item(ids.argmax()))
