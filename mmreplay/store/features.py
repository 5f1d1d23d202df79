"""Format features: whatever a reader of format 1 would misread or drop.

A store that uses any is in format 2, and lists their names under `requires`. Every other store stays in format 1, so
that release 0.1 can still open it. A store keeps a feature for good.
"""

from collections.abc import Callable, Mapping, Sequence

from ..schema.field import CODECS, Field, is_bfloat16
from ..schema.flags import is_per_agent
from ..schema.meanings import meaning_of

_CODECS_OF_FORMAT_1 = ("zstd", "lz4")
_AGENTS = "agents"  # one of the ends has a value for each agent
_TIME_OUTS = "time-outs"  # the ends tell time-outs from terminations by other names than the standard ones
LABELS = "labels"
HISTORY = "history"
_OF_FIELDS: dict[str, Callable[[Field], bool]] = {
    "bfloat16": lambda field: field.dtype is not None and is_bfloat16(field.dtype),
    "bytes": lambda field: field.opaque,
    "defaults": lambda field: field.default is not None,
    "ragged": lambda field: field.ragged,
}


def known() -> set[str]:
    """The features that this release can read and write."""
    codecs = (codec for codec in CODECS if codec not in _CODECS_OF_FORMAT_1)
    return {_AGENTS, _TIME_OUTS, LABELS, HISTORY, *_OF_FIELDS, *codecs}


def used_by(fields: Mapping[str, Field], ends: Sequence[str] = ()) -> set[str]:
    """The features that any store with this schema needs."""
    codecs = {field.codec for field in fields.values() if field.codec and field.codec not in _CODECS_OF_FORMAT_1}
    of_fields = {name for name, uses in _OF_FIELDS.items() if any(map(uses, fields.values()))}
    return codecs | of_fields | {_AGENTS for flag in ends if is_per_agent(fields, flag)}


def of_new_store(fields: Mapping[str, Field], ends: Sequence[str]) -> set[str]:
    """The features that a store gets when its schema is fixed. Stores of release 0.1 can have such ends without them.

    A reader of format 1 takes every end for a termination, unless a field "terminated" or "truncated" says otherwise.
    """
    if "terminated" in fields:
        return set()
    meanings = {meaning_of(flag) for flag in ends if "/" not in flag and flag != "truncated"}
    has_time_outs = "truncated" in meanings or ({"terminated", "done"} <= meanings and "truncated" not in fields)
    return {_TIME_OUTS} if has_time_outs else set()
