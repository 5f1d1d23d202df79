"""Processes that work on one store, and that can be killed, frozen and started again."""

import abc
import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from .ledger import STREAM, Ledger, Mark

_STUCK_SECONDS = 60
_REST_SECONDS = 0.01


def _give_up(*_: object) -> None:
    raise RuntimeError("a check hangs, perhaps on a lock that a frozen process holds")


class Crew(abc.ABC):
    """One process for each role, on the store in `folder`. Each takes turn after turn."""

    roles: ClassVar[tuple[str, ...]]
    errands_a_round: ClassVar[int] = 3  # at most

    def __init__(self, folder: Path, encoding: str, rng: np.random.Generator) -> None:
        self.folder, self.encoding, self.rng, self.ledger = folder, encoding, rng, Ledger(len(self.roles))
        self.processes: dict[str, Any] = {}
        self._births = 0

    @abc.abstractmethod
    def work(self, role: str, first_number: int, rng: np.random.Generator) -> Callable[[], None]:
        """In the role's process: open the store, and return the function that takes one turn."""

    @abc.abstractmethod
    def check_kill(self, *, recover: bool) -> None:
        """Call this while the crew is frozen. With `recover`, it also recovers the store, if all of them are dead."""

    @abc.abstractmethod
    def check_cut(self, folder: Path, mark: Mark) -> bool:
        """Check, and then use, what a power cut has left of the crew's folder. Returns whether it took steps."""

    @abc.abstractmethod
    def traits(self) -> list[str]:
        """What a fault that strikes now is to be counted under."""

    def can_work(self, role: str) -> bool:
        """Whether those are running whom the role may have to wait for."""
        return True

    def rest_seconds(self, role: str, waited: float) -> float:
        """How long the role gives way to those who have yet to end a turn, and have had `waited` seconds for it."""
        return _REST_SECONDS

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
        for role in self.roles:
            if role not in self.processes:
                self._births += 1
                arguments = role, self._births * 4 * STREAM, np.random.default_rng(self.rng.integers(1 << 62))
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
            if process.exitcode is not None:
                cause = self.ledger.failure[:].strip(b"\0 ").decode(errors="replace") or process.exitcode
                raise AssertionError(f"the {role} process ended with {cause}")

    def await_moment(self) -> None:
        """Wait for the moment of a fault: mostly one within an errand, if this crew has any."""
        ledger = self.ledger
        if (errands := ledger.errands[0]) and self.rng.random() < 0.8:
            errands += self.rng.integers(self.errands_a_round)
            self._await(lambda: ledger.errands[0] > errands, self.roles[0])
            time.sleep(self.rng.uniform(0, 1.1e-9) * ledger.errand_ns[0])
        else:
            time.sleep(self.rng.uniform(0, 0.08))
        self.require_alive()

    def await_progress(self) -> None:
        """Each that can work ends a turn, so nobody is blocked."""
        turns, before = self.ledger.turns, self.ledger.turns.copy()
        self.ledger.awaited_since[0] = time.monotonic_ns()
        for role in filter(self.can_work, self.processes):
            at = self.roles.index(role)
            self._await(lambda at=at: turns[at] > before[at], role)
        self.ledger.awaited_since[0] = 0

    def _await(self, condition: Callable[[], object], role: str) -> None:
        deadline = time.monotonic() + _STUCK_SECONDS
        while not condition():
            self.require_alive()
            if time.monotonic() > deadline:
                self._print_stacks()
                turns = dict(zip(self.roles, self.ledger.turns.tolist(), strict=True))
                raise AssertionError(f"the {role} process is stuck, in {self.folder}, after these turns: {turns}")
            time.sleep(0.003)

    def _print_stacks(self) -> None:
        for process in self.processes.values():
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.2)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.require_alive()
        for process in self.processes.values():
            os.kill(process.pid, signal.SIGSTOP)
        for process in self.processes.values():
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        signal.signal(signal.SIGALRM, _give_up)
        signal.alarm(5 * _STUCK_SECONDS)
        try:
            yield
        finally:
            signal.alarm(0)
        for process in self.processes.values():
            os.kill(process.pid, signal.SIGCONT)

    def _live(self, role: str, first_number: int, rng: np.random.Generator) -> None:
        gc.freeze()  # a collection would copy every page of the parent's objects
        faulthandler.register(signal.SIGUSR1, file=2)
        try:
            take_turn = self.work(role, first_number, rng)
            while True:
                take_turn()
                self.ledger.turns[self.roles.index(role)] += 1
                if since := self.ledger.awaited_since[0]:
                    time.sleep(self.rest_seconds(role, 1e-9 * (time.monotonic_ns() - since)))
        except Exception as error:
            if self.ledger.is_doomed[0]:  # on a disk that was shut down, anything may fail
                os._exit(0)
            self.ledger.failure[:] = repr(error).encode()[:200].ljust(200)
            raise
