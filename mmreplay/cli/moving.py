"""The commands that write a store's steps to another store: snapshot, restore, copy and merge."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..analysis.summary import printable
from ..buffer import ReplayBuffer
from ..bulk import copying
from ..bulk.output import new_store
from ..errors import StoreExistsError
from ..internals import Internals
from ..sampling.episodes import one_axis_each
from ..sampling.table import Table
from ..schema.labels import HIDDEN
from ..store.bucket.client import locate
from ..store.bucket.download import has_snapshot
from ..store.opening import is_store
from .arguments import FIELDS_FLAG, INTEGERS, NAMES, STORE_HELP, add_command
from .new_store import NEW_STORE_HELP, RENAME_FLAG, add_new_store_flags, print_new_store, store_options
from .printing import print_result
from .where import WHERE_FLAG, visible_matches, warn_of_partial, with_first_ids


def _has_store(path: str) -> bool:
    return is_store(str(Path(path).expanduser()))


def snapshot(args: Namespace) -> None:
    # The library updates an earlier snapshot without being told to, but no command replaces anything without --force.
    place = locate(args.output, None)
    if not args.force and (is_store(place) if isinstance(place, str) else has_snapshot(place)):
        raise StoreExistsError(f"there is a store at {place} already; --force replaces it, or brings it up to date")
    with ReplayBuffer(args.store, mode="r") as buf:
        ids = Internals(buf).snapshot(place, overwrite=args.force)
    if isinstance(place, str):
        print_new_store(args, ReplayBuffer(place, mode="r"))
    else:
        print_result(args, f"Wrote {printable(place)}: {len(ids):,} steps", path=str(place), steps=len(ids))


def restore(args: Namespace) -> None:
    if not _has_store(args.output):
        with new_store(args.output, [], overwrite=False) as buf:
            buf.restore(args.snapshot)
    elif args.force:
        with ReplayBuffer(args.output, mode="r+") as buf:
            buf.restore(args.snapshot)
    else:
        raise StoreExistsError(f"there is a store at {args.output} already; --force replaces it")
    print_new_store(args, ReplayBuffer(args.output, mode="r"))


def _episodes_to_copy(args: Namespace, table: Table) -> Array:
    """A mask of the episodes that pass --where, --min-length, --episodes and --min-return."""
    table = one_axis_each(table)
    mask: Array = visible_matches(table, args.where) & (table["length"] >= args.min_length)
    if args.episodes:
        mask &= with_first_ids(table, args.episodes, ", which leaves out hidden ones" if HIDDEN in table else "")
    if args.min_return is not None:
        if len(mask) and np.isnan(table["return"]).all():
            raise ValueError("got --min-return, but no episode has a return, which needs a field named reward")
        # The true return of an episode is not known if its first steps have expired.
        mask &= (table["return"] >= args.min_return) & ~table["expired"]
    warn_of_partial(table, args.where, mask)
    return mask


def copy(args: Namespace) -> None:
    if args.salvage and args.min_return is not None:
        raise ValueError(
            "got --min-return with --salvage: salvage first, and then copy the good episodes of the result"
        )
    # Only a copy of all episodes keeps the history of those that have expired.
    has_filter = args.where or args.episodes or args.min_length > 0 or args.min_return is not None
    buf = copying.copy(
        args.store,
        args.output,
        fields=args.fields,
        rename=dict(args.rename or ()),
        episodes=functools.partial(_episodes_to_copy, args) if has_filter else None,
        ends=args.ends,
        salvage=args.salvage,
        **store_options(args),
    )
    salvage = buf.attrs["salvage"] if args.salvage else {}
    if salvage and not args.json:
        print(*(f"Damaged: {printable(line)}" for line in salvage["damage"]), sep="\n")
        if step_count := salvage["steps_left_out"]:
            print(f"Left out {step_count:,} steps: those, and the rest of the episodes {salvage['episodes_left_out']}")
    print_new_store(args, buf, **salvage)


def merge(args: Namespace) -> None:
    sources = args.stores
    output = args.output
    if output is None:
        *sources, output = sources
        # If -o was forgotten, --force would replace a store that was meant as a source.
        if not sources or _has_store(output):
            raise ValueError("name the output with -o: the last STORE is taken as the output only if it is new")
    print_new_store(args, copying.merge(sources, output, fields=args.fields, **store_options(args)))


_PLACE_HELP = "a folder, or a URL of s3://, gs:// or az://"


def add_commands(subparsers: Any) -> None:
    add_command(
        subparsers,
        snapshot,
        "save an independent copy of a store, hard-linking full chunks where possible",
        "runs/a checkpoints/a",
        "runs/a s3://bucket/a --force",
        positionals={"store": STORE_HELP, "output": f"where to save the snapshot: {_PLACE_HELP}"},
        has_output=True,
    )

    add_command(
        subparsers,
        restore,
        "verify a snapshot, and make a store a copy of it",
        "checkpoints/a runs/a --force",
        "s3://bucket/a runs/a",
        positionals={"snapshot": f"the snapshot to read: {_PLACE_HELP}", "output": "the folder of the store"},
        has_output=True,
    )

    add = add_command(
        subparsers,
        copy,
        "copy all or some of a store's episodes and fields into a new store",
        "runs/a runs/good --min-return 400",
        "runs/a runs/folds --where success --where task=fold",
        "runs/a runs/small --encode obs,next_obs=pool:0+zstd",
        "runs/damaged runs/sound --salvage",
        positionals={"store": STORE_HELP, "output": NEW_STORE_HELP},
        has_output=True,
    )
    add_new_store_flags(add, default_capacity="the capacity of STORE")
    add("--fields", **FIELDS_FLAG)
    add("--rename", **RENAME_FLAG)
    add(
        "--ends",
        **NAMES,
        metavar="A,B",
        help="end episodes at these flags instead, to mend a store's wrong ends",
    )
    add(
        "--episodes",
        **INTEGERS,
        metavar="I,J",
        help="copy only the episodes with these first ids, which `mmreplay episodes` lists",
    )
    add(
        "--min-return",
        type=float,
        metavar="R",
        help="copy only the episodes whose return is at least R, and none of whose steps have expired",
    )
    add("--min-length", type=int, default=0, metavar="N", help="copy only the episodes that have at least N steps")
    add("--salvage", action="store_true", help="copy a damaged store, leaving out the episodes that the damage affects")
    add("--where", **WHERE_FLAG)

    add = add_command(
        subparsers,
        merge,
        "copy several stores, one after another, into a new store",
        "runs/a runs/b -o runs/both",
        positionals={},
        has_output=True,
    )
    add_new_store_flags(add)
    add("stores", nargs="+", metavar="STORE", help="the folders of the stores to read, in order")
    add("-o", "--output", help=f"{NEW_STORE_HELP} (default: the last STORE, provided that no store is there yet)")
    add("--fields", **FIELDS_FLAG)
