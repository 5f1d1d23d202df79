import subprocess
import sys
from pathlib import Path

from ..helpers import ROOT


def test_the_cases_in_a_process_that_never_forks():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("jax_cases.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
