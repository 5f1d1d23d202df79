"""The command's output: aligned tables for people, and JSON for scripts."""

import json
import math
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from ..analysis.summary import printable


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def print_json(value: Any) -> None:
    """Print a value as one line of JSON. Arrays become lists. NaN and infinity, which JSON lacks, become null."""
    print(json.dumps(_to_json(value)), flush=True)


def print_result(args: Namespace, message: str, **facts: Any) -> None:
    """Print the message or, with --json, the facts."""
    if args.json:
        print_json(facts)
    else:
        print(printable(message))


def _format_cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else printable(value)


def format_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Lay out a table for a terminal. A column is aligned to the right if its first row has a number."""
    values = [[cell.item() if hasattr(cell, "item") else cell for cell in row] for row in rows]
    cells = [list(map(printable, headings))] + [[_format_cell(value) for value in row] for row in values]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first_row = values[0] if values else headings
    aligners = [str.rjust if type(value) in (int, float) else str.ljust for value in first_row]
    lines = []
    for row in cells:
        padded = [align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
