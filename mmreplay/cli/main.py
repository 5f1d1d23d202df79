"""The entry point. It parses the arguments, runs a command, and prints any error as one line."""

import argparse
import io
import os
import re
import signal
import sys
import threading
import warnings
from typing import Any, NoReturn

from .. import __version__, kernel
from ..analysis.summary import printable
from ..errors import DamageError, ReplayError
from . import changing, datasets, drawing, inspecting, listing, moving
from .arguments import UsageError

_EXIT_DAMAGE = 1
_EXIT_ERROR = 2
# Shells report a process that a signal has ended as 128 plus the signal's number.
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE

_RESEND_DELAY = 0.01  # seconds, for the finalizer to return

_KEYWORDS_WITH_FLAGS = (
    "rename|exclude|episode_length|checkpoints|fill_missing|trust|format|fields|reward|capacity|split|ends|history|"
    "join|episodes|episode_column|alignment|axes|fps|last_step"
)
# Such a keyword in a message of the library, with its value if that is Python's syntax: True, a list or a dict.
_KEYWORD = re.compile(rf"\b({_KEYWORDS_WITH_FLAGS})=(True|\[[^]]*]|\{{[^}}]*}})?")
_SURPLUS_SPACES = re.compile(r" +(?=[ ,;:)]|$)")


class _Parser(argparse.ArgumentParser):
    """Prints an error as one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_ERROR, f"{self.prog}: {printable(message)} (see --help)\n")


def parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. The result of parsing has the command's function as `run`."""
    top = _Parser(
        "mmreplay",
        description="Inspect, label, copy and convert stores: the folders that hold replay buffers.",
        epilog="examples:\n  mmreplay info runs/a\n  mmreplay report runs/a -o run.html\n  mmreplay copy --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = f"{__version__}, {'with' if kernel.native else 'without'} the C kernel"
    top.add_argument("--version", action="version", version=version, help="show the version and exit")
    subparsers = top.add_subparsers(
        metavar="COMMAND", required=True, help="the command to run; each has its own --help"
    )
    for module in (inspecting, listing, changing, moving, datasets, drawing):
        module.add_commands(subparsers)
    return top


def _as_flag(match: re.Match[str]) -> str:
    """The flag for a keyword. Of its values, only a list of one name is kept."""
    one_name = re.fullmatch(r"\[('[^']*')]", match[2] or "")
    return f"--{match[1].replace('_', '-')} {one_name[1] if one_name else ''}"


def _with_flags(text: str) -> str:
    """Where a message names a keyword of the library, put in the flag instead."""
    text = text.replace("overwrite=True", "--force").replace("format=None", "no --format")
    text = re.sub(r", and mode=\S+ does not create one", "", text)
    text = text.replace("export buf.subset(lambda table: ~table['expired'])", "add --where expired=false")
    text = _KEYWORD.sub(_as_flag, text)
    return _SURPLUS_SPACES.sub("", text)  # the space after a flag is needed only if a value follows


def _print_problem(problem: object) -> None:
    """Print an error or a warning as one line."""
    text = str(problem) if isinstance(problem, UsageError) else _with_flags(str(problem))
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
