"""The commands that change a store in place: label and resize."""

import argparse
import math
import re
from argparse import Namespace
from typing import Any

from ..analysis.summary import headline
from ..buffer import ReplayBuffer
from ..schema.labels import HIDDEN
from .arguments import INTEGERS, UsageError, add_command, count
from .printing import print_result
from .where import WHERE_FLAG, conditions_for, matches, parse_bool, table_to_pick_from, warn_of_partial, with_first_ids

_STORE_HELP = "the folder of the store to change"

# This is narrower than `float`, which also takes text such as "1_2" or "Infinity".
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|nan|[-+]?inf")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_EXPECTED = {"bool": "true or false", "number": "a number"}


def _type_of(text: str) -> str:
    """The type that a new label gets from this value."""
    if parse_bool(text) is not None:
        return "bool"
    return "number" if _NUMBER.fullmatch(text) else "text"


def _label_value(name: str, text: str, label_type: str) -> bool | float | str:
    """Parse the value of a label of a known type."""
    if label_type == "text":
        return text
    if _type_of(text) != label_type:
        raise UsageError(f"got {text!r} for the {label_type} label {name!r}, expected {_EXPECTED[label_type]}")
    if label_type == "bool":
        return bool(parse_bool(text))
    number = float(text)
    overflows = math.isinf(number) and not text.endswith("inf")
    if overflows or (_INTEGER.fullmatch(text) and number != int(text)):
        raise UsageError(
            f"got {text} for the label {name!r}, expected a number that a float64 holds; --text makes a new label text"
        )
    return number


def _label_values(args: Namespace, existing: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The value and the type of each label that is to be set."""
    known = existing | {HIDDEN: "bool"}
    values, types = {}, {}
    for name, text in args.labels:
        if name in values:
            raise UsageError(f"got the label {name!r} twice, expected one value for it")
        types[name] = known.get(name) or ("text" if args.text else _type_of(text))
        if args.text and types[name] != "text":
            raise UsageError(f"got --text for the {types[name]} label {name!r}, expected a new label or a text label")
        values[name] = _label_value(name, text, types[name])
    return values, types


def label(args: Namespace) -> None:
    if not (args.episodes or args.where or args.all):
        raise UsageError("expected --episodes, --where or --all, to say which episodes to label")
    if args.all and (args.episodes or args.where):
        raise UsageError("got --all with --episodes or --where, expected only one way to pick episodes")
    with ReplayBuffer(args.store, mode="r") as buf:  # so that a mistake leaves no trace of a writer
        table = table_to_pick_from(buf, args.history)
        existing = buf.labels
    values, types = _label_values(args, existing)
    picked = matches(table, conditions_for(table, args.where))
    if args.episodes:
        picked &= with_first_ids(table, args.episodes)
    first_ids = table["first_id"][picked]
    message = "No episode matches, so nothing was labelled."
    if len(first_ids):
        with ReplayBuffer(args.store, mode="r+") as buf:
            buf.label(first_ids, **values)
        warn_of_partial(table, args.where, picked)
        settings = [
            f"{name}={text}" + ("" if name in existing else f" (a new {types[name]} label)")
            for name, text in args.labels
        ]
        message = f"Labelled {len(first_ids):,} of {len(picked):,} episodes with {', '.join(settings)}"
    print_result(args, message, episodes=first_ids, labels=values)


def _steps_to_expire(args: Namespace, buf: ReplayBuffer) -> int:
    """How many live steps the new capacity has no room for. Raises `UsageError` for any, unless --force is given."""
    live = len(buf)
    excess = max(0, live - (args.capacity or live))
    if excess and not args.force:
        raise UsageError(
            f"a capacity of {args.capacity:,} would expire {excess:,} of the {live:,} live steps, so it needs --force"
        )
    return excess


def resize(args: Namespace) -> None:
    with ReplayBuffer(args.store, mode="r") as buf:  # so that a refusal leaves no trace of a writer
        _steps_to_expire(args, buf)
    with ReplayBuffer(args.store, mode="r+") as buf:
        expired = _steps_to_expire(args, buf)
        buf.resize(args.capacity or None)
        message = f"Resized {buf.path}: {headline(buf)}" + (f"; {expired:,} steps expired" if expired else "")
        print_result(args, message, path=str(buf.path), capacity=buf.capacity, steps=len(buf), expired=expired)


def _name_and_value(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected NAME=VALUE, such as success=true")
    return name, value


def add_commands(subparsers: Any) -> None:
    add = add_command(
        subparsers,
        label,
        "set labels of some of a store's episodes, hidden or not",
        "runs/a success=true task=fold --episodes 0,57",
        "runs/a hidden=true --where 'length<10' --where 'end!=open'",
        "runs/a hidden=false --where hidden",
        "runs/a hidden=true --history --where stream=1 --where 'last_id>=60000'",
        "runs/a operator=007 --text --all",
        positionals={"store": _STORE_HELP},
    )
    add(
        "labels",
        nargs="+",
        type=_name_and_value,
        metavar="NAME=VALUE",
        help="a label to set. The value must have the label's type. A new label is a bool if the value is true or "
        "false, a number if it is one, and otherwise text",
    )
    add(
        "--episodes",
        **INTEGERS,
        metavar="I,J",
        help="label only the episodes with these first ids, which `mmreplay episodes` lists",
    )
    add("--where", **WHERE_FLAG)
    add("--all", action="store_true", help="label every episode; not with --episodes or --where")
    add(
        "--history",
        action="store_true",
        help="pick from every episode ever, which also has the columns stream and time",
    )
    add("--text", action="store_true", help="take every value as text, even one such as 007 or true")

    add = add_command(
        subparsers,
        resize,
        "change the capacity of a store that no other writer has open",
        "runs/a 2000000",
        "runs/a 1000 --force",
        positionals={"store": _STORE_HELP},
    )
    add("capacity", type=count, metavar="CAPACITY", help="how many of the newest steps to keep; 0 keeps all")
    add("--force", action="store_true", help="go ahead even if live steps expire, which cannot be undone")
