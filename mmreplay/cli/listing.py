"""The command that prints the episode table."""

import contextlib
import datetime
from argparse import Namespace
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..analysis.summary import printable
from ..buffer import ReplayBuffer
from ..schema.labels import HIDDEN
from .arguments import STORE_HELP, UsageError, add_command, positive
from .printing import format_table, print_json
from .where import WHERE_FLAG, conditions_for, matches, no_match, table_to_pick_from

_DEFAULT_SHOWN = 40
_MAX_LETTERS = 60


def _format_time(seconds: float) -> str:
    """A date and a time in the local time zone, or nothing if it is not known."""
    with contextlib.suppress(ValueError, OverflowError):
        return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    return ""


def _cells(name: str, values: list[Any], label_type: str | None) -> list[Any]:
    """The values of one column, made easier for people to read."""
    if name == "time":
        return list(map(_format_time, values))
    if label_type == "number":  # a whole number may be a seed or an id, which needs all of its digits
        return [int(value) if value.is_integer() and abs(value) < 2**63 else value for value in values]
    if label_type == "text":
        return [text if len(text) <= _MAX_LETTERS else f"{text[: _MAX_LETTERS - 3]}..." for text in values]
    return values


def _rows_to_show(args: Namespace, order: Array) -> Array:
    if args.head:
        return order[: args.head]
    if args.tail:
        return order[-args.tail :]
    return order if args.all or args.json else order[-_DEFAULT_SHOWN:]


def episodes(args: Namespace) -> None:
    if bool(args.head) + bool(args.tail) + args.all > 1:
        raise UsageError("expected only one of --head, --tail and --all")
    with ReplayBuffer(args.store, mode="r") as buf:
        table = table_to_pick_from(buf, args.history, args.reward)
        label_types = {name: kind for name, kind in buf.labels.items() if name in table}
    if args.sort not in table:
        raise UsageError(f"got --sort {args.sort!r}, expected one of the columns {list(table)}")
    conditions = conditions_for(table, args.where)
    picked = matches(table, conditions)
    left_out = 0
    if not args.hidden and all(condition.name != HIDDEN for condition in conditions):
        left_out = int(np.count_nonzero(picked & table[HIDDEN]))
        picked &= ~table[HIDDEN]
    order = np.flatnonzero(picked)[np.argsort(table[args.sort][picked], kind="stable")]
    shown = _rows_to_show(args, order)
    if HIDDEN not in label_types and not args.hidden:
        del table[HIDDEN]
    columns = {name: column[shown].tolist() for name, column in table.items()}
    if args.json:
        print_json([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
        return
    cells = [_cells(name, values, label_types.get(name)) for name, values in columns.items()]
    print(format_table(list(columns), zip(*cells, strict=True)))
    notes = [f"{len(shown):,} of {len(order):,} episodes"]
    if conditions and not len(order) and not left_out:
        notes = [printable(no_match(table, conditions))]
    if any(len(text) > _MAX_LETTERS for name, kind in label_types.items() if kind == "text" for text in columns[name]):
        notes.append("--json shows long text in full")
    if len(shown) < len(order):
        notes.append("--all shows all")
    if left_out:
        notes.append(f"--hidden adds {left_out:,} more")
    print("; ".join(notes))


def add_commands(subparsers: Any) -> None:
    add = add_command(
        subparsers,
        episodes,
        "list a store's episodes, with their lengths, returns and labels",
        "runs/a",
        "runs/a --sort return --head 5",
        "runs/a --where success --where 'length<200'",
        "runs/a --history --sort time",
        positionals={"store": STORE_HELP},
    )
    add(
        "--sort",
        default="first_id",
        metavar="COLUMN",
        help="sort by this column or label, smallest first (default: first_id)",
    )
    add(
        "--head",
        type=positive(int),
        metavar="N",
        help="show only the first N episodes, after sorting; not with --tail",
    )
    add(
        "--tail",
        type=positive(int),
        metavar="N",
        help=f"show only the last N episodes, after sorting (default: {_DEFAULT_SHOWN}, or all with --json)",
    )
    add("--all", action="store_true", help="show every episode; not with --head or --tail")
    add("--reward", metavar="FIELD", help="the field to sum for each episode's return (default: reward)")
    add("--where", **WHERE_FLAG)
    add("--history", action="store_true", help="list every episode ever, with its writer and the time when it ended")
    add("--hidden", action="store_true", help="also list the hidden episodes, as a --where on hidden does")
