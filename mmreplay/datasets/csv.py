"""Tables as text, with a header: one file, or a folder of them.

DuckDB finds the separator and cuts the rows into cells. A first pass over a file settles the type of each column, so
that it does not depend on which rows come first.
"""

import glob
import gzip
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from .._util.optional import require
from ..errors import DatasetError
from .reading.cells import CsvColumn, is_number
from .reading.files import files_at, has_files, has_suffix
from .reading.options import Options
from .reading.source import Source
from .reading.tables import table_source, tables_at

_SUFFIXES = tuple(f".{kind}{packing}" for kind in ("csv", "tsv") for packing in ("", ".gz"))
_SETTINGS = """header = false, all_varchar = true, comment = '', quote = '"', escape = '"', hive_partitioning = false"""
_BATCH_ROWS = 1 << 13
_MOST_TITLE_ROWS = 30


def detect(path: Path) -> bool:
    """Whether `path` is named like such a file, or is a folder that has one."""
    return has_files(path, _SUFFIXES)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. The names of columns, also in the options, are taken in lower case, with "_" for spaces."""
    options.respell(_column_name)
    tables = tables_at(path, files_at(path, _SUFFIXES), lambda file: _typed_batches(file, options))
    return table_source(tables, options, rows_are_steps=True)


def _column_name(text: str) -> str:
    return "_".join(text.lower().split())


def _typed_batches(path: Path, options: Options) -> Iterator[Any]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", suffix=".csv") as copy:
        _copy_lines(path, copy)
        yield from _typed(Path(copy.name), options)


def _copy_lines(path: Path, copy: IO[str]) -> None:
    """Copy the text with one kind of line end, and with lines of spaces made empty, since DuckDB needs both."""
    opener: Any = gzip.open if has_suffix(path, [".gz"]) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            copy.writelines("\n" if line.isspace() else line for line in lines)
    except UnicodeDecodeError as error:
        raise DatasetError(f"it is not in UTF-8 ({error}): save it so") from None
    copy.flush()


def _typed(path: Path, options: Options) -> Iterator[Any]:
    """Yield batches of Arrow. The file is read twice, first to settle the type of each column."""
    columns: list[CsvColumn] = []
    for names, cells in _rows(path):
        columns = columns or [CsvColumn(name) for name in names]
        for column, values in zip(columns, cells, strict=True):
            if not options.excludes(column.name):
                column.note(values)
    marks = {column.decimal_mark for column in columns}
    kept = {}
    for at, column in enumerate(columns):
        if not column.name and not column.is_empty:
            column.name = f"column_{at}"  # pandas gives its index no name
        if column.name and options.wants(column.name):
            column.settle(options, marks)
            kept[at] = column
    arrow = require("pyarrow", "datasets")
    names = [column.name for column in kept.values()]
    for _, cells in _rows(path):
        yield arrow.record_batch([column.typed(cells[at]) for at, column in kept.items()], names)


def _rows(path: Path) -> Iterator[tuple[list[str], list[Any]]]:
    """Yield the header and the columns of some rows, without titles, empty rows and repeated headers."""
    compute, header = require("pyarrow.compute", "datasets"), None
    for batch in _cells(path):
        cells = [compute.utf8_trim_whitespace(column).fill_null("") for column in batch.columns]
        if header is None:
            at, header = _find_header([column[:_MOST_TITLE_ROWS].to_pylist() for column in cells])
            cells = [column[at + 1 :] for column in cells]
        is_empty = is_header = True
        for title, column in zip(header, cells, strict=True):
            is_empty = compute.and_(is_empty, compute.equal(column, ""))
            is_header = compute.and_(is_header, compute.equal(column, title))
        is_data = compute.invert(compute.or_(is_empty, is_header))
        yield list(map(_column_name, header)), [column.filter(is_data) for column in cells]


def _find_header(columns: list[list[str]]) -> tuple[int, list[str]]:
    """The index and the cells of the header: the row above the numbers in which most cells are filled.

    A title is no such row, since a spreadsheet pads it with empty cells.
    """
    rows = [list(row) for row in zip(*columns, strict=True)]
    filled = [sum(map(bool, row)) for row in rows]
    is_wide = [2 * count > max(filled) for count in filled]
    first_data = next((at for at, row in enumerate(rows) if is_wide[at] and _is_data(row)), len(rows))
    candidates = [at for at in range(first_data) if is_wide[at]]
    if not candidates:
        first = rows[first_data] if first_data < len(rows) else []
        raise DatasetError(
            f"its first row is {first!r:.200}, expected the names of the columns. Add a header, or if it has one, mend "
            "the row that has more cells than it"
        )
    if len(candidates) > 1 and rows[candidates[0]] != rows[candidates[1]] and first_data < len(rows):
        names = [rows[at] for at in candidates[:2]]
        raise DatasetError(f"either of {names!r:.400} could be its header: keep only one row of names above the data")
    header = rows[candidates[0]]
    if len(header) == 1:
        _require_one_column([row[0] for row in rows])
    return candidates[0], header


def _require_one_column(lines: list[str]) -> None:
    """Raise `DatasetError` if the lines have separators. DuckDB reads one column if no separator fits all lines."""
    lines = list(filter(None, lines))
    counts = max(([line.count(separator) for line in lines] for separator in ",;\t|"), key=sum)
    usual = max(counts, key=counts.count)
    if usual or counts[0]:
        odd = next((line for line, count in zip(lines, counts, strict=True) if count != usual), None)
        example = "" if odd is None else f". The first such row is {odd!r:.200}"
        raise DatasetError(
            f"its rows do not all have the same number of cells, or a quote is not closed; it may be cut short{example}"
        )


def _is_data(row: list[str]) -> bool:
    """Whether a row has numbers. In a header, pandas names the columns of an array 0, 1, 2 and so on."""
    numbers = [cell for cell in row if is_number(cell)]
    has_words = len(numbers) < sum(map(bool, row))
    is_numbered = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    return bool(numbers) and not (has_words and is_numbered)


def _cells(path: Path) -> Iterator[Any]:
    """Yield the rows as batches of text. DuckDB skips leading rows that are narrower than the rest."""
    duckdb = require("duckdb", "datasets")
    pattern = duckdb.ConstantExpression(glob.escape(str(path.absolute())))  # with a parameter, it would not stream
    settings = {"threads": 1, "autoinstall_known_extensions": False, "temp_directory": ""}
    with duckdb.connect(config=settings) as connection:
        try:
            connection.execute("SET enable_progress_bar = false")
            [(skipped,)] = connection.sql(f"SELECT SkipRows FROM sniff_csv({pattern}, {_SETTINGS})").fetchall()
            if skipped > _MOST_TITLE_ROWS:
                raise DatasetError(f"a row after line {skipped:,} has more cells than the header, expected as many")
            rows = connection.sql(f"FROM read_csv({pattern}, {_SETTINGS}, buffer_size = {1 << 22})")
            yield from rows.to_arrow_reader(_BATCH_ROWS)
        except (duckdb.Error, OSError) as error:
            cause = " ".join(re.split(r"Possible (fixes|Solution)|The search space", str(error))[0].split())
            raise DatasetError(f"expected equally many cells in each row, but got: {cause:.400}") from None
