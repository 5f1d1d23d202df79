import os
import signal

import pytest
from crashes import fuzz


def test_one_round_of_the_targets(fast):
    count = len(fuzz.TARGETS)
    assert fuzz.run(fast, 0, count).startswith(f"{count} damaged files: ")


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
