"""The campaign must be able to fail: take a safeguard out, and see it notice."""

import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.errors import ReplayError
from mmreplay.store import check, commit, locks

from . import faults

# What to replace, by what, and which part of the campaign should notice.
MUTANTS: dict[str, tuple[Any, str, Callable[..., object], Callable[[Path, int, int], str]]] = {
    "the sync of the chunks": (commit, "_sync_steps", lambda *_: None, faults.simulated_cuts),
    "the checksum check": (check, "_scan_block", lambda *_: [], faults.simulated_cuts),
    "the append lock": (locks.AppendLock, "acquire", lambda _: None, faults.kills),
}


def _try(name: str, folder: Path, seed: int, count: int, pipe: Any) -> None:
    owner, attribute, stand_in, part = MUTANTS[name]
    setattr(owner, attribute, stand_in)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the crew's tracebacks
    try:
        part(folder, seed, count)
    except (AssertionError, ReplayError) as error:
        pipe.send(f"{type(error).__name__}: {' '.join(str(error).split()):.110}")


def run(folder: Path, seed: int, count: int) -> str:
    """`count` is the most faults that each mutant gets."""
    context, lines = multiprocessing.get_context("fork"), []
    for name in MUTANTS:
        ours, theirs = context.Pipe()
        (process := context.Process(target=_try, args=(name, folder, seed, count, theirs))).start()
        process.join()
        assert ours.poll(), f"without {name}, {count} faults went by unnoticed"
        lines.append(f"\n  without {name}: {ours.recv()}")
    return f"all {len(lines)} were caught{''.join(lines)}"
