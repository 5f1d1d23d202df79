"""A function for each command. It takes the parsed arguments, and returns the exit status, or None for 0."""

import functools
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..analysis import play as playing
from ..analysis.report import report as make_report
from ..analysis.summary import describe, disk_rows, format_bytes, headline, printable
from ..buffer import ReplayBuffer
from ..bulk import copying
from ..bulk.output import new_file
from ..datasets.load import import_dataset
from ..datasets.save import export_dataset
from ..errors import Damage, DamageError, NotEnoughStepsError, StoreExistsError
from ..sampling.episodes import is_complete, one_axis_each
from ..schema.field import Array, Field
from ..store.opening import is_store
from .printing import format_table, print_json

DEFAULT_EPISODES_SHOWN = 40
_NONFINITE_IDS_SHOWN = 5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def _open(args: Namespace) -> ReplayBuffer:
    return ReplayBuffer(args.store, mode="r")


def _has_store(path: str) -> bool:
    return is_store(str(Path(path).expanduser()))


def _print_result(args: Namespace, message: str, **facts: Any) -> None:
    """Print the message or, with --json, the facts."""
    if args.json:
        print_json(facts)
    else:
        print(printable(message))


def _print_new_store(args: Namespace, buf: ReplayBuffer, **facts: Any) -> None:
    """Print what the store that a command has written holds, and close its buffer."""
    with buf:
        _print_result(args, f"Wrote {buf.path}: {headline(buf)}", path=str(buf.path), steps=len(buf), **facts)


def _info_text(buf: ReplayBuffer, facts: dict[str, Any]) -> str:
    rate = f"; {facts['steps_per_second']:,.0f} steps a second" if "steps_per_second" in facts else ""
    header = (
        f"{printable(buf.path)}\n{headline(buf)}{rate}\n"
        f"split {buf.split:,}; {format_bytes(facts['bytes'])} on disk; writers alive: {facts['writers']}"
    )
    paragraphs = [header, format_table(["field", "a row", "encoding", "on disk"], disk_rows(facts))]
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
    with _open(args) as buf:
        if args.watch:
            _watch(args, buf)
        elif args.json:
            print_json(describe(buf))
        else:
            print(_info_text(buf, describe(buf)))


def episodes(args: Namespace) -> None:
    if bool(args.head) + bool(args.tail) + args.all > 1:
        raise ValueError("expected only one of --head, --tail and --all")
    with _open(args) as buf:
        table = one_axis_each(buf.episodes(reward=args.reward))
    order = np.argsort(table[args.sort], kind="stable")
    if args.head:
        shown = order[: args.head]
    elif args.tail:
        shown = order[-args.tail :]
    elif args.all or args.json:
        shown = order
    else:
        shown = order[-DEFAULT_EPISODES_SHOWN:]
    rows = list(zip(*(column[shown].tolist() for column in table.values()), strict=True))
    if args.json:
        print_json([dict(zip(table, row, strict=True)) for row in rows])
        return
    hint = "; --all shows all" if len(rows) < len(order) else ""
    print(format_table(list(table), rows))
    print(f"{len(rows):,} of {len(order):,} episodes{hint}")


def stats(args: Namespace) -> None:
    with _open(args) as buf:
        by_field = buf.stats(args.fields, progress=None)
    if args.json:
        print_json({name: asdict(found) for name, found in by_field.items()})
        return
    rows = []
    for name, found in by_field.items():
        first_ids = sorted({*found.nan_ids, *found.inf_ids})[:_NONFINITE_IDS_SHOWN]
        rows.append([name, *found.overall(), found.nan_count, found.inf_count, " ".join(map(str, first_ids))])
    print(format_table(["field", "mean", "std", "min", "max", "NaN", "inf", "first at ids"], rows))


def _print_damage(args: Namespace, damage: list[Damage]) -> None:
    if args.json:
        spans = [{"start": ids.start, "stop": ids.stop, "field": field, "reason": why} for ids, field, why in damage]
        print_json({"sound": False, "damage": spans})
    else:
        print(*(f"Damaged: {printable(span)}" for span in damage), sep="\n")


def verify(args: Namespace) -> int:
    try:
        with _open(args) as buf:
            count = buf.verify(progress=None)
    except DamageError as error:
        if not error.damage:  # the metadata is damaged, so there are no steps to list
            raise
        _print_damage(args, error.damage)
        return 1
    _print_result(args, f"All {count:,} steps are sound.", sound=True, steps=count, damage=[])
    return 0


def snapshot(args: Namespace) -> None:
    # The library updates an earlier snapshot without being told to, but no command replaces anything without --force.
    if not args.force and _has_store(args.output):
        raise StoreExistsError(
            f"there is a store at {args.output} already; --force replaces it, or brings it up to date"
        )
    with _open(args) as buf:
        buf.snapshot(args.output, overwrite=args.force)
    _print_new_store(args, ReplayBuffer(args.output, mode="r"))


def _store_options(args: Namespace) -> dict[str, Any]:
    """The keyword arguments that `copy`, `merge` and `import_dataset` share, from the flags for a new store."""
    schema: dict[str, Field] = {}
    for names, field_options in args.encode or ():
        schema.update(dict.fromkeys(names, Field(**field_options)))
    options = {"split": args.split, "schema": schema, "overwrite": args.force}
    if args.capacity is not None:  # otherwise each function has its own default
        options["capacity"] = args.capacity or None
    return options


def _episodes_to_copy(args: Namespace, table: dict[str, Array]) -> Array:
    """A mask of the episodes that pass --min-length, --episodes and --min-return."""
    table = one_axis_each(table)
    mask: Array = table["length"] >= args.min_length
    if args.episodes:
        if unknown := sorted(set(args.episodes) - set(table["first_id"].tolist())):
            raise ValueError(f"got the episodes {unknown}, expected first_ids that `mmreplay episodes` lists")
        mask &= np.isin(table["first_id"], args.episodes)
    if args.min_return is not None:
        if len(mask) and np.isnan(table["return"]).all():
            raise ValueError("got --min-return, but no episode has a return, which needs a field named reward")
        # The true return of an episode is not known if its first steps have expired.
        mask &= (table["return"] >= args.min_return) & ~table["expired"]
    return mask


def copy(args: Namespace) -> None:
    if args.salvage and args.min_return is not None:
        raise ValueError(
            "got --min-return with --salvage: salvage first, and then copy the good episodes of the result"
        )
    buf = copying.copy(
        args.store,
        args.output,
        fields=args.fields,
        rename=dict(args.rename or ()),
        episodes=functools.partial(_episodes_to_copy, args),
        ends=args.ends,
        salvage=args.salvage,
        **_store_options(args),
    )
    salvage = buf.attrs["salvage"] if args.salvage else {}
    if salvage and not args.json:
        print(*(f"Damaged: {printable(line)}" for line in salvage["damage"]), sep="\n")
        step_count = salvage["steps_left_out"]
        print(f"Left out {step_count:,} steps: those, and the rest of the episodes {salvage['episodes_left_out']}")
    _print_new_store(args, buf, **salvage)


def merge(args: Namespace) -> None:
    sources = args.stores
    output = args.output
    if output is None:
        *sources, output = sources
        # If -o was forgotten, --force would replace a store that was meant as a source.
        if not sources or _has_store(output):
            raise ValueError("name the output with -o: the last STORE is taken as the output only if it is new")
    _print_new_store(args, copying.merge(sources, output, fields=args.fields, **_store_options(args)))


def import_(args: Namespace) -> None:
    buf = import_dataset(
        args.source,
        args.output,
        format=args.format,
        rename=dict(args.rename or ()),
        exclude=args.exclude or (),
        last_step=args.last_step,
        episode_length=args.episode_length,
        checkpoints=args.checkpoints,
        fill_missing=args.fill_missing,
        trust=args.trust,
        **_store_options(args),
    )
    _print_new_store(args, buf)


def export(args: Namespace) -> None:
    path = export_dataset(args.store, args.output, args.format, overwrite=args.force)
    _print_result(args, f"Wrote {path}", path=str(path))


def report(args: Namespace) -> None:
    if Path(args.output).suffix.lower() in (".pdf", ".png", ".md", ".json"):
        raise ValueError(f"got the output {args.output}, expected an .html file")
    with _open(args) as buf, new_file(args.output, [buf.path], args.force) as file:
        file.write_text(make_report(buf), "utf-8")
    _print_result(args, f"Wrote {args.output}", path=args.output)


def _find_episode(buf: ReplayBuffer, which: str) -> int:
    """The first id of the "best", "worst" or "last" episode. Complete episodes are preferred to all others."""
    table = one_axis_each(buf.episodes())
    if not len(table["length"]):
        raise NotEnoughStepsError(f"{buf.path} has no episode to play")
    scores = {"best": table["return"], "worst": -table["return"], "last": table["last_id"]}[which]
    ranked = np.lexsort([np.nan_to_num(scores, nan=-np.inf), is_complete(table)])  # the last key is the primary one
    return int(table["first_id"][ranked[-1]])


def play(args: Namespace) -> None:
    if Path(args.output).suffix.lower() not in playing.SUFFIXES:
        raise ValueError(f"got the output {args.output}, expected an .mp4, .gif, .webp or .png file")
    with _open(args) as buf, new_file(args.output, [buf.path], args.force) as file:
        episode = _find_episode(buf, args.episode) if isinstance(args.episode, str) else args.episode
        count, _ = playing.play(buf, episode, file, args.field.split(",") if args.field else [], args.fps)
    message = f"Wrote {args.output}: {count:,} frames of episode {episode}"
    _print_result(args, message, path=args.output, episode=episode, frames=count)
