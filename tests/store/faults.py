"""Faults at chosen points."""

import errno
import os
import signal
import sys
import threading

import mmreplay

SOURCE = os.path.dirname(mmreplay.__file__) + "/store/"
CHANGING_CALLS = [
    "pwrite",
    "fsync",
    "replace",
    "rename",
    "mkdir",
    "link",
    "unlink",
    "ftruncate",
    "posix_fallocate",
    "rmdir",
]


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def no_room():
    raise OSError(errno.ENOSPC, "No space left on device")


class AtCall:
    """Within the block, `fault` strikes before the `n`th system call by which this thread would change the disk."""

    def __init__(self, n, fault):
        self.left, self.fault, self.real = n, fault, {name: getattr(os, name) for name in CHANGING_CALLS}

    @property
    def struck(self):
        return self.left < 0

    def step(self):
        self.left -= 1
        if self.left == -1:
            self.fault()

    def __enter__(self):
        def wrap(call, thread=threading.get_ident()):  # noqa: B008
            def wrapped(*args, **options):
                if threading.get_ident() == thread:
                    self.step()
                return call(*args, **options)

            return wrapped

        for name, call in self.real.items():
            setattr(os, name, wrap(call))
        return self

    def __exit__(self, *_):
        for name, call in self.real.items():
            setattr(os, name, call)


class AtLine(AtCall):
    """The same before the `n`th line of an append, whose writes through maps are no system calls."""

    def __enter__(self):
        def trace(frame, event, _):
            if frame.f_code.co_filename not in (SOURCE + "append.py", SOURCE + "head.py"):
                return None
            if event == "line":
                self.step()
            return trace

        sys.settrace(trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)
