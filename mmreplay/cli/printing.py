"""Tables for people, and JSON for scripts."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..analysis.summary import printable


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    """On one line. NaN and infinity, which JSON lacks, are null."""
    print(json.dumps(_plain(value)), flush=True)


def table(heads: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Numbers are set to the right."""
    given = [_plain_row(row) for row in rows]
    cells = [
        list(heads),
        *([f"{cell:.6g}" if isinstance(cell, float) else printable(cell) for cell in row] for row in given),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    right = [bool(given) and type(given[0][at]) in (int, float) for at in range(len(heads))]
    lines = (
        (
            cell.rjust(width) if numeric else cell.ljust(width)
            for cell, width, numeric in zip(row, widths, right, strict=True)
        )
        for row in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _plain_row(row: Sequence[Any]) -> list[Any]:
    return [cell.item() if hasattr(cell, "item") else cell for cell in row]
