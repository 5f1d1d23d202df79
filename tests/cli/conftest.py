import json
import subprocess
import sys

import pytest

NASTY = "<script>[bold]$x_{$\x1b[31m"
COMMAND = [sys.executable, "-m", "mmreplay"]


@pytest.fixture
def command(tmp_path):
    """Runs the command in the test's folder, and returns what it prints. An error or a warning must be one line."""

    def run(*args, status=0, warns=False):
        done = subprocess.run([*COMMAND, *args], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status and "\x1b" not in done.stdout + done.stderr, done.stderr
        assert len(done.stderr.splitlines()) == (status == 2 or warns), done.stderr
        return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr

    return run
