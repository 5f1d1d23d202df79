"""The default encoding of text: each row as `schema.text` lays it out, behind an index."""

from collections.abc import Sequence
from typing import Any

from ...schema.field import Array
from ...schema.text import decode_text
from .column import Bytes
from .indexed import Indexed

ZARR_TEXT = {"name": "vlen-utf8", "configuration": {}}


class Text(Indexed):
    def decode_rows(self, stored: Sequence[Bytes]) -> Array:
        return decode_text(stored, self.shape)

    def zarr_row_codecs(self) -> list[dict[str, Any]]:
        return [ZARR_TEXT]
