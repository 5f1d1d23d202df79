"""The entry point. It parses the arguments, runs a command, and prints any error as one line."""

import argparse
import io
import os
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
from .inspecting import EXIT_DAMAGE
from .messages import with_flags

_EXIT_ERROR = 2
# Shells report a process that a signal has ended as 128 plus the signal's number.
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE

_RESEND_DELAY = 0.01  # seconds, for the finalizer to return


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


def _print_problem(problem: object) -> None:
    """Print an error or a warning as one line."""
    text = str(problem) if isinstance(problem, UsageError) else with_flags(str(problem))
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
        status = EXIT_DAMAGE if isinstance(error, DamageError) else _EXIT_ERROR
    sys.exit(status)
