"""The campaign must be able to fail: take a safeguard out, and see it notice."""

import multiprocessing
import operator
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from mmreplay import Window
from mmreplay import checkpoints as states
from mmreplay.errors import ReplayError
from mmreplay.sampling.steps import Steps
from mmreplay.store import (
    checkpoints,
    checksums,
    commit,
    locks,
    meta,
    open_chunk,
    presence,
    queues,
    recover,
    snapshot,
    staging,
    torn,
    unshare,
)
from mmreplay.store.bucket import download
from mmreplay.store.encodings import raw
from mmreplay.store.lead import Lead
from mmreplay.store.log import labels
from mmreplay.store.log.file import LogFile
from mmreplay.store.page import SharedPage
from mmreplay.store.reader import Reader
from mmreplay.store.session import Session
from mmreplay.store.store import Store
from mmreplay.store.system.folder import Folder

from . import callers, casts, crew, faults, fuzz, machines, meddling, soak
from .roles import Plan

Part = Callable[[Path, int, int], str]


def _giving(value: object = None) -> Callable[..., object]:
    return lambda *_, **__: value


def _names_of_a_folder_that_exists(root: Folder, name: str) -> list[str]:
    return os.listdir(root.locate(name))


def _append_with_no_cursor(*arguments: Any, append: Callable[..., int] = labels.append) -> int:
    return append(*arguments[:-1], 0)


def _reset_queues_unless_asked_which(*arguments: Any, only_past: int | None = None) -> None:
    if only_past is None:
        queues.reset_queues(*arguments)


def _take_without_waiting(lead: Lead, count: int, sampler: int, take: Callable[..., bool] = Lead._take) -> bool:
    lead.slack = float("inf")
    return take(lead, count, sampler)


def _set_all_but_resumed_from(store: Store, name: str, value: object) -> None:
    vars(store)[name] = None if name == "resumed_from" else value


def _fetch_unchecked(job: Any, name: str, entry: Any, advance: Any, fetch: Any = download._Download._fetch) -> None:
    fetch(job, name, entry._replace(digest=None), advance)


def _only_stores(is_wanted: Callable[[Plan], object]) -> tuple[Any, str, Callable[..., Plan]]:
    """A patch of the campaign, which saves the time that it would spend on stores that do not use the safeguard."""

    def draw_plan(*arguments: Any, draw: Callable[..., Plan] = casts.draw_plan) -> Plan:
        while not is_wanted(plan := draw(*arguments)):
            pass
        return plan

    return casts, "draw_plan", draw_plan


def _fuzz(target: str) -> Part:
    return partial(fuzz.run, targets=[target])


def _short_soak(folder: Path, seed: int, count: int) -> str:
    return soak.run(folder, seed, min(count, 10))


_NO_CHECK = (Session, "_check", _giving())
_UNLIMITED = _only_stores(lambda plan: not plan.limit)
_LIMITED = _only_stores(lambda plan: "read" in plan.limited and plan.limit.slack < 1000)
_PACED_BY_QUEUE = _only_stores(lambda plan: plan.limit and "read" not in plan.limited and not plan.limit.slack)

# For each safeguard: the part of the campaign that should notice, and what to replace by what.
MUTANTS: dict[str, tuple[Part, list[tuple[Any, str, object]]]] = {
    "the sync of the chunks": (faults.simulated_cuts, [(commit, "_sync_steps", _giving())]),
    "the checksum check": (faults.simulated_cuts, [(checksums, "_scan_block", _giving([]))]),
    "the append lock": (faults.kills, [(locks.AppendLock, "acquire", _giving()), _UNLIMITED]),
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
    "the removal of stray fields": (faults.changes, [(recover, "remove_strays", _giving())]),
    "the notice of a change in place": (faults.changes, [(SharedPage, "reload_all_at_next_commit", _giving())]),
    "the exact comparison of notes": (callers.odd_requests, [(meta, "differ", operator.ne)]),
    "the sync of the chunks, on a real disk": (faults.real_cuts, [(commit, "_sync_steps", _giving())]),
    "the sync of updates": (faults.simulated_cuts, [(commit, "_updated_files", _giving(frozenset()))]),
    "the writers' wait": (faults.kills, [(Lead, "holds_writers", _giving(False)), _LIMITED]),
    "the samplers' wait": (faults.kills, [(Lead, "_take", _take_without_waiting), _LIMITED]),
    "the return of a failed read's count": (faults.kills, [(Lead, "give_back", _giving()), _LIMITED]),
    "the wider slack for a queue": (
        faults.kills,
        [(Lead, "ask_for", _giving()), _PACED_BY_QUEUE, (crew, "_STUCK_SECONDS", 10)],
    ),
    "the reset of the lead": (faults.simulated_cuts, [(recover, "reset_lead", _giving()), _LIMITED]),
    "the queue's lock": (
        faults.kills,
        [(queues.QueueFile, "locked", lambda file, action, **_: action()), _UNLIMITED],
    ),
    "the queue's wait for a complete view": (
        faults.kills,
        [
            (Window, "is_complete", lambda view, steps, ids: np.ones(len(ids), bool)),
            _only_stores(lambda plan: plan.queue_view),
        ],
    ),
    "the reset of the queues": (faults.simulated_cuts, [(recover, "reset_queues", _giving())]),
    "the reset of a queue that is past the steps": (
        faults.simulated_cuts,
        [(recover, "reset_queues", _reset_queues_unless_asked_which), _PACED_BY_QUEUE],
    ),
    "the queue's checksum": (_fuzz("queue"), [(queues, "xxh3_64_digest", _giving(bytes(8)))]),
    "the reset at a restore": (faults.resumes, [(recover, "_start_afresh", _giving())]),
    "the lead in a checkpoint": (faults.resumes, [(states, "reset_lead", _giving())]),
    "the queues in a checkpoint": (faults.resumes, [(states, "set_place", _giving())]),
    "the sync of a new checkpoint": (faults.resumes, [(checkpoints, "files", SimpleNamespace(sync=_giving()))]),
    "the keeping of the checkpoint that was loaded": (
        faults.resumes,
        [(Store, "__setattr__", _set_all_but_resumed_from)],
    ),
    "the setting aside of later steps": (faults.resumes, [(snapshot, "set_aside", _giving())]),
    "the deletion of old checkpoints": (_short_soak, [(checkpoints._OnDisk, "delete", _giving())]),
    "the check of a checkpoint that is loaded": (_fuzz("checkpoint"), [(staging, "require_sound", _giving())]),
    "the hashes of a bucket's objects": (_fuzz("objects"), [(download._Download, "_fetch", _fetch_unchecked)]),
}


def _try(name: str, folder: Path, seed: int, count: int, pipe: Any) -> None:
    part, patches = MUTANTS[name]
    for owner, attribute, stand_in in patches:
        assert hasattr(owner, attribute), f"{owner} has no {attribute} to take out"
        setattr(owner, attribute, stand_in)
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the crew's tracebacks
    try:
        part(folder, seed, count)
    except (AssertionError, ReplayError, FileNotFoundError) as error:
        pipe.send((True, f"{type(error).__name__}: {' '.join(str(error).split()):.110}"))
    except pytest.skip.Exception as reason:
        pipe.send((False, f"skipped: {reason}"))
    finally:
        os.dup2(stderr, 2)


def run(folder: Path, seed: int, count: int, names: Iterable[str] = MUTANTS) -> str:
    """`count` is the most faults that each mutant gets."""
    context, lines, caught = multiprocessing.get_context("fork"), [], 0
    for name in names:
        ours, theirs = context.Pipe()
        with tempfile.TemporaryDirectory(dir=folder) as place:  # an error about an earlier one's files is no catch
            (process := context.Process(target=_try, args=(name, Path(place), seed, count, theirs))).start()
            process.join()
        assert not process.exitcode, f"without {name}, the campaign itself failed, with exit code {process.exitcode}"
        assert ours.poll(), f"without {name}, {count} faults went by unnoticed"
        ran, how = ours.recv()
        caught += ran
        lines.append(f"\n  without {name}: {how}")
    return f"{caught} of {len(lines)} were caught{''.join(lines)}"
