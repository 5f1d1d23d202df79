"""Faults at chosen points. A block in which the fault never struck fails, so that no test passes for that reason."""

import errno
import inspect
import itertools
import os
import signal
import sys
import threading

from mmreplay.store.append import Appender
from mmreplay.store.open_chunk import OpenChunk

from ..helpers import start

EVERY_POINT = os.environ.get("MMREPLAY_EVERY_POINT", "")  # "1" takes minutes more, and "all" twice as long again
CHANGING_CALLS = [
    *("open", "pwrite", "fsync", "ftruncate", "posix_fallocate"),
    *("replace", "rename", "mkdir", "link", "unlink", "rmdir"),
]
_STRUCK = 3


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def no_room():
    raise OSError(errno.ENOSPC, "No space left on device")


class AtCall:
    """Within the block, `fault` strikes before the `n`th system call by which this thread would change the disk."""

    def __init__(self, n, fault, *, may_miss=False):
        self.left, self.fault, self.may_miss = n, fault, may_miss

    @property
    def struck(self):
        return self.left < 0

    def step(self):
        self.left -= 1
        if self.left == -1:
            self.fault()

    def __enter__(self):
        self.arm()
        return self

    def __exit__(self, *_):
        self.disarm()
        assert self.struck or self.may_miss, f"the block ended {self.left + 1} points before its fault"

    def arm(self):
        def wrap(name, call, thread=threading.get_ident()):  # noqa: B008
            def wrapped(*args, **options):
                if threading.get_ident() == thread and (name != "open" or args[1] & os.O_CREAT):
                    self.step()
                return call(*args, **options)

            return wrapped

        self.real = {name: getattr(os, name) for name in CHANGING_CALLS}
        for name, call in self.real.items():
            setattr(os, name, wrap(name, call))

    def disarm(self):
        for name, call in self.real.items():
            setattr(os, name, call)


class AtLine(AtCall):
    """The same before the `n`th line of an append, whose writes through maps are no system calls.

    The lines are those of the files that define `within`, wherever those are by now.
    """

    def __init__(self, n, fault, *, may_miss=False, within=(Appender, OpenChunk)):
        super().__init__(n, fault, may_miss=may_miss)
        self.files = {inspect.getfile(defined) for defined in within}

    def arm(self):
        def trace(frame, event, _):
            if frame.f_code.co_filename not in self.files:
                return None
            if event == "line":
                self.step()
            return trace

        sys.settrace(trace)

    def disarm(self):
        sys.settrace(None)


class AtEntry(AtCall):
    """The same on entry to the `n`th Python function, the standard library's included. Python handles signals there."""

    def arm(self):
        sys.settrace(lambda frame, *_: None if frame.f_code.co_filename == __file__ else self.step())

    def disarm(self):
        sys.settrace(None)


def strike(at, n, fault, child, *args):
    """Run `child(point, *args)` in a process, to enter `point` around the work. Returns whether the fault struck."""

    def run():
        child(point := at(n, fault, may_miss=True), *args)
        os._exit(_STRUCK if point.struck else 0)

    (process := start(run)).join()
    assert process.exitcode in (0, -signal.SIGKILL if fault is kill else _STRUCK)
    return process.exitcode != 0


def each_point(attempt, *, least, first=0, stride=1, share=(0, 1)):
    """Call `attempt(n)` for the points in turn, until it returns that no fault struck. There must be `least` points.

    By default it takes every `stride`th point. Where `n` tests divide all points among them, `share` is `(i, n)`.
    """
    first, stride = {"": (first % stride, stride), "all": (0, 1)}.get(EVERY_POINT, share)
    for count, n in enumerate(itertools.count(first, stride)):
        if not attempt(n):
            assert count and n >= least, f"only {count} faults struck, before point {n}"
            return
