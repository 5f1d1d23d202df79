"""Writers that add numbered steps until they are stopped or refused, and a count of what each was told is stored."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from mmreplay import ReplayBuffer
from tests.helpers import SCHEMAS, create, numbers, steps

from . import twins
from .ledger import STREAM


class Scribes:
    """`prepare` runs in each process, with its buffer, after the first step."""

    def __init__(
        self, paths: list[Path], encoding: str, prepare: Callable[[ReplayBuffer], object] = len, **options: Any
    ) -> None:
        self.encoding, self._prepare, self._options = encoding, prepare, options
        self.acknowledged = multiprocessing.RawArray("q", len(paths))
        self.refused = multiprocessing.RawArray("b", len(paths))
        self._resting = multiprocessing.RawArray("b", len(paths) + 1)  # whether each is; and last, whether they are to
        context = multiprocessing.get_context("fork")
        self.processes = [context.Process(target=self._write, args=pair) for pair in enumerate(paths)]

    def __enter__(self) -> Self:
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def _write(self, k: int, path: Path) -> None:
        try:
            buf = create(path, self.encoding, **self._options)
            while True:
                buf.add(steps(k * STREAM + self.acknowledged[k], self.encoding))
                self.acknowledged[k] += 1
                if self.acknowledged[k] == 1:
                    self._prepare(buf)
                while self._resting[-1]:
                    self._resting[k] = 1
                    time.sleep(0.001)
        except OSError:
            self.refused[k] = 1
            signal.pause()  # with the store still open, as a program that has caught the error

    def wait(self, condition: Callable[[], object], failure: str, seconds: float = 30) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            assert all(process.exitcode is None for process in self.processes), "a writer died of a signal or a bug"
            assert time.monotonic() < deadline, failure
            time.sleep(0.002)

    def add_more(self, count: int) -> None:
        goal = [done + count for done in self.acknowledged]
        self.wait(lambda: all(map(int.__ge__, self.acknowledged, goal)), "a writer is stuck, or was refused")

    def have_settled(self) -> bool:
        """Whether each is either well under way or refused."""
        return all(done > 50 or refused for done, refused in zip(self.acknowledged, self.refused, strict=True))

    def await_refusal(self, seconds: float) -> None:
        self.wait(lambda: all(self.refused), f"steps were still acknowledged after {seconds} s", seconds)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        for process in self.processes:
            os.kill(process.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        for process in self.processes:
            os.kill(process.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Unlike `frozen`, this leaves no append half done, and the background threads go on."""
        self._resting[-1] = 1
        self.wait(lambda: all(self._resting), "a writer is stuck")
        yield
        self._resting[:] = bytes(len(self._resting))

    def require_all_in(self, path: Path, mode: Any = "r+") -> None:
        """Once they have ended: each acknowledged step is there, once, and at most one more of each writer."""
        with ReplayBuffer(path, mode=mode) as buf:
            found = numbers(buf, self.encoding)
            buf.verify()
        for k, count in enumerate(self.acknowledged):
            theirs = [n - k * STREAM for n in found if n // STREAM == k]
            assert theirs in (list(range(count)), list(range(count + 1))), f"{len(theirs)} of {count} steps are there"


def trials(folder: Path, count: int) -> Iterator[tuple[Path, str]]:
    """An empty folder and an encoding for each. Every other trial is without the C kernel."""
    for number, encoding in zip(range(count), itertools.cycle(SCHEMAS)):
        with tempfile.TemporaryDirectory(dir=folder) as place, twins.in_turn(number):
            yield Path(place), encoding
