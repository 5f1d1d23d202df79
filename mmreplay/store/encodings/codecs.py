"""Which encoding a field gets."""

from ...schema.field import CODECS, Field
from ...schema.jpeg import JPEG
from ...schema.kinds import kind_of
from .column import Column
from .jpeg import Jpeg
from .lz4 import Lz4
from .raw import Raw
from .varying import Varying
from .zstd import Zstd

_ENCODINGS: dict[str, type[Column]] = {}


def register(codec: str, encoding: type[Column]) -> None:
    """Make `Field(codec=codec)` valid, and store such fields in that encoding.

    Unless format 1 has the codec, a store that uses it lists the name as a required feature; see `store/features.py`.
    """
    _ENCODINGS[codec] = encoding
    if codec not in CODECS:
        CODECS.append(codec)


def encoding_of(field: Field) -> type[Column]:
    """The encoding of a field's rows, or of its frames if it is pooled."""
    if field.codec:
        return _ENCODINGS[field.codec]
    return Raw if kind_of(field).has_fixed_size else Varying


register("zstd", Zstd)
register("lz4", Lz4)
register(JPEG, Jpeg)
