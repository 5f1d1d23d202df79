"""Arguments, and errors as one line."""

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

_OPTIONS = "rename|exclude|episode_length|checkpoints|fill_missing|trust|format|fields|reward|capacity|split"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < 1e18:
                return value
        raise argparse.ArgumentTypeError(
            f"got {text!r}, expected {'an integer' if kind is int else 'a number'} above 0"
        )

    return number


def _names(text: str) -> list[str]:
    return text.split(",")


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected integers joined by commas") from None


def _pair(text: str) -> list[str]:
    if len(parts := text.split("=", 1)) != 2 or re.search(",.*=", parts[1]):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected OLD=NEW, with a --rename for each field")
    return parts


def _encoding(text: str) -> tuple[list[str], dict[str, Any]]:
    names, _, how = text.rpartition("=")
    options: dict[str, Any] = {}
    for word in how.split("+"):
        if names and word in CODECS:
            options["codec"] = word
        elif names and (match := re.fullmatch(r"pool(?::(-?\d+))?", word)):
            options.update(pool=names.split(",")[0].replace("/", "."), stack_axis=match[1] and int(match[1]))
        elif word != "raw" or not names:
            raise argparse.ArgumentTypeError(
                f"got {text!r}, expected FIELDS= and raw, zstd, lz4, pool or pool:AXIS, joined by +"
            )
    return names.split(","), options


def _episode(text: str) -> int | str:
    try:
        return text if text in ("best", "worst", "last") else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected an id, or best, worst or last") from None


def parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    examples = "examples:\n  mmreplay info runs/a\n  mmreplay report runs/a -o run.html\n  mmreplay copy --help"
    top = _Parser(
        "mmreplay",
        description="Look inside replay stores, and move them about.",
        epilog=examples,
        formatter_class=formatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    group = top.add_subparsers(metavar="COMMAND", required=True)

    def command(
        run: Any,
        summary: str,
        *examples: str,
        takes: Sequence[str] = ("store",),
        writes: bool = False,
        makes_store: bool = False,
    ) -> Callable[..., Any]:
        name = run.__name__.rstrip("_")
        epilog = "examples:" + "".join(f"\n  mmreplay {name} {example}" for example in examples)
        sub = group.add_parser(name, help=summary, description=summary, epilog=epilog, formatter_class=formatter)
        sub.set_defaults(run=run)
        add = sub.add_argument
        for positional in takes:
            add(positional, metavar=positional.upper())
        add("--json", action="store_true", help="print JSON")
        if writes or makes_store:
            add("--force", action="store_true", help="replace the output if it exists")
        if makes_store:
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

    fields: dict[str, Any] = {"type": _names, "metavar": "A,B", "help": "only these fields or groups"}
    rename: dict[str, Any] = {"type": _pair, "action": "append", "metavar": "OLD=NEW", "help": "once for each field"}

    add = command(commands.info, "what a store holds", "runs/a", "runs/a --watch")
    add("--watch", action="store_true", help="keep showing it, with steps a second, until Ctrl-C")
    add("--interval", type=_positive(float), default=1.0, metavar="SECONDS", help="of --watch; 1 by default")

    add = command(commands.episodes, "the episode table", "runs/a", "runs/a --sort return --head 5")
    add("--sort", choices=["first_id", "last_id", "length", "return"], default="first_id", help="smallest first")
    add("--head", type=_positive(int), metavar="N", help="the first N")
    add("--tail", type=_positive(int), metavar="N", help="the last N; by default 40, or all with --json")
    add("--all", action="store_true", help="every episode")
    add("--reward", metavar="FIELD", help="the field to sum for the return")

    add = command(commands.stats, "statistics of each field", "runs/a", "runs/a --fields obs --json")
    add("--fields", **fields)

    command(commands.verify, "check every step; exit with 1 on damage", "runs/a")
    command(
        commands.snapshot,
        "an independent copy that shares full chunks",
        "runs/a checkpoints/a",
        takes=["store", "output"],
        writes=True,
    )

    add = command(
        commands.copy,
        "copy steps into a new store",
        "runs/a runs/good --min-return 400",
        "runs/a runs/small --encode obs,next_obs=pool:0+zstd",
        "runs/damaged runs/sound --salvage",
        takes=["store", "output"],
        makes_store=True,
    )
    add("--fields", **fields)
    add("--rename", **rename)
    add("--episodes", type=_ids, metavar="I,J", help="only the episodes with these first ids")
    add("--min-return", type=float, metavar="R", help="only the whole episodes with at least this return")
    add("--min-length", type=int, default=0, metavar="N", help="only the episodes with at least N steps")
    add("--salvage", action="store_true", help="leave out the episodes that damage touches")

    add = command(
        commands.merge, "join stores into a new one", "runs/a runs/b -o runs/both", takes=[], makes_store=True
    )
    add("stores", nargs="+", metavar="STORE")
    add("-o", "--output", help="by default the last STORE, if it is new")
    add("--fields", **fields)

    add = command(
        commands.import_,
        "make a store of a dataset",
        "hopper.hdf5 data/hopper",
        takes=["source", "output"],
        makes_store=True,
    )
    add("--format", choices=READERS, help="by default it is detected")
    add("--rename", **rename)
    add("--exclude", type=_names, metavar="A,B", help="arrays to leave out")
    add(
        "--last-step",
        choices=["repeat", "drop", "no-next-obs"],
        default="repeat",
        help="if there is no final observation",
    )
    add("--episode-length", type=int, metavar="N", help="the time limit, if time-outs are not marked")
    add("--checkpoints", type=_ids, metavar="K,L", help="of DQN Replay")
    add("--fill-missing", action="store_true", help="read absent zarr chunks as the fill value")
    add("--trust", action="store_true", help="let pickles run code")

    add = command(
        commands.export,
        "write a store as a dataset",
        "runs/a a.parquet",
        "runs/a a-v0 --format minari",
        takes=["store", "output"],
        writes=True,
    )
    add("--format", choices=WRITERS, help="by default it follows from the suffix")

    add = command(commands.report, "one HTML page about a run", "runs/a -o run.html", writes=True)
    add("-o", "--output", default="report.html", help="by default report.html")

    add = command(commands.play, "one episode as an animation", "runs/a --episode worst -o worst.gif", writes=True)
    add("-o", "--output", default="episode.gif", help="a .gif, .webp or .png; by default episode.gif")
    add("--episode", type=_episode, default="last", help="an id in it, or best, worst or last (the default)")
    add("--field", help="by default an image, or else obs")
    add("--fps", type=_positive(float), default=20, help="frames a second, up to 50; 20 by default")
    return top


def _say(message: object) -> None:
    """In the command's terms, where the library names its own arguments."""
    text = str(message).replace("overwrite=True", "--force").replace("format=None", "no --format")
    text = re.sub(
        rf"\b({_OPTIONS})=(True|\[[^]]*]|\{{[^}}]*}})?", lambda match: f"--{match[1].replace('_', '-')} ", text
    )
    print(f"mmreplay: {printable(re.sub(r' +(?=[ ,;)]|$)', '', text))}", file=sys.stderr)


def _unraisable(lost: Any) -> None:
    """Python drops a Ctrl-C that lands in a finalizer, so send it again."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(lost)


def main() -> NoReturn:
    args = parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half an output is cleared away
    sys.unraisablehook = _unraisable
    warnings.showwarning = lambda message, *_, **__: _say(message)
    try:
        status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 0 if getattr(args, "watch", False) else 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (ReplayError, OSError, ValueError, ImportError) as error:
        _say(error)
        status = 1 if isinstance(error, DamageError) else 2
    sys.exit(status)
