"""The commands that describe a store and its steps: info, stats and verify."""

import argparse
import contextlib
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from typing import Any, NoReturn

from ..analysis.summary import describe, disk_rows, format_bytes, headline, printable
from ..buffer import ReplayBuffer
from ..errors import Damage, DamageError
from .arguments import FIELDS_FLAG, STORE_HELP, add_command, positive
from .printing import format_table, print_json, print_result

_DEFAULT_QUANTILES = [0.01, 0.5, 0.99]
_NONFINITE_IDS_SHOWN = 5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def _info_text(buf: ReplayBuffer, facts: dict[str, Any]) -> str:
    rate = f"; {facts['steps_per_second']:,.0f} steps a second" if "steps_per_second" in facts else ""
    header = (
        f"{printable(buf.path)}\n{headline(buf)}{rate}\n"
        f"split {buf.split:,}; {format_bytes(facts['bytes'])} on disk; writers alive: {facts['writers']}; "
        f"history: {'kept' if facts['history'] else 'not kept'}"
    )
    paragraphs = [header, format_table(["field", "a row", "encoding", "on disk"], disk_rows(facts))]
    if facts["labels"]:
        paragraphs.append(format_table(["label", "type"], facts["labels"].items()))
    if facts["attrs"]:
        paragraphs.append(format_table(["note", "value"], facts["attrs"].items()))
    return "\n\n".join(paragraphs)


def _watch(args: Namespace, buf: ReplayBuffer) -> NoReturn:
    """Print the description of a store and its rate of new steps at intervals, until Ctrl-C."""
    previous_stop = describe(buf)["stop"]
    previous_time = time.monotonic()
    separator = _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    while True:
        time.sleep(args.interval)
        facts = describe(buf)
        now = time.monotonic()
        new_steps = max(0, facts["stop"] - previous_stop)  # a restore can move `stop` back
        facts["steps_per_second"] = new_steps / (now - previous_time)
        previous_stop = facts["stop"]
        previous_time = now
        if args.json:
            print_json(facts)
        else:
            print(separator + _info_text(buf, facts), flush=True)


def info(args: Namespace) -> None:
    with ReplayBuffer(args.store, mode="r") as buf:
        if args.watch:
            _watch(args, buf)
        elif args.json:
            print_json(describe(buf))
        else:
            print(_info_text(buf, describe(buf)))


def stats(args: Namespace) -> None:
    with ReplayBuffer(args.store, mode="r") as buf:
        by_field = buf.stats(args.fields, quantiles=args.quantiles, progress=None)
    if args.json:
        print_json({name: {**asdict(found), "quantile_levels": args.quantiles} for name, found in by_field.items()})
        return
    rows = []
    for name, found in by_field.items():
        quantiles = [] if found.overall_quantiles is None else found.overall_quantiles.tolist()
        first_ids = " ".join(map(str, sorted({*found.nan_ids, *found.inf_ids})[:_NONFINITE_IDS_SHOWN]))
        mean, std, least, most = found.overall()
        rows.append([name, mean, std, least, *quantiles, most, found.nan_count, found.inf_count, first_ids])
    levels = [f"{100 * level:.10g}%" for level in args.quantiles or ()]
    print(format_table(["field", "mean", "std", "min", *levels, "max", "NaN", "inf", "first at ids"], rows))
    for name, found in by_field.items():
        if found.quantile_error:
            error = f"{100 * found.quantile_error:.2g}%"
            print(f"The quantiles of {printable(name)} are not exact: their ranks may be off by {error} of the values.")


def _print_damage(args: Namespace, damage: list[Damage]) -> None:
    if args.json:
        spans = [{"start": ids.start, "stop": ids.stop, "field": field, "reason": why} for ids, field, why in damage]
        print_json({"sound": False, "damage": spans})
    else:
        print(*(f"Damaged: {printable(span)}" for span in damage), sep="\n")


def verify(args: Namespace) -> int:
    try:
        with ReplayBuffer(args.store, mode="r") as buf:
            count = buf.verify(progress=None)
    except DamageError as error:
        if not error.damage:  # the metadata is damaged, so there are no steps to list
            raise
        _print_damage(args, error.damage)
        return 1
    print_result(args, f"All {count:,} steps are sound.", sound=True, steps=count, damage=[])
    return 0


def _quantiles(text: str) -> list[float] | None:
    """Parse text such as "0.05,95%" into shares, in ascending order."""
    if text == "none":
        return None
    with contextlib.suppress(ValueError):
        levels = [float(f"{part[:-1]}e-2" if part.endswith("%") else part) for part in text.split(",")]
        if all(0 <= level <= 1 for level in levels):
            return sorted(set(levels))
    raise argparse.ArgumentTypeError(f"got {text!r}, expected none, or shares such as 0.05 or 95% joined by commas")


def add_commands(subparsers: Any) -> None:
    add = add_command(
        subparsers,
        info,
        "show a store's steps, fields, labels, notes and size on disk",
        "runs/a",
        "runs/a --watch",
        positionals={"store": STORE_HELP},
    )
    add("--watch", action="store_true", help="keep refreshing, and show the new steps per second, until Ctrl-C")
    add(
        "--interval",
        type=positive(float),
        default=1.0,
        metavar="SECONDS",
        help="the time between refreshes with --watch (default: 1)",
    )

    add = add_command(
        subparsers,
        stats,
        "show statistics of each numeric field, and count NaNs and infinities",
        "runs/a",
        "runs/a --fields obs --json",
        "runs/a --fields action --quantiles 5%,95%",
        positionals={"store": STORE_HELP},
    )
    add("--fields", **FIELDS_FLAG)
    add(
        "--quantiles",
        type=_quantiles,
        default=_DEFAULT_QUANTILES,
        metavar="P,Q",
        help="the quantiles to show, such as 0.05,0.95 or 5%%,95%%, or none, which is faster (default: 1%%,50%%,99%%)",
    )

    add_command(
        subparsers,
        verify,
        "check every step against its checksum; exit with status 1 if any is damaged",
        "runs/a",
        positionals={"store": STORE_HELP},
    )
