"""Tables of any origin, as Arrow's batches. A row is a step, or in some datasets a whole episode."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from ..._util.optional import require
from ...bulk.blocks import block_rows
from ...errors import DatasetError
from ...schema.ragged import holds_arrays
from .arrays import Arrays, read_trajectory, repeated_facts
from .axes import axes_of, warn_if_rows_look_like_episodes
from .blocks import peek
from .columns import arrays_in_list, arrays_of, decoded_type, is_list, leaves
from .files import origin_of, within
from .names import stand_ins_for_obs
from .options import Options
from .source import Source, SourceArray, SourceBlock

_PART_OF_A_TABLE = re.compile(r"^(part|shard|chunk)[-_.]\d|-\d+-of-\d+|^data_\d+\.", re.IGNORECASE)
_SPLIT = re.compile(r"(train|test|validation|val)-\d+-of-\d+")
_ROWS_OF_A_DATASET = 256  # Hugging Face's tables do not say how large their rows are


class Table(NamedTuple):
    """One file of a dataset, or a table in memory."""

    batches: Iterable[Any]
    origin: str = ""
    goes_on: bool = False
    """Whether the next table continues this one, since one table was cut into several files."""
    columns: Mapping[str, Any] = {}
    """Values that all rows have, and that only the file's path shows."""
    facts: Mapping[str, Any] | None = None


def is_table(value: Any) -> bool:
    return any(hasattr(value, name) for name in ("__arrow_c_stream__", "with_format", "collect_schema"))


def memory_source(table: Any, options: Options) -> Source:
    """Read a table that speaks Arrow's protocol, or a dataset of Hugging Face, which does not."""
    arrow = require("pyarrow", "datasets")
    if isinstance(table, Mapping):
        raise DatasetError(f"it has the splits {list(table)}: pass one of them")
    if hasattr(table, "with_format"):
        return table_source([Table(table.with_format("arrow").iter(_ROWS_OF_A_DATASET))], options)
    if hasattr(table, "collect"):  # a lazy table of polars
        table = table.collect()
    if hasattr(table, "iloc"):  # pandas converts all columns at once, and fails if one of them fits no type
        table = table[[name for name in table.columns if options.wants(str(name))]]
    try:
        reader = arrow.RecordBatchReader.from_stream(table)
    except (arrow.ArrowException, ValueError, TypeError) as error:
        raise DatasetError(f"Arrow cannot take it ({error}); convert that column to lists, or see exclude=") from None
    return table_source([Table(reader)], options)


def tables_at(dataset: Path, files: Sequence[Path], batches_of: Callable[[Path], Iterable[Any]]) -> Iterator[Table]:
    """The tables of a folder. A subfolder named like "episode=3" gives a column."""
    for file, following in zip(files, [*files[1:], None], strict=True):
        origin = origin_of(file, dataset)
        goes_on = following is not None and _are_parts_of_one_table(file, following)
        pairs = [folder.split("=", 1) for folder in Path(origin).parent.parts if "=" in folder]
        columns = {unquote(key): int(value) if value.isdecimal() else unquote(value) for key, value in pairs}
        split = _SPLIT.match(file.name) if len(files) > 1 else None
        yield Table(batches_of(file), origin, goes_on, columns, {"split": split[1]} if split else None)


def _are_parts_of_one_table(file: Path, following: Path) -> bool:
    """Whether they are named as Spark, DuckDB or Hugging Face name such files, and alike, unlike "train" and "test"."""
    is_alike = following.parent == file.parent and following.name[:4] == file.name[:4]
    return is_alike and bool(_PART_OF_A_TABLE.search(file.name))


def table_source(tables: Iterable[Table], options: Options, *, rows_are_steps: bool = False) -> Source:
    """Read tables one after another. The first rows show whether they are steps or episodes."""
    first, batches = peek(_batches(tables))
    has_episodes = False
    if first is not None and not rows_are_steps:
        table, batch, _ = first
        with within(table.origin):
            has_episodes = _has_episodes(batch, options)

    def blocks() -> Iterator[SourceBlock]:
        number = 0
        for table, batch, is_last in batches:
            with within(table.origin):
                if has_episodes:
                    for at in range(batch.num_rows):
                        yield from _episode(batch.slice(at, 1), table, options, f"row {number + at}")
                    number += batch.num_rows
                else:
                    yield _steps(batch, table, is_last, options)

    if has_episodes:
        episodes = "at the end of each row of the table"
        return Source(blocks(), episodes=episodes, flags_may_repeat=False, finished=True, alignment=None)
    return Source(blocks(), may_continue=True, is_table=True, alignment=None)


def _size_of(batch: Any) -> int:
    try:
        return int(batch.nbytes)
    except TypeError:  # before release 24, pyarrow cannot measure the text of polars
        return int(batch.get_total_buffer_size())  # for a slice, this is the size of the whole


def _batches(tables: Iterable[Table]) -> Iterator[tuple[Table, Any, bool]]:
    """Yield batches of at most a block's size, each with its table and whether it is the table's last."""
    for table in tables:
        with within(table.origin):
            held = None
            for batch in table.batches:
                size = block_rows(_size_of(batch) // max(1, batch.num_rows))
                for lo in range(0, batch.num_rows, size):
                    if held is not None:
                        yield table, held, False
                    held = batch.slice(lo, size)
            if held is not None:
                yield table, held, True


def _steps(batch: Any, table: Table, is_last: bool, options: Options) -> SourceBlock:
    count, rows = batch.num_rows, arrays_of(batch, options)
    for name, value in table.columns.items():
        if name not in rows and options.wants(name):
            rows[name] = np.full(count, value, object if isinstance(value, str) else None)
    last = np.zeros(count, bool)
    last[-1] = is_last and not table.goes_on
    return SourceBlock(rows, last, repeated_facts(table.facts, count), table.origin)


def _has_episodes(batch: Any, options: Options) -> bool:
    """Whether each row has lists with a value for each step."""
    options.used.add("axes")
    if options.axes not in (None, "step", "episode-step"):
        raise DatasetError(f"got axes={options.axes!r}, expected 'step' or 'episode-step' for a table")
    if options.axes:
        return options.axes == "episode-step"
    columns = {options.meaning(field.name): field for field in batch.schema if not options.excludes(field.name)}
    if "action" not in columns or not is_list(decoded_type(columns["action"].type)):
        return False
    has_reward_lists = "reward" in columns and is_list(decoded_type(columns["reward"].type))
    # The rewards alone come first, since the other lists of an episode may hold ragged rows, which make no array.
    if has_reward_lists and all(map(holds_arrays, arrays_of(batch.select([columns["reward"].name]), options).values())):
        return True
    judged = [field.name for meaning, field in columns.items() if meaning]
    if "obs" not in columns and not has_reward_lists:
        judged += stand_ins_for_obs(batch.schema.names)
    arrays = {name: SourceArray.of(rows) for name, rows in arrays_of(batch.select(judged), options).items()}
    is_imitation = columns["action"].name == "acts" and "terminal" in arrays  # as that library saves demonstrations
    if is_imitation and (has_reward_lists or "reward" not in columns):
        return True
    if has_reward_lists:
        return axes_of(arrays, options, is_table=True) == "episode-step"
    warn_if_rows_look_like_episodes(arrays, options, is_table=True)
    return False


def _episode(row: Any, table: Table, options: Options, origin: str) -> Iterator[SourceBlock]:
    """The lists of a row are the arrays of an episode, and its other values are facts."""
    arrays: Arrays = {}
    facts = {**table.columns, **(table.facts or {})}
    for field, column in zip(row.schema, row.columns, strict=True):
        if field.name.startswith("__"):  # such as the index of a pandas table
            continue
        for name, values in leaves(field.name, column, options):
            if is_list(decoded_type(values.type)):
                arrays |= {key: SourceArray.of(steps) for key, steps in arrays_in_list(name, values, options).items()}
            else:
                facts[name] = values[0].as_py()
    return read_trajectory(arrays, facts, options, origin)
