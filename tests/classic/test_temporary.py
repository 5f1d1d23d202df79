"""Temporary folders go when nobody uses them, and never sooner."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from mmreplay.classic import _temporary
from mmreplay.classic.split import ReplayMemory

from ..helpers import ROOT

START = """
import os, signal, sys
from mmreplay.classic.split import ReplayMemory
memory = ReplayMemory(5, path=sys.argv[1] if sys.argv[1:] else None)
memory.push(1, 2, 3, 4, False)
print(memory.store.path.parent, flush=True)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Starts a script after `START`, and returns the process and its store's parent. All use one temporary folder."""
    if _temporary._is_in_memory(str(tmp_path)):
        pytest.skip("the tests' folder is in RAM")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    processes = []

    def start(code, *args):
        command = [sys.executable, "-c", START + textwrap.dedent(code), *map(str, args)]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT))
        return processes[-1], Path(processes[-1].stdout.readline().strip())

    yield start
    for process in processes:
        with process:
            pass


def test_only_the_folders_of_the_dead_are_swept(run, tmp_path):
    process, folder = run("input()")
    (mine := tmp_path / "mmreplay-results").mkdir()
    ReplayMemory(1)
    assert folder.exists()
    process.terminate()
    process.wait()
    kept = shutil.copytree(folder, tmp_path / "mmreplay-kept")
    owner = json.loads((file := folder / "mmreplay-owner").read_text())
    file.write_text(json.dumps({**owner, "kernel": "other", "hostname": "other"}))
    ReplayMemory(1)
    assert folder.exists()
    file.write_text(json.dumps(owner))
    ReplayMemory(1)
    assert not folder.exists() and mine.exists() and kept.exists()


@pytest.mark.parametrize("end", ["sys.exit()", "os._exit(0)"])
def test_a_forked_child_keeps_the_folder(run, end):
    process, _ = run(f"""
        if os.fork():
            {end}
        input()
        memory.push(1, 2, 3, 4, False)
        print(len(memory), flush=True)
    """)
    process.wait()
    ReplayMemory(1)
    print(file=process.stdin, flush=True)
    assert process.stdout.read() == "2\n"


def test_a_process_that_was_sent_the_memory_keeps_the_folder(run):
    process, folder = run("""
        from multiprocessing.reduction import ForkingPickler
        print(ForkingPickler.dumps(memory).hex(), flush=True)
        input()
    """)
    memory = pickle.loads(bytes.fromhex(process.stdout.readline()))
    process.communicate("\n")
    ReplayMemory(1)
    assert memory.store.path.parent == folder and memory.sample(1)[1].tolist() == [2]


def test_a_kill_during_a_rewrite(run, tmp_path):
    path = tmp_path / "runs" / "store"
    process, _ = run(
        """
        memory.store.restore = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        memory.push(1, 2.5, 3, 4, False)
        """,
        path,
    )
    assert process.wait() == -signal.SIGKILL and len(os.listdir(path.parent)) == 2
    assert len(ReplayMemory(5, path=path)) == 1 and os.listdir(path.parent) == ["store"]
