"""The default encoding of text, bytes and ragged rows: each row as `schema/text.py` lays it out, behind an index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...schema import kinds
from ...schema.field import Array
from .column import Bytes
from .indexed import Indexed


class Varying(Indexed):
    kind: kinds.Varying

    def decode_rows(self, stored: Sequence[Bytes]) -> Array:
        return self.kind.decode(stored)

    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        return [zarr_varying(self.dtype)]


def zarr_varying(dtype: np.dtype[Any]) -> dict[str, Any]:
    """zarr's codec for values of any length."""
    return {"name": "vlen-utf8" if dtype.kind == "U" else "vlen-bytes", "configuration": {}}
