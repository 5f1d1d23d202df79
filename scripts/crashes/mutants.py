"""The campaign must be able to fail: take a safeguard out, and see it notice."""

import multiprocessing
import operator
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest

from mmreplay.errors import ReplayError
from mmreplay.sampling.steps import Steps
from mmreplay.store import checksums, commit, locks, meta, open_chunk, presence, recover, staging, torn, unshare
from mmreplay.store.encodings import raw
from mmreplay.store.log import labels
from mmreplay.store.log.file import LogFile
from mmreplay.store.page import SharedPage
from mmreplay.store.reader import Reader
from mmreplay.store.session import Session
from mmreplay.store.system.folder import Folder

from . import callers, changes, faults, machines, meddling

Part = Callable[[Path, int, int], str]


def _giving(value: object = None) -> Callable[..., object]:
    return lambda *_, **__: value


def _names_of_a_folder_that_exists(root: Folder, name: str) -> list[str]:
    return os.listdir(root.locate(name))


def _append_with_no_cursor(*arguments: Any, append: Callable[..., int] = labels.append) -> int:
    return append(*arguments[:-1], 0)


_NO_CHECK = (Session, "_check", _giving())

# For each safeguard: the part of the campaign that should notice, and what to replace by what.
MUTANTS: dict[str, tuple[Part, list[tuple[Any, str, Callable[..., object]]]]] = {
    "the sync of the chunks": (faults.simulated_cuts, [(commit, "_sync_steps", _giving())]),
    "the checksum check": (faults.simulated_cuts, [(checksums, "_scan_block", _giving([]))]),
    "the append lock": (faults.kills, [(locks.AppendLock, "acquire", _giving())]),
    "the writer's periodic check": (meddling.replacements, [_NO_CHECK]),
    "the check of the folder's identity": (
        meddling.replacements,
        [(Folder, "_require_same", _giving(os.stat("/"))), (Session, "_require_locks", _giving())],
    ),
    "the lock on a folder": (meddling.lock_files, [(presence.Presence, "_has_members", _giving(False))]),
    "the unsharing of chunks": (meddling.hard_links, [(unshare, "chunks", _giving(False))]),
    "the check of a copy's newest chunk": (meddling.slow_copies, [(torn, "require_whole", _giving())]),
    "the check of what a snapshot copies": (meddling.checkpoints, [(staging, "require_sound", _giving())]),
    "recovery from missing folders": (meddling.first_steps, [(Folder, "names", _names_of_a_folder_that_exists)]),
    "the report of a failed commit": (
        meddling.failing_commits,
        [(Session, "_commit_in_place_of_the_background", _giving())],
    ),
    "the heartbeat": (machines.two_hosts, [(presence, "_require_dead", _giving())]),
    "the watch on free space": (machines.full_disks, [(Folder, "is_low_on_space", _giving(False))]),
    "the check of the shared page": (machines.full_disks, [(SharedPage, "make_writable", _giving())]),
    "the copy-up at recovery": (machines.overlays, [(unshare, "chunks", _giving(False))]),
    "the undoing of a read": (callers.rereads, [(Steps, "on_failure", _giving())]),
    "the reload after an interrupted move": (
        callers.signals,
        [(Reader, "refresh", lambda reader: reader.busy or reader._catch_up())],
    ),
    "the small first reserve": (callers.odd_requests, [(open_chunk, "first_reserve", _giving(raw.FOLIO))]),
    "the sync of the episode log": (faults.simulated_cuts, [(LogFile, "sync", _giving())]),
    "the steps' cursor in the labels": (faults.simulated_cuts, [(labels, "append", _append_with_no_cursor)]),
    "the removal of stray fields": (changes.run, [(recover, "remove_strays", _giving())]),
    "the notice of a change in place": (changes.run, [(SharedPage, "reload_all_at_next_commit", _giving())]),
    "the exact comparison of notes": (callers.odd_requests, [(meta, "differ", operator.ne)]),
}


def _try(name: str, folder: Path, seed: int, count: int, pipe: Any) -> None:
    part, patches = MUTANTS[name]
    for owner, attribute, stand_in in patches:
        assert hasattr(owner, attribute), f"{owner} has no {attribute} to take out"
        setattr(owner, attribute, stand_in)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the crew's tracebacks
    try:
        part(folder, seed, count)
    except (AssertionError, ReplayError, FileNotFoundError) as error:
        pipe.send((True, f"{type(error).__name__}: {' '.join(str(error).split()):.110}"))
    except pytest.skip.Exception as reason:
        pipe.send((False, f"skipped: {reason}"))


def run(folder: Path, seed: int, count: int, names: Iterable[str] = MUTANTS) -> str:
    """`count` is the most faults that each mutant gets."""
    context, lines, caught = multiprocessing.get_context("fork"), [], 0
    for name in names:
        ours, theirs = context.Pipe()
        (process := context.Process(target=_try, args=(name, folder, seed, count, theirs))).start()
        process.join()
        assert ours.poll(), f"without {name}, {count} faults went by unnoticed"
        ran, how = ours.recv()
        caught += ran
        lines.append(f"\n  without {name}: {how}")
    return f"{caught} of {len(lines)} were caught{''.join(lines)}"
