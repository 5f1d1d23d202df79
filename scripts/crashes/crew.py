"""Processes that work on one store, a ledger of what they were told is stored, and the comparison of the two."""

import contextlib
import mmap
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmreplay import Newest, NStep, Prioritized, ReplayBuffer, Window
from mmreplay.errors import NotLiveError
from mmreplay.store import labelling
from tests.helpers import assert_whole, create, steps

CAPACITY, SPLIT = 1500, 400
ROLES = ("add", "extend", "vector", "read", "prioritize", "snapshot")
_STREAM = 10**7  # a step's number is its stream's times this, plus its place in the stream


def priority_of(numbers: np.ndarray) -> np.ndarray:
    return 1 + numbers % 7 / 8


class Ledger:
    """In memory that forked processes share, and no crash of the store touches. Entries follow the calls."""

    def __init__(self) -> None:
        words = np.frombuffer(mmap.mmap(-1, 8 * 3 << 22), np.int64)
        self.numbers, self.labelled_at, self.prioritized_at = np.split(words[:-16], [1 << 22, 2 << 22])  # by id
        self.turns, self.marks, self.doomed = words[-16:-8], words[-8:-1], words[-1:]

    def mark(self) -> dict[str, int]:
        return dict(zip(("flushed_at", "flushed", "snapshot"), self.marks.tolist(), strict=False))


class Crew:
    def __init__(self, folder: Path, encoding: str, rng: np.random.Generator) -> None:
        self.folder, self.encoding, self.rng, self.ledger = folder, encoding, rng, Ledger()
        self.processes: dict[str, Any] = {}
        self._births = 0
        self.has_log = bool(rng.random() < 0.7)
        """Whether the store has labels and a history."""

    def __enter__(self) -> Self:
        try:
            self.start()
            self.await_progress()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill(list(self.processes))

    def start(self) -> None:
        """Those who are not running."""
        for role in ROLES:
            if role not in self.processes:
                self._births += 1
                arguments = role, self._births * 4 * _STREAM, np.random.default_rng(self.rng.integers(1 << 62))
                self.processes[role] = multiprocessing.get_context("fork").Process(target=self._live, args=arguments)
                self.processes[role].start()

    def kill(self, roles: list[str]) -> None:
        dying = [self.processes.pop(role) for role in roles]
        for process in dying:
            process.kill()
        for process in dying:
            process.join()

    def require_alive(self) -> None:
        for role, process in self.processes.items():
            assert process.exitcode is None, f"the {role} process ended by itself, with {process.exitcode}"

    def await_progress(self) -> None:
        """Each gets through a whole turn, so nobody is blocked."""
        before, deadline = self.ledger.turns.copy(), time.monotonic() + 60
        writing = self.processes.keys() & ROLES[:3]
        for role in self.processes if writing or before[:3].any() else ():
            while self.ledger.turns[at := ROLES.index(role)] <= before[at]:
                self.require_alive()
                assert time.monotonic() < deadline, f"the {role} process is stuck"
                time.sleep(0.002)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.require_alive()
        for process in self.processes.values():
            os.kill(process.pid, signal.SIGSTOP)
        for process in self.processes.values():
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        for process in self.processes.values():
            os.kill(process.pid, signal.SIGCONT)

    def _live(self, *arguments: Any) -> None:
        try:
            self._work(*arguments)
        except Exception:
            if self.ledger.doomed[0]:  # on a disk that was shut down, anything may fail
                os._exit(0)
            raise

    def _work(self, role: str, n: int, rng: np.random.Generator) -> None:
        ledger, encoding, path = self.ledger, self.encoding, self.folder / "store"
        buf = create(path, encoding, capacity=CAPACITY, split=SPLIT, history=self.has_log)
        labelling._LEAST_ROWS = 64  # so that the labels are often being rewritten
        if role == "read":
            buf.close()
            buf = ReplayBuffer(path, mode="r")
        vector, per = buf.vector_writer(3) if role == "vector" else None, Prioritized(buf)
        streams = n + np.arange(3) * _STREAM
        if role not in ROLES[:3]:
            buf.wait(50)
        while True:
            if role == "add":
                for step in [steps(k, encoding) for k in range(n, n + 8)]:
                    ledger.numbers[at := buf.add(step)] = step["n"]
                    if self.has_log and step["terminated"]:
                        buf.end_episode(last=step["n"], note=f"ends with {step['n']}")
                        ledger.labelled_at[at] = time.monotonic_ns()
                n += 8
            elif role == "extend":
                block = steps(range(n, n := n + rng.integers(1, 40)), encoding)
                ledger.numbers[buf.extend(block)] = block["n"]
            elif vector:
                where = rng.random(3) < 0.7
                ledger.numbers[vector.add(steps(streams, encoding), where=where)[where]] = streams[where]
                streams += where
            elif role == "read":
                assert_whole(batch := buf.sample(8, view=Window(4, pad=True, across_episodes=True)), encoding)
                assert (np.diff(batch["n"]) == batch.valid[:, 1:]).all(), "a window mixes streams"
                assert_whole(buf.sample(32), encoding)
            elif role == "prioritize":
                batch = buf.sample(16, selector=per, view=NStep(3), fields="n")
                per.update(batch.ids, priority_of(batch["n"]))
                ledger.prioritized_at[batch.ids] = time.monotonic_ns()
                if self.has_log:
                    newest = buf.sample(4, selector=Newest(100), fields="n")
                    with contextlib.suppress(NotLiveError):
                        buf.label(buf.links(newest.ids)["episode"], writer=newest["n"] // _STREAM)
            else:
                began, stop = time.monotonic_ns(), buf.stop
                buf.snapshot(self.folder / "snapshot") if (copied := rng.random() < 0.3) else buf.flush()
                ledger.marks[: 2 + copied] = [began, stop, stop][: 2 + copied]
                time.sleep(rng.uniform(0, 0.02))
            ledger.turns[ROLES.index(role)] += 1
            time.sleep(rng.exponential(0.0005) if role in ROLES[:3] else 0.002)

    def check(self, folder: Path, mark: dict[str, int], *, power_cut: bool, recover: bool) -> int:
        """Compare the stores in `folder` with the ledger. Returns how many acknowledged steps a power cut took."""
        acknowledged = int(np.flatnonzero(self.ledger.numbers).max(initial=-1)) + 1
        least, since = (mark["flushed"], mark["flushed_at"]) if power_cut else (acknowledged, 1 << 62)
        stop = self._compare(folder / "store", "r", least, since)
        if recover:
            assert self._compare(folder / "store", "r+", least, since) == stop, "readers and writers recover unalike"
        if mark["snapshot"]:
            self._compare(folder / "snapshot", "r", mark["snapshot"], 0)
        return max(0, acknowledged - stop)

    def _compare(self, path: Path, mode: Any, least: int, since: int) -> int:
        with ReplayBuffer(path, mode=mode) as buf:
            ids = buf.ids
            assert ids.stop >= least, f"{path.name} ends at {ids.stop}, but {least} steps were promised"
            assert buf.verify() == min(ids.stop, CAPACITY)
            assert_whole(batch := buf.get(ids), self.encoding)
            numbers, told = batch["n"], self.ledger.numbers[batch.ids]
            assert ((numbers == told) | (told == 0)).all(), "an id has another step than was acknowledged"
            assert len(set(numbers.tolist())) == len(ids), "a step is there twice"
            pairs = buf.get(ids, fields="n", view=Window(2, pad=True, across_episodes=True))
            followed = np.isin(numbers + 1, numbers)
            assert (pairs["n"][:, 1] == numbers + followed).all(), "a step is not linked to its stream's next"
            when = self.ledger.prioritized_at[batch.ids]
            safe = (when > 0) & (when < since)
            assert (Prioritized(buf).priorities(ids)[safe] == priority_of(numbers[safe])).all(), "a priority is lost"
            if self.has_log:
                self._compare_log(buf, since)
            return ids.stop

    def _compare_log(self, buf: ReplayBuffer, since: int) -> None:
        table, live = buf.episodes(history=True), buf.episodes()
        assert table["length"].sum() == buf.stop, "the history has lost or gained steps"
        assert not len(table["end"]) or table["whole"].all(), "the history has lost the start of an episode"
        whole = ~live["expired"]
        rows = table["first_id"].searchsorted(live["first_id"][whole])
        for name in ("first_id", "last_id", "length", "return", "end"):
            assert (table[name][rows] == live[name][whole]).all(), f"the history has another {name} than the steps"
        when, lasts = self.ledger.labelled_at[table["last_id"]], self.ledger.numbers[table["last_id"]]
        told, unset = lasts > 0, np.full(len(lasts), np.nan)
        streams = set(zip(table["stream"][told].tolist(), (lasts[told] // _STREAM).tolist(), strict=True))
        assert len(streams) == len(dict(streams)) == len({real for _, real in streams}), "the history mixes streams"
        for name, expected in (("last", lasts), ("writer", lasts // _STREAM)):
            labelled = ~np.isnan(table.get(name, unset))
            assert (table.get(name, unset) == expected)[labelled & told].all(), "a label is on another episode"
        assert not np.isnan(table.get("last", unset)[(when > 0) & (when < since)]).any(), "a label is lost"
        notes = ["" if np.isnan(last) else f"ends with {last:.0f}" for last in table.get("last", ())]
        assert notes == list(table.get("note", ())), "the labels of one call have come apart"
