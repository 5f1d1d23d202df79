"""One function a command. Each returns the exit status, or None for 0."""

import sys
import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis import frames
from ..analysis.report import report as make_report
from ..analysis.summary import describe, format_bytes, format_encoding, format_row_type, headline, printable
from ..buffer import ReplayBuffer
from ..bulk import copying
from ..bulk.output import new_file
from ..datasets.load import import_dataset
from ..datasets.save import export_dataset
from ..errors import DamageError, NotEnoughStepsError, StoreExistsError
from ..schema.field import Array, Field
from ..store.opening import is_store
from .printing import print_json, table


def _open(args: Namespace) -> ReplayBuffer:
    return ReplayBuffer(args.store, mode="r")


def _done(args: Namespace, message: str, **facts: Any) -> None:
    print_json(facts) if args.json else print(printable(message))


def _made(args: Namespace, buf: ReplayBuffer, **facts: Any) -> None:
    with buf:
        _done(args, f"Wrote {buf.path}: {headline(buf)}", path=str(buf.path), steps=len(buf), **facts)


def _info_text(buf: ReplayBuffer, facts: dict[str, Any]) -> str:
    rate = f"; {facts['steps_per_second']:,.0f} steps a second" if "steps_per_second" in facts else ""
    rows = [
        [name, format_row_type(f), format_encoding(f), format_bytes(facts["fields"][name]["bytes"])]
        for name, f in buf.schema.items()
        if name in facts["fields"]
    ]
    rows += [[f"(pool {name})", "", "", format_bytes(pool["bytes"])] for name, pool in facts["pools"].items()]
    parts = [
        f"{printable(buf.path)}\n{headline(buf)}{rate}\n"
        f"split {buf.split:,}; {format_bytes(facts['bytes'])} on disk; writers alive: {facts['writers']}",
        table(["field", "a row", "encoding", "on disk"], rows),
    ]
    return "\n\n".join(parts + [table(["note", "value"], facts["attrs"].items())] * bool(facts["attrs"]))


def info(args: Namespace) -> None:
    with _open(args) as buf:
        facts, then = describe(buf), time.monotonic()
        while args.watch:
            time.sleep(args.interval)
            before, facts, now = facts["stop"], describe(buf), time.monotonic()
            facts["steps_per_second"], then = max(0, facts["stop"] - before) / (now - then), now
            clear = "\x1b[H\x1b[J" if sys.stdout.isatty() else "\n"
            print_json(facts) if args.json else print(clear + _info_text(buf, facts), flush=True)
        print_json(facts) if args.json else print(_info_text(buf, facts))


def episodes(args: Namespace) -> None:
    if bool(args.head) + bool(args.tail) + args.all > 1:
        raise ValueError("expected only one of --head, --tail and --all")
    with _open(args) as buf:
        columns = buf.episodes(reward=args.reward)
    order = np.argsort(columns[args.sort], kind="stable")
    limit = len(order) if args.all or (args.json and not (args.head or args.tail)) else args.head or args.tail or 40
    picked = order[:limit] if args.head else order[max(0, len(order) - limit) :]
    rows = list(zip(*(column[picked].tolist() for column in columns.values()), strict=True))
    if args.json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print(table(list(columns), rows))
        print(f"{len(rows):,} of {len(order):,} episodes" + "; --all shows all" * (len(rows) < len(order)))


def stats(args: Namespace) -> None:
    with _open(args) as buf:
        found = buf.stats(args.fields, progress=None)
    if args.json:
        return print_json({name: asdict(one) for name, one in found.items()})
    rows = [
        [
            name,
            *one.overall(),
            one.nan_count,
            one.inf_count,
            " ".join(map(str, sorted({*one.nan_ids, *one.inf_ids})[:5])),
        ]
        for name, one in found.items()
    ]
    print(table(["field", "mean", "std", "min", "max", "NaN", "inf", "first at ids"], rows))


def verify(args: Namespace) -> int:
    try:
        with _open(args) as buf:
            count = buf.verify(progress=None)
    except DamageError as error:
        if not error.damage:
            raise
        if args.json:
            spans = [
                {"start": ids.start, "stop": ids.stop, "field": field, "reason": why}
                for ids, field, why in error.damage
            ]
            print_json({"sound": False, "damage": spans})
        else:
            print(*(f"Damaged: {printable(found)}" for found in error.damage), sep="\n")
        return 1
    _done(args, f"All {count:,} steps are sound.", sound=True, steps=count, damage=[])
    return 0


def snapshot(args: Namespace) -> None:
    if not args.force and is_store(str(Path(args.output).expanduser())):
        raise StoreExistsError(
            f"there is a store at {args.output} already; --force replaces it, or brings it up to date"
        )
    with _open(args) as buf:
        buf.snapshot(args.output, overwrite=args.force)
    _made(args, ReplayBuffer(args.output, mode="r"))


def _store_options(args: Namespace) -> dict[str, Any]:
    """For a command that makes a store."""
    schema: dict[str, Field] = {}
    for names, options in args.encode or ():
        schema.update(dict.fromkeys(names, Field(**options)))
    capacity = {} if args.capacity is None else {"capacity": args.capacity or None}
    return {**capacity, "split": args.split, "schema": schema, "overwrite": args.force}


def copy(args: Namespace) -> None:
    def good(columns: dict[str, Array]) -> Array:
        mask: Array = columns["length"] >= args.min_length
        if args.episodes:
            if unknown := sorted(set(args.episodes) - set(columns["first_id"].tolist())):
                raise ValueError(f"got the episodes {unknown}, expected first_ids that `mmreplay episodes` lists")
            mask &= np.isin(columns["first_id"], args.episodes)
        if args.min_return is not None:
            if len(mask) and np.isnan(columns["return"]).all():
                raise ValueError("got --min-return, but no episode has a return: that takes a field named reward")
            mask &= (columns["return"] >= args.min_return) & ~columns["expired"]  # a fragment's return is not known
        return mask

    if args.salvage and args.min_return is not None:
        raise ValueError(
            "got --min-return with --salvage: salvage first, and then copy the good episodes of the result"
        )
    options = {"fields": args.fields, "rename": dict(args.rename or ()), "episodes": good, "salvage": args.salvage}
    buf = copying.copy(args.store, args.output, **options, **_store_options(args))
    account = buf.attrs["salvage"] if args.salvage else None
    if account and not args.json:
        print(*(f"Damaged: {printable(line)}" for line in account["damage"]), sep="\n")
        steps, touched = account["steps_left_out"], account["episodes_left_out"]
        print(f"Left out {steps:,} steps: those, and the rest of the episodes {touched}")
    _made(args, buf, **(account or {}))


def merge(args: Namespace) -> None:
    if args.output is None:
        *args.stores, args.output = args.stores
        # With -o forgotten, --force would replace a store that was meant as a source.
        if not args.stores or is_store(str(Path(args.output).expanduser())):
            raise ValueError("name the output with -o: the last STORE stands in for it only if it is new")
    _made(args, copying.merge(args.stores, args.output, fields=args.fields, **_store_options(args)))


def import_(args: Namespace) -> None:
    names = ("format", "last_step", "episode_length", "checkpoints", "fill_missing", "trust")
    options: dict[str, Any] = {name: getattr(args, name) for name in names}
    options.update(rename=dict(args.rename or ()), exclude=args.exclude or ())
    _made(args, import_dataset(args.source, args.output, **options, **_store_options(args)))


def export(args: Namespace) -> None:
    path = export_dataset(args.store, args.output, args.format, overwrite=args.force)
    _done(args, f"Wrote {path}", path=str(path))


def report(args: Namespace) -> None:
    if Path(args.output).suffix.lower() in (".pdf", ".png", ".md", ".json"):
        raise ValueError(f"got the output {args.output}, expected an .html file")
    with _open(args) as buf, new_file(args.output, [buf.path], args.force) as file:
        file.write_text(make_report(buf), "utf-8")
    _done(args, f"Wrote {args.output}", path=args.output)


def play(args: Namespace) -> None:
    if Path(args.output).suffix.lower() not in (".gif", ".webp", ".png"):
        raise ValueError(f"got the output {args.output}, expected a .gif, .webp or .png file")
    with _open(args) as buf, new_file(args.output, [buf.path], args.force) as file:
        if isinstance(episode := args.episode, str):
            if not len((columns := buf.episodes())["length"]):
                raise NotEnoughStepsError(f"{buf.path} has no episode to play")
            whole = np.isin(columns["end"], ["terminated", "truncated"]) & ~columns["expired"]
            score = {"best": columns["return"], "worst": -columns["return"], "last": columns["last_id"]}[episode]
            episode = int(columns["first_id"][np.lexsort([np.nan_to_num(score, nan=-np.inf), whole])[-1]])
        count = frames.play(buf, episode, file, args.field, args.fps)
    _done(
        args,
        f"Wrote {args.output}: {count:,} frames of episode {episode}",
        path=args.output,
        episode=episode,
        frames=count,
    )
