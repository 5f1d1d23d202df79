"""Descriptions of a store, as plain values, text and HTML. None of them reads its steps."""

import contextlib
import html
import os
from pathlib import Path
from typing import Any

from ..bulk.readable import Readable
from ..errors import ReplayError
from ..schema.field import Field
from ..schema.names import BOOKKEEPING

_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`, on every file system


def printable(text: object) -> str:
    """Escape the characters that cannot be printed. Names and notes come from files, and could control a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def format_bytes(count: float) -> str:
    """A size with three significant digits, such as "1.25 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:  # more would be rounded to 1e+03
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def format_encoding(field: Field) -> str:
    """How a field is stored, such as "pool frames, zstd" or "raw"."""
    parts = []
    if field.pool:
        parts.append(f"pool {field.pool}")
    if field.codec:
        parts.append(field.codec if field.quality is None else f"{field.codec} {field.quality}")
    if field.mutable:
        parts.append("mutable")
    default = "" if field.default is None else f", default {field.default!r:.24}"
    return (", ".join(parts) or "raw") + default


def format_row_type(field: Field) -> str:
    """A field's declared dtype and shape, such as "uint8 (84, 84)". Either is "?" if the first step will fix it."""
    dtype = "?" if field.dtype is None else field.dtype.name
    shape = "?" if field.shape is None else field.shape
    return f"{dtype} {shape}"


def _bytes_on_disk(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a writer may delete a file meanwhile
                total += os.lstat(f"{parent}/{name}").st_blocks * _STAT_BLOCK_BYTES
    return total


def describe(buf: Readable) -> dict[str, Any]:
    """Describe a store in values that JSON can hold.

    Each "bytes" is the space taken on disk. Frames count towards their pool, and not the fields that refer to them.
    """
    ids = buf.ids
    schema = buf.schema
    fields = {name: {**field.to_json(), "bytes": _bytes_on_disk(buf.path / name)} for name, field in schema.items()}
    pool_names = dict.fromkeys(field.pool for field in schema.values() if field.pool)
    pools = {name: {"bytes": _bytes_on_disk(buf.path / BOOKKEEPING / "pools" / name)} for name in pool_names}
    return {
        "path": str(buf.path),
        "steps": len(ids),
        "start": ids.start,
        "stop": ids.stop,
        "capacity": buf.capacity,
        "split": buf.split,
        "ends": buf.ends,
        "writers": buf.num_writers,
        "bytes": _bytes_on_disk(buf.path),
        "fields": fields,
        "pools": pools,
        "labels": buf.labels,
        "history": buf.history,
        "attrs": dict(buf.attrs),
    }


def disk_rows(facts: dict[str, Any]) -> list[list[str]]:
    """From the result of `describe`: the name, row type, encoding and size of each field, and then of each pool."""
    rows = []
    for name, described in facts["fields"].items():
        field = Field(**{key: value for key, value in described.items() if key != "bytes"})
        rows.append([name, format_row_type(field), format_encoding(field), format_bytes(described["bytes"])])
    return rows + [[f"(pool {name})", "", "", format_bytes(pool["bytes"])] for name, pool in facts["pools"].items()]


def headline(buf: Readable) -> str:
    """One line about the live steps, such as "30 of 100 steps, ids 0 to 29"."""
    if buf.closed:
        return "closed"
    ids = buf.ids
    capacity = buf.capacity
    of_capacity = "" if capacity is None else f" of {capacity:,}"
    id_range = f", ids {ids.start:,} to {ids.stop - 1:,}" if ids else ""
    return f"{len(ids):,}{of_capacity} steps{id_range}"


def _field_rows(buf: Readable) -> list[list[str]]:
    if buf.closed:
        return []
    return [
        [printable(name), format_row_type(field), printable(format_encoding(field))]
        for name, field in buf.schema.items()
    ]


def as_text(buf: Readable) -> str:
    """The `repr` of a buffer: its path and headline, and a line for each field."""
    try:
        rows = _field_rows(buf)
    except ReplayError as error:  # a debugger or a log must be able to show any buffer
        return f"<ReplayBuffer {str(buf.path)!r}, which cannot be read: {printable(error)}>"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["\n  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return f"<ReplayBuffer {str(buf.path)!r}: {headline(buf)}{''.join(lines)}>"


def _html_table(headings: list[str], rows: list[list[Any]]) -> str:
    """An HTML table, in which every cell is escaped."""

    def html_row(tag: str, row: list[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in row) + "</tr>"

    return f"<table>{html_row('th', headings)}{''.join(html_row('td', row) for row in rows)}</table>"


def as_html(buf: Readable) -> str:
    """The same facts as `as_text` gives, for a notebook."""
    title = f"<b>ReplayBuffer</b> <code>{html.escape(printable(buf.path))}</code>: {headline(buf)}"
    return f"<div>{title}{_html_table(['field', 'a row', 'encoding'], _field_rows(buf))}</div>"
