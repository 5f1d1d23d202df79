"""Format features: whatever a reader of format 1 would misread or drop.

A store that uses any is in format 2, and lists their names under `requires`. Every other store stays in format 1, so
that release 0.1 can still open it. A store keeps a feature for good.
"""

from collections.abc import Mapping

from ..schema.field import CODECS, Field

_CODECS_OF_FORMAT_1 = ("zstd", "lz4")


def known() -> set[str]:
    """The features that this release can read and write."""
    return {codec for codec in CODECS if codec not in _CODECS_OF_FORMAT_1}


def used_by(fields: Mapping[str, Field]) -> set[str]:
    """The features that a schema needs."""
    return {field.codec for field in fields.values() if field.codec and field.codec not in _CODECS_OF_FORMAT_1}
