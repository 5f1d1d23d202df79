import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest
from crashes import fuzz


@pytest.mark.slow
def test_one_round_of_the_targets(fast):
    """In a new interpreter, since the forked cases could not use a bucket if an earlier test had."""
    count = len(fuzz.TARGETS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(fuzz.run, fast, 0, count).result().startswith(f"{count} damaged files: ")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: bytearray(2 * fuzz.MEMORY), "MemoryError"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV"),
        (signal.pause, "SIGALRM"),
    ],
)
def test_a_fault_fails_the_run(fast, monkeypatch, fault, told):
    monkeypatch.setattr(fuzz, "case", lambda *_: fault())
    monkeypatch.setattr(fuzz, "DATASETS", [])
    monkeypatch.setattr(fuzz.seeds, "make", lambda folder: None)
    monkeypatch.setattr(fuzz, "WALL_SECONDS", 1 if told == "SIGALRM" else 60)
    with pytest.raises(AssertionError, match=rf"(?s)case \d+ of the target 'meta'.*{told}"):
        fuzz.run(fast, 0, 1)
