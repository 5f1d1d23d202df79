"""The entry point. It parses the arguments, runs a command, and prints any error as one line."""

import argparse
import contextlib
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..analysis.summary import printable
from ..datasets.load import READERS
from ..datasets.save import WRITERS
from ..errors import DamageError, ReplayError
from ..schema.field import CODECS
from . import commands

_EXIT_DAMAGE = 1
_EXIT_ERROR = 2
# Shells report a process that a signal has ended as 128 plus the signal's number.
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE

_MAX_NUMBER = 1e18  # it rules out infinity, and integers too large for an int64
_RESEND_DELAY = 0.01  # seconds, for the finalizer to return

_KEYWORDS_WITH_FLAGS = (
    "rename|exclude|episode_length|checkpoints|fill_missing|trust|format|fields|reward|capacity|split"
)
# Such a keyword in a message of the library, with its value if that is Python's syntax: True, a list or a dict.
_KEYWORD = re.compile(rf"\b({_KEYWORDS_WITH_FLAGS})=(True|\[[^]]*]|\{{[^}}]*}})?")
_SURPLUS_SPACES = re.compile(r" +(?=[ ,;)]|$)")


class _Parser(argparse.ArgumentParser):
    """Prints an error as one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_ERROR, f"{self.prog}: {printable(message)} (see --help)\n")


# The types of arguments


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    """The type of an argument that is an `int` or a `float` above 0."""
    expected = "an integer" if convert is int else "a number"

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = convert(text)
            if 0 < value < _MAX_NUMBER:
                return value
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {expected} above 0")

    return number


def _names(text: str) -> list[str]:
    return text.split(",")


def _integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected integers joined by commas") from None


def _old_and_new(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    has_several_pairs = re.search(",.*=", new)
    if not equals or has_several_pairs:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected OLD=NEW, with a --rename for each field")
    return old, new


def _encoding(text: str) -> tuple[list[str], dict[str, Any]]:
    """Parse text such as "obs,next_obs=pool:0+zstd" into the names of the fields and the arguments of `Field`."""
    problem = f"got {text!r}, expected FIELDS= and raw, zstd, lz4, pool or pool:AXIS, joined by +"
    fields, _, how = text.rpartition("=")
    if not fields:
        raise argparse.ArgumentTypeError(problem)
    names = _names(fields)
    options: dict[str, Any] = {}
    for word in how.split("+"):
        if word in CODECS:
            options["codec"] = word
        elif match := re.fullmatch(r"pool(?::(-?\d+))?", word):
            options["pool"] = names[0].replace("/", ".")  # a pool's name may not have a slash
            options["stack_axis"] = None if match[1] is None else int(match[1])
        elif word != "raw":
            raise argparse.ArgumentTypeError(problem)
    return names, options


def _episode(text: str) -> int | str:
    if text in ("best", "worst", "last"):
        return text
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected an id, or best, worst or last") from None


# The commands and their flags

_FIELDS_FLAG: dict[str, Any] = {"type": _names, "metavar": "A,B", "help": "only these fields or groups"}
_RENAME_FLAG: dict[str, Any] = {
    "type": _old_and_new,
    "action": "append",
    "metavar": "OLD=NEW",
    "help": "once for each field",
}


def _add_command(
    subparsers: Any,
    run: Callable[[argparse.Namespace], int | None],
    summary: str,
    *examples: str,
    positionals: Sequence[str] = ("store",),
    has_output: bool = False,
    creates_store: bool = False,
) -> Callable[..., Any]:
    """Add the command that is named after the function `run`. Returns its `add_argument`, for flags of its own.

    Every command gets --json. `has_output` adds --force, and `creates_store` adds that and the settings of a new store.
    """
    name = run.__name__.rstrip("_")
    epilog = "examples:" + "".join(f"\n  mmreplay {name} {example}" for example in examples)
    command = subparsers.add_parser(
        name, help=summary, description=summary, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.set_defaults(run=run)
    add: Callable[..., Any] = command.add_argument
    for positional in positionals:
        add(positional, metavar=positional.upper())
    add("--json", action="store_true", help="print JSON")
    if has_output or creates_store:
        add("--force", action="store_true", help="replace the output if it exists")
    if creates_store:
        add("--capacity", type=int, metavar="N", help="keep the newest N steps; 0 keeps all")
        add("--split", type=int, metavar="N", help="steps in a chunk")
        add(
            "--encode",
            type=_encoding,
            action="append",
            metavar="FIELDS=HOW",
            help="raw, zstd, lz4, pool or pool:AXIS, joined by +",
        )
    return add


def _add_inspection_commands(subparsers: Any) -> None:
    add = _add_command(subparsers, commands.info, "what a store holds", "runs/a", "runs/a --watch")
    add("--watch", action="store_true", help="keep showing it, with steps a second, until Ctrl-C")
    add("--interval", type=_positive(float), default=1.0, metavar="SECONDS", help="of --watch; 1 by default")

    add = _add_command(subparsers, commands.episodes, "the episode table", "runs/a", "runs/a --sort return --head 5")
    add("--sort", choices=["first_id", "last_id", "length", "return"], default="first_id", help="smallest first")
    add("--head", type=_positive(int), metavar="N", help="the first N")
    tail_help = f"the last N; by default {commands.DEFAULT_EPISODES_SHOWN}, or all with --json"
    add("--tail", type=_positive(int), metavar="N", help=tail_help)
    add("--all", action="store_true", help="every episode")
    add("--reward", metavar="FIELD", help="the field to sum for the return")

    add = _add_command(subparsers, commands.stats, "statistics of each field", "runs/a", "runs/a --fields obs --json")
    add("--fields", **_FIELDS_FLAG)

    _add_command(subparsers, commands.verify, "check every step; exit with 1 on damage", "runs/a")


def _add_copying_commands(subparsers: Any) -> None:
    _add_command(
        subparsers,
        commands.snapshot,
        "an independent copy that shares full chunks",
        "runs/a checkpoints/a",
        positionals=["store", "output"],
        has_output=True,
    )

    add = _add_command(
        subparsers,
        commands.copy,
        "copy steps into a new store",
        "runs/a runs/good --min-return 400",
        "runs/a runs/small --encode obs,next_obs=pool:0+zstd",
        "runs/damaged runs/sound --salvage",
        positionals=["store", "output"],
        creates_store=True,
    )
    add("--fields", **_FIELDS_FLAG)
    add("--rename", **_RENAME_FLAG)
    add("--episodes", type=_integers, metavar="I,J", help="only the episodes with these first ids")
    add("--min-return", type=float, metavar="R", help="only the whole episodes with at least this return")
    add("--min-length", type=int, default=0, metavar="N", help="only the episodes with at least N steps")
    add("--salvage", action="store_true", help="leave out the episodes that damage touches")

    add = _add_command(
        subparsers,
        commands.merge,
        "join stores into a new one",
        "runs/a runs/b -o runs/both",
        positionals=[],
        creates_store=True,
    )
    add("stores", nargs="+", metavar="STORE")
    add("-o", "--output", help="by default the last STORE, if it is new")
    add("--fields", **_FIELDS_FLAG)


def _add_dataset_commands(subparsers: Any) -> None:
    add = _add_command(
        subparsers,
        commands.import_,
        "make a store of a dataset",
        "hopper.hdf5 data/hopper",
        positionals=["source", "output"],
        creates_store=True,
    )
    add("--format", choices=READERS, help="by default it is detected")
    add("--rename", **_RENAME_FLAG)
    add("--exclude", type=_names, metavar="A,B", help="arrays to leave out")
    add(
        "--last-step",
        choices=["repeat", "drop", "no-next-obs"],
        default="repeat",
        help="if there is no final observation",
    )
    add("--episode-length", type=int, metavar="N", help="the time limit, if time-outs are not marked")
    add("--checkpoints", type=_integers, metavar="K,L", help="of DQN Replay")
    add("--fill-missing", action="store_true", help="read absent zarr chunks as the fill value")
    add("--trust", action="store_true", help="let pickles run code")

    add = _add_command(
        subparsers,
        commands.export,
        "write a store as a dataset",
        "runs/a a.parquet",
        "runs/a a-v0 --format minari",
        positionals=["store", "output"],
        has_output=True,
    )
    add("--format", choices=WRITERS, help="by default it follows from the suffix")


def _add_drawing_commands(subparsers: Any) -> None:
    add = _add_command(subparsers, commands.report, "one HTML page about a run", "runs/a -o run.html", has_output=True)
    add("-o", "--output", default="report.html", help="by default report.html")

    add = _add_command(
        subparsers, commands.play, "one episode as an animation", "runs/a --episode worst -o worst.gif", has_output=True
    )
    add("-o", "--output", default="episode.gif", help="a .gif, .webp or .png; by default episode.gif")
    add("--episode", type=_episode, default="last", help="an id in it, or best, worst or last (the default)")
    add("--field", help="by default an image, or else obs")
    add("--fps", type=_positive(float), default=20, help="frames a second, up to 50; 20 by default")


def parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. The result of parsing has the command's function as `run`."""
    top = _Parser(
        "mmreplay",
        description="Look inside replay stores, and move them about.",
        epilog="examples:\n  mmreplay info runs/a\n  mmreplay report runs/a -o run.html\n  mmreplay copy --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    subparsers = top.add_subparsers(metavar="COMMAND", required=True)
    _add_inspection_commands(subparsers)
    _add_copying_commands(subparsers)
    _add_dataset_commands(subparsers)
    _add_drawing_commands(subparsers)
    return top


# Running a command


def _print_problem(message: object) -> None:
    """Print an error or a warning as one line. Where it names a keyword of the library, the flag is put in instead."""
    text = str(message).replace("overwrite=True", "--force").replace("format=None", "no --format")
    text = _KEYWORD.sub(lambda match: f"--{match[1].replace('_', '-')} ", text)
    text = _SURPLUS_SPACES.sub("", text)  # the space after a flag is needed only if a value follows
    print(f"mmreplay: {printable(text)}", file=sys.stderr)


def _resend_lost_interrupt(unraisable: Any) -> None:
    """A hook for `sys.unraisablehook`. Python discards a Ctrl-C that arrives in a finalizer, so it is sent again."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(_RESEND_DELAY, os.kill, [os.getpid(), signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    args = parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as on Ctrl-C, an unfinished output is then removed
    sys.unraisablehook = _resend_lost_interrupt
    warnings.showwarning = lambda message, *_, **__: _print_problem(message)
    try:
        status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 0 if getattr(args, "watch", False) else _EXIT_INTERRUPTED  # Ctrl-C is the normal way to end --watch
    except BrokenPipeError:
        # Python flushes stdout at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _EXIT_BROKEN_PIPE
    except (ReplayError, OSError, ValueError, ImportError) as error:
        _print_problem(error)
        status = _EXIT_DAMAGE if isinstance(error, DamageError) else _EXIT_ERROR
    sys.exit(status)
