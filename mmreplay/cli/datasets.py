"""The commands that turn a dataset into a store and back: import and export."""

import argparse
import contextlib
import dataclasses
import itertools
import re
from argparse import Namespace
from typing import Any

from ..analysis.summary import printable
from ..buffer import ReplayBuffer
from ..datasets.finding import noting_lfs_pointers
from ..datasets.formats import READERS
from ..datasets.load import import_dataset, open_dataset, reading_options
from ..datasets.plan import plan_of
from ..datasets.reading.options import ALIGNMENTS, AXES, LAST_STEPS, Options
from ..datasets.save import EXPORT_FORMATS, export_dataset
from ..sampling.episodes import one_axis_each
from ..subset import StepSource
from .arguments import INTEGERS, NAMES, STORE_HELP, UsageError, add_command, name_list, positive
from .new_store import NEW_STORE_HELP, RENAME_FLAG, add_new_store_flags, print_new_store, store_options
from .printing import format_table, print_json, print_result
from .where import WHERE_FLAG, visible_matches, warn_of_partial

_READING_FLAGS = [field.name for field in dataclasses.fields(Options) if field.init]
_MOST_EPISODES = 10**7


def import_(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in _READING_FLAGS if getattr(args, name) is not None}
    options["join"] = {}
    for field, columns in args.join or ():
        options["join"].setdefault(field, []).extend(columns)
    if args.dry_run:
        with noting_lfs_pointers(args.source), contextlib.ExitStack() as stack:
            schema = store_options(args)["schema"]
            plan = plan_of(open_dataset(args.source, args.format, reading_options(**options), schema, stack))
        if args.json:
            print_json(plan)
        else:
            _print_plan(plan)
    elif args.output is None:
        raise UsageError("name the OUTPUT, or add --dry-run to see what would be imported")
    else:
        buf = import_dataset(args.source, args.output, format=args.format, **options, **store_options(args))
        print_new_store(args, buf)


def _print_plan(plan: dict[str, Any]) -> None:
    size = "" if plan["steps"] is None else f", about {plan['steps']:,} steps"
    print(printable(f"{plan['path']}: {plan['format']}{size}"), end="\n\n")
    rows = [[one["field"], one["from"], one["dtype"], one["shape"], one["stored"]] for one in plan["fields"]]
    print(format_table(["field", "from", "dtype", "shape", "stored"], rows), end="\n\n")
    lines = [f"Episodes end: {plan['ends']}", f"Rows: {plan['alignment']}"]
    if plan["labels"]:
        lines.append(f"Labels of the first episode: {', '.join(plan['labels'])}")
    if plan["notes"]:
        lines.append(f"Notes: {', '.join(plan['notes'])}")
    lines += [f"Left out: {name}, because {reason}" for name, reason in plan["left_out"].items()]
    print(*map(printable, lines), "This is judged by the first rows, and nothing was written.", sep="\n")


def export(args: Namespace) -> None:
    with ReplayBuffer(args.store, mode="r") as buf:
        source: StepSource = buf
        if args.where:
            table = one_axis_each(buf.episodes())
            picked = visible_matches(table, args.where)
            warn_of_partial(table, args.where, picked)
            source = buf.subset(table["first_id"][picked])
        path = export_dataset(source, args.output, args.format, fps=args.fps, overwrite=args.force)
    print_result(args, f"Wrote {path}", path=str(path))


def _field_and_columns(text: str) -> tuple[str, list[str]]:
    field, _, columns = text.partition("=")
    if not field or not columns:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected FIELD=A,B or FIELD=PATTERN")
    return field, name_list(columns)


def _numbers(text: str) -> list[int]:
    """Parse text such as "28-30,40"."""
    matches = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip()) for part in text.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if len(ranges) < len(matches) or not all(ranges) or sum(map(len, ranges)) > _MOST_EPISODES:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected numbers or rising ranges, such as 28-30,40")
    return list(itertools.chain(*ranges))


def add_commands(subparsers: Any) -> None:
    add = add_command(
        subparsers,
        import_,
        "create a store from a dataset in another format",
        "hopper.hdf5 data/hopper",
        "lerobot/pusht --dry-run",
        "log.csv data/log --join 'obs=obs_*' --episode-column run",
        positionals={"source": "the file or folder of the dataset to read"},
        has_output=True,
    )
    # With nargs="?", argparse would take OUTPUT for omitted as soon as a flag follows SOURCE.
    add("output", metavar="OUTPUT", help=f"{NEW_STORE_HELP}; a dry run needs none").required = False
    add("--dry-run", action="store_true", help="write nothing, and print the format, fields, ends and alignment found")
    add_new_store_flags(add)
    add("--format", choices=READERS, metavar="NAME", help=f"one of {', '.join(READERS)} (default: detected)")
    add("--rename", **RENAME_FLAG)
    add("--exclude", **NAMES, metavar="A,B", help="leave out these arrays, groups or labels of the dataset")
    add(
        "--join",
        type=_field_and_columns,
        action="append",
        metavar="FIELD=A,B",
        help="put these columns side by side in one field; a name may have * in it. Repeat the flag for other fields",
    )
    add(
        "--episodes",
        type=_numbers,
        action="extend",
        metavar="I,J-K",
        help="import only the episodes with these numbers, as from a partial download (default: all)",
    )
    add("--episode-column", **NAMES, metavar="A,B", help="the columns that say which episode a row is from")
    add("--ends", **NAMES, metavar="A,B", help="end episodes at these flags, and look for no other sign of an end")
    add(
        "--alignment",
        choices=ALIGNMENTS,
        help="whether each row is a step, an episode's last row has only its final observation, a row has the action "
        "and reward, or just the reward, that led to its observation, or the row after an end is a reset (default: as "
        "the dataset shows)",
    )
    add("--axes", choices=AXES, help="what the leading axes of the arrays run over (default: as their shapes show)")
    add(
        "--last-step",
        choices=LAST_STEPS,
        default="repeat",
        help="what to do with each episode's last step if the dataset has no next observations: repeat its obs as its "
        "next_obs, drop the step, or store no next_obs for any step (default: repeat)",
    )
    add(
        "--episode-length",
        type=int,
        metavar="N",
        help="the time limit of an episode in steps, for a dataset that does not mark time-outs",
    )
    add(
        "--checkpoints",
        **INTEGERS,
        metavar="K,L",
        help="read only these checkpoints of a DQN Replay dataset (default: all)",
    )
    add("--fill-missing", action="store_true", help="read the missing chunks of a zarr dataset as its fill value")
    add("--trust", action="store_true", help="let pickles in the dataset run code; use it only on files that you trust")

    add = add_command(
        subparsers,
        export,
        "write a store as a dataset in another format",
        "runs/a a.parquet",
        "runs/a a-v0 --format minari",
        "runs/a demos --format lerobot --fps 30",
        "runs/a good.hdf5 --where success",
        positionals={"store": STORE_HELP, "output": "the file or folder to write"},
        has_output=True,
    )
    add("--format", choices=EXPORT_FORMATS, help="the format to write (default: chosen by the suffix of OUTPUT)")
    add("--fps", type=positive(int), metavar="N", help="for lerobot, the steps in a second (default: the store's note)")
    add("--where", **WHERE_FLAG)
