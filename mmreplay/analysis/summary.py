"""What a store holds, without reading its steps."""

import contextlib
import html
import os
from pathlib import Path
from typing import Any

from ..bulk.readable import Readable
from ..schema.field import BOOKKEEPING, Field


def printable(text: object) -> str:
    """Names and notes come from files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def encoding(field: Field) -> str:
    parts = [field.pool and f"pool {field.pool}", field.codec, field.mutable and "mutable"]
    return ", ".join(part for part in parts if part) or "raw"


def form(field: Field) -> str:
    return f"{'?' if field.dtype is None else field.dtype.name} {'?' if field.shape is None else field.shape}"


def _disk_use(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total


def describe(buf: Readable) -> dict[str, Any]:
    """Plain values. `bytes` are those taken on disk; a pool's frames count apart from the fields that refer to them."""
    ids, schema = buf.ids, buf.schema
    fields = {name: {**field.to_json(), "bytes": _disk_use(buf.path / name)} for name, field in schema.items()}
    pools = {f.pool: {"bytes": _disk_use(buf.path / BOOKKEEPING / "pools" / f.pool)} for f in schema.values() if f.pool}
    return {
        "path": str(buf.path),
        "steps": len(ids),
        "start": ids.start,
        "stop": ids.stop,
        "capacity": buf.capacity,
        "split": buf.split,
        "ends": buf.ends,
        "writers": buf.num_writers,
        "bytes": _disk_use(buf.path),
        "fields": fields,
        "pools": pools,
        "attrs": dict(buf.attrs),
    }


def headline(buf: Readable) -> str:
    if buf.closed:
        return "closed"
    ids, capacity = buf.ids, buf.capacity
    of = "" if capacity is None else f" of {capacity:,}"
    return f"{len(ids):,}{of} steps" + (f", ids {ids.start:,} to {ids.stop - 1:,}" if ids else "")


def _rows(buf: Readable) -> list[list[str]]:
    return [] if buf.closed else [[printable(name), form(f), printable(encoding(f))] for name, f in buf.schema.items()]


def as_text(buf: Readable) -> str:
    rows = _rows(buf)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["\n  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return f"<ReplayBuffer {str(buf.path)!r}: {headline(buf)}{''.join(lines)}>"


def html_table(heads: list[str], rows: list[list[Any]]) -> str:
    def cells(tag: str, row: list[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in row) + "</tr>"

    return f"<table>{cells('th', heads)}{''.join(cells('td', row) for row in rows)}</table>"


def as_html(buf: Readable) -> str:
    title = f"<b>ReplayBuffer</b> <code>{html.escape(printable(buf.path))}</code>: {headline(buf)}"
    return f"<div>{title}{html_table(['field', 'a row', 'encoding'], _rows(buf))}</div>"
