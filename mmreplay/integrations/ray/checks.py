"""Checking steps in the writer's process, so that an error reaches the call that caused it."""

from collections.abc import Mapping
from typing import Any

from ..._util.arrays import Array
from ...schema.field import Field
from ...schema.first_step import settle
from ...schema.flags import Flags
from ...schema.jpeg import JPEG, JpegBytes, encode
from ...schema.packing import Packer
from ...schema.plain import checked_rows, plain_rows, with_defaults
from ...schema.ragged import as_objects
from ...schema.values import check_names
from ...store.meta import Meta
from .calls import Cluster
from .channel import is_plain


class StepChecker:
    """Casts steps to the buffer's schema, and raises for any value that a shard would refuse.

    `leaves` are a writer's first steps, with the axes `leading`. They fix the schema, unless other steps have done so.

    Attributes
    ----------
    packer : Packer or None
        The fast path for single steps. It is None unless every field `is_plain`.
    """

    def __init__(self, cluster: Cluster, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> None:
        layout: Meta = cluster.layout()
        if not layout.fixed:
            layout = cluster.layout(settle(leaves, leading, layout.fields, layout.ends))
        self._schema = layout.fields
        self._flags = Flags(layout.fields, layout.ends or ())
        self.packer = Packer(self._schema, self._flags) if all(map(is_plain, self._schema.values())) else None

    def check(self, leaves: Mapping[str, Any], leading: tuple[int, ...]) -> tuple[dict[str, Array], Array]:
        """Return the steps as arrays with one leading axis, and a mask of those at which a flag ends the episode.

        `leading` is `(count,)`, or `()` for a single step.
        """
        leaves = with_defaults(leaves, self._schema, leading)
        check_names(leaves, self._schema)
        steps = {name: _rows_to_send(name, field, leaves[name], leading) for name, field in self._schema.items()}
        self._flags.warn_of_nan(steps)
        return steps, self._flags.ended(steps, leading[0] if leading else 1)


def _rows_to_send(name: str, field: Field, value: Any, leading: tuple[int, ...]) -> Array:
    rows = checked_rows(name, field, value, leading)
    if field.text:
        plain_rows(name, field, rows)  # raises if the text is not valid Unicode
    elif field.codec == JPEG:
        return as_objects([_jpeg_row(field, row) for row in rows])
    return rows


def _jpeg_row(field: Field, row: Any) -> Any:
    """Encode a frame here, which spares the network and the shard.

    The frames of a pool are left to the shard, because only it knows which of them are new.
    """
    assert field.shape is not None and field.quality is not None
    if field.pool or isinstance(row, JpegBytes):
        return row
    return encode(row.tobytes(), field.shape, field.quality)
