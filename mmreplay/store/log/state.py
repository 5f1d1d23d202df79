"""What the metadata file says about the episode log. docs/format.md describes each key."""

from dataclasses import dataclass, field
from typing import Any, Self

from ..._util.arguments import whole_number
from ...schema.field import Field
from ...schema.labels import HIDDEN, UNSET, check_label_name
from ...schema.rewards import MAX_REWARDS, return_width

_ROW_BITS = 40


def label_cursor(file: int, rows: int) -> int:
    """The end of the labels as one number, which only grows, and which fits in a word of the shared page."""
    return file << _ROW_BITS | rows


def file_and_rows(cursor: int) -> tuple[int, int]:
    return divmod(cursor, 1 << _ROW_BITS)


@dataclass(frozen=True)
class LabelState:
    types: dict[str, str] = field(default_factory=dict)
    file: int = 0
    rows: int = 0
    kept: int = 0
    """How many rows the file began with."""

    @property
    def cursor(self) -> int:
        return label_cursor(self.file, self.rows)

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        state = cls(**document)
        for name, kind in state.types.items():
            if kind not in UNSET or (check_label_name(name) == HIDDEN and kind != "bool"):
                raise ValueError(f"the label {name!r} has the type {kind!r}")
        whole_number(state.rows, "rows", whole_number(state.kept, "kept", 0))
        whole_number(label_cursor(whole_number(state.file, "file", 0), 0), "file", 0)
        return state


@dataclass(frozen=True)
class HistoryState:
    rows: int = 0
    streams: int = 0
    reward: str | None = None
    """The field or group that is summed."""
    shapes: dict[str, tuple[int, ...]] | None = None
    """Its fields. It is None until the store's schema is fixed."""
    open: str = ""
    """The rows of the episodes that may go on, in Base64."""

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        if (shapes := document["shapes"]) is not None:
            document["shapes"] = {name: Field(shape).shape for name, shape in shapes.items()}
        state = cls(**document)
        whole_number(state.rows, "rows", 0)
        whole_number(state.streams, "streams", 0)
        has_text = isinstance(state.open, str) and isinstance(state.reward, str | None)
        if not has_text or return_width(state.shapes or {}) > MAX_REWARDS:
            raise ValueError("the history's reward or open episodes are not valid")
        return state
