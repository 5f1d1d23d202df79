"""The last release, in a process of its own."""

import os
import pickle
import subprocess
import sys

from .helpers import ROOT

SERVE = """
import os, pickle, sys
import mmreplay
from mmreplay import *
from tests.helpers import *
assert mmreplay.__file__.startswith(os.getcwd()), mmreplay.__file__
while True:
    try:
        code = pickle.load(sys.stdin.buffer)
    except EOFError:
        break
    try:
        *statements, last = code.split(";")
        exec(";".join(statements).strip())
        result = eval(last.strip())
    except Exception as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Released:
    """Calling it runs statements there, and returns the value of the last, as the release pickled it."""

    def __init__(self, source):
        environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'scripts'}"}
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
        self.process = subprocess.Popen([sys.executable, "-c", SERVE], cwd=source, **options)

    def send(self, code):
        pickle.dump(code, self.process.stdin)
        self.process.stdin.flush()

    def receive(self):
        if isinstance(result := pickle.load(self.process.stdout), Exception):
            raise result
        return result

    def __call__(self, code):
        self.send(code)
        return self.receive()

    def kill(self):
        self.process.kill()
        self.process.communicate()
