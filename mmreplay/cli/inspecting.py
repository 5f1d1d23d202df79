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
from ..store.lead import describe_limit
from ..store.queues import places
from ..store.system.folder import Folder
from .arguments import FIELDS_FLAG, STORE_HELP, add_command, positive
from .printing import format_table, print_json, print_result

EXIT_DAMAGE = 1
"""The exit status of any command that finds damage."""

_DEFAULT_QUANTILES = [0.01, 0.5, 0.99]
_NONFINITE_IDS_SHOWN = 5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def _facts(buf: ReplayBuffer) -> dict[str, Any]:
    """What `info --json` prints: the store's description, its rate limit and its queues."""
    facts, root = describe(buf), Folder(str(buf.path))
    queues = {}
    for name, stored in places(root).items():
        place = stored.after_expiry(facts["start"])
        unread = len(place.held_back) + max(0, facts["stop"] - place.cursor)
        queues[name] = {"given": place.given, "unread": unread, "missed": place.missed}
    return {**facts, "limit": describe_limit(root), "queues": queues}


def _limit_text(limit: dict[str, Any]) -> str:
    waiting = []
    for verb in ("write", "sample"):
        if pids := limit[f"waiting_to_{verb}"]:
            waiting.append(f"{'process' if len(pids) == 1 else 'processes'} {', '.join(map(str, pids))} to {verb}")
    return (
        f"rate limit: {limit['samples_per_step']:g} samples a step after {limit['min_steps']:,} steps; "
        f"lead {limit['lead']:,.10g}, slack {limit['slack']:,.10g}\nwaiting: {'; '.join(waiting) or 'nobody'}"
    )


def _info_text(buf: ReplayBuffer, facts: dict[str, Any]) -> str:
    rates = [(facts.get(f"{what}_per_second"), what) for what in ("steps", "samples")]
    rate = "".join(f"; {count:,.0f} {what} a second" for count, what in rates if count is not None)
    header = (
        f"{printable(buf.path)}\n{headline(buf)}{rate}\n"
        f"split {buf.split:,}; {format_bytes(facts['bytes'])} on disk; writers alive: {facts['writers']}; "
        f"history: {'kept' if facts['history'] else 'not kept'}"
    )
    if facts["limit"]:
        header += f"\n{_limit_text(facts['limit'])}"
    paragraphs = [header, format_table(["field", "a row", "encoding", "on disk"], disk_rows(facts))]
    if facts["queues"]:
        rows = [[name, *counts.values()] for name, counts in facts["queues"].items()]
        paragraphs.append(format_table(["queue", "given", "unread", "missed"], rows))
    if facts["labels"]:
        paragraphs.append(format_table(["label", "type"], facts["labels"].items()))
    if facts["attrs"]:
        paragraphs.append(format_table(["note", "value"], facts["attrs"].items()))
    return "\n\n".join(paragraphs)


def _watch(args: Namespace, buf: ReplayBuffer) -> NoReturn:
    """Print the description of a store and its rates of new steps and samples at intervals, until Ctrl-C."""
    previous, previous_time = _facts(buf), time.monotonic()
    separator = _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    while True:
        time.sleep(args.interval)
        facts, now = _facts(buf), time.monotonic()
        # Both counts can go down: `stop` at a restore, and the samples at a new limit. Only a limit counts samples.
        facts["steps_per_second"] = max(0, facts["stop"] - previous["stop"]) / (now - previous_time)
        if facts["limit"]:
            before = previous["limit"]["sampled"] if previous["limit"] else 0
            facts["samples_per_second"] = max(0, facts["limit"]["sampled"] - before) / (now - previous_time)
        previous, previous_time = facts, now
        if args.json:
            print_json(facts)
        else:
            print(separator + _info_text(buf, facts), flush=True)


def info(args: Namespace) -> None:
    with ReplayBuffer(args.store, mode="r") as buf:
        if args.watch:
            _watch(args, buf)
        elif args.json:
            print_json(_facts(buf))
        else:
            print(_info_text(buf, _facts(buf)))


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
        return EXIT_DAMAGE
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
        "show a store's steps, fields, labels, notes, size on disk, rate limit and queues",
        "runs/a",
        "runs/a --watch",
        positionals={"store": STORE_HELP},
    )
    add("--watch", action="store_true", help="keep refreshing, and show steps and samples a second, until Ctrl-C")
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
