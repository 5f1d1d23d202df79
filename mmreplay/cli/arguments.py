"""What the commands share in declaring and parsing their arguments."""

import argparse
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

_MAX_NUMBER = 1e18  # it rules out infinity, and integers too large for an int64


class UsageError(ValueError):
    """An argument does not fit the store. The message is in the command's terms, so it is printed as it is."""


def positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    """The type of an argument that is an `int` or a `float` above 0."""
    expected = "an integer" if convert is int else "a number"

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = convert(text)
            if 0 < value < _MAX_NUMBER:
                return value
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {expected} above 0")

    return number


def count(text: str) -> int:
    """The type of an argument that is an `int` of 0 or more."""
    with contextlib.suppress(ValueError):
        if 0 <= int(text) < _MAX_NUMBER:
            return int(text)
    raise argparse.ArgumentTypeError(f"got {text!r}, expected an integer of 0 or more")


def name_list(text: str) -> list[str]:
    return text.split(",")


def integer_list(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected integers joined by commas") from None


# If such a flag is repeated, its lists add up.
NAMES: dict[str, Any] = {"type": name_list, "action": "extend"}
INTEGERS: dict[str, Any] = {"type": integer_list, "action": "extend"}

FIELDS_FLAG: dict[str, Any] = {
    **NAMES,
    "metavar": "A,B",
    "help": "use only these fields or groups of fields (default: all)",
}
STORE_HELP = "the folder of the store to read"


def add_command(
    subparsers: Any,
    run: Callable[[argparse.Namespace], int | None],
    summary: str,
    *examples: str,
    positionals: Mapping[str, str],
    has_output: bool = False,
) -> Callable[..., Any]:
    """Add the command that is named after the function `run`. Returns its `add_argument`, for flags of its own.

    `positionals` has the help for each positional argument, by its name. Every command gets --json. `has_output` adds
    --force.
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
    if has_output:
        add("--force", action="store_true", help="replace the output if it exists")
    return add
