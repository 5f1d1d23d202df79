"""The entry point. It parses the arguments, runs a command, and prints any error as one line."""

import argparse
import contextlib
import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from .. import __version__, kernel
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
    "rename|exclude|episode_length|checkpoints|fill_missing|trust|format|fields|reward|capacity|split|ends"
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
    problem = (
        f"got {text!r}, expected FIELDS= and raw, {', '.join(CODECS)}, jpeg:QUALITY, pool or pool:AXIS, joined by +"
    )
    fields, _, how = text.rpartition("=")
    if not fields:
        raise argparse.ArgumentTypeError(problem)
    names = _names(fields)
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


def _episode(text: str) -> int | str:
    if text in ("best", "worst", "last"):
        return text
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected an id, or best, worst or last") from None


# The commands and their flags

_FIELDS_FLAG: dict[str, Any] = {
    "type": _names,
    "metavar": "A,B",
    "help": "use only these fields or groups of fields (default: all)",
}
_RENAME_FLAG: dict[str, Any] = {
    "type": _old_and_new,
    "action": "append",
    "metavar": "OLD=NEW",
    "help": "give a field or a group of fields a new name; repeat the flag for each one",
}
_STORE_HELP = "the folder of the store to read"
_NEW_STORE_HELP = "the folder in which to create the new store"


def _add_command(
    subparsers: Any,
    run: Callable[[argparse.Namespace], int | None],
    summary: str,
    *examples: str,
    positionals: Mapping[str, str],
    has_output: bool = False,
    creates_store: bool = False,
) -> Callable[..., Any]:
    """Add the command that is named after the function `run`. Returns its `add_argument`, for flags of its own.

    `positionals` has the help for each positional argument, by its name. Every command gets --json. `has_output` adds
    --force, and `creates_store` adds that and the settings of a new store.
    """
    name = run.__name__.rstrip("_")
    epilog = "examples:" + "".join(f"\n  mmreplay {name} {example}" for example in examples)
    command = subparsers.add_parser(
        name, help=summary, description=summary, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.set_defaults(run=run)
    add: Callable[..., Any] = command.add_argument
    for positional, help_text in positionals.items():
        add(positional, metavar=positional.upper(), help=help_text)
    add("--json", action="store_true", help="print the result as JSON")
    if has_output or creates_store:
        add("--force", action="store_true", help="replace the output if it exists")
    if creates_store:
        default_capacity = "the capacity of STORE" if run is commands.copy else "0"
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
    return add


def _add_inspection_commands(subparsers: Any) -> None:
    add = _add_command(
        subparsers,
        commands.info,
        "show a store's steps, fields, notes and size on disk",
        "runs/a",
        "runs/a --watch",
        positionals={"store": _STORE_HELP},
    )
    add("--watch", action="store_true", help="keep refreshing, and show the new steps per second, until Ctrl-C")
    add(
        "--interval",
        type=_positive(float),
        default=1.0,
        metavar="SECONDS",
        help="the time between refreshes with --watch (default: 1)",
    )

    add = _add_command(
        subparsers,
        commands.episodes,
        "list a store's episodes, with their lengths and returns",
        "runs/a",
        "runs/a --sort return --head 5",
        positionals={"store": _STORE_HELP},
    )
    add(
        "--sort",
        choices=["first_id", "last_id", "length", "return"],
        default="first_id",
        help="sort by this column, smallest first (default: first_id)",
    )
    add(
        "--head",
        type=_positive(int),
        metavar="N",
        help="show only the first N episodes, after sorting; not with --tail",
    )
    add(
        "--tail",
        type=_positive(int),
        metavar="N",
        help="show only the last N episodes, after sorting "
        f"(default: {commands.DEFAULT_EPISODES_SHOWN}, or all with --json)",
    )
    add("--all", action="store_true", help="show every episode; not with --head or --tail")
    add("--reward", metavar="FIELD", help="the field to sum for each episode's return (default: reward)")

    add = _add_command(
        subparsers,
        commands.stats,
        "show statistics of each numeric field, and count NaNs and infinities",
        "runs/a",
        "runs/a --fields obs --json",
        positionals={"store": _STORE_HELP},
    )
    add("--fields", **_FIELDS_FLAG)

    _add_command(
        subparsers,
        commands.verify,
        "check every step against its checksum; exit with status 1 if any is damaged",
        "runs/a",
        positionals={"store": _STORE_HELP},
    )


def _add_copying_commands(subparsers: Any) -> None:
    _add_command(
        subparsers,
        commands.snapshot,
        "save an independent copy of a store, hard-linking full chunks where possible",
        "runs/a checkpoints/a",
        positionals={"store": _STORE_HELP, "output": "the folder in which to save the snapshot"},
        has_output=True,
    )

    add = _add_command(
        subparsers,
        commands.copy,
        "copy all or some of a store's episodes and fields into a new store",
        "runs/a runs/good --min-return 400",
        "runs/a runs/small --encode obs,next_obs=pool:0+zstd",
        "runs/damaged runs/sound --salvage",
        positionals={"store": _STORE_HELP, "output": _NEW_STORE_HELP},
        creates_store=True,
    )
    add("--fields", **_FIELDS_FLAG)
    add("--rename", **_RENAME_FLAG)
    add("--ends", type=_names, metavar="A,B", help="end episodes at these flags instead, to mend a store's wrong ends")
    add(
        "--episodes",
        type=_integers,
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

    add = _add_command(
        subparsers,
        commands.merge,
        "copy several stores, one after another, into a new store",
        "runs/a runs/b -o runs/both",
        positionals={},
        creates_store=True,
    )
    add("stores", nargs="+", metavar="STORE", help="the folders of the stores to read, in order")
    add("-o", "--output", help=f"{_NEW_STORE_HELP} (default: the last STORE, provided that no store is there yet)")
    add("--fields", **_FIELDS_FLAG)


def _add_dataset_commands(subparsers: Any) -> None:
    add = _add_command(
        subparsers,
        commands.import_,
        "create a store from a dataset in another format",
        "hopper.hdf5 data/hopper",
        positionals={"source": "the file or folder of the dataset to read", "output": _NEW_STORE_HELP},
        creates_store=True,
    )
    add("--format", choices=READERS, help="the format of the dataset (default: detected from SOURCE)")
    add("--rename", **_RENAME_FLAG)
    add("--exclude", type=_names, metavar="A,B", help="leave out these arrays or groups of the dataset")
    add(
        "--last-step",
        choices=["repeat", "drop", "no-next-obs"],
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
        type=_integers,
        metavar="K,L",
        help="read only these checkpoints of a DQN Replay dataset (default: all)",
    )
    add("--fill-missing", action="store_true", help="read the missing chunks of a zarr dataset as its fill value")
    add("--trust", action="store_true", help="let pickles in the dataset run code; use it only on files that you trust")

    add = _add_command(
        subparsers,
        commands.export,
        "write a store as a dataset in another format",
        "runs/a a.parquet",
        "runs/a a-v0 --format minari",
        positionals={"store": _STORE_HELP, "output": "the file or folder to write"},
        has_output=True,
    )
    add("--format", choices=WRITERS, help="the format to write (default: chosen by the suffix of OUTPUT)")


def _add_drawing_commands(subparsers: Any) -> None:
    add = _add_command(
        subparsers,
        commands.report,
        "write an HTML page with charts of a store's episodes and fields",
        "runs/a -o run.html",
        positionals={"store": _STORE_HELP},
        has_output=True,
    )
    add("-o", "--output", default="report.html", help="the HTML file to write (default: report.html)")

    add = _add_command(
        subparsers,
        commands.play,
        "save one episode as an animation",
        "runs/a --episode worst -o worst.gif",
        positionals={"store": _STORE_HELP},
        has_output=True,
    )
    add("-o", "--output", default="episode.gif", help="the .gif, .webp or .png file to write (default: episode.gif)")
    add(
        "--episode",
        type=_episode,
        default="last",
        help="the episode to show: the id of one of its steps, best or worst by return, or last. Best, worst "
        "and last choose a complete episode if there is one (default: last)",
    )
    add(
        "--field",
        help="the field to show; one that is not an image is drawn as a chart (default: an image field if there is "
        "one, or else an observation)",
    )
    add("--fps", type=_positive(float), default=20, help="the frames per second, up to 50 (default: 20)")


def parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. The result of parsing has the command's function as `run`."""
    top = _Parser(
        "mmreplay",
        description="Inspect, copy and convert stores: the folders that hold replay buffers.",
        epilog="examples:\n  mmreplay info runs/a\n  mmreplay report runs/a -o run.html\n  mmreplay copy --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = f"{__version__}, {'with' if kernel.native else 'without'} the C kernel"
    top.add_argument("--version", action="version", version=version, help="show the version and exit")
    subparsers = top.add_subparsers(
        metavar="COMMAND", required=True, help="the command to run; each has its own --help"
    )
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # notes and names may have letters that the terminal lacks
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
