"""What the commands that write a new store share: their flags, and their last line."""

import argparse
import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..analysis.summary import headline
from ..buffer import ReplayBuffer
from ..schema.field import CODECS, Field
from .arguments import name_list
from .printing import print_result

NEW_STORE_HELP = "the folder in which to create the new store"


def print_new_store(args: Namespace, buf: ReplayBuffer, **facts: Any) -> None:
    """Print what the store that a command has written holds, and close its buffer."""
    with buf:
        print_result(args, f"Wrote {buf.path}: {headline(buf)}", path=str(buf.path), steps=len(buf), **facts)


def store_options(args: Namespace) -> dict[str, Any]:
    """The keyword arguments that `copy`, `merge` and `import_dataset` share, from the flags for a new store."""
    schema: dict[str, Field] = {}
    for names, field_options in args.encode or ():
        schema.update(dict.fromkeys(names, Field(**field_options)))
    options = {"split": args.split, "schema": schema, "overwrite": args.force}
    if args.capacity is not None:  # otherwise each function has its own default
        options["capacity"] = args.capacity or None
    return options


def _old_and_new(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    has_several_pairs = re.search(",.*=", new)
    if not equals or has_several_pairs:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected OLD=NEW, with a --rename for each field")
    return old, new


def _encoding(text: str) -> tuple[list[str], dict[str, Any]]:
    """Parse text such as "obs,next_obs=pool:0+zstd" into the names of the fields and the arguments of `Field`."""
    problem = (
        f"got {text!r}, expected FIELDS= and raw, {', '.join(CODECS)}, jpeg:QUALITY, pool or pool:AXIS, joined by +"
    )
    fields, _, how = text.rpartition("=")
    if not fields:
        raise argparse.ArgumentTypeError(problem)
    names = name_list(fields)
    options: dict[str, Any] = {}
    for word in how.split("+"):
        if word in CODECS:
            options["codec"] = word
        elif match := re.fullmatch(r"jpeg:(\d{1,3})", word):
            options.update(codec="jpeg", quality=int(match[1]))
        elif match := re.fullmatch(r"pool(?::(-?\d+))?", word):
            options["pool"] = names[0].replace("/", ".")  # a pool's name may not have a slash
            options["stack_axis"] = None if match[1] is None else int(match[1])
        elif word != "raw":
            raise argparse.ArgumentTypeError(problem)
    return names, options


RENAME_FLAG: dict[str, Any] = {
    "type": _old_and_new,
    "action": "append",
    "metavar": "OLD=NEW",
    "help": "give a field or a group of fields a new name; repeat the flag for each one",
}


def add_new_store_flags(add: Callable[..., Any], default_capacity: str = "0") -> None:
    add(
        "--capacity",
        type=int,
        metavar="N",
        help=f"keep only the newest N steps in the new store; 0 keeps all (default: {default_capacity})",
    )
    add("--split", type=int, metavar="N", help="put N steps in each chunk of the new store")
    add(
        "--encode",
        type=_encoding,
        action="append",
        metavar="FIELDS=HOW",
        help="choose how to store some fields, as in obs,next_obs=pool:0+zstd. HOW is one or more of these, joined "
        f"by +: raw, a codec ({', '.join(CODECS)}), jpeg:QUALITY (from 1 to 100), pool (store repeated frames "
        "once), or pool:AXIS (the same, for frames stacked along AXIS). Repeat the flag for other fields",
    )
