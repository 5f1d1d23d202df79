import contextlib
import io
import json
import signal
import subprocess
import sys
import warnings

import pytest

from mmreplay.cli.main import main
from mmreplay.errors import ReplayWarning

NASTY = "<script>[bold]$x_{$\x1b[31m"
COMMAND = [sys.executable, "-m", "mmreplay"]


def in_this_process(args, folder):
    """Runs `main`, and undoes what it changes in the interpreter. A new one would take most of a test's time."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["mmreplay", *args])
        patch.setattr(sys, "unraisablehook", sys.unraisablehook)
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(warnings.catch_warnings(action="always", category=ReplayWarning))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
            main()
    return subprocess.CompletedProcess(args, end.value.code or 0, out.getvalue(), err.getvalue())


@pytest.fixture
def command(tmp_path):
    """Runs the command in the test's folder, and returns what it prints. An error or a warning must be one line."""

    def run(*args, status=0, warns=False, own_process=False):
        if own_process:
            done = subprocess.run([*COMMAND, *args], cwd=tmp_path, capture_output=True, text=True)
        else:
            done = in_this_process(args, tmp_path)
        assert done.returncode == status and "\x1b" not in done.stdout + done.stderr, done.stderr
        assert len(done.stderr.splitlines()) == (status == 2 or warns), done.stderr
        return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr

    return run
