"""Faults at chosen points, and a disk that remembers what was synced."""

import errno
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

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


class Disk:
    """Watches `os.fsync`, so that `cut` can show what a power cut might leave of a folder.

    Synced bytes and synced folder entries stay. Each page that has changed since is kept, dropped, or has its changed
    bytes garbled; each entry that has changed since is the old or the new one; a file has its old or its new length.
    """

    PAGE = 512

    def __init__(self, root, monkeypatch):
        self.root, self.synced, self.pinned = Path(root), {}, {}
        real = os.fsync

        def fsync(fd):
            if (path := Path(os.readlink(f"/proc/self/fd/{fd}"))).is_relative_to(self.root):
                self.note(path)
            real(fd)

        monkeypatch.setattr(os, "fsync", fsync)

    def pin(self, path):
        """Holding a file open keeps it readable, and keeps its inode's number from being used again."""
        fd = os.open(path, os.O_RDONLY)
        if self.pinned.setdefault(inode := os.fstat(fd).st_ino, fd) != fd:
            os.close(fd)
        return inode

    def now(self, inode):
        path = Path(f"/proc/self/fd/{self.pinned[inode]}")
        if not path.is_dir():
            return path.read_bytes()
        return {entry.name: self.pin(entry) for entry in sorted(path.iterdir())}

    def note(self, path):
        inode = self.pin(path)
        self.synced[inode] = self.now(inode)

    def cut(self, target, rng, loss=None):
        self._write(self.pin(self.root), Path(target), rng, rng.choice([0.01, 0.1, 0.5, 1]) if loss is None else loss)

    def _write(self, inode, target, rng, loss):
        new = self.now(inode)
        old = self.synced.get(inode, type(new)())
        if isinstance(new, dict):
            target.mkdir()
            for name in sorted(old | new):
                if child := (old if rng.random() < loss else new).get(name):
                    self._write(child, target / name, rng, loss)
            return
        size = len(old) if rng.random() < loss else len(new)
        before = np.frombuffer(old[:size].ljust(size, b"\0"), np.uint8)
        data = np.frombuffer(new[:size] + old[len(new) : size], np.uint8).copy()
        changed = np.flatnonzero(before != data)
        for page in np.unique(changed // self.PAGE):
            if rng.random() < loss:
                some = changed[changed // self.PAGE == page]
                data[some] = before[some] if rng.random() < 0.5 else rng.integers(0, 256, len(some))
        target.write_bytes(data.tobytes())

    def close(self):
        for fd in self.pinned.values():
            os.close(fd)
